//! Bare offsets, for a host with a group protocol of its own, such as the Kafka server.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::locked::check_metadata;
use super::lost::warn_lost;
use super::offset_store::put;
use super::topic_offsets::{committed_offset, start_info};
use super::{LockedGroup, QueueShare, TopicOffsets, group_error};
use crate::error::{ErrorKind, Result};
use crate::format::OFFSET_LIMIT;
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind};
use crate::log::{self, Log};
use crate::topic::{Catalog, TopicInner};

/// A group's offset in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupOffset {
    /// The topic's name.
    pub topic: String,
    /// The queue's number.
    pub queue: u32,
    /// The next offset to read. It is 0 where a [negative number](Self::signed) stands in for one.
    pub offset: u64,
    /// What was committed with it: at most 4,096 bytes, and empty by default.
    pub metadata: String,
    sentinel: Option<i64>,
}

impl GroupOffset {
    /// An offset with no metadata.
    pub fn new(topic: impl Into<String>, queue: u32, offset: u64) -> Self {
        Self { topic: topic.into(), queue, offset, metadata: String::new(), sentinel: None }
    }

    /// An offset as Kafka's clients commit it. A negative one is stored and returned as it is, and
    /// otherwise means that the group has no offset in the queue.
    pub fn signed(topic: impl Into<String>, queue: u32, offset: i64) -> Self {
        let sentinel = (offset < 0).then_some(offset);
        Self { sentinel, ..Self::new(topic, queue, offset.max(0) as u64) }
    }

    /// The number that was committed, [negative](Self::signed) or not.
    pub fn to_signed(&self) -> i64 {
        self.sentinel.unwrap_or(i64::try_from(self.offset).unwrap_or(i64::MAX))
    }

    /// Gives it metadata.
    #[must_use]
    pub fn metadata(self, metadata: impl Into<String>) -> Self {
        Self { metadata: metadata.into(), ..self }
    }

    /// Refuses an offset or metadata that no [commit](crate::Group::commit) of `group` would store.
    pub fn validate(&self, group: &str) -> Result<()> {
        if self.offset >= OFFSET_LIMIT {
            let text = format_args!("{} is no offset", self.offset);
            return Err(group_error(ErrorKind::InvalidInput, group, text));
        }
        check_metadata(&self.metadata)
    }
}

/// Offsets for one group that were checked, each with its topic and its queue's log.
pub(crate) struct BareCommit(Vec<(GroupOffset, Arc<TopicInner>, Arc<Log>)>);

impl BareCommit {
    /// It may wait for a change to the `catalog`, so the caller holds none of the groups' locks.
    pub(crate) fn new(catalog: &Catalog, group: &str, offsets: &[GroupOffset]) -> Result<Self> {
        let resolve = |offset: &GroupOffset| {
            offset.validate(group)?;
            let topic = catalog.get(&offset.topic)?;
            let log = topic.queue(offset.queue)?.log.clone();
            Ok((offset.clone(), topic, log))
        };
        offsets.iter().map(resolve).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&GroupOffset, &TopicInner)> {
        self.0.iter().map(|(offset, topic, _)| (offset, &**topic))
    }
}

impl LockedGroup<'_> {
    /// Writes the offsets as one batch.
    pub(crate) fn commit_bare(&mut self, BareCommit(offsets): &BareCommit) -> Result<()> {
        let mut records = BTreeMap::new();
        for (offset, topic, log) in offsets {
            self.check_no_members(topic.id())?;
            let stored = self.offsets_in(topic);
            for (queue, record) in stored.starts_in_descendants(log.number) {
                records.entry((&topic.name, queue)).or_insert(record);
            }
            records.insert((&topic.name, log.number), stored.after_commit(log, offset)?);
        }
        let edits = records.into_iter().map(|((topic, queue), record)| put(topic, queue, record));
        self.write_commit(edits.collect())
    }

    /// Records that the host's clients are about to read these queues, and waits for the sync.
    pub(crate) fn subscribe(mut self, topic: &TopicInner, logs: &[Arc<Log>]) -> Result<()> {
        self.require_stored()?;
        let stored = self.offsets_in(topic);
        let edit = |log: &Log| Some(put(&topic.name, log.number, stored.after_subscribe(log)?));
        let decided = logs.iter().filter(|log| !stored.is_undecided(log.number));
        self.write(decided.filter_map(|log| edit(log)).collect())?;
        self.unlock().wait()
    }

    /// The committed offsets in the topics that still exist, in order of topic and queue.
    pub(crate) fn bare_offsets(&self) -> Result<Vec<GroupOffset>> {
        let offset = |(topic, queue, record): (&str, u32, &CommittedOffset)| {
            let offset = match record.info.state {
                CommitState::Sentinel(number) => GroupOffset::signed(topic, queue, number),
                _ => GroupOffset::new(topic, queue, committed_offset(record)?),
            };
            let is_current = self.state.is_for_current_topic(topic, record);
            is_current.then(|| offset.metadata(&record.metadata))
        };
        Ok(self.require_stored()?.entries().filter_map(offset).collect())
    }
}

