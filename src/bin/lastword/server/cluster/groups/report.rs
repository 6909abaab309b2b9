//! Describing groups. Each answer has all that was acknowledged before the call.

use std::collections::{BTreeMap, BTreeSet};

use lastword::GroupOffset;

use super::super::metadata::groups::{Group, Record, Usage};
use super::super::metadata::{State, Topology};
use super::super::{Error, QueueId, Result};
use super::queues::{Measure, Measured, Patience, ask};
use super::{ClusterGroups, EpochOffset};

#[derive(Clone, Debug)]
pub struct Summary {
    pub name: String,
    pub is_auto_created: bool,
    /// Those that it reads or has offsets in, sorted.
    pub topics: Vec<String>,
    pub members: usize,
    /// In milliseconds since 1970. `None` while it is in use.
    pub idle_since: Option<i64>,
    pub is_lost: bool,
}

pub struct Description {
    pub summary: Summary,
    pub members: Vec<MemberSummary>,
    /// Every queue of its topics, in order of topic and number.
    pub queues: Vec<QueueSummary>,
}

pub struct MemberSummary {
    pub name: String,
    pub client_id: Option<String>,
    pub address: Option<String>,
    /// The topics that it reads, each with the queues that it owns there.
    pub topics: BTreeMap<String, Vec<u32>>,
}

pub struct QueueSummary {
    id: QueueId,
    pub topic: String,
    pub queue: u32,
    pub offset: Option<u64>,
    pub metadata: String,
    pub is_lost: bool,
    pub member: Option<String>,
    pub measured: Result<Measured>,
}

/// A group's offsets at one moment.
#[derive(Default)]
pub struct Offsets {
    /// In order of topic and queue.
    pub committed: Vec<EpochOffset>,
    /// The topics and queues for which an open transaction has offsets.
    pub undecided: Vec<(String, u32)>,
}

fn members(topology: &Topology, group: &Group) -> Vec<MemberSummary> {
    let own = group.consumers().map(|(id, consumer)| {
        let queues = consumer.queues.iter().filter_map(|it| Some(topology.queue(*it)?.1));
        let topics = [(consumer.topic.clone(), BTreeSet::from_iter(queues).into_iter().collect())];
        let name = format!("lastword-{:x}", id.0);
        MemberSummary { name, client_id: None, address: None, topics: topics.into() }
    });
    let hosted = group.membership().into_iter().flat_map(|it| &it.members);
    let hosted = hosted.map(|(name, member)| MemberSummary {
        name: name.clone(),
        client_id: member.client_id.clone(),
        address: member.address.clone(),
        topics: member.topics.clone(),
    });
    own.chain(hosted).collect()
}

impl Summary {
    fn of(topology: &Topology, group: &Group) -> Self {
        let hosted = || group.membership().into_iter().flat_map(|it| it.members.values());
        let own = group.consumers().map(|(_, consumer)| &consumer.topic);
        let mut topics = BTreeSet::from_iter(hosted().flat_map(|it| it.topics.keys()).chain(own));
        topics.retain(|topic| topology.topics.contains_key(*topic));
        topics.extend(group.records.keys().filter_map(|it| Some(&topology.queue(*it)?.0.name)));
        Self {
            name: group.name.clone(),
            is_auto_created: group.is_auto_created,
            topics: topics.into_iter().cloned().collect(),
            members: hosted().count() + group.consumers().count(),
            idle_since: if let Usage::Idle { time, .. } = group.usage { Some(time) } else { None },
            is_lost: group.is_lost(),
        }
    }
}

