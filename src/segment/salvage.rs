//! Reads every byte of a segment that may be damaged, and tells what can still be read.

use std::ops::Range;
use std::sync::Arc;

use super::{Cursor, Located, Segment, SegmentBuilder};
use crate::config::Compression;
use crate::env::Dir;
use crate::error::{ErrorKind, Result};
use crate::format::manifest::{Facts, Listed};
use crate::format::offset_index::Landmark;
use crate::format::record::Record;
use crate::format::segment::{HEADER_LEN, Origin, SegmentHeader, SegmentId, Summary};

/// Sound batches that follow each other in one file.
#[derive(Clone)]
pub(crate) struct Stretch {
    pub segment: Arc<Segment>,
    pub bytes: Range<u64>,
    /// The offsets that it answers for. It may hold messages outside them.
    pub offsets: Range<u64>,
}

/// Bytes that cannot be read.
pub(crate) struct Hole {
    pub at: u64,
    /// They end at `u64::MAX` if nothing tells how far they went.
    pub offsets: Range<u64>,
}

/// What is known of a segment's size from outside its batches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bounds {
    pub len: Option<u64>,
    pub end: Option<u64>,
}

pub(crate) struct Salvage {
    pub stretches: Vec<Stretch>,
    pub holes: Vec<Hole>,
    /// Of the sound batches.
    pub summary: Summary,
    /// The greatest end that a header gives, whatever the state of its body.
    pub reach: u64,
}

impl Salvage {
    /// Goes through a file of `file_len` bytes.
    pub(crate) fn of(segment: &Arc<Segment>, file_len: u64, bounds: Bounds) -> Result<Self> {
        let limit = file_len.min(bounds.len.unwrap_or(u64::MAX));
        let mut cursor = Cursor::new(segment, segment.origin())?.unbounded(limit);
        let (summary, reach) = (Summary::empty(segment.base), segment.base);
        let mut found = Self { stretches: Vec::new(), holes: Vec::new(), summary, reach };
        // The byte and the offset after the last sound batch, and after the last whole append.
        let mut sound = (HEADER_LEN, segment.base);
        let (mut whole, mut from) = (sound, HEADER_LEN);
        while let Some((at, header)) = cursor.hunt(from)? {
            from = at + header.len();
            if header.base < sound.1 || header.end() > bounds.end.unwrap_or(u64::MAX) {
                continue;
            }
            found.reach = found.reach.max(header.end());
            if !is_sound(&mut cursor, Located { header, at, ordinal: 0 })? {
                continue;
            }
            if at != sound.0 {
                found.holes.push(Hole { at: sound.0, offsets: sound.1..header.base });
                (sound, whole) = ((at, header.base), (at, header.base));
            }
            if found.stretches.last().is_none_or(|last| last.bytes.end != at) {
                let (segment, bytes, offsets) = (segment.clone(), at..at, sound.1..sound.1);
                found.stretches.push(Stretch { segment, bytes, offsets });
            }
            found.summary.add(&header);
            sound = (from, header.end());
            whole = if header.continued { whole } else { sound };
            found.end_stretch_at(sound);
        }
        let written = bounds.len.map_or_else(|| cursor.last_written(sound.0), Ok)?;
        if written > sound.0 {
            let offsets = sound.1..bounds.end.unwrap_or(u64::MAX);
            found.holes.push(Hole { at: sound.0, offsets });
        } else if let Some(end) = bounds.end {
            found.end_stretch_at((sound.0, end.max(sound.1)));
        }
        // An append whose last piece never arrived was never acknowledged. Its space was reserved
        // first, though, so a file that ends between its pieces was cut there by compaction.
        if bounds.len.is_none() && file_len != sound.0 {
            found.end_stretch_at(whole);
        }
        Ok(found)
    }

    fn end_stretch_at(&mut self, (byte, offset): (u64, u64)) {
        if let Some(last) = self.stretches.last_mut() {
            (last.bytes.end, last.offsets.end) = (byte, offset);
        }
    }
}

/// Checks a batch's body, and each message against its own checksum.
fn is_sound(cursor: &mut Cursor<'_>, place: Located) -> Result<bool> {
    let mut sound = true;
    let walked = cursor.open(place).and_then(|batch| {
        batch.walk(|entry| sound &= Record::verified(entry.record.bytes).is_ok())
    });
    match walked {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(false),
        walked => walked.map(|()| sound),
    }
}

impl Stretch {
    /// What a sound segment holds below `end`.
    pub(crate) fn below(segment: &Arc<Segment>, end: u64) -> Self {
        let (segment, summary) = (segment.clone(), segment.summary());
        Self {
            bytes: HEADER_LEN..summary.len,
            offsets: segment.base..summary.end.min(end),
            segment,
        }
    }

    /// Copies its messages to a new, synced segment of the queue in `dir`, unless it has none.
    /// It takes the next rewrite number from `facts`.
    pub(crate) fn copy(&self, dir: &Arc<Dir>, facts: &mut Facts) -> Result<Option<Listed>> {
        facts.rewrites += 1;
        let Range { start, end } = self.offsets;
        let header = SegmentHeader {
            queue: facts.queue,
            id: SegmentId { sequence: self.segment.id.sequence, rewrite: facts.rewrites },
            salt: dir.disk().random(),
            base: start,
            generation: facts.generation,
            origin: Origin::Recovered { end },
        };
        let mut copy = SegmentBuilder::new(dir, header, Compression::None)?;
        self.add_to(&mut copy)?;
        let copy = (copy.len() > HEADER_LEN).then(|| copy.finish(end)).transpose()?;
        Ok(copy.map(|copy| copy.listed(copy.summary())))
    }

    /// Adds its messages to `copy`, in their own batches where those are whole.
    pub(crate) fn add_to(&self, copy: &mut SegmentBuilder) -> Result<()> {
        let (Range { start, end }, segment) = (self.offsets.clone(), &*self.segment);
        let from = Landmark { at: self.bytes.start as u32, ..segment.origin() };
        let mut cursor = Cursor::new(segment, from)?.unbounded(self.bytes.end);
        while let Some(place) = cursor.step_to(start)?.filter(|place| place.header.base < end) {
            let header = &place.header;
            if start <= header.base && header.end() + u64::from(header.continued) <= end {
                copy.copy(place.header, cursor.stored(&place)?)?;
                continue;
            }
            // What is left of this append goes without its producer and its host's value.
            let (batch, mut entries) = (cursor.open(place)?, Vec::new());
            batch.walk(|entry| entries.push(entry))?;
            entries.retain(|entry| self.offsets.contains(&entry.stamp.offset));
            entries.into_iter().try_for_each(|entry| copy.keep(entry, place.header.epoch))?;
        }
        Ok(())
    }
}
