//! One topic: its settings, its queues, and its splits and merges.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use lastword::{EpochEnd, ErrorKind, Properties, Routing, TopicConfig, TopicId};
use serde::{Deserialize, Serialize};

use super::super::{Error, MemberId, QueueId, Result};
use super::{Load, QueueState, Standing};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicState {
    pub name: String,
    pub id: TopicId,
    /// With the number of queues that it was created with.
    pub config: TopicConfig,
    pub properties: Properties,
    /// The index of the entry that last set those two.
    pub version: u64,
    /// How many replicas each queue is to have, if there are enough nodes.
    pub replicas: u8,
    pub queues: BTreeMap<u32, QueueState>,
    /// The greatest epoch of any queue that was dropped. New queues begin above it, so that what a
    /// node still has of a dropped one never passes for theirs.
    dropped_epoch: u32,
    /// In the order in which they were made.
    pub reshapes: Vec<Reshape>,
    /// The parents of the split or merge that is under way, with their ends once they are drained.
    pub reshaping: BTreeMap<u32, Option<EpochEnd>>,
}

/// A split of one parent, or a merge of two.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reshape {
    pub parents: Vec<(u32, EpochEnd)>,
    pub children: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    pub id: TopicId,
    /// The proposer has validated it.
    pub config: TopicConfig,
    pub properties: Properties,
    pub replicas: u8,
    pub adopted: Option<Adopted>,
}

/// What a topic was in the store from which the cluster was founded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adopted {
    /// Its queues there are committed whole, and have a role.
    pub holder: MemberId,
    /// The leader epoch that they have reached.
    pub epoch: u32,
    /// The numbers of those that no split or merge has made.
    pub queues: Vec<u32>,
    /// The parents of each split and merge, in order.
    pub reshapes: Vec<Vec<(u32, EpochEnd)>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TopicChange {
    /// It fails with [`Error::Moved`] unless the settings are still at `version`.
    Alter {
        version: u64,
        config: Box<TopicConfig>,
        properties: Properties,
    },
    AddQueues(Vec<u32>),
    DropQueue(u32),
    /// The offset must be committed.
    Trim {
        queue: u32,
        start: u64,
    },
    /// The proposer has checked that the queues can be split or merged.
    BeginReshape(Vec<u32>),
    /// A parent's leader in this epoch has committed all up to `end`, and will commit no more.
    Drained {
        queue: u32,
        epoch: u32,
        end: EpochEnd,
    },
    CancelReshape,
}

/// What a topic needs of the topology to make queues.
pub(super) struct QueueMaker<'a> {
    pub load: Load,
    pub next_id: &'a mut u64,
}

impl QueueMaker<'_> {
    fn id(&mut self) -> QueueId {
        *self.next_id += 1;
        QueueId(*self.next_id)
    }

    fn place(&mut self, number: u32, replicas: u8) -> QueueState {
        let (voters, leader) = self.load.place(replicas.into());
        QueueState::new(self.id(), number, voters, leader)
    }
}

impl TopicState {
    pub(super) fn new(index: u64, new: NewTopic, maker: &mut QueueMaker<'_>) -> Self {
        let NewTopic { name, id, config, properties, replicas, adopted } = new;
        let (queues, reshapes, reshaping) = Default::default();
        let (config, version) = (config.id(Some(id)), index);
        let mut topic = Self {
            name,
            id,
            config,
            properties,
            version,
            replicas,
            queues,
            dropped_epoch: 0,
            reshapes,
            reshaping,
        };
        let Some(Adopted { holder, epoch, queues, reshapes }) = adopted else {
            topic.queues.extend((0..config.queues).map(|it| (it, maker.place(it, replicas))));
            return topic;
        };
        for number in queues {
            topic.queues.insert(number, QueueState::new(maker.id(), number, [holder].into(), None));
        }
        reshapes.into_iter().for_each(|parents| topic.reshape(parents, maker));
        for queue in topic.queues.values_mut() {
            queue.awaits_copies = maker.load.replicas.len().min(replicas.into()) > 1;
            (queue.epoch, queue.replicas) =
                (epoch.saturating_add(1), [(holder, Standing::Sound)].into());
        }
        topic
    }

    pub fn error(&self, kind: ErrorKind, text: impl Display) -> Error {
        Error::refused(kind, format_args!("topic {:?}: {text}", self.name))
    }

    pub fn queue(&self, number: u32) -> Result<&QueueState> {
        let missing = || self.error(ErrorKind::NotFound, format_args!("it has no queue {number}"));
        self.queues.get(&number).ok_or_else(missing)
    }

    /// The queues of a family, parents before their children.
    pub fn family(&self, family: u32) -> impl Iterator<Item = (u32, &QueueState)> {
        // A queue has relatives only once it was split or merged.
        let is_alone = self.queues.get(&family).is_none_or(|first| first.sealed.is_none());
        let later = if is_alone { family } else { u32::MAX };
        let candidates = self.queues.range(family..=later).map(|(number, queue)| (*number, queue));
        candidates.filter(move |(_, queue)| queue.family == family)
    }

    /// The queues from which it was split or merged, each with its final end.
    pub fn parents(&self, number: u32) -> &[(u32, EpochEnd)] {
        let later = self.reshapes.partition_point(|it| it.children.last() < Some(&number));
        let made = self.reshapes.get(later).filter(|it| it.children.contains(&number));
        made.map_or(&[], |it| &it.parents)
    }

    pub fn first_offset(&self, number: u32) -> u64 {
        self.parents(number).iter().map(|(_, end)| end.end).max().unwrap_or(0)
    }

