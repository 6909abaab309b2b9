//! The handle on a group.

use std::sync::{Arc, Weak};

use super::Store;
use crate::compaction::TombstoneHolds;
use crate::config::GroupNames;
use crate::debug::impl_debug;
use crate::error::{ErrorKind, Result};
use crate::format::group::StoredGroup;
use crate::group::{
    BareCommit, GroupDescription, GroupInfo, GroupOffset, GroupOrigin, GroupQueue, GroupRecord,
    LockedGroup, check_name, group_error,
};
use crate::runtime::CallSequence;

/// A name under which consumers keep their offsets, and divide a topic's queues among them.
///
/// The handle is only the name: the group need not exist yet. It clones cheaply, crosses threads,
/// and keeps its store open. To read as a member, see [`ConsumerOptions::join`].
///
/// ```
#[doc = example_setup!(store)]
/// store.create_topic("orders", TopicConfig::default())?.put("a", "1")?;
/// let billing = store.group("billing")?;
/// billing.create()?;
///
/// billing.commit(&[GroupOffset::new("orders", 0, 1)])?;
/// assert_eq!(billing.describe()?.queues[0].lag, Some(0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// [`ConsumerOptions::join`]: crate::ConsumerOptions::join
#[derive(Clone)]
pub struct Group {
    name: Arc<str>,
    pub(crate) store: Store,
    /// Keeps the async commits through this handle and its clones in order.
    commits: Arc<CallSequence>,
}

/// While this lives, its group's offsets do not expire, and the group is neither deleted nor reset.
#[derive(Debug)]
#[must_use = "the group is held only until this is dropped"]
pub struct GroupHold(pub(crate) Group);

impl Store {
    /// The handle on the group of this name, whether or not there is one. If there is none, the
    /// name must be one that `group.names` allows.
    pub fn group(&self, name: &str) -> Result<Group> {
        let group = Group { name: name.into(), store: self.clone(), commits: Arc::default() };
        match check_name(name, self.config().group_names) {
            Err(error) if group.lock_refreshed()?.kind().is_none() => Err(error),
            _ => Ok(group),
        }
    }

    /// All groups, in order of name. Each says which topics it reads.
    pub fn groups(&self) -> Result<Vec<GroupInfo>> {
        self.inner().groups.list()
    }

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

impl Group {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Locks the group without loading its offsets, for work on its members alone.
    pub(crate) fn lock(&self) -> Result<LockedGroup<'_>> {
        self.store.inner().groups.lock(&self.name)
    }

