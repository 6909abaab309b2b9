//! Schedules operations, and records their latency.
//!
//! At a set rate the load is open-loop: the schedule is fixed beforehand, and latency counts from
//! it. A stall thus shows in every operation that it delayed, which avoids coordinated omission.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use hdrhistogram::Histogram;

use super::plan::Rate;
use crate::process::interrupt::POLL;

/// A sleep overruns by about this much, which would count as latency. So a wait ends in a spin.
const SPIN_TIME: Duration = Duration::from_micros(100);
/// The time allowed for each thread to start, which must not count as latency.
const THREAD_START_TIME: Duration = Duration::from_millis(1);
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// The time since the run's start, and the signal that ends it.
pub struct RunClock {
    start: Instant,
    stopped: AtomicBool,
}

impl RunClock {
    /// A clock that reaches zero once this many threads have had time to start.
    pub fn new(threads: u32) -> Self {
        Self {
            start: Instant::now() + THREAD_START_TIME * threads,
            stopped: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Returns false if the run was stopped before `due`.
    pub fn wait_until(&self, due: Duration) -> bool {
        while !self.is_stopped() {
            match (self.start + due).checked_duration_since(Instant::now()) {
                None => return true,
                Some(left) if left > SPIN_TIME => std::thread::sleep(POLL.min(left - SPIN_TIME)),
                Some(_) => std::thread::yield_now(),
            }
        }
        false
    }
}

/// Numbers the operations of one kind of thread. Whichever thread is free takes the next.
pub struct RateSchedule {
    next: CachePadded<AtomicU64>,
    rate: Rate,
    /// How many messages or lookups one operation counts for.
    units_per_op: u64,
}

impl RateSchedule {
    pub fn new(rate: Rate, units_per_op: u64) -> Self {
        Self { next: CachePadded::default(), rate, units_per_op }
    }

    /// The next operation's number, and when it is due. With no rate it is due `now`, which the
    /// caller passes so that the clock is read once for each operation.
    #[inline]
    pub fn take(&self, now: Duration) -> (u64, Duration) {
        let sequence = self.next.fetch_add(1, Relaxed);
        (sequence, self.time_for(sequence * self.units_per_op).unwrap_or(now))
    }

    /// How long `work` messages or lookups take at the rate.
    #[inline]
    pub fn time_for(&self, work: u64) -> Option<Duration> {
        let nanos = u128::from(work) * NANOS_PER_SECOND / u128::from(self.rate.0?.get());
        Some(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
    }

    /// How much work the rate asks for before `time`.
    pub fn due_before(&self, time: Duration) -> Option<u64> {
        let work = time.as_nanos() * u128::from(self.rate.0?.get());
        let operations = work.div_ceil(NANOS_PER_SECOND * u128::from(self.units_per_op));
        Some(operations as u64 * self.units_per_op)
    }
}

/// What one thread did, or all of one kind.
pub struct WorkerStats {
    /// Messages, or lookups.
    pub count: u64,
    /// Offsets that were gone before a consumer came, or lookups of absent keys.
    pub absent: u64,
    /// When the last operation ended.
    pub ended: Duration,
    /// In nanoseconds, to three significant figures.
    pub latency: Histogram<u64>,
}

impl WorkerStats {
    pub fn new() -> Self {
        let latency = Histogram::new_with_max(u64::MAX >> 16, 3).expect("the bounds are valid");
        Self { count: 0, absent: 0, ended: Duration::ZERO, latency }
    }

    /// Counts work that was all done at `now`, and equally late.
    #[inline]
    pub fn record(&mut self, count: u64, latency: Duration, now: Duration) {
        self.latency.saturating_record_n(latency.as_nanos() as u64, count);
        (self.count, self.ended) = (self.count + count, now);
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.latency.add(other.latency).expect("all histograms have the same bounds");
        self.count += other.count;
        self.absent += other.absent;
        self.ended = self.ended.max(other.ended);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_does_not_move_the_operations_after_it() {
        let (schedule, late) = (RateSchedule::new(Rate(1000.try_into().ok()), 10), Duration::MAX);
        let due = [(); 3].map(|()| schedule.take(late).1.as_millis());
        assert_eq!(due, [0, 10, 20]);
        assert_eq!(schedule.due_before(Duration::from_millis(20)), Some(20));
        assert_eq!(schedule.due_before(Duration::from_millis(21)), Some(30));
        assert_eq!(RateSchedule::new(Rate(None), 10).take(late), (0, late));
    }
}
