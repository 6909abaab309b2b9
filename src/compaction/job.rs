//! Compacts one family: in the background when that is due, or for a host that waits.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use super::control::IndexRebuild;
use super::dedup::Budget;
use super::failures::{Ancestors, CompactionInput, isolate_failures};
use super::picker::{self, PassKind, Pick};
use super::reclaim::{self, ReclaimGoal, ReclaimLevel};
use super::tombstones::Urgency;
use super::transactions::{self, Extent};
use super::{CompactionReport, Driver, Family, QueueCompactor, merge, pass};
use crate::error::{ErrorKind, Result};
use crate::index::IndexWork;
use crate::runtime::{JobKind, NEVER, Task, ThrottleFn};

/// What every phase of one compaction works with. Whoever makes it holds the queues' locks.
pub(super) struct CompactionJob<'a> {
    pub family: &'a Family,
    pub ancestry: Ancestry,
    pub urgency: Urgency,
    pub budget: Budget,
    pub throttle: ThrottleFn<'a>,
    pub report: &'a mut CompactionReport,
}

/// Whether the queues of a job include all of their ancestors that hold messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ancestry {
    Complete,
    Partial,
}

/// Compacts all that the settings allow, and returns when that is done. `progress` is told of bytes
/// of work, and may stop it.
pub(crate) fn compact_now(
    family: &Family,
    ancestors: Ancestors<'_>,
    progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
) -> Result<CompactionReport> {
    let (control, tuning) = (&family[0].control, &family[0].log.env().tuning);
    let _unthrottled = control.unthrottle();
    let _locks: Vec<_> = family.iter().map(|queue| queue.lock()).collect();
    let (_status, memory) = (report_running(family), control.take_memory(IndexRebuild::Afterwards));
    let (report, mut stopped) = (&mut CompactionReport::default(), false);
    isolate_failures(family, ancestors, &mut |CompactionInput { family, ancestry, task }| {
        let mut attempts = 0;
        loop {
            control.check(&[], stopped)?;
            let throttle = &mut |bytes| {
                stopped = progress(bytes).is_break();
                control.check(family, stopped)
            };
            let done = family[0].log.jobs.run(task, || {
                let (urgency, budget) = (Urgency::Now, memory.budget());
                let job =
                    &mut CompactionJob { family, ancestry, urgency, budget, throttle, report };
                run_pass(job, PassKind::Everything)?;
                let compacts = family[0].log.config().cleanup_policy.compacts();
                transactions::run(job, if compacts { Extent::All } else { Extent::Excess })?;
                for queue in family {
                    while merge::merge_queue(job, queue)? {}
                }
                Ok(())
            });
            attempts += 1;
            let had_conflict = done.as_ref().is_err_and(|it| it.kind() == ErrorKind::Interrupted);
            if !had_conflict || attempts == tuning.max_compaction_attempts {
                return done;
            }
        }
    })?;
    drop(memory);
    for queue in family {
        // The compaction stands without its index, whose failure shows in the queue's health.
        let rebuilt = queue.log.jobs.run(Task::Index, || {
            queue.index.update(IndexWork::AfterCompaction, &mut |_| control.check(family, false))
        });
        if let Some(error) = rebuilt.err().filter(|error| error.kind() != ErrorKind::Interrupted) {
            tracing::warn!(%error, "a key index was not renewed");
        }
    }
    Ok(*report)
}

/// A family's share of a [`JobKind::Compact`] job: does what is due, and schedules the next run.
pub(crate) fn compact_if_due(
    family: &Family,
    ancestors: Ancestors<'_>,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    let (oldest, before) = (&family[0], *report);
    let is_low = oldest.log.env().space.was_low();
    // While space is low, trimmed messages are freed without waiting for the rest of their segment.
    let trimmed = family.iter().map(|queue| {
        if !is_low {
            queue.log.jobs.clear_failure(Task::Reclaim);
        } else if let Some(_running) = queue.control.enter_background(driver) {
            let throttle = &mut |_| queue.control.check_background(std::slice::from_ref(queue));
            *report += reclaim::reclaim_trimmed(queue, throttle)?;
        }
        Ok(())
    });
    let trimmed = trimmed.fold(Ok(()), Result::and);
    let next = isolate_failures(family, ancestors, &mut |it| compact_input(it, driver, report));
    // A resume or a reopen schedules the job. Whatever else kept it from its work is retried.
    let waits_for_event =
        oldest.control.is_paused() || family.iter().all(|it| it.log.health.has_failed());
    let has_trimmed = |queue: &Arc<QueueCompactor>| {
        let version = queue.log.current();
        version.segments.first().is_some_and(|first| first.base < version.watermarks.log_start)
    };
    let delay = match next {
        _ if waits_for_event => NEVER,
        Ok(Some(delay)) if !(is_low && family.iter().any(has_trimmed)) => delay,
        _ => Duration::ZERO,
    };
    oldest.log.jobs.schedule_debounced(JobKind::Compact, delay);
    if *report != before {
        family.iter().for_each(|queue| queue.log.jobs.schedule_all());
    }
    next.and(trimmed)
}

