//! Choosing a kind of consumer, and opening it.

use super::cursor::Subscription;
use super::cursor_set::CursorSet;
use super::lineage::LineageSnapshot;
use super::member::Membership;
use super::poll::{Consumer, OffsetOwner};
use super::scope::Scope;
use super::seek::Seek;
use super::start::StartPositions;
use crate::api::Topic;
use crate::error::{Error, ErrorKind, Result};
use crate::group::GroupKind;
use crate::log::Checkpoint;
use crate::topic::QueueSet;

/// When a message counts as handled, so that checkpoints and commits pass it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AckMode {
    /// Once a poll has returned it.
    #[default]
    OnPoll,
    /// Once it was given to [`Consumer::ack`], in any order. A member then commits by itself when
    /// it gives up a queue or finishes a sealed one.
    Explicit,
}

/// How to open a [`Consumer`]. By default it reads every queue from its earliest message, and the
/// store keeps nothing for it.
///
/// Of [`commit_to`](Self::commit_to), [`join`](Self::join) and
/// [`join_checkpoint_group`](Self::join_checkpoint_group), the last call wins. The same goes for
/// [`queues`](Self::queues) and [`task`](Self::task).
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(topic)]
/// let options = topic.consumer().start_at(Seek::Latest).tags(["nasdaq"]);
/// let mut consumer = options.task(0, 2).commit_to("billing").open()?;
/// assert!(consumer.poll(100, Duration::ZERO)?.is_caught_up());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "the options do nothing until they are opened"]
pub struct ConsumerOptions {
    topic: Topic,
    scope: Scope,
    group: Option<String>,
    /// The kind of group to join and the member's name. `None` if it only commits to `group`.
    member: Option<(GroupKind, String)>,
    checkpoint: Option<Checkpoint>,
    start: Seek,
    is_bounded: bool,
    subscription: Subscription,
}

impl Topic {
    /// The options with which a consumer of this topic can be opened.
    pub fn consumer(&self) -> ConsumerOptions {
        ConsumerOptions {
            topic: self.clone(),
            scope: Scope::All,
            group: None,
            member: None,
            checkpoint: None,
            start: Seek::Earliest,
            is_bounded: false,
            subscription: Subscription::default(),
        }
    }
}

impl ConsumerOptions {
    /// Reads just these queues, and not those that they are split or merged into.
    pub fn queues(self, queues: impl IntoIterator<Item = u32>) -> Self {
        Self { scope: Scope::Queues(queues.into_iter().collect()), ..self }
    }

    /// Like [`queues`](Self::queues), but one that is dropped is no error.
    pub(crate) fn among(self, queues: QueueSet) -> Self {
        Self { scope: Scope::Among(queues), ..self }
    }

    /// Reads as task `index` of `count`, counting from 0: the keys of the topic's original queues
    /// whose number is `index` modulo `count`, wherever splits and merges take them. The tasks
    /// together get each message once, and none waits for another.
    pub fn task(self, index: u32, count: u32) -> Self {
        Self { scope: Scope::Task { index, count }, ..self }
    }

    /// Resumes from a group's stored offsets, and [commits](Consumer::commit) there, without being
    /// a member. Its first delivery or commit creates the group under
    /// `group.auto.create.on.commit`.
    pub fn commit_to(self, group: &str) -> Self {
        Self { group: Some(group.into()), member: None, ..self }
    }