impl TopicOffsets<'_> {
    /// The group's position in a queue and what it stands for, updated to the log's current state.
    ///
    /// Tombstones that are already dropped cannot be missed again; the lost mark covers them. Any
    /// other may delete a value that a client read before the store first heard of the group.
    fn updated(self, log: &Log) -> Result<(StoredPosition, OffsetInfo)> {
        let view = log.view()?;
        let mut place = log::position_in(log, &view, 0).place;
        place.deletes_applied_to = view.version.watermarks.tombstones_dropped_to;
        let mut info = start_info(OffsetKind::Bare);
        let Some(old) = self.get_or_inherit(log.number) else { return Ok((place, info)) };
        (info.state, info.missed_delete) = (old.info.state, self.lost_mark(log, &old));
        if info.missed_delete != old.info.missed_delete {
            warn_lost(self.group, &self.topic.name, log.number);
        }
        if let Some(old) = QueueShare::Whole.resume(&old) {
            place.offset = old.offset;
            place.deletes_applied_to = place.deletes_applied_to.max(old.deletes_applied_to);
        }
        Ok((place, info))
    }

    fn after_commit(self, log: &Log, commit: &GroupOffset) -> Result<CommittedOffset> {
        let (mut place, mut info) = self.updated(log)?;
        info.state = commit.sentinel.map_or(CommitState::Committed, CommitState::Sentinel);
        if info.state == CommitState::Committed {
            // Kafka's tools reset a group by committing the log's start while the group is empty.
            let rewinds = commit.offset < place.offset && commit.offset <= log.offsets()?.start;
            info.missed_delete.take_if(|_| rewinds && !self.state.is_in_use(self.group));
            place.offset = commit.offset;
        }
        Ok(CommittedOffset { metadata: commit.metadata.clone(), ..self.new_record(place, info) })
    }

    /// Start records for those descendants of a queue that the group is new to. Without them it
    /// would count as having missed the tombstones that they have dropped so far.
    fn starts_in_descendants(self, queue: u32) -> impl Iterator<Item = (u32, CommittedOffset)> {
        let descendants = self.topic.descendants(queue).into_iter();
        descendants
            .filter(move |it| self.get_or_inherit(*it).is_none() && !self.is_undecided(*it))
            .filter_map(move |child| {
                let (place, info) = self.updated(&self.topic.queue(child).ok()?.log).ok()?;
                Some((child, self.new_record(place, info)))
            })
    }

    /// The record for a queue that the group's clients are about to read. `None` if it needs no
    /// change, or if the queue will not open, since then nobody can read it.
    fn after_subscribe(self, log: &Log) -> Option<CommittedOffset> {
        let Some(old) = self.get_or_inherit(log.number) else {
            // They have read nothing yet, so they need no tombstone whose older values are gone.
            let start = log::position_in(log, &log.view().ok()?, 0);
            return Some(self.new_record(start.place, start_info(OffsetKind::Bare)));
        };
        // Members join in bursts, and only the first of a burst renews a start record.
        let stale = old.info.state == CommitState::Begun && self.state.is_past_grace(old.time);
        if old.info.kind == OffsetKind::Bare && !stale {
            return None;
        }
        let (place, info) = self.updated(log).ok()?;
        Some(CommittedOffset { metadata: old.metadata.clone(), ..self.new_record(place, info) })
    }
}
