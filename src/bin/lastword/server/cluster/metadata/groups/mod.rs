//! Consumer groups: their offsets, their members, and the tombstones that they need.
//!
//! ```text
//! record       what a group has in one queue
//! offsets      commits, subscriptions, resets, and what the queues' leaders find
//! coordinator  the node that runs Kafka's group protocols, and the members that it stores
//! consumers    the members that read through HTTP or the command line, on any node
//! expiry       the clock by which offsets age
//! ```
//!
//! The rules are those of the library's groups.

mod consumers;
mod coordinator;
mod expiry;
mod offsets;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use lastword::ErrorKind;
use serde::{Deserialize, Serialize};

use super::super::{Error, MemberId, QueueId, Result};
use super::{Applied, Command, Topology};
pub use consumers::{Consumer, ConsumerChange, ConsumerId, Consumers};
pub use coordinator::{Batch, Coordinator, Member, MemberChanges, Membership, Refusal, Step};
pub use expiry::{Clock, Stamp, Tick};
pub use offsets::{Adopted, Commit, Finding, Verdict, descendants};
pub use record::{Committed, Loss, Reader, Record};

/// It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId(u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupTable {
    ids: BTreeMap<String, GroupId>,
    groups: BTreeMap<GroupId, Group>,
    /// So that a question about a queue costs nothing for the groups that read others.
    readers: BTreeMap<QueueId, Readers>,
    /// The last number that was given to a group, a record or a revision.
    serial: u64,
    /// The last queue that a split or a merge has made.
    last_child: Option<QueueId>,
    pub clock: Clock,
    pub coordinator: Coordinator,
}

/// The groups that have a record in one queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Readers {
    groups: BTreeSet<GroupId>,
    /// It changes when a record does in a way that the queue's leader must look at.
    revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub name: String,
    /// It then goes once it has no offsets and no members.
    pub is_auto_created: bool,
    pub records: BTreeMap<QueueId, Record>,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Usage {
    /// `time` is by the wall clock of some node, and is only ever shown.
    Idle { since: Stamp, time: i64 },
    /// The coordinator has claimed it.
    Hosted(Membership),
    /// There is at least one.
    Consumers(Consumers),
}

