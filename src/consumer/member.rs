//! A consumer's side of being a group member. It keeps one cursor for each queue that the group's
//! [`Assignment`] gives it, and reports the cursors' progress back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::AckMode;
use super::cursor::QueueCursor;
use super::cursor_set::{CursorSet, FetchRound};
use super::lineage::{LineageNode, LineageSnapshot};
use super::start::StartPositions;
use crate::api::Group;
use crate::error::{ErrorKind, Result};
use crate::group::{
    Assignment, GroupKind, LockedGroup, MemberSession, PositionCommit, QueueAssignment, QueueShare,
    group_error,
};
use crate::log::{Checkpoint, Position};
use crate::topic::TopicInner;

const MAX_NAME_BYTES: usize = 255;

pub(super) struct Membership {
    pub group: Group,
    pub kind: GroupKind,
    ack_mode: AckMode,
    /// Whether it has tried to commit in a transaction.
    pub is_transactional: bool,
    pub session: Arc<MemberSession>,
    /// When a grace period will end and change the assignment, for which no event fires.
    pub next_timeout: Duration,
    /// Whether a queue is assigned to it that the previous owner has not given up yet.
    pub awaits_queue: bool,
    /// Its positions in queues that it does not own: those it joined with, and where it left off.
    pub saved: Checkpoint,
    /// The queues whose saved position is only the group's start, and not a position of its own.
    saved_starts: BTreeSet<u32>,
    /// The queues that were taken from it with uncommitted messages, since its last commit.
    taken_queues: Vec<u32>,
    /// Whether it has given up a queue with such messages of its own accord.
    has_released_uncommitted: bool,
}

