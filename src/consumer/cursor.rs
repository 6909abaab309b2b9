//! A consumer's position and state in one queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::AckMode;
use crate::api::Queue;
use crate::error::{Error, ErrorKind, Result};
use crate::group::QueueShare;
use crate::group::position::{is_drained, rewound};
use crate::log::{Messages, Position, ReadOptions};

/// The state of one of a consumer's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueState {
    /// It is read whenever it has messages.
    Reading,
    /// It was [paused](crate::Consumer::pause).
    Paused,
    /// Its parents are not finished.
    Waiting,
    /// It is sealed, and all its messages are acknowledged.
    Finished,
    /// It is assigned to another member, and moves once what was delivered is acknowledged.
    Leaving,
    /// Its position is lost. [Rebuild](crate::Consumer::rebuild) it, or seek.
    Lost,
    /// Its last read failed. Each poll tries again.
    Failed,
}

/// A consumer's position in one of its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The queue's number.
    pub queue: u32,
    /// Its state.
    pub state: QueueState,
    /// The next offset to read.
    pub offset: u64,
    /// The offset that a commit would store: all below it is acknowledged.
    pub acknowledged: u64,
}

/// Which messages a consumer wants, and what it does with them.
#[derive(Clone, Debug, Default)]
pub(super) struct Subscription {
    /// If it is empty, messages are not filtered by tag.
    pub tags: Vec<String>,
    pub ack_mode: AckMode,
    pub whole_batches: bool,
    /// Whether a read may never be delivered, so that it must be possible to take it back.
    pub reads_ahead: bool,
    pub max_poll_bytes: Option<usize>,
    /// For a bounded consumer, where each queue ended when it was opened.
    pub ends: Option<BTreeMap<u32, u64>>,
}

impl Subscription {
    /// Where reading stops in a queue. One that was added later has nothing for a bounded consumer.
    fn bound(&self, queue: u32) -> u64 {
        self.ends.as_ref().map_or(u64::MAX, |ends| ends.get(&queue).copied().unwrap_or(0))
    }
}

pub(super) struct QueueCursor {
    pub queue: Queue,
    pub share: QueueShare,
    /// The next position to read.
    pub position: Position,
    /// Where it was at its last commit, or where it was opened or moved to since.
    pub committed: Position,
    /// The group's offset as it last knew that. A greater one is another reader's.
    pub known_offset: u64,
    /// The queue and offset of each message that was delivered and is not acknowledged.
    pub unacked: BTreeSet<(u32, u64)>,
    pub replay: Option<Replay>,
    pub failure: Option<ReadFailure>,
    /// Whether its ancestors were all finished at the last check.
    pub unblocked: bool,
    /// Whether it is at the end of a queue that has children.
    pub drained: bool,
    /// Whether it has delivered messages, or was moved, since its last commit.
    pub uncommitted: bool,
    pub paused: bool,
    /// For a member, the queue's `generation` when the cursor was opened, the `rereads` that it has
    /// rewound for, and whether the queue is assigned to another member.
    pub generation: u64,
    pub rereads: u64,
    pub revoked: bool,
    /// While its last read may be taken back.
    pub before_read: Option<BeforeRead>,
}

pub(super) struct BeforeRead {
    position: Position,
    replay: Option<Replay>,
    drained: bool,
    uncommitted: bool,
}

/// The first phase of a rebuild, which reads the queue's keys from its ancestors.
#[derive(Clone)]
pub(super) struct Replay {
    pub ancestors: VecDeque<(Queue, Position)>,
    /// The position from before the rebuild. No position can express how far a replay has come, so
    /// until it ends this one is committed, and a restart from it must rebuild again.
    pub before: Position,
}

pub(super) struct ReadFailure {
    pub error: Error,
    pub reported: bool,
}

impl QueueCursor {
    pub(super) fn new(queue: &Queue, share: QueueShare, position: Position) -> Self {
        Self {
            drained: is_drained(queue.log(), &position),
            queue: queue.clone(),
            share,
            position,
            committed: position,
            known_offset: position.offset(),
            unacked: BTreeSet::new(),
            replay: None,
            failure: None,
            unblocked: false,
            uncommitted: false,
            paused: false,
            generation: 0,
            rereads: 0,
            revoked: false,
            before_read: None,
        }
    }

    /// Forgets what it has delivered, and continues at `position`.
    pub(super) fn move_to(&mut self, position: Position) {
        let Self { paused, generation, rereads, revoked, known_offset, .. } = *self;
        let moved = Self::new(&self.queue, self.share.clone(), position);
        let uncommitted = self.uncommitted || !(self.drained && moved.drained);
        *self = Self { paused, generation, rereads, revoked, uncommitted, known_offset, ..moved };
    }

    /// Goes back to the queue's start, since an ancestor's older messages will come again.
    pub(super) fn rewind(&mut self) {
        let start = rewound(self.queue.log(), self.acked_position()).filter(|_| !self.is_lost());
        if let Some(start) = start.filter(|start| start.offset() < self.position.offset()) {
            self.move_to(start);
        }
    }

