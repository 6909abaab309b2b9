//! Looking keys up, and keeping the key index fit for it.

use std::ops::Range;
use std::sync::Arc;

use super::tail::Active;
use super::{Log, View};
use crate::disk::Pages;
use crate::error::Result;
use crate::format::key_run::{MAX_ENTRIES, MAX_SPAN};
use crate::format::manifest::Facts;
use crate::keys::{
    Filter, Found, Keys, MAX_UNINDEXED, Pace, Run, RunTarget, build_run, merge_runs,
};
use crate::sync::Ordering;

/// Fewer bytes than this are indexed in memory faster than a run is opened.
const WORTH_A_RUN: u64 = 32 << 10;
/// An idle queue that is looked up is synced unasked to get this much into a run.
const WORTH_A_SYNC: u64 = 4 << 20;
/// The most bytes of a burst that wait to be indexed.
const LONGEST_BURST: u64 = 1 << 30;
/// The fewest look-ups in a sealed queue that earn it a filter.
const FILTER_AFTER: u64 = 16;
/// A run is merged with all newer ones once it is at most this many times their size.
const FAN_OUT: u64 = 3;
/// Work that puts merging off does so only up to this many runs.
const MOST_UNMERGED: usize = 8;
const MOST_UNMERGED_IN_A_BURST: usize = 128;

/// A look-up merges and renews runs only in an index of at most this many entries. In a larger one
/// that takes seconds.
const SMALL_INDEX: u64 = 4 << 20;

