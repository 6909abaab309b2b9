//! Bare offsets, for a host with a group protocol of its own.

use std::collections::BTreeMap;

use super::Group;
use super::journal::replacement;
use super::lost::log_mark;
use super::registry::{Session, check_metadata, offset};
use crate::consumer::scope::Share;
use crate::error::{ErrorKind, Result};
use crate::format::OFFSET_LIMIT;
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind, StoredGroup};
use crate::topic::Queue;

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

    /// An offset as Kafka's clients commit it. A negative one is stored and given back as it is,
    /// and for all else means that the group has no offset in the queue.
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
}

impl Group {
    /// Stores bare offsets, all or none, and returns once they are on disk. An unknown group is
    /// created under `group.auto.create.on.commit`.
    ///
    /// Each queue must exist, and no [member](crate::ConsumerOptions::join) may be reading its
    /// topic. An offset beyond the end is taken. A consumer that resumes from such offsets reads a
    /// queue from its start while an ancestor of it is unfinished.
    ///
    /// A reader with a bare offset cannot be told to rebuild. So the tombstones from its offset on,
    /// and those of the queue's descendants, stay for `group.offsets.retention.ms` after this call,
    /// unless `max.compaction.lag.ms` overrides that. A group that misses one is
    /// [lost](crate::GroupQueue::lost) until it is reset. A commit that goes back to the queue's
    /// start while the group is not in use counts as a reset.
    pub fn commit(&self, offsets: &[GroupOffset]) -> Result<()> {
        let queues = offsets.iter().map(|offset| self.queue_of(offset));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let (mut session, name) = (self.session()?, self.name());
        let mut records = BTreeMap::new();
        for (offset, queue) in offsets.iter().zip(&queues) {
            session.check_no_members(name, queue.topic().id())?;
            for (number, record) in session.beginnings_below(name, queue) {
                records.entry((&offset.topic, number)).or_insert(record);
            }
            records.insert((&offset.topic, offset.queue), session.moved(name, queue, offset)?);
        }
        let edits = records.into_iter().map(|((topic, queue), it)| replacement(topic, queue, it));
        session.write_commit(name, edits.collect())?;
        session.finish().wait()
    }

    /// The queue that an offset is for, if the offset can be stored.
    fn queue_of(
        &self,
        GroupOffset { topic, queue, offset, metadata, .. }: &GroupOffset,
    ) -> Result<Queue> {
        if *offset >= OFFSET_LIMIT {
            return Err(self.error(ErrorKind::InvalidInput, format_args!("{offset} is no offset")));
        }
        check_metadata(metadata)?;
        self.store.topic(topic)?.queue(*queue)
    }

    /// Says that the host's clients are about to read a topic for the group, which it
    /// [holds](Self::hold). Where they have committed nothing, tombstones then wait for them as
    /// they do after a [commit](Self::commit). It returns once that is on disk.
    pub fn subscribe(&self, topic: &str) -> Result<()> {
        let topic = self.store.topic(topic)?;
        if !topic.config().cleanup_policy.compacts() {
            return Ok(());
        }
        let (queues, mut session) = (topic.queues()?, self.stored_session()?);
        let edit = |queue: &Queue| {
            Some(replacement(topic.name(), queue.number(), session.subscribed(self.name(), queue)?))
        };
        let edits = queues.iter().filter_map(edit).collect();
        session.write(self.name(), edits)?;
        session.finish().wait()
    }

    /// Its stored offsets, in order of topic and queue. It reads no messages.
    pub fn offsets(&self) -> Result<Vec<GroupOffset>> {
        let session = self.stored_session()?;
        let offset = |(topic, queue, record): (&str, u32, &CommittedOffset)| {
            let offset = match record.info.state {
                CommitState::Sentinel(number) => GroupOffset::signed(topic, queue, number),
                _ => GroupOffset::new(topic, queue, offset(record)?),
            };
            session.is_current(topic, record).then(|| offset.metadata(&record.metadata))
        };
        let entries = session.stored(self.name()).into_iter().flat_map(StoredGroup::entries);
        Ok(entries.filter_map(offset).collect())
    }
}

