//! Copies the messages that survive into new segments, and commits those in place of the old ones.
//!
//! A rewrite goes in *steps*. Each replaces some adjacent segments with one manifest commit.

use std::ops::Range;
use std::sync::Arc;

use super::cleanable::Cleanable;
use super::dedup::Dedup;
use super::transactions::TransactionFilter;
use super::{CompactionReport, QueueCompactor, tombstones};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::batch::BatchEntry;
use crate::format::manifest::Watermarks;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::removals::Removals;
use crate::format::segment::{HEADER_LEN, SegmentOrigin};
use crate::fs::Purpose;
use crate::log::{Log, Purge, Version, View};
use crate::runtime::ThrottleFn;
use crate::segment::{BatchPos, Segment, SegmentBuilder, SegmentCursor, VerifiedBatch};

/// An upper bound on what a batch header and an offset gap add to a message in a segment.
const MAX_OVERHEAD_BYTES: u64 = 128;

/// Decides which messages of a segment survive.
pub(super) struct CompactionFilter<'a> {
    /// The log's start. Everything below it is removed.
    pub start: u64,
    /// Superseded messages below this offset are removed, unless they are kept as history.
    pub removable_below: u64,
    /// Tombstones below this offset are dropped.
    pub drop_below: u64,
    /// Batches from this offset on could still be truncated away, so they are copied whole.
    pub end: u64,
    /// The dedup, and the segment's index among its parts. Without one, nothing is superseded.
    pub dedup: Option<(&'a mut Dedup, usize)>,
    /// `None` if it removes only what is trimmed.
    pub input: Option<&'a Cleanable<'a>>,
}

enum Decision {
    Keep,
    Remove,
    DropTombstone,
}

impl CompactionFilter<'_> {
    /// One that removes from `view` only what is trimmed or aborted, and needless markers.
    pub(super) fn keeping_all(view: &View) -> Self {
        let (start, end) = (view.version.watermarks.log_start, view.end);
        Self { start, removable_below: 0, drop_below: 0, end, dedup: None, input: None }
    }

    /// Whether a batch is known to have no survivor. Such a batch need not be read: it is trimmed,
    /// or the dedup has just verified it.
    pub(super) fn removes_batch(&self, BatchPos { header, ordinal, .. }: &BatchPos) -> bool {
        let all_garbage = |(dedup, part): &(&mut Dedup, usize)| {
            header.end() <= self.removable_below && dedup.all_garbage(*part, *ordinal, header.count)
        };
        header.end() <= self.start
            || (header.count != 0 && self.dedup.as_ref().is_some_and(all_garbage))
    }

    /// A bound on what it has removed, apart from what is trimmed.
    fn removals(&self) -> Option<Removals> {
        let (input, dedup) = (self.input?, self.dedup.as_ref().map(|(dedup, _)| &**dedup));
        (dedup.is_some() || self.drop_below != 0).then(|| input.removals(dedup))
    }

    #[inline]
    fn decide(
        &mut self,
        entry: &BatchEntry<'_>,
        ordinal: u64,
        throttle: ThrottleFn<'_>,
    ) -> Result<Decision> {
        let (is_superseded, is_kept) = match &mut self.dedup {
            Some((dedup, part)) if entry.offset < self.removable_below => {
                (dedup.is_superseded(*part, ordinal, throttle)?, dedup.is_kept(*part, ordinal))
            }
            _ => (false, false),
        };
        Ok(if is_kept && entry.offset >= self.start {
            Decision::Keep
        } else if is_superseded || entry.offset < self.start {
            Decision::Remove
        } else if entry.offset < self.drop_below && entry.record.is_tombstone() {
            Decision::DropTombstone
        } else {
            Decision::Keep
        })
    }
}

/// The rewrite of one queue. Dropping it removes uncommitted outputs, and adds its report to the
/// job's report and to the queue's totals.
pub(super) struct Rewrite<'a> {
    queue: &'a QueueCompactor,
    pub throttle: ThrottleFn<'a>,
    segment_bytes: u64,
    step: RewriteStep,
    /// What the committed steps have done.
    pub report: CompactionReport,
    job_report: &'a mut CompactionReport,
}

#[derive(Default)]
struct RewriteStep {
    inputs: Vec<Arc<Segment>>,
    /// The front of the only input, if that stays in its file.
    prefix: Option<Arc<Segment>>,
    outputs: Vec<Arc<Segment>>,
    builder: Option<SegmentBuilder>,
    tombstones_dropped: u64,
    /// The offset after the last tombstone that was dropped.
    dropped_to: u64,
    /// The offset after the last marker that was dropped.
    markers_dropped_to: u64,
    /// The offsets that it has cleared of aborted messages.
    purged: Option<Range<u64>>,
    /// A bound on what compaction takes from the inputs.
    removals: Option<Removals>,
}

impl<'a> Rewrite<'a> {
    pub(super) fn new(
        queue: &'a QueueCompactor,
        throttle: ThrottleFn<'a>,
        job_report: &'a mut CompactionReport,
    ) -> Self {
        let (step, report) = Default::default();
        Self { queue, throttle, segment_bytes: queue.log.segment_limit(), step, report, job_report }
    }

