//! Appending and reading.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lastword::CompactionStart;

use super::{BATCH, Bench};
use crate::contenders::Who::{self, *};
use crate::contenders::{Contender, Durability, lastword as own};
use crate::machine::{self, timed};
use crate::results::Measure::{self, *};
use crate::workload::Workload;

const LOGS: [Who; 4] = [Lastword, Commitlog, Bare, BareMapped];

pub fn batched(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.w(), BATCH, AppendBatched, Some(Read))
}

pub fn single(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.w(), 1, AppendSingle, None)
}

pub fn large(bench: &mut Bench) -> Result<()> {
    append_and_read(bench, bench.large(), BATCH, AppendLarge, Some(ReadLarge))
}

/// lastword's compactor is paused, so that every message is there to be read back. Its syncs and
/// its key index go on in the background.
fn append_and_read(
    bench: &mut Bench,
    workload: Workload,
    batch: usize,
    append: Measure,
    read: Option<Measure>,
) -> Result<()> {
    let (count, right) = (workload.messages, workload.digest(0..workload.messages));
    for who in bench.among(&LOGS) {
        let dir = bench.fresh(workload.bytes())?;
        let mut log: Box<dyn Contender> = match who {
            Lastword => Box::new(own::Lastword::create(
                dir.path(),
                Durability::Buffered,
                1,
                CompactionStart::Paused,
            )?),
            _ => who.open(dir.path(), Durability::Buffered, workload.bytes())?,
        };
        let (seconds, ()) = timed(|| workload.feed(0..count, batch, |rows| log.append(rows)))?;
        bench.results.add_rate(append, who, count, seconds);
        log.read()?.expect_in_order(right, who.name())?;
        let Some(read) = read.filter(|_| who != BareMapped) else { continue };
        for measure in [read, ReadCold].into_iter().take(if read == Read { 2 } else { 1 }) {
            // Every contender's writes are over, and lastword pays for mapping its files afresh.
            machine::settle(dir.path())?;
            if who == Lastword {
                drop(log);
                log = Box::new(own::Lastword::reopen(dir.path())?);
            }
            if measure == ReadCold {
                machine::chill(dir.path())?;
            } else {
                machine::cache(dir.path())?;
            }
            let (seconds, digest) = timed(|| log.read())?;
            digest.expect_in_order(right, who.name())?;
            bench.results.add_rate(measure, who, count, seconds);
        }
    }
    Ok(())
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
            let contender = who.open(dir.path(), Durability::Synced, 0)?;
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
