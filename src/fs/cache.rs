//! Bounds what is kept open: descriptors, mappings and loaded indexes.
//!
//! Each value lives in a [`CacheSlot`] of its owner's, so using it takes no shared lock. The cache
//! only remembers which slots are filled, and evicts by the CLOCK algorithm.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

pub(crate) struct Cache {
    limit: usize,
    ring: Mutex<ClockRing>,
}

#[derive(Default)]
struct ClockRing {
    slots: VecDeque<(Weak<dyn Evict>, usize)>,
    /// An upper bound: a slot that was dropped or emptied counts until the hand passes it.
    weight: usize,
}

trait Evict: Send + Sync {
    /// Whether the value was used since the last call.
    fn take_used(&self) -> bool;
    fn evict(&self);
}

/// A place for a value that can be loaded again.
pub(crate) struct CacheSlot<T>(Arc<SlotState<T>>);

struct SlotState<T> {
    value: RwLock<Option<T>>,
    used: AtomicBool,
}

impl<T: Send + Sync> Evict for SlotState<T> {
    fn take_used(&self) -> bool {
        self.used.swap(false, Ordering::Relaxed)
    }

    fn evict(&self) {
        let value = self.value.write().take();
        drop(value);
    }
}

impl Cache {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, ring: Mutex::default() }
    }

    fn admit(&self, slot: Weak<dyn Evict>, weight: usize) {
        let mut victims = Vec::new();
        let mut ring = self.ring.lock();
        let mut second_chances = ring.slots.len();
        while ring.weight + weight > self.limit {
            let Some((other, its_weight)) = ring.slots.pop_front() else { break };
            let alive = other.upgrade();
            if second_chances > 0 && alive.as_ref().is_some_and(|other| other.take_used()) {
                second_chances -= 1;
                ring.slots.push_back((other, its_weight));
            } else {
                ring.weight -= its_weight;
                victims.extend(alive);
            }
        }
        ring.slots.push_back((slot, weight));
        ring.weight += weight;
        // Closing and unmapping are system calls, so they wait until the lock is free.
        drop(ring);
        victims.iter().for_each(|victim| victim.evict());
    }
}

impl<T> Default for CacheSlot<T> {
    fn default() -> Self {
        Self(Arc::new(SlotState { value: RwLock::new(None), used: AtomicBool::new(false) }))
    }
}

impl<T: Clone + Send + Sync + 'static> CacheSlot<T> {
    #[inline]
    pub(crate) fn get(&self) -> Option<T> {
        self.with(T::clone)
    }

    /// Calls `read` with the value. Eviction waits meanwhile, so `read` must use no cache.
    #[inline]
    pub(crate) fn with<R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        if !self.0.used.load(Ordering::Relaxed) {
            self.0.used.store(true, Ordering::Relaxed);
        }
        self.0.value.read().as_ref().map(read)
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut T)) {
        self.0.value.write().as_mut().map(change);
    }

    /// Stores `value`, which counts for `weight` if the slot was empty.
    pub(crate) fn fill(&self, cache: &Cache, value: T, weight: usize) {
        let old = self.0.value.write().replace(value);
        if old.is_none() {
            cache.admit(Arc::downgrade(&self.0) as Weak<dyn Evict>, weight.max(1));
        }
    }

    pub(crate) fn clear(&self) {
        self.0.evict();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_empties_the_slot_that_was_not_used() {
        let cache = Cache::new(2);
        let slots: [CacheSlot<usize>; 3] = Default::default();
        slots[0].fill(&cache, 0, 1);
        slots[1].fill(&cache, 1, 1);
        slots[0].get();
        slots[2].fill(&cache, 2, 1);
        assert_eq!(slots.map(|slot| slot.get()), [Some(0), None, Some(2)]);
    }
}
