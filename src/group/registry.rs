//! All of a store's groups, behind one lock, and their background jobs.
//!
//! A group's job runs shortly after the group was written, and when its next timeout or expiry is
//! due. So idle groups cost nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::hosted::HostClaim;
use super::offset_store::{OffsetStore, delete_offsets};
use super::{Assignment, BareCommit, GroupInfo, GroupKind, HostedMember, LockedGroup, holds};
use crate::compaction::{CompactionControl, TombstoneHold, TombstoneHolds};
use crate::config::{StoreConfig, TopicId};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, StoredGroup};
use crate::format::transaction::TransactionTag;
use crate::fs::Env;
use crate::log::{Log, Pending};
use crate::runtime::{JobKind, Subject};
use crate::sync::{Mutex, MutexGuard, rank};
use crate::topic::catalog::none_if_not_found;
use crate::topic::{Catalog, TopicInner};

/// Has a job run after one interval, in which further changes collect.
pub(super) fn schedule_soon(env: &Env, subject: &Subject) {
    env.scheduler.schedule(JobKind::Maintain, subject, env.tuning.job_interval);
}

pub(crate) struct GroupRegistry {
    env: Arc<Env>,
    catalog: Arc<Catalog>,
    /// Never held while waiting for a commit's sync. The compactor takes it too, so its holder must
    /// not wait for the compactor, as [`Catalog::get`] may.
    state: Mutex<RegistryState, rank::Groups>,
    /// If it is set, the compactor asks this in place of the store's own groups.
    external_holds: Mutex<Option<Weak<dyn TombstoneHolds>>, rank::Leaf>,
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
    /// Only one of these two has members.
    pub assignments: BTreeMap<TopicId, Assignment>,
    pub host: Option<HostClaim>,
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
        let (state, external_holds) = (Mutex::new(state), Mutex::default());
        Arc::new(Self { env: env.clone(), catalog: catalog.clone(), state, external_holds })
    }

    pub(crate) fn set_external_holds(&self, holds: Weak<dyn TombstoneHolds>) {
        *self.external_holds.lock() = Some(holds);
    }

    /// Keeps all tombstones until [`Self::set_external_holds`] is called.
    pub(crate) fn await_external_holds(&self) {
        self.set_external_holds(Weak::<Self>::new());
    }

    fn external_holds(&self) -> Result<Option<Arc<dyn TombstoneHolds>>> {
        let unknown = || Error::new(ErrorKind::Interrupted, "the host's groups are not known yet");
        self.external_holds.lock().as_ref().map(|it| it.upgrade().ok_or_else(unknown)).transpose()
    }

    fn lock_all(&self) -> Result<MutexGuard<'_, RegistryState>> {
        self.catalog.check_open()?;
        Ok(self.state.lock())
    }

    /// Locks the registry for work on one group, which need not exist.
    pub(crate) fn lock<'a>(&'a self, name: &'a str) -> Result<LockedGroup<'a>> {
        Ok(LockedGroup { state: self.lock_all()?, name, part: None })
    }

    /// Writes a group's offsets as a part of a transaction, unless there are none.
    pub(crate) fn commit_bare_in(
        &self,
        tag: TransactionTag,
        name: &str,
        commit: &BareCommit,
    ) -> Result<Option<Pending>> {
        let mut group = self.lock(name)?;
        group.refresh()?;
        group.join_transaction(tag);
        group.commit_bare(commit).map(|()| group.into_part())
    }

    /// Reads the groups' own topic unless that was done, and reopens its queue if that has failed.
    pub(crate) fn load(&self) -> Result<()> {
        self.lock_all()?.offsets.load()
    }

    /// The log of the groups' own topic, which is created if there is none.
    pub(crate) fn log(&self) -> Result<Arc<Log>> {
        let offsets = &mut self.lock_all()?.offsets;
        offsets.load().and_then(|()| Ok(offsets.open_queue()?.1.log.clone()))
    }

    pub(crate) fn list(&self) -> Result<Vec<GroupInfo>> {
        let mut state = self.lock_all()?;
        let names = state.refresh_all()?;
        Ok(names.iter().filter_map(|name| GroupInfo::of(&state, name)).collect())
    }

    /// Has every group visited, since the clock, a setting or a topic may have moved its deadline.
    pub(crate) fn schedule_all(&self) {
        self.env.scheduler.schedule(JobKind::Maintain, &Subject::AllGroups, Duration::ZERO);
    }

    /// The job of [`Subject::Group`].
    pub(crate) fn maintain(&self, name: &str) -> Result<()> {
        self.run_job(|state| state.offsets.load().and_then(|()| state.expire(name)))
    }

    /// The job of [`Subject::AllGroups`].
    pub(crate) fn maintain_all(&self) -> Result<()> {
        self.run_job(|state| {
            let expired =
                state.names()?.iter().map(|it| state.expire(it)).fold(Ok(()), Result::and);
            state.checked_changes.clear();
            self.catalog.topics().iter().map(|it| state.mark_lost(it)).fold(expired, Result::and)
        })
    }

    /// Marks the groups that have missed a delete in a topic, if it changed since the last check.
    pub(crate) fn check_topic(&self, name: &str) -> Result<()> {
        let Ok(topic) = self.catalog.find(name) else { return Ok(()) };
        let checked = self.state.lock().checked_changes.get(&topic.id()).copied();
        let changed = checked != Some(topic.changes());
        if changed { self.run_job(|state| state.mark_lost(&topic)) } else { Ok(()) }
    }

    /// Waits for the sync of what `job` writes. After any failure all groups are visited again.
    fn run_job(&self, job: impl FnOnce(&mut RegistryState) -> Result<()>) -> Result<()> {
        let mut state = self.lock_all()?;
        let (done, sync) = (job(&mut state), state.offsets.pending_sync());
        drop(state);
        done.and(sync.wait()).inspect_err(|_| schedule_soon(&self.env, &Subject::AllGroups))
    }

    /// Removes every group's offsets in a topic that was deleted.
    pub(crate) fn remove_topic(&self, topic: &str, id: TopicId) -> Result<()> {
        let mut state = self.lock_all()?;
        state.checked_changes.remove(&id);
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
        none_if_not_found(self.catalog.find(name))
    }
}

