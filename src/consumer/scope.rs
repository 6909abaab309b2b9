//! Which queues, and which of their messages, are a consumer's.

use std::collections::BTreeSet;

use super::tree::{Node, Tree};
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
    pub(super) fn check(&self, tree: &Tree) -> Result<()> {
        match self {
            Self::Task { index, count } if index >= count => Err(Error::invalid(format!(
                "there is no task {index} of {count}: tasks are numbered from 0"
            ))),
            Self::Queues(queues) => queues.iter().try_for_each(|queue| tree.node(*queue).map(drop)),
            _ => Ok(()),
        }
    }

    /// `None` if it has no part of the queue.
    pub(super) fn share(&self, tree: &Tree, node: &Node) -> Option<QueueShare> {
        match self {
            Self::All => Some(QueueShare::Whole),
            Self::Queues(queues) => {
                queues.contains(&node.lineage.queue).then_some(QueueShare::Whole)
            }
            Self::Task { index, count } => {
                let origins = tree.origins(node);
                let first = *origins.start();
                let owned: Vec<_> = origins.map(|origin| origin % count == *index).collect();
                if !owned.contains(&false) {
                    return Some(QueueShare::Whole);
                }
                owned.contains(&true).then_some(QueueShare::KeyRanges { first, owned })
            }
        }
    }
}
