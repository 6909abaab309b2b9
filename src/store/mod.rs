//! A store: its topics and groups, its lock and settings, and its background work.
//!
//! [`open`] puts it together. Its [`workers`] run the scheduler's [`jobs`], [`journal`] retires
//! the journal's files, [`memtables`] keeps the key indexes within their memory, and [`space`]
//! makes room when the disk runs low. [`staging`] clears away staged backups, and [`counters`]
//! gathers figures for monitoring.

mod counters;
mod jobs;
mod journal;
mod memtables;
pub(crate) mod nesting;
pub(crate) mod open;
mod options;
mod space;
pub(crate) mod staging;
mod workers;

use std::any::Any;
use std::sync::Arc;

pub use counters::StoreCounters;
pub(crate) use jobs::maintain;
pub(crate) use journal::{delete_topic, erase_after, erase_after_deleting};
pub use options::{CompactionStart, OpenMode, OpenOptions};

use crate::compaction::CompactionControl;
use crate::config::StoreConfig;
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::fs::{Dir, TimelineFile};
use crate::group::GroupRegistry;
use crate::journal::{Retire, Retirement};
use crate::log::JournalCommit;
use crate::queue::QueueInner;
use crate::runtime::{JobKind, Runner};
use crate::sync::{Mutex, rank};
use crate::topic::catalog::INTERNAL;
use crate::topic::{Catalog, TopicInner};
use crate::transaction::Coordinator;

/// Closes the store when the last public handle is dropped. Workers hold only the [`StoreInner`].
pub(crate) struct CloseGuard(pub Arc<StoreInner>);

pub(crate) struct StoreInner {
    pub dir: Dir,
    pub control: Arc<CompactionControl>,
    commit: Arc<JournalCommit>,
    pub catalog: Arc<Catalog>,
    /// The engine's own topics, such as the one for groups' offsets.
    pub internal: Arc<Catalog>,
    pub groups: Arc<GroupRegistry>,
    pub transactions: Coordinator,
    /// The store's file as it is on disk. Its lock serializes changes of the settings.
    file: Mutex<StoreFile, rank::StoreSettings>,
    overrides: options::Overrides,
    workers: workers::Workers,
    monitor: jobs::ClockAndSpaceMonitor,
    memtables: memtables::MemtableFlusher,
    /// The lock on the store's directory, until the close.
    lock: Mutex<Option<Box<dyn Any + Send + Sync>>, rank::StoreClose>,
}

impl StoreInner {
    /// The topics that are open, internal ones included.
    pub(crate) fn topics(&self) -> Vec<Arc<TopicInner>> {
        [&self.catalog, &self.internal].into_iter().flat_map(|catalog| catalog.topics()).collect()
    }

    fn find_topic(&self, full_name: &str) -> Option<Arc<TopicInner>> {
        match full_name.split_once('/') {
            Some((INTERNAL, name)) => self.internal.find(name).ok(),
            _ => self.catalog.find(full_name).ok(),
        }
    }

    pub(crate) fn for_each_queue(&self, mut visit: impl FnMut(&QueueInner)) {
        self.topics().iter().for_each(|it| it.last_layout().queues.iter().for_each(|it| visit(it)));
    }

    pub(crate) fn file(&self) -> StoreFile {
        *self.file.lock()
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.control.set_paused(paused);
        let env = &self.dir.env;
        env.status.update(env, |status| status.paused = self.control.is_paused());
        if !paused {
            self.for_each_queue(|it| it.log.jobs.schedule(JobKind::Compact, Default::default()));
        }
    }

    pub(crate) fn alter(
        self: &Arc<Self>,
        change: impl FnOnce(&mut StoreConfig) -> Result<()>,
    ) -> Result<()> {
        self.dir.env.check_writable()?;
        let mut file = self.file.lock();
        self.catalog.check_open()?;
        let config = file.config.changed_by(|config| rank::restart(|| change(config)))?;
        config.validate()?;
        let (next, effective) = (StoreFile { config, ..*file }, self.overrides.apply(config)?);
        self.dir.replace(STORE_FILE, &next.encode())?;
        *file = next;
        self.control.configure(effective);
        self.dir.env.configure(&effective);
        self.groups.schedule_all();
        self.transactions.schedule_all();
        self.workers.adjust(self)
    }

    pub(crate) fn close(self: &Arc<Self>) -> Result<()> {
        let mut lock = self.lock.lock();
        self.control.stop();
        let stopped = self.workers.adjust(self);
        self.transactions.advance_commits();
        self.commit.journal.stop_writes();
        let logs = journal::KnownLogs::of(self);
        let mut closed = stopped.and(self.catalog.close()).and(self.internal.close());
        self.transactions.close();
        self.commit.forget_waiting();
        if lock.is_some() {
            staging::remove_all(&self.dir);
            let retirement = Retirement::begin(&self.commit.journal);
            closed = closed.and(match retirement.run(Retire::All, |ids| logs.sync(ids)) {
                // A store that was only read can close on a full disk.
                Err(error) if error.kind() == ErrorKind::DiskFull => Ok(()),
                retired => retired,
            });
        }
        if let Err(error) = TimelineFile::close(&self.dir) {
            tracing::warn!(%error, "the timeline was not saved, which may delay the next removals");
        }
        // Wait for any change of settings, so that it ends before the directory is unlocked.
        drop(self.file.lock());
        self.dir.env.status.close();
        *lock = None;
        drop(lock);
        self.dir.env.blocking.set_runner(Runner::Caller);
        closed
    }
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        if let Err(error) = rank::restart(|| self.0.close()) {
            tracing::error!(%error, "a store that was dropped did not close cleanly");
        }
    }
}
