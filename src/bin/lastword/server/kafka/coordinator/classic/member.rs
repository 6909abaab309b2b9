//! One member of a group, with its JoinGroup or SyncGroup request that awaits a response.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lastword::HostedMember;
use tokio::sync::oneshot::Sender;

use super::embedded::{assigned_partitions, subscribed_topics};
use crate::server::kafka::coordinator::group::{CONSUMER_TYPE, Client};
use crate::server::kafka::coordinator::group::{MEMBER_FOOTPRINT, topic_footprint};
use crate::server::kafka::protocol::*;

pub(super) type JoinSender = Sender<JoinGroupResponse>;

/// An assignment is kept as it came, and the store has its partitions.
pub(super) const ASSIGNMENT_COPIES: usize = 2;

/// A JoinGroup request, with what the server knows about its client.
pub struct JoinContext {
    pub request: JoinGroupRequest,
    pub client: Client,
    /// The member's id if it has none yet.
    pub new_member_id: String,
    /// The subscribed topics that exist, and that the client's user may read.
    pub topics: BTreeSet<String>,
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
        let JoinGroupRequest { protocols, protocol_type, .. } = &self.request;
        let subscriptions = protocols.iter().filter(|_| protocol_type == CONSUMER_TYPE);
        subscriptions.filter_map(|it| subscribed_topics(&it.metadata)).flatten().collect()
    }

    pub(super) fn session_timeout(&self) -> Duration {
        Duration::from_millis(self.request.session_timeout_ms.unsigned_abs().into())
    }
}

pub(super) struct Member {
    pub id: String,
    /// The `group.instance.id` of a static member, which keeps its place across restarts.
    pub instance: Option<String>,
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
    pub rebalance_timeout: Duration,
    pub last_heartbeat: Instant,
    pub join_reply: Option<JoinSender>,
    pub sync_reply: Option<Sender<SyncGroupResponse>>,
    session_timeout: Duration,
    client: Client,
    topics: BTreeSet<String>,
    /// Without its assignment.
    footprint: usize,
}

impl Member {
    pub fn new(now: Instant, join: JoinContext, reply: JoinSender) -> Self {
        let session_timeout = join.session_timeout();
        let JoinContext { mut request, client, topics, new_member_id, .. } = join;
        for protocol in &mut request.protocols {
            // A copy, since a slice would keep the whole request in memory.
            protocol.metadata = Bytes::copy_from_slice(&protocol.metadata);
        }
        let rebalance_timeout = u64::try_from(request.rebalance_timeout_ms);
        Self {
            footprint: footprint(&request.protocols, &request.group_instance_id, &topics),
            id: if request.member_id.is_empty() { new_member_id } else { request.member_id },
            instance: request.group_instance_id,
            protocols: request.protocols,
            assignment: Bytes::new(),
            rebalance_timeout: rebalance_timeout.map_or(session_timeout, Duration::from_millis),
            last_heartbeat: now,
            join_reply: Some(reply),
            sync_reply: None,
            session_timeout,
            client,
            topics,
        }
    }

    pub fn footprint(&self) -> usize {
        self.footprint + ASSIGNMENT_COPIES * self.assignment.len()
    }

    pub fn is_sender_of(&self, request: &JoinGroupRequest) -> bool {
        self.id == request.member_id
            || (self.instance.is_some() && self.instance == request.group_instance_id)
    }

    /// A member that waits for a response sends no heartbeats.
    pub fn is_waiting(&self) -> bool {
        self.join_reply.is_some() || self.sync_reply.is_some()
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        now >= self.last_heartbeat + self.session_timeout
    }

    pub fn supports(&self, protocol: &str) -> bool {
        metadata(&self.protocols, protocol).is_some()
    }

    pub fn first_choice(&self, among: &[&str]) -> Option<&str> {
        self.protocols.iter().map(|it| it.name.as_str()).find(|name| among.contains(name))
    }

    /// Whether this member subscribes to the same topics as `earlier`. The rest of a subscription
    /// is ignored, because it lists owned partitions, which a restarted client has forgotten.
    pub fn has_same_topics(&self, earlier: &[Protocol], protocol: &str) -> bool {
        let both = metadata(&self.protocols, protocol).zip(metadata(earlier, protocol));
        let Some((own, earlier)) = both else { return false };
        own == earlier
            || subscribed_topics(own).is_some_and(|it| Some(it) == subscribed_topics(earlier))
    }

    pub fn complete_join(&mut self, now: Instant, response: JoinGroupResponse) {
        if let Some(reply) = self.join_reply.take() {
            self.last_heartbeat = now;
            _ = reply.send(response);
        }
    }

    pub fn complete_sync(&mut self, now: Instant, response: SyncGroupResponse) {
        if let Some(reply) = self.sync_reply.take() {
            self.last_heartbeat = now;
            _ = reply.send(response);
        }
    }

    pub fn fail_sync(&mut self, now: Instant, error_code: Code) {
        self.complete_sync(now, SyncGroupResponse { error_code, ..Default::default() });
    }

    /// Fails this member's waiting JoinGroup or SyncGroup request.
    pub fn fail_requests(&mut self, now: Instant, error_code: Code) {
        let member_id = self.id.clone();
        self.complete_join(now, JoinGroupResponse { error_code, member_id, ..Default::default() });
        self.fail_sync(now, error_code);
    }

    /// This member's entry in the leader's JoinGroup response.
    pub fn to_joined_member(&self, protocol: &str) -> JoinedMember {
        JoinedMember {
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            metadata: metadata(&self.protocols, protocol).cloned().unwrap_or_default(),
        }
    }

    /// Its assignment counts only while its group `is_stable`.
    pub fn registration(&self, is_stable: bool) -> HostedMember {
        let mut member = self.client.registration(&self.id);
        member.topics.extend(self.topics.iter().map(|topic| (topic.clone(), Vec::new())));
        let assigned = is_stable.then(|| assigned_partitions(&self.assignment)).flatten();
        for ByTopic { name, partitions } in assigned.into_iter().flatten() {
            if let Some(queues) = member.topics.get_mut(&name) {
                queues.extend(partitions.into_iter().flat_map(u32::try_from));
            }
        }
        member
    }

    /// A subscription and an assignment mean something only under an agreed `protocol`.
    pub fn describe(&self, protocol: Option<&str>) -> DescribedMember {
        let subscription = protocol.and_then(|protocol| metadata(&self.protocols, protocol));
        DescribedMember {
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            client_id: self.client.id.clone(),
            client_host: self.client.host(),
            member_metadata: subscription.cloned().unwrap_or_default(),
            member_assignment: protocol.map(|_| self.assignment.clone()).unwrap_or_default(),
        }
    }
}

fn footprint(
    protocols: &[Protocol],
    instance: &Option<String>,
    topics: &BTreeSet<String>,
) -> usize {
    let each = protocols.iter().map(|it| size_of::<Protocol>() + it.name.len() + it.metadata.len());
    let each = each.chain(topics.iter().map(|topic| topic_footprint(topic)));
    MEMBER_FOOTPRINT + each.sum::<usize>() + instance.as_ref().map_or(0, String::len)
}

fn metadata<'a>(protocols: &'a [Protocol], name: &str) -> Option<&'a Bytes> {
    protocols.iter().find(|protocol| protocol.name == name).map(|protocol| &protocol.metadata)
}
