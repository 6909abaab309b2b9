//! The leader's half of replication: reading stored batches for a follower.

use std::ops::ControlFlow;

use super::role::require_role;
use crate::error::{ErrorKind, Result};
use crate::format::batch::BatchHeader;
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::manifest::DeletesApplied;
use crate::format::shipment::{FetchHeader, Settled, Shipment};
use crate::log::{Log, Role, View, check_within};
use crate::segment::{BatchPos, SegmentCursor};

/// Whatever is asked for, a shipment stops at the first append that ends past this.
const MAX_BYTES: usize = 128 << 20;

/// The batches of one shipment.
#[derive(Default)]
struct FetchedBatches {
    batches: EncodedBatches,
    end: u64,
    /// Whether compaction may have been through them, which strips producers and hosts' values.
    compacted: bool,
}

/// What is written from `from` on, or from the start for a whole copy. `descendants` has the delete
/// watermarks of the queue's descendants from before this call, so they hold for all that it reads.
pub(crate) fn fetch(
    log: &Log,
    from: Option<u64>,
    max_bytes: usize,
    descendants: &DeletesApplied,
) -> Result<Shipment> {
    let epoch = log.fencing_token().leader_epoch;
    require_role(&log.lock_appender(), &[Role::Leader], epoch)?;
    let shipment = log.with_view(Log::written_view, |view| {
        let mut shipment = fetch_in(log, view, epoch, from, max_bytes.min(MAX_BYTES), descendants)?;
        shipment.header.settled = settled_by(log, shipment.header.offsets.end);
        Ok(shipment)
    });
    // Only a follower's log is ever truncated, so one that still leads was read in one piece.
    require_role(&log.lock_appender(), &[Role::Leader], epoch).and(shipment)
}

/// Which transactions have had their markers by `end`, or by the stable end if that is further. A
/// follower that is near enough to be elected is thus always checked up to its very end.
fn settled_by(log: &Log, end: u64) -> Settled {
    // The stable end is read under the lock, since the markers below it are forgotten.
    let appender = log.lock_appender();
    let ended_below = log.ends.stable().max(end);
    let unsettled = appender.history().transactions.unsettled_from(ended_below);
    Settled { began_below: unsettled.min(ended_below), ended_below }
}

fn fetch_in(
    log: &Log,
    view: &View,
    epoch: u32,
    from: Option<u64>,
    max_bytes: usize,
    descendants: &DeletesApplied,
) -> Result<Shipment> {
    let watermarks = view.version.watermarks;
    let prev_epoch = from.map(|from| log.lock_appender().history().epoch_before(from));
    let from = from.unwrap_or(watermarks.log_start);
    check_within(log, from, view.end)?;
    if from < watermarks.log_start {
        let text = format_args!(
            "retention or a trim has passed offset {from}; install an export on that follower"
        );
        return Err(log.dir.error(ErrorKind::PositionLost, text));
    }
    let FetchedBatches { batches, end, compacted } = read_batches(log, view, from, max_bytes)?;
    let now = log.env().now();
    let mut header = FetchHeader {
        topic: log.context.id,
        queue: log.number,
        leader_epoch: epoch,
        offsets: from..end,
        prev_epoch,
        leader_end: view.end,
        high_watermark: 0,
        log_start: watermarks.log_start,
        tombstones_dropped_to: watermarks.tombstones_dropped_to,
        deletes_applied: descendants.with(log.number, watermarks.deletes_applied_to),
        losses: view.version.manifest.losses.clone(),
        history: None,
        clock: Some(now.sender_clock()),
        removals: view.version.manifest.removals.clone().filter(|_| compacted),
        settled: Settled::default(),
    };
    if compacted || prev_epoch.is_none() {
        header.history = view.version.manifest.history.slice(header.history_start()..end);
    }
    // It is read last, so it covers all that the view and the history relied on.
    header.high_watermark = log.ends.committed();
    let mut shipment = Shipment { header, batches };
    let exported = shipment.retime(|time| now.export(time));
    exported.map_err(|error| error.to_input_error("shipment").context(&log.dir.owner))?;
    Ok(shipment)
}

fn read_batches(log: &Log, view: &View, from: u64, max_bytes: usize) -> Result<FetchedBatches> {
    let mut fetched = FetchedBatches { end: from, ..FetchedBatches::default() };
    let full = view.slice().stored().starting_at(from).for_each_batch(|cursor, pos| {
        let (header, last) = (pos.header, fetched.batches.headers.last());
        let between_appends = last.is_some_and(|last| !last.continued);
        if between_appends && fetched.batches.bytes.len() + header.len() as usize > max_bytes {
            return Ok(ControlFlow::Break(()));
        }
        fetched.compacted |= header.base > fetched.end
            || (header.span != u64::from(header.count) && header.marker().is_none())
            || cursor.segment.id.rewrite != 0;
        if header.base < from {
            rebuild_from(from, cursor, pos, &mut fetched.batches)?;
        } else {
            fetched.batches.push(header, cursor.read_raw(&pos)?);
        }
        fetched.end = fetched.batches.headers.last().map_or(from, BatchHeader::end);
        Ok(ControlFlow::Continue(()))
    })?;
    if full.is_none() && fetched.end < view.end {
        let epoch = log.lock_appender().history().epoch_before(view.end);
        fetched.batches.push_gap(fetched.end..view.end, log.env().time.current(), epoch);
        (fetched.end, fetched.compacted) = (view.end, true);
    }
    fetched.batches.end_append();
    Ok(fetched)
}

/// Encodes the part of a batch that the follower lacks, since compaction regroups batches.
fn rebuild_from(
    from: u64,
    cursor: &mut SegmentCursor<'_>,
    pos: BatchPos,
    out: &mut EncodedBatches,
) -> Result<()> {
    let (header, mut builder) = (pos.header, BatchBuilder::default());
    cursor.read_batch(pos)?.for_each_entry(|entry| {
        if entry.offset >= from {
            builder.add_existing(entry, out);
        }
    })?;
    let body = &cursor.read_raw(&pos)?[header.header_len.into()..];
    builder.finish(header.codec, BatchAttributes::of(&header, body), out);
    Ok(())
}
