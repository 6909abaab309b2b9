//! Compaction for space: whatever the ratio, and the segments that give most for their cost first.
//!
//! It removes only what is trimmed or superseded, which is right in any order. Tombstones and the
//! horizons go in offset order, so those are left to a pass.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Family;
use super::dedup::{Budget, Dedup, GarbageStats};
use super::estimate::{GarbageEstimate, estimate_garbage};
use super::pass::{self, Lineage};
use super::rewrite::Rewrite;
use super::room::{self, Fit};
use super::target::{self, Target};
use super::{CompactionControl, CompactionReport, QueueCompactor, merge, picker, pieces};
use crate::config::{Durability, TopicConfig};
use crate::disk::Sharing;
use crate::error::{ErrorKind, Result};
use crate::fs::Purpose;
use crate::log::Log;
use crate::runtime::Task;
use crate::runtime::ThrottleFn;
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
    fn takes(self, garbage: u64, len: u64) -> bool {
        garbage != 0 && (self == Self::Exhaustive || garbage >= len / 8)
    }
}

/// How far to go.
#[derive(Clone, Copy)]
pub(crate) struct ReclaimGoal {
    pub level: ReclaimLevel,
    /// It is reached once this purpose may take this many bytes.
    pub spare: (Purpose, u64),
}

impl ReclaimGoal {
    /// All that `level` allows.
    pub(crate) fn all(level: ReclaimLevel) -> Self {
        Self { level, spare: (Purpose::Data, u64::MAX) }
    }

    fn is_reached(&self, log: &Log) -> bool {
        self.spare.1 != u64::MAX && log.env().space.spare_bytes(self.spare.0) >= self.spare.1
    }
}

/// What a family looked like when a survey of it freed nothing, so that the next refused write
/// does not pay for another.
pub(super) struct Attempt {
    estimate: Arc<GarbageEstimate>,
    level: ReclaimLevel,
    /// The number of segments that seemed worth rewriting.
    candidates: usize,
    free: u64,
}

impl Attempt {
    fn rules_out(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.estimate, &next.estimate)
            && next.level <= self.level
            && next.candidates <= self.candidates
            && next.free / 2 <= self.free
    }
}

/// Frees space in families until `aim` is reached or `stopped` says so. A family's failure shows in
/// its health, and stops no other.
pub(crate) fn reclaim(
    families: &[Vec<Arc<QueueCompactor>>],
    aim: ReclaimGoal,
    control: &CompactionControl,
    stopped: &mut dyn FnMut() -> bool,
    report: &mut CompactionReport,
) -> Result<()> {
    let mut ranked = Vec::new();
    for family in families {
        control.check(&[], stopped())?;
        _ = family[0].log.attempt(Task::Reclaim, || {
            let garbage = estimate(family, &mut |_| control.check(family, stopped()));
            ranked.push((Reverse(*garbage.as_ref().unwrap_or(&0)), family));
            // The queues of a family that is in trouble may still shed their own garbage.
            if family.len() > 1 { Ok(()) } else { garbage.map(drop) }
        });
    }
    ranked.sort_by_key(|(garbage, _)| *garbage);
    for (_, family) in ranked {
        control.check(&[], stopped())?;
        if aim.is_reached(&family[0].log) {
            break;
        }
        let _turns: Vec<_> = family.iter().map(|member| member.lock()).collect();
        let memory = control.take_memory();
        let mut run = |members: &Family, lineage| {
            let pace: ThrottleFn<'_> = &mut |_| control.check(members, stopped());
            unless_full(in_family(members, lineage, aim, memory.means(), pace, report))
        };
        _ = family[0].log.attempt(Task::Reclaim, || {
            run(family, Lineage::Whole).inspect_err(|_| {
                let alone = family.chunks(1).filter(|_| family.len() > 1);
                alone.for_each(|member| _ = run(member, Lineage::Partial));
            })
        });
    }
    Ok(())
}

/// Frees the trimmed front of a queue's first segment, unless someone is compacting the queue or
/// it is little beside what writers have left. A large disk can be low for good, and retention
/// would otherwise have each segment copied again at every eighth that it passes.
pub(crate) fn reclaim_trimmed(
    member: &QueueCompactor,
    pace: ThrottleFn<'_>,
) -> Result<CompactionReport> {
    let mut report = CompactionReport::default();
    if let Some(_turn) = member.try_lock() {
        member.log.attempt(Task::Reclaim, || {
            let least = member.log.env().space.last_spare() / 8;
            if trimmed(&member.log)?.is_none_or(|(_, bytes)| bytes < least) {
                return Ok(());
            }
            unless_full(trimmed_front(member, ReclaimLevel::Profitable, pace, &mut report))
        })?;
    }
    Ok(report)
}

