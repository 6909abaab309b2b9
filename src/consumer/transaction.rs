//! Committing a consumer's positions in a transaction, so that each message takes effect once.
//!
//! The commit is a compare-and-set on the group's offsets. So it does not matter how two readers
//! came to have the same message: only one of them can commit past it.

use super::Consumer;
use super::cursor::QueueCursor;
use super::cursor_set::CursorSet;
use super::poll::OffsetOwner;
use crate::api::{Group, GroupHold, Transaction};
use crate::error::{Error, ErrorKind, Result};
use crate::format::transaction::TransactionTag;
use crate::group::{GroupKind, TopicOffsets, group_error};
use crate::log::{Pending, Position};
use crate::topic::Appended;

impl Consumer {
    /// Commits a transaction with the consumer's positions in it. So what it writes for the messages
    /// since the last commit happens exactly once, through any crash and any change in the group.
    ///
    /// If it fails, the consumer goes back to its group's last commit, and must poll before it
    /// commits again. Besides the errors of [`Transaction::commit`], it fails with
    /// [`ErrorKind::Fenced`] if another reader has taken over any of those messages, and with
    /// [`ErrorKind::InUse`] while another is committing for one of its queues.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(store)]
    /// let words = store.create_topic("words", TopicConfig::default())?;
    /// let shouts = store.create_topic("shouts", TopicConfig::default())?;
    /// words.put("greeting", "hello")?;
    ///
    /// let mut consumer = words.consumer().commit_to("shouter").open()?;
    /// let mut transaction = store.transaction();
    /// for word in &consumer.poll(100, Duration::ZERO)? {
    ///     let (key, value) = (word.key().unwrap_or_default(), word.value().unwrap_or_default());
    ///     transaction.put(&shouts, key, value.to_ascii_uppercase());
    /// }
    /// consumer.commit_transaction(transaction)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn commit_transaction(&mut self, transaction: Transaction) -> Result<Vec<Appended>> {
        let Some(group) = self.begin_transaction() else {
            let text = "its positions are kept in no group; put its checkpoint in the transaction";
            return Err(Error::invalid(format!("the consumer cannot commit: {text}")));
        };
        if self.must_poll && !transaction.is_empty() {
            let text =
                "the consumer went back when its last transaction failed; poll, and begin anew";
            return Err(group_error(ErrorKind::InvalidInput, group.name(), text));
        }
        let checked = transaction
            .store
            .check_own(&group.store, "the consumer")
            .and(self.check_acknowledged(&group));
        let write = Box::new(|tag| self.write_part(&group, tag));
        let committed = checked.and_then(|()| transaction.commit_with(Some(write)));
        match committed {
            Ok(_) => self.after_commit(&group),
            Err(_) => self.roll_back(&group),
        }
        committed
    }

    /// The group that a transaction commits to, if its positions are kept in one.
    fn begin_transaction(&mut self) -> Option<Group> {
        match &mut self.offset_owner {
            OffsetOwner::Group(GroupHold(group)) => Some(group.clone()),
            OffsetOwner::Member(member) if member.kind == GroupKind::Stored => {
                member.is_transactional = true;
                Some(member.group.clone())
            }
            _ => None,
        }
    }

    /// Goes back as if a transaction had failed.
    pub(super) fn abandon_transaction(&mut self) {
        if let Some(group) = self.begin_transaction() {
            self.roll_back(&group);
        }
    }

    /// A position behind a message that the transaction has dealt with would repeat its writes.
    fn check_acknowledged(&self, group: &Group) -> Result<()> {
        match self.cursors.open.iter().find(|(_, cursor)| !cursor.is_fully_acked()) {
            Some((queue, _)) => {
                let text = format_args!("a message of queue {queue} is not acknowledged");
                Err(group_error(ErrorKind::InvalidInput, group.name(), text))
            }
            None => Ok(()),
        }
    }

    fn write_part(&mut self, group: &Group, tag: TransactionTag) -> Result<Option<Pending>> {
        let (mut locked, cursors) = (group.lock_refreshed()?, &mut self.cursors);
        locked.join_transaction(tag);
        let OffsetOwner::Member(member) = &mut self.offset_owner else {
            check_unchanged(group, locked.offsets_in(&cursors.lineage.topic.inner), cursors)?;
            return cursors.write_positions(&mut locked, "").map(|()| locked.into_part());
        };
        member.prepare_commit(&mut locked, cursors)?;
        if member.take_has_lost_queues() {
            return Err(member
                .session
                .fenced(group.name(), "has lost a queue since its last commit"));
        }
        check_unchanged(group, locked.offsets_in(&cursors.lineage.topic.inner), cursors)?;
        member.write_positions(&mut locked, cursors, "").map(|()| locked.into_part())
    }

    fn after_commit(&mut self, group: &Group) {
        if let (OffsetOwner::Member(member), Ok(mut locked)) =
            (&mut self.offset_owner, group.lock())
        {
            member.report_commit(&mut locked, &self.cursors);
        }
        self.cursors.mark_committed();
    }

    /// Has all be delivered again that is not known to be committed.
    fn roll_back(&mut self, group: &Group) {
        let (locked, topic) = (group.lock_refreshed().ok(), self.topic().inner.clone());
        for cursor in self.cursors.open.values_mut() {
            let newer = locked.as_ref().and_then(|it| newer_commit(it.offsets_in(&topic), cursor));
            cursor.known_offset = newer.map_or(cursor.known_offset, |newer| newer.offset());
            cursor.move_to(newer.unwrap_or(cursor.committed));
            cursor.uncommitted = false;
        }
        if let OffsetOwner::Member(member) = &mut self.offset_owner {
            member.take_has_lost_queues();
        }
        self.cursors.update_blocking();
        self.must_poll = true;
    }
}

/// The group's position in a cursor's queue, if someone else has moved that on.
fn newer_commit(offsets: TopicOffsets<'_>, cursor: &QueueCursor) -> Option<Position> {
    let stored = offsets.committed_position(cursor.queue.number(), &cursor.share)?;
    (stored.offset() > cursor.known_offset).then_some(stored)
}

fn check_unchanged(group: &Group, offsets: TopicOffsets<'_>, cursors: &CursorSet) -> Result<()> {
    for (number, cursor) in &cursors.open {
        let is_other = |stored: Position| {
            cursor.uncommitted || stored.offset() != cursor.acked_position().offset()
        };
        let (kind, what) = match newer_commit(offsets, cursor) {
            _ if offsets.is_undecided(*number) => (ErrorKind::InUse, "is committing"),
            Some(stored) if is_other(stored) => (ErrorKind::Fenced, "has committed"),
            _ => continue,
        };
        let text = format_args!("another reader {what} for {}", cursor.queue.log().dir.owner);
        return Err(group_error(kind, group.name(), text));
    }
    Ok(())
}
