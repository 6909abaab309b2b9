//! What a queue remembers of its appends after compaction has stripped that from their batches: the
//! idempotent producers' state, the leader epoch cache, and the host's value.

use std::ops::Range;

use bytes::Bytes;

use super::DecodeError;
use super::batch::BatchHeader;
use super::batch_builder::EncodedBatches;
use super::producer_state::ProducerStates;
use super::wire::{Put, Reader, require};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct AppendHistory {
    /// It reflects the batches that end at or below this offset.
    pub end: u64,
    pub producers: ProducerStates,
    /// Each leader epoch with its first offset, in ascending order of both.
    pub epochs: Vec<(u32, u64)>,
    /// The host's latest value, with the end of the append that carried it.
    pub host_value: Option<(u64, Bytes)>,
}

impl AppendHistory {
    /// Applies the next batch, unless it is already reflected.
    #[inline]
    pub(crate) fn apply(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if batch.end() <= self.end {
            return;
        }
        self.end = batch.end();
        self.note_epoch(batch.leader_epoch, batch.base);
        if host_value.is_some() || batch.producer.is_some() {
            self.note_sender(batch, host_value);
        }
    }

    fn note_sender(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if let Some(value) = host_value {
            self.host_value = Some((batch.end(), Bytes::copy_from_slice(value)));
        }
        if let Some((producer, count)) = batch.producer {
            self.producers.apply(producer, count, batch);
        }
    }

    /// Applies the next batches, as far as they end at or below `end`.
    pub(crate) fn apply_all(&mut self, packed: &EncodedBatches, end: u64) {
        for (header, body) in packed.iter().take_while(|(header, _)| header.end() <= end) {
            self.apply(header, header.host_value(body));
        }
    }

    #[inline]
    fn note_epoch(&mut self, epoch: u32, start: u64) {
        if epoch > self.epochs.last().map_or(0, |(last, _)| *last) {
            self.epochs.push((epoch, start));
        }
    }

    /// The leader epoch in which the offset before `end` was written.
    pub(crate) fn epoch_before(&self, end: u64) -> u32 {
        let begun = &self.epochs[..self.epochs.partition_point(|(_, start)| *start < end)];
        begun.last().map_or(0, |(epoch, _)| *epoch)
    }

    /// The entries from appends that ended within `offsets`. `None` if it covers none of those
    /// offsets.
    pub(crate) fn slice(&self, offsets: Range<u64>) -> Option<Self> {
        let (from, through) = (offsets.start, offsets.end.min(self.end));
        let begun = |(_, start): &(u32, u64)| (from..through).contains(start);
        (from < through).then(|| Self {
            end: through,
            producers: self.producers.slice(from, through),
            epochs: self.epochs.iter().copied().filter(begun).collect(),
            host_value: self.host_value.clone().filter(|(end, _)| from < *end && *end <= through),
        })
    }

    /// Merges in another replica's [`slice`](Self::slice) that starts at offset `from`.
    pub(crate) fn merge(&mut self, from: u64, excerpt: &Self) {
        self.end = self.end.max(excerpt.end);
        self.producers.merge(&excerpt.producers);
        self.epochs.retain(|(_, start)| *start < from);
        excerpt.epochs.iter().for_each(|(epoch, start)| self.note_epoch(*epoch, *start));
        self.host_value = excerpt.host_value.clone().or(self.host_value.take());
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.end);
        self.producers.encode(out);
        out.put_list(&self.epochs, |out, (epoch, start)| {
            out.put_varint((*epoch).into());
            out.put_varint(*start);
        });
        out.put_option(self.host_value.as_ref(), |out, (end, value)| {
            out.put_varint(*end);
            out.put_bytes(value);
        });
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let ledger = Self {
            end: reader.offset()?,
            producers: ProducerStates::decode(reader)?,
            epochs: reader.list(|reader| Ok((reader.number()?, reader.offset()?)))?,
            host_value: reader
                .option(|reader| Ok((reader.offset()?, Bytes::copy_from_slice(reader.bytes()?))))?,
        };
        require(ledger.epochs.is_sorted(), "the leader epochs are out of order")?;
        Ok(ledger)
    }
}
