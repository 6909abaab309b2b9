//! The keys that a watch has delivered a value for, with the offsets of those values.

use std::collections::{BTreeMap, HashMap};

use super::log_starts::LogStarts;
use super::{TableEvent, table_of};
use crate::config::Routing;
use crate::message::MessageRef;

/// The memory limit of [`KeyTracking::Bounded`], and about what a key costs beyond its bytes.
const MAX_KEY_BYTES: usize = 8 << 20;
const KEY_OVERHEAD_BYTES: usize = 96;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyTracking {
    EveryKey,
    /// Past the limit all keys are forgotten, and only each queue's lowest offset is kept.
    Bounded,
}

pub(super) struct DeliveredKeys {
    routing: Routing,
    tracking: KeyTracking,
    /// By table and key, the value's queue and offset. `None` once they are forgotten.
    keys: Option<HashMap<(u32, Vec<u8>), QueueOffset>>,
    bytes: usize,
    /// For each queue with a delivered value, a lower bound on the offsets of those values.
    lowest: BTreeMap<u32, u64>,
}

type QueueOffset = (u32, u64);

impl DeliveredKeys {
    pub(super) fn new(routing: Routing, tracking: KeyTracking) -> Self {
        Self { routing, tracking, keys: Some(HashMap::new()), bytes: 0, lowest: BTreeMap::new() }
    }

    pub(super) fn insert(&mut self, key: &[u8], message: &MessageRef<'_>) {
        let at = (message.queue(), message.offset());
        lower_to(&mut self.lowest, at);
        let Some(keys) = &mut self.keys else { return };
        if keys.insert((table_of(self.routing, message), key.to_vec()), at).is_none() {
            self.bytes += key.len() + KEY_OVERHEAD_BYTES;
        }
        if self.tracking == KeyTracking::Bounded && self.bytes > MAX_KEY_BYTES {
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
        let replaced = |queue: &u32| {
            earlier.identity(*queue).zip(now.identity(*queue)).is_some_and(|(was, is)| was != is)
        };
        if self.lowest.keys().any(replaced) {
            return None;
        }
        self.remove_where(|(queue, _)| now.identity(queue).is_none())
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
        self.bytes -=
            removed.iter().map(|((_, key), _)| key.len() + KEY_OVERHEAD_BYTES).sum::<usize>();
        removed.sort_unstable_by_key(|(_, at)| *at);
        let event = |((_, key), (queue, _)): ((u32, Vec<u8>), QueueOffset)| TableEvent::Removed {
            key: key.into(),
            queue,
        };
        Some(removed.into_iter().map(event).collect())
    }
}

fn lower_to(lowest: &mut BTreeMap<u32, u64>, (queue, offset): QueueOffset) {
    lowest.entry(queue).and_modify(|lowest| *lowest = offset.min(*lowest)).or_insert(offset);
}
