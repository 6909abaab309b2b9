//! Where `put`, `delete` and `produce` send their messages.

use lastword::{Appended, NewMessage, Queue, Routing, Topic};

use crate::process::failure::{Failure, Result};

pub enum Destination {
    Topic(Topic),
    Queue(Queue),
}

impl Destination {
    pub fn new(topic: Topic, queue: Option<u32>) -> Result<Self> {
        match queue {
            Some(number) => Ok(Self::Queue(topic.queue(number)?)),
            None if topic.config().routing == Routing::Manual && topic.queues()?.len() != 1 => {
                let name = topic.name();
                Err(Failure::usage(format!("topic {name:?} has manual routing: pass --queue")))
            }
            None => Ok(Self::Topic(topic)),
        }
    }

    /// Like [`Self::append`], with `None` for each message that is no newer than its key's latest.
    pub fn append_newer(
        &self,
        messages: &[NewMessage<'_>],
    ) -> lastword::Result<Vec<Option<Appended>>> {
        match self {
            Self::Topic(topic) => topic.append_newer(messages),
            Self::Queue(queue) => queue.append_newer(messages),
        }
    }

    /// Returns the queue and offset of each message, once they are acknowledged.
    pub fn append(&self, messages: &[NewMessage<'_>]) -> lastword::Result<Vec<Appended>> {
        match self {
            Self::Topic(topic) => topic.append_batch(messages),
            Self::Queue(queue) => {
                let first = queue.append_batch(messages)?;
                let offsets = (first.offset..).take(messages.len());
                Ok(offsets.map(|offset| Appended { offset, ..first }).collect())
            }
        }
    }
}
