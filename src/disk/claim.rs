//! Which files are mapped by readers of unsynced bytes, so that no recovery cuts those off.
//!
//! A message outlives its store, so the store that opens next cannot know of it. This process
//! keeps a list. Others see a shared lock, which Linux keeps for as long as the mapping, unless
//! the file system is stacked on another.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io;

use parking_lot::Mutex;

/// A file's device and inode. A mapping keeps them from being given to another file.
type FileId = (u64, u64);

static CLAIMS: Mutex<BTreeMap<FileId, usize>> = Mutex::new(BTreeMap::new());

/// Says that a file is mapped, until it is dropped.
pub(super) struct Claim(FileId);

impl Claim {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        let id = identify(file)?;
        *CLAIMS.lock().entry(id).or_default() += 1;
        // It fails only where there are no locks, or beside a test for them, which only the
        // process that writes the store makes before it has readers.
        _ = file.try_lock_shared();
        Ok(Self(id))
    }
}

impl Drop for Claim {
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

/// These systems read plainly, so nothing is ever claimed.
#[cfg(not(unix))]
fn identify(_: &File) -> io::Result<FileId> {
    Ok((0, 0))
}
