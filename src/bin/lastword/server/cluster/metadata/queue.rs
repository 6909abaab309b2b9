//! One queue's epoch, leader and replicas.

use std::collections::{BTreeMap, BTreeSet};

use lastword::EpochEnd;
use serde::{Deserialize, Serialize};

use super::super::{MemberId, QueueEpoch, QueueId};

/// Whether a replica's log can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// It was placed with the queue, and has not yet made its empty log. Once it has, a missing log
    /// is a loss.
    New,
    /// It has all that it has ever acknowledged, so it counts in commits and elections.
    Sound,
    /// It was added later, or was damaged. It counts for nothing until it has caught up.
    Copying,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueState {
    pub id: QueueId,
    pub epoch: u32,
    /// `None` during an election. An epoch has at most one leader.
    pub leader: Option<MemberId>,
    /// Whom the next election is to choose, if its log allows.
    pub successor: Option<MemberId>,
    /// All that hold the queue, voters or not.
    pub replicas: BTreeMap<MemberId, Standing>,
    pub voters: BTreeSet<MemberId>,
    /// The voters that it is moving to.
    pub target: Option<BTreeSet<MemberId>>,
    /// Whether the target votes too, so that every decision needs a majority of both sets.
    pub is_joint: bool,
    /// Whether it is down to one replica, or is from the store that founded a cluster of several
    /// nodes. It then takes no appends until it has been copied.
    pub awaits_copies: bool,
    /// It was trimmed to this offset.
    pub start: u64,
    /// Where it ends, once it was split or merged. All of that is committed.
    pub sealed: Option<EpochEnd>,
    /// The lowest number among the queues that splits and merges have related to it.
    pub family: u32,
}

/// It is ignored unless it names the queue's current epoch, apart from what a replica says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QueueChange {
    /// A new replica has made its log.
    Opened(MemberId),
    Damaged(MemberId),
    /// The leader has seen a copy reach all that was written when the copy began.
    CaughtUp(MemberId),
    /// Begins an election, in the next epoch.
    Depose {
        successor: Option<MemberId>,
    },
    Elect(MemberId),
    /// Begins to copy it to those of these that lack it. It replaces any other move.
    Move(BTreeSet<MemberId>),
    /// The target has caught up, and votes from now on.
    Join,
    /// The leader has seen both majorities hold all that is committed, so the target takes over.
    Leave,
    /// The controller has the leader hand the queue over.
    Prefer(Option<MemberId>),
    /// A replica's log has had this epoch before it was the queue's, as a child has its parent's.
    Exceed(u32),
    /// Takes a member that is gone for good out of the voters, if it [can be](QueueState::can_spare).
    Dismiss(MemberId),
}

impl QueueState {
    pub(super) fn new(
        id: QueueId,
        family: u32,
        voters: BTreeSet<MemberId>,
        leader: Option<MemberId>,
    ) -> Self {
        Self {
            id,
            epoch: 1,
            leader: None,
            successor: leader,
            replicas: voters.iter().map(|member| (*member, Standing::New)).collect(),
            voters,
            target: None,
            is_joint: false,
            awaits_copies: false,
            start: 0,
            sealed: None,
            family,
        }
    }

    pub fn current(&self) -> QueueEpoch {
        QueueEpoch { queue: self.id, epoch: self.epoch }
    }

    pub fn is_sound(&self, member: MemberId) -> bool {
        self.replicas.get(&member) == Some(&Standing::Sound)
    }

    /// The voters that it has once any move is over.
    pub fn final_voters(&self) -> &BTreeSet<MemberId> {
        self.target.as_ref().unwrap_or(&self.voters)
    }

    /// The one or two sets of which a decision needs a majority.
    pub fn voter_sets(&self) -> impl Iterator<Item = &BTreeSet<MemberId>> {
        std::iter::once(&self.voters).chain(self.target.iter().filter(|_| self.is_joint))
    }

    /// The greatest value that a majority has reached. Only sound replicas count.
    pub fn quorum_value(&self, value: impl Fn(MemberId) -> Option<u64>) -> Option<u64> {
        let of_set = |set: &BTreeSet<MemberId>| {
            let sound = set.iter().filter(|member| self.is_sound(**member));
            let mut values = Vec::from_iter(sound.filter_map(|member| value(*member)));
            values.sort_unstable_by(|a, b| b.cmp(a));
            values.get(set.len() / 2).copied()
        };
        self.voter_sets().map(of_set).min().flatten()
    }

    pub fn is_quorum(&self, agrees: impl Fn(MemberId) -> bool) -> bool {
        self.quorum_value(|member| agrees(member).then_some(0)).is_some()
    }

    /// Whether these sound replicas include one of every majority, as an election must. Of an even
    /// number of voters, half are enough.
    pub fn meets_every_quorum(&self, answers: impl Fn(MemberId) -> bool) -> bool {
        self.voter_sets().all(|set| {
            2 * set.iter().filter(|it| self.is_sound(**it) && answers(**it)).count() >= set.len()
        })
    }

