//! One pass over a family: dedup, then a rewrite of the segments that qualify, oldest first.

use super::cleanable::Cleanable;
use super::dedup::{Dedup, GarbageStats};
use super::fit::{self, RewriteMode, RewriteOutcome};
use super::history::QueueVerdicts;
use super::job::{Ancestry, CompactionJob};
use super::picker::PassKind;
use super::rewrite::Rewrite;
use super::tombstones::{self, Urgency, droppable_below};
use super::{CompactionReport, Family};
use crate::config::TopicConfig;
use crate::error::{Error, Result};
use crate::format::manifest::Watermarks;
use crate::log::Purge;
use crate::runtime::ThrottleFn;
use crate::segment::Segment;
use crate::time::Now;

/// The superseded messages that a pass has left behind so far. They hold the watermarks back.
#[derive(Clone, Copy)]
struct Residual {
    /// The offset of the first tombstone whose key still has an older value.
    first_delete: u64,
    /// Whether some were too young to remove.
    has_young: bool,
    /// Whether some were left for another reason, or may exist where the pass cannot see them.
    has_other: bool,
    /// What stays as history, for the queue that is being compacted.
    history: QueueVerdicts,
}

impl Residual {
    const NONE: Self = Self {
        first_delete: u64::MAX,
        has_young: false,
        has_other: false,
        history: QueueVerdicts::NONE,
    };
    const UNKNOWN: Self = Self { first_delete: 0, has_other: true, ..Self::NONE };

    /// Counts the garbage of a segment that is not rewritten.
    fn add(&mut self, garbage: &GarbageStats) {
        self.first_delete = self.first_delete.min(garbage.first_delete.unwrap_or(u64::MAX));
        self.has_young |= garbage.first_too_young.is_some();
        self.has_other |= garbage.removable_bytes != 0;
    }

    /// Advances a queue's watermarks as far as the residual allows. A message that is too young is
    /// superseded by a younger one, so it holds the watermarks back only from young offsets.
    fn advance(&self, input: &Cleanable<'_>, watermarks: &mut Watermarks) {
        let end = if self.has_young { input.removable_below } else { input.view.end };
        let applied_to = end.min(self.first_delete).min(self.history.first_kept_delete);
        watermarks.deletes_applied_to = watermarks.deletes_applied_to.max(applied_to);
        let end = end.min(self.history.first_keeper);
        if !self.has_other && end > watermarks.fully_compacted_to {
            (watermarks.fully_compacted_to, watermarks.uncompacted_since) = (end, None);
        }
    }
}

struct Pass<'a> {
    family: &'a Family,
    kind: PassKind,
    urgency: Urgency,
    config: TopicConfig,
    now: Now,
    dedup: Option<Dedup>,
    residual: Residual,
    /// The error for the first segment that did not fit. The pass goes on, since it may free space.
    disk_full: Option<Error>,
}

