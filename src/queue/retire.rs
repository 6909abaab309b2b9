//! Removing files that no version lists any more, once no snapshot needs them.
//!
//! An ordinary reader holds no file back. Its bytes stay valid through its mapping, and if a file
//! is gone before it was mapped, the reader starts again on the current version. The end of
//! a file whose front is still listed is cut off only once nobody at all can reach it.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Log, Version, View};
use crate::disk::{Access, Sharing};
use crate::env::{Remover, Source, Unwanted};
use crate::error::{IoContext, Result};
use crate::format::segment::SegmentId;
use crate::segment::{LogSlice, Segment};

const WORTH_AN_ERRAND: u64 = 8 << 20;

#[derive(Default)]
pub(super) struct Retired {
    /// Oldest first, so that a value's file goes before its tombstone's.
    files: Vec<File>,
    /// Each open snapshot's version.
    pins: Vec<Arc<Version>>,
}

#[derive(Clone)]
struct File {
    source: Arc<Source>,
    /// For a segment, its id and how far erasure had come while it was listed.
    segment: Option<(SegmentId, Erasure)>,
    unwanted: Unwanted,
}

impl File {
    fn of(version: &Version, name: &str) -> Option<Self> {
        if let Some(segment) = version.segments.iter().find(|it| it.file.name == name) {
            let (below, since) =
                (version.horizons.fully_compacted_to, segment.summary().first_time);
            let (source, erasure) = (segment.file.clone(), Erasure { below, since });
            return Some(Self {
                source,
                segment: Some((segment.id, erasure)),
                unwanted: Unwanted::All,
            });
        }
        let run = version.keys.runs.iter().find(|run| run.file.name == name)?;
        Some(Self { source: run.file.clone(), segment: None, unwanted: Unwanted::All })
    }
}

/// The offset below which erasure was complete, and since when the rest had been waiting.
#[derive(Clone, Copy)]
pub(super) struct Erasure {
    pub below: u64,
    pub since: u64,
}

impl Retired {
    pub(super) fn add_segments(&mut self, segments: Vec<Arc<Segment>>, erasure: Erasure) {
        let file = |segment: Arc<Segment>| File {
            source: segment.file.clone(),
            segment: Some((segment.id, erasure)),
            unwanted: Unwanted::All,
        };
        self.files.extend(segments.into_iter().map(file));
    }

    /// Adds what follows a sealed segment in its file.
    pub(super) fn add_end(&mut self, front: &Segment, erasure: Erasure) {
        let (source, unwanted) = (front.file.clone(), Unwanted::After(front.summary().len));
        self.files.push(File { source, segment: Some((front.id, erasure)), unwanted });
    }

    pub(super) fn add_index(&mut self, source: Arc<Source>) {
        self.files.push(File { source, segment: None, unwanted: Unwanted::All });
    }

    /// Whether a snapshot needs a file that the queue does not. If so it is retired from now on,
    /// even if it was given up by a commit that only a recovery has found to have happened.
    pub(super) fn holds(&mut self, name: &str) -> bool {
        let Some(file) = self.pins.iter().find_map(|pin| File::of(pin, name)) else { return false };
        if self.files.iter().all(|file| file.source.name != name || file.unwanted != Unwanted::All)
        {
            self.files.push(file);
        }
        true
    }

    fn unpinned(&self) -> Vec<File> {
        if self.files.is_empty() {
            return Vec::new();
        }
        let pinned: HashSet<_> = self.pins.iter().flat_map(|pin| file_names(pin)).collect();
        self.files.iter().filter(|file| !pinned.contains(&*file.source.name)).cloned().collect()
    }
}

/// Files go by name, because recovery makes a new `Source` for one that a snapshot already has.
fn file_names(version: &Version) -> impl Iterator<Item = &str> {
    let segments = version.segments.iter().map(|segment| &segment.file);
    segments.chain(version.keys.runs.iter().map(|run| &run.file)).map(|source| &*source.name)
}

/// A view whose files stay until it is dropped.
pub(crate) struct Pin {
    pub log: Arc<Log>,
    pub view: View,
}

impl View {
    /// The append time of the first message that may have an older one of its key still stored.
    pub(crate) fn unerased_since(&self) -> Result<Option<u64>> {
        let horizons = self.version.horizons;
        let first = LogSlice { start: horizons.fully_compacted_to, ..self.extent() }.first()?;
        Ok(first.map(|first| first.time).into_iter().chain(horizons.uncompacted_since).min())
    }

    /// The time of its oldest message, which stands in for one that damage hides.
    pub(crate) fn oldest_time(&self) -> Option<u64> {
        self.version.segments.first().map(|first| first.summary().first_time)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut retired = self.log.retired.lock();
        if let Some(index) =
            retired.pins.iter().position(|pin| Arc::ptr_eq(pin, &self.view.version))
        {
            retired.pins.swap_remove(index);
        }
        // What it never held back is the compactor's to remove, and a reader does not wait for that.
        let mut due = retired.unpinned();
        drop(retired);
        if !due.is_empty() {
            let held: HashSet<_> = file_names(&self.view.version).collect();
            due.retain(|file| held.contains(&*file.source.name));
        }
        // Maintenance tries again, and shows a failure in the queue's health.
        _ = self.log.remove_retired(due, Remover::Other);
    }
}

impl Log {
    /// Holds what is committed now.
    pub(crate) fn pin(self: &Arc<Self>) -> Result<Pin> {
        let mut retired = self.retired.lock();
        let view = self.view()?;
        retired.pins.push(view.version.clone());
        Ok(Pin { log: self.clone(), view })
    }

