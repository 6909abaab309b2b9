//! One member of a group, with its JoinGroup or SyncGroup request that awaits a response.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::oneshot::Sender;

use crate::model::MemberReport;
use crate::server::kafka::protocol::{codec::Wire, codec::WireReader, *};

pub(super) type JoinSender = Sender<JoinGroupResponse>;

/// The estimated bytes of a member, without its subscription, assignment and instance id.
pub(super) const MEMBER_FOOTPRINT: usize = 1 << 10;

/// The member and generation that a request claims to come from.
#[derive(Clone, Copy)]
pub struct MemberIdentity<'a> {
    pub generation_id: i32,
    pub member_id: &'a str,
    pub group_instance_id: &'a Option<String>,
}

/// A JoinGroup request, with what the header and the connection say about its client.
pub struct JoinContext {
    pub request: JoinGroupRequest,
    pub client_id: String,
    pub client_host: String,
    /// The member's id if it has none yet.
    pub new_member_id: String,
    /// Whether the client understands `MEMBER_ID_REQUIRED`, and joins again with the new id.
    pub supports_pending: bool,
}

impl JoinContext {
    /// The estimated bytes that adding this member adds to its group.
    pub fn footprint(&self) -> usize {
        let JoinGroupRequest { group_id, protocol_type, protocols, group_instance_id, .. } =
            &self.request;
        footprint(protocols, group_instance_id) + group_id.len() + protocol_type.len()
    }

    /// The subscribed topics, which only the `consumer` protocol type has.
    pub fn topics(&self) -> BTreeSet<String> {
        let JoinGroupRequest { protocols, protocol_type, .. } = &self.request;
        let subscriptions = protocols.iter().filter(|_| protocol_type == "consumer");
        subscriptions.filter_map(|it| topics(&it.metadata)).flatten().collect()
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
    client_id: String,
    client_host: String,
}

impl Member {
    pub fn new(now: Instant, join: JoinContext, reply: JoinSender) -> Self {
        let session_timeout = join.session_timeout();
        let JoinContext { mut request, client_id, client_host, new_member_id, .. } = join;
        for protocol in &mut request.protocols {
            // A copy, since a slice would keep the whole request in memory.
            protocol.metadata = Bytes::copy_from_slice(&protocol.metadata);
        }
        let rebalance_timeout = u64::try_from(request.rebalance_timeout_ms);
        Self {
            id: if request.member_id.is_empty() { new_member_id } else { request.member_id },
            instance: request.group_instance_id,
            protocols: request.protocols,
            assignment: Bytes::new(),
            rebalance_timeout: rebalance_timeout.map_or(session_timeout, Duration::from_millis),
            last_heartbeat: now,
            join_reply: Some(reply),
            sync_reply: None,
            session_timeout,
            client_id,
            client_host,
        }
    }

    pub fn footprint(&self) -> usize {
        footprint(&self.protocols, &self.instance) + self.assignment.len()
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
        own == earlier || topics(own).is_some_and(|own| Some(own) == topics(earlier))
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

    /// Only the `consumer` protocol type has an assignment that the server can read.
    pub fn report(&self, has_assignment: bool) -> MemberReport {
        MemberReport {
            member: self.id.clone(),
            client_id: Some(self.client_id.clone()),
            host: Some(self.client_host.trim_start_matches('/').into()),
            assignment: has_assignment
                .then(|| partitions(&self.assignment))
                .flatten()
                .unwrap_or_default(),
        }
    }

    /// A subscription and an assignment mean something only under an agreed `protocol`.
    pub fn describe(&self, protocol: Option<&str>) -> DescribedMember {
        let subscription = protocol.and_then(|protocol| metadata(&self.protocols, protocol));
        DescribedMember {
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            client_id: self.client_id.clone(),
            client_host: self.client_host.clone(),
            member_metadata: subscription.cloned().unwrap_or_default(),
            member_assignment: protocol.map(|_| self.assignment.clone()).unwrap_or_default(),
        }
    }
}

fn footprint(protocols: &[Protocol], instance: &Option<String>) -> usize {
    let each = protocols.iter().map(|it| size_of::<Protocol>() + it.name.len() + it.metadata.len());
    MEMBER_FOOTPRINT + each.sum::<usize>() + instance.as_ref().map_or(0, String::len)
}

fn metadata<'a>(protocols: &'a [Protocol], name: &str) -> Option<&'a Bytes> {
    protocols.iter().find(|protocol| protocol.name == name).map(|protocol| &protocol.metadata)
}

/// The topics of a consumer's subscription, which follow its version number.
fn topics(subscription: &Bytes) -> Option<BTreeSet<String>> {
    let mut reader = WireReader::new(subscription.clone(), 0, false);
    i16::decode(&mut reader).ok()?;
    Vec::decode(&mut reader).ok().map(BTreeSet::from_iter)
}

/// The partitions of a consumer's assignment, which follow its version number.
fn partitions(assignment: &Bytes) -> Option<BTreeMap<String, Vec<u32>>> {
    let mut reader = WireReader::new(assignment.clone(), 0, false);
    i16::decode(&mut reader).ok()?;
    let topics = (0..i32::decode(&mut reader).ok()?).map(|_| {
        let (topic, numbers) =
            (String::decode(&mut reader).ok()?, Vec::<i32>::decode(&mut reader).ok()?);
        Some((topic, numbers.into_iter().filter_map(|it| it.try_into().ok()).collect()))
    });
    topics.collect()
}
