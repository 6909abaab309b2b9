//! What a caller may do to one group. Each of these types exists only once the caller's permission
//! on the group has been checked and this node is its coordinator, lives for one request, and
//! uses the caller's own service.

use std::sync::Arc;
use std::time::Instant;

use super::classic::{JoinContext, JoinReceiver, SyncReceiver};
use super::consumer::{Heartbeat, Subscription, Timing};
use super::embedded;
use super::group::{CONSUMER_TYPE, CommitKind, Group, MemberIdentity};
use super::roster::{Roster, reserve};
use crate::model::Operation;
use crate::server::kafka::Broker;
use crate::server::kafka::protocol::*;
use crate::server::service::{CoordinatorTerm, EpochOffset, Resource, Service};

struct Access<'a> {
    roster: Arc<Roster>,
    service: &'a Service,
    name: &'a str,
}

impl<'a> Access<'a> {
    fn check(broker: &'a Broker, operation: Operation, name: &'a str) -> ApiResult<Self> {
        broker.service.guard.check(operation, Resource::Group(name))?;
        Ok(Self {
            roster: broker.coordinator.roster(&broker.service)?,
            service: &broker.service,
            name,
        })
    }

    fn with_group<T>(&self, work: impl FnOnce(&mut Group) -> T) -> T {
        self.roster.with_group(self.name, work)
    }

    fn sees(&self, topic: &str) -> bool {
        self.service.guard.sees(Resource::Topic(topic))
    }
}

/// For a caller who may read the group.
pub struct MemberAccess<'a>(Access<'a>);

impl<'a> MemberAccess<'a> {
    pub fn new(broker: &'a Broker, name: &'a str) -> ApiResult<Self> {
        Access::check(broker, Operation::Read, name).map(Self)
    }

    /// The group with an empty name can have offsets, for old clients, but no members.
    pub fn to_classic(broker: &'a Broker, name: &'a str) -> Result<Self, Code> {
        let access = Self::new(broker, name).map_err(|error| error.code)?;
        if name.is_empty() { Err(Code::INVALID_GROUP_ID) } else { Ok(access) }
    }

    /// A response that arrives later must wait for this term to [flush](CoordinatorTerm::flush).
    pub fn term(&self) -> CoordinatorTerm {
        self.0.roster.term.clone()
    }

    /// Blocks on the store. The response arrives when the rebalance completes.
    pub fn join(&self, mut join: JoinContext) -> Result<JoinReceiver, Code> {
        let Access { ref roster, service, name } = self.0;
        let (mut reserved, code) = (roster.memory.reserve_none(), |it: ApiError| it.code);
        reserve(&mut reserved, join.footprint()).map_err(code)?;
        let claim = service.groups.claim(&roster.term, name)?;
        let _subscribing = roster.subscribing.read();
        let names = join.subscribed_names();
        let readable = service.groups.subscribe(&roster.term, name, names.iter().cloned())?;
        let subscription = Subscription::of(names).resolved(service).map_err(code)?;
        join.topics = subscription.ids_by_name();
        join.topics.retain(|topic, _| readable.contains(topic));
        let rest = join.footprint() - reserved.bytes();
        reserve(&mut reserved, rest).map_err(code)?;
        let timing = Timing::of(&service.store_config());
        roster.admit(name, claim, |group, memory| {
            memory.merge(reserved);
            let now = Instant::now();
            group.classic_join(now, timing, join, subscription, |bytes| reserve(memory, bytes))
        })
    }

    /// The response arrives once the leader has sent the assignments.
    pub fn sync(&self, request: &SyncGroupRequest) -> Result<SyncReceiver, Code> {
        self.0.roster.update(self.0.name, |group, memory| {
            group.classic_sync(Instant::now(), request, |bytes| reserve(memory, bytes))
        })
    }

    pub fn classic_heartbeat(&self, caller: MemberIdentity<'_>) -> Result<(), Code> {
        self.0.with_group(|group| group.classic_heartbeat(Instant::now(), caller))
    }

    /// Blocks on the store, so that a group is no longer in use once its last member is answered.
    pub fn leave(&self, members: &[LeavingMember]) -> Result<Vec<Code>, Code> {
        let left = self.depart(|group| {
            let now = Instant::now();
            let leave = |it: &LeavingMember| {
                Code::of(group.leave(now, &it.member_id, it.group_instance_id.as_deref()))
            };
            members.iter().map(leave).collect()
        });
        left.map_err(|error| error.code)
    }

    fn depart<T>(&self, leave: impl FnOnce(&mut Group) -> T) -> ApiResult<T> {
        let result = self.0.roster.update(self.0.name, |group, _| leave(group));
        self.0.roster.release_idle();
        self.0.roster.term.flush_blocking(self.0.name)?;
        Ok(result)
    }

