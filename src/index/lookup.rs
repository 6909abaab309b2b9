//! A queue's messages with their index, and the lookup of a key.

use super::fetch::{self, FoundRecord};
use super::run::Run;
use super::version::{IndexVersion, Part, Source};
use crate::config::Tuning;
use crate::error::Result;
use crate::format::key_run::HASH_BITS;
use crate::segment::LogSlice;

#[derive(Clone, Copy)]
pub(crate) struct IndexedLog<'a> {
    pub slice: LogSlice<'a>,
    pub index: &'a IndexVersion,
    /// Tombstones below this offset were dropped.
    pub tombstones_dropped_to: u64,
}

/// The store's tuning. Logs with no segment have no work for it to limit.
pub(super) fn tuning(logs: &[IndexedLog<'_>]) -> Tuning {
    let segment = logs.iter().find_map(|log| log.slice.all_segments.first());
    segment.map_or(Tuning::DEFAULT, |segment| segment.dir().env.tuning)
}

impl IndexedLog<'_> {
    /// The latest message of `key`, which may be a tombstone. The index only makes this faster: the
    /// result is right without it.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        // The offsets that are still to be searched.
        let mut rest = self.slice;
        for Part { offsets, source } in self.index.parts().iter().rev() {
            if offsets.end < rest.end {
                if let Some(found) = fetch::scan(rest.starting_at(offsets.end), key)? {
                    return Ok(Some(found));
                }
                rest.end = offsets.end;
            }
            let found = match source {
                Source::Memtable(it) => it.find(&rest.starting_at(offsets.start), hash, key),
                Source::Run(run) if !self.can_use(run) => continue,
                Source::Spill(spill) if spill.is_damaged() => continue,
                Source::Run(run) | Source::Spill(run) => match self.find_in_run(run, hash, key) {
                    Err(_) if run.is_damaged() => continue,
                    found => found,
                },
            };
            if !matches!(found, Ok(None)) {
                return found;
            }
            rest.end = rest.end.min(offsets.start);
        }
        if rest.start < rest.end { fetch::scan(rest, key) } else { Ok(None) }
    }

    /// A run that reaches past a reader's end may hide an older message behind a newer one.
    #[inline]
    pub(super) fn can_use(&self, run: &Run) -> bool {
        !run.is_damaged() && run.header.offsets.end <= self.slice.end
    }

    #[inline(always)]
    fn find_in_run(&self, run: &Run, hash: u64, key: &[u8]) -> Result<Option<FoundRecord>> {
        run.find(hash >> (64 - HASH_BITS), |entry| {
            let found = fetch::fetch(&self.slice, entry.offset, entry.hint, run.header.rewrites)?;
            Ok(found.filter(|found| found.record().key() == Some(key)))
        })
    }
}
