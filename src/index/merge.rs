//! Merges several runs in hash order, and keeps the newest entry of each key.

use std::ops::Range;
use std::sync::Arc;

use super::build::SortedEntries;
use super::fetch;
use super::lookup::{IndexedLog, tuning};
use super::run::{BucketReader, Run, RunTarget, RunWriter};
use crate::error::Result;
use crate::format::key_run::{ENTRY_LEN, KeyEntry, NO_HINT, RunHeader};
use crate::format::segment::SegmentSummary;
use crate::fs::ReadWindow;
use crate::runtime::ThrottleFn;
use crate::segment::Segment;

/// Entries are merged in blocks of about this many, so that their keys can be prefetched.
const BLOCK_ENTRIES: usize = 256;

/// An entry of one of several logs. Its hint is valid, or [`NO_HINT`].
#[derive(Clone, Copy)]
pub(super) struct MergeEntry {
    pub entry: KeyEntry,
    pub log: usize,
    /// The index of its segment in that log.
    pub segment: usize,
    input: usize,
    hint_is_stale: bool,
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
    /// The run and its unread buckets, unless all entries are in memory.
    unread: Option<(BucketReader<'a>, Range<u64>)>,
    /// The buffered entries, and how many of them were consumed.
    block: Vec<u128>,
    taken: usize,
}

impl<'a> MergeInput<'a> {
    pub(super) fn stored(log: usize, run: &'a Run) -> Self {
        let RunHeader { base, rewrites, buckets, .. } = run.header;
        let reader = BucketReader::new(run, run.file.dir.env.tuning.run_read_ahead_bytes);
        Self { log, base, rewrites, unread: Some((reader, 0..buckets)), block: vec![], taken: 0 }
    }

    pub(super) fn memory(log: usize, SortedEntries { base, entries, .. }: SortedEntries) -> Self {
        Self { log, base, rewrites: u64::MAX, unread: None, block: entries, taken: 0 }
    }

    /// Unpacks an entry, unless its message is known to be gone or is outside the log's slice.
    #[inline(always)]
    fn candidate(
        &self,
        input: usize,
        packed: u128,
        log: &IndexedLog<'_>,
        bounds: &[SegmentBounds],
    ) -> Option<MergeEntry> {
        let mut entry = KeyEntry::unpack(packed, self.base);
        let segment = bounds.partition_point(|it| it.base <= entry.offset).checked_sub(1)?;
        let dropped = entry.tombstone && entry.offset < log.tombstones_dropped_to;
        if !log.slice.contains(entry.offset) || entry.offset >= bounds[segment].end || dropped {
            return None;
        }
        let hint_is_stale = bounds[segment].rewrite > self.rewrites;
        if hint_is_stale {
            entry.hint = NO_HINT;
        }
        Some(MergeEntry { entry, log: self.log, segment, input, hint_is_stale })
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<KeyEntry>> {
        if self.taken == self.block.len() {
            self.refill()?;
        }
        Ok(self.block.get(self.taken).map(|packed| KeyEntry::unpack(*packed, self.base)))
    }

    fn refill(&mut self) -> Result<()> {
        if let Some((reader, buckets)) = &mut self.unread {
            self.block.clear();
            self.taken = 0;
            while self.block.len() < BLOCK_ENTRIES
                && let Some(bucket) = buckets.next()
            {
                reader.append_bucket(bucket, &mut self.block)?;
            }
        }
        Ok(())
    }
}

/// The fields of a segment that the merge reads for each entry, copied for locality.
#[derive(Clone, Copy)]
struct SegmentBounds {
    base: u64,
    end: u64,
    len: u64,
    rewrite: u64,
}

pub(super) struct RunMerge<'a> {
    logs: &'a [IndexedLog<'a>],
    /// Oldest first.
    inputs: Vec<MergeInput<'a>>,
    mode: MergeMode,
    /// Indexed by log, then by segment.
    bounds: Vec<Vec<SegmentBounds>>,
    windows: Vec<((usize, usize), ReadWindow)>,
    key: Vec<u8>,
}

