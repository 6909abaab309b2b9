//! Commits, subscriptions and resets, and what the queues' leaders find of the records.

use std::collections::BTreeSet;

use lastword::ErrorKind;
use serde::{Deserialize, Serialize};

use super::super::super::{QueueId, Result};
use super::super::{TopicState, Topology};
use super::{
    Committed, Creation, Group, GroupId, GroupTable, Loss, Reader, Record, Usage, group_error,
};

/// Bare offsets. Those in queues that are gone are passed over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub group: String,
    pub creation: Creation,
    /// The proposer's wall clock, which ages nothing.
    pub time: i64,
    pub offsets: Vec<(QueueId, Committed)>,
}

/// Some or all of a group in the store from which the cluster was founded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adopted {
    pub name: String,
    pub is_auto_created: bool,
    /// Each with its topic and its queue. The first part has a commit, if any has.
    pub records: Vec<(String, u32, Record)>,
}

/// What a queue's leader has found of one record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub group: GroupId,
    pub queue: QueueId,
    serial: Option<u64>,
    offset: u64,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    /// The tombstones below this were gone before the record held any.
    Settled(u64),
    Lost(Loss),
    /// The leader is less compacted than the one that set the floor, and may still show values that
    /// the tombstones from this offset on delete.
    Lowered(u64),
}

impl Finding {
    pub fn new(group: &Group, queue: QueueId, record: &Record, verdict: Verdict) -> Self {
        Self { group: group.id, queue, serial: record.serial, offset: record.offset, verdict }
    }

    /// Another finding of the same record.
    pub fn with(&self, verdict: Verdict) -> Self {
        Self { verdict, ..*self }
    }
}

/// The queues that splits and merges have made of those for which `is_root` holds.
pub fn descendants(topic: &TopicState, is_root: impl Fn(u32) -> bool) -> BTreeSet<u32> {
    let mut found = BTreeSet::new();
    for reshape in &topic.reshapes {
        if reshape.parents.iter().any(|(parent, _)| found.contains(parent) || is_root(*parent)) {
            found.extend(&reshape.children);
        }
    }
    found
}

impl GroupTable {
    /// Checks that the group exists or may be created, and that no member owns these queues.
    pub fn check_commit(&self, topology: &Topology, commit: &Commit) -> Result {
        self.check_creation(&commit.group, &commit.creation)?;
        let usage = self.find(&commit.group).map(|group| &group.usage);
        let Some(Usage::Consumers(consumers)) = usage else { return Ok(()) };
        let read = BTreeSet::from_iter(consumers.values().map(|it| it.topic_id));
        let mut topics = commit.offsets.iter().filter_map(|it| Some(topology.queue(it.0)?.0));
        topics.find(|topic| read.contains(&topic.id)).map_or(Ok(()), |topic| {
            let text = format_args!("only its members can commit for topic {:?}", topic.name);
            Err(group_error(ErrorKind::InUse, &commit.group, text))
        })
    }

    /// Stores offsets that can no longer be refused, as those of a transaction that has committed.
    pub fn commit_decided(&mut self, topology: &Topology, commit: Commit) {
        self.clock.wall_time = commit.time;
        let group = self.insert(&commit.group);
        let (id, is_idle) = (group.id, group.is_idle());
        for (queue, committed) in commit.offsets {
            if topology.queue(queue).is_some() {
                let record = self.record_or_start(id, queue).after_commit(committed, &self.clock);
                self.put_record(id, queue, record);
                self.hold_descendants(topology, id, queue);
            }
        }
        if is_idle {
            self.become_idle(id);
        }
    }

    /// Kafka's tools reset a group by committing a queue's start while the group is empty. The
    /// proposer has found that it is the start in `restarts`.
    pub(super) fn commit(
        &mut self,
        topology: &Topology,
        commit: Commit,
        restarts: &[QueueId],
    ) -> Result {
        self.check_commit(topology, &commit)?;
        if let Ok(id) = self.unused(&commit.group) {
            restarts.iter().for_each(|queue| self.remove_record(id, *queue));
        }
        self.commit_decided(topology, commit);
        Ok(())
    }

    fn record_or_start(&self, id: GroupId, queue: QueueId) -> Record {
        self.record(id, queue).cloned().unwrap_or_else(|| Record::begun(0, Reader::unsettled(0)))
    }

    /// A tombstone in a queue's descendant may delete a value that the group has read in the queue.
    fn hold_descendants(&mut self, topology: &Topology, id: GroupId, queue: QueueId) {
        let sealed = topology.queue(queue).filter(|(.., state)| state.sealed.is_some());
        let Some((topic, number, _)) = sealed else { return };
        let is_committed = self.record(id, queue).and_then(Record::committed_offset).is_some();
        let children = descendants(topic, |it| it == number).into_iter();
        for child in children.filter_map(|it| Some(topic.queues.get(&it)?.id)) {
            let mut record = self.record_or_start(id, child);
            if record.is_bare() {
                record = record.renewed(&self.clock);
                record.follows_commit |= is_committed;
                self.put_record(id, child, record);
            }
        }
    }

