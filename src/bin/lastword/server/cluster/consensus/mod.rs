//! The replicated metadata, on openraft. Raft's leader is the cluster's *controller*.
//!
//! ```text
//! start       from a directory to a member that has caught up
//! forming     finding the cluster, or founding it
//! requests    proposals and read barriers
//! membership  adding, replacing and removing members
//! upkeep      following Raft, and taking snapshots
//! network     Raft's requests between nodes
//! storage     the log, the vote, snapshots and the state machine
//! ```

mod forming;
mod membership;
pub mod messages;
mod network;
mod quorum;
mod requests;
mod start;
pub mod storage;
pub mod types;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;

use lastword::Store;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::{mpsc, watch};

use super::host::Host;
use super::metadata::{Command, State};
use super::peer::{Charter, Peers, Rpc};
use super::{ClusterId, Error, MemberId, NodeId, Result};
pub use forming::confirm_live_cluster;
use membership::MemberChanges;
use quorum::Quorum;
use storage::{Published, Writer};
pub use storage::{forget, is_member};
use types::{Metrics, Raft};
use upkeep::Upkeep;

/// Gives the commands that describe the founder's own store.
pub type Founding = fn(&Store, MemberId) -> Result<Vec<Command>>;

#[derive(Clone, Debug)]
pub struct ConsensusConfig {
    pub node: NodeId,
    pub peers: BTreeMap<NodeId, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controller {
    pub member: MemberId,
    pub term: u64,
}

#[derive(Clone)]
pub struct Consensus(Arc<Inner>);

struct Inner {
    raft: Raft,
    peers: Peers,
    writer: Writer,
    charter: Charter,
    published: Arc<Published>,
    quorum: Arc<Quorum>,
    controller: watch::Sender<Option<Controller>>,
    readers: mpsc::UnboundedSender<requests::Reader>,
    failure: watch::Sender<Option<Error>>,
    is_stopping: watch::Sender<bool>,
}

impl Consensus {
    pub fn peers(&self) -> &Peers {
        &self.0.peers
    }

    pub fn me(&self) -> MemberId {
        self.0.peers.me()
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.0.charter.cluster
    }

    /// It is changed in place, so a borrow must be short.
    pub fn state(&self) -> watch::Receiver<State> {
        self.0.published.state.subscribe()
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.published.state.borrow())
    }

    /// It is `None` during an election, and without [a quorum](Self::has_quorum).
    pub fn controller(&self) -> watch::Receiver<Option<Controller>> {
        self.0.controller.subscribe()
    }

    /// Whether a majority has been behind a controller, as seen from here, within the last 3 s.
    pub fn has_quorum(&self) -> bool {
        self.0.quorum.age().is_some()
    }

    /// If this node is the controller, makes another one it.
    pub async fn hand_over(&self) {
        membership::hand_over(self).await;
    }

    /// Resolves if the node must stop: it was removed or replaced, its directory has gone back, or
    /// Raft's storage has failed.
    pub async fn failure(&self) -> Error {
        let mut failure = self.0.failure.subscribe();
        loop {
            if let Some(error) = failure.borrow_and_update().clone() {
                return error;
            }
            _ = failure.changed().await;
        }
    }

    /// Stops Raft, and closes the connections to peers.
    pub async fn shutdown(&self) {
        if self.0.is_stopping.send_replace(true) {
            return self.peers().closed().await;
        }
        self.0.controller.send_replace(None);
        _ = self.0.raft.shutdown().await;
        // A full disk would hold the write for ever.
        _ = tokio::time::timeout(requests::PATIENCE, self.0.writer.flush()).await;
        self.peers().close();
    }

    fn metrics(&self) -> Metrics {
        self.0.raft.metrics().borrow_watched().clone()
    }

    /// The background work, until the node stops or fails.
    async fn run(
        self,
        readers: mpsc::UnboundedReceiver<requests::Reader>,
        store: Store,
        host: Host,
    ) {
        let mut is_stopping = self.0.is_stopping.subscribe();
        let (changes, upkeep) = (MemberChanges::serve(&self), Upkeep { consensus: &self });
        let chores = async {
            tokio::join!(
                self.run_read_rounds(readers),
                changes.settle_members(),
                upkeep.call_when_alone(),
                upkeep.take_snapshots(),
            )
        };
        let ended = tokio::select! {
            biased;
            _ = is_stopping.wait_for(|it| *it) => return,
            refusal = self.peers().rejection() => Ok(refusal),
            error = upkeep.follow_raft() => Err(error),
            _ = chores => return,
        };
        self.0.controller.send_replace(None);
        _ = self.0.raft.shutdown().await;
        let error = match ended {
            Ok(refusal) => {
                start::note_rejection(&refusal, Some(self.cluster_id()), &store, &host).await
            }
            Err(error) => error,
        };
        self.0.failure.send_replace(Some(error));
    }
}

/// Has a method of `this` answer one kind of request.
fn serve<T, R, F>(peers: &Peers, this: &T, handler: fn(T, MemberId, R) -> F)
where
    T: Clone + Send + Sync + 'static,
    R: Rpc,
    F: Future<Output = Result<R::Reply>> + Send + 'static,
{
    let this = this.clone();
    peers.serve(move |from, request| handler(this.clone(), from, request));
}
