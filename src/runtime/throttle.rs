//! The one throttle on background work: its use of the processor, its bytes per second, and the
//! rate at which it frees removed files.
//!
//! Where there are few cores, a writer that wakes from its sync on a core that is compacting may
//! wait for the kernel's next tick, which is many times longer than the sync took. So background
//! work yields to slow writers. Beside fast ones it does not, since it must keep up with them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Clock;
use crate::config::{Durability, Tuning};
use crate::disk::DeleteRate;
use crate::error::Result;
use crate::time::StoreClock;

/// Long work calls this now and then, with the bytes that it has handled since the last call. It
/// may block to slow the work, or fail to stop it.
pub(crate) type ThrottleFn<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

pub(crate) struct Throttle {
    clock: Arc<dyn Clock>,
    time: Arc<StoreClock>,
    tuning: Tuning,
    /// The append times of the store's latest append, and of the latest that waited for a sync.
    last_append: AtomicU64,
    last_synced_append: AtomicU64,
    /// The append time by which slow writers would have filled all recently preallocated space.
    filled_at: AtomicU64,
    next_yield: RateLimit,
    /// Charged with the time that was lost by yielding.
    yielded: RateLimit,
    /// Charged with the bytes that compaction handles.
    compacted: RateLimit,
}

/// The moment, in nanoseconds of [`Clock::elapsed`], by which all charges will have been paid.
#[derive(Default)]
struct RateLimit(AtomicU64);

impl RateLimit {
    fn paid_at(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    fn charge(&self, now: Duration, cost: Duration) -> Duration {
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let add = |paid_at: u64| paid_at.max(nanos(now)).saturating_add(nanos(cost));
        let before = self.0.fetch_update(Relaxed, Relaxed, |paid_at| Some(add(paid_at)));
        Duration::from_nanos(add(before.unwrap_or_default()))
    }
}

impl Throttle {
    pub(crate) fn new(clock: Arc<dyn Clock>, time: Arc<StoreClock>, tuning: Tuning) -> Self {
        Self {
            clock,
            time,
            tuning,
            last_append: AtomicU64::new(0),
            last_synced_append: AtomicU64::new(0),
            filled_at: AtomicU64::new(0),
            next_yield: RateLimit::default(),
            yielded: RateLimit::default(),
            compacted: RateLimit::default(),
        }
    }

    #[inline]
    pub(crate) fn record_append(&self, time: u64, durability: Durability) {
        let raise = |latest: &AtomicU64| {
            if latest.load(Relaxed) < time {
                latest.store(time, Relaxed);
            }
        };
        raise(&self.last_append);
        if durability == Durability::Sync {
            raise(&self.last_synced_append);
        }
    }

    /// Preallocation measures the writers' rate at no cost to each append.
    pub(crate) fn record_preallocation(&self, bytes: u64) {
        let (now, millis) = (self.time.current(), bytes / self.tuning.slow_writer_bytes_per_ms);
        let filled_at = self.filled_at.load(Relaxed).max(now).saturating_add(millis);
        self.filled_at.store(filled_at.min(now + 2 * self.tuning.writer_active_ms), Relaxed);
    }

    fn is_recent(&self, time: &AtomicU64) -> bool {
        self.time.current() < time.load(Relaxed).saturating_add(self.tuning.writer_active_ms)
    }

    pub(crate) fn has_writers(&self) -> bool {
        self.is_recent(&self.last_append)
    }

    fn has_slow_writers(&self) -> bool {
        let ahead = self.filled_at.load(Relaxed).saturating_sub(self.time.current());
        ahead < self.tuning.writer_active_ms / 2 && self.has_writers()
    }

    /// Yields the core if slow writers are active, and too much time has not been lost that way.
    pub(crate) fn maybe_yield(&self) {
        let before = self.clock.elapsed();
        if before < self.next_yield.paid_at() {
            return;
        }
        if self.has_slow_writers() {
            std::thread::yield_now();
        }
        let after = self.clock.elapsed();
        let paid_at = self.yielded.charge(before, (after - before) * self.tuning.yield_divisor);
        let debt = paid_at.saturating_sub(after + self.tuning.yield_burst);
        self.next_yield.charge(after, debt.max(self.tuning.yield_interval));
    }

    /// Charges compaction for `bytes` at `rate` bytes per second. Returns the moment until which
    /// it must wait, if it has run too far ahead.
    pub(crate) fn charge(&self, bytes: u64, rate: u64) -> Option<Duration> {
        let cost = Duration::from_secs_f64(bytes as f64 / rate as f64);
        let paid_at = self.compacted.charge(self.clock.elapsed(), cost);
        self.is_in_debt().then_some(paid_at)
    }

    pub(crate) fn is_in_debt(&self) -> bool {
        self.compacted.paid_at() > self.clock.elapsed() + self.tuning.throttle_burst
    }

    /// Forgets what compaction was charged, because the rate has changed.
    pub(crate) fn reset_charges(&self) {
        self.compacted.0.store(0, Relaxed);
    }

    pub(crate) fn was_reset(&self, paid_at: Duration) -> bool {
        self.compacted.paid_at() < paid_at
    }

    /// How fast a removed file's blocks may be freed. `None` if they are best freed all at once.
    pub(crate) fn delete_rate(&self) -> Option<DeleteRate> {
        let syncing = self.is_recent(&self.last_synced_append);
        self.has_slow_writers().then_some(if syncing { DeleteRate::Slow } else { DeleteRate::Fast })
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::sim::SimClock;
    use crate::time::TimelineOrigin;

    #[test]
    fn files_are_freed_in_steps_only_beside_slow_writers() {
        let clock = SimClock::new();
        let time = Arc::new(StoreClock::new(clock.shared(), TimelineOrigin::NewStore));
        let throttle = Throttle::new(clock.shared(), time.clone(), Tuning::DEFAULT);
        let after = |millis, bytes, durability| {
            clock.advance(Duration::from_millis(millis));
            throttle.record_preallocation(bytes);
            throttle.record_append(time.current(), durability);
            throttle.delete_rate()
        };
        assert_eq!(after(0, 4 << 10, Durability::Buffered), Some(DeleteRate::Fast));
        assert_eq!(after(1, 16 << 20, Durability::Sync), Some(DeleteRate::Slow));
        assert_eq!(after(1, 1 << 40, Durability::Buffered), None);
        assert_eq!(after(2000, 4 << 10, Durability::Sync), Some(DeleteRate::Slow));
        clock.advance(Duration::from_secs(1));
        assert_eq!(throttle.delete_rate(), None);
    }
}
