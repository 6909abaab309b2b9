//! A version of the log together with the index that goes with it, as in RocksDB's SuperVersion.
//!
//! The log does not know the index. A reader takes the pair, checks that its log version is still
//! the current one, and otherwise makes a new pair first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Run;
use super::lookup::IndexedLog;
use super::version::{IndexVersion, Part};
use crate::error::Result;
use crate::format::key_run::RunHeader;
use crate::format::manifest::DataLoss;
use crate::log::{Ends, LoadedFiles, Log, Pin, Purge, Version, View, retry_after_removals};
use crate::segment::LogSlice;
use crate::sync::{RwLock, rank};

#[derive(Clone, Default)]
pub(crate) struct SuperVersion {
    pub log: Arc<Version>,
    pub index: IndexVersion,
    /// Counts the times that a run was given up.
    run_removals: u64,
}

/// Whether a log has come from one version to the other by appends and compaction alone.
pub(super) fn is_continued(from: &Version, to: &Version) -> bool {
    (from.loads, from.end_moves) == (to.loads, to.end_moves) && to.error.is_none()
}

/// A [`View`] of the log with its index.
#[derive(Clone)]
pub(crate) struct IndexView {
    pub version: Arc<SuperVersion>,
    pub end: u64,
}

impl IndexView {
    #[inline]
    pub(crate) fn slice(&self) -> LogSlice<'_> {
        self.version.log.slice(self.end)
    }

    #[inline]
    pub(crate) fn indexed(&self) -> IndexedLog<'_> {
        let SuperVersion { log, index, .. } = &*self.version;
        let tombstones_dropped_to = log.watermarks.tombstones_dropped_to;
        IndexedLog { slice: self.slice(), index, tombstones_dropped_to }
    }

    /// The part of a view of what is committed that a run may cover. Unsynced messages count
    /// if a loss of them would be recorded, since that voids the run. It ends before the
    /// first transaction that is not settled.
    pub(super) fn coverable(&self, log: &Log) -> LogSlice<'_> {
        let version = &self.version.log;
        let end = if version.manifest.records_losses() { u64::MAX } else { log.ends.synced() };
        self.slice().within(0..log.transactions().settled_end(version, end))
    }

    /// Changes whenever a segment or a run is given up.
    pub(crate) fn removals(&self) -> u64 {
        self.version.log.removals + self.version.run_removals
    }
}

/// What is committed in a queue, with its segments and its runs kept on disk.
pub(crate) struct IndexPin {
    pub pin: Pin,
    pub view: IndexView,
}

pub(crate) struct SuperVersions {
    pub(super) log: Arc<Log>,
    state: RwLock<Installed, rank::SuperVersion>,
}

#[derive(Default)]
struct Installed {
    current: Arc<SuperVersion>,
    /// The runs that a load of the log has found. They come into force with that load's version.
    loaded: Option<(u64, Vec<Arc<Run>>)>,
}

impl SuperVersions {
    pub(super) fn new(log: Arc<Log>) -> Self {
        Self { log, state: RwLock::default() }
    }

    pub(crate) fn current(&self) -> Arc<SuperVersion> {
        let current = self.state.read().current.clone();
        if current.log.number == self.log.versions.number() {
            current
        } else {
            self.install(|_| ()).0
        }
    }

    /// The queue up to one of its ends. That is read under the lock, since a memtable is installed
    /// before any append goes to it.
    #[inline(always)]
    pub(crate) fn view(&self, end: impl Fn(&Ends) -> u64) -> Result<IndexView> {
        loop {
            let state = self.state.read();
            let view = IndexView { end: end(&self.log.ends), version: state.current.clone() };
            drop(state);
            if view.version.log.number == self.log.versions.number() {
                return view.version.log.error.clone().map_or(Ok(view), Err);
            }
            self.install(|_| ());
        }
    }

    /// Runs `read` on a view, and again on a new one if a file was removed from under it.
    #[inline(always)]
    pub(super) fn with_view<T>(
        &self,
        end: impl Fn(&Ends) -> u64,
        read: impl FnMut(&IndexView) -> Result<T>,
    ) -> Result<T> {
        let discards = self.log.ends.discards();
        let take = || self.log.unless_discarded(discards, self.view(&end));
        retry_after_removals(take, IndexView::removals, read)
    }

    /// [`Self::with_view`] of what is committed, for long work that needs no index. It would
    /// otherwise keep the memtables that are flushed meanwhile.
    pub(super) fn with_log_only<T>(&self, read: impl FnMut(&IndexView) -> Result<T>) -> Result<T> {
        let view = || {
            let IndexView { version, end } = self.view(Ends::committed)?;
            let (log, run_removals) = (version.log.clone(), version.run_removals);
            let version = SuperVersion { log, index: IndexVersion::default(), run_removals };
            Ok(IndexView { version: Arc::new(version), end })
        };
        retry_after_removals(view, IndexView::removals, read)
    }

