//! The key index, which finds the latest message of a key. It is derived from the log, and no
//! answer depends on it being there.
//!
//! It is shaped like an LSM tree whose entries point into the log. Each append adds its messages to
//! a [`memtable`], which [`flush`] turns into a [`run`] on disk. [`merge`] combines runs, and
//! [`build`] makes them from the log where they are missing or stale. [`lookup`] searches all of
//! those, [`fetch`] reads the message, and a [`filter`] skips ancestor queues. [`live`] lists the
//! live messages, for table scans and for estimates of garbage. A [`probe`] is a lookup in steps.
//! Where a topic asks for it, memtables and runs also have their keys in order: see [`ordered`].
//! Behind an open transaction, a [`spill`] stands in for runs.
//!
//! Each queue has one [`KeyIndex`]. Its [`version`] says what covers which offsets, its
//! [`super_version`] pairs that with a version of the log, and its [`updater`] replaces runs.

mod build;
mod entry_table;
mod fetch;
mod filter;
mod flush;
mod key_index;
pub(crate) mod key_map;
mod key_reader;
mod live;
mod live_set;
mod lookup;
mod memtable;
mod memtable_cursor;
mod merge;
mod ordered;
mod probe;
mod run;
mod spill;
mod super_version;
mod updater;
mod version;

pub(crate) use fetch::FoundRecord;
pub(crate) use key_index::KeyIndex;
pub(crate) use live::{LiveStats, estimate_live, live_sets};
pub(crate) use live_set::LiveSet;
pub(crate) use lookup::IndexedLog;
pub(crate) use ordered::{
    Direction, KeyRange, KeyRevisions, RangeRows, Tables, estimate_kept, is_ordered,
};
pub(crate) use probe::Probe;
pub(crate) use run::Run;
pub(crate) use super_version::{IndexPin, IndexView};
pub(crate) use updater::IndexWork;
