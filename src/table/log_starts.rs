//! The start offsets of a topic's queues. Retention, a trim and dropping a queue remove keys
//! without a tombstone, which shows only here.

use std::collections::BTreeMap;

use crate::api::Topic;
use crate::error::Result;

#[derive(Default)]
pub(super) struct LogStarts {
    /// The topic's change count, read before the offsets were.
    pub version: u64,
    queues: BTreeMap<u32, LogStart>,
}

#[derive(PartialEq, Eq)]
struct LogStart {
    identity: u64,
    start: u64,
}

impl LogStarts {
    pub(super) fn of(topic: &Topic) -> Result<Self> {
        let (version, queues) = (topic.inner.changes(), topic.queues()?);
        let starts = queues.iter().map(|queue| queue.log()).map(|log| {
            (
                log.number,
                LogStart { identity: log.identity, start: log.current().horizons.log_start },
            )
        });
        Ok(Self { version, queues: starts.collect() })
    }

    pub(super) fn is_current(&self, topic: &Topic) -> bool {
        self.version == topic.inner.changes()
    }

    /// Distinguishes a queue from a dropped one that had the same number.
    pub(super) fn identity(&self, queue: u32) -> Option<u64> {
        self.queues.get(&queue).map(|entry| entry.identity)
    }

    pub(super) fn has_all_queues_of(&self, earlier: &Self) -> bool {
        earlier.queues.keys().all(|queue| self.identity(*queue) == earlier.identity(*queue))
    }

    pub(super) fn has_starts_of(&self, other: &Self) -> bool {
        self.queues == other.queues
    }

    pub(super) fn is_trimmed(&self, queue: u32, offset: u64) -> bool {
        self.queues.get(&queue).is_some_and(|entry| offset < entry.start)
    }
}
