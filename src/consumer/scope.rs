//! Which queues, and which of their messages, are a consumer's.

use std::collections::BTreeSet;

use super::lineage::{LineageNode, LineageSnapshot};
use crate::error::{Error, Result};
use crate::group::QueueShare;
use crate::topic::QueueSet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    All,
    Queues(BTreeSet<u32>),
    /// Those of the set that exist.
    Among(QueueSet),
    Task {
        index: u32,
        count: u32,
    },
}

impl Scope {
    pub(super) fn check(&self, lineage: &LineageSnapshot) -> Result<()> {
        match self {
            Self::Task { index, count } if index >= count => Err(Error::invalid(format!(
                "there is no task {index} of {count}: tasks are numbered from 0"
            ))),
            Self::Queues(queues) => queues.iter().try_for_each(|it| lineage.node(*it).map(drop)),
            _ => Ok(()),
        }
    }

    /// The queues that it has any part of.
    pub(super) fn shares<'a>(
        &'a self,
        lineage: &'a LineageSnapshot,
    ) -> impl Iterator<Item = (u32, &'a LineageNode, QueueShare)> {
        lineage.nodes.iter().filter_map(|(number, node)| Some((*number, node, self.share(node)?)))
    }

    /// `None` if it has no part of the queue.
    pub(super) fn share(&self, node: &LineageNode) -> Option<QueueShare> {
        let ranges = node.key_ranges.clone();
        let owned: Vec<_> = match self {
            Self::All => return Some(QueueShare::Whole),
            Self::Queues(queues) => vec![queues.contains(&node.lineage.queue)],
            Self::Among(queues) => vec![queues.contains(node.lineage.queue)],
            Self::Task { index, count } => ranges.map(|range| range % count == *index).collect(),
        };
        if !owned.contains(&false) {
            return Some(QueueShare::Whole);
        }
        let first = *node.key_ranges.start();
        owned.contains(&true).then_some(QueueShare::KeyRanges { first, owned })
    }
}
