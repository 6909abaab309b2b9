//! The members that read through HTTP or the command line, each on the node that its client calls.
//!
//! Each works out its own share, and says which queues it wants. It is given only those that no
//! other member has, and can commit only for those.

use std::collections::{BTreeMap, BTreeSet};

use lastword::{Bytes, ErrorKind, TopicId};
use serde::{Deserialize, Serialize};

use super::super::super::{Error, MemberId, QueueId, Result};
use super::super::Topology;
use super::{Creation, Group, GroupTable, Reader, Record, Usage, group_error};

/// Random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConsumerId(pub u64);

pub type Consumers = BTreeMap<ConsumerId, Consumer>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consumer {
    pub node: MemberId,
    pub topic: String,
    pub topic_id: TopicId,
    pub queues: BTreeSet<QueueId>,
    /// How often it has asked for queues.
    pub requests: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConsumerChange {
    Join {
        node: MemberId,
        topic: TopicId,
        creation: Creation,
    },
    Leave,
    /// Gives up all but these queues, and takes those that are free. It is ignored unless the member
    /// has made just this many requests before.
    Own {
        queues: BTreeSet<QueueId>,
        requests: u64,
    },
    /// Offsets with their checkpoints, which are stored only where the group has no record.
    Begin(Vec<(QueueId, u64, Bytes)>),
    Commit(Vec<(QueueId, u64, Bytes)>),
}

fn fenced(group: &str, why: &str) -> Error {
    group_error(ErrorKind::Fenced, group, format_args!("the member {why}; join again"))
}

impl GroupTable {
    /// It fails with [`ErrorKind::Fenced`] for a member that has gone.
    pub fn consumer(&self, name: &str, id: ConsumerId) -> Result<(&Group, &Consumer)> {
        let found = self.find(name).and_then(|group| match &group.usage {
            Usage::Consumers(all) => Some((group, all.get(&id)?)),
            _ => None,
        });
        found.ok_or_else(|| {
            fenced(name, "was removed, since its node was down or its topic is gone")
        })
    }

    pub(super) fn change_consumer(
        &mut self,
        topology: &Topology,
        name: &str,
        id: ConsumerId,
        change: ConsumerChange,
    ) -> Result {
        match change {
            ConsumerChange::Join { node, topic, creation } => {
                let topic = topology.topic_with_id(topic)?;
                self.check_creation(name, &creation)?;
                if !topology.is_up(node) {
                    return Err(Error::unavailable(format_args!("{node} is starting or stopping")));
                }
                let (topic_id, topic) = (topic.id, topic.name.clone());
                let consumer =
                    Consumer { node, topic, topic_id, queues: BTreeSet::new(), requests: 0 };
                let group = self.insert(name);
                if let Usage::Consumers(all) = &mut group.usage {
                    all.entry(id).or_insert(consumer);
                } else {
                    group.check_unused()?;
                    group.usage = Usage::Consumers([(id, consumer)].into());
                }
            }
            ConsumerChange::Leave => self.retain_consumers(name, |other, _| other != id),
            ConsumerChange::Own { mut queues, requests } => {
                let (group, _) = self.consumer(name, id)?;
                let others = group.consumers().filter(|(other, _)| *other != id);
                others.flat_map(|(_, it)| &it.queues).for_each(|taken| _ = queues.remove(taken));
                if let Usage::Consumers(all) = &mut self.insert(name).usage
                    && let Some(consumer) = all.get_mut(&id).filter(|it| it.requests == requests)
                {
                    (consumer.queues, consumer.requests) = (queues, requests + 1);
                }
            }
            ConsumerChange::Begin(mut positions) => {
                let (group, _) = self.consumer(name, id)?;
                positions.retain(|it| !group.records.contains_key(&it.0));
                self.put_positions(topology, (name, id), positions, Record::begun)?;
            }
            ConsumerChange::Commit(positions) => {
                self.put_positions(topology, (name, id), positions, Record::committed)?;
            }
        }
        Ok(())
    }

    fn put_positions(
        &mut self,
        topology: &Topology,
        (name, id): (&str, ConsumerId),
        mut positions: Vec<(QueueId, u64, Bytes)>,
        record: fn(u64, Reader) -> Record,
    ) -> Result {
        let (group, consumer) = self.consumer(name, id)?;
        positions.retain(|it| topology.queue(it.0).is_some());
        if !positions.iter().all(|it| consumer.queues.contains(&it.0)) {
            return Err(fenced(name, "does not own the queue"));
        }
        let group = group.id;
        for (queue, offset, checkpoint) in positions {
            self.put_record(group, queue, record(offset, Reader::Position(checkpoint)));
        }
        Ok(())
    }

    pub(super) fn drop_absent_consumers(&mut self, topology: &Topology) {
        let is_present = |it: &Consumer| {
            topology.is_up(it.node)
                && topology.topic(&it.topic).is_ok_and(|now| now.id == it.topic_id)
        };
        let changed = self.all().filter(|group| !group.consumers().all(|(_, it)| is_present(it)));
        for name in Vec::from_iter(changed.map(|group| group.name.clone())) {
            self.retain_consumers(&name, |_, consumer| is_present(consumer));
        }
    }

    fn retain_consumers(&mut self, name: &str, stays: impl Fn(ConsumerId, &Consumer) -> bool) {
        let Some(group) = self.ids.get(name).and_then(|id| self.groups.get_mut(id)) else { return };
        let (id, Usage::Consumers(all)) = (group.id, &mut group.usage) else { return };
        all.retain(|id, consumer| stays(*id, consumer));
        if all.is_empty() {
            self.become_idle(id);
        }
    }
}
