//! Reads every byte of a segment that may be damaged, and finds what is still intact.

use std::ops::Range;
use std::sync::Arc;

use super::{BatchPos, Segment, SegmentBuilder, SegmentCursor};
use crate::error::{ErrorKind, Result};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::record::Record;
use crate::format::segment::{HEADER_LEN, SegmentSummary};

/// Consecutive intact batches in one file.
#[derive(Clone)]
pub(crate) struct IntactRange {
    pub segment: Arc<Segment>,
    pub bytes: Range<u64>,
    /// The offsets that it is the source for. It may also hold messages outside them.
    pub offsets: Range<u64>,
}

/// Bytes that cannot be read.
pub(crate) struct DamagedRange {
    pub file_pos: u64,
    /// The lost offsets. They end at `u64::MAX` if their end is unknown.
    pub offsets: Range<u64>,
}

/// A segment's length and end offset, where they are known from outside its batches.
#[derive(Clone, Copy, Default)]
pub(crate) struct KnownSize {
    pub len: Option<u64>,
    pub end: Option<u64>,
}

pub(crate) struct Salvage {
    pub intact: Vec<IntactRange>,
    pub damaged: Vec<DamagedRange>,
    /// The summary of the intact batches.
    pub summary: SegmentSummary,
    /// The highest end offset in any valid header, even one with a damaged body.
    pub max_end: u64,
}

impl Salvage {
    /// Scans a file of `file_len` bytes.
    pub(crate) fn scan(segment: &Arc<Segment>, file_len: u64, bounds: KnownSize) -> Result<Self> {
        let limit = file_len.min(bounds.len.unwrap_or(u64::MAX));
        let mut cursor =
            SegmentCursor::new(segment, segment.first_index_entry())?.with_limit(limit);
        let (summary, reach) = (SegmentSummary::empty(segment.base), segment.base);
        let mut found = Self { intact: Vec::new(), damaged: Vec::new(), summary, max_end: reach };
        // The file position and the offset after the last intact batch, and after the last whole
        // append.
        let mut sound = (HEADER_LEN, segment.base);
        let (mut whole, mut from) = (sound, HEADER_LEN);
        while let Some((at, header)) = cursor.find_next_header(from)? {
            from = at + header.len();
            if header.base < sound.1 || header.end() > bounds.end.unwrap_or(u64::MAX) {
                continue;
            }
            found.max_end = found.max_end.max(header.end());
            if !is_sound(&mut cursor, BatchPos { header, file_pos: at, ordinal: 0 })? {
                continue;
            }
            if at != sound.0 {
                found
                    .damaged
                    .push(DamagedRange { file_pos: sound.0, offsets: sound.1..header.base });
                (sound, whole) = ((at, header.base), (at, header.base));
            }
            if found.intact.last().is_none_or(|last| last.bytes.end != at) {
                let (segment, bytes, offsets) = (segment.clone(), at..at, sound.1..sound.1);
                found.intact.push(IntactRange { segment, bytes, offsets });
            }
            found.summary.add(&header);
            sound = (from, header.end());
            whole = if header.continued { whole } else { sound };
            found.end_stretch_at(sound);
        }
        let written = bounds.len.map_or_else(|| cursor.end_of_nonzero(sound.0), Ok)?;
        if written > sound.0 {
            let offsets = sound.1..bounds.end.unwrap_or(u64::MAX);
            found.damaged.push(DamagedRange { file_pos: sound.0, offsets });
        } else if let Some(end) = bounds.end {
            found.end_stretch_at((sound.0, end.max(sound.1)));
        }
        // An append whose last batch never arrived was never acknowledged, so it is left out. But
        // its space was allocated first, so a file that ends between its batches was cut there by
        // compaction.
        if bounds.len.is_none() && file_len != sound.0 {
            found.end_stretch_at(whole);
        }
        Ok(found)
    }

    fn end_stretch_at(&mut self, (byte, offset): (u64, u64)) {
        if let Some(last) = self.intact.last_mut() {
            (last.bytes.end, last.offsets.end) = (byte, offset);
        }
    }
}

/// Verifies a batch's body, and each message against its own checksum.
fn is_sound(cursor: &mut SegmentCursor<'_>, place: BatchPos) -> Result<bool> {
    let mut sound = true;
    let walked = cursor.read_batch(place).and_then(|batch| {
        batch.for_each_entry(|entry| sound &= Record::parse_verified(entry.record.bytes).is_ok())
    });
    match walked {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
        walked => walked.map(|()| sound),
    }
}

impl IntactRange {
    /// The part of an undamaged segment that lies below offset `end`.
    pub(crate) fn below(segment: &Arc<Segment>, end: u64) -> Self {
        let (segment, summary) = (segment.clone(), segment.summary());
        Self {
            bytes: HEADER_LEN..summary.len,
            offsets: segment.base..summary.end.min(end),
            segment,
        }
    }

    /// Adds its messages to `copy`. Batches that are wholly inside the range are copied unchanged.
    pub(crate) fn add_to(&self, copy: &mut SegmentBuilder) -> Result<()> {
        let (Range { start, end }, segment) = (self.offsets.clone(), &*self.segment);
        let from =
            OffsetIndexEntry { file_pos: self.bytes.start as u32, ..segment.first_index_entry() };
        let mut cursor = SegmentCursor::new(segment, from)?.with_limit(self.bytes.end);
        while let Some(place) = cursor.advance_to(start)?.filter(|place| place.header.base < end) {
            let header = &place.header;
            if start <= header.base && header.end() + u64::from(header.continued) <= end {
                copy.add_batch(place.header, cursor.read_raw(&place)?)?;
                continue;
            }
            // The remainder of a partial append loses its producer and its host's value.
            let (batch, mut entries) = (cursor.read_batch(place)?, Vec::new());
            batch.for_each_entry(|entry| entries.push(entry))?;
            entries.retain(|entry| self.offsets.contains(&entry.offset));
            entries
                .into_iter()
                .try_for_each(|entry| copy.add_entry(entry, place.header.leader_epoch))?;
        }
        Ok(())
    }
}
