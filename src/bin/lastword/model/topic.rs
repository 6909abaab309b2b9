//! Topics and their queues.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Scalar, Settings};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopicList {
    /// In order of name.
    pub topics: Vec<TopicSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopicSummary {
    pub topic: String,
    /// How many queues it has, sealed ones included.
    pub queues: usize,
    /// The exact number of messages that it stores.
    pub messages: u64,
    pub bytes: u64,
    /// What compaction could free, by the last estimate.
    pub garbage_bytes: u64,
    /// Whether it, or any of its queues, has an error. Its `stats` say which.
    pub failing: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewTopic {
    /// How many queues it starts with. The default is 1.
    #[schema(examples(8))]
    pub queues: Option<u32>,
    /// In a cluster, how many nodes hold each queue. The default is 3, or all if there are fewer.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(examples(1))]
    pub replicas: Option<u32>,
    /// Its settings. Sizes and times take units.
    #[schema(value_type = IndexMap<String, String>)]
    pub set: IndexMap<String, Scalar>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopicDescription {
    pub topic: String,
    /// A new topic of the same name has another.
    pub id: String,
    /// In a cluster, how many nodes are to hold each queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u8>,
    #[serde(flatten)]
    pub settings: Settings,
    pub properties: BTreeMap<String, String>,
    /// In order of number.
    pub queues: Vec<QueueDescription>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct QueueDescription {
    pub queue: u32,
    /// Whether it was split or merged.
    pub sealed: bool,
    pub parents: Vec<u32>,
    pub children: Vec<u32>,
    pub first_offset: u64,
    /// The start and end of the key hashes that it owns.
    pub hash_range: [u64; 2],
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Merge {
    /// The queue whose keys are next to this one's.
    pub with: u32,
}

/// The queues that a split or a merge has made.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Children {
    /// The lower range of keys comes first.
    pub children: Vec<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Trim {
    /// The first offset to keep.
    pub before: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Trimmed {
    /// The queue's new start.
    pub start: u64,
    /// In a compacted topic, how many live keys went.
    pub live_keys: Option<u64>,
    /// Why those could not be counted.
    pub count_error: Option<String>,
}
