//! The idempotent producers that a queue remembers, each with its last few batches.
//!
//! ```text
//! count v | (id v | epoch v | append time v | count v | (sequence v | messages v | offset v)...)...
//! ```

use std::collections::{BTreeMap, BTreeSet};

use super::DecodeError;
use super::batch::{BatchHeader, ProducerSequence};
use super::wire::{Put, Reader};

/// How many of a producer's latest batches are recognised when they are retried.
const REMEMBERED: usize = 5;
const SEQUENCE_MASK: u32 = (1 << 31) - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerStates {
    by_id: BTreeMap<u64, State>,
    /// The end offset of each producer's last batch, with its id. Idleness is ordered by offset and
    /// not by a clock, so that all replicas evict the same producers.
    by_last_end: BTreeSet<(u64, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct State {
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

/// How a batch's sequence number relates to its producer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SequenceCheck {
    /// The producer is new or has expired, so any sequence may be its next.
    Unknown,
    /// It has the expected sequence.
    Next,
    /// It repeats the numbers of the batch that was stored at `base`. The next sequence is `due`.
    Retry { base: u64, due: u32 },
    /// The producer has since reached this epoch.
    OldEpoch(u16),
    /// It has the wrong sequence, and this one was expected.
    OutOfSequence(u32),
}

impl ProducerStates {
    /// Records a producer's next batch, which ends an append of `count` messages.
    pub(super) fn apply(&mut self, producer: ProducerSequence, count: u32, batch: &BatchHeader) {
        let ProducerSequence { id, epoch, sequence } = producer;
        let state = self.by_id.entry(id).or_default();
        self.by_last_end.remove(&(state.last_end(), id));
        if (state.epoch, state.next_sequence()) != (epoch, sequence) {
            state.recent.clear();
        } else if state.recent.len() >= REMEMBERED {
            state.recent.remove(0);
        }
        (state.epoch, state.time) = (epoch, batch.time);
        state.recent.reserve_exact(1);
        state.recent.push(Sent { sequence, count, base: batch.end().saturating_sub(count.into()) });
        self.by_last_end.insert((state.last_end(), id));
    }

    /// Checks a batch of `count` messages. Producers idle since before `cutoff` are unknown.
    pub(crate) fn check_sequence(
        &self,
        producer: ProducerSequence,
        count: u32,
        horizon: u64,
    ) -> SequenceCheck {
        let due = match self.by_id.get(&producer.id).filter(|state| state.time >= horizon) {
            None => return SequenceCheck::Unknown,
            Some(state) if producer.epoch < state.epoch => {
                return SequenceCheck::OldEpoch(state.epoch);
            }
            Some(state) if producer.epoch > state.epoch => 0,
            Some(state) => {
                let same = |sent: &&Sent| (sent.sequence, sent.count) == (producer.sequence, count);
                if let Some(sent) = state.recent.iter().find(same) {
                    return SequenceCheck::Retry { base: sent.base, due: state.next_sequence() };
                }
                state.next_sequence()
            }
        };
        if producer.sequence == due {
            SequenceCheck::Next
        } else {
            SequenceCheck::OutOfSequence(due)
        }
    }

    /// Forgets the producers that have been idle since before the append time `cutoff`.
    pub(crate) fn expire_before(&mut self, horizon: u64) {
        self.by_id.retain(|id, state| {
            let stays = state.time >= horizon;
            if !stays {
                self.by_last_end.remove(&(state.last_end(), *id));
            }
            stays
        });
    }

    /// Forgets the longest idle producers, until at most `max` are left.
    #[inline]
    pub(crate) fn evict_down_to(&mut self, most: u32) {
        while self.by_id.len() > most as usize
            && let Some((_, id)) = self.by_last_end.pop_first()
        {
            self.by_id.remove(&id);
        }
    }

    /// The producers with a batch that ends in `from + 1..=end`, in their state as of `end`.
    pub(super) fn slice(&self, from: u64, through: u64) -> Self {
        let mut excerpt = Self::default();
        for (id, state) in &self.by_id {
            let recent =
                &state.recent[..state.recent.partition_point(|sent| sent.end() <= through)];
            if recent.last().is_some_and(|last| last.end() > from) {
                excerpt.insert(*id, State { recent: recent.to_vec(), ..*state });
            }
        }
        excerpt
    }

    /// Maps the producers' times onto another store's timeline.
    pub(super) fn retime(&mut self, retime: impl Fn(u64) -> u64) {
        self.by_id.values_mut().for_each(|state| state.time = retime(state.time));
    }

    /// Replaces the state of each producer that `later` has.
    pub(super) fn merge(&mut self, later: &Self) {
        later.by_id.iter().for_each(|(id, state)| self.insert(*id, state.clone()));
    }

    fn insert(&mut self, id: u64, state: State) {
        let last_end = state.last_end();
        if let Some(replaced) = self.by_id.insert(id, state) {
            self.by_last_end.remove(&(replaced.last_end(), id));
        }
        self.by_last_end.insert((last_end, id));
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_list(&self.by_id, |out, (id, state)| {
            [*id, state.epoch.into(), state.time]
                .into_iter()
                .for_each(|field| out.put_varint(field));
            out.put_list(&state.recent, |out, sent| {
                [sent.sequence.into(), sent.count.into(), sent.base]
                    .into_iter()
                    .for_each(|field| out.put_varint(field));
            });
        });
    }

    pub(super) fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let sent = |reader: &mut Reader<'_>| {
            Ok(Sent { sequence: reader.number()?, count: reader.number()?, base: reader.offset()? })
        };
        let by_id: BTreeMap<_, _> = reader.list(|reader| {
            let (id, epoch, time) = (reader.varint()?, reader.number()?, reader.varint()?);
            let mut recent: Vec<_> = reader.list(sent)?;
            recent.shrink_to_fit();
            Ok((id, State { epoch, time, recent }))
        })?;
        let by_last_end = by_id.iter().map(|(id, state)| (state.last_end(), *id)).collect();
        Ok(Self { by_id, by_last_end })
    }
}

impl Sent {
    fn end(&self) -> u64 {
        self.base + u64::from(self.count)
    }
}

impl State {
    fn next_sequence(&self) -> u32 {
        self.recent.last().map_or(0, |sent| sent.sequence.wrapping_add(sent.count) & SEQUENCE_MASK)
    }

    fn last_end(&self) -> u64 {
        self.recent.last().map_or(0, Sent::end)
    }
}
