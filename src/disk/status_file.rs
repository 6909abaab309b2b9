//! The status file on a real file system: a file of fixed length that its writer keeps locked.
//!
//! The lock is taken before the file gets its name, and ends with the process. So a reader who can
//! lock the file knows that it is a leftover, and never blocks a writer.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{StatusFile, private, system};

struct Posted {
    file: File,
    path: PathBuf,
}

pub(super) fn post(path: &Path, room: usize) -> io::Result<Box<dyn StatusFile>> {
    let draft = path.with_extension("tmp");
    _ = fs::remove_file(&draft);
    let file = private::file_options().write(true).create_new(true).open(&draft)?;
    let mut posted = Posted { file, path: draft };
    posted.file.try_lock()?;
    system::reserve(&posted.file, 0..room as u64)?;
    // Renaming over an existing file would make ext4 write the new file to the device.
    _ = fs::remove_file(path);
    fs::rename(&posted.path, path)?;
    posted.path = path.into();
    Ok(Box::new(posted))
}

pub(super) fn read(path: &Path, room: usize) -> Option<Vec<u8>> {
    let (file, mut bytes) = (File::open(path).ok()?, Vec::with_capacity(room));
    let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return None };
    file.take(room as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
}

impl StatusFile for Posted {
    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        system::write_at(&self.file, 0, bytes)
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
