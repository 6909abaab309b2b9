//! Walks a segment's batches, checking all that it hands out.

use std::ops::Range;

use bytes::Bytes;

use super::Segment;
use crate::config::Compression;
use crate::env::Window;
use crate::error::{Error, Result};
use crate::format::Fault;
use crate::format::batch::{self, BatchHeader, Entry};
use crate::format::key_run::NO_HINT;
use crate::format::offset_index::Landmark;

/// How much a cursor reads at once where bytes must be copied.
const READ_AHEAD: usize = 32 << 10;

pub(crate) struct Cursor<'a> {
    pub segment: &'a Segment,
    window: Window,
    /// The byte of the next batch, the messages before it, and the offset at which they end.
    at: u64,
    messages: u64,
    offset: u64,
    /// The segment's length and end when the cursor was made.
    len: u64,
    end: u64,
}

/// A batch whose header was checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Located {
    pub header: BatchHeader,
    pub at: u64,
    /// The number of messages before it in its segment.
    pub ordinal: u64,
}

/// A batch whose body was checked too.
pub(crate) struct Batch<'a> {
    segment: &'a Segment,
    pub place: Located,
    pub payload: Bytes,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(segment: &'a Segment, from: Landmark) -> Result<Self> {
        segment.identify()?;
        let summary = segment.summary();
        let (at, messages, offset) = (from.at.into(), from.messages.into(), from.offset);
        Ok(Self {
            segment,
            window: Window::default(),
            at,
            messages,
            offset,
            len: summary.len,
            end: summary.end,
        })
    }

    /// Reads on to byte `len`, past what the segment is known to hold, as recovery does.
    pub(crate) fn unbounded(self, len: u64) -> Self {
        Self { len, end: u64::MAX, ..self }
    }

    /// The byte of the next batch.
    pub(crate) fn at(&self) -> u64 {
        self.at
    }

    /// The next batch's header, or `None` at the segment's end.
    #[inline]
    pub(crate) fn step(&mut self) -> Result<Option<Located>> {
        if self.at >= self.len {
            return Ok(None);
        }
        let header = self.header_at(self.at)?;
        if header.base < self.offset || header.end() > self.end {
            return Err(self.fault(self.at, &Fault::Malformed("a batch is out of order")));
        }
        let place = Located { header, at: self.at, ordinal: self.messages };
        self.at += header.len();
        self.messages += u64::from(header.count);
        self.offset = header.end();
        Ok(Some(place))
    }

    /// The header of the next batch that ends past `offset`.
    #[inline]
    pub(crate) fn step_to(&mut self, offset: u64) -> Result<Option<Located>> {
        loop {
            match self.step()? {
                Some(place) if place.header.end() <= offset => {}
                other => return Ok(other),
            }
        }
    }

    /// The header of a batch that starts at byte `at`, wherever the cursor is.
    #[inline]
    pub(crate) fn header_at(&mut self, at: u64) -> Result<BatchHeader> {
        let (seed, mut len) = (batch::seed(self.segment.salt, at), batch::FIXED_LEN);
        loop {
            let bytes = match self.window.cover(&self.segment.source, at, len, READ_AHEAD, self.len)
            {
                Ok(bytes) => bytes,
                Err(error) => return Err(self.segment.unreadable(at, self.rest(), error)),
            };
            match BatchHeader::decode(bytes, seed) {
                Ok(header) if at + header.len() <= self.len => return Ok(header),
                Ok(_) => return Err(self.fault(at, &Fault::Short)),
                Err(Fault::Short) if bytes.len() < batch::MAX_HEADER_LEN => len = bytes.len() + 1,
                Err(fault) => return Err(self.fault(at, &fault)),
            }
        }
    }

    /// The first valid header at or after byte `from`. A header's checksum depends on its place
    /// and on the segment's salt, so no message's content can pass for one.
    pub(crate) fn hunt(&mut self, mut from: u64) -> Result<Option<(u64, BatchHeader)>> {
        if from >= self.len {
            return Ok(None);
        }
        match self.header_at(from) {
            Ok(header) => return Ok(Some((from, header))),
            Err(error) if error.kind() != crate::ErrorKind::Damaged => return Err(error),
            Err(_) => {}
        }
        while from + batch::FIXED_LEN as u64 <= self.len {
            let len = (self.len - from).min(READ_AHEAD as u64) as usize;
            let bytes = self.window.cover(&self.segment.source, from, len, len, self.len);
            let bytes = &bytes
                .map_err(|error| self.segment.unreadable(from, self.offset..self.end, error))?
                [..len];
            let starts = if len < READ_AHEAD { len } else { len - batch::MAX_HEADER_LEN };
            // Most of what is hunted through is reserved space, and a header's length is not zero.
            let blank = bytes.iter().fold(0, |all, byte| all | byte) == 0;
            for (at, skip) in (from..).zip(0..if blank { 0 } else { starts }) {
                if let Ok(header) =
                    BatchHeader::decode(&bytes[skip..], batch::seed(self.segment.salt, at))
                {
                    return Ok(Some((at, header)));
                }
            }
            from += starts as u64;
        }
        Ok(None)
    }

    /// The byte after the last one from `from` on that is not zero.
    pub(crate) fn last_written(&mut self, from: u64) -> Result<u64> {
        let mut last = from;
        for at in (from..self.len).step_by(READ_AHEAD) {
            let len = (self.len - at).min(READ_AHEAD as u64) as usize;
            let bytes = self.window.cover(&self.segment.source, at, len, len, self.len);
            let bytes = &bytes
                .map_err(|error| self.segment.unreadable(at, self.offset..self.end, error))?[..len];
            if bytes.iter().fold(0, |all, byte| all | byte) != 0 {
                last = at
                    + bytes.iter().rposition(|byte| *byte != 0).map_or(0, |index| index as u64 + 1);
            }
        }
        Ok(last)
    }

    /// A whole batch as it is stored, header and body, checked.
    #[inline]
    pub(crate) fn stored(&mut self, place: &Located) -> Result<&[u8]> {
        let (header, segment) = (&place.header, self.segment);
        let (len, offsets) = (header.len() as usize, || header.base..header.end());
        let bytes = self.window.cover(&segment.source, place.at, len, READ_AHEAD, self.len);
        let bytes = &bytes.map_err(|error| segment.unreadable(place.at, offsets(), error))?[..len];
        let checked = header.check_body(&bytes[header.header_len.into()..]);
        checked.map_err(|fault| segment.undecodable(place.at, offsets(), &fault))?;
        Ok(bytes)
    }

    /// Checks a batch's body, and decompresses it.
    #[inline]
    pub(crate) fn open(&mut self, place: Located) -> Result<Batch<'a>> {
        self.stored(&place)?;
        let (header, segment) = (&place.header, self.segment);
        let body =
            self.window.share(place.at + u64::from(header.header_len), header.body_len as usize);
        let payload = header.payload(body);
        let payload = payload
            .map_err(|fault| segment.undecodable(place.at, header.base..header.end(), &fault))?;
        Ok(Batch { segment, place, payload })
    }

    /// The error for a segment that holds fewer messages than its summary says.
    pub(crate) fn ended_early(&self) -> Error {
        self.fault(self.at, &Fault::Malformed("messages are missing"))
    }

    /// The offsets that a bad header hides: those that a walk from here cannot reach.
    fn rest(&self) -> Range<u64> {
        self.offset..self.end.min(self.segment.summary().end).max(self.offset)
    }

    #[cold]
    fn fault(&self, at: u64, fault: &Fault) -> Error {
        self.segment.undecodable(at, self.rest(), fault)
    }
}

