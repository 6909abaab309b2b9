//! The in-memory index of a queue's newest messages. Each append adds its own.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::entry_table::{EntryRange, EntryTable, NO_ENTRY};
use super::fetch::{self, FoundRecord};
use super::ordered::SortedKeys;
use super::probe::Prefetch;
use crate::disk::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::format::batch::{BatchEntry, BatchHeader};
use crate::format::batch_builder::EncodedBatches;
use crate::format::key_run::{HASH_BITS, Hint, KeyEntry, MAX_SPAN, RunLookup};
use crate::fs::{Env, KeyHasher};
use crate::log::{AppendObserver, Version};
use crate::segment::LogSlice;
use crate::sync::{AtomicBool, Ordering, RwLock, rank};

/// It has an entry for every message with a key, so it serves readers with different ends. Only a
/// [filled](Self::fill) one lacks some, which were superseded below the end of any later reader.
pub(super) struct Memtable {
    env: Arc<Env>,
    /// Its hints are valid in segments whose rewrite number is at most this.
    pub rewrites: u64,
    /// The log's [`Version::purges`] when it began.
    purges: u64,
    /// Whether it keeps its keys in order.
    pub is_ordered: bool,
    /// Spares a lookup the lock.
    has_entries: AtomicBool,
    state: RwLock<MemtableState, rank::Memtable>,
}

#[derive(Default)]
struct MemtableState {
    table: EntryTable,
    /// The keys of the table's entries, if the topic asks for them in order.
    sorted: Option<SortedKeys>,
    /// The offset that entries are relative to.
    base: u64,
    /// What its messages take in the log.
    bytes: u64,
    /// Whether it has had to leave a message out. Its offsets are then scanned.
    is_incomplete: bool,
    /// Its part of the store's budget, until no version of the index has it any more.
    charged: u64,
    is_released: bool,
}

/// The entry of a message in the batch at byte `file_pos`, and its key's whole hash.
#[inline(always)]
pub(super) fn entry_of(
    hasher: KeyHasher,
    (header, file_pos): (&BatchHeader, u64),
    BatchEntry { offset, payload_pos, record, .. }: BatchEntry<'_>,
) -> Option<(u64, KeyEntry)> {
    let (hash, hint) = (hasher.hash(record.key()?), Hint::new(header, file_pos, payload_pos));
    let (size, tombstone) = (record.layout.len, record.is_tombstone());
    Some((hash, KeyEntry { hash: hash >> (64 - HASH_BITS), offset, size, tombstone, hint }))
}

impl MemtableState {
    /// Adds the messages of a batch from offset `from` on.
    #[inline(always)]
    fn add(&mut self, hasher: KeyHasher, batch: (&BatchHeader, u64), payload: &[u8], from: u64) {
        let header = batch.0;
        if self.table.entries().is_empty() {
            self.base = header.base;
        }
        self.bytes += header.len();
        let (table, base) = (&mut self.table, self.base);
        self.is_incomplete |= header.end() - base > MAX_SPAN
            || header
                .for_each_entry(
                    payload,
                    #[inline(always)]
                    |entry| {
                        if entry.offset >= from
                            && let Some((_, entry)) = entry_of(hasher, batch, entry)
                        {
                            table.push(entry.pack(base));
                        }
                    },
                )
                .is_err();
        if self.sorted.is_some() {
            self.add_keys(header, payload, from);
        }
    }

    /// Adds to the sorted keys what [`Self::add`] has added to the table.
    #[inline(never)]
    fn add_keys(&mut self, header: &BatchHeader, payload: &[u8], from: u64) {
        let Some(sorted) = self.sorted.as_mut().filter(|_| !self.is_incomplete) else { return };
        let added = header.for_each_entry(payload, |entry| {
            entry.record.key().filter(|_| entry.offset >= from).inspect(|key| sorted.push(key));
        });
        self.is_incomplete = added.is_err() || !sorted.has_room();
    }

