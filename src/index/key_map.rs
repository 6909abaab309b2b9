//! A hash map from whole keys to values of a few bytes, within a fixed amount of memory.
//!
//! A general map would allocate for each key, could not guarantee a limit, and could not prefetch.
//! This one is two flat arrays: buckets of slots, and the entries end to end.
//!
//! A lookup misses the cache twice, so keys are best looked up a few hundred in a row, with a
//! [`LookAhead`] that starts both loads early. It spreads them among the other work, because the
//! processor drops prefetches that come in a burst.

use std::ops::Range;
use std::path::Path;

use memmap2::MmapMut;

use crate::disk::{alloc_table, prefetch};
use crate::error::{IoContext, Result};
use crate::fs::KeyHasher;

const SLOTS: usize = 12;
const BUCKET_BYTES: usize = 64;
const FIRST_BUCKETS: usize = 32;
/// The table grows when its buckets hold this many keys on average.
const MAX_LOAD: usize = 9;
/// An entry starts with two bytes: the key's length, shifted left by this, and the value's length.
/// A key of [`LONG_KEY_LEN`] or more has its length in four more bytes.
const VALUE_LEN_BITS: usize = 5;
const LONG_KEY_LEN: usize = 0xffff >> VALUE_LEN_BITS;
/// One key must fit whatever the budget.
const MAX_ENTRY_BYTES: usize = (64 << 10) + 64;

pub(crate) struct KeyMap {
    /// A key is in its home bucket, or else in the next one that was not full.
    buckets: MmapMut,
    keys: MmapMut,
    used: usize,
    /// The most bytes of `keys` that were used before a `clear`. They are still resident.
    touched: usize,
    count: usize,
    /// The length of the last entry, as an estimate of any entry's.
    last_entry_len: usize,
    budget: usize,
    hasher: KeyHasher,
}

/// One cache line: a tag byte for each key, their count in byte 15, and then their references. A
/// reference is the entry's position in `keys` plus one.
#[derive(Clone, Copy)]
struct Bucket<'a>(&'a [u8; BUCKET_BYTES]);

/// The reference of an entry that may be the wanted one, or zero. Clearing the map invalidates it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Guess(u32);

impl Bucket<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.0[15].into()
    }

    #[inline(always)]
    fn reference(self, slot: usize) -> u32 {
        u32::from_le_bytes(self.0.as_chunks().0[(4 + slot) % 16])
    }

    /// A mask with the top bit of a slot's byte set if the slot may hold this hash's key.
    #[inline(always)]
    fn matching(self, hash: u64) -> u128 {
        const ONES: u128 = (u128::MAX / 255) >> (128 - 8 * SLOTS);
        let difference =
            u128::from_le_bytes(self.0.as_chunks().0[0]) ^ (ONES * u128::from(tag(hash)));
        difference.wrapping_sub(ONES) & !difference & ONES << 7
    }

    /// The first slot that may match. It is branch-free, so nothing is mispredicted.
    #[inline(always)]
    fn guess(self, hash: u64) -> Guess {
        let matching = self.matching(hash);
        let reference = self.reference(matching.trailing_zeros() as usize / 8);
        Guess(std::hint::select_unpredictable(matching != 0, reference, 0))
    }
}

/// How many keys each stage of the prefetch pipeline runs ahead of the next.
const PIPELINE_DEPTH: usize = 16;

/// A prefetch pipeline that makes the guesses for a sequence of hashes ahead of their use.
pub(crate) struct LookAhead<I> {
    to_prefetch: I,
    to_guess: I,
    guesses: [Guess; PIPELINE_DEPTH],
    taken: usize,
}

impl<I: Iterator<Item = u64>> LookAhead<I> {
    /// The guess for the next hash.
    #[inline(always)]
    pub(crate) fn next(&mut self, map: &KeyMap) -> Guess {
        self.to_prefetch.next().into_iter().for_each(|hash| map.prefetch(hash));
        let later = self.to_guess.next().map_or(Guess(0), |hash| map.guess(hash));
        self.taken += 1;
        std::mem::replace(&mut self.guesses[self.taken % PIPELINE_DEPTH], later)
    }
}

