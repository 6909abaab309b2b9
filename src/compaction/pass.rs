//! One pass over a family: survey it, then rewrite what the goal asks for, oldest first.

use super::Family;
use super::dedup::{Budget, Dedup, GarbageStats};
use super::pieces::{self, Reach};
use super::rewrite::Rewrite;
use super::room::{self, Fit};
use super::target::{Target, survey};
use super::tombstones::droppable_below;
use super::{CompactionReport, picker};
use crate::config::TopicConfig;
use crate::error::{Error, Result};
use crate::format::manifest::Watermarks;
use crate::format::segment::SegmentSummary;
use crate::runtime::ThrottleFn;
use crate::segment::Segment;
use crate::time::Now;

/// What a pass is for. Each goal includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Goal {
    /// Only to merge small segments, which needs no pass.
    Merge,
    /// To drop due tombstones that are known to have no older value, which needs no survey.
    Tombstones,
    /// To measure the garbage by a survey, and to go on as for the next goal if there is enough.
    Suspicion,
    /// To rewrite the segments where the garbage is.
    Garbage,
    /// To remove every deleted value, so that due tombstones can go.
    Deletes,
    /// To remove every superseded message.
    Everything,
}

/// Whether a family includes all ancestors that hold messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lineage {
    Whole,
    Partial,
}

/// What is left of superseded messages in all that the pass has been through.
#[derive(Clone, Copy)]
struct Remains {
    /// The lowest tombstone with an older value left.
    deleted: u64,
    /// Whether some were too young to remove.
    held: bool,
    /// Whether some were left for another reason, or might be where the pass cannot see.
    other: bool,
}

impl Remains {
    const NONE: Self = Self { deleted: u64::MAX, held: false, other: false };
    const UNKNOWN: Self = Self { deleted: 0, held: false, other: true };

    fn leave(&mut self, tally: &GarbageStats) {
        self.deleted = self.deleted.min(tally.first_delete.unwrap_or(u64::MAX));
        self.held |= tally.first_held.is_some();
        self.other |= tally.removable_bytes != 0;
    }

    /// Moves a queue's horizons as far as these remains allow. What supersedes a message that is
    /// too young is younger still, so that holds back only young offsets.
    fn advance(&self, target: &Target<'_>, horizons: &mut Watermarks) {
        let reach = if self.held { target.removable_below } else { target.view.end };
        horizons.deletes_applied_to = horizons.deletes_applied_to.max(reach.min(self.deleted));
        if !self.other && reach > horizons.fully_compacted_to {
            (horizons.fully_compacted_to, horizons.uncompacted_since) = (reach, None);
        }
    }
}

struct Pass<'a, 'p> {
    family: &'a Family,
    goal: Goal,
    config: TopicConfig,
    now: Now,
    survey: Option<Dedup>,
    remains: Remains,
    /// Why some of the work was left undone. The rest goes on, since it may make the room.
    shortfall: Option<Error>,
    pace: ThrottleFn<'p>,
}

pub(super) fn run(
    family: &Family,
    lineage: Lineage,
    goal: Goal,
    means: Budget,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<()> {
    let (config, now) = (family[0].log.config(), family[0].log.env().now());
    if goal == Goal::Merge || !config.cleanup_policy.compacts() {
        return Ok(());
    }
    let mut targets = family
        .iter()
        .map(|member| Target::new(member, goal, &config, &now))
        .collect::<Result<Vec<_>>>()?;
    let settled = |target: &Target<'_>| {
        let (horizons, first) =
            (target.view.version.watermarks, target.view.version.segments.first());
        horizons.fully_compacted_to >= target.view.end
            && first.is_none_or(|first| first.base >= horizons.log_start)
    };
    let survey = (goal > Goal::Tombstones && !targets.iter().all(settled))
        .then(|| survey(&mut targets, means))
        .transpose()?;
    let remains = if lineage == Lineage::Whole && survey.is_some() {
        Remains::NONE
    } else {
        Remains::UNKNOWN
    };
    let mut pass = Pass { family, goal, config, now, survey, remains, shortfall: None, pace };
    let excuse = |error, target: &Target<'_>| target.excuse(error);
    if goal == Goal::Suspicion {
        let reached =
            pass.reaches_ratio(&targets).map_err(|error| targets.iter().fold(error, excuse))?;
        pass.goal = if reached { Goal::Garbage } else { Goal::Tombstones };
    }
    for target in &targets {
        let mut rewrite = Rewrite::new(target.member);
        let done = pass.clean(target, &mut rewrite);
        rewrite.account(report);
        done.map_err(|error| targets.iter().fold(error, excuse))?;
        if rewrite.report != CompactionReport::default() {
            tracing::info!(queue = target.member.log.dir.owner, ?goal, report = ?rewrite.report, "compacted a queue");
        }
    }
    pass.shortfall.map_or(Ok(()), Err)?;
    if goal != Goal::Suspicion {
        picker::note_tried(family);
    }
    Ok(())
}

