//! A consumer's side of being in a group: it holds a cursor for each queue that the team gives it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::cursor::Cursor;
use super::cursors::{Cursors, Round};
use super::tree::{Node, Tree};
use super::{AckMode, Seek};
use crate::api::Group;
use crate::config::TopicId;
use crate::error::{ErrorKind, Result};
use crate::group::position::rewound;
use crate::group::{
    Assignment, GroupKind, LockedGroup, MemberSession, PositionCommit, QueueAssignment, QueueShare,
    group_error,
};
use crate::queue::{Checkpoint, Position};
use crate::topic::TopicInner;

const MAX_NAME: usize = 255;

pub(super) struct Membership {
    group: Group,
    pub kind: GroupKind,
    topic: TopicId,
    seat: Arc<MemberSession>,
    /// The team's event.
    pub changed: Arc<Event>,
    /// When the team will change with nobody's doing.
    pub timer: Duration,
    /// Whether a queue is on its way here.
    pub expecting: bool,
    /// Its positions in queues that it does not hold: those it came with, and those it left off at.
    pub kept: Checkpoint,
    /// The queues in which what it keeps is only where the team began, and no position of its own.
    unread: BTreeSet<u32>,
    /// The queues that were taken from it with uncommitted messages, since its last commit.
    forfeited: Vec<u32>,
}

/// What a member knows, when it joins, of where to read.
pub(super) struct Arrival {
    pub known: Checkpoint,
    /// Where to begin in the other queues, by `start`.
    pub fresh: Checkpoint,
    /// Where the group began before, in the queues that it has read and not committed for.
    pub begun: Checkpoint,
    pub start: Seek,
    /// The queues with an ancestor that is still to be read.
    pub waiting: BTreeSet<u32>,
}

impl Arrival {
    /// Tells a new team where it begins. Later members have no say: a queue that they find unread
    /// was made while the team read the topic, so all of it is due.
    fn found(&self, team: &mut Assignment, tree: &Tree) {
        for (number, slot) in &mut team.queues {
            let has_parents = !tree.nodes[number].lineage.parents.is_empty();
            let matters =
                has_parents || self.start != Seek::Earliest || self.begun.get(*number).is_some();
            slot.start = self.fresh.get(*number).filter(|_| matters);
            match team.kind {
                GroupKind::Stored => slot.rereads = self.waiting.contains(number).into(),
                GroupKind::Checkpoint => slot.started_blocked = self.waiting.contains(number),
            }
        }
    }
}

impl Membership {
    pub(super) fn join(
        group: Group,
        kind: GroupKind,
        name: &str,
        tree: &Tree,
        arrival: Arrival,
    ) -> Result<Self> {
        if name.is_empty() || name.len() > MAX_NAME {
            let text = format_args!("a member's name is 1 to {MAX_NAME} bytes");
            return Err(group_error(ErrorKind::InvalidInput, group.name(), text));
        }
        let mut session = group.lock_refreshed()?;
        let team = session.assignment_to_join(kind, &tree.topic.inner)?;
        let founder = team.is_new();
        let (seat, changed) = (team.join(name), team.changed.clone());
        team.update_queues(tree.version, tree.nodes.values().map(|it| &it.lineage));
        if founder {
            arrival.found(team, tree);
        }
        let marked = session.refresh();
        let receipt = session.unlock();
        let (topic, kept, timer, forfeited) =
            (tree.topic.id(), arrival.known, Duration::MAX, Vec::new());
        let member = Self {
            group,
            kind,
            topic,
            seat,
            changed,
            timer,
            expecting: false,
            kept,
            unread: BTreeSet::new(),
            forfeited,
        };
        match marked.and_then(|()| receipt.wait()) {
            Ok(()) => Ok(member),
            Err(error) => member.leave().and(Err(error)),
        }
    }

    fn holds(&self, slot: &QueueAssignment) -> bool {
        slot.owner.as_ref() == Some(&self.seat.name)
    }

