//! The part of a queue that compaction may work on, like Kafka's `LogToClean`.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::QueueCompactor;
use super::dedup::{Budget, Dedup, GarbageStats};
use super::history::{self, HistoryJudge, HistoryPolicy, QueueVerdicts};
use super::rewrite::{CompactionFilter, map_conflict};
use crate::config::{TopicConfig, millis};
use crate::error::{Error, Result};
use crate::format::manifest::Watermarks;
use crate::format::removals::{Bound, Removals, Successors};
use crate::format::segment::SegmentSummary;
use crate::log::View;
use crate::segment::{LogSlice, Segment};
use crate::time::{Now, Trust};

/// The messages of one queue that were stable and settled when a compaction began.
pub(super) struct Cleanable<'a> {
    pub queue: &'a QueueCompactor,
    /// It ends between two batches.
    pub view: View,
    /// Only messages below this offset are old enough to be removed.
    pub removable_below: u64,
    uncompacted_since: Option<u64>,
    /// The index of its first segment among the parts of the [`Dedup`].
    pub first_part: usize,
    /// Its place in the family.
    place: usize,
    /// The number and the view of each queue of the family.
    family: Arc<[(u32, View)]>,
}

impl<'a> Cleanable<'a> {
    pub(super) fn new(queue: &'a QueueCompactor, config: &TopicConfig, now: &Now) -> Result<Self> {
        queue.log.with_view(
            |log| log.transactions().settled_view(),
            |view| {
                let view = View { end: batch_aligned_end(view)?, version: view.version.clone() };
                let removable_below = view.slice().aged_below(config.min_compaction_lag, now)?;
                let uncompacted_since = view.uncompacted_since()?;
                let (first_part, place, family) = Default::default();
                Ok(Self {
                    queue,
                    view,
                    removable_below,
                    uncompacted_since,
                    first_part,
                    place,
                    family,
                })
            },
        )
    }

    /// Tells each queue of a family about the others.
    pub(super) fn link(all: &mut [Self]) {
        let family: Arc<[_]> =
            all.iter().map(|it| (it.queue.log.number, it.view.clone())).collect();
        (0..).zip(all).for_each(|(place, it)| (it.place, it.family) = (place, family.clone()));
    }

    /// Prepares one dedup over all the queues of a family.
    pub(super) fn dedup(
        all: &mut [Self],
        config: &TopicConfig,
        now: &Now,
        budget: Budget,
    ) -> Result<Dedup> {
        let (mut dedup, mut parts) = (Dedup::new(budget), 0);
        let policy = HistoryPolicy::new(all.iter().map(|input| input.view.slice()), config, now)?;
        dedup.history = policy.map(HistoryJudge::new);
        for input in all {
            input.first_part = parts;
            for segment in input.segments() {
                let SegmentSummary { first_time, last_time, .. } = segment.summary();
                let overdue = history::erasure_age(config).map(|age| {
                    let cutoffs = now.expiry_cutoffs(first_time..=last_time, Trust::Confirmed);
                    cutoffs.start().saturating_sub_unsigned(millis(age))
                });
                let part = dedup.add(segment, &input.view, input.removable_below)?;
                dedup.describe(part, input.place as u32, overdue);
                parts = part + 1;
            }
        }
        Ok(dedup)
    }

    /// What a history policy has made of its messages, as far as `dedup` has come.
    pub(super) fn verdicts(&self, dedup: Option<&Dedup>) -> QueueVerdicts {
        let history = dedup.and_then(|dedup| dedup.history.as_ref());
        history.map_or(QueueVerdicts::NONE, |history| history.verdicts[self.place])
    }

    /// A bound on what is removed from it, by all that `dedup` has found so far.
    pub(super) fn removals(&self, dedup: Option<&Dedup>) -> Removals {
        let now = self.queue.log.env().time.current();
        // The message before an offset tells the time of all those below it.
        let bound = |view: &View, end: u64| {
            let last = end.checked_sub(1).map(|last| view.slice().starting_at(last).first());
            let time = last.map_or(0, |last| last.ok().flatten().map_or(now, |last| last.time));
            Bound { end, time }
        };
        let history = dedup.and_then(|dedup| dedup.history.as_ref());
        let successors =
            self.family.iter().enumerate().skip(self.place).map(|(place, (queue, view))| {
                let successors = match history.map(|history| history.verdicts[place]) {
                    None => Successors { all: bound(view, view.end), ..Successors::default() },
                    Some(QueueVerdicts { successors_end, erasers_end, tombstones_end, .. }) => {
                        let (all, early) = (bound(view, successors_end), bound(view, erasers_end));
                        Successors { all, early, unknown: Bound::default(), tombstones_end }
                    }
                };
                (*queue, successors)
            });
        let versions = history.map_or(1, |history| history.policy.versions);
        Removals { successors: successors.filter(|(_, it)| it.all.end != 0).collect(), versions }
    }

    /// Applies [`map_conflict`] for each queue, since a dedup reads them all.
    pub(super) fn map_conflict(all: &[Self], error: Error) -> Error {
        all.iter().fold(error, |error, input| map_conflict(&input.queue.log, &input.view, error))
    }

    pub(super) fn segments(&self) -> &[Arc<Segment>] {
        let all = &self.view.version.segments;
        &all[..all.partition_point(|segment| segment.base < self.view.end)]
    }

    pub(super) fn has_tombstones(&self) -> bool {
        self.segments().iter().any(|segment| segment.summary().tombstones.is_some())
    }

    /// Whether some of `segment` lies below the log's start.
    pub(super) fn is_trimmed(&self, segment: &Segment) -> bool {
        segment.base < self.view.version.watermarks.log_start
    }

    /// About how many bytes a rewrite of `segment` would write: the records that survive, an offset
    /// gap for each, and batch headers.
    pub(super) fn output_bytes(&self, segment: &Segment, garbage: &GarbageStats) -> Result<u64> {
        let summary = segment.summary();
        let records = summary.record_bytes.saturating_sub(garbage.removable_bytes);
        let count = summary.messages * records / summary.record_bytes.max(1);
        let trimmed = segment.bytes_below(self.view.version.watermarks.log_start)?;
        Ok((records + 3 * count + records / 128).min(summary.len - trimmed))
    }

    pub(super) fn filter<'d>(
        &'d self,
        dedup: Option<(&'d mut Dedup, usize)>,
        drop_below: u64,
    ) -> CompactionFilter<'d> {
        let (start, end) = (self.view.version.watermarks.log_start, self.view.end);
        let (removable_below, input) = (self.removable_below, Some(self));
        CompactionFilter { start, removable_below, drop_below, end, dedup, input }
    }

    /// Records since when erasure has waited, as a commit may remove the message that shows it.
    pub(super) fn keep_uncompacted_since(&self, watermarks: &mut Watermarks) {
        watermarks.uncompacted_since = self.uncompacted_since;
    }
}

/// The view's end, rounded down to a batch's start, since a high watermark can fall inside one.
pub(super) fn batch_aligned_end(view: &View) -> Result<u64> {
    let next = LogSlice { start: view.end, end: view.end + 1, ..view.slice().stored() };
    let base = next.for_each_batch(|_, pos| Ok(ControlFlow::Break(pos.header.base)))?;
    Ok(base.map_or(view.end, |base| base.min(view.end)))
}
