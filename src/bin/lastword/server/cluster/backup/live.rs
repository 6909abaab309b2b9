//! A backup of a running cluster. A scratch store follows the leader of every queue.
//!
//! It copies in rounds, each of which ends at the moment of one state of the metadata. A commit's
//! marker comes after all the parts of all that was decided before it. So if each queue stops short
//! of the first commit that the state lacks, the copy has every transaction whole or not at all.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use lastword::{Bytes, ErrorKind, Install, Queue, Shipment, StagedBackup, StagingDir, Store};
use serde::{Deserialize, Serialize};
use tracing::subscriber::NoSubscriber;

use super::super::metadata::{State, TopicState};
use super::super::replication::{ReadBarriers, Replicas, catalog};
use super::super::{Error, JobLength, QueueId, Result};
use super::{Fate, fate, finish, open_scratch};

const SHIPMENT_BYTES: usize = 4 << 20;
const CALL_TIME: Duration = Duration::from_secs(30);
/// Each round after the first copies only what has come meanwhile.
const MAX_ROUNDS: usize = 32;

/// Is asked at each step whether to go on.
type Proceed<'a> = &'a mut dyn FnMut() -> ControlFlow<()>;

/// Asks a leader for what is committed from an offset on, or for the start of a whole copy.
#[derive(Serialize, Deserialize)]
pub struct Fetch {
    queue: QueueId,
    from: Option<u64>,
}

pub fn serve(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) {
    let (shared, barriers) = (Arc::clone(replicas), Arc::clone(barriers));
    replicas.consensus.peers().serve(move |_, request| {
        let (replicas, barriers) = (Arc::clone(&shared), Arc::clone(&barriers));
        async move { fetch_here(&replicas, &barriers, request).await }
    });
}

async fn fetch_here(
    replicas: &Replicas,
    barriers: &Arc<ReadBarriers>,
    Fetch { queue, from }: Fetch,
) -> Result<Bytes> {
    let topology = replicas.topology();
    let (_, _, state) = topology.queue(queue).ok_or(Error::Moved)?;
    let replica = barriers.pass(state).await?;
    let fetch = move || {
        let log = replica.queue.replica();
        let read =
            from.map_or_else(|| log.export(SHIPMENT_BYTES), |it| log.fetch(it, SHIPMENT_BYTES));
        let mut shipment = read.map_err(|error| {
            replica.report(&error);
            match error.kind() {
                ErrorKind::PositionLost | ErrorKind::BeyondEnd => error.into(),
                _ => Error::unavailable(error),
            }
        })?;
        // What is committed is never truncated, so any later leader continues it.
        shipment.truncate(shipment.leader_high_watermark());
        Ok(shipment.to_bytes().into())
    };
    replicas.host.blocking(JobLength::ForClient, fetch).await
}

/// Stages a plain store with all that was acknowledged before the call. It lies in the directory that
/// comes with it, inside the node's own. This blocks, and needs room for a copy of every queue.
pub fn stage(replicas: &Replicas, proceed: Proceed<'_>) -> Result<(StagedBackup, StagingDir)> {
    // What the scratch stores log would read as if it had happened to the node's own.
    let _silence = tracing::subscriber::set_default(NoSubscriber::new());
    let (dir, scratch_dir) =
        (replicas.store.create_staging_dir()?, replicas.store.create_staging_dir()?);
    let (scratch, copy_dir) = (open_scratch(scratch_dir.path())?, dir.path().join("copy"));
    let (recopied, setback) = Default::default();
    let state = Copier { replicas, scratch: &scratch, proceed, recopied, setback }.run()?;
    scratch.backup_standalone(&copy_dir, |_| proceed())?;
    drop((scratch, scratch_dir));
    let copy = open_scratch(&copy_dir)?;
    finish(&copy, &state)?;
    Ok((copy.stage_backup(|_| proceed())?, dir))
}

struct Copier<'a> {
    replicas: &'a Replicas,
    scratch: &'a Store,
    proceed: Proceed<'a>,
    /// The queues that were copied again because a marker seemed to be missing.
    recopied: BTreeSet<QueueId>,
    /// Why a queue was last copied again.
    setback: Option<lastword::Error>,
}

/// How the copies that a round has made relate to its state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Copied {
    Exactly,
    /// They may have commits that were decided later, since compaction hides which those are.
    AtLeast,
    /// One must be made again.
    Partly,
}

