//! Entries of the key index with their whole keys, in memory.

use std::cmp::Ordering;

use super::Direction;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::{Revisions, shared_len};

#[derive(Default)]
pub(super) struct Entries {
    keys: Vec<u8>,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Eight bytes of the key, by which most of a sort compares.
    head: u64,
    key_at: u32,
    key_len: u32,
    entry: KeyEntry,
}

impl Slot {
    #[inline(always)]
    fn key<'a>(&self, keys: &'a [u8]) -> &'a [u8] {
        &keys[self.key_at as usize..][..self.key_len as usize]
    }
}

/// The first bytes of a key as a number. Of two keys, the lower never has the higher number.
#[inline(always)]
pub(super) fn head(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(bytes) => u64::from_be_bytes(*bytes),
        None => key.iter().zip((0..8).rev()).map(|(byte, at)| u64::from(*byte) << (8 * at)).sum(),
    }
}

/// The order in which two messages are read, each given by its key and offset.
#[inline(always)]
pub(super) fn order(direction: Direction, a: (&[u8], u64), b: (&[u8], u64)) -> Ordering {
    direction.order(a.0.cmp(b.0)).then(b.1.cmp(&a.1))
}

impl Entries {
    pub(super) fn with_capacity(entries: usize) -> Self {
        Self { keys: Vec::with_capacity(32 * entries), slots: Vec::with_capacity(entries) }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.keys.len() + size_of_val(&*self.slots)
    }

    /// Adds an entry whose key is given in two parts.
    #[inline]
    pub(super) fn push(&mut self, [prefix, suffix]: [&[u8]; 2], entry: KeyEntry) {
        let (key_at, key_len) = (self.keys.len() as u32, (prefix.len() + suffix.len()) as u32);
        self.keys.extend_from_slice(prefix);
        self.keys.extend_from_slice(suffix);
        self.slots.push(Slot { head: 0, key_at, key_len, entry });
    }

    pub(super) fn pop(&mut self) {
        self.slots.pop();
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> (&[u8], &KeyEntry) {
        let slot = &self.slots[index];
        (slot.key(&self.keys), &slot.entry)
    }

    #[inline]
    pub(super) fn last(&self) -> Option<(&[u8], &KeyEntry)> {
        self.len().checked_sub(1).map(|last| self.get(last))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &KeyEntry)> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    pub(super) fn clear(&mut self) {
        self.keys.clear();
        self.slots.clear();
    }

    /// Puts them in [`order`], and drops those that are not among the `revisions`.
    pub(super) fn sort(&mut self, direction: Direction, revisions: Revisions) {
        let Self { keys, slots } = self;
        let Some(first) = slots.first().map(|slot| slot.key(keys)) else { return };
        let shared =
            slots.iter().fold(first.len(), |len, it| shared_len(&first[..len], it.key(keys)));
        slots.iter_mut().for_each(|slot| slot.head = head(&slot.key(keys)[shared..]));
        slots.sort_unstable_by(|a, b| {
            let whole =
                || order(direction, (a.key(keys), a.entry.offset), (b.key(keys), b.entry.offset));
            direction.order(a.head.cmp(&b.head)).then_with(whole)
        });
        if revisions == Revisions::Latest {
            slots.dedup_by(|a, b| a.head == b.head && a.key(keys) == b.key(keys));
        }
    }

    /// Keeps as many of the first ones as fit in `memory`, but at least one, and frees the keys of
    /// all that were dropped. It says whether they all fit.
    pub(super) fn truncate(&mut self, memory: usize) -> bool {
        let (mut keys, before, mut count) = (Vec::new(), self.len(), 0);
        for slot in &mut self.slots {
            let key = slot.key(&self.keys);
            if count != 0 && keys.len() + key.len() + (count + 1) * size_of::<Slot>() > memory {
                break;
            }
            (slot.key_at, count) = (keys.len() as u32, count + 1);
            keys.extend_from_slice(key);
        }
        self.slots.truncate(count);
        self.keys.clone_from(&keys);
        count == before
    }
}
