//! Keeping the key index fit for look-ups.

use std::ops::Range;
use std::sync::Arc;

use super::tail::Active;
use super::{Log, View};
use crate::disk::PageSize;
use crate::error::Result;
use crate::format::key_run::{MAX_ENTRIES, MAX_SPAN};
use crate::format::manifest::ManifestState;
use crate::index::{KeyUniqueness, Run, RunTarget, ThrottleFn, build_run, merge_runs};
use crate::sync::Ordering;

/// Fewer bytes than this are indexed in memory faster than a run is opened.
const WORTH_A_RUN: u64 = 32 << 10;
/// An idle queue that is looked up is synced unasked to get this much into a run.
const WORTH_A_SYNC: u64 = 4 << 20;
/// The most bytes of a burst that wait to be indexed.
const LONGEST_BURST: u64 = 1 << 30;
/// A run is merged with all newer ones once it is at most this many times their size.
const FAN_OUT: u64 = 3;
/// Work that puts merging off does so only up to this many runs.
const MOST_UNMERGED: usize = 8;
const MOST_UNMERGED_IN_A_BURST: usize = 128;

/// Why the index is being brought up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexWork {
    /// In the background while appends go on: only after a roll, or when far behind.
    Routine,
    /// Because the queue is idle.
    CatchUp,
    /// After a compaction that the host asked for.
    Renew,
    /// At close, where only what is missing is made.
    Closing,
    /// The same on a look-up's own thread, which merges only past the most runs of a burst.
    Brief,
}

impl IndexWork {
    /// Whether it also merges runs, and renews those that are out of date.
    fn tidies(self) -> bool {
        !matches!(self, Self::Closing | Self::Brief)
    }

    /// A compaction that the host asked for leaves one run.
    fn fan_out(self) -> u64 {
        if self == Self::Renew { MAX_ENTRIES } else { FAN_OUT }
    }
}

