//! The figures of a queue that are cheap enough to be polled.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::TopicInner;
use super::stats::{CompactionState, Findings, overdue, overdue_since, quarantined};
use super::status::WriterProcess;
use crate::compaction::{self, Family, Garbage, GarbageEstimate, QueueCompactor};
use crate::error::Result;
use crate::log::Log;
use crate::segment::Segment;

/// The statistics of one queue that are known without reading its key index.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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
    /// Whether it or its background work has an error, or a read has met damage in a segment that
    /// it still has. [`stats`](crate::Topic::stats) says which.
    pub failing: bool,
    /// How long ago a deadline of `max.compaction.lag.ms` passed, if one was missed.
    pub overdue: Option<Duration>,
    /// What compaction is doing with it, as far as that estimate shows. While compaction is paused
    /// no estimate is made, and every compacted queue counts as `Paused`. It is never `SetAside`.
    pub compaction: CompactionState,
}

pub(crate) fn counters(topic: &TopicInner) -> Result<Vec<QueueCounters>> {
    let (layout, writer) = (topic.layout()?, WriterProcess::of(topic));
    let each = layout.queues.iter().map(|it| (it.log.number, count(&it.compactor, &writer)));
    let mut all: BTreeMap<_, _> = each.collect();
    for family in layout.families() {
        let (estimate, config) = (family[0].last_estimate(), family[0].log.config());
        let reports = Vec::from_iter(family.iter().map(|queue| writer.report(queue)));
        let obsolete_since = reports.iter().filter_map(|it| it.obsolete_since).min();
        let garbage = garbage_left(&family, estimate.as_deref());
        // A paused compactor makes no estimates, so nothing shows that it has no work.
        let is_due =
            writer.is_paused || Garbage::sum(&garbage).reaches(config.min_cleanable_dirty_ratio);
        for (index, queue) in family.iter().enumerate() {
            let Some(counters) = all.get_mut(&queue.log.number) else { continue };
            counters.garbage_bytes = garbage[index].dead;
            counters.overdue = overdue(&queue.log, obsolete_since);
            let has_tombstones =
                queue.log.current().segments.iter().any(|it| it.summary().tombstones.is_some());
            let is_held = || matches!(compaction::holding_group(&family, queue), Ok(Some(_)));
            let findings = || Findings {
                is_failing: counters.failing,
                is_due,
                has_tombstones,
                is_held_by_group: has_tombstones && is_held(),
                is_held_by_transaction: !queue.log.transactions().open().is_empty(),
                is_lagged: estimate.as_ref().is_some_and(|it| it.is_lagged(index)),
                has_garbage: counters.garbage_bytes != 0,
            };
            counters.compaction = match config.cleanup_policy.compacts() {
                true => findings().state((&family, index), &reports, &writer),
                false => CompactionState::Off,
            };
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

/// For each queue, the garbage that `estimate` found in the segments that it still has. One that was
/// rewritten since has another id, and counts as clean.
fn garbage_left(family: &Family, estimate: Option<&GarbageEstimate>) -> Vec<Garbage> {
    let of_queue = |(index, queue): (usize, &Arc<QueueCompactor>)| {
        let found = estimate.and_then(|it| it.queues.get(index));
        let found: HashMap<_, _> = found.into_iter().flatten().copied().collect();
        let clean = |segment: &Segment| Garbage { eligible: segment.summary().len, dead: 0 };
        let version = queue.log.current();
        let each =
            version.segments.iter().map(|it| found.get(&it.id).copied().unwrap_or(clean(it)));
        Garbage::sum(&Vec::from_iter(each))
    };
    family.iter().enumerate().map(of_queue).collect()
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
        compaction: CompactionState::Clean,
    }
}
