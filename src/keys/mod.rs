//! Keys: which message is the latest of each, in bounded memory.
//!
//! The [`Survey`] answers from the log alone, and is what compaction trusts. The [`KeyIndex`] is
//! derived and stored, and makes look-ups, scans and estimates of garbage cheap.

mod build;
mod fetch;
mod filter;
mod index;
mod live;
mod live_set;
mod map;
mod merge;
mod run;
mod sights;
mod survey;
mod tail;

pub(crate) use build::{Keys, build_run};
pub(crate) use fetch::Found;
pub(crate) use filter::Filter;
pub(crate) use index::{KeyIndex, Keyed, MAX_UNINDEXED};
pub(crate) use live::{Liveness, estimate, live_sets};
pub(crate) use live_set::LiveSet;
pub(crate) use merge::merge_runs;
pub(crate) use run::{Run, RunTarget};
pub(crate) use survey::{Cores, Means, Survey, Tally};

use crate::error::Result;

/// Called now and then during long work, with the bytes handled since the last call. It may
/// block to slow the work, or fail to stop it.
pub(crate) type Pace<'a> = &'a mut dyn FnMut(u64) -> Result<()>;
