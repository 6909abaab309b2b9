//! Whether a rewrite fits on the disk, and how to rewrite a segment that does not.
//!
//! A step may use the headroom that writers leave free only if its input's space then comes back.
//! It does not while a snapshot, a backup's link or a reader's mapping keeps the input's file.
//!
//! An *incremental* rewrite works backward from the segment's end. Each step copies the survivors
//! of the last chunk to a new segment, commits the old one as ending where that chunk began, and
//! truncates its file there. So a step gives back at least the space that it took.

use std::sync::Arc;

use super::cleanable::Cleanable;
use super::rewrite::{CompactionFilter, Rewrite};
use crate::disk::Sharing;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::segment::SegmentSummary;
use crate::fs::Purpose;
use crate::log::Log;
use crate::segment::{Segment, SegmentCursor};

/// How a segment can be rewritten in the space that there is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RewriteMode {
    OneStep,
    /// A chunk at a time, or with the store's reserve.
    Incremental,
    Impossible,
}

/// The free space that an output of `bytes` needs, with its index and its last block.
fn with_overhead(bytes: u64) -> u64 {
    bytes + bytes / 256 + (8 << 10)
}

/// Whether `bytes` can be written in place of `inputs` in one step.
pub(super) fn fits(log: &Log, inputs: &[Arc<Segment>], bytes: u64) -> bool {
    let (space, needed) = (&log.env().space, with_overhead(bytes));
    if bytes == 0 || needed <= space.spare_bytes(Purpose::Data) {
        return true;
    }
    let usable = |input| match log.obsolete.sharing(input) {
        Sharing::Exclusive | Sharing::Unknown => space.free_bytes(),
        // Most readers release the file at once, so some of the headroom may be risked.
        Sharing::Open => space.spare_bytes(Purpose::Tombstones),
        Sharing::Linked => 0,
    };
    inputs.iter().all(|input| needed <= usable(input))
}

/// How a segment whose survivors take `bytes` can be rewritten.
pub(super) fn rewrite_mode(log: &Log, segment: &Arc<Segment>, bytes: u64) -> RewriteMode {
    if fits(log, std::slice::from_ref(segment), bytes) {
        return RewriteMode::OneStep;
    }
    match log.obsolete.sharing(segment) {
        Sharing::Exclusive => RewriteMode::Incremental,
        Sharing::Unknown if bytes <= OutputLimit::of(log).with_reserve => RewriteMode::Incremental,
        _ => RewriteMode::Impossible,
    }
}

/// The error for a pass that has had to leave `segment` as it is.
pub(super) fn disk_full_error(log: &Log, segment: &Segment) -> Error {
    let why = match log.obsolete.sharing(segment) {
        Sharing::Linked => "a snapshot or a backup's link keeps its space in use",
        Sharing::Open => "a reader keeps its space in use",
        Sharing::Exclusive | Sharing::Unknown => "too little is free",
    };
    let text = format_args!("the disk is too full to rewrite {}: {why}", segment.file.name);
    log.dir.error(ErrorKind::DiskFull, text)
}

/// The longest output that leaves space for its manifest commit.
struct OutputLimit {
    without_reserve: u64,
    with_reserve: u64,
}

impl OutputLimit {
    fn of(log: &Log) -> Self {
        let manifest = (16 << 10) + 128 * log.current().segments.len() as u64;
        let limit = |free: u64| {
            let free = free.min(u32::MAX.into());
            free.saturating_sub(with_overhead(free) - free + manifest)
        };
        let (free, reserve) = (log.env().space.free_bytes(), log.env().space.reserve.len());
        Self { without_reserve: limit(free), with_reserve: limit(free.saturating_add(reserve)) }
    }
}

/// A place between two batches at which a segment may be split.
struct SplitPoint {
    /// The summary of everything before it.
    prefix: SegmentSummary,
    /// The bytes of the batches before it that may have a survivor.
    kept: u64,
}

