//! Indexes the messages that no run may cover yet, because they lie behind an open transaction.
//!
//! A run has only each key's latest message, which that transaction may still change. A *spill* has
//! the form of a run, but lists every message as a memtable does, so it holds whatever is decided.
//! It serves lookups of single keys. For all else its offsets are a gap, until runs replace it.

use std::ops::Range;
use std::sync::Arc;

use super::build::{KeyUniqueness, latest_entries};
use super::run::{Run, RunTarget};
use super::super_version::{IndexView, SuperVersions, is_continued};
use super::version::{Part, Source};
use crate::error::Result;
use crate::log::Ends;
use crate::runtime::ThrottleFn;

/// Spills whatever is committed behind an open transaction, and in no part of the index.
pub(super) fn fill_gaps(versions: &SuperVersions, throttle: ThrottleFn<'_>) -> Result<()> {
    let log = &*versions.log;
    if !log.ends.has_transactions() {
        return Ok(());
    }
    versions.drop_parts(|part| part.spill().is_some_and(|spill| spill.is_damaged()))?;
    let view = versions.view(Ends::committed)?;
    let held = log.transactions().settled_end(&view.version.log, view.end)..view.end;
    let gaps = view.version.index.gaps(held.clone(), |_| true);
    let gaps: Vec<_> = gaps.map(|gap| gap.start.max(held.start)..gap.end).collect();
    drop(view);
    gaps.into_iter().try_for_each(|gap| spill(versions, gap, throttle))
}

/// Has spills cover `offsets`, which are committed. They take in the spills just before that are
/// no larger, so that there are only logarithmically many until each is as large as memory allows.
pub(super) fn spill(
    versions: &SuperVersions,
    Range { mut start, end }: Range<u64>,
    throttle: ThrottleFn<'_>,
) -> Result<()> {
    let most = versions.log.env().tuning.max_merged_spill_offsets;
    for Part { offsets, .. } in
        versions.current().index.parts().iter().rev().filter(|part| part.spill().is_some())
    {
        let is_small = offsets.end - offsets.start <= end - start;
        if offsets.end == start && is_small && end - offsets.start <= most {
            start = offsets.start;
        }
    }
    while start < end {
        let (began, run) = versions.with_log_only(|view| {
            write(versions, view, start..end, throttle).map(|run| (view.version.log.clone(), run))
        })?;
        let Some(run) = run else { break };
        tracing::trace!("the index is spilled behind an open transaction");
        let built = run.header.offsets.clone();
        versions.change(|next| {
            let offsets = built.start.max(next.index.runs_end())..built.end;
            if is_continued(&began, &next.log) && !offsets.is_empty() {
                next.index.cover(&[Part { offsets, source: Source::Spill(run) }]);
            }
        })?;
        start = built.end;
    }
    Ok(())
}

/// Lists as many of `offsets` as memory allows. `None` if the log has lost them.
fn write(
    versions: &SuperVersions,
    view: &IndexView,
    offsets: Range<u64>,
    throttle: ThrottleFn<'_>,
) -> Result<Option<Arc<Run>>> {
    let slice = view.slice().stored().within(offsets.clone());
    if slice.start >= slice.end {
        return Ok(None);
    }
    // Under another owner, no open takes a file that a crash has left for a run.
    let target = RunTarget::new(&versions.log, &view.version.log);
    let target = RunTarget { queue_id: !target.queue_id, ..target };
    let all = latest_entries(slice, KeyUniqueness::Distinct, throttle)?;
    all.write(target, offsets.start, throttle)?.finish(0).map(Some)
}
