//! Where a topic's queues start, which shows what has gone with no tombstone.

use std::collections::BTreeMap;

use crate::api::Topic;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Origins {
    /// The topic's count of changes, as it was no later than this.
    pub version: u64,
    queues: BTreeMap<u32, Origin>,
}

#[derive(PartialEq, Eq)]
struct Origin {
    identity: u64,
    start: u64,
}

impl Origins {
    pub(super) fn of(topic: &Topic) -> Result<Self> {
        let (version, queues) = (topic.inner.changes(), topic.queues()?);
        let origins = queues.iter().map(|queue| queue.log()).map(|log| {
            (log.number, Origin { identity: log.identity, start: log.current().horizons.log_start })
        });
        Ok(Self { version, queues: origins.collect() })
    }

    pub(super) fn is_current(&self, topic: &Topic) -> bool {
        self.version == topic.inner.changes()
    }

    /// What tells a queue from another that had its number.
    pub(super) fn identity(&self, queue: u32) -> Option<u64> {
        self.queues.get(&queue).map(|origin| origin.identity)
    }

    pub(super) fn has_all_queues_of(&self, earlier: &Self) -> bool {
        earlier.queues.keys().all(|queue| self.identity(*queue) == earlier.identity(*queue))
    }

    pub(super) fn has_starts_of(&self, other: &Self) -> bool {
        self.queues == other.queues
    }

    pub(super) fn has_passed(&self, queue: u32, offset: u64) -> bool {
        self.queues.get(&queue).is_some_and(|origin| offset < origin.start)
    }
}
