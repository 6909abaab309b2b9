//! Statistics and health.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use self::CompactionState::*;
use super::status::WriterProcess;
use super::{Layout, TopicInner};
use crate::compaction::{self, CompactionReport, Family, GarbageEstimate, QueueCompactor};
use crate::config::millis;
use crate::error::{Error, Result};
use crate::format::status::QueueReport;
use crate::fs::parse_quarantined;
use crate::log::{Log, OpenTransaction, Recovery, View};
use crate::segment::Segment;
use crate::time::Trust;

/// The statistics and health of one queue.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct QueueStats {
    /// The queue's number.
    pub queue: u32,
    /// Whether it was split or merged.
    pub sealed: bool,
    /// Retention and trimming have dropped everything below this offset.
    pub start: u64,
    /// The end of what is committed.
    pub end: u64,
    /// The first offset of any undecided transaction, or else `end`.
    pub last_stable: u64,
    /// The end of what is on disk.
    pub synced: u64,
    /// The next offset that it will assign.
    pub written: u64,
    /// The exact number of messages that it stores, tombstones included. Undecided and aborted ones
    /// do not count.
    pub messages: u64,
    /// The number of tombstones in its files.
    pub tombstones: u64,
    /// The bytes of its segments.
    pub bytes: u64,
    /// The bytes of its key index.
    pub index_bytes: u64,
    /// About how many bytes compaction could free now.
    pub garbage_bytes: u64,
    /// Its segments, in offset order.
    pub segments: Vec<SegmentStats>,
    /// Every tombstone that was dropped had a lower offset.
    pub dropped_below: u64,
    /// No file holds a value that a message below this offset replaced or deleted.
    pub erased_below: u64,
    /// An erasure deadline that was missed.
    pub overdue: Option<Overdue>,
    /// What compaction is doing with it, or why it does nothing.
    pub compaction: CompactionState,
    /// The group that its due tombstones wait for. Of several, the one that is furthest behind.
    pub held_by_group: Option<String>,
    /// Its oldest open transaction. Compaction and readers of committed messages stop there.
    pub held_by_transaction: Option<OpenTransaction>,
    /// What compaction has done to it since the store was opened.
    pub compacted: CompactionReport,
    /// What is wrong with it or with its background work, if anything.
    #[doc(alias("error", "health"))]
    pub trouble: Option<Error>,
    /// What recovery truncated or skipped at its last open, if anything.
    pub recovery: Option<Recovery>,
    /// The files that a repair set aside. Nothing in them is erased until someone removes them.
    #[doc(alias = "quarantined")]
    pub set_aside: Vec<PathBuf>,
}

/// The statistics of one segment.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SegmentStats {
    /// Its file.
    pub file: PathBuf,
    /// The offsets that it covers.
    pub offsets: Range<u64>,
    /// The number of messages in it.
    pub messages: u64,
    /// Its size in bytes.
    pub bytes: u64,
    /// About how many of them compaction could free now.
    pub garbage_bytes: u64,
}

/// An erasure that `max.compaction.lag.ms` asked for and that is not known to be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Overdue {
    /// How long ago the deadline passed.
    pub by: Duration,
    /// What delays it.
    pub cause: CompactionState,
}

/// Why a queue is not more compacted than it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum CompactionState {
    /// It has no garbage.
    Clean,
    /// Its policy has no `compact`.
    Off,
    /// Its share of garbage is below `min.cleanable.dirty.ratio`.
    BelowRatio,
    /// Some of its messages are younger than `min.compaction.lag.ms`.
    InsideLag,
    /// Some of its messages are above the host's high watermark.
    AboveHighWatermark,
    /// An open snapshot holds its old files or its tombstones.
    HeldBySnapshot,
    /// Segments that a repair set aside, here or in an ancestor, may hold old values.
    SetAside,
    /// Compaction is due, and is about to start.
    Due,
    /// Compaction is under way.
    Running,
    /// Compaction is due, but paused.
    Paused,
    /// Compaction is due, but no process has the store open for writing.
    NotRunning,
    /// Something is failing: see [`QueueStats::trouble`].
    Failing,
    /// Its due tombstones wait for a group: see [`QueueStats::held_by_group`].
    HeldByGroup,
    /// A transaction is open: see [`QueueStats::held_by_transaction`].
    HeldByTransaction,
}

