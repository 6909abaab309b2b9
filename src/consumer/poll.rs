//! The [`Consumer`] and its poll loop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use event_listener::EventListener;

use super::cursor::{QueueCursor, QueueStatus, Subscription};
use super::cursor_set::{CursorSet, FetchRound};
use super::member::Membership;
use super::scope::Scope;
use super::wakeup::{Wakeup, wait_for_any};
use super::{Polled, Seek};
use crate::api::{GroupHold, Topic};
use crate::debug::impl_debug;
use crate::error::{Error, ErrorKind, Result};
use crate::group::{GroupKind, position};
use crate::log::{Checkpoint, Position};
use crate::message::{Message, MessageRef};

/// A reader of a topic's queues that crosses gaps, follows splits and merges, and delivers each
/// key's messages in order. [`Topic::consumer`] opens one.
///
/// It has no thread and does not prefetch: all work happens in its calls. A member that is dropped
/// and not [closed](Self::close) has vanished, and keeps its queues for `group.grace.ms`.
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(store)]
/// let orders = store.create_topic("orders", TopicConfig::default().queues(4))?;
/// orders.put("order-1", "placed")?;
///
/// let mut consumer = orders.consumer().commit_to("billing").open()?;
/// for message in &consumer.poll(100, Duration::from_secs(1))? {
///     assert_eq!(message.value(), Some(&b"placed"[..]));
/// }
/// consumer.commit()?;
/// assert_eq!(consumer.lag()?, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Consumer {
    pub(super) cursors: CursorSet,
    pub(super) scope: Scope,
    pub(super) subscription: Subscription,
    pub(super) offset_owner: OffsetOwner,
    /// The queues in which its group is known to have a record.
    pub(super) starts_recorded: BTreeSet<u32>,
    pub(super) wakeup: Arc<Wakeup>,
    /// Whether a listener takes its messages.
    pub(super) has_listener: bool,
    /// Whether a failed transaction has moved it back, and no poll has followed.
    pub(super) must_poll: bool,
    /// Whether a poll has found more to read, or other queues, since this was last cleared.
    pub(crate) has_more: bool,
}

/// Who keeps a consumer's positions.
pub(super) enum OffsetOwner {
    Application,
    Group(GroupHold),
    Member(Box<Membership>),
}

pub(super) struct Fetched {
    pub polled: Polled,
    /// Whether a read has stopped short of its queue's end.
    pub more: bool,
    /// Whether the set of readable queues has changed, so that a wait needs other events.
    pub assignment_changed: bool,
}

pub(super) fn check_max(max: usize) -> Result<()> {
    if max == 0 { Err(Error::invalid("a poll must ask for at least one message")) } else { Ok(()) }
}

impl Consumer {
    /// Its topic.
    pub fn topic(&self) -> &Topic {
        &self.cursors.lineage.topic
    }

    /// Returns up to `max` messages as soon as there are any, and waits at most `timeout` for them
    /// on the engine's clock. With a tag filter it may return none before it is
    /// [caught up](Polled::is_caught_up).
    ///
    /// An error in one queue, such as a lost position, stops only that queue, which [`status`]
    /// names. It is returned once at first, and again by each poll that would return nothing.
    ///
    /// [`status`]: Self::status
    pub fn poll(&mut self, max: usize, timeout: Duration) -> Result<Polled> {
        self.poll_unless_changed(max, timeout, None).map(Option::unwrap_or_default)
    }

    /// Like [`poll`](Self::poll), but returns `None` instead of waiting once the topic's change
    /// count differs from `version`. That lets a caller notice a trim, which brings no message.
    pub(crate) fn poll_unless_changed(
        &mut self,
        max: usize,
        timeout: Duration,
        version: Option<u64>,
    ) -> Result<Option<Polled>> {
        check_max(max)?;
        if self.has_listener {
            return Err(Error::invalid("a poll would take messages from the listener's handler"));
        }
        if self.subscription.reads_ahead {
            return Err(Error::invalid("a blocking poll would overtake the async ones"));
        }
        let env = self.topic().inner.dir.env.clone();
        let (deadline, mut listeners) = (env.deadline(timeout), None);
        loop {
            let Fetched { polled, more, assignment_changed } = self.fetch(max)?;
            self.has_more |= more || assignment_changed;
            self.must_poll = false;
            if !polled.is_empty() || (!timeout.is_zero() && self.wakeup.take()) {
                return Ok(Some(polled));
            }
            if version.is_some_and(|version| version != self.topic().inner.changes()) {
                return Ok(None);
            }
            if !assignment_changed && env.clock.elapsed() >= deadline {
                let error = self.cursors.current_error().filter(|_| !more);
                return error.map_or(Ok(Some(polled)), Err);
            }
            // To miss no event, it registers the listeners, fetches again, and only then waits.
            match listeners.take() {
                _ if more || assignment_changed => {}
                Some(listeners) => wait_for_any(&env, listeners, deadline.min(self.next_timeout())),
                None => {
                    let trimmed = version.map(|_| self.topic().inner.trimmed().listen());
                    listeners = Some(self.events(max).into_iter().chain(trimmed).collect());
                }
            }
        }
    }

