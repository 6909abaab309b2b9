//! All of a consumer's cursors, and the order in which they may be read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use event_listener::EventListener;

use super::Seek;
use super::cursor::{Appetite, Cursor, Replay};
use super::scope::Scope;
use super::tree::{Node, Tree};
use crate::error::{Error, ErrorKind, Result};
use crate::message::MessageRef;
use crate::queue::{Checkpoint, Messages, Position};

/// Each read is bounded in bytes, so this bounds a poll.
const READS_IN_A_POLL: usize = 64;

pub(super) struct Cursors {
    pub tree: Tree,
    pub open: BTreeMap<u32, Cursor>,
    /// The sealed queues that other members have yet to finish.
    pub awaited: BTreeSet<u32>,
    /// Whether which cursors can be read has changed since this was last cleared.
    pub stirred: bool,
    /// Where the next round begins, so that no queue starves.
    turn: u32,
}

/// One pass over the cursors.
#[derive(Default)]
pub(super) struct Round {
    /// Each read that has messages, with its cursor's position to save before it.
    pub reads: Vec<(Position, Messages)>,
    /// Whether a read has stopped short of its queue's end.
    pub more: bool,
    /// The cursors that have reached the end as it was when they read.
    at_end: BTreeSet<u32>,
}

impl Cursors {
    pub(super) fn new(tree: Tree) -> Self {
        Self { tree, open: BTreeMap::new(), awaited: BTreeSet::new(), stirred: false, turn: 0 }
    }

    pub(super) fn get(&mut self, queue: u32) -> Result<&mut Cursor> {
        let dir = &self.tree.topic.inner.dir;
        let text = format_args!("queue {queue} is not one of this consumer's");
        self.open.get_mut(&queue).ok_or_else(|| dir.error(ErrorKind::NotFound, text))
    }

    /// Takes in a change of the topic's queues. True if there was one.
    pub(super) fn refresh(&mut self) -> Result<bool> {
        if self.tree.is_current() {
            return Ok(false);
        }
        (self.tree, self.stirred) = (Tree::of(&self.tree.topic)?, true);
        for (number, cursor) in &mut self.open {
            // A queue may have been dropped and added again, which its position then shows.
            if let Some(node) = self.tree.nodes.get(number)
                && !Arc::ptr_eq(node.queue.log(), cursor.queue.log())
            {
                cursor.queue = node.queue.clone();
            }
        }
        Ok(true)
    }

    /// Opens a cursor for each queue of `scope` that has none, where `known` says or else at its
    /// beginning. A dropped queue's cursor goes, unless it was asked for by number.
    pub(super) fn cover(&mut self, scope: &Scope, known: Option<&Checkpoint>) {
        let Self { tree, open, .. } = self;
        open.retain(|number, _| {
            matches!(scope, Scope::Queues(_)) || tree.nodes.contains_key(number)
        });
        for (number, node) in &tree.nodes {
            if let Some(share) = scope.share(tree, node).filter(|_| !open.contains_key(number)) {
                let position = known.and_then(|known| known.get(*number));
                let position = position.unwrap_or_else(|| node.unseen());
                open.insert(*number, Cursor::new(&node.queue, share, position));
            }
        }
    }

    /// Lets be read just the cursors whose ancestors are finished.
    ///
    /// One whose ancestor is to be read again goes back to its own start, so that a key's older
    /// message is never the last that is seen.
    pub(super) fn gate(&mut self) {
        self.open.values_mut().for_each(|cursor| self.stirred |= cursor.review());
        let blocked = self.tree.below(|queue| match self.open.get(&queue) {
            Some(cursor) => !cursor.is_finished(),
            None => self.awaited.contains(&queue),
        });
        for (number, cursor) in &mut self.open {
            let clear = !blocked.contains(number);
            self.stirred |= clear != cursor.clear;
            if cursor.clear && !clear {
                cursor.rewind();
            }
            cursor.clear = clear;
        }
    }

    /// Sends back to their starts those of `queues` that wait for an ancestor. Bare offsets, a time,
    /// or checkpoints of different ages may have put a child ahead.
    pub(super) fn rewind_blocked(&mut self, queues: impl Fn(u32) -> bool) {
        let blocked = self.open.iter_mut().filter(|(number, it)| queues(**number) && !it.clear);
        blocked.for_each(|(_, cursor)| cursor.rewind());
    }

