//! What all of a store's compactions share: the pause, the throttle and the memory budget.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use event_listener::Event;

use super::dedup::{Budget, Cores};
use super::{CompactionReport, Family, TombstoneHolds};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::fs::Env;
use crate::sync::{Mutex, wait};

/// Whose thread does background work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// One of the store's threads, which the throttle may put to sleep.
    Store,
    /// A thread of the host, which never sleeps: the throttle delays its next pass instead.
    Host,
}

pub(crate) struct CompactionControl {
    env: Arc<Env>,
    state: Mutex<ControlState>,
    changed: Event,
    /// Set before the store does any work.
    pub holds: OnceLock<Weak<dyn TombstoneHolds>>,
}

#[derive(Default)]
struct ControlState {
    config: StoreConfig,
    paused: bool,
    stopping: bool,
    /// The number of callers who need background passes to stop for a moment.
    interrupting: usize,
    /// The number of background passes under way.
    background: usize,
    /// The threads on which the host waits for a compaction.
    manual: Vec<ThreadId>,
    /// The number of callers who are reclaiming space, or waiting to.
    reclaiming: usize,
    /// The ids of the queues in which an erasure is due.
    erasure_due: HashSet<u64>,
    memory_taken: u64,
    totals: CompactionTotals,
}

/// What all compactions have done since the store was opened. No figure ever falls.
#[derive(Clone, Copy, Default)]
pub(crate) struct CompactionTotals {
    pub passes: u64,
    pub time: Duration,
    pub messages_removed: u64,
    pub bytes_written: u64,
    pub bytes_freed: u64,
}

/// The answer to a caller who wants to compact in order to reclaim space.
pub(crate) enum Admission<'a> {
    /// It may compact, and no background pass runs meanwhile.
    Granted { _guards: [ControlGuard<'a>; 2] },
    /// Others have freed the space meanwhile.
    NotNeeded,
    /// No compaction may run now.
    Refused,
}

/// When the runs that a compaction makes stale are rebuilt, which takes memory too.
#[derive(Clone, Copy)]
pub(super) enum IndexRebuild {
    Concurrent,
    Afterwards,
}

/// Undoes a change to the state when dropped.
pub(crate) struct ControlGuard<'a> {
    control: &'a CompactionControl,
    undo: fn(&mut ControlState, u64),
    /// The memory that it holds.
    bytes: u64,
}

impl ControlGuard<'_> {
    /// The guard's memory, and a second core if every compaction thread could have one and still
    /// leave two for any writers. A host that wants no threads gets none.
    pub(super) fn budget(&self) -> Budget {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let (env, threads) = (&self.control.env, self.control.config().compaction_threads as usize);
        let busy = threads + usize::from(env.throttle.has_writers());
        let has_idle_core = threads != 0 && 2 * busy <= *CORES;
        let uses_second = has_idle_core || !env.tuning.dedup_needs_idle_core;
        Budget { memory: self.bytes, cores: if uses_second { Cores::Two } else { Cores::One } }
    }
}

impl Drop for ControlGuard<'_> {
    fn drop(&mut self) {
        self.control.change(|state| (self.undo)(state, self.bytes));
    }
}

impl CompactionControl {
    pub(crate) fn new(env: &Arc<Env>, config: StoreConfig) -> Self {
        let state = Mutex::new(ControlState { config, ..ControlState::default() });
        Self { env: env.clone(), state, changed: Event::new(), holds: OnceLock::new() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut ControlState) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify(usize::MAX);
        result
    }

