//! Fetches the message that an entry of the key index points to.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::key_map::equal;
use crate::disk::prefetch_record;
use crate::env::Window;
use crate::error::Result;
use crate::format::batch::BatchEntry;
use crate::format::key_run::NO_HINT;
use crate::format::record::{self, Record, RecordLayout};
use crate::message::Message;
use crate::segment::{LogSlice, Segment};

/// A stored message whose checksum was verified.
#[derive(Clone)]
pub(crate) struct FoundRecord {
    pub offset: u64,
    layout: RecordLayout,
    bytes: Bytes,
}

impl FoundRecord {
    #[inline]
    pub(super) fn new(offset: u64, record: Record<'_>, buffer: &Bytes) -> Self {
        Self { offset, layout: record.layout, bytes: buffer.slice_ref(record.bytes) }
    }

    #[inline]
    pub(crate) fn record(&self) -> Record<'_> {
        Record { bytes: &self.bytes, layout: self.layout }
    }

    #[inline]
    pub(crate) fn into_message(self, queue: u32) -> Message {
        Message { queue, offset: self.offset, layout: self.layout, bytes: self.bytes }
    }
}

/// `hint`, or [`NO_HINT`] if the segment was rewritten after the queue's first `rewrites` rewrites.
#[inline]
pub(super) fn valid_hint(extent: &LogSlice<'_>, offset: u64, hint: u32, rewrites: u64) -> u32 {
    let same = extent
        .segment_index(offset)
        .is_some_and(|index| extent.all_segments[index].id.rewrite <= rewrites);
    if same { hint } else { NO_HINT }
}

/// The message at `offset`, or `None` if it was removed. `hint` is valid, or [`NO_HINT`].
#[inline]
pub(super) fn fetch(extent: &LogSlice<'_>, offset: u64, hint: u32) -> Result<Option<FoundRecord>> {
    let Some(index) = extent.segment_index(offset).filter(|_| extent.contains(offset)) else {
        return Ok(None);
    };
    let segment = &*extent.all_segments[index];
    let summary = segment.summary();
    if offset >= summary.end {
        return Ok(None);
    }
    if hint != NO_HINT {
        segment.check_identity()?;
        let at_hand = segment.file.peek(summary.len, |file| {
            let bytes = file.get(hint as usize..summary.len as usize)?;
            prefetch_record(bytes);
            Some(FoundRecord::new(offset, Record::parse_verified(bytes).ok()?, file))
        });
        if let Some(Some(found)) = at_hand {
            return Ok(Some(found));
        }
        let mut window = Window::default();
        if let Some(Record { layout: shape, .. }) = at_hint(segment, &mut window, hint, summary.len)
        {
            return Ok(Some(FoundRecord {
                offset,
                layout: shape,
                bytes: window.into_bytes(hint.into(), shape.len as usize),
            }));
        }
    }
    // If the record is damaged, so is its batch, and reading the batch gives the full error.
    by_offset(segment, offset)
}

/// The record at byte `hint` of a segment of `len` bytes, if its own checksum matches.
#[inline]
pub(super) fn at_hint<'w>(
    segment: &Segment,
    window: &'w mut Window,
    hint: u32,
    len: u64,
) -> Option<Record<'w>> {
    const USUAL: usize = 512;
    let at = u64::from(hint);
    let prefix = len.checked_sub(at)?.min(record::MAX_PREFIX as u64) as usize;
    let front = window.cover(&segment.file, at, prefix, USUAL, len).ok()?;
    let shape = RecordLayout::read(front).ok()?;
    Record::parse_verified(window.cover(&segment.file, at, shape.len as usize, 0, len).ok()?).ok()
}

pub(super) fn by_offset(segment: &Segment, offset: u64) -> Result<Option<FoundRecord>> {
    let mut cursor = segment.cursor_near(offset)?;
    let Some(place) = cursor.advance_to(offset)?.filter(|place| place.header.base <= offset) else {
        return Ok(None);
    };
    let batch = cursor.read_batch(place)?;
    let mut found = None;
    batch.for_each_entry(|entry| {
        if entry.offset == offset {
            found = Some(FoundRecord::new(offset, entry.record, &batch.payload));
        }
    })?;
    Ok(found)
}

/// Finds the latest message of `key` in `slice` without an index, newest segment first.
pub(super) fn scan(extent: LogSlice<'_>, key: &[u8]) -> Result<Option<FoundRecord>> {
    for segment in extent.segments().iter().rev() {
        let mut found = None;
        LogSlice { all_segments: std::slice::from_ref(segment), ..extent }.for_each_batch(
            |cursor, place| {
                let batch = cursor.read_batch(place)?;
                batch.for_each_prefetching_next(
                    #[inline(always)]
                    |BatchEntry { offset, record, .. }| {
                        if record.key().is_some_and(|its| equal(its, key))
                            && extent.contains(offset)
                        {
                            found = Some(FoundRecord::new(offset, record, &batch.payload));
                        }
                    },
                )?;
                Ok(ControlFlow::<()>::Continue(()))
            },
        )?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}