    /// Reads each readable cursor once, until it has `max` messages.
    pub(super) fn read(&mut self, max: usize, appetite: &Appetite) -> Round {
        let (mut round, mut room) = (Round::default(), max);
        let in_turn = self.open.range(self.turn..).chain(self.open.range(..self.turn));
        let readable: Vec<_> =
            in_turn.filter(|(_, it)| it.is_readable()).map(|(n, _)| *n).collect();
        for number in readable {
            if room == 0 || round.reads.len() == READS_IN_A_POLL {
                break;
            }
            let Some(cursor) = self.open.get_mut(&number) else { continue };
            let before = cursor.done();
            let Some(read) = cursor.read(room, appetite) else { continue };
            if read.is_caught_up() && cursor.replay.is_none() {
                round.at_end.insert(number);
            } else {
                round.more = true;
            }
            if !read.is_empty() {
                (room, self.turn) = (room - read.len(), number.wrapping_add(1));
                round.reads.push((before, read));
            }
        }
        round
    }

    pub(super) fn is_caught_up(&self, round: &Round) -> bool {
        let caught_up = |(number, cursor): (&u32, &Cursor)| {
            round.at_end.contains(number) || cursor.is_caught_up()
        };
        self.open.iter().all(caught_up)
    }

    /// The error of a cursor that has not been returned yet, which it now is.
    pub(super) fn new_trouble(&mut self) -> Option<Error> {
        let mut troubles = self.open.values_mut().filter_map(|cursor| cursor.trouble.as_mut());
        let trouble = troubles.find(|trouble| !trouble.reported)?;
        trouble.reported = true;
        Some(trouble.error.clone())
    }

    /// The error of a cursor that is stopped by it, and not by a pause.
    pub(super) fn standing_trouble(&self) -> Option<Error> {
        let wanted = self.open.values().filter(|cursor| !cursor.paused);
        wanted.filter_map(|cursor| cursor.trouble.as_ref()).map(|it| it.error.clone()).next()
    }

    /// What fires when a round might bring something new.
    pub(super) fn listen(&self) -> Vec<EventListener> {
        let watched = self.open.values().filter(|cursor| {
            let sealed = |node: &Node| !node.lineage.children.is_empty();
            let ending = || self.tree.nodes.get(&cursor.queue.number()).is_some_and(sealed);
            cursor.is_readable() || (!cursor.drained && ending())
        });
        watched.map(|cursor| cursor.queue.log().listen()).collect()
    }

    /// The cursor that waits for a message's acknowledgement.
    pub(super) fn awaiting(&mut self, message: &MessageRef<'_>) -> Option<&mut Cursor> {
        // A replay delivers messages of queues with lower numbers than its own.
        let mut cursors = self.open.range_mut(message.queue()..).map(|(_, cursor)| cursor);
        cursors.find(|cursor| cursor.unacked.contains(&(message.queue(), message.offset())))
    }

    /// Moves some cursors, all or none.
    pub(super) fn seek(&mut self, queues: &[u32], to: Seek) -> Result<()> {
        let positions = queues.iter().map(|queue| to.position_in(&self.get(*queue)?.queue));
        for position in positions.collect::<Result<Vec<_>>>()? {
            self.get(position.queue())?.move_to(position);
        }
        self.gate();
        self.rewind_blocked(|_| true);
        Ok(())
    }

    /// Begins anew with all the keys of a queue, wherever their messages are.
    pub(super) fn rebuild(&mut self, queue: u32, scope: &Scope) -> Result<()> {
        let before = self.get(queue)?.done();
        let (tree, node) = (&self.tree, self.tree.node(queue)?);
        let begin = |node: &Node| Ok((node.queue.clone(), node.queue.position(0)?));
        let forerunners = tree.forerunners(node).filter(|node| scope.share(tree, node).is_some());
        let forerunners = forerunners.map(begin).collect::<Result<_>>()?;
        // A descendant with no other keys has nothing to miss either.
        let keys = &node.lineage.hash_range;
        let within = |child: &u32| {
            let theirs = &tree.nodes[child].lineage.hash_range;
            self.open.contains_key(child) && keys.start <= theirs.start && theirs.end <= keys.end
        };
        let descendants = tree.below(|parent| parent == queue).into_iter().filter(within);
        let anew = descendants.chain([queue]).map(|number| tree.nodes[&number].queue.position(0));
        for position in anew.collect::<Result<Vec<_>>>()? {
            self.get(position.queue())?.move_to(position);
        }
        let cursor = self.get(queue)?;
        (cursor.replay, cursor.drained) = (Some(Replay { forerunners, before }), false);
        self.gate();
        Ok(())
    }
}
