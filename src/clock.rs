//! Time, real or simulated.

#![allow(clippy::disallowed_methods, reason = "this is the one place that reads the system clock")]

use std::time::{Duration, Instant};

use event_listener::{EventListener, Listener};

/// Readings are capped at this time, which is past the year 10,000.
const MAX_READING_MS: i64 = 1 << 48;

/// The wall clock and the machine's monotonic timer at one moment, in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ClockReading {
    /// Since 1970. It may step either way.
    pub wall: i64,
    /// Since the machine started. It never steps, and is equal in all processes.
    pub monotonic: i64,
}

impl ClockReading {
    #[inline]
    pub(crate) fn new(wall: i64, timer: i64) -> Self {
        Self { wall: wall.clamp(0, MAX_READING_MS), monotonic: timer.clamp(0, MAX_READING_MS) }
    }
}

/// A source of time.
pub(crate) trait Clock: Send + Sync {
    fn read(&self) -> ClockReading;
    /// A number that changes whenever the monotonic timer restarts, if the system has one.
    fn timer_id(&self) -> Option<u64>;
    /// The time since some fixed moment. It never runs backwards, so timeouts use it.
    fn elapsed(&self) -> Duration;
    /// Blocks until `event` fires or [`Clock::elapsed`] reaches `deadline`.
    fn wait(&self, event: EventListener, deadline: Duration);
}

pub(crate) struct RealClock(Instant);

impl RealClock {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }
}

impl Clock for RealClock {
    /// Every append calls this, so the monotonic timer is read only once in each millisecond. That
    /// timer also runs while the machine is suspended.
    #[cfg(target_os = "linux")]
    fn read(&self) -> ClockReading {
        use rustix::time::{ClockId, clock_gettime};
        thread_local! {
            static LAST: std::cell::Cell<ClockReading> =
                const { std::cell::Cell::new(ClockReading { wall: -1, monotonic: 0 }) };
        }
        let millis = |clock| {
            let now = clock_gettime(clock);
            now.tv_sec.saturating_mul(1000) + now.tv_nsec / 1_000_000
        };
        let wall = millis(ClockId::Realtime);
        if LAST.get().wall != wall {
            LAST.set(ClockReading::new(wall, millis(ClockId::Boottime)));
        }
        LAST.get()
    }

    #[cfg(not(target_os = "linux"))]
    fn read(&self) -> ClockReading {
        use std::time::{SystemTime, UNIX_EPOCH};
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        ClockReading::new(wall.as_millis() as i64, self.elapsed().as_millis() as i64)
    }

    /// It includes the time namespace, since a container may see the timer at its own offset.
    fn timer_id(&self) -> Option<u64> {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        let offsets = std::fs::read("/proc/self/timens_offsets").unwrap_or_default();
        cfg!(target_os = "linux").then(|| xxhash_rust::xxh3::xxh3_64(&[boot, offsets].concat()))
    }

    fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }

    fn wait(&self, event: EventListener, deadline: Duration) {
        match self.0.checked_add(deadline) {
            Some(deadline) => _ = event.wait_deadline(deadline),
            None => event.wait(),
        }
    }
}
