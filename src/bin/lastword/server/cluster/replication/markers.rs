//! Ending in one queue the transactions that the metadata has decided.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lastword::{TransactionId, TransactionOutcome};
use tokio::time::timeout;

use super::super::metadata::State;
use super::super::{Error, JobLength, QueueEpoch, QueueId, Result};
use super::{Leadership, Replicas};

/// The other reads of a barrier's round wait for it too.
const SYNC_TIME: Duration = Duration::from_millis(500);

/// A one-shot transaction that holds keys here may already show in another queue. So that no reader
/// sees a part of it, this ends all that are decided. It returns the queues in which it could not.
pub(super) async fn before_reads(replicas: &Replicas, queues: &[QueueEpoch]) -> BTreeSet<QueueId> {
    let leaderships = queues.iter().filter_map(|at| replicas.leadership(at.queue).ok());
    let locked = Vec::from_iter(leaderships.filter(|it| !it.locks.is_empty()));
    let is_synced = locked.is_empty()
        || matches!(timeout(SYNC_TIME, replicas.consensus.sync()).await, Ok(Ok(())));
    let mut failed = BTreeSet::new();
    for leadership in locked {
        if !is_synced || write_markers(replicas, &leadership).await.is_err() {
            failed.insert(leadership.at.queue);
        }
    }
    failed
}

/// Writes the marker of each transaction that has ended, and releases its keys. So none that was decided
/// here before the call lacks a marker below [`Leadership::written`].
pub async fn write_markers(replicas: &Replicas, leadership: &Arc<Leadership>) -> Result {
    let (consensus, leadership) = (replicas.consensus.clone(), Arc::clone(leadership));
    let write = move || {
        // A transaction that is seen without a marker cannot have been forgotten for having one.
        let (marked, released) = leadership.between_appends(|| {
            let open = leadership.queue.open_transactions().map_err(|it| leadership.explain(it))?;
            let (open, holders) =
                (open.iter().map(|it| it.id).collect(), leadership.locks.holders());
            consensus.read(|state| {
                Ok::<_, Error>((
                    ended(state, &leadership, open)?,
                    ended(state, &leadership, holders)?,
                ))
            })
        })?;
        for (id, outcome) in marked {
            leadership.end_transaction(id, outcome)?;
        }
        released.into_iter().for_each(|(id, _)| leadership.locks.release(id));
        leadership.state().lacks_markers = false;
        Ok(())
    };
    replicas.host.blocking(JobLength::Short, write).await
}

fn ended(
    state: &State,
    leadership: &Leadership,
    ids: Vec<TransactionId>,
) -> Result<Vec<(TransactionId, TransactionOutcome)>> {
    let marker = |id| Some((id, state.transactions.marker(id, leadership.at)?));
    let is_current = state.topology.is_current(leadership.at);
    is_current.then(|| ids.into_iter().filter_map(marker).collect()).ok_or(Error::Moved)
}
