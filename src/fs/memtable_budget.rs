//! The store's count of the memory in all queues' memtables.

use std::sync::Arc;
use std::time::Duration;

use crate::runtime::{JobKind, Scheduler, Subject};
use crate::sync::{AtomicU64, Ordering::Relaxed};

/// The background flushes memtables once half of it is used. At the limit, writers do.
pub(crate) struct MemtableBudget {
    used: AtomicU64,
    /// The setting `index.memory.bytes`.
    limit: AtomicU64,
    scheduler: Arc<Scheduler>,
}

impl MemtableBudget {
    pub(super) fn new(scheduler: Arc<Scheduler>) -> Self {
        Self { used: AtomicU64::new(0), limit: AtomicU64::new(u64::MAX), scheduler }
    }

    #[inline]
    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    #[inline]
    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.used() >= self.limit()
    }

    pub(crate) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
        self.add(0);
    }

    pub(crate) fn add(&self, bytes: u64) {
        if self.used.fetch_add(bytes, Relaxed) + bytes > self.limit() / 2 {
            self.scheduler.schedule(JobKind::Writeback, &Subject::Memtables, Duration::ZERO);
        }
    }

    pub(crate) fn release(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