/// Runs the pass that is due. Returns how long until another may be, or `None` if it could not run.
fn compact_input(
    CompactionInput { family, ancestry, task }: CompactionInput<'_>,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<Option<Duration>> {
    let QueueCompactor { log, control, .. } = &*family[0];
    let Some(_running) = control.enter_background(driver) else { return Ok(None) };
    let locks: Option<Vec<_>> = family.iter().map(|queue| queue.try_lock()).collect();
    let Some(locks) = locks else { return Ok(None) };
    log.attempt(task, || {
        // This comes first, so that a deadline that passes while the picker works is not missed.
        let next = picker::time_until_due(family)?;
        let Pick { kind, seal } = picker::pick(family, &mut |_| control.check_background(family))?;
        seal.into_iter().try_for_each(|(queue, segment)| queue.log.seal_segment(&segment))?;
        // Passes over its parts can leave a family with nothing due, but only one over all of it
        // shows that its failure is over.
        let is_retry = family.len() > 1 && log.jobs.failure(task).is_some();
        let Some(kind) = kind.max(is_retry.then_some(PassKind::Garbage)) else {
            return Ok(next.min(picker::time_until_due(family)?));
        };
        locks.iter().for_each(|lock| lock.mark_running());
        let (_status, memory) =
            (report_running(family), control.take_memory(IndexRebuild::Concurrent));
        let throttle = &mut |bytes| {
            if kind != PassKind::Everything {
                control.throttle(family, bytes, driver);
            }
            control.check_background(family)
        };
        let freed = |it: &CompactionReport| it.bytes_replaced.saturating_sub(it.bytes_written);
        let (freed_before, stored) = (freed(report), picker::stored_bytes(family));
        let (urgency, budget, began) =
            (Urgency::Background, memory.budget(), log.env().clock.elapsed());
        let job = &mut CompactionJob { family, ancestry, urgency, budget, throttle, report };
        run_pass(job, kind)?;
        transactions::run(job, Extent::Excess)?;
        merge::run_once(job)?;
        let took = log.env().clock.elapsed().saturating_sub(began);
        picker::record_pass(
            family,
            (kind, took),
            stored,
            freed(report).saturating_sub(freed_before),
        );
        picker::time_until_due(family)
    })
}

/// Runs a pass. If the disk is too full for it, reclaims what space it can and runs it again.
fn run_pass(job: &mut CompactionJob<'_>, kind: PassKind) -> Result<()> {
    use ReclaimLevel::{Exhaustive, Profitable};
    let goal = ReclaimGoal::all(if kind < PassKind::Deletes { Profitable } else { Exhaustive });
    let added = |it: CompactionReport| it.segments_written as i64 - it.segments_replaced as i64;
    loop {
        let before = *job.report;
        let full = match pass::run(job, kind) {
            Err(error) if error.kind() == ErrorKind::DiskFull => error,
            done => return done,
        };
        reclaim::remove_garbage(job, goal)?;
        // A split is progress too: the next pass can drop the tombstones of the smaller segments.
        let after = *job.report;
        if after.messages_removed == before.messages_removed && added(after) <= added(before) {
            return Err(full);
        }
    }
}

/// Tells other processes that the family is being compacted, until the result is dropped.
fn report_running(family: &Family) -> impl Drop {
    let (env, ids) = (family[0].log.env(), || family.iter().map(|queue| queue.log.queue_id));
    env.status.update(env, |status| status.compacting.extend(ids()));
    scopeguard::guard((), move |()| {
        env.status.update(env, |status| ids().for_each(|id| _ = status.compacting.remove(&id)));
    })
}
