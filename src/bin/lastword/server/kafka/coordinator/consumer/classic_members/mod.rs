//! Members of the classic protocol in a group that the server assigns, while its consumers are
//! changing from one protocol to the other.
//!
//! Such a member's generation is its member epoch. Its JoinGroup counts as a heartbeat that reports
//! its partitions, and is answered at once. Its SyncGroup fetches its assignment, and its Heartbeat
//! asks it to join again whenever it has a step to take.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use lastword::TopicId;

use super::heartbeat::JOIN_EPOCH;
use super::{
    ConsumerGroup, Heartbeat, MAX_EPOCH, Member, PARTITION_FOOTPRINT, Partition, Subscription,
    Timing, count_partitions,
};
use crate::server::kafka::coordinator::classic::{JoinContext, Profile};
use crate::server::kafka::coordinator::embedded;
use crate::server::kafka::coordinator::group::{CONSUMER_TYPE, MemberIdentity, unknown_member};
use crate::server::kafka::protocol::*;
use crate::server::service::AssignableTopic;

/// Those of the partitions whose topics have an id.
fn with_ids(
    topics: impl IntoIterator<Item = ByTopic<i32>>,
    id_of: impl Fn(&str) -> Option<TopicId>,
) -> BTreeSet<Partition> {
    let known = topics.into_iter().filter_map(|it| Some((id_of(&it.name)?, it.partitions)));
    let of_topic = |(id, numbers): (TopicId, Vec<i32>)| {
        numbers.into_iter().flat_map(u32::try_from).map(move |queue| (id, queue))
    };
    known.flat_map(of_topic).collect()
}

/// What a member said that it had when it last joined.
fn reported(profile: &Profile) -> impl Iterator<Item = ByTopic<i32>> {
    profile.protocols.iter().filter_map(|it| embedded::owned_partitions(&it.metadata)).flatten()
}

