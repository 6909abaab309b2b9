//! What all parts of one store share. It only holds them: each part owns its state and its lock.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use event_listener::EventListener;

use super::decisions::Decisions;
use super::memtable_budget::MemtableBudget;
use super::space::DiskSpace;
use super::status_file::StatusWriter;
use super::unsynced::UnsyncedBytes;
use super::{Cache, Dir, TimelineFile};
use crate::clock::Clock;
use crate::config::{StoreConfig, Tuning};
use crate::disk::Disk;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::runtime::{BlockingPool, IoWorker, Scheduler, Throttle};
use crate::time::{AppendTime, Now, StoreClock, TimelineOrigin};

/// How stored bytes are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reads {
    /// From mapped files, with no copy. A device that fails, or another process that shortens a
    /// mapped file, then raises a signal instead of an error. Systems other than Unix read plainly.
    #[default]
    Mapped,
    /// With a system call and a copy, so that every fault is an error. Appends map nothing either.
    Plain,
}

/// The hash of keys. It only says where to look: keys are always compared whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyHasher {
    pub seed: u64,
    /// The bits that are kept. A test keeps none, so that all keys collide.
    pub mask: u64,
}

impl KeyHasher {
    #[inline(always)]
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(key, self.seed) & self.mask
    }
}

/// The machine that a store runs on, real or simulated, and its limits.
#[derive(Clone)]
pub(crate) struct Platform {
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub tuning: Tuning,
    pub hash_mask: u64,
    pub reads: Reads,
    pub max_open_files: usize,
    pub max_mappings: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EnvMode {
    /// This process holds the store's lock, and writes it.
    Primary,
    /// This process only reads the store, perhaps beside a primary.
    Secondary,
    /// The directory is a backup that is being written. It has no reserve and no status file.
    Backup,
}

pub(crate) struct Env {
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub time: Arc<StoreClock>,
    pub tuning: Tuning,
    pub hasher: KeyHasher,
    pub reads: Reads,
    pub read_only: bool,
    pub boot_id: Option<u64>,
    pub scheduler: Arc<Scheduler>,
    pub throttle: Throttle,
    pub io_worker: IoWorker,
    pub blocking: Arc<BlockingPool>,
    pub space: DiskSpace,
    pub unsynced: UnsyncedBytes,
    pub decisions: Decisions,
    pub status: StatusWriter,
    pub timeline: TimelineFile,
    pub files: Cache,
    pub mappings: Cache,
    pub offset_indexes: Cache,
    pub filters: Cache,
    pub memtables: MemtableBudget,
    /// How many more queues may map their active segment for writing.
    pub write_mapping_permits: AtomicUsize,
    path: PathBuf,
}

impl Env {
    /// The directory of the store at `path`, whose keys are hashed with `seed`.
    pub(crate) fn open(platform: Platform, path: &Path, seed: u64, mode: EnvMode) -> Dir {
        let time = StoreClock::new(platform.clock.clone(), TimelineOrigin::NewStore);
        Self::with_time(platform, path, seed, mode, Arc::new(time))
    }

    /// The directory of a backup of this store, on the same disk and clock.
    pub(crate) fn for_backup(&self, path: &Path) -> Dir {
        let platform = Platform {
            disk: self.disk.clone(),
            clock: self.clock.clone(),
            tuning: self.tuning,
            hash_mask: self.hasher.mask,
            reads: Reads::Plain,
            max_open_files: 4,
            max_mappings: 8,
        };
        let time = Arc::new(self.time.fork());
        let dir = Self::with_time(platform, path, self.hasher.seed, EnvMode::Backup, time);
        Dir { owner: format!("backup {}", path.display()), ..dir }
    }

    fn with_time(
        platform: Platform,
        path: &Path,
        seed: u64,
        mode: EnvMode,
        time: Arc<StoreClock>,
    ) -> Dir {
        let Platform { disk, clock, tuning, reads, max_mappings, .. } = platform;
        let read_only = mode == EnvMode::Secondary;
        // A permit stands for two mappings, and permits may have half of all.
        let permits = if reads == Reads::Mapped && !read_only { max_mappings / 4 } else { 0 };
        let scheduler = Arc::new(Scheduler::new(clock.clone()));
        let store = (mode != EnvMode::Backup).then_some(path);
        let env = Self {
            hasher: KeyHasher { seed, mask: platform.hash_mask },
            boot_id: disk.boot_id(),
            throttle: Throttle::new(clock.clone(), time.clone(), tuning),
            io_worker: IoWorker::default(),
            blocking: BlockingPool::new(tuning.blocking_threads),
            space: DiskSpace::new(disk.clone(), scheduler.clone(), store),
            unsynced: UnsyncedBytes::default(),
            decisions: Decisions::new(scheduler.clone()),
            status: StatusWriter::default(),
            timeline: TimelineFile::default(),
            files: Cache::new(platform.max_open_files),
            mappings: Cache::new(max_mappings - 2 * permits),
            offset_indexes: Cache::new(tuning.offset_index_cache_bytes),
            filters: Cache::new(tuning.filter_cache_bytes),
            memtables: MemtableBudget::new(scheduler.clone()),
            write_mapping_permits: AtomicUsize::new(permits),
            path: path.into(),
            disk,
            clock,
            time,
            tuning,
            reads,
            read_only,
            scheduler,
        };
        Arc::new(env).root()
    }

    /// The store's own directory.
    pub(crate) fn root(self: &Arc<Self>) -> Dir {
        Dir::new(self.clone(), self.path.clone(), format!("store {}", self.path.display()))
    }

    /// Takes over the settings that bound what writers may leave to the background.
    pub(crate) fn configure(&self, config: &StoreConfig) {
        self.unsynced.set_limit(config.unsynced_max_bytes);
        self.memtables.set_limit(config.index_memory_bytes.min(self.tuning.max_index_memory_bytes));
    }

    pub(crate) fn now(&self) -> Now {
        self.time.now()
    }

    /// The time for an append. After a step of the clock, it first saves the timeline.
    #[inline]
    pub(crate) fn append_time(self: &Arc<Self>) -> Result<AppendTime> {
        loop {
            if let Some(time) = self.time.append_time() {
                return Ok(time);
            }
            self.check_writable()?;
            let saved = TimelineFile::save_if_due(&self.root());
            saved.map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        }
    }

    /// The value that [`Clock::elapsed`] will have `timeout` from now.
    pub(crate) fn deadline(&self, timeout: Duration) -> Duration {
        self.clock.elapsed().saturating_add(timeout)
    }

    /// Blocks until `ready` gives an answer or `deadline` comes. `listen` fires when it might.
    pub(crate) fn wait_for<T>(
        &self,
        listen: impl Fn() -> EventListener,
        deadline: Duration,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        loop {
            let listener = listen();
            let answer = ready();
            if answer.is_some() || self.clock.elapsed() >= deadline {
                return answer;
            }
            self.clock.wait(listener, deadline);
        }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.read_only {
            return Err(Error::new(ErrorKind::ReadOnly, "the store is open only for reading"));
        }
        Ok(())
    }
}
