//! Reads keys from newest to oldest, verified and hashed, one group at a time. A second thread can
//! do this ahead of the thread that looks the keys up.
//!
//! Batches can only be found going forward. So the scan lists the batch headers of one *stride* of
//! the offset index, reads those batches in reverse, and then moves to the stride before it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread::Scope;

use crate::config::Tuning;
use crate::error::Result;
use crate::format::offset_index::OffsetIndexEntry;
use crate::segment::{BatchPos, Segment, SegmentCursor, VerifiedBatch};

/// The messages of one segment that take part in a dedup pass.
pub(super) struct Part {
    pub segment: Arc<Segment>,
    /// Their sequence numbers, which count the messages of all parts from zero.
    pub places: Range<u64>,
    /// Messages at or above this offset cannot be removed yet.
    pub removable_below: u64,
}

/// One bit for each sequence number of a window, set once that message is known to be superseded.
///
/// Only one thread sets bits. The read-ahead thread reads bits that this round has yet to reach.
#[derive(Default)]
pub(super) struct SupersededBitmap {
    pub window: Range<u64>,
    words: Vec<AtomicU64>,
}

impl SupersededBitmap {
    pub(super) fn new(window: Range<u64>) -> Self {
        let words = (0..(window.end - window.start).div_ceil(64)).map(|_| AtomicU64::new(0));
        Self { words: words.collect(), window }
    }

    pub(super) fn memory(&self) -> u64 {
        size_of_val(&*self.words) as u64
    }

    /// The word and the mask of a message's bit, if it is in the window.
    #[inline(always)]
    fn bit(&self, place: u64) -> Option<(&AtomicU64, u64)> {
        let bit = self.window.contains(&place).then(|| place - self.window.start)?;
        Some((&self.words[(bit / 64) as usize], 1 << (bit % 64)))
    }

    #[inline(always)]
    pub(super) fn has(&self, place: u64) -> bool {
        self.bit(place).is_some_and(|(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
    }

    pub(super) fn has_all(&self, mut places: Range<u64>) -> bool {
        self.window.start <= places.start
            && places.end <= self.window.end
            && places.all(|place| self.has(place))
    }

    /// Marks a message, or returns false if it is outside the window.
    #[inline(always)]
    pub(super) fn set(&self, place: u64) -> bool {
        let Some((word, bit)) = self.bit(place) else { return false };
        word.store(word.load(Ordering::Relaxed) | bit, Ordering::Relaxed);
        true
    }
}

/// One occurrence of a key. The key's bytes are in its [`KeyGroup`].
pub(super) struct Sight {
    pub hash: u64,
    pub place: u64,
    pub offset: u64,
    pub size: u32,
    key_at: u32,
    key_len: u32,
    pub tombstone: bool,
}

/// The keyed, unmarked messages of some neighbouring batches of one part, oldest first.
pub(super) struct KeyGroup {
    pub part: usize,
    pub sights: Vec<Sight>,
    keys: Vec<u8>,
    /// The payload bytes that were read, for the throttle.
    pub bytes: u64,
}

impl KeyGroup {
    #[inline(always)]
    pub(super) fn key(&self, sight: &Sight) -> &[u8] {
        &self.keys[sight.key_at as usize..][..sight.key_len as usize]
    }

    fn memory(&self) -> usize {
        size_of::<Self>() + self.sights.capacity() * size_of::<Sight>() + self.keys.capacity()
    }
}

/// What a scan has to read: the messages from some sequence number back to the window's start.
#[derive(Clone)]
pub(super) struct Backward<'a> {
    parts: &'a [Part],
    marks: &'a SupersededBitmap,
    tuning: &'a Tuning,
    /// The sequence numbers that no stride has covered yet.
    left: Range<u64>,
}

/// A scan in progress.
pub(super) struct Groups<'a> {
    plan: Backward<'a>,
    /// The part that is being read, and the starts of its remaining strides.
    part: usize,
    starts: Vec<OffsetIndexEntry>,
    /// The sequence numbers of the current stride, and its remaining batches.
    stretch: Range<u64>,
    batches: Option<(SegmentCursor<'a>, Vec<BatchPos>)>,
    /// The size of the last group's keys, used as the capacity for the next group's.
    key_bytes: usize,
}

impl<'a> Backward<'a> {
    pub(super) fn new(parts: &'a [Part], marks: &'a SupersededBitmap, below: u64) -> Self {
        Self {
            parts,
            marks,
            tuning: &parts[0].segment.dir().env.tuning,
            left: marks.window.start..below,
        }
    }

    pub(super) fn here(self) -> Groups<'a> {
        Groups { plan: self, part: 0, starts: vec![], stretch: 0..0, batches: None, key_bytes: 0 }
    }

