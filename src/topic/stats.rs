//! Statistics and health.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::TopicInner;
use super::layout::Layout;
use super::status::Writer;
use crate::compaction::QueueCompactor;
use crate::compaction::{self, CompactionReport, GarbageEstimate};
use crate::config::millis;
use crate::error::{Error, Result};
use crate::format::status::QueueReport;
use crate::fs::parse_quarantined;
use crate::log::{Log, Recovery, View};
use crate::time::Trust;

/// How one queue stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueStats {
    /// Its number.
    pub queue: u32,
    /// Whether it was split or merged.
    pub sealed: bool,
    /// Retention and trimming have dropped everything below this offset.
    pub start: u64,
    /// The end of what is committed.
    pub end: u64,
    /// The end of what is on disk.
    pub synced: u64,
    /// The next offset that it will assign.
    pub written: u64,
    /// The true number of messages that it stores, tombstones included.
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
    /// Every tombstone that was dropped lay below this offset.
    pub dropped_below: u64,
    /// No file holds a value that a message below this offset replaced or deleted.
    pub erased_below: u64,
    /// An erasure deadline that was missed.
    pub overdue: Option<Overdue>,
    /// What compaction is doing about it, or why nothing.
    pub compaction: CompactionState,
    /// The group that its due tombstones wait for. Of several, the one that is furthest behind.
    pub held_by_group: Option<String>,
    /// What compaction has done to it since the store was opened.
    pub compacted: CompactionReport,
    /// What is wrong with it or with its background work, if anything.
    pub trouble: Option<Error>,
    /// What its last open cut off or skipped, if anything.
    pub recovery: Option<Recovery>,
    /// The files that a repair set aside. Nothing in them is erased until someone removes them.
    pub set_aside: Vec<PathBuf>,
}

/// How one segment stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SegmentStats {
    /// Its file.
    pub file: PathBuf,
    /// The offsets that it covers.
    pub offsets: Range<u64>,
    /// The number of messages in it.
    pub messages: u64,
    /// Its bytes.
    pub bytes: u64,
    /// About how many of them compaction could free now.
    pub garbage_bytes: u64,
}

/// An erasure that `max.compaction.lag.ms` asked for and that is not known to be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overdue {
    /// How long ago the deadline passed.
    pub by: Duration,
    /// What holds it back.
    pub cause: CompactionState,
}

/// Why a queue is not more compacted than it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// The statistics of queue `only`, or of all.
pub(crate) fn stats(topic: &TopicInner, only: Option<u32>) -> Result<Vec<QueueStats>> {
    let (layout, writer) = (topic.layout()?, Writer::of(topic));
    let wanted = |member: &Arc<QueueCompactor>| only.is_none_or(|only| only == member.log.number);
    let mut all = BTreeMap::new();
    for family in layout.families().iter().filter(|family| family.iter().any(wanted)) {
        let compacts = topic.config().cleanup_policy.compacts();
        let estimated =
            compacts.then(|| compaction::estimate_garbage(family, &mut |_| Ok(()))).transpose();
        let held = Held::of(family, &writer);
        for (place, member) in family.iter().enumerate().filter(|(_, member)| wanted(member)) {
            let mut stats = plain_stats(member, &writer);
            let judged = estimated.clone().and_then(|estimate| {
                judge(topic, family, place, estimate.as_deref(), &held, &mut stats)
            });
            if let Err(error) = judged {
                stats.trouble.get_or_insert(error);
                stats.compaction = CompactionState::Failing;
            }
            let cause = delay(stats.compaction, &writer);
            stats.overdue =
                overdue(&member.log, held.retired_since).map(|by| Overdue { by, cause });
            all.insert(stats.queue, stats);
        }
    }
    // A sealed queue that is empty belongs to no family.
    for member in layout.queues.iter().map(|queue| &queue.compactor).filter(|member| wanted(member))
    {
        all.entry(member.log.number).or_insert_with(|| plain_stats(member, &writer));
    }
    note_set_aside(&layout, &mut all);
    Ok(all.into_values().collect())
}

