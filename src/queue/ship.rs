//! The leader's half of replication: reading stored batches for a follower.

use std::ops::ControlFlow;

use super::{Log, Role, View};
use crate::error::{ErrorKind, Result};
use crate::format::batch::BatchHeader;
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::manifest::DeletesApplied;
use crate::format::shipment::{FetchHeader, PrevEpoch, Shipment};
use crate::segment::{BatchPos, SegmentCursor};

/// Whatever is asked for, a shipment stops at the first append that ends past this.
const MAX_BYTES: usize = 128 << 20;

/// The batches of one shipment.
#[derive(Default)]
struct Load {
    packed: EncodedBatches,
    end: u64,
    /// Whether compaction may have been through them, which strips producers and hosts' values.
    compacted: bool,
}

impl Log {
    /// What is written from `from` on, or from the start for a whole copy. `descendants` has their
    /// clean points from before this call, so that those are true of whatever it reads.
    pub(crate) fn ship(
        &self,
        from: Option<u64>,
        max_bytes: usize,
        descendants: &DeletesApplied,
    ) -> Result<Shipment> {
        let epoch = self.role().1;
        self.expect(&self.writer.lock(), &[Role::Leader], epoch)?;
        let shipment = self.with_view(Self::written_view, |view| {
            self.ship_from(view, epoch, from, max_bytes.min(MAX_BYTES), descendants)
        });
        // Only a follower's log is ever cut, so one that still leads was read in one piece.
        self.expect(&self.writer.lock(), &[Role::Leader], epoch).and(shipment)
    }

    fn ship_from(
        &self,
        view: &View,
        epoch: u32,
        from: Option<u64>,
        max_bytes: usize,
        descendants: &DeletesApplied,
    ) -> Result<Shipment> {
        let horizons = view.version.horizons;
        let joint = from.map(|from| self.writer.lock().ledger.epoch_before(from));
        let (from, joint) =
            (from.unwrap_or(horizons.log_start), joint.map_or(PrevEpoch::None, PrevEpoch::Epoch));
        self.check_within(from, view.end)?;
        if from < horizons.log_start {
            let text = format_args!(
                "retention or a trim has passed offset {from}; install an export on that follower"
            );
            return Err(self.dir.error(ErrorKind::PositionLost, text));
        }
        let Load { packed, end, compacted } = self.gather(view, from, max_bytes)?;
        let now = self.env().now();
        let mut label = FetchHeader {
            topic: self.context.id,
            queue: self.number,
            leader_epoch: epoch,
            offsets: from..end,
            prev_epoch: joint,
            leader_end: view.end,
            high_watermark: 0,
            log_start: horizons.log_start,
            tombstones_dropped_to: horizons.tombstones_dropped_to,
            deletes_applied: descendants.with(self.number, horizons.deletes_applied_to),
            losses: view.version.losses.clone(),
            history: None,
            clock: Some(now.sender_clock()),
        };
        if compacted || joint == PrevEpoch::None {
            label.history = view.version.ledger.slice(label.history_start()..end);
        }
        // It is read last, so it covers all that the view and the ledger relied on.
        label.high_watermark = self.committed();
        let mut shipment = Shipment { header: label, batches: packed };
        let exported = shipment.retime(|stamp| now.export(stamp));
        exported
            .map(|()| shipment)
            .map_err(|fault| fault.to_input_error("shipment").context(&self.dir.owner))
    }

    fn gather(&self, view: &View, from: u64, max_bytes: usize) -> Result<Load> {
        let mut load = Load { end: from, ..Load::default() };
        let full = view.extent().starting_at(from).for_each_batch(|cursor, place| {
            let (header, last) = (place.header, load.packed.headers.last());
            let between_appends = last.is_some_and(|last| !last.continued);
            if between_appends && load.packed.bytes.len() + header.len() as usize > max_bytes {
                return Ok(ControlFlow::Break(()));
            }
            load.compacted |= header.base > load.end
                || header.span != u64::from(header.count)
                || cursor.segment.id.rewrite != 0;
            if header.base < from {
                pack_from(from, cursor, place, &mut load.packed)?;
            } else {
                load.packed.push(header, cursor.read_raw(&place)?);
            }
            load.end = load.packed.headers.last().map_or(from, BatchHeader::end);
            Ok(ControlFlow::Continue(()))
        })?;
        if full.is_none() && load.end < view.end {
            let epoch = self.writer.lock().ledger.epoch_before(view.end);
            load.packed.push_gap(load.end..view.end, self.env().stamp(), epoch);
            (load.end, load.compacted) = (view.end, true);
        }
        load.packed.end_append();
        Ok(load)
    }
}

/// Packs the part of a batch that the follower lacks. Compaction draws batches' bounds anew.
fn pack_from(
    from: u64,
    cursor: &mut SegmentCursor<'_>,
    place: BatchPos,
    out: &mut EncodedBatches,
) -> Result<()> {
    let (header, mut packer) = (place.header, BatchBuilder::default());
    cursor.read_batch(place)?.for_each_entry(|entry| {
        if entry.offset >= from {
            packer.add_existing(entry, out);
        }
    })?;
    let body = &cursor.read_raw(&place)?[header.header_len.into()..];
    packer.finish(header.codec, BatchAttributes::of(&header, body), out);
    Ok(())
}
