//! A transaction that comes whole, at the node that its client talks to.
//!
//! It begins in Raft, is prepared at each queue's leader, and commits in Raft once all its parts are
//! committed. The queues are prepared in one order, so no two transactions wait for each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use lastword::{Appended, ErrorKind, OwnedMessage, Queue, TransactionId};

use super::super::metadata::{Applied, TransactionCommand};
use super::super::replication::Replicas;
use super::super::writes::destination;
use super::super::{Error, MemberId, QueueEpoch, Result};
use super::{AwaitPart, Prepare, await_markers};

/// Longer than a leader waits for a lock or for its majority.
const CALL_TIME: Duration = Duration::from_secs(7);
/// Its keys stay locked for so long if its origin dies. A large one gets more.
const MIN_TIMEOUT: Duration = Duration::from_secs(3);
const TIMEOUT_PER_QUEUE: Duration = Duration::from_millis(10);
const SLOWEST_BYTES_PER_SECOND: usize = 4 << 20;
/// As on a single store.
const MAX_BYTES: usize = 128 << 20;

/// A write or a check. If its queue was split or merged, it goes to the one that has its key now.
pub struct Operation {
    pub queue: Queue,
    pub message: OwnedMessage,
}

/// A condition that does not hold, so that nothing was written.
#[derive(Debug)]
pub struct Unmet {
    /// It counts writes and then checks. The conflict's own index is within one queue.
    pub index: usize,
    /// The number of the queue in which it was judged.
    pub queue: u32,
    pub error: lastword::Error,
}

type Verdict<T> = Result<Result<T, Unmet>>;

pub struct OneShots {
    replicas: Arc<Replicas>,
}

/// One queue's operations, with their places in the transaction.
struct Share {
    number: u32,
    leader: MemberId,
    at: QueueEpoch,
    places: Vec<usize>,
}

impl OneShots {
    pub(super) fn new(replicas: &Arc<Replicas>) -> Self {
        Self { replicas: Arc::clone(replicas) }
    }

    /// As [`Transaction::commit`](lastword::Transaction::commit). The first `writes` operations are
    /// written, and only the conditions of the rest count.
    pub async fn commit(&self, operations: &[Operation], writes: usize) -> Verdict<Vec<Appended>> {
        self.replicas.check_quorum()?;
        let (bytes, mut retries) = (validate(operations)?, self.replicas.retries());
        loop {
            match self.attempt(operations, writes, bytes).await {
                Err(error) => retries.wait(error).await?,
                verdict => return verdict,
            }
        }
    }

