//! Retention by age and size.

use std::time::Duration;

use crate::error::Result;
use crate::log::Log;
use crate::runtime::NEVER;

/// Drops what is too old or too much. The queue's ancestors must be empty, or this would uncover
/// their older values. Returns how long until the next message is too old.
pub(crate) fn apply_retention(log: &Log) -> Result<Duration> {
    let (config, now) = (log.config(), log.env().now());
    if !config.cleanup_policy.deletes() {
        return Ok(NEVER);
    }
    let (start, wanted) = log.with_view(Log::view, |view| {
        let extent = view.slice();
        let too_old = |age: &Duration| {
            extent
                .all_segments
                .first()
                .is_some_and(|first| now.has_aged(first.summary().first_time, *age))
        };
        let by_age =
            config.retention.filter(too_old).map(|age| extent.aged_below(age, &now)).transpose()?;
        // As in Kafka, whole segments go for as long as what is left is no less than the limit.
        let mut left: u64 = extent.all_segments.iter().map(|segment| segment.summary().len).sum();
        let surplus =
            extent.all_segments.iter().map(|segment| segment.summary()).take_while(|summary| {
                left = left.saturating_sub(summary.len);
                config.retention_bytes.is_some_and(|limit| left >= limit)
                    && summary.end <= extent.end
            });
        let wanted = by_age.max(surplus.last().map(|summary| summary.end)).unwrap_or(0);
        // A gap is nothing to drop, and moving the start over one would fail readers for nothing.
        let gain = extent.within(0..wanted).count()? != 0;
        Ok((extent.start, if gain { wanted } else { 0 }))
    })?;
    // Even where the start stays, a segment that it has passed may be left to remove.
    log.trim(wanted.max(start))?;
    let next = |age| log.with_view(Log::view, |view| view.slice().time_until_next_aged(age, &now));
    config.retention.map_or(Ok(NEVER), next)
}