/// What cannot be done for lack of room is left for when there is more.
fn unless_full(done: Result<()>) -> Result<()> {
    done.or_else(|error| if error.kind() == ErrorKind::DiskFull { Ok(()) } else { Err(error) })
}

/// Only what is synced supersedes. A queue that has no room to finish its recovery cannot sync,
/// but can still shed garbage.
fn sync(queue: &QueueCompactor) -> Result<()> {
    let log = &queue.log;
    unless_full(log.finish_recovery().and_then(|()| {
        let behind =
            log.config().durability != Durability::Sync || log.ends.synced() < log.ends.committed();
        if behind { queue.sync() } else { Ok(()) }
    }))
}

/// About how many bytes of garbage a family has.
fn estimate(family: &Family, pace: ThrottleFn<'_>) -> Result<u64> {
    family.iter().try_for_each(|member| sync(member))?;
    if family[0].log.config().cleanup_policy.compacts() {
        return Ok(estimate_garbage(family, pace)?.total().dead);
    }
    family.iter().map(|member| Ok(trimmed(&member.log)?.map_or(0, |(_, bytes)| bytes))).sum()
}

/// The first segment, and how many of its bytes lie below the queue's start.
fn trimmed(log: &Log) -> Result<Option<(Arc<Segment>, u64)>> {
    log.with_view(Log::view, |view| {
        let Some(first) = view.version.segments.first() else { return Ok(None) };
        Ok(Some((first.clone(), first.bytes_below(view.version.watermarks.log_start)?)))
    })
}

fn trimmed_front(
    member: &QueueCompactor,
    level: ReclaimLevel,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let log = &member.log;
    let worth = |(first, bytes): &(Arc<Segment>, u64)| level.takes(*bytes, first.summary().len);
    let Some((first, _)) = trimmed(log)?.filter(worth) else { return Ok(()) };
    sync(member)?;
    let target = Target::of_stable(member, &log.config(), &log.env().now())?;
    rewrite(&target, &first, None, GarbageStats::default(), pace, report)
}

fn in_family(
    family: &Family,
    lineage: Lineage,
    aim: ReclaimGoal,
    means: Budget,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let (log, before) = (&family[0].log, *report);
    let config = log.config();
    if !config.cleanup_policy.compacts() {
        return family.iter().try_for_each(|it| trimmed_front(it, aim.level, pace, report));
    }
    garbage(family, aim, means, pace, report)?;
    if aim.level == ReclaimLevel::Exhaustive
        && !aim.is_reached(log)
        && let Some(goal) = picker::due_tombstones(family, &config)?
    {
        pass::run(family, lineage, goal, means, pace, report)?;
    }
    // Each segment wastes part of a block, and a step leaves a short one.
    let changed = family.iter().filter(|_| *report != before).collect::<Vec<_>>();
    changed.into_iter().try_for_each(|member| merge::run(member, pace, report).map(drop))
}

/// Frees superseded and trimmed messages in a compacted family, whose turns the caller has.
pub(super) fn garbage(
    family: &Family,
    aim: ReclaimGoal,
    means: Budget,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let (attempt, before) = (next_attempt(family, aim.level, pace)?, *report);
    let ruled_out = |known: &Attempt| known.rules_out(&attempt);
    if attempt.candidates == 0 || family[0].picker().fruitless.as_ref().is_some_and(ruled_out) {
        return Ok(());
    }
    by_profit(family, &family[0].log.config(), aim, means, pace, report)?;
    if *report == before && !aim.is_reached(&family[0].log) {
        family[0].picker().fruitless = Some(attempt);
    }
    Ok(())
}

