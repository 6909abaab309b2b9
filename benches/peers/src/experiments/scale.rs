//! 10W against W.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::step::{Step, figure};
use super::{Bench, draw, load, time_gets, uncompacted};
use crate::contenders::{Contender, Setup, Who, lastword::Lastword};
use crate::machine::{self, MIB, peak_memory, timed};
use crate::results::Measure::*;
use crate::workload::Workload;

/// What each step printed.
struct Steps {
    load: Value,
    killed: Value,
    clean: Value,
    whole: Value,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (small, large) = (steps(bench, bench.scale)?, steps(bench, bench.scale * 10.0)?);
    let mut add = |measure, value| bench.results.add(measure, Who::Lastword, value);
    for (measure, step) in [(OpenKilled, &large.killed), (OpenClean, &large.clean)] {
        // A full read is of what the compactor had left in the store that was opened.
        let full_read = figure(&large.whole, "read")? * figure(step, "messages")?;
        add(measure, 100.0 * figure(step, "open")? / full_read);
    }
    add(ScaleAppend, figure(&large.load, "append")? / figure(&small.load, "append")?);
    for (measure, name) in
        [(ScaleRead, "read"), (ScaleCompact, "compact"), (ScaleHit, "hit"), (ScaleMiss, "miss")]
    {
        add(measure, figure(&large.whole, name)? / figure(&small.whole, name)?);
    }
    let memory = |step| anyhow::Ok(figure(step, "memory")? / MIB);
    add(MemoryOfGet, memory(&large.clean)?);
    let mut all = [&large.load, &large.killed, &large.clean, &large.whole].into_iter();
    add(Memory, all.try_fold(0.0, |most, step| anyhow::Ok(memory(step)?.max(most)))?);
    Ok(())
}

fn steps(bench: &Bench, scale: f64) -> Result<Steps> {
    let workload = Workload::w(scale);
    let dir = bench.fresh(workload.bytes())?;
    let run = |step: Step| step.spawn(dir.path(), scale);
    let (load, killed, clean) = (run(Step::Load)?, run(Step::Open)?, run(Step::Open)?);
    drop(dir);

    let dir = bench.fresh(workload.bytes())?;
    uncompacted::load_to_read(dir.path(), &workload, 1)?;
    Ok(Steps { load, killed, clean, whole: Step::Whole.spawn(dir.path(), scale)? })
}

/// Loads the workload, and gives the seconds for each message.
pub fn load_and_abandon(dir: &Path, scale: f64) -> Result<Value> {
    let workload = Workload::w(scale);
    let log = Lastword::create(dir, Setup::buffered(workload))?;
    let (memory, (seconds, ())) = peak_memory(|| timed(|| load(&log, &workload)))?;
    // It is never closed, so the end of the process leaves the store as a kill does.
    std::mem::forget(log);
    Ok(json!({"append": seconds / workload.messages as f64, "memory": memory}))
}

/// Opens the store, gets one key, and closes.
pub fn open_and_get(dir: &Path, scale: f64) -> Result<Value> {
    let workload = Workload::w(scale);
    let table = workload.table();
    let id = table.median_key();
    let (memory, (seconds, (answer, log))) = peak_memory(|| {
        timed(|| {
            let log = Lastword::reopen(dir)?;
            Ok((log.get(&mut [workload.key(id)].into_iter())?, log))
        })
    })?;
    let messages = log.messages()?;
    log.store.flush().and_then(|()| log.store.close())?;
    answer.expect(table.digest(id..id + 1), "lastword")?;
    Ok(json!({"open": seconds, "messages": messages, "memory": memory}))
}

/// Reads, compacts and gets, and gives the seconds for each message or get.
pub fn use_whole(dir: &Path, scale: f64) -> Result<Value> {
    let workload = Workload::w(scale);
    let each = |seconds: f64| seconds / workload.messages as f64;
    let (all, gets) = (workload.digest(0..workload.messages), workload.keys.min(2_000_000));
    let hits = workload.table().digest(draw(&workload, gets, 0));
    let (memory, mut figures) = peak_memory(|| {
        let mut log = Lastword::reopen(dir)?;
        let (read, digest) = timed(|| log.read())?;
        digest.expect_in_order(all, "lastword")?;
        machine::warm(dir, workload.bytes() / 8)?;
        let compact = uncompacted::time_compaction(&mut log, &workload)?;
        let (hit, found) = time_gets(&log, &workload, gets, 0)?;
        let (miss, none) = time_gets(&log, &workload, gets, workload.keys)?;
        found.expect(hits, "lastword").and(none.expect(Default::default(), "lastword"))?;
        let (hit, miss) = (hit / gets as f64, miss / gets as f64);
        Ok(json!({"read": each(read), "compact": each(compact), "hit": hit, "miss": miss}))
    })?;
    figures["memory"] = memory.into();
    Ok(figures)
}
