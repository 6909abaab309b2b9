//! Appending from any node: routing messages to their queues, and each queue's to its leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{
    AppendOptions, Appended, ErrorKind, NewMessage, Outcome, OwnedMessage, ProducerSequence, Queue,
    Topic,
};
use serde::{Deserialize, Serialize};

use super::replication::{Leadership, ReadBarriers, Replicas};
use super::{Error, JobLength, QueueId, Result};

/// Longer than a leader waits for its majority, so that its own answer comes first.
const FORWARD_TIME: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum AppendMode {
    Plain,
    /// Stale messages are skipped.
    IfNewer,
    Idempotent(ProducerSequence),
}

/// One queue's share, for its leader. The reply has each message's offset, unless it was skipped.
#[derive(Serialize, Deserialize)]
pub struct Append {
    queue: QueueId,
    messages: Arc<[OwnedMessage]>,
    mode: AppendMode,
}

pub struct Writes {
    replicas: Arc<Replicas>,
    barriers: Arc<ReadBarriers>,
}

impl Writes {
    pub fn start(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) -> Arc<Self> {
        let writes =
            Arc::new(Self { replicas: Arc::clone(replicas), barriers: Arc::clone(barriers) });
        let served = Arc::clone(&writes);
        replicas.consensus.peers().serve(move |_, request: Append| {
            let writes = Arc::clone(&served);
            async move { writes.append_here(request).await }
        });
        writes
    }

    /// As [`Topic::append_batch`], or [`Queue::append_batch`] if `queue` is given. It returns once a
    /// majority has synced the messages, with `None` for each that was skipped as stale.
    ///
    /// A failed condition's conflict may have only the offset of the key's message. That message is
    /// then in the queue that the write was for, and is committed.
    pub async fn append(
        &self,
        topic: &Topic,
        queue: Option<u32>,
        messages: Vec<OwnedMessage>,
        mode: AppendMode,
    ) -> Result<Vec<Option<Appended>>> {
        self.replicas.check_quorum()?;
        let (mut appended, mut retries) = (vec![None; messages.len()], self.replicas.retries());
        let (count, mut left) = (messages.len(), Vec::from_iter(messages.into_iter().enumerate()));
        while !left.is_empty() {
            let is_untouched = left.len() == count;
            // Nothing is reported as unwritten once a part is.
            let partly = |error: Error| if is_untouched { error } else { partly_written(error) };
            let shares = route(topic, queue, std::mem::take(&mut left)).map_err(partly)?;
            let sends = shares.iter().map(|it| self.send(topic, it.number, &it.messages, mode));
            let (results, mut failure) = (join_all(sends).await, None);
            for (Share { number: queue, places, messages }, result) in shares.iter().zip(results) {
                match result {
                    Ok(offsets) => places.iter().zip(offsets).for_each(|(place, offset)| {
                        appended[*place] = offset.map(|offset| Appended { queue: *queue, offset });
                    }),
                    Err(error) => {
                        left.extend(places.iter().copied().zip(messages.iter().cloned()));
                        failure = Some(graver(failure, error));
                    }
                }
            }
            left.sort_by_key(|(place, _)| *place);
            if let Some(error) = failure {
                let waited = retries.wait(error).await;
                waited.map_err(|it| if left.len() == count { it } else { partly_written(it) })?;
            }
        }
        Ok(appended)
    }

    async fn send(
        &self,
        topic: &Topic,
        number: u32,
        messages: &Arc<[OwnedMessage]>,
        mode: AppendMode,
    ) -> Result<Vec<Option<u64>>> {
        let state = self.replicas.state_of(topic)?;
        let queue = state.queue(number)?;
        let leader = queue.leader.filter(|_| queue.sealed.is_none()).ok_or(Error::Moved)?;
        let request = Append { queue: queue.id, messages: Arc::clone(messages), mode };
        match leader == self.replicas.me {
            true => self.append_here(request).await,
            false => self.replicas.consensus.peers().call(leader, request, FORWARD_TIME).await,
        }
    }

