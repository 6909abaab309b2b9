//! A file that is read in pieces, and opened or mapped only while the caches have room for it.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::{CacheSlot, Dir, Reads};
use crate::disk::{Access, File, Mapping};

pub(crate) struct CachedFile {
    pub dir: Arc<Dir>,
    pub name: String,
    /// How long the file may grow, so that one mapping serves it all its life.
    capacity: u64,
    reads: Reads,
    file: CacheSlot<Arc<dyn File>>,
    mapped: CacheSlot<CachedMapping>,
}

#[derive(Clone)]
struct CachedMapping {
    mapping: Arc<dyn Mapping>,
    len: u64,
    /// Touching a mapping past its file's end raises a signal, so no read goes past this.
    file_len: u64,
    /// The start of the file, as far as it was asked for, so that a lookup allocates nothing.
    prefix: Bytes,
}

impl CachedFile {
    pub(crate) fn new(dir: &Arc<Dir>, name: String, capacity: u64, reads: Reads) -> Self {
        let (file, mapped) = Default::default();
        Self { dir: dir.clone(), name, capacity, reads, file, mapped }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.path.join(&self.name)
    }

    /// A descriptor, writable unless the store is not.
    pub(crate) fn file(&self) -> io::Result<Arc<dyn File>> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let access = if self.dir.env.read_only { Access::Read } else { Access::Write };
        let file = self.dir.disk().open(&self.path(), access)?;
        self.adopt(file.clone());
        Ok(file)
    }

    /// Keeps a descriptor that is already open.
    pub(crate) fn adopt(&self, file: Arc<dyn File>) {
        self.file.fill(&self.dir.env.files, file, 1);
    }

    pub(crate) fn close_file(&self) {
        self.file.clear();
    }

    /// Keeps the first `len` bytes readable after the file is removed, for as long as the caches
    /// have room. The first `stable` of them are never cut off, so those can be mapped.
    pub(crate) fn keep_readable(&self, stable: u64, len: u64) -> io::Result<()> {
        let may_map = self.dir.env.reads == Reads::Mapped;
        if !may_map || len > stable {
            self.file()?;
        }
        if may_map && stable > 0 {
            let mapped = self.map(None, stable)?;
            self.mapped.fill(
                &self.dir.env.mappings,
                CachedMapping { file_len: stable, ..mapped },
                1,
            );
        }
        Ok(())
    }

    /// How much of the file is mapped.
    pub(crate) fn mapped_len(&self) -> u64 {
        self.mapped.with(|mapped| mapped.file_len).unwrap_or(0)
    }

    /// Closes and unmaps the file. Bytes that were handed out stay valid.
    pub(crate) fn release(&self) {
        self.file.clear();
        self.mapped.clear();
    }

    /// The bytes from `range.start`: at least `least` of them, and all of the range where that is
    /// free. `UnexpectedEof` if the file is too short.
    #[inline]
    pub(crate) fn bytes(&self, range: Range<u64>, least: usize) -> io::Result<Bytes> {
        let needed = range.start + least as u64;
        if needed > range.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if self.reads == Reads::Plain {
            if let Some(held) = self.mapped.get().filter(|held| needed <= held.file_len) {
                return held.mapping.bytes(range.start..range.end.min(held.file_len), least);
            }
            let mut buffer = vec![0; least];
            self.file()?.read_at(range.start, &mut buffer)?;
            return Ok(buffer.into());
        }
        let mapped = match self.mapped.get() {
            Some(mapped) if range.end <= mapped.file_len => mapped,
            known => self.map(known, needed)?,
        };
        mapped.mapping.bytes(range.start..range.end.min(mapped.file_len), least)
    }

    /// Calls `look` with the file's first `len` bytes, if they are mapped and so cost nothing.
    #[inline]
    pub(crate) fn peek<T>(&self, len: u64, look: impl Fn(&Bytes) -> T) -> Option<T> {
        let if_long_enough = |mapped: &CachedMapping| {
            (mapped.prefix.len() as u64 >= len).then(|| look(&mapped.prefix))
        };
        self.mapped.with(if_long_enough).flatten().or_else(|| Some(look(&self.extend_prefix(len)?)))
    }

    #[cold]
    fn extend_prefix(&self, len: u64) -> Option<Bytes> {
        let mapped = self
            .mapped
            .get()
            .filter(|mapped| mapped.mapping.is_zero_copy() && len <= mapped.file_len)?;
        let prefix = mapped.mapping.clone().bytes(0..len, 1).ok()?;
        self.mapped.update(|held| {
            if Arc::ptr_eq(&held.mapping, &mapped.mapping) {
                held.prefix = prefix.clone();
            }
        });
        Some(prefix)
    }

    #[cold]
    fn map(&self, known: Option<CachedMapping>, needed: u64) -> io::Result<CachedMapping> {
        let file = self.dir.disk().open(&self.path(), Access::Read)?;
        let file_len = file.len()?;
        if file_len < needed.max(1) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mapped = match known {
            Some(known) if file_len <= known.len => CachedMapping { file_len, ..known },
            _ => {
                let len = file_len.max(self.capacity);
                // Only an open segment has a capacity, and only its writer maps what is not synced.
                let unsynced = self.capacity != 0 && !self.dir.env.read_only;
                let mapping = if unsynced { file.map_unsynced(len) } else { file.map(len) }?;
                CachedMapping { mapping, len, file_len, prefix: Bytes::new() }
            }
        };
        self.mapped.fill(&self.dir.env.mappings, mapped.clone(), 1);
        Ok(mapped)
    }
}

