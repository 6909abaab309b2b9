//! A range of offsets over a list of segments.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use super::{BatchPos, Segment, SegmentCursor};
use crate::config::millis;
use crate::error::Result;
use crate::format::batch::{BatchEntry, OffsetTime};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentSummary};
use crate::format::transaction_state::HiddenOffsets;
use crate::time::{Now, Trust};

/// More hidden offsets than this are passed by the offset index, and not header by header.
const SEEK_OFFSETS: u64 = 256;

#[derive(Clone, Copy)]
pub(crate) struct LogSlice<'a> {
    /// In offset order. They may hold more than the range.
    pub all_segments: &'a [Arc<Segment>],
    pub start: u64,
    pub end: u64,
    /// It does not have the messages at these offsets.
    pub hidden: Option<&'a HiddenOffsets>,
}

impl<'a> LogSlice<'a> {
    /// All that `segments` store at `offsets`, whatever has become of its transaction.
    pub(crate) fn of(segments: &'a [Arc<Segment>], offsets: Range<u64>) -> Self {
        Self { all_segments: segments, start: offsets.start, end: offsets.end, hidden: None }
    }

    /// The same offsets, with their undecided and aborted messages.
    pub(crate) fn stored(self) -> Self {
        Self { hidden: None, ..self }
    }

    /// The part of it that lies in `offsets`.
    pub(crate) fn within(self, offsets: Range<u64>) -> Self {
        Self { start: self.start.max(offsets.start), end: self.end.min(offsets.end), ..self }
    }

    pub(crate) fn starting_at(self, offset: u64) -> Self {
        self.within(offset..u64::MAX)
    }

    #[inline]
    pub(crate) fn contains(&self, offset: u64) -> bool {
        (self.start..self.end).contains(&offset) && !self.hides(offset)
    }

    #[inline(always)]
    pub(crate) fn hides(&self, offset: u64) -> bool {
        self.hidden.is_some_and(|hidden| hidden.hidden_until(offset).is_some())
    }

    /// The index in `all_segments` of the only segment that can hold `offset`.
    #[inline]
    pub(crate) fn segment_index(&self, offset: u64) -> Option<usize> {
        self.all_segments.partition_point(|segment| segment.base <= offset).checked_sub(1)
    }

