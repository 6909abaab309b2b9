//! The store's journal, in which one sync makes the appends of many queues durable.
//!
//! It holds copies of the unsynced ends of segments, and only recovery reads it. A full file is
//! *retired* once those segments are synced, and is then reused. The journal knows nothing of logs:
//! its callers say what to write, and which queues no longer need it.
//!
//! [`Journal`] has the files in their states. [`file`](mod@file) writes one, [`manifest`] lists
//! them durably, [`retirement`] frees them, and [`replay`] reads them back.

mod file;
mod manifest;
mod replay;
mod retirement;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use file::{ActiveFile, ClosedFile};
use manifest::JournalManifest;
pub(crate) use replay::{JournalDamage, JournaledSegment, JournaledSegments, Replay};
pub(crate) use retirement::{Retire, Retirement};

use crate::error::{Error, Result};
use crate::format::envelope::FormatVersion;
use crate::format::journal::{FrameBuilder, MANIFEST_NAME, encode_manifest};
use crate::fs::{Dir, Purpose};
use crate::runtime::{JobKind, NEVER, Subject};
use crate::sync::{Mutex, rank};

pub(crate) struct Journal {
    dir: Dir,
    state: Mutex<JournalState, rank::Journal>,
    manifest: JournalManifest,
    retiring: Mutex<(), rank::JournalRetirement>,
}

#[derive(Default)]
struct JournalState {
    is_writable: bool,
    active: Option<ActiveFile>,
    /// Listed and empty, so that moving on to it needs no sync.
    spare: Option<ActiveFile>,
    closed: Vec<Arc<ClosedFile>>,
    /// The queues whose bytes are left in files that were retired and not yet erased.
    unerased: HashSet<u64>,
    /// The deleted queues that files still hold. Beside a topic that will not open, whose queues
    /// are unknown, they would otherwise have to be kept.
    deleted: HashSet<u64>,
    /// When all that the files hold must go, by [`Clock::elapsed`](crate::clock::Clock::elapsed).
    erase_at: Option<Duration>,
    /// In a read-only store, the files as they were last read.
    last_read: Option<Replay>,
}

/// Why a frame is not durable.
pub(crate) enum FrameError {
    /// The journal has no room until a file is retired.
    Full,
    /// It cannot be written just now. That is no harm, since the segments can be synced instead.
    Unavailable(Option<Error>),
    SyncFailed(Error),
}

/// How a read-only store gets the journal's content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reread {
    /// An earlier read will do.
    IfNeeded,
    Always,
}

impl Journal {
    /// Gives the store in `dir` a journal with no files.
    pub(crate) fn create(dir: &Dir) -> Result<()> {
        dir.replace(MANIFEST_NAME, &encode_manifest(&[]))
    }

    /// Opens the journal of the store in `dir`. Files that an earlier process left are never
    /// written again, and stay until all their queues are recovered.
    pub(crate) fn open(store: &Dir, version: FormatVersion) -> Result<Self> {
        let (dir, mut state) = (store.env.root(), JournalState::default());
        if !dir.env.read_only {
            let (replay, damage) = Replay::read(&dir, version)?;
            damage.map_or(Ok(()), |damage| Err(damage.error))?;
            state.closed = replay.into_files().map(ClosedFile::inherited).map(Arc::new).collect();
            state.is_writable = version >= FormatVersion::V2;
        }
        let manifest = JournalManifest::new(state.closed.iter().map(|file| file.id), version);
        let journal = Self { dir, state: Mutex::new(state), manifest, retiring: Mutex::default() };
        if !journal.dir.env.read_only {
            journal.manifest.remove_unlisted(&journal.dir)?;
        }
        Ok(journal)
    }

    /// What a queue's recovery needs of the journal.
    pub(crate) fn replay(&self, queue_id: u64) -> Result<Replay> {
        let mut state = self.state.lock();
        if state.active.as_ref().is_some_and(|active| active.queues.contains(&queue_id)) {
            self.close_active(&mut state);
        }
        let files: Vec<_> = state.closed.iter().filter(|it| it.holds(queue_id)).cloned().collect();
        drop(state);
        files.iter().map(|file| file.contents(&self.dir)).collect()
    }