    /// Blocks on the store. Each heartbeat looks the member's topics up anew, as its user, so the
    /// group follows changes of topics and of permissions alike.
    pub fn consumer_heartbeat(
        &self,
        heartbeat: Heartbeat,
    ) -> ApiResult<ConsumerGroupHeartbeatResponse> {
        let Access { ref roster, service, name } = self.0;
        let mut named = heartbeat.names.iter().flat_map(|names| names.iter());
        named.try_for_each(|it| service.guard.check(Operation::Describe, Resource::Topic(it)))?;
        if heartbeat.is_leaving() {
            return self.depart(|group| group.consumer()?.leave(heartbeat))?;
        }
        let (claim, before) = if heartbeat.is_joining() {
            (Some(service.groups.claim(&roster.term, name)?), Default::default())
        } else {
            (None, self.0.with_group(|group| group.consumer()?.subscription_of(&heartbeat))?)
        };
        let subscription = before.updated(&heartbeat).resolved(service)?;
        let _subscribing = roster.subscribing.read();
        let subscription = subscription.holding(service, &roster.term, name, &before)?;

        let timing = Timing::of(&service.store_config());
        let apply = |group: &mut Group, memory: &mut _| {
            reserve(memory, if heartbeat.is_joining() { name.len() } else { 0 })?;
            let reserve = |bytes| reserve(memory, bytes);
            group.consumer_heartbeat(Instant::now(), timing, heartbeat, subscription, reserve)
        };
        match claim {
            Some(claim) => roster.admit(name, claim, apply).map_err(|it| it.logged("join", name)),
            None => roster.update(name, apply),
        }
    }

    pub fn check_commit(
        &self,
        caller: MemberIdentity<'_>,
        kind: CommitKind,
        offsets: &[EpochOffset],
    ) -> Result<(), Code> {
        if !self.0.roster.term.is_active() {
            return Err(Code::NOT_COORDINATOR);
        }
        let offsets = &Vec::from_iter(offsets.iter().map(|it| it.offset.clone()));
        self.0.with_group(|group| group.check_commit(Instant::now(), caller, kind, offsets))
    }

    /// Blocks on the store. It fails if this node has ceased to be the coordinator since the check.
    pub fn commit(&self, offsets: &[EpochOffset]) -> Result<(), Code> {
        Ok(self.0.service.groups.commit(&self.0.roster.term, self.0.name, offsets)?)
    }
}

/// For a caller who may describe the group. It is shown only the topics that it may describe too.
pub struct DescribeAccess<'a>(Access<'a>);

impl<'a> DescribeAccess<'a> {
    pub fn new(broker: &'a Broker, name: &'a str) -> ApiResult<Self> {
        Access::check(broker, Operation::Describe, name).map(Self)
    }

    pub fn summary(&self) -> ListedGroup {
        self.0.with_group(|group| group.summary(self.0.name))
    }

    /// A group with no members counts as a classic one.
    pub fn describe_classic(&self) -> ApiResult<DescribedGroup> {
        self.check_exists()?;
        let described = self.0.with_group(|group| match group {
            Group::Classic(group) => Ok(group.describe(self.0.name)),
            Group::Consumer(_) => Err(Code::GROUP_ID_NOT_FOUND.error("it is not a classic group")),
        });
        described.map(|group| embedded::redact(group, |topic| self.0.sees(topic)))
    }

    pub fn describe_consumer(&self) -> ApiResult<DescribedConsumerGroup> {
        self.check_exists()?;
        let other =
            |_| Code::GROUP_ID_NOT_FOUND.error("no member of it uses the consumer protocol");
        self.0.with_group(|group| {
            Ok(group.consumer().map_err(other)?.describe(self.0.name, |it| self.0.sees(it)))
        })
    }

    fn check_exists(&self) -> ApiResult {
        let exists = self.0.service.groups.exists(self.0.name)?;
        if exists { Ok(()) } else { Err(Code::GROUP_ID_NOT_FOUND.error("there is no such group")) }
    }

    /// Checks a member that asks for offsets. Only the consumer protocol does that.
    pub fn check_fetch(&self, member_id: &str, epoch: i32) -> Result<(), Code> {
        self.0.with_group(|it| it.consumer().map_or(Ok(()), |it| it.check_fetch(member_id, epoch)))
    }
}

/// For a caller who may delete the group.
pub struct DeleteAccess<'a>(Access<'a>);

impl<'a> DeleteAccess<'a> {
    /// Blocks on the store.
    pub fn delete_group(broker: &'a Broker, name: &'a str) -> Result<(), Code> {
        let access = Access::check(broker, Operation::Delete, name).map_err(|error| error.code)?;
        Ok(access.service.groups.delete(name)?)
    }

    /// It fails for a group whose members are no consumers, since their topics are unknown.
    pub fn to_delete_offsets(broker: &'a Broker, name: &'a str) -> ApiResult<Self> {
        let access = DescribeAccess(Access::check(broker, Operation::Delete, name)?);
        access.check_exists()?;
        if access.summary().protocol_type != CONSUMER_TYPE {
            return Err(Code::NON_EMPTY_GROUP.error("it has members that are no consumers"));
        }
        Ok(Self(access.0))
    }

    /// Blocks on the store.
    pub fn delete_offsets(&self, topic: &str, queues: &[u32]) -> Result<(), Code> {
        let _subscribing = self.0.roster.subscribing.write();
        Ok(self.0.service.groups.delete_offsets(&self.0.roster.term, self.0.name, topic, queues)?)
    }
}