impl Batch<'_> {
    /// Shows `visit` each message in order. After an error, what it saw must not be used.
    #[inline(always)]
    pub(crate) fn walk<'b>(&'b self, visit: impl FnMut(Entry<'b>)) -> Result<()> {
        let Located { header, at, .. } = &self.place;
        let walked = header.walk(&self.payload, visit);
        walked.map_err(|fault| self.segment.undecodable(*at, header.base..header.end(), &fault))
    }

    /// [`Batch::walk`] for a reader who will next check the bytes `distance` away. Loading those
    /// now overlaps the wait for memory with the work on these.
    #[inline(always)]
    pub(crate) fn walk_towards<'b>(
        &'b self,
        distance: isize,
        mut visit: impl FnMut(Entry<'b>),
    ) -> Result<()> {
        self.walk(
            #[inline(always)]
            |entry| {
                crate::disk::prefetch_beside(entry.record.bytes, distance);
                visit(entry);
            },
        )
    }

    /// [`Batch::walk`] for a reader who will go on to the next batch.
    #[inline(always)]
    pub(crate) fn walk_ahead<'b>(&'b self, visit: impl FnMut(Entry<'b>)) -> Result<()> {
        self.walk_towards(self.payload.len().max(2048) as isize, visit)
    }

    /// The byte of the segment at which a message's record lies, unless it is compressed.
    #[inline]
    pub(crate) fn hint(&self, entry: &Entry<'_>) -> u32 {
        let Located { header, at, .. } = &self.place;
        if header.codec != Compression::None {
            return NO_HINT;
        }
        (at + header.len()) as u32 - header.payload_len + entry.at
    }
}
