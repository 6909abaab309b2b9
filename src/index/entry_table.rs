//! The entries of a memtable, in the order of their offsets, with a hash table over them.
//!
//! Each entry is chained to the last one before it with an equal hash. So adding one compares no
//! keys, and one table serves readers with different ends.

use std::ops::{Range, RangeInclusive};

use super::probe::Prefetch;
use crate::disk::{Address, LargeList, prefetch};

pub(super) const NO_ENTRY: u32 = u32::MAX;
/// Entries are linked in groups of this many, so that their cache misses overlap.
const LINK_GROUP: usize = 32;
const FIRST_CAPACITY: usize = 16;
/// Past this many entries, unused capacity is whole pages that were never touched.
const PAGED_ENTRIES: usize = 64 << 10;
/// About how many entries [`EntryTable::follow`] visits at once, for which an append may wait.
const FOLLOW_ENTRIES: usize = 192;
const SAMPLED_ENTRIES: u64 = 256;

#[derive(Default)]
pub(super) struct EntryTable {
    /// As [`KeyEntry::pack`](crate::format::key_run::KeyEntry::pack) makes them.
    entries: LargeList<u128>,
    /// For each linked entry, the index of the next in its chain.
    older: LargeList<u32>,
    /// Open addressing: a tag, over the index of the newest entry that has it plus one.
    slots: LargeList<u64>,
    filled_slots: usize,
}

/// Some of a table's entries in a row, which are all linked.
pub(super) struct EntryRange {
    indexes: Range<u32>,
    /// How many chains the whole table had.
    pub chains: u64,
}

impl EntryRange {
    pub(super) fn len(&self) -> u64 {
        self.indexes.len() as u64
    }

    pub(super) fn is_empty(&self) -> bool {
        self.indexes.is_empty()
    }
}

/// The entries of one tag that are still to be read, from the newest.
#[derive(Clone, Copy)]
pub(super) struct Chain {
    /// Its place among those that [`EntryTable::chains_of`] gave.
    pub number: u32,
    next: u32,
}

/// The top 32 bits of an entry's hash.
#[inline(always)]
fn tag_of(packed: u128) -> u32 {
    (packed >> 96) as u32
}

impl EntryTable {
    pub(super) fn of(entries: &[u128]) -> Self {
        let (entries, older) = (entries.to_vec().into(), LargeList::with_capacity(entries.len()));
        let mut table = Self { entries, older, ..Self::default() };
        table.link_all();
        table
    }

    /// How many of the linked entries have the hash of an earlier one.
    pub(super) fn repeats(&self) -> usize {
        self.older.len() - self.filled_slots
    }

    pub(super) fn entries(&self) -> &[u128] {
        &self.entries
    }

    #[inline]
    pub(super) fn memory(&self) -> u64 {
        let entries = self.entries.capacity().min(self.entries.len().max(PAGED_ENTRIES));
        (entries * (16 + 4) + self.slots.len() * 8) as u64
    }

    #[inline(always)]
    pub(super) fn push(&mut self, packed: u128) {
        if self.entries.len() == self.entries.capacity() {
            self.grow_entries();
        }
        self.entries.push(packed);
        if self.entries.len() == self.older.len() + LINK_GROUP {
            self.link_all();
        }
    }

    /// Where the next entry will go.
    #[inline]
    pub(super) fn next_address(&self) -> Address {
        Address::of(self.entries.as_ptr_range().end)
    }

    fn link_all(&mut self) {
        let unlinked = self.older.len()..self.entries.len();
        while self.filled_slots + unlinked.len() > self.slots.len() / 8 * 5 {
            self.grow_slots();
        }
        let entries = &self.entries[unlinked.clone()];
        entries.iter().for_each(|packed| prefetch(&self.slots[self.home(tag_of(*packed))]));
        for (index, tag) in unlinked.zip(entries.iter().copied().map(tag_of)) {
            let slot = self.slot_of(tag);
            let before = self.slots[slot];
            self.slots[slot] = u64::from(tag) << 32 | (index as u64 + 1);
            self.filled_slots += usize::from(before == 0);
            self.older.push((before as u32).wrapping_sub(1));
        }
    }

