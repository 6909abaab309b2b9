//! Decides whether a family needs a pass, and of which kind.
//!
//! It reads statistics, cheapest first, and changes nothing but its own [`PickerState`].

use std::sync::Arc;
use std::time::Duration;

use super::erasure::erasure_is_due;
use super::estimate::{GarbageEstimate, estimate_garbage};
use super::reclaim::ReclaimAttempt;
use super::tombstones::{self, Urgency, droppable_below};
use super::{CompactionReport, Family, QueueCompactor, merge, transactions};
use crate::config::TopicConfig;
use crate::error::Result;
use crate::log::{Log, View};
use crate::runtime::{NEVER, Task, ThrottleFn};
use crate::segment::Segment;

/// What a pass does. Each kind includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PassKind {
    /// Only merges small segments, and removes an excess of aborted messages or of markers.
    Merge,
    /// Drops due tombstones that are known to have no older value, which needs no dedup.
    Tombstones,
    /// Measures the garbage with a dedup, and continues as `Garbage` if there is enough.
    Probe,
    /// Rewrites the segments that hold much garbage.
    Garbage,
    /// Removes every deleted value, so that due tombstones can be dropped.
    Deletes,
    /// Removes every superseded message.
    Everything,
}

/// The work that is due.
#[derive(Default)]
pub(super) struct Pick<'a> {
    pub kind: Option<PassKind>,
    /// Unsealed segments with much garbage, to be sealed first so that the pass covers them whole.
    pub seal: Vec<(&'a QueueCompactor, Arc<Segment>)>,
}

/// The oldest queue of a family keeps this for the whole family, except for `totals`.
#[derive(Default)]
pub(super) struct PickerState {
    pub estimate: Option<Arc<GarbageEstimate>>,
    /// The estimate as of the start of the last pass for garbage that has run to its end.
    pub tried: Option<Arc<GarbageEstimate>>,
    /// The family is left alone until this time, unless it grows to this many bytes.
    pub cooldown: Option<(Duration, u64)>,
    /// Whether the last background pass removed much, while much more was appended.
    pub write_heavy: bool,
    /// Under a history policy, due tombstones start no pass until this time.
    pub deletes_after: Duration,
    /// How long the last estimate took to make.
    pub estimate_time: Duration,
    /// The latest attempt to reclaim space that freed nothing.
    pub failed_reclaim: Option<ReclaimAttempt>,
    /// All compaction of this queue since the store was opened.
    pub totals: CompactionReport,
}

pub(super) fn pick<'a>(family: &'a Family, throttle: ThrottleFn<'_>) -> Result<Pick<'a>> {
    let (config, mut pick) = (family[0].log.config(), Pick::default());
    let for_transactions = || Ok(transactions::is_due(family)?.then_some(PassKind::Merge));
    if !config.cleanup_policy.compacts() {
        return Ok(Pick { kind: for_transactions()?, ..pick });
    }
    if erasure_is_due(family)? {
        pick.kind = Some(PassKind::Everything);
    } else if cooldown_left(family).is_none() || family[0].picker().write_heavy {
        let for_tombstones = match deletes_wait(family).is_zero() {
            true => pick_for_tombstones(family, &config, Urgency::Background)?,
            false => None,
        };
        pick = pick_for_garbage(family, config.min_cleanable_dirty_ratio, throttle)?;
        let for_merge =
            || family.iter().any(|it| merge::is_due(&it.log)).then_some(PassKind::Merge);
        pick.kind = pick.kind.max(for_tombstones).or_else(for_merge);
        if pick.kind.is_none() {
            pick.kind = for_transactions()?;
        }
    }
    Ok(pick)
}

fn pick_for_garbage<'a>(
    family: &'a Family,
    ratio: f64,
    throttle: ThrottleFn<'_>,
) -> Result<Pick<'a>> {
    let (log, mut seal) = (&family[0].log, Vec::new());
    if family.iter().any(|queue| queue.is_write_heavy()) {
        return Ok(Pick { kind: Some(PassKind::Probe), seal });
    }
    let state = family[0].picker();
    let (previous, tried) = (state.estimate.clone(), state.tried.clone());
    drop(state);
    let (began, estimate) = (log.env().clock.elapsed(), estimate_garbage(family, throttle)?);
    let is_unchanged = previous.is_some_and(|previous| Arc::ptr_eq(&previous, &estimate));
    if !is_unchanged {
        family[0].picker().estimate_time = log.env().clock.elapsed().saturating_sub(began);
    }
    // A pass that has left this very state behind would find nothing the second time either.
    let was_tried = tried.is_some_and(|tried| Arc::ptr_eq(&tried, &estimate));
    let is_futile = was_tried && log.jobs.failure(Task::Compact).is_none();
    if is_futile || !estimate.total().reaches(ratio) {
        if !is_unchanged && estimate.messages > log.env().tuning.costly_estimate_messages {
            start_cooldown(family);
        }
        return Ok(Pick::default());
    }
    for (queue, segments) in family.iter().zip(&estimate.queues) {
        for unsealed in queue.log.current().unsealed() {
            if segments.iter().rev().any(|(id, it)| *id == unsealed.id && it.reaches(ratio / 2.0)) {
                seal.push((&**queue, unsealed.clone()));
            }
        }
    }
    Ok(Pick { kind: Some(PassKind::Garbage), seal })
}

