//! What a reader holds: a list of segments that never changes, and an end.

use std::sync::Arc;

use super::Log;
use crate::error::{Error, Result};
use crate::format::append_history::AppendHistory;
use crate::format::manifest::{DataLoss, DeletesApplied, Watermarks};
use crate::index::{IndexedLog, KeyIndex};
use crate::segment::{LogSlice, Segment};

#[derive(Clone, Default)]
pub(crate) struct Version {
    /// In offset order, the sealed ones first.
    pub segments: Vec<Arc<Segment>>,
    /// The queue's end is no lower, even if no segment reaches this far.
    pub floor: u64,
    /// The sequence of the next segment that appends will make.
    pub next_sequence: u64,
    pub rewrites: u64,
    pub horizons: Watermarks,
    pub losses: Vec<DataLoss>,
    /// The host lets only tombstones below this offset be dropped.
    pub tombstone_bound: Option<u64>,
    /// These two are as in the manifest, for those who cannot wait for a commit.
    pub copied: DeletesApplied,
    pub ledger: Arc<AppendHistory>,
    pub keys: KeyIndex,
    /// Counts the versions that gave up a file.
    pub removals: u64,
    /// Why the queue cannot be read at all: it is closed, deleted, or would not open.
    pub fault: Option<Error>,
}

impl Version {
    /// The end of all that its files hold now.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.summary().end).max(self.floor)
    }

    /// The segments that are not sealed.
    pub(crate) fn open(&self) -> &[Arc<Segment>] {
        &self.segments[self.segments.partition_point(|segment| segment.is_sealed())..]
    }
}

/// A version, up to an end that all its removals relied on nothing beyond.
#[derive(Clone)]
pub(crate) struct View {
    pub version: Arc<Version>,
    pub end: u64,
}

impl View {
    #[inline]
    pub(crate) fn extent(&self) -> LogSlice<'_> {
        LogSlice {
            all_segments: &self.version.segments,
            start: self.version.horizons.log_start,
            end: self.end,
        }
    }

    #[inline]
    pub(crate) fn keyed(&self) -> IndexedLog<'_> {
        let Version { keys, horizons, .. } = &*self.version;
        IndexedLog {
            slice: self.extent(),
            index: keys,
            tombstones_dropped_to: horizons.tombstones_dropped_to,
        }
    }
}

impl Log {
    pub(crate) fn current(&self) -> Arc<Version> {
        self.version.read().clone()
    }

    /// What is committed.
    #[inline]
    pub(crate) fn view(&self) -> Result<View> {
        self.view_to(Self::committed)
    }

    /// What can never be taken back: both synced and committed.
    pub(crate) fn stable_view(&self) -> Result<View> {
        self.view_to(|log| log.committed().min(log.synced()))
    }

    /// All that is written.
    pub(crate) fn written_view(&self) -> Result<View> {
        self.view_to(Self::written)
    }

    /// The end is read under the version's lock. A segment is published before any end passes
    /// into it, so the two belong together.
    #[inline]
    fn view_to(&self, end: impl FnOnce(&Self) -> u64) -> Result<View> {
        let version = self.version.read();
        match &version.fault {
            None => Ok(View { end: end(self), version: version.clone() }),
            Some(fault) => Err(fault.clone()),
        }
    }

    /// Runs `work` on a view, and again on a new one if a file went away from under it.
    #[inline]
    pub(crate) fn with_view<T>(
        &self,
        take: impl Fn(&Self) -> Result<View>,
        mut work: impl FnMut(&View) -> Result<T>,
    ) -> Result<T> {
        let mut view = take(self)?;
        loop {
            let error = match work(&view) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let earlier = std::mem::replace(&mut view, take(self)?);
            if view.version.removals == earlier.version.removals {
                return Err(error);
            }
        }
    }

    /// Makes a changed copy of the current version the current one.
    pub(super) fn publish<T>(&self, change: impl FnOnce(&mut Version) -> T) -> T {
        let mut current = self.version.write();
        let mut next = Version::clone(&current);
        let result = change(&mut next);
        let earlier = std::mem::replace(&mut *current, Arc::new(next));
        self.filter.clear();
        // Dropping a version can unmap files, which readers should not wait for.
        drop(current);
        drop(earlier);
        result
    }
}
