//! `lastword bench`: a load generator that checks what it reads back.
//!
//! A run loads a store of its own, measures how that stands, compacts it if asked to, checks its
//! table against what was acknowledged, and deletes it.

mod audit;
mod consumer;
mod gauge;
mod load;
mod look_up;
mod pace;
mod plan;
mod producer;
mod report;
mod show;
mod workload;

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use lastword::{CleanupPolicy, CompactionStart, ErrorKind, Queue, Store, Topic};

pub use plan::{Load, Plan, Shape, parse_duration};

use crate::output::progress;
use crate::process::failure::Result;
use crate::process::interrupt::Interrupt;
use audit::Audit;
use load::{Outcome, Run};
use report::{Appends, Check, Disk, Memory, Report, Work, ratio};
use workload::Workload;

const TOPIC: &str = "bench";
/// How many rows are checked between two moves of the progress bar.
const ROWS_AT_ONCE: u64 = 4096;

/// Runs `plan` on a new store in the empty directory `dir`.
pub fn run(plan: &Plan, dir: &Path, interrupt: Interrupt) -> Result<Report> {
    let (mut report, peak) =
        gauge::with_peak_memory(|| Bench::open(plan, dir, interrupt)?.measure())?;
    let sampled = report.timeline.iter().filter_map(|sample| sample.anonymous_bytes).max();
    report.memory = Memory {
        peak_anonymous_bytes: peak.max(sampled),
        peak_resident_bytes: gauge::peak_resident_memory(),
    };
    Ok(report)
}

struct Bench<'a> {
    plan: &'a Plan,
    dir: &'a Path,
    interrupt: Interrupt,
    store: Store,
    topic: Topic,
    queues: Vec<Queue>,
    workload: Workload,
    audit: Audit,
}

/// How the store stood once the load had ended and was synced.
struct Settled {
    flush: Duration,
    disk_bytes: u64,
    device_bytes: Option<u64>,
    queues_written: u64,
}

impl<'a> Bench<'a> {
    fn open(plan: &'a Plan, dir: &'a Path, interrupt: Interrupt) -> Result<Self> {
        let _spinner = progress::spinner("making the store");
        let compaction = if plan.load.compactors == 0 {
            CompactionStart::Paused
        } else {
            CompactionStart::Running
        };
        let config = plan.store;
        let store = Store::options().compaction(compaction).config(move |_| config).open(dir)?;
        let topic = store.create_topic(TOPIC, plan.topic)?;
        let workload = Workload::new(plan.shape, plan.lanes(), plan.load.batch);
        let audit = Audit::new(plan.shape.keys, plan.topic.cleanup_policy);
        Ok(Self { plan, dir, interrupt, queues: topic.queues()?, store, topic, workload, audit })
    }

    fn measure(mut self) -> Result<Report> {
        let device_before = gauge::device_writes_after_sync(self.dir);
        let outcome = Run::new(&self).drive(self.plan.sample_interval)?;
        let settled = self.settle(outcome.appended.count, device_before)?;
        let compaction = if self.plan.compact { self.compact()? } else { None };
        let check = self.check_table()?;
        let rewritten =
            check.as_ref().map(|_| self.check_queues(compaction.as_ref())).transpose()?;
        self.store.close()?;
        Ok(self.report(outcome, &settled, compaction, check.zip(rewritten)))
    }

    /// Pauses the compactor, so that what is measured from here on is what the load left.
    fn settle(&self, acknowledged: u64, device_before: Option<u64>) -> Result<Settled> {
        let _spinner = progress::spinner("syncing");
        self.store.pause_compaction();
        let began = Instant::now();
        self.store.flush()?;
        let flush = began.elapsed();

        let ends = self.queues.iter().map(|queue| Ok(queue.offsets()?.end));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        let stored: u64 = ends.iter().sum();
        if stored != acknowledged {
            return Err(audit::wrong(format_args!(
                "{acknowledged} messages were acknowledged, but the queues' ends add up to {stored}"
            )));
        }
        let device = gauge::device_writes(self.dir).zip(device_before);
        Ok(Settled {
            flush,
            disk_bytes: gauge::disk_use(self.dir),
            // A device whose statistics are turned off counts none.
            device_bytes: device.and_then(|(now, then)| now.checked_sub(then)).filter(|n| *n != 0),
            queues_written: ends.iter().filter(|end| **end != 0).count() as u64,
        })
    }

