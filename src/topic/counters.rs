//! The figures of a queue that are cheap enough to be polled.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::TopicInner;
use super::stats::{erasure_lag, overdue, overdue_since, set_aside};
use super::status::Writer;
use crate::compaction::GarbageEstimate;
use crate::compaction::QueueCompactor;
use crate::error::Result;
use crate::log::Log;

/// How one queue stands, as far as that is known without going through its keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueCounters {
    /// Its number.
    pub queue: u32,
    /// Retention and trimming have dropped everything below this offset.
    pub start: u64,
    /// The end of what is committed.
    pub end: u64,
    /// The true number of messages that it stores, tombstones included.
    pub messages: u64,
    /// The bytes of its segments.
    pub bytes: u64,
    /// About how many of them were garbage when the compactor, or [`Topic::stats`](crate::Topic::stats), last looked.
    pub garbage_bytes: u64,
    /// Whether something is wrong with it or with its background work. [`Topic::stats`](crate::Topic::stats) says what.
    pub failing: bool,
    /// How long ago a deadline of `max.compaction.lag.ms` passed, if one was missed.
    pub overdue: Option<Duration>,
}

pub(crate) fn counters(topic: &TopicInner) -> Result<Vec<QueueCounters>> {
    let (layout, writer) = (topic.layout()?, Writer::of(topic));
    let each =
        layout.queues.iter().map(|member| (member.log.number, count(&member.compactor, &writer)));
    let mut all: BTreeMap<_, _> = each.collect();
    for family in layout.families().iter() {
        note_family(family, &writer, &mut all);
    }
    // Only a topic with a deadline has its directories listed.
    let lag = layout.queues.first().and_then(|member| erasure_lag(&member.log));
    for (log, aside) in set_aside(&layout, |_| lag.is_some()) {
        if let Some(counters) = all.get_mut(&log.number) {
            counters.overdue =
                counters.overdue.max(aside.since.and_then(|since| overdue_since(log, since)));
        }
    }
    Ok(all.into_values().collect())
}

fn count(member: &QueueCompactor, writer: &Writer) -> QueueCounters {
    let (log, version) = (&member.log, member.log.current());
    let summaries = || version.segments.iter().map(|segment| segment.summary());
    let messages = log.with_view(Log::written_view, |view| view.slice().count());
    QueueCounters {
        queue: log.number,
        start: version.watermarks.log_start,
        end: log.ends.committed(),
        bytes: summaries().map(|summary| summary.len).sum(),
        garbage_bytes: 0,
        failing: messages.is_err() || writer.note(member).error.is_some(),
        messages: messages.unwrap_or_else(|_| summaries().map(|summary| summary.messages).sum()),
        overdue: None,
    }
}

/// Adds what is known only of a family as a whole.
fn note_family(
    family: &[Arc<QueueCompactor>],
    writer: &Writer,
    all: &mut BTreeMap<u32, QueueCounters>,
) {
    let estimate = family[0].last_estimate();
    let retired_since = family.iter().filter_map(|member| writer.note(member).obsolete_since).min();
    for (place, QueueCompactor { log, .. }) in family.iter().map(Arc::as_ref).enumerate() {
        let Some(counters) = all.get_mut(&log.number) else { continue };
        counters.garbage_bytes = estimate.as_ref().map_or(0, |known| garbage(log, known, place));
        counters.overdue = overdue(log, retired_since);
    }
}

/// A segment that was rewritten since the estimate has another id, and counts as clean.
fn garbage(log: &Log, estimate: &GarbageEstimate, place: usize) -> u64 {
    let estimated = estimate.queues.get(place).into_iter().flatten();
    let dead: HashMap<_, _> = estimated.map(|(id, garbage)| (*id, garbage.dead)).collect();
    log.current().segments.iter().filter_map(|segment| dead.get(&segment.id)).sum()
}