    /// In a read-only store, the journal as its writer has left it, or has it now.
    pub(crate) fn read(&self, reread: Reread) -> Result<Replay> {
        let mut state = self.state.lock();
        if let (Some(replay), Reread::IfNeeded) = (&state.last_read, reread) {
            return Ok(replay.clone());
        }
        let (replay, damage) = Replay::read(&self.dir, self.manifest.version)?;
        damage.map_or(Ok(()), |damage| Err(damage.error))?;
        Ok(state.last_read.insert(replay).clone())
    }

    /// Lets go of what [`Self::read`] has kept, which holds files that their writer may remove.
    pub(crate) fn forget_read(&self) {
        self.state.lock().last_read = None;
    }

    /// Writes a frame and syncs it, and empties `frame`. Its bytes are to be erased within
    /// `keep_for`, which is asked at a moment when no erasure can begin.
    pub(crate) fn write(
        &self,
        frame: &mut FrameBuilder,
        keep_for: impl FnOnce() -> Duration,
    ) -> Result<(), FrameError> {
        let (mut state, env) = (self.state.lock(), &self.dir.env);
        let mut active = self.take_writable_file(&mut state).inspect_err(|_| frame.truncate(0))?;
        self.erase_within(&mut state, keep_for().min(env.tuning.journal_max_age));
        let written = active.write(&self.dir, frame);
        let is_finished = active.is_finished(env);
        state.active = Some(active);
        if is_finished {
            self.close_active(&mut state);
        }
        written
    }

    fn take_writable_file(&self, state: &mut JournalState) -> Result<ActiveFile, FrameError> {
        // On a disk that is nearly full, it must leave all room to the queues.
        if !state.is_writable || self.dir.env.space.was_low() {
            return Err(FrameError::Unavailable(None));
        }
        if let Some(file) = state.active.take().or_else(|| state.spare.take()) {
            return Ok(file);
        }
        if state.closed.iter().filter(|file| !file.is_retained).count() > 1 {
            return Err(FrameError::Full);
        }
        let file = ActiveFile::create(&self.dir, self.manifest.next_id(&self.dir), Purpose::Data);
        let file = file.map_err(FrameError::unavailable)?;
        if let Err(error) = self.manifest.commit(&self.dir, &[], &[file.id]) {
            // The manifest may list it, so it goes the way of all others.
            state.active = Some(file);
            self.close_active(state);
            return Err(FrameError::unavailable(error));
        }
        Ok(file)
    }

    fn close_active(&self, state: &mut JournalState) {
        state.closed.extend(state.active.take().map(|active| Arc::new(active.close())));
        self.schedule(Duration::ZERO);
    }

    fn erase_within(&self, state: &mut JournalState, delay: Duration) {
        let deadline = self.dir.env.deadline(delay);
        if state.erase_at.is_none_or(|earlier| deadline < earlier) {
            state.erase_at = Some(deadline);
            self.schedule(delay);
        }
    }

    /// Has the background erase all that the journal holds, if it holds anything.
    pub(crate) fn erase_soon(&self) {
        let mut state = self.state.lock();
        if state.erase_at.is_some() || !state.closed.is_empty() {
            self.erase_within(&mut state, Duration::ZERO);
        }
    }

    fn schedule(&self, delay: Duration) {
        if delay != NEVER {
            self.dir.env.scheduler.schedule(JobKind::Writeback, &Subject::Journal, delay);
        }
    }

    /// Whether any of its files may have bytes of one of these queues.
    pub(crate) fn holds_any(&self, mut queue_ids: impl Iterator<Item = u64>) -> bool {
        let _retiring = self.retiring.lock();
        let state = self.state.lock();
        queue_ids.any(|id| state.unerased.contains(&id) || state.holds(id))
    }

    /// Notes that these queues are gone for good.
    pub(crate) fn forget_queues(&self, queue_ids: impl Iterator<Item = u64>) {
        let mut state = self.state.lock();
        let held: Vec<_> = queue_ids.filter(|id| state.holds(*id)).collect();
        state.deleted.extend(held);
    }

    /// Takes no more frames. The next retirement of all files leaves none behind.
    pub(crate) fn stop_writes(&self) {
        self.state.lock().is_writable = false;
    }
}

impl JournalState {
    fn holds(&self, queue_id: u64) -> bool {
        self.active.as_ref().is_some_and(|active| active.queues.contains(&queue_id))
            || self.closed.iter().any(|file| file.holds(queue_id))
    }
}

impl FrameError {
    fn unavailable(error: Error) -> Self {
        tracing::debug!(%error, "the journal cannot be written, so queues are synced one by one");
        Self::Unavailable(Some(error))
    }
}
