//! The server's operations, in the product's own terms: no wire types, arguments or sockets.
//!
//! ```text
//! topics        creating, growing, configuring and deleting topics, and finding their queues
//! queue         appending to one queue, reading it and trimming it
//! groups        consumer groups and their committed offsets
//! transactions  transactional producers, and beginning and ending their transactions
//! settings/     the settings of topics and of the store, under Kafka's names
//! ```
//!
//! The store is private to this layer, so a rule that is checked here holds for every protocol.
//! Any method may block on the disk, unless it only reads settings or offsets.

mod error;
mod groups;
mod queue;
pub mod settings;
mod topics;
mod transactions;

use std::hash::{BuildHasher, RandomState};

use lastword::{Store, StoreConfig};

pub use error::{Error, Result};
pub use groups::{Groups, MAX_OFFSET_METADATA_BYTES};
pub use queue::{PendingAppend, QueueHandle, Sender};
pub use topics::{MAX_TOPIC_NAME, Topics, check_queue_count, check_topic_name};
pub use transactions::{ProducerHandle, Transactions};

#[derive(Clone, Debug)]
pub struct Service {
    pub topics: Topics,
    pub groups: Groups,
    pub transactions: Transactions,
    store: Store,
}

impl Service {
    pub fn new(store: Store) -> Self {
        let (topics, groups) = (Topics(store.clone()), Groups(store.clone()));
        Self { topics, groups, transactions: Transactions(store.clone()), store }
    }

    pub fn store_config(&self) -> StoreConfig {
        self.store.config()
    }
}

/// An id of 63 bits for a producer or a group member. It is random, so that it is unique across
/// restarts although nothing is stored. Each `RandomState` has new keys, seeded by the system.
pub fn random_id() -> u64 {
    RandomState::new().hash_one(()) >> 1
}
