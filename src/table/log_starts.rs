//! The start offsets of a topic's queues. Retention, a trim and dropping a queue remove keys
//! without a tombstone, which shows only here.

use std::collections::BTreeMap;

use crate::api::Topic;
use crate::error::Result;
use crate::message::MessageRef;
use crate::topic::QueueSet;

#[derive(Clone, Default)]
pub(super) struct LogStarts {
    /// The topic's change count, read before the offsets were.
    pub version: u64,
    /// Distinguishes each queue from a dropped one that had the same number.
    pub identities: BTreeMap<u32, u64>,
    pub offsets: BTreeMap<u32, u64>,
    /// Any other queue counts as dropped.
    pub covered: QueueSet,
}

impl LogStarts {
    pub(super) fn of(topic: &Topic, covered: &QueueSet) -> Result<Self> {
        let (version, queues) = (topic.inner.changes(), topic.queues()?);
        let logs = || queues.iter().map(|it| it.log()).filter(|it| covered.contains(it.number));
        let identities = logs().map(|log| (log.number, log.queue_id)).collect();
        let offsets = logs().map(|log| (log.number, log.current().watermarks.log_start)).collect();
        Ok(Self { version, identities, offsets, covered: covered.clone() })
    }

    pub(super) fn has_all_queues_of(&self, earlier: &Self) -> bool {
        earlier.identities.iter().all(|(queue, it)| self.identities.get(queue) == Some(it))
    }

    /// Whether a message that was there as of `earlier` is trimmed, or its queue dropped.
    pub(super) fn has_lost(&self, earlier: &Self, message: MessageRef<'_>) -> bool {
        let queue = message.queue();
        self.is_trimmed(queue, message.offset())
            || self.identities.get(&queue) != earlier.identities.get(&queue)
    }

    pub(super) fn is_trimmed(&self, queue: u32, offset: u64) -> bool {
        self.offsets.get(&queue).is_some_and(|start| offset < *start)
    }
}
