//! Statistics and counters, each queue's from a member that holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{QueueCounters, QueueStats, Topic, TopicId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::super::metadata::{QueueState, TopicState};
use super::super::peer::Rpc;
use super::super::replication::Replicas;
use super::super::{JobLength, MemberId, QueueId};
use super::held::holds;
use super::{Consistency, Reads};

/// What the library says of one queue.
pub trait Figures: Serialize + DeserializeOwned + Send + 'static {
    /// How long a member may take.
    const TIME: Duration;

    fn of(topic: &Topic) -> lastword::Result<Vec<Self>>;

    /// The queue's number and its end.
    fn place(&self) -> (u32, u64);
}

impl Figures for QueueCounters {
    const TIME: Duration = Duration::from_secs(2);

    fn of(topic: &Topic) -> lastword::Result<Vec<Self>> {
        topic.counters()
    }

    fn place(&self) -> (u32, u64) {
        (self.queue, self.end)
    }
}

impl Figures for QueueStats {
    const TIME: Duration = Duration::from_secs(300);

    fn of(topic: &Topic) -> lastword::Result<Vec<Self>> {
        topic.stats()
    }

    fn place(&self) -> (u32, u64) {
        (self.queue, self.end)
    }
}

/// Asks a member for the figures of the queues that it holds of these topics.
#[derive(Serialize, Deserialize)]
pub struct Measure<F>(BTreeSet<TopicId>, PhantomData<F>);

pub type Measured<F> = Vec<(QueueId, F)>;

pub(super) fn serve(replicas: &Arc<Replicas>) {
    serve_kind::<QueueCounters>(replicas);
    serve_kind::<QueueStats>(replicas);
}

fn serve_kind<F: Figures>(replicas: &Arc<Replicas>)
where
    Measure<F>: Rpc<Reply = Measured<F>>,
{
    let served = Arc::clone(replicas);
    replicas.consensus.peers().serve(move |_, Measure::<F>(topics, _)| {
        let (replicas, host) = (Arc::clone(&served), served.host.clone());
        async move { Ok(host.blocking(JobLength::ForClient, move || measure(&replicas, &topics)).await) }
    });
}

fn measure<F: Figures>(replicas: &Replicas, topics: &BTreeSet<TopicId>) -> Measured<F> {
    let (topology, mut all) = (replicas.topology(), Vec::new());
    for state in topology.topics.values().filter(|it| topics.contains(&it.id)) {
        let queues = state.queues.iter().filter(|(_, queue)| holds(queue, replicas.me));
        let held = queues.filter_map(|(number, queue)| Some((*number, replicas.get(queue.id)?)));
        let held = BTreeMap::from_iter(held);
        let figures = held.values().next().and_then(|any| F::of(any.queue.topic()).ok());
        all.extend(figures.into_iter().flatten().filter_map(|figures| {
            let replica = held.get(&figures.place().0).filter(|it| !it.is_dropped())?;
            Some((replica.id, figures))
        }));
    }
    all
}

pub(super) async fn gather<F: Figures>(
    reads: &Reads,
    topics: BTreeSet<TopicId>,
    consistency: Consistency,
) -> BTreeMap<TopicId, BTreeMap<u32, Option<F>>>
where
    Measure<F>: Rpc<Reply = Measured<F>>,
{
    let (topology, me) = (reads.replicas.topology(), reads.replicas.me);
    let states = Vec::from_iter(topology.topics.values().filter(|it| topics.contains(&it.id)));
    let is_own = |queue: &QueueState| consistency == Consistency::Stale && holds(queue, me);
    let mut members = BTreeSet::from([me]);
    for queue in states.iter().flat_map(|it| it.queues.values()).filter(|it| !is_own(it)) {
        members.extend(queue.replicas.keys().filter(|member| topology.is_up(**member)));
    }
    let peers = reads.replicas.consensus.peers();
    let ask = |member: &_| peers.call(*member, Measure(topics.clone(), PhantomData), F::TIME);
    let answers = join_all(Vec::from_iter(members.iter().map(ask))).await;
    let mut offers = BTreeMap::<_, Vec<_>>::new();
    for (member, answer) in members.into_iter().zip(answers) {
        for (queue, figures) in answer.into_iter().flatten() {
            offers.entry(queue).or_default().push((member, figures));
        }
    }
    let mut best = |queue: &QueueState| {
        let rank = |(member, figures): &(MemberId, F)| {
            (*member == me && is_own(queue), queue.leader == Some(*member), figures.place().1)
        };
        Some(offers.remove(&queue.id)?.into_iter().max_by_key(rank)?.1)
    };
    let of_topic = |state: &Arc<TopicState>| {
        (state.id, state.queues.iter().map(|(number, it)| (*number, best(it))).collect())
    };
    states.into_iter().map(of_topic).collect()
}
