//! Starting memtables, and turning them into runs.

use std::ops::Range;
use std::sync::Arc;

use super::build::build_runs;
use super::memtable::Memtable;
use super::memtable_cursor::MemtableCursor;
use super::merge::MergeMode;
use super::ordered::erasure::OrderedPlan;
use super::ordered::write::write_parts;
use super::ordered::{self, SortedKeys};
use super::run::{Run, RunTarget, RunWriter};
use super::super_version::{IndexView, SuperVersions, is_continued};
use super::version::{Part, Source};
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::log::Ends;
use crate::segment::{LogSlice, Segment};

/// About how many bytes a slice has. It reads nothing.
pub(super) fn bytes_in(slice: LogSlice<'_>) -> u64 {
    let part = |segment: &Arc<Segment>| {
        let summary = segment.summary();
        let offsets = summary.end.min(slice.end).saturating_sub(segment.base.max(slice.start));
        (summary.len as f64 * offsets as f64 / (summary.end - segment.base).max(1) as f64) as u64
    };
    slice.segments().iter().map(part).sum()
}

/// Makes a new memtable the active one, with all messages from offset `from` on. If those do not
/// fit the budget or cannot be read, it starts at the log's end instead.
pub(super) fn start_memtable(versions: &SuperVersions, from: u64) -> Result<()> {
    reload_memtables(versions, from).or_else(|_| start_empty(versions))
}

/// Replaces the memtables from offset `from` on by one that is read from the log afresh.
pub(super) fn reload_memtables(versions: &SuperVersions, from: u64) -> Result<()> {
    let view = versions.view(Ends::written)?;
    let (memtable, slice) =
        (new_memtable(versions, &view), view.slice().stored().starting_at(from));
    memtable.check_room(bytes_in(slice))?;
    memtable.load(slice)?;
    activate(versions, &view, memtable, Some(from))
}

/// Makes an empty memtable the active one, and drops all others.
pub(super) fn drop_memtables(versions: &SuperVersions) -> Result<()> {
    tracing::trace!("memtables are dropped unflushed");
    start_empty(versions)?;
    versions.drop_parts(|part| part.memtable().is_some())
}

/// Leaves the superseded messages out of a memtable that is not worth a file, if that frees much of
/// its memory. It says whether it did.
pub(super) fn shrink_memtable(versions: &SuperVersions) -> Result<bool> {
    let (log, view) = (&*versions.log, versions.view(Ends::committed)?);
    let mut parts = view.version.index.parts().iter().filter(|part| part.memtable().is_some());
    let active = parts.next().filter(|part| part.is_active());
    let Some((from, Some(old))) = active.map(|it| (it.offsets.start, it.memtable())) else {
        return Ok(false);
    };
    let slice = view.coverable(log).starting_at(from);
    if slice.start >= slice.end
        || !old.is_small_and_repetitive()
        || old.has_purged(&view.version.log, from)
    {
        return Ok(false);
    }
    let cursor = MemtableCursor::new(old, slice, MergeMode::Exact);
    let Some(mut cursor) = cursor else { return Ok(false) };
    let mut latest = Vec::with_capacity(cursor.expected() as usize);
    while cursor.advance(&mut latest)? {}
    if 4 * latest.len() as u64 > 3 * old.len() {
        return Ok(false);
    }
    latest.sort_unstable_by_key(|packed| KeyEntry::unpack(*packed, 0).offset);
    let memtable = Arc::new(Memtable::new(&log.dir.env, &view.version.log, None));
    let before = old.weight();
    memtable.fill(cursor.base, &latest, bytes_in(slice));
    activate(
        versions,
        &IndexView { end: slice.end, ..view.clone() },
        memtable.clone(),
        Some(from),
    )?;
    tracing::trace!("a memtable is shrunk");
    Ok(memtable.weight() < before)
}

fn new_memtable(versions: &SuperVersions, view: &IndexView) -> Arc<Memtable> {
    let sorted = ordered::wanted(&versions.log.config()).map(|_| SortedKeys::default());
    Arc::new(Memtable::new(&versions.log.dir.env, &view.version.log, sorted))
}

fn start_empty(versions: &SuperVersions) -> Result<()> {
    let view = versions.view(Ends::written)?;
    activate(versions, &view, new_memtable(versions, &view), None)
}

/// Has appends go to `memtable`, which has the messages of `view` from offset `from` on. Without a
/// `from` it is empty, and starts at the log's end.
fn activate(
    versions: &SuperVersions,
    view: &IndexView,
    memtable: Arc<Memtable>,
    from: Option<u64>,
) -> Result<()> {
    let (log, began) = (&*versions.log, &view.version.log);
    let mut appender = log.lock_appender();
    let now = log.written_view()?;
    // A commit may move the end at any time, and the next install then drops every memtable.
    if from.is_some() && is_continued(began, &now.version) {
        memtable.load(now.slice().stored().starting_at(view.end))?;
    }
    let (offsets, mut is_installed) = (from.unwrap_or(now.end)..u64::MAX, false);
    let part = Part { offsets, source: Source::Memtable(memtable.clone()) };
    let (_, gone) = versions.install(|next| {
        // After such a drop, one that starts past the runs would leave a gap.
        let follows = next.index.has_active() || from.is_none_or(|it| it <= next.index.runs_end());
        is_installed = is_continued(began, &next.log) && follows && next.index.cover(&[part]);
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
    let end = view.coverable(&versions.log).end;
    if view.version.index.parts().last().is_some_and(|last| last.offsets.start < end) {
        start_memtable(versions, end)?;
    }
    Ok(end)
}

/// Has runs cover what memtables cover below offset `end`.
pub(super) fn flush_below(versions: &SuperVersions, end: u64) -> Result<()> {
    for part in versions.current().index.parts().iter().filter(|part| !part.is_active()) {
        let offsets = part.offsets.start..part.offsets.end.min(end);
        if let Some(memtable) = part.memtable().filter(|_| !offsets.is_empty()) {
            versions.add_runs(write_runs(versions, memtable, offsets)?)?;
        }
    }
    Ok(())
}

fn write_runs(
    versions: &SuperVersions,
    memtable: &Arc<Memtable>,
    offsets: Range<u64>,
) -> Result<Vec<Arc<Run>>> {
    let throttle = &mut |_| {
        versions.log.env().throttle.maybe_yield();
        Ok(())
    };
    let run = versions.with_view(Ends::committed, |view| {
        let slice = view.slice().within(offsets.clone());
        let (target, mut block) = (RunTarget::new(&versions.log, &view.version.log), Vec::new());
        let cursor = MemtableCursor::new(memtable, slice, MergeMode::Exact);
        let has_keys = memtable.is_ordered || target.revisions.is_none();
        let is_usable = has_keys && !memtable.has_purged(&view.version.log, offsets.start);
        let Some(mut cursor) = cursor.filter(|_| is_usable) else { return Ok(None) };
        let mut writer =
            RunWriter::new(target, offsets.start..slice.end, cursor.base, cursor.expected())?;
        while cursor.advance(&mut block)? {
            throttle(0)?;
            block.drain(..).try_for_each(|packed| writer.push(packed))?;
        }
        if let Some(revisions) = target.revisions {
            let part =
                Part { offsets: offsets.clone(), source: Source::Memtable(memtable.clone()) };
            writer.add_ordered(
                OrderedPlan::new(target, view, revisions, slice.count()?),
                |trees| write_parts(trees, view, [part].into_iter(), revisions, throttle),
            )?;
        }
        writer.finish(0).map(Some)
    })?;
    run.map_or_else(|| build_runs(versions, offsets, throttle), |run| Ok(vec![run]))
}
