//! What a queue remembers of its batches once compaction has taken them apart: its producers,
//! its leader epochs and the host's value.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::Fault;
use super::batch::{BatchHeader, ProducerSequence};
use super::pack::Packed;
use super::wire::{Put, Reader, require};

/// How many of a producer's batches can be told from new ones.
const REMEMBERED: usize = 5;
const SEQUENCE_MASK: u32 = (1 << 31) - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    /// It covers the batches that end at or below this offset.
    pub through: u64,
    pub producers: BTreeMap<u64, ProducerState>,
    /// Each leader epoch with its first offset. Both rise.
    pub epochs: Vec<(u32, u64)>,
    /// The host's latest value, with the end of the append that carried it.
    pub host_value: Option<(u64, Bytes)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerState {
    epoch: u16,
    /// The append time of its last batch.
    time: u64,
    /// Oldest first.
    recent: Vec<Sent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sent {
    sequence: u32,
    count: u32,
    base: u64,
}

/// What a producer's batch turns out to be.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    New,
    /// A retry of the batch that was stored from this offset.
    Retry(u64),
    /// The producer has since reached this epoch.
    OldEpoch(u16),
    /// This sequence was due, if the producer is known at all.
    OutOfSequence(Option<u32>),
}

impl Ledger {
    /// Takes in the next batch.
    #[inline]
    pub(crate) fn apply(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if batch.end() <= self.through {
            return;
        }
        self.through = batch.end();
        self.note_epoch(batch.epoch, batch.base);
        if host_value.is_some() || batch.producer.is_some() {
            self.note_sender(batch, host_value);
        }
    }

    fn note_sender(&mut self, batch: &BatchHeader, host_value: Option<&[u8]>) {
        if let Some(value) = host_value {
            self.host_value = Some((batch.end(), Bytes::copy_from_slice(value)));
        }
        if let Some((ProducerSequence { id, epoch, sequence }, count)) = batch.producer {
            let state = self.producers.entry(id).or_default();
            let follows = state.epoch == epoch && state.next_sequence() == sequence;
            if !follows {
                state.recent.clear();
            } else if state.recent.len() >= REMEMBERED {
                state.recent.remove(0);
            }
            (state.epoch, state.time) = (epoch, batch.time);
            state.recent.push(Sent {
                sequence,
                count,
                base: batch.end().saturating_sub(count.into()),
            });
        }
    }

    /// Takes in the next batches, as far as they end at or below `end`.
    pub(crate) fn apply_all(&mut self, packed: &Packed, end: u64) {
        for (header, body) in packed.batches().take_while(|(header, _)| header.end() <= end) {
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

    /// What it still has from appends that ended among `offsets`, unless it covers none of them.
    pub(crate) fn excerpt(&self, offsets: Range<u64>) -> Option<Self> {
        let (from, through) = (offsets.start, offsets.end.min(self.through));
        let producer = |(id, state): (&u64, &ProducerState)| {
            let recent =
                &state.recent[..state.recent.partition_point(|sent| sent.end() <= through)];
            let news = recent.last().is_some_and(|last| last.end() > from);
            news.then(|| (*id, ProducerState { recent: recent.to_vec(), ..*state }))
        };
        let begun = |(_, start): &(u32, u64)| (from..through).contains(start);
        (from < through).then(|| Self {
            through,
            producers: self.producers.iter().filter_map(producer).collect(),
            epochs: self.epochs.iter().copied().filter(begun).collect(),
            host_value: self.host_value.clone().filter(|(end, _)| from < *end && *end <= through),
        })
    }

    /// Takes in another replica's excerpt from offset `from` on.
    pub(crate) fn absorb(&mut self, from: u64, excerpt: &Self) {
        self.through = self.through.max(excerpt.through);
        self.producers.extend(excerpt.producers.clone());
        self.epochs.retain(|(_, start)| *start < from);
        excerpt.epochs.iter().for_each(|(epoch, start)| self.note_epoch(*epoch, *start));
        self.host_value = excerpt.host_value.clone().or(self.host_value.take());
    }

    /// Judges a batch of `count` messages. Producers idle since before `horizon` are unknown.
    pub(crate) fn judge(&self, producer: ProducerSequence, count: u32, horizon: u64) -> Verdict {
        let state = self.producers.get(&producer.id).filter(|state| state.time >= horizon);
        let due = match state {
            None => None,
            Some(state) if producer.epoch < state.epoch => return Verdict::OldEpoch(state.epoch),
            Some(state) if producer.epoch > state.epoch => Some(0),
            Some(state) => {
                let same = |sent: &&Sent| (sent.sequence, sent.count) == (producer.sequence, count);
                if let Some(sent) = state.recent.iter().find(same) {
                    return Verdict::Retry(sent.base);
                }
                Some(state.next_sequence())
            }
        };
        if producer.sequence == due.unwrap_or(0) {
            Verdict::New
        } else {
            Verdict::OutOfSequence(due)
        }
    }

    pub(crate) fn forget_producers_before(&mut self, horizon: u64) {
        self.producers.retain(|_, state| state.time >= horizon);
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.through);
        out.put_list(&self.producers, |out, (id, state)| {
            [*id, state.epoch.into(), state.time]
                .into_iter()
                .for_each(|field| out.put_varint(field));
            out.put_list(&state.recent, |out, sent| {
                [sent.sequence.into(), sent.count.into(), sent.base]
                    .into_iter()
                    .for_each(|field| out.put_varint(field));
            });
        });
        out.put_list(&self.epochs, |out, (epoch, start)| {
            out.put_varint((*epoch).into());
            out.put_varint(*start);
        });
        out.put_option(self.host_value.as_ref(), |out, (end, value)| {
            out.put_varint(*end);
            out.put_bytes(value);
        });
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Result<Self, Fault> {
        let sent = |reader: &mut Reader<'_>| {
            Ok(Sent { sequence: reader.number()?, count: reader.number()?, base: reader.offset()? })
        };
        let ledger = Self {
            through: reader.offset()?,
            producers: reader.list(|reader| {
                let (id, epoch, time) = (reader.varint()?, reader.number()?, reader.varint()?);
                Ok((id, ProducerState { epoch, time, recent: reader.list(sent)? }))
            })?,
            epochs: reader.list(|reader| Ok((reader.number()?, reader.offset()?)))?,
            host_value: reader
                .option(|reader| Ok((reader.offset()?, Bytes::copy_from_slice(reader.bytes()?))))?,
        };
        require(ledger.epochs.is_sorted(), "the leader epochs are out of order")?;
        Ok(ledger)
    }
}

impl Sent {
    fn end(&self) -> u64 {
        self.base + u64::from(self.count)
    }
}

impl ProducerState {
    fn next_sequence(&self) -> u32 {
        self.recent.last().map_or(0, |sent| sent.sequence.wrapping_add(sent.count) & SEQUENCE_MASK)
    }
}
