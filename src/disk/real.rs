//! The operating system's file system.
//!
//! Only their owner can use the files and directories that it creates, whatever the umask. Systems
//! other than Unix use the parent directory's access rules.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::map_claim::{self, MapClaim};
use super::{
    Access, Capacity, DeleteRate, Disk, File, HUGE_PAGE_BYTES, LockResult, Mapping, MountId,
    Sharing, StatusFile, WritableMapping, mapped, mount, status_file, system,
};

pub(crate) struct RealDisk;

impl Disk for RealDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let builder = &mut fs::DirBuilder::new();
        #[cfg(unix)]
        builder.mode(0o700);
        builder.create(path)
    }

    fn resolve(&self, path: &Path) -> PathBuf {
        let mut resolved = std::env::current_dir().unwrap_or_default();
        for component in path.components() {
            match component {
                Component::ParentDir => _ = resolved.pop(),
                component => resolved.push(component),
            }
            resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
        }
        resolved
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut names = fs::read_dir(dir)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let file = private_options()
            .write(access != Access::Read)
            .create_new(access == Access::Create)
            .open(path)?;
        Ok(Arc::new(RealFile(file)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir_all(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        system::sync_dir(dir)
    }

    fn lock(&self, path: &Path) -> io::Result<LockResult> {
        let file = private_options().write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Ok(()) => {
                // The id only improves an error message, so a full disk must not fail the lock.
                let id = format!("{:<1$}\n", std::process::id(), super::LOCK_LEN - 1);
                _ = system::write_at(&file, 0, id.as_bytes());
                // A child that is being spawned shares the descriptor for a moment, so closing it
                // would not be enough to unlock.
                Ok(LockResult::Acquired(Box::new(scopeguard::guard(file, |it| _ = it.unlock()))))
            }
            Err(fs::TryLockError::WouldBlock) => {
                let id = fs::read_to_string(path).ok();
                Ok(LockResult::Busy(id.and_then(|id| id.trim().parse().ok())))
            }
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn create_status_file(&self, path: &Path, len: usize) -> io::Result<Box<dyn StatusFile>> {
        status_file::create(path, len)
    }

    fn read_status_file(&self, path: &Path, len: usize) -> Option<Vec<u8>> {
        status_file::read(path, len)
    }

    fn capacity(&self, dir: &Path) -> Option<Capacity> {
        system::capacity(dir)
    }

    fn boot_id(&self) -> Option<u64> {
        system::boot_id()
    }

    fn mount_id(&self, file: &Path) -> Option<MountId> {
        mount::identify(file)
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(std::process::id())
    }
}

/// Options that open a file for reading, and make it private if they create it.
pub(super) fn private_options() -> fs::OpenOptions {
    let mut options = fs::OpenOptions::new();
    options.read(true);
    #[cfg(unix)]
    options.mode(0o600);
    options
}

struct RealFile(fs::File);

impl File for RealFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_at(&self, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        system::read_at(&self.0, at, buffer)
    }

    fn write_at(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        system::write_at(&self.0, at, bytes)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        self.0.set_len(len)
    }

    fn sharing(&self) -> io::Result<Sharing> {
        // Links are counted under the lease, so a process that links the file later and then opens
        // it waits, and sees the result of the truncation.
        let holders = system::lease(&self.0);
        Ok(if system::link_count(&self.0)? > 1 { Sharing::Linked } else { holders })
    }

    fn truncate_unless_shared(&self, len: u64) -> io::Result<bool> {
        match self.sharing()? {
            Sharing::Open | Sharing::Linked => Ok(false),
            Sharing::Exclusive | Sharing::Unknown => self.0.set_len(len).map(|()| true),
        }
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        system::allocate(&self.0, range)
    }

    fn zero_fill(&self, range: Range<u64>) {
        system::zero_fill(&self.0, range);
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn start_writeback(&self, range: Range<u64>) {
        system::start_writeback(&self.0, range);
    }

    #[cfg(target_os = "linux")]
    fn prefault(&self, range: Range<u64>) {
        _ = mapped::prefault(&self.0, range);
    }

    fn truncate_step(&self, rate: DeleteRate) -> bool {
        let piece = if rate == DeleteRate::Slow { 256 << 10 } else { HUGE_PAGE_BYTES };
        let left = self.len().unwrap_or(0).saturating_sub(1) / piece * piece;
        system::is_last_reference(&self.0) && self.0.set_len(left).is_ok() && left != 0
    }

    fn map(&self, len: u64) -> io::Result<Arc<dyn Mapping>> {
        mapped::for_reading(&self.0, len, None)
    }

    fn map_unsynced(&self, len: u64) -> io::Result<Arc<dyn Mapping>> {
        mapped::for_reading(&self.0, len, Some(MapClaim::new(&self.0)?))
    }

    fn is_mapped_unsynced(&self) -> io::Result<bool> {
        map_claim::is_claimed(&self.0)
    }

    fn map_writable(&self, len: u64) -> io::Result<Option<Box<dyn WritableMapping>>> {
        if !system::prepare_for_mapped_writes(&self.0) {
            return Ok(None);
        }
        mapped::for_writing(&self.0, len).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: u64 = 2 * HUGE_PAGE_BYTES + 5;

    /// Unlinks a file that `keep` holds on to, truncates it in steps, and returns its length.
    fn len_after_delete<T>(keep: impl FnOnce(&Path) -> T) -> (u64, T) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        fs::write(&path, vec![7; LEN as usize]).unwrap();
        let (kept, file) = (keep(&path), RealDisk.open(&path, Access::Write).unwrap());
        RealDisk.remove_file(&path).unwrap();
        while file.truncate_step(DeleteRate::Slow) {}
        (file.len().unwrap(), kept)
    }

    #[test]
    fn a_removed_file_is_never_truncated_under_a_mapping_a_descriptor_or_another_name() {
        let map = |path: &Path| RealDisk.open(path, Access::Read).unwrap().map(LEN).unwrap();
        let (left, mapping) = len_after_delete(map);
        assert_eq!((left, mapping.bytes(0..LEN, 1).unwrap().last()), (LEN, Some(&7)));
        for access in [Access::Read, Access::Write] {
            assert_eq!(len_after_delete(|path| RealDisk.open(path, access).unwrap()).0, LEN);
        }
        assert_eq!(
            len_after_delete(|path| fs::hard_link(path, path.with_extension("2")).unwrap()).0,
            LEN
        );
    }

    /// Tries to truncate a file that `keep` holds on to, and returns its length.
    fn len_after_truncate<T>(keep: impl FnOnce(&Path) -> T) -> u64 {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        fs::write(&path, vec![7; LEN as usize]).unwrap();
        let (_kept, file) = (keep(&path), RealDisk.open(&path, Access::Write).unwrap());
        assert_eq!(file.truncate_unless_shared(5).unwrap(), file.len().unwrap() == 5);
        file.len().unwrap()
    }

    #[test]
    #[cfg(unix)]
    fn a_file_is_cut_only_if_nobody_is_known_to_share_it() {
        let can_tell = system::lease(&tempfile::tempfile().unwrap()) == Sharing::Exclusive;
        let open = |path: &Path| RealDisk.open(path, Access::Read).unwrap();
        let link = |path: &Path| fs::hard_link(path, path.with_extension("2")).unwrap();
        assert_eq!((len_after_truncate(|_| ()), len_after_truncate(link)), (5, LEN));
        let held =
            (len_after_truncate(open), len_after_truncate(|path| open(path).map(LEN).unwrap()));
        assert_eq!(held, if can_tell { (LEN, LEN) } else { (5, 5) });
    }

    #[test]
    #[cfg(unix)]
    fn a_mapping_of_unsynced_bytes_shows_until_the_last_of_them_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        fs::write(&path, [7; 10]).unwrap();
        let open = || RealDisk.open(&path, Access::Read).unwrap();
        let _synced = open().map(10).unwrap();
        let mut held = vec![open().map_unsynced(10).unwrap().bytes(0..10, 1).unwrap()];
        held.push(open().map_unsynced(10).unwrap().bytes(0..10, 1).unwrap());
        while !held.is_empty() {
            assert!(open().is_mapped_unsynced().unwrap());
            held.pop();
        }
        assert!(!open().is_mapped_unsynced().unwrap());
    }

    #[test]
    fn a_removed_file_that_nobody_holds_is_freed_in_steps_where_the_system_can_tell() {
        let can_tell = system::is_last_reference(&tempfile::tempfile().unwrap());
        assert_eq!(len_after_delete(|_| ()).0, if can_tell { 0 } else { LEN });
    }
}
