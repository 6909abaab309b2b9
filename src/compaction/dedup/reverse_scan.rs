//! Reads the keys of a survey's messages from newest to oldest, checked and hashed, a group at a
//! time. Another thread can do that ahead of the one that looks them up.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread::Scope;

use crate::config::Tuning;
use crate::error::Result;
use crate::format::offset_index::OffsetIndexEntry;
use crate::segment::{BatchPos, Segment, SegmentCursor, VerifiedBatch};

/// A segment's share of the survey.
pub(super) struct Part {
    pub segment: Arc<Segment>,
    /// Its messages' places among all that are surveyed. Later messages are left out.
    pub places: Range<u64>,
    /// Only its messages below this offset can be removed yet.
    pub removable_below: u64,
}

/// A bit for each place of a window, set once its message is known to be superseded.
///
/// One thread sets them. Another may read ahead of it, where this walk has yet to set any.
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

    /// The word and the bit of a place, if it is in the window.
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

    /// False if the place is outside the window.
    #[inline(always)]
    pub(super) fn set(&self, place: u64) -> bool {
        let Some((word, bit)) = self.bit(place) else { return false };
        word.store(word.load(Ordering::Relaxed) | bit, Ordering::Relaxed);
        true
    }
}

/// A message with a key, as the survey sees it.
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
    /// How much was read for it.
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

/// The groups from some place back to the start of the marks' window.
#[derive(Clone)]
pub(super) struct Backward<'a> {
    parts: &'a [Part],
    marks: &'a SupersededBitmap,
    tuning: &'a Tuning,
    /// The places that no stretch has taken yet.
    left: Range<u64>,
}

/// The rest of a walk.
pub(super) struct Groups<'a> {
    plan: Backward<'a>,
    /// The part that is being read, and where its remaining stretches start.
    part: usize,
    starts: Vec<OffsetIndexEntry>,
    /// The places of the stretch that is being read, and its remaining batches.
    stretch: Range<u64>,
    batches: Option<(SegmentCursor<'a>, Vec<BatchPos>)>,
    /// The bytes of the last group's keys, as a guess at the next one's.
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

    /// The same groups, in lots, from a thread that ends when they are dropped. `None` if it
    /// cannot be started. Lots end early if it panics, which the scope then does too.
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

    /// Finds the batches from the last landmark that starts a stretch to the end of what is left.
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

    /// The batches are given newest first.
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
