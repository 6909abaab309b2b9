//! Compacting one family: in the background when it is due, or for a host who waits.

use std::ops::ControlFlow;
use std::time::Duration;

use super::dedup::Budget;
use super::isolation::{Ancestors, CompactionInput, isolate_failures};
use super::pass::{self, Goal, Lineage};
use super::reclaim::{self, ReclaimGoal, ReclaimLevel};
use super::{CompactionReport, Driver, Family, QueueCompactor, merge, picker};
use crate::error::{ErrorKind, Result};
use crate::fs::CompactingGuard;
use crate::index::IndexWork;
use crate::runtime::{JobKind, NEVER, Task, ThrottleFn};

/// Compacts all that the settings allow, and returns when that is done. `progress` is told of bytes
/// of work, and may stop it.
pub(crate) fn compact_now(
    family: &Family,
    ancestors: Ancestors<'_>,
    progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
) -> Result<CompactionReport> {
    let control = &family[0].control;
    let _unthrottled = control.unthrottle();
    let _locks: Vec<_> = family.iter().map(|queue| queue.lock()).collect();
    let (_status, memory) = (report_running(family), control.take_memory());
    let (mut report, mut stopped) = (CompactionReport::default(), false);
    isolate_failures(family, ancestors, &mut |CompactionInput { queues, lineage, task }| {
        let mut attempts = 0;
        loop {
            control.check(&[], stopped)?;
            let throttle: ThrottleFn<'_> = &mut |bytes| {
                stopped = progress(bytes).is_break();
                control.check(queues, stopped)
            };
            let done = queues[0].log.jobs.run(task, || {
                run_pass(queues, lineage, Goal::Everything, memory.means(), throttle, &mut report)?;
                for queue in queues {
                    while merge::run(queue, throttle, &mut report)? {}
                }
                Ok(())
            });
            attempts += 1;
            let was_overtaken = done.as_ref().is_err_and(|it| it.kind() == ErrorKind::Interrupted);
            if !was_overtaken || attempts == family[0].log.env().tuning.max_compaction_attempts {
                return done;
            }
        }
    })?;
    drop(memory);
    for QueueCompactor { log, index, .. } in family.iter().map(|queue| &**queue) {
        // The compaction stands without its index, whose failure shows in the queue's health.
        let rebuilt = log.jobs.run(Task::Index, || {
            let _suspended = index.suspend_catch_up();
            index.update(IndexWork::AfterCompaction, &mut |_| control.check(family, false))
        });
        if let Some(error) = rebuilt.err().filter(|error| error.kind() != ErrorKind::Interrupted) {
            tracing::warn!(%error, "a key index was not renewed");
        }
    }
    Ok(report)
}

/// A family's share of a [`JobKind::Compact`] job: does what is due, and schedules the next look.
pub(crate) fn compact_if_due(
    family: &Family,
    ancestors: Ancestors<'_>,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    let (oldest, before) = (&family[0], *report);
    let (is_low, mut next) = (oldest.log.env().space.was_low(), None);
    let trimmed = family.iter().map(|queue| free_trimmed(queue, is_low, driver, report));
    let trimmed = trimmed.fold(Ok(()), Result::and);
    let compacted = isolate_failures(family, ancestors, &mut |input| {
        let done = compact_input(input, driver, report);
        next.get_or_insert(*done.as_ref().unwrap_or(&None));
        done.map(drop)
    });
    // A resume or a reopen schedules the job. Whatever else kept it from its work is retried.
    let waits_for_event =
        oldest.control.is_paused() || family.iter().all(|it| it.log.health.has_failed());
    let has_trimmed = |queue: &std::sync::Arc<QueueCompactor>| {
        let version = queue.log.current();
        version.segments.first().is_some_and(|first| first.base < version.watermarks.log_start)
    };
    let next = next.flatten().filter(|_| !(is_low && family.iter().any(has_trimmed)));
    oldest
        .log
        .jobs
        .repeat(JobKind::Compact, if waits_for_event { NEVER } else { next.unwrap_or_default() });
    if *report != before {
        family.iter().for_each(|queue| queue.log.jobs.schedule_all());
    }
    compacted.and(trimmed)
}

/// While space is low, what retention or a trim has passed does not wait for its segment's end.
fn free_trimmed(
    queue: &std::sync::Arc<QueueCompactor>,
    is_low: bool,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    if !is_low {
        queue.log.jobs.clear_failure(Task::Reclaim);
    } else if let Some(_running) = queue.control.enter_background(driver) {
        let throttle = &mut |_| queue.control.check_background(std::slice::from_ref(queue));
        *report += reclaim::reclaim_trimmed(queue, throttle)?;
    }
    Ok(())
}

/// Runs the pass that is due. Returns how long until another may be, or `None` if it could not run.
fn compact_input(
    CompactionInput { queues: family, lineage, task }: CompactionInput<'_>,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<Option<Duration>> {
    let QueueCompactor { log, control, .. } = &*family[0];
    let Some(_running) = control.enter_background(driver) else { return Ok(None) };
    let Some(locks) = family.iter().map(|it| it.try_lock()).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    log.attempt(task, || {
        let due = picker::pick(family, &mut |_| control.check_background(family))?;
        // Passes over its parts can leave a family with nothing due, but only one over all of it
        // shows that its failure is over.
        let is_retry = family.len() > 1 && log.jobs.failure(task).is_some();
        if let Some(goal) = due.max(is_retry.then_some(Goal::Garbage)) {
            locks.iter().for_each(|lock| lock.mark_running());
            let (_status, memory) = (report_running(family), control.take_memory());
            let throttle: ThrottleFn<'_> = &mut |bytes| {
                if goal != Goal::Everything {
                    control.throttle(family, bytes, driver);
                }
                control.check_background(family)
            };
            let (before, stored) = (*report, picker::stored_bytes(family));
            run_pass(family, lineage, goal, memory.means(), throttle, report)?;
            family.iter().try_for_each(|queue| merge::run(queue, throttle, report).map(drop))?;
            let freed = |it: &CompactionReport| it.bytes_replaced.saturating_sub(it.bytes_written);
            picker::record_pass(family, stored, freed(report).saturating_sub(freed(&before)));
        }
        picker::time_until_due(family)
    })
}

/// Runs a pass. If that lacks room, it frees what it can in any order, and runs the pass again.
fn run_pass(
    family: &Family,
    lineage: Lineage,
    goal: Goal,
    budget: Budget,
    throttle: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    loop {
        let before = *report;
        let full = match pass::run(family, lineage, goal, budget, throttle, report) {
            Err(error) if error.kind() == ErrorKind::DiskFull => error,
            done => return done,
        };
        let level =
            if goal < Goal::Deletes { ReclaimLevel::Profitable } else { ReclaimLevel::Exhaustive };
        reclaim::garbage(family, ReclaimGoal::all(level), budget, throttle, report)?;
        // A segment that was split for its tombstones' sake loses them in the next pass.
        let added =
            |it: &CompactionReport| it.segments_written as i64 - it.segments_replaced as i64;
        if report.messages_removed == before.messages_removed && added(report) <= added(&before) {
            return Err(full);
        }
    }
}

/// Tells readers in other processes that the family is being compacted.
fn report_running(family: &Family) -> CompactingGuard<'_> {
    CompactingGuard::new(family[0].log.env(), family.iter().map(|it| it.log.queue_id).collect())
}