    /// Has the groups that hold a parent's tombstones hold all of its new children's.
    pub(super) fn start_new_children(&mut self, topology: &Topology) {
        let known = self.last_child;
        for topic in topology.topics.values() {
            let id_of = |number: &u32| topic.queues.get(number).map(|queue| queue.id);
            for reshape in &topic.reshapes {
                let children = reshape.children.iter().filter_map(id_of);
                for child in children.filter(|child| Some(*child) > known) {
                    self.last_child = self.last_child.max(Some(child));
                    let parents = reshape.parents.iter().filter_map(|it| id_of(&it.0));
                    parents.for_each(|parent| self.inherit(parent, child));
                }
            }
        }
    }

    fn inherit(&mut self, parent: QueueId, child: QueueId) {
        let bare = self.readers(parent).filter(|(_, record)| record.is_bare());
        let heirs = bare.map(|(group, it)| {
            (group.id, it.follows_commit || it.committed_offset().is_some(), it.written)
        });
        for (id, mut follows_commit, mut written) in Vec::from_iter(heirs) {
            // The other parent of a merge has been here.
            if let Some(other) = self.record(id, child) {
                follows_commit |= other.follows_commit;
                written = std::cmp::min_by_key(written, other.written, |it| self.clock.age(*it));
            }
            let start = Record::begun(0, Reader::Bare { floor: 0, is_settled: true });
            self.put_record(id, child, Record { follows_commit, ..start });
            let record = self.groups.get_mut(&id).and_then(|it| it.records.get_mut(&child));
            record.into_iter().for_each(|record| record.written = written);
        }
    }

    /// Each queue comes with the offset below which a new reader needs no tombstone.
    pub(super) fn subscribe(
        &mut self,
        topology: &Topology,
        id: GroupId,
        queues: &[(QueueId, u64)],
    ) {
        for &(queue, floor) in queues.iter().filter(|it| topology.queue(it.0).is_some()) {
            let record = match self.record(id, queue) {
                None => Record::begun(0, Reader::unsettled(floor)),
                Some(old) if old.is_bare() && old.committed.is_some() => continue,
                Some(old) => old.clone().renewed(&self.clock),
            };
            self.put_record(id, queue, record);
        }
    }

    pub(super) fn reset(
        &mut self,
        topology: &Topology,
        id: GroupId,
        records: Vec<(QueueId, Record)>,
    ) {
        let records = records.into_iter().filter(|it| topology.queue(it.0).is_some());
        for (queue, record) in records {
            let is_bare = record.is_bare();
            self.put_record(id, queue, record);
            if is_bare {
                self.hold_descendants(topology, id, queue);
            }
        }
        self.become_idle(id);
    }

    pub(super) fn adopt(&mut self, topology: &Topology, adopted: Adopted) {
        let group = self.insert(&adopted.name);
        group.is_auto_created = adopted.is_auto_created;
        let id = group.id;
        for (topic, number, record) in adopted.records {
            if let Ok(queue) = topology.topic(&topic).and_then(|topic| topic.queue(number)) {
                self.put_record(id, queue.id, record);
            }
        }
        self.become_idle(id);
    }

    pub(super) fn delete_offsets(&mut self, name: &str, topic: &str, queues: &[QueueId]) -> Result {
        let group = self.get(name)?;
        let is_read = match &group.usage {
            Usage::Idle { .. } => false,
            Usage::Hosted(it) => it.members.values().any(|it| it.topics.contains_key(topic)),
            Usage::Consumers(all) => all.values().any(|it| it.topic == topic),
        };
        if is_read {
            let text = format_args!("it is reading topic {topic:?}; stop its readers first");
            return Err(group_error(ErrorKind::InUse, name, text));
        }
        let id = group.id;
        queues.iter().for_each(|queue| self.remove_record(id, *queue));
        self.remove_if_empty(id);
        Ok(())
    }

    /// The group that a finding is of, if it is marked as having missed a delete in that queue.
    pub fn marked_by(&self, finding: &Finding) -> Option<&Group> {
        self.record(finding.group, finding.queue).filter(|it| it.has_missed_delete())?;
        self.groups.get(&finding.group)
    }

    pub(super) fn note(&mut self, finding: Finding) {
        let group = self.groups.get_mut(&finding.group);
        let record = group.and_then(|group| group.records.get_mut(&finding.queue));
        let Some(record) = record.filter(|it| it.serial == finding.serial) else { return };
        let has_moved = record.offset != finding.offset;
        match (finding.verdict, &mut record.reader) {
            (Verdict::Settled(dropped_to), Reader::Bare { floor, is_settled }) if !*is_settled => {
                (*floor, *is_settled) = (dropped_to.max(*floor), true);
            }
            (Verdict::Lowered(applied_to), Reader::Bare { floor, .. }) => {
                *floor = applied_to.min(*floor);
            }
            // An earlier leader's finding may come late, and must not raise a settled floor.
            (Verdict::Settled(_) | Verdict::Lowered(_), _) => {}
            // Only a bare reader can go on after it has missed a delete.
            (Verdict::Lost(Loss::Passed), _) | (_, Reader::Position(_)) if has_moved => {}
            (Verdict::Lost(loss), _) => {
                if !record.has_missed_delete() {
                    record.loss = Some(loss);
                }
            }
        }
    }
}
