//! Has the queues that lead here write the markers that they owe, and reports those once they are
//! committed. It goes by the state alone, so any leader finishes what another has left.
//!
//! An aborted one-shot is reported as soon as its marker is written, so that it gives its source back
//! even if the queue has no majority. If that marker is lost, the next leader aborts the part again,
//! as that of an unknown transaction. The source's later transactions have other numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lastword::{TransactionId, TransactionOutcome};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::super::consensus::Consensus;
use super::super::metadata::{TransactionCommand, TransactionTable};
use super::super::replication::{Replicas, write_markers};
use super::super::{QueueId, Result};

const RETRY_DELAY: Duration = Duration::from_millis(20);
/// For a queue that begins to lead in the middle of a long change of the store.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);

/// Markers that are owed no more. Its sender is dropped once they were proposed.
type Report = (Vec<(TransactionId, QueueId)>, oneshot::Sender<()>);

pub(super) fn start(replicas: &Arc<Replicas>) {
    // Each queue has at most one report in it.
    let (reports, received) = mpsc::unbounded_channel();
    replicas.host.spawn(report(replicas.consensus.clone(), received));
    replicas.host.spawn(run(Arc::clone(replicas), reports));
}

/// Each queue has a job of its own, so that one without a majority holds up no other.
async fn run(replicas: Arc<Replicas>, reports: mpsc::UnboundedSender<Report>) {
    let (mut state, mut roles) = (replicas.consensus.state(), replicas.reconciled());
    let (mut jobs, mut busy) = (FuturesUnordered::new(), BTreeSet::new());
    let mut scans = interval(SCAN_INTERVAL);
    scans.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (mut finished, mut has_new_roles) = (None, false);
        tokio::select! {
            biased;
            Some(queue) = jobs.next() => {
                busy.remove(&queue);
                finished = Some(queue);
            }
            _ = roles.changed() => has_new_roles = true,
            _ = scans.tick() => has_new_roles = true,
            _ = state.changed() => {}
        }
        let mut owed = owed(&replicas);
        let new = if has_new_roles { replicas.leaderships() } else { Vec::new() };
        let new = new.into_iter().chain(finished.and_then(|it| replicas.leadership(it).ok()));
        new.filter(|it| it.lacks_markers()).for_each(|it| _ = owed.entry(it.at.queue).or_default());
        for (queue, ids) in owed.into_iter().filter(|(queue, _)| busy.insert(*queue)) {
            let marking = mark(&replicas, queue, ids, &reports);
            jobs.push(async move {
                if marking.await.is_err() {
                    sleep(RETRY_DELAY).await;
                }
                queue
            });
        }
    }
}

/// The decided transactions of each queue that leads here. The controller sees to deleted queues.
fn owed(replicas: &Replicas) -> BTreeMap<QueueId, Vec<TransactionId>> {
    let mut owed = BTreeMap::<_, Vec<_>>::new();
    let is_controller =
        replicas.consensus.controller().borrow().is_some_and(|it| it.member == replicas.me);
    replicas.consensus.read(|state| {
        let is_own = |queue: &&QueueId| match state.topology.queue(**queue) {
            Some((_, _, queue)) => queue.leader == Some(replicas.me),
            None => is_controller,
        };
        for (id, decision) in &state.transactions.decided {
            let own = decision.unmarked.iter().filter(is_own);
            own.for_each(|queue| owed.entry(*queue).or_default().push(*id));
        }
    });
    owed
}

async fn mark(
    replicas: &Replicas,
    queue: QueueId,
    mut ids: Vec<TransactionId>,
    reports: &mpsc::UnboundedSender<Report>,
) -> Result {
    if replicas.topology().queue(queue).is_some() {
        let leadership = replicas.leadership(queue)?;
        // A commit's marker is refused until its parts are committed, as at the start of an epoch.
        if write_markers(replicas, &leadership).await.is_err() {
            leadership.committed(leadership.written()).await?;
            write_markers(replicas, &leadership).await?;
        }
        let aborted =
            replicas.consensus.read(|state| take_aborted_one_shots(&state.transactions, &mut ids));
        send_report(queue, aborted, reports).await;
        if !ids.is_empty() {
            leadership.committed(leadership.written()).await?;
        }
    }
    send_report(queue, ids, reports).await;
    Ok(())
}

fn take_aborted_one_shots(
    table: &TransactionTable,
    ids: &mut Vec<TransactionId>,
) -> Vec<TransactionId> {
    let is_aborted_one_shot = |id: &mut TransactionId| {
        table.decided.get(id).is_some_and(|it| it.outcome == TransactionOutcome::Aborted)
            && table.producers.values().all(|it| it.transaction.source != id.source)
    };
    ids.extract_if(.., is_aborted_one_shot).collect()
}

async fn send_report(
    queue: QueueId,
    ids: Vec<TransactionId>,
    reports: &mpsc::UnboundedSender<Report>,
) {
    if !ids.is_empty() {
        let (sender, proposed) = oneshot::channel();
        _ = reports.send((ids.into_iter().map(|id| (id, queue)).collect(), sender));
        _ = proposed.await;
    }
}

/// One entry serves all the reports that have come while the last was proposed.
async fn report(consensus: Consensus, mut received: mpsc::UnboundedReceiver<Report>) {
    let mut reports = Vec::new();
    while received.recv_many(&mut reports, usize::MAX).await > 0 {
        let markers = reports.iter_mut().flat_map(|(markers, _)| std::mem::take(markers)).collect();
        if let Err(error) = consensus.propose(TransactionCommand::Marked(markers)).await {
            tracing::debug!(%error, "a report of markers is put off");
            sleep(RETRY_DELAY).await;
        }
        reports.clear();
    }
}
