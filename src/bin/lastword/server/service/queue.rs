//! Operations on one queue.

use lastword::{AppendOptions, CleanupPolicy, ErrorKind, Isolation, Message, Messages, NewMessage};
use lastword::{Offsets, Pending, ProducerEpoch, ProducerSequence, Queue, QueueProducer};
use lastword::{ReadOptions, Role, Routing, TopicId, Waiting};

use super::settings::{TimestampPolicy, compression_type};
use super::{Error, Guard, Resource, Result};
use crate::model::Operation::{self, Delete, Read, Write};

pub struct QueueHandle {
    pub(super) queue: Queue,
    pub(super) guard: Guard,
}

/// What kind of producer a batch is from.
#[derive(Clone, Copy)]
pub enum Sender<'a> {
    Plain,
    Idempotent(ProducerSequence),
    /// The batch belongs to the open transaction of the producer with this name.
    Transactional(&'a str, ProducerSequence),
}

/// Messages that have their offsets, and may not be on disk yet.
pub struct PendingAppend {
    pub first_offset: u64,
    pub count: usize,
    /// The time that replaced their timestamps, under `LogAppendTime`.
    pub append_time: Option<i64>,
    /// Resolves when the messages may be acknowledged.
    pub committed: Waiting,
}

impl QueueHandle {
    pub(super) fn check(&self, operation: Operation) -> Result {
        self.guard.check(operation, Resource::Topic(self.queue.topic().name()))
    }

    pub fn topic_id(&self) -> TopicId {
        self.queue.topic().id()
    }

    pub fn offsets(&self) -> Result<Offsets> {
        Ok(self.queue.offsets()?)
    }

    /// Its offsets, if the caller may still read it.
    pub fn offsets_to_read(&self) -> Result<Offsets> {
        self.check(Read).and_then(|()| self.offsets())
    }

    /// The offset at which a read with this isolation stops.
    pub fn end(&self, isolation: Isolation) -> Result<u64> {
        self.offsets().map(|offsets| end_of(offsets, isolation))
    }

    /// The idempotent and transactional producers that it remembers.
    pub fn producers(&self) -> Result<Vec<QueueProducer>> {
        self.check(Read)?;
        Ok(self.queue.producers()?)
    }

    pub fn timestamp_policy(&self) -> TimestampPolicy {
        TimestampPolicy::of(self.queue.topic())
    }

