//! Recovery of a log after an unclean stop, in two phases.
//!
//! [`scan`] reads the files and changes nothing. The log is loaded from what it finds, and can be
//! read from then on. [`apply`] makes that durable, and only then does the log take writes.

mod apply;
mod freshness;
mod scan;

use std::ops::Range;
use std::path::PathBuf;

pub(super) use apply::{Readers, finish, sync_in_place};
pub(crate) use freshness::Freshness;
pub(crate) use scan::{DirScan, read_header, scan};

use super::{Log, ManifestGuard, OnLoad, Purge, manifest_file};
use crate::disk::Sharing;
use crate::error::Result;
use crate::format::segment::HEADER_LEN;
use crate::sync::Mutex;

/// After a power cut a log resumes this far above what it recovered, so it must never be this many
/// messages ahead of its syncs.
pub(crate) const LOSS_WINDOW: u64 = 1 << 32;

/// What the last open of a queue had to do about an unclean stop.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Recovery {
    /// The tails that were cut off.
    pub cut: Vec<CutTail>,
    /// The offsets that the queue skipped, since lost unsynced messages may have had them.
    pub skipped: Option<Range<u64>>,
}

/// The end of a file that recovery cut off. None of it was known to have been synced.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CutTail {
    /// The file.
    pub file: PathBuf,
    /// The bytes that went.
    pub bytes: Range<u64>,
}

/// What a scan has found that must be made durable before the log takes writes.
#[derive(Clone)]
pub(crate) struct PendingRecovery {
    /// Whether messages that were acknowledged may be gone.
    pub lost: bool,
    /// Whether a reader may hold bytes past those that were found or are known to be synced: a
    /// reopen found less than the log had shown, or a closed store's messages are still held.
    pub readers_ahead: bool,
    /// Above the sequence numbers of all files that were seen.
    pub next_sequence: u64,
    /// The greatest rewrite number among them.
    pub rewrites: u64,
    /// The files that the log made and does not need.
    pub orphans: Vec<String>,
    pub cut: Vec<CutTail>,
}

#[derive(Default)]
pub(crate) struct RecoveryState(Mutex<RecoveryPhase>);

#[derive(Default)]
enum RecoveryPhase {
    #[default]
    NotNeeded,
    Pending(PendingRecovery),
    Finished(Recovery),
}

impl RecoveryState {
    pub(super) fn begin(&self, unfinished: Option<PendingRecovery>) {
        *self.0.lock() = unfinished.map_or(RecoveryPhase::NotNeeded, RecoveryPhase::Pending);
    }

    #[inline]
    pub(super) fn is_unfinished(&self) -> bool {
        matches!(*self.0.lock(), RecoveryPhase::Pending(_))
    }

    fn unfinished(&self) -> Option<PendingRecovery> {
        let RecoveryPhase::Pending(pending) = &*self.0.lock() else { return None };
        Some(pending.clone())
    }

    /// What the last recovery cut off or skipped, if anything.
    pub(crate) fn report(&self) -> Option<Recovery> {
        let RecoveryPhase::Finished(report) = &*self.0.lock() else { return None };
        (*report != Recovery::default()).then(|| report.clone())
    }
}

/// Loads a log from its files, and finishes its recovery unless that is slow or fails.
pub(super) fn recover(
    manifest: &mut ManifestGuard<'_>,
    readers: Readers,
    on_load: OnLoad<'_>,
) -> Result<()> {
    let (log, is_first_open) = (manifest.log, readers == Readers::None);
    manifest.file.start_over();
    let journal = &|_| log.context.commit.journal.replay(log.queue_id);
    let mut found = scan(&log.dir, log.queue_id, log.config().segment_bytes, &[], journal)?;
    manifest.file.has_edits = found.manifest_has_edits;
    if found.hint.map_or(0, |hint| hint.generation) < found.manifest.generation {
        manifest_file::make_durable(&log.dir)?;
    }
    found.too_long.retain(|segment| {
        (is_first_open && !segment.has_earlier_readers())
            || matches!(log.obsolete.sharing(segment), Sharing::Exclusive | Sharing::Open)
    });
    let end = found.end();
    if let Some(mut unfinished) = found.unfinished.take() {
        unfinished.lost |= end < log.ends.acknowledged();
        unfinished.readers_ahead = end < log.ends.written()
            || (is_first_open && found.unsealed().any(|segment| segment.has_earlier_readers()))
            || log.recovery.unfinished().is_some_and(|earlier| earlier.readers_ahead);
        found.unfinished = Some(unfinished);
    }
    let unused = log.load(&found, (end, u64::MAX), on_load)?;

    // Maintenance tries a removal again, and shows its failure in the queue's health.
    unused.iter().for_each(|name| _ = log.obsolete.remove_unused(name));
    log.obsolete.add_suffixes(&log.current(), &found.too_long);
    _ = log.purge_obsolete(Purge::Truncations);
    if !can_finish_later(log, &found)
        && let Err(error) = finish(manifest, readers)
    {
        tracing::warn!(%error, "a queue can be read, but takes no writes until its recovery is done");
        // Readers will see the unsynced messages, so a power cut must not free their offsets.
        _ = sync_in_place(log);
    }
    log.ends.notify();
    Ok(())
}

/// Whether an open should leave the copying to the background, or to the first write. After a kill
/// with relaxed durability there can be much, and readers are no worse off than before the kill.
fn can_finish_later(log: &Log, found: &DirScan) -> bool {
    let unsynced = found.unsealed().map(|segment| {
        segment.summary().len - segment.durable().map_or(HEADER_LEN, |durable| durable.len)
    });
    let threshold = log.env().tuning.deferred_recovery_bytes.min(log.env().unsynced.limit() / 128);
    let nothing_lost = found.unfinished.as_ref().is_some_and(|unfinished| !unfinished.lost);
    found.manifest.dirty && nothing_lost && unsynced.sum::<u64>() > threshold
}
