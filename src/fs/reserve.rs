//! The `reserve` file: a little space that is held back, so that a full disk can still commit.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::disk::{Access, Disk, File};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::sync::Mutex;

pub(crate) const FILE_NAME: &str = "reserve";
const BYTES: u64 = 512 << 10;
const REFILL_STEP_BYTES: u64 = 16 << 10;

pub(crate) struct Reserve {
    disk: Arc<dyn Disk>,
    /// `None` in a backup.
    path: Option<PathBuf>,
    held: AtomicBool,
    /// How many steps of compaction are using the space.
    loans: AtomicUsize,
    resizing: Mutex<()>,
}

impl Reserve {
    pub(super) fn new(disk: Arc<dyn Disk>, store: Option<&Path>) -> Self {
        let (held, loans, resizing) = Default::default();
        Self { disk, path: store.map(|store| store.join(FILE_NAME)), held, loans, resizing }
    }

    /// Allocates the space if it is not held. Whatever makes the store grow calls this first, so
    /// that appends cannot use up what was freed for a commit.
    pub(crate) fn hold(&self) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| !self.is_held()) else { return Ok(()) };
        let _resizing = self.resizing.lock();
        if self.is_lent() {
            let text = "the disk is full, and compaction is using the store's reserve";
            return Err(Error::new(ErrorKind::DiskFull, text));
        }
        let file = match self.disk.open(path, Access::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.disk.open(path, Access::Create)
            }
            opened => opened,
        };
        let grow = |file: Arc<dyn File>| match file.len()? {
            BYTES.. => Ok(()),
            len => file.allocate(len..BYTES),
        };
        file.and_then(grow).io_context("set aside space in", path)?;
        self.held.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// False once the disk has been full, until there is room again.
    pub(crate) fn is_held(&self) -> bool {
        self.held.load(Ordering::Relaxed)
    }

    pub(super) fn is_lent(&self) -> bool {
        self.loans.load(Ordering::Relaxed) != 0
    }

    /// How many bytes it has now.
    pub(crate) fn len(&self) -> u64 {
        let len = |path: &PathBuf| self.disk.open(path, Access::Read).ok()?.len().ok();
        self.path.as_ref().and_then(len).unwrap_or(0)
    }

    /// How many bytes a refill would take.
    pub(crate) fn missing(&self) -> u64 {
        if self.is_held() { 0 } else { BYTES.saturating_sub(self.len()) }
    }

    /// Gives the space to a step that frees more than it takes, and keeps writers away from it.
    /// The space is taken back when the result is dropped.
    pub(crate) fn lend(&self) -> impl Drop {
        self.loans.fetch_add(1, Ordering::Relaxed);
        self.release();
        scopeguard::guard(self, |reserve| {
            reserve.loans.fetch_sub(1, Ordering::Relaxed);
            reserve.refill();
        })
    }

    /// Takes back what a commit has left of the space, before whatever filled the disk takes it.
    pub(crate) fn refill(&self) {
        if let (Err(_), Some(path)) = (self.hold(), &self.path)
            && !self.is_lent()
        {
            let _resizing = self.resizing.lock();
            _ = self.disk.open(path, Access::Write).and_then(|file| {
                let mut steps = (file.len()?..BYTES).step_by(REFILL_STEP_BYTES as usize);
                steps.try_for_each(|at| file.allocate(at..BYTES.min(at + REFILL_STEP_BYTES)))
            });
        }
    }

    /// Runs `write`, and again with the reserve's space if the disk is full.
    pub(crate) fn use_if_full<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(error) if error.kind() == ErrorKind::DiskFull && self.release() => {
                let written = write();
                self.refill();
                written
            }
            result => result,
        }
    }

    /// Frees the space, and says whether there was any.
    fn release(&self) -> bool {
        let _resizing = self.resizing.lock();
        self.held.store(false, Ordering::Relaxed);
        self.path.as_ref().is_some_and(|path| self.disk.remove_file(path).is_ok())
    }
}
