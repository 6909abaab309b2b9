//! How the compactor learns which tombstones consumer groups still need. Groups are a layer above
//! it, so it asks through this trait.

use std::sync::Arc;

use super::Dir;
use crate::error::Result;

/// A group's claim on the tombstones of one queue.
pub(crate) struct TombstoneHold {
    /// The group may need every tombstone from this offset on.
    pub from: u64,
    pub group: Arc<str>,
}

pub(crate) trait TombstoneHolds: Send + Sync {
    /// The hold with the lowest offset, if there is any.
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>>;

    /// Returns once all that the answers so far rest on is on disk.
    fn sync_holds(&self, topic: &str) -> Result<()>;
}

impl Dir {
    /// The lowest hold on a queue of this directory's topic. The groups are loaded if need be, so
    /// the answer is right from the moment that the store opens.
    pub(crate) fn lowest_hold(&self, queue: u32) -> Result<Option<TombstoneHold>> {
        self.holds().map_or(Ok(None), |(holds, topic)| holds.lowest_hold(topic, queue))
    }

    /// Waits until no power cut can take back a commit that has lifted a hold.
    pub(crate) fn sync_holds(&self) -> Result<()> {
        self.holds().map_or(Ok(()), |(holds, topic)| holds.sync_holds(topic))
    }

    fn holds(&self) -> Option<(Arc<dyn TombstoneHolds>, &str)> {
        self.env.holds.get()?.upgrade().zip(self.topic.as_deref())
    }
}
