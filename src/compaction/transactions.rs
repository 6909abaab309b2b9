//! What transactions leave behind: aborted messages, and markers.
//!
//! A rewrite never passes a transaction that is not settled. It drops aborted messages, and copies
//! committed ones as plain messages. So a marker is needless once all of its transaction's segments
//! have been rewritten, and no follower is still to learn the outcome from it.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::job::CompactionJob;
use super::rewrite::{CompactionFilter, Rewrite, map_conflict};
use super::{Family, QueueCompactor, fit};
use crate::error::Result;
use crate::format::batch::BatchHeader;
use crate::log::{Log, Version, View};
use crate::segment::{LogSlice, Segment};

/// About what a marker takes in a segment.
const MARKER_BYTES: u64 = 72;

/// Decides about the transactions' batches in one settled segment.
pub(super) struct TransactionFilter {
    version: Arc<Version>,
    /// Markers from this offset on stay for followers.
    needed_from: u64,
    /// The end of the last earlier segment that will still have parts.
    parts_end: u64,
}

impl TransactionFilter {
    /// For `segment`, which is rewritten in one step with `inputs`, apart from its `prefix`.
    pub(super) fn new(
        log: &Log,
        segment: &Segment,
        inputs: &[Arc<Segment>],
        prefix: &Option<Arc<Segment>>,
    ) -> Result<Self> {
        let version = log.current();
        if segment.summary().kinds.markers == 0 {
            return Ok(Self { version, needed_from: 0, parts_end: 0 });
        }
        let base = inputs.first().map_or(segment.base, |first| first.base);
        let earlier = &version.segments[..version.segments.partition_point(|it| it.base < base)];
        let mut staying = earlier.iter().chain(prefix).map(|it| it.summary());
        let parts_end = staying.rfind(|it| it.kinds.has_parts).map_or(0, |last| last.end);
        Ok(Self { needed_from: needed_from(log, &version)?, version, parts_end })
    }

    /// A trim forgets what was aborted below it, so those parts count too.
    #[inline]
    pub(super) fn is_aborted(&self, batch: &BatchHeader) -> bool {
        batch.transaction.is_some() && !self.version.slice(u64::MAX).contains(batch.end() - 1)
    }

    #[inline]
    pub(super) fn keeps_marker(&self, batch: &BatchHeader) -> bool {
        batch.marker().is_some_and(|marker| {
            batch.base >= self.version.watermarks.log_start
                && (batch.base >= self.needed_from || marker.first < self.parts_end)
        })
    }
}

/// The offset from which a follower may need markers.
fn needed_from(log: &Log, version: &Version) -> Result<u64> {
    let Some(replica) = version.manifest.replica else { return Ok(u64::MAX) };
    let by_age =
        || version.slice(version.end()).aged_below(log.config().delete_retention, &log.env().now());
    replica.marker_bound.map_or_else(by_age, Ok)
}

/// How much of what transactions have left is worth a rewrite.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    /// Aborted messages once their ranges take too much memory, and markers that fill a segment.
    Excess,
    All,
}

/// Whether `segment` is to be rewritten, now that all before it have been dealt with.
fn is_wanted(log: &Log, view: &View, segment: &Arc<Segment>, wanted: Wanted) -> Result<bool> {
    let summary = segment.summary();
    let offsets = segment.base..summary.end.min(view.end);
    if (wanted.aborted && has_aborted(view, offsets.clone(), 0))
        || (wanted.extent == Extent::All && summary.kinds.has_parts)
    {
        return Ok(true);
    }
    let least = match wanted.extent {
        Extent::Excess => {
            (summary.len / 4 / MARKER_BYTES).max(log.env().tuning.min_dropped_markers.into())
        }
        Extent::All => 1,
    };
    // Markers among parts are no more than the batches of their messages, and go when those move.
    if u64::from(summary.kinds.markers) < least || summary.kinds.has_parts {
        return Ok(false);
    }
    let (filter, mut count) = (TransactionFilter::new(log, segment, &[], &None)?, 0);
    let slice = LogSlice::of(std::slice::from_ref(segment), offsets).within(0..filter.needed_from);
    let enough = slice.for_each_batch(|_, pos| {
        count += u64::from(pos.header.marker().is_some() && !filter.keeps_marker(&pos.header));
        Ok(if count >= least { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    Ok(enough?.is_some())
}

#[derive(Clone, Copy)]
struct Wanted {
    extent: Extent,
    aborted: bool,
}

impl Wanted {
    fn of(log: &Log, view: &View, extent: Extent) -> Self {
        Self { extent, aborted: has_aborted(view, 0..view.end, log.env().tuning.max_aborted_spans) }
    }
}

/// Whether `offsets` have more than `spans` ranges of aborted messages.
fn has_aborted(view: &View, offsets: Range<u64>, spans: usize) -> bool {
    view.version.hidden.as_ref().is_some_and(|it| it.aborted.within(offsets).nth(spans).is_some())
}

fn segments(view: &View) -> impl Iterator<Item = &Arc<Segment>> {
    view.version.segments.iter().take_while(|segment| segment.base < view.end)
}

pub(super) fn is_due(family: &Family) -> Result<bool> {
    family.iter().try_fold(false, |is_due, queue| Ok(is_due || is_due_in(&queue.log)?))
}

fn is_due_in(log: &Log) -> Result<bool> {
    log.with_view(
        |log| log.transactions().settled_view(),
        |view| {
            let wanted = Wanted::of(log, view, Extent::Excess);
            segments(view)
                .try_fold(false, |is_due, it| Ok(is_due || is_wanted(log, view, it, wanted)?))
        },
    )
}

/// Rewrites the segments of each queue of the job that call for it, oldest first.
pub(super) fn run(job: &mut CompactionJob<'_>, extent: Extent) -> Result<()> {
    job.family.iter().try_for_each(|queue| clean_queue(job, queue, extent))
}

fn clean_queue(job: &mut CompactionJob<'_>, queue: &QueueCompactor, extent: Extent) -> Result<()> {
    let log = &queue.log;
    log.finish_recovery()?;
    let view = log.transactions().settled_view()?;
    let view = View { end: super::cleanable::batch_aligned_end(&view)?, ..view };
    let wanted = Wanted::of(log, &view, extent);
    let (filter, mut rewrite) =
        (&mut CompactionFilter::keeping_all(&view), Rewrite::new(queue, job.throttle, job.report));
    let done = segments(&view).try_for_each(|segment| {
        let fits = || fit::fits(log, std::slice::from_ref(segment), segment.summary().len);
        if is_wanted(log, &view, segment, wanted)? && fits() {
            log.seal_segment(segment)?;
            rewrite.add(segment, None, filter)?;
            rewrite.commit(|_| ())?;
        }
        Ok(())
    });
    done.map_err(|error| map_conflict(log, &view, error))
}
