//! Seeks in a segment through its sparse offset index, which is rebuilt if it is missing or
//! damaged.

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

    /// The last entry for which `is_before` holds, or the first batch's. It must hold for a prefix
    /// of the entries.
    pub(crate) fn seek(
        &self,
        early: impl Fn(&OffsetIndexEntry) -> bool,
    ) -> Result<OffsetIndexEntry> {
        self.with_offset_index(|all| {
            all[..all.partition_point(early)].last().copied().unwrap_or(self.first_index_entry())
        })
    }

    /// A cursor at or before the batch that holds `offset`.
    pub(crate) fn cursor_near(&self, offset: u64) -> Result<SegmentCursor<'_>> {
        let from = if offset <= self.base {
            self.first_index_entry()
        } else {
            self.seek(|mark| mark.offset <= offset)?
        };
        SegmentCursor::new(self, from)
    }

    pub(crate) fn with_offset_index<T>(
        &self,
        look: impl FnOnce(&[OffsetIndexEntry]) -> T,
    ) -> Result<T> {
        if !self.is_sealed()
            && let Some(open) = &*self.open.lock()
        {
            return Ok(look(&open.outline.entries));
        }
        let landmarks = match self.landmarks.get() {
            Some(landmarks) => landmarks,
            None => self.load_landmarks()?,
        };
        Ok(look(&landmarks))
    }

    pub(super) fn keep_landmarks(&self, landmarks: Arc<[OffsetIndexEntry]>) {
        let weight = size_of_val(&*landmarks) + 128;
        self.landmarks.fill(&self.dir().env.offset_indexes, landmarks, weight);
    }

    /// Reads the index file, if it describes exactly the prefix that `summary` covers.
    fn stored_landmarks(&self, summary: &SegmentSummary) -> Option<Vec<OffsetIndexEntry>> {
        let bytes = (summary.len >= self.dir().env.tuning.offset_index_min_segment_bytes)
            .then(|| self.dir().read(&self.id.index_name()))?
            .ok()??;
        offset_index::decode(&bytes, self.salt, summary).ok()
    }

    /// Loads the prefix of an open segment that `summary` covers from its index file, if it can.
    pub(crate) fn restore_offset_index(&self, summary: SegmentSummary) {
        if let (Some(landmarks), Some(open)) =
            (self.stored_landmarks(&summary), &mut *self.open.lock())
        {
            open.outline = OffsetIndexBuilder { summary, entries: landmarks };
        }
    }

    /// Copies the prefix of an open segment that `summary` covers from an earlier handle on its
    /// file.
    pub(crate) fn inherit_offset_index(&self, earlier: &Self, summary: SegmentSummary) {
        let within = |all: &[OffsetIndexEntry]| {
            all.iter().copied().take_while(|mark| u64::from(mark.file_pos) < summary.len).collect()
        };
        let synced = earlier.synced();
        if let (Ok(landmarks), Some(open)) =
            (earlier.with_offset_index(within), &mut *self.open.lock())
        {
            (open.outline, open.synced) =
                (OffsetIndexBuilder { summary, entries: landmarks }, synced);
        }
    }

    #[cold]
    fn load_landmarks(&self) -> Result<Arc<[OffsetIndexEntry]>> {
        let summary = self.summary();
        if let Some(landmarks) = self.stored_landmarks(&summary) {
            let landmarks = Arc::<[_]>::from(landmarks);
            self.keep_landmarks(landmarks.clone());
            return Ok(landmarks);
        }
        let mut outline = OffsetIndexBuilder::empty(self.base);
        let mut cursor = SegmentCursor::new(self, self.first_index_entry())?;
        loop {
            match cursor.next_header() {
                Ok(Some(batch)) => outline.add(&batch.header),
                Ok(None) => break,
                // Batches before the damage can still be found. A reader who goes on gets the
                // error.
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    return Ok(outline.entries.into());
                }
                Err(error) => return Err(error),
            }
        }
        let landmarks = Arc::<[_]>::from(outline.entries);
        self.keep_landmarks(landmarks.clone());
        self.write_landmarks(&landmarks);
        Ok(landmarks)
    }

    /// Writes the index file of a segment that has stopped growing, at least for now.
    pub(crate) fn save_offset_index(&self) {
        if self.summary().len >= self.dir().env.tuning.offset_index_min_segment_bytes
            && let Ok(landmarks) = self.with_offset_index(<[_]>::to_vec)
        {
            self.write_landmarks(&landmarks);
        }
    }

    /// The file is derived, so it is not synced, and a failure costs only a later scan.
    fn write_landmarks(&self, landmarks: &[OffsetIndexEntry]) {
        let (dir, name, len) = (self.dir(), self.id.index_name(), self.summary().len);
        if len < self.dir().env.tuning.offset_index_min_segment_bytes || dir.env.read_only {
            return;
        }
        let bytes = offset_index::encode(self.salt, len, landmarks);
        let written = dir.env.reserve.hold(dir.disk()).and_then(|()| dir.create(&name));
        if let Err(error) = written
            .and_then(|file| file.write_at(0, &bytes).io_context("write", &dir.path.join(&name)))
        {
            tracing::debug!(%error, "an offset index was not saved");
        }
    }
}
