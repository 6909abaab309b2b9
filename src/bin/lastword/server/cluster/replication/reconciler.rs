//! The one task that changes the store's topics and the replicas' roles, to match the metadata.
//!
//! It works from the latest state and not from the changes, so a restart or a failure needs nothing
//! but another pass.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{ErrorKind, Topic};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::super::metadata::{QueueChange, Standing, TopicState, Topology};
use super::super::{JobLength, QueueEpoch};
use super::Replicas;
use super::catalog::{self, Reshaped};
use super::roles::{Family, Outstanding};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Each change of role is a sync, and a disk does several at once.
const THREADS: usize = 8;

struct Reconciler {
    replicas: Arc<Replicas>,
    /// The topics that need nothing more while they stay the same.
    settled: BTreeMap<String, Arc<TopicState>>,
    tables_version: Option<u64>,
    proposing: Arc<Semaphore>,
}

pub(super) async fn run(replicas: Arc<Replicas>) {
    let (mut state, wake) = (replicas.consensus.state(), Arc::clone(&replicas.wake_reconciler));
    let proposing = Arc::new(Semaphore::new(1));
    let mut reconciler =
        Reconciler { replicas, settled: BTreeMap::new(), tables_version: None, proposing };
    loop {
        let topology = reconciler.replicas.topology();
        let Outstanding { changes, is_unsettled } = reconciler.pass(&topology).await;
        reconciler.replicas.observers.read().iter().for_each(|observer| observer(&topology));
        reconciler.replicas.reconciled.send_replace(Arc::clone(&topology));
        reconciler.replicas.wake_supervisor.notify_one();
        reconciler.propose(changes);
        let changed = async { _ = state.wait_for(|it| it.topology.index != topology.index).await };
        tokio::select! {
            biased;
            () = wake.notified() => reconciler.settled.clear(),
            () = changed => {}
            () = sleep_until(Instant::now() + RETRY_INTERVAL), if is_unsettled => {}
        }
    }
}

impl Reconciler {
    /// While one proposal waits for a majority, later ones are left to later passes.
    fn propose(&self, changes: Vec<(QueueEpoch, QueueChange)>) {
        if !changes.is_empty()
            && let Ok(permit) = Arc::clone(&self.proposing).try_acquire_owned()
        {
            let replicas = Arc::clone(&self.replicas);
            self.replicas.host.spawn(async move {
                let _permit = permit;
                replicas.propose(changes).await;
            });
        }
    }

    async fn pass(&mut self, topology: &Arc<Topology>) -> Outstanding {
        let (replicas, shared) = (Arc::clone(&self.replicas), Arc::clone(topology));
        let has_tables = self.tables_version == Some(topology.tables.version);
        let apply = move || apply_store(&replicas, &shared, has_tables);
        let mut outstanding = Outstanding::default();
        match self.replicas.host.blocking(JobLength::Long, apply).await {
            Ok(()) => self.tables_version = Some(topology.tables.version),
            Err(error) => {
                tracing::warn!(%error, "the store does not match the cluster yet");
                outstanding.is_unsettled = true;
            }
        }
        self.settled
            .retain(|name, it| topology.topics.get(name).is_some_and(|now| Arc::ptr_eq(it, now)));
        let changed = topology.topics.values().filter(|it| !self.settled.contains_key(&it.name));
        let changed = Vec::from_iter(changed.cloned());
        for topics in changed.chunks(THREADS) {
            let threads = THREADS / topics.len();
            let passes = topics.iter().map(|topic| topic_pass(&self.replicas, topic, threads));
            for (topic, left) in topics.iter().zip(join_all(passes).await) {
                if !left.is_unsettled {
                    self.settled.insert(topic.name.clone(), Arc::clone(topic));
                }
                outstanding.add(left);
            }
        }
        outstanding
    }
}

