//! A store under faults, checked against a plain model of it.
//!
//! It uses only `lastword` with its `sim` feature and `fastrand`, and nothing else of the tests,
//! so a fuzz target can include it by path and call [`run`] with [`Dice::Bytes`].

#![allow(dead_code, unused_imports, reason = "a fuzz target uses only a part of it")]

mod aftermath;
mod audience;
mod change;
pub mod content;
mod dice;
mod futures;
mod generate;
mod judge;
mod look;
mod mirror;
mod oracle;
mod past;
mod producer;
mod progress;
mod ranges;
mod reader;
pub mod step;
mod time;
mod transaction;
mod world;
mod write;

pub use dice::Dice;
pub use transaction::INPUT;
pub use world::{Setup, World};

use lastword::sim::Counts;

/// Plays a random history of at most `steps` steps, and panics at the first broken promise.
/// `tell` hears of each step before it is taken.
pub fn run(mut dice: Dice<'_>, steps: usize, mut tell: impl FnMut(&dyn std::fmt::Debug)) -> Counts {
    let setup = generate::setup(&mut dice);
    let mut generator = generate::Generator::new(dice);
    tell(&setup);
    let mut world = World::new(setup);
    for _ in 0..steps {
        let Some(step) = generator.step(&world) else { break };
        tell(&step);
        world.take(&step);
    }
    world.check_everything();
    world.disk.counts()
}
