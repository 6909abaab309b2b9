//! The part of a queue that compaction may work on.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::QueueCompactor;
use super::dedup::{Budget, Dedup, GarbageStats};
use super::pass::Goal;
use super::rewrite::{Sieve, unless_overtaken};
use crate::config::{Durability, TopicConfig};
use crate::error::{Error, Result};
use crate::format::manifest::Watermarks;
use crate::format::segment::SegmentSummary;
use crate::log::{Log, Purge, View};
use crate::segment::Segment;
use crate::time::Now;

/// One queue as a pass sees it.
pub(super) struct Target<'a> {
    pub member: &'a QueueCompactor,
    /// It ends between two batches, and all in it is synced and committed.
    pub view: View,
    /// Only messages below this are old enough to be removed.
    pub removable_below: u64,
    unerased_since: Option<u64>,
    /// The survey's number for its first segment.
    pub first_part: usize,
}

pub(super) fn survey(targets: &mut [Target<'_>], means: Budget) -> Result<Dedup> {
    let (mut survey, mut parts) = (Dedup::new(means), 0);
    for target in targets {
        target.first_part = parts;
        for segment in target.segments() {
            parts = survey.add(segment, target.view.end, target.removable_below)? + 1;
        }
    }
    Ok(survey)
}

impl<'a> Target<'a> {
    pub(super) fn new(
        member: &'a QueueCompactor,
        goal: Goal,
        config: &TopicConfig,
        now: &Now,
    ) -> Result<Self> {
        let log = &member.log;
        log.finish_recovery()?;
        // Writers who wait for their syncs do them, and must never wait behind the compactor's.
        let behind =
            config.durability != Durability::Sync || log.ends.synced() < log.ends.committed();
        // In a race, the next pass takes what is not synced yet.
        if behind && !(goal == Goal::Suspicion && member.is_write_heavy()) {
            member.sync()?;
        }
        log.purge_obsolete(Purge::Background)?;
        Self::of_stable(member, config, now)
    }

    /// The same for what is synced and committed already.
    pub(super) fn of_stable(
        member: &'a QueueCompactor,
        config: &TopicConfig,
        now: &Now,
    ) -> Result<Self> {
        let log = &member.log;
        log.with_view(Log::stable_view, |view| {
            let view = View { end: between_batches(view)?, version: view.version.clone() };
            let removable_below = view.slice().aged_below(config.min_compaction_lag, now)?;
            Ok(Self {
                member,
                unerased_since: view.uncompacted_since()?,
                view,
                removable_below,
                first_part: 0,
            })
        })
    }

    /// Whether a rewrite of one of its segments would remove anything but tombstones.
    pub(super) fn has_garbage(&self, segment: &Segment, tally: &GarbageStats) -> bool {
        tally.removable_bytes != 0 || segment.base < self.view.version.watermarks.log_start
    }

    /// About how many bytes a rewrite of one of its segments would write.
    pub(super) fn survivors(&self, segment: &Segment, tally: &GarbageStats) -> Result<u64> {
        let (summary, start) = (segment.summary(), self.view.version.watermarks.log_start);
        Ok(rewritten_len(&summary, tally).min(summary.len - segment.bytes_below(start)?))
    }

    pub(super) fn sieve<'s>(
        &self,
        survey: Option<(&'s mut Dedup, usize)>,
        drop_below: u64,
    ) -> Sieve<'s> {
        let (start, end) = (self.view.version.watermarks.log_start, self.view.end);
        Sieve { start, removable_below: self.removable_below, drop_below, end, survey }
    }

    /// Keeps the time since which erasure has waited, whose message a commit may remove.
    pub(super) fn note_unerased(&self, horizons: &mut Watermarks) {
        horizons.uncompacted_since = self.unerased_since;
    }

    /// `error`, unless it comes of a commit that has overtaken the view.
    pub(super) fn excuse(&self, error: Error) -> Error {
        unless_overtaken(&self.member.log, &self.view, error)
    }

    pub(super) fn segments(&self) -> &[Arc<Segment>] {
        let all = &self.view.version.segments;
        &all[..all.partition_point(|segment| segment.base < self.view.end)]
    }
}

/// About how long a segment's survivors will be: their records, a gap for each, and headers.
fn rewritten_len(summary: &SegmentSummary, tally: &GarbageStats) -> u64 {
    let records = summary.record_bytes.saturating_sub(tally.removable_bytes);
    let count = summary.messages * records / summary.record_bytes.max(1);
    summary.len.min(records + 3 * count + records / 128)
}

/// The view's end, or the start of the batch that a host's high watermark has put it inside.
pub(super) fn between_batches(view: &View) -> Result<u64> {
    let next = crate::segment::LogSlice { start: view.end, end: view.end + 1, ..view.slice() };
    Ok(next
        .for_each_batch(|_, place| Ok(ControlFlow::Break(place.header.base)))?
        .map_or(view.end, |base| base.min(view.end)))
}
