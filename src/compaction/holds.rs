//! How compaction learns which tombstones consumer groups still need. Groups are a layer above it,
//! so it asks through this trait.

use std::sync::Arc;

use crate::error::Result;

/// A group's claim on the tombstones of one queue.
pub(crate) struct TombstoneHold {
    /// The group may need every tombstone from this offset on.
    pub from: u64,
    pub group: Arc<str>,
}

pub(crate) trait TombstoneHolds: Send + Sync {
    /// The hold with the lowest offset, if there is any. The groups are loaded if need be, so the
    /// answer is right from the moment that the store opens.
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>>;

    /// Waits until no power cut can take back a commit that has lifted a hold.
    fn sync_holds(&self, topic: &str) -> Result<()>;
}
