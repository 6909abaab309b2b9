//! A leader's response to a follower's fetch: stored batches, under a header with the leader's
//! watermarks and whatever compaction has stripped from those batches.
//!
//! ```text
//! envelope around the fetch header | batches, as in a segment
//! ```
//!
//! The batches' header checksums are seeded from the fetch header, so a batch is valid in no other
//! shipment.

use std::ops::Range;

use super::append_history::AppendHistory;
use super::batch::{self, BatchHeader};
use super::batch_builder::EncodedBatches;
use super::envelope::{self, Magic};
use super::manifest::{DataLoss, DeletesApplied};
use super::retime::{Retimed, SenderClock};
use super::wire::{Put, Reader, require};
use super::{DecodeError, short_checksum};
use crate::config::TopicId;

pub(crate) const MAGIC: Magic = Magic(*b"LWsh");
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
    pub prev_epoch: PrevEpoch,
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
}

/// The leader epoch of the offset before a shipment, which the follower's log must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PrevEpoch {
    /// The shipment is the first of a full copy, and follows nothing.
    None,
    Epoch(u32),
}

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

    /// Encodes it as versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = envelope::encode(MAGIC, |out| {
            out.put_varint(self.batches.bytes.len() as u64);
            self.header.encode(out);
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
    pub fn from_bytes(bytes: &[u8]) -> crate::Result<Self> {
        Self::decode(bytes).map_err(|fault| fault.to_input_error("shipment"))
    }

    /// Maps all of its append times onto another timeline.
    pub(crate) fn retime(&mut self, retime: impl Fn(u64) -> Retimed) -> Result<(), DecodeError> {
        if let Some(ledger) = &mut self.header.history {
            ledger.producers.retime(|time| retime(time).time);
        }
        self.batches.retime(retime)
    }

    fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let reader = &mut envelope::decode(MAGIC, bytes)?;
        let (front, rest) = bytes.split_at(envelope::OVERHEAD + reader.0.len());
        let len = reader.varint()?;
        require(len == rest.len() as u64, "its length is not the one that was sent")?;
        require(len <= MAX_BATCHES_LEN, "it is too long")?;
        let (label, salt) = (FetchHeader::decode(reader)?, salt(front));
        let (mut headers, mut at, mut end) = (Vec::new(), front.len(), label.offsets.start);
        while at < bytes.len() {
            let mut reader = Reader(&bytes[at..]);
            let header = BatchHeader::decode(reader.0, batch::checksum_seed(salt, at as u64))?;
            reader.take(header.header_len.into())?;
            header.check_body(reader.take(header.body_len as usize)?)?;
            require(
                header.base >= end && header.leader_epoch <= label.leader_epoch,
                "a batch is out of order",
            )?;
            (at, end) = (at + header.len() as usize, header.end());
            headers.push(header);
        }
        let whole = end == label.offsets.end && headers.last().is_none_or(|last| !last.continued);
        require(whole, "its batches do not end where it does")?;
        Ok(Self { header: label, batches: EncodedBatches { bytes: rest.to_vec(), headers } })
    }
}

pub(crate) fn salt(envelope: &[u8]) -> u64 {
    u64::from(short_checksum(envelope, 0)) << 32
}

impl FetchHeader {
    /// The leader's high watermark, capped at the shipment's end.
    pub(crate) fn committed(&self) -> u64 {
        self.high_watermark.min(self.offsets.end)
    }

    /// The offset from which `history` replaces the follower's own.
    pub(crate) fn history_start(&self) -> u64 {
        if self.prev_epoch == PrevEpoch::None { 0 } else { self.offsets.start }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let Self {
            queue,
            leader_epoch: epoch,
            leader_end,
            high_watermark,
            log_start: start,
            tombstones_dropped_to: dropped,
            ..
        } = *self;
        let Range { start: from, end } = self.offsets;
        out.extend_from_slice(&self.topic.0.to_le_bytes());
        [queue.into(), epoch.into(), from, end].into_iter().for_each(|field| out.put_varint(field));
        let previous =
            if let PrevEpoch::Epoch(epoch) = self.prev_epoch { Some(epoch.into()) } else { None };
        out.put_option(previous, Put::put_varint);
        for field in [leader_end, high_watermark, start, dropped] {
            out.put_varint(field);
        }
        self.deletes_applied.encode(out);
        out.put_list(&self.losses, DataLoss::encode);
        out.put_option(self.history.as_ref(), |out, ledger| ledger.encode(out));
        SenderClock::encode_last(self.clock, out);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let label = Self {
            topic: TopicId(u128::from_le_bytes(reader.array()?)),
            queue: reader.number()?,
            leader_epoch: reader.number()?,
            offsets: reader.offset()?..reader.offset()?,
            prev_epoch: reader.option(Reader::number)?.map_or(PrevEpoch::None, PrevEpoch::Epoch),
            leader_end: reader.offset()?,
            high_watermark: reader.offset()?,
            log_start: reader.offset()?,
            tombstones_dropped_to: reader.offset()?,
            deletes_applied: DeletesApplied::decode(reader)?,
            losses: reader.list(DataLoss::decode)?,
            history: reader.option(AppendHistory::decode)?,
            clock: SenderClock::decode_last(reader)?,
        };
        let through = label.history.as_ref().map_or(0, |ledger| ledger.end);
        let fits = [label.log_start, label.offsets.start, label.offsets.end, label.leader_end]
            .is_sorted()
            && through.max(label.log_start) <= label.committed();
        require(fits, "its offsets contradict each other")?;
        Ok(label)
    }
}

impl std::fmt::Debug for Shipment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shipment")
            .field("queue", &self.header.queue)
            .field("epoch", &self.header.leader_epoch)
            .field("offsets", &self.header.offsets)
            .field("bytes", &self.batches.bytes.len())
            .finish()
    }
}
