//! One queue's key index: its lookups, and what they do so that later ones are faster.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::filter::BloomFilter;
use super::super_version::SuperVersions;
use super::updater::{IndexUpdater, Unindexed};
use super::{FoundRecord, IndexWork};
use crate::error::Result;
use crate::fs::CacheSlot;
use crate::log::{Ends, Log};
use crate::runtime::{JobKind, ThrottleFn};
use crate::sync::{AtomicBool, Mutex, MutexGuard, Ordering, RwLock, RwLockWriteGuard, rank};

pub(crate) struct KeyIndex {
    pub versions: SuperVersions,
    /// The lock on the runs. It guards whether the index has stopped waiting for a burst to end.
    updates: Mutex<bool, rank::IndexBuild>,
    catch_up: RwLock<(), rank::IndexCatchUp>,
    /// Whether anyone has looked a key up, which makes the index worth keeping up to date.
    looked_up: AtomicBool,
    /// For a queue with children: the keys that it may have, as of a numbered version of its log.
    filter: CacheSlot<(u64, Arc<BloomFilter>)>,
    unfiltered_lookups: AtomicU64,
}

impl KeyIndex {
    pub(crate) fn new(log: Arc<Log>) -> Self {
        let (updates, catch_up, looked_up, filter, unfiltered_lookups) = Default::default();
        let versions = SuperVersions::new(log);
        Self { versions, updates, catch_up, looked_up, filter, unfiltered_lookups }
    }

    #[inline]
    pub(super) fn log(&self) -> &Log {
        &self.versions.log
    }

    /// The latest committed message of `key`, be it a value or a tombstone.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.is_filtered_out(hash) {
            return Ok(None);
        }
        let mut is_lagging = false;
        let found = self.versions.with_view(Ends::committed, |view| {
            let found = view.indexed().find(self.log().env(), hash, key);
            is_lagging = view.version.index.take_lagging();
            found
        });
        // The first lookup may be the only one, so it does not wait for the index to catch up. Nor
        // does any wait for whoever is updating it already, who may have far to go.
        if !self.is_looked_up() {
            self.mark_looked_up();
        } else if is_lagging && !self.updates.is_locked() {
            self.catch_up(|| self.updates.try_lock());
        }
        found
    }

    /// [`Self::find`] among all that is written. It may be called under the append lock.
    pub(crate) fn find_written(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.is_filtered_out(hash) {
            return Ok(None);
        }
        self.versions
            .with_view(Ends::written, |view| view.indexed().find(self.log().env(), hash, key))
    }

    #[inline(always)]
    fn is_filtered_out(&self, hash: u64) -> bool {
        let log = self.log();
        let ask = |(number, filter): &(u64, Arc<BloomFilter>)| {
            (*number == log.versions.number()).then(|| filter.excludes(hash))
        };
        log.ends.has_children()
            && self.filter.with(ask).flatten().unwrap_or_else(|| {
                self.build_filter_if_due();
                false
            })
    }

    /// Building a filter reads the whole index, so lookups must first have cost about as much.
    #[cold]
    fn build_filter_if_due(&self) {
        let (env, count) =
            (self.log().env(), self.unfiltered_lookups.fetch_add(1, Ordering::Relaxed) + 1);
        let Ok(view) = self.versions.view(Ends::written) else { return };
        if count < env.tuning.filter_min_lookups.max(view.version.log.messages() / 16) {
            return;
        }
        self.unfiltered_lookups.store(0, Ordering::Relaxed);
        if let Ok(Some(filter)) = BloomFilter::build(view.indexed())
            && view.end == self.log().ends.written()
        {
            let memory = filter.memory();
            self.filter.clear();
            self.filter.fill(&env.memtables, (view.version.log.number, Arc::new(filter)), memory);
        }
    }

    pub(crate) fn is_looked_up(&self) -> bool {
        self.looked_up.load(Ordering::Relaxed)
    }

    fn mark_looked_up(&self) {
        if !self.is_looked_up() && !self.looked_up.swap(true, Ordering::SeqCst) {
            self.log().jobs.schedule_debounced(JobKind::Index, Duration::ZERO);
        }
    }

    /// Before lookups, brings the index up to date if it is too far behind to serve them well.
    #[cold]
    pub(crate) fn ensure_current(&self) {
        if self.check_lagging() {
            self.catch_up(|| Some(self.updates.lock()));
        }
    }

    /// [`Self::ensure_current`] for a caller who must not block. It leaves the work to a job.
    #[cold]
    pub(crate) fn ensure_current_soon(&self) {
        if self.check_lagging() {
            self.log().sync_soon();
            self.log().jobs.schedule(JobKind::Index, Duration::ZERO);
        }
    }

    fn check_lagging(&self) -> bool {
        self.mark_looked_up();
        self.versions.view(Ends::committed).is_ok_and(|view| {
            view.version.index.take_lagging()
                || Unindexed::of(&view).messages > self.log().env().tuning.memtable_messages
        })
    }

    /// Syncs, and builds the runs that are missing if `lock` gets their lock.
    #[cold]
    fn catch_up<'a>(&'a self, lock: impl FnOnce() -> Option<MutexGuard<'a, bool>>) {
        let log = self.log();
        let Some(_shared) = self.catch_up.try_read().filter(|_| !log.env().read_only) else {
            return;
        };
        let update = |it| IndexUpdater::new(self, it).update(IndexWork::Lookup, &mut |_| Ok(()));
        match log.sync().and_then(|()| lock().map_or(Ok(()), update)) {
            Ok(()) => log.jobs.schedule(JobKind::Index, Duration::ZERO),
            // Lookups are right without the index, so a failure here is not theirs.
            Err(error) => tracing::debug!(%error, "the key index could not catch up"),
        }
    }

    /// Keeps lookups from catching the index up while the guard lives. The compactor holds it while
    /// it syncs or indexes, so that no lookup waits for that.
    pub(crate) fn suspend_catch_up(&self) -> RwLockWriteGuard<'_, ()> {
        self.catch_up.write()
    }

    pub(crate) fn lock_runs(&self) -> IndexUpdater<'_> {
        IndexUpdater::new(self, self.updates.lock())
    }

    pub(crate) fn update(&self, work: IndexWork, throttle: ThrottleFn<'_>) -> Result<()> {
        let min_bytes = self.log().env().tuning.idle_sync_bytes;
        let unindexed = || self.versions.view(Ends::committed).map(|view| Unindexed::of(&view));
        let is_worth_a_sync = || unindexed().is_ok_and(|unindexed| unindexed.bytes >= min_bytes);
        if work == IndexWork::Idle && self.is_looked_up() && is_worth_a_sync() {
            self.log().sync()?;
        }
        self.lock_runs().update(work, throttle)
    }

    /// Whether so much is unindexed that the index is no cheap way to estimate the garbage.
    pub(crate) fn is_mostly_unindexed(&self) -> bool {
        self.versions.view(Ends::committed).is_ok_and(|view| {
            let limit = self.log().env().tuning.memtable_messages;
            Unindexed::of(&view).messages > limit.max(view.version.log.messages() / 2)
        })
    }
}
