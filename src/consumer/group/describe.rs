//! What can be seen of a group.

use std::collections::BTreeSet;

use super::registry::{Session, offset, unknown};
use super::{Group, Team};
use crate::consumer::cursor::{is_lost, lag};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, StoredGroup};
use crate::queue::ReadOptions;
use crate::topic::Queue;

/// How far past a group's offset a description looks for damage.
const PROBE_BYTES: usize = 64 << 10;

/// Where a group's positions are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupKind {
    /// In the store.
    Stored,
    /// In its members' checkpoints. The group itself is only in memory.
    Checkpoint,
}

/// A group in brief.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// Its name.
    pub name: String,
    /// Where its positions are kept.
    pub kind: GroupKind,
    /// Whether a join or a commit created it. Such a group goes once it has neither offsets nor
    /// members.
    pub auto_created: bool,
    /// The topics that it reads or has offsets in, sorted.
    pub topics: Vec<String>,
    /// How many members it has, vanished ones included.
    pub members: usize,
    /// When a stored group was last used, in milliseconds since 1970. `None` while it is in use.
    pub idle_since: Option<i64>,
    /// Whether a stored place of it is [lost](GroupQueue::lost).
    pub lost: bool,
}

/// A group in full.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The group in brief.
    pub info: GroupInfo,
    /// Its members, in order of topic and name.
    pub members: Vec<GroupMember>,
    /// Every queue of its topics, in order of topic and number. A topic that will not open has
    /// those in which the group has a place.
    pub queues: Vec<GroupQueue>,
    trouble: Option<Trouble>,
}

/// An error that compares by what it says.
#[derive(Clone, Debug)]
struct Trouble(Error);

impl PartialEq for Trouble {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_string() == other.0.to_string()
    }
}

impl Eq for Trouble {}

impl GroupDescription {
    /// What is wrong with its topics or queues: the first damage that is known or lies just ahead
    /// of the group, or else the first other error.
    pub fn trouble(&self) -> Option<&Error> {
        self.trouble.as_ref().map(|trouble| &trouble.0)
    }
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// Its name.
    pub name: String,
    /// The topic that it reads.
    pub topic: String,
    /// The queues that it holds, sealed ones included.
    pub queues: Vec<u32>,
    /// Whether its consumer was dropped without leaving, so that its grace period runs.
    pub vanished: bool,
}

/// A group's place in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupQueue {
    /// The topic's name.
    pub topic: String,
    /// The queue's number.
    pub queue: u32,
    /// The committed offset, if there is one.
    pub offset: Option<u64>,
    /// What was committed with it.
    pub metadata: String,
    /// The queue's end. `None`, like the lag, if the queue [cannot be read](GroupDescription::trouble).
    pub end: Option<u64>,
    /// The true number of messages from the offset, or from the start if there is none, to the end.
    pub lag: Option<u64>,
    /// Whether a consumer that resumed here would be told to rebuild. For a group that commits bare
    /// offsets and has missed a delete, it stays set until the group is reset.
    pub lost: bool,
    /// The member that holds it.
    pub member: Option<String>,
}

impl Group {
    /// Its members, and its offset and lag in every queue of the topics that it reads. A topic or a
    /// queue that cannot be read hides no other: see [`GroupDescription::trouble`].
    pub fn describe(&self) -> Result<GroupDescription> {
        let (session, name) = (self.session()?, self.name());
        let info = session.info(name).ok_or_else(|| unknown(name))?;
        let mut members: Vec<_> = session.teams(name).flat_map(Team::roster).collect();
        members.sort_by(|a, b| a.topic.cmp(&b.topic));
        let mut places = Vec::new();
        for topic in &info.topics {
            match session.topic(topic).and_then(|topic| topic.queues()) {
                Ok(all) => {
                    places.extend(all.into_iter().map(|it| (session.place(name, &it), Ok(it))))
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    places.extend(session.places(name, topic).map(|it| (it, Err(error.clone()))));
                }
            }
        }
        // Counting reads files, which no commit should wait for.
        drop(session);
        let (mut queues, mut errors) = (Vec::new(), Vec::new());
        for (mut place, queue) in places {
            errors.extend(queue.and_then(|queue| place.measure(&queue)).err());
            queues.push(place);
        }
        let first = errors.into_iter().min_by_key(|error| error.kind() != ErrorKind::Damaged);
        Ok(GroupDescription { info, members, queues, trouble: first.map(Trouble) })
    }
}

