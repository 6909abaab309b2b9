//! One data file of a queue.
//!
//! A [`Segment`] is open while it can grow, and sealed once it is closed and synced. A [`cursor`]
//! reads its batches, starting from an entry of its [`offset_index`], and a [`LogSlice`] reads a
//! range of offsets across several segments. [`builder`] writes a new segment from stored messages,
//! and [`salvage`] finds what is intact in a damaged one. Nothing here knows of the log.

mod builder;
mod cursor;
mod max_timestamp;
mod offset_index;
mod salvage;
mod slice;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub(crate) use builder::SegmentBuilder;
pub(crate) use cursor::{BatchPos, SegmentCursor, VerifiedBatch};
pub(crate) use max_timestamp::max_timestamp;
pub(crate) use salvage::{DamagedRange, IntactRange, KnownSize, Salvage, UnendedTransactions};
pub(crate) use slice::LogSlice;

use crate::disk::Access;
use crate::error::{Error, ErrorKind, Result};
use crate::format::DecodeError;
use crate::format::batch::BatchHeader;
use crate::format::manifest::SegmentMeta;
use crate::format::offset_index::{OffsetIndexBuilder, OffsetIndexEntry};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, SegmentSummary};
use crate::fs::{CacheSlot, CachedFile, Cleanup, Dir, Patch, Reads};
use crate::sync::Mutex;

pub(crate) struct Segment {
    pub id: SegmentId,
    pub salt: u64,
    /// No offset in it is lower.
    pub base: u64,
    pub file: Arc<CachedFile>,
    /// Set once the segment is closed and synced, after which it never changes.
    sealed: std::sync::OnceLock<SegmentSummary>,
    open: Mutex<Option<OpenState>>,
    /// While it is open, the length that is known to be synced.
    synced_len: AtomicU64,
    /// A sealed segment's offset index, while it is cached.
    cached_index: CacheSlot<Arc<[OffsetIndexEntry]>>,
    /// Whether the file's header was verified to be this segment's.
    identified: AtomicBool,
    /// The first damage that a read has met in it.
    damage: std::sync::OnceLock<Error>,
    is_stale: fn(&Self) -> bool,
}

/// The state of a segment that is not yet sealed.
struct OpenState {
    index: OffsetIndexBuilder,
    /// The prefix that is known to be durable, including the file's directory entry.
    synced: Option<SegmentSummary>,
    /// The prefix that is known to be durable with the help of the journal. It is never shorter.
    durable: Option<SegmentSummary>,
}

impl Segment {
    /// A segment that is already sealed on disk.
    pub(crate) fn sealed(dir: &Arc<Dir>, meta: SegmentMeta) -> Self {
        Self { sealed: meta.summary.into(), ..Self::new(dir, meta, 0, dir.env.reads) }
    }

    /// A prefix of a sealed segment, as another segment that shares the file.
    pub(crate) fn prefix(&self, summary: SegmentSummary) -> Self {
        Self { file: self.file.clone(), ..Self::sealed(self.dir(), self.meta(summary)) }
    }

    /// An open segment with no batches yet, which may grow to `capacity` bytes.
    pub(crate) fn empty(dir: &Arc<Dir>, header: &SegmentHeader, capacity: u64) -> Self {
        let SegmentHeader { id, salt, base, .. } = *header;
        // The writing process may truncate this file at any time, so others must not map it.
        let reads = if dir.env.read_only { Reads::Plain } else { dir.env.reads };
        let meta = SegmentMeta { id, salt, base, summary: SegmentSummary::empty(base) };
        let index = OffsetIndexBuilder::empty(base);
        let open = Mutex::new(Some(OpenState { index, synced: None, durable: None }));
        Self { open, identified: true.into(), ..Self::new(dir, meta, capacity, reads) }
    }

    /// An open segment that is read with what the journal adds to its file, if anything.
    pub(crate) fn with_patch(self, patch: Option<Arc<Patch>>) -> Self {
        let Some(patch) = patch else { return self };
        Self { file: Arc::new(self.file.patched(patch)), ..self }
    }