    async fn attempt(
        &self,
        all: &[Operation],
        writes: usize,
        bytes: usize,
    ) -> Verdict<Vec<Appended>> {
        let (consensus, shares) = (&self.replicas.consensus, self.route(all)?);
        let begin = TransactionCommand::Begin {
            first_source: consensus.cluster_id().0 as u64,
            timeout: MIN_TIMEOUT
                + TIMEOUT_PER_QUEUE * shares.len() as u32
                + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64),
            queues: shares.iter().map(|share| share.at).collect(),
        };
        let Applied::Began(id) = consensus.propose(begin).await.map_err(Error::repeatable)? else {
            return Err(Error::unavailable("the controller has answered another request"));
        };
        let verdict = match self.prepare(id, &shares, all, writes).await {
            Ok(Ok(appended)) => self.decide(id).await.map(|()| Ok(appended)),
            Err(error) => Err(not_written(error)),
            unmet => unmet,
        };
        if matches!(verdict, Ok(Ok(_))) {
            // It is committed even if they are late, and a read barrier would write them.
            await_markers(consensus, id).await;
        } else {
            // Otherwise its timeout releases its keys.
            let consensus = consensus.clone();
            let abort =
                async move { _ = consensus.propose(TransactionCommand::Abort(vec![id])).await };
            self.replicas.host.spawn(abort);
        }
        verdict
    }

    /// In the order in which a single store judges them.
    fn route(&self, operations: &[Operation]) -> Result<Vec<Share>> {
        let (topology, mut shares) = (self.replicas.topology(), BTreeMap::new());
        for (place, Operation { queue, message }) in operations.iter().enumerate() {
            let topic = queue.topic();
            let number = destination(topic, Some(queue), message.key())?.number();
            let state = self.replicas.state_of(topic)?;
            let queue = state.queue(number)?;
            let leader = queue.leader.filter(|_| queue.sealed.is_none()).ok_or(Error::Moved)?;
            // Each attempt that began would hold a source until this queue had its marker.
            if !queue.is_quorum(|member| topology.is_up(member)) {
                return Err(Error::Moved);
            }
            let new = Share { number, leader, at: queue.current(), places: Vec::new() };
            shares.entry((topic.name(), number, queue.id)).or_insert(new).places.push(place);
        }
        Ok(shares.into_values().collect())
    }

    async fn prepare(
        &self,
        id: TransactionId,
        shares: &[Share],
        operations: &[Operation],
        writes: usize,
    ) -> Verdict<Vec<Appended>> {
        let (peers, mut parts) = (self.replicas.consensus.peers(), Vec::new());
        let mut appended = BTreeMap::new();
        for &Share { number: queue, leader, at, ref places } in shares {
            let messages = places.iter().map(|place| operations[*place].message.clone()).collect();
            let written = &places[..places.partition_point(|place| *place < writes)];
            let request = Prepare { id, at, messages, writes: written.len() };
            let prepared = match self.in_epoch(at, peers.call(leader, request, CALL_TIME)).await {
                Err(Error::Store(error)) if error.conflict().is_some() => {
                    let index = error.conflict().and_then(|it| places.get(it.index)).copied();
                    return Ok(Err(Unmet { index: index.unwrap_or(places[0]), queue, error }));
                }
                prepared => prepared?,
            };
            let offsets = (prepared.first_offset..).map(|offset| Appended { queue, offset });
            appended.extend(written.iter().zip(offsets));
            parts.push(
                self.in_epoch(at, peers.call(leader, AwaitPart(at, prepared.end), CALL_TIME)),
            );
        }
        try_join_all(parts).await?;
        Ok(Ok(appended.into_values().collect()))
    }

    /// Gives up a call to a leader as soon as another is to be elected.
    async fn in_epoch<T>(
        &self,
        at: QueueEpoch,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut state = self.replicas.consensus.state();
        tokio::select! {
            biased;
            result = call => result,
            _ = state.wait_for(|state| !state.topology.is_current(at)) => Err(Error::Moved),
        }
    }

    /// A commit may be repeated, which is how a lost answer is found.
    async fn decide(&self, id: TransactionId) -> Result {
        let propose = || self.replicas.consensus.propose(TransactionCommand::Commit(id));
        let (mut retries, mut result) = (self.replicas.retries(), propose().await);
        let Err(doubt @ Error::InDoubt(_)) = result.clone() else { return result.map(drop) };
        while let Err(error @ (Error::InDoubt(_) | Error::Unavailable(_))) = result {
            retries.wait(error.repeatable()).await.map_err(|_| doubt.clone())?;
            result = propose().await;
        }
        result.map(drop)
    }
}

/// Returns about how many bytes it has.
fn validate(operations: &[Operation]) -> Result<usize> {
    let mut bytes = 0;
    for (index, Operation { queue, message }) in operations.iter().enumerate() {
        let checked =
            OwnedMessage::lend_all(std::slice::from_ref(message), |it| queue.validate(&it[0]));
        checked.map_err(|error| {
            let topic = queue.topic().name();
            let text =
                format_args!("operation {index} of the transaction: topic {topic:?}: {error}");
            Error::refused(error.kind(), text)
        })?;
        bytes += message.size();
    }
    if bytes > MAX_BYTES {
        let text =
            format_args!("a transaction's size in bytes is {bytes}, over the limit of {MAX_BYTES}");
        return Err(Error::refused(ErrorKind::TooLarge, text));
    }
    Ok(bytes)
}

/// Whatever a part has left behind is aborted.
fn not_written(error: Error) -> Error {
    match error {
        Error::Store(error) if error.outcome() == lastword::Outcome::Unknown => {
            Error::unavailable("a leader of the transaction's queues could not write its part")
        }
        error => error.repeatable(),
    }
}
