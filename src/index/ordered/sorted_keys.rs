//! A memtable's keys in order: a B+tree that leads from each key to its entries, newest first.
//!
//! A node holds the first bytes of its keys, so a search seldom leaves it. A general map would
//! allocate for each key, and could not say how much memory it takes.

use std::cmp::Ordering;
use std::ops::Bound;

use super::Direction;
use super::entries::head;
use crate::disk::Address;
use crate::index::entry_table::NO_ENTRY;

const NODE_SLOTS: usize = 32;
const NO_NODE: u32 = u32::MAX;

type Head = [u64; 3];

#[derive(Clone, Copy)]
struct Slot {
    head: Head,
    /// Where the key is in the bytes, after its length.
    key_at: u32,
    /// In a leaf, the key's newest entry. Above, the node whose lowest key this is; but the first
    /// node of a level takes all lower keys too.
    target: u32,
}

struct Node {
    slots: Vec<Slot>,
    /// The nodes before and after it on its level.
    neighbours: [u32; 2],
}

#[derive(Default)]
pub(in crate::index) struct SortedKeys {
    bytes: Vec<u8>,
    nodes: Vec<Node>,
    root: u32,
    /// The number of levels above the leaves.
    height: u32,
    /// For each entry of the memtable, the one before it with the same key.
    older: Vec<u32>,
}

#[inline(always)]
fn head_of(key: &[u8]) -> Head {
    [0, 8, 16].map(|at| head(key.get(at..).unwrap_or_default()))
}

/// A large list grows by little, since all that it takes counts against the store's budget.
#[inline]
fn reserve<T>(list: &mut Vec<T>, more: usize) {
    if list.capacity() - list.len() < more {
        list.reserve_exact(more.max(list.len() / 4).max(16));
    }
}

impl SortedKeys {
    #[inline]
    pub(in crate::index) fn memory(&self) -> u64 {
        let slots = match &self.nodes[..] {
            [only] => only.slots.capacity(),
            nodes => nodes.len() * NODE_SLOTS,
        };
        let nodes = self.nodes.capacity() * size_of::<Node>() + slots * size_of::<Slot>();
        (self.bytes.capacity() + 4 * self.older.capacity() + nodes) as u64
    }

    /// Whether its 32-bit positions have room for the keys of any further batch.
    pub(in crate::index) fn has_room(&self) -> bool {
        self.bytes.len() < 2 << 30
    }

    #[inline]
    fn key(&self, slot: &Slot) -> &[u8] {
        let from = &self.bytes[slot.key_at as usize..];
        &from[4..][..u32::from_le_bytes(from.as_chunks().0[0]) as usize]
    }

    /// The place of a key among a node's slots, as from a binary search.
    #[inline(always)]
    fn search(&self, node: u32, head: &Head, key: &[u8]) -> Result<usize, usize> {
        let slots = &self.nodes[node as usize].slots;
        Address::of(&**slots).prefetch(size_of_val(&**slots));
        let wide = |head: &Head| (u128::from(head[0]) << 64 | u128::from(head[1]), head[2]);
        let (high, low) = wide(head);
        let first = slots.partition_point(|slot| {
            let (its_high, its_low) = wide(&slot.head);
            (its_high < high) | ((its_high == high) & (its_low < low))
        });
        let ties = slots[first..].iter().take_while(|slot| slot.head == *head).count();
        let found = slots[first..first + ties].binary_search_by(|slot| self.key(slot).cmp(key));
        found.map(|at| first + at).map_err(|at| first + at)
    }

    /// The slot of an inner node under which a key belongs.
    #[inline(always)]
    fn child(&self, node: u32, head: &Head, key: &[u8]) -> usize {
        self.search(node, head, key).unwrap_or_else(|at| at.saturating_sub(1))
    }

    /// Adds the key of the memtable's next entry.
    #[inline]
    pub(in crate::index) fn push(&mut self, key: &[u8]) {
        if self.nodes.is_empty() {
            self.nodes.push(Node { slots: Vec::new(), neighbours: [NO_NODE; 2] });
        }
        if self.nodes[self.root as usize].slots.len() == NODE_SLOTS {
            self.add_level();
        }
        let (head, entry, mut node) = (head_of(key), self.older.len() as u32, self.root);
        for _ in 0..self.height {
            let mut at = self.child(node, &head, key);
            let child = |keys: &Self, at: usize| keys.nodes[node as usize].slots[at].target;
            // Splitting on the way down leaves room for the slot that a split below would add.
            if self.nodes[child(self, at) as usize].slots.len() == NODE_SLOTS {
                self.split_child(node, at);
                at = self.child(node, &head, key);
            }
            node = child(self, at);
        }
        reserve(&mut self.older, 1);
        match self.search(node, &head, key) {
            Ok(at) => {
                let newest = &mut self.nodes[node as usize].slots[at].target;
                self.older.push(std::mem::replace(newest, entry));
            }
            Err(at) => {
                let slot = Slot { head, key_at: self.add_key(key), target: entry };
                self.nodes[node as usize].slots.insert(at, slot);
                self.older.push(NO_ENTRY);
            }
        }
    }