pub(crate) enum Upsert<'a> {
    /// The key was already there, with this value.
    Found(&'a mut [u8]),
    Added,
    Full,
}

/// Compares short keys inline, where a call to `memcmp` would cost more than the comparison.
#[inline(always)]
pub(crate) fn equal(a: &[u8], b: &[u8]) -> bool {
    if a.len() == b.len() && (8..=16).contains(&a.len()) {
        a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk()
    } else if a.len() == b.len() && (17..=32).contains(&a.len()) {
        a.first_chunk::<16>() == b.first_chunk() && a.last_chunk::<16>() == b.last_chunk()
    } else {
        a == b
    }
}

/// A tag is never zero, because zero marks an empty slot.
#[inline(always)]
fn tag(hash: u64) -> u8 {
    (hash as u8).max(1)
}

fn memory(len: usize) -> Result<MmapMut> {
    alloc_table(len).io_context("allocate", Path::new("a map of keys"))
}

impl KeyMap {
    /// `max_bytes` is an upper bound on the bytes that the entries could need.
    pub(crate) fn new(hasher: KeyHasher, budget: u64, max_bytes: u64) -> Result<Self> {
        let budget = budget.min(u32::MAX.into()) as usize;
        // Pages are allocated only when touched, so the array of entries never has to grow.
        let keys = memory(max_bytes.min(budget.max(MAX_ENTRY_BYTES) as u64).max(1) as usize)?;
        let buckets = memory(FIRST_BUCKETS * BUCKET_BYTES)?;
        Ok(Self { buckets, keys, used: 0, touched: 0, count: 0, last_entry_len: 2, budget, hasher })
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }

    pub(crate) fn clear(&mut self) {
        if self.count != 0 {
            self.buckets.fill(0);
            (self.touched, self.used, self.count) = (self.touched.max(self.used), 0, 0);
        }
    }