/// The statistics of queue `only`, or of all.
pub(crate) fn stats(topic: &TopicInner, only: Option<u32>) -> Result<Vec<QueueStats>> {
    let (layout, writer) = (topic.layout()?, WriterProcess::of(topic));
    let wanted = |queue: &Arc<QueueCompactor>| only.is_none_or(|only| only == queue.log.number);
    let mut all = BTreeMap::new();
    for family in layout.families().iter().filter(|family| family.iter().any(wanted)) {
        let estimate = || compaction::estimate_garbage(family, &mut |_| Ok(()));
        let estimate = topic.config().cleanup_policy.compacts().then(estimate).transpose();
        let reports: Vec<_> = family.iter().map(|queue| writer.report(queue)).collect();
        let obsolete_since = reports.iter().filter_map(|report| report.obsolete_since).min();
        let context = FamilyStats { family, writer: &writer, reports, estimate };
        for (index, queue) in family.iter().enumerate().filter(|(_, queue)| wanted(queue)) {
            let mut stats = basic_stats(queue, &writer);
            stats.compaction = context.complete(index, &mut stats).unwrap_or_else(|error| {
                stats.trouble.get_or_insert(error);
                Failing
            });
            // No group can delay an erasure, and a queue that looks clean waits only for an expiry.
            let cause = match stats.compaction {
                Clean | HeldByGroup if writer.is_absent() => NotRunning,
                Clean | HeldByGroup => Due,
                state => state,
            };
            stats.overdue = overdue(&queue.log, obsolete_since).map(|by| Overdue { by, cause });
            all.insert(stats.queue, stats);
        }
    }
    let queues = layout.queues.iter().map(|queue| &queue.compactor).zip(quarantined(&layout, only));
    let finish = |(queue, Quarantined { paths, since }): (&Arc<QueueCompactor>, _)| {
        // An empty queue with children belongs to no family.
        let log = &queue.log;
        let mut stats = all.remove(&log.number).unwrap_or_else(|| basic_stats(queue, &writer));
        stats.set_aside = paths;
        if let Some(since) = since {
            let overdue = overdue_since(log, since).map(|by| Overdue { by, cause: SetAside });
            (stats.erased_below, stats.overdue) = (0, overdue.or(stats.overdue));
            stats.compaction = if stats.compaction == Clean { SetAside } else { stats.compaction };
        }
        stats
    };
    Ok(queues.filter(|(queue, _)| wanted(queue)).map(finish).collect())
}

/// What the statistics of one family's queues have in common.
struct FamilyStats<'a> {
    family: &'a Family,
    writer: &'a WriterProcess,
    /// One for each queue.
    reports: Vec<QueueReport>,
    /// `None` if the topic is not compacted.
    estimate: Result<Option<Arc<GarbageEstimate>>>,
}

impl FamilyStats<'_> {
    /// Adds the figures that need reads to the `stats` of queue `index`, and returns its state.
    fn complete(&self, index: usize, stats: &mut QueueStats) -> Result<CompactionState> {
        let Self { family, writer, reports, .. } = self;
        let (queue, log, estimate) = (&family[index], &family[index].log, self.estimate.clone()?);
        stats.messages = log.with_view(Log::written_view, |view| view.slice().count())?;
        let Some(estimate) = estimate else { return Ok(Off) };
        let garbage = estimate.queues[index].iter();
        let garbage: HashMap<_, _> =
            garbage.map(|(id, it)| (log.dir.path.join(id.file_name()), it.dead)).collect();
        for segment in &mut stats.segments {
            segment.garbage_bytes =
                garbage.get(&segment.file).map_or(0, |it| segment.bytes.min(*it));
            stats.garbage_bytes += segment.garbage_bytes;
        }
        let in_obsolete = reports[..=index].iter().filter_map(|it| it.fully_compacted_to).min();
        stats.erased_below = stats.erased_below.min(in_obsolete.unwrap_or(u64::MAX));
        let due = estimate.total().reaches(log.config().min_cleanable_dirty_ratio)
            || compaction::is_due(family)?;
        stats.held_by_group = compaction::holding_group(family, queue)?.map(|it| it.to_string());
        let findings = Findings {
            is_failing: stats.trouble.is_some(),
            is_due: due,
            has_tombstones: stats.tombstones != 0,
            is_held_by_group: stats.held_by_group.is_some(),
            is_held_by_transaction: stats.held_by_transaction.is_some(),
            is_lagged: estimate.is_lagged(index),
            has_garbage: stats.garbage_bytes != 0,
        };
        Ok(findings.state((family, index), reports, writer))
    }
}

/// What decides the state of a compacted queue, besides the reports on its family.
pub(super) struct Findings {
    pub is_failing: bool,
    pub is_due: bool,
    pub has_tombstones: bool,
    pub is_held_by_group: bool,
    pub is_held_by_transaction: bool,
    pub is_lagged: bool,
    pub has_garbage: bool,
}

