//! Which thread leads a log's next sync, and how long it waits for other writers to join.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::clock::Clock;
use crate::fs::Env;
use crate::sync::Monitor;
use crate::sync::rank::{self, HeldRank};

/// There is one leader at a time, since of two syncs of one file only one may get its error.
#[derive(Default)]
pub(crate) struct GroupCommit {
    state: Monitor<LeaderState>,
    /// The writers who have come to wait since the last sync began.
    joined: AtomicUsize,
}

#[derive(Clone, Copy, Default)]
struct LeaderState {
    has_leader: bool,
    /// How many writers there were when the last sync ended, and how long it took.
    writers: usize,
    duration: Duration,
}

/// The thread that may sync a log. It keeps all other syncs out.
pub(crate) struct SyncLeader<'a> {
    group: &'a GroupCommit,
    last: LeaderState,
    /// The number of writers that this sync covers, and when it began.
    started: Option<(usize, Duration, &'a dyn Clock)>,
    _rank: HeldRank,
}

impl GroupCommit {
    /// Counts a writer who is about to wait for a sync.
    pub(super) fn join(&self) {
        self.joined.fetch_add(1, Ordering::Relaxed);
    }

    /// Waits to become the leader. The result is never `None`.
    pub(in crate::log) fn lead(&self) -> Option<SyncLeader<'_>> {
        self.lead_if(|| true)
    }

    /// Waits to become the leader, or returns `None` as soon as that is not `needed`.
    pub(super) fn lead_if(&self, needed: impl Fn() -> bool) -> Option<SyncLeader<'_>> {
        let _rank = HeldRank::check::<rank::SyncLeader>();
        let last = self.state.wait_for(|state| match needed() {
            true => (!std::mem::replace(&mut state.has_leader, true)).then_some(Some(*state)),
            false => Some(None),
        })?;
        Some(SyncLeader { group: self, last, started: None, _rank })
    }
}

impl<'a> SyncLeader<'a> {
    /// Gives the writers whom the last sync released a moment to come back. Without this they fall
    /// into two halves that alternate, and each sync covers only one. A lone writer never waits,
    /// and nobody waits longer than a sync takes.
    pub(super) fn wait_for_writers(&mut self, env: &'a Env) {
        let (joined, wait, mut now) =
            (&self.group.joined, env.tuning.group_commit_wait, env.clock.elapsed());
        let (deadline, mut seen, mut idle_until) = (now + self.last.duration, 0, now + wait);
        // A simulated clock may stand still, so the iterations are bounded too.
        for _ in 0..1000 {
            let count = joined.load(Ordering::Relaxed);
            if count > seen {
                (seen, idle_until) = (count, now + wait);
            }
            if count >= self.last.writers || now >= deadline.min(idle_until) {
                break;
            }
            std::thread::yield_now();
            now = env.clock.elapsed();
        }
        self.started = Some((joined.swap(0, Ordering::Relaxed), now, &*env.clock));
    }
}

impl Drop for SyncLeader<'_> {
    fn drop(&mut self) {
        let ended = self.started.map(|(covered, began, clock)| (covered, clock.elapsed() - began));
        let (covered, duration) = ended.unwrap_or_default();
        let writers = covered + self.group.joined.load(Ordering::Relaxed);
        self.group.state.set(LeaderState { has_leader: false, writers, duration });
    }
}
