//! The log as a table, beside stores that are nothing else.

use anyhow::Result;

use super::{Bench, draw, load, time_gets, uncompacted};
use crate::contenders::{Contender, Setup, Who, lastword::Lastword};
use crate::machine::timed;
use crate::results::Measure::{self, *};
use crate::workload::Table;

pub fn run(bench: &mut Bench) -> Result<()> {
    let (workload, table) = (bench.w(), bench.w().table());
    for who in bench.among(&[Who::Lastword, Who::Fjall, Who::Redb, Who::Rocksdb]) {
        if who == Who::Lastword {
            // A load of its own, so that "Load, compact and get" gives its compactor no free time.
            let dir = bench.fresh(workload.bytes())?;
            let log = Lastword::create(dir.path(), Setup::buffered(workload))?;
            load(&log, &workload)?;
            look(bench, who, &log, &table, GetBefore, Some(ScanBefore))?;
        }
        let dir = bench.fresh(workload.bytes())?;
        let mut contender = who.open(dir.path(), Setup::buffered(workload))?;
        let (loading, ()) = timed(|| load(&*contender, &workload))?;
        if who != Who::Lastword {
            // What a peer does in the background meanwhile is not counted against it.
            look(bench, who, &*contender, &table, GetBefore, Some(ScanBefore))?;
            bench.results.add_rate(AppendBatched, who, workload.messages, loading);
        }
        let (compacting, answer) = timed(|| {
            contender.compact().and_then(|()| contender.get(&mut [workload.key(0)].into_iter()))
        })?;
        answer.expect(table.digest(0..1), who.name())?;
        bench.results.add(LoadAndCompact, who, loading + compacting);
        look(bench, who, &*contender, &table, GetAfter, Some(ScanAfter))?;
    }
    Ok(())
}

/// Gets and scans, each measured the second time that it is done.
fn look(
    bench: &mut Bench,
    who: Who,
    contender: &dyn Contender,
    table: &Table,
    get: Measure,
    scan: Option<Measure>,
) -> Result<()> {
    let workload = bench.w();
    let (seconds, digest) = time_gets(contender, &workload, workload.keys, 0)?;
    digest.expect(table.digest(draw(&workload, workload.keys, 0)), who.name())?;
    bench.results.add_rate(get, who, workload.keys, seconds);
    if let Some(scan) = scan {
        contender.scan()?;
        let (seconds, digest) = timed(|| contender.scan())?;
        digest.expect(table.whole(), who.name())?;
        bench.results.add_rate(scan, who, digest.count, seconds);
    }
    Ok(())
}

/// W over 64 queues, so that a batch of 100 puts one or two messages in each.
pub fn wide(bench: &mut Bench) -> Result<()> {
    let (workload, who) = (bench.w(), Who::Lastword);
    let dir = bench.fresh(workload.bytes())?;
    let log = Lastword::create(dir.path(), Setup { queues: 64, ..Setup::buffered(workload) })?;
    let (seconds, ()) = timed(|| load(&log, &workload))?;
    bench.results.add_rate(AppendWide, who, workload.messages, seconds);
    log.scan()?.expect(workload.table().whole(), who.name())?;
    drop((log, dir));

    let dir = bench.fresh(workload.bytes())?;
    uncompacted::load_to_read(dir.path(), &workload, 64)?;
    let mut log = Lastword::reopen(dir.path())?;
    let (seconds, digest) = timed(|| log.read())?;
    digest.expect(workload.digest(0..workload.messages), who.name())?;
    bench.results.add_rate(ReadWide, who, workload.messages, seconds);
    bench.results.add(CompactWide, who, uncompacted::time_compaction(&mut log, &workload)?);
    look(bench, who, &log, &workload.table(), GetWide, None)
}
