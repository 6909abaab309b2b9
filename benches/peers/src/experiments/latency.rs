//! The latency of appends to a queue that is being compacted.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;

use super::{Bench, uncompacted};
use crate::contenders::{Contender, Durability, Who, lastword::Lastword};
use crate::results::Measure::*;
use crate::workload::Workload;

/// So much is loaded that its compaction lasts long enough for a 99th percentile.
const TIMES_W: u64 = 4;

pub fn run(bench: &mut Bench) -> Result<()> {
    let modes = [
        (Durability::Synced, 1_000, SyncedQuiet, SyncedCompacting),
        (Durability::Buffered, 100_000, BufferedQuiet, BufferedCompacting),
    ];
    for (durability, rate, quiet, compacting) in modes {
        let mut workload = Workload { messages: bench.w().messages * TIMES_W, ..bench.w() };
        let dir = bench.fresh(workload.bytes())?;
        let log = uncompacted::load_to_compact(dir.path(), &workload)?;
        log.set_durability(durability)?;
        let pause = Duration::from_secs_f64(bench.scale.clamp(0.2, 1.5));
        // What the load left the device to do must not pass for the quiet figure.
        let mut before = f64::MAX;
        for _ in 0..3 {
            let rest = || {
                std::thread::sleep(pause);
                Ok(())
            };
            before = before.min(p99_during(&log, &mut workload, rate, rest)?);
        }
        let during =
            p99_during(&log, &mut workload, rate, || Ok(log.topic.compact().map(drop)?))?;
        log.scan()?.expect(workload.table().whole(), "lastword")?;
        bench.results.add(quiet, Who::Lastword, before);
        bench.results.add(compacting, Who::Lastword, during);
    }
    Ok(())
}

/// Appends at a fixed rate while `work` runs, and returns the 99th percentile in microseconds.
/// Each append is timed from when it was due, so a stall counts against all that it delays.
fn p99_during(
    log: &Lastword,
    workload: &mut Workload,
    rate: u32,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<f64> {
    let (done, mut latencies) = (AtomicBool::new(false), Histogram::<u64>::new(3)?);
    log.append(&[workload.row(workload.messages)])?;
    workload.messages += 1;
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let result = work();
            done.store(true, Ordering::Relaxed);
            result
        });
        let mut due = Instant::now();
        while !done.load(Ordering::Relaxed) || latencies.is_empty() {
            due += Duration::from_secs(1) / rate;
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            log.append(&[workload.row(workload.messages)])?;
            latencies.record(due.elapsed().as_nanos() as u64)?;
            workload.messages += 1;
        }
        worker.join().ok().context("the compaction panicked")?
    })?;
    Ok(latencies.value_at_quantile(0.99) as f64 / 1e3)
}
