//! Copies survivors into new segments, and commits them in place of the old ones, a step at a time.

use std::sync::Arc;

use super::dedup::Dedup;
use super::{CompactionReport, QueueCompactor};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::batch::BatchEntry;
use crate::format::manifest::Watermarks;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentOrigin};
use crate::fs::Purpose;
use crate::log::{Log, Purge, Version, View};
use crate::runtime::ThrottleFn;
use crate::segment::{BatchPos, Segment, SegmentBuilder, SegmentCursor, VerifiedBatch};

/// More than a batch's header and a message's gap can add to a segment.
const MARGIN: u64 = 128;

/// Says which messages of a segment survive.
pub(super) struct Sieve<'a> {
    /// What lies below this was trimmed.
    pub start: u64,
    /// Superseded messages go below this offset, and tombstones below the next.
    pub removable_below: u64,
    pub drop_below: u64,
    /// Batches from here on could still be taken back, so they are kept whole.
    pub end: u64,
    /// With the segment's number in it.
    pub survey: Option<(&'a mut Dedup, usize)>,
}

enum Fate {
    Kept,
    Removed,
    /// A tombstone whose time has come.
    Dropped,
}

impl Sieve<'_> {
    /// Whether a batch is known to have no survivor. It need not be read then: it is trimmed, or
    /// the survey has just checked it.
    pub(super) fn keeps_nothing_of(&self, BatchPos { header, ordinal, .. }: &BatchPos) -> bool {
        let all_gone = |(survey, part): &(&mut Dedup, usize)| {
            survey.all_superseded(*part, *ordinal, header.count)
        };
        header.end() <= self.start
            || (header.end() <= self.removable_below && self.survey.as_ref().is_some_and(all_gone))
    }

    #[inline]
    fn fate(&mut self, entry: &BatchEntry<'_>, ordinal: u64, pace: ThrottleFn<'_>) -> Result<Fate> {
        let offset = entry.offset;
        let superseded = match &mut self.survey {
            Some((survey, part)) if offset < self.removable_below => {
                survey.is_superseded(*part, ordinal, pace)?
            }
            _ => false,
        };
        Ok(if superseded || offset < self.start {
            Fate::Removed
        } else if offset < self.drop_below && entry.record.is_tombstone() {
            Fate::Dropped
        } else {
            Fate::Kept
        })
    }
}

/// One queue's rewrite. Outputs that were not committed are removed with it.
pub(super) struct Rewrite<'a> {
    queue: &'a QueueCompactor,
    log: &'a Log,
    segment_bytes: u64,
    inputs: Vec<Arc<Segment>>,
    /// What stays in the file of the step's only input.
    front: Option<Arc<Segment>>,
    outputs: Vec<Arc<Segment>>,
    builder: Option<SegmentBuilder>,
    /// The step's dropped tombstones: how many, and the offset after the last.
    dropped: (u64, u64),
    pub report: CompactionReport,
}

impl<'a> Rewrite<'a> {
    pub(super) fn new(queue: &'a QueueCompactor) -> Self {
        let log = &*queue.log;
        let (inputs, outputs, builder, dropped, report) = Default::default();
        Self {
            queue,
            log,
            segment_bytes: log.segment_limit(),
            inputs,
            front: None,
            outputs,
            builder,
            dropped,
            report,
        }
    }

    pub(super) fn has_inputs(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Whether about `bytes` more would still make one segment, so that a step needs little space.
    /// Where it would need the room that writers leave, the step ends and frees its inputs first.
    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        let len = self.builder.as_ref().map_or(0, SegmentBuilder::len);
        self.outputs.is_empty()
            && (len == 0 || len + bytes <= self.segment_bytes)
            && (len + bytes == 0
                || len + bytes < self.log.env().space.spare_bytes(Purpose::Data) / 2)
    }

    /// Adds the survivors of a sealed segment, which is the neighbour of the last one taken.
    pub(super) fn take(
        &mut self,
        segment: &Arc<Segment>,
        sieve: &mut Sieve<'_>,
        pace: ThrottleFn<'_>,
    ) -> Result<()> {
        self.take_after(None, segment, sieve, pace)
    }

