//! One member of a group under the consumer protocol, on its way to its target.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lastword::{GroupOffset, HostedMember, TopicId};

use super::heartbeat::{AWAY_EPOCH, JOIN_EPOCH};
use super::{Assignor, Heartbeat, Partition, Subscription};
use crate::server::kafka::coordinator::classic::Profile;
use crate::server::kafka::coordinator::group::{Client, MEMBER_FOOTPRINT};
use crate::server::kafka::protocol::{codec::Uuid, *};

/// The values of `member_type`.
const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;

pub(super) struct Member {
    pub client: Client,
    /// The `group.instance.id` of a static member, which keeps its target across restarts.
    pub instance: Option<String>,
    pub rack: Option<String>,
    pub assignor: Option<Assignor>,
    pub subscription: Subscription,
    /// Whether another member has seen the topics change since this one's last heartbeat.
    pub has_stale_topics: bool,
    pub epoch: i32,
    /// The epoch that its client last sent. It sends that again if the response was lost.
    pub sent_epoch: i32,
    pub target: BTreeSet<Partition>,
    /// What it was last told to read, each with the epoch in which it was given.
    pub assigned: BTreeMap<Partition, i32>,
    /// What it was told to give up, and may still be reading.
    pub revoking: BTreeMap<Partition, i32>,
    /// Whether its client has reported just what is assigned. Until then each response repeats that.
    pub has_acknowledged: bool,
    pub rebalance_timeout: Duration,
    pub revocation_deadline: Instant,
    pub session_deadline: Instant,
    pub footprint: usize,
    /// Only for a member that speaks the classic protocol.
    pub classic: Option<Arc<Profile>>,
    /// By when such a member must join again, once it has been asked to.
    pub rejoin_deadline: Option<Instant>,
}

impl Member {
    pub fn new(now: Instant, client: Client) -> Self {
        Self {
            client,
            instance: None,
            rack: None,
            assignor: None,
            subscription: Subscription::default(),
            has_stale_topics: false,
            epoch: JOIN_EPOCH,
            sent_epoch: JOIN_EPOCH,
            target: BTreeSet::new(),
            assigned: BTreeMap::new(),
            revoking: BTreeMap::new(),
            has_acknowledged: false,
            rebalance_timeout: Duration::ZERO,
            revocation_deadline: now,
            session_deadline: now,
            footprint: 0,
            classic: None,
            rejoin_deadline: None,
        }
    }

    /// The estimated bytes of a member after this heartbeat, without its partitions.
    pub fn footprint_after(
        before: Option<&Self>,
        heartbeat: &Heartbeat,
        subscription: &Subscription,
    ) -> usize {
        let instance = heartbeat.instance.as_ref().or(before.and_then(|it| it.instance.as_ref()));
        let rack = heartbeat.rack.as_ref().or(before.and_then(|it| it.rack.as_ref()));
        // The store has the id twice.
        let texts = [instance, rack].into_iter().flatten().chain([&heartbeat.member_id; 3]);
        let base = heartbeat.classic.as_ref().map_or(MEMBER_FOOTPRINT, |it| it.footprint);
        base + texts.map(String::len).sum::<usize>() + subscription.footprint()
    }

    /// Takes in what a heartbeat says, and keeps the member until `session_deadline`.
    pub fn update(
        &mut self,
        heartbeat: &Heartbeat,
        subscription: Subscription,
        session_deadline: Instant,
    ) {
        self.footprint = Self::footprint_after(Some(self), heartbeat, &subscription);
        self.instance = heartbeat.instance.clone().or(self.instance.take());
        self.rack = heartbeat.rack.clone().or(self.rack.take());
        self.assignor = heartbeat.assignor.or(self.assignor);
        self.rebalance_timeout = heartbeat.rebalance_timeout.unwrap_or(self.rebalance_timeout);
        (self.subscription, self.has_stale_topics) = (subscription, false);
        (self.sent_epoch, self.session_deadline) = (heartbeat.epoch, session_deadline);
        (self.classic, self.rejoin_deadline) = (heartbeat.classic.clone(), None);
    }

