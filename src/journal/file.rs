//! One file of the journal: while it takes frames, and afterwards.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use super::FrameError;
use super::replay::FileContents;
use crate::disk::File;
use crate::error::{Error, IoContext, Result};
use crate::format::journal::{FrameBuilder, JournalFileId};
use crate::fs::{Dir, Env, Purpose};

const BLOCK_BYTES: u64 = 4 << 10;

pub(super) struct ActiveFile {
    pub id: JournalFileId,
    /// The ids of the queues that have entries in it.
    pub queues: HashSet<u64>,
    file: Arc<dyn File>,
    /// The end of its frames.
    len: u64,
    allocated: u64,
    /// After a failed write or sync, a later frame would make the gap before it look like damage.
    has_failed: bool,
    purpose: Purpose,
}

/// A file that takes no more frames, and that its queues may still need.
pub(super) struct ClosedFile {
    pub id: JournalFileId,
    pub queues: HashSet<u64>,
    pub file: Arc<dyn File>,
    /// Its allocated length, if it can be used again.
    pub reusable: Option<u64>,
    /// Whether it waits for the recovery of queues, and so must not keep others from the journal.
    pub is_retained: bool,
    contents: OnceLock<Arc<FileContents>>,
}

impl ActiveFile {
    /// Makes an empty file whose name is durable.
    pub(super) fn create(dir: &Dir, id: JournalFileId, purpose: Purpose) -> Result<Self> {
        dir.env.space.admit(Purpose::Records, 0)?;
        let file = dir.create(&id.file_name())?;
        dir.sync().inspect_err(|_| _ = dir.remove(&id.file_name()))?;
        Ok(Self { purpose, ..Self::empty(id, file, 0) })
    }

    /// A file with no frame under the salt of `id`.
    pub(super) fn empty(id: JournalFileId, file: Arc<dyn File>, allocated: u64) -> Self {
        Self {
            id,
            queues: HashSet::new(),
            file,
            len: 0,
            allocated,
            has_failed: false,
            purpose: Purpose::Data,
        }
    }

    /// Writes a frame and syncs it, and empties `frame`. Each is synced before the next is written,
    /// so a reader knows that any frame but the last was synced.
    pub(super) fn write(&mut self, dir: &Dir, frame: &mut FrameBuilder) -> Result<(), FrameError> {
        self.queues.extend(frame.entries().iter().map(|entry| entry.queue_id));
        let (id, at) = (self.id, self.len);
        let path = || dir.path.join(id.file_name());
        frame.finish(id.salt, at, |bytes| {
            self.allocate(dir, bytes.len() as u64).map_err(FrameError::unavailable)?;
            self.has_failed = true;
            let written = self.file.write_at(at, bytes);
            written.map_err(|it| FrameError::unavailable(Error::io("write", &path(), it)))?;
            let synced = self.file.sync();
            synced.map_err(|it| FrameError::SyncFailed(Error::io("sync", &path(), it)))?;
            (self.len, self.has_failed) = (at + bytes.len() as u64, false);
            Ok(())
        })
    }

    /// Makes room for a frame, and writes zeros ahead of it. The first write to a preallocated
    /// block changes the file's extents, and each sync would otherwise have to store those too.
    fn allocate(&mut self, dir: &Dir, bytes: u64) -> Result<()> {
        let (needed, tuning) = (self.len + bytes, &dir.env.tuning);
        if needed <= self.allocated {
            return Ok(());
        }
        let is_small = bytes < tuning.journal_max_sync_bytes && self.purpose == Purpose::Data;
        let step = tuning.zero_fill_bytes.max(16 * bytes).min(self.allocated);
        let end = (needed + if is_small { step } else { 0 }).min(self.limit(&dir.env)).max(needed);
        let range = self.allocated..end.next_multiple_of(BLOCK_BYTES);
        dir.env.space.admit(self.purpose, range.end - range.start)?;
        let allocated = self.file.allocate(range.clone());
        allocated.io_context("reserve space in", &dir.path.join(self.id.file_name()))?;
        self.file.zero_fill(needed..range.end);
        self.allocated = range.end;
        Ok(())
    }

    /// Retiring it costs a sync for each queue, so it takes what makes a sync worthwhile for each.
    fn limit(&self, env: &Env) -> u64 {
        let tuning = &env.tuning;
        let bytes = self.queues.len() as u64 * tuning.journal_max_sync_bytes;
        env.space.segment_limit(bytes.clamp(tuning.journal_min_bytes, tuning.journal_max_bytes))
    }

    pub(super) fn is_finished(&self, env: &Env) -> bool {
        self.has_failed || self.len >= self.limit(env)
    }

    pub(super) fn close(self) -> ClosedFile {
        let Self { id, queues, file, allocated, has_failed, .. } = self;
        let (reusable, contents) = ((!has_failed).then_some(allocated), OnceLock::new());
        ClosedFile { id, queues, file, reusable, is_retained: false, contents }
    }
}

impl ClosedFile {
    /// A file that an earlier process has left.
    pub(super) fn inherited(contents: Arc<FileContents>) -> Self {
        let (id, queues, file) = (contents.id, contents.queues().collect(), contents.file.clone());
        Self { id, queues, file, reusable: None, is_retained: true, contents: contents.into() }
    }

    pub(super) fn retained(self) -> Self {
        Self { reusable: None, is_retained: true, ..self }
    }

    /// A copy that nothing needs, and that the manifest may list.
    pub(super) fn abandoned(self) -> Self {
        Self { queues: HashSet::new(), ..self }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_retained && self.queues.is_empty()
    }

    pub(super) fn holds(&self, queue_id: u64) -> bool {
        self.queues.contains(&queue_id)
    }

    /// It is read when it is first needed.
    pub(super) fn contents(&self, dir: &Dir) -> Result<Arc<FileContents>> {
        if let Some(contents) = self.contents.get() {
            return Ok(contents.clone());
        }
        let (contents, damage) = FileContents::read(dir, self.id, self.file.clone())?;
        damage.map_or(Ok(()), Err)?;
        Ok(self.contents.get_or_init(|| Arc::new(contents)).clone())
    }
}
