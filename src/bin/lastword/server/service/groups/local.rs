//! The groups of a single node, which are its store's own.

use lastword::ErrorKind::{InvalidInput, NotFound};
use lastword::{Group, GroupInfo, GroupQueue, Seek, Store};

use super::{EpochOffset, GroupStore, ListedGroup, Offsets};
use crate::model::{GroupQueueReport, GroupReport, GroupSummary, MemberReport};
use crate::model::{Reset, ResetStep, Trouble};
use crate::server::service::{Error, Result};

fn with_group<T>(
    store: &Store,
    name: &str,
    work: impl FnOnce(&Group) -> lastword::Result<T>,
) -> Result<T> {
    store.group(name).and_then(|group| work(&group)).map_err(Error::Group)
}

fn summary(info: GroupInfo) -> GroupSummary {
    let GroupInfo { name: group, auto_created, topics, idle_since, lost, .. } = info;
    GroupSummary { group, auto_created, topics, idle_since, lost, lag: None, member_count: None }
}

fn queue_report(queue: GroupQueue) -> GroupQueueReport {
    let GroupQueue { member, topic, queue, offset, end, lag, lost, metadata, .. } = queue;
    GroupQueueReport { member, topic, queue, offset, end, lag, lost, metadata }
}

impl GroupStore for Store {
    fn list(&self) -> Result<Vec<ListedGroup>> {
        let listed =
            |info: GroupInfo| ListedGroup { members: info.members, summary: summary(info) };
        Ok(self.groups().map_err(Error::Group)?.into_iter().map(listed).collect())
    }

    fn describe(&self, name: &str) -> Result<GroupReport> {
        let group = with_group(self, name, Group::describe)?;
        let trouble = Trouble::of(group.trouble());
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
        let members = own.chain(hosted).collect();
        let queues = group.queues.into_iter().map(queue_report).collect();
        Ok(GroupReport { summary: summary(group.info), queues, members, trouble })
    }

    fn queues(&self, names: &[&str]) -> Vec<Option<Vec<GroupQueueReport>>> {
        let of_group = |name: &&str| with_group(self, name, Group::queues).ok();
        names.iter().map(|it| Some(of_group(it)?.into_iter().map(queue_report).collect())).collect()
    }

    fn exists(&self, name: &str) -> Result<bool> {
        match with_group(self, name, Group::offsets) {
            Err(Error::Group(error)) if matches!(error.kind(), NotFound | InvalidInput) => {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }

    fn offsets(&self, name: &str, with_undecided: bool) -> Result<Offsets> {
        with_group(self, name, |group| {
            // These come first, so that a transaction that commits in between is in one or both.
            let undecided = if with_undecided { group.undecided_offsets()? } else { Vec::new() };
            let stored = match group.offsets() {
                Err(error) if error.kind() == NotFound => Vec::new(),
                found => found?,
            };
            let committed =
                stored.into_iter().map(|offset| EpochOffset { offset, leader_epoch: None });
            Ok(Offsets { committed: committed.collect(), undecided })
        })
    }

    fn create(&self, name: &str) -> Result {
        with_group(self, name, Group::create)
    }

    fn delete(&self, name: &str) -> Result {
        with_group(self, name, Group::delete)
    }

    fn reset(&self, name: &str, reset: &Reset, to: Seek) -> Result<Vec<ResetStep>> {
        let group = self.group(name).map_err(Error::Group)?;
        let plan = group.plan_reset(&reset.topic, reset.queue, to)?;
        if !reset.dry_run {
            plan.apply()?;
        }
        let steps = plan.queues().iter();
        Ok(steps.map(|it| ResetStep { queue: it.queue, from: it.from, to: it.to }).collect())
    }
}
