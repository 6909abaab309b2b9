//! A follower's side of replication: taking its leaders' steps, and saying how its logs end.

use std::sync::Arc;
use std::time::Duration;

use lastword::{Bytes, EpochEnd, ErrorKind, Install, Shipment};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::super::{JobLength, QueueEpoch, Result};
use super::replica::{Fault, Following};
use super::{LocalReplica, Replicas};

/// How long a survey waits for the replicas to be fenced. It then answers for those that are.
const FENCE_TIME: Duration = Duration::from_millis(700);

/// A step for each of the sender's queues that has news. All of them share one sync.
#[derive(Serialize, Deserialize)]
pub struct Replicate(pub(super) Vec<Item>);

/// The same for replicas that are being filled, on a connection of their own.
#[derive(Serialize, Deserialize)]
pub struct Copy(pub(super) Vec<Item>);

#[derive(Serialize, Deserialize)]
pub(super) struct Item {
    pub at: QueueEpoch,
    /// It rises within the epoch.
    pub number: u64,
    pub step: Step,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Probe,
    /// The leader's end of the follower's last epoch, or of the latest before that.
    Truncate(EpochEnd),
    Append(Bytes),
    BeginInstall(Bytes),
    Install(Bytes),
}

#[derive(Serialize, Deserialize)]
pub struct Shipped {
    /// It differs after a restart, when the follower must hear of every queue again.
    pub(super) run: u64,
    pub(super) answers: Vec<Answer>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Answer {
    /// It does not follow in that epoch, or has failed.
    NotReady,
    Ends(EpochEnd),
    Synced {
        end: u64,
        high_watermark: u64,
    },
    Lost,
    Staged(u64),
}

/// Asks how each replica's log ends, once it is synced and takes nothing from earlier epochs.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    /// The metadata has those epochs from this entry on.
    pub index: u64,
    pub queues: Vec<QueueEpoch>,
}

impl Step {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Probe | Self::Truncate(_) => 0,
            Self::Append(it) | Self::BeginInstall(it) | Self::Install(it) => it.len(),
        }
    }
}

pub(super) fn serve(replicas: &Arc<Replicas>) {
    let (peers, run) = (replicas.consensus.peers(), replicas.host.random());
    let receive = |replicas: Arc<Replicas>| {
        move |items: Vec<Item>| {
            let replicas = Arc::clone(&replicas);
            async move {
                let (shared, is_ping) = (Arc::clone(&replicas), items.is_empty());
                let take =
                    replicas.host.blocking(JobLength::Long, move || take_steps(&shared, items));
                let answers = if is_ping { Vec::new() } else { replicas.disk.timed(take).await };
                Ok(Shipped { run, answers })
            }
        }
    };
    let (replicate, copy) = (receive(Arc::clone(replicas)), receive(Arc::clone(replicas)));
    peers.serve(move |_, Replicate(items)| replicate(items));
    peers.serve(move |_, Copy(items)| copy(items));
    let replicas = Arc::clone(replicas);
    peers.serve(move |_, request: Survey| survey(Arc::clone(&replicas), request));
}

fn take_steps(replicas: &Replicas, items: Vec<Item>) -> Vec<Answer> {
    let take = |Item { at, number, step }| {
        let replica = replicas.get(at.queue)?;
        let mut following = replica.lock_as_follower(at.epoch).ok()?;
        if following.last_step >= (at.epoch, number) {
            return None;
        }
        following.last_step = (at.epoch, number);
        let follower =
            Follower { replicas, replica: &replica, following: &mut following, epoch: at.epoch };
        let answer = follower.take(step).inspect_err(|error| {
            tracing::debug!(%error, "a follower has refused a step");
            replica.report(error);
        });
        drop(following);
        Some((replica, at.epoch, answer.ok()?))
    };
    let taken = Vec::from_iter(items.into_iter().map(take));
    sync(replicas, taken.iter().flatten().map(|(replica, ..)| &**replica));
    let finish = |(replica, epoch, answer): (Arc<LocalReplica>, u32, Answer)| {
        let Answer::Synced { end, .. } = answer else { return Some(answer) };
        let _following = replica.lock_as_follower(epoch).ok()?;
        let offsets = replica.queue.offsets().ok().filter(|offsets| offsets.synced >= end)?;
        Some(Answer::Synced { end, high_watermark: offsets.end })
    };
    taken.into_iter().map(|it| it.and_then(finish).unwrap_or(Answer::NotReady)).collect()
}

/// A failure is reported to the replica that has it.
pub(super) fn sync<'a>(replicas: &Replicas, all: impl Iterator<Item = &'a LocalReplica> + Clone) {
    if replicas.store.flush_queues(all.clone().map(|it| &it.queue)).is_err() {
        all.for_each(|it| _ = it.queue.flush().inspect_err(|error| it.report(error)));
    }
}

/// A replica that stays in its epoch while it takes one step.
struct Follower<'a> {
    replicas: &'a Replicas,
    replica: &'a LocalReplica,
    following: &'a mut Following,
    epoch: u32,
}

