//! The store's threads, and the same work for a host that wants none.
//!
//! Each kind of work has threads of its own, so that a long compaction delays no sync and no expiry.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use event_listener::Event;

use super::StoreInner;
use crate::compaction::{CompactionReport, Driver};
use crate::error::{IoContext, Result};
use crate::topic::TopicInner;

/// How often the queues are looked at, unless an erasure deadline needs it sooner.
const ROUND: Duration = Duration::from_secs(1);
const SHORTEST_ROUND: Duration = Duration::from_millis(5);
const SYNCERS: u32 = 2;
/// The most queues whose writes are started together before any is waited for.
const SYNCS_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Job {
    Sync(u32),
    Upkeep,
    Index,
    Errands,
    Compact(u32),
}

#[derive(Default)]
pub(super) struct Threads(HashMap<Job, JoinHandle<()>>);

impl StoreInner {
    fn is_wanted(&self, job: Job) -> bool {
        let number = if let Job::Compact(number) = job { number } else { 0 };
        number < self.control.config().compaction_threads
            && !self.control.is_stopping()
            && !self.dir.env.read_only
    }

    /// Starts and stops threads to match the settings.
    pub(super) fn adjust_threads(self: &Arc<Self>) -> Result<()> {
        self.stop_threads();
        let mut threads = self.threads.lock();
        let compactors = (0..self.control.config().compaction_threads).map(Job::Compact);
        for job in (0..SYNCERS)
            .map(Job::Sync)
            .chain([Job::Upkeep, Job::Index, Job::Errands])
            .chain(compactors)
        {
            if self.is_wanted(job) && !threads.0.contains_key(&job) {
                let (shared, name) = (self.clone(), format!("lastword-{job:?}").to_lowercase());
                let spawned =
                    std::thread::Builder::new().name(name).spawn(move || shared.work(job));
                threads.0.insert(job, spawned.io_context("start a thread for", &self.dir.path)?);
            }
        }
        Ok(())
    }

    /// Waits for the threads that are no longer wanted.
    pub(super) fn stop_threads(&self) {
        let mut threads = self.threads.lock();
        self.dir.env.work.notify(usize::MAX);
        self.backlog.changed.notify(usize::MAX);
        self.dir.env.errands.wake();
        let unwanted: Vec<_> =
            threads.0.keys().copied().filter(|job| !self.is_wanted(*job)).collect();
        let _interruption = (!unwanted.is_empty()).then(|| self.control.interrupt());
        // A waker or a tracing subscriber can drop the last handle on one of these very threads.
        let others = unwanted.iter().filter_map(|job| threads.0.remove(job));
        others
            .filter(|thread| thread.thread().id() != std::thread::current().id())
            .for_each(|thread| _ = thread.join());
    }

    fn work(&self, job: Job) {
        let env = &self.dir.env;
        if !matches!(job, Job::Sync(_)) {
            crate::disk::use_batch_scheduling();
        }
        if job == Job::Errands {
            return env.errands.serve(|| self.is_wanted(job));
        }
        let event: &Event = if let Job::Sync(_) = job { &self.backlog.changed } else { &env.work };
        loop {
            let (listener, began) = (event.listen(), env.clock.elapsed());
            if !self.is_wanted(job) {
                return;
            }
            // Each queue keeps its own errors, and contains its own panics. This is the last net.
            let next = catch_unwind(AssertUnwindSafe(|| {
                match job {
                    Job::Sync(_) => return self.sync_due().0,
                    Job::Upkeep => _ = self.upkeep(),
                    Job::Index => _ = self.for_each_topic(TopicInner::update_indexes),
                    Job::Errands => {}
                    Job::Compact(_) => _ = self.compact(Driver::Store),
                }
                began + self.round()
            }));
            env.clock.wait(listener, next.unwrap_or(began + ROUND));
        }
    }

    pub(crate) fn maintain(&self) -> Result<CompactionReport> {
        let kept_up = self.sync_due().1.and(self.upkeep());
        let indexed = self.for_each_topic(TopicInner::update_indexes);
        let compacted = self.compact(Driver::Host);
        self.show_status();
        kept_up.and(indexed).and(self.for_each_topic(TopicInner::update_indexes)).and(compacted)
    }

    fn round(&self) -> Duration {
        self.catalog
            .topics()
            .iter()
            .map(|core| core.round())
            .fold(ROUND, Duration::min)
            .max(SHORTEST_ROUND)
    }

    /// Does `work` on every topic, whatever becomes of the others, and returns the first error.
    fn for_each_topic(&self, mut work: impl FnMut(&TopicInner) -> Result<()>) -> Result<()> {
        let cores = self.topics();
        cores
            .iter()
            .take_while(|_| !self.control.is_stopping())
            .map(|core| work(core))
            .fold(Ok(()), Result::and)
    }

    /// Does the syncs that are due, and says when the next one will be.
    fn sync_due(&self) -> (Duration, Result<()>) {
        let (mut result, mut due) = (Ok(()), Vec::new());
        loop {
            let next =
                self.backlog.take_due(self.dir.env.clock.elapsed()).map(|log| due.push(log)).err();
            if next.is_none() && due.len() < SYNCS_AT_ONCE {
                continue;
            }
            if let (Some(next), true) = (next, due.is_empty()) {
                return (next, result);
            }
            due.retain(|log| log.failure().is_none());
            result = result.and(super::sync_together(due.iter().map(|log| &**log)));
            due.clear();
        }
    }

    fn upkeep(&self) -> Result<()> {
        let kept_up =
            self.for_each_topic(TopicInner::upkeep).and(self.dir.env.save_timeline_if_due());
        self.measure_space();
        self.show_status();
        self.control
            .set_erasure_due(self.catalog.topics().iter().any(|core| core.erasure_is_due()));
        kept_up.and(self.groups.run_maintenance())
    }

    /// Room comes first, and then the topics with an erasure deadline drawing near.
    fn compact(&self, driver: Driver) -> Result<CompactionReport> {
        let mut report = self.reclaim_if_due();
        let urgent = self.for_each_topic(|core| {
            if core.erasure_is_due() { core.compact_if_due(driver, &mut report) } else { Ok(()) }
        });
        urgent
            .and(self.for_each_topic(|core| core.compact_if_due(driver, &mut report)))
            .map(|()| report)
    }
}
