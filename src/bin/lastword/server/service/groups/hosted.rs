//! What the coordinator of Kafka's groups does to them. In a cluster one node at a time has that role.

use std::collections::BTreeSet;
use std::sync::Arc;

use lastword::ErrorKind::{InUse, NotFound};
use lastword::{Bytes, CleanupPolicy, HostedGroup, HostedMember, Queue, TopicId};
use serde::{Deserialize, Serialize};

use super::replicated::{group_error, wait};
use super::{EpochOffset, Groups};
use crate::model::Operation::{Delete, Describe, Read};
use crate::server::cluster::groups::{Claim, Term};
use crate::server::cluster::metadata::groups::{Member, MemberChanges};
use crate::server::cluster::{self, MemberId, Node, NodeId};
use crate::server::service::{Error, Resource, Result};

/// A topic as a member of a group finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignableTopic {
    pub id: TopicId,
    pub name: String,
    /// In ascending order.
    pub queues: Vec<u32>,
    /// Whether it is compacted and the member may read it, so that it must
    /// [subscribe](Groups::subscribe) first.
    pub holds_tombstones: bool,
}

/// The right to coordinate. A single node's never ends.
#[derive(Clone)]
pub enum CoordinatorTerm {
    Local,
    Cluster(Arc<Node>, Arc<Term>),
}

pub enum CoordinatorPlace {
    Here,
    Node(NodeId),
}

/// A group that is claimed for members whose queues a protocol assigns, until this is dropped.
pub enum GroupClaim {
    Local(HostedGroup),
    Cluster(Claim),
}

/// A group as its protocol has it. Only a cluster asks for the states, for its next coordinator.
pub trait ProtocolGroup {
    /// `None` if the member has gone.
    fn registration(&self, id: &str) -> Option<HostedMember>;

    fn state(&self) -> Bytes;

    fn member_state(&self, id: &str) -> Bytes;
}

/// A group that an earlier coordinator has left in use.
pub struct InheritedGroup {
    pub name: String,
    pub claim: GroupClaim,
    /// `None` if it was not stored whole.
    pub state: Option<Bytes>,
    /// Their ids and their states.
    pub members: Vec<(String, Bytes)>,
}

impl PartialEq for CoordinatorTerm {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Cluster(_, own), Self::Cluster(_, other)) => Arc::ptr_eq(own, other),
            _ => matches!((self, other), (Self::Local, Self::Local)),
        }
    }
}

impl CoordinatorTerm {
    pub fn is_active(&self) -> bool {
        if let Self::Cluster(_, term) = self { term.is_active() } else { true }
    }

    /// Call it once, before any claim.
    pub fn inherited_groups(&self) -> Vec<InheritedGroup> {
        let Self::Cluster(_, term) = self else { return Vec::new() };
        let all = term.resume().into_iter().flatten();
        all.map(|(claim, stored)| InheritedGroup {
            name: claim.name().into(),
            claim: GroupClaim::Cluster(claim),
            state: stored.state,
            members: stored.members.into_iter().map(|(id, it)| (id, it.state)).collect(),
        })
        .collect()
    }

    /// Returns once the next coordinator would know all that has become of a group's members.
    pub async fn flush(&self, name: &str) -> Result {
        let Self::Cluster(_, term) = self else { return Ok(()) };
        term.flush(name).await.map_err(group_error)
    }

    /// The same, on a thread that may block.
    pub fn flush_blocking(&self, name: &str) -> Result {
        if let Self::Cluster(node, term) = self { wait(node, term.flush(name)) } else { Ok(()) }
    }
}

impl GroupClaim {
    /// Takes note of members that have changed or gone. It does not block.
    pub fn update(&self, group: &impl ProtocolGroup, changed: BTreeSet<String>) {
        match self {
            Self::Local(hosted) => changed.iter().for_each(|id| match group.registration(id) {
                Some(member) => hosted.set_member(member),
                None => hosted.remove_member(id),
            }),
            Self::Cluster(_) if changed.is_empty() => {}
            Self::Cluster(claim) => {
                let stored = |HostedMember { name, client_id, address, topics, .. }| Member {
                    client_id,
                    address,
                    topics,
                    state: group.member_state(&name),
                };
                let members =
                    changed.into_iter().map(|id| (group.registration(&id).map(stored), id));
                let members = members.map(|(member, id)| (id, member)).collect();
                claim.change_members(MemberChanges { state: Some(group.state()), members });
            }
        }
    }
}

impl Groups {
    /// It does not block.
    pub fn coordinator(&self) -> Result<CoordinatorPlace> {
        self.locate(|node| node.groups.coordinator())
    }

    /// The same without a majority too, when it may be out of date.
    pub fn last_coordinator(&self) -> Result<CoordinatorPlace> {
        self.locate(|node| node.groups.last_coordinator())
    }

