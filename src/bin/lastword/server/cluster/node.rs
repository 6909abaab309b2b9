//! Starts and stops a node.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use lastword::Store;

use super::admin::Admin;
use super::consensus::{Consensus, ConsensusConfig};
use super::controller::{self, Heartbeats};
use super::groups::ClusterGroups;
use super::metadata::{ClientAddresses, TopologyCommand};
use super::reads::Reads;
use super::replication::{self, ReadBarriers, Replicas};
use super::status::Reports;
use super::transactions::{self, OneShots, Producers};
use super::upkeep::{Compactions, Trims};
use super::writes::Writes;
use super::{Host, JobLength, Result, adoption, backup};

/// How long a node that is stopping tries to hand its queues over.
const HAND_OVER_TIME: Duration = Duration::from_secs(10);

pub struct NodeConfig {
    pub consensus: ConsensusConfig,
    pub clients: ClientAddresses,
    /// The most that it sends to each replica's node that is being filled.
    pub copy_bytes_per_second: u64,
}

/// Its futures may be awaited on any runtime.
pub struct Node {
    pub host: Host,
    pub consensus: Consensus,
    pub replicas: Arc<Replicas>,
    pub barriers: Arc<ReadBarriers>,
    pub reads: Arc<Reads>,
    pub writes: Arc<Writes>,
    pub admin: Admin,
    pub producers: Producers,
    pub one_shots: OneShots,
    pub groups: Arc<ClusterGroups>,
    pub reports: Reports,
    pub compactions: Arc<Compactions>,
    pub trims: Arc<Trims>,
    heartbeats: Arc<Heartbeats>,
}

impl Node {
    /// Returns once the node is a member and its store matches the metadata, which takes a majority.
    pub async fn start(config: NodeConfig, store: Store, host: Host) -> Result<Arc<Self>> {
        let NodeConfig { consensus, clients, copy_bytes_per_second } = config;
        let own = store.clone();
        host.blocking(JobLength::Long, move || adoption::check_before_joining(&own)).await?;
        let founding = adoption::adopt;
        let consensus = Consensus::start(consensus, store.clone(), host.clone(), founding).await?;
        let replicas = Replicas::new(store, &consensus, &host, copy_bytes_per_second);
        let barriers = ReadBarriers::start(&replicas);
        let (writes, admin) = (Writes::start(&replicas, &barriers), Admin::start(&replicas));
        let reads = Reads::start(&replicas, &barriers);
        let (producers, one_shots) = transactions::start(&replicas, &barriers);
        let groups = ClusterGroups::start(&replicas, &barriers);
        backup::serve(&replicas, &barriers);
        let reports = Reports::start(&replicas);
        let (compactions, trims) =
            (Compactions::start(&replicas), Trims::start(&replicas, &barriers));
        let heartbeats = controller::start(&replicas);
        replication::start(&replicas).await;
        heartbeats.begin(clients);
        // The next node of a rolling restart can hand its queues only to one that counts as up.
        let mut state = consensus.state();
        _ = state.wait_for(|state| state.topology.is_up(replicas.me)).await;
        Ok(Arc::new(Self {
            host,
            consensus,
            replicas,
            barriers,
            reads,
            writes,
            admin,
            producers,
            one_shots,
            groups,
            reports,
            compactions,
            trims,
            heartbeats,
        }))
    }

    /// Has other nodes lead all that this one does, as far as they can. It goes on serving.
    pub async fn hand_over(&self) {
        let hand_over = async {
            join(self.heartbeats.announce_stop(), self.replicas.resign()).await;
            // Once the others have applied this, they send nothing more here.
            _ = self.admin.change(TopologyCommand::SetUp(self.consensus.me(), false)).await;
            self.consensus.hand_over().await;
        };
        _ = tokio::time::timeout(HAND_OVER_TIME, hand_over).await;
    }

    /// The node's other tasks end with their runtime.
    pub async fn shutdown(&self) {
        self.consensus.shutdown().await;
    }
}
