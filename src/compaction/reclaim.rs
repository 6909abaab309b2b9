//! Compaction to free disk space. It ignores the dirty ratio, and takes cheap segments first.
//!
//! It removes only trimmed and superseded messages, which is correct in any order. Tombstones and
//! watermarks must go in offset order, so it leaves those to a pass.

use std::cmp::Reverse;
use std::sync::Arc;

use super::cleanable::Cleanable;
use super::control::IndexRebuild;
use super::dedup::{Dedup, GarbageStats};
use super::estimate::{GarbageEstimate, estimate_garbage};
use super::fit::{self, RewriteMode};
use super::job::{Ancestry, CompactionJob};
use super::rewrite::{Rewrite, map_conflict};
use super::tombstones::Urgency;
use super::{CompactionControl, CompactionReport, Family, QueueCompactor, merge, pass, picker};
use crate::disk::Sharing;
use crate::error::{ErrorKind, Result};
use crate::fs::Purpose;
use crate::log::Log;
use crate::runtime::{Task, ThrottleFn};
use crate::segment::Segment;

/// Which segments are worth rewriting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReclaimLevel {
    /// Those of which at least an eighth is garbage.
    Profitable,
    /// All with any garbage, and those with due tombstones.
    Exhaustive,
}

impl ReclaimLevel {
    fn includes(self, garbage: u64, len: u64) -> bool {
        garbage != 0 && (self == Self::Exhaustive || garbage >= len / 8)
    }
}

/// How much space to reclaim.
#[derive(Clone, Copy)]
pub(crate) struct ReclaimGoal {
    pub level: ReclaimLevel,
    /// The goal is reached once this many bytes are spare for this purpose, with the reserve full.
    pub spare: (Purpose, u64),
}

impl ReclaimGoal {
    /// All that `level` allows.
    pub(crate) fn all(level: ReclaimLevel) -> Self {
        Self { level, spare: (Purpose::Data, u64::MAX) }
    }

    fn is_reached(&self, log: &Log) -> bool {
        let (space, (purpose, bytes)) = (&log.env().space, self.spare);
        bytes != u64::MAX && space.spare_bytes(purpose) >= bytes + space.reserve.missing()
    }
}

/// The state of a family before an attempt to reclaim space. If the attempt frees nothing, this is
/// kept, so that the next refused write does not pay for another dedup.
pub(super) struct ReclaimAttempt {
    estimate: Arc<GarbageEstimate>,
    level: ReclaimLevel,
    /// The number of segments that seemed worth rewriting.
    candidates: usize,
    free: u64,
}

impl ReclaimAttempt {
    fn new(family: &Family, level: ReclaimLevel, throttle: ThrottleFn<'_>) -> Result<Self> {
        let (estimate, mut candidates) = (estimate_garbage(family, throttle)?, 0);
        for (queue, garbage) in family.iter().zip(&estimate.queues) {
            let version = queue.index.versions.current();
            // A run counts a deleted value as live once its tombstone is dropped.
            let may_hide_garbage = level == ReclaimLevel::Exhaustive
                && version.index.predates(
                    version.log.watermarks.tombstones_dropped_to,
                    version.log.manifest.rewrites,
                );
            for (segment, (_, garbage)) in version.log.segments.iter().zip(garbage) {
                let len = segment.summary().len;
                let mode = || rewrite_mode(&queue.log, segment, len.saturating_sub(garbage.dead));
                let is_wanted = may_hide_garbage || level.includes(garbage.dead, len);
                candidates += usize::from(is_wanted && mode() != RewriteMode::Impossible);
            }
        }
        Ok(Self { estimate, level, candidates, free: family[0].log.env().space.free_bytes() })
    }

    fn rules_out(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.estimate, &next.estimate)
            && next.level <= self.level
            && next.candidates <= self.candidates
            && next.free / 2 <= self.free
    }
}