    /// Moves `index` to the next older entry at `offsets` that may be of a key with this hash.
    #[inline(always)]
    fn older_entry(&self, hash: u64, index: &mut u32, offsets: Range<u64>) -> Option<KeyEntry> {
        loop {
            *index = self.table.find_before(hash, *index);
            let entry = KeyEntry::unpack(*self.table.entries().get(*index as usize)?, self.base);
            if entry.offset < offsets.end {
                return (entry.offset >= offsets.start).then_some(entry);
            }
        }
    }
}

impl AppendObserver for Memtable {
    fn observe(&self, batches: &EncodedBatches, mut file_pos: u64) -> Address {
        let mut state = self.state.write();
        if state.is_released {
            return Address::default();
        }
        for (header, body) in batches.iter() {
            match header.payload_in(body) {
                Ok(payload) => state.add(self.env.hasher, (header, file_pos), &payload, 0),
                Err(_) => state.is_incomplete = true,
            }
            file_pos += header.len();
        }
        self.account(&mut state);
        state.table.next_address()
    }
}

impl Memtable {
    pub(super) fn new(env: &Arc<Env>, version: &Version, sorted: Option<SortedKeys>) -> Self {
        let (is_ordered, state) =
            (sorted.is_some(), MemtableState { sorted, ..Default::default() });
        let (has_entries, state) = (AtomicBool::default(), RwLock::new(state));
        let (rewrites, purges) = (version.manifest.rewrites, version.purges);
        Self { env: env.clone(), rewrites, purges, is_ordered, has_entries, state }
    }

    /// Adds the messages of `slice`, which follow all that it has.
    pub(super) fn load(&self, slice: LogSlice<'_>) -> Result<()> {
        let loaded = slice.for_each_batch(|cursor, pos| {
            let (batch, mut state) = (cursor.read_batch(pos)?, self.state.write());
            state.add(self.env.hasher, (&pos.header, pos.file_pos), &batch.payload, slice.start);
            self.account(&mut state);
            // A small one may have been shrunk before, and then fits only once it is shrunk again.
            let is_small = self.weight_of_log(state.bytes) == 0;
            if is_small { Ok(()) } else { self.check_room(0) }.map(ControlFlow::<(), ()>::Continue)
        });
        loaded.map(drop)
    }

    /// Takes entries that are in the order of their offsets, and stand for `bytes` of the log.
    pub(super) fn fill(&self, base: u64, entries: &[u128], bytes: u64) {
        let mut state = self.state.write();
        (state.base, state.bytes, state.table) = (base, bytes, EntryTable::of(entries));
        self.account(&mut state);
    }

    /// Fails unless the budget has room to load `bytes` of the log. Writers pass the limit by their
    /// last appends, and all that must fit again after a kill.
    pub(super) fn check_room(&self, bytes: u64) -> Result<()> {
        let budget = &self.env.memtables;
        if budget.used() + self.weight_of_log(bytes) > budget.limit() + budget.limit() / 4 {
            return Err(Error::new(ErrorKind::Interrupted, "the key index waits for memory"));
        }
        Ok(())
    }