/// The part of a file that one reader has loaded. With a mapping it is the rest of the file, so
/// that reading on costs nothing.
#[derive(Default)]
pub(crate) struct ReadWindow {
    bytes: Bytes,
    at: u64,
}

impl ReadWindow {
    /// Loads `len` bytes from `at`, and reads no further than `limit`. Where bytes must
    /// be copied it takes `ahead` of them if it can.
    #[inline]
    pub(crate) fn cover(
        &mut self,
        file: &CachedFile,
        at: u64,
        len: usize,
        ahead: usize,
        limit: u64,
    ) -> io::Result<&[u8]> {
        if !self.holds(at, len) {
            self.refill(file, at..limit, len, ahead)?;
        }
        Ok(&self.bytes[(at - self.at) as usize..])
    }

    #[inline]
    pub(crate) fn holds(&self, at: u64, len: usize) -> bool {
        at >= self.at && at + len as u64 <= self.at + self.bytes.len() as u64
    }

    fn refill(
        &mut self,
        file: &CachedFile,
        range: Range<u64>,
        len: usize,
        ahead: usize,
    ) -> io::Result<()> {
        let wish = range.end.saturating_sub(range.start).min(ahead as u64) as usize;
        self.bytes = match file.bytes(range.clone(), len.max(wish)) {
            // A file that was cut short can still be read up to the cut, and one that was removed
            // as far as it is still mapped.
            Err(error)
                if wish > len
                    && matches!(
                        error.kind(),
                        io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound
                    ) =>
            {
                file.bytes(range.clone(), len)
            }
            bytes => bytes,
        }?;
        self.at = range.start;
        Ok(())
    }

    /// A handle on bytes that were covered.
    #[inline]
    pub(crate) fn share(&self, at: u64, len: usize) -> Bytes {
        let from = (at - self.at) as usize;
        self.bytes.slice(from..from + len)
    }

    /// [`Self::share`] without counting a reference, for a reader who is done with the window.
    #[inline]
    pub(crate) fn into_bytes(mut self, at: u64, len: usize) -> Bytes {
        bytes::Buf::advance(&mut self.bytes, (at - self.at) as usize);
        self.bytes.truncate(len);
        self.bytes
    }

    /// Starts to load the byte at `at`, if it is in the window.
    #[inline]
    pub(crate) fn prefetch(&self, at: u64) {
        if let Some(byte) = self.bytes.get(at.wrapping_sub(self.at) as usize) {
            crate::disk::prefetch(byte);
        }
    }
}
