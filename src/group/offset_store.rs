//! The durable half of the groups: an internal compacted topic, like Kafka's `__consumer_offsets`,
//! and a copy of its table in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::holds::HoldIndex;
use super::registry::schedule_soon;
use crate::config::{Properties, TopicConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, GroupEdit, StoredGroup};
use crate::fs::{Env, Purpose};
use crate::log::{AppendOptions, Pending};
use crate::message::NewMessage;
use crate::queue::QueueInner;
use crate::runtime::Subject;
use crate::sync::rank;
use crate::topic::catalog::none_if_not_found;
use crate::topic::{AppendMode, Catalog, SnapshotInner, TableScanner, TopicInner};

const TOPIC: &str = "groups";
/// Commits supersede each other quickly, and small segments keep their compaction cheap.
const SEGMENT_BYTES: u64 = 4 << 20;

pub(super) struct OffsetStore {
    env: Arc<Env>,
    internal: Arc<Catalog>,
    loaded: bool,
    /// The offsets topic and its only queue. `None` until the first group is created.
    queue: Option<(Arc<TopicInner>, Arc<QueueInner>)>,
    /// Reflects everything that was written, synced or not.
    pub groups: BTreeMap<Arc<str>, StoredGroup>,
    pub holds: HoldIndex,
    last_write: Option<Pending>,
    /// Each [`PendingSync`] has a clone, so the reference count tells whether anyone is waiting.
    sync_waiters: Arc<()>,
}

/// The writes up to some moment. Callers wait outside all locks, so that commits share syncs.
#[must_use = "a write is durable only once it was waited for"]
pub(crate) struct PendingSync {
    last_write: Option<Pending>,
    _waiter: Arc<()>,
}

impl PendingSync {
    pub(crate) fn wait(self) -> Result<()> {
        self.last_write.as_ref().map_or(Ok(()), Pending::wait)
    }
}

impl OffsetStore {
    pub(super) fn new(env: &Arc<Env>, internal: &Arc<Catalog>) -> Self {
        Self {
            env: env.clone(),
            internal: internal.clone(),
            loaded: false,
            queue: None,
            groups: BTreeMap::new(),
            holds: HoldIndex::default(),
            last_write: None,
            sync_waiters: Arc::default(),
        }
    }

    /// Reads the table if it was never read, or if a failed sync has left memory ahead of the disk.
    /// No user can reach the failed queue to reopen it, so that is done here.
    pub(super) fn load(&mut self) -> Result<()> {
        if self.loaded && self.queue.as_ref().is_none_or(|(_, it)| !it.log.health.has_failed()) {
            return Ok(());
        }
        *self = Self::new(&self.env, &self.internal);
        schedule_soon(&self.env, &Subject::AllGroups);
        if let Some(topic) = none_if_not_found(rank::restart(|| self.internal.get(TOPIC)))? {
            self.replay(topic)?;
        }
        self.loaded = true;
        Ok(())
    }

    fn replay(&mut self, topic: Arc<TopicInner>) -> Result<()> {
        let queue = topic.queue(0)?;
        if !self.env.read_only && queue.log.health.has_failed() {
            queue.reopen()?;
        }
        for message in TableScanner::new(SnapshotInner::take(&topic)?) {
            let message = message?;
            let (key, value) = (message.key().unwrap_or(&[]), message.value().unwrap_or(&[]));
            let (group, edit) = GroupEdit::decode(key, value).map_err(|error| {
                let unsupported = error.is_unsupported();
                let kind = if unsupported { ErrorKind::Unsupported } else { ErrorKind::Damaged };
                let offset = message.offset();
                Error::new(kind, format!("the groups' record {offset} cannot be read: {error}"))
            })?;
            self.apply(group, edit);
        }
        self.queue = Some((topic, queue));
        Ok(())
    }

    /// Appends edits to one group as an atomic batch. It is synced in the background, unless
    /// someone waits for a [`PendingSync`].
    pub(super) fn write(&mut self, group: &str, edits: Vec<GroupEdit>) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        self.env.check_writable()?;
        schedule_soon(&self.env, &Subject::Group(group.into()));
        let encoded: Vec<_> = edits.iter().map(|edit| edit.encode(group)).collect();
        let messages: Vec<_> = encoded
            .iter()
            .map(|(key, value)| NewMessage::from_parts(Some(key), value.as_deref()))
            .collect();
        let options = AppendOptions { purpose: Some(Purpose::Records), ..AppendOptions::default() };
        let queue = self.queue.take().map_or_else(|| self.create_topic(), Ok)?;
        let (topic, queue) = self.queue.insert(queue);
        let pending = topic.submit(Some(&queue.log), &messages, &options, AppendMode::Pipelined)?;
        self.last_write = Some(pending.in_background());
        edits.into_iter().for_each(|edit| self.apply(group, edit));
        Ok(())
    }

    fn create_topic(&self) -> Result<(Arc<TopicInner>, Arc<QueueInner>)> {
        // A failed attempt may have left it there, empty, under a name that may not be durable.
        if self.internal.names()?.iter().any(|name| name == TOPIC) {
            rank::restart(|| self.internal.delete(TOPIC))?;
        }
        rank::restart(|| self.internal.make_directory(&self.env.root()))?;
        // The table is only ever read whole, so no reader needs a tombstone.
        let config =
            TopicConfig::default().segment_bytes(SEGMENT_BYTES).delete_retention(Duration::ZERO);
        let topic = rank::restart(|| self.internal.create(TOPIC, config, Properties::new()))?;
        topic.queue(0).map(|queue| (topic, queue))
    }

    pub(super) fn pending_sync(&self) -> PendingSync {
        PendingSync { last_write: self.last_write.clone(), _waiter: self.sync_waiters.clone() }
    }

    pub(super) fn has_sync_waiters(&self) -> bool {
        Arc::strong_count(&self.sync_waiters) > 1
    }

    /// Applies an edit in memory only.
    pub(super) fn apply(&mut self, name: &str, edit: GroupEdit) {
        let name = self.groups.get_key_value(name).map_or_else(|| name.into(), |it| it.0.clone());
        let group = self.groups.entry(name.clone()).or_default();
        match edit {
            GroupEdit::Meta(Some(meta)) => group.meta = meta,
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
}

/// The edit that stores a group's record for a queue, or deletes it for `None`.
pub(super) fn put(
    topic: &str,
    queue: u32,
    record: impl Into<Option<CommittedOffset>>,
) -> GroupEdit {
    GroupEdit::Offset { topic: topic.into(), queue, committed: record.into() }
}

/// The edits that delete a group's offsets in the topics that are `obsolete`.
pub(super) fn delete_offsets(
    group: &StoredGroup,
    obsolete: impl Fn(&str) -> bool,
) -> Vec<GroupEdit> {
    let topics = group.offsets.iter().filter(|(topic, _)| obsolete(topic));
    topics.flat_map(|(topic, all)| all.keys().map(|queue| put(topic, *queue, None))).collect()
}

pub(super) fn delete_group(group: &StoredGroup) -> Vec<GroupEdit> {
    [delete_offsets(group, |_| true), vec![GroupEdit::Meta(None)]].concat()
}
