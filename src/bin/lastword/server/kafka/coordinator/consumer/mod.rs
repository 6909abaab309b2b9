//! One group under the consumer protocol of KIP-848, as a state machine that reads no clock.
//!
//! ```text
//! a join, a leave, a new subscription or a changed topic    raises the group's epoch
//! the next heartbeat runs the assignor                      and the targets are of that epoch
//! a member gives up what it is to lose, and says so         and enters that epoch
//! it is given each of its target's partitions               once no other member has that
//! ```
//!
//! Each member goes at its own pace, and reads what it keeps all the while. A member's topics are
//! those that its own last heartbeat found.

mod assignor;
mod classic_members;
mod heartbeat;
mod member;
mod stored;
mod subscription;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use lastword::{GroupOffset, HostedMember, StoreConfig, TopicId};

use super::group::{CONSUMER_TYPE, CommitKind, MAX_MEMBERS, MemberIdentity, unknown_member};
use crate::server::kafka::protocol::{codec::Nullable, *};
use assignor::Assignor;
use heartbeat::AWAY_EPOCH;
pub use heartbeat::Heartbeat;
use member::Member;
pub use stored::StoredGroup;
pub use subscription::Subscription;

type Partition = (TopicId, u32);

/// The estimated bytes for a partition, in a target, an assignment, the owned set and the store.
const PARTITION_FOOTPRINT: usize = 200;
/// How soon a member that waits for partitions asks again. It is no shorter, because librdkafka
/// gives a heartbeat only one interval to be answered.
const WAITING_INTERVAL: Duration = Duration::from_millis(500);
/// librdkafka 2.16 reads the member id in a response up to a zero byte, and relies on the first
/// byte of the epoch that follows for that.
const MAX_EPOCH: i32 = (1 << 24) - 1;

#[derive(Clone, Copy)]
pub struct Timing {
    heartbeat_interval: Duration,
    session_timeout: Duration,
}

impl Timing {
    pub fn of(config: &StoreConfig) -> Self {
        Self {
            heartbeat_interval: config.group_consumer_heartbeat_interval,
            session_timeout: config.group_consumer_session_timeout,
        }
    }
}

#[derive(Default)]
pub struct ConsumerGroup {
    epoch: i32,
    /// The epoch of the members' targets.
    assignment_epoch: i32,
    assignor: Assignor,
    members: BTreeMap<String, Member>,
    /// The partitions that some member may be reading. None is given out while it is here.
    owned: BTreeSet<Partition>,
    /// The number of partitions in each of the members' topics.
    topic_sizes: BTreeMap<TopicId, usize>,
    /// Until when the assignor waits for all members to see a change of topics. Otherwise the first
    /// to see a new topic would be given all of it, and then have to give most of it up.
    assign_by: Option<Instant>,
    pub(super) changed_members: BTreeSet<String>,
}

impl ConsumerGroup {
    /// The first epoch is `random`. A client keeps its member id when the group is forgotten, as in
    /// a restart, and a commit from before that must not pass for a current one.
    pub fn new(random: u64) -> Self {
        let epoch = 1 + (random % (MAX_EPOCH as u64 / 2)) as i32;
        Self { epoch, assignment_epoch: epoch, ..Self::default() }
    }

    pub fn is_idle(&self) -> bool {
        self.members.is_empty()
    }

    pub fn footprint(&self) -> usize {
        let members = self.members.values();
        let members = members.map(|it| it.footprint + it.revoking_count() * PARTITION_FOOTPRINT);
        members.sum::<usize>() + self.topic_sizes.values().sum::<usize>() * PARTITION_FOOTPRINT
    }

    /// The most that a heartbeat adds to the footprint.
    pub fn growth(&self, heartbeat: &Heartbeat, subscription: &Subscription) -> usize {
        let before = self.members.get(&heartbeat.member_id);
        let member = Member::footprint_after(before, heartbeat, subscription);
        let known = |id| self.topic_sizes.get(id).copied().unwrap_or(0);
        let new =
            subscription.topics.iter().map(|(id, it)| it.queues.len().saturating_sub(known(id)));
        let member = member.saturating_sub(before.map_or(0, |it| it.footprint));
        member + new.sum::<usize>() * PARTITION_FOOTPRINT
    }

    /// The subscription so far of the member that sends a heartbeat.
    pub fn subscription_of(&self, heartbeat: &Heartbeat) -> ApiResult<Subscription> {
        Ok(self.sender_of(heartbeat)?.subscription.clone())
    }

