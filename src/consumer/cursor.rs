//! A consumer's place in one queue.

use std::collections::{BTreeSet, VecDeque};

use super::AckMode;
use crate::api::Queue;
use crate::error::{Error, ErrorKind, Result};
use crate::group::QueueShare;
use crate::group::position::{is_drained, rewound};
use crate::message::MessageRef;
use crate::queue::{Messages, Position, ReadOptions};

/// What a consumer is doing about one of its queues.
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
    /// Another member is to have it, once what was delivered is acknowledged.
    Leaving,
    /// Its position is lost. [Rebuild](crate::Consumer::rebuild) it, or seek.
    Lost,
    /// Its last read failed. Each poll tries again.
    Failed,
}

/// A consumer's place in one of its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The queue's number.
    pub queue: u32,
    /// What the consumer is doing about it.
    pub state: QueueState,
    /// The next offset to read.
    pub offset: u64,
    /// The offset that a commit would store: all below it is acknowledged.
    pub acknowledged: u64,
}

/// Which messages a consumer wants, and what it does with them.
#[derive(Clone, Debug, Default)]
pub(super) struct Appetite {
    /// Any, if there are none.
    pub tags: Vec<String>,
    pub acks: AckMode,
    pub whole_batches: bool,
}

pub(super) struct Cursor {
    pub queue: Queue,
    pub share: QueueShare,
    /// Where reading goes on.
    pub position: Position,
    /// The queue and offset of each message that was delivered and is not acknowledged.
    pub unacked: BTreeSet<(u32, u64)>,
    pub replay: Option<Replay>,
    pub trouble: Option<Trouble>,
    /// Whether its ancestors were finished when that was last looked at.
    pub clear: bool,
    /// Whether it is at the end of a sealed queue.
    pub drained: bool,
    /// Whether it has delivered messages, or was moved, since its last commit.
    pub dirty: bool,
    pub paused: bool,
    /// For a member: its slot's lease, how many of the slot's repeats it has gone back for, and
    /// whether another member is to have the queue.
    pub lease: u64,
    pub repeats: u64,
    pub leaving: bool,
}

/// A rebuild's reading of the queue's keys in the queues that had them before.
pub(super) struct Replay {
    pub forerunners: VecDeque<(Queue, Position)>,
    /// No position can say how far a replay has come, so until its end this one is saved, and a
    /// restart from it is told to rebuild again.
    pub before: Position,
}

pub(super) struct Trouble {
    pub error: Error,
    pub reported: bool,
}

impl Cursor {
    pub(super) fn new(queue: &Queue, share: QueueShare, position: Position) -> Self {
        Self {
            drained: is_drained(queue.log(), &position),
            queue: queue.clone(),
            share,
            position,
            unacked: BTreeSet::new(),
            replay: None,
            trouble: None,
            clear: false,
            dirty: false,
            paused: false,
            lease: 0,
            repeats: 0,
            leaving: false,
        }
    }

    /// Forgets all that it has delivered, and goes on at `position`.
    pub(super) fn move_to(&mut self, position: Position) {
        let Self { paused, lease, repeats, leaving, .. } = *self;
        let moved = Self::new(&self.queue, self.share.clone(), position);
        let dirty = self.dirty || !(self.drained && moved.drained);
        *self = Self { paused, lease, repeats, leaving, dirty, ..moved };
    }

    /// Goes back to the queue's start, to deliver again what followed messages that are being
    /// delivered again.
    pub(super) fn rewind(&mut self) {
        let start = rewound(self.queue.log(), self.done()).filter(|_| !self.is_lost());
        if let Some(start) = start.filter(|start| start.offset() < self.position.offset()) {
            self.move_to(start);
        }
    }

    /// The position to save: all below it is acknowledged.
    pub(super) fn done(&self) -> Position {
        let oldest = self.unacked.first().map_or(self.position.offset(), |(_, offset)| *offset);
        self.replay.as_ref().map_or(self.position.at(oldest), |replay| replay.before)
    }

