//! The members, the settings, the host tables and the topics: all that a node's store must match.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastword::{Bytes, ErrorKind, StoreConfig, TopicId};
use serde::{Deserialize, Serialize};

use super::super::{Error, MemberId, NodeId, QueueEpoch, QueueId, Result};
use super::topic::QueueMaker;
use super::{Load, NewTopic, QueueChange, QueueState, TopicChange, TopicState};

/// Raft's members, with the addresses at which their peers reach them.
pub type Members = BTreeMap<MemberId, String>;
/// A key, and its value or `None` to delete it.
pub type Row = (Bytes, Option<Bytes>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// The index of the last entry that was applied to it.
    pub index: u64,
    /// Whether it has all that the founder's store held. Until then no store is made to match it.
    pub is_founded: bool,
    pub members: BTreeMap<MemberId, Member>,
    pub config: Versioned<StoreConfig>,
    /// The host tables that every store has, by name.
    pub tables: Arc<Versioned<BTreeMap<String, BTreeMap<Bytes, Bytes>>>>,
    pub topics: BTreeMap<String, Arc<TopicState>>,
    /// The topic and the number of each queue.
    places: Arc<BTreeMap<QueueId, (String, u32)>>,
    last_queue_id: u64,
}

/// A value, with the index of the entry that last changed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: u64,
    pub value: T,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub clients: ClientAddresses,
    /// Whether the controller has heard from it lately, and it is not about to stop.
    pub is_up: bool,
    /// Its replicas are moving away, after which it is removed.
    pub is_leaving: bool,
    /// Its disk has refused a write, so it leads only what no other member can.
    pub is_full: bool,
}

/// Where clients reach a node, as `HOST:PORT`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClientAddresses {
    pub kafka: Option<String>,
    pub http: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TopologyCommand {
    /// The last of the founder's commands.
    Found,
    SetUp(MemberId, bool),
    SetFull(MemberId, bool),
    Advertise(MemberId, ClientAddresses),
    /// Begins to remove a node.
    Decommission(NodeId),
    /// It fails with [`Error::Moved`] unless the settings are still at the version that it names.
    Configure(Versioned<StoreConfig>),
    /// Writes rows of host tables, by their names, under the same condition.
    WriteTables(Versioned<Vec<(String, Vec<Row>)>>),
    /// Repeating it does nothing.
    CreateTopic(Box<NewTopic>),
    DeleteTopic(TopicId),
    ChangeTopic(TopicId, Box<TopicChange>),
    /// Those that are out of date are ignored.
    ChangeQueues(Vec<(QueueEpoch, QueueChange)>),
}

impl<T> Versioned<T> {
    fn check(&self, version: u64) -> Result {
        if self.version == version { Ok(()) } else { Err(Error::Moved) }
    }
}

impl Topology {
    pub fn topic(&self, name: &str) -> Result<&Arc<TopicState>> {
        let missing = || Error::refused(ErrorKind::NotFound, format!("there is no topic {name:?}"));
        self.topics.get(name).ok_or_else(missing)
    }

    pub fn topic_with_id(&self, id: TopicId) -> Result<&Arc<TopicState>> {
        let deleted = || Error::refused(ErrorKind::NotFound, "the topic was deleted");
        self.topics.values().find(|topic| topic.id == id).ok_or_else(deleted)
    }

    /// A queue with its topic and its number.
    pub fn queue(&self, id: QueueId) -> Option<(&TopicState, u32, &QueueState)> {
        let (name, number) = self.places.get(&id)?;
        let topic = self.topics.get(name)?;
        Some((topic, *number, topic.queues.get(number)?))
    }

    pub fn queues(&self) -> impl Iterator<Item = (&TopicState, u32, &QueueState)> {
        let topics = self.topics.values().map(|topic| &**topic);
        topics.flat_map(|topic| topic.queues.iter().map(move |(number, it)| (topic, *number, it)))
    }

    pub fn is_current(&self, at: QueueEpoch) -> bool {
        self.queue(at.queue).is_some_and(|(.., queue)| queue.epoch == at.epoch)
    }

    pub fn is_up(&self, member: MemberId) -> bool {
        self.members.get(&member).is_some_and(|it| it.is_up)
    }

    pub fn is_full(&self, member: MemberId) -> bool {
        self.members.get(&member).is_some_and(|it| it.is_full)
    }

    /// How many voters each queue of a topic should have.
    pub fn wanted_replicas(&self, topic: &TopicState) -> usize {
        self.members.values().filter(|it| !it.is_leaving).count().min(topic.replicas.into())
    }

    pub(super) fn set_members(&mut self, index: u64, members: Members) {
        self.index = index;
        let nodes = self.members.iter().filter(|(_, it)| it.is_leaving).map(|(id, _)| id.node);
        let leaving = Vec::from_iter(nodes);
        self.members.retain(|id, _| members.contains_key(id));
        for (id, address) in members {
            let new = Member { is_leaving: leaving.contains(&id.node), ..Member::default() };
            self.members.entry(id).or_insert(new).address = address;
        }
    }

