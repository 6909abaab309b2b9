//! Finds the live messages from the key index: exactly for a scan, or roughly to estimate garbage.
//!
//! Each function takes several logs, oldest first, such as a queue's ancestors and then the queue.
//! A message in a later log supersedes one in an earlier log.

use super::build::{KeyUniqueness, latest_entries};
use super::flush::bytes_in;
use super::lookup::tuning;
use super::memtable_cursor::MemtableCursor;
use super::merge::{MergeInput, MergeMode, RunMerge};
use super::version::Source;
use super::{IndexedLog, LiveSet, Run};
use crate::error::Result;
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;

/// The inputs of a merge: the logs' runs and memtables, and lists that are made from the log for
/// what those do not cover. `None` if the lists do not fit in memory.
pub(super) fn inputs<'a>(
    logs: &'a [IndexedLog<'a>],
    mode: MergeMode,
    throttle: ThrottleFn<'_>,
) -> Result<Option<Vec<MergeInput<'a>>>> {
    let (mut inputs, mut capacity) = (Vec::new(), tuning(logs).scan_unindexed_entries);
    for (number, log) in logs.iter().enumerate() {
        let mut covered = log.slice.start;
        for part in log.index.parts().iter().map(Some).chain([None]) {
            let offsets = part.map_or(u64::MAX..u64::MAX, |part| part.offsets.clone());
            let input = match part.map(|part| &part.source) {
                None => None,
                Some(Source::Spill(_)) => continue,
                Some(Source::Run(run)) if !log.can_use(run) => continue,
                Some(Source::Run(run)) if is_slow_to_compare(logs, log, run, mode) => continue,
                Some(Source::Run(run)) => Some(MergeInput::stored(number, run)),
                Some(Source::Memtable(memtable)) => {
                    let slice = log.slice.within(offsets.clone());
                    match MemtableCursor::new(memtable, slice, mode) {
                        Some(cursor) if cursor.expected() == 0 => None,
                        Some(cursor) => Some(MergeInput::memtable(number, cursor)),
                        None => continue,
                    }
                }
            };
            let mut gap = log.slice.within(covered..offsets.start);
            while gap.start < gap.end {
                let list = latest_entries(gap, KeyUniqueness::MayRepeat, throttle)?;
                let Some(left) = capacity.checked_sub(list.entries.len()) else { return Ok(None) };
                (capacity, gap) = (left, gap.starting_at(list.end));
                inputs.push(MergeInput::memory(number, list));
            }
            inputs.extend(input);
            covered = offsets.end;
        }
    }
    Ok(Some(inputs))
}

/// Whether compaction has moved so many of a run's messages that to read them all in order is faster
/// than to find those that must be compared, each in its batch.
fn is_slow_to_compare(
    logs: &[IndexedLog<'_>],
    log: &IndexedLog<'_>,
    run: &Run,
    mode: MergeMode,
) -> bool {
    let slice = log.slice.within(run.header.offsets.clone());
    let moved = slice.segments().iter().filter(|it| it.id.rewrite > run.header.rewrites);
    let moved =
        moved.map(|it| bytes_in(LogSlice { all_segments: std::slice::from_ref(it), ..slice }));
    let has_others = logs.len() > 1
        || log
            .index
            .parts()
            .iter()
            .any(|it| it.offsets.start < log.slice.end && it.offsets != run.header.offsets);
    mode == MergeMode::Exact && has_others && 4 * moved.sum::<u64>() > bytes_in(slice)
}

/// The number of each log's first segment, when all their segments are numbered in a row.
fn first_segments(logs: &[IndexedLog<'_>]) -> Vec<usize> {
    let next = |at: &mut usize, log: &IndexedLog<'_>| {
        Some(std::mem::replace(at, *at + log.slice.all_segments.len()))
    };
    logs.iter().scan(0, next).collect()
}

/// Retries `work` each time that it fails by finding a damaged run, which the next try avoids.
fn retry_past_damaged_runs<T>(
    logs: &[IndexedLog<'_>],
    mut work: impl FnMut() -> Result<T>,
) -> Result<T> {
    let damaged =
        || logs.iter().flat_map(|log| log.index.runs()).filter(|run| run.is_damaged()).count();
    loop {
        let before = damaged();
        match work() {
            Err(_) if damaged() > before => {}
            result => return result,
        }
    }
}

/// The number and the size of the live messages in one segment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LiveStats {
    pub messages: u64,
    pub bytes: u64,
}

/// For each segment of each log, estimates what is live below that log's offset in `below`. `None`
/// if the index is too far behind.
pub(crate) fn estimate_live(
    logs: &[IndexedLog<'_>],
    below: &[u64],
    throttle: ThrottleFn<'_>,
) -> Result<Option<Vec<Vec<LiveStats>>>> {
    retry_past_damaged_runs(logs, || {
        let Some(inputs) = inputs(logs, MergeMode::Estimate, throttle)? else { return Ok(None) };
        let starts = first_segments(logs);
        let zeros = |log: &IndexedLog<'_>| vec![LiveStats::default(); log.slice.all_segments.len()];
        let mut live: Vec<_> = logs.iter().map(zeros).collect();
        RunMerge::new(logs, inputs, MergeMode::Estimate).run(throttle, |candidate| {
            if candidate.entry.offset < below[candidate.log] {
                let live =
                    &mut live[candidate.log][candidate.at.segment as usize - starts[candidate.log]];
                live.messages += 1;
                live.bytes += u64::from(candidate.entry.size);
            }
            Ok(())
        })?;
        Ok(Some(live))
    })
}

/// The live sets of as many segments as fit in memory, from segment `first.1` of log `first.0` on,
/// through later logs too. `None` if the index is too far behind to give them.
pub(crate) fn live_sets(
    logs: &[IndexedLog<'_>],
    first: (usize, usize),
    throttle: ThrottleFn<'_>,
) -> Result<Option<Vec<LiveSet>>> {
    let (logs, skipped) = (&logs[first.0..], first.1);
    retry_past_damaged_runs(logs, || {
        let Some(inputs) = inputs(logs, MergeMode::Exact, throttle)? else {
            tracing::trace!("too much is unindexed for live sets");
            return Ok(None);
        };
        let (mut sets, mut capacity) = (empty_sets(logs, skipped), tuning(logs).scan_hints);
        RunMerge::new(logs, inputs, MergeMode::Exact).run(
            throttle,
            #[inline(always)]
            |candidate| {
                let index = (candidate.at.segment as usize).wrapping_sub(skipped);
                if let (Some(set), false) = (sets.get_mut(index), candidate.entry.tombstone) {
                    set.insert(
                        candidate.entry.offset,
                        candidate.entry.hint.record(),
                        &mut capacity,
                    );
                }
                Ok(())
            },
        )?;
        sets.iter_mut().for_each(LiveSet::finish);
        Ok(Some(sets))
    })
}

fn empty_sets(logs: &[IndexedLog<'_>], skipped: usize) -> Vec<LiveSet> {
    let (mut sets, mut memory) = (Vec::new(), 0);
    for segment in logs.iter().flat_map(|log| log.slice.all_segments).skip(skipped) {
        let summary = segment.summary();
        let (span, messages) = (summary.end - segment.base, summary.messages);
        memory += LiveSet::memory(span, messages);
        if memory > segment.dir().env.tuning.scan_live_set_bytes && !sets.is_empty() {
            tracing::trace!("live sets are made a few segments at a time");
            break;
        }
        sets.push(LiveSet::new(segment.base, span, messages));
    }
    sets
}
