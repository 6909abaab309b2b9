//! A cluster's nodes and replicas.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ClusterStatus {
    /// The cluster's id.
    pub cluster: String,
    /// The node that has answered.
    pub node: u32,
    /// If that node reaches no majority, the rest is what it last knew.
    pub has_majority: bool,
    /// The node that chooses leaders and moves replicas. Null during its election.
    pub controller: Option<u32>,
    pub nodes: Vec<NodeStatus>,
    /// How many queues have no leader that is up.
    pub leaderless: usize,
    /// How many queues have fewer sound replicas up than they should.
    pub short_of_replicas: usize,
    /// How many queues are moving to other nodes.
    pub moving: usize,
    /// Whether no replica is being moved or copied, or is due to be.
    pub settled: bool,
    /// Those of the topics that the caller sees, in order.
    pub queues: Vec<QueueStatus>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NodeStatus {
    pub node: u32,
    /// Where its peers reach it.
    pub address: String,
    /// Where Kafka's clients do.
    pub kafka: Option<String>,
    /// Where HTTP's do.
    pub http: Option<String>,
    pub up: bool,
    /// Whether it is being removed.
    pub leaving: bool,
    /// How many queues it holds.
    pub replicas: usize,
    /// How many of those it leads.
    pub leaders: usize,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct QueueStatus {
    pub topic: String,
    pub queue: u32,
    /// Null if it has none that is up.
    pub leader: Option<u32>,
    /// It rises with each election.
    pub epoch: u32,
    /// Its committed end. Null if its leader has not answered.
    pub end: Option<u64>,
    pub replicas: Vec<ReplicaStatus>,
    pub short_of_replicas: bool,
    /// The nodes that it is moving to.
    pub moving_to: Option<Vec<u32>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReplicaStatus {
    pub node: u32,
    pub state: ReplicaState,
    /// How many committed offsets it has yet to sync. Null if that is not known.
    pub lag: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    /// It counts in commits and elections.
    Sound,
    /// It is new or was damaged, and counts for nothing until it has caught up.
    Copying,
    /// Its node is down.
    Down,
    /// Its node has come back without it, or was removed.
    Lost,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewNode {
    /// Its own entry in its `--peers`, as `HOST:PORT`.
    #[schema(examples("127.0.0.1:7004"))]
    pub address: String,
}

/// Other nodes dial it, so it can have neither a wildcard nor port 0.
pub fn check_peer_address(address: &str) -> Result<(), &'static str> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok_and(|it| !it.is_unspecified()),
        None => {
            let is_name = host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
            is_name && (1..=253).contains(&host.len()) && host != "0.0.0.0"
        }
    };
    let is_valid = address.rsplit_once(':').is_some_and(|(host, port)| {
        is_host(host) && port.parse::<u16>().is_ok_and(|port| port != 0)
    });
    is_valid
        .then_some(())
        .ok_or("expected the HOST:PORT at which other nodes reach it, such as 10.0.0.4:7001")
}
