//! Goes through the messages of one range of a queue's offsets in key order: from a memtable, from
//! a run's tree, or from the log itself where neither has them.

use std::ops::{Bound, ControlFlow, Range};
use std::sync::Arc;

use super::Direction;
use super::entries::{self, Entries};
use super::key_range::Query;
use super::tree::TreeReader;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::Revisions;
use crate::index::entry_table::NO_ENTRY;
use crate::index::memtable::{Memtable, entry_of};
use crate::index::version::Source;
use crate::index::{IndexView, Run};
use crate::log::Version;
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;

/// How many keys are taken from a memtable at first, and at most. Appends wait meanwhile.
const MEMTABLE_BLOCK: Range<usize> = 16..256;

/// A range of offsets, with the part of the index that has its messages in key order, if any does.
pub(super) type Span = (Range<u64>, Option<Source>);

/// Divides the offsets of a view into spans, oldest first.
pub(super) fn spans(view: &IndexView, revisions: Revisions) -> Vec<Span> {
    let (slice, mut spans) = (view.slice(), Vec::new());
    let mut covered = slice.start;
    for part in view.version.index.parts() {
        let offsets = part.offsets.start.max(slice.start)..part.offsets.end.min(slice.end);
        let is_usable = match &part.source {
            Source::Memtable(memtable) => memtable.is_ordered,
            Source::Spill(_) => false,
            // One with only the latest messages may hide an older one behind a newer.
            Source::Run(run) => {
                run.revisions() >= Some(revisions)
                    && !run.is_damaged()
                    && (revisions == Revisions::All || part.offsets.end <= slice.end)
            }
        };
        if is_usable && !offsets.is_empty() {
            spans.extend((covered < offsets.start).then_some((covered..offsets.start, None)));
            covered = offsets.end;
            spans.push((offsets, Some(part.source.clone())));
        }
    }
    spans.extend((covered < slice.end).then_some((covered..slice.end, None)));
    spans
}

/// The memory in which a cursor over the log collects the next keys.
#[derive(Clone, Copy)]
pub(super) struct ScanMemory {
    /// For its first read. Each further one has more, up to the limit.
    pub first: usize,
    pub limit: usize,
}

enum Reader {
    Memtable {
        memtable: Arc<Memtable>,
        /// The next entry of the last key, or [`NO_ENTRY`].
        older: u32,
        block: usize,
    },
    /// It reads one of the run's trees. If the run turns out to be damaged, the log stands in.
    Tree(Arc<Run>, TreeReader),
    Log,
    Finished,
}

pub(super) struct Cursor {
    /// The number of its log among those of a merge.
    pub log: usize,
    /// Its hints are valid in segments whose rewrite number is at most this.
    pub rewrites: u64,
    version: Arc<Version>,
    offsets: Range<u64>,
    reader: Reader,
    memory: ScanMemory,
    block: Entries,
    taken: usize,
    /// The key and offset of the last entry before the block.
    resume: Option<(Vec<u8>, u64)>,
}

impl Cursor {
    /// The cursors that a span takes. Each must be [advanced](Self::advance) to its first entry.
    pub(super) fn of_span(
        (log, version): (usize, &Arc<Version>),
        (offsets, source): Span,
        revisions: Revisions,
        memory: ScanMemory,
    ) -> impl Iterator<Item = Self> {
        let (rewrites, readers) = match source {
            None | Some(Source::Spill(_)) => (u64::MAX, [Some(Reader::Log), None]),
            Some(Source::Memtable(it)) if it.has_purged(version, offsets.start) => {
                (u64::MAX, [Some(Reader::Log), None])
            }
            Some(Source::Memtable(memtable)) => {
                let (rewrites, block) = (memtable.rewrites, MEMTABLE_BLOCK.start);
                (rewrites, [Some(Reader::Memtable { memtable, older: NO_ENTRY, block }), None])
            }
            Some(Source::Run(run)) => {
                let trees = run.ordered.as_ref().map_or([None, None], |it| {
                    [it.latest.clone(), it.older.clone().filter(|_| revisions == Revisions::All)]
                });
                let reader = |root| Reader::Tree(run.clone(), TreeReader::new(root));
                (run.header.rewrites, trees.map(|root| root.map(reader)))
            }
        };
        readers.into_iter().flatten().map(move |reader| Self {
            log,
            rewrites,
            version: version.clone(),
            offsets: offsets.clone(),
            reader,
            memory,
            block: Entries::with_capacity(MEMTABLE_BLOCK.start),
            taken: 0,
            resume: None,
        })
    }

    /// Its entry, after [`Self::advance`] has found one.
    #[inline(always)]
    pub(super) fn current(&self) -> (&[u8], &KeyEntry) {
        self.block.get(self.taken - 1)
    }

    /// Moves to its next entry, and says whether there is one.
    #[inline]
    pub(super) fn advance(&mut self, query: &Query, throttle: ThrottleFn<'_>) -> Result<bool> {
        loop {
            while self.taken < self.block.len() {
                self.taken += 1;
                let offset = self.current().1.offset;
                if self.offsets.contains(&offset) && !self.version.slice(0).hides(offset) {
                    return Ok(true);
                }
            }
            if matches!(self.reader, Reader::Finished) {
                return Ok(false);
            }
            self.refill(query, throttle)?;
        }
    }

