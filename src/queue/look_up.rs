//! Looking keys up, and what a look-up does so that later ones are faster.

use std::sync::Arc;

use super::indexing::unindexed;
use super::{IndexWork, Log};
use crate::error::Result;
use crate::index::{BloomFilter, FoundRecord};
use crate::sync::{Mutex, MutexGuard, Ordering};

/// The fewest look-ups in a sealed queue that earn it a filter.
const FILTER_AFTER: u64 = 16;

impl Log {
    /// The latest committed message of `key`, be it a value or a tombstone.
    #[inline]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.surely_lacks(hash) {
            return Ok(None);
        }
        let mut strained = false;
        let found = self.with_view(Self::view, |view| {
            let found = view.keyed().find(self.env(), hash, key);
            strained = view.version.keys.take_lagging();
            found
        });
        // The first look-up may be the only one, so it does not wait for the index to catch up. Nor
        // does any wait behind whoever is indexing already, who may have far to go.
        if !self.is_looked_up() {
            self.looked_up.store(true, Ordering::Relaxed);
        } else if strained && !self.indexing.is_locked() {
            self.catch_up(Mutex::try_lock);
        }
        found
    }

    /// The same among all that is written. It takes no lock that the append lock must follow.
    pub(crate) fn find_written(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.surely_lacks(hash) {
            return Ok(None);
        }
        self.with_view(Self::written_view, |view| view.keyed().find(self.env(), hash, key))
    }

    #[inline]
    fn surely_lacks(&self, hash: u64) -> bool {
        self.has_children()
            && self.filter.with(|filter| filter.excludes(hash)).unwrap_or_else(|| {
                self.consider_a_filter();
                false
            })
    }

    /// Making a filter reads the whole index, and the log where that is behind,
    /// so the look-ups must first have cost about as much.
    #[cold]
    fn consider_a_filter(&self) {
        let count = self.unfiltered_look_ups.fetch_add(1, Ordering::Relaxed) + 1;
        let Ok(view) = self.written_view() else { return };
        let messages: u64 =
            view.version.segments.iter().map(|segment| segment.summary().messages).sum();
        if u64::from(count) < FILTER_AFTER.max(messages / 16) {
            return;
        }
        self.unfiltered_look_ups.store(0, Ordering::Relaxed);
        if let Ok(Some(filter)) = BloomFilter::build(view.keyed()) {
            // Each new version clears the filter under this lock.
            let current = self.version.read();
            if Arc::ptr_eq(&current, &view.version) && view.end == self.written() {
                let memory = filter.memory();
                self.filter.fill(&self.env().key_tails, Arc::new(filter), memory);
            }
        }
    }

    /// Brings the index up to date if it is too far behind to serve look-ups well.
    #[cold]
    pub(crate) fn serve_look_ups(&self, strained: bool) {
        if self.needs_index(strained) {
            self.catch_up(|indexing| Some(indexing.lock()));
        }
    }

    /// The same for a caller who must not block, which leaves the work to the background.
    #[cold]
    pub(crate) fn serve_look_ups_soon(&self, strained: bool) {
        if self.needs_index(strained) {
            self.sync_soon();
            self.env().work.notify(usize::MAX);
        }
    }

    /// Notes a look-up, and says whether the index is too far behind to serve it well.
    fn needs_index(&self, strained: bool) -> bool {
        self.looked_up.store(true, Ordering::Relaxed);
        strained
            || self
                .view()
                .is_ok_and(|view| unindexed(&view).0 > self.env().tuning.memtable_messages)
    }

    /// Makes the runs that are missing, if it gets its `turn`.
    #[cold]
    fn catch_up(&self, turn: impl FnOnce(&Mutex<()>) -> Option<MutexGuard<'_, ()>>) {
        let Some(_shared) = self.compacting.try_read().filter(|_| !self.env().read_only) else {
            return;
        };
        let caught_up = self.sync().and_then(|()| match turn(&self.indexing) {
            Some(_turn) => self.index(IndexWork::Brief, &mut |_| Ok(())),
            None => Ok(()),
        });
        match caught_up {
            Ok(()) => _ = self.env().work.notify(usize::MAX),
            // Look-ups are right without the index, so a failure here is not theirs.
            Err(error) => tracing::debug!(%error, "the key index could not catch up"),
        }
    }
}
