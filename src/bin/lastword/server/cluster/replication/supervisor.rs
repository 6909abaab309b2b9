//! Watches the queues that lead here, and does what only their leader can: vouching for a copy, and
//! draining a queue before its next epoch.

use std::sync::Arc;
use std::time::Duration;

use lastword::CleanupPolicy;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::super::metadata::{QueueChange, QueueState, Standing, TopicChange, TopicState};
use super::super::metadata::{Topology, TopologyCommand};
use super::super::{JobLength, MemberId, QueueEpoch};
use super::leader_state::{LeaderState, Phase};
use super::leadership::hold_deletes;
use super::progress::Position;
use super::{Leadership, Replicas};

const INTERVAL: Duration = Duration::from_millis(200);
/// While any queue takes no appends.
const URGENT_INTERVAL: Duration = Duration::from_millis(5);
/// The most queues that take no appends at once because they are handed over.
const MAX_HAND_OVERS: usize = 64;

pub(super) async fn run(replicas: Arc<Replicas>) {
    let proposing = Arc::new(Semaphore::new(1));
    loop {
        let shared = Arc::clone(&replicas);
        let findings = replicas.host.blocking(JobLength::Long, move || visit_all(&shared)).await;
        let Findings { changes, drained, is_urgent, .. } = findings;
        if !(changes.is_empty() && drained.is_empty())
            && let Ok(permit) = Arc::clone(&proposing).try_acquire_owned()
        {
            let shared = Arc::clone(&replicas);
            replicas.host.spawn(async move {
                shared.propose(changes).await;
                for command in drained {
                    _ = shared.consensus.propose(command).await;
                }
                drop(permit);
            });
        }
        let interval = if is_urgent { URGENT_INTERVAL } else { INTERVAL };
        _ = timeout(interval, replicas.wake_supervisor.notified()).await;
    }
}

#[derive(Default)]
struct Findings {
    changes: Vec<(QueueEpoch, QueueChange)>,
    drained: Vec<TopologyCommand>,
    is_urgent: bool,
    /// How many queues are between two leaders, or are being drained.
    hand_overs: usize,
}

fn visit_all(replicas: &Replicas) -> Findings {
    replicas.disk.check_room(&replicas.store);
    let (topology, leaderships) = (replicas.topology(), replicas.leaderships());
    let is_electing =
        |it: &QueueState| it.leader.is_none() && it.is_quorum(|it| topology.is_up(it));
    let hand_overs = topology.queues().filter(|(_, _, queue)| is_electing(queue)).count()
        + leaderships.iter().filter(|it| it.state().phase == Phase::Draining).count();
    let mut findings = Findings { hand_overs, ..Findings::default() };
    for leadership in &leaderships {
        let found =
            topology.queue(leadership.at.queue).filter(|it| it.2.epoch == leadership.at.epoch);
        if let Some((topic, number, queue)) = found {
            let findings = &mut findings;
            Visit { replicas, topology: &topology, topic, number, queue, leadership, findings }
                .run();
        }
    }
    findings
}

struct Visit<'a> {
    replicas: &'a Replicas,
    topology: &'a Topology,
    topic: &'a TopicState,
    number: u32,
    queue: &'a QueueState,
    leadership: &'a Leadership,
    findings: &'a mut Findings,
}

