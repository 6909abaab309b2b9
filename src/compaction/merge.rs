//! Merges small adjacent segments.

use std::sync::Arc;

use super::job::CompactionJob;
use super::rewrite::{CompactionFilter, Rewrite, map_conflict};
use super::{QueueCompactor, fit};
use crate::error::Result;
use crate::log::{Log, View};
use crate::segment::Segment;

/// The groups of segments that should each become one, newest first. A segment joins its newer
/// neighbours only once they have come near its size, so that no byte is copied often.
fn groups<'a>(log: &Log, view: &'a View) -> Vec<&'a [Arc<Segment>]> {
    let (segment_bytes, tiny) = (log.segment_limit(), log.env().tuning.tiny_segment_bytes);
    let segments = &view.version.segments;
    // Only the sealed segments that no truncation can reach are candidates.
    let mut end = segments.partition_point(|it| it.is_sealed() && it.summary().end <= view.end);
    let mut groups = Vec::new();
    while end > 0 {
        let (mut start, mut bytes) = (end, 0);
        while start > 0 {
            let len = segments[start - 1].summary().len;
            let is_similar = start == end || len <= tiny.max(2 * bytes);
            if len >= segment_bytes / 2 || bytes + len > segment_bytes * 7 / 8 || !is_similar {
                break;
            }
            (start, bytes) = (start - 1, bytes + len);
        }
        if end - start > 1 {
            groups.push(&segments[start..end]);
        }
        end = start.min(end - 1);
    }
    groups
}

pub(super) fn is_due(log: &Log) -> bool {
    log.transactions().settled_view().is_ok_and(|view| !groups(log, &view).is_empty())
}

/// Merges what is due in each queue of the job.
pub(super) fn run_once(job: &mut CompactionJob<'_>) -> Result<()> {
    job.family.iter().try_for_each(|queue| merge_queue(job, queue).map(drop))
}

/// Merges what is due in one queue, and says whether that left fewer segments.
pub(super) fn merge_queue(job: &mut CompactionJob<'_>, queue: &QueueCompactor) -> Result<bool> {
    let log = &queue.log;
    // Otherwise an append would wait for the recovery, which would wait for this commit.
    log.finish_recovery()?;
    let view = log.transactions().settled_view()?;
    if !log.config().cleanup_policy.compacts() {
        return Ok(false);
    }
    let filter = &mut CompactionFilter::keeping_all(&view);
    let mut rewrite = Rewrite::new(queue, job.throttle, job.report);
    for group in groups(log, &view) {
        if fit::fits(log, group, group.iter().map(|segment| segment.summary().len).sum()) {
            let added = group.iter().try_for_each(|segment| rewrite.add(segment, None, filter));
            let merged = added.and_then(|()| rewrite.commit(|_| ()));
            merged.map_err(|error| map_conflict(log, &view, error))?;
        }
    }
    Ok(rewrite.report.segments_written < rewrite.report.segments_replaced)
}
