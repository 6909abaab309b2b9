//! The durable half of the groups: an internal compacted topic, like Kafka's `__consumer_offsets`,
//! and a copy of its table in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::holds::HoldIndex;
use super::registry::schedule_soon;
use super::undecided::UndecidedOffsets;
use crate::format::transaction::TransactionTag;

use crate::error::Result;
use crate::format::group::{CommittedOffset, GroupEdit, StoredGroup};
use crate::fs::{Env, Purpose};
use crate::log::{AppendOptions, Pending};
use crate::message::{MessageRef, NewMessage};
use crate::queue::QueueInner;
use crate::runtime::Subject;
use crate::sync::rank;
use crate::topic::catalog::none_if_not_found;
use crate::topic::{AppendMode, Catalog, SnapshotInner, TableScanner, TopicInner};

const TOPIC: &str = "groups";

pub(super) struct OffsetStore {
    env: Arc<Env>,
    internal: Arc<Catalog>,
    loaded: bool,
    /// The offsets topic and its only queue. `None` until the first group is created.
    queue: Option<(Arc<TopicInner>, Arc<QueueInner>)>,
    /// Reflects everything that was written, synced or not, apart from what is undecided.
    pub groups: BTreeMap<Arc<str>, StoredGroup>,
    pub holds: HoldIndex,
    pub undecided: UndecidedOffsets,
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
            undecided: UndecidedOffsets::default(),
            last_write: None,
            sync_waiters: Arc::default(),
        }
    }

    /// Reads the table if it was never read, or if a failed sync has left memory ahead of the disk.
    /// No user can reach the failed queue to reopen it, so that is done here.
    pub(super) fn load(&mut self) -> Result<()> {
        if self.loaded && self.queue.as_ref().is_none_or(|(_, it)| !it.log.health.has_failed()) {
            return self.apply_decided();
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
        let snapshot = SnapshotInner::take_decided(&topic)?;
        self.undecided = UndecidedOffsets::of(&snapshot.pins[0].pin)?;
        for message in TableScanner::new(snapshot) {
            let message = message?;
            let (group, edit) = decode(message.as_ref())?;
            self.apply(group, edit);
        }
        self.queue = Some((topic, queue));
        Ok(())
    }

    /// Appends edits to one group as an atomic batch. It is synced in the background, unless
    /// someone waits for a [`PendingSync`].
    pub(super) fn write(&mut self, group: &str, edits: Vec<GroupEdit>) -> Result<()> {
        if !edits.is_empty() {
            self.last_write = Some(self.append(group, &edits, None)?.begin_sync());
            edits.into_iter().for_each(|edit| self.apply(group, edit));
        }
        Ok(())
    }

    /// Appends edits of offsets as a part of a transaction. They count once that has committed.
    pub(super) fn write_part(
        &mut self,
        group: &str,
        edits: &[GroupEdit],
        tag: TransactionTag,
    ) -> Result<Pending> {
        let part = self.append(group, edits, Some(tag))?;
        edits.iter().for_each(|edit| self.undecided.insert(tag.id, group, edit));
        Ok(part)
    }

    fn append(
        &mut self,
        group: &str,
        edits: &[GroupEdit],
        transaction: Option<TransactionTag>,
    ) -> Result<Pending> {
        self.env.check_writable()?;
        schedule_soon(&self.env, &Subject::Group(group.into()));
        let encoded: Vec<_> = edits.iter().map(|edit| edit.encode(group)).collect();
        let messages: Vec<_> = encoded
            .iter()
            .map(|(key, value)| NewMessage::from_parts(Some(key), value.as_deref()))
            .collect();
        let options = AppendOptions {
            purpose: Some(Purpose::Records),
            transaction,
            ..AppendOptions::default()
        };
        let (topic, queue) = self.open_queue()?;
        topic.submit(Some(&queue.log), &messages, &options, AppendMode::Pipelined)
    }

    /// Reads the offsets again that transactions have written, once those are decided.
    fn apply_decided(&mut self) -> Result<()> {
        let Some((_, queue)) = self.queue.clone() else { return Ok(()) };
        for (id, keys) in self.undecided.decided_in(&queue.log) {
            for key in keys {
                let found = queue.index.find_written(self.env.hasher.hash(&key), &key)?;
                if let Some(record) =
                    found.map(|it| it.into_message(0)).filter(|it| it.value().is_some())
                {
                    let (group, edit) = decode(record.as_ref())?;
                    self.apply(group, edit);
                }
            }
            self.undecided.remove(id);
        }
        Ok(())
    }

    /// The offsets topic and its queue, which are created if there are none.
    pub(super) fn open_queue(&mut self) -> Result<&(Arc<TopicInner>, Arc<QueueInner>)> {
        let create = || {
            let topic = self.internal.create_internal(TOPIC)?;
            topic.queue(0).map(|queue| (topic, queue))
        };
        let queue = self.queue.take().map_or_else(create, Ok)?;
        Ok(self.queue.insert(queue))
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

pub(super) fn decode(record: MessageRef<'_>) -> Result<(&str, GroupEdit)> {
    let (key, value) = (record.key().unwrap_or(&[]), record.value().unwrap_or(&[]));
    GroupEdit::decode(key, value)
        .map_err(|error| error.to_record_error("the groups'", record.offset()))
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
