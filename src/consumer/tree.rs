//! A topic's queues and their descent, at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::api::{Queue, Topic};
use crate::config::Routing;
use crate::error::{ErrorKind, Result};
use crate::group::position::is_drained;
use crate::queue::Position;
use crate::topic::QueueLineage;

/// Parents have lower numbers than their children, so the order of numbers is an order to read in.
pub(super) struct Tree {
    pub topic: Topic,
    /// The topic's count of changes, as it was no later than this.
    pub version: u64,
    pub nodes: BTreeMap<u32, Node>,
    /// Under key routing, how many points of the hash space each original queue owned.
    pub share: Option<u64>,
}

pub(super) struct Node {
    pub queue: Queue,
    pub lineage: QueueLineage,
}

impl Tree {
    pub(super) fn of(topic: &Topic) -> Result<Self> {
        loop {
            let version = topic.inner.changes();
            let (queues, lineage) = (topic.queues()?, topic.lineage()?);
            if topic.inner.changes() != version {
                continue;
            }
            let keyed = topic.config().routing == Routing::Key;
            let share = lineage.first().filter(|_| keyed).map(|first| first.hash_range.end);
            let node = |(queue, lineage): (Queue, _)| (queue.number(), Node { queue, lineage });
            let nodes = queues.into_iter().zip(lineage).map(node).collect();
            return Ok(Self { topic: topic.clone(), version, nodes, share });
        }
    }

    pub(super) fn is_current(&self) -> bool {
        self.topic.inner.changes() == self.version
    }

    pub(super) fn node(&self, queue: u32) -> Result<&Node> {
        let dir = &self.topic.inner.dir;
        let missing = || dir.error(ErrorKind::NotFound, format_args!("it has no queue {queue}"));
        self.nodes.get(&queue).ok_or_else(missing)
    }

    /// The original queues whose keys a queue has some of. Under manual routing, itself.
    pub(super) fn origins(&self, node: &Node) -> RangeInclusive<u32> {
        let QueueLineage { queue, hash_range: keys, .. } = &node.lineage;
        self.share.map_or(*queue..=*queue, |share| {
            (keys.start / share) as u32..=((keys.end - 1) / share) as u32
        })
    }

    /// The queues with an ancestor that is `marked`.
    pub(super) fn below(&self, marked: impl Fn(u32) -> bool) -> BTreeSet<u32> {
        let mut below = BTreeSet::new();
        for (number, node) in &self.nodes {
            if node.lineage.parents.iter().any(|parent| below.contains(parent) || marked(*parent)) {
                below.insert(*number);
            }
        }
        below
    }

    /// The queues with an ancestor that is still to be read from its place in `positions`.
    ///
    /// None of them may be past its start, or a key's older message could be the last delivered.
    pub(super) fn waiting(&self, positions: impl Fn(u32) -> Option<Position>) -> BTreeSet<u32> {
        self.below(|number| {
            positions(number).is_some_and(|at| !is_drained(self.nodes[&number].queue.log(), &at))
        })
    }

    /// The queues that held any of a queue's keys before it did, oldest first.
    pub(super) fn forerunners<'a>(&'a self, of: &'a Node) -> impl Iterator<Item = &'a Node> {
        let QueueLineage { queue, hash_range: keys, .. } = &of.lineage;
        let older = self.nodes.range(..*queue).map(|(_, node)| node);
        older.filter(|node| {
            node.lineage.hash_range.start < keys.end && keys.start < node.lineage.hash_range.end
        })
    }
}
