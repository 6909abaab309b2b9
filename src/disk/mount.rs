//! Detects whether a file's unsynced data can still be in the page cache.
//!
//! A file system that is unmounted, or loses its device, drops unsynced data while the system stays
//! up, and a copy of a file never had that data. So the id covers both the file and its mount.

/// Identifies one file during one mount of its file system. It is comparable only within one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MountId {
    /// An id that is equal in every process, for as long as the file system stays mounted.
    FileSystem(u64),
    /// An id that also differs between mount points and containers, although those share one cache.
    Point(u64),
}

#[cfg(target_os = "linux")]
pub(super) fn identify(path: &std::path::Path) -> Option<MountId> {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};

    /// `STATX_MNT_ID_UNIQUE`, from Linux 6.8. The plain mount id is used again after an unmount.
    const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);

    let wanted = StatxFlags::INO | StatxFlags::BTIME | UNIQUE_MOUNT_ID;
    let file = statx(CWD, path, AtFlags::empty(), wanted).ok()?;
    let (major, minor, born) = (file.stx_dev_major, file.stx_dev_minor, file.stx_btime);
    let with_file = |mount: u64| {
        let device = u64::from(major) << 32 | u64::from(minor);
        let fields = [mount, device, file.stx_ino, born.tv_sec as u64, born.tv_nsec.into()];
        xxhash_rust::xxh3::xxh3_64(fields.map(u64::to_le_bytes).as_flattened())
    };
    // These file systems make a directory in sysfs as they are mounted, with a new inode number.
    let registration = || {
        let device = std::fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
        let name = device.file_name()?.to_str()?;
        let find = |system| std::fs::metadata(format!("/sys/fs/{system}/{name}")).ok();
        ["ext4", "xfs", "f2fs"].into_iter().find_map(find).map(|directory| directory.ino())
    };
    // A file in tmpfs is its own cache.
    let is_tmpfs = || statfs(path).is_ok_and(|it| it.f_type as u32 == super::system::TMPFS);
    if let Some(mount) = registration().or_else(|| is_tmpfs().then_some(0)) {
        return Some(MountId::FileSystem(with_file(mount)));
    }
    let is_unique = file.stx_mask & UNIQUE_MOUNT_ID.bits() != 0;
    is_unique.then(|| MountId::Point(with_file(file.stx_mnt_id)))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn identify(_: &std::path::Path) -> Option<MountId> {
    None
}
