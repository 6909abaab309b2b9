//! The names of messages, which are the same on all nodes, and the conditions that they stand for.

use lastword::{Condition, Queue, Routing, Topic};

use super::Guard;
use crate::model::ETag;

/// No message has this offset, so a write on this condition fails with its key's current state.
const NEVER: Condition = Condition::Offset(u64::MAX);

/// Only manual routing can use a queue's number again.
pub fn etag_of(guard: &Guard, topic: &Topic, queue: u32, offset: u64) -> ETag {
    let id = || match guard.cluster() {
        Some(node) => Some(node.replicas.state_of(topic).ok()?.queue(queue).ok()?.id.0),
        None => topic.queue(queue).ok().map(|it| it.id()),
    };
    let id = (topic.config().routing == Routing::Manual).then(id).flatten();
    ETag::new(topic.id(), id.unwrap_or(0), queue, offset)
}

/// Under key routing a key's offsets rise across splits and merges, so its queue does not matter.
pub fn condition_for(guard: &Guard, etag: ETag, queue: &Queue) -> Condition {
    let topic = queue.topic();
    let number =
        if topic.config().routing == Routing::Manual { queue.number() } else { etag.queue };
    let is_own = etag == etag_of(guard, topic, number, etag.offset);
    if is_own { Condition::Offset(etag.offset) } else { NEVER }
}