    /// The position to commit: everything below it is acknowledged.
    pub(super) fn acked_position(&self) -> Position {
        let oldest = self.unacked.first().map_or(self.position.offset(), |(_, offset)| *offset);
        self.replay.as_ref().map_or(self.position.at(oldest), |replay| replay.before)
    }

    pub(super) fn is_fully_acked(&self) -> bool {
        self.unacked.is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.drained && self.is_fully_acked()
    }

    fn is_lost(&self) -> bool {
        self.failure.as_ref().is_some_and(|it| it.error.kind() == ErrorKind::PositionLost)
    }

    pub(super) fn is_readable(&self) -> bool {
        self.unblocked && !(self.drained || self.paused || self.revoked || self.is_lost())
    }

    pub(super) fn is_caught_up(&self, subscription: &Subscription) -> bool {
        let end = self.queue.log().transactions().last_stable();
        let at_end = self.position.offset() >= end.min(subscription.bound(self.queue.number()));
        self.paused || self.revoked || (at_end && self.failure.is_none() && self.replay.is_none())
    }

    /// Notices that a replay has ended, or that the queue is drained. True if either is new.
    pub(super) fn update_state(&mut self) -> bool {
        let fully_acked = self.is_fully_acked();
        let replayed = self.replay.take_if(|it| it.ancestors.is_empty() && fully_acked).is_some();
        let drained =
            !self.drained && self.replay.is_none() && is_drained(self.queue.log(), &self.position);
        self.drained |= drained;
        replayed || drained
    }

    /// Reads up to `max` messages and about `max_bytes`. `None` if there is nothing to read now, or
    /// the read has failed.
    pub(super) fn read(
        &mut self,
        max: usize,
        max_bytes: usize,
        subscription: &Subscription,
    ) -> Option<Messages> {
        let mut options = ReadOptions::default().max_messages(max);
        options.whole_batches = subscription.whole_batches;
        options.max_bytes = options.max_bytes.min(max_bytes);
        if let [tag] = &subscription.tags[..] {
            options = options.tag(tag);
        }
        let Self { position, drained, uncommitted, .. } = *self;
        let before = || BeforeRead { position, replay: self.replay.clone(), drained, uncommitted };
        let before = subscription.reads_ahead.then(before);
        let read = match &mut self.replay {
            Some(replay) => replay.read(&self.queue, options)?,
            None => {
                options.below = subscription.bound(self.queue.number());
                self.queue.read_from(&mut self.position, options)
            }
        };
        let reported = self.failure.take().map(|it| (it.error.kind(), it.reported));
        let failed = |error: Error| {
            let reported = reported == Some((error.kind(), true));
            self.failure = Some(ReadFailure { error, reported });
        };
        let mut read = read.map_err(failed).ok()?;
        self.filter(&mut read, subscription);
        if subscription.ack_mode == AckMode::Explicit {
            self.unacked.extend(read.iter().map(|message| (message.queue(), message.offset())));
        }
        self.before_read = before.filter(|_| !read.is_empty());
        self.uncommitted |= !read.is_empty();
        Some(read)
    }

    /// Goes back to where it was before its last read, which was never delivered.
    pub(super) fn take_back(&mut self) {
        if let Some(BeforeRead { position, replay, drained, uncommitted }) = self.before_read.take()
        {
            (self.position, self.replay, self.drained, self.uncommitted) =
                (position, replay, drained, uncommitted);
        }
    }

    /// Applies the filters that [`ReadOptions`] cannot express.
    fn filter(&self, read: &mut Messages, Subscription { tags, .. }: &Subscription) {
        if tags.len() > 1 {
            let wanted = |tag: &str| tags.iter().any(|wanted| wanted == tag);
            read.retain(|message| message.tag().is_some_and(wanted));
        }
        if self.share != QueueShare::Whole {
            let original_queues = self.queue.topic().config().queues;
            read.retain(|message| self.share.contains(message, original_queues));
        }
    }

    pub(super) fn status(&self) -> QueueStatus {
        let states = [
            (self.is_lost(), QueueState::Lost),
            (self.failure.is_some(), QueueState::Failed),
            (self.is_finished(), QueueState::Finished),
            (self.revoked, QueueState::Leaving),
            (self.paused, QueueState::Paused),
            (!self.unblocked, QueueState::Waiting),
        ];
        let state = states.into_iter().find_map(|(holds, state)| holds.then_some(state));
        QueueStatus {
            queue: self.queue.number(),
            state: state.unwrap_or(QueueState::Reading),
            offset: self.position.offset(),
            acknowledged: self.acked_position().offset(),
        }
    }
}

impl Replay {
    /// Reads the next messages whose keys `rebuilt` owns. `None` once all ancestors are read.
    fn read(&mut self, rebuilt: &Queue, options: ReadOptions<'_>) -> Option<Result<Messages>> {
        let (queue, position) = self.ancestors.front_mut()?;
        let read = queue.read_from(position, options);
        Some(read.map(|mut read| {
            if read.is_caught_up() {
                self.ancestors.pop_front();
            }
            read.retain(|message| message.key().is_some_and(|key| rebuilt.owns(key)));
            read
        }))
    }
}
