//! Which run or memtable covers which offsets of a queue.

use std::ops::Range;
use std::sync::Arc;

use super::Run;
use super::memtable::Memtable;

/// Offsets never change, so an entry stays valid through every compaction: at worst its message is
/// gone, or must be found without the hint.
#[derive(Clone, Default)]
pub(crate) struct IndexVersion {
    /// In offset order. What lies between them is a *gap*, which only a loss or a lack of files
    /// leaves. It is scanned until a run is built for it.
    parts: Vec<Part>,
}

#[derive(Clone)]
pub(super) struct Part {
    /// The *active* memtable, which appends go to, has no end.
    pub offsets: Range<u64>,
    pub source: Source,
}

#[derive(Clone)]
pub(super) enum Source {
    Run(Arc<Run>),
    Memtable(Arc<Memtable>),
    /// Its file is removed when the last version that has it is dropped.
    Spill(Arc<Run>),
}

impl Part {
    pub(super) fn of_run(run: Arc<Run>) -> Self {
        Self { offsets: run.header.offsets.clone(), source: Source::Run(run) }
    }

    pub(super) fn run(&self) -> Option<&Arc<Run>> {
        if let Source::Run(run) = &self.source { Some(run) } else { None }
    }

    pub(super) fn memtable(&self) -> Option<&Arc<Memtable>> {
        if let Source::Memtable(memtable) = &self.source { Some(memtable) } else { None }
    }

    pub(super) fn spill(&self) -> Option<&Arc<Run>> {
        if let Source::Spill(spill) = &self.source { Some(spill) } else { None }
    }

    pub(super) fn is_active(&self) -> bool {
        self.offsets.end == u64::MAX
    }
}

impl IndexVersion {
    pub(super) fn of_runs(runs: Vec<Arc<Run>>) -> Self {
        Self { parts: runs.into_iter().map(Part::of_run).collect() }
    }

    #[inline]
    pub(super) fn parts(&self) -> &[Part] {
        &self.parts
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Arc<Run>> + Clone {
        self.parts.iter().filter_map(Part::run)
    }

    pub(super) fn memtables(&self) -> impl Iterator<Item = &Arc<Memtable>> + Clone {
        self.parts.iter().filter_map(Part::memtable)
    }

    pub(super) fn has_active(&self) -> bool {
        self.parts.last().is_some_and(Part::is_active)
    }

    /// Where the first memtable starts.
    pub(super) fn memtables_start(&self) -> u64 {
        let first = self.parts.iter().find(|part| part.memtable().is_some());
        first.map_or(u64::MAX, |part| part.offsets.start)
    }

    /// Where the last run ends.
    pub(super) fn runs_end(&self) -> u64 {
        self.runs().last().map_or(0, |run| run.header.offsets.end)
    }

    /// The ranges between the parts that `count`, as far as they reach into `offsets`.
    pub(super) fn gaps(
        &self,
        offsets: Range<u64>,
        count: fn(&&Part) -> bool,
    ) -> impl Iterator<Item = Range<u64>> {
        let parts = self.parts.iter().filter(count);
        let ends = [0].into_iter().chain(parts.clone().map(|part| part.offsets.end));
        let starts = parts.map(|part| part.offsets.start).chain([u64::MAX]);
        let gaps = ends.zip(starts).map(move |(from, to)| from..to.min(offsets.end));
        gaps.filter(move |gap| gap.start.max(offsets.start) < gap.end)
    }

    /// Whether something was indexed below `offset` before the queue had `rewrites` rewrites.
    pub(crate) fn predates(&self, offset: u64, rewrites: u64) -> bool {
        self.parts.iter().filter(|part| part.offsets.start < offset).any(|part| {
            match &part.source {
                Source::Run(run) | Source::Spill(run) => run.header.rewrites < rewrites,
                Source::Memtable(memtable) => memtable.rewrites < rewrites,
            }
        })
    }

    pub(super) fn retain(&mut self, keep: impl FnMut(&Part) -> bool) {
        self.parts.retain(keep);
    }

    /// Has `new`, which are adjacent, cover their offsets in place of whatever did. It changes
    /// nothing, and says so, if that would cut through a run.
    pub(super) fn cover(&mut self, new: &[Part]) -> bool {
        let Some((first, last)) = new.first().zip(new.last()) else { return true };
        let (from, to) = (first.offsets.start, last.offsets.end);
        let is_cut = |run: &Arc<Run>| {
            [from, to]
                .iter()
                .any(|at| run.header.offsets.start < *at && *at < run.header.offsets.end)
        };
        if self.runs().any(is_cut) {
            return false;
        }
        let within = |range: Range<u64>| {
            self.parts.iter().filter_map(move |Part { offsets, source }| {
                let offsets = offsets.start.max(range.start)..offsets.end.min(range.end);
                (!offsets.is_empty()).then(|| Part { offsets, source: source.clone() })
            })
        };
        self.parts =
            within(0..from).chain(new.iter().cloned()).chain(within(to..u64::MAX)).collect();
        true
    }
}
