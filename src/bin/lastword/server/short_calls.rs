//! Runs calls into the store that may block, but nearly always take a microsecond or two.
//!
//! Waking a thread costs many times more than such a call, so the calls that arrive together share
//! one thread. If they have to wait, as for a slow disk, more threads join in.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use super::config::MAX_THREADS;

/// How long a call takes before it adds a thread for those that are queued.
const MAX_WAIT: Duration = Duration::from_millis(2);
/// Threads are added at least this far apart, since a busy processor delays all calls at once.
const THREAD_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Default)]
pub struct ShortCalls {
    queue: Arc<Mutex<Queue>>,
    /// Whose threads it uses, in place of those of its caller's runtime.
    runtime: Option<Handle>,
}

#[derive(Default)]
struct Queue {
    calls: VecDeque<Call>,
    /// Those that run calls, or are about to. It is not 0 while any call is queued.
    threads: usize,
    last_added: Option<Instant>,
}

/// It may return a further call, which goes to the back of the queue.
struct Call(Box<dyn FnOnce() -> Option<Call> + Send>);

impl ShortCalls {
    pub fn on(runtime: Handle) -> Self {
        Self { queue: Arc::default(), runtime: Some(runtime) }
    }

    /// The call runs even if the future is dropped. A panic ends the task that awaits it, and no other.
    pub async fn run<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> T {
        let (reply, result) = oneshot::channel();
        self.wait(last_call(call, reply), result).await
    }

    /// Runs `first`, and `then` only after the calls that have arrived by then.
    pub async fn run_then<A: Send + 'static, T: Send + 'static>(
        &self,
        first: impl FnOnce() -> A + Send + 'static,
        then: fn(A) -> T,
    ) -> T {
        let (reply, result) = oneshot::channel();
        let call = move || {
            let made = catch_unwind(AssertUnwindSafe(first));
            Some(last_call(move || then(made.unwrap_or_else(|panic| resume_unwind(panic))), reply))
        };
        self.wait(Call(Box::new(call)), result).await
    }

    async fn wait<T>(&self, call: Call, mut result: oneshot::Receiver<thread::Result<T>>) -> T {
        if self.push(call) {
            // The other connections that are ready add their calls before the thread starts.
            let _start = scopeguard::guard((), |()| self.start_thread());
            yield_now().await;
        }
        loop {
            match timeout(MAX_WAIT, &mut result).await {
                Ok(Ok(result)) => return result.unwrap_or_else(|panic| resume_unwind(panic)),
                Ok(Err(_)) => unreachable!("the queue drops no call while anyone holds it"),
                Err(_) => self.add_thread(),
            }
        }
    }

    /// Returns whether the caller must start a thread.
    fn push(&self, call: Call) -> bool {
        let mut queue = self.queue.lock();
        let is_first = queue.threads == 0;
        queue.calls.push_back(call);
        queue.threads += usize::from(is_first);
        is_first
    }

    fn add_thread(&self) {
        let mut queue = self.queue.lock();
        // More than the pool can have would only wait for it.
        let is_wanted = !queue.calls.is_empty() && queue.threads < MAX_THREADS;
        if is_wanted && queue.last_added.is_none_or(|time| time.elapsed() >= THREAD_INTERVAL) {
            (queue.threads, queue.last_added) = (queue.threads + 1, Some(Instant::now()));
            drop(queue);
            self.start_thread();
        }
    }

    fn start_thread(&self) {
        let this = self.clone();
        // Only a runtime that is shutting down drops a task outside itself.
        if let Some(runtime) = self.runtime.clone().or_else(|| Handle::try_current().ok()) {
            runtime.spawn_blocking(move || this.run_all());
        }
    }

    fn run_all(&self) {
        let mut queue = self.queue.lock();
        while let Some(Call(call)) = queue.calls.pop_front() {
            let further = MutexGuard::unlocked(&mut queue, call);
            queue.calls.extend(further);
        }
        queue.threads -= 1;
    }
}

fn last_call<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
    reply: oneshot::Sender<thread::Result<T>>,
) -> Call {
    Call(Box::new(|| {
        _ = reply.send(catch_unwind(AssertUnwindSafe(call)));
        None
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn calls_that_block_hold_up_no_other() {
        let (calls, barrier) = (ShortCalls::default(), Arc::new(Barrier::new(8)));
        let meet = |barrier: Arc<Barrier>| calls.run(move || barrier.wait().is_leader());
        let leaders = join_all(std::iter::repeat_n(barrier, 8).map(meet)).await;
        assert_eq!(leaders.into_iter().filter(|it| *it).count(), 1);
    }

    #[tokio::test]
    async fn a_call_whose_future_is_dropped_before_its_thread_starts_still_runs() {
        let (calls, (sender, ran)) = (ShortCalls::default(), mpsc::channel());
        assert!(calls.run(move || sender.send(7)).now_or_never().is_none());
        assert_eq!(ran.recv(), Ok(7));
    }

    #[tokio::test(start_paused = true)]
    async fn second_steps_follow_all_the_first_steps_that_arrived_together() {
        let (calls, count) = (ShortCalls::default(), Arc::new(Mutex::new(0)));
        let add = |count: Arc<Mutex<u8>>| {
            move || {
                *count.lock() += 1;
                count
            }
        };
        let both = |count| calls.run_then(add(count), |count| *count.lock());
        assert_eq!(join_all(std::iter::repeat_n(count, 3).map(both)).await, [3; 3]);
    }

    #[tokio::test]
    async fn a_panic_reaches_its_own_caller_only() {
        let calls = ShortCalls::default();
        let failing = AssertUnwindSafe(calls.run(|| -> u8 { panic!("on purpose") }));
        let (failed, other) = tokio::join!(failing.catch_unwind(), calls.run(|| 7));
        assert!(failed.is_err() && other == 7);
    }
}
