//! The key index, which finds the latest message of a key. It is derived from the log, and no
//! answer depends on it being there.
//!
//! It is shaped like an LSM tree whose entries point into the log: a [`memtable`] for the newest
//! messages, and [`run`]s on disk for the rest, which [`build`] creates and [`merge`] combines.
//! [`lookup`] searches both, [`fetch`] reads the message, and a [`filter`] skips ancestor queues.
//! [`live`] lists the live messages, for table scans and for estimates of garbage.
//!
//! Each queue has one [`KeyIndex`]. Its [`updater`] decides when to build and merge, and its
//! [`super_version`] pairs the runs with a version of the log.

mod build;
mod fetch;
mod filter;
mod key_index;
pub(crate) mod key_map;
mod live;
mod live_set;
mod lookup;
mod memtable;
mod merge;
mod run;
mod super_version;
mod updater;

pub(crate) use fetch::FoundRecord;
pub(crate) use key_index::KeyIndex;
pub(crate) use live::{LiveStats, estimate_live, live_sets};
pub(crate) use live_set::LiveSet;
pub(crate) use lookup::IndexedLog;
pub(crate) use run::{Run, RunTarget};
pub(crate) use super_version::{IndexPin, IndexView};
pub(crate) use updater::IndexWork;
