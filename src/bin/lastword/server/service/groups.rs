//! Operations on consumer groups. The store has their offsets, and each protocol their members.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use lastword::ErrorKind::{InvalidInput, NotFound};
use lastword::{GroupHold, GroupInfo, GroupOffset, GroupQueue, Store};

use super::consumer::check_start;
use super::{Error, Result};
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
    pub(super) store: Store,
    pub(super) clients: Option<Arc<dyn ClientMembers>>,
}

impl Groups {
    pub fn list(&self) -> Result<Vec<GroupInfo>> {
        self.store.groups().map_err(Error::Group)
    }

    pub fn summaries(&self, params: &GroupListParams) -> Result<GroupList> {
        self.release_idle();
        let mut groups = self.list()?;
        if let Some(name) = &params.topic {
            self.store.topic(name)?;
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
        let group =
            self.store.group(name).and_then(|group| group.describe()).map_err(Error::Group)?;
        let trouble = Trouble::of(group.trouble());
        let own = group.members.into_iter().map(|it| MemberReport {
            member: it.name,
            client_id: None,
            host: None,
            assignment: [(it.topic, it.queues)].into(),
        });
        let members = Vec::from_iter(own.chain(self.client_members(name)));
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
        self.store.group(name).and_then(|group| group.queues()).map_err(Error::Group)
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
        self.store.group(name).and_then(|group| group.create()).map_err(Error::Group)?;
        tracing::info!(group = name, "created a group");
        Ok(())
    }

    pub fn reset(&self, name: &str, reset: &Reset) -> Result<ResetReport> {
        self.release_idle();
        check_start(reset.to, reset.queue, &self.store.topic(&reset.topic)?)?;
        let plan = self.store.group(name)?.plan_reset(
            &reset.topic,
            reset.queue,
            reset.to.seek(self.store.now()),
        )?;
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
        match self.store.group(name).and_then(|group| group.offsets()) {
            Err(error) if matches!(error.kind(), NotFound | InvalidInput) => Ok(false),
            found => found.map(|_| true).map_err(Error::Group),
        }
    }

    /// Keeps a group's offsets from expiring until the hold is dropped, and makes the tombstones
    /// of `topics` wait for the group. Call it before a member can read those topics.
    pub fn hold(&self, name: &str, topics: impl IntoIterator<Item = String>) -> Result<GroupHold> {
        let group = self.store.group(name).map_err(Error::Group)?;
        let hold = group.hold().map_err(Error::Group)?;
        // The store's own members know nothing of a client's queues, and only they could commit.
        if group.member_count().map_err(Error::Group)? > 0 {
            return Err(Error::GroupHasOwnMembers(name.into()));
        }
        // A topic that is missing or cannot be opened yields nothing to read.
        let mut readable = topics.into_iter().filter(|topic| self.store.topic(topic).is_ok());
        readable.try_for_each(|topic| group.subscribe(&topic)).map(|()| hold).map_err(Error::Group)
    }

    /// Stores all of the offsets with one sync.
    pub fn commit(&self, name: &str, offsets: &[GroupOffset]) -> Result {
        self.store.group(name).and_then(|group| group.commit(offsets)).map_err(Error::Group)
    }

    /// An unknown group has none: a consumer asks before its first commit has created the group.
    pub fn offsets(&self, name: &str) -> Result<Vec<GroupOffset>> {
        match self.store.group(name).and_then(|group| group.offsets()) {
            Err(error) if error.kind() == NotFound => Ok(Vec::new()),
            found => found.map_err(Error::Group),
        }
    }

    /// The topics and queues for which an open transaction may yet commit an offset. Call it before
    /// [`Self::offsets`], so that a transaction that commits in between is in one answer or both.
    pub fn undecided_offsets(&self, name: &str) -> Result<Vec<(String, u32)>> {
        self.store.group(name).and_then(|group| group.undecided_offsets()).map_err(Error::Group)
    }

    pub fn delete(&self, name: &str) -> Result {
        self.release_idle();
        self.store.group(name).and_then(|group| group.delete()).map_err(Error::Group)?;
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
