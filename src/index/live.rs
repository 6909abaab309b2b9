//! Finds the live messages from the key index: exactly for a scan, or roughly to estimate garbage.
//!
//! Each function takes several logs, oldest first, such as a queue's ancestors and then the queue.
//! A message in a later log supersedes one in an earlier log.

use super::build::{KeyUniqueness, latest_entries};
use super::lookup::tuning;
use super::merge::{MergeInput, MergeMode, RunMerge};
use super::{IndexedLog, LiveSet};
use crate::error::Result;
use crate::runtime::ThrottleFn;

/// The inputs of a merge: the logs' runs, and in-memory lists for the messages that those do not
/// cover. `None` if the lists do not fit in memory.
pub(super) fn inputs<'a>(
    logs: &'a [IndexedLog<'a>],
    throttle: ThrottleFn<'_>,
) -> Result<Option<Vec<MergeInput<'a>>>> {
    let (mut inputs, mut capacity) = (Vec::new(), tuning(logs).scan_unindexed_entries);
    for (number, log) in logs.iter().enumerate() {
        let mut rest = log.slice;
        for run in log.index.runs.iter().take_while(|run| log.can_use(run)) {
            inputs.push(MergeInput::stored(number, run));
            rest = rest.starting_at(run.header.offsets.end);
        }
        while rest.start < rest.end {
            let list = latest_entries(rest, KeyUniqueness::MayRepeat, throttle)?;
            let Some(left) = capacity.checked_sub(list.entries.len()) else { return Ok(None) };
            (capacity, rest) = (left, rest.starting_at(list.end));
            inputs.push(MergeInput::memory(number, list));
        }
    }
    Ok(Some(inputs))
}

/// Retries `work` each time that it fails by finding a damaged run, which the next try avoids.
fn retry_past_damaged_runs<T>(
    logs: &[IndexedLog<'_>],
    mut work: impl FnMut() -> Result<T>,
) -> Result<T> {
    let damaged =
        || logs.iter().flat_map(|log| &log.index.runs).filter(|run| run.is_damaged()).count();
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
        let Some(inputs) = inputs(logs, throttle)? else { return Ok(None) };
        let zeros = |log: &IndexedLog<'_>| vec![LiveStats::default(); log.slice.all_segments.len()];
        let mut live: Vec<_> = logs.iter().map(zeros).collect();
        RunMerge::new(logs, inputs, MergeMode::Estimate).run(throttle, |candidate| {
            if candidate.entry.offset < below[candidate.log] {
                let live = &mut live[candidate.log][candidate.segment];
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
    let starts: Vec<_> = logs
        .iter()
        .scan(0, |at, log| Some(std::mem::replace(at, *at + log.slice.all_segments.len())))
        .collect();
    retry_past_damaged_runs(logs, || {
        let Some(inputs) = inputs(logs, throttle)? else {
            tracing::trace!("too much is unindexed for live sets");
            return Ok(None);
        };
        let (mut sets, mut capacity) = (empty_sets(logs, skipped), tuning(logs).scan_hints);
        RunMerge::new(logs, inputs, MergeMode::Exact).run(
            throttle,
            #[inline(always)]
            |candidate| {
                let index = (starts[candidate.log] + candidate.segment).wrapping_sub(skipped);
                if let (Some(set), false) = (sets.get_mut(index), candidate.entry.tombstone) {
                    set.insert(candidate.entry.offset, candidate.entry.hint, &mut capacity);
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
