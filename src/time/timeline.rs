//! How a timeline changes when the clock steps or the machine restarts.
//!
//! There is no telling whether the clock was wrong before a step or is wrong after it. So each rule
//! here picks the reading under which messages are youngest, and the opposite step undoes it.

use super::{AppendTime, Trust};
use crate::clock::ClockReading;
use crate::format::timeline::{Jump, MAX_PERIODS, Period, TIME_LIMIT, Timeline};

const MINUTE_MS: i64 = 60_000;
/// A smaller difference between the wall clock and the timer does not count as a step.
const TOLERANCE_MS: i64 = 100;
/// How long a jump must hold before it is confirmed.
const CONFIRM_AFTER_MS: i64 = 10 * MINUTE_MS;
/// The most of a restart's own jump that counts towards confirming earlier jumps. Without this, a
/// store that is only ever open for moments, each time on a new machine, would never age.
const RESTART_CREDIT_MS: i64 = MINUTE_MS;
/// A step this soon after a restart is taken to correct the time at which the machine started.
const START_UP_MS: i64 = 60 * MINUTE_MS;
/// A clock that was behind by more than this is taken to have lost its time at a restart.
const RESET_MS: i64 = 24 * 60 * MINUTE_MS;
/// How much measured time may be left unsaved where a power cut could lose it.
const AT_RISK_MS: i64 = 10 * MINUTE_MS;
/// A clock that shows a time before the start of 2020 was never set.
const EARLIEST_MS: i64 = 1_577_836_800_000;

/// Why a store has no stored timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TimelineOrigin {
    /// It is new, and holds no messages.
    NewStore,
    /// It predates timelines, so its append times are wall times.
    Unrecorded,
    /// Its timeline was damaged.
    Lost,
}

/// Converts clock readings into append times, for as long as the timeline need not change.
#[derive(Clone, Copy)]
pub(super) struct Anchor {
    wall_offset: i64,
    /// The append time at which the timer showed zero.
    timer_zero: i64,
    /// The append time at which the next jump is due to be confirmed.
    until: i64,
}

impl Anchor {
    #[inline]
    pub(super) fn time(self, reading: ClockReading) -> Option<AppendTime> {
        let ClockReading { wall, monotonic } = reading;
        let (time, expected) = (wall + self.wall_offset, self.timer_zero + monotonic);
        ((time - expected).abs() <= TOLERANCE_MS && expected < self.until)
            .then_some(AppendTime { time: time as u64, wall })
    }
}

impl Jump {
    pub(super) fn trusted(&self, trust: Trust) -> i64 {
        self.reported.min(match trust {
            Trust::Confirmed => self.confirmed,
            Trust::Visible => self.visible,
            Trust::Reported => self.reported,
        })
    }

    /// How much steps back have taken from it, which a step ahead may restore.
    fn shortfall(&self) -> i64 {
        (self.max_trusted - self.reported).max(0)
    }

    fn is_confirmed(&self) -> bool {
        (self.visible, self.confirmed) == (self.reported, self.reported)
    }

    /// A change at a restart is visible at once, since the machine usually was off for that long.
    fn change(&mut self, by: i64, at_restart: bool) {
        if by != 0 {
            (self.reported, self.confirm_after) = (self.reported + by, CONFIRM_AFTER_MS);
            if at_restart {
                self.make_visible();
            }
        }
    }

    fn make_visible(&mut self) {
        self.visible = self.visible.max(self.reported);
        self.max_trusted = self.max_trusted.max(self.visible);
    }

    fn confirm(&mut self) {
        self.make_visible();
        (self.visible, self.confirmed, self.confirm_after) = (self.reported, self.reported, 0);
    }

    /// Combines two jumps into one. `measured` is the part of `next` that is counted as a period.
    fn join(self, next: Self, measured: i64) -> Self {
        let sum = |trust| self.trusted(trust) + next.trusted(trust) - measured;
        Self {
            reported: sum(Trust::Reported),
            visible: sum(Trust::Visible),
            confirmed: sum(Trust::Confirmed),
            max_trusted: self.max_trusted + next.max_trusted - measured,
            confirm_after: self.confirm_after.max(next.confirm_after),
        }
    }
}

impl Timeline {
    pub(super) fn begin(
        reading: ClockReading,
        timer_id: Option<u64>,
        origin: TimelineOrigin,
    ) -> Self {
        let (mut jump, after_restart) = (Jump::default(), origin != TimelineOrigin::NewStore);
        jump.change(reading.wall, true);
        if !after_restart {
            jump.confirm();
        }
        jump.max_trusted = jump.max_trusted.max(EARLIEST_MS);
        let first = Period { start: reading.wall, wall_offset: 0, len: 0, after_restart, jump };
        let replaced = origin == TimelineOrigin::Lost;
        Self { timer_id, timer_at_start: reading.monotonic, replaced, periods: vec![first] }
    }

