//! Sizes, counts and health.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Problem, Trouble};

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatsParams {
    /// Give each queue's `segment_list`.
    pub segments: bool,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoreReport {
    pub topics: Vec<TopicEntry>,
    /// What is wrong with the store's groups.
    #[serde(flatten)]
    pub trouble: Trouble,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum TopicEntry {
    Open(TopicReport),
    Failing(FailingTopic),
}

/// A topic that will not open.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FailingTopic {
    pub topic: String,
    pub trouble: String,
    pub trouble_kind: super::Kind,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopicReport {
    pub topic: String,
    pub messages: u64,
    pub segments: u64,
    pub bytes: u64,
    pub garbage_bytes: u64,
    pub queues: Vec<QueueReport>,
}

impl TopicReport {
    /// Fails with the first trouble of any queue.
    pub fn check(&self) -> Result<(), Problem> {
        self.queues.iter().try_for_each(|queue| queue.trouble.check())
    }
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct QueueReport {
    pub queue: u32,
    pub sealed: bool,
    /// Retention and trimming have dropped everything below this offset.
    pub start: u64,
    /// The end of what is committed.
    pub end: u64,
    /// The first offset of any undecided transaction, or else `end`.
    pub last_stable: u64,
    pub synced: u64,
    pub written: u64,
    /// An exact count, tombstones included.
    pub messages: u64,
    pub tombstones: u64,
    pub segments: usize,
    pub bytes: u64,
    pub index_bytes: u64,
    /// An estimate of what compaction could free.
    pub garbage_bytes: u64,
    /// Every tombstone that was dropped had a lower offset.
    pub dropped_below: u64,
    /// No file holds a value that a message below this offset replaced or deleted.
    pub erased_below: u64,
    /// By how much `max.compaction.lag.ms` is exceeded.
    pub overdue_ms: Option<u64>,
    /// What compaction is doing with it, or why it does nothing.
    pub compaction: String,
    /// The same as a sentence.
    pub why: String,
    pub held_by_group: Option<String>,
    pub held_by_transaction: Option<HoldingTransaction>,
    /// The files that a repair set aside.
    pub set_aside: Vec<String>,
    #[serde(flatten)]
    pub trouble: Trouble,
    /// Its segments in order, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub segment_list: Vec<SegmentReport>,
}

/// A queue's oldest open transaction.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct HoldingTransaction {
    pub id: String,
    /// Its transactional id.
    pub producer: Option<String>,
    pub first_offset: u64,
    /// Milliseconds since 1970.
    pub since: i64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SegmentReport {
    pub start: u64,
    pub end: u64,
    pub messages: u64,
    pub bytes: u64,
    pub garbage_bytes: u64,
}