impl Copier<'_> {
    /// Returns the state that the scratch store's queues match.
    fn run(&mut self) -> Result<State> {
        let mut state = self.latest_state()?;
        for _ in 0..MAX_ROUNDS {
            let copied = self.round(&state)?;
            let later = self.latest_state()?;
            let has_new_commits = later.transactions.index != state.transactions.index;
            if copied == Copied::Exactly || (copied == Copied::AtLeast && !has_new_commits) {
                return Ok(state);
            }
            state = later;
        }
        let cause = self.setback.take().map(|error| format!(" ({error})")).unwrap_or_default();
        Err(Error::unavailable(format_args!(
            "compaction, retention or changes of topics have kept overtaking the backup{cause}; try again"
        )))
    }

    fn latest_state(&self) -> Result<State> {
        let Replicas { host, consensus, .. } = self.replicas;
        host.block_on(consensus.sync()).map(|()| consensus.read(State::clone))
    }

    fn round(&mut self, state: &State) -> Result<Copied> {
        catalog::delete_other_topics(self.scratch, &state.topology)?;
        let mut copied = Copied::Exactly;
        for topic in state.topology.topics.values() {
            copied = copied.max(self.copy_topic(topic, state)?);
        }
        Ok(copied)
    }

    fn copy_topic(&mut self, wanted: &TopicState, state: &State) -> Result<Copied> {
        let (topic, mut copied) = (catalog::apply_topic(self.scratch, wanted)?, Copied::Exactly);
        let mut copy = |number: u32| {
            let (queue, id) = (topic.queue(number)?, wanted.queue(number)?.id);
            let this = self.copy_queue(&queue, id, state)?;
            if this == Copied::Partly {
                give_up(self.scratch, wanted, &queue)?;
            }
            copied = copied.max(this);
            Ok::<_, Error>(this != Copied::Partly || wanted.reshapes.is_empty())
        };
        // A parent is copied while it is open here, and is sealed once it is whole.
        for reshape in wanted.reshapes.iter().filter(|it| topic.queue(it.children[0]).is_err()) {
            for (parent, _) in &reshape.parents {
                if !copy(*parent)? {
                    return Ok(Copied::Partly);
                }
            }
            if !topic.apply_reshape(&reshape.parents)?.is_empty() {
                return Ok(Copied::Partly);
            }
        }
        for (number, _) in wanted.queues.iter().filter(|(_, queue)| queue.sealed.is_none()) {
            if !copy(*number)? {
                break;
            }
        }
        Ok(copied)
    }

    fn copy_queue(&mut self, queue: &Queue, id: QueueId, state: &State) -> Result<Copied> {
        use ErrorKind::{BeyondEnd, Diverged, InvalidInput, NotFound, PositionLost};
        let copied = match self.follow(queue, id, state) {
            Err(Error::Store(error))
                if [PositionLost, Diverged, BeyondEnd, NotFound, InvalidInput]
                    .contains(&error.kind()) =>
            {
                self.setback = Some(error);
                return Ok(Copied::Partly);
            }
            copied => copied?,
        };
        let mut open = queue.open_transactions()?.into_iter();
        let lacks_marker =
            open.any(|it| matches!(fate(&state.transactions, it.id), Fate::Forgotten));
        // If a second copy lacks it too, so does the leader, which will abort the transaction.
        Ok(if lacks_marker && self.recopied.insert(id) { Copied::Partly } else { copied })
    }

    /// Appends what is committed, up to the first commit that `state` lacks.
    fn follow(&mut self, queue: &Queue, id: QueueId, state: &State) -> Result<Copied> {
        let (replica, offsets) = (queue.replica(), queue.offsets()?);
        // Its oldest markers may be from another store or cluster, whose numbers tell nothing.
        let is_new = offsets.written == offsets.start;
        let mut from = Some(offsets.written).filter(|_| !is_new);
        let (mut copied, mut goal) = (Copied::Exactly, None);
        loop {
            let mut shipment = self.fetch(id, from)?;
            // Compaction has removed nothing for a message above the high watermark.
            if goal.is_none() || shipment.is_compacted() {
                goal = Some(shipment.leader_high_watermark());
            }
            let is_late = |id| !is_new && matches!(fate(&state.transactions, id), Fate::Undecided);
            let late = shipment.commits().find(|(_, id)| is_late(*id)).map(|(offset, _)| offset);
            if (is_new || shipment.is_compacted()) && !shipment.offsets().is_empty() {
                copied = Copied::AtLeast;
            }
            late.inspect(|offset| shipment.truncate(*offset));
            let end = shipment.offsets().end;
            if end > offsets.written {
                replica.follow(shipment.epoch().max(replica.epoch()))?;
                match from {
                    None => replica.install(shipment).and_then(Install::finish)?,
                    Some(_) => replica.append(shipment)?.wait()?,
                }
            }
            if late.is_some() || Some(end) >= goal {
                return Ok(copied);
            }
            from = Some(end);
        }
    }

    fn fetch(&mut self, queue: QueueId, from: Option<u64>) -> Result<Shipment> {
        if (self.proceed)().is_break() {
            return Err(Error::refused(ErrorKind::Interrupted, "the backup was stopped"));
        }
        let replicas = self.replicas;
        let attempt = async || {
            let deleted = || Error::refused(ErrorKind::NotFound, "the queue was deleted");
            let leader = replicas.topology().queue(queue).ok_or_else(deleted)?.2.leader;
            let (peers, leader) = (replicas.consensus.peers(), leader.ok_or(Error::Moved)?);
            peers.call(leader, Fetch { queue, from }, CALL_TIME).await.map_err(Error::repeatable)
        };
        let bytes = replicas.host.block_on(async {
            let mut retries = replicas.retries();
            loop {
                match attempt().await {
                    Err(error) => retries.wait(error).await?,
                    fetched => return fetched,
                }
            }
        });
        Ok(Shipment::from_bytes(&bytes?)?)
    }
}

/// Empties a copy that cannot be continued. A tombstone that it has missed may be that of a value in
/// an ancestor, so a topic with splits or merges goes whole.
fn give_up(scratch: &Store, topic: &TopicState, queue: &Queue) -> lastword::Result<()> {
    match topic.reshapes.is_empty() {
        true => queue.replica().discard(),
        false => scratch.delete_topic(&topic.name),
    }
}
