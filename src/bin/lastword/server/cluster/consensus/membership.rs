//! Changes of the membership, which the controller makes one at a time.
//!
//! A new member is first a learner. Once it has caught up it votes, in place of any member that it
//! replaces. Any controller finishes what an earlier one began.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lastword::ErrorKind;
use openraft::ChangeMembers as Edit;
use openraft::Instant as _;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::super::peer::{DialError, Stage};
use super::super::{Error, MemberId, NodeId, Result};
use super::messages::{ChangeMembers, Ping};
use super::requests::{PATIENCE, write_error};
use super::types::Metrics;
use super::{Consensus, serve};

/// A member that has answered a heartbeat this lately is taken to be alive.
const LATELY: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

fn is_alive(metrics: &Metrics, member: MemberId) -> bool {
    let heard = metrics.heartbeat.as_ref().and_then(|all| *all.get(&member)?);
    member == metrics.id || heard.is_some_and(|at| at.elapsed() < LATELY)
}

fn matched(metrics: &Metrics, member: MemberId) -> Option<u64> {
    Some((*metrics.replication.as_ref()?.get(&member)?)?.index)
}

/// The voters once a joint change is over.
fn voters(metrics: &Metrics) -> BTreeSet<MemberId> {
    metrics.membership_config.get_joint_config().last().cloned().unwrap_or_default()
}

pub(super) async fn hand_over(consensus: &Consensus) {
    let (metrics, me) = (consensus.metrics(), consensus.me());
    let topology = consensus.read(|state| state.topology.clone());
    let is_staying = |id| topology.members.get(&id).map(|it| (!it.is_leaving, it.is_up));
    let others = voters(&metrics).into_iter().filter(|id| *id != me && is_alive(&metrics, *id));
    let Some(next) = others.max_by_key(|id| (is_staying(*id), matched(&metrics, *id))) else {
        return;
    };
    if consensus.0.raft.trigger().transfer_leader(next).await.is_ok() {
        let mut controller = consensus.controller();
        let moved = controller.wait_for(|it| it.is_some_and(|it| it.member != me));
        let handed_over = async {
            drop(moved.await);
            // What was proposed here is answered once it is applied.
            consensus.sync().await
        };
        _ = timeout(PATIENCE / 2, handed_over).await;
    }
}

/// The controller's side of the changes.
#[derive(Clone)]
pub(super) struct MemberChanges {
    consensus: Consensus,
    /// Held during each.
    changing: Arc<Mutex<()>>,
}

impl MemberChanges {
    pub fn serve(consensus: &Consensus) -> Self {
        let this = Self { consensus: consensus.clone(), changing: Arc::default() };
        serve(consensus.peers(), &this, Self::on_change_members);
        this
    }

    async fn on_change_members(self, from: MemberId, change: ChangeMembers) -> Result<u64> {
        let busy = |_| Error::unavailable("another change of the members is under way");
        let _changing = timeout(PATIENCE, self.changing.lock()).await.map_err(busy)?;
        let index = self.consensus.read_index().await?;
        let edit = match change {
            ChangeMembers::Join(address) => self.plan_join(from, address).await?,
            ChangeMembers::Add(node, address) => Some(self.plan_add(node, address).await?),
            ChangeMembers::Remove(member) => self.plan_removal(member).await?,
        };
        match edit {
            Some(edit) => self.edit(edit).await,
            None => Ok(index),
        }
    }

    async fn edit(&self, edit: Edit<MemberId, String>) -> Result<u64> {
        let slow = |_| Error::in_doubt("a majority has not taken the change of members in time");
        let changed = timeout(PATIENCE, self.consensus.0.raft.change_membership(edit, false)).await;
        Ok(changed.map_err(slow)?.map_err(write_error)?.log_id.index)
    }

    /// A node's member, with its address and whether it is up.
    fn member_of(&self, node: NodeId) -> Option<(MemberId, String, bool)> {
        self.consensus.read(|state| {
            let (id, member) = state.topology.members.iter().find(|(id, _)| id.node == node)?;
            Some((*id, member.address.clone(), member.is_up))
        })
    }