    /// Tells the team how its cursors stand, gives up what is wanted, and takes what it is given.
    pub(super) fn sync(&mut self, cursors: &mut Cursors, acks: AckMode) -> Result<()> {
        let group = self.group.clone();
        let mut session = group.lock()?;
        let team = session.advance(&self.seat)?;
        team.update_queues(cursors.tree.version, cursors.tree.nodes.values().map(|it| &it.lineage));
        self.drop_lost(team, cursors);
        self.report(team, cursors);
        self.release(team, cursors, acks);
        let adopted = self.adopt(&mut session, cursors)?;
        let team = session.advance(&self.seat)?;
        self.report(team, cursors);
        self.observe(team, cursors);
        if self.kind == GroupKind::Checkpoint {
            cursors.rewind_blocked(|queue| adopted.contains(&queue));
        }
        self.report(team, cursors);
        Ok(())
    }

    /// Closes the cursors of queues that have moved.
    fn drop_lost(&mut self, team: &Assignment, cursors: &mut Cursors) {
        cursors.open.retain(|number, cursor| {
            let slot = team.queues.get(number);
            let held = slot.is_some_and(|slot| self.holds(slot) && slot.generation == cursor.lease);
            if !held {
                self.forfeited.extend((cursor.dirty && slot.is_some()).then_some(*number));
                self.keep(cursor.done());
                cursors.stirred = true;
            }
            held
        });
    }

    fn keep(&mut self, position: Position) {
        if self.kind == GroupKind::Checkpoint {
            self.unread.remove(&position.queue());
            self.kept.put(position);
        }
    }

    fn report(&self, team: &mut Assignment, cursors: &Cursors) {
        let mut news = false;
        for (number, cursor) in &cursors.open {
            let held = team.queues.get_mut(number).filter(|slot| slot.generation == cursor.lease);
            let Some(slot) = held else { continue };
            let before = slot.is_finished(self.kind);
            (slot.uncommitted, slot.drained) = (cursor.dirty, cursor.is_finished());
            if slot.drained && !slot.uncommitted {
                slot.handoff = Some(cursor.position);
                if self.kind == GroupKind::Stored {
                    // With nothing to deliver, it has nothing to commit for a repeat either.
                    slot.committed_rereads = slot.committed_rereads.max(cursor.repeats);
                }
            }
            news |= slot.is_finished(self.kind) != before;
        }
        team.propagate_rereads();
        if news {
            team.notify();
        }
    }

    /// Gives up the queues that others are to have. With explicit acknowledgements it first waits
    /// for those, and for their commit, so that the move repeats nothing.
    fn release(&mut self, team: &mut Assignment, cursors: &mut Cursors, acks: AckMode) {
        cursors.open.retain(|number, cursor| {
            let Some(slot) = team.queues.get_mut(number) else { return true };
            let leaving = slot.target != slot.owner;
            cursors.stirred |= std::mem::replace(&mut cursor.leaving, leaving) != leaving;
            let stays = !leaving || (acks == AckMode::Explicit && cursor.dirty);
            if !stays {
                self.keep(cursor.done());
                slot.unassign();
                cursors.stirred = true;
            }
            stays
        });
    }

    /// Opens a cursor for each queue that has come, and returns their numbers.
    fn adopt(&mut self, session: &mut LockedGroup<'_>, cursors: &mut Cursors) -> Result<Vec<u32>> {
        let slots = session.advance(&self.seat)?.queues.iter().filter(|(_, slot)| self.holds(slot));
        let come = |n: &u32| !cursors.open.contains_key(n) && cursors.tree.nodes.contains_key(n);
        let adopted: Vec<_> = slots.map(|(number, _)| *number).filter(come).collect();
        if adopted.is_empty() {
            return Ok(adopted);
        }
        session.refresh()?;
        let stored = session.offsets_in(&cursors.tree.topic.inner).checkpoint();
        let team = session.advance(&self.seat)?;
        for number in &adopted {
            let node = &cursors.tree.nodes[number];
            let Some(slot) = team.queues.get_mut(number).filter(|it| self.holds(it)) else {
                continue;
            };
            let position = self.resume(node, slot, stored.get(*number));
            let name = &self.seat.name;
            let returning = slot.last_reader.replace(name.clone()).as_ref() == Some(name);
            let committed = [slot.handoff, stored.get(*number)].contains(&Some(position));
            let (lease, repeats) =
                (slot.generation, if committed { slot.committed_rereads } else { 0 });
            let mut cursor = Cursor::new(&node.queue, QueueShare::Whole, position);
            if slot.started_blocked && !committed && !returning {
                cursor.rewind();
            }
            cursors.open.insert(*number, Cursor { lease, repeats, ..cursor });
        }
        cursors.stirred = true;
        Ok(adopted)
    }

