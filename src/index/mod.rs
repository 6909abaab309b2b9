//! Keys: which message is the latest of each, in bounded memory.
//!
//! The [`Dedup`] answers from the log alone, and is what compaction trusts. The [`KeyIndex`] is
//! derived and stored, and makes look-ups, scans and estimates of garbage cheap.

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

/// Called now and then during long work, with the bytes handled since the last call. It may
/// block to slow the work, or fail to stop it.
pub(crate) type ThrottleFn<'a> = &'a mut dyn FnMut(u64) -> Result<()>;
