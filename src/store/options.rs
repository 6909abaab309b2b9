//! How to open a store.

use std::sync::Arc;

use crate::clock::RealClock;
use crate::config::{StoreConfig, Tuning};
use crate::debug::impl_debug;
use crate::disk::RealDisk;
use crate::error::Result;
use crate::fs::{Platform, Reads};

/// Below these, one compaction would close and open its own files at every step.
const MIN_OPEN_FILES: usize = 4;
const MIN_MAPPINGS: usize = 8;

/// What one run changes about the stored settings.
#[derive(Clone)]
pub(super) struct Overrides(Arc<dyn Fn(StoreConfig) -> StoreConfig + Send + Sync>);

impl Overrides {
    pub(super) fn apply(&self, stored: StoreConfig) -> Result<StoreConfig> {
        let config = (self.0)(stored);
        config.validate().map(|()| config)
    }
}

/// What an open may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenMode {
    /// Write the store, and create it if there is none.
    #[default]
    Create,
    /// Write the store, which must be there.
    Existing,
    /// Only read it, beside any process that writes it. This takes no lock, changes no file, and
    /// starts no thread. It shows the topics that are there at the open, each with what was
    /// committed then, until [`Topic::refresh`](crate::Topic::refresh) is called.
    ///
    /// Files that the writer removes stay readable as far as `max_mappings` allows, and for
    /// unsynced messages `max_open_files`. A read that finds its file gone anyway fails with
    /// [`Stale`](crate::ErrorKind::Stale), and works after a refresh.
    ReadOnly,
}

/// How background compaction starts out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompactionStart {
    /// It runs when it is due.
    #[default]
    Running,
    /// As after [`Store::pause_compaction`](crate::Store::pause_compaction).
    Paused,
}

/// How to open a store. None of this is stored.
///
/// ```
/// use lastword::{OpenMode, Reads, Store};
///
/// # let dir = tempfile::tempdir()?;
/// let writer = Store::options().reads(Reads::Plain).max_open_files(512).open(dir.path())?;
/// let reader = Store::options().mode(OpenMode::ReadOnly).open(dir.path())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct OpenOptions {
    pub(crate) mode: OpenMode,
    pub(super) compaction: CompactionStart,
    pub(super) overrides: Overrides,
    pub(super) awaits_tombstone_holds: bool,
    platform: Platform,
    /// A simulated disk gives each open a new connection, as to a new process.
    #[cfg(feature = "sim")]
    simulated: Option<crate::sim::SimDisk>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            mode: OpenMode::default(),
            compaction: CompactionStart::default(),
            overrides: Overrides(Arc::new(|stored| stored)),
            awaits_tombstone_holds: false,
            platform: Platform {
                disk: Arc::new(RealDisk),
                clock: Arc::new(RealClock::new()),
                hash_mask: u64::MAX,
                tuning: Tuning::DEFAULT,
                reads: Reads::default(),
                max_open_files: 128,
                max_mappings: 32_768,
            },
            #[cfg(feature = "sim")]
            simulated: None,
        }
    }
}

impl OpenOptions {
    /// What the open may do.
    pub fn mode(self, mode: OpenMode) -> Self {
        Self { mode, ..self }
    }

    /// Whether background compaction starts out paused.
    pub fn compaction(self, compaction: CompactionStart) -> Self {
        Self { compaction, ..self }
    }

    /// Keeps all tombstones, as a group that has read nothing does, until the host has called
    /// [`Store::set_tombstone_holds`](crate::Store::set_tombstone_holds).
    pub fn await_tombstone_holds(self) -> Self {
        Self { awaits_tombstone_holds: true, ..self }
    }

    /// Changes the stored settings for this run alone. It replaces any earlier `change`.
    pub fn config(
        self,
        change: impl Fn(StoreConfig) -> StoreConfig + Send + Sync + 'static,
    ) -> Self {
        Self { overrides: Overrides(Arc::new(change)), ..self }
    }

    /// How stored bytes are read.
    pub fn reads(mut self, reads: Reads) -> Self {
        self.platform.reads = reads;
        self
    }

    /// How many descriptors are kept open between uses: 128 by default, and at least 4. Each
    /// busy thread may hold a few more.
    pub fn max_open_files(mut self, limit: usize) -> Self {
        self.platform.max_open_files = limit.max(MIN_OPEN_FILES);
        self
    }

    /// How many mappings are kept between uses: 32,768 by default, and at least 8. Bytes that a
    /// reader holds keep theirs.
    pub fn max_mappings(mut self, limit: usize) -> Self {
        self.platform.max_mappings = limit.max(MIN_MAPPINGS);
        self
    }

    /// The disk and the clock for one open.
    pub(crate) fn platform(&self) -> Platform {
        let platform = self.platform.clone();
        #[cfg(feature = "sim")]
        if let Some(disk) = &self.simulated {
            return Platform { disk: disk.shared(), ..platform };
        }
        // On other systems a mapping cannot extend past its file's end, and prevents truncation.
        if cfg!(unix) { platform } else { Platform { reads: Reads::Plain, ..platform } }
    }
}

/// These need the `sim` feature.
#[cfg(feature = "sim")]
impl OpenOptions {
    /// Runs the store on a simulated disk.
    pub fn disk(self, disk: &crate::sim::SimDisk) -> Self {
        Self { simulated: Some(disk.clone()), ..self }
    }

    /// Runs the store on a simulated clock.
    pub fn clock(mut self, clock: &crate::sim::SimClock) -> Self {
        self.platform.clock = clock.shared();
        self
    }

    /// Gives every key the same hash, to show that nothing trusts a hash alone.
    pub fn constant_key_hash(self) -> Self {
        self.hash_mask(0)
    }

    pub(crate) fn hash_mask(mut self, mask: u64) -> Self {
        self.platform.hash_mask = mask;
        self
    }

    /// Makes the engine's internal buffers and thresholds tiny, so that a small test reaches the
    /// code that handles their overflow.
    pub fn small_tuning(self) -> Self {
        self.tuning(Tuning::SMALL)
    }

    pub(crate) fn tuning(mut self, tuning: Tuning) -> Self {
        self.platform.tuning = tuning;
        self
    }
}

impl_debug!(OpenOptions, |it| { mode: it.mode, compaction: it.compaction });
