//! The ids of producers and of transactions, which show what store has given them out.

use std::sync::Arc;

use crate::format::transaction::TransactionId;
use crate::fs::Env;
use crate::sync::{AtomicU64, Ordering};

pub(super) struct IdSource {
    env: Arc<Env>,
    /// The upper half of every source. It follows from the store's seed, and makes a number that is
    /// large and, as Kafka reads it, positive.
    store: u64,
    /// The source of this run's [`Transaction`](crate::Transaction)s.
    run: u64,
    last_number: AtomicU64,
}

impl IdSource {
    pub(super) fn new(env: &Arc<Env>) -> Self {
        let seed = env.hasher.seed.to_le_bytes();
        let store = xxhash_rust::xxh3::xxh3_64(&seed) >> 34 | 1 << 30;
        let run = store << 32 | env.disk.random() >> 32;
        Self { env: env.clone(), store, run, last_number: AtomicU64::new(0) }
    }

    pub(super) fn owns(&self, source: u64) -> bool {
        source >> 32 == self.store
    }

    pub(super) fn next_transaction(&self) -> TransactionId {
        TransactionId {
            source: self.run,
            number: self.last_number.fetch_add(1, Ordering::Relaxed) + 1,
        }
    }

    /// An id for a producer, among those that are not `is_taken`.
    pub(super) fn new_producer(&self, is_taken: impl Fn(u64) -> bool) -> u64 {
        loop {
            let id = self.store << 32 | self.env.disk.random() >> 32;
            if id != self.run && !is_taken(id) {
                return id;
            }
        }
    }
}
