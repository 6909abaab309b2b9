//! When a queue's runs are rebuilt and merged.

use std::ops::Range;
use std::sync::Arc;

use super::build::build_run;
use super::merge::merge_runs;
use super::ordered::erasure::{messages_gone, time_until_erasure};
use super::run::{Run, RunTarget};
use super::super_version::{IndexView, SuperVersions};
use super::version::Part;
use super::{ordered, spill};
use crate::config::TopicConfig;
use crate::error::{ErrorKind, Result};
use crate::format::key_run::{MAX_ENTRIES, MAX_SPAN};
use crate::format::key_tree::Revisions;
use crate::log::{Ends, Log};
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;
use crate::sync::MutexGuard;

/// Why the index is being updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexWork {
    /// In the background while appends go on. It merges runs only once there are many.
    Routine,
    /// In the background, because the queue is idle.
    Idle,
    /// After a compaction that the host asked for. It leaves one run.
    AfterCompaction,
    /// At a close. It builds only what is missing, or must be erased.
    Closing,
}

/// Holds the lock under which a queue's runs are replaced. Flushes add new ones meanwhile.
pub(crate) struct IndexUpdater<'a> {
    versions: &'a SuperVersions,
    log: &'a Log,
    _lock: MutexGuard<'a, ()>,
}

type Runs = Vec<Arc<Run>>;

/// A run is rebuilt once its entries that have moved or gone are more than all divided by this,
/// which keeps the cost in proportion to the compaction that made it stale.
const STALE_DIVISOR: u64 = 4;
/// The same where runs are written anyway: for a merge, and after a compaction by the host.
const FINE_STALE_DIVISOR: u64 = 16;

enum Merged {
    Nothing,
    Newest,
    /// Comparing the key of an entry that has moved takes a read of its batch, so these offsets are
    /// sooner indexed from the log again.
    TooStale(Range<u64>),
}

impl<'a> IndexUpdater<'a> {
    pub(super) fn new(versions: &'a SuperVersions, _lock: MutexGuard<'a, ()>) -> Self {
        Self { versions, log: &versions.log, _lock }
    }

    /// Drops what lies below the log's start, fills gaps, rebuilds stale runs, and merges.
    pub(super) fn update(&self, work: IndexWork, throttle: ThrottleFn<'_>) -> Result<()> {
        let (versions, log) = (self.versions, self.log.current());
        let start = log.segments.first().map_or(log.end(), |_| log.watermarks.log_start);
        versions.drop_parts(|part| part.offsets.end <= start)?;
        // A close does not wait while all of a topic is read that may never be used as a table.
        if work == IndexWork::Closing && !self.log.config().cleanup_policy.compacts() {
            return Ok(());
        }
        // Compaction may keep making runs stale, so no offset is rebuilt twice in one update.
        let (mut done, mut damage) = (0, Ok(()));
        while let Some(offsets) = self.next_to_rebuild(done, work)? {
            done = offsets.end;
            damage = damage.and(defer_damage(self.rebuild(offsets, work, throttle))?);
        }
        if work != IndexWork::Closing {
            damage = damage.and(defer_damage(spill::fill_gaps(versions, throttle))?);
        }
        let is_crowded = versions.current().index.runs().count() > self.log.env().tuning.max_runs;
        damage.and(match work {
            IndexWork::Routine if is_crowded => self.merge_all(throttle),
            IndexWork::Routine | IndexWork::Closing => Ok(()),
            IndexWork::Idle | IndexWork::AfterCompaction => self.merge_synced(work, throttle),
        })
    }

    /// The first gap or range of stale runs from offset `from` on.
    fn next_to_rebuild(&self, from: u64, work: IndexWork) -> Result<Option<Range<u64>>> {
        self.versions.with_view(Ends::committed, |view| {
            let (index, slice) = (&view.version.index, view.coverable(self.log));
            let gap =
                index.gaps(slice.start.max(from)..slice.end, |it| it.spill().is_none()).next();
            let gap = gap.filter(|_| !slice.all_segments.is_empty());
            let (mut stale, end) =
                (None::<Range<u64>>, gap.as_ref().map_or(slice.end, |it| it.start));
            let is_within = |part: &&Part| from <= part.offsets.start && part.offsets.end <= end;
            for part in index.parts().iter().filter(is_within) {
                let is_stale = match part.run() {
                    Some(run) => is_stale(view, run, work, &self.log.config())?,
                    // One read of the log is cheaper than a flush and then a merge.
                    None => work == IndexWork::AfterCompaction,
                };
                if is_stale {
                    stale.get_or_insert(part.offsets.clone()).end = part.offsets.end;
                } else if stale.is_some() {
                    break;
                }
            }
            Ok(stale.or(gap))
        })
    }

