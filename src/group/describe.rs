//! What `describe` and the list of groups report.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::registry::RegistryState;
use super::topic_offsets::committed_offset;
use super::{Assignment, HostedMember, LockedGroup, TopicOffsets, position};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, StoredGroup};
use crate::log::{self, Log, ReadOptions};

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

/// A summary of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// Its name.
    pub name: String,
    /// Where its positions are kept.
    pub kind: GroupKind,
    /// Whether a join or a commit created it. It then goes once it has no offsets and no members.
    pub auto_created: bool,
    /// The topics that it reads or has offsets in, sorted.
    pub topics: Vec<String>,
    /// How many members it has, vanished and hosted ones included.
    pub members: usize,
    /// When a stored group was last used, in milliseconds since 1970. `None` while it is in use.
    pub idle_since: Option<i64>,
    /// Whether its position in any queue is [lost](GroupQueue::lost).
    pub lost: bool,
}

/// A group with its members and its positions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// Its summary.
    pub info: GroupInfo,
    /// The library's own members, in order of topic and name.
    pub members: Vec<GroupMember>,
    /// The members of its [host](crate::Group::host), in order of name.
    pub hosted_members: Vec<HostedMember>,
    /// Every queue of its topics, in order of topic and number. For a topic that will not open, the
    /// queues in which the group has a record.
    pub queues: Vec<GroupQueue>,
    error: Option<ComparableError>,
}

/// An error that compares by its message.
#[derive(Clone, Debug)]
struct ComparableError(Error);

impl PartialEq for ComparableError {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_string() == other.0.to_string()
    }
}

impl Eq for ComparableError {}

impl GroupDescription {
    /// What is wrong with its topics or queues: the first damage that is known or lies just ahead
    /// of the group, or else the first other error.
    pub fn trouble(&self) -> Option<&Error> {
        self.error.as_ref().map(|error| &error.0)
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
    /// The queues that it owns, sealed ones included.
    pub queues: Vec<u32>,
    /// Whether its consumer was dropped without leaving, so that its grace period runs.
    pub vanished: bool,
}

/// A group's position in one queue.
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
    /// The queue's end. `None`, like the lag, if the queue [cannot be
    /// read](GroupDescription::trouble).
    pub end: Option<u64>,
    /// The exact number of messages to the end, from the offset or else from the start.
    pub lag: Option<u64>,
    /// Whether a consumer that resumed here would be told to rebuild. For a group that commits bare
    /// offsets and has missed a delete, it stays set until the group is reset.
    pub lost: bool,
    /// The member that owns the queue.
    pub member: Option<String>,
}

impl GroupInfo {
    /// `None` if there is no such group.
    pub(super) fn of(state: &RegistryState, name: &str) -> Option<Self> {
        let (kind, stored) = (state.kind(name)?, state.stored(name));
        let entries = stored.into_iter().flat_map(StoredGroup::entries);
        let current = entries.filter(|(topic, _, it)| state.is_for_current_topic(topic, it));
        let assigned = state.assignments(name).map(|assignment| assignment.topic.as_str());
        let hosted = state.hosted_members(name);
        let mut topics =
            BTreeSet::from_iter(hosted.iter().flat_map(|it| it.topics.keys()).map(String::as_str));
        topics.retain(|topic| !state.is_missing(topic));
        topics.extend(current.map(|(topic, ..)| topic).chain(assigned));
        let idle_since = stored.and_then(|group| group.meta.idle_since);
        Some(Self {
            name: name.into(),
            kind,
            auto_created: stored.is_some_and(|group| group.meta.auto_created),
            topics: topics.into_iter().map(String::from).collect(),
            members: state.member_count(name),
            idle_since: idle_since.map(|time| state.env.now().wall_at(time)),
            lost: state.is_lost(name),
        })
    }
}

impl GroupDescription {
    /// Unlocks the group before it measures the lags, so that no commit waits for those reads.
    pub(crate) fn of(group: LockedGroup<'_>) -> Result<Self> {
        let (state, name) = (&*group.state, group.name);
        let info = GroupInfo::of(state, name).ok_or_else(|| group.not_found())?;
        let mut members: Vec<_> =
            state.assignments(name).flat_map(Assignment::describe_members).collect();
        members.sort_by(|a, b| a.topic.cmp(&b.topic));
        let hosted = state.hosted_members(name);
        let unmeasured = unmeasured_queues(&group, &info, &hosted);
        drop(group);
        let hosted_members = hosted.into_iter().map(Arc::unwrap_or_clone).collect();
        let (mut queues, mut errors) = (Vec::new(), Vec::new());
        for (mut queue, log) in unmeasured {
            errors.extend(
                log.and_then(|log| queue.measure(&log).and_then(|()| queue.probe(&log))).err(),
            );
            queues.push(queue);
        }
        let first = errors.into_iter().min_by_key(|error| error.kind() != ErrorKind::Damaged);
        Ok(Self { info, members, hosted_members, queues, error: first.map(ComparableError) })
    }
}

