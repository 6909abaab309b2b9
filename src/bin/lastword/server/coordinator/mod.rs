//! One group under Kafka's classic protocol, as a state machine that is told the time.
//!
//! ```text
//! Empty --join--> Joining --all joined, or timeout--> Syncing --leader assigns--> Stable
//!                    ^-------- a join, a leave or a missed heartbeat ------------/
//! ```
//!
//! The members divide the partitions themselves; the coordinator only agrees with them on a
//! generation and carries their bytes. Nothing here is stored: after a restart they join again.

mod member;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot::Sender;

use super::wire::code::Code;
use super::wire::groups::*;
pub use member::{Caller, Joiner};
use member::{MEMBER_FOOTPRINT, Member};

pub const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 1_000..=1_800_000;
pub const MAX_MEMBERS: usize = 1_000;
/// The most that a member's subscription, or its assignment, may keep in memory.
const MAX_MEMBER_BYTES: usize = 1 << 20;
const MAX_PROTOCOLS: usize = 32;

/// Time since any fixed moment.
pub type Time = Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    Joining {
        deadline: Time,
    },
    Syncing {
        deadline: Time,
    },
    Stable,
}

#[derive(Default)]
pub struct Coordinator {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol: String,
    /// The first one leads.
    members: Vec<Member>,
    /// Ids that were handed out and have not joined yet, and when each lapses.
    invited: HashMap<String, Time>,
}

impl Coordinator {
    /// Whether forgetting this group would lose nothing.
    pub fn is_idle(&self) -> bool {
        self.members.is_empty() && self.invited.is_empty()
    }

    /// About how much memory it holds.
    pub fn footprint(&self) -> usize {
        let members = self.members.iter().map(Member::footprint).sum::<usize>();
        members + self.invited.len() * MEMBER_FOOTPRINT + self.protocol_type.len()
    }

    /// Answers on `reply` once the next generation is known.
    pub fn join(&mut self, now: Time, joiner: Joiner, reply: Sender<JoinGroupResponse>) {
        let admission = self.check_terms(&joiner.request).and_then(|()| self.place(now, &joiner));
        match admission {
            Ok(Some(index)) => self.rejoin(now, index, joiner, reply),
            Ok(None) => {
                self.protocol_type.clone_from(&joiner.request.protocol_type);
                self.members.push(Member::new(now, joiner));
                self.await_generation(now, self.members.len() - 1, reply);
            }
            Err(error_code) => {
                let invited = error_code == Code::MEMBER_ID_REQUIRED;
                let member_id = if invited { joiner.fresh_id } else { joiner.request.member_id };
                _ = reply.send(JoinGroupResponse { error_code, member_id, ..Default::default() });
            }
        }
    }

    /// Answers on `reply` once the leader has assigned.
    pub fn sync(&mut self, now: Time, request: SyncGroupRequest, reply: Sender<SyncGroupResponse>) {
        let index = match self.check_sync(now, &request) {
            Ok(index) => index,
            Err(error_code) => {
                _ = reply.send(SyncGroupResponse { error_code, ..Default::default() });
                return;
            }
        };
        self.members[index].dismiss(now, Code::REBALANCE_IN_PROGRESS);
        self.members[index].syncing = Some(reply);
        if index == 0 && self.phase != Phase::Stable {
            self.assign(&request.assignments);
        }
        if self.phase == Phase::Stable {
            for member in &mut self.members {
                member.answer_sync(now, &self.protocol_type, &self.protocol);
            }
        }
    }

    pub fn heartbeat(&mut self, now: Time, caller: Caller<'_>) -> Result<(), Code> {
        self.hear_from(now, caller)?;
        match self.phase {
            Phase::Joining { .. } => Err(Code::REBALANCE_IN_PROGRESS),
            _ => Ok(()),
        }
    }

    /// Whether `caller` may commit offsets now. A member may until the next generation starts,
    /// which is how it hands over; anyone else may only while there are no members.
    pub fn check_commit(&mut self, now: Time, caller: Caller<'_>) -> Result<(), Code> {
        if caller.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.hear_from(now, caller)?;
        match self.phase {
            Phase::Syncing { .. } => Err(Code::REBALANCE_IN_PROGRESS),
            _ => Ok(()),
        }
    }

    /// An administrator names a static member by its instance alone.
    pub fn leave(&mut self, now: Time, id: &str, instance: Option<&str>) -> Result<(), Code> {
        if self.invited.remove(id).is_some() {
            return Ok(());
        }
        let index = match self.find_instance(instance) {
            Some(index) if id.is_empty() => index,
            _ => self.find(id, instance)?,
        };
        self.members.remove(index).dismiss(now, Code::UNKNOWN_MEMBER_ID);
        self.rebalance(now);
        Ok(())
    }

