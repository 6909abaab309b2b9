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
use std::time::{Duration, Instant};

use lastword::{CleanupPolicy, CompactionStart, ErrorKind, Queue, Store, Topic};

pub use plan::{BenchPlan, LoadOptions, MessageShape, parse_duration};

use crate::output::progress;
use crate::process::failure::Result;
use crate::process::interrupt::Interrupt;
use load::LoadRun;
use report::{
    AppendReport, BenchReport, CompactReport, DiskReport, MemoryReport, TableCheck, WorkReport,
    ratio,
};
use verifier::Verifier;
use workload::Workload;

const TOPIC: &str = "bench";
const PROGRESS_STEP_ROWS: u64 = 4096;

/// Runs `plan` on a new store in the empty directory `dir`.
pub fn run(plan: &BenchPlan, dir: &Path, interrupt: Interrupt) -> Result<BenchReport> {
    let (mut report, peak) =
        system::with_peak_memory(|| Bench::open(plan, dir, interrupt)?.measure())?;
    let sampled = report.timeline.iter().filter_map(|sample| sample.anonymous_bytes).max();
    report.memory = MemoryReport {
        peak_anonymous_bytes: peak.max(sampled),
        peak_resident_bytes: system::peak_resident_memory(),
    };
    Ok(report)
}

struct Bench<'a> {
    plan: &'a BenchPlan,
    dir: &'a Path,
    interrupt: Interrupt,
    store: Store,
    topic: Topic,
    queues: Vec<Queue>,
    workload: Workload,
    verifier: Verifier,
}

/// The state of the store after the load has ended and been synced.
struct AfterLoad {
    flush: Duration,
    disk_bytes: u64,
    device_bytes: Option<u64>,
    queues_written: u64,
}

impl<'a> Bench<'a> {
    fn open(plan: &'a BenchPlan, dir: &'a Path, interrupt: Interrupt) -> Result<Self> {
        let _spinner = progress::spinner("making the store");
        let compaction = if plan.load.compactors == 0 {
            CompactionStart::Paused
        } else {
            CompactionStart::Running
        };
        let config = plan.store;
        let store = Store::options().compaction(compaction).config(move |_| config).open(dir)?;
        let topic = store.create_topic(TOPIC, plan.topic)?;
        let workload = Workload::new(plan.shape, plan.shards(), plan.load.batch);
        let verifier = Verifier::new(plan.shape.keys, plan.topic.cleanup_policy);
        Ok(Self { plan, dir, interrupt, queues: topic.queues()?, store, topic, workload, verifier })
    }

    fn measure(mut self) -> Result<BenchReport> {
        let device_before = system::device_writes_after_sync(self.dir);
        let outcome = LoadRun::new(&self).run(self.plan.sample_interval)?;
        let after_load = self.finish_load(outcome.appended.count, device_before)?;
        let compaction = if self.plan.compact { self.compact()? } else { None };
        let check = self.check_table()?;
        let rewritten_bytes =
            check.as_ref().map(|_| self.check_queues(compaction.as_ref())).transpose()?;
        self.store.close()?;

        let BenchPlan { load, shape, topic, store, .. } = self.plan;
        let size = shape.message_size();
        let AfterLoad { flush, disk_bytes, device_bytes, queues_written } = after_load;
        let appended_bytes = outcome.appended.count * size;
        let live_bytes = check.as_ref().map_or(self.verifier.distinct_keys(), |it| it.rows) * size;
        let sampled = outcome.samples.iter().map(|sample| sample.disk_bytes);
        Ok(BenchReport {
            dir: self.dir.display().to_string(),
            interrupted: check.is_none(),
            load: load.clone(),
            shape: *shape,
            queues: topic.queues,
            settings: topic.settings().into_iter().chain(store.settings()).collect(),
            append: AppendReport {
                work: WorkReport {
                    absent: None,
                    ..WorkReport::new(&outcome.appended, appended_bytes)
                },
                unsent: outcome.unsent,
                queues_written,
                flush_seconds: flush.as_secs_f64(),
            },
            consume: outcome.consumed.map(|all| WorkReport::new(&all, all.count * size)),
            lookup: outcome
                .looked_up
                .map(|all| WorkReport::new(&all, (all.count - all.absent) * size)),
            disk: DiskReport {
                appended_bytes,
                device_bytes,
                write_amplification: device_bytes.and_then(|it| ratio(it, appended_bytes)),
                rewritten_bytes,
                live_bytes,
                bytes: disk_bytes,
                peak_bytes: sampled.fold(disk_bytes, u64::max),
                space_amplification: ratio(disk_bytes, live_bytes),
            },
            compaction: compaction.map(|done| CompactReport {
                space_amplification: ratio(done.disk_bytes, live_bytes),
                ..done
            }),
            check,
            memory: MemoryReport::default(),
            timeline: outcome.samples,
        })
    }

    /// Pauses the compactor, so that what is measured from here on is what the load left.
    fn finish_load(&self, acknowledged: u64, device_before: Option<u64>) -> Result<AfterLoad> {
        let _spinner = progress::spinner("syncing");
        self.store.pause_compaction();
        let began = Instant::now();
        self.store.flush()?;
        let flush = began.elapsed();

        let ends = self.queues.iter().map(|queue| Ok(queue.offsets()?.end));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        let stored: u64 = ends.iter().sum();
        if stored != acknowledged {
            return Err(verifier::wrong_answer(format_args!(
                "{acknowledged} messages were acknowledged, but the queues' ends add up to {stored}"
            )));
        }
        let device = system::device_writes(self.dir).zip(device_before);
        Ok(AfterLoad {
            flush,
            disk_bytes: system::disk_use(self.dir),
            // A device with its statistics turned off reports no writes.
            device_bytes: device.and_then(|(now, then)| now.checked_sub(then)).filter(|n| *n != 0),
            queues_written: ends.iter().filter(|end| **end != 0).count() as u64,
        })
    }

    /// Times an explicit compaction. Returns `None` if it was interrupted.
    fn compact(&self) -> Result<Option<CompactReport>> {
        let began = Instant::now();
        let done = match self.topic.compact_with(progress::compaction(&self.interrupt)) {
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
        let (bar, began) =
            (progress::count("checking", self.verifier.distinct_keys()), Instant::now());
        let (mut scan, mut rows) = (self.topic.snapshot()?.scan(), 0);
        while !self.interrupt.requested() {
            let Some(row) = scan.next().transpose()? else {
                self.verifier.check_row_count(rows)?;
                return Ok(Some(TableCheck { rows, seconds: began.elapsed().as_secs_f64() }));
            };
            let (key, _) = verifier::recognize(&self.workload, row.as_ref())?;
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
        if let Some(trouble) = stats.iter().find_map(|queue| queue.trouble.clone()) {
            return Err(trouble.into());
        }
        let messages: u64 = stats.iter().map(|queue| queue.messages).sum();
        let keys = self.verifier.distinct_keys();
        let leaves_one_each =
            config.cleanup_policy == CleanupPolicy::Compact && config.min_compaction_lag.is_zero();
        if explicit.is_some() && leaves_one_each && messages != keys {
            return Err(verifier::wrong_answer(format_args!(
                "compaction left {messages} messages for {keys} keys"
            )));
        }
        let rewritten: u64 = stats.iter().map(|queue| queue.compacted.bytes_written).sum();
        Ok(rewritten.saturating_sub(explicit.map_or(0, |explicit| explicit.rewritten_bytes)))
    }
}
