//! Which member reads which queues, and what to do when it fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lastword::{ErrorKind, Topic};

use super::super::metadata::{QueueState, TopicState, Topology};
use super::super::replication::{Replicas, Retries};
use super::super::{Error, MemberId, Result};
use super::Consistency;
use super::held::{Share, SharedQueue, holds, readable};

/// How often a read may fail and go on, while some part of it gets nowhere.
const MAX_RECOVERIES: u32 = 8;

/// The queues of a topic that a read covers.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    Topic,
    Queues(&'a [u32]),
    /// The open queue that owns the key, under key routing.
    Key(&'a [u8]),
}

/// Why an attempt has failed, and where, if a member was asked.
pub(super) struct Failure {
    member: Option<MemberId>,
    error: Error,
}

impl Failure {
    pub(super) fn at(member: MemberId, error: Error) -> Self {
        Self { member: Some(member), error: error.repeatable() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { member: None, error }
    }
}

pub(super) struct Plan {
    /// What the shares were made from.
    pub state: Arc<TopicState>,
    /// There is at least one, even for a topic that has no queue.
    pub shares: BTreeMap<MemberId, Share>,
}

/// The attempts at one read, since it last got anywhere.
pub(super) struct Route<'a> {
    replicas: &'a Replicas,
    topic: &'a Topic,
    asked: Consistency,
    consistency: Consistency,
    retries: Retries<'a>,
    /// A member is asked again only after the others have failed as often.
    failures: BTreeMap<MemberId, u32>,
    /// Whether it has failed since it last got a page.
    has_failed: bool,
    recoveries: u32,
    /// Those that have compacted away what the read needs. Each replica compacts on its own.
    compacted: BTreeSet<MemberId>,
    /// What the client is told if no replica can answer.
    damage: Option<Error>,
}

impl<'a> Route<'a> {
    pub(super) fn new(replicas: &'a Replicas, topic: &'a Topic, consistency: Consistency) -> Self {
        let (failures, has_failed, recoveries, compacted, damage) = Default::default();
        let (asked, retries) = (consistency, replicas.retries());
        Self {
            replicas,
            topic,
            asked,
            consistency,
            retries,
            failures,
            has_failed,
            recoveries,
            compacted,
            damage,
        }
    }

    /// Forgets the failures so far, since every part of the read has got further.
    pub(super) fn reset(&mut self) {
        *self = Self::new(self.replicas, self.topic, self.asked);
    }

    /// Gives it time for further attempts, since a part has got further. Another may still fail
    /// in each attempt, and that must come to an end.
    pub(super) fn extend(&mut self) {
        if self.has_failed && self.recoveries < MAX_RECOVERIES {
            (self.has_failed, self.recoveries) = (false, self.recoveries + 1);
            self.retries = self.replicas.retries();
        }
    }

    pub(super) fn topic(&self) -> &'a Topic {
        self.topic
    }

    pub(super) fn consistency(&self) -> Consistency {
        self.consistency
    }

    /// Gives each family to one member.
    pub(super) fn plan(&self, scope: Scope<'_>) -> Result<Plan> {
        let (topology, state) = (self.replicas.topology(), self.replicas.state_of(self.topic)?);
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for number in self.numbers(&state, scope)? {
            let queue = state.queue(number)?;
            families.entry(queue.family).or_default().push((number, queue));
        }
        let (topic, consistency, mut shares) = (state.id, self.consistency, BTreeMap::new());
        let empty = || Share { topic, queues: Vec::new(), consistency };
        for family in families.values() {
            let share = shares.entry(self.reader(&topology, family)?).or_insert_with(empty);
            share.queues.extend(family.iter().map(|&(number, it)| SharedQueue {
                id: it.id,
                number,
                is_sealed: it.sealed.is_some(),
            }));
        }
        if shares.is_empty() {
            shares.insert(self.replicas.me, empty());
        }
        Ok(Plan { state, shares })
    }

    fn numbers(&self, state: &TopicState, scope: Scope<'_>) -> Result<Vec<u32>> {
        Ok(match scope {
            Scope::Topic => state.queues.keys().copied().collect(),
            Scope::Queues(numbers) => numbers.to_vec(),
            Scope::Key(key) => {
                // The store's layout lags the metadata while it repeats a split or merge.
                let owner = self.topic.queue_for(key)?.number();
                let is_open = state.queues.get(&owner).is_some_and(|it| it.sealed.is_none());
                is_open.then(|| vec![owner]).ok_or(Error::Moved)?
            }
        })
    }

    /// This node if it can, else the leader, else another replica.
    fn reader(&self, topology: &Topology, family: &[(u32, &QueueState)]) -> Result<MemberId> {
        let (me, queues) = (self.replicas.me, || family.iter().map(|(_, queue)| *queue));
        let newest = queues().next_back().ok_or(Error::Moved)?;
        let is_here = queues().all(|it| readable(self.replicas, it, self.consistency).is_some());
        let has_all = |member| queues().all(|it| holds(it, member));
        let others = newest.leader.into_iter().chain(newest.replicas.keys().copied());
        let others = others.filter(|it| *it != me && topology.is_up(*it) && has_all(*it));
        let all = is_here.then_some(me).into_iter().chain(others);
        all.min_by_key(|member| self.failures.get(member).unwrap_or(&0)).ok_or(Error::Moved)
    }

    /// Returns when the read should be tried again, or else with the error for the client.
    pub(super) async fn retry(&mut self, Failure { member, error }: Failure) -> Result {
        // A split or a new leader is no reason to leave a member.
        let is_blameless = matches!(error, Error::Moved) && !self.has_failed;
        let cause = match member {
            Some(member) => self.cause_to_retry(member, error)?,
            None => error,
        };
        self.has_failed = true;
        if let Some(member) = member {
            let failures = self.failures.entry(member).or_default();
            *failures += u32::from(!is_blameless);
            // Waiting takes a majority, so a stale read first asks each replica.
            if self.consistency == Consistency::Stale && *failures <= 1 {
                return Ok(());
            }
        }
        self.retries.wait(cause).await.map_err(|error| self.damage.take().unwrap_or(error))
    }

    /// Fails if every replica would say the same.
    fn cause_to_retry(&mut self, member: MemberId, error: Error) -> Result<Error> {
        use ErrorKind::*;
        let Some(kind) = error.kind() else { return Ok(error) };
        let cause = Error::unavailable(format_args!("{member}: {error}"));
        match kind {
            // The reader may have come from a replica that is ahead of this one.
            PositionLost | BeyondEnd if self.consistency == Consistency::Stale => {
                self.consistency = Consistency::Linearizable;
            }
            PositionLost | HistoryLost if self.compacted.insert(member) => {}
            Damaged => self.damage = Some(error),
            Closed | Interrupted | Io | QueueFailed | Stale => {}
            _ => return Err(error),
        }
        Ok(cause)
    }
}