    /// The same for what follows the segment's `front`, which stays. That is a step of its own.
    pub(super) fn take_after(
        &mut self,
        front: Option<Arc<Segment>>,
        segment: &Arc<Segment>,
        sieve: &mut Sieve<'_>,
        pace: ThrottleFn<'_>,
    ) -> Result<()> {
        let from = front
            .as_ref()
            .map_or(segment.first_index_entry(), |it| OffsetIndexEntry::after(&it.summary()));
        self.front = front;
        self.inputs.push(segment.clone());
        let mut cursor = SegmentCursor::new(segment, from)?;
        while let Some(place) = cursor.next_header()? {
            let header = &place.header;
            if header.end() > sieve.end {
                self.builder_for(header.base, header.len())?
                    .add_batch(*header, cursor.read_raw(&place)?)?;
                continue;
            }
            if !sieve.keeps_nothing_of(&place) {
                let kept = self.sift(&cursor.read_batch(place)?, sieve, pace)?;
                pace(header.len() + kept)?;
            }
        }
        Ok(())
    }

    /// Keeps a batch's survivors, and returns their bytes.
    fn sift(
        &mut self,
        batch: &VerifiedBatch<'_>,
        sieve: &mut Sieve<'_>,
        pace: ThrottleFn<'_>,
    ) -> Result<u64> {
        let (mut ordinal, mut kept, mut failure) = (batch.pos.ordinal, 0, None);
        let mut settle = |entry: BatchEntry<'_>, ordinal| {
            let (offset, len) = (entry.offset, entry.record.bytes.len() as u64);
            match sieve.fate(&entry, ordinal, pace)? {
                Fate::Removed => {}
                Fate::Dropped => self.dropped = (self.dropped.0 + 1, offset + 1),
                Fate::Kept => {
                    kept += len;
                    self.builder_for(offset, len)?
                        .add_entry(entry, batch.pos.header.leader_epoch)?;
                }
            }
            Ok(())
        };
        batch.for_each_prefetching_next(
            #[inline(always)]
            |entry| {
                if failure.is_none() {
                    failure = settle(entry, ordinal).err();
                }
                ordinal += 1;
            },
        )?;
        failure.map_or(Ok(kept), Err)
    }

    /// The output that `bytes` from `offset` on belong in.
    #[inline]
    fn builder_for(&mut self, offset: u64, bytes: u64) -> Result<&mut SegmentBuilder> {
        let full = |builder: &SegmentBuilder| {
            builder.len() > HEADER_LEN && builder.len() + bytes + MARGIN > self.segment_bytes
        };
        if self.builder.as_ref().is_some_and(full) {
            self.finish_output(offset)?;
        }
        match &mut self.builder {
            Some(builder) => Ok(builder),
            none => {
                let first = &self.inputs[0];
                let from = self.front.as_ref().map_or(first.base, |front| front.summary().end);
                let base = if self.outputs.is_empty() { from } else { offset };
                // What is below the start is never copied, so the output does not claim it.
                let base = base.max(self.log.current().watermarks.log_start.min(offset));
                Ok(none.insert(self.log.start_rewrite(
                    first.id.sequence,
                    base,
                    SegmentOrigin::Rewritten { end: 0 },
                )?))
            }
        }
    }

    fn finish_output(&mut self, end: u64) -> Result<()> {
        self.outputs.extend(self.builder.take().map(|builder| builder.finish(end)).transpose()?);
        Ok(())
    }

    /// Ends the step: syncs its outputs, commits them with what `advance` makes of the horizons,
    /// and removes its inputs.
    pub(super) fn commit(&mut self, advance: impl FnOnce(&mut Watermarks)) -> Result<()> {
        self.finish_output(self.inputs.last().map_or(0, |last| last.summary().end))?;
        if let (1.., below) = self.dropped {
            super::tombstones::confirm_drop(self.queue, below)?;
        }
        let (inputs, outputs) =
            (std::mem::take(&mut self.inputs), std::mem::take(&mut self.outputs));
        let (tombstones_dropped, dropped) = std::mem::take(&mut self.dropped);
        let front = self.front.take();
        replace_segments(self.log, &inputs, front.as_ref(), &outputs, |horizons| {
            advance(horizons);
            horizons.tombstones_dropped_to = horizons.tombstones_dropped_to.max(dropped);
            horizons.deletes_applied_to = horizons.deletes_applied_to.max(dropped);
        })?;
        let total = |segments: &[Arc<Segment>]| {
            let summaries = segments.iter().map(|segment| segment.summary());
            summaries.fold((0, 0), |(messages, bytes), summary| {
                (messages + summary.messages, bytes + summary.len)
            })
        };
        let ((before, bytes_replaced), (after, bytes_written)) = (total(&inputs), total(&outputs));
        let (messages_left, bytes_left) = total(front.as_slice());
        self.report += CompactionReport {
            messages_removed: before.saturating_sub(after + messages_left),
            tombstones_dropped,
            segments_replaced: inputs.len() as u64 - u64::from(front.is_some()),
            bytes_replaced: bytes_replaced - bytes_left,
            segments_written: outputs.len() as u64,
            bytes_written,
        };
        Ok(())
    }

    /// Gives up the step that is under way, and removes what it has written.
    pub(super) fn abandon(&mut self) {
        self.outputs.drain(..).for_each(|output| output.remove_files());
        (self.inputs, self.front, self.builder, self.dropped) = Default::default();
    }

    /// Adds what its steps have done to `report`, and to the totals of its queue.
    pub(super) fn account(&self, report: &mut CompactionReport) {
        *report += self.report;
        self.queue.picker().totals += self.report;
    }
}

