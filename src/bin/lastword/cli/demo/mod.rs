//! `demo`: shows `compaction` on a temporary store, or a `cluster` that loses a node.

mod cluster;
mod compaction;

use crate::process::failure::{Failure, Result};
use crate::process::interrupt::Interrupt;
use crate::process::private;

const UPDATES_PER_KEY: u64 = 100;

/// Show compaction at work on a temporary store, or a cluster that loses a node
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  lastword demo\n  lastword demo --updates 10000000\n  lastword demo --cluster"
)]
pub struct DemoArgs {
    /// How many updates to write [default: 1000000, and 100000 with --cluster]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(10_000..=100_000_000))]
    updates: Option<u64>,

    /// Start three nodes on loopback, write, kill a leader, and check that the table is whole
    #[arg(long)]
    cluster: bool,
}

pub fn run(args: &DemoArgs) -> Result {
    let interrupt = Interrupt::catch()?;
    let dir = private::temp_dir_in(&std::env::temp_dir(), "lastword-demo-");
    let dir = dir.map_err(|error| Failure::other(format!("cannot make a directory: {error}")))?;
    match args.cluster {
        true => cluster::run(dir.path(), args.updates.unwrap_or(100_000), &interrupt),
        false => compaction::run(dir.path(), args.updates.unwrap_or(1_000_000), &interrupt),
    }
}

/// The key and the price of the `n`th of so many updates.
fn update(n: u64, updates: u64) -> (String, String) {
    let (key, cents) = (n % (updates / UPDATES_PER_KEY), 10_000 + n * 7919 % 90_000);
    (format!("item-{key:05}"), format!("{}.{:02}", cents / 100, cents % 100))
}
