//! Merges several runs in hash order, and keeps the newest entry of each key.

use std::sync::Arc;

use super::build::Latest;
use super::fetch;
use super::run::{BucketReader, Run, RunTarget, RunWriter};
use super::{IndexedLog, ThrottleFn};
use crate::env::Window;
use crate::error::Result;
use crate::format::key_run::{ENTRY_LEN, KeyEntry, NO_HINT};
use crate::format::segment::SegmentSummary;
use crate::segment::Segment;

/// Entries are merged in blocks of about this many, so that their keys can be prefetched.
const BLOCK: usize = 256;
/// The most segments that are kept open for comparing keys.
const WINDOWS: usize = 256;

/// An entry of one of several logs. Its hint is valid, or [`NO_HINT`].
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub entry: KeyEntry,
    pub log: usize,
    /// The index of its segment in that log.
    pub segment: usize,
    input: usize,
    hint_was_lost: bool,
}

/// How entries with equal hashes are told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rigour {
    /// By comparing their keys in the log.
    Exact,
    /// They are assumed to have equal keys, which is good enough to estimate garbage.
    Estimate,
}

/// A sorted list of entries.
pub(super) struct Input<'a> {
    log: usize,
    base: u64,
    rewrites: u64,
    feed: Feed<'a>,
    /// The buffered entries, and how many of them were consumed.
    block: Vec<u128>,
    taken: usize,
}

enum Feed<'a> {
    Stored { reader: BucketReader<'a>, buckets: std::ops::Range<u64> },
    Memory,
}

impl<'a> Input<'a> {
    pub(super) fn stored(log: usize, run: &'a Run) -> Self {
        let feed = Feed::Stored {
            reader: BucketReader::new(run, run.file.dir.env.tuning.run_read_ahead_bytes),
            buckets: 0..run.header.buckets,
        };
        Self {
            log,
            base: run.header.base,
            rewrites: run.header.rewrites,
            feed,
            block: Vec::new(),
            taken: 0,
        }
    }

    pub(super) fn memory(log: usize, latest: Latest) -> Self {
        Self {
            log,
            base: latest.base,
            rewrites: u64::MAX,
            feed: Feed::Memory,
            block: latest.entries,
            taken: 0,
        }
    }

