//! What compaction has removed from a queue, in as much detail as a read of the past needs to tell
//! whether its answer is still the true one.
//!
//! A message's *successor* is the next one of its key. Once that was appended, no answer depends on
//! the message, so this records only how far the successors of removed messages reach.

use std::collections::BTreeMap;

use super::wire::wire_struct;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Removals {
    /// By the number of the successors' queue: this one, or a descendant.
    pub successors: BTreeMap<u32, Successors>,
    /// As a rule, a message went only when its key had this many newer ones, or a due tombstone.
    pub versions: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Successors {
    pub all: Bound,
    /// Those of the messages that may have had fewer newer ones than the rule says: they went under
    /// an earlier setting, for an erasure deadline, or on a leader.
    pub early: Bound,
    /// Up to here anything may have gone, even a key's latest message.
    pub unknown: Bound,
    /// The due tombstones with which a key's history went all have lower offsets.
    pub tombstones_end: u64,
}

/// An offset above some messages, and an append time that none of them exceeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bound {
    pub end: u64,
    pub time: u64,
}

wire_struct!(Bound { end, time });
wire_struct!(Successors { all, early, unknown, tombstones_end });
wire_struct!(Removals { successors, versions });

impl Bound {
    fn cover(&mut self, other: Self) {
        if other.end > self.end {
            *self = Self { end: other.end, time: other.time.max(self.time) };
        }
    }
}

impl Removals {
    pub(crate) const NONE: Self = Self { successors: BTreeMap::new(), versions: u32::MAX };

    /// Of a queue whose past is not known. `queues` are it and its descendants, as they end now.
    pub(crate) fn unknown(queues: impl Iterator<Item = (u32, Bound)>) -> Self {
        let each = |(queue, end)| {
            (queue, Successors { all: end, early: end, unknown: end, tombstones_end: 0 })
        };
        Self { successors: queues.map(each).collect(), ..Self::NONE }
    }

    /// Takes in removals that came after these.
    pub(crate) fn add(&mut self, later: &Self) {
        if later.versions > std::mem::replace(&mut self.versions, later.versions) {
            self.successors.values_mut().for_each(|known| known.early = known.all);
        }
        for (queue, more) in &later.successors {
            let known = self.successors.entry(*queue).or_default();
            known.all.cover(more.all);
            known.early.cover(more.early);
            known.unknown.cover(more.unknown);
            known.tombstones_end = known.tombstones_end.max(more.tombstones_end);
        }
    }

    /// Takes in a leader's, for a follower that copies over its gaps at append time `now`. The
    /// newer messages that the leader counted may not have come yet.
    pub(crate) fn add_leaders(&mut self, leaders: &Self, now: u64) {
        let mut copied = Self { versions: self.versions, ..leaders.clone() };
        for Successors { all, early, unknown, .. } in copied.successors.values_mut() {
            (all.time, unknown.time) = (now, now);
            *early = *all;
        }
        self.add(&copied);
    }
}