    /// Tombstones from this offset on must stay, since a snapshot may hold their older values.
    pub(crate) fn pinned_from(&self) -> Option<u64> {
        self.retired.lock().pins.iter().map(|pin| pin.horizons.deletes_applied_to).min()
    }

    /// If given-up segments are still on disk: how far erasure is complete with them counted.
    pub(crate) fn erased_despite_retired(&self) -> Option<u64> {
        self.retired.lock().files.iter().filter_map(|file| Some(file.segment?.1.below)).min()
    }

    /// If given-up segments are still on disk: since when their values may have been superseded.
    pub(crate) fn retired_since(&self) -> Option<u64> {
        self.retired.lock().files.iter().filter_map(|file| Some(file.segment?.1.since)).min()
    }

    /// Removes the retired files that no snapshot needs.
    pub(crate) fn sweep(&self) -> Result<()> {
        self.sweep_as(Remover::Other)
    }

    /// The same, at a pace that leaves the device to writers.
    pub(crate) fn sweep_gently(&self) -> Result<()> {
        let _sweeping = self.sweeping.read();
        self.sweep_as(Remover::Compactor)
    }

    /// The same, unless the compactor is at it. A second sweep would free its files all at once.
    pub(crate) fn sweep_if_unattended(&self) -> Result<()> {
        if self.sweeping.try_write().is_some() { self.sweep() } else { Ok(()) }
    }

    /// Cuts off what follows sealed segments in their files, now or when nobody can reach it. It
    /// may be a piece that compaction has moved, which a backup or another process still lists.
    pub(super) fn retire_ends(&self, segments: &[Arc<Segment>]) {
        let (mut retired, below) =
            (self.retired.lock(), self.current().horizons.fully_compacted_to);
        for segment in segments {
            retired.add_end(segment, Erasure { below, since: segment.summary().first_time });
        }
        let mut due = retired.unpinned();
        drop(retired);
        due.retain(|file| file.unwanted != Unwanted::All);
        // Maintenance tries again, and shows a failure in the queue's health.
        _ = self.remove_retired(due, Remover::Other);
    }

    /// Removes the retired runs of the key index that no snapshot needs.
    pub(super) fn sweep_runs(&self) -> Result<()> {
        let mut due = self.retired.lock().unpinned();
        due.retain(|file| file.segment.is_none());
        self.remove_retired(due, Remover::Other)
    }

    fn sweep_as(&self, remover: Remover) -> Result<()> {
        let due = self.retired.lock().unpinned();
        self.dir.clear_litter().and(self.remove_retired(due, remover))
    }

    /// The same at a close, which ends every snapshot.
    pub(super) fn sweep_all(&self) -> Result<()> {
        let due = self.retired.lock().files.clone();
        self.remove_retired(due, Remover::Other)
    }

    fn remove_retired(&self, due: Vec<File>, remover: Remover) -> Result<()> {
        for file in due {
            let is_gone = match file.unwanted {
                Unwanted::All => self.remove(&file, remover).map(|()| true),
                Unwanted::After(len) => self.cut(&file.source, len),
            };
            if is_gone.map_err(|error| error.context(&self.dir.owner))? {
                let is_it = |other: &File| {
                    let is_part = file.unwanted == Unwanted::All || other.unwanted == file.unwanted;
                    Arc::ptr_eq(&other.source, &file.source) && is_part
                };
                self.retired.lock().files.retain(|other| !is_it(other));
            }
        }
        Ok(())
    }

    fn remove(&self, File { source, segment, .. }: &File, remover: Remover) -> Result<()> {
        // Freeing a large file's blocks is slow, and falls to whoever lets go of it last.
        let may_wait = self.env().reserve.is_held() && !self.env().space.is_low();
        let large = may_wait && source.mapped_len() >= WORTH_AN_ERRAND;
        let hold = || self.dir.open(&source.name, Access::Write).ok().flatten();
        let last_hold = large.then(hold).flatten();
        // A mapping would keep the space in use.
        source.release();
        if let Some((id, _)) = segment {
            self.dir.remove(&id.index_name())?;
        }
        self.dir.remove(&source.name)?;
        if let Some(file) = last_hold {
            self.dir.env.free(file, remover);
        }
        Ok(())
    }

    /// Cuts a segment's file at `len`, and says whether that is done.
    fn cut(&self, source: &Source, len: u64) -> Result<bool> {
        // After a recovery the queue reaches the file through another source.
        let version = self.current();
        let listed = version.segments.iter().find(|segment| segment.file.name == source.name);
        let Some(listed) = listed else { return Ok(version.fault.is_none()) };
        listed.check_identity()?;
        let len = len.max(listed.summary().len);
        [source, &*listed.file].into_iter().for_each(Source::release);
        let Some(file) = self.dir.open(&source.name, Access::Write)? else { return Ok(true) };
        let cut = file.len().and_then(|now| Ok(now <= len || file.truncate_unless_shared(len)?));
        cut.io_context("shorten", &source.path())
    }

    /// Who besides the queue keeps a segment's file. A snapshot counts as a link does.
    pub(crate) fn sharing(&self, segment: &Segment) -> Sharing {
        let name = &*segment.file.name;
        if self.retired.lock().pins.iter().any(|pin| file_names(pin).any(|held| held == name)) {
            return Sharing::Linked;
        }
        // The queue needs its hold on an open segment, and no backup links one.
        if !segment.is_sealed() {
            return Sharing::Exclusive;
        }
        segment.file.release();
        let file = self.dir.open(name, Access::Write).ok().flatten();
        file.and_then(|file| file.sharing().ok()).unwrap_or(Sharing::Unknown)
    }

    /// Gives up on the retired files, because the directory is no longer this log's to change.
    pub(super) fn forget_retired(&self) {
        self.retired.lock().files.clear();
        self.dir.forget_litter();
    }
}