    pub(super) fn apply(&mut self, index: u64, command: TopologyCommand) -> Result {
        self.index = index;
        match command {
            TopologyCommand::Found => self.is_founded = true,
            TopologyCommand::SetUp(id, is_up) => {
                self.members.entry(id).and_modify(|it| it.is_up = is_up);
            }
            TopologyCommand::SetFull(id, is_full) => {
                self.members.entry(id).and_modify(|it| it.is_full = is_full);
            }
            TopologyCommand::Advertise(id, clients) => {
                self.members.entry(id).and_modify(|it| it.clients = clients);
            }
            TopologyCommand::Decommission(node) => self.decommission(node)?,
            TopologyCommand::Configure(Versioned { version, value }) => {
                self.config.check(version)?;
                self.config = Versioned { version: index, value };
            }
            TopologyCommand::WriteTables(Versioned { version, value }) => {
                self.tables.check(version)?;
                self.write_tables(index, value);
            }
            TopologyCommand::CreateTopic(new) => self.create_topic(index, *new)?,
            TopologyCommand::DeleteTopic(id) => {
                let name = self.topic_with_id(id)?.name.clone();
                self.topics.remove(&name);
                self.index_queues(&name);
            }
            TopologyCommand::ChangeTopic(id, change) => {
                let mut topic = TopicState::clone(self.topic_with_id(id)?);
                topic.apply(index, *change, &mut self.maker(Some(&topic)))?;
                self.store(topic);
            }
            TopologyCommand::ChangeQueues(changes) => {
                changes.into_iter().for_each(|(at, change)| _ = self.change_queue(at, change));
            }
        }
        Ok(())
    }

    fn decommission(&mut self, node: NodeId) -> Result {
        if self.members.keys().all(|id| id.node != node) {
            let text = format_args!("the cluster has no node {node}");
            return Err(Error::refused(ErrorKind::NotFound, text));
        }
        if self.members.iter().all(|(id, it)| id.node == node || it.is_leaving) {
            let text = format_args!("node {node} is the last one, so it cannot be removed");
            return Err(Error::refused(ErrorKind::InvalidInput, text));
        }
        let members = self.members.iter_mut().filter(|(id, _)| id.node == node);
        members.for_each(|(_, it)| it.is_leaving = true);
        if self.members.values().filter(|it| !it.is_leaving).count() == 1 {
            let topics = self.topics.values_mut().map(Arc::make_mut);
            topics.flat_map(|it| it.queues.values_mut()).for_each(|it| it.awaits_copies = false);
        }
        Ok(())
    }

    fn write_tables(&mut self, index: u64, writes: Vec<(String, Vec<Row>)>) {
        let tables = Arc::make_mut(&mut self.tables);
        tables.version = index;
        for (name, rows) in writes {
            let table = tables.value.entry(name).or_default();
            for (key, value) in rows {
                _ = match value {
                    Some(value) => table.insert(key, value),
                    None => table.remove(&key),
                };
            }
        }
    }

    fn maker(&mut self, topic: Option<&TopicState>) -> QueueMaker<'_> {
        let mut load = Load::of(self);
        load.choose(topic.iter().flat_map(|topic| topic.queues.values()));
        QueueMaker { load, next_id: &mut self.last_queue_id }
    }

    fn create_topic(&mut self, index: u64, new: NewTopic) -> Result {
        match self.topics.get(&new.name) {
            Some(topic) if topic.id == new.id => Ok(()),
            Some(_) => {
                let text = format_args!("topic {:?} exists", new.name);
                Err(Error::refused(ErrorKind::AlreadyExists, text))
            }
            None => {
                let topic = TopicState::new(index, new, &mut self.maker(None));
                self.store(topic);
                Ok(())
            }
        }
    }

    fn store(&mut self, topic: TopicState) {
        let name = topic.name.clone();
        self.topics.insert(name.clone(), Arc::new(topic));
        self.index_queues(&name);
    }

    fn index_queues(&mut self, name: &str) {
        let places = Arc::make_mut(&mut self.places);
        places.retain(|_, (topic, _)| topic != name);
        let queues = self.topics.get(name).into_iter().flat_map(|topic| &topic.queues);
        places.extend(queues.map(|(number, queue)| (queue.id, (name.into(), *number))));
    }

    fn change_queue(&mut self, at: QueueEpoch, change: QueueChange) -> Option<()> {
        let (name, number) = self.places.get(&at.queue)?;
        let topic = Arc::make_mut(self.topics.get_mut(name)?);
        let queue = topic.queues.get_mut(number)?;
        let epoch = queue.epoch;
        queue.apply(at.epoch, change);
        // Another leader may commit more.
        if queue.epoch != epoch {
            topic.reshaping.entry(*number).and_modify(|end| *end = None);
        }
        Some(())
    }
}
