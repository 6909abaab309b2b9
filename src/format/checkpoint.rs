//! A reader's positions, as bytes that an application stores. They name no file, so they are valid
//! on every replica.

use super::DecodeError;
use super::envelope::{self, Magic};
use super::wire::{Put, Reader, require};
use crate::config::TopicId;

const MAGIC: Magic = Magic(*b"LWcp");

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

impl StoredPosition {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let Self { queue, offset, deletes_applied_to: clean, loss_epoch: epoch } = *self;
        [queue.into(), offset, clean, epoch].into_iter().for_each(|field| out.put_varint(field));
    }

    pub(super) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            queue: reader.number()?,
            offset: reader.offset()?,
            deletes_applied_to: reader.offset()?,
            loss_epoch: reader.offset()?,
        })
    }
}

/// `positions` must be in order of queue.
pub(crate) fn encode(topic: TopicId, places: &[StoredPosition]) -> Vec<u8> {
    envelope::encode(MAGIC, |out| {
        out.extend_from_slice(&topic.0.to_le_bytes());
        out.put_list(places, |out, place| place.encode(out));
    })
}

pub(crate) fn decode(bytes: &[u8]) -> Result<(TopicId, Vec<StoredPosition>), DecodeError> {
    let mut reader = envelope::decode(MAGIC, bytes)?;
    let topic = TopicId(u128::from_le_bytes(reader.array()?));
    let places: Vec<StoredPosition> = reader.list(StoredPosition::decode)?;
    require(places.is_sorted_by(|a, b| a.queue < b.queue), "its queues are out of order")?;
    Ok((topic, places))
}
