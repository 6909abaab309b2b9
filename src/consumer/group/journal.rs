//! The stored groups: one of the engine's own compacted topics, and its table in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::holds::HoldIndex;
use crate::config::TopicConfig;
use crate::env::Purpose;
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, GroupEdit, StoredGroup};
use crate::message::NewMessage;
use crate::queue::{AppendOptions, Pending};
use crate::store::Shared;
use crate::topic::Queue;

const TOPIC: &str = "groups";
/// Commits replace each other quickly, and small segments let compaction keep up cheaply.
const SEGMENT_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Journal {
    /// `None` until the first group is made.
    queue: Option<Queue>,
    /// As of all that is written, synced or not.
    pub groups: BTreeMap<Arc<str>, StoredGroup>,
    pub holds: HoldIndex,
    /// Receipts share it, so its count shows whether anyone waits for a sync.
    waiters: Arc<()>,
    last_write: Option<Pending>,
    loaded: bool,
}

/// What was written up to some moment. It is waited for outside all locks, so commits share syncs.
#[must_use = "a write is durable only once it was waited for"]
#[derive(Default)]
pub(in crate::consumer) struct Receipt {
    last_write: Option<Pending>,
    _waiter: Arc<()>,
}

impl Receipt {
    pub(in crate::consumer) fn wait(self) -> Result<()> {
        self.last_write.as_ref().map_or(Ok(()), |pending| pending.wait())
    }
}

impl Journal {
    /// Reads the table if it was never read, or if a failed sync has left memory ahead of the disk.
    /// No user can reach this queue to reopen it, so that is done here.
    pub(super) fn load(&mut self, store: &Shared) -> Result<()> {
        if self.loaded && self.queue.as_ref().is_none_or(|queue| queue.log().failure().is_none()) {
            return Ok(());
        }
        *self = Self::default();
        let Some(topic) = store.internal_topic(TOPIC)? else {
            self.loaded = true;
            return Ok(());
        };
        let queue = topic.queue(0)?;
        if !store.dir.env.read_only && queue.log().failure().is_some() {
            queue.reopen()?;
        }
        for message in topic.snapshot()?.scan() {
            let message = message?;
            let (key, value) = (message.key().unwrap_or(&[]), message.value().unwrap_or(&[]));
            let (group, edit) = GroupEdit::decode(key, value).map_err(|fault| {
                let unsupported = fault.is_unsupported();
                let kind = if unsupported { ErrorKind::Unsupported } else { ErrorKind::Damaged };
                let offset = message.offset();
                Error::new(kind, format!("the groups' record {offset} cannot be read: {fault}"))
            })?;
            self.apply(group, edit);
        }
        (self.queue, self.loaded) = (Some(queue), true);
        Ok(())
    }

    /// Makes edits to one group, whole or not at all. They are synced in the background unless
    /// someone waits for a [`receipt`](Self::receipt).
    pub(super) fn write(
        &mut self,
        store: &Shared,
        group: &str,
        edits: Vec<GroupEdit>,
    ) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        store.dir.env.check_writable()?;
        let encoded: Vec<_> = edits.iter().map(|edit| edit.encode(group)).collect();
        let messages: Vec<_> = encoded
            .iter()
            .map(|(key, value)| NewMessage::from_parts(Some(key), value.as_deref()))
            .collect();
        let options = AppendOptions { purpose: Some(Purpose::Records), ..AppendOptions::default() };
        self.last_write = Some(self.queue(store)?.submit(&messages, options)?);
        edits.into_iter().for_each(|edit| self.apply(group, edit));
        Ok(())
    }

    pub(super) fn receipt(&self) -> Receipt {
        Receipt { last_write: self.last_write.clone(), _waiter: self.waiters.clone() }
    }

    /// Whether someone is waiting for a sync of it.
    pub(super) fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    /// Makes an edit in memory alone.
    pub(super) fn apply(&mut self, name: &str, edit: GroupEdit) {
        let name = self.groups.get_key_value(name).map_or_else(|| name.into(), |it| it.0.clone());
        let group = self.groups.entry(name.clone()).or_default();
        match edit {
            GroupEdit::Meta(Some(head)) => group.meta = head,
            GroupEdit::Meta(None) => {
                group.entries().for_each(|(_, queue, old)| self.holds.remove(&name, queue, old));
                self.groups.remove(&name);
            }
            GroupEdit::Offset { topic, queue, committed } => {
                let queues = group.offsets.entry(topic.clone()).or_default();
                queues.remove(&queue).inspect(|old| self.holds.remove(&name, queue, old));
                if let Some(committed) = committed {
                    self.holds.insert(&name, queue, &committed);
                    queues.insert(queue, committed);
                } else if queues.is_empty() {
                    group.offsets.remove(&topic);
                }
            }
        }
    }

    fn queue(&mut self, store: &Shared) -> Result<&Queue> {
        let queue = match self.queue.take() {
            Some(queue) => queue,
            None => {
                // The table is only ever read whole, so no reader needs a tombstone.
                let config = TopicConfig::default()
                    .segment_bytes(SEGMENT_BYTES)
                    .delete_retention(Duration::ZERO);
                store.create_internal_topic(TOPIC, config)?.queue(0)?
            }
        };
        Ok(self.queue.insert(queue))
    }
}

/// The edit that stores a group's record for a queue.
pub(super) fn replacement(topic: &str, queue: u32, committed: CommittedOffset) -> GroupEdit {
    GroupEdit::Offset { topic: topic.into(), queue, committed: Some(committed) }
}

/// The edits that remove a group's offsets in the topics that are `doomed`.
pub(super) fn removals(group: &StoredGroup, doomed: impl Fn(&str) -> bool) -> Vec<GroupEdit> {
    let topics = group.offsets.iter().filter(|(topic, _)| doomed(topic));
    let queues = topics.flat_map(|(topic, queues)| queues.keys().map(move |queue| (topic, *queue)));
    queues
        .map(|(topic, queue)| GroupEdit::Offset { topic: topic.clone(), queue, committed: None })
        .collect()
}
