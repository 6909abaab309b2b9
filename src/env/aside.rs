//! Second names for files: in a backup, and for damaged files that are set aside.
//!
//! A file that is set aside stays in its directory as `NAME.TIME.aside`, so it goes with its queue
//! or topic. From `TIME` on, values in it may have been replaced without being erased.

use std::io;
use std::path::{Path, PathBuf};

use super::Dir;
use crate::disk::Access;
use crate::error::{IoContext, Result};

const ASIDE: &str = ".aside";
const COPY_STEP: u64 = 1 << 20;

/// How a file came by its second name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duplicate {
    Linked,
    Copied,
}

/// The first name of a file that was set aside, and its time.
pub(crate) fn set_aside_as(name: &str) -> Option<(&str, u64)> {
    let (original, time) = name.strip_suffix(ASIDE)?.rsplit_once('.')?;
    Some((original, time.parse().ok()?))
}

impl Dir {
    /// Makes the synced file at `from` this directory's `name` too. It fails if the file has fewer
    /// than `least` bytes, as it may once a writer in another process has begun to free it.
    pub(crate) fn duplicate(&self, from: &Path, least: u64, name: &str) -> Result<Duplicate> {
        let to = self.path.join(name);
        // Systems refuse links in many ways. Whatever else is wrong, the copy meets it too.
        if self.disk().link(from, &to).is_ok() {
            // With a second name it is never cut, but it may have been just before.
            let len = self.disk().open(&to, Access::Read).and_then(|file| file.len());
            if len.io_context("read", from)? < least {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof)).io_context("read", from);
            }
            return Ok(Duplicate::Linked);
        }
        let source = self.disk().open(from, Access::Read).io_context("open", from)?;
        let (len, copy) = (source.len().io_context("read", from)?.max(least), self.create(name)?);
        let mut buffer = vec![0; len.min(COPY_STEP) as usize];
        for at in (0..len).step_by(COPY_STEP as usize) {
            let bytes = &mut buffer[..(len - at).min(COPY_STEP) as usize];
            source.read_at(at, bytes).io_context("read", from)?;
            copy.write_at(at, bytes).io_context("write", &to)?;
        }
        copy.sync().io_context("sync", &to).map(|()| Duplicate::Copied)
    }

    /// Gives each of `names` that is there a second name that the engine never removes, durably,
    /// and returns those. A store that is only read just says what they would be.
    pub(crate) fn set_aside(&self, names: &[String], since: u64) -> Result<Vec<PathBuf>> {
        let (present, mut paths) = (self.list_if_there()?, Vec::new());
        for name in names.iter().filter(|name| present.contains(name)) {
            let mut candidates = (since..).map(|time| format!("{name}.{time}{ASIDE}"));
            let aside = candidates.find(|aside| !present.contains(aside)).unwrap_or_default();
            if !self.env.read_only {
                self.duplicate(&self.path.join(name), 0, &aside)?;
            }
            paths.push(self.path.join(aside));
        }
        if !self.env.read_only && !paths.is_empty() {
            self.sync()?;
        }
        Ok(paths)
    }
}