    #[inline]
    fn add_key(&mut self, key: &[u8]) -> u32 {
        let at = self.bytes.len() as u32;
        reserve(&mut self.bytes, 4 + key.len());
        self.bytes.extend_from_slice(&(key.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(key);
        at
    }

    fn add_node(&mut self, slots: &[Slot], neighbours: [u32; 2]) -> u32 {
        let mut node = Node { slots: Vec::with_capacity(NODE_SLOTS), neighbours };
        node.slots.extend_from_slice(slots);
        reserve(&mut self.nodes, 1);
        self.nodes.push(node);
        self.nodes.len() as u32 - 1
    }

    /// Puts a new root above the old one. Its slot has the empty key, below which there is none.
    #[cold]
    fn add_level(&mut self) {
        let slot = Slot { head: head_of(&[]), key_at: self.add_key(&[]), target: self.root };
        (self.root, self.height) = (self.add_node(&[slot], [NO_NODE; 2]), self.height + 1);
    }

    #[cold]
    fn split_child(&mut self, parent: u32, at: usize) {
        let left = self.nodes[parent as usize].slots[at].target;
        let Node { slots, neighbours: [_, next] } = &mut self.nodes[left as usize];
        let (upper, next) = (slots.split_off(NODE_SLOTS / 2), *next);
        let right = self.add_node(&upper, [left, next]);
        self.nodes[left as usize].neighbours[1] = right;
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.neighbours[0] = right;
        }
        self.nodes[parent as usize].slots.insert(at + 1, Slot { target: right, ..upper[0] });
    }

    /// The entry before this one with the same key, or [`NO_ENTRY`].
    #[inline]
    pub(super) fn older(&self, entry: u32) -> u32 {
        self.older[entry as usize]
    }

    /// The keys from `start` on in one direction, each with its newest entry.
    pub(super) fn iter(
        &self,
        start: Bound<&[u8]>,
        direction: Direction,
    ) -> impl Iterator<Item = (&[u8], u32)> {
        let is_forward = direction == Direction::Forward;
        let first = (!self.nodes.is_empty()).then(|| self.seek(start, direction));
        let next = move |(node, _): &(u32, usize)| {
            let next = self.nodes[*node as usize].neighbours[usize::from(is_forward)];
            let len = self.nodes.get(next as usize)?.slots.len();
            Some((next, if is_forward { 0 } else { len }))
        };
        std::iter::successors(first, next).flat_map(move |(node, at)| {
            let (before, after) = self.nodes[node as usize].slots.split_at(at);
            let mut slots = if is_forward { after } else { before }.iter();
            let next = move || if is_forward { slots.next() } else { slots.next_back() };
            std::iter::from_fn(next).map(|slot| (self.key(slot), slot.target))
        })
    }

    /// The leaf, and the place between two of its slots, at which a read begins.
    fn seek(&self, start: Bound<&[u8]>, direction: Direction) -> (u32, usize) {
        let key = match (start, direction) {
            (Bound::Included(key) | Bound::Excluded(key), _) => Some((head_of(key), key)),
            (Bound::Unbounded, Direction::Forward) => Some((head_of(&[]), &[][..])),
            (Bound::Unbounded, Direction::Reverse) => None,
        };
        let slots = |node: u32| &self.nodes[node as usize].slots;
        let leaf = (0..self.height).fold(self.root, |node, _| {
            let at = key.map_or(slots(node).len() - 1, |(head, key)| self.child(node, &head, key));
            slots(node)[at].target
        });
        let side =
            if matches!(start, Bound::Excluded(_)) { Ordering::Less } else { Ordering::Greater };
        let at = match key.map(|(head, key)| self.search(leaf, &head, key)) {
            None => slots(leaf).len(),
            Some(Ok(at)) => at + usize::from(direction.order(side).is_lt()),
            Some(Err(at)) => at,
        };
        (leaf, at)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn keys_come_in_order_from_any_bound_with_all_their_entries() {
        let (mut keys, mut random) = (SortedKeys::default(), fastrand::Rng::with_seed(1));
        // Few letters, zero among them, make keys that tie in their heads or are prefixes.
        let mut key = move || {
            let shared = vec![7; [0, 20, 30][random.usize(..3)]];
            let rest: Vec<_> =
                (0..random.usize(..9)).map(|_| [0, 1, 255][random.usize(..3)]).collect();
            [shared, rest].concat()
        };
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        for entry in 0..9000 {
            let key = key();
            keys.push(&key);
            expected.entry(key).or_default().insert(0, entry);
        }
        assert!(keys.height >= 2);
        let read = |start: Bound<&[u8]>, direction| {
            let older = |it: &u32| Some(keys.older(*it)).filter(|it| *it != NO_ENTRY);
            let chain =
                move |newest| std::iter::successors(Some(newest), older).collect::<Vec<_>>();
            let found = keys.iter(start, direction).map(|(key, it)| (key.to_vec(), chain(it)));
            found.collect::<Vec<_>>()
        };
        let owned = |(key, entries): (&Vec<u8>, &Vec<u32>)| (key.clone(), entries.clone());
        for key in (0..20).map(|_| key()) {
            for start in [Bound::Included(&key[..]), Bound::Excluded(&key[..]), Bound::Unbounded] {
                let after = expected.range::<[u8], _>((start, Bound::Unbounded));
                assert!(after.map(owned).eq(read(start, Direction::Forward)));
                let before = expected.range::<[u8], _>((Bound::Unbounded, start));
                assert!(before.rev().map(owned).eq(read(start, Direction::Reverse)));
            }
        }
    }
}
