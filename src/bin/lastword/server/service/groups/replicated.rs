//! The groups of a cluster, which are the same from every node.

use lastword::Seek;

use super::{GroupStore, ListedGroup, Offsets};
use crate::model::{GroupQueueReport, GroupReport, GroupSummary, Kind, MemberReport};
use crate::model::{Reset, ResetStep, Trouble};
use crate::server::cluster::groups::{Description, Patience, Summary};
use crate::server::cluster::{self, Node};
use crate::server::service::{Error, Result};

pub(super) fn group_error(error: cluster::Error) -> Error {
    match error {
        cluster::Error::Store(error) => Error::Group(error),
        error => Error::Coordinator(error),
    }
}

pub(super) fn wait<T>(node: &Node, work: impl Future<Output = cluster::Result<T>>) -> Result<T> {
    node.host.block_on(work).map_err(group_error)
}

fn summary(summary: Summary) -> GroupSummary {
    let Summary { name: group, is_auto_created: auto_created, topics, idle_since, .. } = summary;
    let lost = summary.is_lost;
    GroupSummary { group, auto_created, topics, idle_since, lost, lag: None, member_count: None }
}

fn report(Description { summary: group, members, queues }: Description) -> GroupReport {
    let failed = queues.iter().find_map(|it| Some((it, it.measured.as_ref().err()?)));
    let trouble = failed.map_or_else(Trouble::default, |(it, error)| Trouble {
        trouble: Some(format!("topic {:?} queue {}: {error}", it.topic, it.queue)),
        trouble_kind: Some(error.kind().map_or(Kind::Unavailable, Kind::from)),
    });
    let members = members.into_iter().map(|mut it| {
        it.topics.retain(|_, queues| it.client_id.is_none() || !queues.is_empty());
        MemberReport {
            member: it.name,
            client_id: it.client_id,
            host: it.address,
            assignment: it.topics,
        }
    });
    let queues = queues.into_iter().map(|it| {
        let (end, lag) = it.measured.ok().map(|it| (it.end, it.lag)).unzip();
        GroupQueueReport {
            member: it.member,
            topic: it.topic,
            queue: it.queue,
            offset: it.offset,
            end,
            lag,
            lost: it.is_lost,
            metadata: it.metadata,
        }
    });
    GroupReport {
        summary: summary(group),
        members: members.collect(),
        queues: queues.collect(),
        trouble,
    }
}

impl GroupStore for Node {
    fn list(&self) -> Result<Vec<ListedGroup>> {
        let listed = |it: Summary| ListedGroup { members: it.members, summary: summary(it) };
        Ok(wait(self, self.groups.list())?.into_iter().map(listed).collect())
    }

    fn describe(&self, name: &str) -> Result<GroupReport> {
        let mut found = wait(self, self.groups.describe(&[name], Patience::Retry))?;
        found.remove(0).map(report).map_err(group_error)
    }

    fn queues(&self, names: &[&str]) -> Vec<Option<Vec<GroupQueueReport>>> {
        let mut found =
            wait(self, self.groups.describe(names, Patience::Once)).into_iter().flatten();
        names.iter().map(|_| Some(report(found.next()?.ok()?).queues)).collect()
    }

    fn exists(&self, name: &str) -> Result<bool> {
        wait(self, self.groups.exists(name))
    }

    fn offsets(&self, name: &str, with_undecided: bool) -> Result<Offsets> {
        let mut offsets = wait(self, self.groups.offsets(name))?;
        offsets.undecided.retain(|_| with_undecided);
        Ok(offsets)
    }

    fn create(&self, name: &str) -> Result {
        wait(self, self.groups.create(name))
    }

    fn delete(&self, name: &str) -> Result {
        wait(self, self.groups.delete(name))
    }

    fn reset(&self, name: &str, reset: &Reset, to: Seek) -> Result<Vec<ResetStep>> {
        let plan = wait(self, self.groups.plan_reset(name, &reset.topic, reset.queue, to))?;
        if !reset.dry_run {
            wait(self, self.groups.reset(&plan))?;
        }
        Ok(plan.steps.into_iter().map(|(queue, from, to)| ResetStep { queue, from, to }).collect())
    }
}
