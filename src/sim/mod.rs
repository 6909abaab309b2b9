//! A simulated disk and clock, to test the engine and its hosts against faults (feature `sim`).
//!
//! A store that is opened on them touches no real file and reads no real time. Every choice that
//! the disk makes comes from its seed, so a single-threaded test replays exactly.
//!
//! Which operations the engine makes, in what order and on how many threads, may change from one
//! release to the next, and with it what a seed or a count of operations leads to.
//!
//! ```
//! use lastword::sim::{Effect, Fault, Keep, OperationKind, SimClock, SimDisk};
//! use lastword::{Outcome, Store, TopicConfig};
//!
//! let (disk, clock) = (SimDisk::new(7), SimClock::new());
//! let options = Store::options().disk(&disk).clock(&clock);
//! let options = options.config(|config| config.compaction_threads(0));
//! let prices = options.open("data")?.create_topic("prices", TopicConfig::default())?;
//! prices.put("AAPL", "190.1")?;
//!
//! disk.inject(Fault::new(Effect::PowerCut(Keep::Random)).on(OperationKind::Sync));
//! assert_eq!(prices.put("MSFT", "374.5").unwrap_err().outcome(), Outcome::Unknown);
//!
//! let prices = options.open("data")?.topic("prices")?;
//! assert!(prices.get("AAPL")?.is_some());
//! # Ok::<(), lastword::Error>(())
//! ```

mod clock;
mod contents;
mod disk;
mod fault;
mod machine;
mod process;
#[cfg(test)]
mod tests;
mod tree;

pub use clock::SimClock;
pub use disk::SimDisk;
pub use fault::{Effect, Fault, Keep, Operation, OperationKind};
pub use machine::Counts;
