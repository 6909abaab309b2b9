//! The keys that a watch has delivered a value for, with the offsets of those values.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::log_starts::LogStarts;
use super::{RemovalReason, TableEvent, table_of};
use crate::config::Routing;

/// About what a key costs beyond its bytes.
const KEY_OVERHEAD_BYTES: usize = 96;

/// By queue, a lower bound on the offsets of some values.
pub(super) type LowestOffsets = BTreeMap<u32, u64>;

type QueueOffset = (u32, u64);

pub(super) struct DeliveredKeys {
    routing: Routing,
    /// Past this all keys are forgotten, and only each queue's lowest offset is kept.
    max_bytes: usize,
    /// By table and key, the value's queue and offset. `None` once they are forgotten.
    keys: Option<HashMap<(u32, Vec<u8>), QueueOffset>>,
    /// The values of `keys`.
    offsets: BTreeSet<QueueOffset>,
    bytes: usize,
    /// Of the values whose keys are forgotten, or were delivered before the watch resumed.
    unnamed: LowestOffsets,
}

impl DeliveredKeys {
    pub(super) fn new(routing: Routing, max_bytes: usize) -> Self {
        let (offsets, unnamed) = Default::default();
        Self { routing, max_bytes, keys: Some(HashMap::new()), offsets, bytes: 0, unnamed }
    }

    pub(super) fn insert(&mut self, key: &[u8], at: QueueOffset) {
        let table = table_of(self.routing, at.0);
        let Some(keys) = &mut self.keys else { return lower_to(&mut self.unnamed, at) };
        match keys.insert((table, key.to_vec()), at) {
            Some(earlier) => _ = self.offsets.remove(&earlier),
            None => self.bytes += key.len() + KEY_OVERHEAD_BYTES,
        }
        self.offsets.insert(at);
        if self.bytes > self.max_bytes {
            (self.unnamed, self.keys, self.offsets) = (self.lowest(), None, BTreeSet::new());
        }
    }

    /// Takes in the values that were delivered before the watch resumed.
    pub(super) fn insert_unnamed(&mut self, lowest: &LowestOffsets) {
        lowest.iter().for_each(|(queue, offset)| lower_to(&mut self.unnamed, (*queue, *offset)));
    }

    /// Takes note that each of those has since been inserted, replaced or removed.
    pub(super) fn clear_unnamed(&mut self) {
        if !self.is_forgotten() {
            self.unnamed.clear();
        }
    }

    pub(super) fn is_forgotten(&self) -> bool {
        self.keys.is_none()
    }

    /// Removes a key, and says whether it may have been delivered.
    pub(super) fn remove(&mut self, key: &[u8], queue: u32) -> bool {
        let table = table_of(self.routing, queue);
        if let Some(at) = self.keys.as_mut().and_then(|keys| keys.remove(&(table, key.to_vec()))) {
            self.offsets.remove(&at);
            self.bytes -= key.len() + KEY_OVERHEAD_BYTES;
            return true;
        }
        match self.routing {
            Routing::Manual => self.unnamed.contains_key(&queue),
            _ => !self.unnamed.is_empty(),
        }
    }

    /// For each queue with a delivered value, a lower bound on the offsets of those values.
    pub(super) fn lowest(&self) -> LowestOffsets {
        let next_queue = |at: &&QueueOffset| self.offsets.range((at.0.checked_add(1)?, 0)..).next();
        let mut lowest = self.unnamed.clone();
        std::iter::successors(self.offsets.first(), next_queue)
            .for_each(|at| lower_to(&mut lowest, *at));
        lowest
    }

    pub(super) fn may_be_trimmed(&self, starts: &LogStarts) -> bool {
        self.lowest().iter().any(|(queue, offset)| starts.is_trimmed(*queue, *offset))
    }

    /// Removes the keys whose values are below their queue's start. `None` if one has no name.
    pub(super) fn remove_trimmed(&mut self, starts: &LogStarts) -> Option<Vec<TableEvent>> {
        self.remove_where(|(queue, offset)| starts.is_trimmed(queue, offset))
    }

    /// Removes the keys of dropped queues. `None` if one has no name, or if a new queue has taken
    /// the number, since its keys cannot be told from the old one's.
    pub(super) fn remove_dropped(
        &mut self,
        earlier: &LogStarts,
        now: &LogStarts,
    ) -> Option<Vec<TableEvent>> {
        let identities = |queue| earlier.identities.get(queue).zip(now.identities.get(queue));
        let replaced = |queue| identities(queue).is_some_and(|(was, is)| was != is);
        if self.lowest().keys().any(replaced) {
            return None;
        }
        self.remove_where(|(queue, _)| !now.identities.contains_key(&queue))
    }

    /// Whether a value whose key has no name may be `gone`.
    pub(super) fn has_unnamed(&self, gone: impl Fn(QueueOffset) -> bool) -> bool {
        self.unnamed.iter().any(|(queue, offset)| gone((*queue, *offset)))
    }

    /// If `gone` holds for an offset, it must hold for all lower ones in that queue.
    pub(super) fn remove_where(
        &mut self,
        gone: impl Fn(QueueOffset) -> bool,
    ) -> Option<Vec<TableEvent>> {
        if self.has_unnamed(&gone) {
            return None;
        }
        if !self.lowest().into_iter().any(&gone) {
            return Some(Vec::new());
        }
        let mut removed: Vec<_> = self.keys.as_mut()?.extract_if(|_, at| gone(*at)).collect();
        removed.sort_unstable_by_key(|(_, at)| *at);
        let events = removed.into_iter().map(|((_, key), at)| {
            self.offsets.remove(&at);
            self.bytes -= key.len() + KEY_OVERHEAD_BYTES;
            TableEvent::Removed { key: key.into(), queue: at.0, reason: RemovalReason::Trimmed }
        });
        Some(events.collect())
    }
}

pub(super) fn lower_to(lowest: &mut LowestOffsets, (queue, offset): QueueOffset) {
    lowest.entry(queue).and_modify(|lowest| *lowest = offset.min(*lowest)).or_insert(offset);
}
