//! The `status` file, in which the writing process tells `stats` in other processes what the data
//! files cannot: that compaction is running, paused, failing or held back.
//!
//! Nothing depends on it, so no failure here is an error.

use std::path::{Path, PathBuf};

use super::Env;
use crate::disk::StatusFile;
use crate::format::status::{FILE_LEN, FILE_NAME, QueueReport, WriterStatus};
use crate::sync::{Mutex, rank};

/// How often a reader who meets the writer in mid-write reads again.
const READ_ATTEMPTS: usize = 8;

#[derive(Default)]
pub(crate) struct StatusWriter(Mutex<StatusState, rank::Status>);

#[derive(Default)]
struct StatusState {
    /// `None` unless this process has the store open for writing.
    path: Option<PathBuf>,
    status: WriterStatus,
    /// Whether `status` may differ from the file.
    changed: bool,
    /// The file, and the bytes that it holds.
    file: Option<(Box<dyn StatusFile>, Vec<u8>)>,
}

impl StatusWriter {
    pub(crate) fn open(&self, store: &Path) {
        self.0.lock().path = Some(store.join(FILE_NAME));
    }

    pub(crate) fn close(&self) {
        *self.0.lock() = StatusState::default();
    }

    /// Sets what is reported about a queue. The next [`flush`](Self::flush) writes it.
    pub(crate) fn report(&self, queue_id: u64, report: QueueReport) {
        let state = &mut *self.0.lock();
        state.changed |= state.status.queues.remove(&queue_id).is_some() || !report.is_empty();
        state.status.queues.extend((!report.is_empty()).then_some((queue_id, report)));
    }

    /// Changes the status, and writes it.
    pub(crate) fn update(&self, env: &Env, change: impl FnOnce(&mut WriterStatus)) {
        let mut state = self.0.lock();
        change(&mut state.status);
        state.changed = true;
        drop(state);
        self.flush(env);
    }

    /// Writes the status if it differs from the file.
    pub(crate) fn flush(&self, env: &Env) {
        let StatusState { path: Some(path), status, changed, file } = &mut *self.0.lock() else {
            return;
        };
        // It must not take space that the reserve gave up for a commit.
        if file.is_none() && env.space.reserve.is_held() {
            *file = env.disk.create_status_file(path, FILE_LEN).ok().map(|it| (it, Vec::new()));
            *changed = true;
        }
        let Some((open, written)) = file.as_mut().filter(|_| std::mem::take(changed)) else {
            return;
        };
        let bytes = status.encode();
        if bytes != *written {
            match open.write(&bytes) {
                Ok(()) => *written = bytes,
                // No status is better than one that is no longer true.
                Err(_) => *file = None,
            }
        }
    }

    /// What the process that writes the store reports, if there is one.
    pub(crate) fn read(env: &std::sync::Arc<Env>) -> Option<WriterStatus> {
        let path = env.root().path.join(FILE_NAME);
        let mut reads =
            (0..READ_ATTEMPTS).map_while(|_| env.disk.read_status_file(&path, FILE_LEN));
        reads.find_map(|bytes| WriterStatus::decode(&bytes).ok())
    }
}