pub(super) fn run(job: &mut CompactionJob<'_>, kind: PassKind) -> Result<()> {
    let family = job.family;
    let (config, now) = (family[0].log.config(), family[0].log.env().now());
    if kind == PassKind::Merge || !config.cleanup_policy.compacts() {
        return Ok(());
    }
    let _timer = family[0].control.time_pass();
    // Statistics may make a later one meanwhile, of messages that this pass does not see.
    let (estimate, mut inputs) = (family[0].picker().estimate.clone(), Vec::new());
    for queue in family {
        queue.log.finish_recovery()?;
        // Under heavy writes, whatever is not synced yet is left to the next pass.
        if queue.needs_sync(&config) && !(kind == PassKind::Probe && queue.is_write_heavy()) {
            queue.log.sync()?;
        }
        queue.log.purge_obsolete(Purge::Background)?;
        inputs.push(Cleanable::new(queue, &config, &now)?);
    }
    Cleanable::link(&mut inputs);
    let is_clean = |input: &Cleanable<'_>| {
        input.view.version.watermarks.fully_compacted_to >= input.view.end
            && input.view.version.segments.first().is_none_or(|first| !input.is_trimmed(first))
    };
    // Only a dedup can tell a tombstone that is history from one that is its key's latest.
    let needs_dedup = match config.keeps_history() {
        true => !inputs.iter().all(|input| is_clean(input) && !input.has_tombstones()),
        false => kind > PassKind::Tombstones && !inputs.iter().all(is_clean),
    };
    let dedup = || Cleanable::dedup(&mut inputs, &config, &now, job.budget);
    let dedup = needs_dedup.then(dedup).transpose()?;
    let sees_all = needs_dedup && job.ancestry == Ancestry::Complete;
    let residual = if sees_all { Residual::NONE } else { Residual::UNKNOWN };
    let mut pass =
        Pass { family, kind, urgency: job.urgency, config, now, dedup, residual, disk_full: None };
    let map_conflict = |error| Cleanable::map_conflict(&inputs, error);
    if kind == PassKind::Probe {
        let is_dirty = pass.reaches_dirty_ratio(&inputs, job.throttle).map_err(map_conflict)?;
        pass.kind = if is_dirty { PassKind::Garbage } else { PassKind::Tombstones };
    }
    for input in &inputs {
        let mut rewrite = Rewrite::new(input.queue, job.throttle, job.report);
        pass.compact_queue(input, &mut rewrite).map_err(map_conflict)?;
        let (queue, report) = (&input.queue.log.dir.owner, rewrite.report);
        if report != CompactionReport::default() {
            tracing::debug!(queue, ?kind, ?report, "compacted a queue");
        }
    }
    pass.disk_full.map_or(Ok(()), Err)?;
    if kind >= PassKind::Garbage {
        family[0].picker().tried = estimate;
    }
    Ok(())
}

