//! Measures lastword beside its peers and the bare machine, and judges it against its targets.
//! It runs on Linux. docs/performance.md has the method and the current figures.

mod contenders;
mod experiments;
mod machine;
mod report;
mod results;
mod servers;
mod targets;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use contenders::Who;
use experiments::{Bench, Experiment, step::Step};

const QUICK_SCALE: f64 = 0.04;

/// Measures lastword beside its peers. Progress goes to standard error, and tables to standard output.
#[derive(Parser)]
struct Args {
    /// Where the data goes. It needs about 11 GB for each unit of scale
    #[arg(long, default_value_os_t = std::env::temp_dir())]
    dir: PathBuf,
    /// One round on a small share of the data, to see that everything works
    #[arg(long, conflicts_with_all = ["scale", "rounds"])]
    quick: bool,
    /// The size of the workloads, as a multiple of W
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// How often each figure is measured
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Only these experiments
    #[arg(long, value_delimiter = ',')]
    only: Vec<Experiment>,
    /// Only these contenders
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Who>,
    /// Exits with status 1 if a target that was measured is missed
    #[arg(long)]
    check: bool,
    /// Writes the results to this file as JSON
    #[arg(long)]
    json: Option<PathBuf>,
    /// Draws the headline rates in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// The `lastword` binary to serve with [default: a release build of this checkout]
    #[arg(long)]
    binary: Option<PathBuf>,
    #[arg(long, hide = true)]
    step: Option<Step>,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    anyhow::ensure!(args.scale >= 0.001, "--scale must be at least 0.001");
    if let Some(step) = args.step {
        return step.run(&args.dir, args.scale).map(|()| ExitCode::SUCCESS);
    }
    let (scale, rounds) = if args.quick { (QUICK_SCALE, 1) } else { (args.scale, args.rounds) };
    let experiments = if args.only.is_empty() { Experiment::value_variants() } else { &args.only };
    let mut bench = Bench {
        dir: args.dir,
        scale,
        contenders: args.contenders,
        binary: args.binary,
        round: 0,
        results: Default::default(),
    };
    for round in 0..rounds {
        eprintln!("round {} of {rounds}", round + 1);
        bench.round = round;
        experiments.iter().try_for_each(|experiment| bench.run(*experiment))?;
    }

    let (machine, verdicts) = (machine::describe()?, targets::judge(&bench.results));
    println!("{machine}; scale {scale}; medians of {rounds}, with their ranges.\n");
    report::print(&bench.results, &verdicts);
    if let Some(path) = args.json {
        std::fs::write(
            path,
            format!("{:#}\n", report::json(&machine, scale, &bench.results, &verdicts)),
        )?;
    }
    if let Some(path) = args.chart {
        report::chart(&path, &bench.results)?;
    }
    let missed = verdicts.iter().any(|verdict| verdict.outcome.is_some_and(|(_, met)| !met));
    Ok(ExitCode::from(u8::from(args.check && missed)))
}
