//! Retention by age and size.

use std::time::Duration;

use crate::error::Result;
use crate::log::Log;
use crate::runtime::NEVER;
use crate::segment::LogSlice;

/// Trims what is too old, or exceeds the size limit. The queue's ancestors must be empty, or this
/// would uncover their older values. Returns how long until the next message is too old.
pub(crate) fn apply_retention(log: &Log) -> Result<Duration> {
    let (config, now) = (log.config(), log.env().now());
    if !config.cleanup_policy.deletes() {
        return Ok(NEVER);
    }
    let gap = log.with_view(Log::view, |view| {
        let slice = view.slice().stored().within(0..view.last_stable());
        let has_aged = |age: &Duration| view.oldest_time().is_some_and(|it| now.has_aged(it, *age));
        let by_age = config.retention.filter(has_aged).map(|age| slice.aged_below(age, &now));
        // As in Kafka, whole segments go for as long as what is left is no less than the limit.
        let mut left = view.version.bytes();
        let surplus = slice.all_segments.iter().map(|it| it.summary()).take_while(|summary| {
            left = left.saturating_sub(summary.len);
            config.retention_bytes.is_some_and(|limit| left >= limit) && summary.end <= slice.end
        });
        let wanted = by_age.transpose()?.max(surplus.last().map(|it| it.end)).unwrap_or(0);
        // Moving the start over a gap would remove nothing, and could still fail readers.
        let removes_any = slice.within(0..wanted).count()? != 0;
        let (start, end) = (slice.start, wanted.max(slice.start));
        // A follower learns of dropped markers by the start.
        if !log.ends.has_transactions() || view.version.manifest.replica.is_some() {
            return Ok(if removes_any { end..end } else { start..start });
        }
        // A reader that has had all messages may have stopped before the markers that follow them.
        Ok(messages_end(slice.within(start..end))?..end)
    })?;
    // Even if the start does not move, a segment below it may be left to remove.
    log.trim_before_gap(gap)?;
    let next = |age| log.with_view(Log::view, |view| view.slice().time_until_next_aged(age, &now));
    config.retention.map_or(Ok(NEVER), next)
}

/// The offset after its last message, or else its start.
fn messages_end(slice: LogSlice<'_>) -> Result<u64> {
    let (mut low, mut high) = (slice.start, slice.end);
    while low < high {
        let middle = low.midpoint(high);
        match slice.starting_at(middle).count()? {
            0 => high = middle,
            _ => low = middle + 1,
        }
    }
    Ok(low)
}
