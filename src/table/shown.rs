//! The keys that a watcher has a value for, and where those values lie.

use std::collections::{BTreeMap, HashMap};

use super::origins::Origins;
use super::{TableEvent, table_of};
use crate::config::Routing;
use crate::message::MessageRef;

/// The most that [`Memory::Bounded`] spends on keys, and about what each costs beyond its bytes.
const BUDGET: usize = 8 << 20;
const OVERHEAD: usize = 96;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    EveryKey,
    /// Past the budget all keys are forgotten, and only each queue's lowest offset is known.
    Bounded,
}

pub(super) struct Shown {
    routing: Routing,
    memory: Memory,
    /// By table and key, the value's queue and offset. `None` once they are forgotten.
    keys: Option<HashMap<(u32, Vec<u8>), Place>>,
    bytes: usize,
    /// For each queue with a shown value, an offset that none lies below.
    lowest: BTreeMap<u32, u64>,
}

type Place = (u32, u64);

impl Shown {
    pub(super) fn new(routing: Routing, memory: Memory) -> Self {
        Self { routing, memory, keys: Some(HashMap::new()), bytes: 0, lowest: BTreeMap::new() }
    }

    pub(super) fn insert(&mut self, key: &[u8], message: &MessageRef<'_>) {
        let place = (message.queue(), message.offset());
        lower(&mut self.lowest, place);
        let Some(keys) = &mut self.keys else { return };
        if keys.insert((table_of(self.routing, message), key.to_vec()), place).is_none() {
            self.bytes += key.len() + OVERHEAD;
        }
        if self.memory == Memory::Bounded && self.bytes > BUDGET {
            self.keys = None;
        }
    }

    /// Takes out the key of `message`, and says whether it was known to be shown.
    pub(super) fn remove(&mut self, key: &[u8], message: &MessageRef<'_>) -> bool {
        let Some(keys) = &mut self.keys else { return false };
        let removed = keys.remove(&(table_of(self.routing, message), key.to_vec())).is_some();
        self.bytes -= if removed { key.len() + OVERHEAD } else { 0 };
        removed
    }

    pub(super) fn may_be_passed(&self, origins: &Origins) -> bool {
        self.lowest.iter().any(|(queue, offset)| origins.has_passed(*queue, *offset))
    }

    /// Takes out the keys whose values lie below their queue's start. `None` if it cannot name them.
    pub(super) fn remove_passed(&mut self, origins: &Origins) -> Option<Vec<TableEvent>> {
        self.remove_where(|(queue, offset)| origins.has_passed(queue, offset))
    }

    /// The same for the keys of dropped queues. Those of a queue whose number another has taken
    /// cannot be told from that one's.
    pub(super) fn remove_dropped(
        &mut self,
        earlier: &Origins,
        now: &Origins,
    ) -> Option<Vec<TableEvent>> {
        let replaced = |queue: &u32| {
            earlier.identity(*queue).zip(now.identity(*queue)).is_some_and(|(was, is)| was != is)
        };
        if self.lowest.keys().any(replaced) {
            return None;
        }
        self.remove_where(|(queue, _)| now.identity(queue).is_none())
    }

    /// If `gone` holds of a place, it must hold of all lower ones in its queue.
    fn remove_where(&mut self, gone: impl Fn(Place) -> bool) -> Option<Vec<TableEvent>> {
        if !self.lowest.iter().any(|(queue, offset)| gone((*queue, *offset))) {
            return Some(Vec::new());
        }
        let keys = self.keys.as_mut()?;
        let mut removed: Vec<_> = keys.extract_if(|_, place| gone(*place)).collect();
        self.lowest.clear();
        keys.values().for_each(|place| lower(&mut self.lowest, *place));
        self.bytes -= removed.iter().map(|((_, key), _)| key.len() + OVERHEAD).sum::<usize>();
        removed.sort_unstable_by_key(|(_, place)| *place);
        let event = |((_, key), (queue, _)): ((u32, Vec<u8>), Place)| TableEvent::Removed {
            key: key.into(),
            queue,
        };
        Some(removed.into_iter().map(event).collect())
    }
}

fn lower(lowest: &mut BTreeMap<u32, u64>, (queue, offset): Place) {
    lowest.entry(queue).and_modify(|lowest| *lowest = offset.min(*lowest)).or_insert(offset);
}
