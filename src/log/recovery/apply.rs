//! The second phase of recovery: makes what the scan found durable, so that the log takes writes.
//!
//! Nothing is recovered in place. Appending over a cut tail could revive a stale batch behind it,
//! and after a failed sync the page cache shows bytes that the disk lacks. So every segment is
//! sealed, and whatever is not known to be synced is first copied into a new file.

use std::sync::Arc;

use super::{LOSS_WINDOW, Recovery, RecoveryPhase};
use crate::error::{Damage, Error, ErrorKind, Outcome, Result};
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{HEADER_LEN, SegmentId, SegmentOrigin};
use crate::log::{Log, ManifestGuard, Purge};
use crate::segment::{Segment, SegmentCursor};

/// Whether anyone may hold bytes of the segments that are being recovered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readers {
    /// Nobody does, so only a segment's unsynced tail is copied, and its file is truncated.
    None,
    /// No file may shrink under them, so a segment with an unsynced tail is copied whole.
    Possible,
    /// They may hold bytes past all that was found, so every unsealed segment is copied whole.
    Ahead,
}

/// Finishes the log's recovery, if it has one that is unfinished.
pub(crate) fn finish(manifest: &mut ManifestGuard<'_>, readers: Readers) -> Result<()> {
    let log = manifest.log;
    let Some(unfinished) = log.recovery.unfinished() else { return Ok(()) };
    log.health.check()?;
    let (version, end) = (log.current(), log.ends.written());
    let skips = unfinished.lost && version.manifest.replica.is_none();
    let skipped = skips.then_some(end..end + LOSS_WINDOW);
    let new_end = skipped.as_ref().map_or(end, |skipped| skipped.end);
    let readers = if unfinished.readers_ahead { Readers::Ahead } else { readers };

    if log.env().space.is_low() {
        // The copies may need the room of what an interrupted rewrite has left.
        let is_safe_to_remove =
            |id: SegmentId| id.rewrite != 0 || id.sequence < version.manifest.open_sequence;
        let is_safe_to_remove =
            |name: &&String| SegmentId::parse(name, ".seg").is_some_and(is_safe_to_remove);
        clean_up(log, &[], unfinished.orphans.iter().filter(is_safe_to_remove));
    }
    let mut sealed = Vec::new();
    let mut unsealed = version.unsealed().iter();
    let copied = unsealed.try_for_each(|it| copy_unsynced_tail(log, it, readers, &mut sealed));
    let committed = copied.map_err(|error| map_lost_page_error(log, error)).and_then(|()| {
        manifest.commit(|edit| {
            edit.unsealed = &[];
            edit.sealed.to_mut().extend(sealed.iter().cloned());
            let state = &mut edit.state;
            let rewrites = sealed.iter().map(|segment| segment.id.rewrite);
            state.rewrites = rewrites.fold(state.rewrites.max(unfinished.rewrites), u64::max);
            (state.open_sequence, state.sealed_end) = (unfinished.next_sequence, new_end);
            state.dirty = false;
            if skips {
                state.record_loss(end);
            }
            Ok(())
        })
    });
    if committed.as_ref().is_err_and(|error| error.outcome() == Outcome::NotWritten) {
        sealed.iter().filter(|it| it.id.rewrite != 0).for_each(|copy| copy.remove_files());
    }
    committed?;

    let report = Recovery { cut: unfinished.cut, skipped };
    if report != Recovery::default() {
        tracing::warn!(queue = log.dir.owner, cut = ?report.cut, skipped = ?report.skipped, "recovered a queue");
    } else {
        tracing::info!(queue = log.dir.owner, end, "recovered a queue whole");
    }
    clean_up(log, &sealed, unfinished.orphans.iter());
    log.ends.reset(new_end, new_end, new_end);
    // The sync hint gets the new generation, which shows if the manifest ever loses this edit.
    _ = log.sync_hint.begin(log);
    *log.recovery.0.lock() = RecoveryPhase::Finished(report);
    log.ends.notify();
    Ok(())
}

/// Syncs an unfinished recovery's segments in place. The next open still copies them.
pub(crate) fn sync_in_place(log: &Log) -> Result<()> {
    // What a patch adds was read from the journal, and the file itself may be missing.
    for segment in log.current().unsealed().iter().filter(|it| !it.file.is_patched()) {
        segment.file.call("sync", |file| file.sync())?;
    }
    log.dir.sync()
}

/// Pages that an earlier process failed to sync can be evicted between the scan and the copy. That
/// is a failed sync that is found late, and no damage: a reopen takes it from the journal, or
/// cuts it off as a torn tail.
fn map_lost_page_error(log: &Log, error: Error) -> Error {
    let synced = log.current().synced_in_place();
    let is_unsynced =
        |damage: &Damage| damage.offsets.as_ref().is_some_and(|offsets| offsets.start >= synced);
    if !error.damage().is_some_and(is_unsynced) {
        return error;
    }
    log.fail(&Error::new(ErrorKind::Io, "messages that were never synced have left the cache"))
}

/// Adds to `sealed` what replaces an unsealed segment: its synced prefix, and a copy of the rest.
fn copy_unsynced_tail(
    log: &Log,
    segment: &Segment,
    readers: Readers,
    sealed: &mut Vec<Arc<Segment>>,
) -> Result<()> {
    let whole = segment.summary();
    let kept = segment.synced().filter(|kept| match readers {
        Readers::None => kept.len > HEADER_LEN,
        Readers::Possible => kept.len > HEADER_LEN && kept.len == whole.len,
        Readers::Ahead => false,
    });
    sealed.extend(kept.map(|kept| Arc::new(Segment::sealed(&log.dir, segment.meta(kept)))));
    let from = kept.as_ref().map_or(segment.first_index_entry(), OffsetIndexEntry::after);
    if u64::from(from.file_pos) == whole.len {
        return Ok(());
    }
    sealed.push(log.env().space.reserve.use_if_full(|| {
        let origin = SegmentOrigin::Recovered { end: 0 };
        let mut copy = log.start_rewrite(segment.id.sequence, from.offset, origin)?;
        let mut cursor = SegmentCursor::new(segment, from)?;
        while let Some(pos) = cursor.next_header()? {
            copy.add_batch(pos.header, cursor.read_raw(&pos)?)?;
        }
        copy.finish(whole.end)
    })?);
    Ok(())
}

/// Truncates the segments whose tails were copied, and removes orphans and obsolete files.
fn clean_up<'a>(log: &Log, sealed: &[Arc<Segment>], orphans: impl Iterator<Item = &'a String>) {
    let truncated = sealed.iter().filter(|it| it.id.rewrite == 0).map(|it| it.truncate_unused());
    let removed = orphans.map(|name| log.obsolete.remove_unused(name));
    let results = truncated.chain(removed).chain([log.purge_obsolete(Purge::Foreground)]);
    for error in results.filter_map(Result::err) {
        tracing::warn!(%error, "recovery left a file behind");
    }
}
