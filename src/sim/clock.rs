//! Time that moves only when it is told to.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use event_listener::EventListener;
use parking_lot::{Condvar, Mutex};

use crate::clock::{Clock, ClockReading};
use crate::debug::impl_debug;

/// Where the wall clock starts: in November 2023.
const START_MS: u64 = 1_700_000_000_000;

/// A clock that stands still until it is advanced. Clones share one time.
///
/// ```
/// use std::time::Duration;
///
/// let clock = lastword::sim::SimClock::new();
/// let before = clock.wall();
/// clock.advance(Duration::from_secs(2));
/// assert_eq!(clock.wall(), before + 2000);
/// ```
#[derive(Clone)]
pub struct SimClock {
    time: Arc<Mutex<SimTime>>,
    changed: Arc<Condvar>,
}

struct SimTime {
    wall: Duration,
    elapsed: Duration,
    /// The elapsed time at the last reboot, and the id of the monotonic timer since then.
    started: (Duration, u64),
    sleepers: Vec<Arc<Sleeper>>,
}

/// A thread that is blocked in [`Clock::wait`].
struct Sleeper {
    clock: SimClock,
    deadline: Duration,
    /// Changed only under the clock's lock.
    notified: AtomicBool,
}

impl SimClock {
    /// A clock whose wall time is 1,700,000,000,000 ms after 1970.
    pub fn new() -> Self {
        let wall = Duration::from_millis(START_MS);
        let started = (Duration::ZERO, RandomState::new().hash_one(()));
        let time = SimTime { wall, elapsed: Duration::ZERO, started, sleepers: Vec::new() };
        Self { time: Arc::new(Mutex::new(time)), changed: Arc::default() }
    }

    /// The wall time, in milliseconds since 1970.
    pub fn wall(&self) -> i64 {
        i64::try_from(self.time.lock().wall.as_millis()).unwrap_or(i64::MAX)
    }

    /// The sum of all advances.
    pub fn elapsed(&self) -> Duration {
        self.time.lock().elapsed
    }

    /// Lets time pass, and wakes the threads whose timers ran out.
    pub fn advance(&self, by: Duration) {
        let mut time = self.time.lock();
        time.wall = time.wall.saturating_add(by);
        time.elapsed = time.elapsed.saturating_add(by);
        self.changed.notify_all();
    }

    /// Sets the wall time, forwards or backwards, as an operator might. Timers do not notice.
    /// A time before 1970 counts as 1970.
    pub fn set_wall(&self, time: i64) {
        self.time.lock().wall = Duration::from_millis(time.try_into().unwrap_or(0));
    }

    /// Restarts the monotonic timer, so that the next store to open must rely on the wall clock for
    /// the time since it was closed. Opening a store with a different clock has that effect too.
    pub fn reboot(&self) {
        let mut time = self.time.lock();
        time.started = (time.elapsed, time.started.1.wrapping_add(1));
    }

    /// Blocks until at least `threads` threads wait on this clock with nothing to wake them yet.
    ///
    /// After an advance, this tells that background threads have done what became due.
    pub fn wait_for_sleepers(&self, threads: usize) {
        let mut time = self.time.lock();
        while time.sleepers.iter().filter(|sleeper| sleeper.sleeps(&time)).count() < threads {
            self.changed.wait(&mut time);
        }
    }

    pub(crate) fn shared(&self) -> Arc<dyn Clock> {
        Arc::new(self.clone())
    }
}

impl Default for SimClock {
    fn default() -> Self {
        Self::new()
    }
}

impl_debug!(SimClock, |it| { wall: it.wall() });

impl Clock for SimClock {
    fn read(&self) -> ClockReading {
        let time = self.time.lock();
        let millis = |time: Duration| i64::try_from(time.as_millis()).unwrap_or(i64::MAX);
        ClockReading::new(millis(time.wall), millis(time.elapsed - time.started.0))
    }

    fn timer_id(&self) -> Option<u64> {
        Some(self.time.lock().started.1)
    }

    fn elapsed(&self) -> Duration {
        SimClock::elapsed(self)
    }

    fn wait(&self, mut event: EventListener, deadline: Duration) {
        let sleeper = Arc::new(Sleeper { clock: self.clone(), deadline, notified: false.into() });
        // The event calls the waker under its own lock, so it is polled outside of the clock's.
        let waker = Waker::from(sleeper.clone());
        if Pin::new(&mut event).poll(&mut Context::from_waker(&waker)).is_ready() {
            return;
        }
        let mut time = self.time.lock();
        time.sleepers.push(sleeper.clone());
        self.changed.notify_all();
        while sleeper.sleeps(&time) {
            self.changed.wait(&mut time);
        }
        time.sleepers.retain(|other| !Arc::ptr_eq(other, &sleeper));
        drop(time);
        // Taking the notification keeps the event from passing it on to another listener.
        _ = Pin::new(&mut event).poll(&mut Context::from_waker(Waker::noop()));
    }
}

impl Sleeper {
    fn sleeps(&self, time: &SimTime) -> bool {
        !self.notified.load(Ordering::Relaxed) && time.elapsed < self.deadline
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        let _time = self.clock.time.lock();
        self.notified.store(true, Ordering::Relaxed);
        self.clock.changed.notify_all();
    }
}
