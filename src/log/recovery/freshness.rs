//! Whether a log's sync hint is as its writer left it.
//!
//! The hint is never synced, so it is only as fresh as the page cache. That outlives a killed
//! process, but neither a reboot nor a remount of the file system.

use crate::disk::MountId;
use crate::format::sync_hint::{self, SyncHint};
use crate::fs::Dir;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// The page cache has lasted, so nothing beyond the hint was ever acknowledged.
    Proven,
    /// It is from this boot, and may be that of a writer that runs in another container.
    Possible,
    Stale,
}

impl Freshness {
    pub(crate) fn of(dir: &Dir, hint: Option<SyncHint>) -> Self {
        let Some(hint) = hint.filter(|it| it.boot_id.is_some() && it.boot_id == dir.env.boot_id)
        else {
            return Self::Stale;
        };
        match (hint.mount_id, dir.disk().mount_id(&dir.path.join(sync_hint::FILE_NAME))) {
            (Some(then), Some(now)) if then == now => Self::Proven,
            (Some(MountId::FileSystem(_)), Some(MountId::FileSystem(_))) => Self::Stale,
            _ => Self::Possible,
        }
    }
}
