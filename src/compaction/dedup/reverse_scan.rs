//! Reads keys from newest to oldest, verified and hashed, one group at a time. A second thread can
//! do this ahead of the thread that looks the keys up.
//!
//! Batches can only be found going forward. So the scan lists the batch headers of one *stride* of
//! the offset index, reads those batches in reverse, and then moves to the stride before it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::Scope;

use crate::compaction::history::HistoryJudge;
use crate::config::Tuning;
use crate::error::Result;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::transaction_state::HiddenOffsets;
use crate::segment::{BatchPos, Segment, SegmentCursor, VerifiedBatch};

/// The messages of one segment that take part in a dedup pass.
pub(super) struct DedupPart {
    pub segment: Arc<Segment>,
    /// Their sequence numbers, which count the messages of all parts from zero.
    pub seqs: Range<u64>,
    pub hidden: Option<Arc<HiddenOffsets>>,
    /// They lie below this offset.
    pub end: u64,
    /// Messages at or above this offset cannot be removed yet.
    pub removable_below: u64,
    /// The place of its queue in the family.
    pub queue: u32,
    /// A message with a deadline up to this has been expired for too long to be kept as history.
    pub overdue_deadline: Option<i64>,
}

impl DedupPart {
    fn hides(&self, batch: &BatchPos) -> bool {
        self.hidden.as_ref().is_some_and(|it| it.hidden_until(batch.header.end() - 1).is_some())
    }

    /// About how many bytes its hidden messages take.
    pub(super) fn hidden_bytes(&self) -> u64 {
        self.hidden.as_ref().map_or(0, |hidden| {
            let summary = self.segment.summary();
            let count = hidden.count(self.segment.base..summary.end.min(self.end));
            count * (summary.record_bytes / summary.messages.max(1))
        })
    }
}

/// One bit for each sequence number of a window, set once that message is known to be superseded.
///
/// Only one thread sets bits. The read-ahead thread reads bits that this round has yet to reach.
#[derive(Default)]
pub(super) struct SupersededBitmap {
    pub window: Range<u64>,
    words: Vec<AtomicU64>,
    /// Under a history policy, a second bit for each: whether it is kept all the same.
    kept: Vec<AtomicU64>,
}

impl SupersededBitmap {
    pub(super) fn new(window: Range<u64>, history: Option<&HistoryJudge>) -> Self {
        let words = || (0..(window.end - window.start).div_ceil(64)).map(|_| AtomicU64::new(0));
        let kept = history.into_iter().flat_map(|_| words()).collect();
        Self { words: words().collect(), kept, window }
    }

    pub(super) fn memory(&self) -> u64 {
        (size_of_val(&*self.words) + size_of_val(&*self.kept)) as u64
    }

    /// The word and the mask of a message's second bit, if it has one.
    #[inline(always)]
    fn kept_bit(&self, seq: u64) -> Option<(&AtomicU64, u64)> {
        let bit = seq.wrapping_sub(self.window.start);
        Some((self.kept.get((bit / 64) as usize)?, 1 << (bit % 64)))
    }

