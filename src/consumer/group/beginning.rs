//! Where the library's consumers began in queues that their group has committed nothing for.
//!
//! They hold values from then on, so after a restart they must not pass for new readers.

use super::journal::replacement;
use super::registry::{Session, position};
use crate::consumer::scope::Share;
use crate::error::Result;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind};
use crate::queue::Position;
use crate::topic::Topic;

impl Session<'_> {
    /// Where a group began in a share of a queue. That a host's clients did matters only if they
    /// have missed a delete.
    pub(in crate::consumer) fn beginning(
        &self,
        name: &str,
        topic: &Topic,
        queue: u32,
        share: &Share,
    ) -> Option<Position> {
        let record = self.committed(name, (topic.name(), topic.id()), queue)?;
        let OffsetInfo { kind: form, state: stage, missed_delete: missed } = record.info;
        let counts =
            stage != CommitState::Committed && (form == OffsetKind::Position || missed.is_some());
        position(record, share).filter(|_| counts)
    }

    /// Stores positions as beginnings where the group has no place yet, and unlocks the registry.
    ///
    /// It waits for their sync, unless another commit is waiting for one: a poll never waits behind
    /// that, and they are then synced with it or right after.
    pub(in crate::consumer) fn begin<'s>(
        mut self,
        name: &str,
        topic: &str,
        places: impl Iterator<Item = (Position, &'s Share)>,
    ) -> Result<()> {
        let (begun, time) = (
            OffsetInfo {
                kind: OffsetKind::Position,
                state: CommitState::Begun,
                missed_delete: None,
            },
            self.now(),
        );
        let edit = |(Position { topic: id, place }, share): (Position, &Share)| {
            let record = match self.committed(name, (topic, id), place.queue) {
                Some(old) if share.resume(old).is_some() => return None,
                Some(old) => {
                    CommittedOffset { key_ranges: share.commit(place, Some(old)), ..old.clone() }
                }
                None => CommittedOffset {
                    key_ranges: share.commit(place, None),
                    ..CommittedOffset::new(id, time, place, begun)
                },
            };
            Some(replacement(topic, place.queue, record))
        };
        let edits: Vec<_> = places.filter_map(edit).collect();
        if edits.is_empty() {
            return Ok(());
        }
        self.write_commit(name, edits)?;
        if self.state.journal.is_awaited() { Ok(()) } else { self.finish().wait() }
    }
}