impl Description {
    fn unmeasured(State { topology, groups, .. }: &State, name: &str) -> Result<Self> {
        let group = groups.get(name)?;
        let (summary, members) = (Summary::of(topology, group), members(topology, group));
        let mut owners = BTreeMap::new();
        for member in &members {
            for (topic, queues) in &member.topics {
                owners.extend(queues.iter().map(|queue| ((topic, *queue), &member.name)));
            }
        }
        let mut queues = Vec::new();
        for topic in summary.topics.iter().filter_map(|name| topology.topics.get(name)) {
            queues.extend(topic.queues.iter().map(|(number, queue)| {
                let record = group.records.get(&queue.id);
                let committed = record.and_then(|it| it.committed.as_ref());
                QueueSummary {
                    id: queue.id,
                    topic: topic.name.clone(),
                    queue: *number,
                    offset: record.and_then(Record::committed_offset),
                    metadata: committed.map(|it| it.metadata.clone()).unwrap_or_default(),
                    is_lost: record.is_some_and(|it| it.loss.is_some()),
                    member: owners.get(&(&topic.name, *number)).copied().cloned(),
                    measured: Err(Error::Moved),
                }
            }));
        }
        Ok(Self { summary, members, queues })
    }

    fn update_losses(&mut self, state: &State) {
        let Some(group) = state.groups.find(&self.summary.name) else { return };
        self.summary.is_lost = group.is_lost();
        for queue in &mut self.queues {
            queue.is_lost = group.records.get(&queue.id).is_some_and(|it| it.loss.is_some());
        }
    }
}

impl ClusterGroups {
    /// In order of name.
    pub async fn list(&self) -> Result<Vec<Summary>> {
        let names =
            |state: &State| Ok(Vec::from_iter(state.groups.all().map(|it| it.name.clone())));
        // One at a time, since no command is applied while the state is being read.
        let summary =
            |name: &String| self.read(|it| Some(Summary::of(&it.topology, it.groups.find(name)?)));
        Ok(self.read_latest(names).await?.iter().filter_map(summary).collect())
    }

    pub async fn exists(&self, name: &str) -> Result<bool> {
        self.read_latest(|state| Ok(state.groups.find(name).is_some())).await
    }

    /// One for each name. All of them share one call to each leader.
    pub async fn describe(
        &self,
        names: &[&str],
        patience: Patience,
    ) -> Result<Vec<Result<Description>>> {
        self.replicas.consensus.sync().await?;
        let unmeasured = names.iter().map(|name| self.read(|it| Description::unmeasured(it, name)));
        let mut all = Vec::from_iter(unmeasured);
        let question = |queue: &QueueSummary| (queue.id, queue.offset.unwrap_or(0));
        let questions = all.iter().flatten().flat_map(|it| &it.queues).map(question);
        let questions = Vec::from_iter(BTreeSet::from_iter(questions));
        let answers = ask(self, Measure, &questions, patience).await;
        self.replicas.consensus.sync().await?;
        for description in all.iter_mut().flatten() {
            self.read(|state| description.update_losses(state));
            for queue in &mut description.queues {
                if let Ok(index) = questions.binary_search(&question(queue)) {
                    queue.measured = answers[index].clone();
                }
            }
        }
        Ok(all)
    }

    /// An unknown group has none.
    pub async fn offsets(&self, name: &str) -> Result<Offsets> {
        self.read_latest(|state| Ok(offsets_of(state, name))).await
    }
}

fn offsets_of(state: &State, name: &str) -> Offsets {
    let records = state.groups.find(name).into_iter().flat_map(|group| &group.records);
    let mut committed = Vec::from_iter(records.filter_map(|(queue, record)| {
        let ((topic, number, _), it) = (state.topology.queue(*queue)?, record.committed.as_ref()?);
        let offset = GroupOffset::signed(&topic.name, number, it.offset).metadata(&it.metadata);
        Some(EpochOffset { offset, leader_epoch: it.leader_epoch })
    }));
    committed.sort_by(|EpochOffset { offset: a, .. }, EpochOffset { offset: b, .. }| {
        (&a.topic, a.queue).cmp(&(&b.topic, b.queue))
    });
    let undecided =
        state.transactions.pending_offsets(name).filter_map(|it| state.topology.queue(it));
    let undecided = undecided.map(|(topic, number, _)| (topic.name.clone(), number)).collect();
    Offsets { committed, undecided }
}
