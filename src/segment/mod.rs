//! One data file of a queue, and its offset index.

mod builder;
mod cursor;
mod extent;
mod landmarks;
mod salvage;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub(crate) use builder::SegmentBuilder;
pub(crate) use cursor::{Batch, Cursor, Located};
pub(crate) use extent::Extent;
pub(crate) use salvage::{Bounds, Hole, Salvage, Stretch};

use crate::env::{Dir, Reads, Slot, Source, Unwanted};
use crate::error::{Error, Result};
use crate::format::Fault;
use crate::format::batch::BatchHeader;
use crate::format::manifest::{self, Listed, Manifest};
use crate::format::offset_index::{Landmark, Outline};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentId, Summary};
use crate::sync::Mutex;

pub(crate) struct Segment {
    pub id: SegmentId,
    pub salt: u64,
    /// No offset in it is lower.
    pub base: u64,
    pub source: Arc<Source>,
    /// Set once the segment is closed and synced, after which it never changes.
    sealed: std::sync::OnceLock<Summary>,
    open: Mutex<Option<Open>>,
    /// While it is open, the length that is known to be synced.
    synced_len: AtomicU64,
    /// A sealed segment's landmarks, while they are loaded.
    landmarks: Slot<Arc<[Landmark]>>,
    /// Whether the file's header was seen to be this segment's.
    identified: AtomicBool,
}

/// A segment that is not yet sealed.
struct Open {
    outline: Outline,
    /// The part that is known to be synced, name and all.
    synced: Option<Summary>,
}

impl Segment {
    /// A segment that a manifest lists as sealed.
    pub(crate) fn sealed(dir: &Arc<Dir>, listed: Listed) -> Self {
        let segment = Self::new(dir, listed, 0, dir.env.reads);
        _ = segment.sealed.set(listed.summary);
        segment
    }

    /// The front of a sealed segment, as a segment in the same file.
    pub(crate) fn front(&self, summary: Summary) -> Self {
        Self { source: self.source.clone(), ..Self::sealed(self.dir(), self.listed(summary)) }
    }

    /// A segment with nothing in it yet, which may grow to `capacity`.
    pub(crate) fn empty(dir: &Arc<Dir>, header: &SegmentHeader, capacity: u64) -> Self {
        let SegmentHeader { id, salt, base, .. } = *header;
        // The process that writes the store may cut the end off this file at any time.
        let reads = if dir.env.read_only { Reads::Plain } else { dir.env.reads };
        let segment = Self::new(
            dir,
            Listed { id, salt, base, summary: Summary::empty(base) },
            capacity,
            reads,
        );
        *segment.open.lock() = Some(Open { outline: Outline::empty(base), synced: None });
        segment.identified.store(true, Ordering::Relaxed);
        segment
    }

    fn new(
        dir: &Arc<Dir>,
        Listed { id, salt, base, .. }: Listed,
        capacity: u64,
        reads: Reads,
    ) -> Self {
        let source = Arc::new(Source::new(dir, id.file_name(), capacity, reads));
        let (sealed, open, synced_len, landmarks, identified) = Default::default();
        Self { id, salt, base, source, sealed, open, synced_len, landmarks, identified }
    }

    pub(crate) fn dir(&self) -> &Arc<Dir> {
        &self.source.dir
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.sealed.get().is_some()
    }

    /// What it holds now.
    #[inline]
    pub(crate) fn summary(&self) -> Summary {
        self.synced_or(|open| Some(open.outline.summary)).unwrap_or(Summary::empty(self.base))
    }

    /// What it is sure to hold after a power cut, if it is sure to be there at all.
    pub(crate) fn synced(&self) -> Option<Summary> {
        self.synced_or(|open| open.synced)
    }

    #[inline]
    fn synced_or(&self, of_open: impl FnOnce(&Open) -> Option<Summary>) -> Option<Summary> {
        if let Some(summary) = self.sealed.get() {
            return Some(*summary);
        }
        // Sealing happens under this lock, so one of the two is there.
        self.open.lock().as_ref().map_or_else(|| self.sealed.get().copied(), of_open)
    }

    pub(crate) fn listed(&self, summary: Summary) -> Listed {
        Listed { id: self.id, salt: self.salt, base: self.base, summary }
    }

    /// Shows readers batches that were written, all at once.
    #[inline]
    pub(crate) fn grow(&self, batches: &[BatchHeader]) {
        if let Some(open) = &mut *self.open.lock() {
            batches.iter().for_each(|batch| open.outline.add(batch));
        }
    }

    pub(crate) fn note_synced(&self, summary: Summary) {
        if let Some(open) = &mut *self.open.lock() {
            open.synced = Some(summary);
            self.synced_len.store(summary.len, Ordering::Release);
        }
    }

