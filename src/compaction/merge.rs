//! Merges small neighbouring segments.

use std::ops::Range;
use std::sync::Arc;

use super::rewrite::{Rewrite, Sieve, unless_overtaken};
use super::{CompactionReport, QueueCompactor, room};
use crate::error::Result;
use crate::log::{Log, View};
use crate::runtime::ThrottleFn;
use crate::segment::Segment;

/// The sealed segments that nothing can be taken back from.
fn candidates(view: &View) -> &[Arc<Segment>] {
    let all = &view.version.segments;
    &all[..all.partition_point(|segment| segment.is_sealed() && segment.summary().end <= view.end)]
}

/// The groups of neighbours that should each become one, newest first. A segment joins its newer
/// neighbours only once they have come near its size, so no byte is copied often.
fn groups(log: &Log, segments: &[Arc<Segment>]) -> Vec<Range<usize>> {
    let (segment_bytes, tiny) = (log.segment_limit(), log.env().tuning.tiny_segment_bytes);
    let (mut groups, mut end) = (Vec::new(), segments.len());
    while end > 0 {
        let (mut start, mut bytes) = (end, 0);
        while start > 0 {
            let len = segments[start - 1].summary().len;
            let alike = start == end || len <= tiny.max(2 * bytes);
            if len >= segment_bytes / 2 || bytes + len > segment_bytes * 7 / 8 || !alike {
                break;
            }
            (start, bytes) = (start - 1, bytes + len);
        }
        if end - start > 1 {
            groups.push(start..end);
        }
        end = start.min(end - 1);
    }
    groups
}

pub(super) fn is_due(log: &Log) -> bool {
    log.stable_view().is_ok_and(|view| !groups(log, candidates(&view)).is_empty())
}

/// Merges what is due, and says whether that left fewer segments.
pub(super) fn run(
    member: &QueueCompactor,
    pace: ThrottleFn<'_>,
    report: &mut CompactionReport,
) -> Result<bool> {
    let log = &member.log;
    // An append would wait for the recovery, and that for this commit.
    log.finish_recovery()?;
    let (view, config) = (log.stable_view()?, log.config());
    if !config.cleanup_policy.compacts() {
        return Ok(false);
    }
    let (segments, start) = (candidates(&view), view.version.watermarks.log_start);
    let mut rewrite = Rewrite::new(member);
    let merged = groups(log, segments).into_iter().try_for_each(|group| {
        let group = &segments[group];
        if !room::fits(log, group, group.iter().map(|segment| segment.summary().len).sum()) {
            return Ok(());
        }
        for segment in group {
            rewrite.take(
                segment,
                &mut Sieve {
                    start,
                    removable_below: 0,
                    drop_below: 0,
                    end: view.end,
                    survey: None,
                },
                pace,
            )?;
        }
        rewrite.commit(|_| ())
    });
    rewrite.account(report);
    merged.map_err(|error| unless_overtaken(log, &view, error))?;
    Ok(rewrite.report.segments_written < rewrite.report.segments_replaced)
}
