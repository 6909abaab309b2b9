//! Faults that are planted by putting a node's parts together wrongly, so the node has no switch
//! for them.

use lastword::{Message, OwnedMessage};

use crate::cluster::{Error, Result};
use crate::harness::Server;

#[derive(Clone, Copy, PartialEq)]
pub enum Planted {
    EarlyAcknowledgement,
    NoReadBarrier,
}

/// Appends at a leader, and does not wait for the majority.
pub fn append(server: &Server, (topic, queue): (&str, u32), batch: &[OwnedMessage]) -> Result<u64> {
    let id = server.topology().topic(topic)?.queue(queue)?.id;
    let leadership = server.node.replicas.leadership(id).map_err(Error::unavailable)?;
    OwnedMessage::lend_all(batch, |batch| {
        leadership.write(|queue, options| Ok(queue.submit(batch, options)?.offsets().start))
    })
}

/// Reads this node's replica as it is.
pub fn get(server: &Server, topic: &str, key: &str) -> Result<Option<Message>> {
    let number = server.store.topic(topic)?.queue_for(key)?.number();
    let replica = server.node.replicas.get(server.topology().topic(topic)?.queue(number)?.id);
    Ok(replica.ok_or(Error::Moved)?.queue.get(key)?)
}
