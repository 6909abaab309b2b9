//! A cluster's nodes and replicas, and adding and removing nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Error, Guard, Resource, Result};
use crate::model::{ClusterStatus, NodeStatus, QueueStatus, ReplicaState, ReplicaStatus};
use crate::model::{Operation::Describe, check_peer_address};
use crate::server::cluster::metadata::{Member, QueueState, TopicState, Topology, TopologyCommand};
use crate::server::cluster::status::{Progress, QueueProgress};
use crate::server::cluster::{ClusterId, MemberId, Node, NodeId, controller};

#[derive(Clone, Debug)]
pub struct Cluster(pub(super) Guard);

/// What any client may know, so that it can find the nodes.
pub struct ClusterLayout {
    pub id: ClusterId,
    pub me: NodeId,
    pub controller: Option<NodeId>,
    pub members: Vec<(NodeId, Member)>,
}

impl Cluster {
    /// `None` on a single node. It does not block.
    pub fn layout(&self) -> Option<ClusterLayout> {
        self.0.cluster().map(|node| layout(node, &node.replicas.topology()))
    }

    /// It asks the leaders for their progress, and answers with no majority too.
    pub fn status(&self) -> Result<ClusterStatus> {
        self.0.check(Describe, Resource::Cluster)?;
        let node = self.node()?;
        Ok(self.describe(node, &node.host.block_on(node.reports.all())))
    }

    /// With the progress of only the queues that lead here. It does not block.
    pub fn own_status(&self) -> Option<ClusterStatus> {
        let node = self.0.cluster().filter(|_| self.0.sees(Resource::Cluster))?;
        Some(self.describe(node, &node.reports.own()))
    }

    /// It takes an admin, since a node is given all data and all verifiers.
    pub fn add(&self, id: u32, address: &str) -> Result {
        self.0.store_for_admin()?;
        check_peer_address(address).map_err(Error::invalid)?;
        let node = self.node()?;
        node.host.block_on(
            node.consensus.add(check_node_id(id).map_err(Error::invalid)?, address.into()),
        )?;
        tracing::info!(node = id, address, by = %self.0, "added a node");
        Ok(())
    }

    /// Only begins the removal. The controller moves the node's replicas away, and then drops it.
    pub fn remove(&self, id: u32) -> Result {
        self.0.store_for_admin()?;
        let node = self.node()?;
        node.host.block_on(node.admin.change(TopologyCommand::Decommission(NodeId(id))))?;
        tracing::info!(node = id, by = %self.0, "began to remove a node");
        Ok(())
    }

    fn node(&self) -> Result<&Arc<Node>> {
        let text =
            "this is a single node; a cluster's nodes are started with serve --node-id and --peers";
        self.0.cluster().ok_or_else(|| Error::invalid(text))
    }

    fn describe(&self, node: &Node, progress: &Progress) -> ClusterStatus {
        let topology = node.replicas.topology();
        let layout = layout(node, &topology);
        let describe = |(topic, number, queue): (_, _, &QueueState)| {
            queue_status(&topology, topic, number, queue, progress.get(&queue.id))
        };
        let mut queues = Vec::from_iter(topology.queues().map(describe));
        let mut nodes = BTreeMap::from_iter(layout.members.into_iter().map(node_status));
        for queue in &queues {
            for replica in queue.replicas.iter().filter(|it| it.state != ReplicaState::Lost) {
                nodes.entry(replica.node).and_modify(|it| {
                    it.replicas += 1;
                    it.leaders += usize::from(queue.leader == Some(it.node));
                });
            }
        }
        let count = |is: fn(&QueueStatus) -> bool| queues.iter().filter(|it| is(it)).count();
        ClusterStatus {
            cluster: layout.id.to_string(),
            node: layout.me.0,
            has_majority: node.consensus.has_quorum(),
            controller: layout.controller.map(|it| it.0),
            nodes: nodes.into_values().collect(),
            leaderless: count(|it| it.leader.is_none()),
            short_of_replicas: count(|it| it.short_of_replicas),
            moving: count(|it| it.moving_to.is_some()),
            settled: controller::is_balanced(&topology),
            queues: {
                queues.retain(|it| self.0.sees(Resource::Topic(&it.topic)));
                queues
            },
        }
    }
}

/// Kafka's clients take a node's id for a signed number.
pub fn check_node_id(id: u32) -> Result<NodeId, String> {
    let is_valid = i32::try_from(id).is_ok();
    is_valid.then_some(NodeId(id)).ok_or_else(|| format!("a node's id is from 0 to {}", i32::MAX))
}

fn layout(node: &Node, topology: &Topology) -> ClusterLayout {
    ClusterLayout {
        id: node.consensus.cluster_id(),
        me: node.consensus.me().node,
        controller: node.consensus.controller().borrow().map(|it| it.member.node),
        members: topology.members.iter().map(|(id, it)| (id.node, it.clone())).collect(),
    }
}

fn node_status((NodeId(node), member): (NodeId, Member)) -> (u32, NodeStatus) {
    let Member { address, clients, is_up: up, is_leaving: leaving, .. } = member;
    let (kafka, http) = (clients.kafka, clients.http);
    (node, NodeStatus { node, address, kafka, http, up, leaving, replicas: 0, leaders: 0 })
}

fn queue_status(
    topology: &Topology,
    topic: &TopicState,
    number: u32,
    queue: &QueueState,
    progress: Option<&QueueProgress>,
) -> QueueStatus {
    let progress = progress.filter(|it| it.epoch >= queue.epoch);
    let state = |id: MemberId| match topology.members.get(&id) {
        None => ReplicaState::Lost,
        Some(member) if !member.is_up => ReplicaState::Down,
        Some(_) if queue.is_sound(id) => ReplicaState::Sound,
        Some(_) => ReplicaState::Copying,
    };
    let replica = |id: &MemberId| ReplicaStatus {
        node: id.node.0,
        state: state(*id),
        lag: progress.and_then(|it| Some(it.committed.saturating_sub(*it.synced.get(id)?))),
    };
    let sound = queue.voters.iter().filter(|id| state(**id) == ReplicaState::Sound).count();
    QueueStatus {
        topic: topic.name.clone(),
        queue: number,
        leader: queue.leader.filter(|id| topology.is_up(*id)).map(|id| id.node.0),
        epoch: queue.epoch,
        end: progress.map(|it| it.committed),
        replicas: queue.replicas.keys().map(replica).collect(),
        short_of_replicas: sound < topology.wanted_replicas(topic),
        moving_to: queue.target.as_ref().map(|all| all.iter().map(|id| id.node.0).collect()),
    }
}
