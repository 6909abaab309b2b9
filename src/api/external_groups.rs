//! The calls for a host that keeps its groups outside the store, as a cluster does.

use std::sync::Weak;

use super::{Group, Queue, Store};
use crate::compaction::TombstoneHolds;
use crate::config::GroupNames;
use crate::error::Result;
use crate::group::{DeleteWatermarks, GroupOrigin, GroupRecord, position};
use crate::log::Position;

impl Store {
    /// Has the compactor ask the host which tombstones groups need, in place of the store's own
    /// groups. Once `holds` is dropped, all tombstones stay. It is not stored, so open the store
    /// with [`await_tombstone_holds`](crate::OpenOptions::await_tombstone_holds).
    pub fn set_tombstone_holds(&self, holds: Weak<dyn TombstoneHolds>) {
        self.inner().groups.set_external_holds(holds);
    }

    /// Replaces a group with one that has these [records](Group::records), durably, or creates it,
    /// whatever `group.names` says. It must have no members. Its offsets count as just committed.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// store.create_topic("orders", TopicConfig::default())?.put("a", "1")?;
    /// let billing = store.group("billing")?;
    /// billing.commit(&[GroupOffset::new("orders", 0, 1)])?;
    /// store.restore_group("copy", GroupOrigin::Explicit, &billing.records()?)?;
    /// assert_eq!(store.group("copy")?.offsets()?, billing.offsets()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn restore_group(
        &self,
        name: &str,
        origin: GroupOrigin,
        records: &[GroupRecord],
    ) -> Result<()> {
        GroupNames::Any.check(name)?;
        let with_topics = records.iter().map(|it| Ok((it, self.inner().catalog.get(&it.topic)?)));
        let with_topics = with_topics.collect::<Result<Vec<_>>>()?;
        let mut group = self.inner().groups.lock(name)?;
        group.refresh()?;
        group.restore(origin, &with_topics)
    }
}

impl Queue {
    /// How far compaction has come with its deletes. It reads no messages.
    pub fn delete_watermarks(&self) -> Result<DeleteWatermarks> {
        let watermarks = self.log().view()?.version.watermarks;
        Ok(DeleteWatermarks {
            applied_to: watermarks.deletes_applied_to,
            dropped_to: watermarks.tombstones_dropped_to,
        })
    }

    /// Fails as a [read](Self::read_from) does if a position is lost. It reads no messages.
    pub fn check_position(&self, position: &Position) -> Result<()> {
        position::check(self.log(), position)
    }
}

impl Group {
    /// Its records in the topics that exist, in order of topic and queue.
    pub fn records(&self) -> Result<Vec<GroupRecord>> {
        self.lock_refreshed()?.records()
    }
}