    /// For a member that joins or stays. `subscription` is what it has with this heartbeat.
    pub fn heartbeat(
        &mut self,
        now: Instant,
        timing: Timing,
        heartbeat: Heartbeat,
        subscription: Subscription,
    ) -> ApiResult<ConsumerGroupHeartbeatResponse> {
        if heartbeat.is_joining() {
            self.admit(now, &heartbeat)?;
        } else {
            self.sender_of(&heartbeat)?;
        }
        self.update_member(now, timing, &heartbeat, subscription)?;
        self.assign_if_due(now);

        let id = &heartbeat.member_id;
        let member = self.members.get_mut(id).ok_or_else(unknown_member)?;
        let reported = heartbeat.owned.as_ref();
        let before = member.epoch;
        let has_changed = member.reconcile(now, self.assignment_epoch, reported, &mut self.owned);
        if has_changed || member.epoch != before {
            self.changed_members.insert(id.clone());
        }
        // A client that reports just what it is left with may yet have an earlier assignment queued.
        let tells = has_changed || !member.has_acknowledged || heartbeat.is_complete();
        let waits = member.revoking_count() == 0 && !member.has_reached(self.epoch);
        let interval =
            timing.heartbeat_interval.min(if waits { WAITING_INTERVAL } else { Duration::MAX });
        Ok(ConsumerGroupHeartbeatResponse {
            member_epoch: member.epoch,
            heartbeat_interval_ms: interval.as_millis() as i32,
            assignment: Nullable(tells.then(|| member.assignment())),
            member_id: Some(heartbeat.member_id),
            ..Default::default()
        })
    }

    /// Adds a member. One that joins again, or takes a static member's place, has no partitions,
    /// but keeps the target. So no other member is disturbed.
    fn admit(&mut self, now: Instant, heartbeat: &Heartbeat) -> ApiResult {
        let id = &heartbeat.member_id;
        // In the classic protocol a static member does not leave, and its successor fences it.
        let may_replace =
            |it: &Member| it.is_away() || it.classic.is_some() || heartbeat.classic.is_some();
        let replaced = match self.find_instance(heartbeat.instance.as_deref()) {
            Some((holder, it))
                if holder != id && (!may_replace(it) || self.members.contains_key(id)) =>
            {
                let text = "another member has this group.instance.id, and has not left";
                return Err(Code::UNRELEASED_INSTANCE_ID.error(text));
            }
            Some((holder, _)) => holder.clone(),
            None => id.clone(),
        };
        let mut member = Member::new(now, heartbeat.client.clone());
        if let Some(old) = self.take_member(&replaced) {
            (member.target, member.subscription, member.assignor) =
                (old.target, old.subscription, old.assignor);
        } else if self.members.len() >= MAX_MEMBERS {
            let text = format_args!("a group has at most {MAX_MEMBERS} members");
            return Err(Code::GROUP_MAX_SIZE_REACHED.error(text));
        } else {
            self.raise_epoch();
        }
        self.members.insert(id.clone(), member);
        self.changed_members.insert(id.clone());
        Ok(())
    }

    /// Takes in a heartbeat's fields, and raises the epoch if they may change the targets.
    fn update_member(
        &mut self,
        now: Instant,
        timing: Timing,
        heartbeat: &Heartbeat,
        subscription: Subscription,
    ) -> ApiResult {
        let member = self.members.get_mut(&heartbeat.member_id).ok_or_else(unknown_member)?;
        let asks_for_the_same = member.subscription.asks_for_the_same(&subscription);
        let has_other_topics = !member.subscription.has_the_same_partitions(&subscription);
        let has_other_assignor = heartbeat.assignor.is_some_and(|it| member.assignor != Some(it));
        member.update(heartbeat, subscription.clone(), now + timing.session_timeout);

        if has_other_topics && asks_for_the_same && self.assign_by.is_none() {
            self.assign_by = Some(now + 2 * timing.heartbeat_interval);
            for (id, member) in &mut self.members {
                member.has_stale_topics = *id != heartbeat.member_id;
            }
        }
        if has_other_topics {
            count_partitions(&mut self.topic_sizes, &subscription);
        }
        if has_other_topics || has_other_assignor || !asks_for_the_same {
            self.changed_members.insert(heartbeat.member_id.clone());
            self.raise_epoch();
        }
        Ok(())
    }

    fn raise_epoch(&mut self) {
        self.epoch = self.epoch % MAX_EPOCH + 1;
    }

    fn assign_if_due(&mut self, now: Instant) {
        let is_awaited = |member: &Member| member.has_stale_topics && !member.is_away();
        let waits =
            || self.assign_by.is_some_and(|it| now < it) && self.members.values().any(is_awaited);
        if self.assignment_epoch != self.epoch && !waits() {
            self.assignor = Assignor::elect(self.members.values());
            self.assignor.assign(self.members.values_mut().collect());
            (self.assignment_epoch, self.assign_by) = (self.epoch, None);
            self.topic_sizes.clear();
            for member in self.members.values() {
                count_partitions(&mut self.topic_sizes, &member.subscription);
            }
        }
    }

    /// A static member that means to come back keeps its target for as long as its session lasts.
    pub fn leave(&mut self, heartbeat: Heartbeat) -> ApiResult<ConsumerGroupHeartbeatResponse> {
        let Heartbeat { member_id, epoch, instance, .. } = heartbeat;
        self.find(&member_id, instance.as_deref())?;
        match self.members.get_mut(&member_id).filter(|_| epoch == AWAY_EPOCH) {
            Some(member) => {
                member.release(&mut self.owned);
                member.epoch = AWAY_EPOCH;
                self.changed_members.insert(member_id.clone());
            }
            None => self.remove(&member_id),
        }
        let member_id = Some(member_id);
        Ok(ConsumerGroupHeartbeatResponse { member_id, member_epoch: epoch, ..Default::default() })
    }

