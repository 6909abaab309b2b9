//! Whether a queue's marks are as their writer left them.
//!
//! They are never synced, so they are only as fresh as the page cache. That outlives a killed
//! process, but not a restart of the system, nor the mount of its file system.

use crate::disk::Mount;
use crate::env::Dir;
use crate::format::marks::{self, Marks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    /// The cache has lasted, so all that they do not show was never acknowledged.
    Proved,
    /// They are from this boot, and may be those of a writer that runs in another container.
    Possible,
    Stale,
}

impl Freshness {
    pub(super) fn of(dir: &Dir, marks: Option<Marks>) -> Self {
        let Some(marks) = marks.filter(|it| it.boot.is_some() && it.boot == dir.env.boot) else {
            return Self::Stale;
        };
        match (marks.mount, dir.disk().mount(&dir.path.join(marks::FILE_NAME))) {
            (Some(then), Some(now)) if then == now => Self::Proved,
            (Some(Mount::FileSystem(_)), Some(Mount::FileSystem(_))) => Self::Stale,
            _ => Self::Possible,
        }
    }
}
