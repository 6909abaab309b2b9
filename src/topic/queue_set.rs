//! The queues that a read covers.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Layout;
use crate::error::Result;
use crate::queue::QueueInner;

/// All of a topic's queues, or those with some numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum QueueSet {
    #[default]
    All,
    Only(Arc<BTreeSet<u32>>),
}

impl QueueSet {
    #[inline]
    pub(crate) fn contains(&self, number: u32) -> bool {
        match self {
            Self::All => true,
            Self::Only(numbers) => numbers.contains(&number),
        }
    }

    pub(super) fn of<'a>(&self, layout: &'a Layout) -> impl Iterator<Item = &'a Arc<QueueInner>> {
        layout.queues.iter().filter(|queue| self.contains(queue.log.number))
    }

    /// A key's latest message can be told only from all the queues that have owned the key.
    pub(crate) fn check_closed(&self, layout: &Layout) -> Result<()> {
        for node in &layout.file.nodes {
            let is_apart = |it: &&u32| self.contains(**it) != self.contains(node.number);
            if let Some(parent) = node.parents.iter().find(is_apart) {
                return Err(layout.invalid(format_args!(
                    "queue {} was made from queue {parent}, so select both or neither",
                    node.number
                )));
            }
        }
        Ok(())
    }
}
