//! A load generator that checks what it reads back.
//!
//! A run follows a `plan`. `load` runs the `producer`, `consumer` and `lookup` threads on a
//! `schedule`, with messages from `workload`, and `verifier` checks every answer. The figures, some
//! from `system`, go into a `report`, which `display` lays out for people.

mod consumer;
mod display;
mod load;
mod lookup;
mod plan;
mod producer;
mod report;
mod schedule;
mod system;
mod verifier;
mod workload;

use std::path::Path;
use std::time::Instant;

use lastword::{CleanupPolicy, CompactionStart, ErrorKind, Queue, Store, Topic};

pub use plan::{BenchPlan, LoadOptions, MessageShape, parse_duration};

use crate::output::progress;
use crate::process::failure::Result;
use crate::process::interrupt::Interrupt;
use load::LoadResult;
use report::*;
use schedule::{RunClock, WorkerStats};
use verifier::{Verifier, verification_error};
use workload::Workload;

const TOPIC: &str = "bench";
const PROGRESS_STEP_ROWS: u64 = 4096;

/// Runs `plan` on a new store in the empty directory `dir`.
pub fn run(plan: &BenchPlan, dir: &Path, interrupt: Interrupt) -> Result<BenchReport> {
    let (mut report, peak) = system::with_peak_memory(|| measure(plan, dir, interrupt))?;
    let sampled = report.timeline.iter().filter_map(|sample| sample.anonymous_bytes).max();
    report.memory.peak_anonymous_bytes = peak.max(sampled);
    report.memory.peak_resident_bytes = system::peak_resident_memory();
    Ok(report)
}

/// What the threads of a run share.
struct Bench<'a> {
    plan: &'a BenchPlan,
    dir: &'a Path,
    interrupt: Interrupt,
    topic: Topic,
    queues: Vec<Queue>,
    workload: Workload,
    verifier: Verifier,
    clock: RunClock,
}

fn measure(plan: &BenchPlan, dir: &Path, interrupt: Interrupt) -> Result<BenchReport> {
    let (load, shape, config) = (&plan.load, plan.shape, plan.store);
    let spinner = progress::spinner("making the store");
    let compaction =
        if load.compactors == 0 { CompactionStart::Paused } else { CompactionStart::Running };
    let store = Store::options().compaction(compaction).config(move |_| config).open(dir)?;
    let topic = store.create_topic(TOPIC, plan.topic)?;
    let (queues, workload) = (topic.queues()?, Workload::new(shape, plan.shards(), load.batch));
    let verifier = Verifier::new(shape.keys, plan.topic.cleanup_policy);
    drop(spinner);

    let device_before = system::device_writes_after_sync(dir);
    let clock = RunClock::new(load.producers + load.consumers + load.lookups);
    let mut bench = Bench { plan, dir, interrupt, topic, queues, workload, verifier, clock };
    let LoadResult { appended, consumed, looked_up, unsent, timeline } = load::run(&bench)?;
    let append = bench.finish_load(&store, &appended, unsent)?;
    let device = system::device_writes(dir).zip(device_before);
    // A device with its statistics turned off reports no writes.
    let device_bytes = device.and_then(|(now, then)| now.checked_sub(then)).filter(|n| *n != 0);
    let disk_bytes = system::disk_use(dir);

    let mut compaction = if plan.compact { bench.compact()? } else { None };
    let check = bench.check_table()?;
    let rewritten = check.as_ref().map(|_| bench.check_queues(compaction.as_ref())).transpose()?;
    store.close()?;

    let size = shape.message_size();
    let live_bytes = check.as_ref().map_or(bench.verifier.distinct_keys(), |it| it.rows) * size;
    if let Some(done) = &mut compaction {
        done.space_amplification = ratio(done.disk_bytes, live_bytes);
    }
    Ok(BenchReport {
        dir: dir.display().to_string(),
        interrupted: check.is_none(),
        load: load.clone(),
        shape,
        queues: plan.topic.queues,
        settings: plan.topic.settings().into_iter().chain(config.settings()).collect(),
        append,
        consume: consumed.map(|all| WorkReport::new(&all, all.count * size)),
        lookup: looked_up.map(|all| WorkReport::new(&all, (all.count - all.absent) * size)),
        disk: DiskReport {
            appended_bytes: appended.count * size,
            device_bytes,
            write_amplification: device_bytes.and_then(|it| ratio(it, appended.count * size)),
            rewritten_bytes: rewritten,
            live_bytes,
            bytes: disk_bytes,
            peak_bytes: timeline.iter().map(|sample| sample.disk_bytes).fold(disk_bytes, u64::max),
            space_amplification: ratio(disk_bytes, live_bytes),
        },
        compaction,
        check,
        memory: MemoryReport::default(),
        timeline,
    })
}

