//! One group under Kafka's classic protocol, as a state machine that reads no clock.
//!
//! ```text
//! Empty --join--> PreparingRebalance --all joined--> CompletingRebalance --leader syncs--> Stable
//!                         ^------------- a join, a leave or a missed heartbeat ------------/
//! ```
//!
//! The group's leader assigns the partitions, and the server only numbers the generations and
//! relays the assignments.

mod member;
mod profile;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use bytes::Bytes;
use lastword::HostedMember;
use tokio::sync::oneshot;

use super::embedded::is_replaceable;
use super::group::{CONSUMER_TYPE, MAX_MEMBER_BYTES, MAX_MEMBERS};
use super::group::{MEMBER_FOOTPRINT, MemberIdentity};
use crate::server::kafka::protocol::*;
use member::{ASSIGNMENT_COPIES, JoinSender, Member};
pub use profile::{JoinContext, Profile, SESSION_TIMEOUTS_MS};
pub use stored::StoredGroup;

pub type JoinReceiver = oneshot::Receiver<JoinGroupResponse>;
pub type SyncReceiver = oneshot::Receiver<SyncGroupResponse>;

/// Responses report a state by the name of its variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Stable,
}

#[derive(Default)]
pub struct ClassicGroup {
    state: State,
    /// When `PreparingRebalance` or `CompletingRebalance` times out. Other states ignore it.
    deadline: Option<Instant>,
    /// Until when the first rebalance of a group that was empty waits for more members.
    delayed_until: Option<Instant>,
    generation: i32,
    protocol_type: String,
    protocol: String,
    /// The first member is the leader.
    members: Vec<Member>,
    /// The ids that were sent with `MEMBER_ID_REQUIRED` and have not joined, and when each expires.
    pending_members: HashMap<String, Instant>,
    pub(super) changed_members: BTreeSet<String>,
}

impl ClassicGroup {
    /// Takes over consumers that are in `generation`, and has them assign anew.
    pub fn of_consumers(now: Instant, generation: i32, members: Vec<Profile>) -> Self {
        let mut group = Self {
            generation,
            protocol_type: CONSUMER_TYPE.into(),
            changed_members: members.iter().map(|member| member.id.clone()).collect(),
            members: members.into_iter().map(|profile| Member::new(now, profile, None)).collect(),
            ..Self::default()
        };
        group.rebalance(now);
        group
    }

