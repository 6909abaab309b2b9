//! Files that no version lists any more, and the snapshots that pin them. All of a queue's segments
//! and derived files are removed here.
//!
//! An ordinary reader pins nothing. Its bytes stay valid through its mapping, and if a file is gone
//! before it was mapped, the reader starts again on the current version. A file whose prefix is
//! still listed is truncated only once no process can reach the rest.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::version::VersionSet;
use super::{Log, Version, View};
use crate::disk::{Access, Sharing};
use crate::error::{IoContext, Result};
use crate::format::segment::SegmentId;
use crate::fs::{CachedFile, Cleanup, Dir, Priority, free_blocks};
use crate::segment::Segment;
use crate::sync::{Mutex, rank};

/// Which obsolete files to remove, and how fast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purge {
    /// All that are not pinned, without making the caller wait for their blocks to be freed.
    Foreground,
    /// All that are not pinned, at a rate that leaves the device to writers.
    Background,
    /// As `Foreground`, unless a `Background` purge is running, whose throttling that would defeat.
    UnlessBusy,
    /// Only derived files that are not pinned.
    Derived,
    /// Only the truncations that are not pinned.
    Truncations,
    /// All, because the log is closing, which ends every snapshot.
    Closing,
}

/// How far erasure had come while a segment was listed. Its values count until its file is gone.
#[derive(Clone, Copy)]
pub(crate) struct ErasureProgress {
    pub fully_compacted_to: u64,
    /// The append time since which its values may have been superseded.
    pub since: u64,
}

pub(crate) struct ObsoleteFiles {
    dir: Arc<Dir>,
    state: Mutex<ObsoleteState, rank::ObsoleteFiles>,
    background_purges: AtomicUsize,
}

#[derive(Default)]
struct ObsoleteState {
    /// Oldest first, so that a value's file goes before its tombstone's.
    files: Vec<ObsoleteFile>,
    pins: Vec<Arc<PinnedFiles>>,
    /// Set once the directory is no longer this log's to change.
    closed: bool,
}

#[derive(Clone)]
struct ObsoleteFile {
    file: Arc<CachedFile>,
    /// `None` for a derived file.
    segment: Option<(SegmentId, ErasureProgress)>,
    cleanup: Cleanup,
}

impl ObsoleteFile {
    fn segment(segment: &Segment, erasure: ErasureProgress, cleanup: Cleanup) -> Self {
        Self { file: segment.file.clone(), segment: Some((segment.id, erasure)), cleanup }
    }

    fn derived(file: &Arc<CachedFile>) -> Self {
        Self { file: file.clone(), segment: None, cleanup: Cleanup::Delete }
    }

    /// A segment of `version`, for which no commit has worked the progress of erasure out.
    fn listed_in(version: &Version, segment: &Segment, cleanup: Cleanup) -> Self {
        let (fully_compacted_to, since) =
            (version.watermarks.fully_compacted_to, segment.summary().first_time);
        Self::segment(segment, ErasureProgress { fully_compacted_to, since }, cleanup)
    }
}

/// What one snapshot needs. Files are matched by name, because a recovery opens them anew.
struct PinnedFiles {
    version: Arc<Version>,
    derived: Vec<Arc<CachedFile>>,
}

impl PinnedFiles {
    fn names(&self) -> impl Iterator<Item = &str> {
        let segments = self.version.segments.iter().map(|segment| &segment.file);
        segments.chain(&self.derived).map(|file| &*file.name)
    }

    fn find(&self, name: &str) -> Option<ObsoleteFile> {
        match self.version.segments.iter().find(|segment| segment.file.name == name) {
            Some(segment) => Some(ObsoleteFile::listed_in(&self.version, segment, Cleanup::Delete)),
            None => self.derived.iter().find(|it| it.name == name).map(ObsoleteFile::derived),
        }
    }
}

/// A view whose files stay on disk until this is dropped.
pub(crate) struct Pin {
    pub log: Arc<Log>,
    pub view: View,
    files: Arc<PinnedFiles>,
}