    /// The lowest number of each family.
    pub fn families(&self) -> impl Iterator<Item = u32> {
        self.queues.iter().filter(|(number, it)| it.family == **number).map(|it| *it.0)
    }

    /// The parents of the split or merge that is under way, with all their relatives.
    pub fn reshaping_relatives(&self) -> impl Iterator<Item = &QueueState> {
        let parents = self.reshaping.keys().filter_map(|it| self.queues.get(it));
        parents.flat_map(|parent| self.family(parent.family)).map(|it| it.1)
    }

    /// Whether all of those have the same settled replicas, so that the parents can be drained.
    pub fn is_ready_to_reshape(&self) -> bool {
        let mut all = self.reshaping_relatives();
        let Some(first) = all.next() else { return false };
        first.target.is_none() && all.all(|it| it.target.is_none() && it.voters == first.voters)
    }

    pub(super) fn apply(
        &mut self,
        index: u64,
        change: TopicChange,
        maker: &mut QueueMaker<'_>,
    ) -> Result {
        match change {
            TopicChange::Alter { version, .. } if version != self.version => {
                return Err(Error::Moved);
            }
            TopicChange::Alter { config, properties, .. } => {
                self.config = config.queues(self.config.queues).id(Some(self.id));
                (self.properties, self.version) = (properties, index);
            }
            TopicChange::AddQueues(numbers) => {
                self.check_routing(Routing::Manual, "only manual routing can add a queue")?;
                if let Some(taken) = numbers.iter().find(|it| self.queues.contains_key(it)) {
                    let text = format_args!("it already has a queue {taken}");
                    return Err(self.error(ErrorKind::AlreadyExists, text));
                }
                let count = u32::try_from(self.queues.len() + numbers.len()).unwrap_or(u32::MAX);
                self.config.queues(count).validate()?;
                let epoch = self.dropped_epoch.saturating_add(1);
                for number in numbers {
                    let queue = QueueState { epoch, ..maker.place(number, self.replicas) };
                    self.queues.insert(number, queue);
                }
            }
            TopicChange::DropQueue(number) => {
                self.check_routing(Routing::Manual, "only manual routing can drop a queue")?;
                self.dropped_epoch = self.dropped_epoch.max(self.queue(number)?.epoch);
                self.queues.remove(&number);
            }
            TopicChange::Trim { queue, start } => {
                self.queue(queue)?;
                self.queues.entry(queue).and_modify(|it| it.start = it.start.max(start));
            }
            TopicChange::BeginReshape(parents) => self.begin_reshape(&parents)?,
            TopicChange::Drained { queue, epoch, end } => {
                let is_current = self.queue(queue)?.epoch == epoch && self.is_ready_to_reshape();
                *self.reshaping.get_mut(&queue).filter(|_| is_current).ok_or(Error::Moved)? =
                    Some(end);
                let ends = self.reshaping.iter().map(|(parent, end)| Some((*parent, (*end)?)));
                if let Some(parents) = ends.collect() {
                    self.reshaping.clear();
                    self.reshape(parents, maker);
                }
            }
            TopicChange::CancelReshape => {
                for parent in std::mem::take(&mut self.reshaping).into_keys() {
                    // A leader that has drained its queue commits nothing more in that epoch.
                    self.queues.entry(parent).and_modify(|it| it.depose(it.leader));
                }
            }
        }
        Ok(())
    }

    fn check_routing(&self, needed: Routing, refusal: &str) -> Result {
        match self.config.routing == needed {
            true => Ok(()),
            false => Err(self.error(ErrorKind::InvalidInput, refusal)),
        }
    }

    fn begin_reshape(&mut self, parents: &[u32]) -> Result {
        self.check_routing(Routing::Key, "only key routing can split or merge a queue")?;
        if !self.reshaping.is_empty() {
            let text = "another split or merge is under way; try again once it has ended";
            return Err(self.error(ErrorKind::InUse, text));
        }
        for parent in parents {
            if self.queue(*parent)?.sealed.is_some() {
                let text = format_args!("queue {parent} was already split or merged");
                return Err(self.error(ErrorKind::InvalidInput, text));
            }
        }
        self.reshaping = parents.iter().map(|parent| (*parent, None)).collect();
        Ok(())
    }

    /// Seals the parents, and gives the children their replicas.
    fn reshape(&mut self, parents: Vec<(u32, EpochEnd)>, maker: &mut QueueMaker<'_>) {
        let (mut families, mut voters, mut leader) = (BTreeSet::new(), BTreeSet::new(), None);
        for (number, end) in &parents {
            let Some(parent) = self.queues.get_mut(number) else { continue };
            (voters, leader, parent.sealed) = (parent.voters.clone(), parent.leader, Some(*end));
            families.insert(parent.family);
            // Each replica follows while it seals its queue.
            parent.depose(leader);
        }
        let (family, first) = (families.first().copied().unwrap_or(0), self.queues.len() as u32);
        let related = self.queues.values_mut().filter(|it| families.contains(&it.family));
        related.for_each(|it| it.family = family);
        // A child takes over the epochs of its parents' replicas.
        let epoch = parents.iter().filter_map(|it| Some(self.queues.get(&it.0)?.epoch)).max();
        let children = Vec::from_iter(first..first + if parents.len() == 1 { 2 } else { 1 });
        for number in &children {
            let child = QueueState::new(maker.id(), family, voters.clone(), leader);
            self.queues.insert(*number, QueueState { epoch: epoch.unwrap_or(1), ..child });
        }
        self.reshapes.push(Reshape { parents, children });
    }
}
