//! `bench`: runs the load generator on a temporary store.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use lastword::{StoreConfig, TopicConfig};
use tempfile::TempDir;

use super::context::Context;
use super::parse::{self, NameValue};
use crate::bench::{self, BenchPlan, LoadOptions, MessageShape};
use crate::output;
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::Interrupt;
use crate::process::private;

/// Measure appends, reads, lookups and compaction together, on a temporary store at --dir
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  lastword bench --dir /mnt/fast
  lastword bench --durability buffered --duration 60s --consumers 0 --lookups 0
  lastword bench --rate 1k --batch 1 --producers 16 --skew 1
  lastword bench --keys 50M --messages 50M --order sequential --durability buffered --compact")]
pub struct BenchArgs {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// How often to measure disk use
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = bench::parse_duration)]
    interval: Duration,

    /// End with an explicit compaction, and time it
    #[arg(long)]
    compact: bool,

    /// Keep the store afterwards
    #[arg(long)]
    keep: bool,

    #[command(flatten)]
    load: LoadOptions,

    #[command(flatten)]
    shape: MessageShape,

    #[command(flatten)]
    settings: BenchSettings,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
struct BenchSettings {
    /// The number of queues
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    queues: u32,

    /// `key` spreads each batch over the queues; `manual` sends each to the next queue in turn
    #[arg(long, default_value = "key")]
    routing: String,

    /// `sync`, `interval` or `buffered`
    #[arg(long, value_name = "MODE", default_value = "sync")]
    durability: String,

    /// `none`, `lz4` or `zstd`
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: String,

    /// Any other setting of the topic or the store
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse::setting)]
    set: Vec<NameValue>,
}

pub fn run(context: &Context, mut args: BenchArgs) -> Result {
    if context.no_compactor {
        args.load.compactors = 0;
    }
    let (plan, interrupt) = (plan(&args)?, Interrupt::catch()?);
    output::show_engine_warnings();
    let mut dir = make_directory(&context.dir)?;
    dir.disable_cleanup(args.keep);
    if args.keep {
        output::eprint(format_args!("the store will be kept in {}", dir.path().display()));
    }
    let report = bench::run(&plan, dir.path(), interrupt)?;
    if args.json { output::print_json(&report) } else { output::print(report) }
}

fn plan(args: &BenchArgs) -> Result<BenchPlan> {
    let BenchSettings { queues, routing, durability, compression, set } = &args.settings;
    let mut topic = TopicConfig::default().queues(*queues);
    topic.set("routing", routing)?;
    topic.set("durability", durability)?;
    topic.set("compression.type", compression)?;
    // Without a background thread nothing would sync or index, so 0 means one paused thread.
    let mut store = StoreConfig::default().compaction_threads(args.load.compactors.max(1));
    for (name, value) in set {
        if name == "compaction.threads" {
            return Err(Failure::usage("give compaction.threads as --compactors"));
        } else if store.settings().iter().any(|(known, _)| known == name) {
            store.set(name, value)?;
        } else {
            topic.set(name, value)?;
        }
    }
    let BenchArgs { interval: sample_interval, compact, shape, .. } = *args;
    let plan = BenchPlan { load: args.load.clone(), shape, topic, store, sample_interval, compact };
    plan.check().map(|()| plan)
}

/// A new directory on the disk where the store `chosen` is, or would be made. It goes inside one
/// that exists, since that may be a mount point.
fn make_directory(chosen: &Path) -> Result<TempDir> {
    let parent = chosen.parent().filter(|parent| *parent != Path::new(""));
    let home = if chosen.exists() { chosen } else { parent.unwrap_or(Path::new(".")) };
    if !home.is_dir() {
        let home = home.display();
        return Err(Failure::usage(format!("{home} is not a directory; give one with --dir")));
    }
    let make = |home: PathBuf| private::temp_dir_in(&home, "lastword-bench-");
    std::path::absolute(home).and_then(make).map_err(|error| {
        Failure::other(format!("cannot make a directory in {}: {error}", home.display()))
    })
}
