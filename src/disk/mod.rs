//! The file system behind one interface, real or simulated.
//!
//! Nothing above this layer touches a file in any other way, and all of the crate's `unsafe`
//! lives here. Nothing is durable until it is synced: a file's bytes and length by
//! [`File::sync`], a name by [`Disk::sync_dir`] on the directory that holds it.

mod claim;
mod mapped;
mod mount;
mod private;
mod real;
mod status_file;
mod system;

use std::any::Any;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

pub(crate) use mapped::{alloc_table, prefetch, prefetch_at_distance, prefetch_record};
pub(crate) use mount::MountId;
pub(crate) use real::RealDisk;
pub(crate) use system::use_batch_scheduling;

/// What a file is opened for.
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
    /// Someone else has it: this process, if it could be learned.
    Busy(Option<u32>),
}

/// A file system's bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub total: u64,
    /// What any user may still take. A quota may allow less.
    pub free: u64,
}

/// Who else can reach a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Exclusive,
    /// It has one name, and the system cannot tell more.
    Unknown,
    /// There is another descriptor or a mapping, in this process or another.
    Open,
    /// It has another name, as in a backup.
    Linked,
}

/// A file system. What it creates, only the owner can use.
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
    /// Gives a file a second name. It is an error if that is taken, or on another file system.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file's name. Open handles and mappings keep its bytes.
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Removes a directory and all that it holds, in no promised order and not atomically.
    fn remove_tree(&self, path: &Path) -> io::Result<()>;
    /// Makes the directory's names durable as they now stand.
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Tries for the exclusive lock of this name, without waiting.
    fn lock(&self, path: &Path) -> io::Result<LockResult>;
    /// Puts up a notice, and claims `room` bytes for it so that a full disk does not silence it.
    fn create_status_file(&self, path: &Path, room: usize) -> io::Result<Box<dyn StatusFile>>;
    /// What a notice shows, unless it was dropped or its process has ended. A read that meets a
    /// change can be torn.
    fn read_status_file(&self, path: &Path, room: usize) -> Option<Vec<u8>>;
    /// The size of the file system that holds `dir`, if the system tells it.
    fn capacity(&self, dir: &Path) -> Option<Capacity>;
    /// A number that changes whenever the system starts, if it has one.
    fn boot_id(&self) -> Option<u64>;
    /// What changes within one boot whenever the file's unsynced data may have been lost, if the
    /// system can tell.
    fn mount_id(&self, file: &Path) -> Option<MountId>;
    /// An unpredictable number, for identities and hash seeds. A simulation replays them.
    fn random(&self) -> u64;
}

/// Bytes that a process shows to others while it lives. They are never durable.
pub(crate) trait StatusFile: Send + Sync {
    /// Replaces the front of what it shows.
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
    /// Whoever opens the file after this may have to wait until this descriptor is closed.
    fn sharing(&self) -> io::Result<Sharing>;
    /// Shortens the file unless it is known to be shared, and says whether it did. Nobody can
    /// open or map it between the check and the cut.
    fn truncate_unless_shared(&self, len: u64) -> io::Result<bool>;
    /// Grows the file over `range` with zeros, and claims the space where the system can.
    fn allocate(&self, range: Range<u64>) -> io::Result<()>;
    /// Writes zeros over reserved space, where that spares later syncs from noting block by block
    /// that it now holds data. It promises nothing.
    fn zero_fill(&self, _range: Range<u64>) {}
    /// Makes the file's bytes and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Asks for `range` to be written out soon. It promises nothing and hides no error.
    fn start_writeback(&self, range: Range<u64>);
    /// Brings reserved space into the page cache, on large pages. It promises nothing.
    fn prefault(&self, _range: Range<u64>) {}
    /// Frees the last piece of a removed file, and says whether that is worth doing again. It does
    /// nothing unless it can tell that nobody else, in any process, can still reach the bytes.
    fn truncate_step(&self, _: DeleteRate) -> bool {
        false
    }
    /// Maps the first `len` bytes, which may pass the file's end. The mapping shows later
    /// writes, and needs no descriptor.
    fn map(&self, len: u64) -> io::Result<Arc<dyn Mapping>>;
    /// The same for a file whose unsynced bytes will be read, which a recovery could cut off.
    fn map_unsynced(&self, len: u64) -> io::Result<Arc<dyn Mapping>>;
    /// Whether such a mapping of it is left, or any bytes from one.
    fn is_mapped_unsynced(&self) -> io::Result<bool>;
    /// Maps the first `len` bytes for writing. `None` where a write to reserved space could
    /// still fail, since a mapped write has no way to report that.
    fn map_writable(&self, len: u64) -> io::Result<Option<Box<dyn WritableMapping>>>;
}

/// A file's bytes, to read.
pub(crate) trait Mapping: Send + Sync {
    /// The bytes from `range.start`: at least `least` of them, and the whole range where that is
    /// free. The caller has checked that the file holds the range, and nobody changes it again.
    fn bytes(self: Arc<Self>, range: Range<u64>, least: usize) -> io::Result<Bytes>;
    /// Whether it always gives the whole range.
    fn is_zero_copy(&self) -> bool {
        false
    }
}

/// The length of a lock file that holds a process id.
pub(crate) const LOCK_LEN: usize = 11;
pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// How fast a removed file is freed. A device that discards freed blocks may serve nothing else
/// meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeleteRate {
    Fast,
    /// In pieces that take about as long as a sync.
    Slow,
}

/// The page cache faults, maps and writes back whole pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PageSize {
    /// For a slow writer, each of whose syncs would otherwise write a large page again.
    #[default]
    Small,
    /// For a fast one, who would otherwise spend most of its time on faults.
    Huge,
}

/// A file's reserved space, to write. [`File::sync`] makes the writes durable.
pub(crate) trait WritableMapping: Send {
    /// Copies `bytes` into space that was reserved.
    fn write_at(&mut self, at: u64, bytes: &[u8]);
    /// Says how the pages that are touched from now on should be sized.
    fn advise(&mut self, _pages: PageSize) {}
}