    /// `None` if it was interrupted.
    fn compact(&self) -> Result<Option<report::Compaction>> {
        let (bar, began) = (progress::share("compacting"), Instant::now());
        let compacted = self.topic.compact_with(|progress| {
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            if self.interrupt.requested() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let done = match compacted {
            Err(error) if error.kind() == ErrorKind::Interrupted && self.interrupt.requested() => {
                return Ok(None);
            }
            compacted => compacted?,
        };
        Ok(Some(report::Compaction {
            seconds: began.elapsed().as_secs_f64(),
            messages_removed: done.messages_removed,
            rewritten_bytes: done.bytes_written,
            disk_bytes: gauge::disk_use(self.dir),
            space_amplification: None,
        }))
    }

    /// Checks that the table has each key that was written, once. `None` if it was interrupted.
    fn check_table(&mut self) -> Result<Option<Check>> {
        let (bar, began) =
            (progress::count("checking", self.audit.distinct_keys()), Instant::now());
        let (mut scan, mut rows) = (self.topic.snapshot()?.scan(), 0);
        while !self.interrupt.requested() {
            let Some(row) = scan.next().transpose()? else {
                self.audit.check_rows(rows)?;
                return Ok(Some(Check { rows, seconds: began.elapsed().as_secs_f64() }));
            };
            let (key, _) = audit::recognize(&self.workload, row.as_ref())?;
            self.audit.strike_row(key, row.offset())?;
            rows += 1;
            if rows % ROWS_AT_ONCE == 0 {
                bar.set_position(rows);
            }
        }
        Ok(None)
    }

    /// Checks the queues' health and counts, and gives the bytes that background compaction wrote.
    fn check_queues(&self, explicit: Option<&report::Compaction>) -> Result<u64> {
        let _spinner = progress::spinner("counting");
        let (stats, config) = (self.topic.stats()?, &self.plan.topic);
        if let Some(trouble) = stats.iter().find_map(|queue| queue.trouble.clone()) {
            return Err(trouble.into());
        }
        let messages: u64 = stats.iter().map(|queue| queue.messages).sum();
        let keys = self.audit.distinct_keys();
        let leaves_one_each =
            config.cleanup_policy == CleanupPolicy::Compact && config.min_compaction_lag.is_zero();
        if explicit.is_some() && leaves_one_each && messages != keys {
            return Err(audit::wrong(format_args!(
                "compaction left {messages} messages for {keys} keys"
            )));
        }
        let rewritten: u64 = stats.iter().map(|queue| queue.compacted.bytes_written).sum();
        Ok(rewritten.saturating_sub(explicit.map_or(0, |explicit| explicit.rewritten_bytes)))
    }

    fn report(
        &self,
        outcome: Outcome,
        settled: &Settled,
        compaction: Option<report::Compaction>,
        checked: Option<(Check, u64)>,
    ) -> Report {
        let Plan { load, shape, topic, store, .. } = self.plan;
        let (size, (check, rewritten_bytes)) = (shape.message_size(), checked.unzip());
        let appended_bytes = outcome.appended.count * size;
        let live_bytes = check.as_ref().map_or(self.audit.distinct_keys(), |it| it.rows) * size;
        let sampled = outcome.samples.iter().map(|sample| sample.disk_bytes);
        Report {
            dir: self.dir.display().to_string(),
            interrupted: check.is_none(),
            load: load.clone(),
            shape: *shape,
            queues: topic.queues,
            settings: topic.settings().into_iter().chain(store.settings()).collect(),
            append: Appends {
                work: Work { absent: None, ..Work::new(&outcome.appended, appended_bytes) },
                unsent: outcome.unsent,
                queues_written: settled.queues_written,
                flush_seconds: settled.flush.as_secs_f64(),
            },
            consume: outcome.consumed.map(|all| Work::new(&all, all.count * size)),
            lookup: outcome.looked_up.map(|all| Work::new(&all, (all.count - all.absent) * size)),
            disk: Disk {
                appended_bytes,
                device_bytes: settled.device_bytes,
                write_amplification: settled.device_bytes.and_then(|it| ratio(it, appended_bytes)),
                rewritten_bytes,
                live_bytes,
                bytes: settled.disk_bytes,
                peak_bytes: sampled.fold(settled.disk_bytes, u64::max),
                space_amplification: ratio(settled.disk_bytes, live_bytes),
            },
            compaction: compaction.map(|done| report::Compaction {
                space_amplification: ratio(done.disk_bytes, live_bytes),
                ..done
            }),
            check,
            memory: Memory::default(),
            timeline: outcome.samples,
        }
    }
}
