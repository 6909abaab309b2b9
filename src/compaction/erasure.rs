//! How long values have waited to be erased, and when that calls for a pass.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::Member;
use super::target::between_batches;
use crate::config::millis;
use crate::error::Result;
use crate::queue::{Log, View};
use crate::segment::LogSlice;
use crate::time::{Now, Trust};

/// The milliseconds for which some value has waited for erasure, if one has for at least `least`.
/// An expired value waits from its deadline, however late its tombstone comes.
pub(crate) fn erasure_wait(
    view: &View,
    least: u64,
    now: &Now,
    belief: Trust,
) -> Result<Option<u64>> {
    let waited = view.unerased_since()?.map(|since| now.age(since, belief));
    if waited.is_some_and(|waited| waited >= least) {
        return Ok(waited);
    }
    let may_have_waited = |deadline: Option<i64>, first: u64, last: u64| {
        let by = || now.expiry_cutoffs(first..=last, belief).end().saturating_sub_unsigned(least);
        deadline.is_some_and(|deadline| deadline <= by()) && now.age(first, belief) >= least
    };
    for segment in view.extent().segments() {
        let summary = segment.summary();
        if !may_have_waited(summary.min_expiry, summary.first_time, summary.last_time) {
            continue;
        }
        let extent = LogSlice { all_segments: std::slice::from_ref(segment), ..view.extent() };
        let waited = extent.for_each_batch(|cursor, place| {
            let (header, mut longest) = (place.header, None);
            if may_have_waited(header.min_expiry, header.time, header.last_time()) {
                cursor.read_batch(place)?.for_each_entry(|entry| {
                    let (deadline, appended) = (entry.record.deadline(), entry.time);
                    let left = deadline.map(|deadline| now.time_left(deadline, appended, belief));
                    let expired = left.filter(|left| *left <= 0).map(i64::unsigned_abs);
                    longest = longest.max(expired.map(|it| it.min(now.age(appended, belief))));
                })?;
            }
            Ok(longest.filter(|longest| *longest >= least).map_or(Continue(()), Break))
        })?;
        if waited.is_some() {
            return Ok(waited);
        }
    }
    Ok(None)
}

/// Erasure starts halfway to its deadline, which leaves the other half for the work.
pub(crate) fn erasure_is_due(family: &[Arc<Member>]) -> Result<bool> {
    let config = family[0].log.config();
    let Some(most) = config.max_compaction_lag.filter(|_| config.cleanup_policy.compacts()) else {
        return Ok(false);
    };
    let (least, now) = (millis(config.min_compaction_lag), family[0].log.env().now());
    // A pass needs a whole committed batch that no pass has seen: for an expired value, the one
    // with its tombstone.
    let is_due = |view: &View| {
        Ok(erasure_wait(view, millis(most / 2).max(least), &now, Trust::Visible)?.is_some()
            && (least == 0 || erasure_wait(view, least, &now, Trust::Confirmed)?.is_some())
            && between_batches(view)? > view.version.horizons.fully_compacted_to)
    };
    for member in family {
        if member.log.with_view(Log::view, is_due)? {
            return Ok(true);
        }
    }
    Ok(false)
}
