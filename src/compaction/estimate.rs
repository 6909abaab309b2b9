//! How much of a family is garbage, by the key index.

use std::sync::Arc;

use super::Family;
use crate::error::ErrorKind::{Interrupted, Stale};
use crate::error::Result;
use crate::format::record;
use crate::format::segment::SegmentId;
use crate::index::IndexView;
use crate::index::{LiveStats, estimate_live};
use crate::log::Ends;
use crate::runtime::ThrottleFn;
use crate::segment::Segment;

pub(crate) struct GarbageEstimate {
    /// What it was made from. While that stays the same, so does the estimate.
    state: Vec<State>,
    /// For each queue, its segments' garbage.
    pub queues: Vec<Vec<(SegmentId, Garbage)>>,
    /// The number of messages that it had to consider.
    pub cost: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct State {
    start: u64,
    removable_below: u64,
    end: u64,
    rewrites: u64,
    segments: usize,
}

/// In stored bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Garbage {
    /// What is old enough to be removed.
    pub eligible: u64,
    /// How much of that is superseded.
    pub dead: u64,
}

impl Garbage {
    pub(crate) fn reaches(&self, ratio: f64) -> bool {
        self.dead != 0 && self.dead as f64 >= ratio * self.eligible as f64
    }
}

impl GarbageEstimate {
    pub(crate) fn total(&self) -> Garbage {
        let each = self.queues.iter().flatten().map(|(_, garbage)| garbage);
        each.fold(Garbage::default(), |sum, one| Garbage {
            eligible: sum.eligible + one.eligible,
            dead: sum.dead + one.dead,
        })
    }

    /// Whether the minimum lag keeps any of a queue's messages out of it.
    pub(crate) fn is_lagged(&self, queue: usize) -> bool {
        self.state[queue].removable_below < self.state[queue].end
    }
}

/// The family's garbage as it is now. It is worked out again only if something has changed.
pub(crate) fn estimate_garbage(
    family: &Family,
    pace: ThrottleFn<'_>,
) -> Result<Arc<GarbageEstimate>> {
    loop {
        let views = family
            .iter()
            .map(|member| member.index.versions.view(Ends::committed))
            .collect::<Result<Vec<_>>>()?;
        let moved_on = || {
            family.iter().zip(&views).any(|(member, view)| {
                member
                    .index
                    .versions
                    .view(Ends::committed)
                    .map_or(true, |now| now.removals() != view.removals())
            })
        };
        match assess_views(family, &views, pace) {
            Err(error) if !matches!(error.kind(), Interrupted | Stale) && moved_on() => {}
            estimated => return estimated,
        }
    }
}

fn assess_views(
    family: &Family,
    views: &[IndexView],
    pace: ThrottleFn<'_>,
) -> Result<Arc<GarbageEstimate>> {
    let (lag, now) = (family[0].log.config().min_compaction_lag, family[0].log.env().now());
    let state_of = |view: &IndexView| {
        let (extent, version) = (view.slice(), &view.version.log);
        let removable_below = extent.aged_below(lag, &now)?;
        Ok(State {
            start: extent.start,
            removable_below,
            end: view.end,
            rewrites: version.manifest.rewrites,
            segments: version.segments.len(),
        })
    };
    let state = views.iter().map(state_of).collect::<Result<Vec<_>>>()?;
    if let Some((known, _)) =
        family[0].picker().estimate.as_ref().filter(|(known, _)| known.state == state)
    {
        return Ok(known.clone());
    }
    let logs: Vec<_> = views.iter().map(IndexView::indexed).collect();
    let below: Vec<_> = state.iter().map(|state| state.removable_below).collect();
    // Where the index is too far behind to say, all is taken for garbage, and a survey decides.
    let live = estimate_live(&logs, &below, pace)?;
    let (mut queues, mut cost) = (Vec::new(), 0);
    for (queue, view) in views.iter().enumerate() {
        let mut segments = Vec::new();
        for (index, segment) in view.version.log.segments.iter().enumerate() {
            let live = live.as_ref().map_or(LiveStats::default(), |live| live[queue][index]);
            segments.push((segment.id, garbage(segment, segment.count_below(below[queue])?, live)));
            cost += segment.summary().messages;
        }
        queues.push(segments);
    }
    let estimate = Arc::new(GarbageEstimate { state, queues, cost });
    family[0].picker().estimate = Some((estimate.clone(), false));
    Ok(estimate)
}

/// The garbage among a segment's first `count` messages. The counts are exact but for colliding
/// hashes; the sizes are close.
fn garbage(segment: &Segment, count: u64, live: LiveStats) -> Garbage {
    let summary = segment.summary();
    let share = count as f64 / summary.messages.max(1) as f64;
    let eligible = (summary.len as f64 * share) as u64;
    let records = summary.record_bytes as f64 * share;
    let dead = match count.saturating_sub(live.messages) {
        0 => 0.0,
        dead => (records - live.bytes as f64).max((dead * record::MIN_LEN as u64) as f64) / records,
    };
    Garbage { eligible, dead: (eligible as f64 * dead.min(1.0)).ceil() as u64 }
}