    #[inline(always)]
    pub(super) fn is_kept(&self, seq: u64) -> bool {
        self.kept_bit(seq).is_some_and(|(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
    }

    pub(super) fn keeps_any(&self, mut seqs: Range<u64>) -> bool {
        !self.kept.is_empty() && seqs.any(|seq| self.is_kept(seq))
    }

    /// Marks a message that is [set](Self::set) as kept.
    #[inline]
    pub(super) fn keep(&self, seq: u64) {
        if let Some((word, bit)) = self.kept_bit(seq) {
            word.store(word.load(Ordering::Relaxed) | bit, Ordering::Relaxed);
        }
    }

    /// The word and the mask of a message's bit, if it is in the window.
    #[inline(always)]
    fn bit(&self, seq: u64) -> Option<(&AtomicU64, u64)> {
        let bit = self.window.contains(&seq).then(|| seq - self.window.start)?;
        Some((&self.words[(bit / 64) as usize], 1 << (bit % 64)))
    }

    #[inline(always)]
    pub(super) fn has(&self, seq: u64) -> bool {
        self.bit(seq).is_some_and(|(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
    }

    pub(super) fn has_all(&self, mut seqs: Range<u64>) -> bool {
        self.window.start <= seqs.start
            && seqs.end <= self.window.end
            && seqs.all(|seq| self.has(seq))
    }

    /// Marks a message, or returns false if it is outside the window.
    #[inline(always)]
    pub(super) fn set(&self, seq: u64) -> bool {
        let Some((word, bit)) = self.bit(seq) else { return false };
        word.store(word.load(Ordering::Relaxed) | bit, Ordering::Relaxed);
        true
    }
}

/// One occurrence of a key. The key's bytes are in its [`KeyGroup`].
pub(super) struct KeyRef {
    pub hash: u64,
    pub seq: u64,
    pub offset: u64,
    pub size: u32,
    key_at: u32,
    key_len: u32,
    pub tombstone: bool,
    /// See [`DedupPart::overdue_deadline`].
    pub is_overdue: bool,
}

/// The keyed, unmarked messages of some neighbouring batches of one part, oldest first.
pub(super) struct KeyGroup {
    pub part: usize,
    pub refs: Vec<KeyRef>,
    keys: Vec<u8>,
    /// The payload bytes that were read, for the throttle.
    pub bytes: u64,
}

impl KeyGroup {
    #[inline(always)]
    pub(super) fn key(&self, key_ref: &KeyRef) -> &[u8] {
        &self.keys[key_ref.key_at as usize..][..key_ref.key_len as usize]
    }

    fn memory(&self) -> usize {
        size_of::<Self>() + self.refs.capacity() * size_of::<KeyRef>() + self.keys.capacity()
    }
}

/// Reads the messages from some sequence number back to the start of the bitmap's window.
pub(super) struct ReverseScan<'a> {
    parts: &'a [DedupPart],
    bitmap: &'a SupersededBitmap,
    tuning: &'a Tuning,
    /// The sequence numbers that no stride has covered yet.
    left: Range<u64>,
    /// The part that is being read, and the starts of its remaining strides.
    part: usize,
    starts: Vec<OffsetIndexEntry>,
    /// The sequence numbers of the current stride, and its remaining batches.
    stride: Range<u64>,
    batches: Option<(SegmentCursor<'a>, Vec<BatchPos>)>,
    /// The size of the last group's keys, used as the capacity for the next group's.
    key_bytes: usize,
}

impl<'a> ReverseScan<'a> {
    pub(super) fn new(parts: &'a [DedupPart], bitmap: &'a SupersededBitmap, below: u64) -> Self {
        let (tuning, left) = (&parts[0].segment.dir().env.tuning, bitmap.window.start..below);
        let (part, starts, stride, batches, key_bytes) = Default::default();
        Self { parts, bitmap, tuning, left, part, starts, stride, batches, key_bytes }
    }

    /// Scans in a new thread, which ends when the iterator is dropped. `None` if it cannot be
    /// started. If the thread panics, the iterator ends early and the scope panics too.
    ///
    /// Waking a thread costs about as much as a group does, so groups are sent in chunks.
    pub(super) fn spawn(
        mut self,
        scope: &'a Scope<'a, '_>,
    ) -> Option<impl Iterator<Item = Result<Vec<KeyGroup>>> + use<>> {
        let (sender, chunks) = crossbeam_channel::bounded(self.tuning.dedup_queued_chunks);
        let read = move || {
            while let Some(chunk) = self.next_chunk().transpose() {
                let failed = chunk.is_err();
                if sender.send(chunk).is_err() || failed {
                    break;
                }
            }
        };
        let thread = std::thread::Builder::new().name("lastword-dedup".into());
        thread.spawn_scoped(scope, read).ok().map(|_| chunks.into_iter())
    }

    fn next_chunk(&mut self) -> Result<Option<Vec<KeyGroup>>> {
        let (mut chunk, mut memory, mut bytes) = (Vec::new(), 0, 0);
        while memory < self.tuning.dedup_chunk_memory_bytes
            && bytes < self.tuning.dedup_chunk_read_bytes
            && let Some(group) = self.next_group()?
        {
            self.parts[group.part].segment.dir().env.throttle.maybe_yield();
            (memory, bytes) = (memory + group.memory(), bytes + group.bytes);
            chunk.push(group);
        }
        Ok((!chunk.is_empty()).then_some(chunk))
    }

    pub(super) fn next_group(&mut self) -> Result<Option<KeyGroup>> {
        loop {
            if let Some((cursor, positions)) = &mut self.batches
                && !positions.is_empty()
            {
                let (mut batches, mut keys, mut bytes) = (Vec::new(), 0, 0);
                while keys < self.tuning.key_group_messages
                    && bytes < self.tuning.key_group_bytes
                    && let Some(pos) = positions.pop()
                {
                    keys += u64::from(pos.header.count);
                    bytes += u64::from(pos.header.payload_len);
                    batches.push(cursor.read_batch(pos)?);
                }
                let group = match self.parts[self.part].overdue_deadline {
                    Some(_) => self.group::<true>(&batches, keys, bytes),
                    None => self.group::<false>(&batches, keys, bytes),
                }?;
                self.key_bytes = group.keys.len();
                return Ok(Some(group));
            }
            if self.left.is_empty() {
                return Ok(None);
            }
            self.begin_stride()?;
        }
    }

    /// Lists the batches of the newest stride that has not been read.
    fn begin_stride(&mut self) -> Result<()> {
        let (parts, bitmap, left) = (self.parts, self.bitmap, &mut self.left);
        if self.starts.is_empty() {
            self.part = parts.partition_point(|part| part.seqs.end < left.end);
            let segment = &parts[self.part].segment;
            self.starts.push(segment.first_index_entry());
            let step = self.tuning.dedup_stride_entries;
            segment.with_offset_index(|all| {
                self.starts.extend(all.iter().skip(step - 1).step_by(step))
            })?;
        }
        let DedupPart { segment, seqs: Range { start: first, .. }, .. } = &parts[self.part];
        let seq_of = |start: &OffsetIndexEntry| first + u64::from(start.messages);
        let Some(start) = self.starts.pop().filter(|start| seq_of(start) < left.end) else {
            return Ok(());
        };
        self.stride = left.start.max(seq_of(&start))..left.end;
        left.end = self.stride.start;
        let (mut cursor, mut positions, mut reached) =
            (SegmentCursor::new(segment, start)?, Vec::new(), 0);
        while reached < self.stride.end {
            let Some(pos) = cursor.next_header()? else { return Err(cursor.ended_early()) };
            reached = first + pos.ordinal + u64::from(pos.header.count);
            if reached > self.stride.start
                && !bitmap.has_all(first + pos.ordinal..reached)
                && !parts[self.part].hides(&pos)
            {
                positions.push(pos);
            }
        }
        self.batches = Some((cursor, positions));
        Ok(())
    }

    /// Collects the keys of `batches`, which are given newest first. Looking at `DEADLINES` costs an
    /// eighth of its time, even where no message has one.
    fn group<const DEADLINES: bool>(
        &self,
        batches: &[VerifiedBatch<'_>],
        count: u64,
        bytes: u64,
    ) -> Result<KeyGroup> {
        let (part, bitmap) = (&self.parts[self.part], self.bitmap);
        let hasher = part.segment.dir().env.hasher;
        let is_overdue = |deadline| Some(deadline) <= part.overdue_deadline;
        let mut refs = Vec::with_capacity(count as usize);
        let mut keys = Vec::with_capacity(self.key_bytes);
        for batch in batches.iter().rev() {
            let mut seq = part.seqs.start + batch.pos.ordinal;
            batch.for_each_prefetching(
                -(bytes as isize),
                #[inline(always)]
                |entry| {
                    let open = self.stride.contains(&seq) && !bitmap.has(seq);
                    if let (Some(key), true) = (entry.record.key(), open) {
                        refs.push(KeyRef {
                            hash: hasher.hash(key),
                            seq,
                            offset: entry.offset,
                            size: entry.record.layout.len,
                            key_at: keys.len() as u32,
                            key_len: key.len() as u32,
                            tombstone: entry.record.is_tombstone(),
                            is_overdue: DEADLINES && entry.record.expires().is_some_and(is_overdue),
                        });
                        keys.extend_from_slice(key);
                    }
                    seq += 1;
                },
            )?;
        }
        Ok(KeyGroup { part: self.part, refs, keys, bytes })
    }
}
