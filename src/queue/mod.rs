//! One log: append, group commit, read, look-up, recovery and the manifest.
//!
//! A log has three ends. All below `written` is in a file, all below `synced` is on disk, and all
//! below `committed` is shown to readers.
//!
//! Locks are taken in this order: `replicating`, `compacting`, `indexing`, `facts`, the turn to sync,
//! `writer`, `version`.

mod append;
mod arm;
mod backlog;
mod backup;
mod commit;
mod deadline;
mod follow;
mod freshness;
mod indexing;
mod inspect;
mod install;
mod lifecycle;
mod look_up;
mod observe;
mod pending;
mod position;
mod producers;
mod read;
mod recast;
mod repair;
mod retire;
mod role;
mod settle;
mod ship;
mod sync;
mod tail;
mod turn;
mod version;

use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use crossbeam_utils::atomic::AtomicCell;
use event_listener::{Event, EventListener};

pub use append::AppendOptions;
pub(crate) use append::{Draft, Written};
pub(crate) use backlog::Backlog;
pub use backup::BackupReport;
pub(crate) use backup::Growth;
pub(crate) use indexing::IndexWork;
pub use inspect::{CutTail, Recovery};
pub(crate) use install::Copying;
pub(crate) use observe::MAX_TRIES;
pub use pending::{Pending, Waiting};
pub use position::{Checkpoint, Position};
pub(crate) use producers::Likeness;
pub use read::{Messages, MessagesIter, ReadOptions};
pub use repair::QueueRepair;
pub(crate) use repair::{Examination, Relatives, identity_of};
pub(crate) use retire::Pin;
pub use role::{EpochEnd, HostValue, Role};
pub(crate) use version::{Version, View};

use crate::config::{TopicConfig, TopicId};
use crate::env::{Dir, Env, Slot};
use crate::error::Result;
use crate::format::manifest::ManifestState;
use crate::index::BloomFilter;
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering, RwLock};

/// What a log knows of its topic.
pub(crate) struct Context {
    pub id: TopicId,
    pub config: AtomicCell<TopicConfig>,
    pub backlog: Arc<Backlog>,
    /// Counts the times that any of the topic's logs lost messages or the topic changed shape.
    /// Whoever looks at several logs knows from it that they fit together.
    pub changes: AtomicU64,
    /// Fires when a log's start has moved, after `changes` has risen for that.
    pub trimmed: Event,
    /// Counts the times that any of the topic's logs may have taken written messages back.
    pub cuts: AtomicU64,
}

/// A queue's ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offsets {
    /// Retention and trimming have dropped everything below this. Compaction never moves it.
    pub start: u64,
    /// The end of what is committed, which is the end that readers see.
    pub end: u64,
    /// The end of what is on disk.
    pub synced: u64,
    /// The next offset that will be assigned.
    pub written: u64,
}

pub(crate) struct Log {
    pub number: u32,
    /// The queue's own random number, which each of its files repeats.
    pub identity: u64,
    pub dir: Arc<Dir>,
    pub context: Arc<Context>,
    me: Weak<Log>,

    version: RwLock<Arc<Version>>,
    writer: Mutex<append::Writer>,
    syncing: turn::Turn,
    /// The manifest as last committed, less its segments. Holding it is the right to commit.
    facts: Mutex<ManifestState>,
    indexing: Mutex<()>,
    /// Held alone while the compactor syncs or indexes, and shared by look-ups that do so.
    compacting: RwLock<()>,
    /// Shared by compactors while they remove retired files.
    sweeping: RwLock<()>,
    /// Held while its role or high watermark changes, and while a follower's end moves.
    replicating: Mutex<()>,
    marks: tail::MarksFile,
    retired: Mutex<retire::Retired>,
    /// For each time that a suffix may have been taken back, the offset below which nothing was.
    cuts: Mutex<Vec<u64>>,
    failed_batches: Mutex<producers::FailedBatches>,

    written: AtomicU64,
    synced: AtomicU64,
    /// The end of what was, or could be, acknowledged under its durability.
    acknowledged: AtomicU64,
    /// The host's, or `u64::MAX` if the host has not taken it over.
    high_watermark: AtomicU64,
    /// The manifest's generation, for those who cannot wait for `facts`.
    generation: AtomicU64,
    /// The last rewrite number that was given out.
    rewrites: AtomicU64,
    /// In a read-only store, the fingerprint of its files when they were last looked at.
    observed: AtomicU64,
    /// Whether a segment was made or sealed since the last commit.
    unlisted: AtomicBool,
    /// Whether anyone has looked a key up, which makes the key index worth its upkeep.
    looked_up: AtomicBool,
    /// Whether a burst of appends has gone on for so long that the key index no longer waits.
    long_burst: AtomicBool,
    /// Once it is sealed and often passed through: which keys it may have.
    filter: Slot<Arc<BloomFilter>>,
    unfiltered_look_ups: std::sync::atomic::AtomicU32,
    /// Whether the queue has children.
    finished: AtomicBool,
    /// Fires when an end moves, and when the log fails or closes.
    changed: Event,
    /// Whether anyone has listened for that since it last fired.
    watched: AtomicBool,
}

impl Log {
    #[inline]
    pub(crate) fn env(&self) -> &Env {
        &self.dir.env
    }

    #[inline]
    pub(crate) fn config(&self) -> TopicConfig {
        self.context.config.load()
    }

    #[inline]
    pub(crate) fn committed(&self) -> u64 {
        self.acknowledged.load(Ordering::Acquire).min(self.high_watermark.load(Ordering::Acquire))
    }

    pub(crate) fn synced(&self) -> u64 {
        self.synced.load(Ordering::Acquire)
    }

    pub(crate) fn written(&self) -> u64 {
        self.written.load(Ordering::Acquire)
    }

    /// Whether the host's high watermark hides messages that are otherwise acknowledged.
    pub(crate) fn is_held_by_host(&self) -> bool {
        self.high_watermark.load(Ordering::Acquire) < self.acknowledged.load(Ordering::Acquire)
    }

    pub(crate) fn offsets(&self) -> Result<Offsets> {
        let view = self.view()?;
        Ok(Offsets {
            start: view.version.horizons.log_start,
            end: view.end,
            synced: self.synced(),
            written: self.written(),
        })
    }

    /// Fires at the next move of an end, and at a failure, a seal or a close.
    pub(crate) fn listen(&self) -> EventListener {
        let listener = self.changed.listen();
        self.watched.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        listener
    }

    /// Firing takes a lock even if nobody listens. With the two fences, either a listener sees the
    /// change when it looks, or its flag is seen here.
    #[inline]
    fn notify(&self) {
        fence(Ordering::SeqCst);
        if self.watched.load(Ordering::Relaxed) && self.watched.swap(false, Ordering::SeqCst) {
            self.changed.notify(usize::MAX);
        }
    }
}
