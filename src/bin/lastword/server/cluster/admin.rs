//! Changing topics, settings and members from any node.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{ErrorKind, Properties, Store, Topic, TopicConfig, TopicId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::metadata::{NewTopic, TopicChange, TopicState, Topology, TopologyCommand};
use super::replication::Replicas;
use super::{Error, Result};

pub const DEFAULT_REPLICAS: u8 = 3;
/// How long a change waits for the stores of the nodes that are up, and for new queues' leaders.
const SPREAD_TIME: Duration = Duration::from_secs(30);

/// It is answered once the node's store matches the metadata up to this index.
#[derive(Serialize, Deserialize)]
pub struct AwaitIndex(u64);

pub struct Admin {
    replicas: Arc<Replicas>,
}

impl Admin {
    pub fn start(replicas: &Arc<Replicas>) -> Self {
        let served = Arc::clone(replicas);
        replicas.consensus.peers().serve(move |_, AwaitIndex(index)| {
            let replicas = Arc::clone(&served);
            async move {
                let reached = timeout(SPREAD_TIME, replicas.reconciled_to(index)).await;
                reached.map_err(Error::unavailable)
            }
        });
        Self { replicas: Arc::clone(replicas) }
    }

    /// Returns once the change is in the store of every node that is up. A node that is cut off
    /// stops serving instead.
    pub async fn change(&self, command: TopologyCommand) -> Result {
        self.replicas.consensus.propose(command).await?;
        self.spread().await;
        Ok(())
    }

    async fn spread(&self) {
        let (topology, peers) = (self.replicas.topology(), self.replicas.consensus.peers());
        let members = topology.members.iter().filter(|(id, it)| it.is_up || **id == peers.me());
        join_all(members.map(|(id, _)| peers.call(*id, AwaitIndex(topology.index), SPREAD_TIME)))
            .await;
    }

    /// Returns once its queues have leaders too, if a majority of their replicas is up.
    pub async fn create_topic(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
        replicas: u8,
    ) -> Result<TopicId> {
        Store::validate_topic_name(name).and_then(|()| config.validate())?;
        let host = &self.replicas.host;
        let id = TopicId(u128::from(host.random()) << 64 | u128::from(host.random()));
        let new = NewTopic { name: name.into(), id, config, properties, replicas, adopted: None };
        self.replicas.consensus.propose(TopologyCommand::CreateTopic(Box::new(new))).await?;
        self.await_leaders(id).await;
        Ok(id)
    }

    /// As [`Self::create_topic`], it waits for the leaders of any new queues.
    pub async fn change_topic(&self, id: TopicId, change: TopicChange) -> Result {
        self.replicas.consensus.propose(TopologyCommand::ChangeTopic(id, Box::new(change))).await?;
        self.await_leaders(id).await;
        Ok(())
    }

    /// Splits one queue or merges two, and returns the children. Queues on different nodes are
    /// moved together first, which takes as long as the copy.
    pub async fn reshape(&self, topic: &Topic, parents: &[u32]) -> Result<Vec<u32>> {
        self.replicas.sync().await?;
        topic.validate_reshape(parents)?;
        let (id, begin) = (topic.id(), TopicChange::BeginReshape(parents.into()));
        self.replicas.consensus.propose(TopologyCommand::ChangeTopic(id, Box::new(begin))).await?;
        let is_over = |_: &_, state: &TopicState| !state.reshaping.contains_key(&parents[0]);
        while !self.wait_for(id, Duration::from_secs(1), is_over).await {
            self.replicas.check_quorum().map_err(Error::in_doubt)?;
        }
        let state = self.replicas.state_of(topic)?;
        let made = state.reshapes.iter().rfind(|it| it.parents.iter().any(|it| it.0 == parents[0]));
        let text =
            "a transaction is open in the queue, or a node that it needs is down; try again later";
        let children = made.ok_or_else(|| state.error(ErrorKind::InUse, text))?.children.clone();
        self.await_leaders(id).await;
        Ok(children)
    }

    async fn await_leaders(&self, id: TopicId) {
        let has_leaders = |topology: &Topology, topic: &TopicState| {
            let mut unled = topic.queues.values().filter(|queue| queue.leader.is_none());
            unled.all(|it| {
                2 * it.voters.iter().filter(|it| topology.is_up(**it)).count() <= it.voters.len()
            })
        };
        self.wait_for(id, SPREAD_TIME, has_leaders).await;
        self.spread().await;
    }

    /// Whether a topic has come to meet a condition in time, or was deleted.
    async fn wait_for(
        &self,
        id: TopicId,
        limit: Duration,
        is_met: impl Fn(&Topology, &TopicState) -> bool,
    ) -> bool {
        let mut state = self.replicas.consensus.state();
        let met = state.wait_for(|state| {
            state.topology.topic_with_id(id).ok().is_none_or(|it| is_met(&state.topology, it))
        });
        timeout(limit, met).await.is_ok()
    }
}