    pub(crate) fn pin(&self) -> Result<IndexPin> {
        let (pin, view) = Pin::new(&self.log, || {
            let view = self.view(Ends::committed)?;
            let runs = view.version.index.runs().map(|run| run.file.clone()).collect();
            Ok((View { version: view.version.log.clone(), end: view.end }, runs, view))
        })?;
        Ok(IndexPin { pin, view })
    }

    /// Pairs the log's current version with the index, as `change` leaves that. The runs that it
    /// gives up are returned, and are the caller's to [`remove`](Self::remove).
    #[cold]
    pub(super) fn install(
        &self,
        change: impl FnOnce(&mut SuperVersion),
    ) -> (Arc<SuperVersion>, Vec<Arc<Run>>) {
        let mut state = self.state.write();
        let mut next =
            SuperVersion { log: self.log.current(), ..SuperVersion::clone(&state.current) };
        if !is_continued(&state.current.log, &next.log) {
            next.index.retain(|part| part.run().is_some());
        }
        if let Some((_, loaded)) = state.loaded.take_if(|(load, _)| *load <= next.log.loads) {
            next.index = IndexVersion::of_runs(loaded);
        }
        let mut gone: Vec<_> = next.index.runs().cloned().collect();
        change(&mut next);
        next.index.runs().for_each(|run| run.mark_listed());
        gone.retain(|run| !next.index.runs().any(|kept| Arc::ptr_eq(kept, run)));
        next.run_removals += u64::from(!gone.is_empty());
        if next.log.error.is_some() {
            next.index = IndexVersion::default();
        }
        let next = Arc::new(next);
        let earlier = std::mem::replace(&mut state.current, next.clone());
        // Dropping a version can unmap files, which readers should not wait for.
        drop(state);
        let is_kept = |it: &&Arc<_>| next.index.memtables().any(|kept| Arc::ptr_eq(kept, it));
        earlier.index.memtables().filter(|it| !is_kept(it)).for_each(|it| it.release());
        (next, gone)
    }

    /// Publishes adjacent runs in place of whatever covers their offsets, unless other runs have
    /// come in their way.
    pub(super) fn add_runs(&self, runs: Vec<Arc<Run>>) -> Result<()> {
        let parts: Vec<_> = runs.into_iter().map(Part::of_run).collect();
        self.change(|next| _ = next.index.cover(&parts))
    }

    /// Gives up the runs and memtables that are `unwanted`, apart from the active memtable.
    pub(super) fn drop_parts(&self, unwanted: impl Fn(&Part) -> bool) -> Result<()> {
        let keep = |part: &Part| part.is_active() || !unwanted(part);
        if self.current().index.parts().iter().all(keep) {
            return Ok(());
        }
        self.change(|next| next.index.retain(keep))
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut SuperVersion)) -> Result<()> {
        let (_, gone) = self.install(|next| {
            if next.log.error.is_none() {
                change(next);
            }
        });
        self.log.jobs.notify();
        self.remove(gone)
    }

    /// Removes the files of runs that were given up, or leaves them to a snapshot.
    pub(super) fn remove(&self, runs: Vec<Arc<Run>>) -> Result<()> {
        if runs.is_empty() || self.log.env().read_only {
            return Ok(());
        }
        self.log.obsolete.add_derived(runs.iter().map(|run| &run.file));
        self.log.purge_obsolete(Purge::Derived)
    }

    /// Opens the runs that cover most of the log with no overlap, and names all others.
    pub(crate) fn load(&self, found: LoadedFiles<'_>) -> Vec<String> {
        let (dir, manifest) = (&self.log.dir, found.manifest);
        let names = || found.names.iter().filter(|name| Run::is_file_name(name));
        let min_rewrites = manifest.replica.map_or(0, |replica| replica.min_run_rewrites);
        let end = if manifest.records_losses() { found.committed_end } else { found.stable_end };
        let is_usable = |run @ Run { header, file, .. }: &Run| {
            let RunHeader { offsets, unsynced_in_epoch: epoch, .. } = header;
            let voids =
                |it: &DataLoss| epoch.is_some_and(|e| e < it.epoch) && it.from < offsets.end;
            // A writer in another process may remove a run at any time.
            let keep = || file.keep_readable(run.file_len(), run.file_len()).is_ok();
            (min_rewrites..=manifest.rewrites).contains(&header.rewrites)
                && (manifest.watermarks.log_start + 1..=end).contains(&offsets.end)
                && !manifest.losses.iter().any(voids)
                && (!dir.env.read_only || keep())
        };
        let usable =
            names().filter_map(|name| Run::open(dir, manifest.queue_id, name)).filter(is_usable);
        let mut runs: Vec<_> = usable.map(Arc::new).collect();
        runs.sort_by_key(|run| {
            let RunHeader { offsets, rewrites, .. } = &run.header;
            (offsets.start, Reverse((offsets.end, *rewrites)))
        });
        runs.dedup_by(|next, kept| next.header.offsets.start < kept.header.offsets.end);
        let unused = names().filter(|name| runs.iter().all(|run| run.file.name != **name));
        let unused = unused.cloned().collect();
        self.state.write().loaded = Some((found.load, runs));
        unused
    }
}