    async fn append_here(&self, request: Append) -> Result<Vec<Option<u64>>> {
        let Append { queue, messages, mode } = request;
        let leadership = self.replicas.leadership(queue)?;
        let mut waiter = leadership.locks.waiter();
        let offsets = loop {
            let (writer, messages) = (Arc::clone(&leadership), Arc::clone(&messages));
            let submit = move || submit(&writer, &messages, mode);
            match self.replicas.host.blocking(JobLength::Short, submit).await {
                Ok(Some(offsets)) => break offsets,
                Ok(None) => waiter.wait().await?,
                // A deposed leader's log would give these wrongly.
                Err(error)
                    if matches!(
                        error.kind(),
                        Some(ErrorKind::ConditionFailed | ErrorKind::OutOfSequence)
                    ) =>
                {
                    return self.barriers.confirm(&leadership).await.and(Err(error));
                }
                Err(error) => return Err(error),
            }
        };
        match offsets.iter().flatten().last() {
            Some(last) => leadership.committed(last + 1).await?,
            None => self.barriers.confirm(&leadership).await?,
        }
        Ok(offsets)
    }
}

/// `None` if a transaction holds one of the keys.
fn submit(
    leadership: &Leadership,
    messages: &[OwnedMessage],
    mode: AppendMode,
) -> Result<Option<Vec<Option<u64>>>> {
    let append = |queue: &Queue, options: AppendOptions<'_>, messages: &[NewMessage<'_>]| {
        let options = match mode {
            AppendMode::Plain => options,
            AppendMode::Idempotent(sequence) => options.producer(sequence),
            AppendMode::IfNewer => {
                let appended = queue.append_newer(messages)?;
                return Ok(appended.into_iter().map(|it| Some(it?.offset)).collect());
            }
        };
        Ok(queue.submit(messages, options)?.offsets().map(Some).collect())
    };
    leadership.write(|queue, options| {
        let are_free = leadership.locks.are_free(messages.iter().filter_map(OwnedMessage::key));
        are_free
            .then(|| OwnedMessage::lend_all(messages, |all| append(queue, options, all)))
            .transpose()
    })
}

/// The messages for one queue, with their places in the request.
struct Share {
    number: u32,
    places: Vec<usize>,
    messages: Arc<[OwnedMessage]>,
}

/// It checks every message, so that a batch is refused before any part of it is written.
fn route(topic: &Topic, named: Option<u32>, all: Vec<(usize, OwnedMessage)>) -> Result<Vec<Share>> {
    let named = named.map(|number| topic.queue(number)).transpose()?;
    let is_conditional = all.iter().any(|(_, message)| message.has_condition());
    let mut shares = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (place, message) in all {
        let queue = destination(topic, named.as_ref(), message.key())?;
        let checked = named.as_ref().unwrap_or(&queue);
        OwnedMessage::lend_all(std::slice::from_ref(&message), |it| checked.validate(&it[0]))?;
        let (places, messages) = shares.entry(queue.number()).or_default();
        places.push(place);
        messages.push(message);
    }
    if shares.len() > 1 && (is_conditional || named.is_some()) {
        let text = "a batch with conditions, or for one queue, must fall in one open queue";
        return Err(Error::refused(ErrorKind::InvalidInput, text));
    }
    let share = |(number, (places, messages)): (_, (_, Vec<_>))| Share {
        number,
        places,
        messages: messages.into(),
    };
    Ok(shares.into_iter().map(share).collect())
}

pub(super) fn destination(
    topic: &Topic,
    named: Option<&Queue>,
    key: Option<&[u8]>,
) -> Result<Queue> {
    if let Some(queue) = named.filter(|queue| !queue.is_sealed()) {
        return Ok(queue.clone());
    }
    if let Some(owner) = key.and_then(|key| topic.queue_for(key).ok()) {
        return Ok(owner);
    }
    let mut open = topic.queues()?.into_iter().filter(|queue| !queue.is_sealed());
    let only = open.next().filter(|_| open.next().is_none());
    only.ok_or_else(|| {
        let text = format_args!("topic {:?}: the message needs a queue to be named", topic.name());
        Error::refused(ErrorKind::InvalidInput, text)
    })
}

/// An error that ends a request goes before one after which it is tried again.
fn graver(first: Option<Error>, second: Error) -> Error {
    match first {
        Some(first) if may_have_written(&first) => first,
        Some(first @ Error::Store(_)) if !may_have_written(&second) => first,
        _ => second,
    }
}

fn partly_written(error: Error) -> Error {
    if may_have_written(&error) { error } else { Error::in_doubt(error) }
}

fn may_have_written(error: &Error) -> bool {
    match error {
        Error::Store(error) => error.outcome() == Outcome::Unknown,
        error => matches!(error, Error::InDoubt(_)),
    }
}
