//! Seeks in a segment through its sparse offset index, which is rebuilt if missing or damaged.

use std::sync::Arc;

use super::{Segment, SegmentCursor};
use crate::error::{ErrorKind, IoContext, Result};
use crate::format::offset_index::{self, OffsetIndexBuilder, OffsetIndexEntry};
use crate::format::segment::SegmentSummary;

impl Segment {
    /// The index entry for the first batch.
    pub(crate) fn first_index_entry(&self) -> OffsetIndexEntry {
        OffsetIndexEntry::after(&SegmentSummary::empty(self.base))
    }

    /// The last entry of the prefix for which `is_before` holds, or else the first batch's.
    pub(crate) fn seek(
        &self,
        is_before: impl Fn(&OffsetIndexEntry) -> bool,
    ) -> Result<OffsetIndexEntry> {
        let last =
            self.with_offset_index(|all| all[..all.partition_point(is_before)].last().copied())?;
        Ok(last.unwrap_or(self.first_index_entry()))
    }

    /// A cursor at or before the batch that holds `offset`.
    pub(crate) fn cursor_near(&self, offset: u64) -> Result<SegmentCursor<'_>> {
        if offset <= self.base {
            return SegmentCursor::new(self, self.first_index_entry());
        }
        SegmentCursor::new(self, self.seek(|entry| entry.offset <= offset)?)
    }

    pub(crate) fn with_offset_index<T>(
        &self,
        f: impl FnOnce(&[OffsetIndexEntry]) -> T,
    ) -> Result<T> {
        if !self.is_sealed()
            && let Some(open) = &*self.open.lock()
        {
            return Ok(f(&open.index.entries));
        }
        Ok(f(&self.cached_index.get().map_or_else(|| self.load_offset_index(), Ok)?))
    }

    pub(super) fn cache_offset_index(
        &self,
        entries: Vec<OffsetIndexEntry>,
    ) -> Arc<[OffsetIndexEntry]> {
        let entries = Arc::<[_]>::from(entries);
        let weight = size_of_val(&*entries) + 128;
        self.cached_index.fill(&self.dir().env.offset_indexes, entries.clone(), weight);
        entries
    }

    fn has_index_file(&self, summary: &SegmentSummary) -> bool {
        summary.len >= self.dir().env.tuning.offset_index_min_segment_bytes
    }

    /// Reads the index file, if it describes exactly the prefix that `summary` covers.
    fn read_index_file(&self, summary: &SegmentSummary) -> Option<Vec<OffsetIndexEntry>> {
        let name = self.has_index_file(summary).then(|| self.id.index_name())?;
        let bytes = self.dir().read(&name).ok()??;
        offset_index::decode(&bytes, self.salt, summary).ok()
    }

    /// Loads the prefix of an open segment that `summary` covers from its index file, if it can.
    pub(crate) fn restore_offset_index(&self, summary: SegmentSummary) {
        let entries = self.read_index_file(&summary);
        if let (Some(entries), Some(open)) = (entries, &mut *self.open.lock()) {
            open.index = OffsetIndexBuilder { summary, entries };
        }
    }

    /// Copies the prefix of an open segment that `summary` covers from an earlier scan of its file.
    pub(crate) fn inherit_offset_index(&self, earlier: &Self, summary: SegmentSummary) {
        let is_within = |entry: &OffsetIndexEntry| u64::from(entry.file_pos) < summary.len;
        let (synced, durable) = (earlier.synced(), earlier.durable());
        let entries =
            earlier.with_offset_index(|all| all[..all.partition_point(is_within)].to_vec());
        if let (Ok(entries), Some(open)) = (entries, &mut *self.open.lock()) {
            open.index = OffsetIndexBuilder { summary, entries };
            (open.synced, open.durable) = (synced, durable);
        }
    }

    #[cold]
    fn load_offset_index(&self) -> Result<Arc<[OffsetIndexEntry]>> {
        if let Some(entries) = self.read_index_file(&self.summary()) {
            return Ok(self.cache_offset_index(entries));
        }
        let mut index = OffsetIndexBuilder::empty(self.base);
        let mut cursor = SegmentCursor::new(self, self.first_index_entry())?;
        loop {
            match cursor.next_header() {
                Ok(Some(batch)) => index.add(&batch.header),
                Ok(None) => break,
                // Batches before the damage can still be found. Reading on gets the error.
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    return Ok(index.entries.into());
                }
                Err(error) => return Err(error),
            }
        }
        let entries = self.cache_offset_index(index.entries);
        self.write_index_file(&entries);
        Ok(entries)
    }

    /// Writes the index file of a segment that has stopped growing, at least for now.
    pub(crate) fn save_offset_index(&self) {
        if self.has_index_file(&self.summary())
            && let Ok(entries) = self.with_offset_index(<[_]>::to_vec)
        {
            self.write_index_file(&entries);
        }
    }

    /// The file is derived, so it is not synced, and a failure costs only a later scan.
    fn write_index_file(&self, entries: &[OffsetIndexEntry]) {
        let (dir, name, summary) = (self.dir(), self.id.index_name(), self.summary());
        if !self.has_index_file(&summary) || dir.env.read_only {
            return;
        }
        let bytes = offset_index::encode(self.salt, summary.len, entries);
        let created = dir.env.space.reserve.hold().and_then(|()| dir.create(&name));
        let path = dir.path.join(&name);
        if let Err(error) = created.and_then(|it| it.write_at(0, &bytes).io_context("write", &path))
        {
            tracing::debug!(%error, "an offset index was not saved");
        }
    }
}
