//! Runs the producers, consumers and look-ups together, and samples the store meanwhile.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use lastword::{Queue, Topic};

use super::audit::Audit;
use super::pace::{Schedule, Tally, Timer};
use super::plan::Load;
use super::report::Sample;
use super::workload::Workload;
use super::{Bench, consumer, gauge, look_up, producer};
use crate::output::{progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::{Interrupt, POLL};

/// Time for a thread to start, which must not count as the latency of its first turn.
const THREAD_START: Duration = Duration::from_millis(1);
/// Measuring thousands of queues takes a while. It gets at most one part of the time in this many.
const SAMPLING_SHARE: u32 = 20;
const BAR_STEPS: u64 = 1000;

/// What the threads of a run share.
pub struct Run<'a> {
    pub load: &'a Load,
    dir: &'a Path,
    pub topic: &'a Topic,
    pub queues: &'a [Queue],
    pub workload: &'a Workload,
    pub audit: &'a Audit,
    pub interrupt: &'a Interrupt,
    pub timer: Timer,
    pub batches: Schedule,
    pub look_ups: Schedule,
    /// The messages that each producer has had acknowledged.
    pub sent: Vec<CachePadded<AtomicU64>>,
}

/// What a run did.
pub struct Outcome {
    pub appended: Tally,
    pub consumed: Option<Tally>,
    pub looked_up: Option<Tally>,
    /// Messages that were due at the set rate, but had not been sent when the time was up.
    pub unsent: u64,
    pub samples: Vec<Sample>,
}

type Worker<'scope> = ScopedJoinHandle<'scope, Result<Tally>>;

impl<'a> Run<'a> {
    pub(super) fn new(bench: &'a Bench) -> Self {
        let Bench { plan, dir, interrupt, topic, queues, workload, audit, .. } = bench;
        let load = &plan.load;
        let threads = load.producers + load.consumers + load.lookups;
        Self {
            load,
            dir,
            topic,
            queues,
            workload,
            audit,
            interrupt,
            timer: Timer::starting_in(THREAD_START * threads),
            batches: Schedule::new(load.rate, load.batch),
            look_ups: Schedule::new(load.lookup_rate, 1),
            sent: (0..load.producers).map(|_| CachePadded::default()).collect(),
        }
    }

    /// Returns when the producers are done and the consumers have caught up with them.
    pub fn drive(&self, interval: Duration) -> Result<Outcome> {
        thread::scope(|scope| {
            // Each producer holds a sender, so the channel closes when the last one ends.
            let (alive, producing) = mpsc::channel::<Infallible>();
            let producers =
                self.spawn(scope, "producer", self.load.producers, move |run, place| {
                    let _alive = &alive;
                    producer::run(run, place)
                });
            let consumers = self.spawn(scope, "consumer", self.load.consumers, consumer::run);
            let look_ups =
                self.spawn(scope, "look-up", self.load.lookups, |run, _| look_up::run(run));
            let samples = self.watch(&producing, interval);
            self.timer.stop();

            let mut appended = join(producers?)?.map_or_else(Tally::new, Ok)?;
            let (consumed, looked_up) = (join(consumers?)?, join(look_ups?)?);
            let unsent = self.unsent(appended.count);
            // The last batch at a set rate has its share of the time too.
            appended.ended =
                appended.ended.max(self.batches.time_for(appended.count).unwrap_or_default());
            Ok(Outcome { appended, consumed, looked_up, unsent, samples })
        })
    }

    /// Starts the threads of one kind. A failure of any ends the run.
    fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        kind: &str,
        count: u32,
        work: impl Fn(&Self, usize) -> Result<Tally> + Clone + Send + 'scope,
    ) -> Result<Vec<Worker<'scope>>> {
        let spawn = |place| {
            let work = work.clone();
            let thread = thread::Builder::new().name(format!("{kind}-{place}"));
            thread.spawn_scoped(scope, move || {
                self.timer.wait_until(Duration::ZERO);
                work(self, place).inspect_err(|_| self.timer.stop())
            })
        };
        (0..count as usize).map(spawn).collect::<Result<_, _>>().map_err(|error| {
            self.timer.stop();
            Failure::other(format!("cannot start a {kind} thread: {error}"))
        })
    }

    /// Shows progress and takes samples until the producers end. The last sample is from then.
    fn watch(&self, producing: &Receiver<Infallible>, every: Duration) -> Vec<Sample> {
        let bar = progress::share("running");
        bar.set_length(BAR_STEPS);
        let (mut samples, mut next) = (Vec::<Sample>::new(), every);
        let wait = |next: Duration| POLL.min(next.saturating_sub(self.timer.now()));
        while let Err(RecvTimeoutError::Timeout) = producing.recv_timeout(wait(next)) {
            if self.interrupt.requested() {
                self.timer.stop();
            }
            let now = self.timer.now();
            if now >= next {
                samples.push(self.sample());
                let rest = (self.timer.now() - now) * SAMPLING_SHARE;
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

    fn sample(&self) -> Sample {
        Sample {
            seconds: self.timer.now().as_secs_f64(),
            messages: self.messages(),
            written_keys: self.audit.distinct_keys(),
            disk_bytes: gauge::disk_use(self.dir),
            anonymous_bytes: gauge::anonymous_memory(),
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

    fn status(&self, samples: &[Sample]) -> String {
        let disk = samples.last().map(|last| format!(", {} on disk", text::bytes(last.disk_bytes)));
        text::counted(self.messages(), "message") + &disk.unwrap_or_default()
    }

    fn unsent(&self, sent: u64) -> u64 {
        let time = self.load.duration().filter(|_| !self.interrupt.requested());
        let due = time.and_then(|time| self.batches.due_before(time)).unwrap_or(0);
        due.min(self.load.messages.unwrap_or(u64::MAX)).saturating_sub(sent)
    }
}

/// `None` if there were no threads.
fn join(workers: Vec<Worker<'_>>) -> Result<Option<Tally>> {
    let join =
        |worker: Worker<'_>| worker.join().map_err(|_| Failure::other("a thread panicked"))?;
    workers.into_iter().map(join).reduce(|all, one| all?.merge(one?)).transpose()
}
