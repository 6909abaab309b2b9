//! What governs all of a store's compactions: the pause, the throttle and the memory budget.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::thread::{self, ThreadId};

use event_listener::Event;

use super::Family;
use super::TombstoneHolds;
use super::dedup::{Budget, Cores};
use crate::config::StoreConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::fs::Env;
use crate::sync::{Mutex, wait};

/// Whose thread does background work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// The store's own, which the throttle puts to sleep.
    Store,
    /// The host's, which is never put to sleep: the throttle holds back its next pass instead.
    Host,
}

pub(crate) struct CompactionControl {
    env: Arc<Env>,
    state: Mutex<State>,
    changed: Event,
    /// Set before the store does any work.
    pub holds: OnceLock<Weak<dyn TombstoneHolds>>,
}

#[derive(Default)]
struct State {
    config: StoreConfig,
    paused: bool,
    stopping: bool,
    /// The number of callers who need background passes to give way for a moment.
    interrupting: usize,
    /// The number of background passes under way.
    background: usize,
    /// The threads on which the host waits for a compaction.
    awaited: Vec<ThreadId>,
    /// The number of callers who are making room, or wait to.
    reclaiming: usize,
    /// The ids of the queues in which an erasure is due.
    erasure_due: HashSet<u64>,
    memory_taken: u64,
}

/// What a caller who wants to make room is told.
pub(crate) enum Admission<'a> {
    /// It may compact, and nobody else does so in the background.
    Granted { _guards: [Claim<'a>; 2] },
    /// Others have made the room meanwhile.
    NotNeeded,
    /// No compaction may run now.
    Refused,
}

/// Undoes a change to the state when dropped.
pub(crate) struct Claim<'a> {
    control: &'a CompactionControl,
    undo: fn(&mut State, u64),
    /// The memory that it holds.
    bytes: u64,
}

impl Claim<'_> {
    /// Its memory, and a second core if every compactor could have one and still leave two to any
    /// writers. A host that wants no threads gets none.
    pub(super) fn means(&self) -> Budget {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let (env, threads) = (&self.control.env, self.control.config().compaction_threads as usize);
        let busy = threads + usize::from(env.throttle.has_writers());
        let has_idle_core = threads != 0 && 2 * busy <= *CORES;
        let cores = if has_idle_core || !env.tuning.dedup_needs_idle_core {
            Cores::Two
        } else {
            Cores::One
        };
        Budget { memory: self.bytes, cores }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.control.change(|state| (self.undo)(state, self.bytes));
    }
}

impl CompactionControl {
    pub(crate) fn new(env: &Arc<Env>, config: StoreConfig) -> Self {
        Self {
            env: env.clone(),
            state: Mutex::new(State { config, ..State::default() }),
            changed: Event::new(),
            holds: OnceLock::new(),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify(usize::MAX);
        result
    }

    /// Blocks until `ready` has an answer.
    fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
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

    pub(crate) fn configure(&self, config: StoreConfig) {
        self.env.throttle.reset_charges();
        self.change(|state| state.config = config);
    }

    /// A pause returns once no background pass is running.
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

    /// Wakes a throttled pass to look at its queues again.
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
    pub(crate) fn unthrottle(&self) -> Claim<'_> {
        self.change(|state| state.awaited.push(thread::current().id()));
        let undo = |state: &mut State, _| {
            let place = state.awaited.iter().position(|id| *id == thread::current().id());
            place.map(|place| state.awaited.swap_remove(place));
        };
        Claim { control: self, undo, bytes: 0 }
    }