impl ConsumerGroup {
    /// Takes over the members of a stable classic group, each with its assignment, and moves no
    /// partition. `reserve` is asked for the memory.
    pub fn adopt<'a>(
        &mut self,
        now: Instant,
        generation: i32,
        members: impl Iterator<Item = (&'a Profile, &'a Bytes)>,
        mut reserve: impl FnMut(usize) -> ApiResult,
    ) -> ApiResult {
        self.epoch = self.epoch.max(generation.min(MAX_EPOCH));
        self.assignment_epoch = self.epoch;
        let (mut adopted, mut queues) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for (profile, assignment) in members {
            let assigned = embedded::assigned_partitions(assignment).unwrap_or_default();
            let id_of = |name: &str| profile.topics.get(name).copied();
            let (mut assigned, had) =
                (with_ids(assigned, id_of), with_ids(reported(profile), id_of));
            reserve((assigned.len() + had.len()) * PARTITION_FOOTPRINT)?;
            assigned.retain(|partition| self.owned.insert(*partition));
            adopted.push((profile, assigned, had));
        }
        // A cooperative member may still be reading what its leader has given to nobody.
        for (_, _, unassigned) in &mut adopted {
            unassigned.retain(|partition| self.owned.insert(*partition));
        }
        for (topic, queue) in &self.owned {
            queues.entry(*topic).or_default().insert(*queue);
        }
        for (profile, assigned, unassigned) in adopted {
            let topic = |(name, &id): (&String, &TopicId)| {
                let queues = queues.get(&id).into_iter().flatten().copied().collect();
                (id, AssignableTopic { id, name: name.clone(), queues, holds_tombstones: false })
            };
            let topics = Arc::new(profile.topics.iter().map(topic).collect());
            let subscription =
                Subscription { topics, ..Subscription::of(profile.subscribed_names()) };
            let heartbeat = Heartbeat::of_classic(profile.clone(), generation, BTreeSet::new());
            reserve(self.growth(&heartbeat, &subscription))?;
            count_partitions(&mut self.topic_sizes, &subscription);
            let mut member = Member::new(now, profile.client.clone());
            member.update(&heartbeat, subscription, now + profile.session_timeout);
            member.adopt(now, generation, assigned, unassigned);
            self.members.insert(profile.id.clone(), member);
            self.changed_members.insert(profile.id.clone());
        }
        Ok(())
    }

    /// The members and their generation, once all are classic ones and in the same epoch, so that
    /// each can still commit when they go back to assigning for themselves.
    pub fn classic_members(&self) -> Option<(i32, Vec<Profile>)> {
        let epoch = self.members.values().next()?.epoch;
        let profiles =
            self.members.values().map(|it| it.classic.as_ref().filter(|_| it.epoch == epoch));
        let profiles = profiles.collect::<Option<Vec<_>>>().filter(|_| epoch > JOIN_EPOCH)?;
        Some((epoch, profiles.into_iter().map(|it| Profile::clone(it)).collect()))
    }

    /// `subscription` has the member's topics, and `reserve` is asked for the memory.
    pub fn classic_join(
        &mut self,
        now: Instant,
        timing: Timing,
        join: JoinContext,
        subscription: Subscription,
        reserve: impl FnOnce(usize) -> ApiResult,
    ) -> Result<JoinGroupResponse, Code> {
        let others = self.members.values().filter_map(|it| it.classic.as_deref());
        join.check(others, Some(CONSUMER_TYPE))?;
        let has_id = !join.request.member_id.is_empty();
        if !has_id && join.supports_pending && join.request.group_instance_id.is_none() {
            let (error_code, member_id) = (Code::MEMBER_ID_REQUIRED, join.new_member_id);
            return Ok(JoinGroupResponse { error_code, member_id, ..Default::default() });
        }
        let profile = join.into_profile();
        let before = match self.find(&profile.id, profile.instance.as_deref()) {
            Ok(member) if member.classic.is_some() => Some(member),
            Ok(_) => return Err(Code::UNKNOWN_MEMBER_ID),
            // It has been removed or replaced, and must learn that its partitions are lost.
            Err(error) if has_id && profile.instance.is_some() => return Err(error.code),
            Err(error) if has_id && reported(&profile).any(|it| !it.partitions.is_empty()) => {
                return Err(error.code);
            }
            Err(_) => None,
        };
        let earlier = before.iter().flat_map(|it| it.subscription.topics.values());
        let ids = BTreeMap::from_iter(
            subscription.topics.values().chain(earlier).map(|it| (&*it.name, it.id)),
        );
        let owned = with_ids(reported(&profile), |name| ids.get(name).copied());
        let (member_id, protocol_name) = (profile.id.clone(), profile.protocols[0].name.clone());
        let timing = Timing { session_timeout: profile.session_timeout, ..timing };
        let heartbeat =
            Heartbeat::of_classic(profile, before.map_or(JOIN_EPOCH, |it| it.epoch), owned);
        let joined = reserve(self.growth(&heartbeat, &subscription))
            .and_then(|()| self.heartbeat(now, timing, heartbeat, subscription));
        Ok(JoinGroupResponse {
            generation_id: joined.map_err(|error| error.code)?.member_epoch,
            protocol_type: Some(CONSUMER_TYPE.into()),
            protocol_name,
            member_id,
            ..Default::default()
        })
    }

    pub fn classic_sync(
        &mut self,
        now: Instant,
        caller: MemberIdentity<'_>,
    ) -> Result<SyncGroupResponse, Code> {
        let (member, profile) = classic_member(self, now, caller)?;
        Ok(SyncGroupResponse {
            protocol_type: Some(CONSUMER_TYPE.into()),
            protocol_name: Some(profile.protocols[0].name.clone()),
            assignment: embedded::encode(member.assignment_by_name()),
            ..Default::default()
        })
    }

    pub fn classic_heartbeat(
        &mut self,
        now: Instant,
        caller: MemberIdentity<'_>,
    ) -> Result<(), Code> {
        classic_member(self, now, caller)?;
        self.assign_if_due(now);
        let member = self.members.get_mut(caller.member_id).ok_or(Code::UNKNOWN_MEMBER_ID)?;
        let must_rejoin = member.ask_to_rejoin(now, self.assignment_epoch, &self.owned);
        if must_rejoin { Err(Code::REBALANCE_IN_PROGRESS) } else { Ok(()) }
    }
}

/// Checks that `caller` is a classic member in its own generation, and renews its session.
fn classic_member<'a>(
    group: &'a mut ConsumerGroup,
    now: Instant,
    caller: MemberIdentity<'_>,
) -> Result<(&'a Member, Arc<Profile>), Code> {
    let found = group.find(caller.member_id, caller.group_instance_id.as_deref());
    let profile = found.and_then(|it| it.classic.clone().ok_or_else(unknown_member));
    let profile = profile.map_err(|error| error.code)?;
    let member =
        group.members.get_mut(caller.member_id).filter(|it| it.epoch == caller.generation_id);
    let member = member.ok_or(Code::ILLEGAL_GENERATION)?;
    member.session_deadline = now + profile.session_timeout;
    Ok((member, profile))
}