impl Drop for Rewrite<'_> {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Commits `outputs` in place of the neighbouring sealed segments `inputs`, if those are still there
/// and no other rewrite has come between. Otherwise the outputs are removed. A `prefix` of the first
/// input stays before them.
fn replace_segments(
    log: &Log,
    inputs: &[Arc<Segment>],
    prefix: Option<&Arc<Segment>>,
    outputs: &[Arc<Segment>],
    advance: impl FnOnce(&mut Watermarks),
) -> Result<()> {
    let committed = log.lock_manifest().commit(|edit| {
        let is_first =
            |segment: &Arc<Segment>| inputs.first().is_some_and(|it| it.id == segment.id);
        let first = edit.sealed.iter().position(is_first).unwrap_or(0);
        let (range, state) = (first..first + inputs.len(), &mut edit.state);
        let is_same =
            |listed: &[Arc<Segment>]| listed.iter().zip(inputs).all(|(a, b)| Arc::ptr_eq(a, b));
        // The key index tells old files from new by their numbers, so those commit in order.
        let is_late = outputs.iter().any(|output| output.id.rewrite <= state.rewrites);
        if is_late || !edit.sealed.get(range.clone()).is_some_and(is_same) {
            return Err(overtaken_error(log));
        }
        edit.sealed.splice(range, prefix.into_iter().chain(outputs).cloned());
        edit.shortened = prefix.cloned();
        state.rewrites = outputs.last().map_or(state.rewrites, |last| last.id.rewrite);
        let bound = state.replica.and_then(|replica| replica.tombstone_bound);
        let allowed = bound.unwrap_or(u64::MAX).max(state.watermarks.tombstones_dropped_to);
        advance(&mut state.watermarks);
        // The host may have lowered its bound since the rewrite began.
        if state.watermarks.tombstones_dropped_to > allowed {
            Err(overtaken_error(log))
        } else {
            Ok(())
        }
    });
    if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
        outputs.iter().for_each(|output| output.remove_files());
    }
    committed.and_then(|()| log.purge_obsolete(Purge::Background))
}

fn overtaken_error(log: &Log) -> Error {
    log.dir.error(ErrorKind::Interrupted, "its segments changed while they were being rewritten")
}

/// `error`, unless it is about a file of `view` that a commit has removed since.
pub(super) fn unless_overtaken(log: &Log, view: &View, error: Error) -> Error {
    let lists_it = |version: &Version| {
        error
            .damage()
            .is_some_and(|damage| version.segments.iter().any(|it| it.file.path() == damage.file))
    };
    if lists_it(&view.version) && !lists_it(&log.current()) { overtaken_error(log) } else { error }
}