    /// Removes a member for an admin client, which may name it by its instance id alone.
    pub fn evict(&mut self, id: &str, instance: Option<&str>) -> ApiResult {
        let holder = self.find_instance(instance).filter(|_| id.is_empty());
        let id = holder.map_or(id, |(holder, _)| holder).to_owned();
        self.find(&id, instance)?;
        self.remove(&id);
        Ok(())
    }

    pub fn tick(&mut self, now: Instant) {
        let expired = self.members.iter().filter(|(_, member)| member.is_expired(now));
        for id in Vec::from_iter(expired.map(|(id, _)| id.clone())) {
            self.remove(&id);
        }
    }

    fn remove(&mut self, id: &str) {
        self.take_member(id);
        self.raise_epoch();
    }

    fn take_member(&mut self, id: &str) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.release(&mut self.owned);
        self.changed_members.insert(id.into());
        Some(member)
    }

    /// A member may commit in its epoch. It may in an earlier one for the partitions that it has
    /// had ever since, so that a rebalance fails no commit or transaction of those that stay put.
    pub fn check_commit(
        &self,
        caller: MemberIdentity<'_>,
        kind: CommitKind,
        offsets: &[GroupOffset],
    ) -> Result<(), Code> {
        let epoch = caller.generation_id;
        if epoch < 0 && self.members.is_empty() {
            return Ok(());
        }
        let member = self.present(caller.member_id)?;
        let knows_epochs = member.classic.is_none();
        match kind {
            CommitKind::BeforeMemberEpochs if knows_epochs => Err(Code::UNSUPPORTED_VERSION),
            _ if epoch == member.epoch || member.has_kept(epoch, offsets) => Ok(()),
            CommitKind::Plain if knows_epochs => Err(Code::STALE_MEMBER_EPOCH),
            // Producers and classic members know only this code.
            _ => Err(Code::ILLEGAL_GENERATION),
        }
    }

    /// Whoever names no member may fetch offsets.
    pub fn check_fetch(&self, member_id: &str, epoch: i32) -> Result<(), Code> {
        let is_allowed =
            (member_id.is_empty() && epoch < 0) || self.present(member_id)?.epoch == epoch;
        if is_allowed { Ok(()) } else { Err(Code::STALE_MEMBER_EPOCH) }
    }

    pub fn registration(&self, id: &str) -> Option<HostedMember> {
        self.members.get(id).map(|member| member.registration(id))
    }

    fn state(&self) -> &'static str {
        match self.members.values().all(|member| member.has_reached(self.epoch)) {
            _ if self.members.is_empty() => "Empty",
            _ if self.assignment_epoch != self.epoch => "Assigning",
            false => "Reconciling",
            true => "Stable",
        }
    }

    pub fn summary(&self, group_id: &str) -> ListedGroup {
        ListedGroup {
            group_id: group_id.into(),
            protocol_type: CONSUMER_TYPE.into(),
            group_state: self.state().into(),
            group_type: "consumer".into(),
        }
    }

    pub fn describe(
        &self,
        group_id: &str,
        visible: impl Fn(&str) -> bool,
    ) -> DescribedConsumerGroup {
        DescribedConsumerGroup {
            group_id: group_id.into(),
            group_state: self.state().into(),
            group_epoch: self.epoch,
            assignment_epoch: self.assignment_epoch,
            assignor_name: self.assignor.name().into(),
            members: self.members.iter().map(|(id, it)| it.describe(id, &visible)).collect(),
            ..Default::default()
        }
    }

    fn present(&self, id: &str) -> Result<&Member, Code> {
        self.members.get(id).filter(|member| !member.is_away()).ok_or(Code::UNKNOWN_MEMBER_ID)
    }

    fn sender_of(&self, heartbeat: &Heartbeat) -> ApiResult<&Member> {
        let member = self.find(&heartbeat.member_id, heartbeat.instance.as_deref())?;
        member.check_epoch(heartbeat).map(|()| member)
    }

    fn find(&self, id: &str, instance: Option<&str>) -> ApiResult<&Member> {
        match self.members.get(id) {
            Some(it) if instance.is_none() || it.instance.as_deref() == instance => Ok(it),
            _ if self.find_instance(instance).is_some() => {
                Err(Code::FENCED_INSTANCE_ID.error("another member has this group.instance.id"))
            }
            _ => Err(unknown_member()),
        }
    }

    fn find_instance(&self, instance: Option<&str>) -> Option<(&String, &Member)> {
        let instance = instance?;
        self.members.iter().find(|(_, member)| member.instance.as_deref() == Some(instance))
    }
}

fn count_partitions(sizes: &mut BTreeMap<TopicId, usize>, subscription: &Subscription) {
    for topic in subscription.topics.values() {
        let size = sizes.entry(topic.id).or_default();
        *size = topic.queues.len().max(*size);
    }
}