/// Why the index is being brought up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IndexWork {
    /// In the background while appends go on: only after a roll, or when far behind.
    Routine,
    /// Because the queue is idle, or look-ups are slow.
    CatchUp,
    /// After a compaction that the host asked for.
    Renew,
    /// At close, where only what is missing is made.
    Closing,
    /// The same on a look-up's own thread, which also leaves all merging to the background.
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
    /// The latest committed message of `key`, be it a value or a tombstone.
    #[inline]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Result<Option<Found>> {
        if self.surely_lacks(hash) {
            return Ok(None);
        }
        let mut strained = false;
        let found = self.with_view(Self::view, |view| {
            let found = view.keyed().find(self.env(), hash, key);
            strained = view.version.keys.take_strain();
            found
        });
        // The first look-up may be the only one, so it does not wait for the index to catch up. Nor
        // does any wait behind whoever is indexing already, who may have far to go.
        if !self.is_looked_up() {
            self.looked_up.store(true, Ordering::Relaxed);
        } else if strained && !self.indexing.is_locked() {
            self.serve_look_ups(strained);
        }
        found
    }

    /// The same among all that is written. It takes no lock that the append lock must follow.
    pub(crate) fn find_written(&self, hash: u64, key: &[u8]) -> Result<Option<Found>> {
        if self.surely_lacks(hash) {
            return Ok(None);
        }
        self.with_view(Self::written_view, |view| view.keyed().find(self.env(), hash, key))
    }

    #[inline]
    fn surely_lacks(&self, hash: u64) -> bool {
        self.has_children()
            && self.filter.with(|filter| filter.excludes(hash)).unwrap_or_else(|| {
                self.consider_a_filter();
                false
            })
    }

    /// Making a filter reads the whole index, and the log where that is behind,
    /// so the look-ups must first have cost about as much.
    #[cold]
    fn consider_a_filter(&self) {
        let count = self.unfiltered_look_ups.fetch_add(1, Ordering::Relaxed) + 1;
        let Ok(view) = self.written_view() else { return };
        let messages: u64 =
            view.version.segments.iter().map(|segment| segment.summary().messages).sum();
        if u64::from(count) < FILTER_AFTER.max(messages / 16) {
            return;
        }
        self.unfiltered_look_ups.store(0, Ordering::Relaxed);
        if let Ok(Some(filter)) = Filter::of(view.keyed()) {
            // Each new version clears the filter under this lock.
            let current = self.version.read();
            if Arc::ptr_eq(&current, &view.version) && view.end == self.written() {
                let memory = filter.memory();
                self.filter.fill(&self.env().key_tails, Arc::new(filter), memory);
            }
        }
    }

    /// Brings the index up to date if it is too far behind to serve look-ups well.
    #[cold]
    pub(crate) fn serve_look_ups(&self, strained: bool) {
        self.looked_up.store(true, Ordering::Relaxed);
        let behind = || self.view().is_ok_and(|view| unindexed(&view).0 > MAX_UNINDEXED);
        if !self.env().read_only
            && (strained || behind())
            && let Some(_shared) = self.compacting.try_read()
        {
            let entries: u64 = self.current().keys.runs.iter().map(|run| run.header.entries).sum();
            let work = if entries <= SMALL_INDEX { IndexWork::CatchUp } else { IndexWork::Brief };
            // Look-ups are right without the index, so a failure here is not theirs.
            if let Err(error) = self.sync().and_then(|()| self.update_index(work, &mut |_| Ok(())))
            {
                tracing::debug!(%error, "the key index could not catch up");
            }
        }
    }

    /// Does a sync or some indexing of the compactor's. Look-ups meanwhile do without the index's
    /// catching up, which would wait for that.
    pub(crate) fn as_compactor<T>(&self, work: impl FnOnce(&Self) -> T) -> T {
        let _alone = self.compacting.write();
        work(self)
    }

    /// Rebuilds runs that have gone bad, covers what is new, and merges.
    pub(crate) fn update_index(&self, work: IndexWork, pace: Pace<'_>) -> Result<()> {
        let wanted = self.config().cleanup_policy.compacts() || self.is_looked_up();
        let worth_a_sync = || self.view().is_ok_and(|view| unindexed(&view).1 >= WORTH_A_SYNC);
        if work == IndexWork::CatchUp && self.is_looked_up() && worth_a_sync() {
            self.sync()?;
        }
        let _turn = self.indexing.lock();
        let view = self.stable_view()?;
        let mut runs = view.version.keys.runs.clone();
        runs.retain(|run| {
            run.header.offsets.end > view.version.horizons.start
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
            let mut fresh = Vec::new();
            while fresh.last().is_none_or(|last: &Arc<Run>| last.header.offsets.end < to) {
                self.extend(&mut fresh, from..to, MOST_UNMERGED, pace)?;
            }
            if work.tidies() {
                self.merge(&mut fresh, work.fan_out(), pace)?;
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
        if is_due(&view, work, self.config().segment_bytes) {
            while runs.last().is_none_or(|last| last.header.offsets.end < view.end) {
                self.extend(&mut runs, 0..view.end, most, pace)?;
                self.set_runs(&runs)?;
            }
        }
        if !burst && work.tidies() {
            self.merge(&mut runs, work.fan_out(), pace)?;
        }
        self.set_runs(&runs)
    }

    pub(crate) fn is_looked_up(&self) -> bool {
        self.looked_up.load(Ordering::Relaxed)
    }

    /// A burst of appends that nobody looks up keeps the processor to itself, up to a point. From
    /// there on the index keeps up with it, but puts off merging.
    fn is_in_a_burst(&self) -> bool {
        let fast = |active: &Active| active.pages == Pages::Large;
        !self.is_looked_up() && self.writer.lock().active.as_ref().is_some_and(fast)
    }

    /// Whether so much is unindexed that the index is no cheaper a measure of garbage than a survey.
    pub(crate) fn is_mostly_unindexed(&self) -> bool {
        self.view().is_ok_and(|view| {
            let all: u64 =
                view.version.segments.iter().map(|segment| segment.summary().messages).sum();
            unindexed(&view).0 > MAX_UNINDEXED.max(all / 2)
        })
    }

    /// Adds one run after `runs`, which are on their way to covering `offsets`. Each merge writes
    /// its entries again, so it merges only if there are then more than `most`.
    fn extend(
        &self,
        runs: &mut Vec<Arc<Run>>,
        offsets: Range<u64>,
        most: usize,
        pace: Pace<'_>,
    ) -> Result<()> {
        let from = runs.last().map_or(offsets.start, |last| last.header.offsets.end);
        runs.push(self.with_view(Self::stable_view, |view| {
            let mut extent = view.extent().within(from..offsets.end);
            extent.start = extent.start.min(extent.end);
            let erased = extent.end <= view.version.horizons.erased;
            let keys = if erased { Keys::Distinct } else { Keys::MayRepeat };
            build_run(self.run_target(view.version.rewrites), from, extent, keys, pace)
        })?);
        if runs.len() > most { self.merge(runs, FAN_OUT, pace) } else { Ok(()) }
    }

    fn merge(&self, runs: &mut Vec<Arc<Run>>, fan_out: u64, pace: Pace<'_>) -> Result<()> {
        let first = first_to_merge(runs, fan_out);
        if first + 1 < runs.len() {
            let merged = self.with_view(Self::stable_view, |view| {
                merge_runs(
                    self.run_target(view.version.rewrites),
                    view.keyed(),
                    &runs[first..],
                    pace,
                )
            });
            match merged {
                Ok(merged) => _ = runs.splice(first.., [merged]),
                // The merge has found a run to be damaged, and the next update rebuilds it.
                Err(_) if runs.iter().any(|run| run.is_damaged()) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn run_target(&self, rewrites: u64) -> RunTarget<'_> {
        RunTarget { dir: &self.dir, queue: self.identity, rewrites }
    }

    /// Publishes a list of runs, and retires those that it leaves out.
    pub(super) fn set_runs(&self, runs: &[Arc<Run>]) -> Result<()> {
        let among =
            |list: &[Arc<Run>], run: &Arc<Run>| list.iter().any(|other| Arc::ptr_eq(other, run));
        let before = self.current().keys.runs.clone();
        if before.len() == runs.len() && runs.iter().all(|run| among(&before, run)) {
            return Ok(());
        }
        runs.iter().for_each(|run| run.keep());
        let mut retired = self.retired.lock();
        self.publish(|version| {
            version.keys.set_runs(runs.to_vec());
            version.removals += 1;
        });
        before
            .iter()
            .filter(|run| !among(runs, run))
            .for_each(|run| retired.add_index(run.source.clone()));
        drop(retired);
        self.sweep_runs()
    }

    /// The stored runs that cover the queue from its start without a break and stay below `end`,
    /// and the names of all others.
    pub(super) fn open_runs(
        &self,
        names: &[String],
        facts: &Facts,
        end: u64,
    ) -> (Vec<Arc<Run>>, Vec<String>) {
        let names: Vec<_> = names.iter().filter(|name| Run::is_file_name(name)).collect();
        let opened =
            names.iter().filter_map(|name| Run::open(self.run_target(facts.rewrites), name));
        // Another process may remove a run at any time.
        let lasts = |run: &Run| {
            let len = run.header.file_len();
            !self.env().read_only || run.source.hold(len, len).is_ok()
        };
        let runs_from = facts.replica.map_or(0, |replica| replica.runs_from);
        let all: Vec<_> = opened
            .filter(|run| run.header.rewrites >= runs_from)
            .filter(|run| run.header.offsets.end <= end && lasts(run))
            .map(Arc::new)
            .collect();
        let (mut runs, mut at) = (Vec::<Arc<Run>>::new(), facts.horizons.start);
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
            runs.iter().all(|run| run.source.name != **name) && !self.retired.lock().holds(name)
        };
        let unused = names.into_iter().filter(unused).cloned().collect();
        (runs, unused)
    }
}

/// About how many messages and bytes no run covers, and whether they reach into a sealed segment.
fn unindexed(view: &View) -> (u64, u64, bool) {
    let rest = view.extent().from(view.version.keys.end());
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

fn is_due(view: &View, work: IndexWork, segment_bytes: u64) -> bool {
    let (messages, bytes, rolled) = unindexed(view);
    bytes >= WORTH_A_RUN.min(segment_bytes / 4)
        && (work != IndexWork::Routine || rolled || messages >= MAX_UNINDEXED / 2)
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
        && header.base >= view.version.horizons.start
        && header.lost_hints == 0;
    if run.is_damaged() || untouched || !work.tidies() {
        return Ok(run.is_damaged());
    }
    let extent = view.extent().within(header.offsets.clone());
    let mut moved = header.lost_hints;
    for segment in extent.segments().iter().filter(|segment| segment.id.rewrite > header.rewrites) {
        moved += crate::segment::Extent { all: std::slice::from_ref(segment), ..extent }.count()?;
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
