//! Holding writers to `unsynced.max.bytes` and `index.memory.bytes`, and scheduling a log's flush.

use std::sync::{Arc, Weak};

use crate::config::Durability;
use crate::error::{Outcome, Result};
use crate::fs::{Env, Flusher};
use crate::log::{LOSS_WINDOW, Log};
use crate::runtime::{JobKind, NEVER};

/// One log's part of the store's unsynced bytes, since its last sync began.
#[derive(Default)]
pub(super) struct UnsyncedShare {
    /// What it has added to the store's count. While this is not zero, a flush is scheduled.
    counted: u64,
    /// How much of that is not written yet.
    credit: u64,
}

impl UnsyncedShare {
    /// Counts bytes that are about to be acknowledged unsynced.
    #[inline(always)]
    pub(super) fn add(&mut self, log: &Log, bytes: u64) {
        match self.credit.checked_sub(bytes) {
            Some(left) => self.credit = left,
            None => self.add_to_store(log, bytes),
        }
    }

    fn add_to_store(&mut self, log: &Log, bytes: u64) {
        if self.counted == 0 {
            // The settings may have changed since the append began, and later appends rely on this.
            let config = log.config();
            let is_timed = config.durability != Durability::Buffered;
            log.jobs.schedule(JobKind::Flush, if is_timed { config.flush_interval } else { NEVER });
        }
        // All writers share the count, so each counts a little ahead and touches it seldom.
        let unsynced = &log.env().unsynced;
        let ahead = (unsynced.limit() >> 18).min(4 << 10);
        unsynced.add(bytes + ahead);
        (self.counted, self.credit) = (self.counted + bytes + ahead, self.credit + ahead);
    }

    /// Starts afresh, and returns the bytes that the caller must release from the store's count.
    pub(super) fn take(&mut self) -> u64 {
        std::mem::take(self).counted
    }
}

#[inline]
fn is_at_limit(env: &Env) -> bool {
    env.unsynced.get() >= env.unsynced.limit().min(env.space.unsynced_limit())
}

/// Makes a writer do the background's work until the store is back under its limits.
#[inline]
pub(super) fn wait_for_background(log: &Log) -> Result<()> {
    if log.env().memtables.is_full() {
        flusher(log).inspect(|store| store.flush_memtables());
    }
    let unsynced_offsets = log.ends.written().saturating_sub(log.ends.synced());
    if is_at_limit(log.env()) || unsynced_offsets >= LOSS_WINDOW / 2 { drain(log) } else { Ok(()) }
}

#[cold]
pub(in crate::log) fn flusher(log: &Log) -> Option<Arc<dyn Flusher>> {
    log.env().unsynced.flusher.get().and_then(Weak::upgrade)
}

#[cold]
fn drain(log: &Log) -> Result<()> {
    log.sync().map_err(|error| error.with_outcome(Outcome::NotWritten))?;
    let flusher = flusher(log);
    while is_at_limit(log.env()) && flusher.as_ref().is_some_and(|store| store.flush_next()) {}
    Ok(())
}