/// Adds what takes reading: the true count, the garbage, and the state of compaction.
fn judge(
    topic: &TopicInner,
    family: &[Arc<QueueCompactor>],
    place: usize,
    estimate: Option<&GarbageEstimate>,
    held: &Held<'_>,
    stats: &mut QueueStats,
) -> Result<()> {
    let (member, log) = (&family[place], &family[place].log);
    stats.messages = log.with_view(Log::written_view, |view| view.slice().count())?;
    let Some(estimate) = estimate else {
        stats.compaction = CompactionState::Off;
        return Ok(());
    };
    let garbage: std::collections::HashMap<_, _> = estimate.queues[place]
        .iter()
        .map(|(id, garbage)| (log.dir.path.join(id.file_name()), garbage.dead))
        .collect();
    for segment in &mut stats.segments {
        segment.garbage_bytes =
            garbage.get(&segment.file).map_or(0, |dead| segment.bytes.min(*dead));
        stats.garbage_bytes += segment.garbage_bytes;
    }
    let retired = held.notes[..=place].iter().filter_map(|note| note.fully_compacted_to).min();
    stats.erased_below =
        retired.map_or(stats.erased_below, |erased| erased.min(stats.erased_below));
    let due = estimate.total().reaches(topic.config().min_cleanable_dirty_ratio)
        || compaction::is_due(family)?;
    stats.held_by_group = compaction::holding_group(family, member)?.map(|name| name.to_string());
    stats.compaction = match () {
        () if stats.trouble.is_some() || held.notes[0].error.is_some() => CompactionState::Failing,
        () if held.writer.is_compacting(member) => CompactionState::Running,
        () if due && held.writer.is_absent() => CompactionState::NotRunning,
        () if due && held.writer.is_paused() => CompactionState::Paused,
        () if due => CompactionState::Due,
        () if held.pinned && (retired.is_some() || stats.tombstones != 0) => {
            CompactionState::HeldBySnapshot
        }
        () if stats.held_by_group.is_some() => CompactionState::HeldByGroup,
        () if log.ends.high_watermark() < log.ends.acknowledged() => {
            CompactionState::AboveHighWatermark
        }
        () if estimate.is_lagged(place) => CompactionState::InsideLag,
        () if stats.garbage_bytes != 0 => CompactionState::BelowRatio,
        () => CompactionState::Clean,
    };
    Ok(())
}

/// What holds a family back, beyond what its files say.
struct Held<'a> {
    writer: &'a Writer,
    /// One for each queue.
    notes: Vec<QueueReport>,
    pinned: bool,
    retired_since: Option<u64>,
}

impl<'a> Held<'a> {
    fn of(family: &[Arc<QueueCompactor>], writer: &'a Writer) -> Self {
        let notes: Vec<_> = family.iter().map(|member| writer.note(member)).collect();
        let pinned = notes.iter().any(|note| note.pinned);
        let retired_since = notes.iter().filter_map(|note| note.obsolete_since).min();
        Self { writer, notes, pinned, retired_since }
    }
}

/// What holds an erasure back. No group can, and a queue that looks clean waits only for an expiry.
fn delay(state: CompactionState, writer: &Writer) -> CompactionState {
    match state {
        CompactionState::Clean | CompactionState::HeldByGroup if writer.is_absent() => {
            CompactionState::NotRunning
        }
        CompactionState::Clean | CompactionState::HeldByGroup => CompactionState::Due,
        state => state,
    }
}

/// What is known without reading any file.
fn plain_stats(member: &QueueCompactor, writer: &Writer) -> QueueStats {
    let (log, version) = (&member.log, member.log.current());
    let summaries = || version.segments.iter().map(|segment| segment.summary());
    let describe = |segment: &Arc<crate::segment::Segment>| {
        let (summary, file) = (segment.summary(), segment.file.path());
        SegmentStats {
            file,
            offsets: segment.base..summary.end,
            messages: summary.messages,
            bytes: summary.len,
            garbage_bytes: 0,
        }
    };
    QueueStats {
        queue: log.number,
        sealed: log.ends.has_children(),
        start: version.watermarks.log_start,
        end: log.ends.committed(),
        synced: log.ends.synced(),
        written: log.ends.written(),
        messages: summaries().map(|summary| summary.messages).sum(),
        tombstones: summaries()
            .filter_map(|summary| summary.tombstones)
            .map(|tombstones| tombstones.count)
            .sum(),
        bytes: summaries().map(|summary| summary.len).sum(),
        index_bytes: member
            .index
            .versions
            .current()
            .index
            .runs
            .iter()
            .map(|run| run.header.file_len())
            .sum(),
        garbage_bytes: 0,
        segments: version.segments.iter().map(describe).collect(),
        dropped_below: version.watermarks.tombstones_dropped_to,
        erased_below: version.watermarks.fully_compacted_to,
        overdue: None,
        compaction: CompactionState::Clean,
        held_by_group: None,
        compacted: member.totals(),
        trouble: writer.note(member).error,
        recovery: log.recovery.report(),
        set_aside: Vec::new(),
    }
}

