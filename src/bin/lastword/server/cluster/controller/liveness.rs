//! Every node sends the controller heartbeats, and the controller records who is up, and whose disk is full.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::super::MemberId;
use super::super::metadata::{ClientAddresses, QueueChange, TopologyCommand};
use super::super::replication::Replicas;

const INTERVAL: Duration = Duration::from_millis(100);
/// A member that is silent for this long is down, and its queues get other leaders.
const SESSION_TIME: Duration = Duration::from_secs(1);
/// How long a new controller waits to hear from everybody.
const GRACE_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    clients: ClientAddresses,
    /// It still leads its queues while it hands them over.
    is_stopping: bool,
    is_full: bool,
}

pub struct Heartbeats {
    replicas: Arc<Replicas>,
    received: Mutex<BTreeMap<MemberId, (Instant, Heartbeat)>>,
    is_stopping: AtomicBool,
    stop_announced: Notify,
}

impl Heartbeats {
    pub(super) fn new(replicas: &Arc<Replicas>) -> Arc<Self> {
        let (received, is_stopping, stop_announced) = Default::default();
        let this = Arc::new(Self {
            replicas: Arc::clone(replicas),
            received,
            is_stopping,
            stop_announced,
        });
        let served = Arc::clone(&this);
        replicas.consensus.peers().serve(move |from, heartbeat: Heartbeat| {
            served.received.lock().insert(from, (Instant::now(), heartbeat));
            std::future::ready(Ok(()))
        });
        this
    }

    /// Tells the controller from now on that this node is ready.
    pub fn begin(self: &Arc<Self>, clients: ClientAddresses) {
        let (this, consensus) = (Arc::clone(self), self.replicas.consensus.clone());
        self.replicas.host.spawn(async move {
            let mut controller = consensus.controller();
            loop {
                let (to, next) = (*controller.borrow_and_update(), sleep(INTERVAL));
                let is_stopping = this.is_stopping.load(Ordering::Relaxed);
                let is_full = this.replicas.disk.is_full();
                let heartbeat = Heartbeat { clients: clients.clone(), is_stopping, is_full };
                let beat = async {
                    if let Some(to) = to.filter(|_| !this.replicas.disk.is_hanging()) {
                        _ = consensus.peers().call(to.member, heartbeat, GRACE_TIME).await;
                    }
                    if is_stopping {
                        this.stop_announced.notify_one();
                    }
                    next.await;
                };
                tokio::select! {
                    biased;
                    Ok(()) = controller.changed() => {}
                    () = beat => {}
                }
            }
        });
    }

    /// Returns once a heartbeat that says so has been tried. Without one the controller would record the
    /// node as up again.
    pub async fn announce_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        _ = timeout(SESSION_TIME, self.stop_announced.notified()).await;
    }

    fn latest(&self, member: MemberId) -> Option<Heartbeat> {
        let received = self.received.lock();
        received.get(&member).filter(|it| it.0.elapsed() < SESSION_TIME).map(|it| it.1.clone())
    }

    /// Whether its process is running, even if it is about to stop.
    pub(super) fn is_alive(&self, member: MemberId) -> bool {
        self.latest(member).is_some()
    }
}

pub(super) async fn run(replicas: &Replicas, heartbeats: &Heartbeats) {
    let mut judges_from = Instant::now() + GRACE_TIME;
    loop {
        let (topology, may_judge) = (replicas.topology(), Instant::now() >= judges_from);
        heartbeats.received.lock().retain(|member, _| topology.members.contains_key(member));
        // A controller that hears few is more likely cut off or paused itself.
        let alive = topology.members.keys().filter(|it| heartbeats.is_alive(**it)).count();
        let may_judge = may_judge && 2 * alive >= topology.members.len();
        let mut commands = Vec::new();
        for (id, member) in &topology.members {
            let heartbeat = heartbeats.latest(*id);
            let is_up = heartbeat.as_ref().is_some_and(|it| !it.is_stopping);
            if is_up != member.is_up && (may_judge || heartbeat.is_some()) {
                tracing::info!("{id} is {}", if is_up { "up" } else { "down" });
                commands.push(TopologyCommand::SetUp(*id, is_up));
            }
            if heartbeat.as_ref().is_some_and(|it| it.is_full != member.is_full) {
                tracing::info!(
                    "{id} {}",
                    if member.is_full { "has room again" } else { "is full" }
                );
                commands.push(TopologyCommand::SetFull(*id, !member.is_full));
            }
            if let Some(heartbeat) = heartbeat.filter(|it| it.clients != member.clients) {
                commands.insert(0, TopologyCommand::Advertise(*id, heartbeat.clients));
            }
        }
        let is_gone =
            |it| !topology.members.contains_key(&it) || may_judge && !heartbeats.is_alive(it);
        let orphans = topology.queues().filter(|(_, _, queue)| queue.leader.is_some_and(is_gone));
        let depose = QueueChange::Depose { successor: None };
        let changes = Vec::from_iter(orphans.map(|(_, _, it)| (it.current(), depose.clone())));
        for command in commands {
            _ = timeout(SESSION_TIME, replicas.consensus.propose(command)).await;
        }
        _ = timeout(SESSION_TIME, replicas.propose(changes)).await;
        let began = Instant::now();
        sleep(INTERVAL / 2).await;
        if began.elapsed() > GRACE_TIME {
            judges_from = Instant::now() + GRACE_TIME;
        }
    }
}
