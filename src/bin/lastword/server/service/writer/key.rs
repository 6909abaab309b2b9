//! Putting or deleting one key, on HTTP's preconditions.

use lastword::{AppendOptions, Appended, Condition, ErrorKind, Message, Pending, Queue};
use lastword::{Routing, Topic, Waiting};

use super::super::etag::{condition_for, etag_of};
use super::{Guard, Result, Writer, explain};
use crate::model::{ETag, ETags, Operation, Precondition, Problem, Write};
use crate::server::cluster::reads::{Consistency, Wanted};
use crate::server::cluster::writes::AppendMode;
use crate::server::cluster::{self, Node};

pub struct KeyWriter<'a> {
    pub(super) writer: &'a Writer,
    pub(super) guard: &'a Guard,
}

pub struct KeyWrite<'a> {
    pub topic: &'a str,
    pub queue: Option<u32>,
    pub write: Write<'a>,
    pub precondition: &'a Precondition,
}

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

/// What a precondition asks of the store.
enum Requirement {
    Nothing,
    Condition(Condition),
    /// The store has no such condition, so the write depends on a message that meets it.
    LookUp,
}

impl KeyWriter<'_> {
    /// Puts or deletes one key on a single node. Without a precondition it does not wait for the sync.
    pub fn write(&self, request: &KeyWrite<'_>) -> Result<PendingWrite> {
        let topic = self.guard.topic(Operation::Write, request.topic)?;
        self.check_precondition(request)?;
        let (key, message) = (request.key(), request.write.message());
        let queue = queue_of(&topic, request.queue, key)?;
        let explain = |error| explain(self.guard, &topic, error);
        let written = |queue, offset, pending| PendingWrite {
            etag: etag_of(self.guard, &topic, queue, offset),
            pending,
        };
        let append_if = |condition| {
            let appended = queue.append(message.when(condition));
            appended.map(|at| written(at.queue, at.offset, None)).map_err(explain)
        };
        let written = match self.requirement(request.precondition, &queue) {
            Requirement::Nothing => {
                let pending = queue.submit(&[message], AppendOptions::default().defer_sync());
                pending.map(|it| written(it.queue(), it.offsets().start, Some(it))).map_err(explain)
            }
            Requirement::Condition(condition) => append_if(condition),
            Requirement::LookUp => loop {
                let value = queue.get(key)?;
                let latest = request.needs_tombstone(&value).then(|| queue.latest(key));
                let seen = (value, latest.transpose()?.flatten());
                match append_if(self.if_unchanged(request.precondition, &topic, seen)?) {
                    Err(problem) if problem.kind == ErrorKind::ConditionFailed => {}
                    written => break written,
                }
            },
        };
        Ok(written.map_err(as_precondition)?)
    }

    /// Puts or deletes one key in a cluster. It does not block, and returns once a majority has it.
    pub async fn replicate(&self, request: &KeyWrite<'_>) -> Result<ETag> {
        let node = self.guard.cluster().ok_or_else(|| Problem::invalid("this is a single node"))?;
        let topic = self.guard.find_topic(Operation::Write, request.topic).await?;
        self.check_precondition(request)?;
        let queue = queue_across(node, &topic, request.queue, request.key()).await?;
        let (number, key) = (Some(queue.number()), request.key());
        let requirement = self.requirement(request.precondition, &queue);
        loop {
            let message = match requirement {
                Requirement::Nothing => request.write.message(),
                Requirement::Condition(condition) => request.write.message().when(condition),
                Requirement::LookUp => {
                    let value = look_up(node, &topic, number, key, Wanted::Value).await?;
                    let latest = match request.needs_tombstone(&value) {
                        true => look_up(node, &topic, number, key, Wanted::Latest).await?,
                        false => None,
                    };
                    let condition =
                        self.if_unchanged(request.precondition, &topic, (value, latest))?;
                    request.write.message().when(condition)
                }
            };
            match self.writer.replicate(node, &topic, number, &[message], AppendMode::Plain).await {
                Err(problem)
                    if problem.kind == ErrorKind::ConditionFailed
                        && matches!(requirement, Requirement::LookUp) => {}
                appended => {
                    let skipped = || Problem::new(ErrorKind::Io, "the leader has given no offset");
                    let appended = appended.map_err(as_precondition)?.pop().flatten();
                    let Appended { queue, offset } = appended.ok_or_else(skipped)?;
                    return Ok(etag_of(self.guard, &topic, queue, offset));
                }
            }
        }
    }

    fn check_precondition(&self, request: &KeyWrite<'_>) -> Result {
        if request.precondition.is_given() {
            self.writer.check_condition(request.topic)
        } else {
            Ok(())
        }
    }

    fn requirement(&self, precondition: &Precondition, queue: &Queue) -> Requirement {
        match (&precondition.if_match, &precondition.if_none_match) {
            (None, None) => Requirement::Nothing,
            (None, Some(ETags::Any)) => Requirement::Condition(Condition::Absent),
            (Some(ETags::OneOf(all)), None) if all.len() == 1 => {
                Requirement::Condition(condition_for(self.guard, all[0], queue))
            }
            _ => Requirement::LookUp,
        }
    }

    /// The condition that a key still has this value or latest message, if those meet a precondition.
    fn if_unchanged(
        &self,
        precondition: &Precondition,
        topic: &Topic,
        (value, latest): (Option<Message>, Option<Message>),
    ) -> Result<Condition, Problem> {
        let etag = |it: Message| etag_of(self.guard, topic, it.queue(), it.offset());
        let (current, tombstone) =
            (value.map(etag), latest.filter(|it| it.value().is_none()).map(etag));
        if !precondition.holds(current, tombstone) {
            return Err(Problem::precondition_failed(current));
        }
        Ok(current.or(tombstone).map_or(Condition::Absent, |it| Condition::Offset(it.offset)))
    }
}

impl KeyWrite<'_> {
    fn key(&self) -> &[u8] {
        self.write.key.as_deref().unwrap_or_default()
    }

    fn needs_tombstone(&self, value: &Option<Message>) -> bool {
        value.is_none() && self.precondition.if_match.is_some()
    }
}

fn as_precondition(problem: Problem) -> Problem {
    match problem.kind == ErrorKind::ConditionFailed {
        true => Problem::precondition_failed(problem.etag),
        false => problem,
    }
}

/// Under manual routing a key stays in the queue that has its value, or else its tombstone.
pub(super) fn queue_of(topic: &Topic, named: Option<u32>, key: &[u8]) -> lastword::Result<Queue> {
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

async fn look_up(
    node: &Node,
    topic: &Topic,
    queue: Option<u32>,
    key: &[u8],
    wanted: Wanted,
) -> cluster::Result<Option<Message>> {
    node.reads.look_up(topic, queue, key, wanted, Consistency::Linearizable).await
}

/// [`queue_of`] in a cluster.
pub(super) async fn queue_across(
    node: &Node,
    topic: &Topic,
    mut number: Option<u32>,
    key: &[u8],
) -> Result<Queue> {
    if number.is_none() && topic.config().routing == Routing::Manual && topic.queues()?.len() > 1 {
        let holder = match look_up(node, topic, None, key, Wanted::Latest).await {
            Err(error) if error.kind() == Some(ErrorKind::InvalidInput) => {
                look_up(node, topic, None, key, Wanted::Value).await
            }
            latest => latest,
        };
        number = holder?.as_ref().map(Message::queue);
    }
    Ok(number.map_or_else(|| topic.default_queue_for(key), |number| topic.queue(number))?)
}
