//! Estimates how much of a family is garbage, from the key index.

use std::sync::Arc;

use super::history::{HistoryPolicy, KeyState, Place, Verdict};
use super::{Family, QueueCompactor};
use crate::error::{ErrorKind, Result};
use crate::format::key_run::KeyEntry;
use crate::format::record;
use crate::format::segment::SegmentId;
use crate::index::{IndexView, LiveStats, estimate_kept, estimate_live};
use crate::log::{Ends, retry_after_removals};
use crate::runtime::ThrottleFn;
use crate::segment::Segment;

pub(crate) struct GarbageEstimate {
    /// One for each queue. The estimate holds for as long as they stay the same.
    keys: Vec<EstimateKey>,
    history: Option<HistoryPolicy>,
    /// For each queue, the garbage in each of its segments.
    pub queues: Vec<Vec<(SegmentId, Garbage)>>,
    /// The number of messages that it covers, which is a measure of its cost.
    pub messages: u64,
}

/// The state of a queue that an estimate depends on.
#[derive(PartialEq, Eq)]
struct EstimateKey {
    start: u64,
    removable_below: u64,
    end: u64,
    rewrites: u64,
    segments: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Garbage {
    /// The stored bytes that are old enough to be removed.
    pub eligible: u64,
    /// How many of those are superseded, and not kept as history.
    pub dead: u64,
}

impl Garbage {
    /// The garbage among a segment's first `count` messages. The counts are exact except for hash
    /// collisions, and the sizes are close.
    fn new(segment: &Segment, count: u64, live: LiveStats) -> Self {
        let summary = segment.summary();
        let share = count as f64 / summary.messages.max(1) as f64;
        let eligible = (summary.len as f64 * share) as u64;
        let records = summary.record_bytes as f64 * share;
        let dead_share = match count.saturating_sub(live.messages) * record::MIN_LEN as u64 {
            0 => 0.0,
            min_bytes => (records - live.bytes as f64).max(min_bytes as f64) / records,
        };
        Self { eligible, dead: (eligible as f64 * dead_share.min(1.0)).ceil() as u64 }
    }

    pub(crate) fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        parts.into_iter().fold(Self::default(), |sum, part| Self {
            eligible: sum.eligible + part.eligible,
            dead: sum.dead + part.dead,
        })
    }

    pub(crate) fn reaches(&self, ratio: f64) -> bool {
        self.dead != 0 && self.dead as f64 >= ratio * self.eligible as f64
    }
}

impl GarbageEstimate {
    pub(crate) fn total(&self) -> Garbage {
        Garbage::sum(self.queues.iter().flatten().map(|(_, garbage)| garbage))
    }

    /// Whether the minimum compaction lag keeps any of a queue's messages out of the estimate.
    pub(crate) fn is_lagged(&self, queue: usize) -> bool {
        self.keys.get(queue).is_some_and(|key| key.removable_below < key.end)
    }
}

/// The family's garbage as it is now. The last estimate is reused if nothing has changed.
pub(crate) fn estimate_garbage(
    family: &Family,
    throttle: ThrottleFn<'_>,
) -> Result<Arc<GarbageEstimate>> {
    let view = |queue: &Arc<QueueCompactor>| {
        let view = queue.index.versions.view(Ends::committed)?;
        Ok(IndexView {
            end: queue.log.transactions().settled_end(&view.version.log, view.end),
            ..view
        })
    };
    let views = || family.iter().map(view).collect();
    let removals = |views: &Vec<IndexView>| views.iter().map(IndexView::removals).sum();
    // The errors with which the throttle stops the work are passed out without a retry.
    let is_stop = |kind| matches!(kind, ErrorKind::Interrupted | ErrorKind::Stale);
    retry_after_removals(views, removals, |views| match estimate(family, views, throttle) {
        Err(error) if !is_stop(error.kind()) => Err(error),
        done => Ok(done),
    })?
}

fn estimate(
    family: &Family,
    views: &[IndexView],
    throttle: ThrottleFn<'_>,
) -> Result<Arc<GarbageEstimate>> {
    let (config, env) = (family[0].log.config(), family[0].log.env());
    let (lag, now) = (config.min_compaction_lag, env.now());
    let key = |view: &IndexView| {
        let (slice, log) = (view.slice(), &view.version.log);
        let removable_below = slice.aged_below(lag, &now)?;
        let (rewrites, segments) = (log.manifest.rewrites, log.segments.len());
        Ok(EstimateKey { start: slice.start, removable_below, end: view.end, rewrites, segments })
    };
    let keys = views.iter().map(key).collect::<Result<Vec<_>>>()?;
    let history = HistoryPolicy::new(views.iter().map(IndexView::slice), &config, &now)?;
    let is_current = |last: &Arc<GarbageEstimate>| last.keys == keys && last.history == history;
    if let Some(last) = family[0].last_estimate().filter(is_current) {
        return Ok(last);
    }
    let logs: Vec<_> = views.iter().map(IndexView::indexed).collect();
    let below: Vec<_> = keys.iter().map(|key| key.removable_below).collect();
    // If the index is too far behind to tell, everything counts as garbage, and a dedup decides.
    let live = match &history {
        None => estimate_live(&logs, &below, throttle)?,
        Some(policy) => estimate_kept(views, &below, &env.tuning, throttle, keeps(policy, views))?,
    };
    let (mut queues, mut messages) = (vec![Vec::new(); views.len()], 0);
    for (queue, view) in views.iter().enumerate() {
        for (index, segment) in view.version.log.segments.iter().enumerate() {
            let live = live.as_ref().map_or(LiveStats::default(), |live| live[queue][index]);
            let count = segment.count_below(below[queue])?;
            queues[queue].push((segment.id, Garbage::new(segment, count, live)));
            messages += segment.summary().messages;
        }
    }
    let estimate = Arc::new(GarbageEstimate { keys, history, queues, messages });
    family[0].picker().estimate = Some(estimate.clone());
    Ok(estimate)
}

/// Says for [`estimate_kept`] which messages a dedup under `policy` would leave.
fn keeps(
    policy: &HistoryPolicy,
    views: &[IndexView],
) -> impl FnMut(bool, usize, &KeyEntry) -> bool {
    let mut newer = None::<KeyState>;
    move |is_latest, queue, entry| {
        let place = Place { queue: queue as u32, offset: entry.offset };
        let Some(state) = newer.filter(|_| !is_latest) else {
            newer = Some(KeyState::new(place, entry.tombstone));
            let dropped_to = views[queue].version.log.watermarks.tombstones_dropped_to;
            return !entry.tombstone || entry.offset >= dropped_to;
        };
        newer = Some(state.after(place));
        policy.judge(&state) == Verdict::Keep
    }
}
