//! A leader's response to a follower's fetch: stored batches, under a header with the leader's
//! watermarks and whatever compaction has stripped from those batches.
//!
//! ```text
//! envelope around the fetch header | batches, as in a segment
//! ```
//!
//! The fetch header seeds the batches' header checksums, so they are valid in no other shipment.

use std::ops::Range;

use super::append_history::AppendHistory;
use super::batch::{self, BatchHeader};
use super::batch_builder::EncodedBatches;
use super::manifest::{DataLoss, DeletesApplied};
use super::removals::Removals;
use super::retime::{Retimed, SenderClock};
use super::transaction::{TransactionId, TransactionOutcome};
use super::wire::{Put, Reader, require, wire_struct};
use super::{DecodeResult, envelope, short_checksum};
use crate::config::TopicId;
use crate::debug::impl_debug;

pub(crate) const MAGIC: [u8; 4] = *b"LWsh";
/// Above the largest append, and low enough that a segment can address it.
const MAX_BATCHES_LEN: u64 = 2 << 30;

/// A range of a leader's queue on its way to a follower: whole appends, as they are stored.
#[derive(Clone)]
pub struct Shipment {
    pub(crate) header: FetchHeader,
    /// They lie within the header's offsets, and the last one ends where those do.
    pub(crate) batches: EncodedBatches,
}

#[derive(Clone, Debug)]
pub(crate) struct FetchHeader {
    pub topic: TopicId,
    pub queue: u32,
    pub leader_epoch: u32,
    pub offsets: Range<u64>,
    /// The leader epoch of the offset before it, which the follower's log must match. `None` in the
    /// first shipment of a full copy.
    pub prev_epoch: Option<u32>,
    /// The leader's written end.
    pub leader_end: u64,
    pub high_watermark: u64,
    pub log_start: u64,
    /// Every tombstone that the leader has dropped lay below this offset.
    pub tombstones_dropped_to: u64,
    /// The leader's delete watermarks, for this queue and for its descendants.
    pub deletes_applied: DeletesApplied,
    pub losses: Vec<DataLoss>,
    /// The leader's append history for these offsets, where compaction may have stripped it.
    pub history: Option<AppendHistory>,
    /// The first release sends none.
    pub clock: Option<SenderClock>,
    /// What the leader's compaction has removed, if it knows that and there may be gaps.
    pub removals: Option<Removals>,
    pub settled: Settled,
}

/// Every transaction that began below `began_below` has had its marker below `ended_below`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settled {
    pub began_below: u64,
    pub ended_below: u64,
}

wire_struct!(Settled { began_below, ended_below });

impl Shipment {
    /// The offsets that it covers, gaps included. Empty if the follower was caught up.
    pub fn offsets(&self) -> Range<u64> {
        self.header.offsets.clone()
    }

    /// The leader epoch of its sender.
    pub fn epoch(&self) -> u32 {
        self.header.leader_epoch
    }

    /// The leader's log start offset. A follower may [trim](crate::Queue::trim) up to it.
    pub fn leader_start(&self) -> u64 {
        self.header.log_start
    }

    /// The end of all that the leader had written.
    pub fn leader_end(&self) -> u64 {
        self.header.leader_end
    }

    /// The leader's high watermark.
    pub fn leader_high_watermark(&self) -> u64 {
        self.header.high_watermark
    }

    /// Whether the leader's compaction may have been through its offsets. If so it may lack
    /// messages that later ones have replaced, and the markers of transactions.
    pub fn is_compacted(&self) -> bool {
        self.header.history.is_some() || self.header.removals.is_some() || self.has_gaps()
    }

    /// The offset of each marker in it that commits a transaction, with that transaction.
    pub fn commits(&self) -> impl Iterator<Item = (u64, TransactionId)> {
        self.batches.headers.iter().filter_map(|header| {
            let commits = header.marker()?.outcome == TransactionOutcome::Committed;
            Some((header.base, header.transaction.filter(|_| commits)?.id))
        })
    }

    /// Drops the appends that begin at `offset` or later. One that [is
    /// compacted](Self::is_compacted) may keep more, but nothing past its leader's high watermark.
    pub fn truncate(&mut self, offset: u64) {
        let FetchHeader { offsets, history, .. } = &mut self.header;
        let (offset, headers) =
            (offset.max(history.as_ref().map_or(0, |it| it.end)), &self.batches.headers);
        let mut kept = headers.partition_point(|header| header.base < offset);
        while headers[..kept].last().is_some_and(|last| last.continued) {
            kept += 1;
        }
        offsets.end = headers[..kept].last().map_or(offsets.start, BatchHeader::end);
        self.batches.split_off(kept);
    }

