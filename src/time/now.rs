//! Ages and deadlines, as of one moment.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::timeline::bounded;
use crate::config::millis;
use crate::format::record::Deadline;
use crate::format::timeline::Timeline;

/// How much of the wall clock's word is taken for time that no timer measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trust {
    /// What has held for ten minutes. Whatever destroys goes by this.
    Confirmed,
    /// Also the time that the machine seems to have been off. Reads and erasure go by this.
    Visible,
    /// All of it.
    Reported,
}

/// One moment. Times are in milliseconds, and a `stamp` is an append time.
#[derive(Clone, Debug)]
pub(crate) struct Now {
    stamp: i64,
    timeline: Arc<Timeline>,
    /// How much of all jumps together is not proven, and how much is not shown.
    unproven: i64,
    unshown: i64,
}

/// The append times of one period, up to the next one's start.
#[derive(Clone, Copy)]
struct Span {
    first: i64,
    last: i64,
    /// `None` where it was lost.
    lead: Option<i64>,
    /// The age of `first`, and that of the next period's start, below which no age falls.
    oldest: i64,
    youngest: i64,
}

impl Span {
    fn age(&self, stamp: i64) -> i64 {
        (self.oldest - (stamp - self.first)).max(self.youngest)
    }

    /// What the wall clock would show now had it run on from `stamp` with no step.
    fn wall_since(&self, stamp: i64) -> Option<i64> {
        Some(stamp - self.lead? + self.age(stamp))
    }
}

impl Now {
    pub(super) fn new(stamp: u64, timeline: Arc<Timeline>) -> Self {
        let jumps = || timeline.periods.iter().map(|period| period.jump);
        let doubted = |belief| jumps().map(|jump| jump.reported - jump.believed(belief)).sum();
        let (unproven, unshown) = (doubted(Trust::Confirmed), doubted(Trust::Visible));
        Self { stamp: stamp as i64, timeline, unproven, unshown }
    }

    pub(crate) fn append_time(&self) -> u64 {
        self.stamp as u64
    }

    pub(crate) fn wall(&self) -> i64 {
        self.stamp - self.timeline.last().wall_offset
    }

    /// Whether time has simply run on since `earlier`, so that what was due then is due now.
    pub(crate) fn has_same_timeline(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &earlier.timeline)
    }

    /// Newest first. The last one has all that came before the timeline.
    fn spans(&self, belief: Trust) -> impl Iterator<Item = Span> {
        let Timeline { periods, replaced, .. } = &*self.timeline;
        let last = self.timeline.last();
        let running = (self.stamp - last.start).max(0);
        let newest = Span {
            first: last.start,
            last: self.stamp.max(last.start),
            lead: Some(last.wall_offset),
            oldest: running,
            youngest: 0,
        };
        let earlier =
            periods.iter().rev().skip(1).map(|it| (it.start, Some(it.wall_offset), it.len));
        let earlier = earlier.chain([(0, (!replaced).then_some(0), 0)]).zip(periods.iter().rev());
        let earlier = earlier.scan(running, move |age, ((first, lead, len), next)| {
            let youngest = *age;
            *age += len + next.jump.believed(belief).max(0);
            Some(Span { first, last: next.start - 1, lead, oldest: *age, youngest })
        });
        std::iter::once(newest).chain(earlier)
    }

    /// The span of `stamp`, with the stamp itself. One in the future counts as now.
    fn locate(&self, stamp: u64, belief: Trust) -> Option<(Span, i64)> {
        let stamp = bounded(stamp);
        self.spans(belief).find(|span| span.first <= stamp).map(|span| (span, stamp.min(span.last)))
    }

    pub(crate) fn age(&self, stamp: u64, belief: Trust) -> u64 {
        self.locate(stamp, belief).map_or(0, |(span, stamp)| span.age(stamp) as u64)
    }

    /// Whether what was appended at `stamp` has surely reached `age`, and so may be destroyed.
    pub(crate) fn has_aged(&self, stamp: u64, age: Duration) -> bool {
        self.age(stamp, Trust::Confirmed) >= millis(age)
    }

    /// The append time below which everything is at least `age` old.
    pub(crate) fn aged_before(&self, age: u64, belief: Trust) -> u64 {
        let age = i64::try_from(age).unwrap_or(i64::MAX);
        if age == 0 {
            return u64::MAX;
        }
        let span = self.spans(belief).find(|span| span.oldest >= age);
        span.map_or(0, |span| ((span.first + (span.oldest - age)).min(span.last) + 1) as u64)
    }

    /// What the wall clock showed at `stamp`, were it right now.
    pub(crate) fn wall_at(&self, stamp: u64) -> i64 {
        self.wall() - self.age(stamp, Trust::Reported) as i64
    }

    /// The wall clock, less the jumps that are not believed.
    pub(crate) fn trusted_wall(&self, belief: Trust) -> i64 {
        match belief {
            Trust::Confirmed => self.wall() - self.unproven,
            Trust::Visible => self.wall() - self.unshown,
            Trust::Reported => self.wall(),
        }
    }

    /// How far the wall clock moved between two append times, if they lie in different periods.
    pub(crate) fn step_between(&self, from: u64, to: u64) -> Option<i64> {
        let (timeline, from, to) = (&self.timeline, bounded(from), bounded(to));
        let stepped = timeline.periods.iter().any(|period| (from + 1..=to).contains(&period.start));
        stepped.then(|| timeline.wall_clock_at(to) - timeline.wall_clock_at(from))
    }

    /// The first append time of the present period.
    pub(super) fn period_start(&self) -> u64 {
        self.timeline.last().start as u64
    }

    /// The time to compare with the end of a time to live that began at `stamp`.
    pub(super) fn wall_since(&self, stamp: u64, belief: Trust) -> i64 {
        let wall = self.locate(stamp, belief).and_then(|(span, stamp)| span.wall_since(stamp));
        wall.unwrap_or_else(|| self.trusted_wall(belief))
    }

    /// How long a message that was appended at `stamp` has left. It has expired unless that is
    /// above zero.
    pub(crate) fn time_left(&self, deadline: Deadline, stamp: u64, belief: Trust) -> i64 {
        if let Deadline::AfterAppend(end) = deadline {
            let wall = self.wall_since(stamp, belief);
            // No time to live ends before it begins, so such a deadline was given as a date.
            if end >= wall - self.age(stamp, belief) as i64 {
                return end.saturating_sub(wall);
            }
        }
        deadline.time().saturating_sub(self.trusted_wall(belief))
    }

    /// For messages appended within `stamps`: every deadline up to the range's start has passed,
    /// and none after its end. The two are equal unless the clock was wrong or is doubted.
    pub(crate) fn expiry_cutoffs(
        &self,
        stamps: RangeInclusive<u64>,
        belief: Trust,
    ) -> RangeInclusive<i64> {
        let (from, to) = (bounded(*stamps.start()), bounded(*stamps.end()));
        let spans = self.spans(belief).take_while(|span| span.last >= from);
        let ends = spans.filter(|span| span.first <= to).flat_map(|span| {
            [from.max(span.first), to.min(span.last)].map(|stamp| span.wall_since(stamp))
        });
        let wall = self.trusted_wall(belief);
        let ends = ends.flatten().chain([self.wall_since(*stamps.end(), belief)]);
        let (least, most) = ends.fold((wall, wall), |(a, b), end| (a.min(end), b.max(end)));
        least..=most
    }
}
