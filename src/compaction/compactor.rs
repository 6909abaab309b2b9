//! One queue's compaction lock, and the state that the picker keeps for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::estimate::GarbageEstimate;
use super::picker::PickerState;
use super::{CompactionControl, CompactionReport};
use crate::config::{Durability, TopicConfig};
use crate::format::status::QueueReport;
use crate::index::KeyIndex;
use crate::log::Log;
use crate::sync::{Mutex, MutexGuard, rank};

pub(crate) struct QueueCompactor {
    pub log: Arc<Log>,
    pub index: Arc<KeyIndex>,
    pub control: Arc<CompactionControl>,
    lock: Mutex<(), rank::Compaction>,
    is_running: AtomicBool,
    /// How many compactions of it the host is waiting for.
    manual: AtomicUsize,
    picker: Mutex<PickerState>,
}

/// Holds a queue's compaction lock.
pub(crate) struct CompactionGuard<'a> {
    queue: &'a QueueCompactor,
    has_manual_compaction: bool,
    _lock: MutexGuard<'a, ()>,
}

impl CompactionGuard<'_> {
    /// Shows in the statistics that a compaction is running.
    pub(super) fn mark_running(&self) {
        self.queue.is_running.store(true, Ordering::Relaxed);
    }
}

impl Drop for CompactionGuard<'_> {
    fn drop(&mut self) {
        self.queue.is_running.store(false, Ordering::Relaxed);
        self.queue.manual.fetch_sub(self.has_manual_compaction.into(), Ordering::Relaxed);
    }
}

impl QueueCompactor {
    pub(crate) fn new(
        log: Arc<Log>,
        index: Arc<KeyIndex>,
        control: Arc<CompactionControl>,
    ) -> Self {
        let (lock, is_running, manual, picker) = Default::default();
        Self { log, index, control, lock, is_running, manual, picker }
    }

    pub(crate) fn lock(&self) -> CompactionGuard<'_> {
        self.manual.fetch_add(1, Ordering::Relaxed);
        let guard =
            CompactionGuard { queue: self, has_manual_compaction: true, _lock: self.lock.lock() };
        guard.mark_running();
        guard
    }

    pub(super) fn try_lock(&self) -> Option<CompactionGuard<'_>> {
        let _lock = self.lock.try_lock()?;
        Some(CompactionGuard { queue: self, has_manual_compaction: false, _lock })
    }

    pub(super) fn picker(&self) -> MutexGuard<'_, PickerState> {
        self.picker.lock()
    }

    /// Whether compaction has to sync the log itself. Writers who wait for their syncs do their
    /// own, and must never queue behind the compactor's. Nobody waits for a marker.
    pub(super) fn needs_sync(&self, config: &TopicConfig) -> bool {
        config.durability != Durability::Sync
            || self.log.ends.synced() < self.log.ends.committed()
            || self.log.transactions().has_unsynced_markers()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Relaxed)
    }

    /// Whether the host waits for a compaction, which will rebuild the index anyway.
    pub(crate) fn has_manual_compaction(&self) -> bool {
        self.manual.load(Ordering::Relaxed) != 0
    }

    /// Whether writers make garbage about as fast as it is removed. An estimate would then only
    /// take time that the compactor needs.
    pub(super) fn is_write_heavy(&self) -> bool {
        let picker = self.picker();
        let is_cooling = |(until, _)| self.log.env().clock.elapsed() < until;
        picker.write_heavy && (self.is_running() || picker.cooldown.is_some_and(is_cooling))
    }

    pub(crate) fn totals(&self) -> CompactionReport {
        self.picker().totals
    }

    /// The latest estimate for the family whose oldest queue this is, however old that is.
    pub(crate) fn last_estimate(&self) -> Option<Arc<GarbageEstimate>> {
        self.picker().estimate.clone()
    }

    pub(crate) fn forget_estimate(&self) {
        let mut picker = self.picker();
        (picker.estimate, picker.cooldown, picker.deletes_after) = Default::default();
    }

    /// What holds the queue back, beyond what its files say.
    pub(crate) fn report(&self) -> QueueReport {
        let erasure = self.log.obsolete.erasure();
        QueueReport {
            pinned: self.log.obsolete.pinned_from().is_some(),
            fully_compacted_to: erasure.map(|erasure| erasure.fully_compacted_to),
            obsolete_since: erasure.map(|erasure| erasure.since),
            error: self.log.error(),
        }
    }
}