    /// Removes the members that have been silent, or have held up a rebalance, for too long.
    pub fn tick(&mut self, now: Time) {
        self.invited.retain(|_, lapses| now < *lapses);
        let phase = self.phase;
        let is_late = |member: &Member| match phase {
            // A static member keeps its place for as long as its session lasts.
            Phase::Joining { deadline } => now >= deadline && member.instance.is_none(),
            Phase::Syncing { deadline } => now >= deadline,
            Phase::Empty | Phase::Stable => false,
        };
        let before = self.members.len();
        self.members.retain(|it| it.is_waiting() || !(is_late(it) || it.is_silent(now)));
        if self.members.len() < before || matches!(phase, Phase::Joining { .. }) {
            self.rebalance(now);
        }
    }

    /// The phase, by Kafka's name for it.
    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing { .. } => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn protocol_type(&self) -> &str {
        if self.members.is_empty() { "consumer" } else { &self.protocol_type }
    }

    pub fn describe(&self, group_id: String) -> DescribedGroup {
        let protocol = (self.phase == Phase::Stable).then_some(self.protocol.as_str());
        DescribedGroup {
            group_id,
            group_state: self.state().into(),
            protocol_type: self.protocol_type().into(),
            protocol_data: protocol.unwrap_or_default().into(),
            members: self.members.iter().map(|member| member.describe(protocol)).collect(),
            ..Default::default()
        }
    }