    /// Reads the queues once, without waiting. With a `max` of 0 it only
    /// [refreshes](Self::refresh).
    pub(super) fn fetch(&mut self, max: usize) -> Result<Fetched> {
        self.refresh()?;
        self.cursors.check_new_errors()?;
        let mut round = self.cursors.read(max, &self.subscription);
        let mut caught_up = self.cursors.lineage.is_current();
        if let OffsetOwner::Member(member) = &mut self.offset_owner {
            caught_up &= !member.awaits_queue;
            if !round.reads.is_empty() {
                member.confirm_reads(&mut self.cursors, &mut round)?;
            }
        }
        self.ensure_starts_recorded(&round);
        self.cursors.update_blocking();
        if round.reads.is_empty() {
            self.cursors.check_new_errors()?;
        }
        let caught_up = caught_up && self.cursors.is_caught_up(&round, &self.subscription);
        let reads = round.reads.into_iter().map(|(_, read)| read).collect();
        let assignment_changed = std::mem::take(&mut self.cursors.assignment_changed);
        Ok(Fetched { polled: Polled { reads, caught_up }, more: round.more, assignment_changed })
    }

    /// Records in the group where it started reading, before a queue's first messages are
    /// delivered. Reading goes on even if that cannot be stored, as on a full disk.
    fn ensure_starts_recorded(&mut self, round: &FetchRound) {
        let queues = round.reads.iter().map(|(before, _)| before.queue());
        if queues.clone().all(|queue| self.starts_recorded.contains(&queue)) {
            return;
        }
        match self.record_starts(round) {
            Ok(stored) => self.starts_recorded.extend(stored.iter().map(Position::queue)),
            // The group may not be created, or the store is read-only, so a retry would not help.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ReadOnly) => {}
            Err(error) => return tracing::debug!(%error, "where a group began is not stored yet"),
        }
        self.starts_recorded.extend(queues);
    }

