//! Every operation, written once for Kafka, HTTP and the command line. It knows no sockets.
//!
//! ```text
//! topics        creating, growing, configuring and deleting topics, and opening them
//! topic         describing one topic, and changing its settings and queues
//! table/        reading one topic by key and by offset
//! writer/       appending to topics: single keys, batches and one-shot transactions
//! consumer/     reading a topic in order, from a checkpoint or in a group
//! queue/        one queue as Kafka's clients append to it, read it and trim it
//! groups/       consumer groups, their members and their committed offsets
//! transactions/ transactional producers, and beginning and ending their transactions
//! stats/        sizes, counts, and why a queue is not compacted
//! admin         the store as a whole: its settings, verifying it and backing it up
//! cluster       a cluster's nodes and replicas, and adding and removing nodes
//! catalog/      changes to topics and settings, in one store or in all of a cluster's
//! etag          the names of messages, and the conditions that they stand for
//! settings/     the settings of topics and of the store, under Kafka's names
//! access/       users and permissions, and the guard through which all the above reach the store
//! ```
//!
//! The store is private to this layer, so a rule that is checked here holds for every protocol.
//! For the same reason it logs each change that the engine does not log itself.
//! Any method may block on the disk, unless it only reads settings or offsets.

mod access;
mod admin;
mod catalog;
mod cluster;
mod consumer;
mod error;
mod etag;
mod groups;
mod queue;
pub mod settings;
mod stats;
mod table;
mod topic;
mod topics;
mod transactions;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use lastword::{Store, StoreConfig};

use super::cluster::Node;
pub use access::{ACCESS_TOPIC, check_operation};
pub use access::{Acls, Challenge, CredentialChange, Denial, Guard, Logins, Resource, Users};
pub use access::{Verifier, check_acl, check_password, check_user_name, random_bytes};
pub use admin::{Admin, Download, check_store_changes, in_bytes, verify};
pub use catalog::Replication;
pub use cluster::{Cluster, check_node_id};
pub use consumer::{Consumer, ConsumerHandle, Next, Step};
pub use error::{Error, Result};
pub use groups::{AssignableTopic, CoordinatorPlace, CoordinatorTerm, EpochOffset, GroupClaim};
pub use groups::{Groups, InheritedGroup, MAX_OFFSET_METADATA_BYTES, Offsets, ProtocolGroup};
pub use queue::{LeaderError, LedQueue, PendingAppend, Placement, QueueHandle, Sender};
pub use stats::{COMPACTION_STATES, QueueFigures, state_name};
pub use table::{Reader, RowPages, Rows, Shape, Table, Watch};
pub use topics::{MAX_TOPIC_NAME, Topics, check_new_topic, check_queue_count, check_topic_name};
pub use transactions::{ProducerHandle, ProducerInfo, Transactions};
pub use writer::{KeyWrite, PendingWrite, Writer};

/// How often a read is retried when a writer in another process has made it stale.
pub const STALE_RETRIES: usize = 20;

/// The operations, as one caller may use them.
#[derive(Clone, Debug)]
pub struct Service {
    pub guard: Guard,
    pub topics: Topics,
    pub writer: Writer,
    pub groups: Groups,
    pub transactions: Transactions,
    pub admin: Admin,
    pub cluster: Cluster,
    pub users: Users,
    pub acls: Acls,
}

impl Service {
    /// For whoever can open the store's directory, who may do everything.
    pub fn new(store: Store) -> Self {
        Self::behind(Guard::for_operator(store))
    }

    /// The same for a node of a cluster.
    pub fn on_node(node: Arc<Node>) -> Result<Self> {
        Guard::for_operator_of(node).map(Self::behind)
    }

    pub fn behind(guard: Guard) -> Self {
        Self {
            topics: Topics(guard.clone()),
            writer: Writer(guard.clone()),
            groups: Groups { guard: guard.clone() },
            transactions: Transactions(guard.clone()),
            admin: Admin(guard.clone()),
            cluster: Cluster(guard.clone()),
            users: Users(guard.clone()),
            acls: Acls(guard.clone()),
            guard,
        }
    }

    pub fn store_config(&self) -> StoreConfig {
        self.guard.config()
    }
}

/// An id of 63 bits for a producer or a group member. It is random, so that it is unique across
/// restarts although nothing is stored. Each `RandomState` has new keys, seeded by the system.
pub fn random_id() -> u64 {
    RandomState::new().hash_one(()) >> 1
}
