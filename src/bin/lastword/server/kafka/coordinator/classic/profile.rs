//! A JoinGroup request, and what is kept of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use lastword::TopicId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::server::kafka::coordinator::embedded::subscribed_topics;
use crate::server::kafka::coordinator::group::{CONSUMER_TYPE, Client, MAX_MEMBER_BYTES};
use crate::server::kafka::coordinator::group::{MEMBER_FOOTPRINT, topic_footprint};
use crate::server::kafka::protocol::*;

pub const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 1_000..=1_800_000;
const MAX_PROTOCOLS: usize = 32;

/// A JoinGroup request, with what the server knows about its client.
pub struct JoinContext {
    pub request: JoinGroupRequest,
    pub client: Client,
    /// The member's id if it has none yet.
    pub new_member_id: String,
    /// The subscribed topics that exist, and that the client's user may read.
    pub topics: BTreeMap<String, TopicId>,
    /// How long a group that was empty waits for another member.
    pub initial_delay: Duration,
    /// Whether the client understands `MEMBER_ID_REQUIRED`, and joins again with the new id.
    pub supports_pending: bool,
    /// Whether the client can be told to lead without assigning.
    pub can_skip_assignment: bool,
}

impl JoinContext {
    /// The estimated bytes that adding this member adds to its group.
    pub fn footprint(&self) -> usize {
        let JoinGroupRequest { group_id, protocol_type, protocols, group_instance_id, .. } =
            &self.request;
        footprint(protocols, group_instance_id, &self.topics) + group_id.len() + protocol_type.len()
    }

    /// The topics that it subscribes to, which only consumers have.
    pub fn subscribed_names(&self) -> BTreeSet<String> {
        let is_consumer = self.request.protocol_type == CONSUMER_TYPE;
        subscribed_names(if is_consumer { &self.request.protocols } else { &[] })
    }

    /// Keeps the invariant that the `members` have a protocol in common, and the type that the
    /// group may be bound to.
    pub fn check<'a>(
        &self,
        members: impl Iterator<Item = &'a Profile> + Clone,
        protocol_type: Option<&str>,
    ) -> Result<(), Code> {
        let request = &self.request;
        if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
            return Err(Code::INVALID_SESSION_TIMEOUT);
        }
        let sizes = request.protocols.iter().map(|it| it.name.len() + it.metadata.len());
        if request.protocols.len() > MAX_PROTOCOLS || sizes.sum::<usize>() > MAX_MEMBER_BYTES {
            return Err(Code::INVALID_REQUEST);
        }
        let others = members.filter(|member| !member.is_sender_of(request));
        let shared = |protocol: &Protocol| others.clone().all(|it| it.supports(&protocol.name));
        let same_type = protocol_type.is_none_or(|it| it == request.protocol_type);
        if request.protocol_type.is_empty() || !same_type || !request.protocols.iter().any(shared) {
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL);
        }
        Ok(())
    }

    pub(super) fn session_timeout(&self) -> Duration {
        Duration::from_millis(self.request.session_timeout_ms.unsigned_abs().into())
    }

    pub fn into_profile(self) -> Profile {
        let session_timeout = self.session_timeout();
        let Self { mut request, client, topics, new_member_id, .. } = self;
        for protocol in &mut request.protocols {
            // A copy, since a slice would keep the whole request in memory.
            protocol.metadata = Bytes::copy_from_slice(&protocol.metadata);
        }
        let rebalance_timeout = u64::try_from(request.rebalance_timeout_ms);
        Profile {
            footprint: footprint(&request.protocols, &request.group_instance_id, &topics),
            id: if request.member_id.is_empty() { new_member_id } else { request.member_id },
            instance: request.group_instance_id,
            client,
            protocols: request.protocols,
            topics,
            session_timeout,
            rebalance_timeout: rebalance_timeout.map_or(session_timeout, Duration::from_millis),
        }
    }
}

/// What a member has said of itself in its last join.
#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub id: String,
    /// The `group.instance.id` of a static member, which keeps its place across restarts.
    pub instance: Option<String>,
    pub client: Client,
    /// At least one.
    pub protocols: Vec<Protocol>,
    pub topics: BTreeMap<String, TopicId>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub footprint: usize,
}

impl Serialize for Protocol {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.name, &self.metadata).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Protocol {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(|(name, metadata)| Self { name, metadata })
    }
}

impl Profile {
    pub fn subscribed_names(&self) -> BTreeSet<String> {
        subscribed_names(&self.protocols)
    }

    pub fn is_sender_of(&self, request: &JoinGroupRequest) -> bool {
        self.id == request.member_id
            || (self.instance.is_some() && self.instance == request.group_instance_id)
    }

    pub fn supports(&self, protocol: &str) -> bool {
        metadata(&self.protocols, protocol).is_some()
    }
}

fn footprint(
    protocols: &[Protocol],
    instance: &Option<String>,
    topics: &BTreeMap<String, TopicId>,
) -> usize {
    let each = protocols.iter().map(|it| size_of::<Protocol>() + it.name.len() + it.metadata.len());
    let each = each.chain(topics.keys().map(|topic| topic_footprint(topic)));
    MEMBER_FOOTPRINT + each.sum::<usize>() + instance.as_ref().map_or(0, String::len)
}

fn subscribed_names(protocols: &[Protocol]) -> BTreeSet<String> {
    protocols.iter().filter_map(|it| subscribed_topics(&it.metadata)).flatten().collect()
}

pub(super) fn metadata<'a>(protocols: &'a [Protocol], name: &str) -> Option<&'a Bytes> {
    protocols.iter().find(|protocol| protocol.name == name).map(|protocol| &protocol.metadata)
}
