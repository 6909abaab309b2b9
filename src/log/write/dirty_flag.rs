//! The manifest's dirty flag, which tells recovery that acknowledged messages may be unsynced.

use crate::config::Durability;
use crate::error::Result;
use crate::format::manifest::ManifestState;
use crate::log::{Log, ManifestGuard};

/// Which appends the log is ready for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DirtyState {
    /// None: this process has not written the sync hint, or the log has failed.
    #[default]
    Unprepared,
    /// Those that are synced before they are acknowledged.
    Clean,
    /// Any, since the manifest has the dirty flag.
    Dirty,
}

impl DirtyState {
    #[inline(always)]
    pub(super) fn needed_for(durability: Durability) -> Self {
        if durability == Durability::Sync { Self::Clean } else { Self::Dirty }
    }
}

/// Readies the log for appends, and says for which. It does not wait to set the flag while someone
/// else commits, who may be a compactor on a slow disk: appends are then synced instead.
#[cold]
pub(super) fn mark_dirty(log: &Log, needed: DirtyState) -> Result<DirtyState> {
    log.env().check_writable()?;
    log.finish_recovery()?;
    commit_torn_segment(log)?;
    let mut manifest =
        (needed == DirtyState::Dirty).then(|| ManifestGuard::try_lock(log)).flatten();
    let granted = if manifest.is_some() { DirtyState::Dirty } else { DirtyState::Clean };
    let mut appender = log.lock_appender();
    log.health.check()?;
    // A log that was blocked meanwhile must stay clean, or a power cut would move its end. One that
    // was reopened meanwhile must first be recovered.
    if *appender.dirty() >= granted || !appender.is_open() || log.recovery.is_unfinished() {
        return Ok(granted);
    }
    log.sync_hint.begin(log)?;
    if let Some(manifest) = &mut manifest {
        drop(appender);
        manifest.commit(|edit| {
            edit.state.dirty = true;
            Ok(())
        })?;
        appender = log.lock_appender();
        log.health.check()?;
    }
    *appender.dirty() = granted;
    Ok(granted)
}

/// Commits `change`, and that all which was acknowledged is synced, as the caller has made sure.
pub(crate) fn mark_clean(log: &Log, change: impl FnOnce(&mut ManifestState)) -> Result<()> {
    let mut manifest = log.lock_manifest();
    *log.lock_appender().dirty() = DirtyState::Unprepared;
    manifest.commit(|edit| {
        edit.state.dirty = false;
        change(&mut edit.state);
        Ok(())
    })
}

/// Commits where the segment of a failed write ends, before its offsets are given out again.
fn commit_torn_segment(log: &Log) -> Result<()> {
    if !log.lock_appender().has_torn() {
        return Ok(());
    }
    log.sync()?;
    let mut manifest = log.lock_manifest();
    let is_still_torn = log.lock_appender().has_torn();
    if is_still_torn { manifest.commit(|_| Ok(())) } else { Ok(()) }
}
