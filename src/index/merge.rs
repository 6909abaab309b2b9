//! Merges several runs in hash order, and keeps the newest entry of each key.

use std::ops::Range;
use std::sync::Arc;

use super::IndexView;
use super::build::SortedEntries;
use super::key_reader::{KeyReader, Location};
use super::lookup::IndexedLog;
use super::memtable_cursor::MemtableCursor;
use super::ordered::erasure::OrderedPlan;
use super::ordered::write::write_parts;
use super::run::{BucketReader, Run, RunTarget, RunWriter};
use super::version::Part;
use crate::disk::LargeList;
use crate::error::Result;
use crate::format::key_run::{ENTRY_LEN, KeyEntry, RunHeader};
use crate::runtime::ThrottleFn;

/// Entries are merged in blocks of about this many, so that their keys can be prefetched.
const BLOCK_ENTRIES: usize = 256;

/// An entry of one of several logs, whose segments are numbered in a row.
#[derive(Clone, Copy)]
pub(super) struct MergeEntry {
    /// Its hint is that of `at`.
    pub entry: KeyEntry,
    pub log: usize,
    pub at: Location,
    hint_is_stale: bool,
    input: usize,
}

/// How entries with equal hashes are told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MergeMode {
    /// By comparing their keys in the log.
    Exact,
    /// They are assumed to have equal keys, which is good enough to estimate garbage.
    Estimate,
}

/// A sorted list of entries.
pub(super) struct MergeInput<'a> {
    log: usize,
    base: u64,
    rewrites: u64,
    unread: Unread<'a>,
    /// The buffered entries, and how many of them were consumed.
    block: LargeList<u128>,
    taken: usize,
}

enum Unread<'a> {
    Nothing,
    Buckets(BucketReader<'a>, Range<u64>),
    Memtable(MemtableCursor<'a>),
}

impl<'a> MergeInput<'a> {
    fn new(log: usize, base: u64, rewrites: u64, unread: Unread<'a>) -> Self {
        Self { log, base, rewrites, unread, block: LargeList::default(), taken: 0 }
    }

    pub(super) fn stored(log: usize, run: &'a Run) -> Self {
        let RunHeader { base, rewrites, buckets, .. } = run.header;
        let reader = BucketReader::new(run, run.file.dir.env.tuning.run_read_ahead_bytes);
        Self::new(log, base, rewrites, Unread::Buckets(reader, 0..buckets))
    }

    pub(super) fn memtable(log: usize, cursor: MemtableCursor<'a>) -> Self {
        Self::new(log, cursor.base, cursor.rewrites(), Unread::Memtable(cursor))
    }

    /// The entries were just made from the log, so all their hints are valid.
    pub(super) fn memory(log: usize, sorted: SortedEntries) -> Self {
        Self { block: sorted.entries, ..Self::new(log, sorted.base, u64::MAX, Unread::Nothing) }
    }

    /// Unpacks an entry, unless its message is known to be gone or is outside the log's slice.
    #[inline(always)]
    fn candidate(
        &self,
        input: usize,
        packed: u128,
        log: &IndexedLog<'_>,
        keys: &KeyReader<'_>,
    ) -> Option<MergeEntry> {
        let entry = KeyEntry::unpack(packed, self.base);
        let dropped = entry.tombstone && entry.offset < log.tombstones_dropped_to;
        if !log.slice.contains(entry.offset) || dropped {
            return None;
        }
        let at = keys.locate(self.log, &entry, self.rewrites)?;
        let (hint_is_stale, entry) = (at.hint != entry.hint, KeyEntry { hint: at.hint, ..entry });
        Some(MergeEntry { entry, log: self.log, at, hint_is_stale, input })
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<KeyEntry>> {
        if self.taken == self.block.len() {
            self.refill()?;
        }
        Ok(self.block.get(self.taken).map(|packed| KeyEntry::unpack(*packed, self.base)))
    }

    fn refill(&mut self) -> Result<()> {
        self.block.clear();
        self.taken = 0;
        match &mut self.unread {
            Unread::Nothing => {}
            Unread::Memtable(cursor) => {
                while self.block.is_empty() && cursor.advance(&mut self.block)? {}
            }
            Unread::Buckets(reader, buckets) => {
                while self.block.len() < BLOCK_ENTRIES
                    && let Some(bucket) = buckets.next()
                {
                    reader.append_bucket(bucket, &mut self.block)?;
                }
            }
        }
        Ok(())
    }
}

pub(super) struct RunMerge<'a> {
    logs: &'a [IndexedLog<'a>],
    /// Oldest first.
    inputs: Vec<MergeInput<'a>>,
    mode: MergeMode,
    keys: KeyReader<'a>,
    /// A block's packed entries with the numbers of their inputs, as taken and then sorted.
    taken: [Vec<(u128, usize)>; 2],
}

