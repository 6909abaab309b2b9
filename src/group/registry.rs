//! All of a store's groups, behind one lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::offset_store::{OffsetStore, delete_offsets};
use super::{Assignment, GroupInfo, GroupKind, LockedGroup, holds};
use crate::compaction::CompactionControl;
use crate::compaction::{TombstoneHold, TombstoneHolds};
use crate::config::{StoreConfig, TopicId};
use crate::error::{ErrorKind, Result};
use crate::format::group::{CommittedOffset, StoredGroup};
use crate::fs::Env;
use crate::sync::{Mutex, MutexGuard, rank};
use crate::topic::{Catalog, TopicInner};

pub(crate) struct GroupRegistry {
    catalog: Arc<Catalog>,
    /// Never held while waiting for a commit's sync. The compactor takes it too, so its holder must
    /// not wait for the compactor, as [`Catalog::get`] may.
    state: Mutex<RegistryState, rank::Groups>,
}

pub(super) struct RegistryState {
    pub env: Arc<Env>,
    control: Arc<CompactionControl>,
    pub catalog: Arc<Catalog>,
    pub offsets: OffsetStore,
    pub active: BTreeMap<Arc<str>, ActiveGroup>,
    /// Each topic's change count when its groups were last checked for missed deletes.
    pub checked_changes: BTreeMap<TopicId, u64>,
}

/// The in-memory half of a group.
pub(super) struct ActiveGroup {
    pub kind: GroupKind,
    /// The number of its open [`GroupHold`](crate::GroupHold)s.
    pub hold_count: usize,
    pub assignments: BTreeMap<TopicId, Assignment>,
}

impl GroupRegistry {
    /// `catalog` has the topics that groups read, and `internal` the one that stores their offsets.
    pub(crate) fn new(
        env: &Arc<Env>,
        control: &Arc<CompactionControl>,
        catalog: &Arc<Catalog>,
        internal: &Arc<Catalog>,
    ) -> Arc<Self> {
        let state = RegistryState {
            env: env.clone(),
            control: control.clone(),
            catalog: catalog.clone(),
            offsets: OffsetStore::new(env, internal),
            active: BTreeMap::new(),
            checked_changes: BTreeMap::new(),
        };
        Arc::new(Self { catalog: catalog.clone(), state: Mutex::new(state) })
    }

    fn lock_all(&self) -> Result<MutexGuard<'_, RegistryState>> {
        self.catalog.check_open()?;
        Ok(self.state.lock())
    }

    /// Locks the registry for work on one group, which need not exist.
    pub(crate) fn lock<'a>(&'a self, name: &'a str) -> Result<LockedGroup<'a>> {
        Ok(LockedGroup { state: self.lock_all()?, name })
    }

    pub(crate) fn list(&self) -> Result<Vec<GroupInfo>> {
        let mut state = self.lock_all()?;
        let names = state.refresh_all()?;
        Ok(names.iter().filter_map(|name| GroupInfo::of(&state, name)).collect())
    }

    /// Applies the timeouts and expiries that are due, and marks groups that have missed a delete.
    pub(crate) fn run_maintenance(&self) -> Result<()> {
        let mut state = self.lock_all()?;
        let expired =
            state.names()?.iter().map(|name| state.expire(name)).fold(Ok(()), Result::and);
        let (marked, sync) = (state.mark_lost_groups(), state.offsets.pending_sync());
        drop(state);
        expired.and(marked).and(sync.wait())
    }

    /// Removes every group's offsets in a topic that was deleted.
    pub(crate) fn remove_topic(&self, topic: &str, id: TopicId) -> Result<()> {
        let mut state = self.lock_all()?;
        for name in state.names()? {
            let Some(group) = state.stored(&name) else { continue };
            // A replica may already have imported offsets for the next topic of this name.
            let is_stale =
                |it: &str| it == topic && group.offsets[it].values().all(|it| it.topic == id);
            let edits = delete_offsets(group, is_stale);
            state.offsets.write(&name, edits)?;
        }
        Ok(())
    }

    /// `None` for the engine's internal topics, which no group reads.
    fn user_topic(&self, name: &str) -> Result<Option<Arc<TopicInner>>> {
        match self.catalog.find(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }
}

impl TombstoneHolds for GroupRegistry {
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>> {
        let Some(topic) = self.user_topic(topic)? else { return Ok(None) };
        let mut state = self.lock_all()?;
        state.offsets.load()?;
        Ok(holds::lowest(&state, &topic, queue))
    }

    fn sync_holds(&self, topic: &str) -> Result<()> {
        let Some(_) = self.user_topic(topic)? else { return Ok(()) };
        let sync = self.lock_all()?.offsets.pending_sync();
        sync.wait()
    }
}

impl RegistryState {
    pub(super) fn config(&self) -> StoreConfig {
        self.control.config()
    }

    /// The names of all groups, including those that are held but not stored yet.
    fn names(&mut self) -> Result<BTreeSet<Arc<str>>> {
        self.offsets.load()?;
        Ok(self.offsets.groups.keys().chain(self.active.keys()).cloned().collect())
    }

    /// Loads the offsets if necessary, and applies what is due for a group. A write that fails is
    /// left to background maintenance.
    pub(super) fn refresh(&mut self, name: &str) -> Result<()> {
        self.offsets.load()?;
        if let Err(error) = self.expire(name) {
            tracing::warn!(group = name, %error, "a group's upkeep is postponed");
        }
        Ok(())
    }

    /// Refreshes every group, and returns the names that there were before.
    pub(super) fn refresh_all(&mut self) -> Result<BTreeSet<Arc<str>>> {
        let names = self.names()?;
        names.iter().try_for_each(|name| self.refresh(name)).map(|()| names)
    }

    pub(super) fn stored(&self, name: &str) -> Option<&StoredGroup> {
        self.offsets.groups.get(name)
    }

    pub(super) fn assignments(&self, name: &str) -> impl Iterator<Item = &Assignment> {
        self.active.get(name).into_iter().flat_map(|active| active.assignments.values())
    }

    /// `None` if there is no such group. A hold alone does not create one.
    pub(super) fn kind(&self, name: &str) -> Option<GroupKind> {
        let active = self.active.get(name).map(|active| active.kind);
        let stored = self.stored(name).map(|_| GroupKind::Stored);
        stored.or(active.filter(|kind| *kind == GroupKind::Checkpoint))
    }

    pub(super) fn member_count(&self, name: &str) -> usize {
        self.assignments(name).map(|assignment| assignment.members.len()).sum()
    }

    pub(super) fn hold_count(&self, name: &str) -> usize {
        self.active.get(name).map_or(0, |active| active.hold_count)
    }

    pub(super) fn is_in_use(&self, name: &str) -> bool {
        self.hold_count(name) + self.member_count(name) != 0
    }

    /// Whether a record is for the topic that has this name now. A topic that will not open may be.
    pub(super) fn is_for_current_topic(&self, topic: &str, record: &CommittedOffset) -> bool {
        match self.catalog.find(topic) {
            Ok(topic) => topic.id() == record.topic,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }
}