/// What a repair has set aside in one queue.
pub(super) struct SetAside {
    names: Vec<String>,
    /// Since when values that are set aside in it or in its ancestors have waited.
    pub since: Option<u64>,
}

/// What is set aside in each of the queues that are `wanted`.
pub(super) fn set_aside(layout: &Layout, wanted: impl Fn(&Log) -> bool) -> Vec<(&Log, SetAside)> {
    let (mut waiting, mut all) = (Vec::<Option<u64>>::new(), Vec::new());
    let any_wanted = layout.queues.iter().any(|member| wanted(&member.log));
    for (node, member) in layout.file.nodes.iter().zip(&layout.queues) {
        let log = &*member.log;
        let matters = wanted(log) || (any_wanted && log.ends.has_children());
        let mut names = if matters { log.dir.list().unwrap_or_default() } else { Vec::new() };
        names.retain(|name| parse_quarantined(name).is_some());
        let own = names.iter().filter_map(|name| parse_quarantined(name));
        let own = own.filter(|(name, _)| name.ends_with(".seg")).map(|(_, since)| since);
        let since =
            node.parents.iter().filter_map(|parent| waiting[*parent as usize]).chain(own).min();
        waiting.push(since);
        if wanted(log) {
            all.push((log, SetAside { names, since }));
        }
    }
    all
}

/// Adds the files that a repair set aside, and what they mean for erasure.
fn note_set_aside(layout: &Layout, all: &mut BTreeMap<u32, QueueStats>) {
    for (log, SetAside { names, since }) in set_aside(layout, |log| all.contains_key(&log.number)) {
        let Some(stats) = all.get_mut(&log.number) else { continue };
        stats.set_aside = names.iter().map(|name| log.dir.path.join(name)).collect();
        let Some(since) = since else { continue };
        stats.erased_below = 0;
        let overdue =
            overdue_since(log, since).map(|by| Overdue { by, cause: CompactionState::SetAside });
        stats.overdue = overdue.or(stats.overdue);
        if stats.compaction == CompactionState::Clean {
            stats.compaction = CompactionState::SetAside;
        }
    }
}

/// By how much a value has missed its erasure, in the queue's files or its family's retired ones.
pub(super) fn overdue(log: &Log, retired_since: Option<u64>) -> Option<Duration> {
    let (lag, now) = (erasure_lag(log)?, log.env().now());
    let wait = |view: &View| compaction::erasure_wait(view, millis(lag), &now, Trust::Visible);
    let stored = match log.with_view(Log::written_view, wait) {
        Ok(waited) => waited.and_then(|waited| missed_by(lag, waited)),
        Err(_) => overdue_since(log, log.written_view().ok()?.oldest_time()?),
    };
    stored.max(retired_since.and_then(|since| overdue_since(log, since)))
}

/// The same for a value that was replaced at the append time `since`.
pub(super) fn overdue_since(log: &Log, since: u64) -> Option<Duration> {
    missed_by(erasure_lag(log)?, log.env().now().age(since, Trust::Visible))
}

/// How long a replaced value may wait for its erasure.
pub(super) fn erasure_lag(log: &Log) -> Option<Duration> {
    let config = log.config();
    config.max_compaction_lag.filter(|_| config.cleanup_policy.compacts())
}

fn missed_by(lag: Duration, waited: u64) -> Option<Duration> {
    Duration::from_millis(waited).checked_sub(lag).filter(|by| !by.is_zero())
}
