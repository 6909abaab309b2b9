//! All of this node's replicas, and what the tasks that work on them share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lastword::{Queue, Store, Topic};
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::super::consensus::Consensus;
use super::super::metadata::{QueueChange, QueueState, TopicState, Topology, TopologyCommand};
use super::super::{Error, Host, MemberId, QueueEpoch, QueueId, Result};
use super::disk::DiskHealth;
use super::shipper::Outboxes;
use super::{Leadership, LocalReplica};

/// How long a request is tried again while leaders change.
const RETRY_TIME: Duration = Duration::from_secs(4);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long a request waits for the store to follow the metadata, which may make many queues.
const RECONCILE_TIME: Duration = Duration::from_secs(60);

type Observer = Box<dyn Fn(&Topology) + Send + Sync>;

pub struct Replicas {
    pub store: Store,
    pub consensus: Consensus,
    pub host: Host,
    pub me: MemberId,
    pub disk: DiskHealth,
    pub(super) copy_bytes_per_second: u64,
    held: RwLock<BTreeMap<QueueId, Arc<LocalReplica>>>,
    pub(super) outboxes: Outboxes,
    /// The last topology that the store was made to match, as far as it could be.
    pub(super) reconciled: watch::Sender<Arc<Topology>>,
    pub(super) observers: RwLock<Vec<Observer>>,
    pub(super) wake_reconciler: Arc<Notify>,
    pub(super) wake_supervisor: Notify,
    is_resigning: AtomicBool,
}

impl Replicas {
    pub fn new(
        store: Store,
        consensus: &Consensus,
        host: &Host,
        copy_bytes_per_second: u64,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            consensus: consensus.clone(),
            host: host.clone(),
            me: consensus.me(),
            disk: DiskHealth::default(),
            copy_bytes_per_second,
            held: RwLock::default(),
            outboxes: Outboxes::default(),
            reconciled: watch::Sender::default(),
            observers: RwLock::default(),
            wake_reconciler: Arc::default(),
            wake_supervisor: Notify::new(),
            is_resigning: AtomicBool::default(),
        })
    }

    /// The latest that this node has applied. Its store may not match it yet.
    pub fn topology(&self) -> Arc<Topology> {
        self.consensus.read(|state| Arc::clone(&state.topology))
    }

    /// Changes whenever the store has been made to match a topology, host tables included.
    pub fn reconciled(&self) -> watch::Receiver<Arc<Topology>> {
        self.reconciled.subscribe()
    }

    /// Shows `observer` each later topology before that counts as reconciled. It must not block.
    pub fn observe(&self, observer: impl Fn(&Topology) + Send + Sync + 'static) {
        self.observers.write().push(Box::new(observer));
    }

    pub async fn reconciled_to(&self, index: u64) {
        _ = self.reconciled().wait_for(|topology| topology.index >= index).await;
    }

    /// Returns once the store has every change of the metadata that was acknowledged before the call.
    pub async fn sync(&self) -> Result {
        self.consensus.sync().await?;
        let reconciled = timeout(RECONCILE_TIME, self.reconciled_to(self.topology().index)).await;
        reconciled.map_err(|_| Error::unavailable(format_args!("{} is busy", self.me)))
    }

    pub fn check_quorum(&self) -> Result {
        match self.consensus.has_quorum() {
            true => Ok(()),
            false => Err(Error::unavailable(format_args!(
                "{} cannot reach a majority of the cluster's nodes",
                self.me
            ))),
        }
    }

    /// What the metadata says of a topic of the store.
    pub fn state_of(&self, topic: &Topic) -> Result<Arc<TopicState>> {
        self.consensus.read(|state| match state.topology.topics.get(topic.name()) {
            Some(found) if found.id == topic.id() => Ok(Arc::clone(found)),
            _ => state.topology.topic_with_id(topic.id()).cloned(),
        })
    }

    pub fn get(&self, queue: QueueId) -> Option<Arc<LocalReplica>> {
        self.held.read().get(&queue).cloned()
    }

    /// It is made if there is none, with no role.
    pub(super) fn hold(&self, at: QueueEpoch, queue: &Queue) -> Arc<LocalReplica> {
        let new = || LocalReplica::new(at, queue.clone(), &self.wake_reconciler);
        Arc::clone(self.held.write().entry(at.queue).or_insert_with(new))
    }

    /// It blocks.
    pub(super) fn close(&self, queue: QueueId) {
        let replica = self.held.write().remove(&queue);
        replica.inspect(|replica| replica.close());
    }

    pub fn all(&self) -> Vec<Arc<LocalReplica>> {
        self.held.read().values().cloned().collect()
    }

    /// It fails with [`Error::Moved`] unless the queue leads here.
    pub fn leadership(&self, queue: QueueId) -> Result<Arc<Leadership>> {
        self.held.read().get(&queue).and_then(|it| it.leadership()).ok_or(Error::Moved)
    }

    pub fn leaderships(&self) -> Vec<Arc<Leadership>> {
        self.held.read().values().filter_map(|it| it.leadership()).collect()
    }

    /// Paces the attempts of one request.
    pub fn retries(&self) -> Retries<'_> {
        Retries { replicas: self, deadline: None, delay: Duration::from_millis(1) }
    }

    /// A failure leaves the causes of the changes in place, so they are made again.
    pub(in super::super) async fn propose(&self, changes: Vec<(QueueEpoch, QueueChange)>) {
        if !changes.is_empty()
            && let Err(error) = self.consensus.propose(TopologyCommand::ChangeQueues(changes)).await
        {
            tracing::debug!(%error, "a change of queues is put off");
        }
    }

    pub(super) fn is_resigning(&self) -> bool {
        self.is_resigning.load(Ordering::Relaxed)
    }

    /// Hands over each queue that leads here, and returns once none is left that another could lead.
    pub async fn resign(&self) {
        self.is_resigning.store(true, Ordering::Relaxed);
        self.wake_supervisor.notify_one();
        let is_left = |topology: &Topology, queue: &QueueState| {
            queue.leader.is_none_or(|leader| leader == self.me)
                && queue.replicas.contains_key(&self.me)
                && queue.is_quorum(|member| member != self.me && topology.is_up(member))
        };
        while self.consensus.has_quorum() {
            let topology = self.topology();
            if !topology.queues().any(|(_, _, queue)| is_left(&topology, queue)) {
                return;
            }
            sleep(MAX_RETRY_DELAY).await;
        }
    }
}

pub struct Retries<'a> {
    replicas: &'a Replicas,
    deadline: Option<Instant>,
    delay: Duration,
}

impl Retries<'_> {
    /// Waits if an attempt that has failed with `error` should be repeated, and else returns the
    /// error for the client.
    pub async fn wait(&mut self, error: Error) -> Result {
        let cause = match error {
            Error::Moved => {
                "the queue has no leader that a majority of its replicas follows".into()
            }
            Error::Unavailable(cause) => cause,
            error => return Err(error),
        };
        self.replicas.check_quorum()?;
        let now = Instant::now();
        if now >= *self.deadline.get_or_insert(now + RETRY_TIME) {
            return Err(Error::Unavailable(cause));
        }
        _ = timeout_at(now + self.delay, self.replicas.reconciled().changed()).await;
        self.delay = (self.delay * 2).min(MAX_RETRY_DELAY);
        Ok(())
    }
}
