//! The file system behind one interface, real or simulated.
//!
//! Nothing above this layer touches a file in any other way, and all of the crate's `unsafe` lives
//! here. Nothing is durable until it is synced: a file's bytes and length by [`File::sync`], a name
//! by [`Disk::sync_dir`] on the directory that holds it.
//!
//! [`real`] implements the traits, with [`system`] for the calls that differ between operating
//! systems and [`mapped`] for memory maps. [`memory`] has hints for the cache. The simulated disk is in `sim`.

mod map_claim;
mod mapped;
mod memory;
mod mount;
mod real;
mod status_file;
mod system;

use std::any::Any;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

pub(crate) use memory::{
    Address, LargeList, SharedAddress, alloc_table, prefetch, prefetch_at_distance, prefetch_record,
};
pub(crate) use mount::MountId;
pub(crate) use real::RealDisk;
pub(crate) use system::use_batch_scheduling;

/// How a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// An existing file, to read.
    Read,
    /// An existing file, to read and write.
    Write,
    /// A new, empty file, to read and write. It is an error if the name is taken.
    Create,
}

/// The answer to a request for a lock.
pub(crate) enum LockResult {
    /// The lock is ours until the guard is dropped or the process ends.
    Acquired(Box<dyn Any + Send + Sync>),
    /// Another holder has the lock. This is its process id, if that could be read.
    Busy(Option<u32>),
}

/// The size of a file system, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub total: u64,
    /// The bytes that an unprivileged user can still allocate. A quota may allow less.
    pub free: u64,
}

/// Who else can reach a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Exclusive,
    /// It has one link, and the system cannot tell whether it is open elsewhere.
    Unknown,
    /// There is another descriptor or a mapping, in this process or another.
    Open,
    /// It has another hard link, as in a backup.
    Linked,
}

/// A file system. Only the owner can access the files and directories that it creates.
pub(crate) trait Disk: Send + Sync {
    /// Makes one directory, whose parent exists. It is an error if the name is taken.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The path with every `..` and symbolic link resolved, as far as it exists.
    fn resolve(&self, path: &Path) -> PathBuf;
    /// The names in a directory, sorted.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>>;
    /// Moves a file or a directory atomically, replacing any file at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Makes a hard link. It is an error if `to` exists, or is on another file system.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file's name. Open handles and mappings keep its bytes.
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Removes a directory and all that it holds, in no promised order and not atomically.
    fn remove_tree(&self, path: &Path) -> io::Result<()>;
    /// Makes the directory's entries durable.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Tries to lock the file exclusively, without waiting.
    fn lock(&self, path: &Path) -> io::Result<LockResult>;
    /// Creates a status file, with `len` bytes allocated so that it can be written on a full disk.
    fn create_status_file(&self, path: &Path, len: usize) -> io::Result<Box<dyn StatusFile>>;
    /// The content of a status file, unless its writer has dropped it or exited. A read that races
    /// with a write can be torn.
    fn read_status_file(&self, path: &Path, len: usize) -> Option<Vec<u8>>;
    /// The size of the file system that holds `dir`, if the system tells it.
    fn capacity(&self, dir: &Path) -> Option<Capacity>;
    /// A number that changes whenever the system starts, if it has one.
    fn boot_id(&self) -> Option<u64>;
    /// A value that changes, within one boot, whenever the file's unsynced data may have been lost.
    /// `None` if the system cannot tell.
    fn mount_id(&self, file: &Path) -> Option<MountId>;
    /// An unpredictable number, for identities and hash seeds. A simulation replays them.
    fn random(&self) -> u64;
}

/// A file that other processes can read for as long as this one lives. It is never synced.
pub(crate) trait StatusFile: Send + Sync {
    /// Overwrites the start of the file.
    fn write(&self, bytes: &[u8]) -> io::Result<()>;
}