    /// The index of the newest entry below `before` that has the top 32 bits of `hash`. `before` is
    /// an earlier result for this hash, or [`NO_ENTRY`] to begin.
    #[inline]
    pub(super) fn find_before(&self, hash: u64, before: u32) -> u32 {
        if let Some(older) = self.older.get(before as usize) {
            return *older;
        }
        let (tag, linked) = ((hash >> 32) as u32, self.older.len());
        let newest = match self.slots.is_empty() {
            true => NO_ENTRY,
            false => (self.slots[self.slot_of(tag)] as u32).wrapping_sub(1),
        };
        let unlinked = &self.entries[linked..self.entries.len().min(before as usize)];
        unlinked.iter().rposition(|it| tag_of(*it) == tag).map_or(newest, |it| (linked + it) as u32)
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64, what: Prefetch) {
        let tag = (hash >> 32) as u32;
        match what {
            _ if self.slots.is_empty() => {}
            Prefetch::Slot => prefetch(&self.slots[self.home(tag)]),
            Prefetch::Entries => {
                let newest = (self.slots[self.slot_of(tag)] as u32).wrapping_sub(1);
                self.entries.get(newest as usize).into_iter().for_each(prefetch);
            }
        }
    }

    /// The entries with these indexes.
    pub(super) fn range(&mut self, indexes: Range<usize>) -> EntryRange {
        self.link_all();
        let chains = self.filled_slots as u64;
        EntryRange { indexes: indexes.start as u32..indexes.end as u32, chains }
    }

    /// Lists the chains of these tags, nearly in their order. Entries that come later do not change
    /// what a chain has of an earlier [`EntryRange`].
    pub(super) fn chains_of(&self, tags: RangeInclusive<u32>, chains: &mut Vec<Chain>) {
        let (first, last) = (self.home(*tags.start()), self.home(*tags.end()));
        for index in first..first + self.slots.len() {
            let slot = self.slots[index & (self.slots.len() - 1)];
            if slot == 0 && index >= last {
                break;
            }
            if slot != 0 && tags.contains(&((slot >> 32) as u32)) {
                chains.push(Chain { number: chains.len() as u32, next: slot as u32 - 1 });
                prefetch(&self.entries[slot as u32 as usize - 1]);
                prefetch(&self.older[slot as u32 as usize - 1]);
            }
        }
    }

    /// Goes some way down all `chains` together, so that their cache misses overlap. It gives their
    /// entries in `range`, each after its chain's number, and drops the chains that have no more.
    pub(super) fn follow(
        &self,
        range: &EntryRange,
        chains: &mut Vec<Chain>,
        out: &mut Vec<(u32, u128)>,
    ) {
        let mut visited = 0;
        while visited < FOLLOW_ENTRIES && !chains.is_empty() {
            visited += chains.len();
            chains.retain_mut(|Chain { number, next }| {
                if range.indexes.contains(next) {
                    out.push((*number, self.entries[*next as usize]));
                }
                *next = self.older[*next as usize];
                let has_more = *next != NO_ENTRY && *next >= range.indexes.start;
                if has_more {
                    prefetch(&self.entries[*next as usize]);
                    prefetch(&self.older[*next as usize]);
                }
                has_more
            });
        }
    }

    /// About what share of `range` both has the tag of an earlier entry and `matches`.
    pub(super) fn share_of_repeats(
        &self,
        range: &EntryRange,
        matches: impl Fn(u128) -> bool,
    ) -> f64 {
        // Steps of the golden ratio, since equal steps could fall in with a pattern of the writes.
        let place = |step: u64| (step * 0x9e37_79b9 % (1 << 32) * range.len()) >> 32;
        let sample = (0..SAMPLED_ENTRIES.min(range.len())).map(place);
        let counts = |it: &usize| matches(self.entries[*it]) && self.older[*it] != NO_ENTRY;
        let count =
            sample.map(|it| range.indexes.start as usize + it as usize).filter(counts).count();
        count as f64 / range.len().clamp(1, SAMPLED_ENTRIES) as f64
    }

