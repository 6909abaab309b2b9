//! The status file on a real file system: a file of fixed length that its writer keeps locked.
//!
//! The lock is taken before the file gets its name, and ends with the process. So a reader who can
//! lock the file knows that it is a leftover, and never blocks a writer.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{StatusFile, real, system};

struct RealStatusFile {
    file: File,
    path: PathBuf,
}

pub(super) fn create(path: &Path, len: usize) -> io::Result<Box<dyn StatusFile>> {
    let temporary = path.with_extension("tmp");
    _ = fs::remove_file(&temporary);
    let file = real::private_options().write(true).create_new(true).open(&temporary)?;
    let mut status = RealStatusFile { file, path: temporary };
    status.file.try_lock()?;
    system::allocate(&status.file, 0..len as u64)?;
    // Renaming over an existing file would make ext4 write the new file to the device.
    _ = fs::remove_file(path);
    fs::rename(&status.path, path)?;
    status.path = path.into();
    Ok(Box::new(status))
}

pub(super) fn read(path: &Path, len: usize) -> Option<Vec<u8>> {
    let (file, mut bytes) = (File::open(path).ok()?, Vec::with_capacity(len));
    let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return None };
    file.take(len as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
}

impl StatusFile for RealStatusFile {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        system::write_at(&self.file, 0, bytes)
    }
}

impl Drop for RealStatusFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
