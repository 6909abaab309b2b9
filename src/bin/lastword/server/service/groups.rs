//! Operations on consumer groups.

use std::collections::BTreeSet;

use lastword::ErrorKind::{InUse, InvalidInput, NotFound};
use lastword::{CleanupPolicy, GroupInfo, GroupOffset, GroupQueue, HostedGroup, Queue, TopicId};

use super::consumer::check_start;
use super::{Error, Guard, Resource, Result};
use crate::model::Operation::{Delete, Describe, Read};
use crate::model::{GroupList, GroupListParams, GroupQueueReport, GroupReport, GroupSummary};
use crate::model::{MemberReport, Reset, ResetReport, ResetStep, Trouble};
use crate::server::log;

/// The store's limit on the metadata of one offset. One offset over it fails a whole commit.
pub const MAX_OFFSET_METADATA_BYTES: usize = 4096;

/// A topic as a member of a group finds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AssignableTopic {
    pub id: TopicId,
    pub name: String,
    /// In ascending order.
    pub queues: Vec<u32>,
    /// Whether it is compacted and the member may read it, so that it must
    /// [subscribe](Groups::subscribe) first.
    pub holds_tombstones: bool,
}

#[derive(Clone, Debug)]
pub struct Groups {
    pub(super) guard: Guard,
}

impl Groups {
    fn sees_topic(&self, topic: &str) -> bool {
        self.guard.sees(Resource::Topic(topic))
    }

    pub fn list(&self) -> Result<Vec<GroupInfo>> {
        self.guard.groups()
    }

    pub fn summaries(&self, params: &GroupListParams) -> Result<GroupList> {
        let mut groups = self.list()?;
        if let Some(name) = &params.topic {
            self.guard.topic(Describe, name)?;
            groups.retain(|group| group.topics.contains(name));
        }
        let with_lag = |info: GroupInfo| match params.lag.then(|| self.describe(&info.name)) {
            Some(Ok(GroupReport { summary, members, queues, .. })) => GroupSummary {
                lag: queues.iter().map(|queue| queue.lag).sum(),
                member_count: Some(members.len()),
                ..summary
            },
            _ => summary(info),
        };
        Ok(GroupList { groups: groups.into_iter().map(with_lag).collect() })
    }

    /// A topic or a queue that cannot be read is in the report's `trouble`, and hides no other.
    pub fn describe(&self, name: &str) -> Result<GroupReport> {
        let mut group = self.guard.group(Describe, name)?.describe().map_err(Error::Group)?;
        // The trouble may be that of a topic which the caller does not see, and name it.
        let sees_all = group.info.topics.iter().all(|topic| self.sees_topic(topic));
        let trouble = Trouble::of(group.trouble().filter(|_| sees_all));
        group.info.topics.retain(|topic| self.sees_topic(topic));
        group.queues.retain(|queue| self.sees_topic(&queue.topic));
        let own = group.members.into_iter().map(|it| MemberReport {
            member: it.name,
            client_id: None,
            host: None,
            assignment: [(it.topic, it.queues)].into(),
        });
        let hosted = group.hosted_members.into_iter().map(|it| MemberReport {
            member: it.name,
            client_id: it.client_id,
            host: it.address,
            assignment: it.topics.into_iter().filter(|(_, queues)| !queues.is_empty()).collect(),
        });
        let mut members = Vec::from_iter(own.chain(hosted));
        members.iter_mut().for_each(|it| it.assignment.retain(|topic, _| self.sees_topic(topic)));
        let queues = group.queues.into_iter().map(|it| GroupQueueReport {
            member: it.member,
            topic: it.topic,
            queue: it.queue,
            offset: it.offset,
            end: it.end,
            lag: it.lag,
            lost: it.lost,
            metadata: it.metadata,
        });
        Ok(GroupReport { summary: summary(group.info), queues: queues.collect(), members, trouble })
    }

    /// Its offset and lag in each queue. Unlike [`Self::describe`], it looks for no damage.
    pub fn queues(&self, name: &str) -> Result<Vec<GroupQueue>> {
        let mut queues = self.guard.group(Describe, name)?.queues().map_err(Error::Group)?;
        queues.retain(|queue| self.sees_topic(&queue.topic));
        Ok(queues)
    }

    pub fn create(&self, name: &str) -> Result {
        self.guard.group(Read, name)?.create().map_err(Error::Group)?;
        tracing::info!(group = name, "created a group");
        Ok(())
    }

