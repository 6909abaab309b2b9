//! The logs of a store that owe a sync, in the order in which it is due.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use event_listener::Event;

use super::Log;
use super::append::Writer;
use crate::config::Durability;
use crate::env::Env;
use crate::error::{Outcome, Result};
use crate::sync::{AtomicU64, Mutex, Ordering};

/// After a power cut a queue resumes this far above what it recovered, so it must never be as
/// many messages ahead of its syncs.
pub(super) const LOSS_WINDOW: u64 = 1 << 32;

pub(crate) struct Backlog {
    line: Mutex<Line>,
    /// What was acknowledged in the relaxed modes and is not yet synced.
    bytes: AtomicU64,
    limit: AtomicU64,
    /// Fires when the first log in line changes.
    pub changed: Event,
}

#[derive(Default)]
struct Line {
    by_time: BTreeMap<(Duration, u64), Weak<Log>>,
    by_log: HashMap<u64, Duration>,
}

impl Backlog {
    pub(crate) fn new(limit: u64) -> Self {
        Self {
            line: Mutex::default(),
            bytes: AtomicU64::new(0),
            limit: AtomicU64::new(limit),
            changed: Event::new(),
        }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit.load(Ordering::Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    /// Has `log` synced at `due` on the clock's timer, or sooner if that was asked before.
    fn schedule(&self, log: &Log, due: Duration) {
        let mut line = self.line.lock();
        if let Some(&earlier) = line.by_log.get(&log.identity) {
            if earlier <= due {
                return;
            }
            line.by_time.remove(&(earlier, log.identity));
        }
        line.by_log.insert(log.identity, due);
        line.by_time.insert((due, log.identity), log.me.clone());
        drop(line);
        if due != Duration::MAX {
            self.changed.notify_additional(1);
        }
    }

    /// The first log whose sync is due by `now`, or else when the next one will be.
    pub(crate) fn take_due(&self, now: Duration) -> Result<Arc<Log>, Duration> {
        let line = &mut *self.line.lock();
        loop {
            let first = line.by_time.first_entry().ok_or(Duration::MAX)?;
            let (due, identity) = *first.key();
            if due > now {
                return Err(due);
            }
            line.by_log.remove(&identity);
            if let Some(log) = first.remove().upgrade() {
                return Ok(log);
            }
        }
    }

    #[inline]
    fn is_full(&self, env: &Env) -> bool {
        self.bytes.load(Ordering::Relaxed) >= self.limit().min(env.space.unsynced_limit())
    }

    pub(super) fn release(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
    }
}

impl Log {
    /// Counts bytes that were acknowledged unsynced.
    #[inline(always)]
    pub(super) fn join_backlog(&self, writer: &mut Writer, bytes: u64) {
        match writer.counted_ahead.checked_sub(bytes) {
            Some(left) if writer.in_backlog => writer.counted_ahead = left,
            _ => self.count_in_backlog(writer, bytes),
        }
    }

    fn count_in_backlog(&self, writer: &mut Writer, bytes: u64) {
        let backlog = &self.context.backlog;
        if !writer.in_backlog {
            writer.counted_ahead = 0;
        }
        if bytes > writer.counted_ahead {
            // All writers share the count, so each counts a little ahead and touches it seldom.
            let counted = bytes + (backlog.limit.load(Ordering::Relaxed) >> 18).min(4 << 10);
            backlog.bytes.fetch_add(counted, Ordering::Relaxed);
            writer.unsynced_bytes += counted;
            writer.counted_ahead += counted;
        }
        writer.counted_ahead -= bytes;
        if !std::mem::replace(&mut writer.in_backlog, true) {
            // The settings may have changed since the append began, and later appends rely on this.
            let config = self.config();
            let timed = config.durability != Durability::Buffered;
            backlog.schedule(
                self,
                if timed { self.env().deadline(config.flush_interval) } else { Duration::MAX },
            );
        }
    }

    /// Asks for a sync in the background, at once.
    pub(crate) fn sync_soon(&self) {
        self.context.backlog.schedule(self, Duration::ZERO);
    }

    /// Makes a writer pay for syncs until the store is back under its limit.
    #[inline]
    pub(super) fn wait_for_room(&self) -> Result<()> {
        let ahead = self.written().saturating_sub(self.synced());
        if self.context.backlog.is_full(self.env()) || ahead >= LOSS_WINDOW / 2 {
            self.drain()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn drain(&self) -> Result<()> {
        self.sync().map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        let backlog = &self.context.backlog;
        while backlog.is_full(self.env())
            && let Ok(other) = backlog.take_due(Duration::MAX)
        {
            // Another queue's failure is its own, and shows in its health.
            _ = other.sync();
        }
        Ok(())
    }
}