    fn guard(&self, undo: fn(&mut ControlState, u64)) -> ControlGuard<'_> {
        ControlGuard { control: self, undo, bytes: 0 }
    }

    /// Blocks until `ready` has an answer.
    fn wait<T>(&self, mut ready: impl FnMut(&mut ControlState) -> Option<T>) -> T {
        loop {
            let listener = self.changed.listen();
            if let Some(answer) = ready(&mut self.state.lock()) {
                return answer;
            }
            wait(listener);
        }
    }

    pub(crate) fn config(&self) -> StoreConfig {
        self.state.lock().config
    }

    pub(crate) fn totals(&self) -> CompactionTotals {
        self.state.lock().totals
    }

    /// Counts a pass and its time when the result is dropped.
    pub(super) fn time_pass(&self) -> impl Drop {
        scopeguard::guard(self.env.clock.elapsed(), |began| {
            let took = self.env.clock.elapsed().saturating_sub(began);
            let totals = &mut self.state.lock().totals;
            (totals.passes, totals.time) = (totals.passes + 1, totals.time + took);
        })
    }

    pub(super) fn record_rewrite(&self, report: CompactionReport) {
        let totals = &mut self.state.lock().totals;
        totals.messages_removed += report.messages_removed;
        totals.bytes_written += report.bytes_written;
        totals.bytes_freed += report.bytes_replaced.saturating_sub(report.bytes_written);
    }

    pub(crate) fn configure(&self, config: StoreConfig) {
        self.env.throttle.reset_charges();
        self.change(|state| state.config = config);
    }

    /// Pausing returns once no background pass is running.
    pub(crate) fn set_paused(&self, paused: bool) {
        self.change(|state| state.paused = paused);
        self.wait(|state| (!paused || state.background == 0 || !state.paused).then_some(()));
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.state.lock().paused
    }

    pub(crate) fn stop(&self) {
        self.change(|state| state.stopping = true);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.state.lock().stopping
    }

    /// Wakes a throttled pass, so that it notices if one of its queues was closed, or space is low.
    pub(crate) fn wake(&self) {
        self.change(|_| ());
    }

    /// Lifts the throttle while an erasure deadline waits behind other work.
    pub(crate) fn set_erasure_due(&self, queue_id: u64, is_due: bool) {
        if is_due {
            self.change(|state| state.erasure_due.insert(queue_id));
        } else {
            self.state.lock().erasure_due.remove(&queue_id);
        }
    }

    /// Lifts the throttle for as long as the host waits for a compaction.
    pub(crate) fn unthrottle(&self) -> ControlGuard<'_> {
        self.change(|state| state.manual.push(thread::current().id()));
        self.guard(|state, _| {
            let index = state.manual.iter().position(|id| *id == thread::current().id());
            index.map(|index| state.manual.swap_remove(index));
        })
    }

    /// Stops background passes while the guard lives, so that their threads can be joined.
    pub(crate) fn interrupt(&self) -> ControlGuard<'_> {
        self.change(|state| state.interrupting += 1);
        self.guard(|state, _| state.interrupting -= 1)
    }

    /// `None` if no background pass may start now.
    pub(super) fn enter_background(&self, driver: Driver) -> Option<ControlGuard<'_>> {
        let mut state = self.state.lock();
        let in_debt = driver == Driver::Host
            && state.erasure_due.is_empty()
            && self.env.throttle.is_in_debt();
        let must_yield = state.reclaiming != 0 && state.erasure_due.is_empty();
        if state.is_suspended() || state.stopping || in_debt || must_yield {
            return None;
        }
        Some(self.run_in_background(&mut state))
    }

    /// Waits for other compactions to end, so that this one has the free space to itself, or until
    /// `is_done`. They run unthrottled meanwhile.
    pub(crate) fn enter_exclusive(&self, is_done: &dyn Fn() -> bool) -> Admission<'_> {
        self.change(|state| state.reclaiming += 1);
        let waiting = self.guard(|state, _| state.reclaiming -= 1);
        loop {
            let listener = self.changed.listen();
            if is_done() {
                return Admission::NotNeeded;
            }
            let mut state = self.state.lock();
            // The host may write from the callback that tells it of a compaction's progress.
            let is_reentrant = state.manual.contains(&thread::current().id());
            if is_reentrant || state.is_suspended() || state.stopping {
                return Admission::Refused;
            }
            if state.background == 0 && state.manual.is_empty() {
                let _guards = [self.run_in_background(&mut state), waiting];
                return Admission::Granted { _guards };
            }
            drop(state);
            self.env.clock.wait(listener, self.env.deadline(self.env.tuning.room_recheck_interval));
        }
    }

    fn run_in_background(&self, state: &mut ControlState) -> ControlGuard<'_> {
        state.background += 1;
        self.guard(|state, _| state.background -= 1)
    }

    /// Whether background work must stop for now.
    pub(crate) fn is_suspended(&self) -> bool {
        self.state.lock().is_suspended()
    }

    /// Waits for one compaction's share of the memory budget.
    pub(super) fn take_memory(&self, index: IndexRebuild) -> ControlGuard<'_> {
        let tuning = &self.env.tuning;
        let bytes = self.wait(|state| {
            let budget = state.config.compaction_memory_bytes;
            // A run takes its keys, and half as much again to sort them.
            let for_index = match index {
                IndexRebuild::Concurrent => (budget / 4).min(tuning.run_build_memory_bytes / 2 * 3),
                IndexRebuild::Afterwards => 0,
            };
            let share = ((budget - for_index) / u64::from(state.config.compaction_threads.max(1)))
                .max(tuning.min_compaction_memory_bytes)
                .min(tuning.max_compaction_memory_bytes);
            (share <= budget.saturating_sub(state.memory_taken)).then(|| {
                state.memory_taken += share;
                share
            })
        });
        ControlGuard { control: self, undo: |state, bytes| state.memory_taken -= bytes, bytes }
    }

    /// Yields to writers, and fails if work on `family` must stop.
    pub(crate) fn check(&self, family: &Family, stopped: bool) -> Result<()> {
        self.env.throttle.maybe_yield();
        if self.is_stopping() {
            return Err(Error::new(ErrorKind::Closed, "the store is closed"));
        }
        if stopped {
            return Err(Error::new(ErrorKind::Interrupted, "the compaction was stopped"));
        }
        family.iter().try_for_each(|queue| queue.log.view().map(drop))
    }

    pub(super) fn check_background(&self, family: &Family) -> Result<()> {
        self.check(family, self.is_suspended())
    }

    /// Charges `bytes` of work to the throttle.
    pub(super) fn throttle(&self, family: &Family, bytes: u64, driver: Driver) {
        let (env, state) = (&*self.env, self.state.lock());
        let rate = state.config.compaction_bytes_per_second.filter(|_| !state.is_unthrottled(env));
        drop(state);
        let wait_until = rate.and_then(|rate| env.throttle.charge(bytes, rate));
        if let (Some(paid_at), Driver::Store) = (wait_until, driver) {
            let is_over = || {
                self.check_background(family).is_err()
                    || env.throttle.was_reset(paid_at)
                    || self.state.lock().is_unthrottled(env)
            };
            env.wait_for(|| self.changed.listen(), paid_at, || is_over().then_some(()));
        }
    }
}

impl ControlState {
    fn is_suspended(&self) -> bool {
        self.paused || self.interrupting != 0
    }

    fn is_unthrottled(&self, env: &Env) -> bool {
        let needs_space = self.reclaiming != 0 || env.space.is_reclaiming_due();
        !self.manual.is_empty() || !self.erasure_due.is_empty() || needs_space
    }
}
