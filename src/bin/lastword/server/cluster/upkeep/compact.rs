//! Compacting a topic on every node that is up. The node that was asked polls the others, and a
//! compaction stops when it is no longer polled.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lastword::{CompactionProgress, Topic, TopicId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

use super::super::replication::Replicas;
use super::super::{Error, JobLength, MemberId, Result};

/// How long a poll waits for the end.
const POLL_TIME: Duration = Duration::from_millis(200);
const ABANDON_TIME: Duration = Duration::from_secs(5);
/// Each holds one of the threads that replication needs.
const MAX_RUNNING: usize = 2;

/// Begins the compaction with this ticket unless it has begun, and asks how far it has come.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Compact {
    topic: TopicId,
    ticket: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Compaction {
    pub done: u64,
    pub total: u64,
    pub messages_removed: u64,
    pub bytes_freed: u64,
    is_over: bool,
}

struct Job {
    state: watch::Receiver<Result<Compaction>>,
    polled: Instant,
}

pub struct Compactions {
    replicas: Arc<Replicas>,
    jobs: Mutex<BTreeMap<u64, Job>>,
    running: Semaphore,
}

impl Compactions {
    pub fn start(replicas: &Arc<Replicas>) -> Arc<Self> {
        let (jobs, running) = (Mutex::default(), Semaphore::new(MAX_RUNNING));
        let compactions = Arc::new(Self { replicas: Arc::clone(replicas), jobs, running });
        let served = Arc::clone(&compactions);
        replicas.consensus.peers().serve(move |_, request| Arc::clone(&served).poll(request));
        compactions
    }

    /// Returns the sums over all nodes. `progress` is given those as they grow, and may stop it.
    pub async fn compact(
        &self,
        topic: &Topic,
        mut progress: impl FnMut(&Compaction) -> ControlFlow<()>,
    ) -> Result<Compaction> {
        let (topology, peers) = (self.replicas.topology(), self.replicas.consensus.peers());
        let request = Compact { topic: topic.id(), ticket: self.replicas.host.random() };
        let up = topology.members.iter().filter(|(_, member)| member.is_up);
        let mut all = BTreeMap::from_iter(up.map(|(id, _)| (*id, Compaction::default())));
        loop {
            let poll = async |(id, state): (&MemberId, &mut Compaction)| {
                *state = peers.call(*id, request, ABANDON_TIME).await?;
                Result::<()>::Ok(())
            };
            let polls = all.iter_mut().filter(|(_, state)| !state.is_over).map(poll);
            join_all(polls).await.into_iter().collect::<Result>()?;
            let sum = |figure: fn(&Compaction) -> u64| all.values().map(figure).sum();
            let whole = Compaction {
                done: sum(|it| it.done),
                total: sum(|it| it.total),
                messages_removed: sum(|it| it.messages_removed),
                bytes_freed: sum(|it| it.bytes_freed),
                is_over: all.values().all(|it| it.is_over),
            };
            if whole.is_over {
                return Ok(whole);
            }
            if progress(&whole).is_break() {
                let text = "the compaction was stopped, and what was done is kept";
                return Err(Error::refused(lastword::ErrorKind::Interrupted, text));
            }
        }
    }

    async fn poll(self: Arc<Self>, request: Compact) -> Result<Compaction> {
        let mut state = {
            let mut jobs = self.jobs.lock();
            let job = jobs.entry(request.ticket).or_insert_with(|| self.begin(request));
            job.polled = Instant::now();
            job.state.clone()
        };
        let is_over = |it: &Result<Compaction>| !it.as_ref().is_ok_and(|it| !it.is_over);
        _ = timeout(POLL_TIME, state.wait_for(is_over)).await;
        state.borrow().clone()
    }

    fn begin(self: &Arc<Self>, Compact { topic, ticket }: Compact) -> Job {
        let (sender, state) = watch::channel(Ok(Compaction::default()));
        let (runner, watcher) = (Arc::clone(self), Arc::clone(self));
        self.replicas.host.spawn(async move {
            let (_turn, store) = (runner.running.acquire().await, runner.replicas.store.clone());
            let compact = move || {
                let topic = store.topic_with_id(topic);
                _ = sender.send(topic.and_then(|it| run(&it, &sender)).map_err(Error::Store));
            };
            runner.replicas.host.blocking(JobLength::ForClient, compact).await;
        });
        self.replicas.host.spawn(async move {
            while watcher
                .jobs
                .lock()
                .get(&ticket)
                .is_some_and(|it| it.polled.elapsed() < ABANDON_TIME)
            {
                sleep(POLL_TIME).await;
            }
            watcher.jobs.lock().remove(&ticket);
        });
        Job { state, polled: Instant::now() }
    }
}

/// It stops once nobody receives its `state`.
fn run(topic: &Topic, state: &watch::Sender<Result<Compaction>>) -> lastword::Result<Compaction> {
    let mut last = Compaction::default();
    let report = topic.compact_with(|CompactionProgress { done, total, .. }| {
        (last.done, last.total) = (done, total);
        state.send(Ok(last)).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    })?;
    let bytes_freed = report.bytes_replaced.saturating_sub(report.bytes_written);
    Ok(Compaction { messages_removed: report.messages_removed, bytes_freed, is_over: true, ..last })
}
