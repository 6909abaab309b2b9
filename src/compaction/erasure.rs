//! How long values have waited to be erased, and when that calls for a pass.

use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use super::cleanable::batch_aligned_end;
use super::{Family, QueueCompactor, history};
use crate::config::{TopicConfig, millis};
use crate::error::Result;
use crate::log::{Log, View};
use crate::runtime::{JobKind, NEVER};
use crate::segment::LogSlice;
use crate::time::{Now, Trust};

/// How many milliseconds some value has waited for erasure, if any has waited `min_ms` or more.
/// An expired value waits from its deadline, however late its tombstone comes.
pub(crate) fn erasure_wait(
    view: &View,
    min_ms: u64,
    now: &Now,
    trust: Trust,
) -> Result<Option<u64>> {
    let waited = view.uncompacted_since()?.map(|since| now.age(since, trust));
    if waited.is_some_and(|waited| waited >= min_ms) {
        return Ok(waited);
    }
    let may_have_waited = |deadline: Option<i64>, first: u64, last: u64| {
        let by = || now.expiry_cutoffs(first..=last, trust).end().saturating_sub_unsigned(min_ms);
        deadline.is_some_and(|deadline| deadline <= by()) && now.age(first, trust) >= min_ms
    };
    for segment in view.slice().segments() {
        let summary = segment.summary();
        if !may_have_waited(summary.min_expiry, summary.first_time, summary.last_time) {
            continue;
        }
        let slice =
            LogSlice { all_segments: std::slice::from_ref(segment), ..view.slice().stored() };
        let waited = slice.for_each_batch(|cursor, pos| {
            let (header, mut longest) = (pos.header, None);
            if may_have_waited(header.min_expiry, header.time, header.last_time()) {
                cursor.read_batch(pos)?.for_each_entry(|entry| {
                    let (deadline, appended) = (entry.record.deadline(), entry.time);
                    let left = deadline.map(|deadline| now.time_left(deadline, appended, trust));
                    let expired = left.filter(|left| *left <= 0).map(i64::unsigned_abs);
                    longest = longest.max(expired.map(|it| it.min(now.age(appended, trust))));
                })?;
            }
            Ok(longest.filter(|longest| *longest >= min_ms).map_or(Continue(()), Break))
        })?;
        if waited.is_some() {
            return Ok(waited);
        }
    }
    Ok(None)
}

/// Erasure starts halfway to its deadline, which leaves the other half for the work. History lasts
/// that long, so there it starts at three quarters. This is how many milliseconds a value waits.
fn start_after(config: &TopicConfig) -> Option<u64> {
    let start = config.erasure_lag()? / 2 + history::erasure_age(config).unwrap_or_default() / 2;
    Some(millis(start.max(config.min_compaction_lag)))
}

pub(super) fn erasure_is_due(family: &Family) -> Result<bool> {
    family.iter().try_fold(false, |is_due, queue| Ok(is_due || is_due_in(&queue.log)?))
}

fn is_due_in(log: &Log) -> Result<bool> {
    let config = log.config();
    let Some(start) = start_after(&config) else { return Ok(false) };
    let min_lag = config.min_compaction_lag.max(history::erasure_age(&config).unwrap_or_default());
    let (min_lag, now) = (millis(min_lag), log.env().now());
    // A pass is useful only if there is a whole committed batch that no pass has seen. For an
    // expired value, that is the batch with its tombstone.
    log.with_view(Log::view, |view| {
        Ok(erasure_wait(view, start, &now, Trust::Visible)?.is_some()
            && (min_lag == 0 || erasure_wait(view, min_lag, &now, Trust::Confirmed)?.is_some())
            && batch_aligned_end(&log.transactions().settled(view.clone()))?
                > view.version.watermarks.fully_compacted_to)
    })
}

/// If an erasure is due in a queue, moves its compaction ahead and lifts the throttle for whatever
/// runs before it. Returns how long until one may be due. Maintenance calls this, since the
/// compaction threads may be busy for long.
pub(crate) fn schedule_erasure(queue: &QueueCompactor) -> Duration {
    let log = &*queue.log;
    let start = start_after(&log.config()).filter(|_| !log.health.has_failed());
    let is_due = start.is_some() && is_due_in(log).unwrap_or(true);
    queue.control.set_erasure_due(log.queue_id, is_due && log.error().is_none());
    let Some(start) = start else { return NEVER };
    if is_due {
        log.jobs.schedule_overdue(JobKind::Compact, Duration::from_millis(start));
    }
    let time_left = |view: &View| {
        let now = log.env().now();
        let Some(since) = view.uncompacted_since()? else { return Ok(NEVER) };
        let expired_for = view.version.segments.iter().map(|it| it.summary()).filter_map(|it| {
            let cutoffs = now.expiry_cutoffs(it.first_time..=it.last_time, Trust::Visible);
            u64::try_from(cutoffs.end().saturating_sub(it.min_expiry?)).ok()
        });
        let waited = expired_for.fold(now.age(since, Trust::Visible), u64::max);
        Ok(Duration::from_millis(start.saturating_sub(waited)))
    };
    log.with_view(Log::view, time_left).unwrap_or_default()
}
