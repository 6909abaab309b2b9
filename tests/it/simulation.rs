//! Long random histories with faults, checked against the model.
//!
//! `LASTWORD_SIM_SECONDS=60` runs fresh seeds for that long, and `LASTWORD_SIM_SEED=7` replays one
//! seed and prints its steps. With both, the long run starts from that seed.

use std::panic::catch_unwind;
use std::time::Instant;

use crate::model::{self, Dice};
use crate::support::events::logged;

const STEPS: usize = 150;
const FIXED_SEEDS: u64 = 24;
/// What the engine logs on the paths that, with its default thresholds, only large stores take.
const RARE_PATHS: [&str; 9] = [
    "dedup reads ahead on a second thread",
    "dedup has filled its key map",
    "a memtable is shrunk",
    "memtables are dropped unflushed",
    "a lookup scans the log",
    "a segment is read with what the journal adds",
    "a run is full",
    "live sets are made a few segments at a time",
    "too much is unindexed for live sets",
];

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

/// Plays every seed, whatever becomes of the others, and returns the number of power cuts.
fn play(seeds: impl Iterator<Item = u64>) -> u64 {
    let (mut histories, mut power_cuts, mut kills, mut faults) = (0, 0, 0, 0);
    let mut failed = 0;
    for seed in seeds {
        let Ok(counts) = catch_unwind(|| model::run(Dice::seeded(seed), STEPS, |_| ())) else {
            println!("replay: LASTWORD_SIM_SEED={seed} cargo test --test it random_histories");
            failed += 1;
            continue;
        };
        histories += 1;
        power_cuts += counts.power_cuts;
        kills += counts.kills;
        faults += counts.faults;
    }
    println!(
        "{histories} histories: {power_cuts} power cuts, {kills} kills, {faults} operations struck"
    );
    assert_eq!(failed, 0, "some histories broke a promise");
    power_cuts
}

#[test]
#[allow(clippy::disallowed_methods, reason = "a long run is asked for in real time")]
fn random_histories_with_faults_keep_every_promise() {
    match (number_in("LASTWORD_SIM_SECONDS"), number_in("LASTWORD_SIM_SEED")) {
        (Some(seconds), first) => {
            let (began, first) =
                (Instant::now(), first.unwrap_or_else(|| fastrand::u64(..1 << 48)));
            play((first..).take_while(|_| began.elapsed().as_secs() < seconds));
        }
        (None, Some(seed)) => {
            _ = model::run(Dice::seeded(seed), STEPS, |step| println!("{step:?}"))
        }
        (None, None) => {
            let events = logged(|| assert!(play(0..FIXED_SEEDS) > 200));
            let missed: Vec<_> = RARE_PATHS.iter().filter(|path| !events.contains(*path)).collect();
            assert!(missed.is_empty(), "no history has reached {missed:?}");
        }
    }
}

#[test]
fn a_seed_replays_its_history() {
    for seed in 1..4 {
        let [first, second] = [seed; 2].map(|seed| model::run(Dice::seeded(seed), STEPS, |_| ()));
        assert_eq!(first, second);
    }
}

#[test]
fn any_bytes_make_a_history() {
    let mut bytes = [0; 1500];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let operations =
        [0, 3, 1500].map(|len| model::run(Dice::Bytes(&bytes[..len]), STEPS, |_| ()).operations);
    assert!(operations[2] > 10 * operations[0], "{operations:?}");
}
