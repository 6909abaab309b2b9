//! A store: its topics and groups, the lock, the settings and the background threads.

mod background;
mod backup;
mod nesting;
mod open;
mod options;
mod repair;
mod segment_file;
mod space;

use std::any::Any;
use std::sync::Arc;

pub use options::{CompactionStart, OpenMode, OpenOptions};
pub use repair::RepairMode;
pub use segment_file::{BatchInfo, SegmentFile};

use crate::compaction::Control;
use crate::config::StoreConfig;
use crate::env::Dir;
use crate::error::Result;
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::group::GroupRegistry;
use crate::queue::{Backlog, Log};
use crate::sync::Mutex;
use crate::topic::{Catalog, TopicInner};

/// Closes the store when the last handle goes. The store's own threads hold only the [`StoreInner`].
pub(crate) struct CloseGuard(pub Arc<StoreInner>);

pub(crate) struct StoreInner {
    pub dir: Dir,
    pub control: Arc<Control>,
    backlog: Arc<Backlog>,
    pub catalog: Arc<Catalog>,
    /// The engine's own topics.
    internal: Arc<Catalog>,
    pub groups: Arc<GroupRegistry>,
    /// The store's file as it is on disk. Holding it is the right to change the settings.
    file: Mutex<StoreFile>,
    /// What this run changes about the stored settings.
    overrides: Option<options::Overrides>,
    threads: Mutex<background::Threads>,
    /// Taken at close.
    lock: Mutex<Option<Box<dyn Any + Send + Sync>>>,
}

/// Starts all the writes before it waits for any.
pub(crate) fn sync_together<'a>(logs: impl Iterator<Item = &'a Log> + Clone) -> Result<()> {
    logs.clone().skip(1).for_each(Log::start_writeback);
    logs.map(Log::sync).fold(Ok(()), Result::and)
}

impl StoreInner {
    /// The topics that are open, the engine's own among them.
    pub(crate) fn topics(&self) -> Vec<Arc<TopicInner>> {
        [&self.catalog, &self.internal].into_iter().flat_map(|catalog| catalog.topics()).collect()
    }

    /// Brings what readers in other processes are told up to date.
    pub(crate) fn show_status(&self) {
        let notes = self.catalog.topics().iter().flat_map(|core| core.notes()).collect();
        self.dir.env.show(|it| (it.paused, it.queues) = (self.control.is_paused(), notes));
    }

    pub(crate) fn alter(
        self: &Arc<Self>,
        change: impl FnOnce(&mut StoreConfig) -> Result<()>,
    ) -> Result<()> {
        self.dir.env.check_writable()?;
        let mut file = self.file.lock();
        self.catalog.check_open()?;
        let next = StoreFile { config: file.config.changed_by(change)?, ..*file };
        next.config.validate()?;
        let in_force = options::in_force(next.config, self.overrides.as_ref())?;
        self.dir.replace(STORE_FILE, &next.encode())?;
        *file = next;
        self.control.configure(in_force);
        self.backlog.set_limit(in_force.unsynced_max_bytes);
        self.adjust_threads()
    }

    pub(crate) fn close(&self) -> Result<()> {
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

impl Drop for CloseGuard {
    fn drop(&mut self) {
        if let Err(error) = self.0.close() {
            tracing::error!(%error, "a store that was dropped did not close cleanly");
        }
    }
}
