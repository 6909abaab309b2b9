//! The `store` file, and each topic's `topic` file.
//!
//! ```text
//! store: seed 8 | settings | [chosen settings]
//! topic: name | id 16 | first queues v | settings | queues | dropped queues | [chosen settings]
//!        | [properties: count v | (name | value)...]
//! ```

use std::ops::Range;
use std::sync::Arc;

use super::envelope::{FormatVersion, Opened};
use super::settings::{self, STORE_BASE, TOPIC_BASE};
use super::wire::{Fixed, Put, require, wire_struct};
use super::{DecodeResult, envelope};
use crate::config::{Properties, Routing, StoreConfig, TopicConfig, TopicId};

const STORE: [u8; 4] = *b"LWst";
const TOPIC: [u8; 4] = *b"LWtp";
/// An ignorable flag: the file lists the settings that were set or inherited.
const CHOSEN: u32 = 1;
/// An ignorable flag: the topic has properties.
const PROPERTIES: u32 = 2;
pub(crate) const STORE_FILE: &str = "store";
pub(crate) const TOPIC_FILE: &str = "topic";
/// A spare copy of a topic's file, which only a repair reads.
pub(crate) const TOPIC_COPY: &str = "topic.copy";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StoreFile {
    /// Seeds the hash of keys, since keys are untrusted input.
    pub seed: u64,
    pub config: StoreConfig,
    pub version: FormatVersion,
}

/// A queue's entry in its topic's file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueNode {
    pub number: u32,
    /// The queue's random id, which its manifest repeats.
    pub queue_id: u64,
    /// The offset at which it began.
    pub first_offset: u64,
    /// The part of the hash space that it owns or owned. Empty under manual routing.
    pub key_range: Range<u64>,
    /// The queues that were split or merged to make it. Their numbers are lower.
    pub parents: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TopicFile {
    pub name: String,
    /// The settings, in which `id` is always set.
    pub config: TopicConfig,
    pub properties: Arc<Properties>,
    /// In order of number.
    pub nodes: Vec<QueueNode>,
    /// The number and the last loss epoch of each queue that was dropped.
    pub dropped: Vec<(u32, u64)>,
}

/// Whether stored settings are valid. A codec that this build lacks fails only when it is used.
fn is_usable(checked: crate::error::Result<()>) -> bool {
    checked.err().is_none_or(|error| error.kind() == crate::error::ErrorKind::Unsupported)
}

impl StoreFile {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, config: StoreConfig::default(), version: FormatVersion::V2 }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode_as(self.version, STORE, CHOSEN, |out| {
            out.put_u64(self.seed);
            settings::put_base(out, &self.config, STORE_BASE);
            settings::put_chosen(out, &self.config);
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let Opened { content: mut reader, version, ignorable: flags, .. } =
            envelope::open(STORE, bytes)?;
        let (seed, mut config) = (reader.u64()?, StoreConfig::default());
        settings::read_base(&mut reader, &mut config)?;
        if flags & CHOSEN != 0 {
            settings::read_chosen(&mut reader, &mut config)?;
        }
        require(is_usable(config.validate()), "a stored setting is out of range")?;
        Ok(Self { seed, config, version })
    }
}

impl TopicFile {
    pub(crate) fn id(&self) -> TopicId {
        self.config.id.unwrap_or(TopicId(0))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        envelope::encode_with_flags(TOPIC, CHOSEN | PROPERTIES, |out| {
            out.put(&self.name);
            out.put(&self.id());
            out.put(&self.config.queues);
            settings::put_base(out, &self.config, TOPIC_BASE);
            out.put(&self.nodes);
            out.put(&self.dropped);
            settings::put_chosen(out, &self.config);
            out.put(&*self.properties);
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let (mut reader, flags) = envelope::decode_with_flags(TOPIC, bytes)?;
        let reader = &mut reader;
        let (name, id) = reader.get()?;
        let mut config = TopicConfig::default().id(Some(id)).queues(reader.number()?);
        settings::read_base(reader, &mut config)?;
        let (nodes, dropped) = reader.get()?;
        if flags & CHOSEN != 0 {
            settings::read_chosen(reader, &mut config)?;
        }
        require(is_usable(config.validate()), "a stored setting is out of range")?;
        let properties = if flags & PROPERTIES != 0 { reader.get()? } else { Properties::new() };
        let file = Self { name, config, properties: Arc::new(properties), nodes, dropped };
        require(file.is_consistent(), "the topic's queues do not fit together")?;
        Ok(file)
    }

    /// The length of the hash range that each of the topic's original queues owned.
    pub(crate) fn initial_range_len(&self) -> u64 {
        (1u64 << 31).div_ceil(self.config.queues.max(1).into())
    }

    /// Whether queue numbers ascend, parents come before their children, and the open queues cover
    /// the hash space exactly once.
    pub(crate) fn is_consistent(&self) -> bool {
        let numbered = self.nodes.is_sorted_by(|a, b| a.number < b.number);
        let sealed: std::collections::BTreeSet<u32> =
            self.nodes.iter().flat_map(|node| node.parents.clone()).collect();
        if self.config.routing == Routing::Manual {
            return numbered && sealed.is_empty();
        }
        let descends = |(index, node): (usize, &QueueNode)| {
            node.number as usize == index && node.parents.iter().all(|parent| *parent < node.number)
        };
        let open = self.nodes.iter().filter(|node| !sealed.contains(&node.number));
        let mut open: Vec<_> =
            open.map(|node| (node.key_range.start, node.key_range.end)).collect();
        open.sort_unstable();
        let tiled = open
            .into_iter()
            .try_fold(0, |at, (start, end)| (start == at && start < end).then_some(end));
        self.nodes.iter().enumerate().all(descends)
            && tiled == Some(self.initial_range_len() * u64::from(self.config.queues))
    }
}

wire_struct!(QueueNode { number, queue_id as Fixed, first_offset, key_range, parents });
