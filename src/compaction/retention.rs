//! Retention by age and size.

use std::time::Duration;

use crate::error::Result;
use crate::log::Log;
use crate::runtime::NEVER;

/// Trims what is too old, or exceeds the size limit. The queue's ancestors must be empty, or this
/// would uncover their older values. Returns how long until the next message is too old.
pub(crate) fn apply_retention(log: &Log) -> Result<Duration> {
    let (config, now) = (log.config(), log.env().now());
    if !config.cleanup_policy.deletes() {
        return Ok(NEVER);
    }
    let start = log.with_view(Log::view, |view| {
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
        Ok(if removes_any { wanted.max(slice.start) } else { slice.start })
    })?;
    // Even if the start does not move, a segment below it may be left to remove.
    log.trim(start)?;
    let next = |age| log.with_view(Log::view, |view| view.slice().time_until_next_aged(age, &now));
    config.retention.map_or(Ok(NEVER), next)
}
