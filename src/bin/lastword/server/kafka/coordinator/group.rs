//! A group under either protocol. The server assigns for as long as any member uses the consumer
//! protocol, and otherwise the group's leader does.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Instant;

use lastword::{GroupOffset, HostedMember};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::classic::{ClassicGroup, JoinContext, JoinReceiver, SyncReceiver};
use super::consumer::{ConsumerGroup, Heartbeat, Subscription, Timing};
use crate::server::kafka::protocol::*;
use crate::server::service::random_id;

pub const MAX_MEMBERS: usize = 1_000;
/// The most that a member's subscription, or its assignment, may take in a request.
pub(super) const MAX_MEMBER_BYTES: usize = 1 << 20;
/// The estimated bytes of a member, without what its client chooses the size of.
pub(super) const MEMBER_FOOTPRINT: usize = 1 << 10;
/// The protocol type of consumers, as against Kafka Connect's workers and the like.
pub(super) const CONSUMER_TYPE: &str = "consumer";
const CLIENT_ID_CHARACTERS: usize = 100;

/// The estimated bytes for one of a member's topics, here and in the store.
pub(super) fn topic_footprint(name: &str) -> usize {
    2 * (96 + name.len())
}

/// What a request's header and its connection say about a member.
#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    pub(super) id: String,
    address: IpAddr,
}

impl Client {
    pub fn new(id: &str, address: IpAddr) -> Self {
        Self { id: id.chars().take(CLIENT_ID_CHARACTERS).collect(), address }
    }

    pub fn new_member_id(&self) -> String {
        format!("{}-{:016x}{:016x}", self.id, random_id(), random_id())
    }

    /// Its address as Kafka writes it.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.address)
    }

    /// A member of this client that reads nothing.
    pub(super) fn registration(&self, member_id: &str) -> HostedMember {
        let mut member = HostedMember::new(member_id);
        (member.client_id, member.address) =
            (Some(self.id.clone()), Some(self.address.to_string()));
        member
    }
}

/// The member that a request claims to come from, with its generation or its member epoch.
#[derive(Clone, Copy)]
pub struct MemberIdentity<'a> {
    pub generation_id: i32,
    pub member_id: &'a str,
    pub group_instance_id: &'a Option<String>,
}