/// Frees space, starting with the family that has most garbage, until `goal` is reached or
/// `stopped` says so. A family's failure shows in its health, and does not stop the others.
pub(crate) fn reclaim(
    families: &[Vec<Arc<QueueCompactor>>],
    goal: ReclaimGoal,
    control: &CompactionControl,
    stopped: &mut dyn FnMut() -> bool,
    report: &mut CompactionReport,
) -> Result<()> {
    let mut ranked = Vec::new();
    for family in families {
        control.check(&[], stopped())?;
        _ = family[0].log.attempt(Task::Reclaim, || {
            let garbage = garbage_bytes(family, &mut |_| control.check(family, stopped()));
            ranked.push((Reverse(*garbage.as_ref().unwrap_or(&0)), family));
            // Even if the family fails as a whole, each queue may still remove its own garbage.
            if family.len() > 1 { Ok(()) } else { garbage.map(drop) }
        });
    }
    ranked.sort_by_key(|(garbage, _)| *garbage);
    for (_, family) in ranked {
        control.check(&[], stopped())?;
        if goal.is_reached(&family[0].log) {
            break;
        }
        let _locks: Vec<_> = family.iter().map(|queue| queue.lock()).collect();
        let memory = control.take_memory(IndexRebuild::Concurrent);
        let mut run = |family: &Family, ancestry| {
            let (budget, throttle) = (memory.budget(), &mut |_| control.check(family, stopped()));
            let job = &mut CompactionJob {
                family,
                ancestry,
                urgency: Urgency::Now,
                budget,
                throttle,
                report,
            };
            ignore_disk_full(reclaim_family(job, goal))
        };
        _ = family[0].log.attempt(Task::Reclaim, || {
            run(family, Ancestry::Complete).inspect_err(|_| {
                let each = family.chunks(1).filter(|_| family.len() > 1);
                each.for_each(|queue| _ = run(queue, Ancestry::Partial));
            })
        });
    }
    Ok(())
}

/// Frees the trimmed front of a queue's first segment, unless the queue is being compacted or the
/// gain is small next to the spare space. A large disk can stay low for good, and retention would
/// otherwise have each segment copied again every time that it passes another eighth of it.
pub(crate) fn reclaim_trimmed(
    queue: &QueueCompactor,
    throttle: ThrottleFn<'_>,
) -> Result<CompactionReport> {
    let mut report = CompactionReport::default();
    let Some(_lock) = queue.try_lock() else { return Ok(report) };
    queue.log.attempt(Task::Reclaim, || {
        let min_bytes = queue.log.env().space.last_spare() / 8;
        if trimmed(&queue.log)?.is_none_or(|(_, bytes)| bytes < min_bytes) {
            return Ok(());
        }
        ignore_disk_full(remove_trimmed(queue, ReclaimLevel::Profitable, throttle, &mut report))
    })?;
    Ok(report)
}

/// Work that lacks space is left until there is more.
fn ignore_disk_full(done: Result<()>) -> Result<()> {
    done.or_else(|error| if error.kind() == ErrorKind::DiskFull { Ok(()) } else { Err(error) })
}

/// Syncs a queue, since only a synced message supersedes another. A queue that has no space to
/// finish its recovery cannot sync, but its garbage can still be removed.
fn sync(queue: &QueueCompactor) -> Result<()> {
    let sync = |()| if queue.needs_sync(&queue.log.config()) { queue.log.sync() } else { Ok(()) };
    ignore_disk_full(queue.log.finish_recovery().and_then(sync))
}

fn garbage_bytes(family: &Family, throttle: ThrottleFn<'_>) -> Result<u64> {
    family.iter().try_for_each(|queue| sync(queue))?;
    if family[0].log.config().cleanup_policy.compacts() {
        return Ok(estimate_garbage(family, throttle)?.total().dead);
    }
    family.iter().map(|queue| Ok(trimmed(&queue.log)?.map_or(0, |(_, bytes)| bytes))).sum()
}

/// The first segment, and how many of its bytes lie below the log's start.
fn trimmed(log: &Log) -> Result<Option<(Arc<Segment>, u64)>> {
    log.with_view(Log::view, |view| {
        let Some(first) = view.version.segments.first() else { return Ok(None) };
        Ok(Some((first.clone(), first.bytes_below(view.version.watermarks.log_start)?)))
    })
}

fn remove_trimmed(
    queue: &QueueCompactor,
    level: ReclaimLevel,
    throttle: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let first = trimmed(&queue.log)?.filter(|(it, bytes)| level.includes(*bytes, it.summary().len));
    let Some((first, _)) = first else { return Ok(()) };
    sync(queue)?;
    let input = Cleanable::new(queue, &queue.log.config(), &queue.log.env().now())?;
    let rewrite = Rewrite::new(queue, throttle, report);
    rewrite_segment(&input, rewrite, &first, None, GarbageStats::default())
}

fn reclaim_family(job: &mut CompactionJob<'_>, goal: ReclaimGoal) -> Result<()> {
    let (family, before) = (job.family, *job.report);
    let config = family[0].log.config();
    if !config.cleanup_policy.compacts() {
        return family
            .iter()
            .try_for_each(|it| remove_trimmed(it, goal.level, job.throttle, job.report));
    }
    remove_garbage(job, goal)?;
    if goal.level == ReclaimLevel::Exhaustive
        && !goal.is_reached(&family[0].log)
        && let Some(kind) = picker::pick_for_tombstones(family, &config, job.urgency)?
    {
        pass::run(job, kind)?;
    }
    // Each segment wastes part of a block, and every step leaves a short segment.
    if *job.report == before { Ok(()) } else { merge::run_once(job) }
}

