//! Fetches the message that an entry of the key index points to.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::map::equal;
use crate::disk::prefetch_record;
use crate::env::Window;
use crate::error::Result;
use crate::format::batch::Entry;
use crate::format::key_run::NO_HINT;
use crate::format::record::{self, Record, Shape};
use crate::message::Message;
use crate::segment::{Extent, Segment};

/// A stored message, checked.
#[derive(Clone)]
pub(crate) struct Found {
    pub offset: u64,
    shape: Shape,
    bytes: Bytes,
}

impl Found {
    #[inline]
    pub(super) fn new(offset: u64, record: Record<'_>, buffer: &Bytes) -> Self {
        Self { offset, shape: record.shape, bytes: buffer.slice_ref(record.bytes) }
    }

    #[inline]
    pub(crate) fn record(&self) -> Record<'_> {
        Record { bytes: &self.bytes, shape: self.shape }
    }

    #[inline]
    pub(crate) fn into_message(self, queue: u32) -> Message {
        Message { queue, offset: self.offset, shape: self.shape, bytes: self.bytes }
    }
}

/// `hint` if it still holds for `offset`: it was taken when the queue had had `rewrites` rewrites.
#[inline]
pub(super) fn valid_hint(extent: &Extent<'_>, offset: u64, hint: u32, rewrites: u64) -> u32 {
    let same = extent.locate(offset).is_some_and(|index| extent.all[index].id.rewrite <= rewrites);
    if same { hint } else { NO_HINT }
}

/// The message at `offset`, or `None` if it was removed. `hint` is valid, or [`NO_HINT`].
#[inline]
pub(super) fn fetch(extent: &Extent<'_>, offset: u64, hint: u32) -> Result<Option<Found>> {
    let Some(index) = extent.locate(offset).filter(|_| extent.contains(offset)) else {
        return Ok(None);
    };
    let segment = &*extent.all[index];
    let summary = segment.summary();
    if offset >= summary.end {
        return Ok(None);
    }
    if hint != NO_HINT {
        segment.identify()?;
        let at_hand = segment.source.peek(summary.len, |file| {
            let bytes = file.get(hint as usize..summary.len as usize)?;
            prefetch_record(bytes);
            Some(Found::new(offset, Record::verified(bytes).ok()?, file))
        });
        if let Some(Some(found)) = at_hand {
            return Ok(Some(found));
        }
        let mut window = Window::default();
        if let Some(Record { shape, .. }) = at_hint(segment, &mut window, hint, summary.len) {
            return Ok(Some(Found {
                offset,
                shape,
                bytes: window.into_bytes(hint.into(), shape.len as usize),
            }));
        }
    }
    // Whatever was wrong with the record is wrong with its batch, which says so in full.
    by_offset(segment, offset)
}

/// The record at byte `hint` of a segment that is `len` long, if it passes its own checksum.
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
    let front = window.cover(&segment.source, at, prefix, USUAL, len).ok()?;
    let shape = Shape::read(front).ok()?;
    Record::verified(window.cover(&segment.source, at, shape.len as usize, 0, len).ok()?).ok()
}

pub(super) fn by_offset(segment: &Segment, offset: u64) -> Result<Option<Found>> {
    let mut cursor = segment.cursor_near(offset)?;
    let Some(place) = cursor.step_to(offset)?.filter(|place| place.header.base <= offset) else {
        return Ok(None);
    };
    let batch = cursor.open(place)?;
    let mut found = None;
    batch.walk(|entry| {
        if entry.stamp.offset == offset {
            found = Some(Found::new(offset, entry.record, &batch.payload));
        }
    })?;
    Ok(found)
}

/// The latest message of `key` in `extent`, by reading all of it.
pub(super) fn scan(extent: Extent<'_>, key: &[u8]) -> Result<Option<Found>> {
    for segment in extent.segments().iter().rev() {
        let mut found = None;
        Extent { all: std::slice::from_ref(segment), ..extent }.batches(|cursor, place| {
            let batch = cursor.open(place)?;
            batch.walk_ahead(
                #[inline(always)]
                |Entry { stamp, record, .. }| {
                    if record.key().is_some_and(|its| equal(its, key))
                        && extent.contains(stamp.offset)
                    {
                        found = Some(Found::new(stamp.offset, record, &batch.payload));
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