/// The split points of a segment, including its start and its end.
fn split_points(segment: &Segment, filter: &CompactionFilter<'_>) -> Result<Vec<SplitPoint>> {
    let spacing = segment.dir().env.tuning.split_spacing_bytes;
    let (mut prefix, mut kept) = (SegmentSummary::empty(segment.base), 0);
    let mut all = vec![SplitPoint { prefix, kept }];
    let mut cursor = SegmentCursor::new(segment, segment.first_index_entry())?;
    while let Some(pos) = cursor.next_header()? {
        prefix.add(&pos.header);
        kept += if filter.removes_batch(&pos) { 0 } else { pos.header.len() };
        let is_last = prefix.len == segment.summary().len;
        if is_last || prefix.len >= all[all.len() - 1].prefix.len + spacing {
            all.push(SplitPoint { prefix, kept });
        }
    }
    Ok(all)
}

/// The index of the point at which the last chunk begins, if any chunk fits in `max_bytes`.
fn last_chunk(points: &[SplitPoint], limit: &OutputLimit, max_bytes: u64) -> Option<usize> {
    let (end, earlier) = points.split_last()?;
    let within = |bytes: u64| {
        let first = earlier.partition_point(|point| end.kept - point.kept > bytes.min(max_bytes));
        (first < earlier.len()).then_some(first)
    };
    // If much is free, half of it is left for the engine's own records during the step.
    let preferred = (limit.without_reserve / 2).max(limit.with_reserve - limit.without_reserve);
    within(preferred).or_else(|| within(limit.with_reserve))
}

/// How an incremental rewrite has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RewriteOutcome {
    OneStep,
    /// All but the first chunk have kept their tombstones, which must be dropped in offset order.
    Split,
    /// A prefix of the segment is left as it was.
    Incomplete,
}

/// Replaces a sealed segment with its survivors. `rewrite` must have no step under way.
pub(super) fn rewrite_incrementally(
    input: &Cleanable<'_>,
    rewrite: &mut Rewrite<'_>,
    segment: &Arc<Segment>,
    mut filter: CompactionFilter<'_>,
) -> Result<RewriteOutcome> {
    if let Some((dedup, part)) = &mut filter.dedup {
        dedup.load_part(*part, rewrite.throttle)?;
    }
    let (log, drop_below) = (&input.queue.log, filter.drop_below);
    let (mut points, mut segment) = (split_points(segment, &filter)?, segment.clone());
    let (mut max_bytes, mut outcome) = (u64::MAX, RewriteOutcome::OneStep);
    loop {
        let limit = OutputLimit::of(log);
        let may_split = limit.with_reserve >= log.env().tuning.min_split_space_bytes;
        let first = last_chunk(&points, &limit, max_bytes).filter(|first| *first == 0 || may_split);
        let Some(first) = first else { return Ok(RewriteOutcome::Incomplete) };
        match (log.obsolete.sharing(&segment), first) {
            (Sharing::Exclusive, _) | (Sharing::Unknown, 0) => {}
            _ => return Ok(RewriteOutcome::Incomplete),
        }
        let bytes = points[points.len() - 1].kept - points[first].kept;
        let prefix = (first != 0).then(|| Arc::new(segment.prefix(points[first].prefix)));
        let _loan = (bytes > limit.without_reserve).then(|| log.env().space.reserve.lend());
        filter.drop_below = if first == 0 { drop_below } else { 0 };
        let added = rewrite.add(&segment, prefix.clone(), &mut filter);
        let done = added.and_then(|()| rewrite.commit(|it| input.keep_uncompacted_since(it)));
        if let Err(error) = done {
            // The outputs must be gone before the loan ends and the reserve takes its space back.
            rewrite.abort();
            let is_full = error.kind() == ErrorKind::DiskFull;
            if !is_full || error.outcome() != Outcome::NotWritten || bytes == 0 {
                return Err(error);
            }
            max_bytes = bytes / 2;
        } else if let Some(prefix) = prefix {
            points.truncate(first + 1);
            (segment, outcome) = (prefix, RewriteOutcome::Split);
        } else {
            return Ok(outcome);
        }
    }
}
