//! The part of a queue that compaction may work on, like Kafka's `LogToClean`.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::QueueCompactor;
use super::dedup::{Budget, Dedup, GarbageStats};
use super::rewrite::{CompactionFilter, map_conflict};
use crate::config::TopicConfig;
use crate::error::{Error, Result};
use crate::format::manifest::Watermarks;
use crate::log::{Log, View};
use crate::segment::{LogSlice, Segment};
use crate::time::Now;

/// The messages of one queue that were synced and committed when a compaction began.
pub(super) struct Cleanable<'a> {
    pub queue: &'a QueueCompactor,
    /// It ends between two batches.
    pub view: View,
    /// Only messages below this offset are old enough to be removed.
    pub removable_below: u64,
    uncompacted_since: Option<u64>,
    /// The index of its first segment among the parts of the [`Dedup`].
    pub first_part: usize,
}

impl<'a> Cleanable<'a> {
    pub(super) fn new(queue: &'a QueueCompactor, config: &TopicConfig, now: &Now) -> Result<Self> {
        queue.log.with_view(Log::stable_view, |view| {
            let view = View { end: batch_aligned_end(view)?, version: view.version.clone() };
            let removable_below = view.slice().aged_below(config.min_compaction_lag, now)?;
            let uncompacted_since = view.uncompacted_since()?;
            Ok(Self { queue, view, removable_below, uncompacted_since, first_part: 0 })
        })
    }

    /// Prepares one dedup over all the queues of a family.
    pub(super) fn dedup(all: &mut [Self], budget: Budget) -> Result<Dedup> {
        let (mut dedup, mut parts) = (Dedup::new(budget), 0);
        for input in all {
            input.first_part = parts;
            for segment in input.segments() {
                parts = dedup.add(segment, input.view.end, input.removable_below)? + 1;
            }
        }
        Ok(dedup)
    }

    /// Applies [`map_conflict`] for each queue, since a dedup reads them all.
    pub(super) fn map_conflict(all: &[Self], error: Error) -> Error {
        all.iter().fold(error, |error, input| map_conflict(&input.queue.log, &input.view, error))
    }

    pub(super) fn segments(&self) -> &[Arc<Segment>] {
        let all = &self.view.version.segments;
        &all[..all.partition_point(|segment| segment.base < self.view.end)]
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
        &self,
        dedup: Option<(&'d mut Dedup, usize)>,
        drop_below: u64,
    ) -> CompactionFilter<'d> {
        let (start, end) = (self.view.version.watermarks.log_start, self.view.end);
        CompactionFilter { start, removable_below: self.removable_below, drop_below, end, dedup }
    }

    /// Records since when erasure has waited, as a commit may remove the message that shows it.
    pub(super) fn keep_uncompacted_since(&self, watermarks: &mut Watermarks) {
        watermarks.uncompacted_since = self.uncompacted_since;
    }
}

/// The view's end, rounded down to a batch's start, since a high watermark can fall inside one.
pub(super) fn batch_aligned_end(view: &View) -> Result<u64> {
    let next = LogSlice { start: view.end, end: view.end + 1, ..view.slice() };
    let base = next.for_each_batch(|_, pos| Ok(ControlFlow::Break(pos.header.base)))?;
    Ok(base.map_or(view.end, |base| base.min(view.end)))
}