impl TombstoneHolds for GroupRegistry {
    fn lowest_hold(&self, topic: &str, queue: u32) -> Result<Option<TombstoneHold>> {
        let Some(topic) = self.user_topic(topic)? else { return Ok(None) };
        if let Some(external) = self.external_holds()? {
            return external.lowest_hold(&topic.name, queue);
        }
        // The groups are loaded if need be, so the answer is right from the moment of the open.
        let mut state = self.lock_all()?;
        state.offsets.load()?;
        Ok(holds::lowest(&state, &topic, queue))
    }

    fn sync_holds(&self, topic: &str) -> Result<()> {
        let Some(_) = self.user_topic(topic)? else { return Ok(()) };
        if let Some(external) = self.external_holds()? {
            return external.sync_holds(topic);
        }
        let sync = self.lock_all()?.offsets.pending_sync();
        sync.wait()
    }

    /// The store's own groups need no notice, since each commit looks at the log.
    fn before_drop(&self, topic: &str, queue: u32, below: u64) {
        if let (Ok(Some(external)), Ok(Some(_))) = (self.external_holds(), self.user_topic(topic)) {
            external.before_drop(topic, queue, below);
        }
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

    /// Loads the offsets, and applies what is due for a group. Its job retries a failed write.
    pub(super) fn refresh(&mut self, name: &str) -> Result<()> {
        self.offsets.load()?;
        if let Err(error) = self.expire(name) {
            tracing::warn!(group = name, %error, "a group's maintenance is postponed");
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

    pub(super) fn host(&self, name: &str) -> Option<&HostClaim> {
        self.active.get(name)?.host.as_ref()
    }

    pub(super) fn hosted_members(&self, name: &str) -> Vec<Arc<HostedMember>> {
        self.host(name).map(|host| host.members.all()).unwrap_or_default()
    }

    pub(super) fn own_member_count(&self, name: &str) -> usize {
        self.assignments(name).map(|assignment| assignment.members.len()).sum()
    }

    pub(super) fn member_count(&self, name: &str) -> usize {
        self.own_member_count(name) + self.host(name).map_or(0, |host| host.members.count())
    }

    pub(super) fn hold_count(&self, name: &str) -> usize {
        self.active.get(name).map_or(0, |active| active.hold_count)
    }

    pub(super) fn is_in_use(&self, name: &str) -> bool {
        self.host(name).is_some() || self.hold_count(name) + self.own_member_count(name) != 0
    }

    /// Whether a record is for the topic that has this name now. A topic that will not open may be.
    pub(super) fn is_for_current_topic(&self, topic: &str, record: &CommittedOffset) -> bool {
        match self.catalog.find(topic) {
            Ok(topic) => topic.id() == record.topic,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::sim::{SimClock, SimDisk};
    use crate::{GroupOffset, Store, TopicConfig};

    const HOUR: Duration = Duration::from_secs(3600);

    /// A store with the topic "t" and no threads, and its clock.
    fn open() -> (Store, SimClock) {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let options = Store::options().disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        store.create_topic("t", TopicConfig::default()).unwrap().put("a", "1").unwrap();
        (store, clock)
    }

    fn registry(store: &Store) -> &GroupRegistry {
        &store.inner().groups
    }

    /// Lets time pass, and runs the jobs that are due and those that they lead to.
    fn pass(store: &Store, clock: &SimClock, time: Duration) {
        clock.advance(time);
        (0..3).for_each(|_| _ = store.maintain().unwrap());
    }

    /// The groups that have offsets, without the refresh that any public call would do.
    fn with_offsets(store: &Store) -> usize {
        registry(store).state.lock().offsets.groups.values().filter(|it| it.has_offsets()).count()
    }

    fn commit(store: &Store, group: &str) {
        store.group(group).unwrap().commit(&[GroupOffset::new("t", 0, 1)]).unwrap();
    }

    #[test]
    fn idle_groups_have_no_job_before_their_offsets_expire() {
        let (store, clock) = open();
        (0..50).for_each(|n| commit(&store, &format!("group-{n}")));
        let _member = store.topic("t").unwrap().consumer().join("group-0", "m").open().unwrap();
        pass(&store, &clock, HOUR);
        let (scheduler, retention) =
            (&registry(&store).env.scheduler, store.config().group_offsets_retention);
        let groups_due_within = |time| {
            let due = scheduler.take(JobKind::Maintain, time, usize::MAX);
            due.iter().filter(|it| matches!(it, Subject::AllGroups | Subject::Group(_))).count()
        };
        assert_eq!(groups_due_within(retention - 2 * HOUR), 0);
        // The offsets of the group that has a member do not expire.
        assert_eq!(groups_due_within(retention), 49);
    }

    #[test]
    fn offsets_expire_when_due_and_when_the_retention_is_shortened() {
        let (store, clock) = open();
        commit(&store, "first");
        pass(&store, &clock, 3 * HOUR);
        commit(&store, "second");
        pass(&store, &clock, store.config().group_offsets_retention - 4 * HOUR);
        assert_eq!(with_offsets(&store), 2);
        pass(&store, &clock, 2 * HOUR);
        assert_eq!(with_offsets(&store), 1);
        store.alter(|config| config.set("group.offsets.retention.ms", "1h")).unwrap();
        pass(&store, &clock, Duration::ZERO);
        assert_eq!(with_offsets(&store), 0);
    }

    #[test]
    fn members_that_vanish_or_leave_are_forgotten_after_the_grace_period() {
        let (store, clock) = open();
        let consumer = store.topic("t").unwrap().consumer();
        let vanishes = consumer.clone().join_checkpoint_group("vanishes", "m").open().unwrap();
        let leaves = consumer.join_checkpoint_group("leaves", "m").open().unwrap();
        pass(&store, &clock, HOUR);
        drop(vanishes);
        leaves.close().unwrap();
        for expected in [2, 0] {
            pass(&store, &clock, store.config().group_grace / 2);
            assert_eq!(registry(&store).state.lock().active.len(), expected);
        }
    }
}