/// The group's queues, each with its log, in which the end and the lag are yet to be found.
fn unmeasured_queues(
    group: &LockedGroup<'_>,
    info: &GroupInfo,
    hosted: &[Arc<HostedMember>],
) -> Vec<(GroupQueue, Result<Arc<Log>>)> {
    let mut unmeasured = Vec::new();
    for topic in &info.topics {
        match group.state.catalog.find(topic).and_then(|topic| Ok((topic.logs()?, topic))) {
            Ok((logs, topic)) => unmeasured.extend(
                logs.into_iter()
                    .map(|log| (GroupQueue::of(group.offsets_in(&topic), &log), Ok(log))),
            ),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                let records = group.stored().and_then(|group| group.offsets.get(topic));
                unmeasured.extend(records.into_iter().flatten().map(|(queue, record)| {
                    (GroupQueue::from_record(topic, *queue, Some(record)), Err(error.clone()))
                }));
            }
        }
    }
    let mut owners = HashMap::new();
    for member in hosted {
        for (topic, queues) in &member.topics {
            owners.extend(queues.iter().map(|queue| ((topic.as_str(), *queue), &member.name)));
        }
    }
    for (queue, _) in &mut unmeasured {
        if let Some(owner) = owners.get(&(queue.topic.as_str(), queue.queue)).copied().cloned() {
            queue.member = Some(owner);
        }
    }
    unmeasured
}

impl GroupQueue {
    /// The queues of a [`GroupDescription`], without its search for damage.
    pub(crate) fn all_of(group: LockedGroup<'_>) -> Result<Vec<Self>> {
        let info = GroupInfo::of(&group.state, group.name).ok_or_else(|| group.not_found())?;
        let unmeasured = unmeasured_queues(&group, &info, &group.state.hosted_members(group.name));
        drop(group);
        let measure = |(mut queue, log): (Self, Result<Arc<Log>>)| {
            // A queue that cannot be read is left with no lag.
            _ = log.and_then(|log| queue.measure(&log));
            queue
        };
        Ok(unmeasured.into_iter().map(measure).collect())
    }

    fn from_record(topic: &str, queue: u32, record: Option<&CommittedOffset>) -> Self {
        Self {
            topic: topic.into(),
            queue,
            offset: record.and_then(committed_offset),
            metadata: record.map(|record| record.metadata.clone()).unwrap_or_default(),
            end: None,
            lag: None,
            lost: record.is_some_and(|record| record.info.missed_delete.is_some()),
            member: None,
        }
    }

    /// Fills in everything that needs no read of the log.
    fn of(offsets: TopicOffsets<'_>, log: &Log) -> Self {
        let TopicOffsets { state, group, topic } = offsets;
        let assignment = state.active.get(group).and_then(|it| it.assignments.get(&topic.id()));
        let assigned = assignment.and_then(|assignment| assignment.queues.get(&log.number));
        let stored = Self::from_record(&topic.name, log.number, offsets.get(log.number));
        let handoff = assigned.and_then(|it| it.handoff).filter(|_| stored.offset.is_none());
        Self {
            offset: stored.offset.or(handoff.map(|position| position.offset())),
            lost: handoff.map_or_else(|| offsets.is_lost(log), |it| position::is_lost(log, &it)),
            member: assigned.and_then(|it| it.owner.as_deref()).map(String::from),
            ..stored
        }
    }

    /// Fills in the end and the lag.
    fn measure(&mut self, log: &Log) -> Result<()> {
        self.end = Some(log.offsets()?.end);
        self.lag = Some(position::lag(log, self.offset.unwrap_or(0))?);
        Ok(())
    }

    /// Counting reads too little to find damage, so this tries the read that the group would do next.
    fn probe(&self, log: &Log) -> Result<()> {
        let offset = self.offset.min(self.end).unwrap_or(0);
        // A read stops short of damage without an error, and the one after it fails.
        let next = log::read(log, offset, &ReadOptions::default().max_bytes(PROBE_BYTES))?;
        log::read(log, next.next_offset(), &ReadOptions::default().max_messages(1))?;
        log.health.error().map_or(Ok(()), Err)
    }
}