    #[inline(always)]
    fn buckets(&self) -> &[[u8; BUCKET_BYTES]] {
        self.buckets.as_chunks().0
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (((hash >> 32) * self.buckets().len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        if index + 1 == self.buckets().len() { 0 } else { index + 1 }
    }

    /// Prepares to look up keys with these hashes, in order.
    #[inline(always)]
    pub(crate) fn look_ahead<I: Iterator<Item = u64> + Clone>(&self, hashes: I) -> LookAhead<I> {
        let (mut to_prefetch, guesses) = (hashes.clone(), [Guess(0); PIPELINE_DEPTH]);
        to_prefetch.by_ref().take(PIPELINE_DEPTH).for_each(|hash| self.prefetch(hash));
        let mut ahead = LookAhead { to_prefetch, to_guess: hashes, guesses, taken: 0 };
        (0..PIPELINE_DEPTH).for_each(|_| _ = ahead.next(self));
        ahead
    }

    /// Starts to load the bucket of a key.
    #[inline(always)]
    fn prefetch(&self, hash: u64) {
        self.buckets().get(self.home(hash)).into_iter().for_each(prefetch);
    }

    /// Guesses a key's entry and prefetches it, or the next bucket if the key may have overflowed.
    #[inline(always)]
    fn guess(&self, hash: u64) -> Guess {
        let (buckets, home) = (self.buckets(), self.home(hash));
        let guess = Bucket(&buckets[home]).guess(hash);
        // An entry often straddles two cache lines.
        let at = guess.0.saturating_sub(1) as usize;
        self.keys.get(at).into_iter().for_each(prefetch);
        let overflows = (guess.0 == 0) & (Bucket(&buckets[home]).len() == SLOTS);
        let (next, end) =
            (buckets.get(home + 1).map(|it| &it[0]), self.keys.get(at + self.last_entry_len - 1));
        std::hint::select_unpredictable(overflows, next, end).into_iter().for_each(prefetch);
        guess
    }

    /// The key of the entry at `at`, and the range of its value.
    #[inline(always)]
    fn entry(&self, at: usize) -> (&[u8], Range<usize>) {
        let head = usize::from(u16::from_le_bytes([self.keys[at], self.keys[at + 1]]));
        let (mut from, mut len) = (at + 2, head >> VALUE_LEN_BITS);
        if len == LONG_KEY_LEN {
            len = u32::from_le_bytes(self.keys[from..].as_chunks().0[0]) as usize;
            from += 4;
        }
        let (key_end, value_len) = (from + len, head & ((1 << VALUE_LEN_BITS) - 1));
        (&self.keys[from..key_end], key_end..key_end + value_len)
    }

    /// The range of the value of the entry with this reference, if its key is `key`.
    #[inline(always)]
    fn value_at(&self, reference: u32, key: &[u8]) -> Option<Range<usize>> {
        let (stored, value) = self.entry(reference.checked_sub(1)? as usize);
        equal(stored, key).then_some(value)
    }

    /// The range of the key's value.
    #[inline(always)]
    fn find(&self, hash: u64, guess: Guess, key: &[u8]) -> Option<Range<usize>> {
        self.value_at(guess.0, key).or_else(|| self.search(hash, key))
    }

    #[inline(never)]
    fn search(&self, hash: u64, key: &[u8]) -> Option<Range<usize>> {
        let mut index = self.home(hash);
        loop {
            let bucket = Bucket(&self.buckets()[index]);
            let mut matching = bucket.matching(hash);
            while matching != 0 {
                let reference = bucket.reference(matching.trailing_zeros() as usize / 8);
                if let Some(value) = self.value_at(reference, key) {
                    return Some(value);
                }
                matching &= matching - 1;
            }
            if bucket.len() < SLOTS {
                return None;
            }
            index = self.after(index);
        }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, hash: u64, guess: Guess, key: &[u8]) -> Option<&mut [u8]> {
        self.find(hash, guess, key).map(|value| &mut self.keys[value])
    }

    /// Finds the key, or adds it with `value`. An empty map is never full.
    #[inline(always)]
    pub(crate) fn upsert(
        &mut self,
        hash: u64,
        guess: Guess,
        key: &[u8],
        value: &[u8],
    ) -> Result<Upsert<'_>> {
        match self.find(hash, guess, key) {
            Some(value) => Ok(Upsert::Found(&mut self.keys[value])),
            None => self.add(hash, key, value),
        }
    }

    fn add(&mut self, hash: u64, key: &[u8], value: &[u8]) -> Result<Upsert<'static>> {
        let head = if key.len() < LONG_KEY_LEN { 2 } else { 6 };
        let (at, end) = (self.used, self.used + head + key.len() + value.len());
        if self.count == 0 && end > self.keys.len() {
            self.keys = memory(end)?;
        }
        if self.count != 0 && (end > self.keys.len() || end + self.buckets.len() > self.budget) {
            return Ok(Upsert::Full);
        }
        if self.count >= self.buckets().len() * MAX_LOAD && !self.grow(end)? {
            return Ok(Upsert::Full);
        }
        let entry = &mut self.keys[at..end];
        let lengths = (key.len().min(LONG_KEY_LEN) << VALUE_LEN_BITS | value.len()) as u16;
        entry[..2].copy_from_slice(&lengths.to_le_bytes());
        if head == 6 {
            entry[2..6].copy_from_slice(&(key.len() as u32).to_le_bytes());
        }
        entry[head..head + key.len()].copy_from_slice(key);
        entry[head + key.len()..].copy_from_slice(value);
        self.insert(hash, at);
        (self.used, self.count, self.last_entry_len) = (end, self.count + 1, end - at);
        Ok(Upsert::Added)
    }

    #[inline]
    fn insert(&mut self, hash: u64, at: usize) {
        let mut index = self.home(hash);
        while Bucket(&self.buckets()[index]).len() == SLOTS {
            index = self.after(index);
        }
        let bucket = &mut self.buckets.as_chunks_mut::<BUCKET_BYTES>().0[index];
        let slot = Bucket(bucket).len();
        (bucket[slot], bucket[15]) = (tag(hash), slot as u8 + 1);
        bucket.as_chunks_mut().0[4 + slot] = (at as u32 + 1).to_le_bytes();
    }