impl Follower<'_> {
    fn take(mut self, step: Step) -> lastword::Result<Answer> {
        let (log, staged) = (self.replica.queue.replica(), self.following.install.take());
        let answer = match step {
            Step::Probe => self.ends(),
            Step::Truncate(leaders) => self.truncate(leaders),
            Step::Append(bytes) => self.append(Shipment::from_bytes(&bytes)?),
            Step::BeginInstall(bytes) => {
                self.replica.set_caught_up(false);
                log.install(Shipment::from_bytes(&bytes)?).and_then(|it| self.stage(it))
            }
            Step::Install(bytes) => match staged {
                Some(staged) => {
                    staged.append(Shipment::from_bytes(&bytes)?).and_then(|it| self.stage(it))
                }
                None => Ok(Answer::Lost),
            },
        };
        let (is_sealed, has_parents) = self.lineage().unwrap_or_default();
        if let Some(error) = answer.as_ref().err().filter(|it| it.kind() == ErrorKind::PositionLost)
            && has_parents
        {
            // An ancestor here has values whose deletes the leader has dropped.
            self.replica.health().set(Fault::Damaged, error);
        }
        if is_sealed {
            // Its split or merge, or its children, may be waiting for this.
            self.replicas.wake_reconciler.notify_one();
        }
        answer
    }

    fn ends(&self) -> lastword::Result<Answer> {
        self.replica.queue.replica().end_of_epoch(u32::MAX).map(Answer::Ends)
    }

    /// Whether the metadata gives it children, and parents.
    fn lineage(&self) -> Option<(bool, bool)> {
        self.replicas.consensus.read(|state| {
            let (topic, number, queue) = state.topology.queue(self.replica.id)?;
            Some((queue.sealed.is_some(), !topic.parents(number).is_empty()))
        })
    }

    fn truncate(&self, leaders: EpochEnd) -> lastword::Result<Answer> {
        let (log, offsets) = (self.replica.queue.replica(), self.replica.queue.offsets()?);
        let end = log.end_of_epoch(leaders.epoch)?.end.min(leaders.end);
        if end < offsets.end {
            let cause = format_args!(
                "{:?} has committed offsets that its leader lacks",
                self.replica.queue
            );
            self.replica.health().set(Fault::Damaged, &cause);
            return Ok(Answer::NotReady);
        }
        if end >= offsets.written {
            return Ok(Answer::Lost);
        }
        log.truncate(self.epoch, end).and_then(|()| self.ends())
    }

    fn append(&self, shipment: Shipment) -> lastword::Result<Answer> {
        let (queue, end) = (&self.replica.queue, shipment.offsets().end);
        let (is_last, start) = (end == shipment.leader_end(), shipment.leader_start());
        let (synced, written) =
            (Answer::Synced { end, high_watermark: 0 }, queue.offsets()?.written);
        if shipment.offsets().start != written {
            return self.ends();
        }
        if !is_last {
            self.replica.set_caught_up(false);
        }
        match queue.replica().append_deferred(shipment) {
            Err(error) if matches!(error.kind(), ErrorKind::PositionLost | ErrorKind::Diverged) => {
                return Ok(Answer::Lost);
            }
            appended => _ = appended?,
        }
        let offsets = queue.offsets()?;
        if start.min(offsets.end) > offsets.start {
            // A queue whose ancestors are not empty here yet is trimmed by a later shipment.
            _ = queue.trim(start.min(offsets.end));
        }
        self.replica.set_caught_up(is_last);
        Ok(synced)
    }

    fn stage(&mut self, install: Install) -> lastword::Result<Answer> {
        if install.is_complete() {
            return install.finish().and_then(|()| self.ends());
        }
        Ok(Answer::Staged(self.following.install.insert(install).end()))
    }
}

async fn survey(replicas: Arc<Replicas>, request: Survey) -> Result<Vec<Option<EpochEnd>>> {
    _ = timeout(FENCE_TIME, replicas.reconciled_to(request.index)).await;
    let host = replicas.host.clone();
    let report = move || {
        let fenced = |at: &QueueEpoch| {
            Some((replicas.get(at.queue).filter(|it| it.follows(at.epoch))?, at.epoch))
        };
        let fenced = Vec::from_iter(request.queues.iter().map(fenced));
        // A replica that is elected for what it has must not lose that in a power cut.
        sync(&replicas, fenced.iter().flatten().map(|(replica, _)| &**replica));
        let end = |(replica, epoch): (Arc<LocalReplica>, u32)| {
            let _following = replica.lock_as_follower(epoch).ok()?;
            let end = replica.queue.replica().end_of_epoch(u32::MAX).ok()?;
            (replica.queue.offsets().ok()?.synced >= end.end).then_some(end)
        };
        fenced.into_iter().map(|it| it.and_then(end)).collect()
    };
    Ok(host.blocking(JobLength::Long, report).await)
}
