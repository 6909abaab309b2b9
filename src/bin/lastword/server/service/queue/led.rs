//! A queue that leads on this node: appending to it, reading it and trimming it.

use futures_util::future::select;
use lastword::{CleanupPolicy, EpochEnd, Isolation, Message, Messages, NewMessage, Offsets};
use lastword::{ProducerSequence, Queue, QueueProducer, ReadOptions, Routing};

use super::super::settings::{TimestampPolicy, compression_type};
use super::super::{Error, Result};
use super::leader::{Commit, Leader, LeaderError};
use super::{QueueHandle, Sender};
use crate::model::Operation::{Delete, Read, Write};

/// Its calls fail once it has stopped leading.
pub struct LedQueue {
    pub(super) handle: QueueHandle,
    pub(super) leader: Leader,
}

/// Messages that have their offsets, and may not be on disk yet.
pub struct PendingAppend {
    pub first_offset: u64,
    pub count: usize,
    /// The time that replaced their timestamps, under `LogAppendTime`.
    pub append_time: Option<i64>,
    commit: Commit,
}

impl PendingAppend {
    /// Resolves when the messages may be acknowledged.
    pub async fn committed(self) -> Result {
        self.commit.wait().await
    }
}

impl LedQueue {
    fn queue(&self) -> &Queue {
        &self.handle.queue
    }

    /// What was read counts only if the queue has led all the while.
    fn checked<T>(&self, read: lastword::Result<T>) -> Result<T> {
        let value = read.map_err(|error| self.leader.explain_read(error))?;
        self.leader.check().map(|()| value)
    }

    pub fn offsets(&self) -> Result<Offsets> {
        self.checked(self.queue().offsets())
    }