    fn locate(&self, find: fn(&Node) -> cluster::Result<MemberId>) -> Result<CoordinatorPlace> {
        let Some(node) = self.guard.cluster() else { return Ok(CoordinatorPlace::Here) };
        let member = find(node).map_err(group_error)?;
        let is_here = member == node.consensus.me();
        Ok(if is_here { CoordinatorPlace::Here } else { CoordinatorPlace::Node(member.node) })
    }

    /// `None` while this node is not the coordinator. It does not block.
    pub fn term(&self) -> Option<CoordinatorTerm> {
        let Some(node) = self.guard.cluster() else { return Some(CoordinatorTerm::Local) };
        Some(CoordinatorTerm::Cluster(Arc::clone(node), node.groups.term()?))
    }

    pub fn claim(&self, term: &CoordinatorTerm, name: &str) -> Result<GroupClaim> {
        self.guard.check(Read, Resource::Group(name))?;
        let claimed = match term {
            CoordinatorTerm::Local => {
                self.guard.group(Read, name)?.host().map(GroupClaim::Local).map_err(Error::Group)
            }
            CoordinatorTerm::Cluster(node, term) => {
                wait(node, term.claim(name)).map(GroupClaim::Cluster)
            }
        };
        claimed.map_err(|error| match error {
            Error::Group(error) if error.kind() == InUse => Error::GroupHasOwnMembers(name.into()),
            error => error,
        })
    }

    /// Makes the tombstones of `topics` wait for a claimed group, and returns those topics that the
    /// caller can read. Call it before a member reads them.
    pub fn subscribe(
        &self,
        term: &CoordinatorTerm,
        name: &str,
        topics: impl IntoIterator<Item = String>,
    ) -> Result<BTreeSet<String>> {
        self.guard.check(Read, Resource::Group(name))?;
        // A topic that is missing, forbidden or cannot be opened yields nothing to read.
        let can_read = |it: &String| self.may_read(it) && self.guard.topic(Read, it).is_ok();
        let mut readable = BTreeSet::from_iter(topics.into_iter().filter(can_read));
        if let CoordinatorTerm::Cluster(node, term) = term {
            return wait(node, term.subscribe(name, &readable)).map(|()| readable);
        }
        for topic in readable.clone() {
            match self.guard.group(Read, name)?.subscribe(&topic) {
                Err(error) if error.kind() == NotFound => _ = readable.remove(&topic),
                subscribed => subscribed.map_err(Error::Group)?,
            }
        }
        Ok(readable)
    }

    /// `None` if the topic is missing, cannot be opened, or is hidden from the caller.
    pub fn assignable_topic(&self, name: &str) -> Option<AssignableTopic> {
        let topic = self.sees_topic(name).then(|| self.guard.topic(Describe, name))?.ok()?;
        let is_compacted = topic.config().cleanup_policy != CleanupPolicy::Delete;
        // Kafka's clients cannot name a greater number.
        let queues = topic
            .queues()
            .ok()?
            .iter()
            .map(Queue::number)
            .filter(|it| *it <= i32::MAX as u32)
            .collect();
        let holds_tombstones = is_compacted && self.may_read(name);
        Some(AssignableTopic { id: topic.id(), name: name.into(), queues, holds_tombstones })
    }

    fn may_read(&self, topic: &str) -> bool {
        self.guard.allows(Read, Resource::Topic(topic))
    }

    /// Stores all of the offsets with one sync. Only a cluster keeps their leader epochs.
    pub fn commit(&self, term: &CoordinatorTerm, name: &str, offsets: &[EpochOffset]) -> Result {
        self.guard.check(Read, Resource::Group(name))?;
        offsets
            .iter()
            .try_for_each(|it| self.guard.check(Read, Resource::Topic(&it.offset.topic)))?;
        match term {
            CoordinatorTerm::Local => {
                let offsets = Vec::from_iter(offsets.iter().map(|it| it.offset.clone()));
                self.guard.group(Read, name)?.commit(&offsets).map_err(Error::Group)
            }
            CoordinatorTerm::Cluster(node, term) => wait(node, term.commit(name, offsets)),
        }
    }

    /// Queues in which the group has no offset are passed over.
    pub fn delete_offsets(
        &self,
        term: &CoordinatorTerm,
        name: &str,
        topic: &str,
        queues: &[u32],
    ) -> Result {
        self.guard.check(Delete, Resource::Group(name))?;
        self.guard.check(Read, Resource::Topic(topic))?;
        let deleted = match term {
            CoordinatorTerm::Local => {
                self.guard.group(Delete, name)?.delete_offsets(topic, queues).map_err(Error::Group)
            }
            CoordinatorTerm::Cluster(node, term) => {
                wait(node, term.delete_offsets(name, topic, queues))
            }
        };
        match deleted {
            Ok(()) => tracing::info!(group = name, topic, "deleted offsets"),
            Err(Error::Group(it)) if it.kind() == InUse => return Err(Error::GroupReadsTopic(it)),
            // The group goes with its last offsets, and a topic takes its offsets with it.
            Err(Error::Group(it)) if it.kind() == NotFound => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
