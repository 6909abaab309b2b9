//! The store's threads, which take jobs from the scheduler.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{StoreInner, jobs};
use crate::compaction::{CompactionReport, Driver};
use crate::error::{IoContext, Result};
use crate::runtime::{JobKind, Runner};
use crate::sync::{Mutex, rank};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Worker {
    /// Runs jobs of one kind. The number tells it from the other workers of that kind.
    Jobs(JobKind, u32),
    Io,
}

#[derive(Default)]
pub(super) struct Workers(Mutex<HashMap<Worker, JoinHandle<()>>, rank::Workers>);

/// The threads that the settings ask for now.
fn wanted(store: &StoreInner) -> Vec<Worker> {
    let (env, compactors) = (&store.dir.env, store.control.config().compaction_threads);
    if compactors == 0 || store.control.is_stopping() || env.read_only {
        return Vec::new();
    }
    use JobKind::{Compact, Flush, Index, Maintain, Writeback};
    let counts = [
        (Flush, env.tuning.flush_threads),
        (Maintain, 1),
        (Index, 1),
        (Writeback, 2),
        (Compact, compactors),
    ];
    let workers =
        counts.into_iter().flat_map(|(kind, n)| (0..n).map(move |it| Worker::Jobs(kind, it)));
    workers.chain([Worker::Io]).collect()
}

impl Workers {
    /// Stops and starts threads to match the settings, and waits for those that stop.
    pub(super) fn adjust(&self, store: &Arc<StoreInner>) -> Result<()> {
        let (env, mut threads, wanted) = (&store.dir.env, self.0.lock(), wanted(store));
        let unwanted: Vec<_> = threads.extract_if(|worker, _| !wanted.contains(worker)).collect();
        let interruption = (!unwanted.is_empty()).then(|| store.control.interrupt());
        env.scheduler.wake_workers();
        if !wanted.contains(&Worker::Io) {
            env.io_worker.stop();
        }
        // A waker or a tracing subscriber can drop the last handle on one of these very threads.
        let current = thread::current().id();
        let others = unwanted.into_iter().filter(|(_, it)| it.thread().id() != current);
        others.for_each(|(_, thread)| _ = thread.join());
        drop(interruption);
        if !store.control.is_stopping() {
            let is_threaded = env.read_only || !wanted.is_empty();
            env.blocking.set_runner(if is_threaded { Runner::Threads } else { Runner::Host });
        }

        for worker in wanted {
            if threads.contains_key(&worker) {
                continue;
            }
            let (name, body): (_, Box<dyn FnOnce() + Send>) = match (worker, store.clone()) {
                (Worker::Jobs(kind, number), store) => {
                    (format!("{kind:?}-{number}"), Box::new(move || work(&store, kind, number)))
                }
                (Worker::Io, _) => ("io".into(), Box::new(env.io_worker.start())),
            };
            let thread = thread::Builder::new().name(format!("lastword-{name}").to_lowercase());
            let spawned = thread.spawn(move || {
                if !matches!(worker, Worker::Jobs(JobKind::Flush, _)) {
                    crate::disk::use_batch_scheduling();
                }
                body();
            });
            threads.insert(worker, spawned.io_context("start a thread for", &store.dir.path)?);
        }
        Ok(())
    }
}

fn work(store: &StoreInner, kind: JobKind, number: u32) {
    let env = &store.dir.env;
    let batch = if kind == JobKind::Flush { env.tuning.flush_batch } else { 1 };
    loop {
        let listener = env.scheduler.listen(kind);
        if !wanted(store).contains(&Worker::Jobs(kind, number)) {
            return;
        }
        let due = env.scheduler.take(kind, Duration::ZERO, batch);
        if due.is_empty() {
            if kind != JobKind::Flush {
                env.status.flush(env);
            }
            env.scheduler.wait(kind, listener);
            continue;
        }
        // Another worker must get the notification of a job that comes while this one is busy.
        drop(listener);
        // Each queue keeps its own errors, and catches its own panics. This catches any other.
        let run =
            || _ = jobs::run(store, kind, &due, Driver::Store, &mut CompactionReport::default());
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            due.iter().for_each(|it| env.scheduler.schedule(kind, it, env.tuning.job_interval));
        }
    }
}
