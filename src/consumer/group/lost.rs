//! Whether a group has missed a delete.
//!
//! A stored place shows that by itself, for as long as it stands. A bare commit moves the place
//! although its reader was never told, so the lost one is then kept beside it as a mark.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::journal::replacement;
use super::registry::{Session, position};
use crate::consumer::cursor::is_lost;
use crate::consumer::scope::Share;
use crate::consumer::seek::inherited;
use crate::error::Result;
use crate::format::checkpoint::StoredPosition;
use crate::format::group::{CommitState, CommittedOffset, OffsetInfo, OffsetKind};
use crate::topic::{Queue, Topic};

pub(super) fn log_mark(group: &str, topic: &str, queue: u32) {
    tracing::warn!(
        group,
        topic,
        queue,
        "a group may have missed a delete; discard what it has built, and reset it"
    );
}

impl Session<'_> {
    /// A group's record for a queue, or else the one that its records for the ancestors imply.
    pub(super) fn record(&self, name: &str, queue: &Queue) -> Option<Cow<'_, CommittedOffset>> {
        let topic = queue.topic();
        if let Some(own) = self.committed(name, (topic.name(), topic.id()), queue.number()) {
            return Some(Cow::Borrowed(own));
        }
        let ancestors = self.in_ancestors(name, queue);
        let latest = ancestors.max_by_key(|it| (it.info.kind == OffsetKind::Bare, it.time))?;
        let notes = OffsetInfo { state: CommitState::Begun, missed_delete: None, ..latest.info };
        Some(Cow::Owned(CommittedOffset::new(
            topic.id(),
            latest.time,
            inherited(queue).place,
            notes,
        )))
    }

    fn in_ancestors<'s>(
        &'s self,
        name: &str,
        queue: &Queue,
    ) -> impl Iterator<Item = &'s CommittedOffset> {
        let topic = queue.topic();
        let ancestors = topic.core.ancestors(queue.number()).into_iter();
        ancestors.filter_map(move |number| self.committed(name, (topic.name(), topic.id()), number))
    }

    /// The place at which a group that keeps bare offsets has missed a delete in a queue.
    pub(super) fn missed(
        &self,
        name: &str,
        queue: &Queue,
        record: &CommittedOffset,
    ) -> Option<StoredPosition> {
        let position = position(record, &Share::Whole)?;
        let place = position.place;
        let dropped = queue.log().current().horizons.tombstones_dropped_to
            > place.offset.max(place.deletes_applied_to);
        let missed = if record.info.state == CommitState::Committed {
            // Retention and trims take tombstones too, but only a table depends on those.
            dropped || (is_lost(queue, &position) && queue.log().config().cleanup_policy.compacts())
        } else {
            // Of a group that never commits nothing is known, and after the hold nothing is assumed.
            let held = !self.has_passed(self.config().group_offsets_retention, record.time);
            let commits = |record: &CommittedOffset| record.info.state == CommitState::Committed;
            dropped && (held || self.in_ancestors(name, queue).any(commits))
        };
        record.info.missed_delete.or(missed.then_some(place))
    }

    pub(super) fn is_lost_in(&self, name: &str, queue: &Queue) -> bool {
        self.record(name, queue).is_some_and(|record| match record.info {
            OffsetInfo {
                kind: OffsetKind::Bare,
                state: CommitState::Begun | CommitState::Sentinel(_),
                ..
            } => self.missed(name, queue, &record).is_some(),
            OffsetInfo { missed_delete: Some(_), .. } => true,
            _ => position(&record, &Share::Whole).is_some_and(|it| is_lost(queue, &it)),
        })
    }

    /// Whether any of a group's stored places is lost. It reads no file.
    pub(super) fn is_lost(&self, name: &str) -> bool {
        let mut topics = self.stored(name).into_iter().flat_map(|group| &group.offsets);
        topics.any(|(topic, records)| match self.topic(topic) {
            Ok(topic) => reached(&topic, records).any(|queue| self.is_lost_in(name, &queue)),
            Err(_) => records
                .values()
                .any(|it| it.info.missed_delete.is_some() && self.is_current(topic, it)),
        })
    }

    /// Marks and logs each delete that a group with bare offsets has newly missed. Only topics that
    /// have lost messages since the last call are looked at.
    pub(super) fn mark_lost_groups(&mut self) -> Result<()> {
        let cores = self.store.catalog.cores();
        let changes: BTreeMap<_, _> =
            cores.iter().map(|core| (core.id(), core.changes())).collect();
        let changed =
            cores.iter().filter(|it| self.state.checked.get(&it.id()) != changes.get(&it.id()));
        let changed: BTreeSet<_> = changed.map(|core| core.name.as_str()).collect();
        let mut marks = Vec::new();
        for (name, group) in &self.state.journal.groups {
            let topics = group.offsets.iter().filter(|(topic, _)| changed.contains(topic.as_str()));
            let topics =
                topics.filter_map(|(topic, records)| Some((self.topic(topic).ok()?, records)));
            for (topic, records) in topics {
                let mark = |queue| Some((name.clone(), self.marked(name, &queue)?, queue));
                marks.extend(reached(&topic, records).filter_map(mark));
            }
        }
        for (name, record, queue) in marks {
            let (topic, queue) = (queue.topic().name(), queue.number());
            self.write(&name, vec![replacement(topic, queue, record)])?;
            log_mark(&name, topic, queue);
        }
        self.state.checked = changes;
        Ok(())
    }

    /// A group's record for a queue with its mark, if that is new.
    fn marked(&self, name: &str, queue: &Queue) -> Option<CommittedOffset> {
        let record = self.record(name, queue);
        let record = record
            .filter(|it| it.info.kind == OffsetKind::Bare && it.info.missed_delete.is_none())?;
        let notes =
            OffsetInfo { missed_delete: Some(self.missed(name, queue, &record)?), ..record.info };
        Some(CommittedOffset { info: notes, ..record.into_owned() })
    }
}

/// The queues that have one of a group's records, and their descendants.
fn reached(topic: &Topic, records: &BTreeMap<u32, CommittedOffset>) -> impl Iterator<Item = Queue> {
    let descendants = records.keys().flat_map(|number| topic.core.descendants(*number));
    let numbers: BTreeSet<_> = records.keys().copied().chain(descendants).collect();
    numbers.into_iter().filter_map(|number| topic.queue(number).ok())
}