impl Pass<'_> {
    fn reaches_dirty_ratio(
        &mut self,
        inputs: &[Cleanable<'_>],
        throttle: ThrottleFn<'_>,
    ) -> Result<bool> {
        let Some(dedup) = &mut self.dedup else { return Ok(false) };
        let (mut dead, mut eligible) = (0, 0);
        for input in inputs {
            for (part, segment) in (input.first_part..).zip(input.segments()) {
                dead += dedup.garbage(part, throttle)?.removable_bytes;
                if segment.base < input.removable_below {
                    eligible += segment.summary().record_bytes;
                }
            }
        }
        Ok(dead as f64 >= self.config.min_cleanable_dirty_ratio * eligible as f64)
    }

    fn compact_queue(&mut self, input: &Cleanable<'_>, rewrite: &mut Rewrite<'_>) -> Result<()> {
        let Cleanable { queue, view, .. } = input;
        let (log, before) = (&queue.log, view.version.watermarks);
        let mut due_below =
            droppable_below(self.family, queue, view, (&self.config, self.urgency), &self.now)?;
        let unchecked_from = tombstones::unchecked_from(&view.version, &self.config);
        for (part, segment) in (input.first_part..).zip(input.segments()) {
            let garbage = match &mut self.dedup {
                Some(dedup) => dedup.garbage(part, rewrite.throttle)?,
                None => GarbageStats::default(),
            };
            // A tombstone may go only once every older value of its key has gone.
            let applied_to = self.residual.first_delete.max(before.deletes_applied_to);
            let drop_below = due_below.min(applied_to);
            let first = tombstones::first_in(std::slice::from_ref(segment), unchecked_from)?;
            let drops = first.is_some_and(|first| first.offset < drop_below);
            let trims = input.is_trimmed(segment) && self.kind >= PassKind::Deletes;
            if !(drops || trims || self.is_worth_rewriting(input, segment, &garbage)?) {
                self.end_step(input, rewrite, part)?;
                self.residual.add(&garbage);
                continue;
            }
            queue.log.seal_segment(segment)?;
            let bytes = input.output_bytes(segment, &garbage)?;
            if rewrite.has_inputs() && !rewrite.can_add(bytes) {
                self.end_step(input, rewrite, part)?;
            }
            self.residual.has_young |= garbage.first_too_young.is_some();
            let mut filter = input.filter(self.dedup.as_mut().map(|it| (it, part)), drop_below);
            let outcome = match fit::rewrite_mode(log, segment, bytes) {
                RewriteMode::OneStep => {
                    rewrite.add(segment, None, &mut filter)?;
                    continue;
                }
                RewriteMode::Incremental if !rewrite.has_inputs() => {
                    fit::rewrite_incrementally(input, rewrite, segment, filter)?
                }
                _ => RewriteOutcome::Incomplete,
            };
            match outcome {
                RewriteOutcome::Incomplete => self.residual.add(&garbage),
                RewriteOutcome::Split if drops => {}
                _ => continue,
            }
            // Tombstones are dropped in offset order, so later ones wait for this segment's.
            due_below = if drops { 0 } else { due_below };
            self.disk_full.get_or_insert_with(|| fit::disk_full_error(log, segment));
            self.end_step(input, rewrite, part + 1)?;
        }
        self.residual.history = input.verdicts(self.dedup.as_ref());
        let applied_to = self.residual.first_delete.max(before.deletes_applied_to);
        let checked_to = if self.config.keeps_history() { due_below.min(applied_to) } else { 0 };
        let advance = |watermarks: &mut Watermarks| {
            self.residual.advance(input, watermarks);
            watermarks.tombstones_checked_to = watermarks.tombstones_checked_to.max(checked_to);
        };
        let mut after = before;
        advance(&mut after);
        if rewrite.has_inputs() || after != before {
            // A later pass may drop a superseded tombstone without seeing its successor's queue.
            if log.ends.has_children() && self.dedup.is_some() && input.has_tombstones() {
                rewrite.note_removals(input.removals(self.dedup.as_ref()));
            }
            rewrite.commit(|watermarks| {
                input.keep_uncompacted_since(watermarks);
                advance(watermarks);
            })?;
        }
        // What a parent holds above its high watermark is older than anything in its children.
        if view.end < log.ends.written() && log.ends.has_children() {
            self.residual = Residual::UNKNOWN;
        }
        Ok(())
    }

    fn is_worth_rewriting(
        &self,
        input: &Cleanable<'_>,
        segment: &Segment,
        garbage: &GarbageStats,
    ) -> Result<bool> {
        if garbage.removable_bytes == 0 || self.kind < PassKind::Garbage {
            return Ok(false);
        }
        let has_deleted = self.kind == PassKind::Deletes && garbage.first_delete.is_some();
        if has_deleted || self.kind == PassKind::Everything {
            return Ok(true);
        }
        // Half the ratio, so that the queue ends well below it and is not due again at once. A
        // segment that has grown much since the dedup would be mostly copied for nothing.
        let (summary, ratio) = (segment.summary(), self.config.min_cleanable_dirty_ratio / 2.0);
        let is_dirty = garbage.removable_bytes as f64 >= ratio * summary.record_bytes as f64;
        let end = input.view.end;
        let is_idle = input.queue.log.ends.committed() == end;
        Ok(is_dirty && (is_idle || segment.count_below(end)? * 10 >= summary.messages * 9))
    }

    /// Commits the step under way, if any, which ends before `part`. `deletes_applied_to` advances
    /// as far as is known, so that a later step does not fail a reader who starts now.
    fn end_step(
        &self,
        input: &Cleanable<'_>,
        rewrite: &mut Rewrite<'_>,
        part: usize,
    ) -> Result<()> {
        if !rewrite.has_inputs() {
            return Ok(());
        }
        let history = input.verdicts(self.dedup.as_ref());
        let mut residual = Residual { has_other: true, history, ..self.residual };
        let parts_left = input.first_part + input.segments().len() - part;
        match self.dedup.as_ref().and_then(|dedup| dedup.known_garbage_from(part)) {
            Some(rest) => rest.iter().take(parts_left).for_each(|garbage| residual.add(garbage)),
            None => residual = Residual::UNKNOWN,
        }
        rewrite.commit(|watermarks| {
            input.keep_uncompacted_since(watermarks);
            residual.advance(input, watermarks);
        })
    }
}