impl Log {
    /// Does a sync or some indexing of the compactor's. Look-ups meanwhile do without the index's
    /// catching up, which would wait for that.
    pub(crate) fn as_compactor<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        let _alone = self.compacting.write();
        work(self)
    }

    /// Rebuilds runs that have gone bad, covers what is new, and merges.
    pub(crate) fn update_index(&self, work: IndexWork, pace: ThrottleFn<'_>) -> Result<()> {
        let worth_a_sync = || self.view().is_ok_and(|view| unindexed(&view).1 >= WORTH_A_SYNC);
        if work == IndexWork::CatchUp && self.is_looked_up() && worth_a_sync() {
            self.sync()?;
        }
        let _turn = self.indexing.lock();
        self.index(work, pace)
    }

    /// The same, for whoever has the turn.
    pub(super) fn index(&self, work: IndexWork, pace: ThrottleFn<'_>) -> Result<()> {
        let wanted = self.config().cleanup_policy.compacts() || self.is_looked_up();
        let view = self.stable_view()?;
        let mut runs = view.version.keys.runs.clone();
        runs.retain(|run| {
            run.header.offsets.end > view.version.horizons.log_start
                && !view.version.segments.is_empty()
        });
        self.set_runs(&runs)?;
        if !wanted {
            return Ok(());
        }
        while let Some(stale) = stale_runs(&self.stable_view()?, &runs, work)? {
            let (from, mut to) =
                (runs[stale.start].header.offsets.start, runs[stale.end - 1].header.offsets.end);
            if stale.end == runs.len() && work == IndexWork::Renew {
                to = to.max(view.end);
            }
            let entries = runs[stale.clone()].iter().map(|run| run.header.entries).sum();
            let entries = view.extent().within(from..to).count().unwrap_or(entries).min(entries);
            if work.tidies() && Run::check_space(&self.dir, entries).is_err() {
                // With no room for both, the old runs go first.
                runs.truncate(stale.start);
                self.set_runs(&runs)?;
                break;
            }
            let mut fresh = Vec::new();
            while fresh.last().is_none_or(|last: &Arc<Run>| last.header.offsets.end < to) {
                self.extend(&mut fresh, from..to, pace)?;
                if fresh.len() > MOST_UNMERGED {
                    self.merge(&mut fresh, FAN_OUT, |_, bytes| pace(bytes))?;
                }
            }
            if work.tidies() {
                self.merge(&mut fresh, work.fan_out(), |_, bytes| pace(bytes))?;
            }
            runs.splice(stale, fresh);
            self.set_runs(&runs)?;
            if work != IndexWork::Renew {
                break;
            }
        }
        let view = View { version: self.current(), ..view };
        let burst = work == IndexWork::Routine && self.is_in_a_burst();
        let young = burst && !self.long_burst.load(Ordering::Relaxed);
        if young && unindexed(&view).1 < LONGEST_BURST {
            return Ok(());
        }
        self.long_burst.store(burst, Ordering::Relaxed);
        let most = if burst || work == IndexWork::Brief {
            MOST_UNMERGED_IN_A_BURST
        } else {
            MOST_UNMERGED
        };
        if is_due(&self.env().tuning, &view, work, self.config().segment_bytes) {
            while runs.last().is_none_or(|last| last.header.offsets.end < view.end) {
                self.extend(&mut runs, 0..view.end, pace)?;
                if runs.len() > most {
                    self.merge_keeping_up(&mut runs, FAN_OUT, pace)?;
                }
                self.set_runs(&runs)?;
            }
        }
        if !burst && work.tidies() {
            self.merge_keeping_up(&mut runs, work.fan_out(), pace)?;
        }
        self.set_runs(&runs)
    }

    /// Gives back the space of runs that are largely of messages which are gone.
    pub(crate) fn drop_outdated_runs(&self) -> Result<()> {
        let _turn = self.indexing.lock();
        let view = self.stable_view()?;
        let runs = &view.version.keys.runs;
        for (index, run) in runs.iter().enumerate() {
            let left = view.extent().within(run.header.offsets.clone()).count()?;
            if run.header.entries > left + left / 4 {
                return self.set_runs(&runs[..index]);
            }
        }
        Ok(())
    }

    pub(crate) fn is_looked_up(&self) -> bool {
        self.looked_up.load(Ordering::Relaxed)
    }

    /// A burst of appends that nobody looks up keeps the processor to itself, up to a point. From
    /// there on the index keeps up with it, but puts off merging.
    fn is_in_a_burst(&self) -> bool {
        let fast = |active: &Active| active.pages == PageSize::Huge;
        !self.is_looked_up() && self.writer.lock().active.as_ref().is_some_and(fast)
    }

    /// Whether so much is unindexed that the index is no cheaper a measure of garbage than a survey.
    pub(crate) fn is_mostly_unindexed(&self) -> bool {
        self.view().is_ok_and(|view| {
            let all: u64 =
                view.version.segments.iter().map(|segment| segment.summary().messages).sum();
            unindexed(&view).0 > self.env().tuning.memtable_messages.max(all / 2)
        })
    }

    /// Adds one run after `runs`, which are on their way to covering `offsets`.
    fn extend(
        &self,
        runs: &mut Vec<Arc<Run>>,
        offsets: Range<u64>,
        pace: ThrottleFn<'_>,
    ) -> Result<()> {
        let from = runs.last().map_or(offsets.start, |last| last.header.offsets.end);
        runs.push(self.with_view(Self::stable_view, |view| {
            let mut extent = view.extent().within(from..offsets.end);
            extent.start = extent.start.min(extent.end);
            // Reading the log would be in vain with hardly any room.
            Run::check_space(
                &self.dir,
                (extent.end - extent.start).min(self.env().space.step() >> 8),
            )?;
            let erased = extent.end <= view.version.horizons.fully_compacted_to;
            let keys = if erased { KeyUniqueness::Distinct } else { KeyUniqueness::MayRepeat };
            build_run(self.run_target(view.version.rewrites), from, extent, keys, pace)
        })?);
        Ok(())
    }

    /// Merges the newest of the queue's runs. That can take seconds, in which look-ups would have
    /// ever more of the log to read, so new messages get their runs meanwhile.
    fn merge_keeping_up(
        &self,
        runs: &mut Vec<Arc<Run>>,
        fan_out: u64,
        pace: ThrottleFn<'_>,
    ) -> Result<()> {
        self.merge(runs, fan_out, |runs, bytes| {
            pace(bytes)?;
            let covered = runs.last().map_or(0, |last| last.header.offsets.end);
            let end = self.synced().min(self.committed());
            let has_room = runs.len() < MOST_UNMERGED_IN_A_BURST;
            if end >= covered + self.env().tuning.merge_yield_offsets
                && has_room
                && self.is_looked_up()
            {
                self.extend(runs, 0..end, pace)?;
                self.set_runs(runs)?;
            }
            Ok(())
        })
    }

    /// Makes one of the newest runs, if that is due. `pace` may add more after them.
    fn merge(
        &self,
        runs: &mut Vec<Arc<Run>>,
        fan_out: u64,
        mut pace: impl FnMut(&mut Vec<Arc<Run>>, u64) -> Result<()>,
    ) -> Result<()> {
        let places = first_to_merge(runs, fan_out)..runs.len();
        let entries = runs[places.clone()].iter().map(|run| run.header.entries).sum();
        if places.len() > 1 && Run::check_space(&self.dir, entries).is_ok() {
            let inputs = runs[places.clone()].to_vec();
            let merged = self.with_view(Self::stable_view, |view| {
                let target = self.run_target(view.version.rewrites);
                merge_runs(target, view.keyed(), &inputs, &mut |bytes| pace(runs, bytes))
            });
            match merged {
                Ok(merged) => _ = runs.splice(places, [merged]),
                // The merge has found a run to be damaged, and the next update rebuilds it.
                Err(_) if runs.iter().any(|run| run.is_damaged()) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn run_target(&self, rewrites: u64) -> RunTarget<'_> {
        RunTarget { dir: &self.dir, queue_id: self.identity, rewrites }
    }

    /// Publishes a list of runs, and retires those that it leaves out.
    pub(super) fn set_runs(&self, runs: &[Arc<Run>]) -> Result<()> {
        let among =
            |list: &[Arc<Run>], run: &Arc<Run>| list.iter().any(|other| Arc::ptr_eq(other, run));
        let before = self.current().keys.runs.clone();
        if before.len() == runs.len() && runs.iter().all(|run| among(&before, run)) {
            return Ok(());
        }
        runs.iter().for_each(|run| run.mark_listed());
        let mut retired = self.retired.lock();
        self.publish(|version| {
            version.keys.set_runs(runs.to_vec());
            version.removals += u64::from(before.iter().any(|run| !among(runs, run)));
        });
        before
            .iter()
            .filter(|run| !among(runs, run))
            .for_each(|run| retired.add_index(run.file.clone()));
        drop(retired);
        self.sweep_runs()
    }

    /// The stored runs that cover the queue from its start without a break and stay below `end`,
    /// and the names of all others.
    pub(super) fn open_runs(
        &self,
        names: &[String],
        facts: &ManifestState,
        end: u64,
    ) -> (Vec<Arc<Run>>, Vec<String>) {
        let names: Vec<_> = names.iter().filter(|name| Run::is_file_name(name)).collect();
        let opened =
            names.iter().filter_map(|name| Run::open(self.run_target(facts.rewrites), name));
        // Another process may remove a run at any time.
        let lasts = |run: &Run| {
            let len = run.header.file_len();
            !self.env().read_only || run.file.hold(len, len).is_ok()
        };
        let runs_from = facts.replica.map_or(0, |replica| replica.min_run_rewrites);
        let all: Vec<_> = opened
            .filter(|run| run.header.rewrites >= runs_from)
            .filter(|run| run.header.offsets.end <= end && lasts(run))
            .map(Arc::new)
            .collect();
        let (mut runs, mut at) = (Vec::<Arc<Run>>::new(), facts.watermarks.log_start);
        loop {
            let follows = |run: &&Arc<Run>| {
                let offsets = &run.header.offsets;
                offsets.contains(&at) && (runs.is_empty() || offsets.start == at)
            };
            let best = all
                .iter()
                .filter(follows)
                .max_by_key(|run| (run.header.offsets.end, run.header.rewrites));
            let Some(best) = best.cloned() else { break };
            at = best.header.offsets.end;
            runs.push(best);
        }
        let unused = |name: &&String| {
            runs.iter().all(|run| run.file.name != **name) && !self.retired.lock().holds(name)
        };
        let unused = names.into_iter().filter(unused).cloned().collect();
        (runs, unused)
    }
}

/// About how many messages and bytes no run covers, and whether they reach into a sealed segment.
pub(super) fn unindexed(view: &View) -> (u64, u64, bool) {
    let rest = view.extent().starting_at(view.version.keys.end());
    let (mut messages, mut bytes) = (0, 0);
    for segment in rest.segments() {
        let summary = segment.summary();
        let covered = summary.end.min(rest.end).saturating_sub(segment.base.max(rest.start));
        let share = covered as f64 / (summary.end - segment.base).max(1) as f64;
        messages += (summary.messages as f64 * share) as u64;
        bytes += (summary.record_bytes as f64 * share) as u64;
    }
    (messages, bytes, rest.segments().first().is_some_and(|first| first.is_sealed()))
}

fn is_due(
    tuning: &crate::config::Tuning,
    view: &View,
    work: IndexWork,
    segment_bytes: u64,
) -> bool {
    let (messages, bytes, rolled) = unindexed(view);
    bytes >= WORTH_A_RUN.min(segment_bytes / 4)
        && (work != IndexWork::Routine || rolled || messages >= tuning.memtable_messages / 2)
}

/// The first stretch of runs that are worth rebuilding. Rebuilding a run only once a share of it
/// is out of date keeps the cost in proportion to the compaction that made it so.
fn stale_runs(view: &View, runs: &[Arc<Run>], work: IndexWork) -> Result<Option<Range<usize>>> {
    let mut stretch = None;
    for (index, run) in runs.iter().enumerate() {
        if is_stale(view, run, work)? {
            stretch.get_or_insert(index..index).end = index + 1;
        } else if stretch.is_some() {
            break;
        }
    }
    Ok(stretch)
}

fn is_stale(view: &View, run: &Run, work: IndexWork) -> Result<bool> {
    let header = &run.header;
    let untouched = header.rewrites == view.version.rewrites
        && header.base >= view.version.horizons.log_start
        && header.stale_hints == 0;
    if run.is_damaged() || untouched || !work.tidies() {
        return Ok(run.is_damaged());
    }
    let extent = view.extent().within(header.offsets.clone());
    let mut moved = header.stale_hints;
    for segment in extent.segments().iter().filter(|segment| segment.id.rewrite > header.rewrites) {
        moved += crate::segment::LogSlice { all_segments: std::slice::from_ref(segment), ..extent }
            .count()?;
    }
    let gone = header.entries.saturating_sub(extent.count()?);
    Ok((moved + gone) * if work == IndexWork::Renew { 16 } else { 4 } > header.entries)
}

/// The first of the newest runs that should become one.
fn first_to_merge(runs: &[Arc<Run>], fan_out: u64) -> usize {
    let (mut first, mut entries) = (runs.len(), 0);
    for run in runs.iter().rev() {
        let small = first == runs.len() || run.header.entries <= fan_out * entries + 1024;
        let span = runs[runs.len() - 1].header.offsets.end - run.header.base;
        entries += run.header.entries;
        if !small || span > MAX_SPAN || entries > MAX_ENTRIES || run.is_damaged() {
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
    use crate::sim::{SimClock, SimDisk};
    use crate::{NewMessage, Store, TopicConfig};

    #[test]
    fn messages_that_come_during_a_merge_get_their_runs_meanwhile() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let options = Store::options().small_tuning().disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let queue = store.create_topic("t", TopicConfig::default()).unwrap().queue(0).unwrap();
        let (log, keys) = (queue.log(), (0..2000u32).map(u32::to_le_bytes).collect::<Vec<_>>());
        let put = |keys: &[[u8; 4]]| {
            let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "value")).collect();
            queue.append_batch(&messages).unwrap();
        };
        assert!(queue.get("absent").unwrap().is_none());
        put(&keys);
        log.update_index(IndexWork::CatchUp, &mut |_| Ok(())).unwrap();
        put(&keys);
        log.update_index(IndexWork::Brief, &mut |_| Ok(())).unwrap();
        assert_eq!(log.current().keys.runs.len(), 2);

        let mut later = keys.chunks(20).take(3);
        let pace = &mut |_| {
            assert_eq!(log.current().keys.end(), log.synced());
            later.next().into_iter().for_each(put);
            Ok(())
        };
        log.update_index(IndexWork::CatchUp, pace).unwrap();
        let runs = &log.current().keys.runs;
        let ends: Vec<_> = runs.iter().map(|run| run.header.offsets.end).collect();
        assert_eq!(ends, [4000, 4020, 4040, 4060]);
        for (number, key) in (0..).zip(&keys) {
            let latest = number + if number < 60 { 4000 } else { 2000 };
            assert_eq!(queue.get(key).unwrap().map(|message| message.offset()), Some(latest));
        }
    }
}