    /// Whether it waits for no acknowledgement.
    pub(super) fn is_settled(&self) -> bool {
        self.unacked.is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.drained && self.is_settled()
    }

    fn is_lost(&self) -> bool {
        self.trouble.as_ref().is_some_and(|it| it.error.kind() == ErrorKind::PositionLost)
    }

    pub(super) fn is_readable(&self) -> bool {
        self.clear && !(self.drained || self.paused || self.leaving || self.is_lost())
    }

    pub(super) fn is_caught_up(&self) -> bool {
        let at_end = self.position.offset() >= self.queue.log().committed();
        self.paused || self.leaving || (at_end && self.trouble.is_none() && self.replay.is_none())
    }

    /// Notes what has become of a sealed queue and of a replay. True if anything has.
    pub(super) fn review(&mut self) -> bool {
        let settled = self.is_settled();
        let replayed = self.replay.take_if(|it| it.forerunners.is_empty() && settled).is_some();
        let drained =
            !self.drained && self.replay.is_none() && is_drained(self.queue.log(), &self.position);
        self.drained |= drained;
        replayed || drained
    }

    /// Reads up to `max` messages. `None` if there is nothing to read now, or the read has failed.
    pub(super) fn read(&mut self, max: usize, appetite: &Appetite) -> Option<Messages> {
        let mut options = ReadOptions::default().max_messages(max);
        options.whole_batches = appetite.whole_batches;
        if let [tag] = &appetite.tags[..] {
            options = options.tag(tag);
        }
        let read = match &mut self.replay {
            Some(replay) => replay.read(&self.queue, options)?,
            None => self.queue.read_from(&mut self.position, options),
        };
        let reported = self.trouble.take().map(|it| (it.error.kind(), it.reported));
        let mut read = match read {
            Ok(read) => read,
            Err(error) => {
                let reported = reported == Some((error.kind(), true));
                self.trouble = Some(Trouble { error, reported });
                return None;
            }
        };
        self.sift(&mut read, appetite);
        if appetite.acks == AckMode::Explicit {
            self.unacked.extend(read.iter().map(|message| (message.queue(), message.offset())));
        }
        self.dirty |= !read.is_empty();
        Some(read)
    }

    /// Applies the filters that a read cannot.
    fn sift(&self, read: &mut Messages, Appetite { tags, .. }: &Appetite) {
        if tags.len() > 1 {
            let wanted = |tag: &str| tags.iter().any(|wanted| wanted == tag);
            read.retain(|message| message.tag().is_some_and(wanted));
        }
        if self.share != QueueShare::Whole {
            let originals = self.queue.topic().config().queues;
            read.retain(|message| self.share.contains(message, originals));
        }
    }

    pub(super) fn status(&self) -> QueueStatus {
        let states = [
            (self.is_lost(), QueueState::Lost),
            (self.trouble.is_some(), QueueState::Failed),
            (self.is_finished(), QueueState::Finished),
            (self.leaving, QueueState::Leaving),
            (self.paused, QueueState::Paused),
            (!self.clear, QueueState::Waiting),
        ];
        let state = states.into_iter().find_map(|(holds, state)| holds.then_some(state));
        QueueStatus {
            queue: self.queue.number(),
            state: state.unwrap_or(QueueState::Reading),
            offset: self.position.offset(),
            acknowledged: self.done().offset(),
        }
    }
}

impl Replay {
    /// Reads on, for the keys of `heir`. `None` once all is read.
    fn read(&mut self, heir: &Queue, options: ReadOptions<'_>) -> Option<Result<Messages>> {
        let (queue, position) = self.forerunners.front_mut()?;
        let read = queue.read_from(position, options);
        Some(read.map(|mut read| {
            if read.is_caught_up() {
                self.forerunners.pop_front();
            }
            read.retain(|message: &MessageRef<'_>| message.key().is_some_and(|key| heir.owns(key)));
            read
        }))
    }
}
