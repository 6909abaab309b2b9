//! A member that reads through this node, for HTTP or the command line.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lastword::{Bytes, Checkpoint, Position, Topic, TopicId, balance_queues};
use tokio::time::sleep;

use super::super::metadata::groups::{ConsumerChange, ConsumerId, Creation, Group, GroupChange};
use super::super::metadata::groups::{Reader, Record, descendants};
use super::super::metadata::{State, TopicState};
use super::super::{Error, QueueId, Result};
use super::ClusterGroups;

/// How often a node looks for members that it no longer has, as after a restart.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// It leaves its group soon after it is dropped.
pub struct Consumer {
    groups: Arc<ClusterGroups>,
    group: String,
    topic: TopicId,
    id: ConsumerId,
}

/// The queues that a member may read now.
#[derive(Debug)]
pub struct Share {
    pub queues: BTreeMap<u32, Resume>,
    /// False while a queue that is to be its own is still another member's.
    pub is_complete: bool,
}

/// Where a member begins in a queue that is new to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resume {
    /// Wherever its client has asked for.
    Fresh,
    /// At the start, since the group has committed elsewhere in the topic.
    Earliest,
    /// At the first offset and with need of every tombstone, since the group has read an ancestor.
    Inherited,
    /// An earlier member began here, and committed nothing.
    Began(Position),
    Committed(Position),
    /// A bare offset.
    Offset(u64),
    /// The group has missed a delete, or retention has passed it.
    Lost,
}

/// A group's progress in one topic.
struct Progress<'a> {
    topic: &'a TopicState,
    group: &'a Group,
    owners: BTreeMap<u32, ConsumerId>,
    /// The queues that have an unfinished ancestor.
    blocked: BTreeSet<u32>,
}

impl<'a> Progress<'a> {
    fn new(topic: &'a TopicState, group: &'a Group) -> Self {
        let owned =
            group.consumers().flat_map(|(id, it)| it.queues.iter().map(move |it| (*it, id)));
        let owned = BTreeMap::from_iter(owned);
        let owners = topic.queues.iter().filter_map(|(at, it)| Some((*at, *owned.get(&it.id)?)));
        let unblocked = Self { topic, group, owners: owners.collect(), blocked: BTreeSet::new() };
        Self { blocked: descendants(topic, |number| !unblocked.is_finished(number)), ..unblocked }
    }

    fn record(&self, number: u32) -> Option<&'a Record> {
        self.group.records.get(&self.topic.queues.get(&number)?.id)
    }

    fn is_finished(&self, number: u32) -> bool {
        let sealed = self.topic.queues.get(&number).and_then(|queue| queue.sealed);
        let record = self.record(number).filter(|record| record.loss.is_none());
        record.and_then(Record::committed_offset).zip(sealed).is_some_and(|(at, it)| at >= it.end)
    }

    /// Of the blocked queues, those that whoever reads `queues` can read after them, in order.
    fn with_children(
        &self,
        mut queues: BTreeSet<u32>,
        may_take: impl Fn(u32) -> bool,
    ) -> BTreeSet<u32> {
        queues.retain(|number| !self.blocked.contains(number) && may_take(*number));
        for &child in self.blocked.iter().filter(|child| may_take(**child)) {
            let is_done = |parent| self.is_finished(parent) && !self.blocked.contains(&parent);
            if self.topic.parents(child).iter().all(|(it, _)| is_done(*it) || queues.contains(it)) {
                queues.insert(child);
            }
        }
        queues
    }

    /// The queues that a member is to have.
    fn target(&self, member: ConsumerId) -> BTreeSet<u32> {
        let open = self.topic.queues.keys().copied();
        let open = open.filter(|it| !self.blocked.contains(it) && !self.is_finished(*it));
        let mut owners = BTreeMap::from_iter(open.map(|it| (it, self.owners.get(&it).copied())));
        let members = self.group.consumers().filter(|(_, it)| it.topic_id == self.topic.id);
        balance_queues(members.map(|(id, _)| (id, 0)), owners.values_mut());
        let own = owners.into_iter().filter(|(_, owner)| *owner == Some(member));
        self.with_children(own.map(|(number, _)| number).collect(), |_| true)
    }

    fn share(&self, member: ConsumerId) -> Result<Share> {
        let is_own = |number| self.owners.get(&number) == Some(&member);
        let target = self.target(member);
        let readable = self.with_children(target.clone(), is_own);
        let has_committed =
            |number: &u32| self.record(*number).is_some_and(|it| it.committed.is_some());
        let otherwise = if self.topic.queues.keys().any(has_committed) {
            Resume::Earliest
        } else {
            Resume::Fresh
        };
        let has_read =
            |number| self.record(number).is_some_and(|it| !it.is_bare()) || has_committed(&number);
        let inherited = descendants(self.topic, has_read);
        let resume = |number| {
            let otherwise = if inherited.contains(&number) { Resume::Inherited } else { otherwise };
            let resume = self.record(number).map(|it| resume(number, it)).transpose()?;
            Ok((number, resume.flatten().unwrap_or(otherwise)))
        };
        let is_complete = readable == target;
        Ok(Share { queues: readable.into_iter().map(resume).collect::<Result<_>>()?, is_complete })
    }
}

