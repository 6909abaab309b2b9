//! Which of a queue's tombstones may be dropped.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Family, QueueCompactor, history};
use crate::config::TopicConfig;
use crate::error::{ErrorKind, Result};
use crate::format::batch::OffsetTime;
use crate::log::{Log, Version, View};
use crate::runtime::NEVER;
use crate::segment::{LogSlice, Segment};
use crate::time::Now;

/// A group's claim on the tombstones of one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TombstoneHold {
    /// The group may need every tombstone from this offset on.
    pub from: u64,
    /// The group's name.
    pub group: Arc<str>,
}

impl TombstoneHold {
    /// The hold of a group that may need every tombstone from this offset on.
    pub fn new(group: impl Into<Arc<str>>, from: u64) -> Self {
        Self { from, group: group.into() }
    }
}

/// What the compactor asks of the consumer groups: the store's own, or [a host's].
///
/// It calls these with locks of its own held, so they must not call the store.
///
/// [a host's]: crate::Store::set_tombstone_holds
pub trait TombstoneHolds: Send + Sync {
    /// The hold with the lowest offset, if there is any. After an error all tombstones stay.
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>>;

    /// Waits until no power cut can take back a commit that has lifted a hold.
    fn sync_holds(&self, topic: &str) -> Result<()>;

    /// A queue's tombstones below `below` are about to go. A group that still holds one, which
    /// `max.compaction.lag.ms` allows, will have missed a delete.
    fn before_drop(&self, topic: &str, queue: u32, below: u64);
}

/// How soon a compaction drops the due tombstones of a topic that keeps history.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// With their keys' histories, because the host or a full disk asks for it.
    Now,
    /// One `delete.retention.ms` after those. A reader who began while the history was there may
    /// hold one of its values, and has that long to reach the tombstone.
    Background,
}

/// The age at which a tombstone may be dropped.
pub(super) fn drop_age(config: &TopicConfig, urgency: Urgency) -> Duration {
    let due = min_age(config);
    match urgency {
        Urgency::Background if config.keeps_history() => {
            let limit = history::erasure_age(config).unwrap_or(Duration::MAX).max(due);
            due.saturating_add(config.delete_retention).min(limit)
        }
        _ => due,
    }
}

/// The offset below which the tombstones of `queue` are old enough, and nobody needs them.
pub(super) fn droppable_below(
    family: &Family,
    queue: &QueueCompactor,
    view: &View,
    (config, urgency): (&TopicConfig, Urgency),
    now: &Now,
) -> Result<u64> {
    let due = due_below(family, view, (config, urgency), now)?;
    if due == 0 {
        return Ok(0);
    }
    // While the groups cannot be read, any of them may need any tombstone.
    let held_from = lowest_hold(queue).map_or(0, |hold| hold.map_or(due, |hold| hold.from));
    Ok(due.min(held_from.max(overridden_below(view, config, now)?)))
}

/// Asks the groups again, just before the tombstones below `below` are dropped. One may have begun
/// to read during the pass, and the commits that let them go may not be on disk yet.
pub(super) fn confirm_drop(queue: &QueueCompactor, below: u64) -> Result<()> {
    let log = &queue.log;
    let released = lowest_hold(queue).and_then(|hold| {
        if hold.is_some_and(|hold| hold.from < below) {
            let text = "a group came to need its tombstones while they were being dropped";
            return Err(log.dir.error(ErrorKind::Interrupted, text));
        }
        holds(queue).map_or(Ok(()), |(holds, topic)| holds.sync_holds(topic))
    });
    released.or_else(|error| {
        let overridden = |view: &View| overridden_below(view, &log.config(), &log.env().now());
        if log.with_view(Log::view, overridden)? >= below { Ok(()) } else { Err(error) }
    })?;
    holds(queue).inspect(|(holds, topic)| holds.before_drop(topic, log.number, below));
    Ok(())
}

