//! Where the writing process shows its status, for `stats` in other processes.
//!
//! Nothing depends on it, so no failure here is an error: readers then see only what the files say.

use std::path::{Path, PathBuf};

use super::Env;
use crate::disk::StatusFile;
use crate::format::status::{FILE_LEN, FILE_NAME, WriterStatus};
use crate::sync::Mutex;

/// How often a reader who meets the writer in mid-write looks again.
const LOOKS: usize = 8;

#[derive(Default)]
pub(crate) struct Board(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` unless a store is open.
    path: Option<PathBuf>,
    status: WriterStatus,
    /// The notice, and what it shows.
    posted: Option<(Box<dyn StatusFile>, Vec<u8>)>,
}

/// Shows queues as being compacted until it is dropped.
pub(crate) struct Compacting<'a>(&'a Env, Vec<u64>);

impl Board {
    pub(crate) fn open(&self, store: &Path) {
        self.0.lock().path = Some(store.join(FILE_NAME));
    }

    pub(crate) fn close(&self) {
        *self.0.lock() = State::default();
    }
}

impl Env {
    /// Changes the status, and writes it if that made a difference.
    pub(crate) fn show(&self, change: impl FnOnce(&mut WriterStatus)) {
        let State { path, status, posted } = &mut *self.board.0.lock();
        let Some(path) = path.as_ref().filter(|_| !self.read_only) else { return };
        change(status);
        // It must not take space that the reserve gave up for a commit.
        if posted.is_none() && self.reserve.is_held() {
            *posted = self
                .disk
                .create_status_file(path, FILE_LEN)
                .ok()
                .map(|notice| (notice, Vec::new()));
        }
        let Some((notice, shown)) = posted else { return };
        let bytes = status.encode();
        if bytes != *shown {
            match notice.write(&bytes) {
                Ok(()) => *shown = bytes,
                // Nothing is better than what is no longer true.
                Err(_) => *posted = None,
            }
        }
    }

    pub(crate) fn show_compacting(&self, queues: Vec<u64>) -> Compacting<'_> {
        self.show(|status| status.compacting.extend(&queues));
        Compacting(self, queues)
    }

    /// What the process that writes the store shows, if there is one.
    pub(crate) fn writers_status(&self) -> Option<WriterStatus> {
        let path = self.board.0.lock().path.clone()?;
        let mut looks = (0..LOOKS).map_while(|_| self.disk.read_status_file(&path, FILE_LEN));
        looks.find_map(|bytes| WriterStatus::decode(&bytes).ok())
    }
}

impl Drop for Compacting<'_> {
    fn drop(&mut self) {
        self.0.show(|status| self.1.iter().for_each(|queue| _ = status.compacting.remove(queue)));
    }
}
