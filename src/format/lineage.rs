//! A topic's splits and merges, as a leader sends them to a follower.

use std::ops::Range;

use super::DecodeError;
use super::envelope::{self, Magic};
use super::wire::{Put, Reader};
use crate::config::TopicId;

const MAGIC: Magic = Magic(*b"LWln");

/// A queue of a topic with key routing. Its number is its index in the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LineageEntry {
    pub first_offset: u64,
    pub key_range: Range<u64>,
    pub parents: Vec<u32>,
    /// If a split or merge has closed it: its end, and the leader epoch of its last offset.
    pub sealed_at: Option<(u64, u32)>,
}

pub(crate) fn encode(topic: TopicId, queues: &[LineageEntry]) -> Vec<u8> {
    envelope::encode(MAGIC, |out| {
        out.extend_from_slice(&topic.0.to_le_bytes());
        out.put_list(queues, |out, queue| {
            for field in [queue.first_offset, queue.key_range.start, queue.key_range.end] {
                out.put_varint(field);
            }
            out.put_list(&queue.parents, |out, parent| out.put_varint((*parent).into()));
            out.put_option(queue.sealed_at, |out, (end, epoch)| {
                out.put_varint(end);
                out.put_varint(epoch.into());
            });
        });
    })
}

pub(crate) fn decode(bytes: &[u8]) -> Result<(TopicId, Vec<LineageEntry>), DecodeError> {
    let reader = &mut envelope::decode(MAGIC, bytes)?;
    let topic = TopicId(u128::from_le_bytes(reader.array()?));
    let queues = reader.list(|reader| {
        Ok(LineageEntry {
            first_offset: reader.offset()?,
            key_range: reader.offset()?..reader.offset()?,
            parents: reader.list(Reader::number)?,
            sealed_at: reader.option(|reader| Ok((reader.offset()?, reader.number()?)))?,
        })
    })?;
    Ok((topic, queues))
}
