//! Keeps new stores and backups out of directories that a store manages. There they would be
//! taken for damaged topics, or deleted with a topic.

use std::path::Path;

use crate::disk::Disk;
use crate::error::{Error, Result};
use crate::format::catalog::{STORE_FILE, StoreFile};
use crate::fs::Dir;
use crate::topic::catalog::{INTERNAL, TOPICS};

/// Refuses a path among the topics of any store.
pub(crate) fn check_outside_topics(disk: &dyn Disk, path: &Path) -> Result<()> {
    let resolved = disk.resolve(path);
    let mut candidates = resolved
        .ancestors()
        .filter(|dir| dir.ends_with(TOPICS) || dir.ends_with(INTERNAL))
        .filter_map(Path::parent);
    candidates.find(|dir| is_store(disk, dir)).map_or(Ok(()), |store| Err(inside(path, store)))
}

/// Refuses a path anywhere below the directory of `store`.
pub(crate) fn check_outside_store(disk: &dyn Disk, path: &Path, store: &Path) -> Result<()> {
    if disk.resolve(path).parent().is_some_and(|parent| parent.starts_with(disk.resolve(store))) {
        return Err(inside(path, store));
    }
    Ok(())
}

/// Refuses a path anywhere below the directory of any store.
pub(crate) fn check_outside_stores(disk: &dyn Disk, path: &Path) -> Result<()> {
    let resolved = disk.resolve(path);
    let store = resolved.ancestors().skip(1).find(|dir| is_store(disk, dir));
    store.map_or(Ok(()), |store| Err(inside(path, store)))
}

fn is_store(disk: &dyn Disk, dir: &Path) -> bool {
    let file = Dir::read_at_path(disk, &dir.join(STORE_FILE));
    matches!(file, Ok(Some(bytes)) if StoreFile::decode(&bytes).is_ok())
}

fn inside(path: &Path, store: &Path) -> Error {
    let (path, store) = (path.display(), store.display());
    Error::invalid(format!("{path} is inside the store at {store}; choose a directory outside it"))
}