    /// Returns, for each queue, once its ends are at or above all that any leader has acknowledged.
    pub fn confirm_all<'a>(queues: impl Iterator<Item = &'a Self>) -> Vec<Result> {
        Leader::confirm_all(&Vec::from_iter(queues.map(|it| &it.leader)))
    }

    /// `None` on a single node, as are the next two.
    pub fn leader_epoch(&self) -> Option<u32> {
        self.leader.epoch()
    }

    /// The leader epoch in which an offset was written, and where that ends.
    pub fn epoch_at(&self, offset: u64) -> Option<EpochEnd> {
        self.leader.epoch().map(|_| self.queue().replica().epoch_at(offset))
    }

    /// The latest leader epoch up to this one, and where that ends. A later one has no end.
    pub fn end_of_epoch(&self, epoch: u32) -> Result<Option<EpochEnd>> {
        let Some(current) = self.leader.epoch().filter(|it| epoch <= *it) else { return Ok(None) };
        let found = self.checked(self.queue().replica().end_of_epoch(epoch))?;
        // The current epoch has begun even if nothing was written in it.
        Ok(Some(if epoch == current { EpochEnd { epoch, ..found } } else { found }))
    }

    /// Its offsets, if the caller may still read it.
    pub fn offsets_to_read(&self) -> Result<Offsets> {
        self.handle.check(Read).and_then(|()| self.offsets())
    }

    /// The offset at which a read with this isolation stops.
    pub fn end(&self, isolation: Isolation) -> Result<u64> {
        self.offsets().map(|offsets| end_of(offsets, isolation))
    }

    /// The idempotent and transactional producers that it remembers.
    pub fn producers(&self) -> Result<Vec<QueueProducer>> {
        self.handle.check(Read)?;
        self.checked(self.queue().producers())
    }

    /// A producer's last message, unless the queue takes any sequence from it.
    pub fn last_sequence(&self, id: u64) -> Result<Option<ProducerSequence>> {
        let last = |it: QueueProducer| ProducerSequence {
            id,
            epoch: it.producer.epoch,
            sequence: it.last_sequence,
        };
        Ok(self.checked(self.queue().producer(id))?.map(last))
    }

    pub fn timestamp_policy(&self) -> TimestampPolicy {
        TimestampPolicy::of(self.queue().topic())
    }

    /// Its topic's `compression.type` under Kafka's name, if the topic is compressed.
    pub fn compression_type(&self) -> Option<&'static str> {
        let (topic, config) = (self.queue().topic(), self.queue().topic().config());
        compression_type(config.compression, &topic.properties())
    }

    /// The first split or merge creates the queue after the original ones, which is never removed.
    pub fn topic_was_split_or_merged(&self) -> bool {
        let (topic, config) = (self.queue().topic(), self.queue().topic().config());
        config.routing == Routing::Key && topic.queue(config.queues).is_ok()
    }

    /// Appends all of the messages or none, and does not wait for their sync. Each comes with its
    /// producer's timestamp, which the topic may reject or replace.
    pub fn append<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = (NewMessage<'a>, i64)>,
        sender: Sender<'_>,
    ) -> Result<PendingAppend> {
        self.handle.check(Write)?;
        let (policy, now) = (self.timestamp_policy(), self.handle.guard.now());
        let append_time = (policy == TimestampPolicy::LogAppendTime).then_some(now);
        let mut batch = Vec::with_capacity(messages.len());
        for (message, timestamp) in messages {
            policy.check(timestamp, now)?;
            batch.push(message.timestamp(append_time.unwrap_or(timestamp)));
        }
        let (first_offset, commit) = self.leader.submit(&self.handle, &batch, sender)?;
        Ok(PendingAppend { first_offset, count: batch.len(), append_time, commit })
    }

    /// The index of each message that [`Self::append`] would refuse even by itself, with the reason.
    pub fn refusals<'a>(
        &self,
        messages: impl Iterator<Item = (NewMessage<'a>, i64)>,
    ) -> impl Iterator<Item = (usize, Error)> {
        let (policy, now) = (self.timestamp_policy(), self.handle.guard.now());
        let check = move |(message, timestamp)| {
            policy.check(timestamp, now)?;
            self.queue().validate(&message).map_err(Error::Append)
        };
        messages.map(check).enumerate().filter_map(|(index, it)| Some((index, it.err()?)))
    }

    /// Reads from `offset`, which must be from the queue's start to its end.
    pub fn read(&self, offset: u64, max_bytes: usize, isolation: Isolation) -> Result<Messages> {
        let options = ReadOptions::default().max_bytes(max_bytes).isolation(isolation);
        self.check_groups()?;
        let messages = self.queue().read(offset, options);
        // The store skips trimmed offsets. Checking afterwards also catches a trim during the read,
        // and the loss of the permission.
        self.has_more(offset, isolation)?;
        let messages = messages.map_err(|it| self.leader.explain_read(it))?;
        // A tombstone may have been dropped just before the read.
        self.check_groups().map(|()| messages)
    }

    fn check_groups(&self) -> Result {
        match self.leader.may_serve_groups().map_err(|it| self.leader.explain_read(it))? {
            true => Ok(()),
            // A queue that has failed is never checked, and its own error says more.
            false => self.offsets().and(Err(LeaderError::CheckingGroups.into())),
        }
    }

    /// Whether a read at `offset` would advance. It is an error if a read cannot start there.
    pub fn has_more(&self, offset: u64, isolation: Isolation) -> Result<bool> {
        if offset > self.offsets_to_read()?.end {
            // The client may have read on from a later leader, and must not be told to start afresh.
            self.confirm()?;
        }
        let offsets @ Offsets { start, end, .. } = self.offsets()?;
        if !(start..=end).contains(&offset) {
            return Err(Error::OffsetOutOfRange { offset, start, end });
        }
        Ok(offset < end_of(offsets, isolation))
    }

    /// Resolves when a read at `offset` would advance, or fail. A sealed queue gets no more.
    pub fn arrival(
        &self,
        offset: u64,
        isolation: Isolation,
    ) -> Option<impl Future + Send + Unpin + use<>> {
        let arrival = || select(self.queue().arrival_for(offset, isolation), self.leader.ended());
        (!self.queue().is_sealed()).then(arrival)
    }

    /// The first committed message whose timestamp is at least `timestamp`, unless a read with this
    /// isolation stops before it. The caller may be shown only its offset and its timestamp.
    pub fn first_since(&self, timestamp: i64, isolation: Isolation) -> Result<Option<Message>> {
        let Some(offset) = self.checked(self.queue().offset_for_time(timestamp))? else {
            return Ok(None);
        };
        let options = ReadOptions::default().max_messages(1).isolation(isolation);
        let messages = self.checked(self.queue().read(offset, options))?;
        Ok(messages.iter().next().map(|message| message.to_message()))
    }

    /// The committed message with the greatest timestamp, of those before where a read with this
    /// isolation stops. The caller may be shown only its offset and its timestamp.
    pub fn max_by_timestamp(&self, isolation: Isolation) -> Result<Option<Message>> {
        self.checked(self.queue().max_by_timestamp(0..self.end(isolation)?))
    }

    /// Removes the messages before an offset, or else all of them. Returns the new start.
    pub fn trim(&self, before: Option<u64>) -> Result<u64> {
        self.handle.check(Delete)?;
        if self.queue().topic().config().cleanup_policy == CleanupPolicy::Compact {
            return Err(Error::TrimOfCompactedTopic);
        }
        self.confirm()?;
        let end = self.offsets()?.end;
        let offset = before.unwrap_or(end);
        if offset > end {
            return Err(Error::OffsetOutOfRange { offset, start: 0, end });
        }
        self.handle.guard.catalog().trim(self.queue(), offset)
    }

    fn confirm(&self) -> Result {
        Leader::confirm_all(&[&self.leader]).into_iter().collect()
    }
}

fn end_of(offsets: Offsets, isolation: Isolation) -> u64 {
    match isolation {
        Isolation::Committed => offsets.last_stable,
        Isolation::Uncommitted => offsets.end,
    }
}