    /// Stops background passes while the claim lasts, so that their threads can be waited for.
    pub(crate) fn interrupt(&self) -> Claim<'_> {
        self.change(|state| state.interrupting += 1);
        Claim { control: self, undo: |state, _| state.interrupting -= 1, bytes: 0 }
    }

    /// `None` if no background pass may start now.
    pub(super) fn enter_background(&self, driver: Driver) -> Option<Claim<'_>> {
        let mut state = self.state.lock();
        let in_debt = driver == Driver::Host
            && state.erasure_due.is_empty()
            && self.env.throttle.is_in_debt();
        let gives_way = state.reclaiming != 0 && state.erasure_due.is_empty();
        if state.is_suspended() || state.stopping || in_debt || gives_way {
            return None;
        }
        Some(self.run_in_background(&mut state))
    }

    /// Waits for other compactions to end, so that this one has the free space to itself, or until
    /// `is_done`. They run unthrottled meanwhile.
    pub(crate) fn enter_exclusive(&self, is_done: &dyn Fn() -> bool) -> Admission<'_> {
        self.change(|state| state.reclaiming += 1);
        let waiting = Claim { control: self, undo: |state, _| state.reclaiming -= 1, bytes: 0 };
        loop {
            let listener = self.changed.listen();
            if is_done() {
                return Admission::NotNeeded;
            }
            let mut state = self.state.lock();
            // The host may write from the callback that tells it of a compaction's progress.
            if state.awaited.contains(&thread::current().id())
                || state.is_suspended()
                || state.stopping
            {
                return Admission::Refused;
            }
            if state.background == 0 && state.awaited.is_empty() {
                return Admission::Granted {
                    _guards: [self.run_in_background(&mut state), waiting],
                };
            }
            drop(state);
            self.env.clock.wait(listener, self.env.deadline(self.env.tuning.room_recheck_interval));
        }
    }

    fn run_in_background(&self, state: &mut State) -> Claim<'_> {
        state.background += 1;
        Claim { control: self, undo: |state, _| state.background -= 1, bytes: 0 }
    }

    /// Whether background work must stop for now.
    pub(crate) fn is_suspended(&self) -> bool {
        self.state.lock().is_suspended()
    }

    /// Waits for one compaction's share of the memory budget.
    pub(super) fn take_memory(&self) -> Claim<'_> {
        let bytes = self.wait(|state| {
            let budget = state.config.compaction_memory_bytes;
            let share = (budget / u64::from(state.config.compaction_threads.max(1)))
                .max(self.env.tuning.min_compaction_memory_bytes);
            (share <= budget.saturating_sub(state.memory_taken)).then(|| {
                state.memory_taken += share;
                share
            })
        });
        Claim { control: self, undo: |state, bytes| state.memory_taken -= bytes, bytes }
    }

    /// Gives way to writers, and fails if work on `family` must stop.
    pub(crate) fn check(&self, family: &Family, stopped: bool) -> Result<()> {
        self.env.throttle.maybe_yield();
        if self.is_stopping() {
            return Err(Error::new(ErrorKind::Closed, "the store is closed"));
        }
        if stopped {
            return Err(Error::new(ErrorKind::Interrupted, "the compaction was stopped"));
        }
        family.iter().try_for_each(|member| member.log.view().map(drop))
    }

    pub(super) fn check_background(&self, family: &Family) -> Result<()> {
        self.check(family, self.is_suspended())
    }

    /// Charges `bytes` of work to the throttle.
    pub(super) fn throttle(&self, family: &Family, bytes: u64, driver: Driver) {
        let state = self.state.lock();
        let rate =
            state.config.compaction_bytes_per_second.filter(|_| !state.is_hurried(&self.env));
        drop(state);
        let wait_until = rate.and_then(|rate| self.env.throttle.charge(bytes, rate));
        if let (Some(paid_at), Driver::Store) = (wait_until, driver) {
            self.env.wait_for(&self.changed, paid_at, || {
                let is_over =
                    self.check_background(family).is_err() || self.env.throttle.was_reset(paid_at);
                (is_over || self.state.lock().is_hurried(&self.env)).then_some(())
            });
        }
    }
}

impl State {
    fn is_suspended(&self) -> bool {
        self.paused || self.interrupting != 0
    }

    fn is_hurried(&self, env: &Env) -> bool {
        let needs_space = self.reclaiming != 0 || env.space.is_reclaiming_due();
        !self.awaited.is_empty() || !self.erasure_due.is_empty() || needs_space
    }
}
