//! The consumer itself.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use event_listener::EventListener;

use super::bell::{Bell, wait_for_any};
use super::cursor::{Appetite, Cursor, QueueStatus};
use super::cursors::{Cursors, Round};
use super::member::Membership;
use super::scope::Scope;
use super::{AckMode, Polled, Seek};
use crate::api::GroupHold;
use crate::api::Topic;
use crate::error::{Error, ErrorKind, Result};
use crate::group::{GroupKind, PositionCommit, position};
use crate::message::{Message, MessageRef};
use crate::queue::{Checkpoint, Position};

/// A reader of a topic's queues that crosses gaps, follows splits and merges, and delivers each
/// key's messages in order. [`Topic::consumer`] opens one.
///
/// It has no thread and fetches nothing ahead: all happens in its calls. A member that is dropped
/// without being [closed](Self::close) has vanished, and keeps its queues for `group.grace.ms`.
///
/// ```
/// # use std::time::Duration;
/// # use lastword::{Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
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
    pub(super) cursors: Cursors,
    scope: Scope,
    appetite: Appetite,
    keeper: Keeper,
    /// The queues in which its group is known to have a stored place.
    begun: BTreeSet<u32>,
    bell: Arc<Bell>,
    /// Whether a listener takes its messages.
    pub(super) listened_to: bool,
}

/// Who keeps a consumer's positions.
pub(super) enum Keeper {
    Application,
    Group(GroupHold),
    Team(Box<Membership>),
}

/// What one look at the queues has brought.
pub(super) struct Fetched {
    pub polled: Polled,
    /// Whether a read has stopped short of its queue's end.
    pub more: bool,
    /// Whether the queues to be read have changed, so that what was listened to is out of date.
    pub stirred: bool,
}

impl Consumer {
    pub(super) fn new(cursors: Cursors, scope: Scope, appetite: Appetite, keeper: Keeper) -> Self {
        let (begun, bell) = Default::default();
        Self { cursors, scope, appetite, keeper, begun, bell, listened_to: false }
    }

    /// Its topic.
    pub fn topic(&self) -> &Topic {
        &self.cursors.tree.topic
    }

    /// Returns up to `max` messages as soon as there are any, and waits at most `timeout` for them
    /// on the engine's clock. With a tag filter it may return none before it is
    /// [caught up](Polled::is_caught_up).
    ///
    /// An error in one queue, such as a lost position, stops only that queue. It is returned once
    /// at first, and again by each poll that would otherwise return nothing. [`status`] says which
    /// queue it is.
    ///
    /// [`status`]: Self::status
    pub fn poll(&mut self, max: usize, timeout: Duration) -> Result<Polled> {
        self.poll_unless_changed(max, timeout, None).map(Option::unwrap_or_default)
    }

    /// [`poll`](Self::poll), which gives `None` instead of waiting once the topic's count of changes
    /// is no longer `version`. A trim brings no message, but ends the wait in this way.
    pub(crate) fn poll_unless_changed(
        &mut self,
        max: usize,
        timeout: Duration,
        version: Option<u64>,
    ) -> Result<Option<Polled>> {
        if max == 0 {
            return Err(Error::invalid("a poll must ask for at least one message"));
        }
        if self.listened_to {
            return Err(Error::invalid("a poll would take messages from the listener's handler"));
        }
        let env = self.topic().inner.dir.env.clone();
        let (deadline, mut listeners) = (env.deadline(timeout), None);
        loop {
            let Fetched { polled, more, stirred } = self.fetch(max)?;
            if !polled.is_empty() || (!timeout.is_zero() && self.bell.answer()) {
                return Ok(Some(polled));
            }
            if version.is_some_and(|version| version != self.topic().inner.changes()) {
                return Ok(None);
            }
            if !stirred && env.clock.elapsed() >= deadline {
                let trouble = self.cursors.standing_trouble().filter(|_| !more);
                return trouble.map_or(Ok(Some(polled)), Err);
            }
            // It waits only after a look that came after the listening, so that it misses nothing.
            match listeners.take() {
                _ if more || stirred => {}
                Some(listeners) => wait_for_any(&env, listeners, deadline.min(self.timer())),
                None => {
                    let trimmed = version.map(|_| self.topic().inner.trimmed().listen());
                    listeners = Some(self.events(max).into_iter().chain(trimmed).collect());
                }
            }
        }
    }