impl<'a> RunMerge<'a> {
    pub(super) fn new(
        logs: &'a [IndexedLog<'a>],
        inputs: Vec<MergeInput<'a>>,
        mode: MergeMode,
    ) -> Self {
        let bound = |segment: &Arc<Segment>| {
            let SegmentSummary { end, len, .. } = segment.summary();
            SegmentBounds { base: segment.base, end, len, rewrite: segment.id.rewrite }
        };
        let bounds: Vec<Vec<_>> =
            logs.iter().map(|log| log.slice.all_segments.iter().map(bound).collect()).collect();
        let slots =
            bounds.iter().map(Vec::len).sum::<usize>().clamp(1, tuning(logs).merge_open_segments);
        let windows = (0..slots).map(|_| ((usize::MAX, 0), ReadWindow::default())).collect();
        Self { logs, inputs, mode, bounds, windows, key: Vec::new() }
    }

    /// Calls `visit` with the newest entry of each key, in hash order. It skips entries whose
    /// segment is gone, but may visit one whose message was removed from a segment that remains.
    pub(super) fn run(
        mut self,
        throttle: ThrottleFn<'_>,
        mut visit: impl FnMut(&MergeEntry) -> Result<()>,
    ) -> Result<()> {
        if let [input] = &mut self.inputs[..] {
            let (log, bounds) = (&self.logs[input.log], &self.bounds[input.log]);
            while input.peek()?.is_some() {
                let entries = input.block[input.taken..].iter();
                throttle((entries.len() * ENTRY_LEN) as u64)?;
                for packed in entries {
                    if let Some(candidate) = input.candidate(0, *packed, log, bounds) {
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
                    .for_each(|candidate| self.prefetch(candidate));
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
        for (number, input) in self.inputs.iter_mut().enumerate() {
            let (log, bounds) = (&self.logs[input.log], &self.bounds[input.log]);
            while input.peek()?.is_some_and(|entry| entry.hash <= limit) {
                block.extend(input.candidate(number, input.block[input.taken], log, bounds));
                input.taken += 1;
            }
        }
        block.sort_by_key(|candidate| candidate.entry.hash);
        Ok(true)
    }

    fn is_superseded(&mut self, older: &MergeEntry, newer: &[MergeEntry]) -> Result<bool> {
        // Two entries of one run always have different keys.
        let mut newer = newer.iter().filter(|newer| newer.input != older.input).peekable();
        if newer.peek().is_none() || self.mode == MergeMode::Estimate {
            return Ok(newer.peek().is_some());
        }
        let mut key = std::mem::take(&mut self.key);
        key.clear();
        let mut superseded =
            self.with_key(older, |stored| key.extend_from_slice(stored))?.is_none();
        while !superseded && let Some(newer) = newer.next() {
            superseded = self.with_key(newer, |stored| stored == key)? == Some(true);
        }
        self.key = key;
        Ok(superseded)
    }

    /// Calls `f` with the key of a candidate's message, unless that message is gone.
    #[inline]
    fn with_key<T>(
        &mut self,
        candidate: &MergeEntry,
        f: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let segment = &*self.logs[candidate.log].slice.all_segments[candidate.segment];
        let len = self.bounds[candidate.log][candidate.segment].len;
        if candidate.entry.hint != NO_HINT {
            segment.check_identity()?;
            let window = self.window(candidate);
            if !window.holds(0, 1) {
                // A mapped window from zero covers the whole file, and serves every later hint.
                _ = window.cover(&segment.file, 0, 1, 0, len);
            }
            if let Some(record) = fetch::at_hint(segment, window, candidate.entry.hint, len) {
                return Ok(record.key().map(f));
            }
        }
        Ok(fetch::by_offset(segment, candidate.entry.offset)?
            .and_then(|found| found.record().key().map(f)))
    }

    #[inline]
    fn window(&mut self, candidate: &MergeEntry) -> &mut ReadWindow {
        let (name, slots) = ((candidate.log, candidate.segment), self.windows.len());
        let (held, window) = &mut self.windows[(name.0 * 31 + name.1) % slots];
        if *held != name {
            (*held, *window) = (name, ReadWindow::default());
        }
        window
    }

    #[inline]
    fn prefetch(&mut self, candidate: &MergeEntry) {
        let (at, window) = (u64::from(candidate.entry.hint), self.window(candidate));
        [0, 64, 128].into_iter().for_each(|line| window.prefetch(at + line));
    }
}

/// Merges adjacent runs into one.
pub(crate) fn merge_runs(
    target: RunTarget<'_>,
    log: IndexedLog<'_>,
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
    RunMerge::new(&[log], inputs, MergeMode::Exact).run(throttle, |candidate| {
        written += 1;
        stale_hints += u64::from(candidate.hint_is_stale);
        writer.push(candidate.entry.pack(first.base))
    })?;
    writer.finish(stale_hints.min(written))
}
