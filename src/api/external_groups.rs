//! The calls for a host that keeps its groups outside the store, as a cluster does.

use std::sync::Weak;

use super::{Group, Queue, Store};
use crate::compaction::TombstoneHolds;
use crate::error::Result;
use crate::group::{DeleteWatermarks, GroupRecord, position};
use crate::log::Position;

impl Store {
    /// Has the compactor ask the host which tombstones groups need, in place of the store's own
    /// groups. Once `holds` is dropped, all tombstones stay. It is not stored, so open the store
    /// with [`await_tombstone_holds`](crate::OpenOptions::await_tombstone_holds).
    pub fn set_tombstone_holds(&self, holds: Weak<dyn TombstoneHolds>) {
        self.inner().groups.set_external_holds(holds);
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

    /// Replaces the group with one that has these [records](Self::records), durably, and creates it
    /// if necessary. It must have no members. Its offsets count as just committed.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// store.create_topic("orders", TopicConfig::default())?.put("a", "1")?;
    /// let (billing, copy) = (store.group("billing")?, store.group("copy")?);
    /// billing.commit(&[GroupOffset::new("orders", 0, 1)])?;
    /// copy.restore(&billing.records()?)?;
    /// assert_eq!(copy.offsets()?, billing.offsets()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn restore(&self, records: &[GroupRecord]) -> Result<()> {
        self.restore_as(false, records)
    }

    /// [`restore`](Self::restore) for a group that was [created
    /// automatically](crate::GroupInfo::auto_created).
    pub fn restore_automatic(&self, records: &[GroupRecord]) -> Result<()> {
        self.restore_as(true, records)
    }

    fn restore_as(&self, auto_created: bool, records: &[GroupRecord]) -> Result<()> {
        let catalog = &self.store.inner().catalog;
        let with_topics = records.iter().map(|it| Ok((it, catalog.get(&it.topic)?)));
        let with_topics = with_topics.collect::<Result<Vec<_>>>()?;
        self.lock_refreshed()?.restore(auto_created, &with_topics)
    }
}