impl Pin {
    /// Pins the view that `take` gives, with its derived files, and passes on its third result.
    pub(crate) fn new<T>(
        log: &Arc<Log>,
        take: impl FnOnce() -> Result<(View, Vec<Arc<CachedFile>>, T)>,
    ) -> Result<(Self, T)> {
        let mut state = log.obsolete.state.lock();
        let (view, derived, rest) = take()?;
        let files = Arc::new(PinnedFiles { version: view.version.clone(), derived });
        state.pins.push(files.clone());
        log.jobs.notify();
        Ok((Self { log: log.clone(), view, files }, rest))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Log { obsolete, versions, jobs, .. } = &*self.log;
        obsolete.state.lock().pins.retain(|pin| !Arc::ptr_eq(pin, &self.files));
        // A reader does not wait for the removal of files that it never pinned.
        let mut due = obsolete.unpinned();
        if !due.is_empty() {
            let pinned: HashSet<_> = self.files.names().collect();
            due.retain(|obsolete| pinned.contains(&*obsolete.file.name));
        }
        // Maintenance tries again, and shows a failure in the queue's health.
        _ = obsolete.remove(versions, due, Priority::Foreground);
        jobs.notify();
    }
}

impl ObsoleteFiles {
    pub(super) fn new(dir: Arc<Dir>) -> Self {
        Self { dir, state: Mutex::default(), background_purges: AtomicUsize::new(0) }
    }

    /// Adds the segments that `publish` gives up, and what follows a `shortened` one in its file.
    /// Both happen under one lock, so that a segment is always either listed or obsolete.
    pub(super) fn add_segments(
        &self,
        gone: Vec<Arc<Segment>>,
        shortened: Option<Arc<Segment>>,
        erasure: ErasureProgress,
        publish: impl FnOnce(),
    ) {
        let mut state = self.state.lock();
        publish();
        let gone = gone.iter().map(|segment| (segment, Cleanup::Delete));
        let shortened = shortened.iter().map(|it| (it, Cleanup::TruncateTo(it.summary().len)));
        let files = gone.chain(shortened);
        state.files.extend(files.map(|(it, cleanup)| ObsoleteFile::segment(it, erasure, cleanup)));
    }

    /// Adds what a load has found behind sealed segments in their files. It may be a part that was
    /// copied elsewhere, and that a backup or another process still lists.
    pub(super) fn add_suffixes(&self, version: &Version, segments: &[Arc<Segment>]) {
        let suffix = |it: &Arc<Segment>| {
            ObsoleteFile::listed_in(version, it, Cleanup::TruncateTo(it.summary().len))
        };
        self.state.lock().files.extend(segments.iter().map(suffix));
    }

