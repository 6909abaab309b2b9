//! What governs all of a store's compactions: the pause, the throttle and the memory budget.

use std::sync::{Arc, LazyLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use event_listener::Event;

use super::Member;
use super::dedup::{Budget, Cores};
use crate::config::StoreConfig;
use crate::env::Env;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::{Mutex, wait};

/// The least memory that one compaction is given.
const LEAST_MEMORY: u64 = 64 << 10;
/// The throttle lets this much time's worth of work run ahead, so that it sleeps seldom.
const SLACK: Duration = Duration::from_millis(20);
/// How often a writer who is held back asks whether there is room again.
const LOOK_AGAIN: Duration = Duration::from_millis(5);

/// Whose thread does background work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    /// The store's own, which the throttle puts to sleep.
    Store,
    /// The host's, which is never put to sleep: the throttle holds back its next pass instead.
    Host,
}

pub(crate) struct Control {
    env: Arc<Env>,
    state: Mutex<State>,
    changed: Event,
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
    erasure_due: bool,
    memory_taken: u64,
    /// When the work done so far will have been paid for, at the throttle's rate.
    paid_at: Duration,
}

/// What a caller who wants to make room is told.
pub(crate) enum Admission<'a> {
    /// It may compact, and nobody else does so in the background.
    Granted { _claims: [Claim<'a>; 2] },
    /// Others have made the room meanwhile.
    Needless,
    /// No compaction may run now.
    Refused,
}

/// Undoes a change to the state when dropped.
pub(crate) struct Claim<'a> {
    control: &'a Control,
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
        let busy = threads + usize::from(env.courtesy.has_writers(env.stamp()));
        let cores = if threads != 0 && 2 * busy <= *CORES { Cores::Two } else { Cores::One };
        Budget { memory: self.bytes, cores }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.control.change(|state| (self.undo)(state, self.bytes));
    }
}

impl Control {
    pub(crate) fn new(env: &Arc<Env>, config: StoreConfig) -> Self {
        Self {
            env: env.clone(),
            state: Mutex::new(State { config, ..State::default() }),
            changed: Event::new(),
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
        self.change(|state| (state.config, state.paid_at) = (config, Duration::ZERO));
    }

    /// Returns once no background pass is running.
    pub(crate) fn pause(&self) {
        self.change(|state| state.paused = true);
        self.wait(|state| (state.background == 0 || !state.paused).then_some(()));
    }

    pub(crate) fn resume(&self) {
        self.change(|state| state.paused = false);
        self.env.work.notify(usize::MAX);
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
    pub(crate) fn nudge(&self) {
        self.change(|_| ());
    }

    /// Lifts the throttle while an erasure deadline waits behind other work.
    pub(crate) fn set_erasure_due(&self, due: bool) {
        self.change(|state| state.erasure_due = due);
    }

    /// Lifts the throttle for as long as the host waits for a compaction.
    pub(crate) fn hurry(&self) -> Claim<'_> {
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
            && !state.erasure_due
            && state.paid_at > self.env.deadline(SLACK);
        let gives_way = state.reclaiming != 0 && !state.erasure_due;
        if state.is_held() || state.stopping || in_debt || gives_way {
            return None;
        }
        Some(self.run_in_background(&mut state))
    }

    /// Waits for other compactions to end, so that this one has the free space to itself, or until
    /// `is_done`. They run unthrottled meanwhile.
    pub(crate) fn enter_alone(&self, is_done: &dyn Fn() -> bool) -> Admission<'_> {
        self.change(|state| state.reclaiming += 1);
        let waiting = Claim { control: self, undo: |state, _| state.reclaiming -= 1, bytes: 0 };
        loop {
            let listener = self.changed.listen();
            if is_done() {
                return Admission::Needless;
            }
            let mut state = self.state.lock();
            // The host may write from the callback that tells it of a compaction's progress.
            if state.awaited.contains(&thread::current().id()) || state.is_held() || state.stopping
            {
                return Admission::Refused;
            }
            if state.background == 0 && state.awaited.is_empty() {
                return Admission::Granted {
                    _claims: [self.run_in_background(&mut state), waiting],
                };
            }
            drop(state);
            self.env.clock.wait(listener, self.env.deadline(LOOK_AGAIN));
        }
    }

    fn run_in_background(&self, state: &mut State) -> Claim<'_> {
        state.background += 1;
        Claim { control: self, undo: |state, _| state.background -= 1, bytes: 0 }
    }

    /// Whether background work must stop for now.
    pub(crate) fn is_held(&self) -> bool {
        self.state.lock().is_held()
    }

    /// Waits for one compaction's share of the memory budget.
    pub(super) fn take_memory(&self) -> Claim<'_> {
        let bytes = self.wait(|state| {
            let budget = state.config.compaction_memory_bytes;
            let share =
                (budget / u64::from(state.config.compaction_threads.max(1))).max(LEAST_MEMORY);
            (share <= budget.saturating_sub(state.memory_taken)).then(|| {
                state.memory_taken += share;
                share
            })
        });
        Claim { control: self, undo: |state, bytes| state.memory_taken -= bytes, bytes }
    }

    /// Gives way to writers, and fails if work on `family` must stop.
    pub(crate) fn check(&self, family: &[Arc<Member>], stopped: bool) -> Result<()> {
        self.env.give_way();
        if self.is_stopping() {
            return Err(Error::new(ErrorKind::Closed, "the store is closed"));
        }
        if stopped {
            return Err(Error::new(ErrorKind::Interrupted, "the compaction was stopped"));
        }
        family.iter().try_for_each(|member| member.log.view().map(drop))
    }

    pub(super) fn check_background(&self, family: &[Arc<Member>]) -> Result<()> {
        self.check(family, self.is_held())
    }

    /// Charges `bytes` of work to the throttle.
    pub(super) fn throttle(&self, family: &[Arc<Member>], bytes: u64, driver: Driver) {
        let paid_at = {
            let mut state = self.state.lock();
            let Some(rate) =
                state.config.compaction_bytes_per_second.filter(|_| !state.is_hurried(&self.env))
            else {
                return;
            };
            let cost = Duration::from_secs_f64(bytes as f64 / rate as f64);
            state.paid_at = state.paid_at.max(self.env.clock.elapsed()).saturating_add(cost);
            state.paid_at
        };
        if driver == Driver::Store && paid_at > self.env.deadline(SLACK) {
            self.env.wait_for(&self.changed, paid_at, || {
                let stopped = self.check_background(family).is_err();
                let state = self.state.lock();
                (stopped || state.is_hurried(&self.env) || state.paid_at < paid_at).then_some(())
            });
        }
    }
}

impl State {
    fn is_held(&self) -> bool {
        self.paused || self.interrupting != 0
    }

    fn is_hurried(&self, env: &Env) -> bool {
        let needs_space = self.reclaiming != 0 || env.space.is_reclaiming_due();
        !self.awaited.is_empty() || self.erasure_due || needs_space
    }
}