    /// Its generation, and its members with their assignments, for the server to go on from.
    pub fn consumers(&self) -> ApiResult<(i32, impl Iterator<Item = (&Profile, &Bytes)>)> {
        if !self.members.is_empty() && self.protocol_type != CONSUMER_TYPE {
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL.error("its members are no consumers"));
        }
        // Only then is it known who has which partition. Clients retry after this code.
        if !matches!(self.state, State::Empty | State::Stable) {
            return Err(
                Code::COORDINATOR_LOAD_IN_PROGRESS.error("its classic members are rebalancing")
            );
        }
        if !self.members.iter().all(|it| is_replaceable(&it.assignment, &self.protocol)) {
            let text = "the server cannot stand in for the assignor of its members; \
                        use group.protocol=classic, or stop them first";
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL.error(text));
        }
        Ok((self.generation, self.members.iter().map(|it| (&it.profile, &it.assignment))))
    }

    pub fn is_idle(&self) -> bool {
        self.members.is_empty() && self.pending_members.is_empty()
    }

    pub fn footprint(&self) -> usize {
        let members = self.members.iter().map(Member::footprint).sum::<usize>();
        members + self.pending_members.len() * MEMBER_FOOTPRINT + self.protocol_type.len()
    }

    /// The response arrives once the next generation is known.
    pub fn join(&mut self, now: Instant, join: JoinContext) -> JoinReceiver {
        let (reply, response) = oneshot::channel();
        match self.check_join(&join).and_then(|()| self.find_or_admit(now, &join)) {
            Ok(Some(index)) => self.rejoin(now, index, join, reply),
            Ok(None) => {
                self.protocol_type.clone_from(&join.request.protocol_type);
                if self.state == State::Empty || self.delayed_until.is_some() {
                    self.delayed_until = Some(now + join.initial_delay);
                }
                let member = Member::new(now, join.into_profile(), Some(reply));
                self.changed_members.insert(member.id.clone());
                self.members.push(member);
                self.rebalance(now);
            }
            Err(error_code) => {
                let is_new = error_code == Code::MEMBER_ID_REQUIRED;
                let member_id = if is_new { join.new_member_id } else { join.request.member_id };
                _ = reply.send(JoinGroupResponse { error_code, member_id, ..Default::default() });
            }
        }
        response
    }

    /// The most that a request to [`sync`](Self::sync) adds to the footprint.
    pub fn growth_in_sync(request: &SyncGroupRequest) -> usize {
        request.assignments.iter().map(|it| ASSIGNMENT_COPIES * it.assignment.len()).sum()
    }

    /// The response arrives once the leader has sent the assignments.
    pub fn sync(&mut self, now: Instant, request: &SyncGroupRequest) -> Result<SyncReceiver, Code> {
        let (index, (reply, response)) = (self.check_sync(now, request)?, oneshot::channel());
        self.members[index].fail_requests(now, Code::REBALANCE_IN_PROGRESS);
        self.members[index].sync_reply = Some(reply);
        if index == 0 && self.state != State::Stable {
            self.assign(&request.assignments);
        }
        if self.state == State::Stable {
            let protocol_type = Some(self.protocol_type.clone());
            let protocol_name = Some(self.protocol.clone());
            let common = SyncGroupResponse { protocol_type, protocol_name, ..Default::default() };
            for member in &mut self.members {
                let assignment = member.assignment.clone();
                member.complete_sync(now, SyncGroupResponse { assignment, ..common.clone() });
            }
        }
        Ok(response)
    }

    pub fn heartbeat(&mut self, now: Instant, caller: MemberIdentity<'_>) -> Result<(), Code> {
        self.renew_session(now, caller)?;
        self.reject_in(State::PreparingRebalance)
    }

    /// Checks that `caller` may commit offsets. A member may until the next generation starts, so
    /// that it can hand over its partitions. Other clients may only while the group is empty.
    pub fn check_commit(&mut self, now: Instant, caller: MemberIdentity<'_>) -> Result<(), Code> {
        if caller.generation_id < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.renew_session(now, caller)?;
        self.reject_in(State::CompletingRebalance)
    }

    /// Checks that a transaction may commit offsets for `caller`.
    pub fn check_transactional_commit(&self, caller: MemberIdentity<'_>) -> Result<(), Code> {
        if caller.generation_id < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.find_in_generation(caller).map(drop)
    }

    fn reject_in(&self, state: State) -> Result<(), Code> {
        if self.state == state { Err(Code::REBALANCE_IN_PROGRESS) } else { Ok(()) }
    }

    pub fn leave(&mut self, now: Instant, id: &str, instance: Option<&str>) -> Result<(), Code> {
        if self.pending_members.remove(id).is_some() {
            return Ok(());
        }
        let index = match self.find_instance(instance) {
            Some(index) if id.is_empty() => index,
            _ => self.find(id, instance)?,
        };
        let mut member = self.members.remove(index);
        member.fail_requests(now, Code::UNKNOWN_MEMBER_ID);
        self.changed_members.insert(member.profile.id);
        self.rebalance(now);
        Ok(())
    }

    pub fn tick(&mut self, now: Instant) {
        self.pending_members.retain(|_, expiry| now < *expiry);
        let (state, is_overdue) = (self.state, self.is_overdue(now));
        let is_late = |member: &Member| match state {
            // A static member keeps its place for as long as its session lasts.
            State::PreparingRebalance => is_overdue && member.instance.is_none(),
            State::CompletingRebalance => is_overdue,
            State::Empty | State::Stable => false,
        };
        let before = self.members.len();
        let is_gone = |it: &mut Member| !it.is_waiting() && (is_late(it) || it.is_expired(now));
        self.changed_members.extend(self.members.extract_if(.., is_gone).map(|it| it.profile.id));
        if self.members.len() < before || state == State::PreparingRebalance {
            self.rebalance(now);
        }
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| now >= deadline)
    }

    pub fn summary(&self, group_id: &str) -> ListedGroup {
        let protocol_type =
            if self.members.is_empty() { CONSUMER_TYPE } else { &self.protocol_type };
        let (group_id, group_state) = (group_id.into(), format!("{:?}", self.state));
        ListedGroup {
            group_id,
            protocol_type: protocol_type.into(),
            group_state,
            group_type: "classic".into(),
        }
    }

    pub fn describe(&self, group_id: &str) -> DescribedGroup {
        let ListedGroup { group_id, protocol_type, group_state, .. } = self.summary(group_id);
        let protocol = (self.state == State::Stable).then_some(self.protocol.as_str());
        DescribedGroup {
            group_id,
            group_state,
            protocol_type,
            protocol_data: protocol.unwrap_or_default().into(),
            members: self.members.iter().map(|member| member.describe(protocol)).collect(),
            ..Default::default()
        }
    }

    pub fn registration(&self, id: &str) -> Option<HostedMember> {
        let member = self.members.iter().find(|member| member.id == id)?;
        Some(member.registration(self.state == State::Stable))
    }

    /// Members own their partitions only while the group is stable.
    fn enter(&mut self, state: State) {
        if (self.state == State::Stable) != (state == State::Stable) {
            self.changed_members.extend(self.members.iter().map(|member| member.id.clone()));
        }
        self.state = state;
    }

    fn check_join(&self, join: &JoinContext) -> Result<(), Code> {
        let has_others = self.members.iter().any(|member| !member.is_sender_of(&join.request));
        let members = self.members.iter().map(|member| &member.profile);
        join.check(members, has_others.then_some(&self.protocol_type))
    }

    /// The index of the member that rejoins or is replaced, or `None` to add a new member.
    fn find_or_admit(&mut self, now: Instant, join: &JoinContext) -> Result<Option<usize>, Code> {
        let request = &join.request;
        let instance = request.group_instance_id.as_deref();
        if instance.is_none() && self.pending_members.remove(&request.member_id).is_some() {
            return Ok(None);
        }
        if !request.member_id.is_empty() {
            return self.find(&request.member_id, instance).map(Some);
        }
        if let Some(index) = self.find_instance(instance) {
            return Ok(Some(index));
        }
        if self.members.len() + self.pending_members.len() >= MAX_MEMBERS {
            return Err(Code::GROUP_MAX_SIZE_REACHED);
        }
        if join.supports_pending && instance.is_none() {
            // If the client knows its id before it waits, a retry does not add a second member.
            self.pending_members.insert(join.new_member_id.clone(), now + join.session_timeout());
            return Err(Code::MEMBER_ID_REQUIRED);
        }
        Ok(None)
    }

    /// Replaces a member's entry, and starts a rebalance unless its assignment is still valid.
    fn rejoin(&mut self, now: Instant, index: usize, join: JoinContext, reply: JoinSender) {
        let restarted = join.request.member_id.is_empty();
        let skip_assignment = restarted && index == 0 && join.can_skip_assignment;
        let old_leader = self.members[0].id.clone();
        self.protocol_type.clone_from(&join.request.protocol_type);
        let member = &mut self.members[index];
        let mut old = std::mem::replace(member, Member::new(now, join.into_profile(), Some(reply)));
        let code = if restarted { Code::FENCED_INSTANCE_ID } else { Code::REBALANCE_IN_PROGRESS };
        old.fail_requests(now, code);
        member.assignment = old.assignment.clone();
        self.changed_members.extend([old.id.clone(), member.id.clone()]);

        let keeps_generation = match self.state {
            // A restarted static member takes its old assignment.
            State::Stable if restarted => member.has_same_topics(&old.protocols, &self.protocol),
            // The leader joins again when it has seen the topics change.
            State::Stable => index != 0 && member.protocols == old.protocols,
            // The leader may already be assigning to a restarted member's old id.
            State::CompletingRebalance => !restarted && member.protocols == old.protocols,
            State::Empty | State::PreparingRebalance => false,
        };
        if keeps_generation {
            // A restarted leader must not assign again, but should go on watching the topics. One
            // that cannot be told so is given its old id as the leader's.
            let leader = if skip_assignment { member.id.clone() } else { old_leader };
            let response =
                JoinGroupResponse { skip_assignment, ..self.join_response(index, leader) };
            self.members[index].complete_join(now, response);
        } else {
            self.rebalance(now);
        }
    }

    /// Asks the members to join again, and starts the next generation once all of them have, or
    /// once only static members are missing and their time is up.
    fn rebalance(&mut self, now: Instant) {
        let Some(timeout) = self.members.iter().map(|member| member.rebalance_timeout).max() else {
            return self.enter(State::Empty);
        };
        if self.state != State::PreparingRebalance {
            self.enter(State::PreparingRebalance);
            self.deadline = Some(now + timeout);
            for member in &mut self.members {
                member.fail_sync(now, Code::REBALANCE_IN_PROGRESS);
            }
        }
        let is_late = self.is_overdue(now);
        self.delayed_until.take_if(|until| is_late || now >= *until);
        let is_ready = |it: &Member| it.join_reply.is_some() || (is_late && it.instance.is_some());
        if self.delayed_until.is_none()
            && self.members.iter().all(is_ready)
            && let Some(leader) = self.members.iter().position(|it| it.join_reply.is_some())
        {
            self.members[..=leader].rotate_right(1);
            self.start_generation(now, now + timeout);
        }
    }

    fn start_generation(&mut self, now: Instant, deadline: Instant) {
        self.enter(State::CompletingRebalance);
        self.deadline = Some(deadline);
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.select_protocol();
        for index in 0..self.members.len() {
            let response = self.join_response(index, self.members[0].id.clone());
            self.members[index].complete_join(now, response);
        }
    }

    /// Each member votes for its first choice among the protocols that all of them support.
    fn select_protocol(&self) -> String {
        let mut shared: Vec<&str> = self.members[0].protocols.iter().map(|it| &*it.name).collect();
        shared.retain(|name| self.members.iter().all(|member| member.supports(name)));
        let votes = |name: &&str| {
            self.members.iter().filter(|member| member.first_choice(&shared) == Some(name)).count()
        };
        // `max_by_key` takes the last of a tie, so reversing makes the leader's preference win.
        shared.iter().copied().rev().max_by_key(votes).unwrap_or_default().into()
    }

    fn join_response(&self, index: usize, leader: String) -> JoinGroupResponse {
        let member_id = self.members[index].id.clone();
        let to_assign = if member_id == leader { &self.members[..] } else { &[] };
        JoinGroupResponse {
            generation_id: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            members: to_assign.iter().map(|it| it.to_joined_member(&self.protocol)).collect(),
            leader,
            member_id,
            ..Default::default()
        }
    }

    fn check_sync(&mut self, now: Instant, request: &SyncGroupRequest) -> Result<usize, Code> {
        let index = self.renew_session(now, request.into())?;
        let differs = |sent: &Option<String>, own: &str| sent.as_ref().is_some_and(|s| s != own);
        if differs(&request.protocol_type, &self.protocol_type)
            || differs(&request.protocol_name, &self.protocol)
        {
            return Err(Code::INCONSISTENT_GROUP_PROTOCOL);
        }
        if request.assignments.iter().any(|given| given.assignment.len() > MAX_MEMBER_BYTES) {
            return Err(Code::INVALID_REQUEST);
        }
        self.reject_in(State::PreparingRebalance).map(|()| index)
    }

    fn assign(&mut self, assignments: &[MemberAssignment]) {
        let given: HashMap<&str, &[u8]> =
            assignments.iter().map(|given| (&*given.member_id, &*given.assignment)).collect();
        for member in &mut self.members {
            // A copy, since a slice would keep the whole request in memory.
            member.assignment = Bytes::copy_from_slice(given.get(&*member.id).unwrap_or(&&[][..]));
        }
        self.enter(State::Stable);
    }

    /// Checks that `caller` is a member of this generation, and renews its session.
    fn renew_session(&mut self, now: Instant, caller: MemberIdentity<'_>) -> Result<usize, Code> {
        let index = self.find_in_generation(caller)?;
        self.members[index].last_heartbeat = now;
        Ok(index)
    }

    fn find_in_generation(&self, caller: MemberIdentity<'_>) -> Result<usize, Code> {
        let index = self.find(caller.member_id, caller.group_instance_id.as_deref())?;
        if caller.generation_id == self.generation {
            Ok(index)
        } else {
            Err(Code::ILLEGAL_GENERATION)
        }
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
