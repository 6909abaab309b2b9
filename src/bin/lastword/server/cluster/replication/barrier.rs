//! Read barriers: Raft's ReadIndex, for many queues and many reads at once.
//!
//! The leader names its committed end, and a majority confirms that it has not fenced that epoch. So
//! no later leader can have acknowledged anything before the read began. A follower that asks is
//! itself one of that majority, so with three replicas its round is one call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lastword::Isolation;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::super::metadata::QueueState;
use super::super::{Error, MemberId, QueueEpoch, QueueId, Result};
use super::{Leadership, LocalReplica, Replicas, markers};

const ROUND_TIME: Duration = Duration::from_secs(1);
/// A follower that takes longer to reach the leader's end leaves its reads to the leader.
const CATCH_UP_TIME: Duration = Duration::from_secs(1);

/// Asks a leader for the end that a read must see in each queue. The sender has fenced none of them.
#[derive(Serialize, Deserialize)]
pub struct ReadIndex(Vec<QueueEpoch>);

/// Asks a replica which of these epochs it has not fenced.
#[derive(Serialize, Deserialize)]
pub struct Confirm(pub(super) Vec<QueueEpoch>);

type Waiter = (QueueId, oneshot::Sender<u64>);

pub struct ReadBarriers {
    replicas: Arc<Replicas>,
    /// For each leader with a round under way, the reads that wait for the next.
    waiting: Mutex<BTreeMap<MemberId, Vec<Waiter>>>,
}

impl ReadBarriers {
    pub fn start(replicas: &Arc<Replicas>) -> Arc<Self> {
        let (peers, for_index, for_confirm) =
            (replicas.consensus.peers(), Arc::clone(replicas), Arc::clone(replicas));
        peers.serve(move |from, ReadIndex(queues)| {
            let replicas = Arc::clone(&for_index);
            async move { Ok(read_indexes(&replicas, from, &queues).await) }
        });
        peers.serve(move |_, Confirm(queues)| {
            let is_open = |at: &QueueEpoch| {
                for_confirm.get(at.queue).is_some_and(|replica| replica.at().epoch <= at.epoch)
            };
            std::future::ready(Ok(queues.iter().map(is_open).collect()))
        });
        Arc::new(Self { replicas: Arc::clone(replicas), waiting: Mutex::default() })
    }

    /// Returns this node's replica once it, with its ancestors, shows every write that was
    /// acknowledged before the call. After [`Error::Moved`], route the read afresh.
    ///
    /// A sealed queue passes too, so a read by key must check that `queue` is not
    /// [sealed](QueueState::sealed): its children have the key now.
    pub async fn pass(self: &Arc<Self>, queue: &QueueState) -> Result<Arc<LocalReplica>> {
        self.replicas.check_quorum()?;
        let replica = self.replicas.get(queue.id).filter(|it| it.is_current());
        let (replica, leader) = replica.zip(queue.leader).ok_or(Error::Moved)?;
        let end = self.join_round(leader, queue.id).await.map_err(|_| Error::Moved)?;
        if replica.queue.offsets().map_err(|_| Error::Moved)?.end < end {
            let arrival = replica.queue.arrival_for(end - 1, Isolation::Uncommitted);
            if !timeout(CATCH_UP_TIME, arrival).await.is_ok_and(|it| it.is_ok_and(|it| it >= end)) {
                replica.set_current(false);
                return Err(Error::Moved);
            }
        }
        // The epoch changes when a queue is sealed.
        (replica.is_current() && replica.at() == queue.current())
            .then_some(replica)
            .ok_or(Error::Moved)
    }

    /// For an answer that rests on what a leader has written, such as a failed condition. Returns
    /// once that is committed, and was the latest at some moment during the request.
    pub async fn confirm(self: &Arc<Self>, leadership: &Leadership) -> Result {
        leadership.committed(leadership.written()).await.map_err(Error::repeatable)?;
        self.join_round(self.replicas.me, leadership.at.queue).await.map_err(|_| Error::Moved)?;
        leadership.read_index().map(drop)
    }