impl Visit<'_> {
    fn run(mut self) {
        self.leadership.notice_appends();
        self.leadership.state().resend();
        self.vouch_for_copies();
        self.protect_copies();
        let has_majority = self.check_majority();
        let phase = self.leadership.state().phase;
        let is_reshaping =
            self.topic.reshaping.contains_key(&self.number) && self.topic.is_ready_to_reshape();
        if is_reshaping && has_majority && !self.leadership.state().is_handed_over {
            self.freeze();
        } else if phase == Phase::Frozen {
            self.change(QueueChange::Depose { successor: Some(self.replicas.me) });
        } else {
            self.hand_over(has_majority);
        }
        let state = self.leadership.state();
        self.findings.is_urgent |=
            has_majority && (state.phase != Phase::Serving || state.is_starting());
    }

    fn change(&mut self, change: QueueChange) {
        self.findings.changes.push((self.leadership.at, change));
    }

    fn is_reachable(&self, member: MemberId) -> bool {
        member == self.replicas.me || self.replicas.outboxes.is_reachable(member)
    }

    fn is_copying(&self, member: MemberId) -> bool {
        self.queue.replicas.get(&member) == Some(&Standing::Copying)
    }

    fn vouch_for_copies(&mut self) {
        let state = self.leadership.state();
        let done =
            state.followers.iter().filter(|(_, it)| it.goal.is_some() && it.synced >= it.goal);
        let done =
            Vec::from_iter(done.map(|(member, _)| *member).filter(|it| self.is_copying(*it)));
        drop(state);
        done.into_iter().for_each(|member| self.change(QueueChange::CaughtUp(member)));
        let mut added = self.queue.final_voters().difference(&self.queue.voters);
        if self.queue.target.is_some()
            && !self.queue.is_joint
            && added.all(|it| self.queue.is_sound(*it))
        {
            self.change(QueueChange::Join);
        }
    }

    /// A long copy could never end while the leader drops the deletes that it has yet to see.
    fn protect_copies(&self) {
        let state = self.leadership.state();
        let is_under_way = state.followers.iter().any(|(member, it)| {
            let is_installing = matches!(it.position, Position::Lost | Position::Installing(_));
            let is_far = self.is_copying(*member) && it.synced.is_some() && it.synced < it.goal;
            (is_installing || is_far) && self.is_reachable(*member)
        });
        let holds = is_under_way && self.topic.config.cleanup_policy != CleanupPolicy::Delete;
        let is_change = holds != state.holds_deletes;
        drop(state);
        if is_change && hold_deletes(&self.leadership.queue.replica(), holds).is_ok() {
            self.leadership.state().holds_deletes = holds;
        }
    }

    /// Whether it can commit. If only this node is cut off from the replicas, it gives way.
    fn check_majority(&mut self) -> bool {
        let (queue, me) = (self.queue, self.replicas.me);
        // The shipper for a replica that has just become sound may not have started.
        let is_cut_off =
            |it| !self.is_reachable(it) && self.leadership.state().followers.contains_key(&it);
        let has_majority = queue.is_quorum(|member| !is_cut_off(member));
        self.leadership.state().has_majority = has_majority;
        let is_other = |member| member != me && self.topology.is_up(member);
        if !has_majority && queue.is_quorum(is_other) {
            let successor =
                queue.voters.iter().copied().find(|it| is_other(*it) && queue.is_sound(*it));
            self.change(QueueChange::Depose { successor });
        }
        has_majority
    }

    /// Names its final end for a split or a merge, once no transaction is open and all is committed.
    fn freeze(&mut self) {
        let leadership = self.leadership;
        let end = leadership.between_appends(|| {
            let is_busy = !leadership.queue.open_transactions().is_ok_and(|open| open.is_empty());
            let end = leadership.queue.replica().end_of_epoch(u32::MAX).ok()?;
            let mut state = leadership.state();
            state.phase = match state.phase {
                Phase::Ended => return None,
                Phase::Frozen => return state.final_end,
                _ if is_busy => Phase::Serving,
                _ if state.committed == state.written && state.written == end.end => Phase::Frozen,
                _ => Phase::Draining,
            };
            state.final_end = (state.phase == Phase::Frozen).then_some(end);
            state.final_end
        });
        self.findings.is_urgent = true;
        if let Some(end) = end.filter(|_| self.topic.reshaping.get(&self.number) == Some(&None)) {
            let change = TopicChange::Drained { queue: self.number, epoch: self.queue.epoch, end };
            self.findings
                .drained
                .push(TopologyCommand::ChangeTopic(self.topic.id, Box::new(change)));
        }
    }

    /// A follower that is to lead next, and can soon have all that is written.
    fn successor(&self, state: &LeaderState) -> Option<MemberId> {
        let is_fit = |member: &MemberId| {
            self.queue.is_sound(*member)
                && self.queue.final_voters().contains(member)
                && self.topology.is_up(*member)
                && self.is_reachable(*member)
                && state.keeps_up(*member)
        };
        let any = || state.followers.keys().copied().filter(is_fit).collect::<Vec<_>>();
        // Spreading by the queue's id leaves the controller little to even out.
        let spread =
            |all: Vec<_>| all.get(self.queue.id.0 as usize / 3 % all.len().max(1)).copied();
        let gives_way = self.replicas.is_resigning() || state.has_io_error;
        self.queue.successor.filter(is_fit).or_else(|| gives_way.then(any).and_then(spread))
    }

    /// Ends the epoch with no append in flight, for a successor or for the end of a move.
    fn hand_over(&mut self, has_majority: bool) {
        let state = self.leadership.state();
        let (successor, was_draining) = (self.successor(&state), state.phase == Phase::Draining);
        // The leader must have applied the joint majority before it vouches for that.
        let is_near = |it| it == self.replicas.me || state.keeps_up(it);
        let leaves = state.config.is_joint && state.config.is_quorum(is_near);
        let is_handed_over = state.is_handed_over;
        drop(state);
        let is_wanted = has_majority && (successor.is_some() || leaves);
        if is_handed_over && !is_wanted {
            return self.change(QueueChange::Depose { successor: Some(self.replicas.me) });
        }
        let drains = is_wanted && (was_draining || self.findings.hand_overs < MAX_HAND_OVERS);
        self.findings.is_urgent |= is_wanted;
        if drains != was_draining {
            self.findings.hand_overs += usize::from(drains);
            self.leadership.set_phase(if drains { Phase::Draining } else { Phase::Serving });
        }
        let mut state = self.leadership.state();
        let has_all = |member| {
            state
                .followers
                .get(&member)
                .is_some_and(|it| !it.is_behind(state.written, state.committed))
        };
        let is_drained = drains
            && state.committed == state.written
            && state.synced_by_majority() == Some(state.written)
            && successor.is_none_or(has_all);
        state.is_handed_over |= is_drained;
        drop(state);
        if is_drained && leaves {
            self.change(QueueChange::Prefer(successor));
            self.change(QueueChange::Leave);
        } else if is_drained {
            self.change(QueueChange::Depose { successor });
        }
    }
}
