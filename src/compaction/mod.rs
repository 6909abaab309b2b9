//! Compaction and retention: which messages are removed, and when.
//!
//! The unit of work is a [`Family`]: one queue, or a queue with the ancestors that still hold
//! messages and their other descendants, oldest first. Keys are disjoint between branches, so a
//! family can be read as one log in which every later queue is newer.
//!
//! - Running: a [`job`] compacts one family, and [`failures`] works around a queue that fails.
//!   [`compactor`] is each queue's lock and state, and [`control`] is the store's.
//! - Choosing: the [`picker`] asks [`estimate`] about garbage, [`erasure`] about the deadline, and
//!   [`tombstones`] which of those may go, for which it consults the consumer groups.
//! - Working: a [`pass`] runs [`dedup`] over each queue's [`cleanable`] range, and has [`rewrite`]
//!   copy the survivors. Then [`merge`] joins small segments. [`history`] says which superseded
//!   messages survive too, and [`transactions`] which aborted messages and markers go.
//! - On a full disk: [`fit`] sizes a rewrite to what is free, and [`reclaim`] frees more.
//! - [`retention`] only moves a log's start.

mod cleanable;
mod compactor;
mod control;
pub(crate) mod dedup;
mod erasure;
mod estimate;
mod failures;
mod fit;
mod history;
mod job;
mod merge;
mod pass;
mod picker;
mod reclaim;
mod retention;
mod rewrite;
mod tombstones;
mod transactions;

use std::ops::AddAssign;
use std::sync::Arc;

pub(crate) use compactor::QueueCompactor;
pub(crate) use control::{Admission, CompactionControl, Driver};
pub(crate) use erasure::{erasure_wait, schedule_erasure};
pub(crate) use estimate::{Garbage, GarbageEstimate, estimate_garbage};
pub(crate) use job::{compact_if_due, compact_now};
pub(crate) use picker::{is_due, stored_bytes};
pub(crate) use reclaim::{ReclaimGoal, ReclaimLevel, reclaim, reclaim_trimmed};
pub(crate) use retention::apply_retention;
pub(crate) use tombstones::holding_group;
pub use tombstones::{TombstoneHold, TombstoneHolds};

/// Queues that are compacted together, oldest first.
pub(crate) type Family = [Arc<QueueCompactor>];

/// What a compaction did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CompactionReport {
    /// Messages that were removed, tombstones included.
    pub messages_removed: u64,
    /// Tombstones that were dropped because their retention had passed.
    pub tombstones_dropped: u64,
    /// Segments that were replaced.
    pub segments_replaced: u64,
    /// The bytes that those held.
    pub bytes_replaced: u64,
    /// Segments that were written in their place.
    pub segments_written: u64,
    /// The bytes that those hold.
    pub bytes_written: u64,
}

impl AddAssign for CompactionReport {
    fn add_assign(&mut self, other: Self) {
        self.messages_removed += other.messages_removed;
        self.tombstones_dropped += other.tombstones_dropped;
        self.segments_replaced += other.segments_replaced;
        self.bytes_replaced += other.bytes_replaced;
        self.segments_written += other.segments_written;
        self.bytes_written += other.bytes_written;
    }
}

/// How far a compaction has come, in bytes of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompactionProgress {
    /// The work so far. It never falls, and ends at `total`.
    pub done: u64,
    /// An estimate of all of it.
    pub total: u64,
}