    pub fn reset(&self, name: &str, reset: &Reset) -> Result<ResetReport> {
        let group = self.guard.group(Read, name)?;
        check_start(reset.to, reset.queue, &self.guard.topic(Read, &reset.topic)?)?;
        let plan = group.plan_reset(&reset.topic, reset.queue, reset.to.seek(self.guard.now()))?;
        if !reset.dry_run {
            plan.apply()?;
            let Reset { topic, queue, to, .. } = reset;
            tracing::info!(group = name, topic, queue, %to, "reset a group");
        }
        let steps =
            plan.queues().iter().map(|it| ResetStep { queue: it.queue, from: it.from, to: it.to });
        Ok(ResetReport { queues: steps.collect() })
    }

    pub fn exists(&self, name: &str) -> Result<bool> {
        match self.guard.group(Describe, name).and_then(|it| it.offsets().map_err(Error::Group)) {
            Err(Error::Group(error)) if matches!(error.kind(), NotFound | InvalidInput) => {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }

    /// Claims a group for members whose queues a protocol assigns, until the result is dropped.
    pub fn host(&self, name: &str) -> Result<HostedGroup> {
        self.guard.group(Read, name)?.host().map_err(|error| match error.kind() {
            InUse => Error::GroupHasOwnMembers(name.into()),
            _ => Error::Group(error),
        })
    }

    /// Makes the tombstones of `topics` wait for a hosted group, and returns those topics that the
    /// caller can read. Call it before a member reads them.
    pub fn subscribe(
        &self,
        name: &str,
        topics: impl IntoIterator<Item = String>,
    ) -> Result<BTreeSet<String>> {
        let mut readable = BTreeSet::new();
        // A topic that is missing, forbidden or cannot be opened yields nothing to read.
        let can_read = |it: &str| self.may_read(it) && self.guard.topic(Read, it).is_ok();
        for topic in topics.into_iter().filter(|topic| can_read(topic)) {
            match self.guard.group(Read, name)?.subscribe(&topic) {
                Ok(()) => _ = readable.insert(topic),
                Err(error) if error.kind() == NotFound => {}
                Err(error) => return Err(Error::Group(error)),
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

    /// Stores all of the offsets with one sync.
    pub fn commit(&self, name: &str, offsets: &[GroupOffset]) -> Result {
        let group = self.guard.group(Read, name)?;
        offsets.iter().try_for_each(|it| self.guard.check(Read, Resource::Topic(&it.topic)))?;
        group.commit(offsets).map_err(Error::Group)
    }

    /// An unknown group has none: a consumer asks before its first commit has created the group.
    pub fn offsets(&self, name: &str) -> Result<Vec<GroupOffset>> {
        let mut offsets = match self.guard.group(Describe, name)?.offsets() {
            Err(error) if error.kind() == NotFound => Vec::new(),
            found => found.map_err(Error::Group)?,
        };
        offsets.retain(|offset| self.sees_topic(&offset.topic));
        Ok(offsets)
    }

    /// The topics and queues for which an open transaction may yet commit an offset. Call it before
    /// [`Self::offsets`], so that a transaction that commits in between is in one answer or both.
    pub fn undecided_offsets(&self, name: &str) -> Result<Vec<(String, u32)>> {
        let mut all =
            self.guard.group(Describe, name)?.undecided_offsets().map_err(Error::Group)?;
        all.retain(|(topic, _)| self.sees_topic(topic));
        Ok(all)
    }

    /// Queues in which the group has no offset are passed over.
    pub fn delete_offsets(&self, name: &str, topic: &str, queues: &[u32]) -> Result {
        let group = self.guard.group(Delete, name)?;
        self.guard.check(Read, Resource::Topic(topic))?;
        match group.delete_offsets(topic, queues) {
            Ok(()) => tracing::info!(group = name, topic, "deleted offsets"),
            Err(error) if error.kind() == InUse => return Err(Error::GroupReadsTopic(error)),
            // The group goes with its last offsets, and a topic takes its offsets with it.
            Err(error) if error.kind() == NotFound => {}
            Err(error) => return Err(Error::Group(error)),
        }
        Ok(())
    }

    pub fn delete(&self, name: &str) -> Result {
        self.guard.group(Delete, name)?.delete().map_err(Error::Group)?;
        tracing::info!(group = name, "deleted a group");
        Ok(())
    }

    /// Logs the groups that were marked as lost before this run. The store logs later ones.
    pub fn log_lost(&self) {
        let groups = self.list().map_err(log::error).unwrap_or_default();
        for GroupInfo { name, .. } in groups.iter().filter(|group| group.lost) {
            tracing::warn!(
                "group {name:?} may have missed a delete; discard what it has built, and reset it"
            );
        }
    }
}

fn summary(info: GroupInfo) -> GroupSummary {
    let GroupInfo { name: group, auto_created, topics, idle_since, lost, .. } = info;
    GroupSummary { group, auto_created, topics, idle_since, lost, lag: None, member_count: None }
}