    /// Confirms the time before the first period up to `time`, as the process that stored it had.
    pub(super) fn confirm_earlier(&mut self, time: u64) {
        let jump = &mut self.periods[0].jump;
        jump.confirmed = jump.confirmed.max(bounded(time).min(jump.reported));
    }

    pub(super) fn last(&self) -> &Period {
        &self.periods[self.periods.len() - 1]
    }

    fn last_mut(&mut self) -> &mut Period {
        let last = self.periods.len() - 1;
        &mut self.periods[last]
    }

    fn jumps(&mut self) -> impl DoubleEndedIterator<Item = &mut Jump> {
        self.periods.iter_mut().map(|period| &mut period.jump)
    }

    pub(super) fn append_time(&self, reading: ClockReading) -> i64 {
        reading.wall + self.last().wall_offset
    }

    pub(super) fn anchor(&self) -> Anchor {
        let Period { start, wall_offset, .. } = *self.last();
        let pending = self.periods.iter().filter(|period| !period.jump.is_confirmed());
        let until =
            pending.map(|period| start + period.jump.confirm_after).min().unwrap_or(i64::MAX);
        Anchor { wall_offset, timer_zero: start - self.timer_at_start, until }
    }

    /// Measures the last period up to `reading`.
    pub(super) fn measure(&mut self, reading: ClockReading) {
        self.last_mut().len = (reading.monotonic - self.timer_at_start).max(0);
    }

    /// Whether it differs from `saved` by more than a slightly longer last period.
    pub(super) fn has_outgrown(&self, saved: &Self) -> bool {
        let mut grown = saved.clone();
        grown.last_mut().len = self.last().len;
        grown != *self || self.last().len - saved.last().len >= MINUTE_MS
    }

    /// Whether a power cut would lose much of the time measured since `saved`. The next run would
    /// see that time as a jump, and could mistake it for the correction of a step back.
    pub(super) fn has_time_at_risk(&self, saved: &Self) -> bool {
        let shortfall: i64 = self.periods.iter().map(|period| period.jump.shortfall()).sum();
        shortfall.min(self.last().len - saved.last().len) >= AT_RISK_MS
    }

    /// Continues in a new process, and returns whether that began a period.
    pub(super) fn resume(&mut self, reading: ClockReading, timer_id: Option<u64>) -> bool {
        let last = *self.last();
        let ran_on = reading.monotonic >= self.timer_at_start + last.len;
        if timer_id.is_some() && timer_id == self.timer_id && ran_on {
            self.advance(reading);
        } else {
            self.timer_id = timer_id;
            self.step(reading, true);
            self.confirm_due_jumps();
        }
        self.last().start != last.start
    }

    /// Makes the jumps that the last step changed visible to reads.
    pub(super) fn expose_last_step(&mut self) {
        let changed = self.jumps().filter(|jump| jump.confirm_after == CONFIRM_AFTER_MS);
        changed.for_each(Jump::make_visible);
    }

    /// Applies a new reading of the last period's timer.
    pub(super) fn advance(&mut self, reading: ClockReading) {
        self.measure(reading);
        if self.difference(reading).abs() > TOLERANCE_MS {
            self.step(reading, false);
        }
        self.confirm_due_jumps();
    }

    /// How far the wall clock is past the end of the last period.
    fn difference(&self, reading: ClockReading) -> i64 {
        self.append_time(reading) - (self.last().start + self.last().len)
    }

    fn confirm_due_jumps(&mut self) {
        let len = self.last().len;
        self.jumps().filter(|jump| jump.confirm_after <= len).for_each(Jump::confirm);
    }

    fn step(&mut self, reading: ClockReading, at_restart: bool) {
        let by = self.difference(reading);
        if !at_restart || by < -TOLERANCE_MS {
            let direction = if by < 0 { "back" } else { "ahead" };
            tracing::warn!(
                "the wall clock has stepped {direction} by {:.1} s; nothing is removed on account \
                 of that until it has held for ten minutes",
                by.abs() as f64 / 1000.0
            );
        }
        let credit = if at_restart { by.clamp(0, RESTART_CREDIT_MS) } else { 0 };
        self.count_towards_confirmation(self.last().len + credit);
        let mut jump = Jump::default();
        if by < 0 {
            self.step_back(-by, at_restart);
        } else {
            jump.change(self.step_ahead(by, at_restart), at_restart);
        }
        self.begin_period(reading, jump, at_restart);
    }

