//! The keys that a watch has delivered a value for, with the offsets of those values.

use std::collections::{BTreeMap, HashMap};

use super::log_starts::LogStarts;
use super::{RemovalReason, TableEvent, table_of};
use crate::config::Routing;
use crate::message::MessageRef;

/// About what a key costs beyond its bytes.
const KEY_OVERHEAD_BYTES: usize = 96;

pub(super) struct DeliveredKeys {
    routing: Routing,
    /// Past this all keys are forgotten, and only each queue's lowest offset is kept.
    max_bytes: usize,
    /// By table and key, the value's queue and offset. `None` once they are forgotten.
    keys: Option<HashMap<(u32, Vec<u8>), QueueOffset>>,
    bytes: usize,
    /// For each queue with a delivered value, a lower bound on the offsets of those values.
    lowest: BTreeMap<u32, u64>,
}

type QueueOffset = (u32, u64);

impl DeliveredKeys {
    pub(super) fn new(routing: Routing, max_bytes: usize) -> Self {
        Self { routing, max_bytes, keys: Some(HashMap::new()), bytes: 0, lowest: BTreeMap::new() }
    }

    pub(super) fn insert(&mut self, key: &[u8], message: &MessageRef<'_>) {
        let at = (message.queue(), message.offset());
        lower_to(&mut self.lowest, at);
        let Some(keys) = &mut self.keys else { return };
        if keys.insert((table_of(self.routing, message), key.to_vec()), at).is_none() {
            self.bytes += key.len() + KEY_OVERHEAD_BYTES;
        }
        if self.bytes > self.max_bytes {
            self.keys = None;
        }
    }

    /// Removes a key, and says whether it is known to have been delivered.
    pub(super) fn remove(&mut self, key: &[u8], message: &MessageRef<'_>) -> bool {
        let Some(keys) = &mut self.keys else { return false };
        let removed = keys.remove(&(table_of(self.routing, message), key.to_vec())).is_some();
        self.bytes -= if removed { key.len() + KEY_OVERHEAD_BYTES } else { 0 };
        removed
    }

    pub(super) fn may_be_trimmed(&self, starts: &LogStarts) -> bool {
        self.lowest.iter().any(|(queue, offset)| starts.is_trimmed(*queue, *offset))
    }

    /// Removes the keys whose values are below their queue's start. `None` if they are forgotten.
    pub(super) fn remove_trimmed(&mut self, starts: &LogStarts) -> Option<Vec<TableEvent>> {
        self.remove_where(|(queue, offset)| starts.is_trimmed(queue, offset))
    }

    /// Removes the keys of dropped queues. `None` if they are forgotten, or if a new queue has
    /// taken the number, since its keys cannot be told from the old one's.
    pub(super) fn remove_dropped(
        &mut self,
        earlier: &LogStarts,
        now: &LogStarts,
    ) -> Option<Vec<TableEvent>> {
        let identities = |queue| earlier.identities.get(queue).zip(now.identities.get(queue));
        let replaced = |queue| identities(queue).is_some_and(|(was, is)| was != is);
        if self.lowest.keys().any(replaced) {
            return None;
        }
        self.remove_where(|(queue, _)| !now.identities.contains_key(&queue))
    }

    /// If `gone` holds for an offset, it must hold for all lower ones in that queue.
    fn remove_where(&mut self, gone: impl Fn(QueueOffset) -> bool) -> Option<Vec<TableEvent>> {
        if !self.lowest.iter().any(|(queue, offset)| gone((*queue, *offset))) {
            return Some(Vec::new());
        }
        let keys = self.keys.as_mut()?;
        let mut removed: Vec<_> = keys.extract_if(|_, at| gone(*at)).collect();
        self.lowest.clear();
        keys.values().for_each(|at| lower_to(&mut self.lowest, *at));
        removed.sort_unstable_by_key(|(_, at)| *at);
        let events = removed.into_iter().map(|((_, key), (queue, _))| {
            self.bytes -= key.len() + KEY_OVERHEAD_BYTES;
            TableEvent::Removed { key: key.into(), queue, reason: RemovalReason::Trimmed }
        });
        Some(events.collect())
    }
}

fn lower_to(lowest: &mut BTreeMap<u32, u64>, (queue, offset): QueueOffset) {
    lowest.entry(queue).and_modify(|lowest| *lowest = offset.min(*lowest)).or_insert(offset);
}
