//! When a queue's index runs are built, rebuilt and merged.

use std::ops::Range;
use std::sync::Arc;

use super::build::{KeyUniqueness, build_run};
use super::merge::merge_runs;
use super::{IndexView, KeyIndex, Run, RunTarget};
use crate::error::Result;
use crate::format::key_run::{MAX_ENTRIES, MAX_SPAN};
use crate::log::{Ends, Log};
use crate::runtime::ThrottleFn;
use crate::segment::LogSlice;
use crate::sync::MutexGuard;

/// Why the index is being updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexWork {
    /// In the background while appends go on. It builds only after a roll, or when far behind.
    Routine,
    /// In the background, because the queue is idle.
    Idle,
    /// After a compaction that the host asked for. It leaves one run.
    AfterCompaction,
    /// At a close. It builds only what is missing.
    Closing,
    /// On a lookup's own thread. It builds only what is missing, and seldom merges.
    Lookup,
}

impl IndexWork {
    /// Whether it also merges runs, and rebuilds those that are stale.
    fn optimizes(self) -> bool {
        !matches!(self, Self::Closing | Self::Lookup)
    }
}

/// Holds the lock on a queue's runs, and changes them.
pub(crate) struct IndexUpdater<'a> {
    index: &'a KeyIndex,
    log: &'a Log,
    in_long_burst: MutexGuard<'a, bool>,
}

type Runs = Vec<Arc<Run>>;

impl<'a> IndexUpdater<'a> {
    pub(super) fn new(index: &'a KeyIndex, in_long_burst: MutexGuard<'a, bool>) -> Self {
        Self { index, log: index.log(), in_long_burst }
    }

    /// Drops runs below the log's start, rebuilds stale ones, covers what is new, and merges.
    pub(super) fn update(&mut self, work: IndexWork, throttle: ThrottleFn<'_>) -> Result<()> {
        let (versions, tuning) = (&self.index.versions, &self.log.env().tuning);
        let view = versions.view(Ends::stable)?;
        let (log, mut runs) = (&view.version.log, view.version.index.runs.clone());
        runs.retain(|run| {
            run.header.offsets.end > log.watermarks.log_start && !log.segments.is_empty()
        });
        versions.set_runs(&runs)?;
        if !self.log.config().cleanup_policy.compacts() && !self.index.is_looked_up() {
            return Ok(());
        }
        self.rebuild_stale(&mut runs, &view, work, throttle)?;

        // A burst of appends that nobody looks up keeps the processor to itself, up to a point.
        // From there on the index keeps up with it, but puts off merging.
        let view = IndexView { version: versions.current(), ..view };
        let in_burst = work == IndexWork::Routine
            && !self.index.is_looked_up()
            && self.log.lock_appender().is_fast();
        let unindexed = Unindexed::of(&view);
        if in_burst && !*self.in_long_burst && unindexed.bytes < tuning.max_burst_bytes {
            return Ok(());
        }
        *self.in_long_burst = in_burst;
        let defers_merging = in_burst || work == IndexWork::Lookup;
        let max_runs = if defers_merging { tuning.max_runs_in_burst } else { tuning.max_runs };
        let is_due = unindexed.bytes
            >= tuning.min_run_bytes.min(self.log.config().segment_bytes / 4)
            && (work != IndexWork::Routine
                || unindexed.has_sealed
                || unindexed.messages >= tuning.memtable_messages / 2);
        while is_due && runs.last().is_none_or(|last| last.header.offsets.end < view.end) {
            self.add_run(&mut runs, 0..view.end, throttle)?;
            if runs.len() > max_runs {
                self.merge_and_keep_up(&mut runs, tuning.run_fan_out, throttle)?;
            }
            versions.set_runs(&runs)?;
        }
        if !in_burst && work.optimizes() {
            self.merge_and_keep_up(&mut runs, self.fan_out(work), throttle)?;
        }
        versions.set_runs(&runs)
    }

    fn fan_out(&self, work: IndexWork) -> u64 {
        let usual = self.log.env().tuning.run_fan_out;
        if work == IndexWork::AfterCompaction { MAX_ENTRIES } else { usual }
    }

