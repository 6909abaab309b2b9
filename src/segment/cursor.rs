//! Iterates over a segment's batches, and verifies everything that it returns.

use std::ops::Range;

use bytes::Bytes;

use super::Segment;
use crate::disk::Address;
use crate::error::{Error, Result};
use crate::format::DecodeError;
use crate::format::batch::{self, BatchEntry, BatchHeader};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::SegmentSummary;
use crate::fs::ReadWindow;

pub(crate) struct SegmentCursor<'a> {
    pub segment: &'a Segment,
    window: ReadWindow,
    read_ahead: usize,
    /// The file position of the next batch, the count of messages before it, and their end offset.
    at: u64,
    messages: u64,
    offset: u64,
    /// The segment's length and end when the cursor was made.
    len: u64,
    end: u64,
}

/// A verified batch header, and where the batch lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchPos {
    pub header: BatchHeader,
    pub file_pos: u64,
    /// The number of messages before it in its segment.
    pub ordinal: u64,
}

/// A batch whose body was verified and decompressed.
pub(crate) struct VerifiedBatch<'a> {
    segment: &'a Segment,
    pub pos: BatchPos,
    pub payload: Bytes,
}

impl BatchPos {
    fn offsets(&self) -> Range<u64> {
        self.header.base..self.header.end()
    }

    /// Turns a failure to decode the batch into an error that names its offsets.
    #[inline(always)]
    fn check<T>(&self, segment: &Segment, decoded: Result<T, DecodeError>) -> Result<T> {
        decoded.map_err(|error| {
            let at = self.file_pos;
            segment.record_damage(at, segment.decode_error(at, self.offsets(), &error))
        })
    }
}

