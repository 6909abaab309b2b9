//! What a leader knows of its queue and its followers, and when each of those is sent what it lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastword::EpochEnd;
use tokio::sync::oneshot;

use super::super::metadata::QueueState;
use super::super::{Error, MemberId, Result};
use super::outbox::{Outbox, Urgency};
use super::progress::Progress;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Serving,
    /// It takes no appends, so that all of them can be committed before the next epoch.
    Draining,
    /// It has named its final end for a split or a merge, and commits nothing more.
    Frozen,
    Ended,
}

pub(super) struct LeaderState {
    pub me: MemberId,
    pub phase: Phase,
    /// Without one, appends are refused before they are written.
    pub has_majority: bool,
    /// An I/O error has refused an append, so another replica should lead.
    pub has_io_error: bool,
    /// It has drained, and asked for the next epoch. That may come at any time, so it takes no more appends.
    pub is_handed_over: bool,
    pub config: QueueState,
    pub followers: BTreeMap<MemberId, Progress>,
    /// Where news of the queue go: to this node's syncs, and to each follower's shipper.
    pub outboxes: BTreeMap<MemberId, Arc<Outbox>>,
    /// As of the last append that the outboxes were told of.
    pub written: u64,
    pub synced: u64,
    pub committed: u64,
    /// What earlier epochs have left is committed only together with all below this.
    pub first_commit: u64,
    /// A marker shows its outcome before it is committed, so reads wait for the last one.
    pub last_marker_end: u64,
    /// Transactions that an earlier leader has left open may have been decided. Their keys are not
    /// locked here, so it serves nothing until they have their markers.
    pub lacks_markers: bool,
    pub waiters: Vec<(u64, oneshot::Sender<()>)>,
    pub holds_deletes: bool,
    /// Once it is frozen.
    pub final_end: Option<EpochEnd>,
}

impl LeaderState {
    /// The leader is always part of it, since its readers see only what it has synced itself.
    pub(super) fn synced_by_majority(&self) -> Option<u64> {
        let synced = |member| match member == self.me {
            true => Some(self.synced),
            false => self.followers.get(&member)?.synced,
        };
        Some(self.config.quorum_value(synced)?.min(self.synced).min(self.written))
    }

    pub(super) fn is_starting(&self) -> bool {
        self.committed < self.first_commit || self.lacks_markers
    }

    /// Has the shippers look at the followers that are behind.
    pub(super) fn resend(&mut self) {
        self.waiters.retain(|(_, waiter)| !waiter.is_closed());
        for (member, progress) in &self.followers {
            if progress.is_behind(self.written, self.committed) && !progress.is_in_flight {
                self.send_to(*member, Urgency::Now);
            }
        }
    }

    pub(super) fn send_to(&self, member: MemberId, urgency: Urgency) {
        self.outboxes.get(&member).inspect(|outbox| outbox.add(self.config.id, urgency));
    }

    /// Has a follower sent what it lacks, as soon as that is of use.
    pub(super) fn offer(&self, follower: MemberId) {
        let urgency = if self.is_spare(follower) {
            Urgency::Spare
        } else if self.lacks_messages(follower) {
            Urgency::Now
        } else {
            Urgency::Commit
        };
        self.send_to(follower, urgency);
    }

    pub(super) fn lacks_messages(&self, follower: MemberId) -> bool {
        self.followers.get(&follower).is_some_and(|it| it.lacks_messages(self.written))
    }

    /// Whether a follower can soon have all that is written.
    pub(super) fn keeps_up(&self, follower: MemberId) -> bool {
        self.followers.get(&follower).is_some_and(|it| it.is_near)
            && self.outboxes.get(&follower).is_some_and(|it| !it.is_stalled())
    }

    /// Whether a follower keeps up, and quicker ones that do make a majority without it.
    fn is_spare(&self, follower: MemberId) -> bool {
        let rank = |member| {
            let outbox = self.outboxes.get(&member).filter(|_| self.keeps_up(member))?;
            Some((outbox.round_time(), member))
        };
        let Some(own) = rank(follower).filter(|_| self.phase == Phase::Serving) else {
            return false;
        };
        let is_quicker = |other| other != follower && rank(other).is_some_and(|it| it < own);
        self.config.is_quorum(|other| other == self.me || is_quicker(other))
    }

    pub(super) fn routes_to(&self, member: MemberId, outbox: &Arc<Outbox>) -> bool {
        self.outboxes.get(&member).is_some_and(|it| Arc::ptr_eq(it, outbox))
    }

    pub(super) fn check_takes_appends(&self) -> Result {
        if self.phase != Phase::Serving || self.config.sealed.is_some() || self.is_starting() {
            Err(Error::Moved)
        } else if self.config.awaits_copies {
            Err(Error::unavailable("the queue is still being copied to its other replicas"))
        } else if !self.has_majority {
            Err(Error::unavailable("the queue's leader cannot reach a majority of its replicas"))
        } else {
            Ok(())
        }
    }
}
