//! The node that runs Kafka's group protocols, and the members that it stores for its successor.
//!
//! All that it writes comes in numbered batches of one epoch. So nothing of a deposed coordinator
//! is applied, and no commit that was in doubt can overtake a later one.

use std::collections::BTreeMap;

use lastword::{Bytes, ErrorKind};
use serde::{Deserialize, Serialize};

use super::super::super::{Error, MemberId, QueueId, Result};
use super::super::{Applied, Topology};
use super::{Commit, Creation, GroupTable, Usage};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coordinator {
    /// `None` while no node is up.
    pub member: Option<MemberId>,
    pub epoch: u64,
    /// How many were applied in this epoch.
    batches: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// The protocol's own state of the group. `None` while that does not match the members.
    pub state: Option<Bytes>,
    pub members: BTreeMap<String, Member>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub client_id: Option<String>,
    pub address: Option<String>,
    /// The topics that it reads, each with the queues that it owns there.
    pub topics: BTreeMap<String, Vec<u32>>,
    /// The protocol's own state of the member.
    pub state: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemberChanges {
    /// `None` if more changes must follow.
    pub state: Option<Bytes>,
    /// By id, and `None` for those that have gone.
    pub members: Vec<(String, Option<Member>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub epoch: u64,
    /// From 0 in each epoch. One that is repeated does nothing, and gives [`Applied::Done`].
    pub number: u64,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Claim(String, Creation),
    Release(String),
    ChangeMembers(String, MemberChanges),
    /// Each queue comes with the offset below which a new reader needs no tombstone.
    Subscribe(String, Vec<(QueueId, u64)>),
    /// With the queues in which it goes back to the start, and so clears a lost mark.
    Commit(Commit, Vec<QueueId>),
    DeleteOffsets {
        group: String,
        topic: String,
        queues: Vec<QueueId>,
    },
}

/// Why one step of a batch has changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal(ErrorKind, String);

impl From<Refusal> for Error {
    fn from(Refusal(kind, text): Refusal) -> Self {
        Self::refused(kind, text)
    }
}

impl Coordinator {
    /// It keeps the role for as long as it is up, so that members change over as rarely as can be.
    pub(super) fn follow(&mut self, topology: &Topology) {
        if self.member.is_some_and(|member| topology.is_up(member)) {
            return;
        }
        let up = topology.members.iter().filter(|(_, it)| it.is_up);
        let next = up.min_by_key(|(_, it)| it.is_leaving).map(|(id, _)| *id);
        if next != self.member {
            *self = Self { member: next, epoch: self.epoch + 1, batches: 0 };
        }
    }

    pub(super) fn assume(&mut self, member: MemberId) -> Result {
        if self.member != Some(member) {
            return Err(Error::Moved);
        }
        (self.epoch, self.batches) = (self.epoch + 1, 0);
        Ok(())
    }
}

pub(super) fn coordinate(
    table: &mut GroupTable,
    topology: &Topology,
    batch: Batch,
) -> Result<Applied> {
    if batch.epoch != table.coordinator.epoch || batch.number > table.coordinator.batches {
        return Err(Error::Moved);
    }
    if batch.number < table.coordinator.batches {
        return Ok(Applied::Done);
    }
    table.coordinator.batches += 1;
    let refusal = |it: Error| Refusal(it.kind().unwrap_or(ErrorKind::Fenced), it.to_string());
    let outcomes =
        batch.steps.into_iter().map(|it| take_step(table, topology, it).map_err(refusal));
    Ok(Applied::Steps(outcomes.collect()))
}

fn take_step(table: &mut GroupTable, topology: &Topology, step: Step) -> Result {
    match step {
        Step::Claim(name, creation) => {
            table.check_creation(&name, &creation)?;
            let group = table.insert(&name);
            if !matches!(group.usage, Usage::Hosted(_)) {
                group.check_unused()?;
                group.usage = Usage::Hosted(Membership::default());
            }
        }
        Step::Release(name) => {
            if membership(table, &name).is_some() {
                table.become_idle(table.get(&name)?.id);
            }
        }
        Step::ChangeMembers(name, changes) => {
            let Some(stored) = membership(table, &name) else { return Ok(()) };
            stored.state = changes.state;
            for (id, member) in changes.members {
                _ = match member {
                    Some(member) => stored.members.insert(id, member),
                    None => stored.members.remove(&id),
                };
            }
        }
        Step::Subscribe(name, queues) => table.subscribe(topology, table.get(&name)?.id, &queues),
        Step::Commit(commit, restarts) => table.commit(topology, commit, &restarts)?,
        Step::DeleteOffsets { group, topic, queues } => {
            table.delete_offsets(&group, &topic, &queues)?;
        }
    }
    Ok(())
}

fn membership<'a>(table: &'a mut GroupTable, name: &str) -> Option<&'a mut Membership> {
    let usage = &mut table.groups.get_mut(table.ids.get(name)?)?.usage;
    if let Usage::Hosted(membership) = usage { Some(membership) } else { None }
}
