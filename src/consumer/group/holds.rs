//! Which tombstones wait for groups that keep bare offsets.
//!
//! Such a group holds a queue's tombstones from its place on, until `group.offsets.retention.ms`
//! after its last commit there or in an ancestor. With no place in a queue whose ancestor it reads,
//! it holds them all.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::registry::Session;
use crate::config::TopicId;
use crate::consumer::scope::Share;
use crate::env::TombstoneHold;
use crate::format::group::{CommittedOffset, OffsetKind};
use crate::topic::Core;

/// The bare records by queue, so that a question costs nothing for groups that read elsewhere.
#[derive(Default)]
pub(super) struct HoldIndex(BTreeMap<(TopicId, u32), BTreeMap<Arc<str>, Hold>>);

#[derive(Clone, Copy)]
struct Hold {
    from: u64,
    time: u64,
}

impl HoldIndex {
    pub(super) fn insert(&mut self, group: &Arc<str>, queue: u32, record: &CommittedOffset) {
        if record.info.kind == OffsetKind::Bare {
            let from = Share::Whole
                .resume(record)
                .map_or(0, |place| place.offset.max(place.deletes_applied_to));
            let hold = Hold { from, time: record.time };
            self.0.entry((record.topic, queue)).or_default().insert(group.clone(), hold);
        }
    }

    pub(super) fn remove(&mut self, group: &str, queue: u32, record: &CommittedOffset) {
        let key = (record.topic, queue);
        if let Some(holds) = self.0.get_mut(&key) {
            holds.remove(group);
            if holds.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    fn on(&self, topic: TopicId, queue: u32) -> impl Iterator<Item = (&Arc<str>, Hold)> {
        self.0.get(&(topic, queue)).into_iter().flatten().map(|(group, hold)| (group, *hold))
    }
}

impl Session<'_> {
    pub(super) fn lowest_hold(&self, topic: &Core, queue: u32) -> Option<TombstoneHold> {
        let (index, id) = (&self.state.journal.holds, topic.id());
        let retention = self.config().group_offsets_retention;
        let in_ancestors = topic.ancestors(queue).into_iter().flat_map(|it| index.on(id, it));
        let inherited = in_ancestors.filter_map(|(group, hold)| {
            let from = match self.committed(group, (&topic.name, id), queue) {
                Some(_) => index.0.get(&(id, queue))?.get(group)?.from,
                None => 0,
            };
            Some((group, Hold { from, ..hold }))
        });
        let holds = index.on(id, queue).chain(inherited);
        let current = holds.filter(|(_, hold)| !self.has_passed(retention, hold.time));
        let (group, hold) = current.min_by_key(|(_, hold)| hold.from)?;
        Some(TombstoneHold { from: hold.from, group: group.clone() })
    }
}
