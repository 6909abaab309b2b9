//! Detecting that a group has missed a delete.
//!
//! A stored position shows that by itself, until it is overwritten. But a client with bare offsets
//! is never told, and goes on committing. So the position at which it missed the delete is kept in
//! its record as a *lost mark*, which only a reset clears.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::offset_store::put;
use super::registry::RegistryState;
use super::topic_offsets::{is_committed, resume_position, start_info};
use super::{QueueShare, TopicOffsets, position};
use crate::error::Result;
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommittedOffset, OffsetInfo, OffsetKind};
use crate::log::Log;
use crate::topic::TopicInner;

pub(super) fn warn_lost(group: &str, topic: &str, queue: u32) {
    let advice = "discard what it has built, and reset it";
    tracing::warn!(group, topic, queue, "a group may have missed a delete; {advice}");
}

impl<'a> TopicOffsets<'a> {
    /// The record for a queue, or else the one that the records for its ancestors imply.
    pub(super) fn get_or_inherit(self, queue: u32) -> Option<Cow<'a, CommittedOffset>> {
        if let Some(own) = self.get(queue) {
            return Some(Cow::Borrowed(own));
        }
        let ancestors = self.in_ancestors(queue);
        let latest = ancestors.max_by_key(|it| (it.info.kind == OffsetKind::Bare, it.time))?;
        let info = start_info(latest.info.kind);
        let start = position::from_ancestors(self.topic, queue).place;
        Some(Cow::Owned(CommittedOffset::new(self.topic.id(), latest.time, start, info)))
    }

    fn in_ancestors(self, queue: u32) -> impl Iterator<Item = &'a CommittedOffset> {
        self.topic.ancestors(queue).into_iter().filter_map(move |ancestor| self.get(ancestor))
    }

    /// The lost mark that a record with a bare offset has, or should now be given.
    pub(super) fn lost_mark(self, log: &Log, record: &CommittedOffset) -> Option<StoredPosition> {
        let position = resume_position(record, &QueueShare::Whole)?;
        let place = position.place;
        let dropped = log.current().watermarks.tombstones_dropped_to
            > place.offset.max(place.deletes_applied_to);
        let missed_delete = if is_committed(record) {
            // Retention and trims remove tombstones too, which matters only on a compacted topic.
            dropped || (position::is_lost(log, &position) && log.config().cleanup_policy.compacts())
        } else {
            // A group that never commits may be anywhere, so it is judged only during its hold.
            let held = !self.state.is_past_retention(record.time);
            dropped && (held || self.in_ancestors(log.number).any(is_committed))
        };
        record.info.missed_delete.or(missed_delete.then_some(place))
    }

    pub(super) fn is_lost(self, log: &Log) -> bool {
        let Some(record) = self.get_or_inherit(log.number) else { return false };
        if record.info.kind == OffsetKind::Bare && !is_committed(&record) {
            return self.lost_mark(log, &record).is_some();
        }
        let position = resume_position(&record, &QueueShare::Whole);
        record.info.missed_delete.is_some()
            || position.is_some_and(|it| position::is_lost(log, &it))
    }

    /// The record for a queue with its lost mark added, if it needs one and has none.
    fn with_new_lost_mark(self, log: &Log) -> Option<CommittedOffset> {
        let record = self.get_or_inherit(log.number);
        let record = record
            .filter(|it| it.info.kind == OffsetKind::Bare && it.info.missed_delete.is_none())?;
        let info = OffsetInfo { missed_delete: Some(self.lost_mark(log, &record)?), ..record.info };
        Some(CommittedOffset { info, ..record.into_owned() })
    }

    /// The logs of the queues that have a record, and of their descendants.
    fn logs(self) -> impl Iterator<Item = Arc<Log>> {
        let descendants = self.queues().flat_map(|queue| self.topic.descendants(queue));
        let queues: BTreeSet<_> = self.queues().chain(descendants).collect();
        queues.into_iter().filter_map(move |queue| Some(self.topic.queue(queue).ok()?.log.clone()))
    }
}

impl RegistryState {
    /// Whether a group is lost in any queue. It reads no file.
    pub(super) fn is_lost(&self, group: &str) -> bool {
        let mut topics = self.stored(group).into_iter().flat_map(|group| &group.offsets);
        topics.any(|(name, records)| match &self.catalog.find(name) {
            Ok(topic) => {
                let offsets = TopicOffsets { state: self, group, topic };
                offsets.logs().any(|log| offsets.is_lost(&log))
            }
            Err(_) => records
                .values()
                .any(|it| it.info.missed_delete.is_some() && self.is_for_current_topic(name, it)),
        })
    }

    /// Marks and logs each delete that a group with bare offsets has newly missed in a topic. It
    /// does not load the offsets, since each load leads to a check of all topics.
    pub(super) fn mark_lost(&mut self, topic: &TopicInner) -> Result<()> {
        let (changes, mut marks) = (topic.changes(), Vec::new());
        for group in self.offsets.holds.groups_on(topic.id()) {
            let offsets = TopicOffsets { state: self, group, topic };
            for log in offsets.logs().filter(|log| !offsets.is_undecided(log.number)) {
                let Some(record) = offsets.with_new_lost_mark(&log) else { continue };
                marks.push((group.clone(), log.number, record));
            }
        }
        for (group, queue, record) in marks {
            self.offsets.write(&group, vec![put(&topic.name, queue, record)])?;
            warn_lost(&group, &topic.name, queue);
        }
        self.checked_changes.insert(topic.id(), changes);
        Ok(())
    }
}