    /// Where to resume a queue. Each choice may repeat messages, and none skips any.
    fn resume(&self, node: &Node, slot: &QueueAssignment, stored: Option<Position>) -> Position {
        let own = self.kept.get(node.lineage.queue);
        // A member that comes back after a crash stands where its checkpoint does.
        let returning = slot.last_reader.as_ref() == Some(&self.seat.name);
        let brought =
            self.kind == GroupKind::Checkpoint && !self.unread.contains(&node.lineage.queue);
        let first = own.filter(|_| returning && brought);
        first.or(slot.handoff).or(stored).or(own).or(slot.start).unwrap_or_else(|| node.unseen())
    }

    /// Takes in what the others have finished, and what is yet to come.
    fn observe(&mut self, team: &Assignment, cursors: &mut Cursors) {
        let finished = |n: &u32| team.queues.get(n).is_some_and(|slot| slot.is_finished(self.kind));
        let sealed =
            cursors.tree.nodes.iter().filter(|(_, node)| !node.lineage.children.is_empty());
        cursors.awaited = sealed.map(|(number, _)| *number).filter(|n| !finished(n)).collect();
        for (number, cursor) in &mut cursors.open {
            let repeats = team.queues.get(number).map_or(0, |slot| slot.rereads);
            if std::mem::replace(&mut cursor.repeats, repeats) != repeats {
                cursor.rewind();
            }
        }
        cursors.gate();
        let coming = |slot: &QueueAssignment| {
            slot.target.as_ref() == Some(&self.seat.name) && !self.holds(slot)
        };
        self.expecting = team.queues.values().any(coming);
        self.timer = team.next_timeout();
        if self.kind == GroupKind::Checkpoint {
            // Whoever is given these after a restart of all members needs to know as much.
            for (number, slot) in &team.queues {
                let began = slot.start.filter(|_| self.kept.get(*number).is_none());
                let ended = slot.handoff.filter(|_| slot.drained && !slot.uncommitted);
                self.unread.extend(began.map(|_| *number));
                ended.or(began).into_iter().for_each(|position| self.kept.put(position));
            }
        }
    }

    /// Claims what a round has read. Messages of a queue that has moved meanwhile are dropped, and
    /// all are if the member was evicted or the store closed.
    pub(super) fn claim(&mut self, cursors: &mut Cursors, round: &mut Round) -> Result<()> {
        let group = self.group.clone();
        let mut session = group.lock();
        let session = session.as_mut().map_err(|error| error.clone());
        let mut team = session.and_then(|session| session.advance(&self.seat));
        round.reads.retain(|(before, _)| {
            let number = &before.queue();
            let lease = cursors.open.get(number).map(|cursor| cursor.lease);
            let slot = team.as_mut().ok().and_then(|team| team.queues.get_mut(number));
            let Some(slot) = slot.filter(|slot| Some(slot.generation) == lease) else {
                // The cursor is past what was delivered, so its position must not be kept.
                cursors.open.remove(number);
                self.keep(*before);
                cursors.stirred = true;
                return false;
            };
            (slot.uncommitted, slot.drained) = (true, false);
            if self.kind == GroupKind::Stored && slot.start.is_none() {
                // The group now knows values, so a later holder must not pass for a new reader.
                let start = cursors.open[number].queue.log().current().horizons.log_start;
                slot.start = Some(before.at(start.min(before.offset())));
            }
            true
        });
        team.map(drop)
    }

    /// Has the group remember where the team began, and returns those positions.
    pub(super) fn store_beginnings(&self, topic: &TopicInner) -> Result<Vec<Position>> {
        let mut session = self.group.lock_refreshed()?;
        let slots = session.advance(&self.seat)?.queues.values();
        let began: Vec<_> = slots.filter_map(|slot| slot.start).collect();
        let places = began.iter().map(|position| (*position, &QueueShare::Whole));
        session.record_starts(topic, places).map(|()| began)
    }