    pub(super) fn has_inputs(&self) -> bool {
        !self.step.inputs.is_empty()
    }

    /// Whether the step can write about `bytes` more. It is kept to one output, so that it needs
    /// little space, and it ends early to free its inputs rather than use the writers' headroom.
    pub(super) fn can_add(&self, bytes: u64) -> bool {
        let len = self.step.builder.as_ref().map_or(0, SegmentBuilder::len);
        let spare = || self.queue.log.env().space.spare_bytes(Purpose::Data);
        self.step.outputs.is_empty()
            && (len == 0 || len + bytes <= self.segment_bytes)
            && (len + bytes == 0 || len + bytes < spare() / 2)
    }

    /// Copies the survivors of a sealed segment, which must follow the step's last input. With a
    /// `prefix`, it copies only what comes after that, and the step must have no other input.
    pub(super) fn add(
        &mut self,
        segment: &Arc<Segment>,
        prefix: Option<Arc<Segment>>,
        filter: &mut CompactionFilter<'_>,
    ) -> Result<()> {
        let from = prefix.as_ref().map(|prefix| OffsetIndexEntry::after(&prefix.summary()));
        self.step.prefix = prefix;
        self.step.inputs.push(segment.clone());
        let mut cursor = SegmentCursor::new(segment, from.unwrap_or(segment.first_index_entry()))?;
        let transactions =
            TransactionFilter::new(&self.queue.log, segment, &self.step.inputs, &self.step.prefix)?;
        let start = from.map_or(segment.base, |from| from.offset);
        self.step.purged.get_or_insert(start..start).end = segment.summary().end.min(filter.end);
        while let Some(pos) = cursor.next_header()? {
            let header = &pos.header;
            if header.end() > filter.end || transactions.keeps_marker(header) {
                let builder = self.builder_for(header.base, header.len())?;
                builder.add_batch(*header, cursor.read_raw(&pos)?)?;
            } else if header.marker().is_some() {
                self.step.markers_dropped_to = header.end();
            } else if !filter.removes_batch(&pos) && !transactions.is_aborted(header) {
                let kept = self.copy_survivors(&cursor.read_batch(pos)?, filter)?;
                (self.throttle)(header.len() + kept)?;
            }
        }
        filter.removals().into_iter().for_each(|removals| self.note_removals(removals));
        Ok(())
    }

    /// Has the step commit this bound, which covers all that its pass has found so far.
    pub(super) fn note_removals(&mut self, removals: Removals) {
        self.step.removals = Some(removals);
    }

    /// Returns the bytes that it copied.
    fn copy_survivors(
        &mut self,
        batch: &VerifiedBatch<'_>,
        filter: &mut CompactionFilter<'_>,
    ) -> Result<u64> {
        let (mut ordinal, mut kept, mut failure) = (batch.pos.ordinal, 0, None);
        let mut apply = |entry: BatchEntry<'_>, ordinal| {
            let (offset, len) = (entry.offset, entry.record.bytes.len() as u64);
            match filter.decide(&entry, ordinal, self.throttle)? {
                Decision::Remove => {}
                Decision::DropTombstone => {
                    self.step.tombstones_dropped += 1;
                    self.step.dropped_to = offset + 1;
                }
                Decision::Keep => {
                    kept += len;
                    let builder = self.builder_for(offset, len)?;
                    builder.add_entry(entry, batch.pos.header.leader_epoch)?;
                }
            }
            Ok(())
        };
        batch.for_each_prefetching_next(
            #[inline(always)]
            |entry| {
                if failure.is_none() {
                    failure = apply(entry, ordinal).err();
                }
                ordinal += 1;
            },
        )?;
        failure.map_or(Ok(kept), Err)
    }

    /// The output for `bytes` of messages from `offset` on.
    #[inline]
    fn builder_for(&mut self, offset: u64, bytes: u64) -> Result<&mut SegmentBuilder> {
        let (step, log) = (&mut self.step, &self.queue.log);
        let len = step.builder.as_ref().map_or(0, SegmentBuilder::len);
        if len > HEADER_LEN && len + bytes + MAX_OVERHEAD_BYTES > self.segment_bytes {
            step.finish_output(offset)?;
        }
        match &mut step.builder {
            Some(builder) => Ok(builder),
            none => {
                let first = &step.inputs[0];
                let from = step.prefix.as_ref().map_or(first.base, |prefix| prefix.summary().end);
                let base = if step.outputs.is_empty() { from } else { offset };
                // Nothing below the log's start is copied, so the output's range leaves it out.
                let base = base.max(log.current().watermarks.log_start.min(offset));
                let origin = SegmentOrigin::Rewritten { end: 0 };
                Ok(none.insert(log.start_rewrite(first.id.sequence, base, origin)?))
            }
        }
    }

    /// Ends the step: syncs its outputs, commits them along with the changes that `advance` makes
    /// to the watermarks, and removes its inputs.
    pub(super) fn commit(&mut self, advance: impl FnOnce(&mut Watermarks)) -> Result<()> {
        self.step.finish_output(self.step.inputs.last().map_or(0, |last| last.summary().end))?;
        if self.step.tombstones_dropped != 0 {
            tombstones::confirm_drop(self.queue, self.step.dropped_to)?;
        }
        let step = std::mem::take(&mut self.step);
        step.install(&self.queue.log, advance)?;
        self.report += step.report();
        Ok(())
    }

    /// Gives up the step, and removes what it has written.
    pub(super) fn abort(&mut self) {
        std::mem::take(&mut self.step).remove_outputs();
    }
}

