//! A topic's splits and merges, as a leader sends them to a follower.

use std::ops::Range;

use super::wire::{Put, wire_struct};
use super::{DecodeResult, envelope};
use crate::config::TopicId;

const MAGIC: [u8; 4] = *b"LWln";

/// A queue of a topic with key routing. Its number is its index in the list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LineageEntry {
    pub first_offset: u64,
    pub key_range: Range<u64>,
    pub parents: Vec<u32>,
    /// If a split or merge has closed it: its end, and the leader epoch of its last offset.
    pub sealed_at: Option<(u64, u32)>,
}

wire_struct!(LineageEntry { first_offset, key_range, parents, sealed_at });

pub(crate) fn encode(topic: TopicId, queues: &[LineageEntry]) -> Vec<u8> {
    envelope::encode(MAGIC, |out| {
        out.put(&topic);
        out.put_list(queues, Put::put);
    })
}

pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<(TopicId, Vec<LineageEntry>)> {
    envelope::decode(MAGIC, bytes)?.get()
}
