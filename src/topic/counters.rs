//! The figures of a queue that are cheap enough to be polled.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::TopicInner;
use super::stats::{overdue, overdue_since, quarantined};
use super::status::WriterProcess;
use crate::compaction::QueueCompactor;
use crate::error::Result;
use crate::log::Log;

/// The statistics of one queue that are known without reading its key index.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueCounters {
    /// The queue's number.
    pub queue: u32,
    /// Retention and trimming have dropped everything below this offset.
    pub start: u64,
    /// The end of what is committed.
    pub end: u64,
    /// The first offset of any undecided transaction, or else `end`.
    pub last_stable: u64,
    /// The exact number of messages that it stores, tombstones included. Undecided and aborted ones
    /// do not count.
    pub messages: u64,
    /// The bytes of its segments.
    pub bytes: u64,
    /// How many of them were garbage in the last estimate of the compactor or of `stats`.
    pub garbage_bytes: u64,
    /// Whether it or its background work has an error. [`stats`](crate::Topic::stats) says which.
    pub failing: bool,
    /// How long ago a deadline of `max.compaction.lag.ms` passed, if one was missed.
    pub overdue: Option<Duration>,
}

pub(crate) fn counters(topic: &TopicInner) -> Result<Vec<QueueCounters>> {
    let (layout, writer) = (topic.layout()?, WriterProcess::of(topic));
    let each = layout.queues.iter().map(|it| (it.log.number, count(&it.compactor, &writer)));
    let mut all: BTreeMap<_, _> = each.collect();
    for family in layout.families() {
        let estimate = family[0].last_estimate();
        let obsolete_since = family.iter().filter_map(|it| writer.report(it).obsolete_since).min();
        for (index, log) in family.iter().map(|queue| &queue.log).enumerate() {
            let Some(counters) = all.get_mut(&log.number) else { continue };
            // A segment that was rewritten since the estimate has another id, and counts as clean.
            let garbage = estimate.iter().filter_map(|it| it.queues.get(index)).flatten();
            let dead: HashMap<_, _> = garbage.map(|(id, garbage)| (*id, garbage.dead)).collect();
            counters.garbage_bytes =
                log.current().segments.iter().filter_map(|it| dead.get(&it.id)).sum();
            counters.overdue = overdue(log, obsolete_since);
        }
    }
    // Only a topic with an erasure deadline has its directories listed.
    if layout.queues.first().is_some_and(|queue| queue.log.config().erasure_lag().is_some()) {
        let queues = layout.queues.iter().zip(quarantined(&layout, None));
        for (counters, (queue, files)) in all.values_mut().zip(queues) {
            let overdue = files.since.and_then(|since| overdue_since(&queue.log, since));
            counters.overdue = counters.overdue.max(overdue);
        }
    }
    Ok(all.into_values().collect())
}

fn count(queue: &QueueCompactor, writer: &WriterProcess) -> QueueCounters {
    let (log, version) = (&queue.log, queue.log.current());
    let messages = log.with_view(Log::written_view, |view| view.slice().count());
    QueueCounters {
        queue: log.number,
        start: version.watermarks.log_start,
        end: log.ends.committed(),
        last_stable: log.transactions().last_stable(),
        bytes: version.bytes(),
        garbage_bytes: 0,
        failing: messages.is_err() || writer.report(queue).error.is_some(),
        messages: messages.unwrap_or_else(|_| version.messages()),
        overdue: None,
    }
}
