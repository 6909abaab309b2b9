//! Operations on consumer groups.
//!
//! ```text
//! local       the groups of a single node
//! replicated  those of a cluster
//! hosted      what the coordinator of Kafka's groups does to them
//! ```

mod hosted;
mod local;
mod replicated;

use lastword::Seek;

use super::consumer::check_start;
use super::{Guard, Resource, Result};
use crate::model::Operation::{self, Delete, Describe, Read};
use crate::model::{GroupList, GroupListParams, GroupQueueReport, GroupReport, GroupSummary};
use crate::model::{Reset, ResetReport, ResetStep, Trouble};
pub use crate::server::cluster::groups::{EpochOffset, Offsets};
use crate::server::log;
pub use hosted::{AssignableTopic, CoordinatorPlace, CoordinatorTerm, GroupClaim};
pub use hosted::{InheritedGroup, ProtocolGroup};

/// The store's limit on the metadata of one offset. One offset over it fails a whole commit.
pub const MAX_OFFSET_METADATA_BYTES: usize = 4096;

pub struct ListedGroup {
    pub summary: GroupSummary,
    pub members: usize,
}

/// Where the groups are kept. Callers have checked the permission, and every call blocks.
pub trait GroupStore {
    /// In order of name.
    fn list(&self) -> Result<Vec<ListedGroup>>;

    /// A topic or a queue that cannot be read is in the report's `trouble`, and hides no other.
    fn describe(&self, name: &str) -> Result<GroupReport>;

    /// The queues of each report, or `None` if the group cannot be read. It neither looks for damage
    /// nor waits for a leader.
    fn queues(&self, names: &[&str]) -> Vec<Option<Vec<GroupQueueReport>>>;

    fn exists(&self, name: &str) -> Result<bool>;

    fn offsets(&self, name: &str, with_undecided: bool) -> Result<Offsets>;

    fn create(&self, name: &str) -> Result;

    fn delete(&self, name: &str) -> Result;

    fn reset(&self, name: &str, reset: &Reset, to: Seek) -> Result<Vec<ResetStep>>;
}

#[derive(Clone, Debug)]
pub struct Groups {
    pub(super) guard: Guard,
}

impl Groups {
    fn sees_topic(&self, topic: &str) -> bool {
        self.guard.sees(Resource::Topic(topic))
    }

    fn store(&self, operation: Operation, name: &str) -> Result<&dyn GroupStore> {
        self.guard.check(operation, Resource::Group(name)).map(|()| self.guard.group_store())
    }

    /// The groups that the caller sees, each with the topics that it sees.
    pub fn list(&self) -> Result<Vec<ListedGroup>> {
        let mut groups = self.guard.group_store().list()?;
        groups.retain(|it| self.guard.sees(Resource::Group(&it.summary.group)));
        groups.iter_mut().for_each(|it| it.summary.topics.retain(|topic| self.sees_topic(topic)));
        Ok(groups)
    }

    pub fn summaries(&self, params: &GroupListParams) -> Result<GroupList> {
        let mut groups = self.list()?;
        if let Some(name) = &params.topic {
            self.guard.topic(Describe, name)?;
            groups.retain(|it| it.summary.topics.contains(name));
        }
        let lag = |queues: Vec<GroupQueueReport>| queues.iter().map(|queue| queue.lag).sum();
        let measured = self.queues(groups.iter().filter(|_| params.lag));
        for (group, queues) in groups.iter_mut().zip(measured) {
            let both = queues.map(|queues| (lag(queues), group.members)).unzip();
            (group.summary.lag, group.summary.member_count) = (both.0.flatten(), both.1);
        }
        Ok(GroupList { groups: groups.into_iter().map(|it| it.summary).collect() })
    }

    pub fn describe(&self, name: &str) -> Result<GroupReport> {
        let mut group = self.store(Describe, name)?.describe(name)?;
        // The trouble may be that of a topic which the caller does not see, and name it.
        if !group.summary.topics.iter().all(|topic| self.sees_topic(topic)) {
            group.trouble = Trouble::default();
        }
        group.summary.topics.retain(|topic| self.sees_topic(topic));
        group.queues.retain(|queue| self.sees_topic(&queue.topic));
        for member in &mut group.members {
            member.assignment.retain(|topic, _| self.sees_topic(topic));
        }
        Ok(group)
    }

    /// The offset and the lag of listed groups in each queue. `None` for one that has since gone.
    pub fn queues<'a>(
        &self,
        groups: impl Iterator<Item = &'a ListedGroup>,
    ) -> Vec<Option<Vec<GroupQueueReport>>> {
        let names = Vec::from_iter(groups.map(|it| it.summary.group.as_str()));
        if names.is_empty() {
            return Vec::new();
        }
        let mut all = self.guard.group_store().queues(&names);
        all.iter_mut().flatten().for_each(|it| it.retain(|queue| self.sees_topic(&queue.topic)));
        all
    }

    pub fn create(&self, name: &str) -> Result {
        self.store(Read, name)?.create(name)?;
        tracing::info!(group = name, "created a group");
        Ok(())
    }

    pub fn reset(&self, name: &str, reset: &Reset) -> Result<ResetReport> {
        let store = self.store(Read, name)?;
        check_start(reset.to, reset.queue, &self.guard.open_topic(Read, &reset.topic)?)?;
        let queues = store.reset(name, reset, reset.to.seek(self.guard.now()))?;
        if !reset.dry_run {
            let Reset { topic, queue, to, .. } = reset;
            tracing::info!(group = name, topic, queue, %to, "reset a group");
        }
        Ok(ResetReport { queues })
    }

    pub fn exists(&self, name: &str) -> Result<bool> {
        self.store(Describe, name)?.exists(name)
    }

    /// An unknown group has none: a consumer asks before its first commit has created the group.
    pub fn offsets(&self, name: &str, with_undecided: bool) -> Result<Offsets> {
        let mut offsets = self.store(Describe, name)?.offsets(name, with_undecided)?;
        offsets.committed.retain(|it| self.sees_topic(&it.offset.topic));
        offsets.undecided.retain(|(topic, _)| self.sees_topic(topic));
        Ok(offsets)
    }

    pub fn delete(&self, name: &str) -> Result {
        self.store(Delete, name)?.delete(name)?;
        tracing::info!(group = name, "deleted a group");
        Ok(())
    }

    /// Logs the groups that were marked as lost before this run. Later ones are logged when found.
    pub fn log_lost(&self) {
        let groups = self.list().map_err(log::error).unwrap_or_default();
        for name in groups.iter().filter(|it| it.summary.lost).map(|it| &it.summary.group) {
            tracing::warn!(
                "group {name:?} may have missed a delete; discard what it has built, and reset it"
            );
        }
    }
}