/// `None` where Kafka's clients have only begun, which matters only if they have missed a delete.
fn resume(number: u32, record: &Record) -> Result<Option<Resume>> {
    Ok(match (&record.reader, record.committed_offset()) {
        (Reader::Bare { .. }, _) if record.loss.is_some() => Some(Resume::Lost),
        (Reader::Bare { .. }, offset) => offset.map(Resume::Offset),
        (Reader::Position(bytes), offset) => {
            let resume = if offset.is_some() { Resume::Committed } else { Resume::Began };
            Checkpoint::from_bytes(bytes)?.get(number).map(resume)
        }
    })
}

pub(super) async fn remove_ended_consumers(groups: &ClusterGroups) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let ended = groups.read(|state| {
            let (alive, mut ended) = (groups.consumers.lock(), Vec::new());
            for group in state.groups.all() {
                let own = group.consumers().filter(|(_, it)| it.node == groups.replicas.me);
                let gone = own.filter(|(id, _)| !alive.contains(id));
                ended.extend(gone.map(|(id, _)| (group.name.clone(), id)));
            }
            ended
        });
        let leave =
            |(name, id)| groups.propose(GroupChange::Consumer(name, id, ConsumerChange::Leave));
        futures_util::future::join_all(Vec::from_iter(ended.into_iter().map(leave))).await;
    }
}

impl Consumer {
    pub(super) async fn join(
        groups: &Arc<ClusterGroups>,
        group: &str,
        topic: &Topic,
    ) -> Result<Self> {
        let (id, topic) = (ConsumerId(groups.replicas.host.random()), topic.id());
        groups.consumers.lock().insert(id);
        let consumer = Self { groups: Arc::clone(groups), group: group.into(), topic, id };
        let creation = groups.creation(group, Creation::OffForJoins);
        let join = ConsumerChange::Join { node: groups.replicas.me, topic, creation };
        consumer.change(join).await.map(|()| consumer)
    }

    /// Each change does no harm if it happens twice.
    async fn change(&self, change: ConsumerChange) -> Result {
        let change = GroupChange::Consumer(self.group.clone(), self.id, change);
        let mut retries = self.groups.replicas.retries();
        while let Err(error) = self.groups.propose(change.clone()).await {
            retries.wait(error.repeatable()).await?;
        }
        Ok(())
    }

    fn read<T>(&self, read: impl FnOnce(Progress<'_>, u64) -> Result<T>) -> Result<T> {
        self.groups.read(|State { topology, groups, .. }| {
            let topic = topology.topic_with_id(self.topic)?;
            let (group, consumer) = groups.consumer(&self.group, self.id)?;
            read(Progress::new(topic, group), consumer.requests)
        })
    }

    /// Gives up the queues that are to be another member's, and takes those that have become free.
    /// Call it when all that was delivered is committed, or never will be.
    pub async fn rebalance(&self) -> Result<Share> {
        self.groups.replicas.check_quorum()?;
        let request = self.read(|progress, requests| {
            let is_free = |number| progress.owners.get(&number).is_none_or(|it| *it == self.id);
            let wanted = progress.with_children(progress.target(self.id), is_free);
            let owned = progress.owners.iter().filter(|(_, owner)| **owner == self.id);
            if owned.map(|(number, _)| number).eq(&wanted) {
                return Ok(None);
            }
            let queues = wanted.into_iter().map(|number| Ok(progress.topic.queue(number)?.id));
            Ok(Some(ConsumerChange::Own { queues: queues.collect::<Result<_>>()?, requests }))
        });
        if let Some(change) = request? {
            self.change(change).await?;
        }
        self.read(|progress, _| progress.share(self.id))
    }

    /// Records where it starts in queues that the group is new to, since it knows values from then on.
    pub async fn begin(&self, positions: &[Position]) -> Result {
        self.store(positions, ConsumerChange::Begin).await
    }

    /// It fails with [`Fenced`](lastword::ErrorKind::Fenced) unless it owns the queues.
    pub async fn commit(&self, positions: &[Position]) -> Result {
        self.store(positions, ConsumerChange::Commit).await
    }

    async fn store(
        &self,
        positions: &[Position],
        change: fn(Vec<(QueueId, u64, Bytes)>) -> ConsumerChange,
    ) -> Result {
        let mut changed = Vec::new();
        self.groups.read(|State { topology, groups, .. }| {
            let topic = topology.topic_with_id(self.topic)?;
            let (group, _) = groups.consumer(&self.group, self.id)?;
            for position in positions {
                let Ok(queue) = topic.queue(position.queue()) else { continue };
                let bytes = Bytes::from(Checkpoint::from(*position).to_bytes());
                let stored = group.records.get(&queue.id).filter(|it| it.committed.is_some());
                if stored.is_none_or(|it| it.reader != Reader::Position(bytes.clone())) {
                    changed.push((queue.id, position.offset(), bytes));
                }
            }
            Ok::<_, Error>(())
        })?;
        if changed.is_empty() { Ok(()) } else { self.change(change(changed)).await }
    }

    /// Returns once its queues are free.
    pub async fn leave(self) -> Result {
        self.change(ConsumerChange::Leave).await
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.groups.consumers.lock().remove(&self.id);
    }
}
