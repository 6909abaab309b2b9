//! Appends to topics: batches here, single keys in `key`, and one-shot transactions in `commit`.

mod commit;
mod key;

use lastword::{Appended, ErrorKind, NewMessage, OwnedMessage, Queue, Routing, Topic};

use super::etag::etag_of;
use super::settings::TimestampPolicy;
use super::{Error, Guard, Resource, Result};
use crate::model::{Ack, AppendParams, Operation, Problem, Write};
use crate::server::cluster::writes::AppendMode;
use crate::server::cluster::{self, Node};
use key::KeyWriter;
pub use key::{KeyWrite, PendingWrite};

#[derive(Clone, Debug)]
pub struct Writer(pub(super) Guard);

impl Writer {
    pub fn keys(&self) -> KeyWriter<'_> {
        KeyWriter { writer: self, guard: &self.0 }
    }

    /// Whether keys are written by [`KeyWriter::replicate`], and not by [`KeyWriter::write`].
    pub fn is_replicated(&self) -> bool {
        self.0.cluster().is_some()
    }

    /// What a write of this size holds besides the request: in a cluster, its copy and that on its
    /// way to the leader.
    pub fn copied_bytes(&self, size: usize) -> usize {
        self.0.cluster().map_or(0, |_| 2 * size)
    }

    /// Returns once the messages are acknowledged. An empty batch only checks the destination.
    pub fn append(
        &self,
        name: &str,
        params: AppendParams,
        writes: &[Write<'_>],
    ) -> Result<Vec<Ack>> {
        let topic = self.0.open_topic(Operation::Write, name)?;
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
        let mode = if params.if_newer { AppendMode::IfNewer } else { AppendMode::Plain };
        let appended = match self.0.cluster() {
            Some(node) => {
                node.host.block_on(self.replicate(node, &topic, params.queue, &messages, mode))?
            }
            None => append_here(&topic, queue, &messages, mode)
                .map_err(|error| explain(&self.0, &topic, error))?,
        };
        let ack = |it: Option<Appended>| it.map_or(Ack::Skipped { stale: true }, Ack::from);
        Ok(appended.into_iter().map(ack).collect())
    }

    /// Appends through a cluster.
    async fn replicate(
        &self,
        node: &Node,
        topic: &Topic,
        queue: Option<u32>,
        messages: &[NewMessage<'_>],
        mode: AppendMode,
    ) -> Result<Vec<Option<Appended>>, Problem> {
        let owned = Vec::from_iter(messages.iter().map(OwnedMessage::new));
        let error = match node.writes.append(topic, queue, owned, mode).await {
            Err(cluster::Error::Store(error)) => error,
            appended => return Ok(appended?),
        };
        let etag = error.conflict().and_then(|conflict| {
            let destination = || match topic.config().routing {
                Routing::Manual => queue.or_else(|| Some(topic.queues().ok()?.first()?.number())),
                _ => {
                    let message = OwnedMessage::new(messages.get(conflict.index)?);
                    Some(topic.queue_for(message.key()?).ok()?.number())
                }
            };
            let number = conflict.message.as_ref().map(|it| it.queue()).or_else(destination)?;
            Some(etag_of(&self.0, topic, number, conflict.offset?))
        });
        Err(Problem { etag, ..error.into() })
    }

    /// A condition tells its caller about what is stored.
    fn check_condition(&self, topic: &str) -> Result {
        self.0.check(Operation::Read, Resource::Topic(topic))
    }
}

fn append_here(
    topic: &Topic,
    queue: Option<Queue>,
    messages: &[NewMessage<'_>],
    mode: AppendMode,
) -> lastword::Result<Vec<Option<Appended>>> {
    match (queue, mode) {
        (None, AppendMode::IfNewer) => topic.append_newer(messages),
        (Some(queue), AppendMode::IfNewer) => queue.append_newer(messages),
        (None, _) => Ok(topic.append_batch(messages)?.into_iter().map(Some).collect()),
        (Some(queue), _) => {
            let Appended { queue, offset } = queue.append_batch(messages)?;
            Ok((offset..)
                .take(messages.len())
                .map(|offset| Some(Appended { queue, offset }))
                .collect())
        }
    }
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

fn explain(guard: &Guard, topic: &Topic, error: lastword::Error) -> Problem {
    reopen_after(&error, topic);
    let current = error.conflict().and_then(|conflict| conflict.message.as_ref());
    Problem {
        etag: current.map(|it| etag_of(guard, topic, it.queue(), it.offset())),
        ..Problem::from(&error)
    }
}

/// A client that tries again then finds the queue recovered, if the disk allows it.
fn reopen_after(error: &lastword::Error, topic: &Topic) {
    if error.kind() == ErrorKind::QueueFailed {
        topic.queues().iter().flatten().for_each(|queue| _ = queue.reopen());
    }
}
