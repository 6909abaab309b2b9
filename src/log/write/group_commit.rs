//! Group commit in one log: whoever needs its segments synced when no such sync is running does one
//! for all that is written.

use std::sync::Arc;

use crate::error::Result;
use crate::format::offset_index::OffsetIndexEntry;
use crate::format::segment::{SegmentId, SegmentSummary};
use crate::log::Log;
use crate::segment::{Segment, SegmentCursor};
use crate::sync::Ordering;

/// What one sync covers.
pub(super) struct SyncBatch {
    pub end: u64,
    /// The log's part of the store's unsynced bytes.
    pub unsynced_bytes: u64,
    /// Each unsealed segment as it stood, in order.
    pub segments: Vec<(Arc<Segment>, SegmentSummary)>,
    /// How many of those were rolled, and so are sealed by this sync.
    pub rolled: usize,
    /// The one among those that must not be truncated before a commit.
    pub torn: Option<SegmentId>,
    /// Whether the sync may not hear of a failed writeback, and so must read the bytes again.
    pub must_verify: bool,
}

/// Leads a sync, or waits for another thread's, unless it is not `needed`. A sync covers all that
/// was written before it began, so leading one is always enough.
pub(super) fn sync_while(log: &Log, needed: impl Fn() -> bool) -> Result<()> {
    if sync_unlisted_while(log, needed)? {
        log.list_segments();
    }
    Ok(())
}

/// [`sync_while`] that leaves new and sealed segments to a later commit. It says whether it led.
pub(super) fn sync_unlisted_while(log: &Log, needed: impl Fn() -> bool) -> Result<bool> {
    if log.env().read_only || !needed() {
        return Ok(false);
    }
    let mut leader = loop {
        log.finish_recovery()?;
        let Some(leader) = log.group_commit.lead_if(&needed) else { return Ok(false) };
        // A reopen may have led first, and left its recovery unfinished. To sync its files in place
        // would retry a failed sync into success.
        if !log.recovery.is_unfinished() {
            break leader;
        }
    };
    leader.wait_for_writers(log.env());
    let batch = log.lock_appender().begin_sync()?;
    let release = scopeguard::guard(batch.unsynced_bytes, |it| log.env().unsynced.release(it));
    let guards = (release, log.fail_on_panic("a sync panicked"));
    sync(log, &batch).map_err(|error| log.fail(&error))?;
    drop((guards, leader));
    log.ends.notify();
    let is_large =
        |(_, summary): &(_, SegmentSummary)| summary.len >= log.env().tuning.large_roll_bytes;
    if batch.segments[..batch.rolled].iter().any(is_large) {
        log.jobs.schedule_all();
    }
    Ok(true)
}

fn sync(log: &Log, batch: &SyncBatch) -> Result<()> {
    let mut has_new_files = false;
    for (segment, summary) in &batch.segments {
        let synced = segment.synced();
        has_new_files |= synced.is_none();
        if synced.is_none_or(|synced| synced.len < summary.len) {
            segment.file.call("sync", |file| file.sync())?;
        }
        if batch.must_verify {
            verify(segment, synced, summary.len)?;
        }
    }
    if has_new_files {
        log.dir.sync()?;
    }
    batch.segments.iter().for_each(|(segment, summary)| segment.mark_synced(*summary));
    if let Some((last, summary)) = batch.segments.last() {
        let synced = Some((last.id.sequence, summary.len));
        log.sync_hint.update(|hint| (hint.synced, hint.end) = (synced, batch.end));
    }
    for (segment, _) in &batch.segments[..batch.rolled] {
        if batch.torn != Some(segment.id) {
            truncate_unused(segment);
        }
        segment.save_offset_index();
        segment.file.close_file();
        segment.seal();
    }
    if has_new_files || batch.rolled != 0 {
        log.manifest.unlisted.store(true, Ordering::Release);
    }
    log.ends.advance_synced(batch.end);
    Ok(())
}

/// Reads a segment's batches from the end of `after` up to byte `len`. The system forgets a file's
/// write errors only along with its cached pages, so those bytes then come from the disk.
fn verify(segment: &Segment, after: Option<SegmentSummary>, len: u64) -> Result<()> {
    let from = after.as_ref().map_or(segment.first_index_entry(), OffsetIndexEntry::after);
    let mut cursor = SegmentCursor::new(segment, from)?.with_limit(len);
    while let Some(pos) = cursor.next_header()? {
        cursor.read_raw(&pos)?;
    }
    Ok(())
}

/// Gives back a rolled segment's preallocated space. Maintenance retries a failure.
pub(super) fn truncate_unused(segment: &Segment) {
    if let Err(error) = segment.truncate_unused() {
        tracing::warn!(%error, "reserved space was not given back");
    }
}