    /// Its topic's `compression.type` under Kafka's name, if the topic is compressed.
    pub fn compression_type(&self) -> Option<&'static str> {
        let (topic, config) = (self.queue.topic(), self.queue.topic().config());
        compression_type(config.compression, &topic.properties())
    }

    /// The first split or merge creates the queue after the original ones, which is never removed.
    pub fn topic_was_split_or_merged(&self) -> bool {
        let (topic, config) = (self.queue.topic(), self.queue.topic().config());
        config.routing == Routing::Key && topic.queue(config.queues).is_ok()
    }

    /// Appends all of the messages or none, and does not wait for their sync. Each comes with its
    /// producer's timestamp, which the topic may reject or replace.
    pub fn append<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = (NewMessage<'a>, i64)>,
        sender: Sender<'_>,
    ) -> Result<PendingAppend> {
        self.check(Write)?;
        let (policy, now) = (self.timestamp_policy(), self.guard.now());
        let append_time = (policy == TimestampPolicy::LogAppendTime).then_some(now);
        let mut batch = Vec::with_capacity(messages.len());
        for (message, timestamp) in messages {
            policy.check(timestamp, now)?;
            batch.push(message.timestamp(append_time.unwrap_or(timestamp)));
        }
        let pending = self.submit(&batch, sender)?;
        let (first_offset, count) = (pending.offsets().start, batch.len());
        Ok(PendingAppend { first_offset, count, append_time, committed: pending.committed() })
    }

    /// The index of each message that [`Self::append`] would refuse even by itself, with the reason.
    pub fn refusals<'a>(
        &self,
        messages: impl Iterator<Item = (NewMessage<'a>, i64)>,
    ) -> impl Iterator<Item = (usize, Error)> {
        let (policy, now) = (self.timestamp_policy(), self.guard.now());
        let check = move |(message, timestamp)| {
            policy.check(timestamp, now)?;
            self.queue.validate(&message).map_err(Error::Append)
        };
        messages.map(check).enumerate().filter_map(|(index, it)| Some((index, it.err()?)))
    }

    fn submit(&self, batch: &[NewMessage<'_>], sender: Sender<'_>) -> Result<Pending> {
        let options = AppendOptions::default();
        let submitted = match sender {
            Sender::Plain => self.queue.submit(batch, options),
            Sender::Idempotent(sequence) => self.queue.submit(batch, options.producer(sequence)),
            Sender::Transactional(name, ProducerSequence { id, epoch, sequence }) => {
                let store = self.guard.store(Write, Resource::TransactionalId(name))?;
                store.producer(name, ProducerEpoch { id, epoch }).submit(
                    &self.queue,
                    batch,
                    sequence,
                )
            }
        };
        submitted.map_err(|error| self.explain(error, sender))
    }

    fn explain(&self, error: lastword::Error, sender: Sender<'_>) -> Error {
        // A replicated queue fences every producer, whatever its epoch.
        let is_alone = || self.queue.replica().role() == Role::Alone;
        match (error.kind(), sender) {
            (ErrorKind::Fenced, Sender::Idempotent(_)) if is_alone() => {
                Error::StaleProducerEpoch(error)
            }
            (ErrorKind::Fenced, Sender::Transactional(..)) if is_alone() => Error::FencedProducer,
            (ErrorKind::NotFound, Sender::Transactional(..)) if self.offsets().is_ok() => {
                Error::UnknownProducer
            }
            (ErrorKind::NoTransaction, _) => Error::NotInTransaction,
            // The client retries this batch, and finds the queue recovered if the disk allows it.
            (ErrorKind::QueueFailed, _) => {
                Error::Append(self.queue.reopen().err().unwrap_or(error))
            }
            _ => Error::Append(error),
        }
    }

    /// Reads from `offset`, which must be from the queue's start to its end.
    pub fn read(&self, offset: u64, max_bytes: usize, isolation: Isolation) -> Result<Messages> {
        let options = ReadOptions::default().max_bytes(max_bytes).isolation(isolation);
        let messages = self.queue.read(offset, options);
        // The store skips trimmed offsets. Checking afterwards also catches a trim during the read,
        // and the loss of the permission.
        self.has_more(offset, isolation).and(messages.map_err(Error::Store))
    }

    /// Whether a read at `offset` would advance. It is an error if a read cannot start there.
    pub fn has_more(&self, offset: u64, isolation: Isolation) -> Result<bool> {
        let offsets @ Offsets { start, end, .. } = self.offsets_to_read()?;
        if !(start..=end).contains(&offset) {
            return Err(Error::OffsetOutOfRange { offset, start, end });
        }
        Ok(offset < end_of(offsets, isolation))
    }

    /// Resolves when a read at `offset` would advance. A sealed queue gets no more.
    pub fn arrival(&self, offset: u64, isolation: Isolation) -> Option<Waiting> {
        (!self.queue.is_sealed()).then(|| self.queue.arrival_for(offset, isolation))
    }

    /// The first committed message whose timestamp is at least `timestamp`, unless a read with this
    /// isolation stops before it. The caller may be shown only its offset and its timestamp.
    pub fn first_since(&self, timestamp: i64, isolation: Isolation) -> Result<Option<Message>> {
        let Some(offset) = self.queue.offset_for_time(timestamp)? else { return Ok(None) };
        let options = ReadOptions::default().max_messages(1).isolation(isolation);
        let messages = self.queue.read(offset, options)?;
        Ok(messages.iter().next().map(|message| message.to_message()))
    }

    /// The committed message with the greatest timestamp, of those before where a read with this
    /// isolation stops. The caller may be shown only its offset and its timestamp.
    pub fn max_by_timestamp(&self, isolation: Isolation) -> Result<Option<Message>> {
        Ok(self.queue.max_by_timestamp(0..self.end(isolation)?)?)
    }

    /// Removes the messages before an offset, or else all of them. Returns the new start.
    pub fn trim(&self, before: Option<u64>) -> Result<u64> {
        self.check(Delete)?;
        if self.queue.topic().config().cleanup_policy == CleanupPolicy::Compact {
            return Err(Error::TrimOfCompactedTopic);
        }
        let end = self.offsets()?.end;
        let offset = before.unwrap_or(end);
        if offset > end {
            return Err(Error::OffsetOutOfRange { offset, start: 0, end });
        }
        self.queue.trim(offset)?;
        Ok(self.offsets()?.start)
    }
}

fn end_of(offsets: Offsets, isolation: Isolation) -> u64 {
    match isolation {
        Isolation::Committed => offsets.last_stable,
        Isolation::Uncommitted => offsets.end,
    }
}