/// What the proposer's settings say of creating a group that turns out to be unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Creation {
    Allowed { limit: u32 },
    OffForJoins,
    OffForCommits,
    InvalidName(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupCommand {
    /// The proposer's wall clock, which ages nothing.
    pub time: i64,
    pub change: GroupChange,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GroupChange {
    /// The proposer has checked the name.
    Create(String),
    Delete(String),
    Reset(String, Vec<(QueueId, Record)>),
    Adopt(Adopted),
    /// The coordinator begins a term, which fences its earlier ones.
    Assume(MemberId),
    Coordinate(Batch),
    Consumer(String, ConsumerId, ConsumerChange),
    Found(Vec<Finding>),
    Tick(Tick),
}

impl From<GroupCommand> for Command {
    fn from(command: GroupCommand) -> Self {
        Self::Groups(command)
    }
}

fn group_error(kind: ErrorKind, group: &str, text: impl Display) -> Error {
    Error::refused(kind, format_args!("group {group:?}: {text}"))
}

fn not_found(name: &str, more: impl Display) -> Error {
    Error::refused(ErrorKind::NotFound, format_args!("there is no group {name:?}{more}"))
}

impl Group {
    pub fn consumers(&self) -> impl Iterator<Item = (ConsumerId, &Consumer)> {
        let all = if let Usage::Consumers(all) = &self.usage { Some(all) } else { None };
        all.into_iter().flatten().map(|(id, consumer)| (*id, consumer))
    }

    pub fn is_lost(&self) -> bool {
        self.records.values().any(|record| record.loss.is_some())
    }

    pub fn check_unused(&self) -> Result {
        let text = match &self.usage {
            Usage::Idle { .. } => return Ok(()),
            Usage::Hosted(_) => "it is in use by Kafka's clients; stop them first".into(),
            Usage::Consumers(all) => {
                format!("it is in use, by {} members; stop them first", all.len())
            }
        };
        Err(group_error(ErrorKind::InUse, &self.name, text))
    }

    pub fn membership(&self) -> Option<&Membership> {
        if let Usage::Hosted(membership) = &self.usage { Some(membership) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.usage, Usage::Idle { .. })
    }
}

impl GroupTable {
    pub fn get(&self, name: &str) -> Result<&Group> {
        self.find(name).ok_or_else(|| not_found(name, ""))
    }

    pub fn find(&self, name: &str) -> Option<&Group> {
        self.groups.get(self.ids.get(name)?)
    }

    /// In order of name.
    pub fn all(&self) -> impl Iterator<Item = &Group> {
        self.ids.values().filter_map(|id| self.groups.get(id))
    }

    pub fn readers(&self, queue: QueueId) -> impl Iterator<Item = (&Group, &Record)> {
        let ids = self.readers.get(&queue).into_iter().flat_map(|it| &it.groups);
        let groups = ids.filter_map(|id| self.groups.get(id));
        groups.filter_map(move |group| Some((group, group.records.get(&queue)?)))
    }

    /// `None` if no group has a record in the queue.
    pub fn revision(&self, queue: QueueId) -> Option<u64> {
        self.readers.get(&queue).map(|it| it.revision)
    }

    pub(super) fn apply(&mut self, topology: &Topology, command: GroupCommand) -> Result<Applied> {
        self.clock.wall_time = command.time;
        match command.change {
            GroupChange::Create(name) if self.ids.contains_key(&name) => {
                let text = format_args!("there already is a group {name:?}");
                return Err(Error::refused(ErrorKind::AlreadyExists, text));
            }
            GroupChange::Create(name) => self.insert(&name).is_auto_created = false,
            GroupChange::Delete(name) => self.remove(self.unused(&name)?),
            GroupChange::Reset(name, records) => self.reset(topology, self.unused(&name)?, records),
            GroupChange::Adopt(group) => self.adopt(topology, group),
            GroupChange::Assume(member) => self.coordinator.assume(member)?,
            GroupChange::Coordinate(batch) => {
                return coordinator::coordinate(self, topology, batch);
            }
            GroupChange::Consumer(name, id, change) => {
                self.change_consumer(topology, &name, id, change)?;
            }
            GroupChange::Found(findings) => findings.into_iter().for_each(|it| self.note(it)),
            GroupChange::Tick(tick) => expiry::tick(self, tick),
        }
        Ok(Applied::Done)
    }

    /// Follows a change of the members, the topics or their queues.
    pub(super) fn follow(&mut self, topology: &Topology) {
        self.coordinator.follow(topology);
        self.drop_absent_consumers(topology);
        self.start_new_children(topology);
        let gone = self.readers.keys().filter(|queue| topology.queue(**queue).is_none());
        let mut bereft = BTreeSet::new();
        for queue in Vec::from_iter(gone.copied()) {
            for id in self.readers.remove(&queue).unwrap_or_default().groups {
                self.remove_record(id, queue);
                bereft.insert(id);
            }
        }
        bereft.into_iter().for_each(|id| self.remove_if_empty(id));
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn unused(&self, name: &str) -> Result<GroupId> {
        self.get(name).and_then(|group| group.check_unused().map(|()| group.id))
    }

    /// Checks that a group exists, or may be created.
    fn check_creation(&self, name: &str, creation: &Creation) -> Result {
        let automatic = || self.groups.values().filter(|it| it.is_auto_created).count();
        let why = match creation {
            _ if self.ids.contains_key(name) => return Ok(()),
            Creation::Allowed { limit } if automatic() < *limit as usize => return Ok(()),
            Creation::Allowed { limit } => {
                format!("the limit of {limit} automatic groups (group.auto.create.max) is reached")
            }
            Creation::OffForJoins => "group.auto.create is off".into(),
            Creation::OffForCommits => "group.auto.create.on.commit is off".into(),
            Creation::InvalidName(why) => return Err(Error::refused(ErrorKind::InvalidInput, why)),
        };
        let how = "create it first, as \"lastword group create\" does";
        Err(not_found(name, format_args!(", and {why}; {how}")))
    }

    /// The group of this name, which is created as an automatic one if there is none.
    fn insert(&mut self, name: &str) -> &mut Group {
        let id = self.ids.get(name).copied().unwrap_or_else(|| GroupId(self.next_serial()));
        self.groups.entry(id).or_insert_with(|| {
            self.ids.insert(name.into(), id);
            let (name, records, usage) = (name.into(), BTreeMap::new(), self.clock.idle());
            Group { id, name, is_auto_created: true, records, usage }
        })
    }

    /// Takes note that a group has lost its last member, or was used by one that is no member.
    fn become_idle(&mut self, id: GroupId) {
        self.groups.entry(id).and_modify(|group| group.usage = self.clock.idle());
        self.remove_if_empty(id);
    }

    fn remove_if_empty(&mut self, id: GroupId) {
        let has_offsets = |it: &Group| it.records.values().any(|it| it.committed.is_some());
        if self
            .groups
            .get(&id)
            .is_some_and(|it| it.is_auto_created && it.is_idle() && !has_offsets(it))
        {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: GroupId) {
        let Some(group) = self.groups.remove(&id) else { return };
        self.ids.remove(&group.name);
        group.records.into_keys().for_each(|queue| self.remove_record(id, queue));
    }

    fn record(&self, id: GroupId, queue: QueueId) -> Option<&Record> {
        self.groups.get(&id)?.records.get(&queue)
    }

    /// Stores a record that counts as just written.
    fn put_record(&mut self, id: GroupId, queue: QueueId, mut record: Record) {
        let serial = self.next_serial();
        let Some(group) = self.groups.get_mut(&id) else { return };
        let readers = self.readers.entry(queue).or_default();
        let is_new = record.serial.is_none();
        let had_loss = group.records.get(&queue).is_some_and(|old| old.loss.is_some());
        if is_new || had_loss || record.is_unsettled() {
            readers.revision = serial;
        }
        (record.serial, record.written) = (record.serial.or(Some(serial)), Stamp::default());
        readers.groups.insert(id);
        group.records.insert(queue, record);
    }

    fn remove_record(&mut self, id: GroupId, queue: QueueId) {
        self.groups.entry(id).and_modify(|group| _ = group.records.remove(&queue));
        let Some(readers) = self.readers.get_mut(&queue) else { return };
        readers.groups.remove(&id);
        if readers.groups.is_empty() {
            self.readers.remove(&queue);
        }
    }
}