    /// Keeps the invariant that all members have a protocol in common.
    fn check_terms(&self, request: &JoinGroupRequest) -> Result<(), Code> {
        if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
            return Err(Code::INVALID_SESSION_TIMEOUT);
        }
        let sizes = request.protocols.iter().map(|offer| offer.name.len() + offer.metadata.len());
        if request.protocols.len() > MAX_PROTOCOLS || sizes.sum::<usize>() > MAX_MEMBER_BYTES {
            return Err(Code::INVALID_REQUEST);
        }
        let others = || self.members.iter().filter(|member| !member.is_named_by(request));
        let shared = |offer: &Protocol| others().all(|member| member.offers(&offer.name));
        let same_type = others().next().is_none() || request.protocol_type == self.protocol_type;
        if request.protocol_type.is_empty() || !same_type || !request.protocols.iter().any(shared) {
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL);
        }
        Ok(())
    }

    /// The member that `joiner` is or replaces, or `None` when there is room for a new one.
    fn place(&mut self, now: Time, joiner: &Joiner) -> Result<Option<usize>, Code> {
        let request = &joiner.request;
        let instance = request.group_instance_id.as_deref();
        if !request.member_id.is_empty() {
            let invited = instance.is_none() && self.invited.remove(&request.member_id).is_some();
            return if invited {
                Ok(None)
            } else {
                self.find(&request.member_id, instance).map(Some)
            };
        }
        if let Some(index) = self.find_instance(instance) {
            return Ok(Some(index));
        }
        if self.members.len() + self.invited.len() >= MAX_MEMBERS {
            return Err(Code::GROUP_MAX_SIZE_REACHED);
        }
        if joiner.takes_invitation && instance.is_none() {
            // A client that knows its id before it waits leaves no ghost behind when it retries.
            self.invited.insert(joiner.fresh_id.clone(), now + joiner.session());
            return Err(Code::MEMBER_ID_REQUIRED);
        }
        Ok(None)
    }

    fn rejoin(
        &mut self,
        now: Time,
        index: usize,
        joiner: Joiner,
        reply: Sender<JoinGroupResponse>,
    ) {
        let restarted = joiner.request.member_id.is_empty();
        let leader = self.members[0].id.clone();
        self.protocol_type.clone_from(&joiner.request.protocol_type);
        let mut old = std::mem::replace(&mut self.members[index], Member::new(now, joiner));
        old.dismiss(
            now,
            if restarted { Code::FENCED_INSTANCE_ID } else { Code::REBALANCE_IN_PROGRESS },
        );
        let member = &mut self.members[index];
        member.assignment = old.assignment;

        let keeps_generation = match self.phase {
            // A restarted static member takes its old assignment. It is told the old leader's
            // id, so that even if it leads it does not assign again.
            Phase::Stable if restarted => member.subscribes_like(&old.protocols, &self.protocol),
            // The leader joins again when it has seen the topics change.
            Phase::Stable => index != 0 && member.protocols == old.protocols,
            // The leader may already be assigning to a restarted member's old id.
            Phase::Syncing { .. } => !restarted && member.protocols == old.protocols,
            Phase::Empty | Phase::Joining { .. } => false,
        };
        if keeps_generation {
            _ = reply.send(self.generation_for(index, leader));
        } else {
            self.await_generation(now, index, reply);
        }
    }

    fn await_generation(&mut self, now: Time, index: usize, reply: Sender<JoinGroupResponse>) {
        self.members[index].joining = Some(reply);
        self.rebalance(now);
    }

    /// Asks the members to join again, and starts the next generation once all of them have, or
    /// once only static members are missing and their time is up.
    fn rebalance(&mut self, now: Time) {
        let Some(patience) = self.members.iter().map(|member| member.rebalance_timeout).max()
        else {
            self.phase = Phase::Empty;
            return;
        };
        let deadline = now + patience;
        if !matches!(self.phase, Phase::Joining { .. }) {
            self.phase = Phase::Joining { deadline };
            for member in &mut self.members {
                member.refuse_sync(now, Code::REBALANCE_IN_PROGRESS);
            }
        }
        let is_late = matches!(self.phase, Phase::Joining { deadline } if now >= deadline);
        let is_settled = |it: &Member| it.joining.is_some() || (is_late && it.instance.is_some());
        if self.members.iter().all(is_settled)
            && let Some(leader) = self.members.iter().position(|it| it.joining.is_some())
        {
            self.members[..=leader].rotate_right(1);
            self.start_generation(now, deadline);
        }
    }

    fn start_generation(&mut self, now: Time, deadline: Time) {
        self.phase = Phase::Syncing { deadline };
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.elect_protocol();
        for index in 0..self.members.len() {
            let response = self.generation_for(index, self.members[0].id.clone());
            self.members[index].answer_join(now, response);
        }
    }

    /// Each member votes for its first choice among the protocols that all of them offer.
    fn elect_protocol(&self) -> String {
        let offered = self.members[0].protocols.iter().map(|offer| offer.name.as_str());
        let shared: Vec<&str> =
            offered.filter(|name| self.members.iter().all(|member| member.offers(name))).collect();
        let votes = |name: &&str| {
            self.members.iter().filter(|member| member.first_choice(&shared) == Some(name)).count()
        };
        // The last of equals wins, so the order is reversed to give the leader the casting vote.
        shared.iter().copied().rev().max_by_key(votes).unwrap_or_default().into()
    }

    fn generation_for(&self, index: usize, leader: String) -> JoinGroupResponse {
        let member_id = self.members[index].id.clone();
        let to_assign = if member_id == leader { &self.members[..] } else { &[] };
        JoinGroupResponse {
            generation_id: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            members: to_assign.iter().map(|member| member.introduce(&self.protocol)).collect(),
            leader,
            member_id,
            ..Default::default()
        }
    }

    fn check_sync(&mut self, now: Time, request: &SyncGroupRequest) -> Result<usize, Code> {
        let caller =
            Caller::new(request.generation_id, &request.member_id, &request.group_instance_id);
        let index = self.hear_from(now, caller)?;
        let differs = |said: &Option<String>, own: &str| said.as_ref().is_some_and(|s| s != own);
        if differs(&request.protocol_type, &self.protocol_type)
            || differs(&request.protocol_name, &self.protocol)
        {
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL);
        }
        if request.assignments.iter().any(|given| given.assignment.len() > MAX_MEMBER_BYTES) {
            return Err(Code::INVALID_REQUEST);
        }
        match self.phase {
            Phase::Joining { .. } => Err(Code::REBALANCE_IN_PROGRESS),
            _ => Ok(index),
        }
    }

    fn assign(&mut self, assignments: &[MemberAssignment]) {
        let given: HashMap<&str, &[u8]> =
            assignments.iter().map(|given| (&*given.member_id, &*given.assignment)).collect();
        for member in &mut self.members {
            // A copy, since a slice would keep the whole request in memory.
            member.assignment = Bytes::copy_from_slice(given.get(&*member.id).unwrap_or(&&[][..]));
        }
        self.phase = Phase::Stable;
    }

    /// Checks that `caller` is a member of this generation, and renews its session.
    fn hear_from(&mut self, now: Time, caller: Caller<'_>) -> Result<usize, Code> {
        let index = self.find(caller.id, caller.instance)?;
        if caller.generation != self.generation {
            return Err(Code::ILLEGAL_GENERATION);
        }
        self.members[index].heard = now;
        Ok(index)
    }

    fn find(&self, id: &str, instance: Option<&str>) -> Result<usize, Code> {
        match self.find_instance(instance) {
            Some(index) if self.members[index].id == id => Ok(index),
            Some(_) => Err(Code::FENCED_INSTANCE_ID),
            None if instance.is_some() => Err(Code::UNKNOWN_MEMBER_ID),
            None => self.members.iter().position(|m| m.id == id).ok_or(Code::UNKNOWN_MEMBER_ID),
        }
    }

    fn find_instance(&self, instance: Option<&str>) -> Option<usize> {
        let instance = instance?;
        self.members.iter().position(|member| member.instance.as_deref() == Some(instance))
    }
}
