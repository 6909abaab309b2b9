//! Where a new consumer starts in each queue.

use std::collections::BTreeSet;

use super::Seek;
use super::lineage::{LineageNode, LineageSnapshot};
use super::scope::Scope;
use crate::api::Group;
use crate::error::Result;
use crate::group::{Assignment, GroupKind};
use crate::log::Checkpoint;

pub(super) struct StartPositions {
    /// Positions to resume from: the group's commits, else the checkpoint's, and the first position
    /// of each queue that descends from one which was read.
    pub known: Checkpoint,
    /// Positions in the other queues, chosen by `seek`.
    pub fresh: Checkpoint,
    /// Where the group started earlier, in the queues that it has read but not committed for.
    recorded: Checkpoint,
    seek: Seek,
    /// The queues with an ancestor that is still to be read.
    blocked: BTreeSet<u32>,
}

impl StartPositions {
    /// `start_at` counts only if there is neither a checkpoint nor any commit to resume from.
    pub(super) fn find(
        lineage: &LineageSnapshot,
        scope: &Scope,
        group: Option<&Group>,
        checkpoint: Option<Checkpoint>,
        start_at: Seek,
    ) -> Result<Self> {
        let empty = Checkpoint::empty(lineage.topic.id());
        let (mut resuming, mut recorded) = (checkpoint.is_some(), empty.clone());
        let (mut known, mut fresh) = (checkpoint.unwrap_or(empty.clone()), empty);
        if let Some(group) = group.map(Group::lock_refreshed).transpose()? {
            let offsets = group.offsets_in(&lineage.topic.inner);
            for (number, _, share) in scope.shares(lineage) {
                if let Some(committed) = offsets.committed_position(number, &share) {
                    resuming = true;
                    known.put(committed);
                }
                offsets.start_position(number, &share).into_iter().for_each(|it| recorded.put(it));
            }
        }
        let seek = if resuming { Seek::Earliest } else { start_at };
        let start_in = |node: &LineageNode, seek: Seek| match recorded.get(node.lineage.queue) {
            Some(earlier) => seek.position_after(earlier, &node.queue),
            None => seek.position_in(&node.queue),
        };
        // All of a queue is due if the reader has already been in one of its ancestors.
        let mut inherited = lineage.descendants(|queue| known.get(queue).is_some());
        let newer = lineage.descendants(|queue| recorded.get(queue).is_some());
        inherited.extend(newer.into_iter().filter(|queue| recorded.get(*queue).is_none()));
        for (number, node, _) in scope.shares(lineage) {
            match (known.get(number), inherited.contains(&number)) {
                (Some(_), _) => {}
                (None, true) => known.put(node.first_position()),
                // A queue that will not open stops only itself, and says why when it is read.
                (None, false) if seek == Seek::Earliest => {
                    fresh.put(start_in(node, seek).unwrap_or_else(|_| node.first_position()));
                }
                (None, false) => fresh.put(start_in(node, seek)?),
            }
        }
        let blocked = lineage.blocked(|queue| known.get(queue).or(fresh.get(queue)));
        for (number, node, _) in scope.shares(lineage) {
            if seek != Seek::Earliest && blocked.contains(&number) && !inherited.contains(&number) {
                fresh.put(start_in(node, Seek::Earliest)?);
            }
        }
        Ok(Self { known, fresh, recorded, seek, blocked })
    }

    /// Sets where a group starts, for its first member. Later members have no say: a queue that
    /// they find unread was created while the group was reading the topic, so all of it is due.
    pub(super) fn initialize(&self, assignment: &mut Assignment, lineage: &LineageSnapshot) {
        for (number, queue) in &mut assignment.queues {
            let has_parents = !lineage.nodes[number].lineage.parents.is_empty();
            let matters =
                has_parents || self.seek != Seek::Earliest || self.recorded.get(*number).is_some();
            queue.start = self.fresh.get(*number).filter(|_| matters);
            match assignment.kind {
                GroupKind::Stored => queue.rereads = self.blocked.contains(number).into(),
                GroupKind::Checkpoint => queue.started_blocked = self.blocked.contains(number),
            }
        }
    }
}