    pub(crate) fn add_derived<'a>(&self, files: impl Iterator<Item = &'a Arc<CachedFile>>) {
        let mut state = self.state.lock();
        if !state.closed {
            state.files.extend(files.map(ObsoleteFile::derived));
        }
    }

    /// Removes a file that the log does not use. If a snapshot needs it, it becomes obsolete
    /// instead, as when only a recovery has found that a commit gave it up.
    pub(crate) fn remove_unused(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        let Some(pinned) = state.pins.iter().find_map(|pin| pin.find(name)) else {
            drop(state);
            return match SegmentId::parse(name, ".seg") {
                Some(_) => self.dir.discard(name, Cleanup::Delete),
                None => self.dir.remove(name),
            };
        };
        if !state.files.iter().any(|it| it.file.name == name && it.cleanup == Cleanup::Delete) {
            state.files.push(pinned);
        }
        Ok(())
    }

    /// The lowest `deletes_applied_to` of any snapshot. Tombstones from there on must stay, since
    /// the snapshot may hold their older values.
    pub(crate) fn pinned_from(&self) -> Option<u64> {
        self.state.lock().pins.iter().map(|pin| pin.version.watermarks.deletes_applied_to).min()
    }

    /// The least progress of erasure among the obsolete segments, if any are still on disk.
    pub(crate) fn erasure(&self) -> Option<ErasureProgress> {
        let state = self.state.lock();
        state.files.iter().filter_map(|file| Some(file.segment?.1)).reduce(|a, b| ErasureProgress {
            fully_compacted_to: a.fully_compacted_to.min(b.fully_compacted_to),
            since: a.since.min(b.since),
        })
    }

    /// Who besides the log keeps a segment's file. A snapshot counts as a hard link does.
    pub(crate) fn sharing(&self, segment: &Segment) -> Sharing {
        let name = &*segment.file.name;
        if self.state.lock().pins.iter().any(|pin| pin.names().any(|pinned| pinned == name)) {
            return Sharing::Linked;
        }
        // The log needs its descriptor of an unsealed segment, and no backup links one.
        if !segment.is_sealed() {
            return Sharing::Exclusive;
        }
        segment.file.release();
        let file = self.dir.open(name, Access::Write).ok().flatten();
        file.and_then(|file| file.sharing().ok()).unwrap_or(Sharing::Unknown)
    }

    /// Whether a purge would have anything to try.
    pub(crate) fn has_unpinned(&self) -> bool {
        !self.unpinned().is_empty()
    }

    fn unpinned(&self) -> Vec<ObsoleteFile> {
        let state = self.state.lock();
        if state.files.is_empty() {
            return Vec::new();
        }
        let pinned: HashSet<_> = state.pins.iter().flat_map(|pin| pin.names()).collect();
        state.files.iter().filter(|it| !pinned.contains(&*it.file.name)).cloned().collect()
    }

    pub(super) fn purge(&self, versions: &VersionSet, purge: Purge) -> Result<()> {
        let remove = |due| self.remove(versions, due, Priority::Foreground);
        let only = |wanted: fn(&ObsoleteFile) -> bool| {
            remove(self.unpinned().into_iter().filter(wanted).collect())
        };
        match purge {
            Purge::UnlessBusy if self.background_purges.load(Ordering::Relaxed) != 0 => Ok(()),
            Purge::Foreground | Purge::UnlessBusy => self.dir.retry_cleanups().and(only(|_| true)),
            Purge::Background => {
                self.background_purges.fetch_add(1, Ordering::Relaxed);
                let retried = self.dir.retry_cleanups();
                let removed = self.remove(versions, self.unpinned(), Priority::Background);
                self.background_purges.fetch_sub(1, Ordering::Relaxed);
                retried.and(removed)
            }
            Purge::Derived => only(|it| it.segment.is_none()),
            Purge::Truncations => only(|it| it.cleanup != Cleanup::Delete),
            Purge::Closing => {
                let all = self.state.lock().files.clone();
                remove(all)
            }
        }
    }

    fn remove(&self, versions: &VersionSet, due: Vec<ObsoleteFile>, at: Priority) -> Result<()> {
        for obsolete in due {
            let ObsoleteFile { file, cleanup, .. } = &obsolete;
            let is_done = match *cleanup {
                Cleanup::Delete => self.delete(&obsolete, at).map(|()| true),
                Cleanup::TruncateTo(len) => self.truncate(&versions.current(), file, len),
            };
            if is_done.map_err(|error| error.context(&self.dir.owner))? {
                let is_covered = |other: &ObsoleteFile| {
                    Arc::ptr_eq(&other.file, file)
                        && (*cleanup == Cleanup::Delete || other.cleanup == *cleanup)
                };
                self.state.lock().files.retain(|other| !is_covered(other));
                self.dir.jobs.iter().for_each(|jobs| jobs.notify());
            }
        }
        Ok(())
    }

    fn delete(&self, obsolete: &ObsoleteFile, at: Priority) -> Result<()> {
        // Freeing a large file's blocks is slow, and falls to whoever closes it last.
        let (env, file) = (&self.dir.env, &obsolete.file);
        let may_wait = env.space.reserve.is_held() && !env.space.was_low();
        let is_large = may_wait && file.mapped_len() >= env.tuning.async_delete_min_bytes;
        let last_open = is_large.then(|| self.dir.open(&file.name, Access::Write).ok()?).flatten();
        // A mapping would keep the space in use.
        file.release();
        if let Some((id, _)) = obsolete.segment {
            self.dir.remove(&id.index_name())?;
        }
        self.dir.remove(&file.name)?;
        last_open.into_iter().for_each(|open| free_blocks(env, open, at));
        Ok(())
    }

    /// Truncates a segment's file to `len` unless another process has it, and says if it is done.
    fn truncate(&self, version: &Version, file: &CachedFile, len: u64) -> Result<bool> {
        // After a recovery the log reaches the file through another `CachedFile`.
        let listed = version.segments.iter().find(|segment| segment.file.name == file.name);
        let Some(listed) = listed else { return Ok(version.error.is_none()) };
        listed.check_identity()?;
        let len = len.max(listed.summary().len);
        [file, &*listed.file].into_iter().for_each(CachedFile::release);
        let Some(open) = self.dir.open(&file.name, Access::Write)? else { return Ok(true) };
        let done = open.len().and_then(|now| Ok(now <= len || open.truncate_unless_shared(len)?));
        done.io_context("shorten", &file.path())
    }

    /// Gives up on all obsolete files, because the directory is no longer this log's to change.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.files, state.closed) = (Vec::new(), true);
        self.dir.forget_cleanups();
    }
}