impl GroupQueue {
    /// All that a group's record says by itself.
    fn new(topic: &str, queue: u32, record: Option<&CommittedOffset>) -> Self {
        Self {
            topic: topic.into(),
            queue,
            offset: record.and_then(offset),
            metadata: record.map(|record| record.metadata.clone()).unwrap_or_default(),
            end: None,
            lag: None,
            lost: record.is_some_and(|record| record.info.missed_delete.is_some()),
            member: None,
        }
    }

    /// Counting reads little, so it also tries what the group would read next.
    fn measure(&mut self, queue: &Queue) -> Result<()> {
        let (offset, end) = (self.offset.unwrap_or(0), queue.offsets()?.end);
        self.end = Some(end);
        self.lag = Some(lag(queue, offset)?);
        // A read stops short of damage without an error, and the one after it fails.
        let next = queue.read(offset.min(end), ReadOptions::default().max_bytes(PROBE_BYTES))?;
        queue.read(next.next_offset(), ReadOptions::default().max_messages(1))?;
        queue.log().trouble().map_or(Ok(()), Err)
    }
}

impl Team {
    fn roster(&self) -> impl Iterator<Item = GroupMember> {
        self.members.keys().map(|name| {
            let held = self.slots.iter().filter(|(_, slot)| slot.holder.as_ref() == Some(name));
            GroupMember {
                name: name.to_string(),
                topic: self.topic.clone(),
                queues: held.map(|(queue, _)| *queue).collect(),
                vanished: self.vanished.contains_key(name),
            }
        })
    }
}

impl Session<'_> {
    fn teams(&self, name: &str) -> impl Iterator<Item = &Team> {
        self.state.live.get(name).into_iter().flat_map(|live| live.teams.values())
    }

    /// Whether an offset is for the topic that has this name now, or may be.
    pub(super) fn is_current(&self, topic: &str, committed: &CommittedOffset) -> bool {
        match self.store.catalog.find(topic) {
            Ok(core) => core.id() == committed.topic,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    pub(super) fn info(&self, name: &str) -> Option<GroupInfo> {
        let (kind, stored) = (self.kind(name)?, self.stored(name));
        let entries = stored.into_iter().flat_map(StoredGroup::entries);
        let current = entries.filter(|(topic, _, committed)| self.is_current(topic, committed));
        let read = self.teams(name).map(|team| team.topic.as_str());
        let topics: BTreeSet<_> = current.map(|(topic, ..)| topic).chain(read).collect();
        Some(GroupInfo {
            name: name.into(),
            kind,
            auto_created: stored.is_some_and(|group| group.meta.auto_created),
            topics: topics.into_iter().map(String::from).collect(),
            members: self.teams(name).map(|team| team.members.len()).sum(),
            idle_since: stored
                .and_then(|group| group.meta.idle_since)
                .map(|time| self.store.dir.env.now().wall_at(time)),
            lost: self.is_lost(name),
        })
    }

    /// All of a group's place in a queue that takes no reading.
    fn place(&self, name: &str, queue: &Queue) -> GroupQueue {
        let (topic, number) = (queue.topic(), queue.number());
        let team = self.state.live.get(name).and_then(|live| live.teams.get(&topic.id()));
        let slot = team.and_then(|team| team.slots.get(&number));
        let record = self.committed(name, (topic.name(), topic.id()), number);
        let stored = GroupQueue::new(topic.name(), number, record);
        let handed = slot.and_then(|slot| slot.handed).filter(|_| stored.offset.is_none());
        GroupQueue {
            offset: stored.offset.or(handed.map(|position| position.offset())),
            lost: handed.map_or_else(|| self.is_lost_in(name, queue), |it| is_lost(queue, &it)),
            member: slot.and_then(|slot| slot.holder.as_deref()).map(String::from),
            ..stored
        }
    }

    /// What is stored of a group's places in a topic.
    fn places(&self, name: &str, topic: &str) -> impl Iterator<Item = GroupQueue> {
        let records = self.stored(name).and_then(|group| group.offsets.get(topic));
        let place = move |(queue, record): (&u32, _)| GroupQueue::new(topic, *queue, Some(record));
        records.into_iter().flatten().map(place)
    }
}
