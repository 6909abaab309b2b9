//! Temporary directories for the stores of `demo` and `bench`.

use std::io;
use std::path::Path;

use tempfile::{Builder, TempDir};

/// A new directory that only its owner can use, like those that the library makes.
pub fn dir_in(parent: &Path, prefix: &str) -> io::Result<TempDir> {
    let mut builder = Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    builder.prefix(prefix).tempdir_in(parent)
}