impl Pass<'_, '_> {
    fn reaches_ratio(&mut self, targets: &[Target<'_>]) -> Result<bool> {
        let Some(survey) = &mut self.survey else { return Ok(false) };
        let (mut dead, mut eligible) = (0, 0);
        for target in targets {
            for (part, segment) in (target.first_part..).zip(target.segments()) {
                dead += survey.garbage(part, self.pace)?.removable_bytes;
                eligible += if segment.base < target.removable_below {
                    segment.summary().record_bytes
                } else {
                    0
                };
            }
        }
        Ok(dead as f64 >= self.config.min_cleanable_dirty_ratio * eligible as f64)
    }

    fn clean(&mut self, target: &Target<'_>, rewrite: &mut Rewrite<'_>) -> Result<()> {
        let (log, before) = (&target.member.log, target.view.version.watermarks);
        let mut due_below =
            droppable_below(self.family, target.member, &target.view, &self.config, &self.now)?;
        for (part, segment) in (target.first_part..).zip(target.segments()) {
            let tally = self
                .survey
                .as_mut()
                .map(|survey| survey.garbage(part, self.pace))
                .transpose()?
                .unwrap_or_default();
            let summary = segment.summary();
            let drop_below = due_below.min(self.remains.deleted.max(before.deletes_applied_to));
            let drops =
                summary.tombstones.is_some_and(|tombstones| tombstones.first.offset < drop_below);
            let trimmed = segment.base < before.log_start && self.goal >= Goal::Deletes;
            let wanted =
                drops || trimmed || self.is_worth_rewriting(target, segment, &summary, &tally)?;
            if wanted {
                target.member.seal(segment)?;
            }
            let survivors = if wanted { target.survivors(segment, &tally)? } else { 0 };
            if rewrite.has_inputs() && !(wanted && rewrite.has_room_for(survivors)) {
                self.commit(target, rewrite, part)?;
            }
            if !wanted {
                self.remains.leave(&tally);
                continue;
            }
            self.remains.held |= tally.first_held.is_some();
            let survey = self.survey.as_mut().map(|survey| (survey, part));
            let mut sieve = target.sieve(survey, drop_below);
            let note = |horizons: &mut _| target.note_unerased(horizons);
            let reach = match room::fit(log, segment, survivors) {
                Fit::Whole => {
                    rewrite.take(segment, &mut sieve, self.pace)?;
                    continue;
                }
                Fit::InPieces if !rewrite.has_inputs() => {
                    pieces::rewrite(log, rewrite, segment, sieve, note, self.pace)?
                }
                _ => Reach::Stuck,
            };
            if reach == Reach::Stuck {
                self.remains.leave(&tally);
            }
            if reach == Reach::Stuck || (reach == Reach::Split && drops) {
                // Tombstones go in offset order, so later ones wait for this segment's.
                due_below = if drops { 0 } else { due_below };
                self.shortfall.get_or_insert_with(|| room::too_little(log, segment));
                if rewrite.has_inputs() {
                    self.commit(target, rewrite, part + 1)?;
                }
            }
        }
        let mut after = before;
        self.remains.advance(target, &mut after);
        if rewrite.has_inputs() || after != before {
            rewrite.commit(|horizons| {
                target.note_unerased(horizons);
                self.remains.advance(target, horizons);
            })?;
        }
        // What a parent holds above its high watermark is older than anything in its children.
        if target.view.end < log.ends.written() && log.ends.has_children() {
            self.remains = Remains::UNKNOWN;
        }
        Ok(())
    }

    fn is_worth_rewriting(
        &self,
        target: &Target<'_>,
        segment: &Segment,
        summary: &SegmentSummary,
        tally: &GarbageStats,
    ) -> Result<bool> {
        if tally.removable_bytes == 0
            || self.goal == Goal::Everything
            || (self.goal == Goal::Deletes && tally.first_delete.is_some())
        {
            return Ok(tally.removable_bytes != 0);
        }
        if self.goal < Goal::Garbage {
            return Ok(false);
        }
        // Half the ratio, so that the queue ends well below it and is not due again at once. A
        // segment that has grown much since the survey would be mostly copied for nothing.
        let dirty = tally.removable_bytes as f64
            >= self.config.min_cleanable_dirty_ratio / 2.0 * summary.record_bytes as f64;
        let stalled = target.member.log.ends.committed() == target.view.end;
        Ok(dirty && (stalled || segment.count_below(target.view.end)? * 10 >= summary.messages * 9))
    }

    /// Commits a step that ends before `part`. The clean point moves as far as is known, so that
    /// a reader who begins now is not failed by a later step.
    fn commit(
        &mut self,
        target: &Target<'_>,
        rewrite: &mut Rewrite<'_>,
        part: usize,
    ) -> Result<()> {
        let mut remains = Remains { other: true, ..self.remains };
        match self.survey.as_ref().and_then(|survey| survey.known_garbage_from(part)) {
            Some(rest) => rest
                .iter()
                .take(target.first_part + target.segments().len() - part)
                .for_each(|tally| remains.leave(tally)),
            None => remains = Remains::UNKNOWN,
        }
        rewrite.commit(|horizons| {
            target.note_unerased(horizons);
            remains.advance(target, horizons);
        })
    }
}