    fn count_towards_confirmation(&mut self, time: i64) {
        self.jumps().for_each(|jump| jump.confirm_after = (jump.confirm_after - time).max(0));
    }

    /// Shortens the newest jumps. The first may go negative, since no age includes it.
    fn step_back(&mut self, mut by: i64, at_restart: bool) {
        // A wrong step ahead may have lengthened an old jump, so unconfirmed time is taken first.
        for jump in self.jumps().rev() {
            let taken = by.min(jump.reported - jump.trusted(Trust::Confirmed));
            jump.change(-taken, at_restart);
            by -= taken;
        }
        for (index, period) in self.periods.iter_mut().enumerate().rev() {
            let taken = if index == 0 { by } else { by.min(period.jump.reported) };
            period.jump.change(-taken, at_restart);
            by -= taken;
        }
    }

    /// Lengthens the jumps that a step ahead corrects, and returns what is left for a new one.
    fn step_ahead(&mut self, by: i64, at_restart: bool) -> i64 {
        let mut left = by;
        for jump in self.jumps() {
            let shortfall = jump.shortfall();
            // At a restart, a step that is far too small to undo the earlier one is just downtime.
            if !at_restart || left >= shortfall / 2 {
                let given = left.min(shortfall);
                jump.change(given, at_restart);
                left -= given;
            }
        }
        // If the machine started with its clock behind, the restart's jump was too short.
        let started = self.periods.iter().rposition(|period| period.after_restart).unwrap_or(0);
        let uptime: i64 = self.periods[started..].iter().map(|period| period.len).sum();
        let first = &mut self.periods[started];
        if by - left > RESET_MS || (first.after_restart && !at_restart && uptime < START_UP_MS) {
            first.jump.change(std::mem::take(&mut left), at_restart);
        }
        left
    }

    fn begin_period(&mut self, reading: ClockReading, jump: Jump, after_restart: bool) {
        let end = self.last().start + self.last().len;
        let start = reading.wall.max(end + jump.reported.max(TOLERANCE_MS + 1));
        let wall_offset = start - reading.wall;
        self.periods.push(Period { start, wall_offset, len: 0, after_restart, jump });
        self.timer_at_start = reading.monotonic;
        if self.periods.len() > MAX_PERIODS {
            self.merge_two();
        }
    }

    /// Moves future append times above the stored append time `time`, and returns whether that
    /// changed anything. Messages in between count as appended just now. A `provisional` last
    /// period is moved, and any other is ended.
    pub(super) fn rise_above(
        &mut self,
        time: u64,
        reading: ClockReading,
        provisional: bool,
    ) -> bool {
        let time = bounded(time);
        if time <= self.append_time(reading) + if provisional { 0 } else { TOLERANCE_MS } {
            return false;
        }
        if !provisional {
            self.measure(reading);
            self.count_towards_confirmation(self.last().len);
            self.begin_period(reading, Jump::default(), false);
        }
        let earlier = self.periods.iter().rev().nth(1);
        let earlier_end = earlier.map_or(0, |earlier| earlier.start + earlier.len);
        let last = self.last_mut();
        let by = (time + 1 - last.start).max(0);
        (last.start, last.wall_offset) = (last.start + by, last.wall_offset + by);
        // The current clock may be the wrong one, so let a step ahead restore this time.
        last.jump.max_trusted = last.jump.max_trusted.max(time - earlier_end);
        true
    }

    /// Merges the two closest past periods. That ages no message, and advances no deadline.
    fn merge_two(&mut self) {
        let skipped = |a: &Period, b: &Period| b.start - (a.start + a.len);
        let cost = |index: &usize| {
            let (a, b) = (&self.periods[*index], &self.periods[*index + 1]);
            let error = (skipped(a, b) - b.jump.trusted(Trust::Confirmed)).abs();
            (error + (a.wall_offset - b.wall_offset).abs(), b.jump.max_trusted)
        };
        let Some(index) = (0..self.periods.len() - 2).min_by_key(cost) else { return };
        let (b, a) = (self.periods.remove(index + 1), &mut self.periods[index]);
        let measured = skipped(a, &b).min(b.jump.trusted(Trust::Confirmed));
        a.jump = a.jump.join(b.jump, measured);
        (a.len, a.wall_offset) = (a.len + measured + b.len, a.wall_offset.max(b.wall_offset));
        a.after_restart |= b.after_restart;
    }
}

/// Caps an append time for safe arithmetic. A capped time is still in the future.
pub(super) fn bounded(time: u64) -> i64 {
    time.min(TIME_LIMIT as u64 / 2) as i64
}
