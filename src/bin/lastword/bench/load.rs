//! Runs the producers, consumers and look-ups together, and samples the store meanwhile.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use crossbeam_utils::CachePadded;
use lastword::{Queue, Topic};

use super::plan::LoadOptions;
use super::report::TimelineSample;
use super::schedule::{RateSchedule, RunClock, WorkerStats};
use super::verifier::Verifier;
use super::workload::Workload;
use super::{Bench, consumer, lookup, producer, system};
use crate::output::{progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::{Interrupt, POLL};

/// The time allowed for each thread to start, which must not count as latency.
const THREAD_START_TIME: Duration = Duration::from_millis(1);
/// Sampling thousands of queues is slow, so it gets at most one part in this many of the time.
const SAMPLING_DUTY_CYCLE: u32 = 20;
const BAR_STEPS: u64 = 1000;

/// What the threads of a run share.
pub struct LoadRun<'a> {
    pub load: &'a LoadOptions,
    dir: &'a Path,
    pub topic: &'a Topic,
    pub queues: &'a [Queue],
    pub workload: &'a Workload,
    pub verifier: &'a Verifier,
    pub interrupt: &'a Interrupt,
    pub clock: RunClock,
    pub batches: RateSchedule,
    pub lookups: RateSchedule,
    /// The messages that each producer has had acknowledged.
    pub sent: Vec<CachePadded<AtomicU64>>,
}

pub struct LoadResult {
    pub appended: WorkerStats,
    pub consumed: Option<WorkerStats>,
    pub looked_up: Option<WorkerStats>,
    /// Messages that were due at the set rate, but had not been sent when the time was up.
    pub unsent: u64,
    pub samples: Vec<TimelineSample>,
}

type WorkerHandle<'scope> = ScopedJoinHandle<'scope, Result<WorkerStats>>;

impl<'a> LoadRun<'a> {
    pub(super) fn new(bench: &'a Bench) -> Self {
        let Bench { plan, dir, interrupt, topic, queues, workload, verifier, .. } = bench;
        let load = &plan.load;
        let threads = load.producers + load.consumers + load.lookups;
        Self {
            load,
            dir,
            topic,
            queues,
            workload,
            verifier,
            interrupt,
            clock: RunClock::starting_in(THREAD_START_TIME * threads),
            batches: RateSchedule::new(load.rate, load.batch),
            lookups: RateSchedule::new(load.lookup_rate, 1),
            sent: (0..load.producers).map(|_| CachePadded::default()).collect(),
        }
    }

    /// Returns when the producers are done and the consumers have caught up with them.
    pub fn run(&self, interval: Duration) -> Result<LoadResult> {
        thread::scope(|scope| {
            // Each producer holds a sender, so the channel closes when the last one ends.
            let (alive, producing) = bounded::<Infallible>(0);
            let producers =
                self.spawn(scope, "producer", self.load.producers, move |run, index| {
                    let _alive = &alive;
                    producer::run(run, index)
                });
            let consumers = self.spawn(scope, "consumer", self.load.consumers, consumer::run);
            let lookups =
                self.spawn(scope, "look-up", self.load.lookups, |run, _| lookup::run(run));
            let samples = self.monitor(&producing, interval);
            self.clock.stop();

            let mut appended = join(producers?)?.map_or_else(WorkerStats::new, Ok)?;
            let (consumed, looked_up) = (join(consumers?)?, join(lookups?)?);
            let unsent = self.unsent(appended.count);
            // At a set rate the last batch owns a full period too, or the measured rate would be
            // too high.
            appended.ended =
                appended.ended.max(self.batches.time_for(appended.count).unwrap_or_default());
            Ok(LoadResult { appended, consumed, looked_up, unsent, samples })
        })
    }

    /// Starts the threads of one kind. A failure of any ends the run.
    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        kind: &str,
        count: u32,
        work: impl Fn(&Self, usize) -> Result<WorkerStats> + Clone + Send + 'scope,
    ) -> Result<Vec<WorkerHandle<'scope>>> {
        let spawn = |index| {
            let work = work.clone();
            let thread = thread::Builder::new().name(format!("{kind}-{index}"));
            thread.spawn_scoped(scope, move || {
                self.clock.wait_until(Duration::ZERO);
                work(self, index).inspect_err(|_| self.clock.stop())
            })
        };
        (0..count as usize).map(spawn).collect::<Result<_, _>>().map_err(|error| {
            self.clock.stop();
            Failure::other(format!("cannot start a {kind} thread: {error}"))
        })
    }

    /// Shows progress and takes samples until the producers end. The last sample is from then.
    fn monitor(&self, producing: &Receiver<Infallible>, every: Duration) -> Vec<TimelineSample> {
        let bar = progress::percent("running");
        bar.set_length(BAR_STEPS);
        let (mut samples, mut next) = (Vec::<TimelineSample>::new(), every);
        let wait = |next: Duration| POLL.min(next.saturating_sub(self.clock.now()));
        while let Err(RecvTimeoutError::Timeout) = producing.recv_timeout(wait(next)) {
            if self.interrupt.requested() {
                self.clock.stop();
            }
            let now = self.clock.now();
            if now >= next {
                samples.push(self.sample());
                let rest = (self.clock.now() - now) * SAMPLING_DUTY_CYCLE;
                next = (next + every).max(now + rest);
            }
            bar.set_position((self.share_done(now) * BAR_STEPS as f64) as u64);
            bar.set_message(self.status(&samples));
        }
        let last = self.sample();
        // The rate between two samples that nearly coincide would be noise.
        samples.pop_if(|before| last.seconds - before.seconds < every.as_secs_f64() / 10.0);
        samples.push(last);
        samples
    }

    fn sample(&self) -> TimelineSample {
        TimelineSample {
            seconds: self.clock.now().as_secs_f64(),
            messages: self.messages(),
            written_keys: self.verifier.distinct_keys(),
            disk_bytes: system::disk_use(self.dir),
            anonymous_bytes: system::anonymous_memory(),
        }
    }

    fn messages(&self) -> u64 {
        self.sent.iter().map(|sent| sent.load(Relaxed)).sum()
    }

    fn share_done(&self, now: Duration) -> f64 {
        let of_time = self.load.duration().map_or(0.0, |all| now.div_duration_f64(all));
        let of_count = self.load.messages.map_or(0.0, |all| self.messages() as f64 / all as f64);
        of_time.max(of_count)
    }

    fn status(&self, samples: &[TimelineSample]) -> String {
        let disk = samples.last().map(|last| format!(", {} on disk", text::bytes(last.disk_bytes)));
        text::counted(self.messages(), "message") + &disk.unwrap_or_default()
    }

    fn unsent(&self, sent: u64) -> u64 {
        let time = self.load.duration().filter(|_| !self.interrupt.requested());
        let due = time.and_then(|time| self.batches.due_before(time)).unwrap_or(0);
        due.min(self.load.messages.unwrap_or(u64::MAX)).saturating_sub(sent)
    }
}

/// Merges the statistics of the threads, or returns `None` if there were none.
fn join(workers: Vec<WorkerHandle<'_>>) -> Result<Option<WorkerStats>> {
    let join = |worker: WorkerHandle<'_>| {
        worker.join().map_err(|_| Failure::other("a thread panicked"))?
    };
    workers.into_iter().map(join).reduce(|all, one| all?.merge(one?)).transpose()
}
