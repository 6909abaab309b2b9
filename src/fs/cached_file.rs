//! A file whose descriptor and mapping live in the store's caches, as in RocksDB's table cache.
//! Either may be evicted at any time, and is opened again at the next use.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::{CacheSlot, Dir, Patch, Reads};
use crate::disk::{Access, File, Mapping};
use crate::error::{Error, Result};

pub(crate) struct CachedFile {
    pub dir: Arc<Dir>,
    pub name: String,
    /// How long the file may grow, so that one mapping serves it all its life.
    capacity: u64,
    reads: Reads,
    patch: Option<Arc<Patch>>,
    file: CacheSlot<Arc<dyn File>>,
    mapped: CacheSlot<CachedMapping>,
}

#[derive(Clone)]
struct CachedMapping {
    mapping: Arc<dyn Mapping>,
    /// The length of the mapping, which may pass the file's end.
    len: u64,
    /// Touching a mapping past its file's end raises a signal, so no read goes past this.
    file_len: u64,
    /// The start of the file, as far as it was asked for, so that a lookup allocates nothing.
    prefix: Bytes,
}

impl CachedFile {
    pub(crate) fn new(dir: &Arc<Dir>, name: String, capacity: u64, reads: Reads) -> Self {
        let (file, mapped) = Default::default();
        Self { dir: dir.clone(), name, capacity, reads, patch: None, file, mapped }
    }

    /// The same file, as `patch` completes it. It is never mapped.
    pub(crate) fn patched(&self, patch: Arc<Patch>) -> Self {
        Self { patch: Some(patch), ..Self::new(&self.dir, self.name.clone(), 0, Reads::Plain) }
    }

    pub(crate) fn is_patched(&self) -> bool {
        self.patch.is_some()
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.path.join(&self.name)
    }

    /// A descriptor, which is writable unless the store is read-only.
    pub(crate) fn file(&self) -> io::Result<Arc<dyn File>> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let access = if self.dir.env.read_only { Access::Read } else { Access::Write };
        let file = self.dir.disk().open(&self.path(), access)?;
        self.adopt(file.clone());
        Ok(file)
    }

    /// Makes a system call on the descriptor. An error says that it could not `action` the file.
    pub(crate) fn call<T>(
        &self,
        action: &str,
        call: impl FnOnce(&dyn File) -> io::Result<T>,
    ) -> Result<T> {
        let result = self.file().and_then(|file| call(&*file));
        result.map_err(|error| Error::io(action, &self.path(), error))
    }

    /// Caches a descriptor that is already open.
    pub(crate) fn adopt(&self, file: Arc<dyn File>) {
        self.file.fill(&self.dir.env.files, file, 1);
    }

    pub(crate) fn close_file(&self) {
        self.file.clear();
    }

    /// Keeps the first `len` bytes readable after the file is removed, for as long as the caches
    /// have room. The first `stable` of them are never truncated, so those can be mapped.
    pub(crate) fn keep_readable(&self, stable: u64, len: u64) -> io::Result<()> {
        if self.is_patched() {
            // The file may be missing.
            _ = self.file();
            return Ok(());
        }
        let may_map = self.dir.env.reads == Reads::Mapped;
        if !may_map || len > stable {
            self.file()?;
        }
        if may_map && stable > 0 {
            let mapped = CachedMapping { file_len: stable, ..self.map(None, stable)? };
            self.mapped.fill(&self.dir.env.mappings, mapped, 1);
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

    /// At least `min_len` bytes from `range.start`, and the whole range if that needs no copy.
    /// Fails with `UnexpectedEof` if the file is too short.
    #[inline]
    pub(crate) fn bytes(&self, range: Range<u64>, min_len: usize) -> io::Result<Bytes> {
        let needed = range.start + min_len as u64;
        if needed > range.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if self.reads == Reads::Plain {
            if let Some(cached) = self.mapped.get().filter(|cached| needed <= cached.file_len) {
                return cached.mapping.bytes(range.start..range.end.min(cached.file_len), min_len);
            }
            let mut buffer = vec![0; min_len];
            let read = |buffer: &mut [u8]| self.file()?.read_at(range.start, buffer);
            match &self.patch {
                None => read(&mut buffer),
                Some(patch) => patch.read_at(range.start, &mut buffer, read),
            }?;
            return Ok(buffer.into());
        }
        let mapped = match self.mapped.get() {
            Some(mapped) if range.end <= mapped.file_len => mapped,
            known => self.map(known, needed)?,
        };
        mapped.mapping.bytes(range.start..range.end.min(mapped.file_len), min_len)
    }

    /// Calls `read` with at least `min_len` of the file's first `len` bytes, if they are mapped and
    /// so need no copy.
    #[inline]
    pub(crate) fn peek<T>(&self, min_len: u64, len: u64, read: impl Fn(&Bytes) -> T) -> Option<T> {
        let if_long_enough = |mapped: &CachedMapping| {
            (mapped.prefix.len() as u64 >= min_len).then(|| read(&mapped.prefix))
        };
        self.mapped.with(if_long_enough).flatten().or_else(|| Some(read(&self.extend_prefix(len)?)))
    }

    #[cold]
    fn extend_prefix(&self, len: u64) -> Option<Bytes> {
        let mapped =
            self.mapped.get().filter(|it| it.mapping.is_zero_copy() && len <= it.file_len)?;
        let prefix = mapped.mapping.clone().bytes(0..len, 1).ok()?;
        self.mapped.update(|cached| {
            if Arc::ptr_eq(&cached.mapping, &mapped.mapping) {
                cached.prefix = prefix.clone();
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
                // Only an unsealed segment has a capacity, and only its writer maps unsynced bytes.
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
    /// The bytes from `at`, at least `len` of them, reading no further than `limit`. Where bytes
    /// must be copied, it reads `read_ahead` of them if it can.
    #[inline]
    pub(crate) fn cover(
        &mut self,
        file: &CachedFile,
        at: u64,
        len: usize,
        read_ahead: usize,
        limit: u64,
    ) -> io::Result<&[u8]> {
        if !self.holds(at, len) {
            (self.bytes, self.at) = (load(file, at..limit, len, read_ahead)?, at);
        }
        Ok(&self.bytes[(at - self.at) as usize..])
    }

    #[inline]
    pub(crate) fn holds(&self, at: u64, len: usize) -> bool {
        at >= self.at && at + len as u64 <= self.at + self.bytes.len() as u64
    }

    /// A handle on bytes that [`Self::cover`] has loaded.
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

    /// What it has loaded from byte `at` on.
    #[inline]
    pub(crate) fn loaded_from(&self, at: u64) -> Option<&[u8]> {
        self.bytes.get(at.checked_sub(self.at)? as usize..)
    }
}

fn load(file: &CachedFile, range: Range<u64>, len: usize, read_ahead: usize) -> io::Result<Bytes> {
    use io::ErrorKind::{NotFound, UnexpectedEof};
    let wanted = range.end.saturating_sub(range.start).min(read_ahead as u64) as usize;
    match file.bytes(range.clone(), len.max(wanted)) {
        // A truncated file can be read up to its end, and a removed one as far as it is mapped.
        Err(error) if wanted > len && matches!(error.kind(), UnexpectedEof | NotFound) => {
            file.bytes(range, len)
        }
        bytes => bytes,
    }
}
