//! Whether a family needs compaction, and how much.

use std::sync::Arc;
use std::time::Duration;

use super::erasure::erasure_is_due;
use super::pass::Goal;
use super::tombstones::droppable_below;
use super::{Member, assess, merge};
use crate::config::TopicConfig;
use crate::error::Result;
use crate::index::ThrottleFn;
use crate::queue::Log;

/// After a pass a family is left alone for this long, so that a trickle of garbage or of due
/// tombstones is handled in lots. With the length of a round, it is how late work can start.
const REST: Duration = Duration::from_secs(5);
/// An assessment of more messages than this earns a rest too.
const COSTLY: u64 = 50_000;

/// The goal of the pass that is due, if one is.
pub(super) fn next(family: &[Arc<Member>], pace: ThrottleFn<'_>) -> Result<Option<Goal>> {
    let config = family[0].log.config();
    if !config.cleanup_policy.compacts() {
        return Ok(None);
    }
    if erasure_is_due(family)? {
        return Ok(Some(Goal::Everything));
    }
    if is_resting(family) && !family[0].has_raced() {
        return Ok(None);
    }
    let (tombstones, garbage) =
        (due_tombstones(family, &config)?, take_garbage(family, &config, pace)?);
    let small = || family.iter().any(|member| merge::is_due(&member.log));
    Ok(tombstones.max(garbage).or_else(|| small().then_some(Goal::Merge)))
}

/// Whether anything but garbage calls for a pass.
pub(crate) fn is_due(family: &[Arc<Member>]) -> Result<bool> {
    Ok(erasure_is_due(family)? || due_tombstones(family, &family[0].log.config())?.is_some())
}

pub(crate) fn stored_bytes(family: &[Arc<Member>]) -> u64 {
    family
        .iter()
        .map(|member| {
            member.log.current().segments.iter().map(|segment| segment.summary().len).sum::<u64>()
        })
        .sum()
}

/// The pass found `stored` bytes, and `freed` some of them.
pub(super) fn rest_after_pass(family: &[Arc<Member>], stored: u64, freed: u64) {
    rest(family);
    let appended = (stored_bytes(family) + freed).saturating_sub(stored);
    let much = (stored / 8).max(family[0].log.segment_limit());
    family[0].notes.lock().raced = freed > stored / 4 && appended >= much;
}

fn rest(family: &[Arc<Member>]) {
    let (log, bytes) = (&family[0].log, stored_bytes(family));
    let growth = (bytes / 4).max(log.segment_limit());
    let mut notes = family[0].notes.lock();
    (notes.rest, notes.raced) = (Some((log.env().deadline(REST), bytes + growth)), false);
}

fn is_resting(family: &[Arc<Member>]) -> bool {
    let rest = family[0].notes.lock().rest;
    rest.is_some_and(|(until, bytes)| {
        family[0].log.env().clock.elapsed() < until && stored_bytes(family) < bytes
    })
}

/// Decides on a pass for garbage, and closes the active segments that it should take in.
fn take_garbage(
    family: &[Arc<Member>],
    config: &TopicConfig,
    pace: ThrottleFn<'_>,
) -> Result<Option<Goal>> {
    if family.iter().any(|member| member.is_racing() || member.log.is_mostly_unindexed()) {
        return Ok(Some(Goal::Suspicion));
    }
    let before = family[0].notes.lock().assessment.clone();
    let assessment = assess(family, pace)?;
    let known = before.filter(|(known, _)| Arc::ptr_eq(known, &assessment));
    // A pass that has left this very state behind would find nothing the second time either.
    let tried = known.as_ref().is_some_and(|(_, tried)| *tried)
        && !family[0].has_failed(super::Chore::Compact);
    if tried || !assessment.total().reaches(config.min_cleanable_dirty_ratio) {
        if known.is_none() && assessment.cost > COSTLY {
            rest(family);
        }
        return Ok(None);
    }
    for (member, segments) in family.iter().zip(&assessment.queues) {
        for open in member.log.current().open() {
            if segments.iter().rev().any(|(id, garbage)| {
                *id == open.id && garbage.reaches(config.min_cleanable_dirty_ratio / 2.0)
            }) {
                member.log.as_compactor(|log| log.seal_segment(open))?;
            }
        }
    }
    Ok(Some(Goal::Garbage))
}

/// Notes that a pass has run to its end, so that the same assessment starts no other.
pub(super) fn note_tried(family: &[Arc<Member>]) {
    if let Some((_, tried)) = &mut family[0].notes.lock().assessment {
        *tried = true;
    }
}

pub(super) fn due_tombstones(family: &[Arc<Member>], config: &TopicConfig) -> Result<Option<Goal>> {
    let mut goal = None;
    for Member { log, .. } in family.iter().map(|member| &**member) {
        goal =
            goal.max(log.with_view(Log::view, |view| {
                let (below, clean) = (
                    droppable_below(family, log, view, config, &log.env().now())?,
                    view.version.horizons.deletes_applied_to,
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
