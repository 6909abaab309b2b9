//! A store: the catalog of topics, the lock, the settings and the background threads.

mod background;
mod backup;
mod catalog;
mod internal;
mod nesting;
mod open;
mod options;
mod repair;
mod segment_file;
mod space;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

pub(crate) use internal::Tenant;
pub use options::{CompactionStart, OpenMode, OpenOptions};
pub use repair::RepairMode;
pub use segment_file::{BatchInfo, SegmentFile};

use crate::compaction::{CompactionReport, Control};
use crate::config::{Properties, StoreConfig, TopicConfig};
use crate::env::Dir;
use crate::error::Result;
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::queue::{Backlog, Log};
use crate::sync::Mutex;
use crate::topic::{Queue, Topic};
use catalog::Catalog;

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
pub struct Store(Arc<Owner>);

/// Closes the store when the last handle goes. The store's own threads hold only what is shared.
struct Owner(Arc<Shared>);

pub(crate) struct Shared {
    pub dir: Dir,
    pub control: Arc<Control>,
    backlog: Arc<Backlog>,
    pub catalog: Catalog,
    /// The engine's own topics.
    pub internal: Catalog,
    tenant: Arc<dyn Tenant>,
    /// The store's file as it is on disk. Holding it is the right to change the settings.
    file: Mutex<StoreFile>,
    /// What this run changes about the stored settings.
    overrides: Option<options::Overrides>,
    threads: Mutex<background::Threads>,
    /// Taken at close.
    lock: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

impl Store {
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    pub(crate) fn handle(&self, core: Arc<crate::topic::Core>) -> Topic {
        Topic::new(core, self.0.clone())
    }

    /// Makes a topic. Its name is 1 to 249 of `A-Z a-z 0-9 . _ -`, and not `.` or `..`.
    pub fn create_topic(&self, name: &str, config: TopicConfig) -> Result<Topic> {
        self.create_topic_with_properties(name, config, Properties::new())
    }

    /// Makes a topic that has [properties](Topic::properties) from the start.
    pub fn create_topic_with_properties(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
    ) -> Result<Topic> {
        self.shared().catalog.create(name, config, properties).map(|core| self.handle(core))
    }

    /// Checks a topic's name as [`create_topic`](Self::create_topic) does, for a dry run.
    pub fn validate_topic_name(name: &str) -> Result<()> {
        catalog::check_name(name)
    }

    /// The topic of this name.
    pub fn topic(&self, name: &str) -> Result<Topic> {
        self.shared().catalog.get(name).map(|core| self.handle(core))
    }

    /// The names of all topics, sorted. One whose manifest is damaged is listed too.
    pub fn topic_names(&self) -> Result<Vec<String>> {
        self.shared().catalog.names()
    }

    /// Deletes a topic, its messages and the groups' offsets in it. Its handles fail from then on.
    pub fn delete_topic(&self, name: &str) -> Result<()> {
        let shared = self.shared();
        let id = shared.catalog.find(name).map(|topic| topic.id());
        shared.catalog.delete(name)?;
        if let Err(error) = id.and_then(|id| shared.tenant.forget_topic(shared, name, id)) {
            tracing::debug!(%error, "offsets in a deleted topic are left to expire");
        }
        Ok(())
    }

    /// The settings that are in force.
    pub fn config(&self) -> StoreConfig {
        self.shared().control.config()
    }

    /// Changes the stored settings, durably and at once. If `change` fails, nothing changes. It
    /// runs under the store's lock, so it must not itself alter, back up or close the store.
    ///
    /// ```
    /// # use lastword::Store;
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// store.alter(|config| config.set("compaction.bytes.per.second", "50MB"))?;
    /// store.alter(|config| {
    ///     config.group_auto_create = true;
    ///     Ok(())
    /// })?;
    /// assert_eq!(store.config().compaction_bytes_per_second, Some(50_000_000));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alter(&self, change: impl FnOnce(&mut StoreConfig) -> Result<()>) -> Result<()> {
        let shared = self.shared();
        shared.dir.env.check_writable()?;
        let mut file = shared.file.lock();
        shared.catalog.check_open()?;
        let next = StoreFile { config: file.config.changed_by(change)?, ..*file };
        next.config.validate()?;
        let in_force = options::in_force(next.config, shared.overrides.as_ref())?;
        shared.dir.replace(STORE_FILE, &next.encode())?;
        *file = next;
        shared.control.configure(in_force);
        shared.backlog.set_limit(in_force.unsynced_max_bytes);
        shared.adjust_threads()
    }

