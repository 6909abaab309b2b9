//! One queue's key index: its lookups, and the work that keeps it up to date.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::filter::BloomFilter;
use super::flush::{self, bytes_in};
use super::memtable::Memtable;
use super::ordered::erasure::time_until_erasure;
use super::super_version::SuperVersions;
use super::updater::IndexUpdater;
use super::{FoundRecord, IndexWork, IndexedLog, Run, ordered, spill};
use crate::error::{ErrorKind, Result};
use crate::format::transaction_state::HiddenOffsets;
use crate::fs::CacheSlot;
use crate::log::{self, Ends, Log};
use crate::runtime::{JobKind, NEVER, ThrottleFn};
use crate::segment::LogSlice;
use crate::sync::{Mutex, MutexGuard, Ordering, rank};

pub(crate) struct KeyIndex {
    pub versions: SuperVersions,
    /// Flushes have a lock of their own, so that they go on beside a long merge.
    flushes: Mutex<(), rank::IndexFlush>,
    updates: Mutex<(), rank::IndexBuild>,
    /// For a queue with children: the keys that it may have, as of a numbered version of its log.
    filter: CacheSlot<(u64, Arc<BloomFilter>)>,
    unfiltered_lookups: AtomicU64,
}

/// Keeps all work on a queue's index out.
pub(crate) struct IndexGuard<'a> {
    versions: &'a SuperVersions,
    _locks: [MutexGuard<'a, ()>; 2],
}

impl KeyIndex {
    pub(crate) fn new(log: Arc<Log>) -> Self {
        let (flushes, updates, filter, unfiltered_lookups) = Default::default();
        Self { versions: SuperVersions::new(log), flushes, updates, filter, unfiltered_lookups }
    }

    #[inline]
    fn log(&self) -> &Log {
        &self.versions.log
    }