fn apply_store(replicas: &Replicas, topology: &Topology, has_tables: bool) -> lastword::Result<()> {
    for replica in replicas.all() {
        if topology.queue(replica.id).is_none_or(|it| !it.2.replicas.contains_key(&replicas.me)) {
            replicas.close(replica.id);
        }
    }
    let (store, tables) = (&replicas.store, topology.tables.value.iter().filter(|_| !has_tables));
    let applied = tables.map(|(name, rows)| catalog::apply_table(store, name, rows));
    let applied = applied.fold(Ok(()), Result::and);
    applied
        .and(catalog::apply_settings(store, topology))
        .and(catalog::delete_other_topics(store, topology))
}

async fn topic_pass(
    replicas: &Arc<Replicas>,
    state: &Arc<TopicState>,
    threads: usize,
) -> Outstanding {
    let warn = |error: lastword::Error| {
        tracing::warn!(topic = state.name, %error, "a topic does not match the cluster yet");
    };
    let (shared, wanted) = (Arc::clone(replicas), Arc::clone(state));
    let open = move || match catalog::apply_topic(&shared.store, &wanted) {
        Err(error) if error.kind() == ErrorKind::Damaged => Err((error, replace(&shared, &wanted))),
        Err(error) => {
            let mut outstanding = Outstanding::default();
            outstanding.give_way(&shared, wanted.queues.values());
            Err((error, outstanding))
        }
        Ok(topic) => Ok(topic),
    };
    let topic = match replicas.host.blocking(JobLength::Long, open).await {
        Ok(topic) => topic,
        Err((error, outstanding)) => {
            warn(error);
            return Outstanding { is_unsettled: true, ..outstanding };
        }
    };
    loop {
        let mut outstanding = assign_roles(replicas, (&topic, state), threads).await;
        // Sealing would give a queue whose files are gone a role, and so hide the loss after a crash.
        let has_loss = outstanding.changes.iter().any(|it| matches!(it.1, QueueChange::Damaged(_)));
        if state.reshapes.is_empty() || has_loss {
            return outstanding;
        }
        let (topic, state) = (topic.clone(), Arc::clone(state));
        let reshape = move || catalog::apply_reshapes(&topic, &state);
        let reshaped = replicas.host.blocking(JobLength::Long, reshape).await.map_err(warn);
        if reshaped != Ok(Reshaped::Some) {
            outstanding.is_unsettled |= reshaped != Ok(Reshaped::Nothing);
            return outstanding;
        }
    }
}

async fn assign_roles(
    replicas: &Arc<Replicas>,
    (topic, state): (&Topic, &Arc<TopicState>),
    threads: usize,
) -> Outstanding {
    let families = Vec::from_iter(state.families());
    // Neighbours often have the same leader, so each thread takes a run of them.
    let shares = families.chunks(families.len().div_ceil(threads).max(THREADS)).map(|share| {
        let (shared, topic, state) = (Arc::clone(replicas), topic.clone(), Arc::clone(state));
        let share = share.to_vec();
        let reconcile = move |family| Family::reconcile(&shared, (&topic, &state), family);
        replicas.host.blocking(JobLength::Long, move || sum(share.into_iter().map(reconcile)))
    });
    sum(join_all(shares).await)
}

fn sum(all: impl IntoIterator<Item = Outstanding>) -> Outstanding {
    let mut sum = Outstanding::default();
    all.into_iter().for_each(|it| sum.add(it));
    sum
}

/// Deletes a topic that will not open, once each of its queues here has a leader elsewhere.
fn replace(replicas: &Replicas, state: &TopicState) -> Outstanding {
    let (me, mut outstanding, mut is_safe) = (replicas.me, Outstanding::default(), true);
    for queue in state.queues.values().filter(|queue| queue.replicas.contains_key(&me)) {
        replicas.close(queue.id);
        if queue.replicas[&me] != Standing::Copying {
            outstanding.ask(queue, QueueChange::Damaged(me));
        }
        is_safe &= queue.leader.is_some();
    }
    if is_safe && outstanding.changes.is_empty() {
        // If this fails, the next pass meets the damage again.
        _ = replicas.store.delete_topic(&state.name);
    }
    outstanding
}
