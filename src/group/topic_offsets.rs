//! Reading one group's records for one topic.
//!
//! A record has a *kind*: a position, from the library's consumers, or a bare offset, from a host's
//! clients. It also has a *state*: committed, only the place where the group started reading, or a
//! negative number from a Kafka client.

use super::QueueShare;
use super::registry::RegistryState;
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind};
use crate::log::{Checkpoint, Position};
use crate::topic::TopicInner;

#[derive(Clone, Copy)]
pub(crate) struct TopicOffsets<'a> {
    pub(super) state: &'a RegistryState,
    pub(super) group: &'a str,
    pub(super) topic: &'a TopicInner,
}

/// Marks a record as only the position where a group started reading.
pub(super) fn start_info(kind: OffsetKind) -> OffsetInfo {
    OffsetInfo { kind, state: CommitState::Begun, missed_delete: None }
}

pub(super) fn is_committed(record: &CommittedOffset) -> bool {
    record.info.state == CommitState::Committed
}

/// The offset that a record commits for the whole of its queue.
pub(super) fn committed_offset(record: &CommittedOffset) -> Option<u64> {
    QueueShare::Whole.resume(record).filter(|_| is_committed(record)).map(|place| place.offset)
}

/// Where the reader of `share` resumes. If the group has missed a delete, that is the position at
/// which it did, so that a library consumer fails with `PositionLost`.
pub(super) fn resume_position(record: &CommittedOffset, share: &QueueShare) -> Option<Position> {
    let place = record.info.missed_delete.or_else(|| share.resume(record))?;
    Some(Position { topic: record.topic, place })
}

impl<'a> TopicOffsets<'a> {
    /// The record for a queue, unless it belongs to a deleted topic of the same name.
    pub(crate) fn get(self, queue: u32) -> Option<&'a CommittedOffset> {
        let record = self.state.stored(self.group)?.offsets.get(&self.topic.name)?.get(&queue);
        record.filter(|record| record.topic == self.topic.id())
    }

    /// Whether a transaction that is not decided has written the record for a queue.
    pub(crate) fn is_undecided(self, queue: u32) -> bool {
        self.state.offsets.undecided.contains(self.group, &self.topic.name, queue)
    }

    /// A record of one position for the whole queue, with the current time.
    pub(super) fn new_record(self, place: StoredPosition, info: OffsetInfo) -> CommittedOffset {
        CommittedOffset::new(self.topic.id(), self.state.env.time.current(), place, info)
    }

    /// The queues for which a record is stored under the topic's name.
    pub(super) fn queues(self) -> impl Iterator<Item = u32> {
        let group = self.state.stored(self.group);
        let records = group.and_then(|group| group.offsets.get(&self.topic.name));
        records.into_iter().flat_map(|records| records.keys().copied())
    }

    pub(crate) fn committed_offset(self, queue: u32) -> Option<u64> {
        self.get(queue).and_then(committed_offset)
    }

    pub(crate) fn committed_position(self, queue: u32, share: &QueueShare) -> Option<Position> {
        resume_position(self.get(queue).filter(|it| is_committed(it))?, share)
    }

    /// The committed positions in the queues that were committed whole.
    pub(crate) fn checkpoint(self) -> Checkpoint {
        let position = |queue| self.committed_position(queue, &QueueShare::Whole);
        Checkpoint::of(self.topic.id(), self.queues().filter_map(position))
    }

    /// Where the group started reading a queue in which it has not committed. Where a host's
    /// clients started matters only if they have missed a delete.
    pub(crate) fn start_position(self, queue: u32, share: &QueueShare) -> Option<Position> {
        let record = self.get(queue)?;
        let OffsetInfo { kind, missed_delete, .. } = record.info;
        let matters = kind == OffsetKind::Position || missed_delete.is_some();
        resume_position(record, share).filter(|_| matters && !is_committed(record))
    }
}
