//! Appends to topics: batches, single keys and one-shot transactions.

use lastword::{
    AppendOptions, Appended, Condition, ErrorKind, Message, NewMessage, Queue, Routing,
};
use lastword::{Pending, Topic, Waiting};

use super::settings::TimestampPolicy;
use super::table::etag_of;
use super::{Error, Guard, Resource, Result};
use crate::import::request::{self, Operations};
use crate::model::Operation;
use crate::model::{Ack, AppendParams, ETag, ETags, Precondition, Problem, Write, Written};

/// No message has this offset, so a write on this condition fails with its key's current state.
const NEVER: Condition = Condition::Offset(u64::MAX);

#[derive(Clone, Debug)]
pub struct Writer(pub(super) Guard);

/// The write of a key, which has its offset.
pub struct PendingWrite {
    etag: ETag,
    /// `None` if it may be acknowledged at once.
    pending: Option<Pending>,
}

impl PendingWrite {
    /// Returns what resolves when it may be acknowledged. Writes share a sync best if all that are
    /// at hand were made before this is called for any.
    pub fn begin_sync(self) -> (ETag, Option<Waiting>) {
        (self.etag, self.pending.map(|it| it.begin_sync().committed()))
    }
}

impl Writer {
    /// Returns once the messages are acknowledged. An empty batch only checks the destination.
    pub fn append(
        &self,
        name: &str,
        params: AppendParams,
        writes: &[Write<'_>],
    ) -> Result<Vec<Ack>> {
        let topic = self.0.topic(Operation::Write, name)?;
        if params.if_newer || writes.iter().any(|write| write.condition.is_some()) {
            self.check_condition(name)?;
        }
        let queue = params.queue.map(|number| topic.queue(number)).transpose()?;
        if queue.is_none()
            && topic.config().routing == Routing::Manual
            && topic.queues()?.len() != 1
        {
            return Err(Error::invalid(format_args!(
                "topic {name:?} has manual routing: pass --queue, or over HTTP ?queue="
            )));
        }
        if writes.is_empty() {
            return Ok(Vec::new());
        }
        let (policy, now) = (TimestampPolicy::of(&topic), self.0.now());
        let headers = Vec::from_iter(writes.iter().map(Write::borrowed_headers));
        let mut messages = Vec::with_capacity(writes.len());
        for (write, headers) in writes.iter().zip(&headers) {
            messages.push(stamped(write, policy, now)?.headers(headers));
        }
        let unless_stale = |all: Vec<Option<Appended>>| {
            all.into_iter().map(|it| it.map_or(Ack::Skipped { stale: true }, Ack::from)).collect()
        };
        let acks = match (queue, params.if_newer) {
            (None, true) => topic.append_newer(&messages).map(unless_stale),
            (Some(queue), true) => queue.append_newer(&messages).map(unless_stale),
            (None, false) => {
                topic.append_batch(&messages).map(|all| all.into_iter().map(Ack::from).collect())
            }
            (Some(queue), false) => {
                queue.append_batch(&messages).map(|Appended { queue, offset }| {
                    (offset..)
                        .take(messages.len())
                        .map(|offset| Ack::Stored { queue, offset })
                        .collect()
                })
            }
        };
        acks.map_err(|error| explain(&topic, error).into())
    }

    /// Puts or deletes one key. Without a precondition it does not wait for the sync.
    pub fn write_key(
        &self,
        name: &str,
        queue: Option<u32>,
        write: &Write<'_>,
        precondition: &Precondition,
    ) -> Result<PendingWrite> {
        let topic = self.0.topic(Operation::Write, name)?;
        if precondition.if_match.is_some() || precondition.if_none_match.is_some() {
            self.check_condition(name)?;
        }
        let key = write.key.as_deref().unwrap_or_default();
        let queue = queue_of(&topic, queue, key)?;
        let etag = |queue, offset| etag_of(&topic, queue, offset);
        let append_if = |condition| match queue.append(write.message().when(condition)) {
            Ok(at) => Ok(PendingWrite { etag: etag(at.queue, at.offset), pending: None }),
            Err(error) => Err(explain(&topic, error)),
        };
        let written = match (&precondition.if_match, &precondition.if_none_match) {
            (None, None) => {
                let pending =
                    queue.submit(&[write.message()], AppendOptions::default().defer_sync());
                let pending = pending.map_err(|error| explain(&topic, error))?;
                Ok(PendingWrite {
                    etag: etag(pending.queue(), pending.offsets().start),
                    pending: Some(pending),
                })
            }
            (None, Some(ETags::Any)) => append_if(Condition::Absent),
            (Some(ETags::OneOf(all)), None) if all.len() == 1 => {
                append_if(condition_for(all[0], &queue))
            }
            // The store has no such condition, so the write depends on a message that meets it.
            _ => loop {
                let current = queue.get(key)?.map(|it| etag(it.queue(), it.offset()));
                let tombstone = match (current, &precondition.if_match) {
                    (None, Some(_)) => queue.latest(key)?.filter(|it| it.value().is_none()),
                    _ => None,
                };
                let tombstone = tombstone.map(|it| etag(it.queue(), it.offset()));
                if !precondition.holds(current, tombstone) {
                    break Err(Problem::precondition_failed(current));
                }
                let seen = current.or(tombstone);
                match append_if(seen.map_or(Condition::Absent, |it| Condition::Offset(it.offset))) {
                    Err(problem) if problem.kind == ErrorKind::ConditionFailed => {}
                    written => break written,
                }
            },
        };
        written.map_err(|problem| match problem.kind == ErrorKind::ConditionFailed {
            true => Problem::precondition_failed(problem.etag).into(),
            false => problem.into(),
        })
    }

    /// A condition tells its caller about what is stored.
    fn check_condition(&self, topic: &str) -> Result {
        self.0.check(Operation::Read, Resource::Topic(topic))
    }

    /// Returns where each write went, once all of them are on disk and visible.
    pub fn commit(&self, Operations { writes, checks }: &Operations<'_>) -> Result<Vec<Written>> {
        let (mut transaction, mut topics, now) = (self.0.transaction(), Vec::new(), self.0.now());
        for (index, request::Operation { topic, queue, if_match, write }) in
            writes.iter().chain(checks).enumerate()
        {
            let Some(key) = &write.key else {
                return Err(Error::invalid("each write and check of a transaction needs a key"));
            };
            let is_write = index < writes.len();
            if if_match.is_some() || write.condition.is_some() {
                self.check_condition(topic)?;
            }
            let operation = if is_write { Operation::Write } else { Operation::Read };
            let topic = self.0.topic(operation, topic)?;
            let queue = queue_of(&topic, *queue, key)?;
            let condition = if_match.map(|etag| condition_for(etag, &queue)).or(write.condition);
            if is_write {
                let (message, headers) =
                    (stamped(write, TimestampPolicy::of(&topic), now)?, write.borrowed_headers());
                transaction.append(
                    &queue,
                    condition.map_or(message, |it| message.when(it)).headers(&headers),
                );
            } else if let Some(condition) = condition {
                transaction.check(&queue, key, condition);
            }
            topics.push(topic);
        }
        let appended = transaction.commit().map_err(|error| match error.conflict() {
            Some(conflict) => explain(&topics[conflict.index], error),
            None => {
                topics.dedup_by_key(|topic| topic.id());
                topics.iter().for_each(|topic| reopen_after(&error, topic));
                error.into()
            }
        })?;
        let written = topics
            .iter()
            .zip(appended)
            .map(|(topic, at)| etag_of(topic, at.queue, at.offset).into());
        Ok(written.collect())
    }
}

/// Under manual routing a key stays in the queue that has its value, or else its tombstone.
fn queue_of(topic: &Topic, named: Option<u32>, key: &[u8]) -> lastword::Result<Queue> {
    let holder = || match topic.latest(key) {
        // It has messages in several queues, but may still be live in only one.
        Err(error) if error.kind() == ErrorKind::InvalidInput => topic.get(key),
        latest => latest,
    };
    let number = match named {
        None if topic.config().routing == Routing::Manual => holder()?.as_ref().map(Message::queue),
        named => named,
    };
    number.map_or_else(|| topic.default_queue_for(key), |number| topic.queue(number))
}

/// Under key routing a key's offsets rise across splits and merges, so its queue does not matter.
fn condition_for(etag: ETag, queue: &Queue) -> Condition {
    let topic = queue.topic();
    let number =
        if topic.config().routing == Routing::Manual { queue.number() } else { etag.queue };
    let is_own = etag == etag_of(topic, number, etag.offset);
    if is_own { Condition::Offset(etag.offset) } else { NEVER }
}

/// Applies the topic's `message.timestamp.*` settings to a write that has its own timestamp.
#[inline]
fn stamped<'a>(write: &'a Write<'_>, policy: TimestampPolicy, now: i64) -> Result<NewMessage<'a>> {
    match (write.timestamp, policy) {
        (None, _) => Ok(write.message()),
        (Some(_), TimestampPolicy::LogAppendTime) => Ok(write.message().timestamp(now)),
        (Some(timestamp), _) => policy.check(timestamp, now).map(|()| write.message()),
    }
}

fn explain(topic: &Topic, error: lastword::Error) -> Problem {
    reopen_after(&error, topic);
    let current = error.conflict().and_then(|conflict| conflict.message.as_ref());
    Problem {
        etag: current.map(|it| etag_of(topic, it.queue(), it.offset())),
        ..Problem::from(&error)
    }
}

/// A client that tries again then finds the queue recovered, if the disk allows it.
fn reopen_after(error: &lastword::Error, topic: &Topic) {
    if error.kind() == ErrorKind::QueueFailed {
        topic.queues().iter().flatten().for_each(|queue| _ = queue.reopen());
    }
}