impl Bench<'_> {
    /// Pauses the compactor, so that what is measured from here on is what the load left.
    fn finish_load(&self, store: &Store, sent: &WorkerStats, unsent: u64) -> Result<AppendReport> {
        let _spinner = progress::spinner("syncing");
        store.pause_compaction();
        let began = Instant::now();
        store.flush()?;
        let flush_seconds = began.elapsed().as_secs_f64();

        let ends = self.queues.iter().map(|queue| Ok(queue.offsets()?.end));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        let (acknowledged, stored) = (sent.count, ends.iter().sum::<u64>());
        if stored != acknowledged {
            return Err(verification_error(format!(
                "{acknowledged} messages were acknowledged, but the queues' ends add up to {stored}"
            )));
        }
        let bytes = acknowledged * self.plan.shape.message_size();
        let work = WorkReport { absent: None, ..WorkReport::new(sent, bytes) };
        let queues_written = ends.iter().filter(|end| **end != 0).count() as u64;
        Ok(AppendReport { work, unsent, queues_written, flush_seconds })
    }

    /// Times an explicit compaction. Returns `None` if it was interrupted.
    fn compact(&self) -> Result<Option<CompactReport>> {
        let began = Instant::now();
        let mut show = progress::follow(progress::percent("compacting"), &self.interrupt);
        let done = match self
            .topic
            .compact_with(move |it| show(progress::Progress { done: it.done, total: it.total }))
        {
            Err(error) if error.kind() == ErrorKind::Interrupted && self.interrupt.requested() => {
                return Ok(None);
            }
            compacted => compacted?,
        };
        Ok(Some(CompactReport {
            seconds: began.elapsed().as_secs_f64(),
            messages_removed: done.messages_removed,
            rewritten_bytes: done.bytes_written,
            disk_bytes: system::disk_use(self.dir),
            space_amplification: None,
        }))
    }

    /// Checks that the table has each key that was written, once. `None` if it was interrupted.
    fn check_table(&mut self) -> Result<Option<TableCheck>> {
        let bar = progress::count("checking", self.verifier.distinct_keys());
        let (began, mut scan, mut rows) = (Instant::now(), self.topic.snapshot()?.scan(), 0);
        while !self.interrupt.requested() {
            let Some(row) = scan.next().transpose()? else {
                self.verifier.check_row_count(rows)?;
                return Ok(Some(TableCheck { rows, seconds: began.elapsed().as_secs_f64() }));
            };
            let (key, _) = verifier::decode_message(&self.workload, row.as_ref())?;
            self.verifier.check_row(key, row.offset())?;
            rows += 1;
            if rows % PROGRESS_STEP_ROWS == 0 {
                bar.set_position(rows);
            }
        }
        Ok(None)
    }

    /// Checks the queues' health and counts, and gives the bytes that background compaction wrote.
    fn check_queues(&self, explicit: Option<&CompactReport>) -> Result<u64> {
        let _spinner = progress::spinner("counting");
        let (stats, config) = (self.topic.stats()?, &self.plan.topic);
        if let Some(error) = stats.iter().find_map(|queue| queue.trouble.clone()) {
            return Err(error.into());
        }
        let messages: u64 = stats.iter().map(|queue| queue.messages).sum();
        let keys = self.verifier.distinct_keys();
        let leaves_one_each =
            config.cleanup_policy == CleanupPolicy::Compact && config.min_compaction_lag.is_zero();
        if explicit.is_some() && leaves_one_each && messages != keys {
            return Err(verification_error(format!(
                "compaction left {messages} messages for {keys} keys"
            )));
        }
        let rewritten: u64 = stats.iter().map(|queue| queue.compacted.bytes_written).sum();
        Ok(rewritten.saturating_sub(explicit.map_or(0, |explicit| explicit.rewritten_bytes)))
    }
}