    async fn plan_join(
        &self,
        new: MemberId,
        address: String,
    ) -> Result<Option<Edit<MemberId, String>>> {
        let Some((old, old_address, is_up)) = self.member_of(new.node) else {
            let text = format!("it is not a member; run \"cluster add {}={address}\"", new.node);
            return Err(Error::refused(ErrorKind::NotFound, text));
        };
        if old == new {
            return Ok((address != old_address).then(|| Edit::SetNodes([(new, address)].into())));
        }
        if self.consensus.peers().call(old, Ping, LATELY).await.is_ok() {
            let text =
                format!("{old} is already running at {old_address}; choose another --node-id");
            return Err(Error::refused(ErrorKind::InUse, text));
        }
        // Only at the old member's own address does the new one prove that it is gone.
        if address != old_address && (is_up || is_alive(&self.consensus.metrics(), old)) {
            return Err(Error::unavailable(format!("{old} may still be running at {old_address}")));
        }
        // The request may be from a process that has since been replaced in its turn.
        self.consensus.peers().call(new, Ping, LATELY).await.map_err(Error::repeatable)?;
        tracing::info!("{old} has come back without its data, and is copied afresh");
        Ok(Some(Edit::AddNodes([(new, address)].into())))
    }

    async fn plan_add(&self, node: NodeId, address: String) -> Result<Edit<MemberId, String>> {
        if let Some((member, at, _)) = self.member_of(node) {
            let text = format_args!("{member} is already a member, at {at}");
            return Err(Error::refused(ErrorKind::AlreadyExists, text));
        }
        let cannot =
            |cause: &dyn std::fmt::Display| format!("cannot add node {node} at {address}: {cause}");
        let refused = |cause| Error::refused(ErrorKind::InvalidInput, cannot(cause));
        let status = match self.consensus.peers().probe(node, &address).await {
            Ok(status) => status,
            Err(DialError::Io(error)) => return Err(Error::unavailable(cannot(&error))),
            Err(DialError::Refused(refusal)) => return Err(refused(&refusal)),
        };
        match status.stage {
            Stage::Joined { charter, .. } if charter.cluster == self.consensus.cluster_id() => {
                Ok(Edit::AddNodes([(status.from.member, address)].into()))
            }
            Stage::Joined { charter, .. } => {
                Err(refused(&format!("it belongs to another cluster, {}", charter.cluster)))
            }
            Stage::Blank { has_data: true, .. } => Err(refused(&"its store is not empty")),
            Stage::Blank { .. } | Stage::Lost => {
                Err(Error::unavailable(cannot(&"its --peers must name a node of this cluster")))
            }
        }
    }

    async fn plan_removal(&self, member: MemberId) -> Result<Option<Edit<MemberId, String>>> {
        if member == self.consensus.me() {
            hand_over(&self.consensus).await;
            return Err(Error::unavailable("the controller cannot remove itself"));
        }
        let metrics = self.consensus.metrics();
        if !metrics.membership_config.voter_ids().any(|id| id == member) {
            let is_learner = metrics.membership_config.get_node(&member).is_some();
            return Ok(is_learner.then(|| Edit::RemoveNodes([member].into())));
        }
        let mut rest = voters(&metrics);
        rest.remove(&member);
        if rest.iter().filter(|id| is_alive(&metrics, **id)).count() <= rest.len() / 2 {
            return Err(Error::unavailable(format!("without {member} no majority would be up")));
        }
        Ok(Some(Edit::ReplaceAllVoters(rest)))
    }

    /// Promotes learners, drops those that were replaced, and leaves a joint change.
    pub async fn settle_members(&self) {
        loop {
            sleep(TICK).await;
            if self.consensus.0.raft.is_leader() && self.next_edit().is_some() {
                let _changing = self.changing.lock().await;
                if self.consensus.read_index().await.is_ok()
                    && let Some(edit) = self.next_edit()
                    && let Err(error) = self.edit(edit).await
                {
                    tracing::debug!(%error, "a change of the members is to be repeated");
                }
            }
        }
    }

    fn next_edit(&self) -> Option<Edit<MemberId, String>> {
        let metrics = self.consensus.metrics();
        let (config, current) = (&metrics.membership_config, voters(&metrics));
        let index = config.log_id().filter(|id| Some(*id) <= metrics.last_applied)?.index;
        if config.get_joint_config().len() > 1 {
            return Some(Edit::ReplaceAllVoters(current));
        }
        let topology = self.consensus.read(|state| state.topology.clone());
        let (learners, replaced): (BTreeSet<_>, BTreeSet<_>) = config
            .membership()
            .non_write_voter_ids()
            .partition(|id| topology.members.contains_key(id));
        if !replaced.is_empty() {
            return Some(Edit::RemoveNodes(replaced));
        }
        let (ready, behind): (Vec<_>, Vec<_>) = (learners.into_iter())
            .partition(|id| matched(&metrics, *id) >= Some(index) && is_alive(&metrics, *id));
        let stays = |id: &MemberId| {
            topology.members.contains_key(id) || behind.iter().any(|it| it.node == id.node)
        };
        let target = BTreeSet::from_iter(current.iter().copied().filter(stays).chain(ready));
        (target != current).then_some(Edit::ReplaceAllVoters(target))
    }
}
