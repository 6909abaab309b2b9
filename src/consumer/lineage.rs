//! A snapshot of a topic's queues, and of the splits and merges that relate them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use crate::api::{Queue, Topic};
use crate::error::{ErrorKind, Result};
use crate::group::position::is_drained;
use crate::log::Position;
use crate::topic::QueueLineage;

/// Parents have lower numbers than their children, so ascending order visits parents first.
pub(super) struct LineageSnapshot {
    pub topic: Topic,
    /// The topic's change count when the snapshot was taken.
    pub version: u64,
    pub nodes: BTreeMap<u32, LineageNode>,
}

pub(super) struct LineageNode {
    pub queue: Queue,
    pub lineage: QueueLineage,
    /// The original queues that it has keys of. Under manual routing, just itself.
    pub key_ranges: RangeInclusive<u32>,
}

impl LineageSnapshot {
    pub(super) fn of(topic: &Topic) -> Result<Self> {
        loop {
            let version = topic.inner.changes();
            let (queues, lineage) = (topic.queues()?, topic.lineage()?);
            if topic.inner.changes() != version {
                continue;
            }
            // The original queues' hash ranges have one length, which is 0 under manual routing.
            let len = lineage.first().map_or(0, |first| first.hash_range.end);
            let node = |(queue, lineage): (Queue, QueueLineage)| {
                let range_of =
                    |hash: u64| hash.checked_div(len).map_or(lineage.queue, |it| it as u32);
                let Range { start, end } = lineage.hash_range;
                let key_ranges = range_of(start)..=range_of(end.saturating_sub(1));
                (lineage.queue, LineageNode { queue, lineage, key_ranges })
            };
            let nodes = queues.into_iter().zip(lineage).map(node).collect();
            return Ok(Self { topic: topic.clone(), version, nodes });
        }
    }

    pub(super) fn is_current(&self) -> bool {
        self.topic.inner.changes() == self.version
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &QueueLineage> {
        self.nodes.values().map(|node| &node.lineage)
    }

    pub(super) fn node(&self, queue: u32) -> Result<&LineageNode> {
        let dir = &self.topic.inner.dir;
        let missing = || dir.error(ErrorKind::NotFound, format_args!("it has no queue {queue}"));
        self.nodes.get(&queue).ok_or_else(missing)
    }

    /// The queues with an ancestor for which `is_root` holds.
    pub(super) fn descendants(&self, is_root: impl Fn(u32) -> bool) -> BTreeSet<u32> {
        let mut found = BTreeSet::new();
        for (number, node) in &self.nodes {
            if node.lineage.parents.iter().any(|parent| found.contains(parent) || is_root(*parent))
            {
                found.insert(*number);
            }
        }
        found
    }

    /// The queues with an ancestor that is still to be read from its entry in `positions`.
    ///
    /// None of them may be past its start, or a key's older message could be the last delivered.
    pub(super) fn blocked(&self, positions: impl Fn(u32) -> Option<Position>) -> BTreeSet<u32> {
        self.descendants(|number| {
            positions(number).is_some_and(|at| !is_drained(self.nodes[&number].queue.log(), &at))
        })
    }

    /// The queues that owned any of a queue's keys before it did, oldest first.
    pub(super) fn ancestors_with_keys_of(&self, queue: u32) -> impl Iterator<Item = &LineageNode> {
        let keys = &self.nodes[&queue].lineage.hash_range;
        let overlaps = |other: &Range<u64>| other.start < keys.end && keys.start < other.end;
        let older = self.nodes.range(..queue).map(|(_, node)| node);
        older.filter(move |node| overlaps(&node.lineage.hash_range))
    }
}
