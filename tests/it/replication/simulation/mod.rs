//! A leader and two followers, with independent compaction, crashes, lag, changes of leader,
//! and transactions that the host coordinates.
//!
//! `LASTWORD_REPLICATION_SEEDS=100..2000` runs other seeds than the usual ones.

mod cluster;
mod model;

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{ALL, Node};
use cluster::{Cluster, Tally};

const STEPS: usize = 400;

#[test]
fn three_replicas_end_with_equal_tables_and_lose_no_committed_message() {
    let seeds = std::env::var("LASTWORD_REPLICATION_SEEDS").unwrap_or("0..16".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let mut tally = Tally::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let run = catch_unwind(AssertUnwindSafe(|| {
            let mut cluster = Cluster::new(seed, &mut tally);
            (0..STEPS).for_each(|_| cluster.step());
            cluster.settle();
        }));
        assert!(run.is_ok(), "seed {seed} fails");
    }
    println!("{tally:#?}");
    let hardships = [
        "elections",
        "restarts",
        "power cuts in mid-call",
        "failed disk operations",
        "truncations",
        "installs",
        "checkpoints resumed on a later leader",
        "readers told to rebuild",
        "transactions committed",
        "transactions aborted",
        "elections with an open transaction",
        "markers written again",
        "installs for a dropped marker",
    ];
    for hardship in hardships {
        assert!(tally.get(hardship).is_some_and(|count| *count != 0), "there were no {hardship}");
    }
}