    /// Unpacks an entry, unless its message is known to be gone or is outside the log's slice.
    #[inline(always)]
    fn candidate(
        &self,
        input: usize,
        packed: u128,
        log: &IndexedLog<'_>,
        bounds: &[Bounds],
    ) -> Option<Candidate> {
        let mut entry = KeyEntry::unpack(packed, self.base);
        let segment = bounds.partition_point(|it| it.base <= entry.offset).checked_sub(1)?;
        let dropped = entry.tombstone && entry.offset < log.tombstones_dropped_to;
        if !log.slice.contains(entry.offset) || entry.offset >= bounds[segment].end || dropped {
            return None;
        }
        let hint_was_lost = bounds[segment].rewrite > self.rewrites;
        if hint_was_lost {
            entry.hint = NO_HINT;
        }
        Some(Candidate { entry, log: self.log, segment, input, hint_was_lost })
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<KeyEntry>> {
        if self.taken == self.block.len() {
            self.refill()?;
        }
        Ok(self.block.get(self.taken).map(|packed| KeyEntry::unpack(*packed, self.base)))
    }

    fn refill(&mut self) -> Result<()> {
        if let Feed::Stored { reader, buckets } = &mut self.feed {
            self.block.clear();
            self.taken = 0;
            while self.block.len() < BLOCK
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
struct Bounds {
    base: u64,
    end: u64,
    len: u64,
    rewrite: u64,
}

pub(super) struct Merge<'a> {
    logs: &'a [IndexedLog<'a>],
    /// Oldest first.
    inputs: Vec<Input<'a>>,
    rigour: Rigour,
    /// Indexed by log, then by segment.
    bounds: Vec<Vec<Bounds>>,
    windows: Vec<((usize, usize), Window)>,
    key: Vec<u8>,
}

impl<'a> Merge<'a> {
    pub(super) fn new(logs: &'a [IndexedLog<'a>], inputs: Vec<Input<'a>>, rigour: Rigour) -> Self {
        let bound = |segment: &Arc<Segment>| {
            let SegmentSummary { end, len, .. } = segment.summary();
            Bounds { base: segment.base, end, len, rewrite: segment.id.rewrite }
        };
        let bounds: Vec<Vec<_>> =
            logs.iter().map(|log| log.slice.all_segments.iter().map(bound).collect()).collect();
        let slots = bounds.iter().map(Vec::len).sum::<usize>().clamp(1, WINDOWS);
        let windows = (0..slots).map(|_| ((usize::MAX, 0), Window::default())).collect();
        Self { logs, inputs, rigour, bounds, windows, key: Vec::new() }
    }

    /// Calls `visit` with the newest entry of each key, in hash order. It skips entries whose
    /// segment is gone, but may visit one whose message was removed from a segment that remains.
    pub(super) fn run(
        mut self,
        pace: ThrottleFn<'_>,
        mut visit: impl FnMut(&Candidate) -> Result<()>,
    ) -> Result<()> {
        if let [input] = &mut self.inputs[..] {
            let (log, bounds) = (&self.logs[input.log], &self.bounds[input.log]);
            while input.peek()?.is_some() {
                let entries = input.block[input.taken..].iter();
                pace((entries.len() * ENTRY_LEN) as u64)?;
                for packed in entries {
                    if let Some(candidate) = input.candidate(0, *packed, log, bounds) {
                        visit(&candidate)?;
                    }
                }
                input.taken = input.block.len();
            }
        }
        let mut block = Vec::with_capacity(2 * BLOCK);
        while self.next_block(&mut block)? {
            pace((block.len() * ENTRY_LEN) as u64)?;
            let groups = || block.chunk_by(|a, b| a.entry.hash == b.entry.hash);
            if self.rigour == Rigour::Exact {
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

    /// Takes the next entries in hash order, oldest first among equal hashes, which are never split
    /// between blocks.
    fn next_block(&mut self, block: &mut Vec<Candidate>) -> Result<bool> {
        block.clear();
        // The block ends at a hash that every input has buffered, or is about to read.
        let (mut limit, share) = (None, BLOCK / self.inputs.len().clamp(1, BLOCK / 4));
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

    fn is_superseded(&mut self, older: &Candidate, newer: &[Candidate]) -> Result<bool> {
        // Two entries of one run always have different keys.
        let mut newer = newer.iter().filter(|newer| newer.input != older.input).peekable();
        if newer.peek().is_none() || self.rigour == Rigour::Estimate {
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
        candidate: &Candidate,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let segment = &*self.logs[candidate.log].slice.all_segments[candidate.segment];
        let len = self.bounds[candidate.log][candidate.segment].len;
        if candidate.entry.hint != NO_HINT {
            segment.check_identity()?;
            let window = self.window(candidate);
            if !window.holds(0, 1) {
                // A mapped window that starts at zero covers the whole file, and serves every later
                // hint.
                _ = window.cover(&segment.file, 0, 1, 0, len);
            }
            if let Some(record) = fetch::at_hint(segment, window, candidate.entry.hint, len) {
                return Ok(record.key().map(look));
            }
        }
        Ok(fetch::by_offset(segment, candidate.entry.offset)?
            .and_then(|found| found.record().key().map(look)))
    }

    #[inline]
    fn window(&mut self, candidate: &Candidate) -> &mut Window {
        let (name, slots) = ((candidate.log, candidate.segment), self.windows.len());
        let (held, window) = &mut self.windows[(name.0 * 31 + name.1) % slots];
        if *held != name {
            (*held, *window) = (name, Window::default());
        }
        window
    }

    #[inline]
    fn prefetch(&mut self, candidate: &Candidate) {
        let (at, window) = (u64::from(candidate.entry.hint), self.window(candidate));
        [0, 64, 128].into_iter().for_each(|line| window.prefetch(at + line));
    }
}

/// Merges adjacent runs into one.
pub(crate) fn merge_runs(
    target: RunTarget<'_>,
    log: IndexedLog<'_>,
    runs: &[Arc<Run>],
    pace: ThrottleFn<'_>,
) -> Result<Arc<Run>> {
    let (first, last) = (&runs[0].header, &runs[runs.len() - 1].header);
    let expected = runs.iter().map(|run| run.header.entries).sum();
    let mut writer =
        RunWriter::new(target, first.offsets.start..last.offsets.end, first.base, expected)?;
    let (mut written, mut lost_hints) =
        (0, runs.iter().map(|run| run.header.stale_hints).sum::<u64>());
    let inputs = runs.iter().map(|run| Input::stored(0, run)).collect();
    Merge::new(&[log], inputs, Rigour::Exact).run(pace, |candidate| {
        written += 1;
        lost_hints += u64::from(candidate.hint_was_lost);
        writer.push(candidate.entry.pack(first.base))
    })?;
    writer.finish(lost_hints.min(written))
}