    /// Rebuilds the first range of stale runs, or after a compaction all of them.
    fn rebuild_stale(
        &self,
        runs: &mut Runs,
        view: &IndexView,
        work: IndexWork,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        let (versions, tuning) = (&self.index.versions, &self.log.env().tuning);
        while let Some(stale) = first_stale_range(&versions.view(Ends::stable)?, runs, work)? {
            let (from, mut to) =
                (runs[stale.start].header.offsets.start, runs[stale.end - 1].header.offsets.end);
            if stale.end == runs.len() && work == IndexWork::AfterCompaction {
                to = to.max(view.end);
            }
            let entries = runs[stale.clone()].iter().map(|run| run.header.entries).sum();
            let entries = view.slice().within(from..to).count().unwrap_or(entries).min(entries);
            if work.optimizes() && Run::check_space(&self.log.dir, entries).is_err() {
                // With no room for both, the old runs go first.
                runs.truncate(stale.start);
                return versions.set_runs(runs);
            }
            let mut rebuilt = Runs::new();
            while rebuilt.last().is_none_or(|last| last.header.offsets.end < to) {
                self.add_run(&mut rebuilt, from..to, throttle)?;
                if rebuilt.len() > tuning.max_runs {
                    self.merge(&mut rebuilt, tuning.run_fan_out, |_, bytes| throttle(bytes))?;
                }
            }
            if work.optimizes() {
                self.merge(&mut rebuilt, self.fan_out(work), |_, bytes| throttle(bytes))?;
            }
            runs.splice(stale, rebuilt);
            versions.set_runs(runs)?;
            if work != IndexWork::AfterCompaction {
                break;
            }
        }
        Ok(())
    }

    /// Gives back the space of runs whose messages are largely gone.
    pub(crate) fn drop_outdated_runs(&self) -> Result<()> {
        let view = self.index.versions.view(Ends::stable)?;
        let runs = &view.version.index.runs;
        for (index, run) in runs.iter().enumerate() {
            let left = view.slice().within(run.header.offsets.clone()).count()?;
            if run.header.entries > left + left / 4 {
                return self.index.versions.set_runs(&runs[..index]);
            }
        }
        Ok(())
    }

    pub(crate) fn drop_all_runs(&self) -> Result<()> {
        self.index.versions.set_runs(&[])
    }

    /// Removes the files of runs that are not in force.
    pub(crate) fn remove_unused_runs(&self) -> Result<()> {
        let version = self.index.versions.current();
        let is_unused = |name: &&String| {
            Run::is_file_name(name) && version.index.runs.iter().all(|run| run.file.name != **name)
        };
        let names = self.log.dir.list()?;
        names.iter().filter(is_unused).try_for_each(|it| self.log.obsolete.remove_unused(it))
    }

    /// Builds one run after `runs`, which are on their way to covering `offsets`.
    fn add_run(
        &self,
        runs: &mut Runs,
        offsets: Range<u64>,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        let from = runs.last().map_or(offsets.start, |last| last.header.offsets.end);
        runs.push(self.index.versions.with_view(Ends::stable, |view| {
            let mut slice = view.slice().within(from..offsets.end);
            slice.start = slice.start.min(slice.end);
            // Reading the log would be in vain with hardly any room.
            let few_entries = (slice.end - slice.start).min(self.log.env().space.step() >> 8);
            Run::check_space(&self.log.dir, few_entries)?;
            let is_compacted = slice.end <= view.version.log.watermarks.fully_compacted_to;
            let keys =
                if is_compacted { KeyUniqueness::Distinct } else { KeyUniqueness::MayRepeat };
            build_run(self.target(view), from, slice, keys, throttle)
        })?);
        Ok(())
    }

    /// Merges the newest runs. That can take seconds, in which lookups would have ever more of the
    /// log to scan, so it pauses to build runs of what has been appended meanwhile.
    fn merge_and_keep_up(
        &self,
        runs: &mut Runs,
        fan_out: u64,
        throttle: ThrottleFn<'_>,
    ) -> Result<()> {
        let tuning = &self.log.env().tuning;
        self.merge(runs, fan_out, |runs, bytes| {
            throttle(bytes)?;
            let (covered, end) =
                (runs.last().map_or(0, |it| it.header.offsets.end), self.log.ends.stable());
            let is_behind = end >= covered + tuning.merge_yield_offsets;
            if is_behind && runs.len() < tuning.max_runs_in_burst && self.index.is_looked_up() {
                tracing::trace!("a merge of runs pauses for a new run");
                self.add_run(runs, 0..end, throttle)?;
                self.index.versions.set_runs(runs)?;
            }
            Ok(())
        })
    }