    /// Gives it the partitions that it has from a classic group, and those that it is giving up.
    pub fn adopt(
        &mut self,
        now: Instant,
        epoch: i32,
        assigned: BTreeSet<Partition>,
        revoking: BTreeSet<Partition>,
    ) {
        let since = |partitions: &BTreeSet<_>| partitions.iter().map(|it| (*it, epoch)).collect();
        (self.assigned, self.revoking) = (since(&assigned), since(&revoking));
        (self.epoch, self.target) = (epoch, assigned);
        self.revocation_deadline = now + self.rebalance_timeout;
    }

    /// Whether a classic member has a step to take towards `epoch`, which it can only by joining.
    pub fn ask_to_rejoin(&mut self, now: Instant, epoch: i32, owned: &BTreeSet<Partition>) -> bool {
        let is_free = |it: &Partition| !owned.contains(it) && self.subscription.includes(*it);
        let has_step = self.epoch != epoch
            || self.has_stale_topics
            || !self.revoking.is_empty()
            || self.target.iter().any(is_free);
        if has_step {
            self.rejoin_deadline.get_or_insert(now + self.rebalance_timeout);
        }
        self.rejoin_deadline.is_some()
    }

    /// Whether it is a static member whose client has left, and may yet come back.
    pub fn is_away(&self) -> bool {
        self.epoch == AWAY_EPOCH
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        now >= self.session_deadline
            || self.rejoin_deadline.is_some_and(|deadline| now >= deadline)
            || (!self.revoking.is_empty() && now >= self.revocation_deadline)
    }

    pub fn has_reached(&self, epoch: i32) -> bool {
        self.epoch == epoch && self.revoking.is_empty() && self.assigned.len() == self.target.len()
    }

    pub fn revoking_count(&self) -> usize {
        self.revoking.len()
    }

    /// A client that has missed a response may go on, if it has nothing that is no longer its own.
    pub fn check_epoch(&self, heartbeat: &Heartbeat) -> ApiResult {
        let is_own = |owned: &BTreeSet<_>| owned.iter().all(|it| self.given_in(it).is_some());
        let is_retry = heartbeat.epoch == self.sent_epoch && !self.is_away();
        if heartbeat.epoch == self.epoch
            || (is_retry && heartbeat.owned.as_ref().is_some_and(is_own))
        {
            return Ok(());
        }
        let text =
            format_args!("its epoch is {}; give up all partitions and join again", self.epoch);
        Err(Code::FENCED_MEMBER_EPOCH.error(text))
    }

    fn given_in(&self, partition: &Partition) -> Option<i32> {
        self.assigned.get(partition).or(self.revoking.get(partition)).copied()
    }

    /// Whether it has had each of these partitions ever since `epoch`.
    pub fn has_kept(&self, epoch: i32, offsets: &[GroupOffset]) -> bool {
        let ids = self.subscription.ids_by_name();
        let given_in = |it: &GroupOffset| self.given_in(&(*ids.get(&it.topic)?, it.queue));
        epoch < self.epoch && offsets.iter().all(|it| given_in(it).is_some_and(|at| at <= epoch))
    }

    /// Frees its partitions, for a client that is known or presumed to have stopped reading them.
    pub fn release(&mut self, owned: &mut BTreeSet<Partition>) {
        let (assigned, revoking) =
            (std::mem::take(&mut self.assigned), std::mem::take(&mut self.revoking));
        assigned.keys().chain(revoking.keys()).for_each(|it| _ = owned.remove(it));
    }