    /// Bytes of the log count too, since an open after a kill must read them again.
    #[inline]
    fn weight_of_log(&self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.env.tuning.idle_run_bytes) / 8
    }

    /// Whether its messages are too few for a run, and many of them seem to repeat keys that are
    /// not kept in order.
    pub(super) fn is_small_and_repetitive(&self) -> bool {
        let state = self.state.read();
        self.weight_of_log(state.bytes) == 0
            && !self.is_ordered
            && 3 * state.table.repeats() >= state.table.entries().len()
    }

    /// All writers share the store's count, so each counts a little ahead and touches it seldom.
    #[inline]
    fn account(&self, state: &mut MemtableState) {
        let is_used = state.is_incomplete || !state.table.entries().is_empty();
        self.has_entries.store(is_used, Ordering::Release);
        let memory = state.table.memory() + state.sorted.as_ref().map_or(0, SortedKeys::memory);
        let weight = memory.max(self.weight_of_log(state.bytes));
        if weight > state.charged {
            let more = weight + weight / 64 - state.charged;
            state.charged += more;
            self.env.memtables.add(more);
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.state.read().table.entries().len() as u64
    }

    /// Its part of the store's budget.
    pub(super) fn weight(&self) -> u64 {
        self.state.read().charged
    }

    /// Gives its part of the budget back, and takes no more appends. A snapshot may still read it.
    pub(super) fn release(&self) {
        let mut state = self.state.write();
        state.is_released = true;
        self.env.memtables.release(std::mem::take(&mut state.charged));
    }

    /// Whether its hints are out of date for some of `slice`, or it lacks messages.
    pub(super) fn is_stale(&self, slice: LogSlice<'_>) -> bool {
        slice.segments().iter().any(|segment| segment.id.rewrite > self.rewrites)
            || self.state.read().is_incomplete
    }

    /// Whether it may have entries from offset `from` on for aborted messages that have since been
    /// removed. Nothing hides those any more, so they would pass for their keys' latest.
    pub(super) fn has_purged(&self, version: &Version, from: u64) -> bool {
        self.purges != version.purges && from < version.purged_to
    }

    /// The latest message of `key` in `slice`, all of which the memtable covers.
    #[inline]
    pub(super) fn find(
        &self,
        slice: &LogSlice<'_>,
        hash: u64,
        key: &[u8],
    ) -> Result<Option<FoundRecord>> {
        let mut index = NO_ENTRY;
        while self.has_entries.load(Ordering::Acquire) {
            let state = self.state.read();
            if state.is_incomplete {
                drop(state);
                return fetch::scan(*slice, key);
            }
            let Some(entry) = state.older_entry(hash, &mut index, slice.start..slice.end) else {
                return Ok(None);
            };
            // The message may have to be read from the disk, for which no append should wait.
            drop(state);
            let found = fetch::fetch(slice, entry.offset, entry.hint, self.rewrites)?;
            if found.as_ref().is_some_and(|found| found.record().key() == Some(key)) {
                return Ok(found);
            }
        }
        Ok(None)
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64, what: Prefetch) {
        if self.has_entries.load(Ordering::Acquire) {
            self.state.read().table.prefetch(hash, what);
        }
    }

    /// The newest entry at `offsets` that may be of a key with this hash. `None` if it lacks
    /// messages.
    #[inline]
    pub(super) fn newest_entry(&self, offsets: Range<u64>, hash: u64) -> Option<RunLookup> {
        if !self.has_entries.load(Ordering::Acquire) {
            return Some(RunLookup::None);
        }
        let state = self.state.read();
        let newest = state.older_entry(hash, &mut { NO_ENTRY }, offsets);
        (!state.is_incomplete).then_some(newest.map_or(RunLookup::None, RunLookup::One))
    }

    /// The offset that its entries are relative to, and those at `offsets`. `None` if it lacks
    /// messages.
    pub(super) fn range_of(&self, offsets: Range<u64>) -> Option<(u64, EntryRange)> {
        let MemtableState { table, base, is_incomplete, .. } = &mut *self.state.write();
        let index = |offset| {
            table.entries().partition_point(|it| KeyEntry::unpack(*it, *base).offset < offset)
        };
        let indexes = index(offsets.start)..index(offsets.end);
        (!*is_incomplete).then(|| (*base, table.range(indexes)))
    }

    /// Calls `read` with its keys in order and a way to get an entry, unless it lacks some. Appends
    /// wait meanwhile.
    pub(super) fn with_sorted_keys<T>(
        &self,
        read: impl FnOnce(&SortedKeys, &dyn Fn(u32) -> KeyEntry) -> T,
    ) -> Option<T> {
        let MemtableState { table, sorted, base, is_incomplete, .. } = &*self.state.read();
        let entry_at = |index: u32| KeyEntry::unpack(table.entries()[index as usize], *base);
        sorted.as_ref().filter(|_| !is_incomplete).map(|sorted| read(sorted, &entry_at))
    }

    /// Appends wait meanwhile.
    pub(super) fn with_table<T>(&self, read: impl FnOnce(&EntryTable) -> T) -> T {
        read(&self.state.read().table)
    }
}

impl Drop for Memtable {
    fn drop(&mut self) {
        self.env.memtables.release(self.state.get_mut().charged);
    }
}