    /// Replaces whatever covers `offsets` by runs that are built from the log.
    fn rebuild(
        &self,
        offsets: Range<u64>,
        work: IndexWork,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        let (view, tuning) = (self.versions.view(Ends::committed)?, &self.log.env().tuning);
        let is_replaced = |run: &Arc<Run>| offsets.contains(&run.header.offsets.start);
        let replaced: Runs =
            view.version.index.runs().filter(|it| is_replaced(it)).cloned().collect();
        let wanted = ordered::wanted(&self.log.config());
        let weight =
            replaced.iter().max_by_key(|run| run.len()).map_or(1, |run| run.weight(wanted));
        let entries = replaced.iter().map(|run| run.len()).sum();
        let entries = view.slice().within(offsets.clone()).count().unwrap_or(entries).min(entries);
        drop(view);
        if let Err(no_room) = Run::check_space(&self.log.dir, entries * weight) {
            // Lookups do not lose their index for one in key order that may never fit.
            if wanted.is_some() && replaced.iter().all(|run| run.ordered.is_none()) {
                return Err(no_room);
            }
            // With no room for both, the old runs go first.
            self.versions.drop_parts(|part| part.run().is_some_and(is_replaced))?;
        }
        let (mut runs, mut from) = (Runs::new(), offsets.start);
        while from < offsets.end {
            runs.push(build_run(self.versions, from..offsets.end, throttle)?);
            from = runs[runs.len() - 1].header.offsets.end;
            if runs.len() > tuning.max_runs {
                self.merge_fresh(&mut runs, tuning.run_fan_out, throttle)?;
            }
            // In a gap, each run spares lookups some of their scan at once.
            if replaced.is_empty() {
                self.versions.add_runs(runs.clone())?;
            }
        }
        if work != IndexWork::Closing {
            self.merge_fresh(&mut runs, self.fan_out(work), throttle)?;
        }
        runs.iter().try_for_each(|run| run.sync_if_large())?;
        self.versions.add_runs(runs)
    }

    fn fan_out(&self, work: IndexWork) -> u64 {
        let usual = self.log.env().tuning.run_fan_out;
        if work == IndexWork::AfterCompaction { MAX_ENTRIES } else { usual }
    }

    /// Brings the runs below the number at which flushes stall, unless another update just has.
    /// Damage that prevents it is for the queue's job to report, and stops no flush.
    pub(super) fn reduce_runs(&self) -> Result<()> {
        if self.versions.current().index.runs().count() < self.log.env().tuning.stall_runs {
            return Ok(());
        }
        defer_damage(self.update(IndexWork::Routine, &mut |_| Ok(()))).map(drop)
    }

    /// Merges the newest runs, for which it syncs their messages if need be.
    fn merge_all(&self, throttle: ThrottleFn<'_>) -> Result<()> {
        if self.versions.current().index.runs_end() > self.log.ends.synced() {
            self.log.sync()?;
        }
        self.merge_synced(IndexWork::Routine, throttle)
    }

    /// Merges the newest runs whose messages are synced. A power cut voids the others, and would
    /// take along whatever they had been merged with. Damage in the log keeps out only the runs
    /// that it must.
    fn merge_synced(&self, work: IndexWork, throttle: ThrottleFn<'_>) -> Result<()> {
        let is_synced = |run: &&Arc<Run>| run.header.offsets.end <= self.log.ends.synced();
        let runs: Runs = self.versions.current().index.runs().filter(is_synced).cloned().collect();
        let mut damage = Ok(());
        while let Err(error) = defer_damage(self.merge_or_rebuild(runs.clone(), work, throttle))? {
            runs.get(first_to_merge(&runs, self.fan_out(work)))
                .inspect(|it| it.exclude_from_merges());
            damage = Err(error);
        }
        damage
    }

    fn merge_or_rebuild(
        &self,
        mut runs: Runs,
        work: IndexWork,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        match self.merge(&mut runs, self.fan_out(work), throttle)? {
            Merged::Nothing => Ok(()),
            Merged::TooStale(offsets) => {
                tracing::trace!("runs are rebuilt instead of merged");
                self.rebuild(offsets, work, throttle)
            }
            Merged::Newest => {
                let merged = runs.split_off(runs.len() - 1);
                merged[0].sync_if_large()?;
                self.versions.add_runs(merged)
            }
        }
    }

    /// [`Self::merge`], which leaves out as many of the oldest as make it too stale.
    fn merge_fresh(&self, runs: &mut Runs, fan_out: u64, throttle: ThrottleFn<'_>) -> Result<()> {
        let mut newest = runs.split_off(first_to_merge(runs, fan_out));
        while let Merged::TooStale(_) = self.merge(&mut newest, fan_out, throttle)? {
            runs.push(newest.remove(0));
        }
        runs.append(&mut newest);
        Ok(())
    }

