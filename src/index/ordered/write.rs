//! Fills the ordered part of a new run: from memtables or runs, or from the log.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::cursor::{Cursor, ScanMemory};
use super::entries::Entries;
use super::key_range::Query;
use super::merge::{LastKey, OrderedMerge, Step};
use super::{Direction, KeyRange, TreesWriter};
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::Revisions;
use crate::index::IndexView;
use crate::index::key_reader::KeyReader;
use crate::index::memtable::entry_of;
use crate::index::version::Part;
use crate::log::Version;
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;

/// Writes what `parts` have in key order, less the messages that are known to be gone from `view`.
pub(in crate::index) fn write_parts(
    trees: &mut TreesWriter<'_>,
    view: &IndexView,
    parts: impl Iterator<Item = Part>,
    revisions: Revisions,
    throttle: ThrottleFn<'_>,
) -> Result<()> {
    let (version, slice): (&Arc<Version>, _) = (&view.version.log, view.slice());
    let limit = trees.tuning().run_build_memory_bytes as usize;
    let cursors = parts.flat_map(|Part { offsets, source }| {
        let span = (offsets.start.max(slice.start)..offsets.end.min(slice.end), Some(source));
        Cursor::of_span((0, version), span, revisions, ScanMemory { first: limit, limit })
    });
    let mut merge =
        OrderedMerge::new(Query::forward(KeyRange::default(), revisions), cursors.collect());
    let (segments, mut last) = (KeyReader::new([slice].into_iter()), LastKey::default());
    while let Some(next) = merge.next(throttle)? {
        if last.step(&next) != Step::Repeat
            && let Some(at) = segments.locate(0, &next.entry, next.rewrites)
        {
            trees.push(next.key, &KeyEntry { hint: at.hint, ..next.entry })?;
        }
    }
    Ok(())
}

/// The messages from the start of a log slice up to `end`, in key order.
pub(in crate::index) struct OrderedEntries {
    entries: Entries,
    pub end: u64,
}

impl OrderedEntries {
    /// Reads as much of `slice` as fits in `memory`, which is at least one batch.
    pub(in crate::index) fn read(
        slice: LogSlice<'_>,
        revisions: Revisions,
        memory: usize,
        throttle: ThrottleFn<'_>,
    ) -> Result<Self> {
        let mut entries = Entries::default();
        let full_at = slice.for_each_batch(|cursor, pos| {
            let (batch, hasher) = (cursor.read_batch(pos)?, cursor.segment.dir().env.hasher);
            batch.for_each_prefetching_next(|entry| {
                if let (Some(key), true) = (entry.record.key(), slice.contains(entry.offset))
                    && let Some((_, entry)) = entry_of(hasher, (&pos.header, pos.file_pos), entry)
                {
                    entries.push([key, &[]], entry);
                }
            })?;
            throttle(pos.header.len())?;
            Ok(if entries.memory() > memory { Break(pos.header.end()) } else { Continue(()) })
        })?;
        entries.sort(Direction::Forward, revisions);
        Ok(Self { entries, end: full_at.map_or(slice.end, |end| end.min(slice.end)) })
    }

    /// The entry of each key's latest message.
    pub(in crate::index) fn latest(&self) -> impl Iterator<Item = &KeyEntry> {
        let keys = [None].into_iter().chain(self.entries.iter().map(|(key, _)| Some(key)));
        self.entries
            .iter()
            .zip(keys)
            .filter(|((key, _), before)| Some(*key) != *before)
            .map(|it| it.0.1)
    }

    pub(in crate::index) fn write(
        &self,
        trees: &mut TreesWriter<'_>,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        let push = |(key, entry)| trees.push(key, entry);
        crate::index::build::for_each_throttled(self.entries.iter(), throttle, push)
    }
}