    /// Merges the newest runs into one, if that is due. `pause` may add more runs after them.
    fn merge(
        &self,
        runs: &mut Runs,
        fan_out: u64,
        mut pause: impl FnMut(&mut Runs, u64) -> Result<()>,
    ) -> Result<()> {
        let range = first_to_merge(runs, fan_out)..runs.len();
        let inputs = runs[range.clone()].to_vec();
        let entries = inputs.iter().map(|run| run.header.entries).sum();
        if inputs.len() > 1 && Run::check_space(&self.log.dir, entries).is_ok() {
            let merged = self.index.versions.with_view(Ends::stable, |view| {
                merge_runs(self.target(view), view.indexed(), &inputs, &mut |it| pause(runs, it))
            });
            match merged {
                Ok(merged) => _ = runs.splice(range, [merged]),
                // The merge has found a run to be damaged, and the next update rebuilds it.
                Err(_) if runs.iter().any(|run| run.is_damaged()) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn target(&self, view: &IndexView) -> RunTarget<'a> {
        let Log { dir, queue_id, .. } = self.log;
        RunTarget { dir, queue_id: *queue_id, rewrites: view.version.log.manifest.rewrites }
    }
}

/// An estimate of what no run covers.
#[derive(Default)]
pub(super) struct Unindexed {
    pub messages: u64,
    pub bytes: u64,
    /// Whether it reaches back into a sealed segment.
    has_sealed: bool,
}

impl Unindexed {
    pub(super) fn of(view: &IndexView) -> Self {
        let rest = view.slice().starting_at(view.version.index.end());
        let has_sealed = rest.segments().first().is_some_and(|first| first.is_sealed());
        let mut total = Self { has_sealed, ..Self::default() };
        for segment in rest.segments() {
            let summary = segment.summary();
            let offsets = summary.end.min(rest.end).saturating_sub(segment.base.max(rest.start));
            let share = offsets as f64 / (summary.end - segment.base).max(1) as f64;
            total.messages += (summary.messages as f64 * share) as u64;
            total.bytes += (summary.record_bytes as f64 * share) as u64;
        }
        total
    }
}

fn first_stale_range(
    view: &IndexView,
    runs: &Runs,
    work: IndexWork,
) -> Result<Option<Range<usize>>> {
    let mut range = None;
    for (index, run) in runs.iter().enumerate() {
        if is_stale(view, run, work)? {
            range.get_or_insert(index..index).end = index + 1;
        } else if range.is_some() {
            break;
        }
    }
    Ok(range)
}

/// A run is rebuilt only once a quarter of its entries have moved or gone, which keeps the cost in
/// proportion to the compaction that made it stale.
fn is_stale(view: &IndexView, run: &Run, work: IndexWork) -> Result<bool> {
    let (header, log) = (&run.header, &view.version.log);
    let is_untouched = header.rewrites == log.manifest.rewrites
        && header.base >= log.watermarks.log_start
        && header.stale_hints == 0;
    if run.is_damaged() || is_untouched || !work.optimizes() {
        return Ok(run.is_damaged());
    }
    let (slice, mut moved) = (view.slice().within(header.offsets.clone()), header.stale_hints);
    for segment in slice.segments().iter().filter(|segment| segment.id.rewrite > header.rewrites) {
        moved += LogSlice { all_segments: std::slice::from_ref(segment), ..slice }.count()?;
    }
    let gone = header.entries.saturating_sub(slice.count()?);
    Ok((moved + gone) * if work == IndexWork::AfterCompaction { 16 } else { 4 } > header.entries)
}

/// The first of the newest runs that should become one. A run joins all newer ones once it is at
/// most `fan_out` times their size.
fn first_to_merge(runs: &[Arc<Run>], fan_out: u64) -> usize {
    let (mut first, mut entries) = (runs.len(), 0);
    for run in runs.iter().rev() {
        let is_small = first == runs.len() || run.header.entries <= fan_out * entries + 1024;
        let span = runs[runs.len() - 1].header.offsets.end - run.header.base;
        entries += run.header.entries;
        if !is_small || span > MAX_SPAN || entries > MAX_ENTRIES || run.is_damaged() {
            break;
        }
        first -= 1;
    }
    first
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::config::Tuning;
    use crate::sim::{SimClock, SimDisk};
    use crate::{NewMessage, Store, TopicConfig};

    #[test]
    fn messages_that_come_during_a_merge_get_their_runs_meanwhile() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let tuning =
            Tuning { run_build_memory_bytes: 64 << 10, merge_yield_offsets: 16, ..Tuning::SMALL };
        let options = Store::options().tuning(tuning).disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let queue = store.create_topic("t", TopicConfig::default()).unwrap().queue(0).unwrap();
        let (index, keys) =
            (&queue.inner.index, (0..2000u32).map(u32::to_le_bytes).collect::<Vec<_>>());
        let put = |keys: &[[u8; 4]]| {
            let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "value")).collect();
            queue.append_batch(&messages).unwrap();
        };
        assert!(queue.get("absent").unwrap().is_none());
        put(&keys);
        index.update(IndexWork::Idle, &mut |_| Ok(())).unwrap();
        put(&keys);
        index.update(IndexWork::Lookup, &mut |_| Ok(())).unwrap();
        assert_eq!(index.versions.current().index.runs.len(), 2);

        let mut later = keys.chunks(20).take(3);
        let throttle = &mut |_| {
            assert_eq!(index.versions.current().index.end(), queue.offsets().unwrap().synced);
            later.next().into_iter().for_each(put);
            Ok(())
        };
        index.update(IndexWork::Idle, throttle).unwrap();
        let runs = &index.versions.current().index.runs;
        let ends: Vec<_> = runs.iter().map(|run| run.header.offsets.end).collect();
        assert_eq!(ends, [4000, 4020, 4040, 4060]);
        for (number, key) in (0..).zip(&keys) {
            let latest = number + if number < 60 { 4000 } else { 2000 };
            assert_eq!(queue.get(key).unwrap().map(|message| message.offset()), Some(latest));
        }
    }
}
