//! Where the library's consumers began in queues that their group has committed nothing for.
//!
//! They hold values from then on, so after a restart they must not pass for new readers.

use super::journal::replacement;
use super::registry::{Session, position};
use crate::consumer::scope::Share;
use crate::error::Result;
use crate::format::group::{Committed, Form, Notes, Stage};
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
        let Notes { form, stage, missed } = record.notes;
        let counts = stage != Stage::Committed && (form == Form::Position || missed.is_some());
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
        let (begun, time) =
            (Notes { form: Form::Position, stage: Stage::Begun, missed: None }, self.now());
        let edit = |(Position { topic: id, place }, share): (Position, &Share)| {
            let record = match self.committed(name, (topic, id), place.queue) {
                Some(old) if share.resume(old).is_some() => return None,
                Some(old) => Committed { lanes: share.commit(place, Some(old)), ..old.clone() },
                None => Committed {
                    lanes: share.commit(place, None),
                    ..Committed::new(id, time, place, begun)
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
