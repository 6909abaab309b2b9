//! A leader's share of a one-shot transaction: locking its keys, judging them and appending.

use std::sync::Arc;

use lastword::{ErrorKind, OwnedMessage, TransactionId};
use serde::{Deserialize, Serialize};

use super::super::metadata::{Open, State};
use super::super::replication::{Leadership, ReadBarriers, Replicas};
use super::super::{Error, JobLength, QueueEpoch, Result};

/// It is answered before the part is committed, so that the next queue need not wait for that.
#[derive(Clone, Serialize, Deserialize)]
pub struct Prepare {
    pub(super) id: TransactionId,
    pub(super) at: QueueEpoch,
    /// The writes, and then the checks.
    pub(super) messages: Arc<[OwnedMessage]>,
    pub(super) writes: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Prepared {
    pub(super) first_offset: u64,
    /// The part, and all that its conditions rest on, is below this.
    pub(super) end: u64,
}

/// It is answered once the queue has committed up to an end, in this epoch.
#[derive(Serialize, Deserialize)]
pub struct AwaitPart(pub(super) QueueEpoch, pub(super) u64);

pub(super) fn serve(replicas: &Arc<Replicas>, barriers: &Arc<ReadBarriers>) {
    let (peers, shared) =
        (replicas.consensus.peers(), (Arc::clone(replicas), Arc::clone(barriers)));
    peers.serve(move |_, request: Prepare| {
        let (replicas, barriers) = shared.clone();
        async move { prepare(&replicas, &barriers, request).await }
    });
    let replicas = Arc::clone(replicas);
    peers.serve(move |_, AwaitPart(at, end)| {
        let committed = leadership_in(&replicas, at).map(|it| it.committed(end));
        async move { committed?.await }
    });
}

fn leadership_in(replicas: &Replicas, at: QueueEpoch) -> Result<Arc<Leadership>> {
    replicas.leadership(at.queue).ok().filter(|it| it.at == at).ok_or(Error::Moved)
}

async fn prepare(
    replicas: &Arc<Replicas>,
    barriers: &Arc<ReadBarriers>,
    request: Prepare,
) -> Result<Prepared> {
    // A transaction's number is the index of its begin.
    let mut state = replicas.consensus.state();
    let begun = state.wait_for(|state| state.transactions.index >= request.id.number);
    if tokio::time::timeout(super::MARKER_TIME, begun).await.is_err() {
        return Err(Error::Moved);
    }
    let leadership = leadership_in(replicas, request.at)?;
    let mut waiter = leadership.locks.waiter();
    loop {
        let (shared, leader, request) =
            (Arc::clone(replicas), Arc::clone(&leadership), request.clone());
        let attempt = move || try_prepare(&shared, &leader, &request);
        match replicas.host.blocking(JobLength::Short, attempt).await {
            Ok(Some(first_offset)) => {
                return Ok(Prepared { first_offset, end: leadership.written() });
            }
            Ok(None) => waiter.wait().await?,
            Err(error) if error.kind() == Some(ErrorKind::ConditionFailed) => {
                return barriers.confirm(&leadership).await.and(Err(error));
            }
            Err(error) => return Err(error),
        }
    }
}

/// Returns where its writes begin, or `None` if another transaction holds one of its keys.
fn try_prepare(
    replicas: &Replicas,
    leadership: &Leadership,
    request: &Prepare,
) -> Result<Option<u64>> {
    let Prepare { id, at, messages, writes } = request;
    let is_open = |state: &State| matches!(state.transactions.open.get(id), Some(Open::OneShot { queues, .. }) if queues.contains(at));
    let judge_and_append = |queue: &lastword::Queue, options: lastword::AppendOptions<'static>| {
        OwnedMessage::lend_all(messages, |all| {
            let (writes, checks) = all.split_at((*writes).min(all.len()));
            if !checks.is_empty() {
                queue.check_conditions(all)?;
            }
            match writes.is_empty() {
                true => Ok(0),
                false => Ok(queue.submit(writes, options.transaction(*id))?.offsets().start),
            }
        })
    };
    leadership.write(|queue, options| {
        if !replicas.consensus.read(is_open) {
            return Ok(Err(Error::Moved));
        }
        if !leadership.locks.are_free(messages.iter().filter_map(OwnedMessage::key)) {
            return Ok(Ok(None));
        }
        let first_offset = judge_and_append(queue, options)?;
        leadership.locks.lock(*id, messages);
        Ok(Ok(Some(first_offset)))
    })?
}