/// An open file.
pub(crate) trait File: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    /// Fills `buffer`, or fails with `UnexpectedEof`.
    fn read_at(&self, at: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Writes all of `bytes`. After an error any prefix of them may have been written.
    fn write_at(&self, at: u64, bytes: &[u8]) -> io::Result<()>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    /// Finds out who else can reach the file. This may take a lease, which makes other opens of the
    /// file wait until this descriptor is closed.
    fn sharing(&self) -> io::Result<Sharing>;
    /// Truncates the file unless it is known to be shared, and returns whether it did. Nobody can
    /// open or map it between the check and the truncation.
    fn truncate_unless_shared(&self, len: u64) -> io::Result<bool>;
    /// Extends the file over `range` with zeros, and allocates the blocks where the system can.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;
    /// Writes zeros over allocated space, on file systems where later syncs would otherwise have to
    /// record each newly written extent. It is only an optimisation.
    fn zero_fill(&self, _range: Range<u64>) {}
    /// Makes the file's bytes and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Starts writing `range` to the device. It guarantees nothing, and hides no error from a sync.
    fn start_writeback(&self, range: Range<u64>);
    /// Brings allocated space into the page cache, on huge pages. It is only an optimisation.
    fn prefault(&self, _range: Range<u64>) {}
    /// Frees the last piece of an unlinked file, and returns whether there is more to free. It does
    /// nothing unless it can tell that no process can still reach the bytes.
    fn truncate_step(&self, _: DeleteRate) -> bool {
        false
    }
    /// Maps `len` bytes, which may pass the end. It shows later writes, and needs no descriptor.
    fn map(&self, len: u64) -> io::Result<Arc<dyn Mapping>>;
    /// Maps a file to read its unsynced bytes, and records that recovery must not truncate it.
    fn map_unsynced(&self, len: u64) -> io::Result<Arc<dyn Mapping>>;
    /// Whether a mapping from [`File::map_unsynced`], or any bytes of one, is still alive.
    fn is_mapped_unsynced(&self) -> io::Result<bool>;
    /// Maps the first `len` bytes for writing. `None` where a write to allocated space could still
    /// fail, since a mapped write has no way to report that.
    fn map_writable(&self, len: u64) -> io::Result<Option<Box<dyn WritableMapping>>>;
}

/// A read-only mapping of a file.
pub(crate) trait Mapping: Send + Sync {
    /// At least `min_len` bytes from `range.start`, and the whole range if that needs no copy. The
    /// caller has checked that the file holds the range, and nobody changes it again.
    fn bytes(self: Arc<Self>, range: Range<u64>, min_len: usize) -> io::Result<Bytes>;
    /// Whether [`Mapping::bytes`] never copies, and so always returns the whole range.
    fn is_zero_copy(&self) -> bool {
        false
    }
}

/// The length of a lock file that holds a process id.
pub(crate) const LOCK_LEN: usize = 11;
pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// How fast an unlinked file is truncated. A device that discards blocks may stall meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeleteRate {
    Fast,
    /// In pieces that take about as long as a sync.
    Slow,
}

/// The page size for a writable mapping. The page cache faults in and writes back whole pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PageSize {
    /// For a slow writer, each of whose syncs would otherwise write a whole huge page again.
    #[default]
    Small,
    /// For a fast writer, who would otherwise spend most of its time on page faults.
    Huge,
}

/// A writable mapping of a file's allocated space. [`File::sync`] makes the writes durable.
pub(crate) trait WritableMapping: Send {
    /// Copies `bytes` into allocated space.
    fn write_at(&mut self, at: u64, bytes: &[u8]);
    /// Fills `buffer` from bytes that were written.
    fn read_at(&self, at: u64, buffer: &mut [u8]);
    /// Where it begins in memory.
    fn address(&self) -> Address {
        Address::default()
    }
    /// Sets the size of the pages that are touched from now on.
    fn advise(&mut self, _pages: PageSize) {}
}