    /// Looks at the queues once, without waiting. With a `max` of 0 it only keeps up with the
    /// topic and the group.
    pub(super) fn fetch(&mut self, max: usize) -> Result<Fetched> {
        self.keep_up()?;
        self.cursors.new_trouble().map_or(Ok(()), Err)?;
        let mut round = self.cursors.read(max, &self.appetite);
        let mut caught_up = self.cursors.tree.is_current();
        if let Keeper::Team(member) = &mut self.keeper {
            caught_up &= !member.expecting;
            if !round.reads.is_empty() {
                member.claim(&mut self.cursors, &mut round)?;
            }
        }
        self.note_beginnings(&round);
        self.cursors.gate();
        if round.reads.is_empty() {
            self.cursors.new_trouble().map_or(Ok(()), Err)?;
        }
        let caught_up = caught_up && self.cursors.is_caught_up(&round);
        let reads = round.reads.into_iter().map(|(_, read)| read).collect();
        let stirred = std::mem::take(&mut self.cursors.stirred);
        Ok(Fetched { polled: Polled { reads, caught_up }, more: round.more, stirred })
    }

    /// Before a queue's first messages are delivered, has the group remember where it began. Reading
    /// does not depend on that, so it goes on where nothing can be stored, as on a full disk.
    fn note_beginnings(&mut self, round: &Round) {
        let queues = || round.reads.iter().map(|(before, _)| before.queue());
        if queues().all(|queue| self.begun.contains(&queue)) {
            return;
        }
        match self.store_beginnings(round) {
            Ok(stored) => self.begun.extend(stored.iter().map(Position::queue).chain(queues())),
            // The group may not be made, or the store not written, so asking again would not help.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ReadOnly) => {
                self.begun.extend(queues());
            }
            Err(error) => tracing::debug!(%error, "where a group began is not stored yet"),
        }
    }

    fn store_beginnings(&self, round: &Round) -> Result<Vec<Position>> {
        let topic = &self.topic().inner;
        match &self.keeper {
            Keeper::Team(member) if member.kind == GroupKind::Stored => {
                member.store_beginnings(topic)
            }
            Keeper::Group(GroupHold(group)) => {
                let mut began = self.checkpoint();
                round.reads.iter().for_each(|(before, _)| began.put(*before));
                let places = self.cursors.open.iter();
                let places = places.filter_map(|(n, cursor)| Some((began.get(*n)?, &cursor.share)));
                group.lock_refreshed()?.record_starts(topic, places)?;
                Ok(began.positions().collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Takes in what has become of the topic's queues, and of the group.
    pub(super) fn keep_up(&mut self) -> Result<()> {
        let reshaped = self.cursors.refresh()?;
        let Keeper::Team(member) = &mut self.keeper else {
            if reshaped {
                self.cursors.cover(&self.scope, None);
            }
            self.cursors.gate();
            return Ok(());
        };
        member.sync(&mut self.cursors, self.appetite.acks)?;
        let awaited = |it: &Cursor| it.dirty && it.is_settled() && (it.leaving || it.drained);
        if self.appetite.acks == AckMode::Explicit && self.cursors.open.values().any(awaited) {
            // Its own reading does not depend on this commit, and the next poll tries it again.
            match member.commit(&mut self.cursors, "") {
                Ok(()) => member.sync(&mut self.cursors, self.appetite.acks)?,
                Err(error) => tracing::warn!(%error, "a commit that other members need has failed"),
            }
        }
        Ok(())
    }

    /// What fires when a [`fetch`](Self::fetch) of `max` messages might bring something new.
    pub(super) fn events(&self, max: usize) -> Vec<EventListener> {
        let mut listeners = if max == 0 { Vec::new() } else { self.cursors.listen() };
        listeners.extend([self.topic().inner.reshaped.listen(), self.bell.event.listen()]);
        if let Keeper::Team(member) = &self.keeper {
            listeners.push(member.changed.listen());
        }
        listeners
    }

    /// When a fetch might bring something new although nothing has fired.
    pub(super) fn timer(&self) -> Duration {
        if let Keeper::Team(member) = &self.keeper { member.timer } else { Duration::MAX }
    }

    pub(super) fn has_group(&self) -> bool {
        !matches!(self.keeper, Keeper::Application)
    }

    /// Whether it waits for a message's acknowledgement.
    pub(super) fn awaits(&mut self, message: &Message) -> bool {
        self.cursors.awaiting(&message.as_ref()).is_some()
    }

    /// A waker for other threads. Waking it makes the poll that is waiting, or else the next that
    /// would wait, return at once with no messages.
    pub fn waker(&self) -> Waker {
        self.bell.clone().into()
    }

    /// Under [`AckMode::Explicit`], marks a message as handled. It does nothing for one that is not
    /// waited for, as after a seek or when its queue has moved.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lastword::{AckMode, Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// # let topic = store.create_topic("prices", TopicConfig::default())?;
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
        if let Some(cursor) = self.cursors.awaiting(&message) {
            cursor.unacked.remove(&(message.queue(), message.offset()));
        }
    }

    /// Where to resume: just after what was acknowledged, which by default is all that polls have
    /// returned.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = match &self.keeper {
            Keeper::Team(member) => member.kept.clone(),
            _ => Checkpoint::empty(self.topic().id()),
        };
        self.cursors.open.values().for_each(|cursor| checkpoint.put(cursor.done()));
        checkpoint
    }

    /// Stores its positions in its group, all or none, and returns once they are on disk. In a
    /// checkpoint group it hands them over to the queues' next owners instead, and stores nothing.
    ///
    /// A member commits only for the queues that it still holds. If one was taken from it with
    /// uncommitted messages, it commits for the rest and fails once with
    /// [`ErrorKind::Fenced`](crate::ErrorKind::Fenced). An evicted member always fails so.
    pub fn commit(&mut self) -> Result<()> {
        self.commit_with("")
    }

    /// [`commit`](Self::commit), with up to 4,096 bytes of metadata to store beside each offset.
    pub fn commit_with(&mut self, metadata: &str) -> Result<()> {
        match &mut self.keeper {
            Keeper::Application => {
                Err(Error::invalid("a consumer with no group cannot commit; save its checkpoint"))
            }
            Keeper::Group(GroupHold(group)) => {
                self.cursors.tree.topic.lineage()?;
                let (topic, mut group) = (&self.cursors.tree.topic.inner, group.lock_refreshed()?);
                if !self.cursors.open.is_empty() {
                    group.check_no_members(topic.id())?;
                }
                let commits = self.cursors.open.values().map(|it| PositionCommit {
                    position: it.done(),
                    share: &it.share,
                    metadata,
                });
                group.commit(topic, commits)?;
                group.unlock().wait()?;
                self.cursors.open.values_mut().for_each(|it| it.dirty = !it.is_settled());
                Ok(())
            }
            Keeper::Team(member) => {
                member.commit(&mut self.cursors, metadata)?;
                member.check_nothing_forfeited()
            }
        }
    }

    /// Moves to another place in one of its queues, and forgets what it has delivered from there.
    ///
    /// If a finished sealed queue is to be read again, so are its descendants. A queue that
    /// [waits](crate::QueueState::Waiting) for an ancestor is refused any place past its start.
    pub fn seek(&mut self, queue: u32, to: Seek) -> Result<()> {
        self.keep_up()?;
        let cursor = self.cursors.get(queue)?;
        if !cursor.clear {
            to.check_not_ahead(&cursor.queue)?;
        }
        self.cursors.seek(&[queue], to)
    }

    /// [`seek`](Self::seek) in all its queues, or in none if it fails for one. A queue that then
    /// waits for an ancestor goes to its start.
    pub fn seek_all(&mut self, to: Seek) -> Result<()> {
        self.keep_up()?;
        self.cursors.seek(&self.cursors.open.keys().copied().collect::<Vec<_>>(), to)
    }

    /// Delivers anew all that is stored of one queue's keys: what its ancestors hold of them, and
    /// then the queue from its start. This is the remedy for a lost position.
    ///
    /// First discard what was built from the keys that the queue [owns](crate::Queue::owns). Other
    /// keys are not delivered again.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use lastword::{ErrorKind, QueueState, Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// # let topic = store.create_topic("prices", TopicConfig::default())?;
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
        self.keep_up()?;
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
        self.cursors.open.values().map(Cursor::status).collect()
    }

    /// The true number of messages that it has yet to read. Gaps count for nothing, but messages
    /// do that a tag filter will pass over, or that are another task's in a merged queue.
    pub fn lag(&mut self) -> Result<u64> {
        if !matches!(self.keeper, Keeper::Team(_)) {
            self.keep_up()?;
        }
        self.cursors
            .open
            .values()
            .map(|it| position::lag(it.queue.log(), it.position.offset()))
            .sum()
    }

    /// Leaves its group, whose other members get its queues at once. It commits nothing.
    pub fn close(self) -> Result<()> {
        if let Keeper::Team(member) = &self.keeper { member.leave() } else { Ok(()) }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("topic", &self.topic().name())
            .field("queues", &self.status())
            .finish_non_exhaustive()
    }
}
