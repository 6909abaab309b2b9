//! Operations on one queue.

use lastword::{AppendOptions, CleanupPolicy, ErrorKind, Message, Messages, NewMessage, Offsets};
use lastword::{ProducerSequence, Queue, ReadOptions, Role, Routing, Store, Waiting};

use super::settings::TimestampPolicy;
use super::{Error, Result};

pub struct QueueHandle {
    pub(super) queue: Queue,
    pub(super) store: Store,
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
    pub fn offsets(&self) -> Result<Offsets> {
        Ok(self.queue.offsets()?)
    }

    pub fn timestamp_policy(&self) -> TimestampPolicy {
        TimestampPolicy::of(self.queue.topic())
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
        producer: Option<ProducerSequence>,
    ) -> Result<PendingAppend> {
        let (policy, now) = (self.timestamp_policy(), self.store.now());
        let append_time = (policy == TimestampPolicy::LogAppendTime).then_some(now);
        let mut batch = Vec::with_capacity(messages.len());
        for (message, timestamp) in messages {
            policy.check(timestamp, now)?;
            batch.push(message.timestamp(append_time.unwrap_or(timestamp)));
        }
        let options = AppendOptions::default();
        let options = if let Some(it) = producer { options.producer(it) } else { options };
        let pending = self.queue.submit(&batch, options).map_err(|error| match error.kind() {
            // A replicated queue fences every producer, whatever its epoch.
            ErrorKind::Fenced
                if producer.is_some() && self.queue.replica().role() == Role::Alone =>
            {
                Error::StaleProducerEpoch(error)
            }
            // The client retries this batch, and finds the queue recovered if the disk allows it.
            ErrorKind::QueueFailed => Error::Append(self.queue.reopen().err().unwrap_or(error)),
            _ => Error::Append(error),
        })?;
        let (first_offset, count) = (pending.offsets().start, batch.len());
        Ok(PendingAppend { first_offset, count, append_time, committed: pending.committed() })
    }

    /// Reads from `offset`, which must be from the queue's start to its end.
    pub fn read(&self, offset: u64, max_bytes: usize) -> Result<Messages> {
        let messages = self.queue.read(offset, ReadOptions::default().max_bytes(max_bytes))?;
        // The store skips trimmed offsets. Checking afterwards also catches a trim during the read.
        self.has_more(offset).map(|_| messages)
    }

    /// Whether `offset` is before the end. It is an error if a read cannot start there.
    pub fn has_more(&self, offset: u64) -> Result<bool> {
        let Offsets { start, end, .. } = self.offsets()?;
        if !(start..=end).contains(&offset) {
            return Err(Error::OffsetOutOfRange { offset, start, end });
        }
        Ok(offset < end)
    }

    /// Resolves when there is a message at `offset` or after it. A sealed queue gets no more.
    pub fn arrival(&self, offset: u64) -> Option<Waiting> {
        (!self.queue.is_sealed()).then(|| self.queue.arrival(offset))
    }

    /// The first message whose timestamp is at least `timestamp`.
    pub fn first_since(&self, timestamp: i64) -> Result<Option<Message>> {
        let Some(offset) = self.queue.offset_for_time(timestamp)? else { return Ok(None) };
        let messages = self.queue.read(offset, ReadOptions::default().max_messages(1))?;
        Ok(messages.iter().next().map(|message| message.to_message()))
    }

    /// Removes the messages before an offset, or else all of them. Returns the new start.
    pub fn trim(&self, before: Option<u64>) -> Result<u64> {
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