impl<'a> From<&'a SyncGroupRequest> for MemberIdentity<'a> {
    fn from(request: &'a SyncGroupRequest) -> Self {
        let SyncGroupRequest { generation_id, member_id, group_instance_id, .. } = request;
        Self { generation_id: *generation_id, member_id, group_instance_id }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommitKind {
    /// An OffsetCommit in a version that knows only generations.
    BeforeMemberEpochs,
    Plain,
    Transactional,
}

pub(super) enum Group {
    Classic(ClassicGroup),
    Consumer(ConsumerGroup),
}

impl Default for Group {
    fn default() -> Self {
        Self::Classic(ClassicGroup::default())
    }
}

/// Evaluates an expression that is the same for both protocols.
macro_rules! either {
    ($group:expr, $it:ident => $expression:expr) => {
        match $group {
            Group::Classic($it) => $expression,
            Group::Consumer($it) => $expression,
        }
    };
}

impl Group {
    /// The group for a request of a member of the consumer protocol.
    pub fn consumer(&mut self) -> ApiResult<&mut ConsumerGroup> {
        match self {
            Self::Classic(_) => Err(unknown_member()),
            Self::Consumer(group) => Ok(group),
        }
    }

    /// A classic group changes to the consumer protocol with the first member that joins by it.
    pub fn consumer_heartbeat(
        &mut self,
        now: Instant,
        timing: Timing,
        heartbeat: Heartbeat,
        subscription: Subscription,
        mut reserve: impl FnMut(usize) -> ApiResult,
    ) -> ApiResult<ConsumerGroupHeartbeatResponse> {
        let mut converted = None;
        let group = match self {
            Self::Classic(classic) if heartbeat.is_joining() => {
                let (generation, members) = classic.consumers()?;
                let group = converted.insert(ConsumerGroup::new(random_id()));
                group.adopt(now, generation, members, &mut reserve).map(|()| group)?
            }
            _ => self.consumer()?,
        };
        reserve(group.growth(&heartbeat, &subscription))?;
        let response = group.heartbeat(now, timing, heartbeat, subscription)?;
        if let Some(group) = converted {
            *self = Self::Consumer(group);
        }
        Ok(response)
    }

    /// The memory of the `join` itself is already reserved.
    pub fn classic_join(
        &mut self,
        now: Instant,
        timing: Timing,
        join: JoinContext,
        subscription: Subscription,
        reserve: impl FnOnce(usize) -> ApiResult,
    ) -> Result<JoinReceiver, Code> {
        if self.is_idle() {
            *self = Self::default();
        }
        match self {
            Self::Classic(group) => Ok(group.join(now, join)),
            Self::Consumer(group) => {
                group.classic_join(now, timing, join, subscription, reserve).map(answered)
            }
        }
    }

    pub fn classic_sync(
        &mut self,
        now: Instant,
        request: &SyncGroupRequest,
        reserve: impl FnOnce(usize) -> ApiResult,
    ) -> Result<SyncReceiver, Code> {
        match self {
            Self::Classic(group) => {
                reserve(ClassicGroup::growth_in_sync(request)).map_err(|error| error.code)?;
                group.sync(now, request)
            }
            Self::Consumer(group) => group.classic_sync(now, request.into()).map(answered),
        }
    }

    pub fn classic_heartbeat(
        &mut self,
        now: Instant,
        caller: MemberIdentity<'_>,
    ) -> Result<(), Code> {
        match self {
            Self::Classic(group) => group.heartbeat(now, caller),
            Self::Consumer(group) => group.classic_heartbeat(now, caller),
        }
    }

    /// Whether forgetting this group would lose nothing.
    pub fn is_idle(&self) -> bool {
        either!(self, it => it.is_idle())
    }

    /// The estimated bytes that the group holds.
    pub fn footprint(&self) -> usize {
        either!(self, it => it.footprint())
    }

    /// Removes the members whose session timeout or rebalance timeout has passed, and gives a
    /// group that has only classic members back to them.
    pub fn tick(&mut self, now: Instant) {
        either!(self, it => it.tick(now));
        if let Self::Consumer(group) = self
            && let Some((generation, members)) = group.classic_members()
        {
            let mut classic = ClassicGroup::of_consumers(now, generation, members);
            classic.changed_members.append(&mut group.changed_members);
            *self = Self::Classic(classic);
        }
    }

    /// Removes a member. An admin client names a static member by its instance id, with no `id`.
    pub fn leave(&mut self, now: Instant, id: &str, instance: Option<&str>) -> Result<(), Code> {
        match self {
            Self::Classic(group) => group.leave(now, id, instance),
            Self::Consumer(group) => group.evict(id, instance).map_err(|error| error.code),
        }
    }

    /// The ids of the members whose registration has changed since the last call.
    pub fn take_changed_members(&mut self) -> BTreeSet<String> {
        either!(self, it => std::mem::take(&mut it.changed_members))
    }

    pub fn summary(&self, group_id: &str) -> ListedGroup {
        either!(self, it => it.summary(group_id))
    }

    /// Checks that `caller` may commit these offsets.
    pub fn check_commit(
        &mut self,
        now: Instant,
        caller: MemberIdentity<'_>,
        kind: CommitKind,
        offsets: &[GroupOffset],
    ) -> Result<(), Code> {
        let is_transactional = kind == CommitKind::Transactional;
        let is_anonymous = caller.member_id.is_empty() && caller.group_instance_id.is_none();
        match self {
            // Only its transactional id fences a producer that names no member.
            _ if is_transactional && is_anonymous && caller.generation_id < 0 => Ok(()),
            Self::Classic(group) if is_transactional => group.check_transactional_commit(caller),
            Self::Classic(group) => group.check_commit(now, caller),
            Self::Consumer(group) => group.check_commit(caller, kind, offsets),
        }
    }
}

fn answered<T>(response: T) -> oneshot::Receiver<T> {
    let (reply, receiver) = oneshot::channel();
    _ = reply.send(response);
    receiver
}

pub(super) fn unknown_member() -> ApiError {
    Code::UNKNOWN_MEMBER_ID.error("the group has no such member; join again")
}
