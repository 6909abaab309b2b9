//! Elects a leader for each queue that has none.
//!
//! Raft has already raised the queue's epoch. A majority of its replicas now say how their logs end,
//! and by doing so take nothing more from earlier leaders. Every committed message is in one of those
//! logs, and so in the greatest.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::EpochEnd;
use tokio::time::{Instant, timeout};

use super::super::metadata::{Load, QueueChange, QueueState, Topology};
use super::super::replication::{Replicas, Survey};
use super::super::{MemberId, QueueEpoch};
use super::Heartbeats;

const SURVEY_TIME: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// How long an election that could be decided waits for its successor, if that is up.
const SUCCESSOR_TIME: Duration = Duration::from_millis(500);

/// How the logs of a queue's replicas end.
type Ends = BTreeMap<MemberId, EpochEnd>;

pub(super) async fn run(replicas: &Replicas, heartbeats: &Heartbeats) {
    let (mut state, mut waiting_since) = (replicas.consensus.state(), BTreeMap::new());
    loop {
        let topology = replicas.topology();
        let surveyed = survey(replicas, heartbeats, &topology).await;
        let (mut load, mut changes, mut waiting) =
            (Load::of(&topology), Vec::new(), BTreeMap::new());
        for topic in topology.topics.values() {
            load.choose(topic.queues.values());
            for queue in topic.queues.values() {
                let Some(ends) = surveyed.get(&queue.current()) else { continue };
                let Some(leader) = choose(&topology, &load, queue, ends) else { continue };
                let since =
                    waiting_since.get(&queue.current()).copied().unwrap_or_else(Instant::now);
                let is_late = |it| topology.is_up(it) && !ends.contains_key(&it);
                if queue.successor.is_some_and(is_late) && since.elapsed() < SUCCESSOR_TIME {
                    waiting.insert(queue.current(), since);
                } else {
                    load.move_leader(queue.successor, leader);
                    changes.push((queue.current(), QueueChange::Elect(leader)));
                }
            }
        }
        waiting_since = waiting;
        replicas.propose(changes).await;
        let changed = async { _ = state.wait_for(|it| it.topology.index != topology.index).await };
        match topology.queues().any(|(_, _, queue)| queue.leader.is_none()) {
            true => _ = timeout(RETRY_INTERVAL, changed).await,
            false => changed.await,
        }
    }
}

async fn survey(
    replicas: &Replicas,
    heartbeats: &Heartbeats,
    topology: &Topology,
) -> BTreeMap<QueueEpoch, Ends> {
    let alive =
        Vec::from_iter(topology.members.keys().copied().filter(|it| heartbeats.is_alive(*it)));
    let mut questions = BTreeMap::<_, Vec<_>>::new();
    for (_, _, queue) in topology.queues() {
        if queue.leader.is_none() && queue.meets_every_quorum(|member| alive.contains(&member)) {
            let asked = alive.iter().filter(|member| queue.is_sound(**member));
            asked.for_each(|member| questions.entry(*member).or_default().push(queue.current()));
        }
    }
    let ask = async |(member, queues): (MemberId, Vec<QueueEpoch>)| {
        let request = Survey { index: topology.index, queues: queues.clone() };
        let ends = replicas.consensus.peers().call(member, request, SURVEY_TIME).await;
        (member, queues.into_iter().zip(ends.unwrap_or_default()))
    };
    let mut surveyed = BTreeMap::<_, Ends>::new();
    for (member, answers) in join_all(questions.into_iter().map(ask)).await {
        for (at, end) in answers {
            surveyed.entry(at).or_default().extend(end.map(|end| (member, end)));
        }
    }
    surveyed
}

/// Any replica will do whose log is at least that of one in every majority.
fn choose(topology: &Topology, load: &Load, queue: &QueueState, ends: &Ends) -> Option<MemberId> {
    let is_fit = |member: &MemberId| {
        queue.voter_sets().any(|voters| voters.contains(member))
            && queue.meets_every_quorum(|other| {
                ends.get(&other).is_some_and(|end| *end <= ends[member])
            })
    };
    ends.keys().copied().filter(is_fit).min_by_key(|member| {
        let is_staying = queue.final_voters().contains(member);
        let leaders = load.leaders.get(member).copied().unwrap_or((usize::MAX, 0));
        let is_unfit = (!topology.is_up(*member), topology.is_full(*member));
        (is_unfit, queue.successor != Some(*member), !is_staying, leaders)
    })
}
