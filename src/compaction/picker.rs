//! Whether a family needs compaction, and how much.

use std::sync::Arc;
use std::time::Duration;

use super::Family;
use super::erasure::erasure_is_due;
use super::pass::Goal;
use super::tombstones::{self, droppable_below};
use super::{QueueCompactor, estimate_garbage, merge};
use crate::config::TopicConfig;
use crate::error::Result;
use crate::log::Log;
use crate::runtime::{NEVER, Task, ThrottleFn};

/// The goal of the pass that is due, if one is.
pub(super) fn pick(family: &Family, pace: ThrottleFn<'_>) -> Result<Option<Goal>> {
    let config = family[0].log.config();
    if !config.cleanup_policy.compacts() {
        return Ok(None);
    }
    if erasure_is_due(family)? {
        return Ok(Some(Goal::Everything));
    }
    if cooldown_left(family).is_some() && !family[0].picker().write_heavy {
        return Ok(None);
    }
    let (tombstones, garbage) =
        (due_tombstones(family, &config)?, take_garbage(family, &config, pace)?);
    let small = || family.iter().any(|member| merge::is_due(&member.log));
    Ok(tombstones.max(garbage).or_else(|| small().then_some(Goal::Merge)))
}

/// Whether anything but garbage calls for a pass.
pub(crate) fn is_due(family: &Family) -> Result<bool> {
    Ok(erasure_is_due(family)? || due_tombstones(family, &family[0].log.config())?.is_some())
}

pub(crate) fn stored_bytes(family: &Family) -> u64 {
    family.iter().map(|queue| queue.log.current().bytes()).sum()
}

/// How long until time alone may make a pass due. Erasure is scheduled by maintenance.
pub(super) fn time_until_due(family: &Family) -> Result<Duration> {
    let (config, now, mut next) = (family[0].log.config(), family[0].log.env().now(), NEVER);
    if !config.cleanup_policy.compacts() {
        return Ok(NEVER);
    }
    if let Some(left) = cooldown_left(family) {
        return Ok(if family[0].picker().write_heavy { Duration::ZERO } else { left });
    }
    for queue in family {
        next = next.min(queue.log.with_view(Log::view, |view| {
            let lag = view.slice().time_until_next_aged(config.min_compaction_lag, &now)?;
            Ok(lag.min(tombstones::time_until_due(&view.version, &config, &now)))
        })?);
    }
    Ok(next)
}

/// The pass found `stored` bytes, and `freed` some of them.
pub(super) fn record_pass(family: &Family, stored: u64, freed: u64) {
    start_cooldown(family);
    let appended = (stored_bytes(family) + freed).saturating_sub(stored);
    let much = (stored / 8).max(family[0].log.segment_limit());
    family[0].picker().write_heavy = freed > stored / 4 && appended >= much;
}

fn start_cooldown(family: &Family) {
    let (log, bytes) = (&family[0].log, stored_bytes(family));
    let growth = (bytes / 4).max(log.segment_limit());
    let mut notes = family[0].picker();
    (notes.cooldown, notes.write_heavy) =
        (Some((log.env().deadline(log.env().tuning.compaction_cooldown), bytes + growth)), false);
}

fn cooldown_left(family: &Family) -> Option<Duration> {
    let (until, bytes) = family[0].picker().cooldown?;
    let left = until.saturating_sub(family[0].log.env().clock.elapsed());
    (!left.is_zero() && stored_bytes(family) < bytes).then_some(left)
}

/// Decides on a pass for garbage, and closes the active segments that it should take in.
fn take_garbage(
    family: &Family,
    config: &TopicConfig,
    pace: ThrottleFn<'_>,
) -> Result<Option<Goal>> {
    if family.iter().any(|member| member.is_write_heavy() || member.index.is_mostly_unindexed()) {
        return Ok(Some(Goal::Suspicion));
    }
    let before = family[0].picker().estimate.clone();
    let estimate = estimate_garbage(family, pace)?;
    let known = before.filter(|(known, _)| Arc::ptr_eq(known, &estimate));
    // A pass that has left this very state behind would find nothing the second time either.
    let tried = known.as_ref().is_some_and(|(_, tried)| *tried)
        && !family[0].log.jobs.failure(Task::Compact).is_some();
    if tried || !estimate.total().reaches(config.min_cleanable_dirty_ratio) {
        if known.is_none() && estimate.cost > family[0].log.env().tuning.costly_estimate_messages {
            start_cooldown(family);
        }
        return Ok(None);
    }
    for (member, segments) in family.iter().zip(&estimate.queues) {
        for open in member.log.current().unsealed() {
            if segments.iter().rev().any(|(id, garbage)| {
                *id == open.id && garbage.reaches(config.min_cleanable_dirty_ratio / 2.0)
            }) {
                member.seal(open)?;
            }
        }
    }
    Ok(Some(Goal::Garbage))
}

/// Notes that a pass has run to its end, so that the same estimate starts no other.
pub(super) fn note_tried(family: &Family) {
    if let Some((_, tried)) = &mut family[0].picker().estimate {
        *tried = true;
    }
}

pub(super) fn due_tombstones(family: &Family, config: &TopicConfig) -> Result<Option<Goal>> {
    let mut goal = None;
    for queue @ QueueCompactor { log, .. } in family.iter().map(|member| &**member) {
        goal =
            goal.max(log.with_view(Log::view, |view| {
                let (below, clean) = (
                    droppable_below(family, queue, view, config, &log.env().now())?,
                    view.version.watermarks.deletes_applied_to,
                );
                let summaries = view.version.segments.iter().map(|segment| segment.summary());
                let due = summaries.filter(|summary| {
                    summary.tombstones.is_some_and(|tombstones| tombstones.first.offset < below)
                });
                // Below the clean point it is already known that no older value is left.
                Ok(due
                    .map(|summary| {
                        if summary.end.min(below) <= clean {
                            Goal::Tombstones
                        } else {
                            Goal::Deletes
                        }
                    })
                    .max())
            })?);
    }
    Ok(goal)
}
