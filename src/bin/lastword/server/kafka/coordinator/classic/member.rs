//! One member of a group, with its JoinGroup or SyncGroup request that awaits a response.

use std::ops::Deref;
use std::time::Instant;

use bytes::Bytes;
use lastword::HostedMember;
use tokio::sync::oneshot::Sender;

use super::profile::{Profile, metadata};
use crate::server::kafka::coordinator::embedded::{assigned_partitions, subscribed_topics};
use crate::server::kafka::protocol::*;

pub(super) type JoinSender = Sender<JoinGroupResponse>;

/// An assignment is kept as it came, and the store has its partitions.
pub(super) const ASSIGNMENT_COPIES: usize = 2;

pub(super) struct Member {
    pub profile: Profile,
    pub assignment: Bytes,
    pub last_heartbeat: Instant,
    pub join_reply: Option<JoinSender>,
    pub sync_reply: Option<Sender<SyncGroupResponse>>,
}

impl Deref for Member {
    type Target = Profile;

    fn deref(&self) -> &Profile {
        &self.profile
    }
}

impl Member {
    pub fn new(now: Instant, profile: Profile, join_reply: Option<JoinSender>) -> Self {
        Self {
            profile,
            assignment: Bytes::new(),
            last_heartbeat: now,
            join_reply,
            sync_reply: None,
        }
    }

    pub fn footprint(&self) -> usize {
        self.profile.footprint + ASSIGNMENT_COPIES * self.assignment.len()
    }

    /// A member that waits for a response sends no heartbeats.
    pub fn is_waiting(&self) -> bool {
        self.join_reply.is_some() || self.sync_reply.is_some()
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        now >= self.last_heartbeat + self.session_timeout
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
        member.topics.extend(self.topics.keys().map(|topic| (topic.clone(), Vec::new())));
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
