//! One-shot transactions.

use lastword::{Appended, NewMessage, OwnedMessage, Queue};

use super::super::Guard;
use super::super::etag::{condition_for, etag_of};
use super::super::settings::TimestampPolicy;
use super::key::{queue_across, queue_of};
use super::{Error, Result, Writer, explain, reopen_after, stamped};
use crate::import::request::{self, Operations};
use crate::model::{Operation, Problem, Written};
use crate::server::cluster::Node;
use crate::server::cluster::transactions::{self, Unmet};

/// A transaction's writes, and then its checks.
enum Draft<'a> {
    Local(lastword::Transaction),
    Replicated { node: &'a Node, operations: Vec<transactions::Operation>, writes: usize },
}

impl Writer {
    /// Returns where each write went, once all of them are on disk and visible.
    pub fn commit(&self, Operations { writes, checks }: &Operations<'_>) -> Result<Vec<Written>> {
        let (mut draft, mut queues, now) = (Draft::new(&self.0), Vec::new(), self.0.now());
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
            let topic = self.0.open_topic(operation, topic)?;
            let queue = match self.0.cluster() {
                Some(node) => node.host.block_on(queue_across(node, &topic, *queue, key))?,
                None => queue_of(&topic, *queue, key)?,
            };
            let condition =
                if_match.map(|etag| condition_for(&self.0, etag, &queue)).or(write.condition);
            if is_write {
                let (message, headers) =
                    (stamped(write, TimestampPolicy::of(&topic), now)?, write.borrowed_headers());
                let message = condition.map_or(message, |it| message.when(it));
                draft.append(&queue, message.headers(&headers));
            } else if let Some(condition) = condition {
                draft.check(&queue, key, condition);
            }
            queues.push(queue);
        }
        let written = |(queue, at): (&Queue, Appended)| {
            etag_of(&self.0, queue.topic(), at.queue, at.offset).into()
        };
        Ok(queues.iter().zip(draft.commit(&self.0, &queues)?).map(written).collect())
    }
}

impl<'a> Draft<'a> {
    fn new(guard: &'a Guard) -> Self {
        match guard.cluster() {
            Some(node) => Self::Replicated { node, operations: Vec::new(), writes: 0 },
            None => Self::Local(guard.transaction()),
        }
    }

    fn append(&mut self, queue: &Queue, message: NewMessage<'_>) {
        match self {
            Self::Local(transaction) => _ = transaction.append(queue, message),
            Self::Replicated { operations, writes, .. } => {
                operations.push(operation(queue, message));
                *writes += 1;
            }
        }
    }

    fn check(&mut self, queue: &Queue, key: &[u8], condition: lastword::Condition) {
        match self {
            Self::Local(transaction) => _ = transaction.check(queue, key, condition),
            Self::Replicated { operations, .. } => {
                operations.push(operation(queue, NewMessage::tombstone(key).when(condition)));
            }
        }
    }

    /// `queues` has that of each write and check.
    fn commit(self, guard: &Guard, queues: &[Queue]) -> Result<Vec<Appended>, Problem> {
        match self {
            Self::Local(transaction) => {
                transaction.commit().map_err(|error| match error.conflict() {
                    Some(conflict) => explain(guard, queues[conflict.index].topic(), error),
                    None => {
                        let topics = queues.chunk_by(|a, b| a.topic().id() == b.topic().id());
                        topics.for_each(|same| reopen_after(&error, same[0].topic()));
                        error.into()
                    }
                })
            }
            Self::Replicated { node, operations, writes } => {
                let verdict = node.host.block_on(node.one_shots.commit(&operations, writes))?;
                verdict.map_err(|Unmet { index, queue, error }| {
                    let etag = error.conflict().and_then(|conflict| {
                        let holder = conflict.message.as_ref().map_or(queue, |it| it.queue());
                        Some(etag_of(guard, queues[index].topic(), holder, conflict.offset?))
                    });
                    Problem { etag, index: Some(index), ..error.into() }
                })
            }
        }
    }
}

fn operation(queue: &Queue, message: NewMessage<'_>) -> transactions::Operation {
    transactions::Operation { queue: queue.clone(), message: OwnedMessage::new(&message) }
}
