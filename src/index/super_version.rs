//! A version of the log together with the index that goes with it, as in RocksDB's SuperVersion.
//!
//! The log does not know the index. A reader takes the pair, checks that its log version is still
//! the current one, and otherwise makes a new pair first.

use std::sync::Arc;

use super::lookup::{IndexVersion, IndexedLog};
use super::{Run, RunTarget};
use crate::error::Result;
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
        if current.log.number == self.log.versions.number() { current } else { self.install(None) }
    }

    /// The queue up to one of its ends.
    #[inline(always)]
    pub(crate) fn view(&self, end: impl Fn(&Ends) -> u64) -> Result<IndexView> {
        let mut version = self.state.read().current.clone();
        loop {
            let end = end(&self.log.ends);
            if version.log.number == self.log.versions.number() {
                return match &version.log.error {
                    None => Ok(IndexView { version, end }),
                    Some(error) => Err(error.clone()),
                };
            }
            version = self.install(None);
        }
    }

    /// Runs `read` on a view, and again on a new one if a file was removed from under it.
    #[inline(always)]
    pub(super) fn with_view<T>(
        &self,
        end: impl Fn(&Ends) -> u64,
        read: impl FnMut(&IndexView) -> Result<T>,
    ) -> Result<T> {
        retry_after_removals(|| self.view(&end), IndexView::removals, read)
    }

    pub(crate) fn pin(&self) -> Result<IndexPin> {
        let (pin, view) = Pin::new(&self.log, || {
            let view = self.view(Ends::committed)?;
            let runs = view.version.index.runs.iter().map(|run| run.file.clone()).collect();
            Ok((View { version: view.version.log.clone(), end: view.end }, runs, view))
        })?;
        Ok(IndexPin { pin, view })
    }

    /// Pairs the log's current version with the runs that are in force, or with new `runs`.
    #[cold]
    fn install(&self, runs: Option<&[Arc<Run>]>) -> Arc<SuperVersion> {
        let mut state = self.state.write();
        let mut next =
            SuperVersion { log: self.log.current(), ..SuperVersion::clone(&state.current) };
        if next.log.removals != state.current.log.removals {
            next.index.clear_memtable();
        }
        if let Some((_, loaded)) = state.loaded.take_if(|(load, _)| *load <= next.log.loads) {
            next.index.set_runs(loaded);
        }
        if let Some(runs) = runs {
            next.run_removals += u64::from(next.index.runs.iter().any(|run| !contains(runs, run)));
            next.index.set_runs(runs.to_vec());
        }
        if next.log.error.is_some() {
            next.index = IndexVersion::default();
        }
        let next = Arc::new(next);
        let earlier = std::mem::replace(&mut state.current, next.clone());
        // Dropping a version can unmap files, which readers should not wait for.
        drop(state);
        drop(earlier);
        next
    }

    /// Publishes a list of runs, and removes those that it leaves out.
    pub(super) fn set_runs(&self, runs: &[Arc<Run>]) -> Result<()> {
        let before = self.current().index.runs.clone();
        if before.len() == runs.len() && runs.iter().all(|run| contains(&before, run)) {
            return Ok(());
        }
        runs.iter().for_each(|run| run.mark_listed());
        self.install(Some(runs));
        let gone = before.iter().filter(|run| !contains(runs, run));
        self.log.obsolete.add_derived(gone.map(|run| &run.file));
        self.log.jobs.notify();
        self.log.purge_obsolete(Purge::Derived)
    }

    /// Opens the runs that cover the log from its start with no break, and names all others.
    pub(crate) fn load(&self, found: LoadedFiles<'_>) -> Vec<String> {
        let (Log { dir, queue_id, .. }, manifest) = (&*self.log, found.manifest);
        let target = RunTarget { dir, queue_id: *queue_id, rewrites: manifest.rewrites };
        let names = || found.names.iter().filter(|name| Run::is_file_name(name));
        let min_rewrites = manifest.replica.map_or(0, |replica| replica.min_run_rewrites);
        let is_usable = |run @ Run { header, .. }: &Run| {
            // A writer in another process may remove a run at any time.
            let keep = || run.file.keep_readable(header.file_len(), header.file_len()).is_ok();
            header.rewrites >= min_rewrites
                && header.offsets.end <= found.stable_end
                && (!dir.env.read_only || keep())
        };
        let usable = names().filter_map(|name| Run::open(target, name)).filter(is_usable);
        let usable: Vec<_> = usable.map(Arc::new).collect();
        let (mut runs, mut next) = (Vec::<Arc<Run>>::new(), manifest.watermarks.log_start);
        loop {
            let follows = |run: &&Arc<Run>| {
                let offsets = &run.header.offsets;
                offsets.contains(&next) && (runs.is_empty() || offsets.start == next)
            };
            let reach = |run: &&Arc<Run>| (run.header.offsets.end, run.header.rewrites);
            let Some(best) = usable.iter().filter(follows).max_by_key(reach) else { break };
            next = best.header.offsets.end;
            runs.push(best.clone());
        }
        let unused = names().filter(|name| runs.iter().all(|run| run.file.name != **name));
        let unused = unused.cloned().collect();
        self.state.write().loaded = Some((found.load, runs));
        unused
    }
}

fn contains(runs: &[Arc<Run>], run: &Arc<Run>) -> bool {
    runs.iter().any(|other| Arc::ptr_eq(other, run))
}
