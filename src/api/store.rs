//! The handle on a store.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use super::{Queue, Snapshot, Topic, Transaction};
use crate::admin::{self, BackupReport, Progress, Replicas, StagedBackup, StagingDir};
use crate::compaction::CompactionReport;
use crate::config::{Properties, StoreConfig, TopicConfig, TopicId};
use crate::debug::impl_debug;
use crate::error::{Error, ErrorKind, Result};
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::store::{self, CloseGuard, OpenOptions, StoreCounters, StoreInner};
use crate::topic::{SnapshotInner, TopicInner, catalog};

/// One directory with many topics. One process writes it at a time.
///
/// The handle clones cheaply and crosses threads. The store closes when [`close`](Self::close) is
/// called, or when its last handle is dropped, those on its topics and queues included.
///
/// ```
/// use lastword::{Store, TopicConfig};
///
/// # let dir = tempfile::tempdir()?;
/// let store = Store::open(dir.path())?;
/// store.create_topic("prices", TopicConfig::default())?.put("AAPL", "190.1")?;
/// store.close()?;
///
/// let prices = Store::open(dir.path())?.topic("prices")?;
/// assert!(prices.get("AAPL")?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Store(pub(super) Arc<CloseGuard>);

impl OpenOptions {
    /// Opens the store in `dir`, and recovers it if it was not closed.
    ///
    /// A damaged topic or queue does not fail the open: its own calls fail, and say why.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Store> {
        self.open_inner(dir.as_ref()).map(Store)
    }

    /// Makes the directory that is to receive the files of a [`StagedBackup`], as
    /// [`Store::backup`] would. It must be outside any store, and empty or not there.
    pub fn create_backup_dir(&self, dir: impl AsRef<Path>) -> Result<()> {
        admin::create_backup_dir(&store::open::store_dir(&self.platform(), dir.as_ref(), 0, true))
    }
}