    /// The latest committed message of `key`, be it a value or a tombstone.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        self.prepare_secondary();
        if self.log().env().decisions.has_doubts() {
            self.check_no_doubt(hash, key)?;
        }
        self.find_below(Ends::committed, hash, key)
    }

    /// Fails if the key's latest message belongs to a transaction that is in doubt.
    #[cold]
    fn check_no_doubt(&self, hash: u64, key: &[u8]) -> Result<()> {
        let undecided = self.find_decided(hash, key).err().and_then(|error| error.undecided());
        undecided.map_or(Ok(()), |id| self.log().transactions().check_not_in_doubt(id))
    }

    /// [`Self::find`] among all that is written. It may be called under the append lock.
    pub(crate) fn find_written(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        self.find_below(Ends::written, hash, key)
    }

    /// [`Self::find_written`] for a writer who relies on the answer. It fails if an undecided
    /// transaction may yet change that.
    pub(crate) fn find_decided(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        if self.is_filtered_out(hash) {
            return Ok(None);
        }
        self.versions.with_view(Ends::written, |view| {
            let log = view.indexed();
            let Some(hidden) = log.slice.hidden.filter(|it| !it.undecided.is_empty()) else {
                return log.find(hash, key);
            };
            let aborted = HiddenOffsets { aborted: hidden.aborted.clone(), ..Default::default() };
            let slice = LogSlice { hidden: Some(&aborted), ..log.slice };
            let found = IndexedLog { slice, ..log }.find(hash, key)?;
            match found.as_ref().and_then(|found| hidden.undecided.find(found.offset)) {
                Some(span) => {
                    Err(self.log().transactions().undecided_error(span.of, "has written the key"))
                }
                None => Ok(found),
            }
        })
    }

    #[inline(always)]
    fn find_below(
        &self,
        end: impl Fn(&Ends) -> u64,
        hash: u64,
        key: &[u8],
    ) -> Result<Option<FoundRecord>> {
        if self.is_filtered_out(hash) {
            return Ok(None);
        }
        self.versions.with_view(end, |view| view.indexed().find(hash, key))
    }

    /// A read-only store sees no appends. It loads the newest messages when they are first needed,
    /// so that a reader of the log alone never does.
    #[inline(always)]
    pub(crate) fn prepare_secondary(&self) {
        if self.log().env().read_only {
            self.load_newest();
        }
    }

    /// Indexes the messages after the last run, if the log was loaded or its end was moved.
    pub(crate) fn load_newest(&self) {
        if !self.versions.current().index.has_active() {
            let (_lock, version) = (self.flushes.lock(), self.versions.current());
            if !version.index.has_active() {
                // A log that cannot be read has no use for an index, and its readers get the error.
                _ = flush::start_memtable(&self.versions, version.index.runs_end());
                _ = flush::shrink_memtable(&self.versions);
            }
        }
    }

    #[inline(always)]
    fn is_filtered_out(&self, hash: u64) -> bool {
        let log = self.log();
        let ask = |(number, filter): &(u64, Arc<BloomFilter>)| {
            (*number == log.versions.number()).then(|| filter.excludes(hash))
        };
        log.ends.has_children()
            && self.filter.with(ask).flatten().unwrap_or_else(|| {
                self.count_unfiltered_lookup();
                false
            })
    }

    /// Building a filter reads the whole index, so lookups must first have cost about as much.
    fn lookups_for_filter(&self) -> u64 {
        self.log().env().tuning.filter_min_lookups.max(self.log().current().messages() / 16)
    }

    #[cold]
    fn count_unfiltered_lookup(&self) {
        let count = self.unfiltered_lookups.fetch_add(1, Ordering::Relaxed) + 1;
        if count.is_power_of_two() && count >= self.lookups_for_filter() {
            match self.log().env().read_only {
                true => self.build_filter(),
                false => self.log().jobs.schedule(JobKind::Index, Duration::ZERO),
            }
        }
    }

    fn build_filter(&self) {
        self.unfiltered_lookups.store(0, Ordering::Relaxed);
        if let Ok(view) = self.versions.view(Ends::written)
            && let Ok(Some(filter)) = BloomFilter::build(view.indexed())
            && view.end == self.log().ends.written()
            && view.version.log.last_stable(view.end) == view.end
        {
            let (memory, number) = (filter.memory(), view.version.log.number);
            self.filter.clear();
            self.filter.fill(&self.log().env().filters, (number, Arc::new(filter)), memory);
        }
    }

    /// Its memtables' part of the store's budget.
    pub(crate) fn memory(&self) -> u64 {
        self.versions.current().index.memtables().map(|memtable| memtable.weight()).sum()
    }

    /// Frees the memory of its memtables, if that is still `needed` once no other flush runs.
    pub(crate) fn flush(&self, needed: impl Fn() -> bool) -> Result<()> {
        let (_lock, log) = (self.flushes.lock(), &self.versions.log);
        if !needed() || flush::shrink_memtable(&self.versions)? {
            return Ok(());
        }
        let view = self.versions.view(Ends::committed)?;
        // Freezing in vain would leave lookups one more memtable to ask.
        Run::check_space(&log.dir, view.version.index.memtables().map(|it| it.len()).sum())?;
        if view.version.index.runs().count() >= log.env().tuning.stall_runs {
            self.lock_runs().reduce_runs()?;
        }
        let (from, end) = (view.version.index.memtables_start(), log.ends.written());
        if !view.version.log.manifest.records_losses() || log.ends.has_transactions() {
            log::flush(&[log])?;
        }
        let committed = log.transactions().settled_end(&log.current(), log.ends.committed());
        if committed.saturating_sub(from) >= end.saturating_sub(committed) {
            flush::flush_below(&self.versions, flush::freeze(&self.versions)?)?;
        } else if let held = log.ends.committed()
            && held.saturating_sub(from) > end.saturating_sub(held)
        {
            flush::start_memtable(&self.versions, held)?;
            spill::spill(&self.versions, from..held, &mut |_| Ok(()))?;
        }
        let now = self.versions.current();
        let is_left = |old: &Arc<Memtable>| now.index.memtables().any(|it| Arc::ptr_eq(it, old));
        if committed < end && view.version.index.memtables().any(is_left) {
            return Err(log
                .dir
                .error(ErrorKind::Interrupted, "too much of it is not committed yet"));
        }
        if now.index.runs().count() > log.env().tuning.max_runs {
            log.jobs.schedule(JobKind::Index, Duration::ZERO);
        }
        Ok(())
    }

    /// Frees the memory of memtables that cannot be flushed. Their messages are indexed later.
    pub(crate) fn drop_memtables(&self) -> Result<()> {
        let _lock = self.flushes.lock();
        flush::drop_memtables(&self.versions)
    }

    pub(crate) fn update(&self, work: IndexWork, throttle: ThrottleFn<'_>) -> Result<()> {
        self.load_newest();
        // Runs may have an erasure deadline to meet, whatever becomes of the memtables.
        self.update_memtables(work).and(self.lock_runs().update(work, throttle))?;
        if work == IndexWork::Closing {
            return self.versions.current().index.runs().try_for_each(|run| run.sync_if_large());
        }
        if self.unfiltered_lookups.load(Ordering::Relaxed) >= self.lookups_for_filter() {
            self.build_filter();
        }
        Ok(())
    }

    /// How long until time alone gives [`Self::update`] a run to rebuild.
    pub(crate) fn time_until_due(&self) -> Duration {
        let (Ok(view), config) = (self.versions.view(Ends::committed), self.log().config()) else {
            return NEVER;
        };
        let each =
            view.version.index.runs().filter_map(|run| time_until_erasure(&view, run, &config));
        each.min().unwrap_or(NEVER)
    }

    /// Flushes the memtables if that is worth a file, and renews any that compaction made stale.
    fn update_memtables(&self, work: IndexWork) -> Result<()> {
        let (_lock, log, versions) = (self.flushes.lock(), self.log(), &self.versions);
        let (view, tuning) = (versions.view(Ends::committed)?, &log.env().tuning);
        let (index, slice) = (&view.version.index, view.coverable(log));
        let (from, small) = (index.memtables_start(), log.config().segment_bytes / 4);
        // What compaction has left of a small queue is not worth a file.
        let is_rewritten =
            |run: &Arc<Run>| run.header.rewrites < view.version.log.manifest.rewrites;
        if index.runs().any(is_rewritten)
            && view.version.log.bytes() < tuning.min_run_bytes.min(small)
        {
            let _runs = self.updates.lock();
            return flush::reload_memtables(versions, 0);
        }
        let is_ordered = ordered::wanted(&log.config()).is_some();
        let is_stale = index.parts().iter().any(|part| {
            let slice = view.slice().within(part.offsets.clone());
            part.memtable().is_some_and(|it| {
                it.is_stale(slice)
                    || it.has_purged(&view.version.log, part.offsets.start)
                    || it.is_ordered != is_ordered
            })
        });
        let min_bytes = match work {
            IndexWork::Routine if !is_stale => return Ok(()),
            IndexWork::Routine | IndexWork::Idle => tuning.idle_run_bytes,
            IndexWork::AfterCompaction | IndexWork::Closing => tuning.min_run_bytes,
        };
        if bytes_in(slice.starting_at(from)) >= min_bytes.min(small) {
            let end = flush::freeze(versions)?;
            // The update after a compaction takes them in with the runs that it rebuilds.
            if work != IndexWork::AfterCompaction {
                flush::flush_below(versions, end)?;
            }
        } else if is_stale && work != IndexWork::Closing {
            flush::reload_memtables(versions, from.max(index.runs_end()))?;
        }
        Ok(())
    }

    pub(crate) fn lock_runs(&self) -> IndexUpdater<'_> {
        IndexUpdater::new(&self.versions, self.updates.lock())
    }

    pub(crate) fn lock(&self) -> IndexGuard<'_> {
        IndexGuard { versions: &self.versions, _locks: [self.flushes.lock(), self.updates.lock()] }
    }
}

impl IndexGuard<'_> {
    pub(crate) fn drop_all_runs(&self) -> Result<()> {
        self.versions.drop_parts(|part| part.run().is_some())
    }

    /// Removes the files of runs that are not in force.
    pub(crate) fn remove_unused_runs(&self) -> Result<()> {
        let (log, version) = (&self.versions.log, self.versions.current());
        let is_unused = |name: &&String| {
            Run::is_file_name(name) && version.index.runs().all(|run| run.file.name != **name)
        };
        log.dir
            .list_if_there()?
            .iter()
            .filter(is_unused)
            .try_for_each(|it| log.obsolete.remove_unused(it))
    }
}
