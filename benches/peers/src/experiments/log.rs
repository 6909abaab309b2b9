//! Appending and reading.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{BATCH, Bench, uncompacted};
use crate::contenders::Who::{self, *};
use crate::contenders::{Contender, Durability, Setup, lastword as own};
use crate::machine::{self, timed};
use crate::results::Measure::{self, *};
use crate::workload::{Digest, Workload};

const LOGS: [Who; 4] = [Lastword, Commitlog, Bare, BareMapped];

pub fn batched(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.w(), BATCH, AppendBatched, &[Read, ReadCold])
}

pub fn single(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.w(), 1, AppendSingle, &[])
}

pub fn large(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.large(), BATCH, AppendLarge, &[ReadLarge])
}

fn append_and_read(
    bench: &mut Bench,
    workload: Workload,
    batch: usize,
    append: Measure,
    reads: &[Measure],
) -> Result<()> {
    let (count, right) = (workload.messages, workload.digest(0..workload.messages));
    for who in bench.among(&LOGS) {
        let dir = bench.fresh(workload.bytes())?;
        let log = who.open(dir.path(), Setup::buffered(workload))?;
        let (seconds, ()) = timed(|| workload.feed(0..count, batch, |rows| log.append(rows)))?;
        bench.results.add_rate(append, who, count, seconds);
        if who == Lastword {
            // Its compactor has removed some of the messages by now.
            log.scan()?.expect(workload.table().whole(), who.name())?;
        } else {
            log.read()?.expect_in_order(right, who.name())?;
        }
        if reads.is_empty() || who == BareMapped {
            continue;
        }
        if who == Lastword {
            drop((log, dir));
            let dir = bench.fresh(workload.bytes())?;
            uncompacted::load_to_read(dir.path(), &workload, 1)?;
            for &measure in reads {
                // It pays for mapping its files afresh.
                let log = own::Lastword::reopen(dir.path())?;
                let seconds = time_read(&log, who, dir.path(), measure, right)?;
                bench.results.add_rate(measure, who, count, seconds);
            }
        } else {
            for &measure in reads {
                let seconds = time_read(&*log, who, dir.path(), measure, right)?;
                bench.results.add_rate(measure, who, count, seconds);
            }
        }
    }
    Ok(())
}

/// The seconds to read a whole log once its writes are over.
fn time_read(
    log: &dyn Contender,
    who: Who,
    dir: &Path,
    measure: Measure,
    right: Digest,
) -> Result<f64> {
    machine::settle(dir)?;
    if measure == ReadCold { machine::chill(dir) } else { machine::cache(dir) }?;
    let (seconds, digest) = timed(|| log.read())?;
    digest.expect_in_order(right, who.name()).map(|()| seconds)
}

pub fn synced(bench: &mut Bench) -> Result<()> {
    let time = Duration::from_secs_f64(bench.scale.clamp(0.2, 1.0));
    for (measure, writers) in [(SyncedOne, 1), (SyncedSixteen, 16)] {
        for who in bench
            .among(&[Lastword, Fjall, Redb, Rocksdb, Bare])
            .into_iter()
            .filter(|who| *who != Bare || writers == 1)
        {
            // Every key is new, so that what is stored does not depend on the writers' order.
            let workload = Workload { keys: u64::MAX, ..bench.w() };
            let dir = bench.fresh(16 << 20)?;
            let contender = who.open(dir.path(), Setup::new(workload, Durability::Synced))?;
            let (seconds, count) = timed(|| write_for(&*contender, &workload, writers, time))?;
            let stored = if who == Bare { contender.read() } else { contender.scan() };
            stored?.expect(workload.digest(0..count), who.name())?;
            bench.results.add(measure, who, count as f64 / seconds / 1e3);
        }
    }
    Ok(())
}

/// Appends single messages from some threads for a while, and returns how many.
fn write_for(
    contender: &dyn Contender,
    workload: &Workload,
    writers: usize,
    time: Duration,
) -> Result<u64> {
    let (next, end) = (AtomicU64::new(0), Instant::now() + time);
    let write = || {
        while Instant::now() < end {
            contender.append(&[workload.row(next.fetch_add(1, Ordering::Relaxed))])?;
        }
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..writers).map(|_| scope.spawn(write)).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a writer panicked")?)
    })?;
    Ok(next.into_inner())
}
