//! Random clients and random faults, from a seed.
//!
//! ```text
//! workload  the clients, and what they have seen
//! requests  what they ask of a node
//! faults    what goes wrong, never more at a time than a cluster can survive
//! keys      checks that each key of the table is linearizable
//! logs      checks for lost, repeated, reordered and aborted messages
//! planted   writes and reads that are wrong on purpose, to show that the checks can fail
//! ```

mod faults;
mod keys;
mod logs;
mod planted;
mod requests;
mod workload;

use crate::harness::{Cluster, for_seeds, now, own_seed, run_child, seconds};
use faults::Faults;
use planted::Planted;
use workload::Workload;

const FIXED_SEEDS: u64 = 4;
const FAULT_SECONDS: u64 = 20;

fn play(seed: u64, fault_seconds: u64, planted: Option<Planted>) {
    let cluster = &mut Cluster::formed(seed, [3, 3, 4, 5][seed as usize % 4]);
    let (mut workload, mut faults) = (Workload::start(cluster, planted), Faults::new(cluster));
    if planted.is_some() {
        faults.only_isolate();
    }
    let end = now() + seconds(fault_seconds);
    while now() < end {
        faults.step(cluster);
        workload.step(cluster);
        cluster.step();
    }
    faults.end(cluster);
    let summary = workload.check(cluster);
    // What follows the seed differs if anything in the run has.
    println!("> seed {seed}: {summary}, {:?}, {:x}", now(), cluster.random.u64(..));
}

#[test]
fn random_faults_lose_repeat_and_reorder_nothing_and_the_cluster_heals() {
    for_seeds(FIXED_SEEDS, |seed| play(seed, FAULT_SECONDS, None));
}

#[cfg(target_os = "linux")]
#[test]
fn a_seed_replays_exactly() {
    if let Some(seed) = own_seed() {
        return play(seed, 5, None);
    }
    let summary = || {
        run_child(FIXED_SEEDS).unwrap().lines().find(|it| it.contains("> seed")).map(String::from)
    };
    assert_eq!(summary().unwrap(), summary().unwrap());
}

/// Plays seeds until the checks notice the fault, with one of these complaints.
fn assert_noticed(planted: Planted, complaints: &[&str]) {
    if let Some(seed) = own_seed() {
        return play(seed, 8, Some(planted));
    }
    let printed = (0..40).find_map(|seed| run_child(seed).err()).expect("no seed has failed");
    assert!(complaints.iter().any(|it| printed.contains(it)), "{printed}");
}

#[test]
fn the_checks_notice_an_acknowledgement_before_the_majority() {
    assert_noticed(Planted::EarlyAcknowledgement, &["is lost"]);
}

#[test]
fn the_checks_notice_a_look_up_that_skips_the_read_barrier() {
    assert_noticed(Planted::NoReadBarrier, &["is not linearizable"]);
}