fn deletes_wait(family: &Family) -> Duration {
    let after = family[0].picker().deletes_after;
    after.saturating_sub(family[0].log.env().clock.elapsed())
}

pub(super) fn pick_for_tombstones(
    family: &Family,
    config: &TopicConfig,
    urgency: Urgency,
) -> Result<Option<PassKind>> {
    let kind_for = |queue: &QueueCompactor, view: &View| {
        let now = &queue.log.env().now();
        let below = droppable_below(family, queue, view, (config, urgency), now)?;
        if config.keeps_history() {
            let (version, from) =
                (&view.version, tombstones::unchecked_from(&view.version, config));
            let drops =
                tombstones::first_in(&version.segments, from)?.is_some_and(|it| it.offset < below);
            // A due tombstone's history goes even while a reader holds the tombstone back.
            let is_due =
                drops || tombstones::time_until_history_goes(version, config, now)?.is_zero();
            return Ok(is_due.then_some(PassKind::Deletes));
        }
        let summaries = view.version.segments.iter().map(|segment| segment.summary());
        let due = summaries.filter(|it| it.tombstones.is_some_and(|it| it.first.offset < below));
        // Below this watermark it is already known that no older value is left.
        let applied_to = view.version.watermarks.deletes_applied_to;
        let kind = |end| if end <= applied_to { PassKind::Tombstones } else { PassKind::Deletes };
        Ok(due.map(|summary| kind(summary.end.min(below))).max())
    };
    family.iter().try_fold(None, |kind: Option<PassKind>, queue| {
        let view = |log: &Log| log.view().map(|view| log.transactions().settled(view));
        Ok(kind.max(queue.log.with_view(view, |view| kind_for(queue, view))?))
    })
}

/// Whether anything but garbage calls for a pass.
pub(crate) fn is_due(family: &Family) -> Result<bool> {
    Ok(erasure_is_due(family)?
        || pick_for_tombstones(family, &family[0].log.config(), Urgency::Background)?.is_some())
}

pub(crate) fn stored_bytes(family: &Family) -> u64 {
    family.iter().map(|queue| queue.log.current().bytes()).sum()
}

/// How long until time alone may make a pass due. Erasure is scheduled by maintenance.
pub(super) fn time_until_due(family: &Family) -> Result<Duration> {
    let (config, now, mut next) = (family[0].log.config(), family[0].log.env().now(), NEVER);
    if !config.cleanup_policy.compacts() {
        return Ok(NEVER);
    }
    if let Some(left) = cooldown_left(family) {
        return Ok(if family[0].picker().write_heavy { Duration::ZERO } else { left });
    }
    let estimate_time = family[0].picker().estimate_time;
    let (deletes_wait, min_wait) =
        (deletes_wait(family), batching(&config, config.history, estimate_time));
    for queue in family {
        next = next.min(queue.log.with_view(Log::view, |view| {
            let lag = view.slice().time_until_next_aged(config.min_compaction_lag, &now)?;
            let history = view.slice().time_until_next_aged(config.history, &now)?.max(min_wait);
            let deletes = tombstones::time_until_due(&view.version, &config, &now)?;
            Ok(lag.min(history).min(deletes.max(deletes_wait)))
        })?);
    }
    Ok(next)
}

/// How long to collect the history that comes due at `age`. Finding it takes a read of the whole
/// family, which `took` this long. That may use a hundredth of the time, and the history may stay an
/// eighth longer for it.
fn batching(config: &TopicConfig, age: Duration, took: Duration) -> Duration {
    let age = age.min(config.erasure_lag().unwrap_or(age));
    if config.keeps_history() { (age / 8).min(100 * took) } else { Duration::ZERO }
}

/// Records a background pass of some `kind`, which `took` this long. It began with `stored` bytes,
/// and `freed` some of them.
pub(super) fn record_pass(
    family: &Family,
    (kind, took): (PassKind, Duration),
    stored: u64,
    freed: u64,
) {
    start_cooldown(family);
    if kind >= PassKind::Deletes {
        let (env, config) = (family[0].log.env(), family[0].log.config());
        family[0].picker().deletes_after =
            env.deadline(batching(&config, tombstones::min_age(&config), took));
    }
    let appended = (stored_bytes(family) + freed).saturating_sub(stored);
    let much = (stored / 8).max(family[0].log.segment_limit());
    family[0].picker().write_heavy = freed > stored / 4 && appended >= much;
}

fn start_cooldown(family: &Family) {
    let (log, bytes) = (&family[0].log, stored_bytes(family));
    let growth = (bytes / 4).max(log.segment_limit());
    let until = log.env().deadline(log.env().tuning.compaction_cooldown);
    let mut state = family[0].picker();
    (state.cooldown, state.write_heavy) = (Some((until, bytes + growth)), false);
}

fn cooldown_left(family: &Family) -> Option<Duration> {
    let (until, bytes) = family[0].picker().cooldown?;
    let left = until.saturating_sub(family[0].log.env().clock.elapsed());
    (!left.is_zero() && stored_bytes(family) < bytes).then_some(left)
}
