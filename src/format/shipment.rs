//! What a leader sends a follower: stored batches, and the facts that compaction took out of them.
//!
//! ```text
//! envelope around the label | batches, as in a segment
//! ```
//!
//! The batches' header checksums are seeded from the label, so none passes in another shipment.

use std::ops::Range;

use super::batch::{self, BatchHeader};
use super::envelope::{self, Magic};
use super::ledger::Ledger;
use super::manifest::{CleanPoints, Loss};
use super::pack::Packed;
use super::retime::{Retimed, SenderClock};
use super::wire::{Put, Reader, require};
use super::{Fault, short_sum};
use crate::config::TopicId;

pub(crate) const MAGIC: Magic = Magic(*b"LWsh");
/// Above the largest append, and low enough that a segment can address it.
const MAX_BATCHES_LEN: u64 = 2 << 30;

/// A stretch of a leader's queue on its way to a follower: whole appends, as they are stored.
#[derive(Clone)]
pub struct Shipment {
    pub(crate) label: Label,
    /// They lie in the label's offsets, and the last one reaches the end of those.
    pub(crate) packed: Packed,
}

#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub topic: TopicId,
    pub queue: u32,
    /// The epoch in which the sender leads.
    pub epoch: u32,
    pub offsets: Range<u64>,
    pub joint: Joint,
    /// The leader's written end, its committed end, and its start.
    pub leader_end: u64,
    pub high_watermark: u64,
    pub start: u64,
    /// Every tombstone that the leader has dropped lay below this offset.
    pub dropped: u64,
    /// The leader's clean points, in this queue and in its descendants.
    pub clean: CleanPoints,
    pub losses: Vec<Loss>,
    /// What the leader's ledger has from these offsets, where the batches may no longer tell it.
    pub ledger: Option<Ledger>,
    /// The first release sends none.
    pub clock: Option<SenderClock>,
}

/// What a shipment is to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Joint {
    /// Nothing: it is the first of a whole copy.
    Start,
    /// A log whose last offset was written in this epoch.
    After(u32),
}

impl Shipment {
    /// The offsets that it covers, gaps included. Empty if the follower was caught up.
    pub fn offsets(&self) -> Range<u64> {
        self.label.offsets.clone()
    }

    /// The epoch in which its sender leads.
    pub fn epoch(&self) -> u32 {
        self.label.epoch
    }

    /// The leader's start. A follower may [trim](crate::Queue::trim) up to it.
    pub fn leader_start(&self) -> u64 {
        self.label.start
    }

    /// The end of all that the leader had written.
    pub fn leader_end(&self) -> u64 {
        self.label.leader_end
    }

    /// Versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = envelope::seal(MAGIC, |out| {
            out.put_varint(self.packed.bytes.len() as u64);
            self.label.encode(out);
        });
        let (salt, mut at) = (salt(&out), out.len());
        out.extend_from_slice(&self.packed.bytes);
        for header in &self.packed.headers {
            let header = BatchHeader { vouched: 0, ..*header };
            header.stamp(&mut out[at..], batch::seed(salt, at as u64));
            at += header.len() as usize;
        }
        out
    }

    /// The shipment that [`Shipment::to_bytes`] made. It checks every byte, and decodes no message.
    pub fn from_bytes(bytes: &[u8]) -> crate::Result<Self> {
        Self::decode(bytes).map_err(|fault| fault.unusable("shipment"))
    }

    /// Gives all that it carries other append times.
    pub(crate) fn retime(&mut self, retime: impl Fn(u64) -> Retimed) -> Result<(), Fault> {
        if let Some(ledger) = &mut self.label.ledger {
            ledger.producers.retime(|time| retime(time).time);
        }
        self.packed.retime(retime)
    }

    fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let reader = &mut envelope::open(MAGIC, bytes)?;
        let (front, rest) = bytes.split_at(envelope::OVERHEAD + reader.0.len());
        let len = reader.varint()?;
        require(len == rest.len() as u64, "its length is not the one that was sent")?;
        require(len <= MAX_BATCHES_LEN, "it is too long")?;
        let (label, salt) = (Label::decode(reader)?, salt(front));
        let (mut headers, mut at, mut end) = (Vec::new(), front.len(), label.offsets.start);
        while at < bytes.len() {
            let mut reader = Reader(&bytes[at..]);
            let header = BatchHeader::decode(reader.0, batch::seed(salt, at as u64))?;
            reader.take(header.header_len.into())?;
            header.check_body(reader.take(header.body_len as usize)?)?;
            require(header.base >= end && header.epoch <= label.epoch, "a batch is out of order")?;
            (at, end) = (at + header.len() as usize, header.end());
            headers.push(header);
        }
        let whole = end == label.offsets.end && headers.last().is_none_or(|last| !last.continued);
        require(whole, "its batches do not end where it does")?;
        Ok(Self { label, packed: Packed { bytes: rest.to_vec(), headers } })
    }
}

pub(crate) fn salt(envelope: &[u8]) -> u64 {
    u64::from(short_sum(envelope, 0)) << 32
}

impl Label {
    /// The leader's high watermark, as far as the shipment reaches.
    pub(crate) fn committed(&self) -> u64 {
        self.high_watermark.min(self.offsets.end)
    }

    /// The offset from which its ledger speaks.
    pub(crate) fn ledger_from(&self) -> u64 {
        if self.joint == Joint::Start { 0 } else { self.offsets.start }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let Self { queue, epoch, leader_end, high_watermark, start, dropped, .. } = *self;
        let Range { start: from, end } = self.offsets;
        out.extend_from_slice(&self.topic.0.to_le_bytes());
        [queue.into(), epoch.into(), from, end].into_iter().for_each(|field| out.put_varint(field));
        let previous = if let Joint::After(epoch) = self.joint { Some(epoch.into()) } else { None };
        out.put_option(previous, Put::put_varint);
        for field in [leader_end, high_watermark, start, dropped] {
            out.put_varint(field);
        }
        self.clean.encode(out);
        out.put_list(&self.losses, Loss::encode);
        out.put_option(self.ledger.as_ref(), |out, ledger| ledger.encode(out));
        SenderClock::encode_last(self.clock, out);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Fault> {
        let label = Self {
            topic: TopicId(u128::from_le_bytes(reader.array()?)),
            queue: reader.number()?,
            epoch: reader.number()?,
            offsets: reader.offset()?..reader.offset()?,
            joint: reader.option(Reader::number)?.map_or(Joint::Start, Joint::After),
            leader_end: reader.offset()?,
            high_watermark: reader.offset()?,
            start: reader.offset()?,
            dropped: reader.offset()?,
            clean: CleanPoints::decode(reader)?,
            losses: reader.list(Loss::decode)?,
            ledger: reader.option(Ledger::decode)?,
            clock: SenderClock::decode_last(reader)?,
        };
        let through = label.ledger.as_ref().map_or(0, |ledger| ledger.through);
        let fits = [label.start, label.offsets.start, label.offsets.end, label.leader_end]
            .is_sorted()
            && through.max(label.start) <= label.committed();
        require(fits, "its offsets contradict each other")?;
        Ok(label)
    }
}

impl std::fmt::Debug for Shipment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shipment")
            .field("queue", &self.label.queue)
            .field("epoch", &self.label.epoch)
            .field("offsets", &self.label.offsets)
            .field("bytes", &self.packed.bytes.len())
            .finish()
    }
}
