//! The sync hint, in the file `marks`: how far the log was synced, acknowledged and committed.
//!
//! It is never synced, and is only evidence for recovery and for readers in other processes. So a
//! failure to write it matters only for the acknowledged end.

use std::io;
use std::sync::Arc;

use crate::error::Result;
use crate::format::sync_hint::{
    self, ACKNOWLEDGED_POS, FILE_LEN, FILE_NAME, JOURNALED_LEN, JOURNALED_POS, SyncHint,
};
use crate::fs::{CachedFile, Dir, Reads};
use crate::log::Log;
use crate::sync::Mutex;

pub(crate) struct SyncHintFile {
    pub(super) file: CachedFile,
    /// `None` until this process has written the file afresh.
    latest: Mutex<Option<SyncHint>>,
}

impl SyncHintFile {
    pub(crate) fn new(dir: &Arc<Dir>) -> Self {
        let file = CachedFile::new(dir, FILE_NAME.into(), 0, Reads::Plain);
        Self { file, latest: Mutex::new(None) }
    }

    pub(super) fn write_at(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.file.call("write", |file| file.write_at(at, bytes))
    }

    /// Writes the file afresh from the log's present state.
    pub(crate) fn begin(&self, log: &Log) -> Result<()> {
        let Log { queue_id, ends, manifest, .. } = log;
        let high_watermark = if ends.high_watermark() == u64::MAX { 0 } else { ends.committed() };
        let (queue_id, generation, end) = (*queue_id, manifest.generation(), ends.synced());
        let hint = SyncHint { queue_id, generation, end, high_watermark, ..SyncHint::default() };
        let written = log.env().space.reserve.use_if_full(|| self.overwrite(hint, ends.written()));
        written.map_err(|error| error.context(&log.dir.owner))?;
        // A commit may have recorded its generation just before the file was written.
        if manifest.generation() != generation {
            self.update(|hint| hint.generation = manifest.generation());
        }
        Ok(())
    }

    /// Writes the whole file as of this boot and mount, and makes it if need be.
    pub(crate) fn overwrite(&self, hint: SyncHint, acknowledged: u64) -> Result<()> {
        let (mut latest, dir) = (self.latest.lock(), &self.file.dir);
        if self.file.file().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            self.file.adopt(dir.create(FILE_NAME)?);
        }
        let (synced, mount_id) =
            (latest.and_then(|it| it.synced), dir.disk().mount_id(&self.file.path()));
        let hint = SyncHint { synced, boot_id: dir.env.boot_id, mount_id, ..hint };
        let mut bytes = hint.encode();
        bytes.resize(ACKNOWLEDGED_POS as usize, 0);
        bytes.extend_from_slice(&sync_hint::encode_acknowledged(acknowledged));
        // What the journal has recorded stays, unless it is from before the last recovery.
        if latest.is_none() {
            bytes.resize(FILE_LEN as usize, 0);
        }
        self.write_at(0, &bytes).map(|()| *latest = Some(hint))
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut SyncHint)) {
        if let Some(hint) = &mut *self.latest.lock() {
            change(hint);
            _ = self.write_at(0, &hint.encode());
        }
    }

    /// Records a commit that has given the log another end.
    pub(in crate::log) fn move_end(&self, end: u64) {
        self.update(|hint| {
            hint.end = end;
            _ = self.write_at(JOURNALED_POS, &[0; 2 * JOURNALED_LEN]);
        });
    }

    /// Stops writing the file, which is evidence for the next recovery.
    pub(in crate::log) fn close(&self) {
        *self.latest.lock() = None;
        self.file.release();
    }
}
