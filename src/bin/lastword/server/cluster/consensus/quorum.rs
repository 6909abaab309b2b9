//! When a majority was last known to be behind a controller.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(3);

pub struct Quorum {
    base: Instant,
    /// Milliseconds from the base until the last majority is too old to count.
    until: AtomicU64,
}

impl Quorum {
    pub fn unknown() -> Self {
        Self { base: Instant::now(), until: AtomicU64::new(0) }
    }

    pub fn note(&self, age: Duration) {
        if let Some(left) = WINDOW.checked_sub(age) {
            let until = (self.base.elapsed() + left).as_millis() as u64;
            self.until.fetch_max(until, Ordering::Relaxed);
        }
    }

    /// `None` if it is too old to count.
    pub fn age(&self) -> Option<Duration> {
        let until = Duration::from_millis(self.until.load(Ordering::Relaxed));
        let left = until.checked_sub(self.base.elapsed()).filter(|left| !left.is_zero())?;
        Some(WINDOW.saturating_sub(left))
    }
}
