//! A reader's positions, as bytes to store. They name no file, so they are valid on every replica.

use super::wire::{Put, require, wire_struct};
use super::{DecodeResult, envelope};
use crate::config::TopicId;

const MAGIC: [u8; 4] = *b"LWcp";

/// A reader's position in one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredPosition {
    pub queue: u32,
    /// The next offset to read.
    pub offset: u64,
    /// No tombstone below this offset deleted a value that the reader can have seen.
    pub deletes_applied_to: u64,
    /// The queue's loss epoch when the reader last read it.
    pub loss_epoch: u64,
}

wire_struct!(StoredPosition { queue, offset, deletes_applied_to, loss_epoch });

/// `positions` must be in order of queue.
pub(crate) fn encode(topic: TopicId, positions: &[StoredPosition]) -> Vec<u8> {
    envelope::encode(MAGIC, |out| {
        out.put(&topic);
        out.put_list(positions, Put::put);
    })
}

pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<(TopicId, Vec<StoredPosition>)> {
    let (topic, positions): (_, Vec<StoredPosition>) = envelope::decode(MAGIC, bytes)?.get()?;
    require(positions.is_sorted_by(|a, b| a.queue < b.queue), "its queues are out of order")?;
    Ok((topic, positions))
}