impl Findings {
    pub(super) fn state(
        &self,
        (family, index): (&Family, usize),
        reports: &[QueueReport],
        writer: &WriterProcess,
    ) -> CompactionState {
        let (queue, ends) = (&family[index], &family[index].log.ends);
        let is_pinned = reports.iter().any(|report| report.pinned);
        let has_obsolete = reports[..=index].iter().any(|it| it.fully_compacted_to.is_some());
        match () {
            () if self.is_failing || reports[0].error.is_some() => Failing,
            () if writer.is_compacting(queue) => Running,
            () if self.is_due && writer.is_absent() => NotRunning,
            () if self.is_due && writer.is_paused => Paused,
            () if self.is_due => Due,
            () if is_pinned && (has_obsolete || self.has_tombstones) => HeldBySnapshot,
            () if self.is_held_by_group => HeldByGroup,
            () if self.is_held_by_transaction => HeldByTransaction,
            () if ends.high_watermark() < ends.acknowledged() => AboveHighWatermark,
            () if self.is_lagged => InsideLag,
            () if self.has_garbage => BelowRatio,
            () => Clean,
        }
    }
}

/// The statistics that are known without reading any file.
fn basic_stats(queue: &QueueCompactor, writer: &WriterProcess) -> QueueStats {
    let (log, version, indexed) = (&queue.log, queue.log.current(), queue.index.versions.current());
    let tombstones = version.segments.iter().filter_map(|segment| segment.summary().tombstones);
    let describe = |segment: &Arc<Segment>| {
        let (summary, file) = (segment.summary(), segment.file.path());
        let (offsets, messages) = (segment.base..summary.end, summary.messages);
        SegmentStats { file, offsets, messages, bytes: summary.len, garbage_bytes: 0 }
    };
    QueueStats {
        queue: log.number,
        sealed: log.ends.has_children(),
        start: version.watermarks.log_start,
        end: log.ends.committed(),
        last_stable: log.transactions().last_stable(),
        synced: log.ends.synced(),
        written: log.ends.written(),
        messages: version.messages(),
        tombstones: tombstones.map(|tombstones| tombstones.count).sum(),
        bytes: version.bytes(),
        index_bytes: indexed.index.runs().map(|run| run.file_len()).sum(),
        garbage_bytes: 0,
        segments: version.segments.iter().map(describe).collect(),
        dropped_below: version.watermarks.tombstones_dropped_to,
        erased_below: version.watermarks.fully_compacted_to,
        overdue: None,
        compaction: Clean,
        held_by_group: None,
        held_by_transaction: log.transactions().open().into_iter().next(),
        compacted: queue.totals(),
        trouble: writer.report(queue).error,
        recovery: log.recovery.report(),
        set_aside: Vec::new(),
    }
}

/// The files that a repair has quarantined in one queue.
pub(super) struct Quarantined {
    paths: Vec<PathBuf>,
    /// Since when quarantined values in the queue or its ancestors have waited for erasure.
    pub since: Option<u64>,
}

/// One entry for each queue of the layout. With `only`, just that queue's is complete.
pub(super) fn quarantined(layout: &Layout, only: Option<u32>) -> Vec<Quarantined> {
    let mut all = Vec::<Quarantined>::new();
    for (node, log) in layout.file.nodes.iter().zip(layout.queues.iter().map(|queue| &queue.log)) {
        let matters = only.is_none_or(|only| only == log.number) || log.ends.has_children();
        let mut names = if matters { log.dir.list().unwrap_or_default() } else { Vec::new() };
        names.retain(|name| parse_quarantined(name).is_some());
        let own = names.iter().filter_map(|name| parse_quarantined(name));
        let own = own.filter(|(name, _)| name.ends_with(".seg")).map(|(_, since)| since);
        let since = node.parents.iter().filter_map(|it| all[*it as usize].since).chain(own).min();
        let paths = names.iter().map(|name| log.dir.path.join(name)).collect();
        all.push(Quarantined { paths, since });
    }
    all
}

/// By how long an erasure deadline was missed, in the queue's files or its family's obsolete ones.
pub(super) fn overdue(log: &Log, obsolete_since: Option<u64>) -> Option<Duration> {
    let (lag, now) = (log.config().erasure_lag()?, log.env().now());
    let wait = |view: &View| compaction::erasure_wait(view, millis(lag), &now, Trust::Visible);
    let stored = match log.with_view(Log::written_view, wait) {
        Ok(waited) => waited.and_then(|waited| missed_by(lag, waited)),
        Err(_) => overdue_since(log, log.written_view().ok()?.oldest_time()?),
    };
    stored.max(obsolete_since.and_then(|since| overdue_since(log, since)))
}

/// By how long the deadline was missed for a value that was replaced at append time `since`.
pub(super) fn overdue_since(log: &Log, since: u64) -> Option<Duration> {
    missed_by(log.config().erasure_lag()?, log.env().now().age(since, Trust::Visible))
}

fn missed_by(lag: Duration, waited: u64) -> Option<Duration> {
    Duration::from_millis(waited).checked_sub(lag).filter(|by| !by.is_zero())
}
