//! The handle on some of a topic's queues.

use std::sync::Arc;

use super::{Scan, Snapshot, SortedScan, Topic};
use crate::error::{Error, Result};
use crate::topic::{QueueSet, SnapshotInner};

/// The part of a topic's table that is in some of its queues, for a host that has replicas of only
/// those. No read of it touches another queue.
///
/// Queues that splits and merges have related must be selected together, or else reading fails
/// with [`InvalidInput`](crate::ErrorKind::InvalidInput).
///
/// ```
#[doc = example_setup!(store)]
/// let prices = store.create_topic("prices", TopicConfig::default().queues(4))?;
/// let queue = prices.put("AAPL", "190.1")?.queue;
/// assert_eq!(prices.select([queue]).scan()?.count(), 1);
/// assert_eq!(prices.select([queue ^ 1]).sorted()?.count(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Selection {
    pub(crate) topic: Topic,
    pub(crate) queues: QueueSet,
}

impl Topic {
    /// Selects the queues with these numbers. A number that no queue has selects nothing.
    pub fn select(&self, queues: impl IntoIterator<Item = u32>) -> Selection {
        let queues = QueueSet::Only(Arc::new(queues.into_iter().collect()));
        Selection { topic: self.clone(), queues }
    }

    /// The number of the queue in whose files an error has found [damage](Error::damage).
    pub fn damaged_queue(&self, error: &Error) -> Option<u32> {
        let (file, layout) = (&error.damage()?.file, self.inner.last_layout());
        layout.logs.iter().find(|log| file.starts_with(&log.dir.path)).map(|log| log.number)
    }
}

impl Selection {
    /// [`Snapshot::scan`] of these queues as they are now.
    pub fn scan(&self) -> Result<Scan> {
        Ok(self.snapshot()?.scan())
    }

    /// [`Snapshot::sorted`] of these queues as they are now.
    pub fn sorted(&self) -> Result<SortedScan> {
        Ok(self.snapshot()?.sorted())
    }

    /// It is private, since most of a snapshot's methods need every queue.
    fn snapshot(&self) -> Result<Snapshot> {
        let inner = SnapshotInner::take_of(&self.topic.inner, &self.queues)?;
        Ok(Snapshot { inner, topic: self.topic.clone() })
    }
}