/// Removes superseded and trimmed messages from a family whose compaction locks the caller holds.
pub(super) fn remove_garbage(job: &mut CompactionJob<'_>, goal: ReclaimGoal) -> Result<()> {
    let (oldest, before) = (&job.family[0], *job.report);
    let attempt = ReclaimAttempt::new(job.family, goal.level, job.throttle)?;
    let rules_out = |failed: &ReclaimAttempt| failed.rules_out(&attempt);
    if attempt.candidates == 0 || oldest.picker().failed_reclaim.as_ref().is_some_and(rules_out) {
        return Ok(());
    }
    let (config, now) = (oldest.log.config(), oldest.log.env().now());
    let inputs = job.family.iter().map(|queue| Cleanable::new(queue, &config, &now));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    Cleanable::link(&mut inputs);
    let dedup = Cleanable::dedup(&mut inputs, &config, &now, job.budget)?;
    let done = rewrite_cheapest_first(job, goal, &inputs, dedup);
    done.map_err(|error| Cleanable::map_conflict(&inputs, error))?;
    drop(inputs);
    if *job.report == before && !goal.is_reached(&oldest.log) {
        oldest.picker().failed_reclaim = Some(attempt);
    }
    Ok(())
}

fn rewrite_cheapest_first(
    job: &mut CompactionJob<'_>,
    goal: ReclaimGoal,
    inputs: &[Cleanable<'_>],
    mut dedup: Dedup,
) -> Result<()> {
    let parts = inputs.iter().flat_map(|input| input.segments().iter().map(move |it| (input, it)));
    let (parts, mut next) = (parts.collect::<Vec<_>>(), 0);
    // The dedup reads from the queried part onward, so its windows must be taken in order.
    while next < parts.len() {
        let (window, mut candidates) = (dedup.window_from(next, job.throttle)?, Vec::new());
        next = window.end;
        for part in window {
            let (input, segment) = parts[part];
            let (garbage, len) = (dedup.garbage(part, job.throttle)?, segment.summary().len);
            let output = input.output_bytes(segment, &garbage)?;
            let gain = (len - output).max(garbage.removable_bytes.min(1));
            let has_garbage = garbage.removable_bytes != 0 || input.is_trimmed(segment);
            if has_garbage && goal.level.includes(gain, len) {
                // The cost is the share of the segment that survives, in thousandths.
                candidates.push(((output * 1000).div_ceil(len), part, garbage));
            }
        }
        candidates.sort_by_key(|(cost, ..)| *cost);
        for (cost, part, garbage) in candidates {
            let (input, segment) = parts[part];
            if cost != 0 && goal.is_reached(&input.queue.log) {
                return Ok(());
            }
            let rewrite = Rewrite::new(input.queue, job.throttle, job.report);
            let dedup = Some((&mut dedup, part));
            ignore_disk_full(rewrite_segment(input, rewrite, segment, dedup, garbage))?;
        }
    }
    Ok(())
}

/// Like [`fit::rewrite_mode`], but never for a file with another link, as that frees nothing.
fn rewrite_mode(log: &Log, segment: &Arc<Segment>, bytes: u64) -> RewriteMode {
    match log.obsolete.sharing(segment) {
        Sharing::Linked => RewriteMode::Impossible,
        _ => fit::rewrite_mode(log, segment, bytes),
    }
}

/// Replaces a segment with its survivors, as far as the space allows.
fn rewrite_segment(
    input: &Cleanable<'_>,
    mut rewrite: Rewrite<'_>,
    segment: &Arc<Segment>,
    dedup: Option<(&mut Dedup, usize)>,
    garbage: GarbageStats,
) -> Result<()> {
    input.queue.log.seal_segment(segment)?;
    let (log, mut filter, mut done) = (&input.queue.log, input.filter(dedup, 0), Ok(()));
    let mut mode = rewrite_mode(log, segment, input.output_bytes(segment, &garbage)?);
    if mode == RewriteMode::OneStep {
        let added = rewrite.add(segment, None, &mut filter);
        done = added.and_then(|()| rewrite.commit(|it| input.keep_uncompacted_since(it)));
        // A quota, another writer or a change of codec has taken what seemed to be free.
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) {
            rewrite.abort();
            mode = RewriteMode::Incremental;
        }
    }
    if mode == RewriteMode::Incremental {
        done = fit::rewrite_incrementally(input, &mut rewrite, segment, filter).map(drop);
    }
    done.map_err(|error| map_conflict(log, &input.view, error))
}