    pub(crate) fn lock_refreshed(&self) -> Result<LockedGroup<'_>> {
        let mut group = self.lock()?;
        group.refresh().map(|()| group)
    }

    /// Creates it, durably. Unlike an automatic one, it stays with no offsets and no members.
    pub fn create(&self) -> Result<()> {
        self.lock_refreshed()?.create()
    }

    /// Deletes it and its offsets. While it is in use, that fails with [`ErrorKind::InUse`].
    pub fn delete(&self) -> Result<()> {
        self.lock_refreshed()?.delete()
    }

    /// Marks it as in use, for readers that are no members. This counts as joining, so an unknown
    /// group is created only under `group.auto.create`. A group that was created that way is
    /// deleted with its last hold, unless it has committed.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let billing = store.group("billing")?;
    /// billing.create()?;
    /// let hold = billing.hold()?;
    /// assert_eq!(billing.delete().unwrap_err().kind(), ErrorKind::InUse);
    /// drop(hold);
    /// billing.delete()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn hold(&self) -> Result<GroupHold> {
        let mut group = self.lock_refreshed()?;
        group.create_on_join()?;
        self.hold_locked(group)
    }

    /// Takes a hold without creating the group.
    pub(crate) fn hold_locked(&self, mut group: LockedGroup<'_>) -> Result<GroupHold> {
        group.hold()?;
        let (sync, hold) = (group.unlock(), GroupHold(self.clone()));
        sync.wait().map(|()| hold)
    }

    /// Stores bare offsets, all or none, and returns once they are on disk. An unknown group is
    /// created under `group.auto.create.on.commit`.
    ///
    /// Each queue must exist, and no [member](crate::ConsumerOptions::join) may be reading its
    /// topic. An offset beyond the end is accepted. A consumer that resumes from such offsets reads
    /// a queue from its start while an ancestor of it is unfinished.
    ///
    /// A reader with a bare offset cannot be told to rebuild. So the tombstones from its offset on,
    /// and those of the queue's descendants, stay for `group.offsets.retention.ms` after this call,
    /// unless `max.compaction.lag.ms` overrides that. A group that misses one is
    /// [lost](crate::GroupQueue::lost) until it is reset. A commit that goes back to the queue's
    /// start while the group is not in use counts as a reset.
    pub fn commit(&self, offsets: &[GroupOffset]) -> Result<()> {
        let commit = BareCommit::new(&self.store.inner().catalog, &self.name, offsets)?;
        let mut group = self.lock_refreshed()?;
        group.commit_bare(&commit)?;
        group.unlock().wait()
    }

    /// [`commit`](Self::commit) as a future for any runtime, which never blocks the thread that polls
    /// it. Commits through one handle and its clones happen in the order of their first polls. One
    /// whose future is dropped happens whole or not at all.
    pub fn commit_async(
        &self,
        offsets: &[GroupOffset],
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let (group, offsets) = (self.clone(), offsets.to_vec());
        let (pool, commits) = (self.store.inner().dir.env.blocking.clone(), self.commits.clone());
        async move { pool.call(&commits, move || group.commit(&offsets)).await }
    }

    /// Records that the host's clients are about to read a topic for the group, which it
    /// [hosts](Self::host) or [holds](Self::hold). In queues where they have committed nothing,
    /// tombstones are then kept for them as after a [commit](Self::commit). It returns once the
    /// record is on disk.
    pub fn subscribe(&self, topic: &str) -> Result<()> {
        let topic = self.store.topic(topic)?;
        if !topic.config().cleanup_policy.compacts() {
            return Ok(());
        }
        let logs = topic.inner.logs()?;
        self.lock_refreshed()?.subscribe(&topic.inner, &logs)
    }

    /// Deletes its offsets in some queues of a topic, durably. Tombstones there no longer wait for
    /// it, and it is no longer [lost](crate::GroupQueue::lost) there. That fails with
    /// [`ErrorKind::InUse`] while it is held, a member reads the topic, or a transaction is
    /// committing one of the offsets.
    pub fn delete_offsets(&self, topic: &str, queues: &[u32]) -> Result<()> {
        let topic = self.store.topic(topic)?;
        self.lock_refreshed()?.delete_offsets(&topic.inner, queues)
    }

    /// Its stored offsets, in order of topic and queue. It reads no messages.
    pub fn offsets(&self) -> Result<Vec<GroupOffset>> {
        self.lock_refreshed()?.bare_offsets()
    }

    /// The topics and queues, in order, for which an undecided transaction has offsets. A new reader
    /// that resumed from the stored offset there could repeat messages. Ask this before
    /// [`offsets`](Self::offsets).
    #[doc(alias = "require_stable")]
    pub fn undecided_offsets(&self) -> Result<Vec<(String, u32)>> {
        let mut queues = self.store.inner().transactions.pending_offsets(&self.name)?;
        queues.extend(self.lock_refreshed()?.undecided_queues().cloned());
        Ok(queues.into_iter().collect())
    }

    /// How many [members](crate::ConsumerOptions::join) it has, vanished and [hosted](Self::host)
    /// ones included. It reads no messages.
    pub fn member_count(&self) -> Result<usize> {
        self.lock_refreshed()?.member_count()
    }

    /// Its members, and its offset and lag in every queue of the topics that it reads. A topic or a
    /// queue that cannot be read hides no other: see [`GroupDescription::trouble`].
    pub fn describe(&self) -> Result<GroupDescription> {
        GroupDescription::of(self.lock_refreshed()?)
    }

    /// The queues of [`describe`](Self::describe), for monitoring. It does not look for damage, so
    /// it reads only where an offset lies in a segment that has gaps, and there one batch.
    #[doc(alias = "lag")]
    pub fn queues(&self) -> Result<Vec<GroupQueue>> {
        GroupQueue::all_of(self.lock_refreshed()?)
    }

    /// Removes a member, present or vanished. Its queues move at once, and its consumer fails with
    /// [`ErrorKind::Fenced`]. A [hosted](Self::host) member can be removed only by its host.
    pub fn evict(&self, member: &str) -> Result<()> {
        self.lock_refreshed()?.evict(member)
    }

    /// The group and its offsets as versioned, checksummed bytes, for [`apply`](Self::apply) on a
    /// replica whose topics have the same ids.
    pub fn export(&self) -> Result<Vec<u8>> {
        self.lock_refreshed()?.export()
    }

    /// Replaces the group with one that was [exported](Self::export), durably, and creates it if
    /// necessary. It must have no members here.
    ///
    /// Offsets expire here too, so apply an export at least once in `group.offsets.retention.ms`.
    ///
    /// ```
    /// # use lastword::Store;
    /// # let dir = tempfile::tempdir()?;
    /// let here = Store::open(dir.path().join("east"))?.group("billing")?;
    /// let there = Store::open(dir.path().join("west"))?.group("billing")?;
    /// here.create()?;
    /// there.apply(&here.export()?)?;
    /// assert_eq!(there.offsets()?, here.offsets()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn apply(&self, export: &[u8]) -> Result<()> {
        let (name, sent, sender) = StoredGroup::import(export).map_err(|error| {
            let error = error.to_input_error("export");
            group_error(error.kind(), &self.name, error)
        })?;
        if name != self.name() {
            let text = format_args!("the export is of group {name:?}");
            return Err(group_error(ErrorKind::InvalidInput, &self.name, text));
        }
        self.lock_refreshed()?.import(sent, sender)
    }

    /// Its records in the topics that exist, in order of topic and queue.
    pub fn records(&self) -> Result<Vec<GroupRecord>> {
        self.lock_refreshed()?.records()
    }
}

impl Drop for GroupHold {
    fn drop(&mut self) {
        if let Ok(mut group) = self.0.lock() {
            group.release_hold();
        }
    }
}

impl_debug!(Group, |it| { name: it.name });
