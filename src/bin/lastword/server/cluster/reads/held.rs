//! The replicas that one read uses on this node.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lastword::{ErrorKind, Queue, Topic, TopicId, TransactionOutcome};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use super::super::metadata::{QueueState, Standing, State, Topology};
use super::super::replication::{LocalReplica, Replicas};
use super::super::{Error, MemberId, QueueId, Result};
use super::{Consistency, Reads};

/// How often a read that waits for changes makes sure that its replicas still get them.
const CONFIRM_INTERVAL: Duration = Duration::from_secs(3);
/// How long a read waits for the marker of a transaction that has committed.
const MARKER_TIME: Duration = Duration::from_secs(2);

/// The queues that one member is to read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub topic: TopicId,
    pub queues: Vec<SharedQueue>,
    pub consistency: Consistency,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SharedQueue {
    pub id: QueueId,
    pub number: u32,
    /// As the asker knows it. If the member knows otherwise, one of them has missed a split or merge.
    pub is_sealed: bool,
}

pub(super) struct Held<'a> {
    reads: &'a Reads,
    pub topic: Topic,
    consistency: Consistency,
    replicas: Vec<(Arc<LocalReplica>, SharedQueue)>,
    /// Whether the read itself deals with a queue that is dropped from the topic.
    pub outlasts_queues: bool,
}

/// This node's replica, if a read of this kind may go to it.
pub(super) fn readable(
    replicas: &Replicas,
    queue: &QueueState,
    consistency: Consistency,
) -> Option<Arc<LocalReplica>> {
    replicas.get(queue.id).filter(|replica| match consistency {
        Consistency::Linearizable => replica.is_current(),
        Consistency::Stale => replica.is_table_whole() && holds(queue, replicas.me),
    })
}

/// Whether a member has a replica that is not being copied.
pub(super) fn holds(queue: &QueueState, member: MemberId) -> bool {
    queue.replicas.get(&member).is_some_and(|standing| *standing != Standing::Copying)
}

impl<'a> Held<'a> {
    pub(super) async fn take(reads: &'a Reads, share: &Share) -> Result<Self> {
        let (topology, consistency) = (reads.replicas.topology(), share.consistency);
        let each = share.queues.iter().map(|it| take_one(reads, &topology, *it, consistency));
        let replicas = try_join_all(each).await?;
        let topic = match replicas.first() {
            Some((replica, _)) => replica.queue.topic().clone(),
            None => reads.replicas.store.topic_with_id(share.topic).map_err(|_| Error::Moved)?,
        };
        Ok(Self { reads, topic, consistency, replicas, outlasts_queues: false })
    }

    pub(super) fn queues(&self) -> Vec<Queue> {
        self.replicas.iter().map(|(replica, _)| replica.queue.clone()).collect()
    }

    pub(super) fn numbers(&self) -> Vec<u32> {
        self.replicas.iter().map(|(_, queue)| queue.number).collect()
    }

    /// Gives what was read, if the replicas were in service and had all the keys meanwhile.
    pub(super) fn verify<T>(&self, read: lastword::Result<T>) -> Result<T> {
        self.check()?;
        read.map_err(|error| self.report(error))
    }

    fn check(&self) -> Result {
        let is_gone = |number| {
            let state = self.reads.replicas.state_of(&self.topic);
            self.outlasts_queues && state.is_ok_and(|it| !it.queues.contains_key(&number))
        };
        let is_valid = |(replica, queue): &(Arc<LocalReplica>, SharedQueue)| {
            (!replica.is_dropped() && replica.queue.is_sealed() == queue.is_sealed)
                || is_gone(queue.number)
        };
        self.replicas.iter().all(is_valid).then_some(()).ok_or(Error::Moved)
    }

    /// A look-up passes through ancestors, so the replica at fault may be none of the held ones.
    fn report(&self, error: lastword::Error) -> Error {
        let replicas = &self.reads.replicas;
        let at_fault = match (self.topic.damaged_queue(&error), &self.replicas[..]) {
            (Some(number), _) => {
                let state = replicas.state_of(&self.topic);
                state.ok().and_then(|state| replicas.get(state.queues.get(&number)?.id))
            }
            (None, [(only, _)]) if error.damage().is_none() => Some(Arc::clone(only)),
            (None, _) => None,
        };
        at_fault.iter().for_each(|replica| replica.report(&error));
        // Whether the topic or a queue is really gone is for the metadata to say.
        if error.kind() == ErrorKind::NotFound { Error::Moved } else { error.into() }
    }

    /// Runs a read that waits for changes, for as long as its replicas get them.
    pub(super) async fn supervise(&self, read: impl Future<Output = Result>) -> Result {
        tokio::select! {
            biased;
            lost = self.until_lost() => lost,
            ended = read => ended,
        }
    }

    async fn until_lost(&self) -> Result {
        let mut changes = self.reads.replicas.reconciled();
        loop {
            let deadline = Instant::now() + CONFIRM_INTERVAL;
            while let Ok(Ok(())) = timeout_at(deadline, changes.changed()).await {
                self.check()?;
            }
            let mut retries = self.reads.replicas.retries();
            while let Err(error) = self.confirm().await {
                self.check()?;
                retries.wait(error).await?;
            }
        }
    }

    async fn confirm(&self) -> Result {
        self.check()?;
        if self.consistency == Consistency::Linearizable {
            let topology = self.reads.replicas.topology();
            let open = self.replicas.iter().filter(|(_, queue)| !queue.is_sealed);
            let states = open.filter_map(|(_, queue)| Some(topology.queue(queue.id)?.2));
            let passes = Vec::from_iter(states.map(|state| self.reads.barriers.pass(state)));
            try_join_all(passes).await?;
        }
        Ok(())
    }
}

async fn take_one(
    reads: &Reads,
    topology: &Topology,
    queue: SharedQueue,
    consistency: Consistency,
) -> Result<(Arc<LocalReplica>, SharedQueue)> {
    let state = topology.queue(queue.id).map(|(_, _, state)| state);
    let state = state.filter(|it| it.sealed.is_some() == queue.is_sealed).ok_or(Error::Moved)?;
    let replica = match consistency {
        Consistency::Linearizable => pass_with_commits(reads, state).await?,
        Consistency::Stale => readable(&reads.replicas, state, consistency).ok_or(Error::Moved)?,
    };
    Ok((replica, queue))
}

/// Each queue shows a transaction from its own marker on. A client that has seen a part of one
/// elsewhere must see the rest here, so the read waits for the markers that are owed.
async fn pass_with_commits(reads: &Reads, queue: &QueueState) -> Result<Arc<LocalReplica>> {
    let replica = reads.barriers.pass(queue).await?;
    if !replica.queue.offsets().is_ok_and(|it| it.last_stable < it.end) {
        return Ok(replica);
    }
    let consensus = &reads.replicas.consensus;
    consensus.sync().await?;
    let owed = |state: &State| {
        let decided = state.transactions.decided.iter();
        let committed = decided.filter(|(_, it)| it.outcome == TransactionOutcome::Committed);
        let owed = committed.filter(|(_, it)| it.unmarked.contains(&queue.id));
        BTreeSet::from_iter(owed.map(|(id, _)| *id))
    };
    let (awaited, mut state) = (consensus.read(owed), consensus.state());
    let marked = async { state.wait_for(|it| owed(it).is_disjoint(&awaited)).await.is_ok() };
    match timeout(MARKER_TIME, marked).await {
        Ok(true) => reads.barriers.pass(queue).await,
        _ => Err(Error::Moved),
    }
}
