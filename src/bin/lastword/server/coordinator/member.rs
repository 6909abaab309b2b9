//! One member of a group, and the requests that it has waiting.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot::Sender;

use super::Time;
use crate::server::wire::code::Code;
use crate::server::wire::codec::{Reader, Wire};
use crate::server::wire::groups::*;

/// About what a member takes beside its subscription, its assignment and the name it chose.
pub(super) const MEMBER_FOOTPRINT: usize = 1 << 10;

/// Who a request says that it comes from.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub(super) generation: i32,
    pub(super) id: &'a str,
    pub(super) instance: Option<&'a str>,
}

impl<'a> Caller<'a> {
    pub fn new(generation: i32, id: &'a str, instance: &'a Option<String>) -> Self {
        Self { generation, id, instance: instance.as_deref() }
    }
}

/// A request to join, with what only the connection knows.
pub struct Joiner {
    pub request: JoinGroupRequest,
    pub client_id: String,
    pub client_host: String,
    /// The member's id if it has none yet.
    pub fresh_id: String,
    /// Whether the client understands being given an id and asked to join again.
    pub takes_invitation: bool,
}

impl Joiner {
    /// About how much memory its group needs in order to take it in.
    pub fn footprint(&self) -> usize {
        let request = &self.request;
        footprint(&request.protocols, &request.group_instance_id)
            + request.group_id.len()
            + request.protocol_type.len()
    }

    /// The topics that it wants to read. Only a consumer's subscription names any.
    pub fn topics(&self) -> BTreeSet<String> {
        let offers =
            self.request.protocols.iter().filter(|_| self.request.protocol_type == "consumer");
        offers.filter_map(|offer| topics(&offer.metadata)).flatten().collect()
    }

    pub(super) fn session(&self) -> Duration {
        Duration::from_millis(self.request.session_timeout_ms.unsigned_abs().into())
    }
}

pub(super) struct Member {
    pub id: String,
    /// The name under which a static member keeps its place across its restarts.
    pub instance: Option<String>,
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
    pub rebalance_timeout: Duration,
    pub heard: Time,
    pub joining: Option<Sender<JoinGroupResponse>>,
    pub syncing: Option<Sender<SyncGroupResponse>>,
    session: Duration,
    client_id: String,
    client_host: String,
}

impl Member {
    pub fn new(now: Time, joiner: Joiner) -> Self {
        let session = joiner.session();
        let Joiner { mut request, client_id, client_host, fresh_id, .. } = joiner;
        for offer in &mut request.protocols {
            // A copy, since a slice would keep the whole request in memory.
            offer.metadata = Bytes::copy_from_slice(&offer.metadata);
        }
        let rebalance_timeout = u64::try_from(request.rebalance_timeout_ms);
        Self {
            id: if request.member_id.is_empty() { fresh_id } else { request.member_id },
            instance: request.group_instance_id,
            protocols: request.protocols,
            assignment: Bytes::new(),
            rebalance_timeout: rebalance_timeout.map_or(session, Duration::from_millis),
            heard: now,
            joining: None,
            syncing: None,
            session,
            client_id,
            client_host,
        }
    }

    pub fn footprint(&self) -> usize {
        footprint(&self.protocols, &self.instance) + self.assignment.len()
    }

    pub fn is_named_by(&self, request: &JoinGroupRequest) -> bool {
        self.id == request.member_id
            || (self.instance.is_some() && self.instance == request.group_instance_id)
    }

    /// A member that waits for an answer sends no heartbeats.
    pub fn is_waiting(&self) -> bool {
        self.joining.is_some() || self.syncing.is_some()
    }

    pub fn is_silent(&self, now: Time) -> bool {
        now >= self.heard + self.session
    }

    pub fn offers(&self, protocol: &str) -> bool {
        metadata(&self.protocols, protocol).is_some()
    }

    pub fn first_choice(&self, among: &[&str]) -> Option<&str> {
        self.protocols.iter().map(|offer| offer.name.as_str()).find(|name| among.contains(name))
    }

    /// Whether this member wants the topics that `earlier` wanted. The rest of a subscription
    /// says what its sender owned, which a restart forgets.
    pub fn subscribes_like(&self, earlier: &[Protocol], protocol: &str) -> bool {
        let (Some(own), Some(earlier)) =
            (metadata(&self.protocols, protocol), metadata(earlier, protocol))
        else {
            return false;
        };
        own == earlier || topics(own).is_some_and(|own| Some(own) == topics(earlier))
    }

    pub fn answer_join(&mut self, now: Time, response: JoinGroupResponse) {
        if let Some(reply) = self.joining.take() {
            self.heard = now;
            _ = reply.send(response);
        }
    }

    pub fn answer_sync(&mut self, now: Time, protocol_type: &str, protocol: &str) {
        let response = SyncGroupResponse {
            protocol_type: Some(protocol_type.into()),
            protocol_name: Some(protocol.into()),
            assignment: self.assignment.clone(),
            ..Default::default()
        };
        self.end_sync(now, response);
    }

    pub fn refuse_sync(&mut self, now: Time, error_code: Code) {
        self.end_sync(now, SyncGroupResponse { error_code, ..Default::default() });
    }

    /// Refuses whatever this member has waiting.
    pub fn dismiss(&mut self, now: Time, error_code: Code) {
        let member_id = self.id.clone();
        self.answer_join(now, JoinGroupResponse { error_code, member_id, ..Default::default() });
        self.refuse_sync(now, error_code);
    }

    /// What the leader needs in order to assign to this member.
    pub fn introduce(&self, protocol: &str) -> JoinedMember {
        JoinedMember {
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            metadata: metadata(&self.protocols, protocol).cloned().unwrap_or_default(),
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

    fn end_sync(&mut self, now: Time, response: SyncGroupResponse) {
        if let Some(reply) = self.syncing.take() {
            self.heard = now;
            _ = reply.send(response);
        }
    }
}

fn footprint(protocols: &[Protocol], instance: &Option<String>) -> usize {
    let each = |offer: &Protocol| size_of::<Protocol>() + offer.name.len() + offer.metadata.len();
    MEMBER_FOOTPRINT
        + protocols.iter().map(each).sum::<usize>()
        + instance.as_ref().map_or(0, String::len)
}

fn metadata<'a>(protocols: &'a [Protocol], name: &str) -> Option<&'a Bytes> {
    protocols.iter().find(|offer| offer.name == name).map(|offer| &offer.metadata)
}

/// The topics of a consumer's subscription, which follow its version number.
fn topics(subscription: &Bytes) -> Option<BTreeSet<String>> {
    let mut reader = Reader::new(subscription.clone(), 0, false);
    i16::decode(&mut reader).ok()?;
    Vec::decode(&mut reader).ok().map(BTreeSet::from_iter)
}
