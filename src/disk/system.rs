//! The calls that differ between operating systems, each with a portable fallback.

pub(crate) use platform::*;
pub(super) use positioned::*;

#[cfg(target_os = "linux")]
mod platform {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;
    use std::sync::LazyLock;

    use rustix::fs::{FallocateFlags, fallocate, fstatfs};
    use rustix::io::Errno;

    use crate::disk::Sharing;

    const EXT4: u32 = 0xEF53;
    const XFS: u32 = 0x5846_5342;
    pub const TMPFS: u32 = 0x0102_1994;
    const BTRFS: u32 = 0x9123_683E;

    pub fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
        let len = range.end - range.start;
        let call = || fallocate(file, FallocateFlags::empty(), range.start, len);
        match rustix::io::retry_on_intr(call) {
            Err(Errno::OPNOTSUPP) => super::write_zeros(file, range),
            result => Ok(result?),
        }
    }

    /// Returns whether mapped writes are safe: no write to the file, or to space that is allocated
    /// in it later, can need more space.
    ///
    /// That takes a file system which never shares blocks. XFS does once a file has been copied,
    /// which can happen at any time. It also takes a file without holes, since a write allocates
    /// the blocks of its whole page. A sparse copy has holes, so this fills them.
    pub fn prepare_for_mapped_writes(file: &File) -> bool {
        let fill = |len| fallocate(file, FallocateFlags::empty(), 0, len).is_ok();
        is_on(file, &[EXT4, TMPFS]) && file.metadata().is_ok_and(|file| fill(file.len()))
    }

    /// On tmpfs, reading a hole through a mapping fills it.
    pub fn mapped_reads_need_space(file: &File) -> bool {
        file.metadata().is_ok_and(|file| file.blocks() * 512 < file.len()) && is_on(file, &[TMPFS])
    }

    pub fn zero_fill(file: &File, range: Range<u64>) {
        if is_on(file, &[EXT4, XFS]) {
            _ = super::write_zeros(file, range);
        }
    }

    fn is_on(file: &File, systems: &[u32]) -> bool {
        fstatfs(file).is_ok_and(|system| systems.contains(&(system.f_type as u32)))
    }

    /// Whether the file is unlinked, and has no other descriptor or mapping in any process.
    pub fn is_last_reference(file: &File) -> bool {
        is_on(file, &[EXT4, XFS])
            && super::link_count(file).is_ok_and(|count| count == 0)
            && lease(file) == Sharing::Exclusive
    }

    /// Finds out whether the file has another descriptor or a mapping, in any process.
    ///
    /// A write lease is granted only if not. It lasts until `file` is closed, so an open that comes
    /// meanwhile waits, and then sees what is left. That open signals this process, so the signal
    /// is first changed to one that is ignored by default. Stacked and remote file systems do not
    /// count mappings, and Linux before 6.1 may miss such an open.
    #[allow(unsafe_code, reason = "rustix has no wrapper for these calls")]
    pub fn lease(file: &File) -> Sharing {
        const F_SETSIG: libc::c_int = 10;
        // SAFETY: these commands take a number and no pointer, and the descriptor is open.
        let set = |command, value: libc::c_int| unsafe {
            libc::fcntl(file.as_raw_fd(), command, value) == 0
        };
        static RELEASE: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
            let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
            let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        });
        if *RELEASE < Some((6, 1)) || !is_on(file, &[EXT4, XFS, TMPFS, BTRFS]) {
            return Sharing::Unknown;
        }
        if set(F_SETSIG, libc::SIGURG) && set(libc::F_SETLEASE, libc::F_WRLCK) {
            return Sharing::Exclusive;
        }
        match io::Error::last_os_error().raw_os_error() {
            // The file is another user's, or leases are turned off.
            Some(libc::EACCES | libc::EINVAL) => Sharing::Unknown,
            _ => Sharing::Open,
        }
    }

    #[allow(unsafe_code, reason = "rustix has no wrapper for this call")]
    pub fn start_writeback(file: &File, range: Range<u64>) {
        let (at, len) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the call takes no pointer, and the descriptor is open. Without a flag that
        // waits, it leaves any write error for the next sync to report.
        unsafe { libc::sync_file_range(file.as_raw_fd(), at, len, libc::SYNC_FILE_RANGE_WRITE) };
    }

    /// Moves the calling thread to `SCHED_BATCH`, so that it does not preempt the thread that wakes
    /// it. It also asks for time slices above the default, so that from Linux 6.12 on a thread that
    /// wakes preempts it at once. Its share of the processor does not change.
    #[allow(unsafe_code, reason = "rustix has no wrapper for these calls")]
    pub fn use_batch_scheduling() {
        // SAFETY: all zeros is a valid `sched_attr`, which outlives the calls and has this size.
        unsafe {
            let (mut policy, size): (libc::sched_attr, _) =
                (std::mem::zeroed(), size_of::<libc::sched_attr>());
            if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut policy, size, 0) == 0 {
                (policy.sched_policy, policy.sched_priority) = (libc::SCHED_BATCH as u32, 0);
                policy.sched_runtime = 3_000_000;
                libc::syscall(libc::SYS_sched_setattr, 0, &raw const policy, 0);
            }
        }
    }

    pub fn boot_id() -> Option<u64> {
        let id = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        Some(xxhash_rust::xxh3::xxh3_64(&id))
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::fs::File;
    use std::io;
    use std::ops::Range;

    pub fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
        super::write_zeros(file, range)
    }

    pub fn mapped_reads_need_space(_: &File) -> bool {
        false
    }

    pub fn prepare_for_mapped_writes(_: &File) -> bool {
        false
    }

    pub fn zero_fill(_: &File, _: Range<u64>) {}

    pub fn is_last_reference(_: &File) -> bool {
        false
    }

    pub fn lease(_: &File) -> crate::disk::Sharing {
        crate::disk::Sharing::Unknown
    }

    pub fn start_writeback(_: &File, _: Range<u64>) {}

    pub fn use_batch_scheduling() {}

    pub fn boot_id() -> Option<u64> {
        None
    }
}

