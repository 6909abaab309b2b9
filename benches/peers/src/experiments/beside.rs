//! Gets at a fixed rate, beside a buffered writer of distinct keys that goes as fast as it can.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use super::step::{Step, figure};
use super::{Bench, limit};
use crate::contenders::{Contender, Setup, Who};
use crate::machine::{self, MIB, peak_memory, timed};
use crate::results::Measure::*;
use crate::workload::{Digest, Key, Row, Workload, mix, orders};

const KEYS: f64 = 12e6;
const INTERVAL: Duration = Duration::from_millis(1);

/// A get counts as answered if it is by so long after the writer's end.
const GRACE: Duration = Duration::from_millis(100);

fn workload(scale: f64) -> Workload {
    Workload::e(scale).filled((KEYS * scale) as u64, 0)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    for who in bench.among(&[Who::Lastword, Who::Fjall]) {
        let dir = bench.fresh(workload(bench.scale).bytes())?;
        let step = if who == Who::Lastword { Step::BesideLastword } else { Step::BesideFjall };
        let figures = step.spawn(dir.path(), bench.scale)?;
        for (measure, name) in [
            (BesideAnswered, "answered"),
            (BesideP99, "p99"),
            (BesideQuiet, "quiet"),
            (BesideMemory, "memory"),
            (BesideWriter, "writer"),
        ] {
            bench.results.add(measure, who, figure(&figures, name)?);
        }
    }
    Ok(())
}

/// The memory includes that of the background work which the writer leaves behind.
pub fn write_and_get(who: Who, dir: &Path, scale: f64) -> Result<Value> {
    let workload = workload(scale);
    let rows = workload.rows();
    let (memory, (store, seconds, written, busy, quiet)) = peak_memory(|| {
        let store = who.open(dir, Setup::buffered(workload))?;
        let reader = Reader { who, store: &*store, rows: &rows, written: AtomicUsize::new(0) };
        let (busy, (seconds, written)) = reader.during(|| {
            timed(|| {
                limit::feed(&rows, limit::scaled(60.0, scale), |batch| {
                    store.append(batch)?;
                    reader.written.fetch_add(batch.len(), Ordering::Release);
                    Ok(())
                })
            })
        })?;
        // What the writer left to do must not pass for the quiet figure.
        let mut quiet = f64::MAX;
        for _ in 0..3 {
            machine::wait_until_idle(limit::scaled(10.0, scale));
            let (gets, ()) = reader.during(|| {
                std::thread::sleep(Duration::from_secs_f64(scale.clamp(0.2, 1.0)));
                Ok(())
            })?;
            quiet = quiet.min(gets.p99());
        }
        Ok((store, seconds, written, busy, quiet))
    })?;
    store.scan()?.expect(Digest::of(&rows[..written]), who.name())?;
    Ok(json!({
        "due": busy.latencies.len(),
        "answered": 100.0 * busy.answered as f64 / busy.latencies.len() as f64,
        "p99": busy.p99(),
        "quiet": quiet,
        "memory": memory as f64 / MIB,
        "writer": written as f64 / seconds / 1e6,
    }))
}

struct Reader<'a> {
    who: Who,
    store: &'a dyn Contender,
    rows: &'a [Row],
    /// How many of the rows have been acknowledged.
    written: AtomicUsize,
}

struct Gets {
    answered: u64,
    /// In nanoseconds, for every get that was due. One that was never made has the time it had waited.
    latencies: Histogram<u64>,
}

impl Gets {
    /// In microseconds.
    fn p99(&self) -> f64 {
        self.latencies.value_at_quantile(0.99) as f64 / 1e3
    }
}

impl Reader<'_> {
    fn during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Gets, T)> {
        let end = OnceLock::new();
        std::thread::scope(|scope| {
            let (start, end) = (Instant::now(), &end);
            let reader = scope.spawn(move || self.get_between(start, end));
            let done = work();
            end.get_or_init(Instant::now);
            Ok((reader.join().ok().context("the reader panicked")??, done?))
        })
    }

    /// Each get is of a key drawn from all that are written, and is timed from when it was due, so
    /// a stall counts against all that it delays.
    fn get_between(&self, start: Instant, end: &OnceLock<Instant>) -> Result<Gets> {
        let mut gets = Gets { answered: 0, latencies: Histogram::new(3)? };
        let is_late = || end.get().is_some_and(|end| end.elapsed() > GRACE);
        for number in 0.. {
            let due = start + INTERVAL * number;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if end.get().is_some_and(|end| due > *end) {
                break;
            }
            if !is_late() {
                self.get(number.into())?;
                gets.answered += u64::from(!is_late());
            }
            gets.latencies.record(due.elapsed().as_nanos() as u64)?;
        }
        Ok(gets)
    }

    fn get(&self, number: u64) -> Result<()> {
        let written = self.written.load(Ordering::Acquire);
        let Some(index) = (mix(!number) as usize).checked_rem(written) else {
            // No key is written yet, so it asks for one that never will be.
            let none = self.store.get(&mut [Key::new([0; orders::KEY_LEN])].into_iter())?;
            return none.expect(Digest::default(), self.who.name());
        };
        let row = &self.rows[index];
        self.store.get(&mut [row.key].into_iter())?.expect(Digest::of([row]), self.who.name())
    }
}