    /// Scans in a new thread, which ends when the iterator is dropped. `None` if it cannot be
    /// started. If the thread panics, the iterator ends early and the scope panics too.
    ///
    /// Waking a thread costs about as much as a group does, so groups are sent in chunks.
    pub(super) fn ahead(
        self,
        scope: &'a Scope<'a, '_>,
    ) -> Option<impl Iterator<Item = Result<Vec<KeyGroup>>> + use<>> {
        let (sender, lots) = sync_channel(self.tuning.dedup_queued_chunks);
        let read = move || {
            let mut groups = self.here();
            while let Some(lot) = groups.next_lot().transpose() {
                let failed = lot.is_err();
                if sender.send(lot).is_err() || failed {
                    break;
                }
            }
        };
        let thread = std::thread::Builder::new().name("lastword-survey".into());
        thread.spawn_scoped(scope, read).ok().map(|_| lots.into_iter())
    }
}

impl Groups<'_> {
    fn next_lot(&mut self) -> Result<Option<Vec<KeyGroup>>> {
        let (mut lot, mut memory, mut bytes) = (Vec::new(), 0, 0);
        while memory < self.plan.tuning.dedup_chunk_memory_bytes
            && bytes < self.plan.tuning.dedup_chunk_read_bytes
            && let Some(group) = self.next_group()?
        {
            self.plan.parts[group.part].segment.dir().env.give_way();
            (memory, bytes) = (memory + group.memory(), bytes + group.bytes);
            lot.push(group);
        }
        Ok((!lot.is_empty()).then_some(lot))
    }

    pub(super) fn next_group(&mut self) -> Result<Option<KeyGroup>> {
        loop {
            if let Some((cursor, places)) = &mut self.batches
                && !places.is_empty()
            {
                let (mut batches, mut keys, mut bytes) = (Vec::new(), 0, 0);
                while keys < self.plan.tuning.key_group_messages
                    && bytes < self.plan.tuning.key_group_bytes
                    && let Some(place) = places.pop()
                {
                    keys += u64::from(place.header.count);
                    bytes += u64::from(place.header.payload_len);
                    batches.push(cursor.read_batch(place)?);
                }
                let group = self.group(&batches, keys, bytes)?;
                self.key_bytes = group.keys.len();
                return Ok(Some(group));
            }
            if self.plan.left.is_empty() {
                return Ok(None);
            }
            self.begin_stretch()?;
        }
    }

    /// Lists the batches of the newest stride that has not been read.
    fn begin_stretch(&mut self) -> Result<()> {
        let Backward { parts, marks, tuning, left } = &mut self.plan;
        if self.starts.is_empty() {
            self.part = parts.partition_point(|part| part.places.end < left.end);
            let segment = &parts[self.part].segment;
            self.starts.push(segment.first_index_entry());
            segment.with_offset_index(|all| {
                self.starts.extend(
                    all.iter()
                        .skip(tuning.dedup_stride_entries - 1)
                        .step_by(tuning.dedup_stride_entries),
                );
            })?;
        }
        let Part { segment, places: Range { start: first, .. }, .. } = &parts[self.part];
        let place_of = |start: &OffsetIndexEntry| first + u64::from(start.messages);
        let Some(start) = self.starts.pop().filter(|start| place_of(start) < left.end) else {
            return Ok(());
        };
        self.stretch = left.start.max(place_of(&start))..left.end;
        left.end = self.stretch.start;
        let (mut cursor, mut places, mut reached) =
            (SegmentCursor::new(segment, start)?, Vec::new(), 0);
        while reached < self.stretch.end {
            let Some(place) = cursor.next_header()? else { return Err(cursor.ended_early()) };
            reached = first + place.ordinal + u64::from(place.header.count);
            if reached > self.stretch.start && !marks.has_all(first + place.ordinal..reached) {
                places.push(place);
            }
        }
        self.batches = Some((cursor, places));
        Ok(())
    }

    /// Collects the keys of `batches`, which are given newest first.
    fn group(&self, batches: &[VerifiedBatch<'_>], count: u64, bytes: u64) -> Result<KeyGroup> {
        let (part, marks) = (&self.plan.parts[self.part], self.plan.marks);
        let hasher = part.segment.dir().env.hasher;
        let mut sights = Vec::with_capacity(count as usize);
        let mut keys = Vec::with_capacity(self.key_bytes);
        for batch in batches.iter().rev() {
            let mut place = part.places.start + batch.pos.ordinal;
            batch.for_each_prefetching(
                -(bytes as isize),
                #[inline(always)]
                |entry| {
                    let open = self.stretch.contains(&place) && !marks.has(place);
                    if let (Some(key), true) = (entry.record.key(), open) {
                        sights.push(Sight {
                            hash: hasher.hash(key),
                            place,
                            offset: entry.offset,
                            size: entry.record.layout.len,
                            key_at: keys.len() as u32,
                            key_len: key.len() as u32,
                            tombstone: entry.record.is_tombstone(),
                        });
                        keys.extend_from_slice(key);
                    }
                    place += 1;
                },
            )?;
        }
        Ok(KeyGroup { part: self.part, sights, keys, bytes })
    }
}
