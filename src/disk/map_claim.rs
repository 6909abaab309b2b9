//! Tracks files whose unsynced bytes are mapped, so that recovery never truncates under a reader.
//!
//! A message can outlive its store, so the store that opens next does not know of it. Within this
//! process a global table records such mappings. Other processes see a shared file lock, which
//! Linux keeps for as long as the mapping, unless the file system is stacked on another.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;

use parking_lot::Mutex;

/// A file's device and inode. A mapping keeps them from being given to another file.
type FileId = (u64, u64);

static CLAIMS: Mutex<BTreeMap<FileId, usize>> = Mutex::new(BTreeMap::new());

/// Marks a file as mapped until it is dropped.
pub(super) struct MapClaim(FileId);

impl MapClaim {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        let id = identify(file)?;
        *CLAIMS.lock().entry(id).or_default() += 1;
        // This fails only on a file system without locks, or during an `is_claimed` test, which the
        // writing process runs only before it has readers.
        _ = file.try_lock_shared();
        Ok(Self(id))
    }
}

impl Drop for MapClaim {
    fn drop(&mut self) {
        let mut claims = CLAIMS.lock();
        match claims.get_mut(&self.0) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = claims.remove(&self.0),
        }
    }
}

pub(super) fn is_claimed(file: &File) -> io::Result<bool> {
    if CLAIMS.lock().contains_key(&identify(file)?) {
        return Ok(true);
    }
    let locked = file.try_lock().map(|()| _ = file.unlock());
    Ok(matches!(locked, Err(TryLockError::WouldBlock)))
}

#[cfg(unix)]
fn identify(file: &File) -> io::Result<FileId> {
    use std::os::unix::fs::MetadataExt;
    file.metadata().map(|file| (file.dev(), file.ino()))
}

/// These systems never map files, so nothing is ever claimed.
#[cfg(not(unix))]
fn identify(_: &File) -> io::Result<FileId> {
    Ok((0, 0))
}
