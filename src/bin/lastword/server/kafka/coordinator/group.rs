//! A group under either protocol. Its first member chooses the protocol.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Instant;

use lastword::{GroupOffset, HostedMember};

use super::classic::ClassicGroup;
use super::consumer::ConsumerGroup;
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
#[derive(Clone)]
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
    /// The group for a request of one of its classic members.
    pub fn classic(&mut self) -> Result<&mut ClassicGroup, Code> {
        match self {
            Self::Classic(group) => Ok(group),
            Self::Consumer(_) => Err(Code::UNKNOWN_MEMBER_ID),
        }
    }

    /// The same for a member of the consumer protocol.
    pub fn consumer(&mut self) -> ApiResult<&mut ConsumerGroup> {
        match self {
            Self::Classic(_) => Err(unknown_member()),
            Self::Consumer(group) => Ok(group),
        }
    }

    pub fn classic_to_join(&mut self) -> ApiResult<&mut ClassicGroup> {
        if self.is_idle() && matches!(self, Self::Consumer(_)) {
            *self = Self::default();
        }
        let text = "its members use group.protocol=consumer; use that too, or stop them first";
        self.classic().map_err(|_| Code::INCONSISTENT_GROUP_PROTOCOL.error(text))
    }

    pub fn consumer_to_join(&mut self) -> ApiResult<&mut ConsumerGroup> {
        if self.is_idle() && matches!(self, Self::Classic(_)) {
            *self = Self::Consumer(ConsumerGroup::new(random_id()));
        }
        let text = "its members use group.protocol=classic; use that too, or stop them first";
        self.consumer().map_err(|_| Code::INCONSISTENT_GROUP_PROTOCOL.error(text))
    }

    /// Whether forgetting this group would lose nothing.
    pub fn is_idle(&self) -> bool {
        either!(self, it => it.is_idle())
    }

    /// The estimated bytes that the group holds.
    pub fn footprint(&self) -> usize {
        either!(self, it => it.footprint())
    }

    /// Removes the members whose session timeout or rebalance timeout has passed.
    pub fn tick(&mut self, now: Instant) {
        either!(self, it => it.tick(now));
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

    /// What the store is to know of a member. `None` if it has gone.
    pub fn registration(&self, id: &str) -> Option<HostedMember> {
        either!(self, it => it.registration(id))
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

pub(super) fn unknown_member() -> ApiError {
    Code::UNKNOWN_MEMBER_ID.error("the group has no such member; join again")
}
