//! Threads for the calls behind the public futures, so that polling one never blocks.
//!
//! A [`Call`] belongs to its future, and the pool only refers to it. So dropping a future cancels a
//! call that has not begun, and nothing that waits here keeps a store open.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use event_listener::Event;

use crate::error::{Error, Result};
use crate::sync::{self, Mutex, rank};

/// Who runs the calls.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Runner {
    /// Threads that are started as they are needed.
    #[default]
    Threads,
    /// The host, in [`BlockingPool::run_waiting`].
    Host,
    /// Whoever makes one. The store is closed, so they fail at once.
    Caller,
}

pub(crate) struct BlockingPool {
    state: Mutex<PoolState>,
    changed: Event,
    max_threads: usize,
}

#[derive(Default)]
struct PoolState {
    runner: Runner,
    /// The sequences that have a call waiting, and none running.
    ready: VecDeque<Arc<CallSequence>>,
    threads: usize,
    busy: usize,
}

/// Calls that run one at a time, in the order in which they were made.
#[derive(Default)]
pub(crate) struct CallSequence(Mutex<SequenceState>);

#[derive(Default)]
struct SequenceState {
    calls: VecDeque<Weak<dyn Run>>,
    /// Whether it is in the pool's list, or one of its calls is running.
    is_active: bool,
}

trait Run: Send + Sync {
    fn run(&self);
}

/// The future of a call's result. A panic in the call becomes an error.
pub(crate) struct Call<T>(Arc<Mutex<CallState<T>>>);

struct CallState<T> {
    work: Option<Box<dyn FnOnce() -> Result<T> + Send>>,
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T: Send> Run for Mutex<CallState<T>> {
    fn run(&self) {
        let Some(work) = self.lock().work.take() else { return };
        let result = catch_unwind(AssertUnwindSafe(|| rank::restart(work)));
        let result = result.unwrap_or_else(|panic| Err(Error::panicked(&*panic)));
        let mut state = self.lock();
        state.result = Some(result);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.lock();
        let result = state.result.take();
        // Dropping a waker can drop a task, so the last one goes after the lock.
        let _last =
            std::mem::replace(&mut state.waker, result.is_none().then(|| context.waker().clone()));
        drop(state);
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl BlockingPool {
    pub(crate) fn new(max_threads: usize) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), changed: Event::new(), max_threads })
    }

    /// Has `work` run after the earlier calls of its sequence.
    pub(crate) fn call<T: Send + 'static>(
        self: &Arc<Self>,
        sequence: &Arc<CallSequence>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Call<T> {
        let call = Arc::new(Mutex::new(CallState {
            work: Some(Box::new(work)),
            result: None,
            waker: None,
        }));
        let mut waiting = sequence.0.lock();
        waiting.calls.push_back(Arc::downgrade(&call) as Weak<dyn Run>);
        let was_active = std::mem::replace(&mut waiting.is_active, true);
        drop(waiting);
        if !was_active {
            self.state.lock().ready.push_back(sequence.clone());
            self.dispatch();
        }
        Call(call)
    }

    /// Threads that are no longer wanted end after their calls. A closed pool stays closed.
    pub(crate) fn set_runner(self: &Arc<Self>, runner: Runner) {
        let mut state = self.state.lock();
        if state.runner != Runner::Caller {
            state.runner = runner;
        }
        drop(state);
        self.changed.notify(usize::MAX);
        self.dispatch();
    }

    /// Sees to it that the ready sequences will run.
    fn dispatch(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let (runner, wanted) = (state.runner, self.max_threads.min(state.busy + state.ready.len()));
        let needs_thread = runner == Runner::Threads && state.threads < wanted;
        state.threads += usize::from(needs_thread);
        drop(state);
        if runner == Runner::Caller {
            return self.run_all();
        }
        self.changed.notify_additional(1);
        if needs_thread {
            let (pool, thread) =
                (self.clone(), std::thread::Builder::new().name("lastword-async".into()));
            if let Err(error) = thread.spawn(move || pool.work()) {
                tracing::warn!(%error, "no thread could be started, so a future blocks");
                self.state.lock().threads -= 1;
                self.run_all();
            }
        }
    }

    fn work(&self) {
        loop {
            let listener = self.changed.listen();
            let mut state = self.state.lock();
            if state.runner != Runner::Threads {
                state.threads -= 1;
                let is_closed = state.runner == Runner::Caller;
                drop(state);
                // Its last call may have put a sequence back after the close.
                if is_closed {
                    self.run_all();
                }
                return;
            }
            let is_idle = state.ready.is_empty();
            drop(state);
            if is_idle {
                sync::wait(listener);
            } else {
                drop(listener);
                self.run_next();
            }
        }
    }

    /// Runs as many calls on this thread as are waiting now, and returns that number. Those that
    /// come meanwhile must not keep a host from its other work.
    pub(crate) fn run_waiting(&self) -> usize {
        let ready = self.state.lock().ready.clone();
        let waiting = ready.iter().map(|sequence| sequence.0.lock().calls.len()).sum();
        (0..waiting).take_while(|_| self.run_next()).count()
    }

    /// Runs calls on this thread until none is left, where nobody else will.
    fn run_all(&self) {
        while self.run_next() {}
    }

    /// Runs one call, and says whether one was waiting. Sequences take turns.
    fn run_next(&self) -> bool {
        let mut state = self.state.lock();
        let Some(sequence) = state.ready.pop_front() else { return false };
        state.busy += 1;
        drop(state);
        let call = sequence.0.lock().calls.pop_front();
        call.and_then(|call| call.upgrade()).inspect(|call| call.run());
        let mut waiting = sequence.0.lock();
        waiting.is_active = !waiting.calls.is_empty();
        let has_more = waiting.is_active;
        drop(waiting);
        let mut state = self.state.lock();
        state.busy -= 1;
        state.ready.extend(has_more.then_some(sequence));
        true
    }
}
