//! Which queues, and which of their messages, are a consumer's.

use std::collections::BTreeSet;

use super::tree::{Node, Tree};
use crate::error::{Error, Result};
use crate::format::checkpoint::StoredPosition;
use crate::format::group::CommittedOffset;
use crate::message::MessageRef;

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

/// The part of one queue that a consumer reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Share {
    Whole,
    /// A merge has joined its keys with another task's. For each of the original queues from
    /// `first` on that went into the queue, whether it is this task's.
    Lanes {
        first: u32,
        mine: Vec<bool>,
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
    pub(super) fn share(&self, tree: &Tree, node: &Node) -> Option<Share> {
        match self {
            Self::All => Some(Share::Whole),
            Self::Queues(queues) => queues.contains(&node.lineage.queue).then_some(Share::Whole),
            Self::Task { index, count } => {
                let origins = tree.origins(node);
                let first = *origins.start();
                let mine: Vec<_> = origins.map(|origin| origin % count == *index).collect();
                if !mine.contains(&false) {
                    return Some(Share::Whole);
                }
                mine.contains(&true).then_some(Share::Lanes { first, mine })
            }
        }
    }
}

impl Share {
    /// Whether a message is in it. Those with no key go with the queue's lowest keys.
    pub(super) fn has(&self, message: &MessageRef<'_>, originals: u32) -> bool {
        let Self::Lanes { first, mine } = self else { return true };
        let origin = message.key().map_or(*first, |key| crate::topic::origin(key, originals));
        mine.get(origin.wrapping_sub(*first) as usize) == Some(&true)
    }

    /// What was committed for each of its lanes.
    fn places(&self, committed: &CommittedOffset) -> impl Iterator<Item = Option<StoredPosition>> {
        let wanted = move |lane: usize| match self {
            Self::Lanes { mine, .. } if mine.len() == committed.key_ranges.len() => mine[lane],
            _ => true,
        };
        let lanes = committed.key_ranges.iter().enumerate();
        lanes.filter(move |(lane, _)| wanted(*lane)).map(|(_, place)| *place)
    }

    /// Where its reader resumes: the least of what was committed for its lanes, if all have any.
    pub(super) fn resume(&self, committed: &CommittedOffset) -> Option<StoredPosition> {
        let least = |a: StoredPosition, b: StoredPosition| StoredPosition {
            offset: a.offset.min(b.offset),
            deletes_applied_to: a.deletes_applied_to.min(b.deletes_applied_to),
            loss_epoch: a.loss_epoch.min(b.loss_epoch),
            ..a
        };
        self.places(committed).reduce(|a, b| Some(least(a?, b?)))?
    }

    /// The lanes to store when its reader commits `place`. Other tasks' stay as they were.
    pub(super) fn commit(
        &self,
        place: StoredPosition,
        before: Option<&CommittedOffset>,
    ) -> Vec<Option<StoredPosition>> {
        let Self::Lanes { mine, .. } = self else { return vec![Some(place)] };
        let theirs = |lane: usize| match &before?.key_ranges[..] {
            [whole] => *whole,
            lanes => *lanes.get(lane)?,
        };
        let lanes = mine.iter().enumerate();
        lanes.map(|(lane, mine)| if *mine { Some(place) } else { theirs(lane) }).collect()
    }
}
