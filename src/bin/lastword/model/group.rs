//! Groups, their members and their offsets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Place, Trouble};

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GroupListParams {
    /// Only the groups that read this topic.
    pub topic: Option<String>,
    /// Give each group's `lag` and `member_count`.
    pub lag: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GroupList {
    /// In order of name.
    pub groups: Vec<GroupSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GroupSummary {
    pub group: String,
    pub auto_created: bool,
    pub topics: Vec<String>,
    /// Milliseconds since 1970, or null while it is in use.
    pub idle_since: Option<i64>,
    /// Whether it may have missed a delete.
    pub lost: bool,
    /// The sum of its lags, if that was asked for and every queue can be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member_count: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GroupReport {
    #[serde(flatten)]
    pub summary: GroupSummary,
    pub members: Vec<MemberReport>,
    pub queues: Vec<GroupQueueReport>,
    #[serde(flatten)]
    pub trouble: Trouble,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MemberReport {
    pub member: String,
    /// A Kafka client's `client.id`.
    pub client_id: Option<String>,
    /// The address that a Kafka client has connected from.
    pub host: Option<String>,
    /// The queues that it owns, by topic. A Kafka client has none during a rebalance.
    pub assignment: BTreeMap<String, Vec<u32>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct GroupQueueReport {
    pub topic: String,
    pub queue: u32,
    /// The committed offset.
    pub offset: Option<u64>,
    /// Null, like the lag, if the queue cannot be read.
    pub end: Option<u64>,
    /// The exact number of messages that are left to read. Gaps do not count.
    pub lag: Option<u64>,
    pub lost: bool,
    pub metadata: String,
    /// The member that owns the queue.
    pub member: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    pub topic: String,
    /// `earliest`, `latest`, an offset of one queue, an RFC 3339 time, a date, or an age.
    pub to: Place,
    /// Only this queue.
    pub queue: Option<u32>,
    /// Say what would change, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ResetReport {
    pub queues: Vec<ResetStep>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ResetStep {
    pub queue: u32,
    pub from: Option<u64>,
    pub to: u64,
}
