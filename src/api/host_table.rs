//! A table that the host keeps for itself.

use std::time::Duration;

use super::{Queue, Store, Topic};
use crate::config::{Properties, TopicConfig};
use crate::error::{ErrorKind, Result};
use crate::fs::Purpose;
use crate::log::AppendOptions;
use crate::message::{Message, NewMessage};
use crate::store;
use crate::topic::catalog::{self, none_if_not_found};

/// Keeps the host's names apart from those of the engine's own internal topics.
const PREFIX: &str = "host.";
const ERASE_WITHIN: Duration = Duration::from_secs(3600);

/// A small table of the host's own, such as its users, which is read whole.
///
/// It is checked, backed up and repaired with the store, as the topic `internal/host.NAME`, but
/// no call that lists or opens topics reaches it. A value that was replaced or deleted is erased
/// from the files within an hour of background work.
///
/// ```
#[doc = example_setup!(store)]
/// let quotas = store.host_table("quotas")?;
/// quotas.write(&[NewMessage::new("alice", "10MB"), NewMessage::new("bob", "5MB")])?;
/// quotas.write(&[NewMessage::tombstone("bob")])?;
/// assert_eq!(quotas.rows()?.len(), 1);
/// assert!(store.topic_names()?.is_empty());
/// quotas.delete()?;
/// assert!(quotas.rows()?.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct HostTable {
    store: Store,
    name: String,
}

impl HostTable {
    pub(super) fn new(store: Store, name: &str) -> Result<Self> {
        let name = format!("{PREFIX}{name}");
        catalog::check_name(&name).map(|()| Self { store, name })
    }

    /// The latest message of each key that is not deleted, in no order.
    pub fn rows(&self) -> Result<Vec<Message>> {
        self.open()?.map_or(Ok(Vec::new()), |topic| topic.snapshot()?.scan().collect())
    }

    /// Stores all of the messages or none, and returns once they are on disk.
    pub fn write(&self, messages: &[NewMessage<'_>]) -> Result<()> {
        self.append(|queue| queue.append_batch(messages).map(drop))
    }

    /// [`write`](Self::write) for rows without which the host could make no room, such as the record
    /// that a topic is to be deleted. As a group's commit, it may take all of the disk that is free.
    pub fn write_essential(&self, messages: &[NewMessage<'_>]) -> Result<()> {
        let options = AppendOptions { purpose: Some(Purpose::Records), ..AppendOptions::default() };
        self.append(|queue| queue.submit(messages, options.defer_sync())?.wait())
    }

    fn append(&self, append: impl Fn(&Queue) -> Result<()>) -> Result<()> {
        let topic = self.open()?.map_or_else(|| self.create(), Ok)?;
        let queue = topic.queue(0)?;
        match append(&queue) {
            // The host has no handle with which to recover from an earlier failure.
            Err(error) if error.kind() == ErrorKind::QueueFailed => {
                queue.reopen().and_then(|_| append(&queue))
            }
            appended => appended,
        }
    }

    /// Drops the table with all of its rows, durably, even if it is damaged. The next write makes it
    /// anew.
    pub fn delete(&self) -> Result<()> {
        let inner = self.store.inner();
        none_if_not_found(store::delete_topic(inner, &inner.internal, &self.name, None)).map(drop)
    }

    fn open(&self) -> Result<Option<Topic>> {
        let found = none_if_not_found(self.store.inner().internal.get(&self.name))?;
        Ok(found.map(|topic| self.store.handle(topic)))
    }

    fn create(&self) -> Result<Topic> {
        let inner = self.store.inner();
        let config = TopicConfig::default()
            .segment_bytes(4 << 20)
            .delete_retention(Duration::ZERO)
            .max_compaction_lag(Some(ERASE_WITHIN));
        inner.dir.env.check_writable()?;
        inner.internal.make_directory(&inner.dir)?;
        match inner.internal.create(&self.name, config, Properties::new()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                inner.internal.get(&self.name)
            }
            created => created,
        }
        .map(|topic| self.store.handle(topic))
    }
}