impl Store {
    /// Opens the store in `dir` with the default options, and creates it if there is none.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(dir)
    }

    /// The options with which a store can be opened, verified or repaired.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    pub(crate) fn inner(&self) -> &Arc<StoreInner> {
        &self.0.0
    }

    /// Refuses `what`, which is in the store `other`, unless that is this one.
    pub(crate) fn check_own(&self, other: &Self, what: impl Display) -> Result<()> {
        match Arc::ptr_eq(&self.0, &other.0) {
            true => Ok(()),
            false => Err(Error::invalid(format!("{what} belongs to another store"))),
        }
    }

    pub(super) fn handle(&self, inner: Arc<TopicInner>) -> Topic {
        Topic { inner, guard: self.0.clone() }
    }

    /// Creates a topic. Its name is 1 to 249 of `A-Z a-z 0-9 . _ -`, and not `.` or `..`.
    pub fn create_topic(&self, name: &str, config: TopicConfig) -> Result<Topic> {
        self.create_topic_with_properties(name, config, Properties::new())
    }

    /// Creates a topic that has [properties](Topic::properties) from the start.
    pub fn create_topic_with_properties(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
    ) -> Result<Topic> {
        self.inner().catalog.create(name, config, properties).map(|topic| self.handle(topic))
    }

    /// Checks a topic's name as [`create_topic`](Self::create_topic) does, for a dry run.
    pub fn validate_topic_name(name: &str) -> Result<()> {
        catalog::check_name(name)
    }

    /// The topic of this name.
    pub fn topic(&self, name: &str) -> Result<Topic> {
        self.inner().catalog.get(name).map(|topic| self.handle(topic))
    }

    /// The topic with this [id](Topic::id). A topic that has never opened has no known id.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// assert_eq!(store.topic_with_id(topic.id())?.name(), topic.name());
    /// store.delete_topic(topic.name())?;
    /// assert!(store.topic_with_id(topic.id()).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn topic_with_id(&self, id: TopicId) -> Result<Topic> {
        self.inner().catalog.get_by_id(id).map(|topic| self.handle(topic))
    }

    /// The names of all topics, sorted. One whose manifest is damaged is listed too.
    pub fn topic_names(&self) -> Result<Vec<String>> {
        self.inner().catalog.names()
    }

    /// A table that the host keeps for itself. It is made by its first write. Its name is as a
    /// topic's, with at most 244 characters.
    pub fn host_table(&self, name: &str) -> Result<super::HostTable> {
        super::HostTable::new(self.clone(), name)
    }

    /// Begins to collect a transaction.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.clone())
    }

    /// How a transaction that this store has begun, and that a queue still has open, has ended.
    /// `None` if it has not. It is for a host that must [end](crate::Replica::end_transaction) it
    /// at a queue's new leader.
    pub fn transaction_outcome(&self, id: TransactionId) -> Result<Option<TransactionOutcome>> {
        let StoreInner { transactions, dir, .. } = &**self.inner();
        dir.env.check_writable()?;
        if !transactions.owns(id) {
            return Err(
                dir.error(ErrorKind::NotFound, format_args!("it has not begun transaction {id}"))
            );
        }
        transactions.outcome(id)
    }

    /// A snapshot of each of these topics, in their order. Together they have each transaction whole
    /// or not at all. In a [read-only](crate::OpenMode::ReadOnly) store it first
    /// [refreshes](Topic::refresh) the topics.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let orders = store.create_topic("orders", TopicConfig::default())?;
    /// let stock = store.create_topic("stock", TopicConfig::default())?;
    /// let mut order = store.transaction();
    /// order.put(&orders, "order-1", "1 pen").put(&stock, "pen", "99");
    /// order.commit()?;
    ///
    /// let both = store.snapshots([&orders, &stock])?;
    /// assert_eq!(both[0].get("order-1")?.is_some(), both[1].get("pen")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn snapshots<'a>(
        &self,
        topics: impl IntoIterator<Item = &'a Topic>,
    ) -> Result<Vec<Snapshot>> {
        let topics: Vec<_> = topics.into_iter().collect();
        topics
            .iter()
            .try_for_each(|topic| self.check_own(&topic.store(), &topic.inner.dir.owner))?;
        let all =
            SnapshotInner::take_all(&Vec::from_iter(topics.iter().map(|topic| &topic.inner)))?;
        Ok(all
            .into_iter()
            .zip(topics)
            .map(|(inner, topic)| Snapshot { inner, topic: topic.clone() })
            .collect())
    }

    /// Deletes a topic, its messages and the groups' offsets in it. Its handles fail from then on.
    pub fn delete_topic(&self, name: &str) -> Result<()> {
        self.delete(name, None)
    }

    /// [`delete_topic`](Self::delete_topic) by id. It never deletes a later topic of the same name.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// store.delete_topic_with_id(topic.id())?;
    /// let later = store.create_topic(topic.name(), Default::default())?;
    /// assert!(store.delete_topic_with_id(topic.id()).is_err());
    /// assert_eq!(store.topic(topic.name())?.id(), later.id());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn delete_topic_with_id(&self, id: TopicId) -> Result<()> {
        self.delete(self.topic_with_id(id)?.name(), Some(id))
    }

    fn delete(&self, name: &str, only: Option<TopicId>) -> Result<()> {
        let inner = self.inner();
        let id = inner.catalog.find(name).map(|it| it.id());
        store::delete_topic(inner, &inner.catalog, name, only)?;
        if let Err(error) = id.and_then(|id| inner.groups.remove_topic(name, id)) {
            tracing::debug!(%error, "offsets in a deleted topic are left to expire");
            inner.groups.schedule_all();
        }
        Ok(())
    }

    /// The effective settings: the stored ones, with this run's overrides.
    pub fn config(&self) -> StoreConfig {
        self.inner().control.config()
    }

    /// The settings as they are stored, without this run's [overrides](OpenOptions::config).
    pub fn stored_config(&self) -> StoreConfig {
        self.inner().file().config
    }

    /// Changes the stored settings, durably and at once. If `change` fails, nothing changes. It
    /// runs under the store's lock, so it must not itself alter, back up or close the store.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// store.alter(|config| config.set("compaction.bytes.per.second", "50MB"))?;
    /// store.alter(|config| {
    ///     config.group_auto_create = true;
    ///     Ok(())
    /// })?;
    /// assert_eq!(store.config().compaction_bytes_per_second, Some(50_000_000));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alter(&self, change: impl FnOnce(&mut StoreConfig) -> Result<()>) -> Result<()> {
        self.inner().alter(change)
    }

    /// The wall clock in milliseconds since 1970, which is what a message appended now gets as its
    /// timestamp. It decreases if the clock is set back.
    pub fn now(&self) -> i64 {
        self.inner().dir.env.now().wall()
    }

    /// Figures for monitoring. It asks the system how much space is free, and reads no file.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// topic.put("AAPL", "191.4")?;
    /// topic.compact()?;
    /// assert_eq!(store.counters().compaction_messages_removed, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn counters(&self) -> StoreCounters {
        StoreCounters::of(self.inner())
    }

    /// Returns once all that was appended before the call, in any topic, is on disk.
    pub fn flush(&self) -> Result<()> {
        self.inner().catalog.check_open()?;
        let mut logs = Vec::new();
        self.inner().for_each_queue(|queue| logs.push(queue.log.clone()));
        crate::log::flush(&Vec::from_iter(&logs))
    }

    /// [`flush`](Self::flush) for some queues. They share a sync as far as they can, so this is
    /// faster than flushing each. An error in one is returned after the others are synced.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let config = TopicConfig::default().queues(4).durability(Durability::Buffered);
    /// let topic = store.create_topic("prices", config)?;
    /// let put = topic.put("AAPL", "190.1")?;
    /// store.flush_queues(&topic.queues()?)?;
    /// assert!(topic.queue(put.queue)?.offsets()?.synced > put.offset);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn flush_queues<'a>(&self, queues: impl IntoIterator<Item = &'a Queue>) -> Result<()> {
        let logs: Vec<_> = queues.into_iter().map(Queue::log).collect();
        let synced = crate::log::flush(&logs);
        synced.and_then(|()| logs.iter().try_for_each(|log| log.health.check()))
    }

    /// Does all background work that is due, on the caller's thread: syncs, expiry, retention,
    /// compaction and indexing. With `compaction.threads` at 0, call it about once a second, or
    /// as often as `flush.ms` asks. A queue's error is returned after all other work is done, and
    /// also shows in that queue's health.
    ///
    /// ```
    /// # use lastword::Store;
    /// # let dir = tempfile::tempdir()?;
    /// let store = Store::options().config(|config| config.compaction_threads(0)).open(&dir)?;
    /// let report = store.maintain()?;
    /// println!("compaction removed {} messages", report.messages_removed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn maintain(&self) -> Result<CompactionReport> {
        self.inner().dir.env.check_writable()?;
        self.inner().catalog.check_open()?;
        store::maintain(self.inner())
    }

    /// With `compaction.threads` at 0, does only the work that futures wait for, and says whether
    /// there was any. It leaves out their syncs.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn run_futures(&self) -> bool {
        self.inner().dir.env.blocking.run_waiting() != 0
    }

    /// Stops background compaction, and returns once none is running. Syncs, expiry, retention
    /// and [`Topic::compact`] go on.
    pub fn pause_compaction(&self) {
        self.inner().set_paused(true);
    }

    /// Lets background compaction run again.
    pub fn resume_compaction(&self) {
        self.inner().set_paused(false);
    }

    /// Copies the store into `dir` while it stays in use. `dir` must be outside the store's own
    /// directory, and empty or not there.
    /// The copy is a closed store that is all on disk: to restore it, open it.
    ///
    /// It holds every message that was committed before the call, and the groups, and is as consistent
    /// as [`snapshots`](Self::snapshots) of all topics. Transactions that were open are aborted. Its queues resume far above
    /// any offset that this store may reach, and a position past their last message gets
    /// [`PositionLost`](crate::ErrorKind::PositionLost).
    ///
    /// On the same file system sealed segments are hard-linked, which takes no time and no space,
    /// but shares their blocks. Those are not read: [verify](crate::OpenOptions::verify) the copy.
    ///
    /// ```
    /// # use lastword::{Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// let store = Store::open(dir.path().join("data"))?;
    /// store.create_topic("prices", TopicConfig::default())?.put("AAPL", "190.1")?;
    /// store.backup(dir.path().join("backup"))?;
    ///
    /// let restored = Store::open(dir.path().join("backup"))?;
    /// assert!(restored.topic("prices")?.get("AAPL")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn backup(&self, dir: impl AsRef<Path>) -> Result<BackupReport> {
        self.backup_with(dir, |_| ControlFlow::Continue(()))
    }

    /// [`backup`](Self::backup), with a progress callback. That is called for each segment, and
    /// about once a MiB within one that is copied. If it returns `Break`, the call fails with
    /// [`Interrupted`](crate::ErrorKind::Interrupted), and leaves `dir` empty.
    pub fn backup_with(
        &self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<BackupReport> {
        admin::backup(self.inner(), dir.as_ref(), Replicas::Kept, &mut progress)
    }

    /// [`backup_with`](Self::backup_with) for a copy that is to do without its replicas. None of
    /// its queues is replicated, and each has all that was written here, even above the high
    /// watermark, since a leader may have committed that.
    pub fn backup_standalone(
        &self,
        dir: impl AsRef<Path>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<BackupReport> {
        admin::backup(self.inner(), dir.as_ref(), Replicas::Standalone, &mut progress)
    }

    /// Makes an empty directory inside the store's own, in which a host can put a backup together.
    pub fn create_staging_dir(&self) -> Result<StagingDir> {
        StagingDir::new(&self.0)
    }

    /// [`backup_with`](Self::backup_with) into a temporary directory inside the store's own, for a
    /// host that sends the files elsewhere. Sealed segments are hard-linked, so it takes about as
    /// much space as the active ones. Several can exist at once.
    ///
    /// It fails in a read-only store, and with [`DiskFull`](crate::ErrorKind::DiskFull) if it would
    /// take the space that is kept for compaction. What a killed process leaves is removed by the
    /// next open for writing.
    ///
    /// ```
    /// # use std::{fs, ops::ControlFlow};
    #[doc = example_setup!(topic)]
    /// # let target = tempfile::tempdir()?;
    /// topic.put("AAPL", "190.1")?;
    /// let staged = store.stage_backup(|_| ControlFlow::Continue(()))?;
    /// for file in staged.files()? {
    ///     let (from, to) = (staged.path().join(&file), target.path().join(&file));
    ///     if from.is_dir() { fs::create_dir(to)? } else { _ = fs::copy(from, to)? }
    /// }
    /// drop(staged);
    /// assert!(Store::open(&target)?.topic("prices")?.get("AAPL")?.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stage_backup(
        &self,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<StagedBackup> {
        StagedBackup::new(&self.0, &mut progress)
    }

    /// Stops background work promptly, syncs everything, and unlocks the store. Every handle
    /// fails from then on, but bytes that were read stay valid.
    ///
    /// Dropping the last handle does the same, but cannot report an error.
    pub fn close(&self) -> Result<()> {
        self.inner().close()
    }
}

impl_debug!(Store, |it| { dir: it.inner().dir.path });
