//! Which queues, and which of their messages, are a consumer's.

use std::collections::BTreeSet;

use super::lineage::{LineageNode, LineageSnapshot};
use crate::error::{Error, Result};
use crate::group::QueueShare;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Scope {
    #[default]
    All,
    Queues(BTreeSet<u32>),
    /// The keys of the original queues whose number is `index` modulo `count`.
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
            Self::Queues(queues) => {
                queues.iter().try_for_each(|queue| lineage.node(*queue).map(drop))
            }
            _ => Ok(()),
        }
    }

    /// The queues that it has any part of.
    pub(super) fn shares<'a>(
        &'a self,
        lineage: &'a LineageSnapshot,
    ) -> impl Iterator<Item = (u32, &'a LineageNode, QueueShare)> {
        lineage
            .nodes
            .iter()
            .filter_map(|(number, node)| Some((*number, node, self.share(lineage, node)?)))
    }

    /// `None` if it has no part of the queue.
    pub(super) fn share(
        &self,
        lineage: &LineageSnapshot,
        node: &LineageNode,
    ) -> Option<QueueShare> {
        match self {
            Self::All => Some(QueueShare::Whole),
            Self::Queues(queues) => {
                queues.contains(&node.lineage.queue).then_some(QueueShare::Whole)
            }
            Self::Task { index, count } => {
                let key_ranges = lineage.key_ranges(node);
                let first = *key_ranges.start();
                let owned: Vec<_> = key_ranges.map(|range| range % count == *index).collect();
                if !owned.contains(&false) {
                    return Some(QueueShare::Whole);
                }
                owned.contains(&true).then_some(QueueShare::KeyRanges { first, owned })
            }
        }
    }
}