    /// The wall clock in milliseconds since 1970, which is what a message appended now gets as its
    /// timestamp. It goes back when the clock is put back.
    pub fn now(&self) -> i64 {
        self.shared().dir.env.now().wall()
    }

    /// Returns once all that was appended before the call, in any topic, is on disk.
    pub fn flush(&self) -> Result<()> {
        self.shared().catalog.check_open()?;
        let members: Vec<_> =
            self.shared().cores().iter().flat_map(|core| core.members()).collect();
        sync_together(members.iter().map(|member| &*member.log))
    }

    /// [`flush`](Self::flush) for some queues. Their writes go to the device together, so this is
    /// faster than flushing each. An error in one is returned after the others are synced.
    ///
    /// ```
    /// # use lastword::{Durability, Store, TopicConfig};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// let config = TopicConfig::default().queues(4).durability(Durability::Buffered);
    /// let topic = store.create_topic("prices", config)?;
    /// let put = topic.put("AAPL", "190.1")?;
    /// store.flush_queues(&topic.queues()?)?;
    /// assert!(topic.queue(put.queue)?.offsets()?.synced > put.offset);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn flush_queues<'a>(&self, queues: impl IntoIterator<Item = &'a Queue>) -> Result<()> {
        let logs: Vec<_> = queues.into_iter().map(|queue| &**queue.log()).collect();
        logs.iter()
            .filter_map(|log| log.failure())
            .map(Err)
            .fold(sync_together(logs.iter().copied()), Result::and)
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
        self.shared().dir.env.check_writable()?;
        self.shared().catalog.check_open()?;
        self.shared().maintain()
    }

    /// Stops background compaction, and returns once none is running. Syncs, expiry, retention
    /// and [`Topic::compact`] go on.
    pub fn pause_compaction(&self) {
        self.shared().control.pause();
        self.shared().show_status();
    }

    /// Lets background compaction run again.
    pub fn resume_compaction(&self) {
        self.shared().control.resume();
        self.shared().show_status();
    }

    /// Stops background work promptly, syncs everything, and lets go of the store. Every handle
    /// fails from then on, but bytes that were read stay valid.
    ///
    /// Dropping the last handle does the same, but cannot report an error.
    pub fn close(&self) -> Result<()> {
        self.shared().close()
    }
}

/// Starts all the writes before it waits for any.
fn sync_together<'a>(logs: impl Iterator<Item = &'a Log> + Clone) -> Result<()> {
    logs.clone().skip(1).for_each(Log::start_writeback);
    logs.map(Log::sync).fold(Ok(()), Result::and)
}

impl Shared {
    /// The topics that are open, the engine's own among them.
    fn cores(&self) -> Vec<Arc<crate::topic::Core>> {
        [&self.catalog, &self.internal].into_iter().flat_map(Catalog::cores).collect()
    }

    /// Brings what readers in other processes are told up to date.
    fn show_status(&self) {
        let notes = self.catalog.cores().iter().flat_map(|core| core.notes()).collect();
        self.dir.env.show(|it| (it.paused, it.queues) = (self.control.is_paused(), notes));
    }

    fn close(&self) -> Result<()> {
        let mut lock = self.lock.lock();
        self.control.stop();
        self.stop_threads();
        let closed = self.catalog.close().and(self.internal.close());
        if let Err(error) = self.dir.env.close_timeline() {
            tracing::warn!(%error, "the timeline was not saved, which may delay the next removals");
        }
        // A change of settings that is under way ends before the lock goes.
        drop(self.file.lock());
        self.dir.env.board.close();
        *lock = None;
        closed
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Err(error) = self.0.close() {
            tracing::error!(%error, "a store that was dropped did not close cleanly");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("dir", &self.shared().dir.path).finish_non_exhaustive()
    }
}
