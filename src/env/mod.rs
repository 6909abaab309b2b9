//! What all parts of one store share: the disk, the clock, the hash of keys, and bounded caches.

mod aside;
mod board;
mod cache;
mod courtesy;
mod dir;
mod errands;
mod holds;
mod litter;
mod output;
mod reserve;
mod source;
mod space;
mod timekeeping;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use event_listener::{Event, EventListener};

pub(crate) use aside::{Duplicate, set_aside_as};
pub(crate) use board::Compacting;
pub(crate) use cache::{Cache, Slot};
pub(crate) use courtesy::Remover;
pub(crate) use dir::{Dir, TEMPORARY};
pub(crate) use errands::Errands;
pub(crate) use holds::{TombstoneHold, TombstoneHolds};
pub(crate) use litter::Unwanted;
pub(crate) use output::Output;
pub(crate) use reserve::Reserve;
pub(crate) use source::{Source, Window};
pub(crate) use space::{Purpose, Reclaimer, Shortage};

use crate::clock::Clock;
use crate::config::Tuning;
use crate::disk::Disk;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Mutex;
use crate::time::{Now, StoreClock, TimelineOrigin};

/// The memory for segments' offset indexes, and for the key index of messages not yet in a run.
const OFFSET_INDEX_MEMORY: usize = 24 << 20;
const KEY_TAIL_MEMORY: usize = 40 << 20;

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

/// The hash of keys, which only ever says where to look.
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

pub(crate) struct Env {
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub hasher: KeyHasher,
    pub tuning: Tuning,
    pub reads: Reads,
    pub read_only: bool,
    pub boot: Option<u64>,
    pub reserve: Reserve,
    pub space: space::Space,
    pub files: Cache,
    pub mappings: Cache,
    pub offset_indexes: Cache,
    pub key_tails: Cache,
    /// How many more queues may map their tails.
    pub tail_permits: AtomicUsize,
    /// Fires when there may be background work that should not wait for the next round.
    pub work: Event,
    pub errands: Errands,
    pub board: board::Board,
    pub courtesy: courtesy::Courtesy,
    /// Set before the store does any work.
    pub holds: OnceLock<Weak<dyn TombstoneHolds>>,
    litter: litter::Litter,
    pub time: StoreClock,
    /// The store's directory.
    path: PathBuf,
    /// Held while the timeline is saved. It is false unless this process holds the store's lock.
    may_save_timeline: Mutex<bool>,
}

/// What an [`Env`] is made from.
#[derive(Clone)]
pub(crate) struct Platform {
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub hash_mask: u64,
    pub tuning: Tuning,
    pub reads: Reads,
    pub max_open_files: usize,
    pub max_mappings: usize,
}

impl Env {
    pub(crate) fn new(
        platform: Platform,
        path: &Path,
        seed: u64,
        read_only: bool,
        reserve: Reserve,
    ) -> Self {
        // A mapped tail takes two mappings, and tails may have half of all.
        let maps_tails = platform.reads == Reads::Mapped && !read_only;
        let tails = if maps_tails { platform.max_mappings / 4 } else { 0 };
        Self {
            boot: platform.disk.boot_id(),
            time: StoreClock::new(platform.clock.clone(), TimelineOrigin::NewStore),
            disk: platform.disk,
            clock: platform.clock,
            hasher: KeyHasher { seed, mask: platform.hash_mask },
            tuning: platform.tuning,
            reads: platform.reads,
            read_only,
            reserve,
            space: space::Space::default(),
            files: Cache::new(platform.max_open_files),
            mappings: Cache::new(platform.max_mappings - 2 * tails),
            offset_indexes: Cache::new(OFFSET_INDEX_MEMORY),
            key_tails: Cache::new(KEY_TAIL_MEMORY),
            tail_permits: AtomicUsize::new(tails),
            work: Event::new(),
            errands: Errands::default(),
            board: board::Board::default(),
            courtesy: courtesy::Courtesy::default(),
            holds: OnceLock::new(),
            litter: litter::Litter::default(),
            path: path.into(),
            may_save_timeline: Mutex::new(!read_only),
        }
    }

    /// The same disk and time, for writing a copy of this store at `path`.
    pub(crate) fn elsewhere(&self, path: &Path) -> Self {
        let (disk, clock, hash_mask) = (self.disk.clone(), self.clock.clone(), self.hasher.mask);
        let platform = Platform {
            disk,
            clock,
            hash_mask,
            tuning: self.tuning,
            reads: Reads::Plain,
            max_open_files: 4,
            max_mappings: 8,
        };
        let env = Self::new(platform, path, self.hasher.seed, false, Reserve::none());
        Self { time: self.time.fork(), ..env }
    }

    pub(crate) fn now(&self) -> Now {
        self.time.now()
    }

    /// The append time that a message would get now.
    #[inline]
    pub(crate) fn stamp(&self) -> u64 {
        self.time.append_time().map_or_else(|| self.now().append_time(), |time| time.time)
    }

    /// The moment on the clock's timer that is `timeout` from now.
    pub(crate) fn deadline(&self, timeout: Duration) -> Duration {
        self.clock.elapsed().saturating_add(timeout)
    }

    /// Blocks until `ready` gives an answer or `deadline` comes. `event` fires when it might.
    pub(crate) fn wait_for<T>(
        &self,
        event: &Event,
        deadline: Duration,
        ready: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        self.wait_on(|| event.listen(), deadline, ready)
    }

    /// The same, for an event that is reached through `listen`.
    pub(crate) fn wait_on<T>(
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