    /// Whether a voter can go without a joint majority. What a majority of an even number has, a
    /// majority of one fewer has too.
    pub fn can_spare(&self, member: MemberId) -> bool {
        self.voters.contains(&member)
            && self.voters.len().is_multiple_of(2)
            && !self.final_voters().contains(&member)
            && self.meets_every_quorum(|other| other != member)
    }

    fn dismiss(&mut self, member: MemberId) {
        self.voters.remove(&member);
        self.replicas.remove(&member);
        self.target.take_if(|target| *target == self.voters);
        self.is_joint &= self.target.is_some();
        self.awaits_copies = self.voters.len() == 1 && self.target.is_some() && !self.is_joint;
        self.depose(self.leader.filter(|leader| *leader != member));
    }

    pub(super) fn depose(&mut self, successor: Option<MemberId>) {
        (self.epoch, self.leader, self.successor) = (self.epoch.saturating_add(1), None, successor);
    }

    pub(super) fn apply(&mut self, epoch: u32, change: QueueChange) {
        match change {
            QueueChange::Opened(member) => self.promote(member, Standing::New),
            QueueChange::Damaged(member) if self.replicas.contains_key(&member) => {
                self.replicas.insert(member, Standing::Copying);
                // The new epoch voids all that was said of its old log.
                self.depose(self.leader.filter(|leader| *leader != member));
            }
            QueueChange::Damaged(_) => {}
            QueueChange::Exceed(known) if known >= self.epoch => {
                self.epoch = known;
                self.depose(self.leader.or(self.successor));
            }
            _ if epoch != self.epoch => {}
            QueueChange::Dismiss(member) if self.can_spare(member) => self.dismiss(member),
            QueueChange::Exceed(_) | QueueChange::Dismiss(_) => {}
            QueueChange::CaughtUp(member) => self.promote(member, Standing::Copying),
            QueueChange::Depose { successor } => self.depose(successor),
            QueueChange::Elect(member) => {
                if self.leader.is_none() && self.is_sound(member) {
                    (self.leader, self.successor) = (Some(member), None);
                }
            }
            QueueChange::Move(target) => self.move_to(target),
            QueueChange::Join => self.join(),
            QueueChange::Leave => self.leave(),
            QueueChange::Prefer(successor) => self.successor = successor,
        }
    }

    fn promote(&mut self, member: MemberId, from: Standing) {
        if let Some(standing) = self.replicas.get_mut(&member).filter(|it| **it == from) {
            *standing = Standing::Sound;
        }
    }

    pub(super) fn move_to(&mut self, target: BTreeSet<MemberId>) {
        // All that a joint majority has committed, a majority of the old voters has.
        let (before, was_joint) = (self.replicas.len(), std::mem::take(&mut self.is_joint));
        self.replicas.retain(|it, _| self.voters.contains(it) || target.contains(it));
        // A replica that is added again later must not pass for the one that has been dropped.
        if was_joint || self.replicas.len() < before {
            self.depose(self.leader.filter(|leader| self.voters.contains(leader)));
        }
        for member in &target {
            self.replicas.entry(*member).or_insert(Standing::Copying);
        }
        self.awaits_copies |= was_joint && self.voters.len() == 1 && target.len() > 1;
        self.target = Some(target).filter(|target| *target != self.voters);
        self.awaits_copies &= self.target.is_some();
    }

    /// Only under a leader, so that the voters never change during an election.
    fn join(&mut self) {
        let mut added = self.final_voters().difference(&self.voters);
        let has_caught_up = added.all(|it| self.is_sound(*it));
        self.is_joint |= self.target.is_some() && self.leader.is_some() && has_caught_up;
        self.awaits_copies &= !self.is_joint;
    }

    fn leave(&mut self) {
        let Some(target) = self.target.take_if(|_| self.is_joint) else { return };
        self.replicas.retain(|member, _| target.contains(member));
        (self.voters, self.is_joint) = (target, false);
        // The leader has drained the queue, since its next epoch has other voters.
        self.depose(self.successor.or(self.leader).filter(|it| self.voters.contains(it)));
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::NodeId;
    use super::*;

    #[test]
    fn a_lone_voter_takes_no_appends_when_its_joint_move_is_replaced() {
        let [a, b, c] = [1, 2, 3].map(|node| MemberId { node: NodeId(node), incarnation: 0 });
        let mut queue = QueueState::new(QueueId(1), 0, [a].into(), Some(a));
        let (first, second) = (QueueChange::Move([a, b].into()), QueueChange::Move([a, c].into()));
        let begin = [QueueChange::Opened(a), QueueChange::Elect(a), first];
        for change in begin.into_iter().chain([QueueChange::CaughtUp(b), QueueChange::Join]) {
            queue.apply(1, change);
        }
        assert!(queue.is_joint && !queue.awaits_copies);
        queue.apply(1, second);
        assert!(!queue.is_joint && queue.awaits_copies && queue.epoch == 2);
    }
}