    fn new(dir: &Arc<Dir>, meta: SegmentMeta, capacity: u64, reads: Reads) -> Self {
        let SegmentMeta { id, salt, base, .. } = meta;
        let file = Arc::new(CachedFile::new(dir, id.file_name(), capacity, reads));
        let (sealed, open, synced_len, cached_index, identified, damage) = Default::default();
        let is_stale = |_: &Self| false;
        Self {
            id,
            salt,
            base,
            file,
            sealed,
            open,
            synced_len,
            cached_index,
            identified,
            damage,
            is_stale,
        }
    }

    pub(crate) fn dir(&self) -> &Arc<Dir> {
        &self.file.dir
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.sealed.get().is_some()
    }

    /// The summary of all that was written so far.
    #[inline]
    pub(crate) fn summary(&self) -> SegmentSummary {
        self.select_summary(|open| Some(open.index.summary))
            .unwrap_or(SegmentSummary::empty(self.base))
    }

    /// The summary of what its file keeps through a power cut. `None` if the file may not last.
    pub(crate) fn synced(&self) -> Option<SegmentSummary> {
        self.select_summary(|open| open.synced)
    }

    /// The summary of what survives a power cut, in its file or in the journal.
    pub(crate) fn durable(&self) -> Option<SegmentSummary> {
        self.select_summary(|open| open.durable)
    }

    #[inline]
    fn select_summary(
        &self,
        of_open: impl FnOnce(&OpenState) -> Option<SegmentSummary>,
    ) -> Option<SegmentSummary> {
        if let Some(summary) = self.sealed.get() {
            return Some(*summary);
        }
        // Sealing happens under this lock, so the segment is either still open or has its summary.
        self.open.lock().as_ref().map_or_else(|| self.sealed.get().copied(), of_open)
    }

    pub(crate) fn meta(&self, summary: SegmentSummary) -> SegmentMeta {
        SegmentMeta { id: self.id, salt: self.salt, base: self.base, summary }
    }

    /// Makes written batches visible to readers, atomically.
    #[inline]
    pub(crate) fn publish_batches(&self, batches: &[BatchHeader]) {
        if let Some(open) = &mut *self.open.lock() {
            batches.iter().for_each(|batch| open.index.add(batch));
        }
    }

    pub(crate) fn mark_synced(&self, summary: SegmentSummary) {
        if let Some(open) = &mut *self.open.lock() {
            open.synced = Some(summary);
            self.synced_len.store(summary.len, Ordering::Release);
        }
        self.mark_durable(summary);
    }

    pub(crate) fn mark_durable(&self, summary: SegmentSummary) {
        if let Some(open) = &mut *self.open.lock()
            && open.durable.is_none_or(|durable| durable.len < summary.len)
        {
            open.durable = Some(summary);
        }
    }

    /// The synced length to record in a batch that is written now.
    #[inline]
    pub(crate) fn synced_len(&self) -> u64 {
        self.synced_len.load(Ordering::Acquire)
    }

    /// Seals a segment that is closed and fully synced.
    pub(crate) fn seal(&self) {
        let mut open = self.open.lock();
        if let Some(OpenState { index, .. }) = open.take() {
            self.cache_offset_index(index.entries);
            _ = self.sealed.set(index.summary);
        }
    }

    /// Truncates whatever follows the last batch, in a segment that will not grow again while the
    /// store is open. No reader has been given any of those bytes.
    pub(crate) fn truncate_unused(&self) -> Result<()> {
        self.check_identity()?;
        self.dir().discard(&self.file.name, Cleanup::TruncateTo(self.summary().len))
    }

    /// Whether a reader of an earlier, closed store may hold bytes that recovery would truncate. It
    /// must be called before this store has readers of its own.
    pub(crate) fn has_earlier_readers(&self) -> bool {
        self.file.release();
        let file = self.dir().disk().open(&self.file.path(), Access::Read);
        file.and_then(|file| file.is_mapped_unsynced()).unwrap_or(true)
    }

