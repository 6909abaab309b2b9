//! Compaction: of a whole log, and in the background under hot keys.

use std::time::Duration;

use anyhow::Result;
use lastword::CompactionState;

use super::{BATCH, Bench, load, uncompacted};
use crate::contenders::{Contender, Durability, Setup, Who, bare, lastword::Lastword};
use crate::machine::{self, timed};
use crate::results::Measure::{self, *};
use crate::workload::Workload;

pub fn whole(bench: &mut Bench) -> Result<()> {
    compact(bench, bench.w(), Compact)
}

pub fn large(bench: &mut Bench) -> Result<()> {
    compact(bench, bench.large(), CompactLarge)
}

/// Both start from synced files that are cached and not mapped.
fn compact(bench: &mut Bench, workload: Workload, measure: Measure) -> Result<()> {
    let right = workload.table().whole();
    for who in bench.among(&[Who::Lastword, Who::Bare]) {
        let dir = bench.fresh(workload.bytes())?;
        let mut log: Box<dyn Contender> = if who == Who::Lastword {
            Box::new(uncompacted::load_to_compact(dir.path(), &workload)?)
        } else {
            let log = bare::Write::open(dir.path(), Durability::Buffered)?;
            load(&log, &workload).and_then(|()| log.sync())?;
            Box::new(log)
        };
        machine::warm(dir.path(), workload.bytes() / 8)?;
        let (seconds, ()) = timed(|| log.compact())?;
        log.read()?.expect(right, who.name())?;
        bench.results.add(measure, who, seconds);
        if (who, measure) == (Who::Lastword, Compact) {
            bench.results.add(
                Disk,
                who,
                machine::disk_use(dir.path())? as f64 / (right.count * workload.row_len()) as f64,
            );
        }
    }
    Ok(())
}

/// Waits until the background compactor has nothing left that is due.
pub fn settle(log: &Lastword) -> Result<()> {
    let busy = |state| matches!(state, CompactionState::Due | CompactionState::Running);
    while log.topic.stats()?.iter().any(|queue| busy(queue.compaction)) {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// What is written is all that passes through `write`: segments, indexes and manifests.
pub fn hot(bench: &mut Bench) -> Result<()> {
    let workload = bench.w();
    let updates = Workload { keys: workload.keys / 100, ..workload };
    let dir = bench.fresh(workload.bytes())?;
    let mut log = Lastword::create(dir.path(), Setup::buffered(workload))?;
    load(&log, &workload).and_then(|()| log.compact())?;
    let before = machine::bytes_written()?;
    updates.feed(0..updates.messages, BATCH, |rows| log.append(rows))?;
    log.store.flush()?;
    settle(&log)?;
    let mut ids = 0..workload.keys;
    let (hot, cold) = (updates.table(), workload.table());
    log.get(&mut ids.by_ref().take(updates.keys as usize).map(|id| workload.key(id)))?
        .expect(hot.whole(), "lastword")?;
    log.get(&mut ids.clone().map(|id| workload.key(id)))?.expect(cold.digest(ids), "lastword")?;
    let segment = log.topic.config().segment_bytes;
    log.store.close()?;
    let (written, live) =
        (machine::bytes_written()? - before, cold.whole().count * workload.row_len());
    bench.results.add(HotWritten, Who::Lastword, written as f64 / updates.bytes() as f64);
    bench.results.add(
        HotDisk,
        Who::Lastword,
        machine::disk_use(dir.path())?.saturating_sub(segment) as f64 / live as f64,
    );
    Ok(())
}
