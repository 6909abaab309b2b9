//! What to compact, who survives, and the rewrite.
//!
//! The unit of work is a family: one queue, or a queue with the ancestors that still hold messages
//! and their other descendants, oldest first. Keys are disjoint between branches, so a family can
//! be read as one log in which every later queue is newer.

mod assess;
mod control;
pub(crate) mod dedup;
mod detour;
mod erasure;
mod member;
mod merge;
mod pass;
mod pieces;
mod plan;
mod reclaim;
mod retention;
mod rewrite;
mod room;
mod target;
mod tombstones;

use std::ops::{AddAssign, ControlFlow};
use std::sync::Arc;

pub(crate) use assess::{Assessment, assess};
pub(crate) use control::{Admission, Control, Driver};
pub(crate) use erasure::{erasure_is_due, erasure_wait};
pub(crate) use member::{Chore, Member};
pub(crate) use plan::{is_due, stored_bytes};
pub(crate) use reclaim::{Aim, Effort, reclaim, reclaim_trimmed};
pub(crate) use retention::apply_retention;
pub(crate) use tombstones::holding_group;

use crate::env::Compacting;
use crate::error::{ErrorKind, Result};
use crate::index::ThrottleFn;
use crate::queue::IndexWork;
use dedup::Budget;
use detour::{Ancestors, Party, around_trouble};
use pass::{Goal, Lineage};

/// How often a compaction that the host waits for starts again after its queue changed under it.
const ATTEMPTS: usize = 16;

/// What a compaction did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompactionReport {
    /// Messages that were removed, tombstones included.
    pub messages_removed: u64,
    /// Tombstones that were dropped because their time had come.
    pub tombstones_dropped: u64,
    /// Segments that were replaced.
    pub segments_replaced: u64,
    /// The bytes that those held.
    pub bytes_replaced: u64,
    /// Segments that were written in their place.
    pub segments_written: u64,
    /// The bytes that those hold.
    pub bytes_written: u64,
}

impl AddAssign for CompactionReport {
    fn add_assign(&mut self, other: Self) {
        self.messages_removed += other.messages_removed;
        self.tombstones_dropped += other.tombstones_dropped;
        self.segments_replaced += other.segments_replaced;
        self.bytes_replaced += other.bytes_replaced;
        self.segments_written += other.segments_written;
        self.bytes_written += other.bytes_written;
    }
}

/// How far a compaction has come, in bytes of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompactionProgress {
    /// The work so far. It never falls, and ends at `total`.
    pub done: u64,
    /// An estimate of all of it.
    pub total: u64,
}

/// Compacts all that the settings allow, and returns when that is done. `progress` is told of
/// bytes of work, and may stop it.
pub(crate) fn compact_now(
    family: &[Arc<Member>],
    ancestors: Ancestors<'_>,
    control: &Control,
    progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
) -> Result<CompactionReport> {
    let _hurry = control.hurry();
    let _turns: Vec<_> = family.iter().map(|member| member.wait_for_turn()).collect();
    let _shown = show(family);
    let memory = control.take_memory();
    let (mut report, mut stopped) = (CompactionReport::default(), false);
    around_trouble(family, ancestors, &mut |Party { members, lineage, chore }| {
        let mut attempts = 0;
        loop {
            control.check(&[], stopped)?;
            let pace: ThrottleFn<'_> = &mut |bytes| {
                stopped = progress(bytes).is_break();
                control.check(members, stopped)
            };
            let done = members[0].record(chore, || {
                run_in_any_room(
                    members,
                    lineage,
                    Goal::Everything,
                    memory.means(),
                    pace,
                    &mut report,
                )?;
                members.iter().try_for_each(|member| {
                    while merge::run(member, pace, &mut report)? {}
                    Ok(())
                })
            });
            attempts += 1;
            let overtaken =
                done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted);
            if !overtaken || attempts == ATTEMPTS {
                return done;
            }
        }
    })?;
    drop(memory);
    for member in family {
        // The compaction stands without its index, whose trouble shows in the queue's health.
        let renewed = member.record(Chore::Index, || {
            let pace: ThrottleFn<'_> = &mut |_| control.check(family, false);
            member.log.as_compactor(|log| log.update_index(IndexWork::Renew, pace))
        });
        if let Some(error) = renewed.err().filter(|error| error.kind() != ErrorKind::Interrupted) {
            tracing::warn!(%error, "a key index was not renewed");
        }
    }
    Ok(report)
}