    /// The segments that can hold part of it.
    pub(crate) fn segments(&self) -> &'a [Arc<Segment>] {
        if self.start >= self.end {
            return &[];
        }
        let is_before = |index: usize| self.all_segments[index].summary().end <= self.start;
        let first = self.segment_index(self.start).map_or(0, |it| it + usize::from(is_before(it)));
        let rest = &self.all_segments[first..];
        &rest[..rest.partition_point(|segment| segment.base < self.end)]
    }

    /// Calls `visit` with the header of each batch that overlaps it, until `visit` breaks.
    #[inline]
    pub(crate) fn for_each_batch<T>(
        &self,
        mut visit: impl FnMut(&mut SegmentCursor<'a>, BatchPos) -> Result<ControlFlow<T>>,
    ) -> Result<Option<T>> {
        let mut from = self.start;
        for segment in self.segments() {
            let mut cursor = segment.cursor_near(from)?;
            while let Some(pos) = cursor.advance_to(from)? {
                if pos.header.base >= self.end {
                    return Ok(None);
                }
                if let Some(until) =
                    self.hidden.and_then(|it| it.hidden_until(pos.header.end() - 1))
                {
                    from = until;
                    if until >= self.end {
                        return Ok(None);
                    }
                    if until >= segment.summary().end {
                        break;
                    }
                    if until > pos.header.end() + SEEK_OFFSETS {
                        cursor = segment.cursor_near(until)?;
                    }
                    continue;
                }
                if let ControlFlow::Break(answer) = visit(&mut cursor, pos)? {
                    return Ok(Some(answer));
                }
                if pos.header.end() >= self.end {
                    return Ok(None);
                }
            }
        }
        Ok(None)
    }

    /// The exact number of its messages. It reads at most two batches.
    pub(crate) fn count(&self) -> Result<u64> {
        let each = |segment: &Arc<Segment>| {
            Ok(segment.count_below(self.end)?.saturating_sub(segment.count_below(self.start)?))
        };
        let stored: u64 = self.segments().iter().map(each).sum::<Result<_>>()?;
        Ok(stored.saturating_sub(self.hidden.map_or(0, |it| it.count(self.start..self.end))))
    }

    /// Its first message.
    pub(crate) fn first(&self) -> Result<Option<OffsetTime>> {
        self.find(|_| true, |_| false, |_| true, |_| true)
    }

    /// The first message with a timestamp of at least `timestamp`.
    pub(crate) fn first_at_timestamp(&self, timestamp: i64) -> Result<Option<OffsetTime>> {
        self.find(
            |summary| summary.max_timestamp >= timestamp,
            |entry| entry.timestamp < timestamp,
            |pos| pos.header.max_timestamp >= timestamp,
            |entry| entry.record.timestamp() >= timestamp,
        )
    }

    /// Its first tombstone.
    pub(crate) fn first_tombstone(&self) -> Result<Option<OffsetTime>> {
        self.find(
            |summary| summary.tombstones.is_some(),
            |_| false,
            |pos| pos.header.tombstones.is_some(),
            |entry| entry.record.is_tombstone(),
        )
    }

    /// The offset below which every message is confirmed to have reached `age`, by its append time.
    pub(crate) fn aged_below(&self, age: Duration, now: &Now) -> Result<u64> {
        self.appended_before(now.aged_before(millis(age), Trust::Confirmed))
    }

    /// The offset of its first message with an append time from `young_from` on, or else its end.
    pub(crate) fn appended_before(&self, young_from: u64) -> Result<u64> {
        if young_from == u64::MAX {
            return Ok(self.end);
        }
        let young = |time: u64| time >= young_from;
        let first = self.stored().find(
            |summary| young(summary.last_time),
            |entry| !young(entry.time),
            |pos| young(pos.header.last_time()),
            |entry| young(entry.time),
        );
        Ok(first?.map_or(self.end, |first| first.offset))
    }

    /// How long until the next of its messages that is younger than `age` reaches that age. It
    /// reads a segment only if that has both older and younger messages.
    pub(crate) fn time_until_next_aged(&self, age: Duration, now: &Now) -> Result<Duration> {
        let mut summaries = self.segments().iter().map(|segment| segment.summary());
        let young = summaries.find(|it| it.messages != 0 && !now.has_aged(it.last_time, age));
        let time = match young.map(|summary| summary.first_time) {
            Some(first) if now.has_aged(first, age) => {
                self.stored().starting_at(self.aged_below(age, now)?).first()?.map(|next| next.time)
            }
            first => first,
        };
        Ok(time.map_or(Duration::MAX, |time| now.time_until_aged(time, age)))
    }

    /// The first message that is `wanted`. The other predicates prune the search: which segments
    /// may hold a match, which index entries come before any match, and which batches may hold one.
    fn find(
        &self,
        in_segment: impl Fn(&SegmentSummary) -> bool,
        after: impl Fn(&OffsetIndexEntry) -> bool,
        in_batch: impl Fn(&BatchPos) -> bool,
        wanted: impl Fn(&BatchEntry<'_>) -> bool,
    ) -> Result<Option<OffsetTime>> {
        for segment in self.segments().iter().filter(|segment| in_segment(&segment.summary())) {
            let from = segment.seek(&after)?.offset;
            let part =
                Self { all_segments: std::slice::from_ref(segment), ..*self }.starting_at(from);
            let found = part.for_each_batch(|cursor, pos| {
                let mut found = None;
                if in_batch(&pos) {
                    cursor.read_batch(pos)?.for_each_entry(|entry| {
                        if found.is_none() && part.contains(entry.offset) && wanted(&entry) {
                            found = Some(OffsetTime { offset: entry.offset, time: entry.time });
                        }
                    })?;
                }
                Ok(found.map_or(ControlFlow::Continue(()), ControlFlow::Break))
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }
}

impl Segment {
    /// The size of the batches that lie wholly below `offset`.
    pub(crate) fn bytes_below(&self, offset: u64) -> Result<u64> {
        if offset <= self.base {
            return Ok(0);
        }
        let pos = self.cursor_near(offset)?.advance_to(offset)?;
        Ok(pos.map_or(self.summary().len, |pos| pos.file_pos) - HEADER_LEN)
    }

    /// The number of its messages below `offset`.
    pub(crate) fn count_below(&self, offset: u64) -> Result<u64> {
        let summary = self.summary();
        if offset >= summary.end {
            return Ok(summary.messages);
        }
        if summary.messages == summary.end - self.base || offset <= self.base {
            return Ok(offset.saturating_sub(self.base));
        }
        let mut cursor = self.cursor_near(offset)?;
        let Some(pos) = cursor.advance_to(offset)? else { return Ok(summary.messages) };
        let mut count = pos.ordinal;
        let batch = cursor.read_batch(pos)?;
        batch.for_each_entry(|entry| count += u64::from(entry.offset < offset))?;
        Ok(count)
    }
}
