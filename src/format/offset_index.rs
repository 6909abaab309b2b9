//! A segment's sparse index, `*.idx`: where to start reading for an offset, a time or a count.
//!
//! It is derived from the batch headers, and records the salt and the length of its segment.

use super::batch::BatchHeader;
use super::segment::{HEADER_LEN, SegmentSummary};
use super::wire::{Put, Unbounded, require, wire_struct};
use super::{DecodeResult, envelope};

const MAGIC: [u8; 4] = *b"LWix";
/// The minimum distance between two entries.
pub(crate) const INTERVAL_BYTES: u64 = 8 << 10;

/// The position of a batch, and a summary of the batches before it in its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OffsetIndexEntry {
    pub file_pos: u32,
    /// The number of messages before it.
    pub messages: u32,
    /// The end offset of the batches before it.
    pub offset: u64,
    /// The greatest append time and timestamp before it.
    pub time: u64,
    pub timestamp: i64,
}

wire_struct!(OffsetIndexEntry {
    file_pos, messages, offset, time as Unbounded, timestamp,
});

impl OffsetIndexEntry {
    /// The entry for the position just after all that `summary` covers.
    pub(crate) fn after(summary: &SegmentSummary) -> Self {
        Self {
            file_pos: summary.len as u32,
            messages: summary.messages as u32,
            offset: summary.end,
            time: summary.last_time,
            timestamp: summary.max_timestamp,
        }
    }
}

/// Builds a segment's summary and offset index as batches are added.
#[derive(Clone, Debug)]
pub(crate) struct OffsetIndexBuilder {
    pub summary: SegmentSummary,
    /// The first batch has no entry.
    pub entries: Vec<OffsetIndexEntry>,
}

impl OffsetIndexBuilder {
    pub(crate) fn empty(base: u64) -> Self {
        Self { summary: SegmentSummary::empty(base), entries: Vec::new() }
    }

    #[inline]
    pub(crate) fn add(&mut self, batch: &BatchHeader) {
        let last = self.entries.last().map_or(HEADER_LEN, |entry| entry.file_pos.into());
        if self.summary.len >= last + INTERVAL_BYTES {
            self.entries.push(OffsetIndexEntry::after(&self.summary));
        }
        self.summary.add(batch);
    }
}

pub(crate) fn encode(salt: u64, len: u64, entries: &[OffsetIndexEntry]) -> Vec<u8> {
    envelope::encode(MAGIC, |out| {
        out.put_u64(salt);
        out.put_varint(len);
        out.put_list(entries, Put::put);
    })
}

/// Whether the bytes are an undamaged index, of any segment.
pub(crate) fn is_intact(bytes: &[u8]) -> bool {
    envelope::decode(MAGIC, bytes).is_ok()
}

pub(crate) fn decode(
    bytes: &[u8],
    salt: u64,
    summary: &SegmentSummary,
) -> DecodeResult<Vec<OffsetIndexEntry>> {
    let mut reader = envelope::decode(MAGIC, bytes)?;
    let is_ours = reader.u64()? == salt && reader.varint()? == summary.len;
    require(is_ours, "it is another segment's index")?;
    let mut last = OffsetIndexEntry::after(&SegmentSummary::empty(0));
    reader.list(|reader| {
        let next: OffsetIndexEntry = reader.get()?;
        let rises = next.file_pos > last.file_pos
            && next.messages >= last.messages
            && next.offset >= last.offset;
        let inside = u64::from(next.file_pos) < summary.len
            && u64::from(next.messages) <= summary.messages
            && next.offset <= summary.end;
        require(rises && inside, "the index is out of order")?;
        last = next;
        Ok(next)
    })
}
