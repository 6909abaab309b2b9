//! Bytes that should be gone but that the system would not let go.
//!
//! They may be values that must be erased, so they are not forgotten: their queue tries again before
//! each compaction, and shows the failure in its health until that works.

use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::Dir;
use crate::disk::Access;
use crate::error::{IoContext, Result};

/// What is unwanted of a file whose name is never used again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unwanted {
    All,
    /// Whatever follows this length.
    After(u64),
}

#[derive(Default)]
pub(crate) struct Litter(Mutex<Vec<(PathBuf, Unwanted)>>);

impl Dir {
    /// Gets rid of bytes now, or else at a later [`Dir::clear_litter`].
    pub(crate) fn discard(&self, name: &str, unwanted: Unwanted) -> Result<()> {
        let item = (self.path.join(name), unwanted);
        self.clear(&item).inspect_err(|_| self.env.litter.0.lock().push(item.clone()))
    }

    /// The lock is held throughout, so that nothing is cut once it has been forgotten.
    pub(crate) fn clear_litter(&self) -> Result<()> {
        let mut litter = self.env.litter.0.lock();
        while let Some(index) =
            litter.iter().position(|(path, _)| path.parent() == Some(&self.path))
        {
            self.clear(&litter[index]).map_err(|error| error.context(&self.owner))?;
            litter.remove(index);
        }
        Ok(())
    }

    /// Gives up, because the directory is about to be recovered afresh, or is no longer ours.
    pub(crate) fn forget_litter(&self) {
        self.env.litter.0.lock().retain(|(path, _)| path.parent() != Some(&self.path));
    }

    fn clear(&self, (path, unwanted): &(PathBuf, Unwanted)) -> Result<()> {
        let (action, cleared) = match *unwanted {
            Unwanted::All => ("remove", self.disk().remove_file(path)),
            Unwanted::After(len) => {
                let file = self.disk().open(path, Access::Write);
                (
                    "shorten",
                    file.and_then(
                        |file| if file.len()? > len { file.set_len(len) } else { Ok(()) },
                    ),
                )
            }
        };
        match cleared {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            cleared => cleared.io_context(action, path),
        }
    }
}