    /// Merges the newest of `runs` into one if that is due.
    fn merge(&self, runs: &mut Runs, fan_out: u64, throttle: ThrottleFn<'_>) -> Result<Merged> {
        let first = first_to_merge(runs, fan_out);
        let inputs = &runs[first..];
        let entries = inputs.iter().map(|run| run.len()).sum();
        let size = inputs.iter().map(|run| run.len() * run.weight(run.revisions())).sum();
        if inputs.len() < 2 || Run::check_space(&self.log.dir, size).is_err() {
            return Ok(Merged::Nothing);
        }
        let merged = self.versions.with_log_only(|view| {
            let stale: u64 =
                inputs.iter().map(|run| stale_entries(view, run)).sum::<Result<_>>()?;
            let target = RunTarget::new(self.log, &view.version.log);
            let merge = || merge_runs(target, view, inputs, throttle);
            (stale * FINE_STALE_DIVISOR <= entries).then(merge).transpose()
        });
        match merged {
            Ok(Some(merged)) => _ = runs.splice(first.., [merged]),
            Ok(None) => {
                let end = inputs[inputs.len() - 1].header.offsets.end;
                return Ok(Merged::TooStale(inputs[0].header.offsets.start..end));
            }
            // The merge has found a run to be damaged, and the next update rebuilds it.
            Err(_) if runs.iter().any(|run| run.is_damaged()) => return Ok(Merged::Nothing),
            Err(error) => return Err(error),
        }
        Ok(Merged::Newest)
    }

    /// Gives back the space of runs whose messages are largely gone.
    pub(crate) fn drop_outdated_runs(&self) -> Result<()> {
        let view = self.versions.view(Ends::committed)?;
        for run in view.version.index.runs() {
            let left = view.slice().within(run.header.offsets.clone()).count()?;
            if run.len() > left + left / 4 {
                self.versions
                    .drop_parts(|part| part.run().is_some_and(|it| Arc::ptr_eq(it, run)))?;
            }
        }
        Ok(())
    }
}

/// Keeps damage in the log back as the inner result, so that other offsets are still indexed.
fn defer_damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
        result => Ok(result),
    }
}

fn is_stale(view: &IndexView, run: &Run, work: IndexWork, config: &TopicConfig) -> Result<bool> {
    let (wanted, erasure) = (ordered::wanted(config), time_until_erasure(view, run, config));
    // After a close, and after the host's compaction, no later update can be counted on.
    let is_last = matches!(work, IndexWork::Closing | IndexWork::AfterCompaction);
    if run.revisions() < wanted
        || (run.revisions() > wanted && work != IndexWork::Closing)
        || erasure.is_some_and(|left| is_last || left.is_zero())
    {
        return Ok(true);
    }
    let divisor = match work {
        IndexWork::Closing => return Ok(run.is_damaged()),
        IndexWork::AfterCompaction => FINE_STALE_DIVISOR,
        IndexWork::Routine | IndexWork::Idle => STALE_DIVISOR,
    };
    // One whose messages cannot be counted cannot be rebuilt either.
    let stale = || defer_damage(stale_entries(view, run)).map(|stale| stale.unwrap_or(0));
    let has_lost_history = run.revisions() == Some(Revisions::All)
        && messages_gone(view, run).is_ok_and(|gone| gone * divisor > run.len());
    Ok(run.is_damaged() || has_lost_history || stale()? * divisor > run.len())
}

/// About how many of a run's entries are of messages that have moved or gone.
fn stale_entries(view: &IndexView, run: &Run) -> Result<u64> {
    let (header, log) = (&run.header, &view.version.log);
    if header.rewrites == log.manifest.rewrites
        && header.base >= log.watermarks.log_start
        && header.stale_hints == 0
    {
        return Ok(0);
    }
    let (slice, mut moved) = (view.slice().within(header.offsets.clone()), header.stale_hints);
    for segment in slice.segments().iter().filter(|segment| segment.id.rewrite > header.rewrites) {
        moved += LogSlice { all_segments: std::slice::from_ref(segment), ..slice }.count()?;
    }
    Ok(moved + header.entries.saturating_sub(slice.count()?))
}

/// The first of the newest runs that should become one. A run joins all newer ones once it is at
/// most `fan_out` times their size.
fn first_to_merge(runs: &[Arc<Run>], fan_out: u64) -> usize {
    let (mut first, mut entries) = (runs.len(), 0);
    for run in runs.iter().rev() {
        let is_small = first == runs.len() || run.len() <= fan_out * entries + 1024;
        let span = runs[runs.len() - 1].header.offsets.end - run.header.base;
        entries += run.len();
        let is_adjacent =
            runs.get(first).is_none_or(|next| next.header.offsets.start == run.header.offsets.end);
        if !is_small || !is_adjacent || span > MAX_SPAN || entries > MAX_ENTRIES || !run.can_merge()
        {
            break;
        }
        first -= 1;
    }
    first
}
