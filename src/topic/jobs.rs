//! A topic's background jobs. Each does what is due in one queue, and schedules its own next run.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use super::{Layout, TopicInner, as_of, expiry};
use crate::compaction::{
    self, CompactionProgress, CompactionReport, Driver, ReclaimGoal, ReclaimLevel,
};
use crate::error::{ErrorKind, Result};
use crate::log::Purge;
use crate::queue::QueueInner;
use crate::runtime::{JobKind, NEVER, Task};
use crate::sync::rank;

/// Runs one job of queue `number`, unless that queue or its topic is gone.
pub(crate) fn run(
    topic: &TopicInner,
    number: u32,
    kind: JobKind,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    let layout = topic.last_layout();
    let Some(index) = layout.index_of(number) else { return Ok(()) };
    let queue = &layout.queues[index];
    tracing::trace!(queue = queue.log.dir.owner, ?kind, "running a job");
    let done = match kind {
        JobKind::Flush | JobKind::Writeback => return Ok(()),
        JobKind::Maintain => run_maintenance_job(topic, &layout, index),
        JobKind::Index => queue.run_index_job(),
        JobKind::Compact => return run_compaction_job(&layout, index, driver, report),
    };
    queue.report_status();
    done
}

fn run_maintenance_job(topic: &TopicInner, layout: &Layout, index: usize) -> Result<()> {
    let QueueInner { log, compactor, .. } = &*layout.queues[index];
    log.jobs.begin(JobKind::Maintain);
    let done = log.attempt(Task::Maintain, || maintain(topic, layout, index));
    // Work that has failed, is backing off or was interrupted is tried again. A failed log waits.
    let retry = if log.health.has_failed() { NEVER } else { Duration::ZERO };
    let next = done.as_ref().ok().and_then(|next| *next).unwrap_or(retry);
    log.jobs
        .schedule_debounced(JobKind::Maintain, next.min(compaction::schedule_erasure(compactor)));
    // A truncation of this queue may have dropped tombstones for an ancestor's expired keys.
    for ancestor in layout.ancestors(index).into_iter().map(|index| &layout.queues[index]) {
        if ancestor.expiry.is_outdated(&ancestor.log) {
            ancestor.log.jobs.schedule(JobKind::Maintain, Duration::ZERO);
        }
    }
    done.map(drop)
}

/// Runs a queue's quick maintenance, and returns how long until more is due without a new event.
/// The steps that free space come first, since the others may need it.
fn maintain(topic: &TopicInner, layout: &Layout, index: usize) -> Result<Duration> {
    let queue = &layout.queues[index];
    let freed = free_files(layout, index);
    queue.log.list_segments();
    let recovered =
        queue.log.finish_recovery().and_then(|()| as_of::bound_unknown_removals(layout, index));
    let (rolled, expired) = (queue.roll_if_old(), expiry::expire(topic, queue));
    let is_unfinished = queue.log.obsolete.has_unpinned() || queue.log.has_unlisted_segments();
    let next = freed.and_then(|freed| recovered.map(|()| freed))?.min(rolled?).min(expired?);
    Ok(if is_unfinished { Duration::ZERO } else { next })
}

/// Removes obsolete files and applies retention. Returns how long until retention is due again.
fn free_files(layout: &Layout, index: usize) -> Result<Duration> {
    let log = &layout.queues[index].log;
    let purged = log.purge_obsolete(Purge::UnlessBusy);
    let next = match log.config().cleanup_policy.deletes() {
        false => Ok(NEVER),
        // Retention would uncover the ancestors' older values, so it waits until they are empty.
        true if layout.ancestors_hold_messages(index) => Ok(Duration::ZERO),
        true => compaction::apply_retention(log),
    };
    purged.and(next)
}

/// All queues that splits and merges have related to the one at `index` share this job.
fn run_compaction_job(
    layout: &Layout,
    index: usize,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    let Some(related) = layout.related_to_oldest(index) else { return Ok(()) };
    let queues = || related.iter().map(|index| &layout.queues[*index]);
    queues().for_each(|queue| queue.log.jobs.begin(JobKind::Compact));
    let ancestors = &|number| layout.ancestors(number as usize);
    let compact = |family: Vec<_>| compaction::compact_if_due(&family, ancestors, driver, report);
    let done = layout.families_in(related).into_iter().map(compact).fold(Ok(()), Result::and);
    queues().for_each(|queue| queue.report_status());
    done
}

/// Runs the maintenance that frees space and needs none, for a writer that lacks room. Errors are
/// ignored, since the queues' own jobs will meet and report them.
pub(crate) fn free_all_files(layout: &Layout) {
    let healthy = (0..layout.queues.len()).filter(|it| !layout.queues[*it].log.health.has_failed());
    healthy.for_each(|index| _ = free_files(layout, index));
}

/// Writes the tombstones of all that has expired, for a writer that lacks room.
pub(crate) fn expire_all(topic: &TopicInner) {
    let layout = topic.last_layout();
    let healthy = layout.queues.iter().filter(|queue| !queue.log.health.has_failed());
    healthy.for_each(|queue| _ = expiry::expire(topic, queue));
}

/// Expires, applies retention and compacts all that the settings allow, on the caller's thread.
pub(crate) fn compact_now(
    topic: &TopicInner,
    progress: &mut dyn FnMut(CompactionProgress) -> ControlFlow<()>,
) -> Result<CompactionReport> {
    topic.dir.env.check_writable()?;
    let mut progress = |done, total| rank::restart(|| progress(CompactionProgress { done, total }));
    // Dedup reads everything, and the rewrite reads it again.
    let work_in = |family: &[Arc<_>]| 2 * compaction::stored_bytes(family);
    let (layout, mut report) = (topic.layout()?, CompactionReport::default());
    if topic.dir.env.space.is_low() {
        // What is cheap to free is freed in all queues, before any needs room.
        let total = layout.families().iter().map(|family| work_in(family)).sum();
        let _unthrottled = topic.control.unthrottle();
        let goal = ReclaimGoal::all(ReclaimLevel::Profitable);
        free_all_files(&layout);
        let stopped = &mut || progress(0, total).is_break();
        compaction::reclaim(&layout.families(), goal, &topic.control, stopped, &mut report)?;
    }
    let maintained = layout.queues.iter().enumerate().map(|(index, queue)| {
        queue.log.transactions().finish_commits();
        let work = || queue.log.sync().and(maintain(topic, &layout, index)).map(drop);
        queue.log.jobs.run(Task::Maintain, work)
    });
    let mut failure = maintained.fold(Ok(()), Result::and).err();
    let layout = topic.layout()?;
    let families: Vec<_> = layout.families().into_iter().map(|it| (work_in(&it), it)).collect();
    let (total, mut done) = (families.iter().map(|(work, _)| work).sum(), 0);
    for (work, family) in families {
        let end = done + work;
        let mut advance = |bytes: u64| {
            done = end.min(done.saturating_add(bytes));
            progress(done, total)
        };
        match compaction::compact_now(&family, &|it| layout.ancestors(it as usize), &mut advance) {
            Ok(part) => report += part,
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Closed) => {
                return Err(error);
            }
            Err(error) => _ = failure.get_or_insert(error),
        }
        _ = advance(u64::MAX);
    }
    failure.map_or(Ok(report), Err)
}
