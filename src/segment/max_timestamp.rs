//! The greatest timestamp in a slice.
//!
//! Summaries and index entries count every stored message, so for a slice they give only upper
//! bounds. Where the greatest stored timestamp is also the slice's, they lead straight to its batch.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::{LogSlice, Segment};
use crate::error::Result;

/// `None` if it has no message.
pub(crate) fn max_timestamp(slice: LogSlice<'_>) -> Result<Option<i64>> {
    let mut segments = Vec::from_iter(slice.segments().iter().map(|it| (it.summary(), it)));
    segments.sort_by_key(|(summary, _)| Reverse(summary.max_timestamp));
    let mut max = None;
    for (summary, segment) in segments {
        let part = LogSlice { all_segments: std::slice::from_ref(segment), ..slice };
        max = raise(max, part, segment, summary.max_timestamp)?;
    }
    Ok(max)
}

/// The greater of `max` and the timestamps in `part` of `segment`, none of which is above `bound`.
/// It works back through the index, for as long as what is left may hold a greater one.
fn raise(
    mut max: Option<i64>,
    mut part: LogSlice<'_>,
    segment: &Arc<Segment>,
    mut bound: i64,
) -> Result<Option<i64>> {
    while max < Some(bound) && part.end > part.start.max(segment.base) {
        let from = segment.seek(|entry| entry.timestamp < bound && entry.offset < part.end)?;
        max = max.max(scan(part.starting_at(from.offset), bound)?);
        (part, bound) = (part.within(0..from.offset), from.timestamp);
    }
    Ok(max)
}

/// Stops at a timestamp of `bound`. Of the batches that lie wholly within, it reads only headers.
fn scan(part: LogSlice<'_>, bound: i64) -> Result<Option<i64>> {
    let mut max = None;
    part.for_each_batch(|cursor, pos| {
        let header = &pos.header;
        if part.start <= header.base && header.end() <= part.end {
            max = max.max((header.count != 0).then_some(header.max_timestamp));
        } else {
            cursor.read_batch(pos)?.for_each_entry(|entry| {
                max = max.max(part.contains(entry.offset).then(|| entry.record.timestamp()));
            })?;
        }
        Ok(if max >= Some(bound) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(max)
}
