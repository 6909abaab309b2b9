//! Which tombstones the compactor must keep for groups that commit bare offsets.
//!
//! Such a group holds a queue's tombstones from its offset on, until `group.offsets.retention.ms`
//! after its last commit in that queue or in an ancestor. If it has a record only for an ancestor,
//! it holds all of the queue's tombstones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::registry::RegistryState;
use super::{QueueShare, TopicOffsets};
use crate::compaction::TombstoneHold;
use crate::config::TopicId;
use crate::format::group::{CommittedOffset, OffsetKind};
use crate::topic::TopicInner;

/// The bare records by queue, so that a lookup costs nothing for groups that read other queues.
#[derive(Default)]
pub(super) struct HoldIndex(BTreeMap<(TopicId, u32, Arc<str>), HoldEntry>);

#[derive(Clone, Copy)]
struct HoldEntry {
    from: u64,
    commit_time: u64,
}

impl HoldIndex {
    pub(super) fn insert(&mut self, group: &Arc<str>, queue: u32, record: &CommittedOffset) {
        if record.info.kind == OffsetKind::Bare {
            let place = QueueShare::Whole.resume(record);
            let from = place.map_or(0, |it| it.offset.max(it.deletes_applied_to));
            let entry = HoldEntry { from, commit_time: record.time };
            self.0.insert((record.topic, queue, group.clone()), entry);
        }
    }

    pub(super) fn remove(&mut self, group: &Arc<str>, queue: u32, record: &CommittedOffset) {
        self.0.remove(&(record.topic, queue, group.clone()));
    }

    /// The groups that have a bare record in any queue of a topic.
    pub(super) fn groups_on(&self, topic: TopicId) -> BTreeSet<&Arc<str>> {
        let from = self.0.range((topic, 0, Arc::default())..);
        from.map_while(|((t, _, group), _)| (*t == topic).then_some(group)).collect()
    }

    fn on(&self, topic: TopicId, queue: u32) -> impl Iterator<Item = (&Arc<str>, HoldEntry)> {
        let from = self.0.range((topic, queue, Arc::default())..);
        from.map_while(move |((t, q, group), it)| {
            ((*t, *q) == (topic, queue)).then_some((group, *it))
        })
    }
}

/// The unexpired hold on a queue that has the lowest offset.
pub(super) fn lowest(
    state: &RegistryState,
    topic: &TopicInner,
    queue: u32,
) -> Option<TombstoneHold> {
    let (index, id) = (&state.offsets.holds, topic.id());
    let in_ancestors = topic.ancestors(queue).into_iter().flat_map(|it| index.on(id, it));
    let inherited = in_ancestors.filter_map(|(group, entry)| {
        let from = match (TopicOffsets { state, group, topic }).get(queue) {
            Some(_) => index.0.get(&(id, queue, group.clone()))?.from,
            None => 0,
        };
        Some((group, HoldEntry { from, ..entry }))
    });
    let holds = index.on(id, queue).chain(inherited);
    let unexpired = holds.filter(|(_, entry)| !state.is_past_retention(entry.commit_time));
    let (group, entry) = unexpired.min_by_key(|(_, entry)| entry.from)?;
    Some(TombstoneHold { from: entry.from, group: group.clone() })
}