impl Membership {
    pub(super) fn join(
        group: Group,
        kind: GroupKind,
        ack_mode: AckMode,
        name: &str,
        lineage: &LineageSnapshot,
        starts: StartPositions,
    ) -> Result<Self> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            let text = format_args!("a member's name is 1 to {MAX_NAME_BYTES} bytes");
            return Err(group_error(ErrorKind::InvalidInput, group.name(), text));
        }
        let mut locked = group.lock_refreshed()?;
        let assignment = locked.assignment_to_join(kind, &lineage.topic.inner)?;
        let is_first = assignment.is_new();
        let session = assignment.join(name, lineage.topic.id());
        assignment.update_queues(lineage.version, lineage.queues());
        if is_first {
            starts.initialize(assignment, lineage);
        }
        // This records that the group is in use.
        let (refreshed, sync) = (locked.refresh(), locked.unlock());
        let member = Self {
            group,
            kind,
            ack_mode,
            is_transactional: false,
            session,
            next_timeout: Duration::MAX,
            awaits_queue: false,
            saved: starts.known,
            saved_starts: BTreeSet::new(),
            taken_queues: Vec::new(),
            has_released_uncommitted: false,
        };
        match refreshed.and_then(|()| sync.wait()) {
            Ok(()) => Ok(member),
            Err(error) => member.leave().and(Err(error)),
        }
    }

    fn owns(&self, queue: &QueueAssignment) -> bool {
        queue.owner.as_ref() == Some(&self.session.name)
    }

    /// Sends a heartbeat. With explicit acknowledgements it also commits, if a revoked or drained
    /// queue is now fully acknowledged, because other members are waiting for that.
    pub(super) fn refresh(&mut self, cursors: &mut CursorSet) -> Result<()> {
        self.heartbeat(cursors)?;
        // A consumer that commits in transactions must not have its offsets committed without them.
        let is_awaited =
            |it: &QueueCursor| it.uncommitted && it.is_fully_acked() && (it.revoked || it.drained);
        if self.ack_mode == AckMode::Explicit
            && !self.is_transactional
            && cursors.open.values().any(is_awaited)
        {
            // Its own reading does not depend on this commit, and the next poll tries it again.
            match self.commit(cursors, "") {
                Ok(()) => self.heartbeat(cursors)?,
                Err(error) => tracing::warn!(%error, "a commit that other members need has failed"),
            }
        }
        Ok(())
    }

    /// Reports its progress, gives up the queues that are revoked, and takes those it was assigned.
    pub(super) fn heartbeat(&mut self, cursors: &mut CursorSet) -> Result<()> {
        let group = self.group.clone();
        let mut locked = group.lock()?;
        let assignment = locked.advance(&self.session)?;
        assignment.update_queues(cursors.lineage.version, cursors.lineage.queues());
        self.close_taken(assignment, cursors);
        self.report_progress(assignment, cursors);
        self.release_revoked(assignment, cursors);
        let opened = self.open_assigned(&mut locked, cursors)?;
        let assignment = locked.advance(&self.session)?;
        self.report_progress(assignment, cursors);
        self.apply_others_progress(assignment, cursors);
        if self.kind == GroupKind::Checkpoint {
            cursors.rewind_blocked(|queue| opened.contains(&queue));
        }
        self.report_progress(assignment, cursors);
        Ok(())
    }

    /// Closes the cursors of queues that have been taken from it.
    fn close_taken(&mut self, assignment: &Assignment, cursors: &mut CursorSet) {
        cursors.open.retain(|number, cursor| {
            let queue = assignment.queues.get(number);
            let owned = queue.is_some_and(|it| self.owns(it) && it.generation == cursor.generation);
            if !owned {
                self.taken_queues
                    .extend((cursor.uncommitted && queue.is_some()).then_some(*number));
                self.save(cursor.acked_position());
                cursors.assignment_changed = true;
            }
            owned
        });
    }

    fn save(&mut self, position: Position) {
        if self.kind == GroupKind::Checkpoint {
            self.saved_starts.remove(&position.queue());
            self.saved.put(position);
        }
    }

    fn report_progress(&self, assignment: &mut Assignment, cursors: &CursorSet) {
        let mut changed = false;
        for (number, cursor) in &cursors.open {
            let Some(queue) = assignment.owned(*number, cursor.generation) else { continue };
            let was_finished = queue.is_finished(self.kind);
            (queue.uncommitted, queue.drained) = (cursor.uncommitted, cursor.is_finished());
            if queue.drained && !queue.uncommitted {
                queue.handoff = Some(cursor.position);
                if self.kind == GroupKind::Stored {
                    // With nothing to deliver again, a reread leaves nothing to commit.
                    queue.committed_rereads = queue.committed_rereads.max(cursor.rereads);
                }
            }
            changed |= queue.is_finished(self.kind) != was_finished;
        }
        assignment.propagate_rereads();
        if changed {
            assignment.notify();
        }
    }

    /// Gives up the queues that are assigned to others. With explicit acknowledgements it first
    /// waits for those, and for their commit, so that the move repeats nothing.
    fn release_revoked(&mut self, assignment: &mut Assignment, cursors: &mut CursorSet) {
        cursors.open.retain(|number, cursor| {
            let Some(queue) = assignment.queues.get_mut(number) else { return true };
            let revoked = queue.target != queue.owner;
            let keep = !revoked || (self.ack_mode == AckMode::Explicit && cursor.uncommitted);
            cursors.assignment_changed |= cursor.revoked != revoked || !keep;
            cursor.revoked = revoked;
            if !keep {
                self.has_released_uncommitted |= cursor.uncommitted;
                self.save(cursor.acked_position());
                queue.unassign();
            }
            keep
        });
    }

    /// Opens a cursor for each queue that it newly owns, and returns their numbers.
    fn open_assigned(
        &self,
        locked: &mut LockedGroup<'_>,
        cursors: &mut CursorSet,
    ) -> Result<Vec<u32>> {
        let owned = locked.advance(&self.session)?.queues.iter().filter(|(_, it)| self.owns(it));
        let is_new =
            |n: &u32| !cursors.open.contains_key(n) && cursors.lineage.nodes.contains_key(n);
        let numbers: Vec<_> = owned.map(|(number, _)| *number).filter(is_new).collect();
        if numbers.is_empty() {
            return Ok(numbers);
        }
        locked.refresh()?;
        let stored = locked.offsets_in(&cursors.lineage.topic.inner).checkpoint();
        for (number, queue) in &mut locked.advance(&self.session)?.queues {
            if numbers.binary_search(number).is_ok() && self.owns(queue) {
                let node = &cursors.lineage.nodes[number];
                cursors.open.insert(*number, self.open_cursor(node, queue, stored.get(*number)));
            }
        }
        cursors.assignment_changed = true;
        Ok(numbers)
    }

    /// Opens a cursor at the best position there is. Each may repeat messages, and none skips any.
    fn open_cursor(
        &self,
        node: &LineageNode,
        queue: &mut QueueAssignment,
        stored: Option<Position>,
    ) -> QueueCursor {
        let (number, name) = (node.lineage.queue, &self.session.name);
        let saved = self.saved.get(number);
        // A member that comes back after a crash has the state of its own checkpoint.
        let returning = queue.last_reader.replace(name.clone()).as_ref() == Some(name);
        let is_own = self.kind == GroupKind::Checkpoint && !self.saved_starts.contains(&number);
        let own = saved.filter(|_| returning && is_own);
        let best = own.or(queue.handoff).or(stored).or(saved).or(queue.start);
        let position = best.unwrap_or_else(|| node.first_position());
        let committed = [queue.handoff, stored].contains(&Some(position));
        let mut cursor = QueueCursor::new(&node.queue, QueueShare::Whole, position);
        if queue.started_blocked && !committed && !returning {
            cursor.rewind();
        }
        let rereads = if committed { queue.committed_rereads } else { 0 };
        QueueCursor { generation: queue.generation, rereads, ..cursor }
    }

    /// Blocks, unblocks and rewinds its cursors by what other members have done in their ancestors.
    fn apply_others_progress(&mut self, assignment: &Assignment, cursors: &mut CursorSet) {
        let finished =
            |n: &u32| assignment.queues.get(n).is_some_and(|it| it.is_finished(self.kind));
        let parents = cursors.lineage.queues().filter(|queue| !queue.children.is_empty());
        cursors.unfinished_in_group = parents.map(|it| it.queue).filter(|n| !finished(n)).collect();
        for (number, cursor) in &mut cursors.open {
            let rereads = assignment.queues.get(number).map_or(0, |queue| queue.rereads);
            if std::mem::replace(&mut cursor.rereads, rereads) != rereads {
                cursor.rewind();
            }
        }
        cursors.update_blocking();
        let mut assigned =
            assignment.queues.values().filter(|it| it.target.as_ref() == Some(&self.session.name));
        self.awaits_queue = assigned.any(|queue| !self.owns(queue));
        self.next_timeout = assignment.next_timeout();
        if self.kind == GroupKind::Checkpoint {
            // After all members restart, any of them may get any queue. So each one's checkpoint
            // includes where the group started, and the ends of the queues that it has finished.
            for (number, queue) in &assignment.queues {
                let start = queue.start.filter(|_| self.saved.get(*number).is_none());
                let end = queue.handoff.filter(|_| queue.drained && !queue.uncommitted);
                self.saved_starts.extend(start.map(|_| *number));
                end.or(start).into_iter().for_each(|position| self.saved.put(position));
            }
        }
    }

    /// Records that what a round has read is about to be delivered. Messages of a queue that has
    /// moved since the read are dropped, and all are if the member was evicted or the store closed.
    pub(super) fn confirm_reads(
        &mut self,
        cursors: &mut CursorSet,
        round: &mut FetchRound,
    ) -> Result<()> {
        let group = self.group.clone();
        let mut locked = group.lock();
        let locked = locked.as_mut().map_err(|error| error.clone());
        let mut assignment = locked.and_then(|locked| locked.advance(&self.session));
        round.reads.retain(|(before, _)| {
            let number = &before.queue();
            let generation = cursors.open.get(number).map(|cursor| cursor.generation);
            let queue = assignment.as_mut().ok().zip(generation);
            let Some(queue) = queue.and_then(|(it, generation)| it.owned(*number, generation))
            else {
                // The cursor is past what was delivered, so its position must not be saved.
                let taken = cursors.open.remove(number);
                self.has_released_uncommitted |= taken.is_some_and(|cursor| cursor.uncommitted);
                self.save(*before);
                cursors.assignment_changed = true;
                return false;
            };
            (queue.uncommitted, queue.drained) = (true, false);
            if self.kind == GroupKind::Stored && queue.start.is_none() {
                // The group now knows values, so a later owner must not be taken for a new reader.
                let start = cursors.open[number].queue.log().current().watermarks.log_start;
                queue.start = Some(before.at(start.min(before.offset())));
            }
            true
        });
        assignment.map(drop)
    }

    /// Stores where the group started reading, and returns those positions.
    pub(super) fn record_starts(&self, topic: &TopicInner) -> Result<Vec<Position>> {
        let mut locked = self.group.lock_refreshed()?;
        let queues = locked.advance(&self.session)?.queues.values();
        let starts: Vec<_> = queues.filter_map(|queue| queue.start).collect();
        locked.record_starts(topic, starts.iter().map(|start| (*start, &QueueShare::Whole)))?;
        Ok(starts)
    }

    /// Commits its positions in the queues that it still owns.
    pub(super) fn commit(&mut self, cursors: &mut CursorSet, metadata: &str) -> Result<()> {
        let group = self.group.clone();
        let mut locked = group.lock_refreshed()?;
        self.prepare_commit(&mut locked, cursors)?;
        if self.kind == GroupKind::Stored {
            self.write_positions(&mut locked, cursors, metadata)?;
        }
        self.report_commit(&mut locked, cursors);
        let sync = locked.unlock();
        if self.kind == GroupKind::Stored {
            sync.wait()?;
        }
        cursors.mark_committed();
        Ok(())
    }

    /// Brings its cursors and the assignment up to date with each other.
    pub(super) fn prepare_commit(
        &mut self,
        locked: &mut LockedGroup<'_>,
        cursors: &mut CursorSet,
    ) -> Result<()> {
        let assignment = locked.advance(&self.session)?;
        self.close_taken(assignment, cursors);
        self.report_progress(assignment, cursors);
        self.apply_others_progress(assignment, cursors);
        Ok(())
    }

    /// Tells the assignment that its positions are committed, in the queues that it still owns.
    pub(super) fn report_commit(&mut self, locked: &mut LockedGroup<'_>, cursors: &CursorSet) {
        self.has_released_uncommitted = false;
        let Some(assignment) = locked.assignment(self.session.topic) else { return };
        let mut changed = false;
        for (number, cursor) in &cursors.open {
            let Some(queue) = assignment.owned(*number, cursor.generation) else { continue };
            changed |= queue.uncommitted && (cursor.drained || queue.target != queue.owner);
            queue.handoff = (self.kind == GroupKind::Checkpoint).then(|| cursor.acked_position());
            queue.committed_rereads = cursor.rereads;
            (queue.uncommitted, queue.drained) = (!cursor.is_fully_acked(), cursor.is_finished());
        }
        if changed {
            assignment.notify();
        }
    }

    /// Whether another member will get messages that it was given since this was last asked.
    pub(super) fn take_has_lost_queues(&mut self) -> bool {
        std::mem::take(&mut self.has_released_uncommitted)
            | !std::mem::take(&mut self.taken_queues).is_empty()
    }

    /// Fails, once, if a commit has left out queues that were taken with messages uncommitted.
    pub(super) fn check_none_taken(&mut self) -> Result<()> {
        let queues = std::mem::take(&mut self.taken_queues);
        if queues.is_empty() {
            return Ok(());
        }
        let why =
            format_args!("has lost queues {queues:?}, so it has committed only for its others");
        Err(self.session.fenced(self.group.name(), why))
    }

    /// Writes its own positions, and those that the assignment implies for the whole group.
    pub(super) fn write_positions(
        &self,
        locked: &mut LockedGroup<'_>,
        cursors: &CursorSet,
        metadata: &str,
    ) -> Result<()> {
        let topic = &cursors.lineage.topic.inner;
        let stored = locked.offsets_in(topic).checkpoint();
        let assignment = locked.assignment(self.session.topic);
        let implied = assignment.map(|it| it.implied_positions(topic, &stored));
        // Another member's metadata is kept where its offset only moves ahead.
        let with_metadata = |position: Position| {
            let advances =
                stored.get(position.queue()).is_some_and(|it| it.offset() < position.offset());
            let old = locked.offsets_in(topic).get(position.queue()).filter(|_| advances);
            (position, old.map(|old| old.metadata.clone()).unwrap_or_default())
        };
        let is_decided = |it: &Position| !locked.offsets_in(topic).is_undecided(it.queue());
        let implied: Vec<_> =
            implied.into_iter().flatten().filter(is_decided).map(with_metadata).collect();
        let implied = implied.iter().map(|(position, metadata)| (*position, &metadata[..]));
        let own = cursors.open.values().map(|cursor| (cursor.acked_position(), metadata));
        let share = &QueueShare::Whole;
        let commit = |(position, metadata)| PositionCommit { position, share, metadata };
        locked.commit(topic, implied.chain(own).map(commit))
    }

    /// Leaves the group, whose other members get its queues at once.
    pub(super) fn leave(&self) -> Result<()> {
        let mut locked = self.group.lock()?;
        if let Ok(assignment) = locked.advance(&self.session) {
            assignment.remove(&self.session.name);
        }
        locked.refresh()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Ok(mut locked) = self.group.lock() {
            locked.mark_vanished(&self.session);
        }
    }
}
