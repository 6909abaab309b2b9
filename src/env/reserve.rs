//! A little space held back, so that a full disk can still be put right.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::disk::{Access, Disk};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::sync::Mutex;

const SIZE: u64 = 512 << 10;
const STEP: u64 = 16 << 10;

pub(crate) struct Reserve {
    path: Option<PathBuf>,
    held: AtomicBool,
    /// How many steps of compaction are using the space.
    loans: AtomicUsize,
    changing: Mutex<()>,
}

/// The reserve's space, which is taken back when this is dropped.
pub(crate) struct Loan<'a>(&'a Reserve, &'a dyn Disk);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.loans.fetch_sub(1, Ordering::Relaxed);
        self.0.take_back(self.1);
    }
}

impl Reserve {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path: Some(path), ..Self::none() }
    }

    /// For a directory that is not a running store's.
    pub(crate) fn none() -> Self {
        let (held, loans, changing) = Default::default();
        Self { path: None, held, loans, changing }
    }

    /// The directory of the store that it belongs to.
    pub(super) fn directory(&self) -> Option<&Path> {
        self.path.as_deref()?.parent()
    }

    /// Takes the space if it is not held. Whatever makes the store grow calls this first, so
    /// that appends cannot eat what was freed for a commit.
    pub(crate) fn hold(&self, disk: &dyn Disk) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| !self.held.load(Ordering::Relaxed)) else {
            return Ok(());
        };
        let _changing = self.changing.lock();
        if self.is_lent() {
            let text = "the disk is full, and compaction is using the store's reserve";
            return Err(Error::new(ErrorKind::DiskFull, text));
        }
        let file = match disk.open(path, Access::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                disk.open(path, Access::Create)
            }
            opened => opened,
        };
        let grow = |file: std::sync::Arc<dyn crate::disk::File>| match file.len()? {
            SIZE.. => Ok(()),
            len => file.allocate(len..SIZE),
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

    /// How much of the space it has.
    pub(crate) fn len(&self, disk: &dyn Disk) -> u64 {
        let len = |path: &PathBuf| disk.open(path, Access::Read).and_then(|file| file.len()).ok();
        self.path.as_ref().and_then(len).unwrap_or(0)
    }

    /// Gives the space to a step that frees more than it takes, and keeps writers away from it.
    pub(crate) fn lend<'a>(&'a self, disk: &'a dyn Disk) -> Loan<'a> {
        self.loans.fetch_add(1, Ordering::Relaxed);
        self.release(disk);
        Loan(self, disk)
    }

    /// Takes back what a commit has left of the space, before whatever filled the disk takes it.
    pub(crate) fn take_back(&self, disk: &dyn Disk) {
        if let (Err(_), Some(path)) = (self.hold(disk), &self.path)
            && !self.is_lent()
        {
            let _changing = self.changing.lock();
            _ = disk.open(path, Access::Write).and_then(|file| {
                let mut steps = (file.len()?..SIZE).step_by(STEP as usize);
                steps.try_for_each(|at| file.allocate(at..SIZE.min(at + STEP)))
            });
        }
    }

    /// Gives the space back, and says whether there was any.
    pub(crate) fn release(&self, disk: &dyn Disk) -> bool {
        let _changing = self.changing.lock();
        self.held.store(false, Ordering::Relaxed);
        self.path.as_ref().is_some_and(|path| disk.remove_file(path).is_ok())
    }
}
