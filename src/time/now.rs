//! Ages and deadlines, as of one moment.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::timeline::bounded;
use crate::config::millis;
use crate::format::record::Deadline;
use crate::format::timeline::Timeline;

/// How much of each clock jump is counted towards ages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trust {
    /// Only what has held for ten minutes. Everything that removes data by age uses this.
    Confirmed,
    /// Also the time that the machine seems to have been off. Reads and erasure deadlines use this.
    Visible,
    /// All that the wall clock reports.
    Reported,
}

/// One moment on the store's timeline. All times are in milliseconds.
#[derive(Clone, Debug)]
pub(crate) struct Now {
    time: i64,
    timeline: Arc<Timeline>,
    /// How much of all jumps together is not confirmed, and how much is not visible.
    unconfirmed: i64,
    invisible: i64,
}

/// The append times of one period, up to the next one's start.
#[derive(Clone, Copy)]
struct AgeSpan {
    first: i64,
    last: i64,
    /// `None` if it was lost with a damaged timeline.
    wall_offset: Option<i64>,
    /// The age of `first`, and the age of the next period's start, which is the span's minimum.
    oldest: i64,
    youngest: i64,
}

impl AgeSpan {
    fn age(&self, time: i64) -> i64 {
        (self.oldest - (time - self.first)).max(self.youngest)
    }

    /// What the wall clock would show now if it had not stepped since append time `time`.
    fn wall_since(&self, time: i64) -> Option<i64> {
        Some(time - self.wall_offset? + self.age(time))
    }
}

impl Now {
    pub(super) fn new(time: u64, timeline: Arc<Timeline>) -> Self {
        let jumps = || timeline.periods.iter().map(|period| period.jump);
        let untrusted = |trust| jumps().map(|jump| jump.reported - jump.trusted(trust)).sum();
        let (unconfirmed, invisible) = (untrusted(Trust::Confirmed), untrusted(Trust::Visible));
        Self { time: time as i64, timeline, unconfirmed, invisible }
    }

    pub(crate) fn append_time(&self) -> u64 {
        self.time as u64
    }

    pub(crate) fn wall(&self) -> i64 {
        self.time - self.timeline.last().wall_offset
    }

    /// Whether no jump has changed since `earlier`, so that what was due then is still due.
    pub(crate) fn has_same_timeline(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &earlier.timeline) || self.timeline == earlier.timeline
    }

    /// The spans, newest first. The last one covers all time before the timeline began.
    fn spans(&self, trust: Trust) -> impl Iterator<Item = AgeSpan> {
        let Timeline { periods, replaced, .. } = &*self.timeline;
        let last = self.timeline.last();
        let running = (self.time - last.start).max(0);
        let (first, wall_offset) = (last.start, Some(last.wall_offset));
        let newest =
            AgeSpan { first, last: first + running, wall_offset, oldest: running, youngest: 0 };
        let earlier =
            periods.iter().rev().skip(1).map(|it| (it.start, Some(it.wall_offset), it.len));
        let earlier = earlier.chain([(0, (!replaced).then_some(0), 0)]).zip(periods.iter().rev());
        let earlier = earlier.scan(running, move |age, ((first, wall_offset, len), next)| {
            let youngest = *age;
            *age += len + next.jump.trusted(trust).max(0);
            Some(AgeSpan { first, last: next.start - 1, wall_offset, oldest: *age, youngest })
        });
        std::iter::once(newest).chain(earlier)
    }

    /// The span of an append time, and that time. One in the future is treated as now.
    fn locate(&self, time: u64, trust: Trust) -> Option<(AgeSpan, i64)> {
        let time = bounded(time);
        self.spans(trust).find(|span| span.first <= time).map(|span| (span, time.min(span.last)))
    }

    pub(crate) fn age(&self, time: u64, trust: Trust) -> u64 {
        self.locate(time, trust).map_or(0, |(span, time)| span.age(time) as u64)
    }

    /// Whether a message appended at `time` is confirmed to have reached `age`, and may be removed.
    pub(crate) fn has_aged(&self, time: u64, age: Duration) -> bool {
        self.time_until_aged(time, age).is_zero()
    }

    pub(crate) fn time_until_aged(&self, time: u64, age: Duration) -> Duration {
        Duration::from_millis(millis(age).saturating_sub(self.age(time, Trust::Confirmed)))
    }

    /// The append time below which everything is at least `age` old.
    pub(crate) fn aged_before(&self, age: u64, trust: Trust) -> u64 {
        let age = i64::try_from(age).unwrap_or(i64::MAX);
        if age == 0 {
            return u64::MAX;
        }
        let span = self.spans(trust).find(|span| span.oldest >= age);
        span.map_or(0, |span| ((span.first + (span.oldest - age)).min(span.last) + 1) as u64)
    }

    /// The wall time of an append time, assuming that the wall clock is right now.
    pub(crate) fn wall_at(&self, time: u64) -> i64 {
        self.wall() - self.age(time, Trust::Reported) as i64
    }

    /// The wall clock, less the parts of jumps that `trust` does not count.
    pub(crate) fn trusted_wall(&self, trust: Trust) -> i64 {
        match trust {
            Trust::Confirmed => self.wall() - self.unconfirmed,
            Trust::Visible => self.wall() - self.invisible,
            Trust::Reported => self.wall(),
        }
    }

    /// How far the wall clock moved between two append times, if they lie in different periods.
    pub(crate) fn step_between(&self, from: u64, to: u64) -> Option<i64> {
        let (timeline, from, to) = (&self.timeline, bounded(from), bounded(to));
        let stepped = timeline.periods.iter().any(|period| (from + 1..=to).contains(&period.start));
        stepped.then(|| timeline.wall_clock_at(to) - timeline.wall_clock_at(from))
    }

    /// The first append time of the current period.
    pub(super) fn period_start(&self) -> u64 {
        self.timeline.last().start as u64
    }

    /// The wall time to compare with the deadline of a time to live that began at `time`.
    pub(super) fn wall_since(&self, time: u64, trust: Trust) -> i64 {
        let wall = self.locate(time, trust).and_then(|(span, time)| span.wall_since(time));
        wall.unwrap_or_else(|| self.trusted_wall(trust))
    }

    /// The milliseconds left to a message appended at `time`: zero or less if it has expired.
    pub(crate) fn time_left(&self, deadline: Deadline, time: u64, trust: Trust) -> i64 {
        if let Deadline::AfterAppend(end) = deadline {
            let wall = self.wall_since(time, trust);
            // No time to live ends before it begins, so an earlier deadline was given as a date.
            if end >= wall - self.age(time, trust) as i64 {
                return end.saturating_sub(wall);
            }
        }
        deadline.time().saturating_sub(self.trusted_wall(trust))
    }

    /// For messages appended within `times`: every deadline up to the result's start has passed,
    /// and none after its end has. The two are equal unless the clock has jumped.
    pub(crate) fn expiry_cutoffs(
        &self,
        times: RangeInclusive<u64>,
        trust: Trust,
    ) -> RangeInclusive<i64> {
        let (from, to) = (bounded(*times.start()), bounded(*times.end()));
        let spans = self.spans(trust).take_while(|span| span.last >= from);
        let ends = spans.filter(|span| span.first <= to).flat_map(|span| {
            [from.max(span.first), to.min(span.last)].map(|time| span.wall_since(time))
        });
        let wall = self.trusted_wall(trust);
        let ends = ends.flatten().chain([self.wall_since(*times.end(), trust)]);
        let (min, max) = ends.fold((wall, wall), |(a, b), end| (a.min(end), b.max(end)));
        min..=max
    }
}
