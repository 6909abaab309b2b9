//! Reads every byte of a segment that may be damaged, and finds what is still intact.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::{BatchPos, Segment, SegmentBuilder, SegmentCursor};
use crate::error::{ErrorKind, Result};
use crate::format::batch::BatchHeader;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::record::Record;
use crate::format::segment::{HEADER_LEN, SegmentSummary};
use crate::format::transaction::TransactionId;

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
    pub transactions: UnendedTransactions,
}

/// The transactions that have parts among some batches, and no marker.
#[derive(Default)]
pub(crate) struct UnendedTransactions {
    /// From the first part of each to the end of its last.
    parts: BTreeMap<TransactionId, Range<u64>>,
    /// Those whose markers follow parts in earlier segments.
    ended: BTreeSet<TransactionId>,
}

impl UnendedTransactions {
    /// Adds the next batch of a segment that starts at offset `base`.
    fn add(&mut self, batch: &BatchHeader, base: u64) {
        let Some(tag) = batch.transaction else { return };
        match tag.marker() {
            Some(marker) => {
                self.parts.remove(&tag.id);
                self.ended.extend((marker.first < base).then_some(tag.id));
            }
            None => self.parts.entry(tag.id).or_insert(batch.base..0).end = batch.end(),
        }
    }

    /// Adds those of another segment.
    pub(crate) fn merge(&mut self, other: Self) {
        self.ended.extend(other.ended);
        for (id, Range { start, end }) in other.parts {
            let known = self.parts.entry(id).or_insert(start..end);
            *known = known.start.min(start)..known.end.max(end);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TransactionId, &Range<u64>)> {
        self.parts.iter().filter(|(id, _)| !self.ended.contains(id))
    }
}

impl Salvage {
    /// Scans a file of `file_len` bytes. It tells `reach` the position of each batch, and stops at
    /// an error.
    pub(crate) fn scan(
        segment: &Arc<Segment>,
        file_len: u64,
        known: KnownSize,
        reach: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<Self> {
        let limit = file_len.min(known.len.unwrap_or(u64::MAX));
        let mut cursor =
            SegmentCursor::new(segment, segment.first_index_entry())?.with_limit(limit);
        let (summary, max_end) = (SegmentSummary::empty(segment.base), segment.base);
        let (intact, damaged, transactions) = Default::default();
        let mut found = Self { intact, damaged, summary, max_end, transactions };
        // The position and offset after the last intact batch, and after the last whole append.
        let mut intact = (HEADER_LEN, segment.base);
        let (mut whole, mut from) = (intact, HEADER_LEN);
        while let Some((at, header)) = cursor.find_next_header(from)? {
            reach(at)?;
            from = at + header.len();
            if header.base < intact.1 || header.end() > known.end.unwrap_or(u64::MAX) {
                continue;
            }
            found.max_end = found.max_end.max(header.end());
            if !is_intact(&mut cursor, BatchPos { header, file_pos: at, ordinal: 0 })? {
                continue;
            }
            if at != intact.0 {
                let offsets = intact.1..header.base;
                found.damaged.push(DamagedRange { file_pos: intact.0, offsets });
                (intact, whole) = ((at, header.base), (at, header.base));
            }
            if found.intact.last().is_none_or(|last| last.bytes.end != at) {
                let (segment, bytes, offsets) = (segment.clone(), at..at, intact.1..intact.1);
                found.intact.push(IntactRange { segment, bytes, offsets });
            }
            found.summary.add(&header);
            found.transactions.add(&header, segment.base);
            intact = (from, header.end());
            whole = if header.continued { whole } else { intact };
            found.end_range_at(intact);
        }
        let written = known.len.map_or_else(|| cursor.end_of_nonzero(intact.0), Ok)?;
        if written > intact.0 {
            let offsets = intact.1..known.end.unwrap_or(u64::MAX);
            found.damaged.push(DamagedRange { file_pos: intact.0, offsets });
        } else if let Some(end) = known.end {
            found.end_range_at((intact.0, end.max(intact.1)));
        }
        // An append whose last batch never arrived was never acknowledged, so it is left out. But
        // its space was allocated first, so a file that ends inside it was cut by compaction.
        if known.len.is_none() && file_len != intact.0 {
            found.end_range_at(whole);
        }
        Ok(found)
    }

    fn end_range_at(&mut self, (byte, offset): (u64, u64)) {
        if let Some(last) = self.intact.last_mut() {
            (last.bytes.end, last.offsets.end) = (byte, offset);
        }
    }
}

/// Verifies a batch's body, and each message against its own checksum.
fn is_intact(cursor: &mut SegmentCursor<'_>, pos: BatchPos) -> Result<bool> {
    let mut intact = true;
    let walked = cursor.read_batch(pos).and_then(|batch| {
        batch.for_each_entry(|entry| intact &= Record::parse_verified(entry.record.bytes).is_ok())
    });
    match walked {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
        walked => walked.map(|()| intact),
    }
}

impl IntactRange {
    /// The part of an undamaged segment that lies below offset `end`.
    pub(crate) fn below(segment: &Arc<Segment>, end: u64) -> Self {
        let (segment, summary) = (segment.clone(), segment.summary());
        let offsets = segment.base..summary.end.min(end);
        Self { segment, bytes: HEADER_LEN..summary.len, offsets }
    }

    /// Adds its messages to `copy`. Batches that are wholly inside the range are copied unchanged.
    /// It tells `reach` the position of each batch first, and stops at an error.
    pub(crate) fn add_to(
        &self,
        copy: &mut SegmentBuilder,
        reach: &mut dyn FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let (Range { start, end }, segment) = (self.offsets.clone(), &*self.segment);
        let from =
            OffsetIndexEntry { file_pos: self.bytes.start as u32, ..segment.first_index_entry() };
        let mut cursor = SegmentCursor::new(segment, from)?.with_limit(self.bytes.end);
        while let Some(pos) = cursor.advance_to(start)?.filter(|pos| pos.header.base < end) {
            reach(pos.file_pos)?;
            let header = &pos.header;
            if start <= header.base && header.end() + u64::from(header.continued) <= end {
                copy.add_batch(pos.header, cursor.read_raw(&pos)?)?;
                continue;
            }

            let (batch, mut entries) = (cursor.read_batch(pos)?, Vec::new());
            batch.for_each_entry(|entry| entries.push(entry))?;
            entries.retain(|entry| self.offsets.contains(&entry.offset));
            copy.add_part(header, &entries)?;
        }
        Ok(())
    }
}
