//! A group's records in a form that a host can keep elsewhere, and bring back.

use super::locked::check_metadata;
use super::{GroupOffset, QueueShare, TopicOffsets};
use crate::error::{Error, Result};
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind};
use crate::log::{self, Log, Position};

/// How far compaction has come with the deletes in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeleteWatermarks {
    /// The tombstones below it have no older values left, so a new reader needs none of them.
    pub applied_to: u64,
    /// One past the last tombstone that was dropped.
    pub dropped_to: u64,
}

/// How a group came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupOrigin {
    /// It was [created](crate::Group::create), and stays until it is deleted.
    Explicit,
    /// A join or a commit created it, so it goes once it has no offsets and no members.
    Automatic,
}

/// Where a group resumes in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupPlace {
    /// A [bare offset](crate::Group::commit), for which tombstones are kept.
    Bare {
        /// The next offset to read.
        offset: u64,
        /// The group needs no tombstone below this, wherever it is.
        deletes_applied_to: u64,
    },
    /// The position of one of the library's consumers.
    Position(Position),
}

/// All that is stored of a group in one queue, apart from its age.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupRecord {
    /// The topic's name.
    pub topic: String,
    /// The queue's number.
    pub queue: u32,
    /// Where the group resumes, or began to read.
    pub place: GroupPlace,
    /// The [number](GroupOffset::to_signed) that was committed, if any was.
    pub committed: Option<i64>,
    /// What was committed with it.
    pub metadata: String,
    /// For a bare offset that has missed a delete, the offset from which it needed tombstones then.
    pub missed_delete_from: Option<u64>,
}

impl GroupRecord {
    /// The record of a group that has begun to read at `place`, and has committed nothing.
    pub fn new(topic: impl Into<String>, queue: u32, place: GroupPlace) -> Self {
        let (committed, metadata, missed_delete_from) = Default::default();
        Self { topic: topic.into(), queue, place, committed, metadata, missed_delete_from }
    }

    /// `None` where tasks share the queue, and not all of them have a position.
    pub(super) fn of(offsets: TopicOffsets<'_>, log: &Log) -> Option<Self> {
        let stored = offsets.get_or_inherit(log.number)?;
        let at = QueueShare::Whole.resume(&stored)?;
        let (place, mark) = match stored.info.kind {
            OffsetKind::Bare => {
                let StoredPosition { offset, deletes_applied_to, .. } = at;
                (GroupPlace::Bare { offset, deletes_applied_to }, offsets.lost_mark(log, &stored))
            }
            OffsetKind::Position => {
                (GroupPlace::Position(Position { topic: stored.topic, place: at }), None)
            }
        };
        let committed = match stored.info.state {
            CommitState::Committed => Some(at.offset.cast_signed()),
            CommitState::Begun => None,
            CommitState::Sentinel(number) => Some(number),
        };
        Some(Self {
            committed,
            metadata: stored.metadata.clone(),
            missed_delete_from: mark.map(|it| it.offset.max(it.deletes_applied_to)),
            ..Self::new(&offsets.topic.name, log.number, place)
        })
    }

    pub(super) fn to_stored(
        &self,
        offsets: TopicOffsets<'_>,
        log: &Log,
    ) -> Result<CommittedOffset> {
        check_metadata(&self.metadata)?;
        let start = log::position_in(log, &log.view()?, 0);
        let at = |offset, deletes_applied_to| {
            GroupOffset::new("", 0, u64::max(offset, deletes_applied_to))
                .validate(offsets.group)?;
            Ok::<_, Error>(StoredPosition { offset, deletes_applied_to, ..start.place })
        };
        let (kind, place) = match self.place {
            GroupPlace::Bare { offset, deletes_applied_to } => {
                (OffsetKind::Bare, at(offset, deletes_applied_to)?)
            }
            GroupPlace::Position(it) if (it.topic, it.queue()) == (start.topic, log.number) => {
                (OffsetKind::Position, it.place)
            }
            GroupPlace::Position(_) => {
                return Err(Error::invalid("a record has the position of another queue"));
            }
        };
        let state = match self.committed {
            Some(0..) => CommitState::Committed,
            Some(number) => CommitState::Sentinel(number),
            None => CommitState::Begun,
        };
        let missed_delete = self.missed_delete_from.map(|from| at(from, from)).transpose()?;
        let record = offsets.new_record(place, OffsetInfo { kind, state, missed_delete });
        Ok(CommittedOffset { metadata: self.metadata.clone(), ..record })
    }
}