impl<'a> RunMerge<'a> {
    pub(super) fn new(
        logs: &'a [IndexedLog<'a>],
        inputs: Vec<MergeInput<'a>>,
        mode: MergeMode,
    ) -> Self {
        let keys = KeyReader::new(logs.iter().map(|log| log.slice));
        Self { logs, inputs, mode, keys, taken: Default::default() }
    }

    /// Calls `visit` with the newest entry of each key, in hash order. It skips entries whose
    /// segment is gone, but may visit one whose message was removed from a segment that remains.
    pub(super) fn run(
        mut self,
        throttle: ThrottleFn<'_>,
        mut visit: impl FnMut(&MergeEntry) -> Result<()>,
    ) -> Result<()> {
        if let [input] = &mut self.inputs[..] {
            let log = &self.logs[input.log];
            while input.peek()?.is_some() {
                let entries = input.block[input.taken..].iter();
                throttle((entries.len() * ENTRY_LEN) as u64)?;
                for packed in entries {
                    if let Some(candidate) = input.candidate(0, *packed, log, &self.keys) {
                        visit(&candidate)?;
                    }
                }
                input.taken = input.block.len();
            }
        }
        let mut block = Vec::with_capacity(2 * BLOCK_ENTRIES);
        while self.next_block(&mut block)? {
            throttle((block.len() * ENTRY_LEN) as u64)?;
            let groups = || block.chunk_by(|a, b| a.entry.hash == b.entry.hash);
            if self.mode == MergeMode::Exact {
                groups()
                    .filter(|group| group.len() > 1)
                    .flatten()
                    .for_each(|candidate| self.keys.prefetch(&candidate.at));
            }
            for group in groups() {
                for (index, candidate) in group.iter().enumerate() {
                    if index + 1 == group.len()
                        || !self.is_superseded(candidate, &group[index + 1..])?
                    {
                        visit(candidate)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes the next entries by hash, then oldest first. Equal hashes are in one block.
    fn next_block(&mut self, block: &mut Vec<MergeEntry>) -> Result<bool> {
        block.clear();
        // The block ends at a hash that every input has buffered, or is about to read.
        let (mut limit, share) =
            (None, BLOCK_ENTRIES / self.inputs.len().clamp(1, BLOCK_ENTRIES / 4));
        for input in &mut self.inputs {
            if input.peek()?.is_some() {
                let last = input.block[(input.taken + share).min(input.block.len() - 1)];
                limit = Some(KeyEntry::unpack(last, 0).hash.min(limit.unwrap_or(u64::MAX)));
            }
        }
        let Some(limit) = limit else { return Ok(false) };
        let [taken, sorted] = &mut self.taken;
        taken.clear();
        for (number, input) in self.inputs.iter_mut().enumerate() {
            while input.peek()?.is_some_and(|entry| entry.hash <= limit) {
                let rest =
                    input.block[input.taken..].iter().take_while(|it| hash_of(**it) <= limit);
                let before = taken.len();
                taken.extend(rest.map(|packed| (*packed, number)));
                input.taken += taken.len() - before;
            }
        }
        sort_by_hash(taken, sorted, limit);
        for (packed, number) in &*sorted {
            let input = &self.inputs[*number];
            block.extend(input.candidate(*number, *packed, &self.logs[input.log], &self.keys));
        }
        Ok(true)
    }

    #[inline(always)]
    fn is_superseded(&mut self, older: &MergeEntry, newer: &[MergeEntry]) -> Result<bool> {
        // Two entries of one run always have different keys.
        let newer = newer.iter().filter(|newer| newer.input != older.input).map(|newer| newer.at);
        let has_newer = newer.clone().next().is_some();
        if !has_newer || self.mode == MergeMode::Estimate {
            return Ok(has_newer);
        }
        self.keys.is_superseded(&older.at, newer)
    }
}

#[inline(always)]
fn hash_of(packed: u128) -> u64 {
    KeyEntry::unpack(packed, 0).hash
}

/// A stable sort of entries with hashes up to `limit`. Hashes are spread evenly, so a counting sort
/// leaves each nearly in its place.
fn sort_by_hash(entries: &[(u128, usize)], sorted: &mut Vec<(u128, usize)>, limit: u64) {
    const BUCKETS: usize = 4 * BLOCK_ENTRIES;
    let least = entries.iter().map(|(packed, _)| hash_of(*packed)).min().unwrap_or(limit);
    let shift = (u64::BITS - (limit - least).leading_zeros()).saturating_sub(BUCKETS.ilog2());
    let bucket = |packed: u128| ((hash_of(packed) - least) >> shift) as usize % BUCKETS;
    let mut next = [0u32; BUCKETS];
    entries.iter().for_each(|(packed, _)| next[bucket(*packed)] += 1);
    next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    sorted.resize(entries.len(), (0, 0));
    for entry in entries {
        let place = &mut next[bucket(entry.0)];
        sorted[*place as usize] = *entry;
        *place += 1;
    }
    for mut at in 1..sorted.len() {
        while at != 0 && hash_of(sorted[at - 1].0) > hash_of(sorted[at].0) {
            sorted.swap(at - 1, at);
            at -= 1;
        }
    }
}

/// Merges adjacent runs into one.
pub(super) fn merge_runs(
    target: RunTarget<'_>,
    view: &IndexView,
    runs: &[Arc<Run>],
    throttle: ThrottleFn<'_>,
) -> Result<Arc<Run>> {
    let (first, last) = (&runs[0].header, &runs[runs.len() - 1].header);
    let expected = runs.iter().map(|run| run.header.entries).sum();
    let mut writer =
        RunWriter::new(target, first.offsets.start..last.offsets.end, first.base, expected)?;
    let (mut written, mut stale_hints) =
        (0, runs.iter().map(|run| run.header.stale_hints).sum::<u64>());
    let inputs = runs.iter().map(|run| MergeInput::stored(0, run)).collect();
    RunMerge::new(&[view.indexed()], inputs, MergeMode::Exact).run(throttle, |candidate| {
        written += 1;
        stale_hints += u64::from(candidate.hint_is_stale);
        writer.push(candidate.entry.pack(first.base))
    })?;
    if let Some(revisions) = runs.iter().map(|run| run.revisions()).fold(target.revisions, Ord::min)
    {
        let inputs = || runs.iter().flat_map(|run| &run.ordered);
        let mut plan =
            OrderedPlan::new(target, view, revisions, inputs().map(|it| it.messages).sum());
        plan.deleted_since = inputs().map(|it| it.deleted_since).fold(plan.deleted_since, u64::min);
        let parts = runs.iter().cloned().map(Part::of_run);
        writer.add_ordered(plan, |trees| write_parts(trees, view, parts, revisions, throttle))?;
    }
    writer.finish(stale_hints.min(written))
}
