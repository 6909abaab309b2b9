//! One queue's link to the scheduler, and the failures of its background work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering, fence};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use super::{JobKind, NEVER, Scheduler, Subject};
use crate::config::Tuning;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Mutex;

/// The jobs that any change to a queue may give work to.
const ON_CHANGE: [JobKind; 3] = [JobKind::Maintain, JobKind::Index, JobKind::Compact];

/// A piece of background work that fails, and backs off, independently of the others.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Task {
    Compact,
    Maintain,
    Index,
    /// Compacting the healthy queues of a family that fails as a whole.
    CompactHealthy,
    /// Compacting one of that family's other queues by itself.
    CompactIsolated,
    /// Compacting because disk space is low.
    Reclaim,
}

pub(crate) struct QueueJobs {
    scheduler: Arc<Scheduler>,
    topic: Arc<str>,
    queue: u32,
    /// Queues that splits and merges have related share the compaction job of the oldest.
    compaction_root: AtomicCell<u32>,
    /// How long changes are collected before a job looks at them, and the least time between runs.
    interval: AtomicCell<Duration>,
    /// A bit for each kind of job that has not been scheduled since it last began.
    unscheduled: AtomicU8,
    back_off: (Duration, Duration),
    failures: Mutex<[Option<TaskFailure>; 6]>,
}

struct TaskFailure {
    error: Error,
    back_off: Duration,
    retry_at: Duration,
}

impl QueueJobs {
    /// Changes schedule nothing until [`start`](Self::start) is called.
    pub(crate) fn new(scheduler: Arc<Scheduler>, tuning: &Tuning, topic: &str, queue: u32) -> Self {
        Self {
            scheduler,
            topic: topic.into(),
            queue,
            compaction_root: AtomicCell::new(queue),
            interval: AtomicCell::new(tuning.job_interval),
            unscheduled: AtomicU8::new(0),
            back_off: (tuning.min_back_off, tuning.max_back_off),
            failures: Mutex::default(),
        }
    }

    pub(crate) fn configure(&self, compaction_root: u32, interval: Duration) {
        self.compaction_root.store(compaction_root);
        self.interval.store(interval);
    }

    fn subject(&self, kind: JobKind) -> Subject {
        let shared = kind == JobKind::Compact;
        let number = if shared { self.compaction_root.load() } else { self.queue };
        Subject::Queue(self.topic.clone(), number)
    }

    /// Reports that the queue has changed. Every append calls this, and all but the first in each
    /// interval cost one load. The change must have been made under a lock or before a fence.
    #[inline(always)]
    pub(crate) fn notify(&self) {
        if self.unscheduled.load(Ordering::Relaxed) != 0 {
            self.schedule_after_change();
        }
    }

    #[cold]
    fn schedule_after_change(&self) {
        let unscheduled = self.unscheduled.swap(0, Ordering::SeqCst);
        for kind in ON_CHANGE.into_iter().filter(|kind| unscheduled & 1 << *kind as u8 != 0) {
            self.schedule_debounced(kind, Duration::ZERO);
        }
    }

    /// A job calls this before it reads the queue, so that any later change schedules it again.
    pub(crate) fn begin(&self, kind: JobKind) {
        self.unscheduled.fetch_or(1 << kind as u8, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    pub(crate) fn schedule(&self, kind: JobKind, delay: Duration) {
        self.scheduler.schedule(kind, &self.subject(kind), delay);
    }

    pub(crate) fn schedule_overdue(&self, kind: JobKind, waited: Duration) {
        self.scheduler.schedule_overdue(kind, &self.subject(kind), waited);
    }

    /// Schedules the first jobs of a new queue, or of one with new relatives, as a change would.
    pub(crate) fn start(&self) {
        ON_CHANGE.into_iter().for_each(|kind| self.schedule_debounced(kind, Duration::ZERO));
    }

    /// Has maintenance, indexing and compaction look at the queue now.
    pub(crate) fn schedule_all(&self) {
        ON_CHANGE.into_iter().for_each(|kind| self.schedule(kind, Duration::ZERO));
    }

    /// Has a job run after `delay`, but not within the interval.
    pub(crate) fn schedule_debounced(&self, kind: JobKind, delay: Duration) {
        if delay != NEVER {
            self.schedule(kind, delay.max(self.interval.load()));
        }
    }

    pub(crate) fn cancel(&self) {
        self.scheduler.cancel(&Subject::Queue(self.topic.clone(), self.queue));
    }

    /// Runs `work` unless `task` is backing off. `None` if it did not run or was interrupted.
    pub(crate) fn attempt<T>(
        &self,
        task: Task,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let retry_at = self.failures.lock()[task as usize].as_ref().map(|it| it.retry_at);
        if retry_at.is_some_and(|retry_at| self.scheduler.clock.elapsed() < retry_at) {
            return Ok(None);
        }
        match self.run(task, work) {
            Err(error) if !is_interruption(&error) => {
                tracing::error!(%error, ?task, "background work failed, and will be tried again");
                Err(error)
            }
            done => Ok(done.ok()),
        }
    }

    /// Runs `work`, turns a panic into an error, and records the outcome for the queue's health.
    pub(crate) fn run<T>(&self, task: Task, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let done = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let owner = format_args!("topic {:?} queue {}", self.topic, self.queue);
            Err(Error::panicked(&*panic).context(owner))
        });
        match &done {
            Ok(_) => self.clear_failure(task),
            Err(error) if is_interruption(error) => {}
            Err(error) => {
                let ((first, longest), mut failures) = (self.back_off, self.failures.lock());
                let failure = &mut failures[task as usize];
                let back_off = failure.as_ref().map_or(first, |it| longest.min(it.back_off * 2));
                let retry_at = self.scheduler.clock.elapsed() + back_off;
                *failure = Some(TaskFailure { error: error.clone(), back_off, retry_at });
                drop(failures);
                self.notify();
            }
        }
        done
    }

    pub(crate) fn failure(&self, task: Task) -> Option<Error> {
        self.failures.lock()[task as usize].as_ref().map(|failure| failure.error.clone())
    }

    pub(crate) fn first_failure(&self) -> Option<Error> {
        self.failures.lock().iter().flatten().next().map(|failure| failure.error.clone())
    }

    pub(crate) fn clear_failure(&self, task: Task) {
        let cleared = self.failures.lock()[task as usize].take();
        cleared.inspect(|_| self.notify());
    }

    pub(crate) fn clear_failures(&self) {
        self.failures.lock().fill_with(|| None);
    }

    /// Lets failed tasks be tried again at once.
    pub(crate) fn reset_back_off(&self) {
        self.failures.lock().iter_mut().flatten().for_each(|it| it.retry_at = Duration::ZERO);
    }
}

fn is_interruption(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Closed | ErrorKind::NotFound)
}