    fn refill(&mut self, query: &Query, throttle: ThrottleFn<'_>) -> Result<()> {
        if let Some((key, entry)) = self.block.last() {
            let (resume, below) = self.resume.get_or_insert_default();
            key.clone_into(resume);
            *below = if query.revisions == Revisions::All { entry.offset } else { 0 };
        }
        self.block.clear();
        self.taken = 0;
        let has_more = match &mut self.reader {
            Reader::Finished => Some(false),
            Reader::Log => Some(self.read_log(query, throttle)?),
            Reader::Memtable { .. } => self.read_memtable(query),
            Reader::Tree(run, tree) => {
                match tree.read_leaf(run, query, self.offsets.end, &mut self.block) {
                    Err(_) if run.is_damaged() => None,
                    read => Some(read?),
                }
            }
        };
        match has_more {
            Some(true) => {}
            Some(false) => self.reader = Reader::Finished,
            None => (self.reader, self.rewrites) = (Reader::Log, u64::MAX),
        }
        throttle(self.block.memory() as u64)
    }

    /// Takes some keys, and says whether more may follow. `None` if the memtable lacks messages.
    fn read_memtable(&mut self, query: &Query) -> Option<bool> {
        let Self { reader, block: out, version, offsets, resume, .. } = self;
        let Reader::Memtable { memtable, older, block } = reader else { return None };
        let start = match (&resume, query.direction) {
            (Some((key, _)), _) if *older != NO_ENTRY => Bound::Included(&key[..]),
            (Some((key, _)), _) => Bound::Excluded(&key[..]),
            (None, Direction::Forward) => Bound::Included(&query.keys.from[..]),
            (None, Direction::Reverse) => {
                query.keys.to.as_deref().map_or(Bound::Unbounded, Bound::Excluded)
            }
        };
        let wanted = std::mem::replace(block, MEMTABLE_BLOCK.end.min(2 * *block));
        memtable.with_sorted_keys(|keys, entry_at| {
            for (key, newest) in keys.iter(start, query.direction) {
                if query.is_past(key) {
                    return false;
                }
                let mut next =
                    if *older == NO_ENTRY { newest } else { std::mem::replace(older, NO_ENTRY) };
                let mut last = None;
                while next != NO_ENTRY && out.len() < wanted {
                    let entry = *last.insert(entry_at(next));
                    let is_enough =
                        query.revisions == Revisions::Latest || entry.offset <= offsets.start;
                    let is_shown =
                        entry.offset < offsets.end && !version.slice(0).hides(entry.offset);
                    next = if is_enough && is_shown { NO_ENTRY } else { keys.older(next) };
                    if is_shown {
                        out.push([key, &[]], entry);
                        last = None;
                    }
                }
                // A key with nothing in the span counts too, so that the lock is held only briefly.
                last.into_iter().for_each(|entry| out.push([key, &[]], entry));
                if out.len() >= wanted {
                    *older = next;
                    return true;
                }
            }
            false
        })
    }

    /// Reads all of its offsets for as many of the next keys as fit in its memory, and says whether
    /// any were left out.
    fn read_log(&mut self, query: &Query, throttle: ThrottleFn<'_>) -> Result<bool> {
        let Self { version, offsets, block, resume, memory, .. } = self;
        let slice: LogSlice<'_> = version.slice(offsets.end).starting_at(offsets.start);
        let limit = memory.first.min(memory.limit);
        memory.first = limit.saturating_mul(8);
        let order =
            |a: (&[u8], u64), b: &(Vec<u8>, u64)| entries::order(query.direction, a, (&b.0, b.1));
        // Once some were left out, this is the last that was kept.
        let mut last: Option<(Vec<u8>, u64)> = None;
        slice.for_each_batch(|cursor, pos| {
            let (batch, hasher) = (cursor.read_batch(pos)?, cursor.segment.dir().env.hasher);
            batch.for_each_prefetching_next(|entry| {
                let Some(key) = entry.record.key().filter(|key| query.keys.contains(key)) else {
                    return;
                };
                let place = (key, entry.offset);
                if slice.contains(entry.offset)
                    && resume.as_ref().is_none_or(|resume| order(place, resume).is_gt())
                    && last.as_ref().is_none_or(|last| order(place, last).is_lt())
                    && let Some((_, entry)) = entry_of(hasher, (&pos.header, pos.file_pos), entry)
                {
                    block.push([key, &[]], entry);
                    if block.memory() > limit {
                        block.sort(query.direction, query.revisions);
                        if !block.truncate(limit / 2) {
                            last = block.last().map(|(key, entry)| (key.to_vec(), entry.offset));
                        }
                    }
                }
            })?;
            throttle(pos.header.len()).map(ControlFlow::<()>::Continue)
        })?;
        block.sort(query.direction, query.revisions);
        Ok(last.is_some())
    }
}
