//! One machine: its disk and clock, and the server's process on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use lastword::sim::{SimClock, SimDisk};
use lastword::{ErrorKind, OpenOptions, Store};
use tokio::sync::{Notify, Semaphore, mpsc, watch};
use turmoil::net::TcpListener;

use super::PORT;
use super::platform::{Power, SimPlatform};
use crate::cluster::consensus::{ConsensusConfig, confirm_live_cluster};
use crate::cluster::host::MAX_CLIENT_JOBS;
use crate::cluster::{Error, Host, JobLength, Node, NodeConfig, NodeId, Result};

pub const DIR: &str = "/data";

/// A node that has started.
#[derive(Clone)]
pub struct Server {
    pub node: Arc<Node>,
    pub store: Store,
}

#[derive(Clone)]
pub enum Process {
    Absent,
    Starting,
    Serving(Server),
    /// It has stopped by itself.
    Failed(Error),
}

pub struct Machine {
    pub disk: RefCell<SimDisk>,
    pub clock: SimClock,
    /// `--node-id` and `--peers`, for its next start.
    pub node_id: Cell<u32>,
    pub peers: RefCell<BTreeMap<NodeId, String>>,
    /// It holds all work that may sync.
    pub is_disk_hanging: watch::Sender<bool>,
    pub(super) process: RefCell<Process>,
    pub(super) power: RefCell<Arc<Power>>,
    pub(super) seed: Cell<u64>,
    pub(super) is_paused: watch::Sender<bool>,
    pub(super) terminate: RefCell<Rc<Notify>>,
}

impl Machine {
    pub(super) fn new(node_id: u32, seed: u64, peers: BTreeMap<NodeId, String>) -> Self {
        let disk = SimDisk::new(seed);
        Self {
            power: RefCell::new(Power::of(&disk)),
            disk: RefCell::new(disk),
            clock: SimClock::new(),
            node_id: Cell::new(node_id),
            peers: RefCell::new(peers),
            is_disk_hanging: watch::Sender::new(false),
            process: RefCell::new(Process::Absent),
            seed: Cell::new(seed),
            is_paused: watch::Sender::new(false),
            terminate: RefCell::default(),
        }
    }

    pub fn options(&self) -> OpenOptions {
        let options = Store::options().disk(&self.disk.borrow()).clock(&self.clock).small_tuning();
        options.await_tombstone_holds().config(|config| config.compaction_threads(0))
    }

    /// The host's software. Unless the machine was told to start, it only refuses connections.
    pub(super) async fn run(self: Rc<Self>) -> turmoil::Result {
        if !matches!(*self.process.borrow(), Process::Starting) {
            return std::future::pending().await;
        }
        let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
        let (accept, accepted) = mpsc::unbounded_channel();
        let platform = SimPlatform {
            random: fastrand::Rng::with_seed(self.seed.get()).into(),
            accepted: accepted.into(),
            is_paused: self.is_paused.subscribe(),
            is_disk_hanging: self.is_disk_hanging.subscribe(),
            power: self.power.borrow().clone(),
            client_jobs: Arc::new(Semaphore::new(MAX_CLIENT_JOBS)),
        };
        let host = Host::new(Arc::new(platform), tokio::runtime::Handle::current());
        let listen = async {
            while let Ok((stream, _)) = listener.accept().await {
                _ = accept.send(stream);
            }
        };
        tokio::select! {
            biased;
            ended = self.serve(host) => {
                if let Err(error) = &ended {
                    tracing::info!("stops: {error}");
                }
                self.process.replace(ended.map_or_else(Process::Failed, |()| Process::Absent));
            }
            () = listen => {}
        }
        // The cluster ends the host's other tasks, as the end of a process would.
        std::future::pending().await
    }

    /// What `lastword serve` does around its node.
    async fn serve(&self, host: Host) -> Result {
        let (node, peers) = (NodeId(self.node_id.get()), self.peers.borrow().clone());
        let consensus = ConsensusConfig { node, peers };
        let store = match self.options().open(DIR) {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                tracing::warn!("the store will not open: {error}");
                confirm_live_cluster(&consensus, &host).await?;
                self.disk.borrow().remove(DIR).unwrap();
                self.options().open(DIR)?
            }
            opened => opened?,
        };
        host.spawn(maintain(store.clone(), host.clone()));
        let config =
            NodeConfig { consensus, clients: Default::default(), copy_bytes_per_second: 1 << 20 };
        let node = Node::start(config, store.clone(), host).await?;
        tracing::info!("serves");
        self.process.replace(Process::Serving(Server { node: node.clone(), store: store.clone() }));
        let terminate = self.terminate.borrow().clone();
        tokio::select! {
            biased;
            error = node.consensus.failure() => return Err(error),
            () = terminate.notified() => node.hand_over().await,
        }
        node.shutdown().await;
        Ok(store.close()?)
    }
}

/// The engine's background threads.
async fn maintain(store: Store, host: Host) {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let store = store.clone();
        if let Err(error) = host.blocking(JobLength::Long, move || store.maintain()).await {
            tracing::debug!(%error, "background work has failed");
        }
    }
}
