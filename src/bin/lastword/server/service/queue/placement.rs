//! Which nodes of a cluster hold a queue, and which of them leads.

use std::collections::BTreeSet;
use std::sync::Arc;

use lastword::Topic;

use super::super::{Guard, Result, Topics};
use crate::model::Operation::Describe;
use crate::server::cluster::metadata::{TopicState, Topology};
use crate::server::cluster::{MemberId, NodeId};

/// One topic's queues, as this node last heard of them.
pub struct Placements {
    topology: Arc<Topology>,
    /// `None` if it has just been deleted.
    topic: Option<Arc<TopicState>>,
    /// A node that is cut off knows no leader, so that its clients ask another.
    has_quorum: bool,
}

pub struct Placement {
    pub leader: Option<NodeId>,
    pub epoch: u32,
    /// The leader comes first.
    pub replicas: Vec<NodeId>,
    /// Those that are up and count in commits.
    pub in_sync: Vec<NodeId>,
    pub offline: Vec<NodeId>,
    /// The replicas that a move adds and removes, while one is under way.
    pub moving: Option<[Vec<NodeId>; 2]>,
}

impl Topics {
    /// `None` on a single node.
    pub fn placements(&self, name: &str) -> Result<Option<Placements>> {
        if self.0.cluster().is_none() {
            return Ok(None);
        }
        Ok(Placements::of(&self.0, &self.0.topic(Describe, name)?))
    }
}

impl Placements {
    pub(super) fn of(guard: &Guard, topic: &Topic) -> Option<Self> {
        let replicas = &guard.cluster()?.replicas;
        let (topology, has_quorum) = (replicas.topology(), replicas.consensus.has_quorum());
        Some(Self { topology, topic: replicas.state_of(topic).ok(), has_quorum })
    }

    pub fn all(&self) -> impl Iterator<Item = (u32, Placement)> {
        let numbers = self.topic.iter().flat_map(|topic| topic.queues.keys());
        numbers.filter_map(|number| Some((*number, self.get(*number)?)))
    }

    pub fn get(&self, number: u32) -> Option<Placement> {
        let queue = self.topic.as_ref()?.queues.get(&number)?;
        let leader = queue.leader.filter(|_| self.has_quorum).map(|member| member.node);
        // A node that has come back wiped is two members for a while.
        let nodes = |is_wanted: &dyn Fn(MemberId) -> bool| {
            let wanted = queue.replicas.keys().filter(|member| is_wanted(**member));
            let mut nodes = Vec::from_iter(BTreeSet::from_iter(wanted.map(|member| member.node)));
            nodes.sort_by_key(|node| Some(*node) != leader);
            nodes
        };
        let is_up = |member| self.topology.is_up(member) || queue.leader == Some(member);
        let (replicas, up) = (nodes(&|_| true), nodes(&is_up));
        let moving = queue.target.as_ref().map(|target| {
            [nodes(&|it| !queue.voters.contains(&it)), nodes(&|it| !target.contains(&it))]
        });
        Some(Placement {
            leader,
            epoch: queue.epoch,
            in_sync: nodes(&|member| is_up(member) && queue.is_sound(member)),
            offline: replicas.iter().copied().filter(|node| !up.contains(node)).collect(),
            replicas,
            moving,
        })
    }
}