    fn join_round(self: &Arc<Self>, leader: MemberId, queue: QueueId) -> oneshot::Receiver<u64> {
        let (mut waiting, (sender, receiver)) = (self.waiting.lock(), oneshot::channel());
        let begin = || {
            self.replicas.host.spawn(Arc::clone(self).run_rounds(leader));
            Vec::new()
        };
        waiting.entry(leader).or_insert_with(begin).push((queue, sender));
        receiver
    }

    async fn run_rounds(self: Arc<Self>, leader: MemberId) {
        while let Some(waiters) = self.take_waiters(leader) {
            let ids = BTreeSet::from_iter(waiters.iter().map(|(queue, _)| *queue));
            let queues =
                Vec::from_iter(ids.iter().filter_map(|it| Some(self.replicas.get(*it)?.at())));
            let peers = self.replicas.consensus.peers();
            let ends = peers.call(leader, ReadIndex(queues.clone()), 2 * ROUND_TIME).await;
            let ends =
                BTreeMap::from_iter(queues.iter().map(|it| it.queue).zip(ends.unwrap_or_default()));
            for (queue, waiter) in waiters {
                if let Some(Some(end)) = ends.get(&queue) {
                    _ = waiter.send(*end);
                }
            }
        }
    }

    fn take_waiters(&self, leader: MemberId) -> Option<Vec<Waiter>> {
        let mut waiting = self.waiting.lock();
        let waiters = waiting.get_mut(&leader).map(std::mem::take).filter(|it| !it.is_empty());
        if waiters.is_none() {
            waiting.remove(&leader);
        }
        waiters
    }
}

/// One queue in a leader's round.
struct Round {
    leadership: Arc<Leadership>,
    end: u64,
    confirmed: Vec<MemberId>,
}

impl Round {
    fn is_confirmed(&self) -> bool {
        self.leadership.state().config.is_quorum(|member| self.confirmed.contains(&member))
    }
}

async fn read_indexes(
    replicas: &Replicas,
    from: MemberId,
    queues: &[QueueEpoch],
) -> Vec<Option<u64>> {
    let undecided = markers::before_reads(replicas, queues).await;
    let begin = |at: &QueueEpoch| {
        let leadership = replicas.leadership(at.queue).ok().filter(|it| it.at == *at)?;
        let end = leadership.read_index().ok().filter(|_| !undecided.contains(&at.queue))?;
        leadership.hurry(from, end);
        Some(Round { leadership, end, confirmed: vec![replicas.me, from] })
    };
    let mut rounds = Vec::from_iter(queues.iter().map(begin));
    let mut questions = BTreeMap::<_, Vec<_>>::new();
    for (index, round) in rounds.iter().enumerate() {
        let Some(round) = round.as_ref().filter(|it| !it.is_confirmed()) else { continue };
        let state = round.leadership.state();
        let others = state.config.replicas.keys().filter(|it| !round.confirmed.contains(it));
        others.for_each(|member| questions.entry(*member).or_default().push(index));
    }
    let ask = async |(member, indexes): (MemberId, Vec<usize>)| {
        let request = Confirm(indexes.iter().map(|index| queues[*index]).collect());
        let answers = replicas.consensus.peers().call(member, request, ROUND_TIME).await;
        (member, indexes.into_iter().zip(answers.unwrap_or_default()))
    };
    let mut calls = FuturesUnordered::from_iter(questions.into_iter().map(ask));
    while let Some((member, answers)) = calls.next().await {
        for (index, _) in answers.filter(|(_, is_open)| *is_open) {
            rounds[index].iter_mut().for_each(|round| round.confirmed.push(member));
        }
        if rounds.iter().flatten().all(Round::is_confirmed) {
            break;
        }
    }
    rounds
        .iter()
        .map(|round| round.as_ref().filter(|it| it.is_confirmed()).map(|it| it.end))
        .collect()
}
