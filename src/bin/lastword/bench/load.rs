//! Runs the producers, consumers and lookups together, and samples the store meanwhile.

use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use crossbeam_utils::CachePadded;

use super::report::TimelineSample;
use super::schedule::{RateSchedule, WorkerStats};
use super::{Bench, consumer, lookup, producer, system};
use crate::output::{progress, text};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::POLL;

/// Sampling thousands of queues is slow, so it gets at most one part in this many of the time.
const SAMPLING_DUTY_CYCLE: u32 = 20;
const BAR_STEPS: u64 = 1000;

pub struct LoadResult {
    pub appended: WorkerStats,
    pub consumed: Option<WorkerStats>,
    pub looked_up: Option<WorkerStats>,
    /// Messages that were due at the set rate, but had not been sent when the time was up.
    pub unsent: u64,
    pub timeline: Vec<TimelineSample>,
}

type WorkerHandle<'scope> = ScopedJoinHandle<'scope, Result<WorkerStats>>;

/// Returns when the producers are done and the consumers have caught up with them.
pub(super) fn run(bench: &Bench) -> Result<LoadResult> {
    let load = &bench.plan.load;
    let batches = &RateSchedule::new(load.rate, load.batch);
    let reads = &RateSchedule::new(load.lookup_rate, 1);
    // The messages that each producer has had acknowledged.
    let sent = &Vec::from_iter((0..load.producers).map(|_| CachePadded::new(AtomicU64::new(0))));
    thread::scope(|scope| {
        // Each producer holds a sender, so the channel closes when the last one ends.
        let (alive, producing) = bounded::<Infallible>(0);
        let producers = spawn(bench, scope, "producer", load.producers, move |index| {
            let _alive = &alive;
            producer::run(bench, batches, &sent[index])
        });
        let consumers =
            spawn(bench, scope, "consumer", load.consumers, |i| consumer::run(bench, i));
        let lookups = spawn(bench, scope, "lookup", load.lookups, |_| lookup::run(bench, reads));
        let timeline = monitor(bench, &producing, || sent.iter().map(|it| it.load(Relaxed)).sum());
        bench.clock.stop();

        let mut appended = join(producers?)?.unwrap_or_else(WorkerStats::new);
        let (consumed, looked_up) = (join(consumers?)?, join(lookups?)?);
        let time = load.duration().filter(|_| !bench.interrupt.requested());
        let due = time.and_then(|time| batches.due_before(time)).unwrap_or(0);
        let unsent = due.min(load.messages.unwrap_or(u64::MAX)).saturating_sub(appended.count);
        // At a set rate the last batch owns a full period too, or the measured rate would be high.
        appended.ended = appended.ended.max(batches.time_for(appended.count).unwrap_or_default());
        Ok(LoadResult { appended, consumed, looked_up, unsent, timeline })
    })
}

/// Starts the threads of one kind. A failure of any ends the run.
fn spawn<'scope>(
    Bench { clock, .. }: &'scope Bench,
    scope: &'scope Scope<'scope, '_>,
    kind: &str,
    count: u32,
    work: impl Fn(usize) -> Result<WorkerStats> + Clone + Send + 'scope,
) -> Result<Vec<WorkerHandle<'scope>>> {
    let spawn = |index| {
        let work = work.clone();
        thread::Builder::new().name(format!("{kind}-{index}")).spawn_scoped(scope, move || {
            clock.wait_until(Duration::ZERO);
            work(index).inspect_err(|_| clock.stop())
        })
    };
    (0..count as usize).map(spawn).collect::<Result<_, _>>().map_err(|error| {
        clock.stop();
        Failure::other(format!("cannot start a {kind} thread: {error}"))
    })
}

/// Shows progress and takes samples until the producers end. The last sample is from then.
fn monitor(
    bench: &Bench,
    alive: &Receiver<Infallible>,
    sent: impl Fn() -> u64,
) -> Vec<TimelineSample> {
    let (clock, load, every) = (&bench.clock, &bench.plan.load, bench.plan.sample_interval);
    let sample = || TimelineSample {
        seconds: clock.now().as_secs_f64(),
        messages: sent(),
        written_keys: bench.verifier.distinct_keys(),
        disk_bytes: system::disk_use(bench.dir),
        anonymous_bytes: system::anonymous_memory(),
    };
    let bar = progress::percent("running");
    bar.set_length(BAR_STEPS);
    let (mut samples, mut next) = (Vec::new(), every);
    let wait = |next: Duration| POLL.min(next.saturating_sub(clock.now()));
    while let Err(RecvTimeoutError::Timeout) = alive.recv_timeout(wait(next)) {
        if bench.interrupt.requested() {
            clock.stop();
        }
        let now = clock.now();
        if now >= next {
            samples.push(sample());
            next = (next + every).max(now + (clock.now() - now) * SAMPLING_DUTY_CYCLE);
        }
        let of_time = load.duration().map_or(0.0, |all| now.div_duration_f64(all));
        let of_count = load.messages.map_or(0.0, |all| sent() as f64 / all as f64);
        bar.set_position((of_time.max(of_count) * BAR_STEPS as f64) as u64);
        let disk = samples.last().map(|last| format!(", {} on disk", text::bytes(last.disk_bytes)));
        bar.set_message(text::counted(sent(), "message") + &disk.unwrap_or_default());
    }
    let last = sample();
    // The rate between two samples that nearly coincide would be noise.
    samples.pop_if(|before| last.seconds - before.seconds < every.as_secs_f64() / 10.0);
    samples.push(last);
    samples
}

/// Merges the statistics of the threads, or returns `None` if there were none.
fn join(workers: Vec<WorkerHandle<'_>>) -> Result<Option<WorkerStats>> {
    let panicked = |_| Failure::other("a thread panicked");
    let results = workers.into_iter().map(|worker| worker.join().map_err(panicked)?);
    results.reduce(|all, one| Ok(all?.merge(one?))).transpose()
}