/// It has no early exit, so that it vectorises.
fn is_zeros(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

impl<'a> SegmentCursor<'a> {
    pub(crate) fn new(segment: &'a Segment, from: OffsetIndexEntry) -> Result<Self> {
        segment.check_identity()?;
        let SegmentSummary { len, end, .. } = segment.summary();
        let (at, messages, offset) = (from.file_pos.into(), from.messages.into(), from.offset);
        let read_ahead = segment.dir().env.tuning.segment_read_ahead_bytes;
        let window = ReadWindow::default();
        Ok(Self { segment, window, read_ahead, at, messages, offset, len, end })
    }

    /// Lets the cursor read up to byte `len`, past the segment's known length, as recovery must.
    pub(crate) fn with_limit(self, len: u64) -> Self {
        Self { len, end: u64::MAX, ..self }
    }

    /// Has it read no more of an unmapped file than a small batch takes. Of a mapped one it starts to
    /// load such a batch's body, which would otherwise wait for its header.
    pub(crate) fn for_one_batch(mut self) -> Self {
        self.read_ahead = self.read_ahead.min(4 << 10);
        let Self { segment, window, read_ahead, at, len, .. } = &mut self;
        if let Ok(bytes) = window.cover(&segment.file, *at, 1, *read_ahead, *len) {
            Address::of(bytes).prefetch(1 << 10);
        }
        self
    }

    /// The file position of the next batch.
    pub(crate) fn file_pos(&self) -> u64 {
        self.at
    }

    /// The next batch's header, or `None` at the segment's end.
    #[inline(always)]
    pub(crate) fn next_header(&mut self) -> Result<Option<BatchPos>> {
        self.try_next_header().map_err(|error| self.segment.record_damage(self.at, error))
    }

    /// The same where the position is only a hint, so that an error does not show damage.
    #[inline(always)]
    pub(crate) fn try_next_header(&mut self) -> Result<Option<BatchPos>> {
        if self.at >= self.len {
            return Ok(None);
        }
        let header = self.header_at(self.at)?;
        if header.base < self.offset || header.end() > self.end {
            let error = DecodeError::Malformed("a batch is out of order");
            return Err(self.decode_error(self.at, &error));
        }
        let pos = BatchPos { header, file_pos: self.at, ordinal: self.messages };
        self.at += header.len();
        self.messages += u64::from(header.count);
        self.offset = header.end();
        Ok(Some(pos))
    }

    /// The header of the next batch that ends past `offset`.
    #[inline]
    pub(crate) fn advance_to(&mut self, offset: u64) -> Result<Option<BatchPos>> {
        loop {
            match self.next_header()? {
                Some(pos) if pos.header.end() <= offset => {}
                other => return Ok(other),
            }
        }
    }

    /// The header of the batch at byte `at`. It does not move the cursor.
    #[inline(always)]
    pub(crate) fn header_at(&mut self, at: u64) -> Result<BatchHeader> {
        let (seed, mut len) = (batch::checksum_seed(self.segment.salt, at), batch::FIXED_LEN);
        loop {
            let bytes =
                match self.window.cover(&self.segment.file, at, len, self.read_ahead, self.len) {
                    Ok(bytes) => bytes,
                    Err(error) => return Err(self.segment.read_error(at, self.rest(), error)),
                };
            match BatchHeader::decode(bytes, seed) {
                Ok(header) if at + header.len() <= self.len => return Ok(header),
                Ok(_) => return Err(self.decode_error(at, &DecodeError::Truncated)),
                Err(DecodeError::Truncated) if bytes.len() < batch::MAX_HEADER_LEN => {
                    len = bytes.len() + 1
                }
                Err(error) => return Err(self.decode_error(at, &error)),
            }
        }
    }

    /// Finds the first valid header at or after byte `from`. A header's checksum depends on its
    /// position and on the segment's salt, so no message's content can pass for one.
    pub(crate) fn find_next_header(&mut self, mut from: u64) -> Result<Option<(u64, BatchHeader)>> {
        if from >= self.len {
            return Ok(None);
        }
        match self.header_at(from) {
            Ok(header) => return Ok(Some((from, header))),
            Err(error) if error.kind() != crate::error::ErrorKind::Damaged => return Err(error),
            Err(_) => {}
        }
        let (salt, read_ahead) = (self.segment.salt, self.read_ahead);
        while from + batch::FIXED_LEN as u64 <= self.len {
            let bytes = self.read_chunk(from)?;
            let starts =
                bytes.len() - if bytes.len() < read_ahead { 0 } else { batch::MAX_HEADER_LEN };
            // Most of what is searched is preallocated zeros, and no header is all zeros.
            for (at, skip) in (from..).zip(0..if is_zeros(bytes) { 0 } else { starts }) {
                let seed = batch::checksum_seed(salt, at);
                if let Ok(header) = BatchHeader::decode(&bytes[skip..], seed) {
                    return Ok(Some((at, header)));
                }
            }
            from += starts as u64;
        }
        Ok(None)
    }

    /// The position after the last nonzero byte from `from` on, or `from` if there is none.
    pub(crate) fn end_of_nonzero(&mut self, from: u64) -> Result<u64> {
        let mut last = from;
        for at in (from..self.len).step_by(self.read_ahead) {
            let bytes = self.read_chunk(at)?;
            if !is_zeros(bytes)
                && let Some(index) = bytes.iter().rposition(|byte| *byte != 0)
            {
                last = at + index as u64 + 1;
            }
        }
        Ok(last)
    }

    /// The unverified bytes from `at`, up to the read-ahead size.
    fn read_chunk(&mut self, at: u64) -> Result<&[u8]> {
        let len = (self.len - at).min(self.read_ahead as u64) as usize;
        let bytes = self.window.cover(&self.segment.file, at, len, len, self.len);
        let failed = |error| self.segment.read_error(at, self.offset..self.end, error);
        Ok(&bytes.map_err(failed)?[..len])
    }

    /// Verifies a batch, and returns its header and body as they are stored.
    #[inline]
    pub(crate) fn read_raw(&mut self, pos: &BatchPos) -> Result<&[u8]> {
        let (header, segment) = (&pos.header, self.segment);
        let (at, len) = (pos.file_pos, header.len() as usize);
        let bytes = self.window.cover(&segment.file, at, len, self.read_ahead, self.len);
        let failed =
            |error| segment.record_damage(at, segment.read_error(at, pos.offsets(), error));
        let bytes = &bytes.map_err(failed)?[..len];
        pos.check(segment, header.check_body(&bytes[header.header_len.into()..]))?;
        Ok(bytes)
    }

    /// Verifies a batch's body, and decompresses it.
    #[inline]
    pub(crate) fn read_batch(&mut self, pos: BatchPos) -> Result<VerifiedBatch<'a>> {
        self.read_raw(&pos)?;
        let (header, segment) = (&pos.header, self.segment);
        let body_pos = pos.file_pos + u64::from(header.header_len);
        let body = self.window.share(body_pos, header.body_len as usize);
        let payload = pos.check(segment, header.payload(body))?;
        Ok(VerifiedBatch { segment, pos, payload })
    }

    /// The error for a segment that holds fewer messages than its summary says.
    pub(crate) fn ended_early(&self) -> Error {
        self.decode_error(self.at, &DecodeError::Malformed("messages are missing"))
    }

    /// The offsets that become unreachable if the next header is damaged.
    fn rest(&self) -> Range<u64> {
        self.offset..self.end.min(self.segment.summary().end).max(self.offset)
    }

    #[cold]
    fn decode_error(&self, at: u64, error: &DecodeError) -> Error {
        self.segment.decode_error(at, self.rest(), error)
    }
}

impl VerifiedBatch<'_> {
    /// Calls `visit` for each message in order. After an error, what it saw must not be used.
    #[inline(always)]
    pub(crate) fn for_each_entry<'b>(&'b self, visit: impl FnMut(BatchEntry<'b>)) -> Result<()> {
        self.pos.check(self.segment, self.pos.header.for_each_entry(&self.payload, visit))
    }

    /// Visits each message, and prefetches the bytes `distance` away that the caller will verify
    /// next. That overlaps the wait for memory with the work on this batch.
    #[inline(always)]
    pub(crate) fn for_each_prefetching<'b>(
        &'b self,
        distance: isize,
        mut visit: impl FnMut(BatchEntry<'b>),
    ) -> Result<()> {
        self.for_each_entry(
            #[inline(always)]
            |entry| {
                crate::disk::prefetch_at_distance(entry.record.bytes, distance);
                visit(entry);
            },
        )
    }

    /// Visits each message, and prefetches the next batch.
    #[inline(always)]
    pub(crate) fn for_each_prefetching_next<'b>(
        &'b self,
        visit: impl FnMut(BatchEntry<'b>),
    ) -> Result<()> {
        self.for_each_prefetching(self.payload.len().max(2048) as isize, visit)
    }
}
