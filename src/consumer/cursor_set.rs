//! All of a consumer's cursors, and the order in which they may be read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use event_listener::EventListener;

use super::Seek;
use super::cursor::{QueueCursor, Replay, Subscription};
use super::lineage::{LineageNode, LineageSnapshot};
use super::scope::Scope;
use crate::error::{Error, ErrorKind, Result};
use crate::group::{LockedGroup, PositionCommit};
use crate::log::{Checkpoint, Messages, Position};

/// Each read is bounded in bytes, so this bounds a poll.
const MAX_READS_PER_POLL: usize = 64;

pub(super) struct CursorSet {
    pub lineage: LineageSnapshot,
    pub open: BTreeMap<u32, QueueCursor>,
    /// For a member, the parent queues that its group has not finished.
    pub unfinished_in_group: BTreeSet<u32>,
    /// Set when the set of readable cursors changes, and cleared by each fetch.
    pub assignment_changed: bool,
    /// The queue with which the next round begins, so that none starves.
    next_queue: u32,
}

/// One pass over the cursors.
#[derive(Default)]
pub(super) struct FetchRound {
    /// Each read that has messages, with its cursor's acknowledged position from before it.
    pub reads: Vec<(Position, Messages)>,
    /// Whether a read has stopped short of its queue's end.
    pub more: bool,
    /// The cursors that have reached the end as it was when they read.
    at_end: BTreeSet<u32>,
}

impl CursorSet {
    pub(super) fn new(lineage: LineageSnapshot) -> Self {
        let (open, unfinished_in_group) = Default::default();
        Self { lineage, open, unfinished_in_group, assignment_changed: false, next_queue: 0 }
    }

    pub(super) fn get(&mut self, queue: u32) -> Result<&mut QueueCursor> {
        let dir = &self.lineage.topic.inner.dir;
        let text = format_args!("queue {queue} is not one of this consumer's");
        self.open.get_mut(&queue).ok_or_else(|| dir.error(ErrorKind::NotFound, text))
    }

    /// Picks up a change to the topic's queues. True if there was one.
    pub(super) fn refresh_lineage(&mut self) -> Result<bool> {
        if self.lineage.is_current() {
            return Ok(false);
        }
        (self.lineage, self.assignment_changed) = (LineageSnapshot::of(&self.lineage.topic)?, true);
        for (number, cursor) in &mut self.open {
            // A queue may have been dropped and added again, which its position then shows.
            if let Some(node) = self.lineage.nodes.get(number)
                && !Arc::ptr_eq(node.queue.log(), cursor.queue.log())
            {
                cursor.queue = node.queue.clone();
            }
        }
        Ok(true)
    }

    /// Opens a cursor for each queue of `scope` that has none, at its position in `known` or else
    /// at its first. A dropped queue's cursor is closed, unless the queue was asked for by number.
    pub(super) fn open_missing(&mut self, scope: &Scope, known: Option<&Checkpoint>) {
        let Self { lineage, open, .. } = self;
        open.retain(|number, _| {
            matches!(scope, Scope::Queues(_)) || lineage.nodes.contains_key(number)
        });
        for (number, node, share) in scope.shares(lineage) {
            open.entry(number).or_insert_with(|| {
                let position = known.and_then(|known| known.get(number));
                let position = position.unwrap_or_else(|| node.first_position());
                QueueCursor::new(&node.queue, share, position)
            });
        }
    }

    /// Blocks the cursors that have an unfinished ancestor, and unblocks the others.
    ///
    /// A cursor that is blocked again is rewound, so that a key's latest message comes last.
    pub(super) fn update_blocking(&mut self) {
        self.open.values_mut().for_each(|cursor| self.assignment_changed |= cursor.update_state());
        let blocked = self.lineage.descendants(|queue| match self.open.get(&queue) {
            Some(cursor) => !cursor.is_finished(),
            None => self.unfinished_in_group.contains(&queue),
        });
        for (number, cursor) in &mut self.open {
            let unblocked = !blocked.contains(number);
            self.assignment_changed |= unblocked != cursor.unblocked;
            if cursor.unblocked && !unblocked {
                cursor.rewind();
            }
            cursor.unblocked = unblocked;
        }
    }

    /// Rewinds those of `queues` that are blocked. Bare offsets, a seek by time, or checkpoints of
    /// different ages may have put a child ahead of its parent.
    pub(super) fn rewind_blocked(&mut self, queues: impl Fn(u32) -> bool) {
        let blocked = self.open.iter_mut().filter(|(number, it)| queues(**number) && !it.unblocked);
        blocked.for_each(|(_, cursor)| cursor.rewind());
    }

    /// Reads each readable cursor once, until it has `max` messages.
    pub(super) fn read(&mut self, max: usize, subscription: &Subscription) -> FetchRound {
        let (mut round, mut remaining) = (FetchRound::default(), max);
        let mut bytes_left = subscription.max_poll_bytes.unwrap_or(usize::MAX).max(1);
        let round_robin =
            self.open.range(self.next_queue..).chain(self.open.range(..self.next_queue));
        let readable: Vec<_> =
            round_robin.filter(|(_, it)| it.is_readable()).map(|(n, _)| *n).collect();
        for number in readable {
            if remaining == 0 || bytes_left == 0 || round.reads.len() == MAX_READS_PER_POLL {
                break;
            }
            let Some(cursor) = self.open.get_mut(&number) else { continue };
            let before = cursor.acked_position();
            let Some(read) = cursor.read(remaining, bytes_left, subscription) else { continue };
            if read.is_caught_up() && cursor.replay.is_none() {
                round.at_end.insert(number);
            } else {
                round.more = true;
            }
            if !read.is_empty() {
                (remaining, self.next_queue) = (remaining - read.len(), number.wrapping_add(1));
                bytes_left = bytes_left.saturating_sub(read.held_bytes());
                round.reads.push((before, read));
            }
        }
        round
    }

