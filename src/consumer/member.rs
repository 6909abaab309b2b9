//! A consumer's side of being in a group: it holds a cursor for each queue that the team gives it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::cursor::{Cursor, rewound};
use super::cursors::{Cursors, Round};
use super::group::{Commit, Group, GroupKind, Receipt, Seat, Session, Slot, Team};
use super::scope::Share;
use super::tree::{Node, Tree};
use super::{AckMode, Seek};
use crate::config::TopicId;
use crate::error::{Error, ErrorKind, Result};
use crate::queue::{Checkpoint, Position};

const MAX_NAME: usize = 255;

pub(super) struct Membership {
    group: Group,
    pub kind: GroupKind,
    topic: TopicId,
    seat: Arc<Seat>,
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
    fn found(&self, team: &mut Team, tree: &Tree) {
        for (number, slot) in &mut team.slots {
            let has_parents = !tree.nodes[number].lineage.parents.is_empty();
            let matters =
                has_parents || self.start != Seek::Earliest || self.begun.get(*number).is_some();
            slot.began = self.fresh.get(*number).filter(|_| matters);
            match team.kind {
                GroupKind::Stored => slot.repeats = self.waiting.contains(number).into(),
                GroupKind::Checkpoint => slot.began_blocked = self.waiting.contains(number),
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
            return Err(group.error(ErrorKind::InvalidInput, text));
        }
        let mut session = group.session()?;
        let team = session.enlist(group.name(), kind, &tree.topic)?;
        let founder = team.is_new();
        let (seat, changed) = (team.join(name), team.changed.clone());
        team.reshape(tree);
        if founder {
            arrival.found(team, tree);
        }
        let marked = session.refresh(group.name());
        let receipt = session.finish();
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

    /// The time on the clock's timer, and the grace period.
    fn clock(&self) -> (Duration, Duration) {
        let store = &self.group.store;
        (store.shared().dir.env.clock.elapsed(), store.config().group_grace)
    }

    /// Its team, as of now.
    fn team<'a>(&self, session: &'a mut Session<'_>) -> Result<&'a mut Team> {
        let (now, grace) = self.clock();
        let team = session.team(self.group.name(), self.topic).filter(|team| team.has(&self.seat));
        let team = team.ok_or_else(|| {
            self.fenced(format_args!("was evicted, or replaced by a new one of its name"))
        })?;
        team.advance(now, grace);
        Ok(team)
    }

    fn fenced(&self, what: std::fmt::Arguments<'_>) -> Error {
        self.group.error(ErrorKind::Fenced, format_args!("member {:?} {what}", self.seat.name))
    }

    fn holds(&self, slot: &Slot) -> bool {
        slot.holder.as_ref() == Some(&self.seat.name)
    }

    /// Tells the team how its cursors stand, gives up what is wanted, and takes what it is given.
    pub(super) fn sync(&mut self, cursors: &mut Cursors, acks: AckMode) -> Result<()> {
        let group = self.group.clone();
        let mut session = group.lock()?;
        let team = self.team(&mut session)?;
        team.reshape(&cursors.tree);
        self.drop_lost(team, cursors);
        self.report(team, cursors);
        self.release(team, cursors, acks);
        let adopted = self.adopt(&mut session, cursors)?;
        let team = self.team(&mut session)?;
        self.report(team, cursors);
        self.observe(team, cursors);
        if self.kind == GroupKind::Checkpoint {
            cursors.rewind_blocked(|queue| adopted.contains(&queue));
        }
        self.report(team, cursors);
        Ok(())
    }

    /// Closes the cursors of queues that have moved.
    fn drop_lost(&mut self, team: &Team, cursors: &mut Cursors) {
        cursors.open.retain(|number, cursor| {
            let slot = team.slots.get(number);
            let held = slot.is_some_and(|slot| self.holds(slot) && slot.lease == cursor.lease);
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

    fn report(&self, team: &mut Team, cursors: &Cursors) {
        let mut news = false;
        for (number, cursor) in &cursors.open {
            let held = team.slots.get_mut(number).filter(|slot| slot.lease == cursor.lease);
            let Some(slot) = held else { continue };
            let before = slot.is_finished(self.kind);
            (slot.dirty, slot.drained) = (cursor.dirty, cursor.is_finished());
            if slot.drained && !slot.dirty {
                slot.handed = Some(cursor.position);
                if self.kind == GroupKind::Stored {
                    // With nothing to deliver, it has nothing to commit for a repeat either.
                    slot.committed_repeats = slot.committed_repeats.max(cursor.repeats);
                }
            }
            news |= slot.is_finished(self.kind) != before;
        }
        team.note_repeats();
        if news {
            team.notify();
        }
    }

    /// Gives up the queues that others are to have. With explicit acknowledgements it first waits
    /// for those, and for their commit, so that the move repeats nothing.
    fn release(&mut self, team: &mut Team, cursors: &mut Cursors, acks: AckMode) {
        cursors.open.retain(|number, cursor| {
            let Some(slot) = team.slots.get_mut(number) else { return true };
            let leaving = slot.target != slot.holder;
            cursors.stirred |= std::mem::replace(&mut cursor.leaving, leaving) != leaving;
            let stays = !leaving || (acks == AckMode::Explicit && cursor.dirty);
            if !stays {
                self.keep(cursor.done());
                slot.vacate();
                cursors.stirred = true;
            }
            stays
        });
    }

    /// Opens a cursor for each queue that has come, and returns their numbers.
    fn adopt(&mut self, session: &mut Session<'_>, cursors: &mut Cursors) -> Result<Vec<u32>> {
        let slots = self.team(session)?.slots.iter().filter(|(_, slot)| self.holds(slot));
        let come = |n: &u32| !cursors.open.contains_key(n) && cursors.tree.nodes.contains_key(n);
        let adopted: Vec<_> = slots.map(|(number, _)| *number).filter(come).collect();
        if adopted.is_empty() {
            return Ok(adopted);
        }
        session.refresh(self.group.name())?;
        let stored = session.checkpoint(self.group.name(), &cursors.tree.topic);
        let team = self.team(session)?;
        for number in &adopted {
            let node = &cursors.tree.nodes[number];
            let Some(slot) = team.slots.get_mut(number).filter(|it| self.holds(it)) else {
                continue;
            };
            let position = self.resume(node, slot, stored.get(*number));
            let name = &self.seat.name;
            let returning = slot.last_reader.replace(name.clone()).as_ref() == Some(name);
            let committed = [slot.handed, stored.get(*number)].contains(&Some(position));
            let (lease, repeats) = (slot.lease, if committed { slot.committed_repeats } else { 0 });
            let mut cursor = Cursor::new(&node.queue, Share::Whole, position);
            if slot.began_blocked && !committed && !returning {
                cursor.rewind();
            }
            cursors.open.insert(*number, Cursor { lease, repeats, ..cursor });
        }
        cursors.stirred = true;
        Ok(adopted)
    }

    /// Where to resume a queue. Each choice may repeat messages, and none skips any.
    fn resume(&self, node: &Node, slot: &Slot, stored: Option<Position>) -> Position {
        let own = self.kept.get(node.lineage.queue);
        // A member that comes back after a crash stands where its checkpoint does.
        let returning = slot.last_reader.as_ref() == Some(&self.seat.name);
        let brought =
            self.kind == GroupKind::Checkpoint && !self.unread.contains(&node.lineage.queue);
        let first = own.filter(|_| returning && brought);
        first.or(slot.handed).or(stored).or(own).or(slot.began).unwrap_or_else(|| node.unseen())
    }

    /// Takes in what the others have finished, and what is yet to come.
    fn observe(&mut self, team: &Team, cursors: &mut Cursors) {
        let finished = |n: &u32| team.slots.get(n).is_some_and(|slot| slot.is_finished(self.kind));
        let sealed =
            cursors.tree.nodes.iter().filter(|(_, node)| !node.lineage.children.is_empty());
        cursors.awaited = sealed.map(|(number, _)| *number).filter(|n| !finished(n)).collect();
        for (number, cursor) in &mut cursors.open {
            let repeats = team.slots.get(number).map_or(0, |slot| slot.repeats);
            if std::mem::replace(&mut cursor.repeats, repeats) != repeats {
                cursor.rewind();
            }
        }
        cursors.gate();
        let coming =
            |slot: &Slot| slot.target.as_ref() == Some(&self.seat.name) && !self.holds(slot);
        self.expecting = team.slots.values().any(coming);
        self.timer = team.next_timer(self.clock().1);
        if self.kind == GroupKind::Checkpoint {
            // Whoever is given these after a restart of all members needs to know as much.
            for (number, slot) in &team.slots {
                let began = slot.began.filter(|_| self.kept.get(*number).is_none());
                let ended = slot.handed.filter(|_| slot.drained && !slot.dirty);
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
        let mut team = session.and_then(|session| self.team(session));
        round.reads.retain(|(before, _)| {
            let number = &before.queue();
            let lease = cursors.open.get(number).map(|cursor| cursor.lease);
            let slot = team.as_mut().ok().and_then(|team| team.slots.get_mut(number));
            let Some(slot) = slot.filter(|slot| Some(slot.lease) == lease) else {
                // The cursor is past what was delivered, so its position must not be kept.
                cursors.open.remove(number);
                self.keep(*before);
                cursors.stirred = true;
                return false;
            };
            (slot.dirty, slot.drained) = (true, false);
            if self.kind == GroupKind::Stored && slot.began.is_none() {
                // The group now knows values, so a later holder must not pass for a new reader.
                let start = cursors.open[number].queue.log().current().horizons.log_start;
                slot.began = Some(before.at(start.min(before.offset())));
            }
            true
        });
        team.map(drop)
    }

    /// Has the group remember where the team began, and returns those positions.
    pub(super) fn store_beginnings(&self, topic: &str) -> Result<Vec<Position>> {
        let mut session = self.group.session()?;
        let slots = self.team(&mut session)?.slots.values();
        let began: Vec<_> = slots.filter_map(|slot| slot.began).collect();
        let places = began.iter().map(|position| (*position, &Share::Whole));
        session.begin(self.group.name(), topic, places).map(|()| began)
    }

    /// Commits the positions of the queues that it still holds.
    pub(super) fn commit(&mut self, cursors: &mut Cursors, metadata: &str) -> Result<()> {
        let group = self.group.clone();
        let mut session = group.session()?;
        let team = self.team(&mut session)?;
        self.drop_lost(team, cursors);
        self.report(team, cursors);
        self.observe(team, cursors);
        if self.kind == GroupKind::Stored {
            self.store(&mut session, cursors, metadata)?;
        }
        // Nothing is advanced here: no queue may move between the commit and this record of it.
        if let Some(team) = session.team(group.name(), self.topic) {
            let mut news = false;
            for (number, cursor) in &cursors.open {
                let Some(slot) = team.slots.get_mut(number) else { continue };
                news |= slot.dirty && (cursor.drained || slot.target != slot.holder);
                slot.handed = (self.kind == GroupKind::Checkpoint).then(|| cursor.done());
                slot.committed_repeats = cursor.repeats;
                (slot.dirty, slot.drained) = (!cursor.is_settled(), cursor.is_finished());
            }
            if news {
                team.notify();
            }
        }
        let receipt = session.finish();
        if self.kind == GroupKind::Stored { receipt } else { Receipt::default() }.wait()?;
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
        Err(self.fenced(what))
    }

    /// Stores its positions, and what a restart must know of other queues: where the team began in
    /// those that nobody has committed for, lest they pass for queues that were made later; the
    /// start of those whose ancestor is being read again; and the end of those that were finished
    /// with nothing to deliver, lest their children be repeated. Their holders may never commit.
    fn store(&self, session: &mut Session<'_>, cursors: &Cursors, metadata: &str) -> Result<()> {
        let (name, topic) = (self.group.name(), &cursors.tree.topic);
        let stored = session.checkpoint(name, topic);
        let team = session.team(name, self.topic);
        let implied = team.map(|team| implied(team, &cursors.tree, &stored)).unwrap_or_default();
        let noted = |position: Position| {
            let before = session.committed(name, (topic.name(), self.topic), position.queue());
            let stands =
                stored.get(position.queue()).is_some_and(|it| it.offset() < position.offset());
            (position, before.filter(|_| stands).map(|it| it.metadata.clone()).unwrap_or_default())
        };
        let implied: Vec<_> = implied.into_iter().map(noted).collect();
        let implied = implied.iter().map(|(position, metadata)| (*position, &metadata[..]));
        let own = cursors.open.values().map(|cursor| (cursor.done(), metadata));
        let commit = |(position, metadata)| Commit {
            topic: topic.name(),
            position,
            share: &Share::Whole,
            metadata,
        };
        session.commit(name, &implied.chain(own).map(commit).collect::<Vec<_>>())
    }

    /// Leaves the team, whose other members get its queues at once.
    pub(super) fn leave(&self) -> Result<()> {
        let mut session = self.group.lock()?;
        if let Ok(team) = self.team(&mut session) {
            team.remove(&self.seat.name, self.clock().0);
        }
        session.refresh(self.group.name())
    }
}

/// What any member's commit stores for the team's queues, in place of `stored`.
fn implied(team: &Team, tree: &Tree, stored: &Checkpoint) -> Vec<Position> {
    let finished = team.finished_lines();
    let position = |(&number, slot): (&u32, &Slot)| {
        let repeated = slot.repeats != slot.committed_repeats;
        let end = slot.handed.filter(|_| finished.contains(&number) && !repeated);
        let Some(stored) = stored.get(number) else { return end.or(slot.began) };
        if repeated {
            let start = rewound(&tree.nodes.get(&number)?.queue, stored);
            start.filter(|start| start.offset() < stored.offset())
        } else {
            end.filter(|end| end.offset() > stored.offset())
        }
    };
    team.slots.iter().filter_map(position).collect()
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Ok(mut session) = self.group.lock()
            && let Ok(team) = self.team(&mut session)
        {
            team.vanish(&self.seat, self.clock().0);
        }
    }
}
