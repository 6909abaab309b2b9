//! The figures of a whole store that are cheap enough to be polled.

use std::time::Duration;

use super::StoreInner;
use crate::fs::Purpose;

/// The state of a store's disk, and what compaction has done since the store was opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreCounters {
    /// What is free on its file system. `None` where the system does not tell.
    pub free_bytes: Option<u64>,
    /// How much of that new data may take. The rest is kept for compaction.
    pub writable_bytes: Option<u64>,
    /// Whether space is so low that compaction ignores its ratio and its throttle.
    pub space_is_low: bool,
    /// The writes that wait now while room is made.
    pub writes_waiting: u64,
    /// The writes that have failed because no room could be made.
    pub writes_refused: u64,
    /// The passes of compaction that have ended, in the background or on request.
    pub compaction_passes: u64,
    /// The time that those took, pauses for the throttle included.
    pub compaction_time: Duration,
    /// The messages that compaction has removed.
    pub compaction_messages_removed: u64,
    /// The bytes of the segments that it has written.
    pub compaction_bytes_written: u64,
    /// By how much those were smaller than the segments that they replaced.
    pub compaction_bytes_freed: u64,
}

impl StoreCounters {
    pub(crate) fn of(store: &StoreInner) -> Self {
        let (space, totals) = (&store.dir.env.space, store.control.totals());
        let free_bytes = Some(space.free_bytes()).filter(|free| *free != u64::MAX);
        Self {
            free_bytes,
            writable_bytes: free_bytes.map(|_| space.spare_bytes(Purpose::Data)),
            space_is_low: space.was_low(),
            writes_waiting: space.writes_waiting(),
            writes_refused: space.writes_refused(),
            compaction_passes: totals.passes,
            compaction_time: totals.time,
            compaction_messages_removed: totals.messages_removed,
            compaction_bytes_written: totals.bytes_written,
            compaction_bytes_freed: totals.bytes_freed,
        }
    }
}