    /// What a batch that is written now can vouch for.
    #[inline]
    pub(crate) fn synced_len(&self) -> u64 {
        self.synced_len.load(Ordering::Acquire)
    }

    /// Marks a segment that is closed and wholly synced as final.
    pub(crate) fn seal(&self) {
        let mut open = self.open.lock();
        if let Some(Open { outline, .. }) = open.take() {
            self.keep_landmarks(outline.landmarks.into());
            _ = self.sealed.set(outline.summary);
        }
    }

    /// Cuts off whatever follows the last batch of a segment that will not grow again while the
    /// store is open. No reader has been given any of it.
    pub(crate) fn discard_slack(&self) -> Result<()> {
        self.identify()?;
        self.dir().discard(&self.source.name, Unwanted::After(self.summary().len))
    }

    /// Whether a reader of a store that has closed may hold bytes that a recovery would cut off.
    /// It is asked before this store has readers of its own.
    pub(crate) fn has_earlier_readers(&self) -> bool {
        self.source.release();
        let file = self.dir().disk().open(&self.source.path(), crate::disk::Access::Read);
        file.and_then(|file| file.is_mapped_unsynced()).unwrap_or(true)
    }

    /// Removes a segment that no commit has listed.
    pub(crate) fn remove_files(&self) {
        _ = self.dir().remove(&self.id.index_name());
        _ = self.dir().discard(&self.source.name, Unwanted::All);
    }

    /// Checks that the file is this segment's, so that a swapped file is never read as data.
    #[inline]
    pub(crate) fn identify(&self) -> Result<()> {
        if self.identified.load(Ordering::Relaxed) { Ok(()) } else { self.read_header() }
    }

    #[cold]
    fn read_header(&self) -> Result<()> {
        let offsets = self.base..self.summary().end;
        let bytes = self.source.bytes(0..self.summary().len, HEADER_LEN as usize);
        let bytes = bytes.map_err(|error| self.unreadable(0, offsets.clone(), error))?;
        let header = SegmentHeader::decode(&bytes)
            .map_err(|fault| self.undecodable(0, offsets.clone(), &fault))?;
        if (header.id, header.salt) != (self.id, self.salt) {
            return Err(self.dir().damaged(
                &self.source.name,
                Some(offsets),
                "it holds another segment",
            ));
        }
        self.identified.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Keeps its bytes readable after another process removes the file. Only what is synced is
    /// mapped, since that process's recovery may cut off the rest.
    pub(crate) fn hold(&self) -> Result<()> {
        let (all, synced) = (self.summary(), self.synced().map_or(0, |synced| synced.len));
        let held = self.source.hold(synced, all.len);
        held.map_err(|error| self.unreadable(0, self.base..all.end, error))
    }

    /// Whether the process that writes the store has given up bytes that this one still lists.
    fn is_overtaken(&self) -> bool {
        let still_lists = |Manifest { facts, sealed, .. }: Manifest| {
            (self.id.rewrite == 0 && self.id.sequence >= facts.open_sequence)
                || sealed
                    .iter()
                    .any(|now| now.id == self.id && now.summary.len >= self.summary().len)
        };
        let now = || self.dir().load(manifest::FILE_NAME, Manifest::decode);
        self.dir().env.read_only
            && now().map_or_else(|_| self.dir().is_gone(), |now| !still_lists(now))
    }

    /// Checks that the file is there and long enough, without reading it.
    pub(crate) fn check_present(&self) -> Result<u64> {
        let summary = self.summary();
        let len = self
            .dir()
            .disk()
            .open(&self.source.path(), crate::disk::Access::Read)
            .and_then(|file| file.len());
        match len {
            Ok(len) if len >= summary.len => Ok(len),
            Ok(len) => Err(self.undecodable(len, self.base..summary.end, &Fault::Short)),
            Err(error) => Err(self.unreadable(0, self.base..summary.end, error)),
        }
    }

    #[cold]
    pub(crate) fn undecodable(&self, at: u64, offsets: Range<u64>, fault: &Fault) -> Error {
        if fault.is_unsupported() {
            return self.dir().undecodable(&self.source.name, None, fault);
        }
        self.dir().damaged(&self.source.name, Some(offsets), format_args!("{fault} at byte {at}"))
    }

    /// A file that is missing or too short is damage. Any other failure to read may pass.
    #[cold]
    pub(crate) fn unreadable(&self, at: u64, offsets: Range<u64>, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound if self.is_overtaken() => {
                self.dir().overtaken().at(&self.source.name)
            }
            io::ErrorKind::UnexpectedEof => self.undecodable(at, offsets, &Fault::Short),
            io::ErrorKind::NotFound => {
                let all = self.base..self.summary().end;
                self.dir().damaged(&self.source.name, Some(all), "the file is missing")
            }
            _ => Error::io("read", &self.source.path(), error).at(&self.dir().owner),
        }
    }
}
