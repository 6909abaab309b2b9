//! Whether a queue's marks are as their writer left them.
//!
//! They are never synced, so they are only as fresh as the page cache. That outlives a killed
//! process, but not a restart of the system, nor the mount of its file system.

use crate::disk::MountId;
use crate::env::Dir;
use crate::format::sync_hint::{self, SyncHint};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Freshness {
    /// The cache has lasted, so all that they do not show was never acknowledged.
    Proved,
    /// They are from this boot, and may be those of a writer that runs in another container.
    Possible,
    Stale,
}

impl Freshness {
    pub(super) fn of(dir: &Dir, marks: Option<SyncHint>) -> Self {
        let Some(marks) = marks.filter(|it| it.boot_id.is_some() && it.boot_id == dir.env.boot)
        else {
            return Self::Stale;
        };
        match (marks.mount_id, dir.disk().mount_id(&dir.path.join(sync_hint::FILE_NAME))) {
            (Some(then), Some(now)) if then == now => Self::Proved,
            (Some(MountId::FileSystem(_)), Some(MountId::FileSystem(_))) => Self::Stale,
            _ => Self::Possible,
        }
    }
}