    /// Joins a group with stored offsets, whose members divide the queues. An unknown group is
    /// created only under `group.auto.create`.
    ///
    /// It replaces any member of this name, vanished or not, and takes over its queues.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let topic = store.create_topic("orders", TopicConfig::default().queues(4))?;
    /// store.group("billing")?.create()?;
    /// let first = topic.consumer().join("billing", "first").open()?;
    /// let second = topic.consumer().join("billing", "second").open()?;
    /// assert_eq!(second.status().len(), 2);
    /// first.close()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn join(self, group: &str, member: &str) -> Self {
        self.member(GroupKind::Stored, group, member)
    }

    /// Joins a group of checkpoint consumers, which divide the queues and store nothing.
    ///
    /// A queue that moves resumes from its last owner's [commit](Consumer::commit), else from its
    /// new owner's checkpoint, else from where the group began.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// let mut first = topic.consumer().join_checkpoint_group("caches", "first").open()?;
    /// assert_eq!(first.poll(100, Duration::ZERO)?.len(), 1);
    /// first.commit()?; // It hands its positions over, and stores nothing.
    /// first.close()?;
    ///
    /// let mut second = topic.consumer().join_checkpoint_group("caches", "second").open()?;
    /// assert!(second.poll(100, Duration::ZERO)?.is_empty());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn join_checkpoint_group(self, group: &str, member: &str) -> Self {
        self.member(GroupKind::Checkpoint, group, member)
    }

    fn member(self, kind: GroupKind, group: &str, name: &str) -> Self {
        Self { group: Some(group.into()), member: Some((kind, name.into())), ..self }
    }

    /// Resumes from a checkpoint, where the group has no stored offset. A queue that it lacks is
    /// read from its earliest message.
    ///
    /// ```
    /// # use std::time::Duration;
    #[doc = example_setup!(topic)]
    /// let saved = topic.consumer().open()?.checkpoint().to_bytes();
    /// topic.put("AAPL", "190.1")?;
    ///
    /// let mut consumer = topic.consumer().checkpoint(Checkpoint::from_bytes(&saved)?).open()?;
    /// assert_eq!(consumer.poll(100, Duration::ZERO)?.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn checkpoint(self, checkpoint: Checkpoint) -> Self {
        Self { checkpoint: Some(checkpoint), ..self }
    }

    /// Where to begin when there is neither a checkpoint nor any stored offset to resume from. A
    /// queue with an ancestor that is still to be read begins at its earliest message. For a group
    /// that has read and not committed, [`Seek::Latest`] is the end as it was when the group began.
    pub fn start_at(self, start: Seek) -> Self {
        Self { start, ..self }
    }

    /// Delivers only messages with one of these tags. That goes for tombstones too.
    pub fn tags(mut self, tags: impl IntoIterator<Item: Into<String>>) -> Self {
        self.subscription.tags = tags.into_iter().map(Into::into).collect();
        self
    }

    /// When a message counts as handled.
    pub fn ack_mode(mut self, ack_mode: AckMode) -> Self {
        self.subscription.ack_mode = ack_mode;
        self
    }

    /// Reads only what is committed when it is opened, and is
    /// [caught up](crate::Polled::is_caught_up) there however fast the topic is written. Its
    /// checkpoints and commits stop there too.
    pub fn bounded(self) -> Self {
        Self { is_bounded: true, ..self }
    }

    /// Ends a poll once it holds about this many bytes of messages, before compression. By default
    /// that is 1 MiB from each of up to 64 queues. A poll still returns a message that is larger.
    pub fn max_poll_bytes(mut self, bytes: usize) -> Self {
        self.subscription.max_poll_bytes = Some(bytes);
        self
    }

    /// Makes a poll's byte limit end it only between batches.
    pub(crate) fn whole_batches(mut self) -> Self {
        self.subscription.whole_batches = true;
        self
    }

    /// Opens the consumer. A member has joined when this returns, and has waited for no other.
    pub fn open(mut self) -> Result<Consumer> {
        let mut cursors = CursorSet::new(LineageSnapshot::of(&self.topic)?);
        self.check(&cursors.lineage)?;
        let ends = cursors
            .lineage
            .nodes
            .iter()
            .map(|(number, node)| (*number, node.queue.log().transactions().last_stable()));
        self.subscription.ends = self.is_bounded.then(|| ends.collect());
        let group = self.group.map(|name| self.topic.store().group(&name)).transpose()?;
        // The hold comes first, so that the offsets cannot expire once they are read.
        let committer = group.as_ref().filter(|_| self.member.is_none());
        let hold = committer.map(|it| it.hold_locked(it.lock_refreshed()?)).transpose()?;
        let (lineage, scope, ack_mode) =
            (&cursors.lineage, &self.scope, self.subscription.ack_mode);
        let mut starts =
            StartPositions::find(lineage, scope, group.as_ref(), self.checkpoint, self.start)?;
        let offset_owner = if let Some((group, (kind, name))) = group.zip(self.member) {
            let mut member = Membership::join(group, kind, ack_mode, &name, lineage, starts)?;
            member.heartbeat(&mut cursors)?;
            OffsetOwner::Member(Box::new(member))
        } else {
            starts.fresh.positions().for_each(|position| starts.known.put(position));
            cursors.open_missing(scope, Some(&starts.known));
            cursors.update_blocking();
            cursors.rewind_blocked(|_| true);
            hold.map_or(OffsetOwner::Application, OffsetOwner::Group)
        };
        Ok(Consumer {
            cursors,
            scope: self.scope,
            subscription: self.subscription,
            offset_owner,
            starts_recorded: Default::default(),
            wakeup: Default::default(),
            has_listener: false,
            must_poll: false,
            has_more: true,
        })
    }

    fn check(&self, lineage: &LineageSnapshot) -> Result<()> {
        if self.member.is_some() && self.scope != Scope::All {
            return Err(Error::invalid("a member's queues are its group's to choose, not its own"));
        }
        if self.checkpoint.as_ref().is_some_and(|it| it.topic_id() != self.topic.id()) {
            let text =
                "the checkpoint belongs to another topic, or to a deleted one of the same name";
            return Err(self.topic.inner.dir.error(ErrorKind::InvalidInput, text));
        }
        self.scope.check(lineage)
    }
}
