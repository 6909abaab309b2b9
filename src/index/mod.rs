//! The key index, which finds the latest message of a key. It is derived from the log, and no
//! answer depends on it being there.
//!
//! It is shaped like an LSM tree whose entries point into the log: a [`memtable`] for the newest
//! messages, and [`run`]s on disk for the rest, which [`build`] creates and [`merge`] combines.
//! [`lookup`] searches both, [`fetch`] reads the message, and a [`filter`] skips closed queues.
//! [`live`] lists the live messages, for table scans and for estimates of garbage.

mod build;
mod fetch;
mod filter;
pub(crate) mod key_map;
mod live;
mod live_set;
mod lookup;
mod memtable;
mod merge;
mod run;

pub(crate) use build::{KeyUniqueness, build_run};
pub(crate) use fetch::FoundRecord;
pub(crate) use filter::BloomFilter;
pub(crate) use live::{LiveStats, estimate_live, live_sets};
pub(crate) use live_set::LiveSet;
pub(crate) use lookup::{IndexedLog, KeyIndex};
pub(crate) use merge::merge_runs;
pub(crate) use run::{Run, RunTarget};

use crate::error::Result;

/// Called regularly during long work, with the bytes processed since the last call. It may block to
/// slow the work down, or fail to stop it.
pub(crate) type ThrottleFn<'a> = &'a mut dyn FnMut(u64) -> Result<()>;
