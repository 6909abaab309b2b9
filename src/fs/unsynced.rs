//! The store's count of bytes that were acknowledged and are not yet synced.

use std::sync::{OnceLock, Weak};

use crate::format::transaction::TransactionId;
use crate::sync::{AtomicU64, Ordering::Relaxed};

/// Does background work for a writer who has outrun it. The store implements it.
pub(crate) trait Flusher: Send + Sync {
    /// Runs the pending flush with the earliest deadline, and says whether there was one.
    fn flush_next(&self) -> bool;
    /// Retires the journal's full files, unless another thread is doing so.
    fn retire_journal(&self);
    /// Flushes memtables until they are under their limit.
    fn flush_memtables(&self);

    /// Brings a transaction to its end if it is being committed, as far as that can be done soon.
    fn finish_commit(&self, id: TransactionId);
}

#[derive(Default)]
pub(crate) struct UnsyncedBytes {
    bytes: AtomicU64,
    /// The setting `unsynced.max.bytes`.
    limit: AtomicU64,
    /// Set before the store takes any write.
    pub flusher: OnceLock<Weak<dyn Flusher>>,
}

impl UnsyncedBytes {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    pub(crate) fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn release(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}
