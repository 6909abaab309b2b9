//! 10W against W. Each step is a process of its own, so that one can be killed and so that each
//! one's memory is its own.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;
use lastword::CompactionStart;
use serde_json::{Value, json};

use super::{Bench, draw, load, time_gets};
use crate::contenders::{Contender, Durability, Who, lastword::Lastword};
use crate::machine::{self, peak_memory, timed};
use crate::results::Measure::*;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Step {
    /// Loads the workload, and dies the moment that the last append returns.
    Load,
    /// Opens the store, gets one key, and closes.
    Open,
    /// Reads, compacts and gets.
    Use,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (small, large) = (steps(bench, bench.scale)?, steps(bench, bench.scale * 10.0)?);
    let figure = |steps: &[Value; 4], step: usize, name: &str| {
        steps[step][name].as_f64().context("a step gave no figure")
    };
    let mut add = |measure, value| bench.results.add(measure, Who::Lastword, value);
    let full_read = figure(&large, 3, "read")? * Workload::w(bench.scale * 10.0).messages as f64;
    add(OpenKilled, 100.0 * figure(&large, 1, "open")? / full_read);
    add(OpenClean, 100.0 * figure(&large, 2, "open")? / full_read);
    for (measure, step, name) in [
        (ScaleAppend, 0, "append"),
        (ScaleRead, 3, "read"),
        (ScaleCompact, 3, "compact"),
        (ScaleHit, 3, "hit"),
        (ScaleMiss, 3, "miss"),
    ] {
        add(measure, figure(&large, step, name)? / figure(&small, step, name)?);
    }
    let memory = (0..4)
        .map(|step| Ok(figure(&large, step, "memory")? / f64::from(1 << 20)))
        .collect::<Result<Vec<_>>>()?;
    add(MemoryOfGet, memory[2]);
    add(Memory, memory.into_iter().fold(0.0, f64::max));
    Ok(())
}

fn steps(bench: &Bench, scale: f64) -> Result<[Value; 4]> {
    let dir = bench.fresh(Workload::w(scale).bytes())?;
    let run = |step: &str| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--step", step, "--scale", &scale.to_string(), "--dir"]).arg(dir.path());
        let figures: Value =
            serde_json::from_slice(&command.stderr(Stdio::inherit()).output()?.stdout)
                .with_context(|| format!("step {step} failed"))?;
        eprintln!("  {step} at scale {scale}: {figures}");
        anyhow::Ok(figures)
    };
    Ok([run("load")?, run("open")?, run("open")?, run("use")?])
}

/// Does one step in this process, and prints its times in seconds, for each message where it has many.
pub fn step(step: Step, dir: &Path, scale: f64) -> Result<()> {
    let workload = Workload::w(scale);
    let each = |seconds: f64| seconds / workload.messages as f64;
    match step {
        Step::Load => {
            let log = Lastword::create(dir, Durability::Buffered, 1, CompactionStart::Paused)?;
            let (memory, (seconds, ())) = peak_memory(|| timed(|| load(&log, &workload)))?;
            println!("{}", json!({"append": each(seconds), "memory": memory}));
            // No destructor runs, so the store is left as a kill leaves it.
            std::process::exit(0);
        }
        Step::Open => {
            // After a kill, the lookup reads back from the end as far as the index is behind.
            let table = workload.table();
            let id = table.median_key();
            let (memory, (seconds, (log, answer))) = peak_memory(|| {
                timed(|| {
                    Lastword::reopen(dir).and_then(|log| {
                        Ok((log.clone(), log.get(&mut [Workload::key(id)].into_iter())?))
                    })
                })
            })?;
            log.store.flush().and_then(|()| log.store.close())?;
            answer.expect(table.digest(id..id + 1), "lastword")?;
            println!("{}", json!({"open": seconds, "memory": memory}));
        }
        Step::Use => {
            let (table, all, gets) = (
                workload.table(),
                workload.digest(0..workload.messages),
                workload.keys.min(2_000_000),
            );
            let hits = table.digest(draw(&workload, gets, 0));
            let (memory, mut figures) = peak_memory(|| {
                let mut log = Lastword::reopen(dir)?;
                let (read, digest) = timed(|| log.read())?;
                digest.expect_in_order(all, "lastword")?;
                machine::warm(dir, workload.bytes() / 8)?;
                let (compact, ()) = timed(|| log.compact())?;
                let (hit, found) = time_gets(&log, &workload, gets, 0)?;
                let (miss, none) = time_gets(&log, &workload, gets, workload.keys)?;
                found.expect(hits, "lastword").and(none.expect(Default::default(), "lastword"))?;
                Ok(
                    json!({"read": each(read), "compact": each(compact), "hit": hit / gets as f64, "miss": miss / gets as f64}),
                )
            })?;
            figures["memory"] = memory.into();
            println!("{figures}");
        }
    }
    Ok(())
}
