//! A store: its topics and groups, its lock and settings, and its background work.
//!
//! [`open`] puts it together. Its [`workers`] run the scheduler's [`jobs`], and [`space`] makes room
//! when the disk runs low.

mod jobs;
pub(crate) mod nesting;
pub(crate) mod open;
mod options;
mod space;
mod workers;

use std::any::Any;
use std::sync::Arc;

pub(crate) use jobs::{maintain, sync_together};
pub use options::{CompactionStart, OpenMode, OpenOptions};

use crate::compaction::CompactionControl;
use crate::config::StoreConfig;
use crate::error::Result;
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::fs::{Dir, TimelineFile};
use crate::group::GroupRegistry;
use crate::queue::QueueInner;
use crate::runtime::JobKind;
use crate::sync::{Mutex, rank};
use crate::topic::catalog::INTERNAL;
use crate::topic::{Catalog, TopicInner};

/// Closes the store when the last public handle is dropped. Workers hold only the [`StoreInner`].
pub(crate) struct CloseGuard(pub Arc<StoreInner>);

pub(crate) struct StoreInner {
    pub dir: Dir,
    pub control: Arc<CompactionControl>,
    pub catalog: Arc<Catalog>,
    /// The engine's own topics.
    pub internal: Arc<Catalog>,
    pub groups: Arc<GroupRegistry>,
    /// The store's file as it is on disk. Holding it is the right to change the settings.
    file: Mutex<StoreFile, rank::StoreSettings>,
    /// What this run changes about the stored settings.
    overrides: Option<options::Overrides>,
    workers: workers::Workers,
    conditions: jobs::Conditions,
    /// The lock on the store's directory, until the close.
    lock: Mutex<Option<Box<dyn Any + Send + Sync>>, rank::StoreClose>,
}

impl StoreInner {
    /// The topics that are open, the engine's own among them.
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
        let (next, effective) = (
            StoreFile { config, ..*file },
            options::effective_config(config, self.overrides.as_ref())?,
        );
        self.dir.replace(STORE_FILE, &next.encode())?;
        *file = next;
        self.control.configure(effective);
        self.dir.env.unsynced.set_limit(effective.unsynced_max_bytes);
        self.groups.schedule_all();
        self.workers.adjust(self)
    }

    pub(crate) fn close(self: &Arc<Self>) -> Result<()> {
        let mut lock = self.lock.lock();
        self.control.stop();
        let closed = self.workers.adjust(self).and(self.catalog.close()).and(self.internal.close());
        if let Err(error) = TimelineFile::close(&self.dir) {
            tracing::warn!(%error, "the timeline was not saved, which may delay the next removals");
        }
        // A change of settings that is under way ends before the lock goes.
        drop(self.file.lock());
        self.dir.env.status.close();
        *lock = None;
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