    /// Commits the positions of the queues that it still holds.
    pub(super) fn commit(&mut self, cursors: &mut Cursors, metadata: &str) -> Result<()> {
        let group = self.group.clone();
        let mut session = group.lock_refreshed()?;
        let team = session.advance(&self.seat)?;
        self.drop_lost(team, cursors);
        self.report(team, cursors);
        self.observe(team, cursors);
        if self.kind == GroupKind::Stored {
            self.store(&mut session, cursors, metadata)?;
        }
        // Nothing is advanced here: no queue may move between the commit and this record of it.
        if let Some(team) = session.assignment(self.topic) {
            let mut news = false;
            for (number, cursor) in &cursors.open {
                let Some(slot) = team.queues.get_mut(number) else { continue };
                news |= slot.uncommitted && (cursor.drained || slot.target != slot.owner);
                slot.handoff = (self.kind == GroupKind::Checkpoint).then(|| cursor.done());
                slot.committed_rereads = cursor.repeats;
                (slot.uncommitted, slot.drained) = (!cursor.is_settled(), cursor.is_finished());
            }
            if news {
                team.notify();
            }
        }
        let receipt = session.unlock();
        if self.kind == GroupKind::Stored {
            receipt.wait()?;
        }
        cursors.open.values_mut().for_each(|cursor| cursor.dirty = !cursor.is_settled());
        Ok(())
    }

    /// Says, once, that a commit has left out queues that were taken with messages delivered.
    pub(super) fn check_nothing_forfeited(&mut self) -> Result<()> {
        let queues = std::mem::take(&mut self.forfeited);
        if queues.is_empty() {
            return Ok(());
        }
        let what =
            format_args!("has lost queues {queues:?}, so it has committed only for its others");
        Err(self.seat.fenced(self.group.name(), what))
    }

    /// Stores its positions, and what a restart must know of other queues: where the team began in
    /// those that nobody has committed for, lest they pass for queues that were made later; the
    /// start of those whose ancestor is being read again; and the end of those that were finished
    /// with nothing to deliver, lest their children be repeated. Their holders may never commit.
    fn store(
        &self,
        session: &mut LockedGroup<'_>,
        cursors: &Cursors,
        metadata: &str,
    ) -> Result<()> {
        let topic = &cursors.tree.topic.inner;
        let stored = session.offsets_in(topic).checkpoint();
        let team = session.assignment(self.topic);
        let implied = team.map(|team| implied(team, &cursors.tree, &stored)).unwrap_or_default();
        let noted = |position: Position| {
            let before = session.offsets_in(topic).get(position.queue());
            let stands =
                stored.get(position.queue()).is_some_and(|it| it.offset() < position.offset());
            (position, before.filter(|_| stands).map(|it| it.metadata.clone()).unwrap_or_default())
        };
        let implied: Vec<_> = implied.into_iter().map(noted).collect();
        let implied = implied.iter().map(|(position, metadata)| (*position, &metadata[..]));
        let own = cursors.open.values().map(|cursor| (cursor.done(), metadata));
        let commit =
            |(position, metadata)| PositionCommit { position, share: &QueueShare::Whole, metadata };
        session.commit(topic, implied.chain(own).map(commit))
    }

    /// Leaves the team, whose other members get its queues at once.
    pub(super) fn leave(&self) -> Result<()> {
        let mut session = self.group.lock()?;
        if let Ok(team) = session.advance(&self.seat) {
            team.remove(&self.seat.name);
        }
        session.refresh()
    }
}

/// What any member's commit stores for the team's queues, in place of `stored`.
fn implied(team: &Assignment, tree: &Tree, stored: &Checkpoint) -> Vec<Position> {
    let finished = team.finished_with_ancestors();
    let position = |(&number, slot): (&u32, &QueueAssignment)| {
        let repeated = slot.rereads != slot.committed_rereads;
        let end = slot.handoff.filter(|_| finished.contains(&number) && !repeated);
        let Some(stored) = stored.get(number) else { return end.or(slot.start) };
        if repeated {
            let start = rewound(tree.nodes.get(&number)?.queue.log(), stored);
            start.filter(|start| start.offset() < stored.offset())
        } else {
            end.filter(|end| end.offset() > stored.offset())
        }
    };
    team.queues.iter().filter_map(position).collect()
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Ok(mut session) = self.group.lock()
            && let Ok(team) = session.advance(&self.seat)
        {
            team.mark_vanished(&self.seat);
        }
    }
}
