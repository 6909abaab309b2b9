//! Finds the latest entry of each key among those of a memtable.

use super::build::{SortedEntries, sorted};
use super::entry_table::NO_ENTRY;
use super::key_reader::{KeyReader, Location};
use super::memtable::{Memtable, MemtableCopy};
use super::merge::MergeMode;
use crate::disk::{LargeList, prefetch};
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::fs::Reads;
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;

/// The keys of this many entries are prefetched together, and then compared.
const COMPARE_GROUP: usize = 128;

/// Packed entries of distinct keys, in the order of their offsets.
pub(super) struct LatestEntries {
    pub base: u64,
    pub entries: LargeList<u128>,
    /// They are those of the messages below this offset.
    pub end: u64,
    rewrites: u64,
}

impl LatestEntries {
    pub(super) fn sort(self, throttle: ThrottleFn<'_>) -> Result<SortedEntries> {
        let Self { base, entries, end, rewrites } = self;
        let entries = sorted(entries.len(), || entries.iter().copied(), throttle)?;
        Ok(SortedEntries { entries, base, end, rewrites })
    }
}

/// The latest entry of each key in `slice`, all of which `memtable` covers. `None` if those are
/// better made from the log, as when each comparison of keys would decompress a batch.
pub(super) fn latest_in_memtable(
    memtable: &Memtable,
    slice: LogSlice<'_>,
    mode: MergeMode,
    throttle: ThrottleFn<'_>,
) -> Result<Option<LatestEntries>> {
    let is_exact = mode == MergeMode::Exact;
    let copy = (!is_exact || !memtable.is_stale(slice)).then(|| memtable.copy(slice.end));
    let Some(copy) = copy.flatten() else { return Ok(None) };
    let mut is_latest = vec![true; copy.entries.len()];
    if !is_exact {
        for older in copy.older.iter().filter(|older| **older != NO_ENTRY) {
            is_latest[*older as usize] = false;
        }
    } else if is_slow_to_compare(&copy, slice) {
        return Ok(None);
    } else {
        mark_superseded(&copy, slice, &mut is_latest, throttle)?;
    }
    let MemtableCopy { base, mut entries, .. } = copy;
    let mut is_latest = is_latest.into_iter();
    entries.retain(|packed| {
        is_latest.next() == Some(true) && KeyEntry::unpack(*packed, base).offset >= slice.start
    });
    let base = if entries.is_empty() { slice.end } else { base };
    Ok(Some(LatestEntries { entries, base, end: slice.end, rewrites: memtable.rewrites }))
}

/// Whether more than a few keys would each take a system call or a decompression to read.
fn is_slow_to_compare(copy: &MemtableCopy, slice: LogSlice<'_>) -> bool {
    let is_plain = slice.all_segments.first().is_some_and(|it| it.dir().env.reads == Reads::Plain);
    let is_slow = |(packed, older): &(&u128, &u32)| {
        **older != NO_ENTRY && (is_plain || KeyEntry::unpack(**packed, 0).hint.record().is_none())
    };
    copy.entries.iter().zip(&*copy.older).filter(is_slow).count() > copy.entries.len() / 32
}

/// Compares each entry's key with those of its chain, up to the first that is equal.
fn mark_superseded(
    MemtableCopy { base, entries, older }: &MemtableCopy,
    slice: LogSlice<'_>,
    is_latest: &mut [bool],
    throttle: ThrottleFn<'_>,
) -> Result<()> {
    let mut keys = KeyReader::new([slice].into_iter());
    let chained =
        |index: &usize| Some(older[*index] as usize).filter(|it| *it != NO_ENTRY as usize);
    let (mut repeats, mut pairs) = (Vec::new(), Vec::new());
    for first in (0..entries.len()).step_by(COMPARE_GROUP) {
        throttle(0)?;
        repeats.clear();
        repeats.extend(
            (first..entries.len().min(first + COMPARE_GROUP)).filter(|it| older[*it] != NO_ENTRY),
        );
        repeats.iter().for_each(|index| prefetch(&entries[older[*index] as usize]));
        pairs.clear();
        for index in &repeats {
            let other = older[*index] as usize;
            if let Some(newer) = locate(&keys, entries[*index], *base, slice.start) {
                let at = locate(&keys, entries[other], *base, slice.start);
                keys.prefetch(&at.unwrap_or(newer));
                keys.prefetch(&newer);
                pairs.push((other, at, newer));
            }
        }
        for (other, at, newer) in &pairs {
            if let Some(at) = at
                && keys.is_superseded(at, [*newer].into_iter())?
            {
                is_latest[*other] = false;
                continue;
            }
            // That message is gone, or another key has the same hash.
            for other in std::iter::successors(chained(other), chained) {
                if let Some(at) =
                    locate(&keys, entries[other], *base, slice.start).filter(|_| is_latest[other])
                    && keys.is_superseded(&at, [*newer].into_iter())?
                {
                    is_latest[other] = false;
                    break;
                }
            }
        }
    }
    Ok(())
}

/// `None` if the entry's message is gone, or lies below offset `start`.
#[inline(always)]
fn locate(keys: &KeyReader<'_>, packed: u128, base: u64, start: u64) -> Option<Location> {
    let entry = KeyEntry::unpack(packed, base);
    keys.locate(0, &entry, u64::MAX).filter(|_| entry.offset >= start)
}
