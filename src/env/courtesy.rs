//! Keeps background work out of writers' way where there are few cores.
//!
//! A writer that wakes from its sync on a core that is busy compacting may wait for the system's
//! next tick, which is many times longer than the sync took.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::yield_now;
use std::time::Duration;

use event_listener::Event;

use super::Env;
use crate::clock::Clock;
use crate::config::Durability;
use crate::disk::{DeleteRate, File};

/// Appends are going on for this many milliseconds after one.
const LATELY: u64 = 1000;
/// Work gives way at most this often.
const STINT: Duration = Duration::from_micros(25);
/// On a machine that is always busy it gives up at most this share of its time, so that it still
/// keeps up, though it may give that up in lots of `CREDIT`.
const SHARE: u32 = 4;
const CREDIT: Duration = Duration::from_millis(40);
/// Work that gives way still keeps up with writers who fill this many bytes in a millisecond.
const MODEST_RATE: u64 = 64 << 10;

/// Who has removed a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Remover {
    Compactor,
    /// Perhaps a reader or a writer, who must not be kept waiting.
    Other,
}

#[derive(Default)]
pub(crate) struct Courtesy {
    /// The times of the store's latest append, and of the latest that waited for a sync.
    appended: AtomicU64,
    synced: AtomicU64,
    /// When writers at a modest rate would have filled all the space that was lately reserved.
    filled: AtomicU64,
    /// In nanoseconds on the clock's timer: when to give way next, and when all that was given up
    /// so far will have been earned.
    next: AtomicU64,
    earned: AtomicU64,
}

fn is_recent(time: &AtomicU64, now: u64) -> bool {
    now < time.load(Ordering::Relaxed).saturating_add(LATELY)
}

impl Courtesy {
    #[inline]
    pub(crate) fn note_append(&self, time: u64, durability: Durability) {
        let note = |latest: &AtomicU64| {
            if latest.load(Ordering::Relaxed) < time {
                latest.store(time, Ordering::Relaxed);
            }
        };
        note(&self.appended);
        if durability == Durability::Sync {
            note(&self.synced);
        }
    }

    pub(crate) fn note_reserved(&self, bytes: u64, now: u64) {
        let then = self.filled.load(Ordering::Relaxed).max(now).saturating_add(bytes / MODEST_RATE);
        self.filled.store(then.min(now.saturating_add(2 * LATELY)), Ordering::Relaxed);
    }

    pub(crate) fn has_writers(&self, now: u64) -> bool {
        is_recent(&self.appended, now)
    }

    /// Whether there are writers to spare. Beside fast ones, keeping up with them matters more.
    fn is_owed(&self, now: u64) -> bool {
        let modest = self.filled.load(Ordering::Relaxed).saturating_sub(now) < LATELY / 2;
        modest && self.has_writers(now)
    }

    /// `None` where a file is best freed at once.
    fn wear(&self, now: u64) -> Option<DeleteRate> {
        let wear = if is_recent(&self.synced, now) { DeleteRate::Slow } else { DeleteRate::Fast };
        self.is_owed(now).then_some(wear)
    }
}

/// Says whether more is left. Gentle wear then leaves the device idle for as long as it was busy.
fn free_a_piece(file: &dyn File, wear: DeleteRate, clock: &dyn Clock) -> bool {
    let start = clock.elapsed();
    let more = file.truncate_step(wear);
    if more && wear == DeleteRate::Slow {
        let (now, never) = (clock.elapsed(), Event::new());
        clock.wait(never.listen(), now + (now - start));
    }
    more
}

impl Env {
    /// Lets go of a large file that was removed. Freeing its blocks all at once can hold up every
    /// sync on the device, so beside writers that is done a piece at a time. The compactor does
    /// it itself, which takes no other core and keeps it from getting ahead.
    pub(crate) fn free(&self, file: Arc<dyn File>, remover: Remover) {
        match (self.courtesy.wear(self.stamp()), remover) {
            (None, _) => self.errands.offer(move || drop(file)),
            (Some(wear), Remover::Other) => {
                let clock = self.clock.clone();
                self.errands.offer(move || while free_a_piece(&*file, wear, &*clock) {});
            }
            (Some(wear), Remover::Compactor) => {
                while free_a_piece(&*file, wear, &*self.clock) {
                    self.give_way();
                }
            }
        }
    }

    /// Lets a thread that waits for this core have it. Long work calls this often.
    pub(crate) fn give_way(&self) {
        let Courtesy { next, earned, .. } = &self.courtesy;
        let read = |time: &AtomicU64| Duration::from_nanos(time.load(Ordering::Relaxed));
        let before = self.clock.elapsed();
        if before < read(next) {
            return;
        }
        if self.courtesy.is_owed(self.stamp()) {
            yield_now();
        }
        let after = self.clock.elapsed();
        let paid = read(earned).max(before) + (after - before) * SHARE;
        earned.store(paid.as_nanos() as u64, Ordering::Relaxed);
        let then = paid.saturating_sub(CREDIT).max(after + STINT);
        next.store(then.as_nanos() as u64, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_worn_away_only_beside_writers_of_a_modest_rate() {
        let courtesy = Courtesy::default();
        let after = |now, bytes, durability| {
            courtesy.note_reserved(bytes, now);
            courtesy.note_append(now, durability);
            courtesy.wear(now)
        };
        assert_eq!(after(10_000, 4 << 10, Durability::Buffered), Some(DeleteRate::Fast));
        assert_eq!(after(10_001, 16 << 20, Durability::Sync), Some(DeleteRate::Slow));
        assert_eq!(after(10_002, 1 << 40, Durability::Buffered), None);
        assert_eq!(after(12_002, 4 << 10, Durability::Sync), Some(DeleteRate::Slow));
        assert_eq!(courtesy.wear(13_002), None);
    }
}