    /// Takes the next step towards its target, which is that of `epoch`. It first gives up what it
    /// is to lose, and only then enters that epoch, and takes what no other member has `owned`.
    /// Returns whether its partitions have changed.
    pub fn reconcile(
        &mut self,
        now: Instant,
        epoch: i32,
        reported: Option<&BTreeSet<Partition>>,
        owned: &mut BTreeSet<Partition>,
    ) -> bool {
        let mut has_changed = false;
        self.assigned.retain(|partition, given_in| {
            let stays = self.target.contains(partition) && self.subscription.includes(*partition);
            if !stays {
                self.revoking.insert(*partition, *given_in);
                (self.revocation_deadline, has_changed) = (now + self.rebalance_timeout, true);
            }
            stays
        });
        if !self.revoking.keys().any(|it| reported.is_none_or(|reported| reported.contains(it))) {
            has_changed |= self.enter(epoch, owned);
        }
        let is_assigned = |reported: &BTreeSet<_>| reported.iter().eq(self.assigned.keys());
        self.has_acknowledged = reported.map_or(self.has_acknowledged && !has_changed, is_assigned);
        has_changed
    }

    fn enter(&mut self, epoch: i32, owned: &mut BTreeSet<Partition>) -> bool {
        let mut has_changed = false;
        for partition in std::mem::take(&mut self.revoking).keys() {
            has_changed |= owned.remove(partition);
        }
        self.epoch = epoch;
        for partition in &self.target {
            if self.subscription.includes(*partition) && owned.insert(*partition) {
                self.assigned.insert(*partition, epoch);
                has_changed = true;
            }
        }
        has_changed
    }

    pub fn assignment(&self) -> HeartbeatAssignment {
        let topic =
            |(id, partitions): (TopicId, _)| PartitionsById { topic_id: Uuid(id.0), partitions };
        HeartbeatAssignment {
            topic_partitions: by_topic(self.assigned.keys()).map(topic).collect(),
        }
    }

    pub fn assignment_by_name(&self) -> Vec<ByTopic<i32>> {
        let name = |id| Some(self.subscription.topics.get(&id)?.name.clone());
        let topics = by_topic(self.assigned.keys());
        topics
            .filter_map(|(id, partitions)| Some(ByTopic { name: name(id)?, partitions }))
            .collect()
    }

    pub fn registration(&self, id: &str) -> HostedMember {
        let mut member = self.client.registration(id);
        let mut owned =
            BTreeMap::from_iter(by_topic(self.assigned.keys().chain(self.revoking.keys())));
        for topic in self.subscription.topics.values() {
            let queues = owned.remove(&topic.id).into_iter().flatten().map(i32::cast_unsigned);
            member.topics.insert(topic.name.clone(), queues.collect());
        }
        member
    }

    /// It names only the topics that are `visible`. A pattern may spell out what it matches.
    pub fn describe(&self, id: &str, visible: &impl Fn(&str) -> bool) -> DescribedConsumer {
        let Subscription { names, topics, .. } = &self.subscription;
        let named = |(id, partitions): (TopicId, _)| {
            let topic_name = topics.get(&id).filter(|it| visible(&it.name))?.name.clone();
            Some(NamedPartitions { topic_id: Uuid(id.0), topic_name, partitions })
        };
        let describe = |partitions: &mut dyn Iterator<Item = &Partition>| DescribedAssignment {
            topic_partitions: by_topic(partitions).filter_map(named).collect(),
        };
        let pattern = self.subscription.pattern_text();
        let pattern = pattern.filter(|_| topics.values().all(|it| visible(&it.name)));
        DescribedConsumer {
            member_id: id.into(),
            instance_id: self.instance.clone(),
            rack_id: self.rack.clone(),
            member_epoch: self.epoch,
            client_id: self.client.id.clone(),
            client_host: self.client.host(),
            subscribed_topic_names: names.iter().filter(|it| visible(it)).cloned().collect(),
            subscribed_topic_regex: pattern.map(String::from),
            assignment: describe(&mut self.assigned.keys()),
            target_assignment: describe(&mut self.target.iter()),
            member_type: if self.classic.is_some() { CLASSIC_MEMBER } else { CONSUMER_MEMBER },
        }
    }
}

/// In order of topic and number.
fn by_topic<'a>(
    partitions: impl Iterator<Item = &'a Partition>,
) -> impl Iterator<Item = (TopicId, Vec<i32>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for (topic, queue) in partitions {
        topics.entry(*topic).or_default().push(queue.cast_signed());
    }
    topics.values_mut().for_each(|queues| queues.sort_unstable());
    topics.into_iter()
}
