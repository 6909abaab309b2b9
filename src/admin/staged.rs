//! A backup that waits inside its store's directory while a host sends it elsewhere.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::backup::{BackupReport, BackupWriter, Placement};
use super::progress::ProgressCallback;
use crate::debug::impl_debug;
use crate::error::Result;
use crate::format::catalog::{STORE_FILE, TOPIC_COPY, TOPIC_FILE};
use crate::format::timeline;
use crate::fs::Dir;
use crate::log::Pin;
use crate::store::{CloseGuard, staging};
use crate::topic::catalog::{INTERNAL, TOPICS};

/// A backup in a temporary directory inside its store's, from
/// [`Store::stage_backup`](crate::Store::stage_backup). Dropping it removes the directory.
///
/// Like a [`Snapshot`](crate::Snapshot), it keeps the store open, and holds back erasure and the
/// space that compaction would free. [`Store::close`](crate::Store::close) removes it.
pub struct StagedBackup {
    dir: StagingDir,
    report: BackupReport,
}

/// A temporary directory inside a store's, from
/// [`Store::create_staging_dir`](crate::Store::create_staging_dir). It keeps the store open. Dropping
/// it removes it with all that it holds, and so do a close and the next open after a crash.
pub struct StagingDir {
    name: String,
    path: PathBuf,
    /// They keep the sources of a copy, so that erasure counts its values as still on disk.
    pins: Vec<Pin>,
    store: Arc<CloseGuard>,
}

impl StagingDir {
    pub(crate) fn new(guard: &Arc<CloseGuard>) -> Result<Self> {
        let store = &*guard.0;
        store.dir.env.check_writable()?;
        store.catalog.check_open()?;
        let name = staging::directory_name(store.dir.disk().random());
        let path = store.dir.path.join(&name);
        store.dir.env.for_backup(&path).create_dir()?;
        Ok(Self { name, path, pins: Vec::new(), store: guard.clone() })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl StagedBackup {
    pub(crate) fn new(guard: &Arc<CloseGuard>, progress: ProgressCallback<'_>) -> Result<Self> {
        // An error or a panic drops it, which removes the directory.
        let (store, mut dir) = (&*guard.0, StagingDir::new(guard)?);
        let target = store.dir.env.for_backup(&dir.path);
        let placement = Placement::Staged { pins: &mut dir.pins };
        let report = BackupWriter::new(store, placement, progress).write(&target)?;
        // A close may have removed part of it meanwhile.
        store.catalog.check_open().map(|()| Self { dir, report })
    }

    /// Its directory. Only read there: the sealed segments are the store's own files.
    pub fn path(&self) -> &Path {
        &self.dir.path
    }

    /// What it holds.
    pub fn report(&self) -> &BackupReport {
        &self.report
    }

    /// Every directory and file, relative to [`path`](Self::path), each directory before what it
    /// holds. The file that makes it a store is last, so a copy that is made in this order and is
    /// cut short does not open.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let (store, mut paths) = (&self.dir.store.0, Vec::new());
        let listed = list_tree(&store.dir.child(&self.dir.name), Path::new(""), &mut paths);
        // After a close the list may lack files.
        store.catalog.check_open().and(listed)?;
        // No new store is created where there is a timeline, so that goes first.
        paths.sort_by_key(|path| {
            (path != Path::new(timeline::FILE_NAME), path == Path::new(STORE_FILE))
        });
        Ok(paths)
    }
}

/// Adds all that is in `dir`, whose path within the backup is `relative`.
fn list_tree(dir: &Dir, relative: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    for name in dir.list()? {
        // The levels are the store, a namespace, a topic and a queue.
        let is_directory = match relative.components().count() {
            0 => [INTERNAL, TOPICS].contains(&&*name),
            1 => true,
            2 => ![TOPIC_FILE, TOPIC_COPY].contains(&&*name),
            _ => false,
        };
        paths.push(relative.join(&name));
        if is_directory {
            list_tree(&dir.child(&name), &relative.join(&name), paths)?;
        }
    }
    Ok(())
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        let store = &self.store.0;
        if let Err(error) = staging::remove(&store.dir, &self.name) {
            tracing::warn!(%error, "a staged backup stays, and holds back erasure, until the close");
            // Its values may still be on disk, so erasure must go on counting them.
            if store.catalog.check_open().is_ok() {
                std::mem::forget(std::mem::take(&mut self.pins));
            }
        }
    }
}

impl_debug!(StagedBackup, |it| { path: it.dir.path });
impl_debug!(StagingDir, |it| { path: it.path });