const BEGUN: OffsetInfo =
    OffsetInfo { kind: OffsetKind::Bare, state: CommitState::Begun, missed_delete: None };

impl Session<'_> {
    /// A group's place in a queue and the notes on it, brought up to now.
    ///
    /// Tombstones that are gone can no longer be missed, except as the mark says. Any other may
    /// delete a value that a reader took before the group was first heard of.
    fn current(&self, name: &str, queue: &Queue) -> Result<(StoredPosition, OffsetInfo)> {
        let view = queue.log().view()?;
        let start = queue.log().position_in(&view, 0).place;
        let start = StoredPosition {
            deletes_applied_to: view.version.horizons.tombstones_dropped_to,
            ..start
        };
        let Some(old) = self.record(name, queue) else { return Ok((start, BEGUN)) };
        let missed = self.missed(name, queue, &old);
        if missed != old.info.missed_delete {
            log_mark(name, queue.topic().name(), queue.number());
        }
        let StoredPosition { offset, deletes_applied_to: clean, .. } =
            Share::Whole.resume(&old).unwrap_or(start);
        let place = StoredPosition {
            offset,
            deletes_applied_to: clean.max(start.deletes_applied_to),
            ..start
        };
        Ok((place, OffsetInfo { kind: OffsetKind::Bare, missed_delete: missed, ..old.info }))
    }

    /// A group's record for a queue after a commit there.
    fn moved(&self, name: &str, queue: &Queue, to: &GroupOffset) -> Result<CommittedOffset> {
        let (mut place, mut notes) = self.current(name, queue)?;
        notes.state = to.sentinel.map_or(CommitState::Committed, CommitState::Sentinel);
        if notes.state == CommitState::Committed {
            // This is how Kafka's tools reset a group.
            let rewinds = to.offset < place.offset && to.offset <= queue.offsets()?.start;
            notes.missed_delete.take_if(|_| rewinds && !self.is_in_use(name));
            place.offset = to.offset;
        }
        let record = CommittedOffset::new(queue.topic().id(), self.now(), place, notes);
        Ok(CommittedOffset { metadata: to.metadata.clone(), ..record })
    }

    /// The records for a queue's descendants, if the group is new to them. It then has not missed
    /// what they have dropped so far, as it would have had it been reading the queue all along.
    fn beginnings_below(&self, name: &str, queue: &Queue) -> Vec<(u32, CommittedOffset)> {
        let topic = queue.topic();
        let begin = |number| {
            let child = topic.queue(number).ok().filter(|it| self.record(name, it).is_none())?;
            let (place, notes) = self.current(name, &child).ok()?;
            Some((number, CommittedOffset::new(topic.id(), self.now(), place, notes)))
        };
        topic.core.descendants(queue.number()).into_iter().filter_map(begin).collect()
    }

    /// A group's record for a queue that its clients are about to read, unless that stays as it is.
    /// A queue that will not open is passed over, since nobody can read it.
    fn subscribed(&self, name: &str, queue: &Queue) -> Option<CommittedOffset> {
        let (topic, time) = (queue.topic().id(), self.now());
        let Some(old) = self.record(name, queue) else {
            // They have read nothing yet, so they need no tombstone whose older values are gone.
            return Some(CommittedOffset::new(topic, time, queue.position(0).ok()?.place, BEGUN));
        };
        // Members join in bursts, and only the first of a burst renews a beginning.
        let stale = old.info.state == CommitState::Begun
            && self.has_passed(self.config().group_grace, old.time);
        if old.info.kind == OffsetKind::Bare && !stale {
            return None;
        }
        let (place, notes) = self.current(name, queue).ok()?;
        Some(CommittedOffset {
            metadata: old.metadata.clone(),
            ..CommittedOffset::new(topic, time, place, notes)
        })
    }
}