fn write_zeros(file: &std::fs::File, range: std::ops::Range<u64>) -> std::io::Result<()> {
    static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
    range.clone().step_by(ZEROS.len()).try_for_each(|at| {
        let len = (range.end - at).min(ZEROS.len() as u64);
        write_at(file, at, &ZEROS[..len as usize])
    })
}

#[cfg(unix)]
mod positioned {
    use std::fs::File;
    use std::io;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::Path;

    use crate::disk::Capacity;

    /// A file system that has no size reports one of zero.
    pub fn capacity(dir: &Path) -> Option<Capacity> {
        let system = rustix::fs::statvfs(dir).ok().filter(|system| system.f_blocks != 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Some(Capacity { total: bytes(system.f_blocks), free: bytes(system.f_bavail) })
    }

    pub fn link_count(file: &File) -> io::Result<u64> {
        Ok(file.metadata()?.nlink())
    }

    pub fn read_at(file: &File, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(buffer, at)
    }

    pub fn write_at(file: &File, at: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, at)
    }

    pub fn sync_dir(dir: &Path) -> io::Result<()> {
        File::open(dir)?.sync_all()
    }
}

#[cfg(not(unix))]
mod positioned {
    use std::fs::File;
    use std::io::{self, Read, Seek, SeekFrom, Write};
    use std::path::Path;

    /// Makes a seek and the transfer after it atomic.
    static CURSOR: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

    pub fn read_at(mut file: &File, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        let _cursor = CURSOR.lock();
        file.seek(SeekFrom::Start(at))?;
        file.read_exact(buffer)
    }

    pub fn write_at(mut file: &File, at: u64, bytes: &[u8]) -> io::Result<()> {
        let _cursor = CURSOR.lock();
        file.seek(SeekFrom::Start(at))?;
        file.write_all(bytes)
    }

    pub fn capacity(_: &Path) -> Option<crate::disk::Capacity> {
        None
    }

    /// These systems do not report link counts.
    pub fn link_count(_: &File) -> io::Result<u64> {
        Ok(1)
    }

    /// These systems cannot sync a directory; their file systems journal names in order.
    pub fn sync_dir(_: &Path) -> io::Result<()> {
        Ok(())
    }
}
