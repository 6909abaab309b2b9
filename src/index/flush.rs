//! Starting memtables, and turning them into runs.

use std::ops::Range;
use std::sync::Arc;

use super::build::{SortedEntries, build_runs, sorted};
use super::entry_table::NO_ENTRY;
use super::key_reader::{KeyReader, Location};
use super::memtable::{Memtable, MemtableCopy, min_weight};
use super::merge::MergeMode;
use super::run::{Run, RunTarget};
use super::super_version::{IndexView, SuperVersions, is_continued};
use super::version::{Part, Source};
use crate::disk::prefetch;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::fs::Reads;
use crate::log::Ends;
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;

/// The keys of this many entries are prefetched together, and then compared.
const COMPARE_GROUP: usize = 128;

/// About how many messages and bytes a slice has. It reads nothing.
pub(super) fn size_of_slice(slice: LogSlice<'_>) -> (u64, u64) {
    slice.segments().iter().fold((0, 0), |(messages, bytes), segment| {
        let summary = segment.summary();
        let offsets = summary.end.min(slice.end).saturating_sub(segment.base.max(slice.start));
        let share = offsets as f64 / (summary.end - segment.base).max(1) as f64;
        let part = |whole: u64| (whole as f64 * share) as u64;
        (messages + part(summary.messages), bytes + part(summary.len))
    })
}

/// Makes a new memtable the active one, with all messages from offset `from` on. If those would
/// not fit the budget or cannot be read, it starts at the log's end instead.
pub(super) fn start_memtable(versions: &SuperVersions, from: u64) -> Result<()> {
    let (view, budget) = (versions.view(Ends::written)?, &versions.log.env().memtables);
    let (messages, bytes) = size_of_slice(view.slice().starting_at(from));
    // Writers pass the limit by their last appends, and all that must fit again after a kill.
    let room = (budget.limit() + budget.limit() / 4).saturating_sub(budget.used());
    if min_weight(messages, bytes) <= room && try_start(versions, &view, Some(from)).is_ok() {
        return Ok(());
    }
    try_start(versions, &view, None)
}

/// Replaces the memtables from offset `from` on by one that is read from the log afresh.
pub(super) fn reload_memtables(versions: &SuperVersions, from: u64) -> Result<()> {
    try_start(versions, &versions.view(Ends::written)?, Some(from))
}

/// Makes an empty memtable the active one, and drops all others.
pub(super) fn drop_memtables(versions: &SuperVersions) -> Result<()> {
    tracing::trace!("memtables are dropped unflushed");
    try_start(versions, &versions.view(Ends::written)?, None)?;
    versions.drop_parts(|part| part.memtable().is_some())
}

fn try_start(versions: &SuperVersions, view: &IndexView, from: Option<u64>) -> Result<()> {
    let (log, began) = (&*versions.log, &view.version.log);
    let memtable = Arc::new(Memtable::new(&log.dir.env, began.manifest.rewrites));
    from.map_or(Ok(()), |from| memtable.load(view.slice().starting_at(from)))?;
    let mut appender = log.lock_appender();
    let now = log.written_view()?;
    // A commit may move the end at any time, and the next install then drops every memtable.
    if from.is_some() && is_continued(began, &now.version) {
        memtable.load(now.slice().starting_at(view.end))?;
    }
    let (offsets, mut is_installed) = (from.unwrap_or(now.end)..u64::MAX, false);
    let part = Part { offsets, source: Source::Memtable(memtable.clone()) };
    let (_, gone) = versions.install(|next| {
        is_installed = is_continued(began, &next.log) && next.index.cover(&[part]);
    });
    if is_installed {
        appender.set_observer(memtable);
    }
    drop(appender);
    versions.remove(gone)
}

/// Starts a new memtable where runs may end just now, and returns that offset.
pub(super) fn freeze(versions: &SuperVersions) -> Result<u64> {
    let view = versions.view(Ends::committed)?;
    let end = view.coverable(&versions.log.ends).end;
    if view.version.index.parts().last().is_some_and(|last| last.offsets.start < end) {
        start_memtable(versions, end)?;
    }
    Ok(end)
}

/// Replaces the memtables below offset `end` by runs.
pub(super) fn flush_below(versions: &SuperVersions, end: u64) -> Result<()> {
    for part in versions.current().index.parts().iter().filter(|part| part.offsets.end <= end) {
        if let Some(memtable) = part.memtable() {
            versions.add_runs(write_runs(versions, memtable, part.offsets.clone())?)?;
        }
    }
    Ok(())
}

fn write_runs(
    versions: &SuperVersions,
    memtable: &Memtable,
    offsets: Range<u64>,
) -> Result<Vec<Arc<Run>>> {
    let throttle = &mut |_| {
        versions.log.env().throttle.maybe_yield();
        Ok(())
    };
    let run = versions.with_view(Ends::committed, |view| {
        let slice = view.slice().within(offsets.clone());
        let latest = latest_in_memtable(memtable, slice, MergeMode::Exact, throttle)?;
        let target = RunTarget::new(&versions.log, &view.version.log);
        latest.map(|latest| latest.write(target, offsets.start, throttle)).transpose()
    })?;
    run.map_or_else(|| build_runs(versions, offsets, throttle), |run| Ok(vec![run]))
}

/// The latest entry of each key in `slice`, all of which `memtable` covers. `None` if those are
/// better made from the log, as when each comparison of keys would decompress a batch.
pub(super) fn latest_in_memtable(
    memtable: &Memtable,
    slice: LogSlice<'_>,
    mode: MergeMode,
    throttle: ThrottleFn<'_>,
) -> Result<Option<SortedEntries>> {
    let is_exact = mode == MergeMode::Exact;
    let copy = (!is_exact || !memtable.is_stale(slice)).then(|| memtable.copy(slice.end));
    let Some(copy) = copy.flatten() else { return Ok(None) };
    let mut is_latest = vec![true; copy.entries.len()];
    if !is_exact {
        copy.older
            .iter()
            .filter(|it| **it != NO_ENTRY)
            .for_each(|it| is_latest[*it as usize] = false);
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
    let entries = sorted(entries.len(), || entries.iter().copied(), throttle)?;
    Ok(Some(SortedEntries { entries, base, end: slice.end, rewrites: memtable.rewrites }))
}

/// Whether more than a few keys would each take a system call or a decompression to read.
fn is_slow_to_compare(copy: &MemtableCopy, slice: LogSlice<'_>) -> bool {
    let is_plain = slice.all_segments.first().is_some_and(|it| it.dir().env.reads == Reads::Plain);
    let is_slow = |(packed, older): &(&u128, &u32)| {
        **older != NO_ENTRY && (is_plain || KeyEntry::unpack(**packed, 0).hint.record().is_none())
    };
    copy.entries.iter().zip(&copy.older).filter(is_slow).count() > copy.entries.len() / 32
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