    #[inline(always)]
    fn home(&self, tag: u32) -> usize {
        ((u64::from(tag) * self.slots.len() as u64) >> 32) as usize
    }

    /// The slot that has this tag, or else the empty one that would take it.
    #[inline(always)]
    fn slot_of(&self, tag: u32) -> usize {
        let mut index = self.home(tag);
        while self.slots[index] != 0 && (self.slots[index] >> 32) as u32 != tag {
            index = (index + 1) & (self.slots.len() - 1);
        }
        index
    }

    /// A small one grows by a quarter, since its unused capacity counts against the store's budget.
    /// A large one grows seldom, since appends wait while it is copied.
    #[cold]
    fn grow_entries(&mut self) {
        let len = self.entries.len();
        let more = if len < PAGED_ENTRIES { FIRST_CAPACITY.max(len / 4) } else { 15 * len };
        self.entries.grow_to(len + more);
        self.older.grow_to(len + more);
    }

    /// Slots are nearly in the order of their tags, so this reads and writes in sequence.
    #[cold]
    fn grow_slots(&mut self) {
        let len = FIRST_CAPACITY.max(2 * self.slots.len());
        let mut larger = LargeList::with_capacity(len);
        larger.resize(len, 0);
        for slot in std::mem::replace(&mut self.slots, larger).iter().copied().filter(|it| *it != 0)
        {
            let index = self.slot_of((slot >> 32) as u32);
            self.slots[index] = slot;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_leads_to_all_its_entries_from_the_newest_whether_they_are_linked_or_not() {
        let (mut table, mut random) = (EntryTable::default(), fastrand::Rng::with_seed(1));
        let hashes: Vec<_> =
            [0, u64::MAX].into_iter().chain((0..60).map(|_| random.u64(..))).collect();
        let mut pushed = Vec::new();
        for _ in 0..400 {
            pushed.push(hashes[random.usize(..hashes.len())]);
            table.push(u128::from(pushed[pushed.len() - 1]) << 64);
            for hash in &hashes {
                let next = |before: &u32| Some(table.find_before(*hash, *before));
                let found = std::iter::successors(next(&NO_ENTRY), next);
                let all = (0..pushed.len() as u32).rev().filter(|it| pushed[*it as usize] == *hash);
                assert!(found.take_while(|index| *index != NO_ENTRY).eq(all));
            }
        }
    }

    #[test]
    fn chains_give_each_entry_of_a_range_once_while_the_table_grows() {
        let (mut table, mut random) = (EntryTable::default(), fastrand::Rng::with_seed(2));
        // The greatest tags overflow into the first slots.
        let tags: Vec<_> =
            (u32::MAX - 9..=u32::MAX).chain(0..10).chain((0..80).map(|_| random.u32(..))).collect();
        let entry = |tag: u32, index: usize| u128::from(tag) << 96 | index as u128;
        (0..2000).for_each(|index| table.push(entry(tags[random.usize(..tags.len())], index)));
        let (range, mut chains, mut taken) = (table.range(300..1900), Vec::new(), Vec::new());
        for block in 0..16 {
            table.chains_of(block << 28..=block << 28 | u32::MAX >> 4, &mut chains);
            while !chains.is_empty() {
                table.follow(&range, &mut chains, &mut taken);
                (0..20).for_each(|_| table.push(entry(random.u32(..), table.entries().len())));
            }
        }
        taken.sort_by_key(|(_, packed)| *packed as u32);
        assert!(taken.iter().map(|it| it.1).eq(table.entries()[300..1900].iter().copied()));
    }

    #[test]
    fn repeats_are_seen_in_keys_that_are_each_written_twice_in_a_row() {
        for len in [1000, 1792, 10_000] {
            let mut table = EntryTable::default();
            (0..len).for_each(|index| table.push((index / 2) << 112));
            let range = table.range(0..len as usize);
            assert!((0.3..0.7).contains(&table.share_of_repeats(&range, |_| true)), "{len}");
        }
    }
}
