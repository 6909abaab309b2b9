//! Immutable lists of a log's segments. Readers take the current one, and hold no lock after that.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::format::manifest::{ManifestState, Watermarks};
use crate::format::transaction_state::HiddenOffsets;
use crate::segment::{LogSlice, Segment};
use crate::sync::{AtomicU64, Ordering, RwLock, rank};

#[derive(Clone, Default)]
pub(crate) struct Version {
    /// In offset order, the sealed ones first.
    pub segments: Arc<[Arc<Segment>]>,
    /// The sequence number of the next segment that appends will make.
    pub next_sequence: u64,
    /// The manifest as last committed, less its segments.
    pub manifest: Arc<ManifestState>,
    /// A copy of the manifest's, which every read needs.
    pub watermarks: Watermarks,
    /// Its undecided and aborted messages. A decision shows here before its marker is written.
    pub hidden: Option<Arc<HiddenOffsets>>,
    /// Counts all versions.
    pub number: u64,
    /// Counts the versions that gave up a file, or part of one.
    pub removals: u64,
    /// Counts the commits that removed aborted messages, all of which lay below `purged_to`.
    pub purges: u64,
    pub purged_to: u64,
    /// Counts the times that the log was loaded from its files.
    pub loads: u64,
    /// Counts the commits since then that added or dropped messages at its end.
    pub end_moves: u64,
    /// Why the log cannot be read at all: it is closed or deleted, or would not open.
    pub error: Option<Error>,
}

impl Version {
    /// The end of all that its files hold now.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.segments.last().map_or(0, |last| last.summary().end).max(self.manifest.sealed_end)
    }

    /// Its messages from the log's start up to `end`, less those that are undecided or aborted.
    #[inline]
    pub(crate) fn slice(&self, end: u64) -> LogSlice<'_> {
        let (start, hidden) = (self.watermarks.log_start, self.hidden.as_deref());
        LogSlice { all_segments: &self.segments, start, end, hidden }
    }

    /// The offset of its first undecided message, or else `end` if that is lower.
    #[inline]
    pub(crate) fn last_stable(&self, end: u64) -> u64 {
        let (start, Some(hidden)) = (self.watermarks.log_start, &self.hidden) else { return end };
        hidden.undecided.within(start..end).next().map_or(end, |span| span.start.max(start))
    }

    pub(super) fn change_hidden(&mut self, change: impl FnOnce(&mut HiddenOffsets)) {
        change(Arc::make_mut(self.hidden.get_or_insert_default()));
        self.hidden.take_if(|hidden| hidden.is_empty());
    }

    /// Forgets the hidden messages that a commit has removed at `offsets`, or below `log_start`.
    pub(super) fn purge(&mut self, offsets: Range<u64>, log_start: u64) {
        let Some(hidden) = &self.hidden else { return };
        if hidden.aborted.within(offsets.clone()).next().is_some() {
            (self.purges, self.purged_to) = (self.purges + 1, self.purged_to.max(offsets.end));
        }
        self.change_hidden(|hidden| hidden.purge(offsets, log_start));
    }

    /// The active segment, and any before it that no sync has sealed yet.
    pub(crate) fn unsealed(&self) -> &[Arc<Segment>] {
        &self.segments[self.segments.partition_point(|segment| segment.is_sealed())..]
    }

    /// The end of what its own files keep through a power cut, without the journal.
    pub(crate) fn synced_in_place(&self) -> u64 {
        let (sealed, unsealed) =
            self.segments.split_at(self.segments.len() - self.unsealed().len());
        let synced = unsealed.iter().map_while(|segment| segment.synced());
        let summaries = sealed.last().map(|last| last.summary()).into_iter().chain(synced);
        summaries.map(|summary| summary.end).fold(self.manifest.sealed_end, u64::max)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.summary().len).sum()
    }

    /// The number of messages in its files, even below the log's start.
    pub(crate) fn messages(&self) -> u64 {
        self.segments.iter().map(|segment| segment.summary().messages).sum()
    }
}

/// A segment list and a read limit. Any message that was removed from the list as superseded was
/// superseded below that limit.
#[derive(Clone)]
pub(crate) struct View {
    pub version: Arc<Version>,
    pub end: u64,
}

impl View {
    #[inline]
    pub(crate) fn slice(&self) -> LogSlice<'_> {
        self.version.slice(self.end)
    }

    /// The end of what a reader of committed messages can go through in order.
    #[inline]
    pub(crate) fn last_stable(&self) -> u64 {
        self.version.last_stable(self.end)
    }

    /// The append time of the first message above the watermark `fully_compacted_to`.
    pub(crate) fn uncompacted_since(&self) -> Result<Option<u64>> {
        let Watermarks { fully_compacted_to, uncompacted_since, .. } = self.version.watermarks;
        let first = LogSlice { start: fully_compacted_to, ..self.slice().stored() }.first()?;
        Ok(first.map(|first| first.time).into_iter().chain(uncompacted_since).min())
    }

    /// The append time of its oldest message, which stands in for a time that damage hides.
    pub(crate) fn oldest_time(&self) -> Option<u64> {
        self.version.segments.first().map(|first| first.summary().first_time)
    }
}

#[derive(Default)]
pub(crate) struct VersionSet {
    current: RwLock<Arc<Version>, rank::Version>,
    /// The current version's number. It rises before anything else of that version is visible.
    number: AtomicU64,
}

impl VersionSet {
    pub(crate) fn current(&self) -> Arc<Version> {
        self.current.read().clone()
    }

    /// The current version's number. While it is that of a version that was taken earlier, any end
    /// that was read since belongs with that version.
    #[inline]
    pub(crate) fn number(&self) -> u64 {
        self.number.load(Ordering::Acquire)
    }

    /// The end is read under the version's lock. A segment is published before any end moves into
    /// it, so the two belong together.
    #[inline]
    pub(super) fn view(&self, end: impl FnOnce() -> u64) -> Result<View> {
        let version = self.current.read();
        match &version.error {
            None => Ok(View { end: end(), version: version.clone() }),
            Some(error) => Err(error.clone()),
        }
    }

    /// Makes a changed copy of the current version the current one.
    pub(super) fn publish(&self, change: impl FnOnce(&mut Version)) {
        let mut current = self.current.write();
        let (mut next, number) = (Version::clone(&current), current.number + 1);
        self.number.store(number, Ordering::Release);
        change(&mut next);
        let earlier = std::mem::replace(&mut *current, Arc::new(Version { number, ..next }));
        // Dropping a version can unmap files, which readers should not wait for.
        drop(current);
        drop(earlier);
    }
}