    /// Writes their positions to a group that the consumer is no member of.
    pub(super) fn write_positions(
        &self,
        group: &mut LockedGroup<'_>,
        metadata: &str,
    ) -> Result<()> {
        let topic = &self.lineage.topic;
        // This fails if the topic was deleted.
        topic.inner.layout()?;
        if !self.open.is_empty() {
            group.check_no_members(topic.id())?;
        }
        let commits = self.open.values().map(|it| PositionCommit {
            position: it.acked_position(),
            share: &it.share,
            metadata,
        });
        group.commit(&topic.inner, commits)
    }

    pub(super) fn mark_committed(&mut self) {
        for cursor in self.open.values_mut() {
            (cursor.uncommitted, cursor.committed) =
                (!cursor.is_fully_acked(), cursor.acked_position());
            cursor.known_offset = cursor.committed.offset();
        }
    }

    pub(super) fn is_caught_up(&self, round: &FetchRound, subscription: &Subscription) -> bool {
        self.open
            .iter()
            .all(|(number, it)| round.at_end.contains(number) || it.is_caught_up(subscription))
    }

    /// Returns a read error that has not been reported yet, and marks it as reported.
    pub(super) fn check_new_errors(&mut self) -> Result<()> {
        let mut failures = self.open.values_mut().filter_map(|cursor| cursor.failure.as_mut());
        let Some(failure) = failures.find(|it| !it.reported) else { return Ok(()) };
        failure.reported = true;
        Err(failure.error.clone())
    }

    /// The read error of any cursor that is not paused, reported or not.
    pub(super) fn current_error(&self) -> Option<Error> {
        let wanted = self.open.values().filter(|cursor| !cursor.paused);
        wanted.filter_map(|cursor| cursor.failure.as_ref()).map(|it| it.error.clone()).next()
    }

    /// The events after which a round might bring something new.
    pub(super) fn listen(&self) -> Vec<EventListener> {
        // Even a cursor that cannot be read must notice when a split or merge drains it.
        let has_children = |number| {
            self.lineage.nodes.get(number).is_some_and(|it| !it.lineage.children.is_empty())
        };
        let watched =
            self.open.iter().filter(|(n, it)| it.is_readable() || (!it.drained && has_children(n)));
        watched.map(|(_, cursor)| cursor.queue.log().ends.listen()).collect()
    }

    /// The cursor that waits for the acknowledgement of the message with this queue and offset.
    pub(super) fn awaiting_ack(&mut self, (queue, offset): (u32, u64)) -> Option<&mut QueueCursor> {
        // A replay delivers messages of queues with lower numbers than its own.
        let mut cursors = self.open.range_mut(queue..).map(|(_, cursor)| cursor);
        cursors.find(|cursor| cursor.unacked.contains(&(queue, offset)))
    }

    /// Marks a message as handled, if that is expected.
    pub(super) fn ack(&mut self, message: (u32, u64)) {
        self.awaiting_ack(message).map(|cursor| cursor.unacked.remove(&message));
    }

    /// Undoes the last round, whose `reads` were never delivered.
    pub(super) fn take_back(&mut self, reads: &[Messages]) {
        reads.iter().flatten().for_each(|message| self.ack((message.queue(), message.offset())));
        self.open.values_mut().for_each(QueueCursor::take_back);
        self.update_blocking();
    }

    /// Moves some cursors, all or none.
    pub(super) fn seek(&mut self, queues: &[u32], to: Seek) -> Result<()> {
        let positions = queues.iter().map(|queue| to.position_in(&self.get(*queue)?.queue));
        for position in positions.collect::<Result<Vec<_>>>()? {
            self.get(position.queue())?.move_to(position);
        }
        self.update_blocking();
        self.rewind_blocked(|_| true);
        Ok(())
    }

    /// Starts over with all the keys of a queue: first in its ancestors, and then in the queue.
    pub(super) fn rebuild(&mut self, queue: u32, scope: &Scope) -> Result<()> {
        let before = self.get(queue)?.acked_position();
        let (lineage, node) = (&self.lineage, self.lineage.node(queue)?);
        let from_start = |node: &LineageNode| Ok((node.queue.clone(), node.queue.position(0)?));
        let ancestors = lineage.ancestors_with_keys_of(queue);
        let in_scope = ancestors.filter(|node| scope.share(node).is_some());
        let ancestors = in_scope.map(from_start).collect::<Result<_>>()?;
        // A descendant that has no other keys starts afresh too, since it can miss nothing either.
        let keys = &node.lineage.hash_range;
        let has_only_these_keys = |child: &u32| {
            let theirs = &lineage.nodes[child].lineage.hash_range;
            self.open.contains_key(child) && keys.start <= theirs.start && theirs.end <= keys.end
        };
        let descendants =
            lineage.descendants(|parent| parent == queue).into_iter().filter(has_only_these_keys);
        let starts =
            descendants.chain([queue]).map(|number| lineage.nodes[&number].queue.position(0));
        for position in starts.collect::<Result<Vec<_>>>()? {
            self.get(position.queue())?.move_to(position);
        }
        let cursor = self.get(queue)?;
        (cursor.replay, cursor.drained) = (Some(Replay { ancestors, before }), false);
        cursor.committed = before;
        self.update_blocking();
        Ok(())
    }
}
