//! Fetches the message that an entry of the key index points to.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::key_map::equal;
use crate::disk::{Address, prefetch_record};
use crate::error::Result;
use crate::format::batch::BatchEntry;
use crate::format::key_run::{Hint, KeyEntry};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::record::{self, Record, RecordLayout};
use crate::fs::ReadWindow;
use crate::message::Message;
use crate::segment::{LogSlice, Segment, SegmentCursor};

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

/// The message at `offset`, or `None` if it was removed. `hint` is used unless the segment was
/// rewritten after the queue's first `rewrites` rewrites.
#[inline(always)]
pub(super) fn fetch(
    slice: &LogSlice<'_>,
    offset: u64,
    hint: Hint,
    rewrites: u64,
) -> Result<Option<FoundRecord>> {
    let Some(index) = slice.segment_index(offset).filter(|_| slice.contains(offset)) else {
        return Ok(None);
    };
    let segment = &*slice.all_segments[index];
    let summary = segment.summary();
    if offset >= summary.end {
        return Ok(None);
    }
    let hint = if segment.id.rewrite <= rewrites { hint } else { Hint::NONE };
    if let Some(hint) = hint.record() {
        segment.check_identity()?;
        // Asking for all of a segment that grows would make a new handle after each append.
        let mapped =
            segment.file.peek(summary.len.min(u64::from(hint) + 4096), summary.len, |file| {
                let bytes = file.get(hint as usize..file.len().min(summary.len as usize))?;
                prefetch_record(bytes);
                Some(FoundRecord::new(offset, Record::parse_verified(bytes).ok()?, file))
            });
        if let Some(Some(found)) = mapped {
            return Ok(Some(found));
        }
        let mut window = ReadWindow::default();
        if let Some(Record { layout, .. }) = at_hint(segment, &mut window, hint, summary.len) {
            let bytes = window.into_bytes(hint.into(), layout.len as usize);
            return Ok(Some(FoundRecord { offset, layout, bytes }));
        }
    }
    // If the record is damaged, so is its batch, and reading the batch gives the full error.
    from_batch(segment, offset, hint)
}

/// Starts to load the record that [`fetch`] would read for an entry.
#[inline]
pub(super) fn prefetch(slice: &LogSlice<'_>, entry: &KeyEntry, rewrites: u64) {
    const MAX_BYTES: u32 = 512;
    let segment = slice.segment_index(entry.offset).map(|index| &slice.all_segments[index]);
    let segment = segment.filter(|segment| segment.id.rewrite <= rewrites);
    if let (Some(segment), Some(at)) = (segment, entry.hint.record().or(entry.hint.batch())) {
        let start = |file: &Bytes| Address::of(&**file).add(at as usize);
        let start = segment.file.peek(at.into(), segment.summary().len, start);
        start.inspect(|start| start.prefetch(entry.size.min(MAX_BYTES) as usize));
    }
}

/// The record at byte `hint` of a segment of `len` bytes, if its own checksum matches.
#[inline]
pub(super) fn at_hint<'w>(
    segment: &Segment,
    window: &'w mut ReadWindow,
    hint: u32,
    len: u64,
) -> Option<Record<'w>> {
    const READ_AHEAD_BYTES: usize = 512;
    let at = u64::from(hint);
    let prefix = len.checked_sub(at)?.min(record::MAX_PREFIX as u64) as usize;
    let front = window.cover(&segment.file, at, prefix, READ_AHEAD_BYTES, len).ok()?;
    let layout = RecordLayout::read(front).ok()?;
    Record::parse_verified(window.cover(&segment.file, at, layout.len as usize, 0, len).ok()?).ok()
}

/// The message at `offset`, from its whole batch. Without a hint, the offset index finds that.
pub(super) fn from_batch(
    segment: &Segment,
    offset: u64,
    hint: Hint,
) -> Result<Option<FoundRecord>> {
    let hinted = hint.batch().and_then(|file_pos| {
        let from = OffsetIndexEntry { file_pos, ..segment.first_index_entry() };
        let mut cursor = SegmentCursor::new(segment, from).ok()?.for_one_batch();
        let pos = cursor.try_next_header().ok()??;
        (pos.header.base..pos.header.end()).contains(&offset).then_some((cursor, Some(pos)))
    });
    let (mut cursor, pos) = match hinted {
        Some(found) => found,
        None => {
            let mut cursor = segment.cursor_near(offset)?;
            let pos = cursor.advance_to(offset)?;
            (cursor, pos)
        }
    };
    let Some(pos) = pos.filter(|pos| pos.header.base <= offset) else { return Ok(None) };
    let batch = cursor.read_batch(pos)?;
    let mut found = None;
    batch.for_each_entry(|entry| {
        if entry.offset == offset {
            found = Some(FoundRecord::new(offset, entry.record, &batch.payload));
        }
    })?;
    Ok(found)
}

/// Finds the latest message of `key` in `slice` without an index, newest segment first.
pub(super) fn scan(slice: LogSlice<'_>, key: &[u8]) -> Result<Option<FoundRecord>> {
    for segment in slice.segments().iter().rev() {
        tracing::trace!("a lookup scans the log");
        let mut found = None;
        let part = LogSlice { all_segments: std::slice::from_ref(segment), ..slice };
        part.for_each_batch(|cursor, pos| {
            let batch = cursor.read_batch(pos)?;
            batch.for_each_prefetching_next(
                #[inline(always)]
                |BatchEntry { offset, record, .. }| {
                    if record.key().is_some_and(|its| equal(its, key)) && slice.contains(offset) {
                        found = Some(FoundRecord::new(offset, record, &batch.payload));
                    }
                },
            )?;
            Ok(ControlFlow::<()>::Continue(()))
        })?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}
