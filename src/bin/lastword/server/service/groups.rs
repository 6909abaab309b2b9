//! Operations on consumer groups. The store has their offsets, and each protocol their members.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use lastword::ErrorKind::{InvalidInput, NotFound};
use lastword::{GroupHold, GroupInfo, GroupOffset, GroupQueue};

use super::consumer::check_start;
use super::{Error, Guard, Resource, Result};
use crate::model::Operation::{Delete, Describe, Read};
use crate::model::{GroupList, GroupListParams, GroupQueueReport, GroupReport, GroupSummary};
use crate::model::{MemberReport, Reset, ResetReport, ResetStep, Trouble};
use crate::server::log;

/// The store's limit on the metadata of one offset. One offset over it fails a whole commit.
pub const MAX_OFFSET_METADATA_BYTES: usize = 4096;

/// Knows the members of groups whose queues a protocol assigns, and not the engine.
pub trait ClientMembers: Debug + Send + Sync {
    fn members(&self, group: &str) -> Vec<MemberReport>;

    /// Lets go of the groups whose last member has just left, so that they are not in use.
    fn release_idle(&self);
}

#[derive(Clone, Debug)]
pub struct Groups {
    guard: Guard,
    pub(super) clients: Option<Arc<dyn ClientMembers>>,
}

impl Groups {
    pub(super) fn new(guard: Guard) -> Self {
        Self { guard, clients: None }
    }

    pub(super) fn with_guard(&self, guard: Guard) -> Self {
        Self { guard, clients: self.clients.clone() }
    }

    fn sees_topic(&self, topic: &str) -> bool {
        self.guard.sees(Resource::Topic(topic))
    }

    pub fn list(&self) -> Result<Vec<GroupInfo>> {
        self.guard.groups()
    }

    pub fn summaries(&self, params: &GroupListParams) -> Result<GroupList> {
        self.release_idle();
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
        self.release_idle();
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
        let mut members = Vec::from_iter(own.chain(self.client_members(name)));
        members.iter_mut().for_each(|it| it.assignment.retain(|topic, _| self.sees_topic(topic)));
        let mut owners = HashMap::new();
        for MemberReport { member, assignment, .. } in &members {
            for (topic, queues) in assignment {
                owners.extend(queues.iter().map(|queue| ((topic.as_str(), *queue), member)));
            }
        }
        let queues = group.queues.into_iter().map(|it| GroupQueueReport {
            member: owners.get(&(&it.topic, it.queue)).map(|member| member.to_string()),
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

    pub fn member_count(&self, group: &GroupInfo) -> usize {
        group.members + self.client_members(&group.name).len()
    }

    pub(super) fn client_members(&self, name: &str) -> Vec<MemberReport> {
        self.clients.as_ref().map(|clients| clients.members(name)).unwrap_or_default()
    }

    fn release_idle(&self) {
        self.clients.iter().for_each(|clients| clients.release_idle());
    }

    pub fn create(&self, name: &str) -> Result {
        self.guard.group(Read, name)?.create().map_err(Error::Group)?;
        tracing::info!(group = name, "created a group");
        Ok(())
    }

    pub fn reset(&self, name: &str, reset: &Reset) -> Result<ResetReport> {
        self.release_idle();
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

    /// Keeps a group's offsets from expiring until the hold is dropped, and makes the tombstones
    /// of `topics` wait for the group. Call it before a member can read those topics.
    pub fn hold(&self, name: &str, topics: impl IntoIterator<Item = String>) -> Result<GroupHold> {
        let group = self.guard.group(Read, name)?;
        let hold = group.hold().map_err(Error::Group)?;
        // The store's own members know nothing of a client's queues, and only they could commit.
        if group.member_count().map_err(Error::Group)? > 0 {
            return Err(Error::GroupHasOwnMembers(name.into()));
        }
        // A topic that is missing, forbidden or cannot be opened yields nothing to read.
        let mut readable = topics.into_iter().filter(|topic| self.guard.topic(Read, topic).is_ok());
        readable.try_for_each(|topic| group.subscribe(&topic)).map(|()| hold).map_err(Error::Group)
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

    pub fn delete(&self, name: &str) -> Result {
        self.release_idle();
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
