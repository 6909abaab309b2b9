//! What a queue remembers of its appends after compaction has stripped that from their batches: the
//! idempotent producers' state, the leader epoch cache, the host's value, and its transactions.

use std::ops::Range;

use bytes::Bytes;

use super::batch::{BatchHeader, ProducerSequence};
use super::batch_builder::EncodedBatches;
use super::producer_state::{ProducerStates, SequenceCheck};
use super::transaction_state::TransactionStates;
use super::wire::{require, wire_struct};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct AppendHistory {
    /// It reflects the batches that end at or below this offset.
    pub end: u64,
    pub producers: ProducerStates,
    /// Each leader epoch with its first offset, in ascending order of both.
    pub epochs: Vec<(u32, u64)>,
    /// The host's latest value, with the end of the append that carried it.
    pub host_value: Option<(u64, Bytes)>,
    /// Each replica has these from its own batches, so they are never shipped.
    pub transactions: Box<TransactionStates>,
}

impl AppendHistory {
    /// Applies the next batch, unless it is already reflected.
    #[inline]
    pub(crate) fn apply(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if batch.end() <= self.end {
            return;
        }
        self.end = batch.end();
        self.record_epoch(batch.leader_epoch, batch.base);
        if host_value.is_some() || batch.producer.is_some() || batch.transaction.is_some() {
            self.apply_attributes(batch, host_value);
        }
    }

    fn apply_attributes(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if let Some(value) = host_value {
            self.host_value = Some((batch.end(), Bytes::copy_from_slice(value)));
        }
        if let Some((producer, count)) = batch.producer {
            self.producers.apply(producer, count, batch);
        }
        if let Some(tag) = batch.transaction {
            self.transactions.apply(tag, batch);
        }
    }

    /// Checks a producer's batch of `count` messages. One that has been idle since before `cutoff`
    /// is unknown, unless it has a transaction open.
    pub(crate) fn check_sequence(
        &self,
        batch: ProducerSequence,
        count: u32,
        cutoff: u64,
    ) -> SequenceCheck {
        match self.producers.check_sequence(batch, count, cutoff) {
            SequenceCheck::Unknown if self.transactions.open_by(batch.id).is_some() => {
                self.producers.check_sequence(batch, count, 0)
            }
            check => check,
        }
    }

    /// Forgets the longest idle producers that have no transaction open, until `max` are left.
    #[inline]
    pub(crate) fn evict_producers(&mut self, max: u32) {
        self.producers.evict_down_to(max, |id| self.transactions.open_by(id).is_some());
    }

    /// [`Self::evict_producers`], which also forgets those that were last used before `cutoff`.
    pub(crate) fn prune_producers(&mut self, cutoff: u64, max: u32) {
        self.producers.expire_before(cutoff, |id| self.transactions.open_by(id).is_some());
        self.evict_producers(max);
        self.transactions.forget_sources(cutoff, max);
    }

    /// Applies the next batches, as far as they end at or below `end`.
    pub(crate) fn apply_all(&mut self, batches: &EncodedBatches, end: u64) {
        for (header, body) in batches.iter().take_while(|(header, _)| header.end() <= end) {
            self.apply(header, header.host_value(body));
        }
    }

    #[inline]
    fn record_epoch(&mut self, epoch: u32, start: u64) {
        if epoch > self.epochs.last().map_or(0, |(last, _)| *last) {
            self.epochs.push((epoch, start));
        }
    }

    /// The leader epoch in which the offset before `end` was written.
    pub(crate) fn epoch_before(&self, end: u64) -> u32 {
        let begun = &self.epochs[..self.epochs.partition_point(|(_, start)| *start < end)];
        begun.last().map_or(0, |(epoch, _)| *epoch)
    }

    /// The entries from appends that ended within `offsets`. `None` if it covers none of them.
    pub(crate) fn slice(&self, offsets: Range<u64>) -> Option<Self> {
        let (from, end) = (offsets.start, offsets.end.min(self.end));
        let begun = |(_, start): &(u32, u64)| (from..end).contains(start);
        (from < end).then(|| Self {
            end,
            producers: self.producers.slice(from, end),
            epochs: self.epochs.iter().copied().filter(begun).collect(),
            host_value: self.host_value.clone().filter(|(at, _)| from < *at && *at <= end),
            transactions: Box::default(),
        })
    }

    /// Merges in another replica's [`slice`](Self::slice) that starts at offset `from`.
    pub(crate) fn merge(&mut self, from: u64, slice: &Self) {
        self.end = self.end.max(slice.end);
        self.producers.merge(&slice.producers);
        self.epochs.retain(|(_, start)| *start < from);
        slice.epochs.iter().for_each(|(epoch, start)| self.record_epoch(*epoch, *start));
        self.host_value = slice.host_value.clone().or(self.host_value.take());
    }
}

wire_struct!(AppendHistory { end, producers, epochs, host_value } skip transactions check |history| {
    require(history.epochs.is_sorted(), "the leader epochs are out of order")
});
