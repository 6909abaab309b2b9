//! The idempotent producers that a queue remembers, each with its last few batches.
//!
//! ```text
//! count v | (id v | epoch v | append time v | count v | (sequence v | messages v | offset v)...)...
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::batch::{BatchHeader, ProducerSequence};
use super::wire::{Unbounded, Wire, wire_struct, wire_value};

/// How many of a producer's latest batches are recognised when they are retried.
const RECENT_BATCHES: usize = 5;
const SEQUENCE_MASK: u32 = (1 << 31) - 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerStates {
    by_id: BTreeMap<u64, ProducerState>,
    /// The end offset of each producer's last batch, with its id. Idleness is ordered by offset and
    /// not by a clock, so that all replicas evict the same producers.
    by_last_end: BTreeSet<(u64, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct ProducerState {
    epoch: u16,
    /// The append time of its last batch.
    time: u64,
    /// Oldest first.
    recent: Vec<BatchMeta>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct BatchMeta {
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
    /// It repeats the numbers of the batch at `base`. The next sequence is `expected`.
    Retry { base: u64, expected: u32 },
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
        } else if state.recent.len() >= RECENT_BATCHES {
            state.recent.remove(0);
        }
        (state.epoch, state.time) = (epoch, batch.time);
        state.recent.reserve_exact(1);
        let base = batch.end().saturating_sub(count.into());
        state.recent.push(BatchMeta { sequence, count, base });
        self.by_last_end.insert((state.last_end(), id));
    }

    /// Checks a batch of `count` messages. Producers idle since before `cutoff` are unknown.
    pub(super) fn check_sequence(
        &self,
        producer: ProducerSequence,
        count: u32,
        cutoff: u64,
    ) -> SequenceCheck {
        let Some(state) = self.by_id.get(&producer.id).filter(|state| state.time >= cutoff) else {
            return SequenceCheck::Unknown;
        };
        let expected = if producer.epoch > state.epoch { 0 } else { state.next_sequence() };
        let repeats = |it: &&BatchMeta| (it.sequence, it.count) == (producer.sequence, count);
        match state.recent.iter().find(repeats).filter(|_| producer.epoch == state.epoch) {
            Some(batch) => SequenceCheck::Retry { base: batch.base, expected },
            None if producer.epoch < state.epoch => SequenceCheck::OldEpoch(state.epoch),
            None if producer.sequence == expected => SequenceCheck::Next,
            None => SequenceCheck::OutOfSequence(expected),
        }
    }

    /// Forgets the producers that have been idle since before the append time `cutoff`.
    pub(super) fn expire_before(&mut self, cutoff: u64, is_needed: impl Fn(u64) -> bool) {
        self.by_id.retain(|id, state| {
            let stays = state.time >= cutoff || is_needed(*id);
            if !stays {
                self.by_last_end.remove(&(state.last_end(), *id));
            }
            stays
        });
    }

    /// Forgets the longest idle producers, until at most `max` are left.
    #[inline]
    pub(super) fn evict_down_to(&mut self, max: u32, is_needed: impl Fn(u64) -> bool) {
        while self.by_id.len() > max as usize
            && let Some(&idlest) = self.by_last_end.iter().find(|(_, id)| !is_needed(*id))
        {
            self.by_last_end.remove(&idlest);
            self.by_id.remove(&idlest.1);
        }
    }

    /// The last message of each of these producers, with the append time of that.
    pub(crate) fn last_messages(
        &self,
        ids: RangeInclusive<u64>,
    ) -> impl Iterator<Item = (ProducerSequence, u64)> {
        self.by_id.range(ids).map(|(&id, state)| {
            let sequence = state.next_sequence().wrapping_sub(1) & SEQUENCE_MASK;
            (ProducerSequence { id, epoch: state.epoch, sequence }, state.time)
        })
    }

    /// The producers with a batch that ends in `from + 1..=end`, in their state as of `end`.
    pub(super) fn slice(&self, from: u64, end: u64) -> Self {
        let mut slice = Self::default();
        for (id, state) in &self.by_id {
            let recent = &state.recent[..state.recent.partition_point(|batch| batch.end() <= end)];
            if recent.last().is_some_and(|last| last.end() > from) {
                slice.insert(*id, ProducerState { recent: recent.to_vec(), ..*state });
            }
        }
        slice
    }

    /// Maps the producers' times onto another store's timeline.
    pub(super) fn retime(&mut self, retime: impl Fn(u64) -> u64) {
        self.by_id.values_mut().for_each(|state| state.time = retime(state.time));
    }

    /// Replaces the state of each producer that `later` has.
    pub(super) fn merge(&mut self, later: &Self) {
        later.by_id.iter().for_each(|(id, state)| self.insert(*id, state.clone()));
    }

    fn insert(&mut self, id: u64, state: ProducerState) {
        let last_end = state.last_end();
        if let Some(replaced) = self.by_id.insert(id, state) {
            self.by_last_end.remove(&(replaced.last_end(), id));
        }
        self.by_last_end.insert((last_end, id));
    }
}

impl BatchMeta {
    fn end(&self) -> u64 {
        self.base + u64::from(self.count)
    }
}

impl ProducerState {
    fn next_sequence(&self) -> u32 {
        self.recent.last().map_or(0, |it| it.sequence.wrapping_add(it.count) & SEQUENCE_MASK)
    }

    fn last_end(&self) -> u64 {
        self.recent.last().map_or(0, BatchMeta::end)
    }
}

wire_struct!(BatchMeta { sequence, count, base });
wire_struct!(ProducerState { epoch, time as Unbounded, recent });
wire_value!(ProducerStates, |out, it| Wire::<Unbounded>::write(&it.by_id, out), |reader| {
    let mut by_id: BTreeMap<u64, ProducerState> = Wire::<Unbounded>::read(reader)?;
    by_id.values_mut().for_each(|state| state.recent.shrink_to_fit());
    let by_last_end = by_id.iter().map(|(id, state)| (state.last_end(), *id)).collect();
    Ok(Self { by_id, by_last_end })
});