/// What the key index promises of an attempt now.
fn next_attempt(family: &Family, level: ReclaimLevel, pace: ThrottleFn<'_>) -> Result<Attempt> {
    let (estimate, mut candidates) = (estimate_garbage(family, pace)?, 0);
    for (member, garbage) in family.iter().zip(&estimate.queues) {
        let (log, version) = (&member.log, member.index.versions.current());
        // A run counts a deleted value as live once its tombstone is dropped, which hides garbage.
        let mut runs = version.index.runs.iter().map(|run| &run.header);
        let is_doubtful = level == ReclaimLevel::Exhaustive
            && runs.any(|run| {
                run.offsets.start < version.log.watermarks.tombstones_dropped_to
                    && run.rewrites < version.log.manifest.rewrites
            });
        for (segment, (_, garbage)) in version.log.segments.iter().zip(garbage) {
            let len = segment.summary().len;
            let survivors = len.saturating_sub(garbage.dead);
            let worth = (is_doubtful || level.takes(garbage.dead, len))
                && fit(log, segment, survivors) != Fit::Not;
            candidates += usize::from(worth);
        }
    }
    Ok(Attempt { estimate, level, candidates, free: family[0].log.env().space.free_bytes() })
}

/// To rewrite a file that stays would only take space.
fn fit(log: &Log, segment: &Arc<Segment>, survivors: u64) -> Fit {
    if log.obsolete.sharing(segment) == Sharing::Linked {
        Fit::Not
    } else {
        room::fit(log, segment, survivors)
    }
}

struct Candidate<'a> {
    target: &'a Target<'a>,
    segment: &'a Arc<Segment>,
    part: usize,
    tally: GarbageStats,
    /// The thousandths of it that survive, rounded up.
    cost: u64,
}

fn by_profit(
    family: &Family,
    config: &TopicConfig,
    aim: ReclaimGoal,
    means: Budget,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let now = family[0].log.env().now();
    let targets = family.iter().map(|member| Target::of_stable(member, config, &now));
    let mut targets = targets.collect::<Result<Vec<_>>>()?;
    let mut survey = target::survey(&mut targets, means)?;
    let parts: Vec<_> = targets
        .iter()
        .flat_map(|target| target.segments().iter().map(move |segment| (target, segment)))
        .collect();
    let mut work = || {
        let mut next = 0;
        // The survey reads on from the part that it is asked about, so its windows go in order.
        while next < parts.len() {
            let mut candidates = Vec::new();
            let window = survey.window_from(next, pace)?;
            for (part, &(target, segment)) in window.clone().zip(&parts[window.clone()]) {
                let (tally, len) = (survey.garbage(part, pace)?, segment.summary().len);
                let survivors = target.survivors(segment, &tally)?;
                let garbage = (len - survivors).max(tally.removable_bytes.min(1));
                if target.has_garbage(segment, &tally) && aim.level.takes(garbage, len) {
                    let cost = (survivors * 1000).div_ceil(len);
                    candidates.push(Candidate { target, segment, part, tally, cost });
                }
            }
            candidates.sort_by_key(|candidate| candidate.cost);
            for Candidate { target, segment, part, tally, cost } in candidates {
                if cost != 0 && aim.is_reached(&target.member.log) {
                    return Ok(());
                }
                let survey = Some((&mut survey, part));
                unless_full(rewrite(target, segment, survey, tally, pace, report))?;
            }
            next = window.end;
        }
        Ok(())
    };
    work().map_err(|error| targets.iter().fold(error, |error, target| target.excuse(error)))
}

/// Puts a segment's survivors in its place, as far as there is room.
fn rewrite(
    target: &Target<'_>,
    segment: &Arc<Segment>,
    survey: Option<(&mut Dedup, usize)>,
    tally: GarbageStats,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let log = &target.member.log;
    target.member.seal(segment)?;
    let (mut sieve, mut rewrite) = (target.sieve(survey, 0), Rewrite::new(target.member));
    let note = |horizons: &mut _| target.note_unerased(horizons);
    let mut fit = fit(log, segment, target.survivors(segment, &tally)?);
    let mut done = Ok(());
    if fit == Fit::Whole {
        done = rewrite.take(segment, &mut sieve, pace).and_then(|()| rewrite.commit(note));
        // A quota, another writer or a change of codec has taken what seemed to be free.
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) {
            rewrite.abandon();
            fit = Fit::InPieces;
        }
    }
    if fit == Fit::InPieces {
        done = pieces::rewrite(log, &mut rewrite, segment, sieve, note, pace).map(drop);
    }
    rewrite.account(report);
    done.map_err(|error| target.excuse(error))
}
