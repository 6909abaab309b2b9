//! The journal's manifest, which says which files count, and under which salts.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::format::envelope::FormatVersion;
use crate::format::journal::{JournalFileId, MANIFEST_NAME, encode_manifest};
use crate::fs::Dir;
use crate::sync::{Mutex, rank};

pub(super) struct JournalManifest {
    /// That of the store.
    pub version: FormatVersion,
    /// As of the last commit that is known to have worked.
    files: Mutex<Vec<JournalFileId>, rank::JournalManifest>,
    next_number: AtomicU64,
}

impl JournalManifest {
    pub(super) fn new(files: impl Iterator<Item = JournalFileId>, version: FormatVersion) -> Self {
        let files: Vec<_> = files.collect();
        let next_number = files.iter().map(|file| file.number + 1).max().unwrap_or(0).into();
        Self { version, files: Mutex::new(files), next_number }
    }

    pub(super) fn next_id(&self, dir: &Dir) -> JournalFileId {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        JournalFileId { number, salt: dir.disk().random() }
    }

    /// Lists `added`, whose names are durable, in place of `removed`, which nothing needs.
    pub(super) fn commit(
        &self,
        dir: &Dir,
        removed: &[JournalFileId],
        added: &[JournalFileId],
    ) -> Result<()> {
        let mut files = self.files.lock();
        let kept = files.iter().filter(|file| !removed.contains(file));
        let next: Vec<_> = kept.chain(added).copied().collect();
        dir.replace(MANIFEST_NAME, &encode_manifest(&next))?;
        *files = next;
        Ok(())
    }

    /// Removes the files that a crash has left over. Nobody may be making one.
    pub(super) fn remove_unlisted(&self, dir: &Dir) -> Result<()> {
        let files = self.files.lock();
        let is_unlisted = |name: &&String| {
            JournalFileId::parse_number(name)
                .is_some_and(|it| files.iter().all(|id| id.number != it))
        };
        let names = dir.list()?;
        if names.iter().any(|name| is_unlisted(&name)) {
            // After a kill, the manifest on the disk may still be one that lists them.
            dir.sync()?;
        }
        names.iter().filter(is_unlisted).try_for_each(|name| dir.remove(name))
    }
}