/// Runs a pass. If that lacks room, it frees what it can in any order, and runs the pass again.
fn run_in_any_room(
    family: &[Arc<Member>],
    lineage: Lineage,
    goal: Goal,
    means: Budget,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    loop {
        let before = *report;
        let full = match pass::run(family, lineage, goal, means, pace, report) {
            Err(error) if error.kind() == ErrorKind::DiskFull => error,
            done => return done,
        };
        let effort = if goal < Goal::Deletes { Effort::Profitable } else { Effort::Utmost };
        reclaim::garbage(family, Aim::all(effort), means, pace, report)?;
        // A segment that was split for its tombstones' sake loses them in the next pass.
        let split =
            |it: &CompactionReport| it.segments_written as i64 - it.segments_replaced as i64;
        if report.messages_removed == before.messages_removed && split(report) <= split(&before) {
            return Err(full);
        }
    }
}

/// Tells readers in other processes that the family is being compacted.
fn show(family: &[Arc<Member>]) -> Compacting<'_> {
    family[0].log.env().show_compacting(family.iter().map(|member| member.log.identity).collect())
}

/// Does the compaction that is due in a family, unless someone else is at work on it.
pub(crate) fn compact_if_due(
    family: &[Arc<Member>],
    ancestors: Ancestors<'_>,
    control: &Control,
    driver: Driver,
) -> Result<CompactionReport> {
    let mut report = CompactionReport::default();
    let trimmed = family.iter().map(|member| free_trimmed(member, control, driver, &mut report));
    let trimmed = trimmed.fold(Ok(()), Result::and);
    around_trouble(family, ancestors, &mut |party| attempt(party, control, driver, &mut report))?;
    trimmed.map(|()| report)
}

/// While space is low, what retention or a trim has passed does not wait for its segment's end.
fn free_trimmed(
    member: &Arc<Member>,
    control: &Control,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    if !member.log.env().space.is_low() {
        member.forget(Chore::Reclaim);
    } else if let Some(_running) = control.enter_background(driver) {
        let pace: ThrottleFn<'_> = &mut |_| control.check_background(std::slice::from_ref(member));
        *report += reclaim_trimmed(member, pace)?;
    }
    Ok(())
}

fn attempt(
    Party { members: family, lineage, chore }: Party<'_>,
    control: &Control,
    driver: Driver,
    report: &mut CompactionReport,
) -> Result<()> {
    let Some(_running) = control.enter_background(driver) else { return Ok(()) };
    let Some(turns) = family.iter().map(|member| member.try_turn()).collect::<Option<Vec<_>>>()
    else {
        return Ok(());
    };
    family[0].attempt(chore, || {
        let due = plan::next(family, &mut |_| control.check_background(family))?;
        // Passes over its parts can leave a family with nothing due, but only one over all of it
        // shows that its trouble is over.
        let retry = family.len() > 1 && family[0].has_failed(chore);
        let Some(goal) = due.max(retry.then_some(Goal::Garbage)) else { return Ok(()) };
        turns.iter().for_each(|turn| turn.announce());
        let _shown = show(family);
        let memory = control.take_memory();
        let pace: ThrottleFn<'_> = &mut |bytes| {
            if goal != Goal::Everything {
                control.throttle(family, bytes, driver);
            }
            control.check_background(family)
        };
        let (before, stored) = (*report, plan::stored_bytes(family));
        run_in_any_room(family, lineage, goal, memory.means(), pace, report)?;
        family.iter().try_for_each(|member| merge::run(member, pace, report).map(drop))?;
        let freed = |it: &CompactionReport| it.bytes_replaced.saturating_sub(it.bytes_written);
        plan::rest_after_pass(family, stored, freed(report).saturating_sub(freed(&before)));
        // An erasure that cannot be completed stays due, and must wait for the next round.
        if *report != before {
            family[0].log.env().work.notify(usize::MAX);
        }
        Ok(())
    })
}