    /// Removes a segment that no commit has listed.
    pub(crate) fn remove_files(&self) {
        _ = self.dir().remove(&self.id.index_name());
        _ = self.dir().discard(&self.file.name, Cleanup::Delete);
    }

    /// Checks that the file is this segment's, so that a swapped file is never read as data.
    #[inline]
    pub(crate) fn check_identity(&self) -> Result<()> {
        if self.identified.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.read_header().map_err(|error| self.record_damage(0, error))
    }

    #[cold]
    fn read_header(&self) -> Result<()> {
        let offsets = self.base..self.summary().end;
        let bytes = self.file.bytes(0..self.summary().len, HEADER_LEN as usize);
        let bytes = bytes.map_err(|error| self.read_error(0, offsets.clone(), error))?;
        let header = SegmentHeader::decode(&bytes)
            .map_err(|error| self.decode_error(0, offsets.clone(), &error))?;
        if (header.id, header.salt) != (self.id, self.salt) {
            let why = "it holds another segment";
            return Err(self.dir().damaged(&self.file.name, Some(offsets), why));
        }
        self.identified.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Keeps the bytes readable after another process removes the file. Only the synced part is
    /// mapped, since that process's recovery may truncate the rest.
    pub(crate) fn keep_readable(&self) -> Result<()> {
        let (all, synced) = (self.summary(), self.synced().map_or(0, |synced| synced.len));
        let held = self.file.keep_readable(synced, all.len);
        held.map_err(|error| self.read_error(0, self.base..all.end, error))
    }

    /// Sets the test that tells a file that another process has replaced from a damaged one. It
    /// is run when the file turns out to be missing or too short.
    pub(crate) fn with_stale_check(self, is_stale: fn(&Self) -> bool) -> Self {
        Self { is_stale, ..self }
    }

    /// Checks that the file exists and is long enough, without reading it, and returns its length.
    pub(crate) fn check_present(&self) -> Result<u64> {
        let summary = self.summary();
        match self.dir().disk().open(&self.file.path(), Access::Read).and_then(|file| file.len()) {
            Ok(len) if len >= summary.len => Ok(len),
            Ok(len) => Err(self.decode_error(len, self.base..summary.end, &DecodeError::Truncated)),
            Err(error) => Err(self.read_error(0, self.base..summary.end, error)),
        }
    }

    /// The first damage that a read has met in it, if any.
    pub(crate) fn damage(&self) -> Option<&Error> {
        self.damage.get()
    }

    /// Keeps the `error` of a read at byte `at`, if that is damage. Beyond the segment's length it
    /// is none, since recovery reads on there until it meets a torn write.
    #[cold]
    fn record_damage(&self, at: u64, error: Error) -> Error {
        if error.kind() == ErrorKind::Damaged && at < self.summary().len {
            self.damage.get_or_init(|| error.clone());
        }
        error
    }

    #[cold]
    pub(crate) fn decode_error(&self, at: u64, offsets: Range<u64>, error: &DecodeError) -> Error {
        if error.is_unsupported() {
            return self.dir().decode_error(&self.file.name, None, error);
        }
        self.dir().damaged(&self.file.name, Some(offsets), format_args!("{error} at byte {at}"))
    }

    /// A file that is missing or too short is damaged. Any other read error may be temporary.
    #[cold]
    pub(crate) fn read_error(&self, at: u64, offsets: Range<u64>, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound if (self.is_stale)(self) => {
                self.dir().stale_error().context(&self.file.name)
            }
            io::ErrorKind::UnexpectedEof => self.decode_error(at, offsets, &DecodeError::Truncated),
            io::ErrorKind::NotFound => {
                let all = self.base..self.summary().end;
                self.dir().damaged(&self.file.name, Some(all), "the file is missing")
            }
            _ => Error::io("read", &self.file.path(), error).context(&self.dir().owner),
        }
    }
}