/// The group that alone keeps tombstones of `queue` from being dropped, if one does. It fails if
/// they are kept because the groups cannot be read.
pub(crate) fn holding_group(family: &Family, queue: &QueueCompactor) -> Result<Option<Arc<str>>> {
    let (config, now) = (queue.log.config(), &queue.log.env().now());
    let is_held = queue.log.with_view(Log::view, |view| {
        let held = droppable_below(family, queue, view, (&config, Urgency::Background), now)?
            ..due_below(family, view, (&config, Urgency::Background), now)?;
        let from = unchecked_from(&view.version, &config);
        let firsts = view.version.segments.chunks(1).map(|segment| first_in(segment, from));
        let firsts = firsts.collect::<Result<Vec<_>>>()?;
        Ok(firsts.iter().flatten().any(|first| held.contains(&first.offset)))
    })?;
    Ok(if is_held { lowest_hold(queue)?.map(|hold| hold.group) } else { None })
}

/// The offset from which tombstones may be waiting to be dropped. Those below it are history.
pub(super) fn unchecked_from(version: &Version, config: &TopicConfig) -> u64 {
    if config.keeps_history() { version.watermarks.tombstones_checked_to } else { 0 }
}

/// The first tombstone in `segments` from offset `from` on. It reads only a segment that has others.
pub(super) fn first_in(segments: &[Arc<Segment>], from: u64) -> Result<Option<OffsetTime>> {
    for segment in segments.chunks(1) {
        let first = match segment[0].summary().tombstones {
            Some(it) if it.first.offset < from => {
                LogSlice::of(segment, from..u64::MAX).first_tombstone()?
            }
            tombstones => tombstones.map(|it| it.first),
        };
        if first.is_some() {
            return Ok(first);
        }
    }
    Ok(None)
}

/// How long until the oldest tombstone from offset `from` on has reached `age`.
fn time_until_aged(version: &Version, from: u64, age: Duration, now: &Now) -> Result<Duration> {
    Ok(first_in(&version.segments, from)?
        .map_or(NEVER, |oldest| now.time_until_aged(oldest.time, age)))
}

/// How long until the background may drop a tombstone, or remove its key's history.
pub(super) fn time_until_due(
    version: &Version,
    config: &TopicConfig,
    now: &Now,
) -> Result<Duration> {
    let (from, age) = (unchecked_from(version, config), drop_age(config, Urgency::Background));
    Ok(time_until_aged(version, from, age, now)?
        .min(time_until_history_goes(version, config, now)?))
}

/// How long until a tombstone is due whose key may still have a history.
pub(super) fn time_until_history_goes(
    version: &Version,
    config: &TopicConfig,
    now: &Now,
) -> Result<Duration> {
    let from = version.watermarks.deletes_applied_to.max(unchecked_from(version, config));
    if config.keeps_history() {
        time_until_aged(version, from, min_age(config), now)
    } else {
        Ok(NEVER)
    }
}

/// The age at which a tombstone is due. Its key's history goes then, so it waits for `history.ms`.
pub(super) fn min_age(config: &TopicConfig) -> Duration {
    let history = config.history.min(history::erasure_age(config).unwrap_or(Duration::MAX));
    config.delete_retention.max(config.min_compaction_lag).max(history)
}

fn holds(queue: &QueueCompactor) -> Option<(Arc<dyn TombstoneHolds>, &str)> {
    queue.control.holds.get().and_then(Weak::upgrade).zip(queue.log.dir.topic.as_deref())
}

fn lowest_hold(queue: &QueueCompactor) -> Result<Option<TombstoneHold>> {
    holds(queue).map_or(Ok(None), |(holds, topic)| holds.lowest_hold(topic, queue.log.number))
}

/// The offset below which tombstones could be dropped if there were no consumer groups.
fn due_below(
    family: &Family,
    view: &View,
    (config, urgency): (&TopicConfig, Urgency),
    now: &Now,
) -> Result<u64> {
    let (from, age) = (unchecked_from(&view.version, config), drop_age(config, urgency));
    if !time_until_aged(&view.version, from, age, now)?.is_zero() {
        return Ok(0);
    }
    let aged = view.slice().aged_below(age, now)?;
    let pinned = family.iter().filter_map(|queue| queue.log.obsolete.pinned_from());
    let host_bound = view.version.manifest.replica.and_then(|replica| replica.tombstone_bound);
    Ok(pinned.chain(host_bound).fold(aged, u64::min))
}

/// The offset below which an erasure deadline overrides the groups, from halfway to the deadline.
fn overridden_below(view: &View, config: &TopicConfig, now: &Now) -> Result<u64> {
    config.max_compaction_lag.map_or(Ok(0), |lag| view.slice().aged_below(lag / 2, now))
}