    /// Encodes it as versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = envelope::encode(MAGIC, |out| {
            out.put_varint(self.batches.bytes.len() as u64);
            out.put(&self.header);
            SenderClock::encode_last(self.header.clock, out);
            if self.header.clock.is_some() {
                out.put(&self.header.removals);
                out.put(&self.header.settled);
            }
        });
        let (salt, mut at) = (salt(&out), out.len());
        out.extend_from_slice(&self.batches.bytes);
        for header in &self.batches.headers {
            let header = BatchHeader { synced_len: 0, ..*header };
            header.write_to(&mut out[at..], batch::checksum_seed(salt, at as u64));
            at += header.len() as usize;
        }
        out
    }

    /// Decodes the result of [`Shipment::to_bytes`]. It verifies every byte, and parses no message.
    pub fn from_bytes(bytes: &[u8]) -> crate::error::Result<Self> {
        Self::decode(bytes).map_err(|error| error.to_input_error("shipment"))
    }

    /// Whether some of its offsets have neither a message nor a marker.
    pub(crate) fn has_gaps(&self) -> bool {
        let used = |it: &BatchHeader| u64::from(it.count) + u64::from(it.marker().is_some());
        self.batches.headers.iter().map(used).sum::<u64>()
            < self.header.offsets.end - self.header.offsets.start
    }

    /// Maps all of its append times onto another timeline.
    pub(crate) fn retime(&mut self, retime: impl Fn(u64) -> Retimed) -> DecodeResult<()> {
        if let Some(history) = &mut self.header.history {
            history.producers.retime(|time| retime(time).time);
        }
        self.batches.retime(retime)
    }

    fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let reader = &mut envelope::decode(MAGIC, bytes)?;
        let (front, rest) = bytes.split_at(envelope::OVERHEAD + reader.0.len());
        let len = reader.varint()?;
        require(len == rest.len() as u64, "its length is not the one that was sent")?;
        require(len <= MAX_BATCHES_LEN, "it is too long")?;
        let (mut fetch, salt): (FetchHeader, _) = (reader.get()?, salt(front));
        fetch.clock = SenderClock::decode_last(reader)?;
        if !reader.0.is_empty() {
            (fetch.removals, fetch.settled) = reader.get()?;
        }
        let (mut headers, mut at, mut end) = (Vec::new(), front.len(), fetch.offsets.start);
        while at < bytes.len() {
            let mut reader = Reader(&bytes[at..]);
            let header = BatchHeader::decode(reader.0, batch::checksum_seed(salt, at as u64))?;
            reader.take(header.header_len.into())?;
            header.check_body(reader.take(header.body_len as usize)?)?;
            let in_order = header.base >= end && header.leader_epoch <= fetch.leader_epoch;
            require(in_order, "a batch is out of order")?;
            (at, end) = (at + header.len() as usize, header.end());
            headers.push(header);
        }
        let whole = end == fetch.offsets.end && headers.last().is_none_or(|last| !last.continued);
        require(whole, "its batches do not end where it does")?;
        Ok(Self { header: fetch, batches: EncodedBatches { bytes: rest.to_vec(), headers } })
    }
}

pub(crate) fn salt(envelope: &[u8]) -> u64 {
    u64::from(short_checksum(envelope, 0)) << 32
}

wire_struct!(FetchHeader {
    topic, queue, leader_epoch, offsets, prev_epoch, leader_end, high_watermark, log_start,
    tombstones_dropped_to, deletes_applied, losses, history,
} skip clock, removals, settled check |it| {
    let history_end = it.history.as_ref().map_or(0, |history| history.end);
    let valid = [it.log_start, it.offsets.start, it.offsets.end, it.leader_end].is_sorted()
        && history_end.max(it.log_start) <= it.committed();
    require(valid, "its offsets contradict each other")
});

impl FetchHeader {
    /// The leader's high watermark, capped at the shipment's end.
    pub(crate) fn committed(&self) -> u64 {
        self.high_watermark.min(self.offsets.end)
    }

    /// The offset from which `history` replaces the follower's own.
    pub(crate) fn history_start(&self) -> u64 {
        if self.prev_epoch.is_none() { 0 } else { self.offsets.start }
    }
}

impl_debug!(Shipment, |it| {
    queue: it.header.queue,
    epoch: it.header.leader_epoch,
    offsets: it.header.offsets,
    bytes: it.batches.bytes.len(),
});
