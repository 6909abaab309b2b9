//! A queue's key index as of one version of the queue, and the lookup of a key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::fetch::{self, FoundRecord};
use super::memtable::Memtable;
use super::run::Run;
use crate::config::Tuning;
use crate::error::Result;
use crate::format::key_run::HASH_BITS;
use crate::fs::{CacheSlot, Env};
use crate::segment::LogSlice;
use crate::sync::{RwLock, rank};

/// Offsets never change, so an entry stays valid through every compaction: at worst its message is
/// gone, or must be found without the hint.
#[derive(Clone, Default)]
pub(crate) struct IndexVersion {
    /// Oldest first. Each starts where the one before it ends, and the first starts at or below the
    /// queue's start. They cover only offsets that are synced and committed.
    pub runs: Vec<Arc<Run>>,
    memtable: Arc<MemtableSlot>,
}

#[derive(Default)]
struct MemtableSlot {
    slot: CacheSlot<Arc<RwLock<Memtable, rank::Memtable>>>,
    was_created: AtomicBool,
    /// Set when a lookup has had to do work that an up-to-date run would have saved.
    lagging: AtomicBool,
}

/// One queue's messages, with their index.
#[derive(Clone, Copy)]
pub(crate) struct IndexedLog<'a> {
    pub slice: LogSlice<'a>,
    pub index: &'a IndexVersion,
    /// Tombstones below this offset were dropped.
    pub tombstones_dropped_to: u64,
}

/// The store's tuning. Logs with no segment have no work for it to limit.
pub(super) fn tuning(logs: &[IndexedLog<'_>]) -> Tuning {
    let segment = logs.iter().find_map(|log| log.slice.all_segments.first());
    segment.map_or(Tuning::DEFAULT, |segment| segment.dir().env.tuning)
}

impl IndexVersion {
    /// The offset up to which runs cover the queue.
    pub(crate) fn end(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.header.offsets.end)
    }

    /// Replaces the runs, and keeps the memtable if it still starts where they end.
    pub(crate) fn set_runs(&mut self, runs: Vec<Arc<Run>>) {
        let end = self.end();
        self.runs = runs;
        if self.end() != end {
            self.clear_memtable();
        }
    }

    /// Starts an empty memtable. Every rewrite needs this, since hints fit one set of files.
    pub(crate) fn clear_memtable(&mut self) {
        self.memtable = Arc::default();
    }

    /// Whether lookups would gain much from bringing the runs up to date. This clears the flag, so
    /// that a lookup does not keep retrying an update that failed.
    #[inline]
    pub(crate) fn take_lagging(&self) -> bool {
        let lagging = &self.memtable.lagging;
        lagging.load(Ordering::Relaxed) && lagging.swap(false, Ordering::Relaxed)
    }
}

impl IndexedLog<'_> {
    /// The latest message of `key`, which may be a tombstone. The index only makes this faster: the
    /// result is right without it.
    #[inline(always)]
    pub(crate) fn find(&self, env: &Env, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.slice.all_segments.is_empty() {
            return Ok(None);
        }
        if self.index.end() < self.slice.end
            && let Some(found) = self.find_in_memtable(env, hash, key)?
        {
            return Ok(Some(found));
        }
        for run in self.index.runs.iter().rev() {
            if let Some(found) = self.find_in_run(run, hash, key)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// A run that reaches past a reader's end may hide an older message behind a newer one.
    #[inline]
    pub(super) fn can_use(&self, run: &Run) -> bool {
        !run.is_damaged() && run.header.offsets.end <= self.slice.end
    }

    #[inline(always)]
    fn find_in_run(&self, run: &Run, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.can_use(run) {
            let found = run.find(hash >> (64 - HASH_BITS), |entry| {
                let found =
                    fetch::fetch(&self.slice, entry.offset, entry.hint, run.header.rewrites)?;
                Ok(found.filter(|found| found.record().key() == Some(key)))
            });
            if !run.is_damaged() {
                return found;
            }
        }
        self.index.memtable.lagging.store(true, Ordering::Relaxed);
        fetch::scan(self.slice.within(run.header.offsets.clone()), key)
    }

    fn find_in_memtable(&self, env: &Env, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        let MemtableSlot { slot, was_created, lagging } = &*self.index.memtable;
        // Messages that the memtable has no room for are scanned first, since they are the newest.
        let scan = |slice| {
            tracing::trace!("a lookup scans past the memtable");
            lagging.store(true, Ordering::Relaxed);
            fetch::scan(slice, key)
        };
        let (mut within, rest) = (self.slice, self.slice.starting_at(self.index.end()));
        if rest.end.saturating_sub(rest.start) > 2 * env.tuning.memtable_messages {
            let mut messages = 0;
            let beyond = rest.segments().iter().find(|segment| {
                let before = messages;
                messages += segment.summary().messages;
                before >= 2 * env.tuning.memtable_messages
            });
            if let Some(beyond) = beyond {
                if let Some(found) = scan(rest.starting_at(beyond.base))? {
                    return Ok(Some(found));
                }
                within.end = beyond.base;
            }
        }
        let shared = slot.get().unwrap_or_else(|| {
            // A memtable that the cache has evicted would be refilled again and again.
            if was_created.swap(true, Ordering::Relaxed) {
                lagging.store(true, Ordering::Relaxed);
            }
            let memtable = Arc::new(RwLock::new(Memtable::new(self.index.end())));
            slot.fill(&env.memtables, memtable.clone(), size_of::<Memtable>());
            memtable
        });
        let mut memtable = shared.read();
        if memtable.end < within.end {
            drop(memtable);
            let mut filling = shared.write();
            let before = filling.memory();
            filling.fill(within, env.tuning.memtable_messages as usize)?;
            if filling.memory() > before {
                slot.charge(&env.memtables, filling.memory() - before);
            }
            memtable = filling.downgrade();
        }
        if memtable.end < within.end
            && let Some(found) = scan(within.starting_at(memtable.end))?
        {
            return Ok(Some(found));
        }
        memtable.find(&within, hash, key)
    }
}