    fn record_starts(&self, round: &FetchRound) -> Result<Vec<Position>> {
        let topic = &self.topic().inner;
        match &self.offset_owner {
            OffsetOwner::Member(it) if it.kind == GroupKind::Stored => it.record_starts(topic),
            OffsetOwner::Group(GroupHold(group)) => {
                let mut starts = self.checkpoint();
                round.reads.iter().for_each(|(before, _)| starts.put(*before));
                let cursors = self.cursors.open.iter();
                let shares = cursors.filter_map(|(n, it)| Some((starts.get(*n)?, &it.share)));
                group.lock_refreshed()?.record_starts(topic, shares)?;
                Ok(starts.positions().collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Picks up changes to the topic's queues and to the group's assignment.
    pub(super) fn refresh(&mut self) -> Result<()> {
        let reshaped = self.cursors.refresh_lineage()?;
        let OffsetOwner::Member(member) = &mut self.offset_owner else {
            if reshaped {
                self.cursors.open_missing(&self.scope, None);
            }
            self.cursors.update_blocking();
            return Ok(());
        };
        member.refresh(&mut self.cursors)
    }

    /// The events after which a [`fetch`](Self::fetch) of `max` messages might bring something new.
    pub(crate) fn events(&self, max: usize) -> Vec<EventListener> {
        let mut listeners = if max == 0 { Vec::new() } else { self.cursors.listen() };
        listeners.extend([self.topic().inner.reshaped.listen(), self.wakeup.event.listen()]);
        listeners.extend(self.member().map(|member| member.session.changed.listen()));
        listeners
    }

    /// Lets a [bounded](crate::ConsumerOptions::bounded) consumer read on.
    pub(crate) fn remove_bounds(&mut self) {
        (self.subscription.ends, self.has_more) = (None, true);
    }

    /// When a fetch might bring something new although no event has fired.
    pub(super) fn next_timeout(&self) -> Duration {
        self.member().map_or(Duration::MAX, |member| member.next_timeout)
    }

    pub(super) fn member(&self) -> Option<&Membership> {
        if let OffsetOwner::Member(member) = &self.offset_owner { Some(member) } else { None }
    }

    pub(super) fn has_group(&self) -> bool {
        !matches!(self.offset_owner, OffsetOwner::Application)
    }

    /// Whether it waits for a message's acknowledgement.
    pub(super) fn awaits_ack(&mut self, message: &Message) -> bool {
        self.cursors.awaiting_ack((message.queue(), message.offset())).is_some()
    }

    /// A waker for other threads. Waking it makes the poll that is waiting, or else the next that
    /// would wait, return at once with no messages.
    pub fn waker(&self) -> Waker {
        self.wakeup.clone().into()
    }

    /// Under [`Explicit`](crate::AckMode::Explicit) acknowledgement, marks a message as handled. It
    /// does nothing if that is no longer expected, as after a seek or when the queue has moved.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// let mut consumer = topic.consumer().ack_mode(AckMode::Explicit).open()?;
    /// for message in &consumer.poll(100, Duration::ZERO)? {
    ///     assert_eq!(consumer.status()[0].acknowledged, 0);
    ///     consumer.ack(message);
    /// }
    /// assert_eq!(consumer.status()[0].acknowledged, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn ack(&mut self, message: MessageRef<'_>) {
        self.cursors.ack((message.queue(), message.offset()));
    }

    /// Where to resume: after what was acknowledged, by default all that polls have returned.
    pub fn checkpoint(&self) -> Checkpoint {
        let saved = self.member().map(|member| member.saved.clone());
        let mut checkpoint = saved.unwrap_or(Checkpoint::empty(self.topic().id()));
        self.cursors.open.values().for_each(|cursor| checkpoint.put(cursor.acked_position()));
        checkpoint
    }

    /// Stores its positions in its group, all or none, and returns once they are on disk. In a
    /// checkpoint group it hands them over to the queues' next owners instead, and stores nothing.
    ///
    /// A member commits only for the queues that it still owns. If one was taken from it with
    /// uncommitted messages, it commits for the rest and fails once with [`ErrorKind::Fenced`]. An
    /// evicted member always fails with that error.
    pub fn commit(&mut self) -> Result<()> {
        self.commit_with("")
    }

    /// [`commit`](Self::commit), with up to 4,096 bytes of metadata to store beside each offset.
    pub fn commit_with(&mut self, metadata: &str) -> Result<()> {
        match &mut self.offset_owner {
            OffsetOwner::Application => {
                Err(Error::invalid("a consumer with no group cannot commit; save its checkpoint"))
            }
            OffsetOwner::Group(GroupHold(group)) => {
                let mut group = group.lock_refreshed()?;
                self.cursors.write_positions(&mut group, metadata)?;
                group.unlock().wait()?;
                self.cursors.mark_committed();
                Ok(())
            }
            OffsetOwner::Member(member) => {
                member.commit(&mut self.cursors, metadata)?;
                member.check_none_taken()
            }
        }
    }

    /// Seeks in one of its queues, and forgets what it has delivered from that queue.
    ///
    /// If a finished sealed queue is to be read again, so are its descendants. A queue that
    /// [waits](crate::QueueState::Waiting) for an ancestor cannot be moved past its start.
    pub fn seek(&mut self, queue: u32, to: Seek) -> Result<()> {
        self.refresh()?;
        let cursor = self.cursors.get(queue)?;
        if !cursor.unblocked {
            to.check_not_ahead(&cursor.queue)?;
        }
        self.cursors.seek(&[queue], to)
    }

    /// [`seek`](Self::seek) in all its queues, or in none if it fails for one. A queue that then
    /// waits for an ancestor goes to its start.
    pub fn seek_all(&mut self, to: Seek) -> Result<()> {
        self.refresh()?;
        self.cursors.seek(&self.cursors.open.keys().copied().collect::<Vec<_>>(), to)
    }

    /// Delivers again everything that is stored for one queue's keys: what its ancestors hold of
    /// them, and then the queue from its start. This is the remedy for a lost position.
    ///
    /// First discard what was built from the keys that the queue [owns](crate::Queue::owns). Other
    /// keys are not delivered again.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(topic)]
    /// let mut consumer = topic.consumer().open()?;
    /// topic.put("AAPL", "190.1")?;
    /// topic.queue(0)?.trim(1)?;
    ///
    /// let error = consumer.poll(100, Duration::ZERO).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::PositionLost);
    /// for lost in consumer.status().iter().filter(|it| it.state == QueueState::Lost) {
    ///     consumer.rebuild(lost.queue)?;
    /// }
    /// consumer.poll(100, Duration::ZERO)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rebuild(&mut self, queue: u32) -> Result<()> {
        self.refresh()?;
        self.cursors.rebuild(queue, &self.scope)
    }

    /// Stops reading one of its queues, until it is resumed or moves to another member.
    pub fn pause(&mut self, queue: u32) -> Result<()> {
        self.cursors.get(queue).map(|cursor| cursor.paused = true)
    }

    /// Reads a paused queue again.
    pub fn resume(&mut self, queue: u32) -> Result<()> {
        self.cursors.get(queue).map(|cursor| cursor.paused = false)
    }

    /// Its queues as of its last poll, in order of number.
    pub fn status(&self) -> Vec<QueueStatus> {
        self.cursors.open.values().map(QueueCursor::status).collect()
    }

    /// The exact number of messages that it has yet to read. Compacted offsets do not count.
    /// Messages that a tag filter will skip do, and so do another task's in a merged queue.
    pub fn lag(&mut self) -> Result<u64> {
        if self.member().is_none() {
            self.refresh()?;
        }
        let cursors = self.cursors.open.values();
        cursors.map(|it| position::lag(it.queue.log(), it.position.offset())).sum()
    }

    /// Leaves its group, whose other members get its queues at once. It commits nothing.
    pub fn close(self) -> Result<()> {
        self.member().map_or(Ok(()), Membership::leave)
    }
}

impl_debug!(Consumer, |it| { topic: it.topic().name(), queues: it.status() });
