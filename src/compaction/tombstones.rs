//! Which of a queue's tombstones may be dropped.

use std::sync::Arc;

use super::Member;
use crate::config::TopicConfig;
use crate::error::{ErrorKind, Result};
use crate::queue::{Log, View};
use crate::time::Now;

/// The offset below which the tombstones of `log`, one of `family`, are old enough, and nobody
/// needs them to stay.
pub(super) fn droppable_below(
    family: &[Arc<Member>],
    log: &Log,
    view: &View,
    config: &TopicConfig,
    now: &Now,
) -> Result<u64> {
    let due = due_below(family, view, config, now)?;
    if due == 0 {
        return Ok(0);
    }
    // While the groups cannot be read, any of them may need any tombstone.
    let held_from =
        log.dir.lowest_hold(log.number).map_or(0, |hold| hold.map_or(due, |hold| hold.from));
    Ok(due.min(held_from.max(overridden_below(view, config, now)?)))
}

/// Asks the groups again, just before the tombstones below `below` are dropped. One may have begun
/// to read during the pass, and the commits that let them go may not be on disk yet.
pub(super) fn confirm_drop(log: &Log, below: u64) -> Result<()> {
    let released = log.dir.lowest_hold(log.number).and_then(|hold| {
        if hold.is_some_and(|hold| hold.from < below) {
            let text = "a group came to need its tombstones while they were being dropped";
            return Err(log.dir.error(ErrorKind::Interrupted, text));
        }
        log.dir.sync_holds()
    });
    released.or_else(|error| {
        let overridden = |view: &View| overridden_below(view, &log.config(), &log.env().now());
        if log.with_view(Log::view, overridden)? >= below { Ok(()) } else { Err(error) }
    })
}

/// The group that alone keeps tombstones of `log` from being dropped, if one does. It fails if they
/// are kept because the groups cannot be read.
pub(crate) fn holding_group(family: &[Arc<Member>], log: &Log) -> Result<Option<Arc<str>>> {
    let (config, now) = (log.config(), &log.env().now());
    let held = log.with_view(Log::view, |view| {
        let held = droppable_below(family, log, view, &config, now)?
            ..due_below(family, view, &config, now)?;
        let segments = view.version.segments.iter();
        let mut tombstones = segments.filter_map(|segment| segment.summary().tombstones);
        Ok(tombstones.any(|tombstones| held.contains(&tombstones.first.offset)))
    })?;
    Ok(if held { log.dir.lowest_hold(log.number)?.map(|hold| hold.group) } else { None })
}

/// [`droppable_below`], were there no groups.
fn due_below(family: &[Arc<Member>], view: &View, config: &TopicConfig, now: &Now) -> Result<u64> {
    let age = config.delete_retention.max(config.min_compaction_lag);
    let tombstones = view.version.segments.iter().find_map(|segment| segment.summary().tombstones);
    if tombstones.is_none_or(|tombstones| !now.has_aged(tombstones.first.time, age)) {
        return Ok(0);
    }
    let aged = view.extent().aged_below(age, now)?;
    let pinned = family.iter().filter_map(|member| member.log.pinned_from());
    Ok(pinned.chain(view.version.tombstone_bound).fold(aged, u64::min))
}

/// The offset below which an erasure deadline overrides the groups. Like all erasure, that starts
/// halfway to the deadline.
fn overridden_below(view: &View, config: &TopicConfig, now: &Now) -> Result<u64> {
    config.max_compaction_lag.map_or(Ok(0), |lag| view.extent().aged_below(lag / 2, now))
}