impl Drop for Rewrite<'_> {
    fn drop(&mut self) {
        *self.job_report += self.report;
        self.queue.picker().totals += self.report;
        self.queue.control.record_rewrite(self.report);
        self.abort();
    }
}

impl RewriteStep {
    fn finish_output(&mut self, end: u64) -> Result<()> {
        self.outputs.extend(self.builder.take().map(|builder| builder.finish(end)).transpose()?);
        Ok(())
    }

    fn remove_outputs(&self) {
        self.outputs.iter().for_each(|output| output.remove_files());
    }

    /// Commits the prefix and the outputs in place of the inputs, if the manifest still lists those
    /// and no other rewrite has committed meanwhile. Otherwise it removes the outputs.
    fn install(&self, log: &Log, advance: impl FnOnce(&mut Watermarks)) -> Result<()> {
        let Self { inputs, prefix, outputs, dropped_to, .. } = self;
        let committed = log.lock_manifest().commit(|edit| {
            let first_id = inputs.first().map(|first| first.id);
            let first = edit.sealed.iter().position(|it| Some(it.id) == first_id).unwrap_or(0);
            let (range, state) = (first..first + inputs.len(), &mut edit.state);
            let is_same =
                |listed: &[Arc<Segment>]| listed.iter().zip(inputs).all(|(a, b)| Arc::ptr_eq(a, b));
            // The key index tells old files from new by rewrite number, so those commit in order.
            let is_late = outputs.iter().any(|output| output.id.rewrite <= state.rewrites);
            if is_late || !edit.sealed.get(range.clone()).is_some_and(is_same) {
                return Err(conflict_error(log));
            }
            edit.sealed.to_mut().splice(range, prefix.iter().chain(outputs).cloned());
            (edit.shortened, edit.purged) =
                (prefix.clone(), self.purged.clone().unwrap_or_default());
            state.rewrites = outputs.last().map_or(state.rewrites, |last| last.id.rewrite);
            if let (Some(known), Some(removals)) = (&mut state.removals, &self.removals) {
                known.add(removals);
            }
            let bound = state.replica.and_then(|replica| replica.tombstone_bound);
            let watermarks = &mut state.watermarks;
            let allowed = bound.unwrap_or(u64::MAX).max(watermarks.tombstones_dropped_to);
            advance(watermarks);
            watermarks.tombstones_dropped_to = watermarks.tombstones_dropped_to.max(*dropped_to);
            watermarks.deletes_applied_to = watermarks.deletes_applied_to.max(*dropped_to);
            // The host may have lowered its bounds since the rewrite began.
            let marker_bound = state.replica.and_then(|it| it.marker_bound).unwrap_or(u64::MAX);
            if watermarks.tombstones_dropped_to > allowed
                || self.markers_dropped_to > marker_bound.max(watermarks.log_start)
            {
                return Err(conflict_error(log));
            }
            Ok(())
        });
        if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
            self.remove_outputs();
        }
        committed.and_then(|()| log.purge_obsolete(Purge::Background))
    }

    fn report(&self) -> CompactionReport {
        let messages = |all: &[Arc<Segment>]| all.iter().map(|it| it.summary().messages).sum();
        let bytes = |all: &[Arc<Segment>]| all.iter().map(|it| it.summary().len).sum::<u64>();
        let (inputs, prefix, outputs) = (&self.inputs, self.prefix.as_slice(), &self.outputs);
        let before: u64 = messages(inputs);
        CompactionReport {
            messages_removed: before.saturating_sub(messages(outputs) + messages(prefix)),
            tombstones_dropped: self.tombstones_dropped,
            segments_replaced: (inputs.len() - prefix.len()) as u64,
            bytes_replaced: bytes(inputs) - bytes(prefix),
            segments_written: outputs.len() as u64,
            bytes_written: bytes(outputs),
        }
    }
}

fn conflict_error(log: &Log) -> Error {
    log.dir.error(ErrorKind::Interrupted, "its segments changed while they were being rewritten")
}

/// Turns damage into `Interrupted` if it is in a file of `view` that a commit has since removed.
pub(super) fn map_conflict(log: &Log, view: &View, error: Error) -> Error {
    let Some(damage) = error.damage() else { return error };
    let lists = |version: &Version| version.segments.iter().any(|it| it.file.path() == damage.file);
    if lists(&view.version) && !lists(&log.current()) { conflict_error(log) } else { error }
}