    /// Rehashes into more buckets, if the budget has room for them and for the entries that will
    /// fill them. The entries are about to take `end` bytes.
    #[cold]
    fn grow(&mut self, end: usize) -> Result<bool> {
        let now = self.buckets().len();
        let useful = self.budget / (BUCKET_BYTES + self.used * MAX_LOAD / self.count);
        // Go to the final size early, so that the last rehash is not for a small gain.
        let wanted = if now * 8 > useful { useful } else { now * 4 };
        let len = wanted.min(self.budget.saturating_sub(self.touched.max(end)) / BUCKET_BYTES);
        if len < now + now / 4 {
            return Ok(false);
        }
        self.buckets = memory(len * BUCKET_BYTES)?;
        let (mut at, mut group) = (0, Vec::with_capacity(64));
        while at < self.used {
            while at < self.used && group.len() < group.capacity() {
                let (key, value) = self.entry(at);
                let hash = self.hasher.hash(key);
                self.prefetch(hash);
                group.push((hash, std::mem::replace(&mut at, value.end)));
            }
            group.drain(..).for_each(|(hash, at)| self.insert(hash, at));
        }
        Ok(true)
    }

    /// Every value, in the order in which the keys were added.
    pub(crate) fn values(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.count).scan(0, |at, _| {
            let (_, value) = self.entry(*at);
            *at = value.end;
            Some(&self.keys[value])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(map: &mut KeyMap, key: &[u8], value: &[u8]) -> bool {
        let hash = map.hasher.hash(key);
        matches!(map.upsert(hash, map.guess(hash), key, value).unwrap(), Upsert::Added)
    }

    #[test]
    fn keys_stay_apart_whatever_their_hashes_and_the_budget_holds() {
        for mask in [0, 0xff, u64::MAX << 8, u64::MAX] {
            let hasher = KeyHasher { seed: 1, mask };
            let mut map = KeyMap::new(hasher, 32 << 10, u64::MAX).unwrap();
            let key = |n: u32| (n + 1000).to_string().repeat(1 + n as usize % 3).into_bytes();
            let full = (0..).find(|n| !add(&mut map, &key(*n), &n.to_le_bytes())).unwrap();
            assert!(full > 1400 && map.used + map.buckets.len() <= 32 << 10, "{full}");
            for (n, guess) in (0..=full).flat_map(|n| [(n, Guess(0)), (n, Guess(1))]) {
                let value = map.get(hasher.hash(&key(n)), guess, &key(n));
                assert_eq!(value.as_deref(), (n < full).then_some(&n.to_le_bytes()[..]));
            }
        }
    }

    #[test]
    fn the_budget_holds_when_short_keys_follow_long_ones() {
        let mut map =
            KeyMap::new(KeyHasher { seed: 1, mask: u64::MAX }, 1 << 20, u64::MAX).unwrap();
        let mut max_bytes = 0;
        for repeats in [200, 1] {
            map.clear();
            assert!((0u32..).any(|n| !add(&mut map, &n.to_le_bytes().repeat(repeats), b"")));
            max_bytes = map.used.max(max_bytes);
            assert!(max_bytes + map.buckets.len() <= 1 << 20);
        }
    }

    #[test]
    fn an_empty_map_takes_a_key_larger_than_its_budget() {
        let (hasher, key) = (KeyHasher { seed: 1, mask: u64::MAX }, vec![1; 64 << 10]);
        let mut map = KeyMap::new(hasher, 1024, u64::MAX).unwrap();
        assert!(add(&mut map, &key, b"note") && !add(&mut map, b"next", b""));
        assert_eq!(
            map.get(hasher.hash(&key), Guess::default(), &key).as_deref(),
            Some(&b"note"[..])
        );
    }
}
