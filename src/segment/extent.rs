//! A range of offsets over a list of segments.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use super::{Cursor, Located, Segment};
use crate::config::millis;
use crate::error::Result;
use crate::format::batch::{Entry, Stamp};
use crate::format::offset_index::Landmark;
use crate::format::segment::{HEADER_LEN, Summary};
use crate::time::{Belief, Now};

#[derive(Clone, Copy)]
pub(crate) struct Extent<'a> {
    /// In offset order. They may hold more than the range.
    pub all: &'a [Arc<Segment>],
    pub start: u64,
    pub end: u64,
}

impl<'a> Extent<'a> {
    /// The part of it that lies in `offsets`.
    pub(crate) fn within(self, offsets: Range<u64>) -> Self {
        Self { start: self.start.max(offsets.start), end: self.end.min(offsets.end), ..self }
    }

    pub(crate) fn from(self, offset: u64) -> Self {
        self.within(offset..u64::MAX)
    }

    #[inline]
    pub(crate) fn contains(&self, offset: u64) -> bool {
        (self.start..self.end).contains(&offset)
    }

    /// The place in `all` of the only segment that can hold `offset`.
    #[inline]
    pub(crate) fn locate(&self, offset: u64) -> Option<usize> {
        self.all.partition_point(|segment| segment.base <= offset).checked_sub(1)
    }

    /// The segments that can hold part of it.
    pub(crate) fn segments(&self) -> &'a [Arc<Segment>] {
        if self.start >= self.end {
            return &[];
        }
        let first = self
            .locate(self.start)
            .map_or(0, |index| index + usize::from(self.all[index].summary().end <= self.start));
        let rest = &self.all[first..];
        &rest[..rest.partition_point(|segment| segment.base < self.end)]
    }

    /// Shows `visit` the header of each batch that overlaps it, until `visit` has an answer.
    #[inline]
    pub(crate) fn batches<T>(
        &self,
        mut visit: impl FnMut(&mut Cursor<'a>, Located) -> Result<ControlFlow<T>>,
    ) -> Result<Option<T>> {
        for segment in self.segments() {
            let mut cursor = segment.cursor_near(self.start)?;
            while let Some(place) = cursor.step_to(self.start)? {
                if place.header.base >= self.end {
                    return Ok(None);
                }
                if let ControlFlow::Break(answer) = visit(&mut cursor, place)? {
                    return Ok(Some(answer));
                }
                if place.header.end() >= self.end {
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
        self.segments().iter().map(each).sum()
    }

    /// Its first message.
    pub(crate) fn first(&self) -> Result<Option<Stamp>> {
        self.find(|_| true, |_| false, |_| true, |_| true)
    }

    /// The first message with a timestamp of at least `timestamp`.
    pub(crate) fn first_at_timestamp(&self, timestamp: i64) -> Result<Option<Stamp>> {
        self.find(
            |summary| summary.max_timestamp >= timestamp,
            |mark| mark.timestamp < timestamp,
            |place| place.header.max_timestamp >= timestamp,
            |entry| entry.record.timestamp() >= timestamp,
        )
    }

    /// The offset below which every message has surely reached `age`, by its append time.
    pub(crate) fn aged_below(&self, age: Duration, now: &Now) -> Result<u64> {
        let young_from = now.aged_before(millis(age), Belief::Proven);
        if young_from == u64::MAX {
            return Ok(self.end);
        }
        let young = |time: u64| time >= young_from;
        let first = self.find(
            |summary| young(summary.last_time),
            |mark| !young(mark.time),
            |place| young(place.header.last_time()),
            |entry| young(entry.stamp.time),
        );
        Ok(first?.map_or(self.end, |first| first.offset))
    }

    /// The first message that is `wanted`. The other tests say which segments may
    /// hold one, which landmarks come before any, and which batches may hold one.
    fn find(
        &self,
        in_segment: impl Fn(&Summary) -> bool,
        after: impl Fn(&Landmark) -> bool,
        in_batch: impl Fn(&Located) -> bool,
        wanted: impl Fn(&Entry<'_>) -> bool,
    ) -> Result<Option<Stamp>> {
        for segment in self.segments().iter().filter(|segment| in_segment(&segment.summary())) {
            let from = segment.seek(&after)?.offset;
            let part = Self { all: std::slice::from_ref(segment), ..*self }.from(from);
            let found = part.batches(|cursor, place| {
                let mut found = None;
                if in_batch(&place) {
                    cursor.open(place)?.walk(|entry| {
                        if found.is_none() && part.contains(entry.stamp.offset) && wanted(&entry) {
                            found = Some(entry.stamp);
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
    /// The bytes of its batches that lie wholly below `offset`.
    pub(crate) fn bytes_below(&self, offset: u64) -> Result<u64> {
        if offset <= self.base {
            return Ok(0);
        }
        let place = self.cursor_near(offset)?.step_to(offset)?;
        Ok(place.map_or(self.summary().len, |place| place.at) - HEADER_LEN)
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
        let Some(place) = cursor.step_to(offset)? else { return Ok(summary.messages) };
        let mut count = place.ordinal;
        cursor.open(place)?.walk(|entry| count += u64::from(entry.stamp.offset < offset))?;
        Ok(count)
    }
}
