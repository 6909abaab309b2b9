//! The true time, and a machine's clock that may differ from it.

use std::time::Duration;

use lastword::sim::SimClock;

use super::judge::has_aged;

/// How long the engine doubts time that no timer measured.
pub const PROBATION: Duration = Duration::from_secs(600);

/// What can happen to the clock in one history. Each allows the deadlines whose every effect the
/// model can foretell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockFaults {
    /// It is always right, across restarts of the machine too. Deadlines may be dates.
    None,
    /// It steps while the machine runs. Deadlines are times to live.
    Steps,
    /// It may also be wrong when the machine starts. Nothing has a deadline.
    Restarts,
}

pub struct Time {
    pub clock: SimClock,
    /// The true time at which the history began, and at which the machine last started.
    began: u64,
    started: Option<u64>,
    /// Since when the clock has been wrong.
    wrong_since: Option<u64>,
}

impl Time {
    pub fn new() -> Self {
        let clock = SimClock::new();
        Self { began: clock.wall() as u64, clock, started: None, wrong_since: None }
    }

    /// The true time, in milliseconds since 1970.
    pub fn now(&self) -> u64 {
        self.began + self.clock.elapsed().as_millis() as u64
    }

    /// How far the clock is ahead.
    pub fn error(&self) -> i64 {
        self.clock.wall() - self.now() as i64
    }

    pub fn set_error(&mut self, error: i64) {
        self.clock.set_wall(self.now() as i64 + error);
        self.wrong_since = self.wrong_since.or(Some(self.now())).filter(|_| error != 0);
    }

    /// Whether the clock will have been wrong for its whole probation after `more`.
    pub fn would_be_believed(&self, more: Duration) -> bool {
        let then = self.now() + more.as_millis() as u64;
        self.wrong_since.is_some_and(|since| has_aged(since, PROBATION, then))
    }

    pub fn restart(&mut self, downtime: Duration, error: i64) {
        self.clock.advance(downtime);
        self.clock.reboot();
        self.started = Some(self.now());
        self.set_error(error);
    }

    /// Whether the engine cannot doubt that what happened at `time` has reached `age`.
    pub fn must_have_aged(&self, time: u64, age: Duration) -> bool {
        has_aged(time.max(self.started.unwrap_or(0)), age, self.now())
    }

    /// Whether the time for which the machine was off may still be in doubt.
    pub fn has_just_started(&self) -> bool {
        self.started.is_some_and(|started| !has_aged(started, PROBATION, self.now()))
    }
}
