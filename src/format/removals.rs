//! What compaction has removed from a queue, in as much detail as a read of the past needs to tell
//! whether its answer is still the true one.

use std::collections::BTreeMap;

use super::wire::wire_struct;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Removals {
    /// Where the successors of the removed messages are, by the number of their queue: this one, or
    /// a descendant. A message's *successor* is the next one of its key.
    pub successors: BTreeMap<u32, Successors>,
    /// Every removed message had a lower offset.
    pub end: u64,
    /// One from offset `versions_from` on went only with a due tombstone, or when its key had this
    /// many newer messages.
    pub versions: u32,
    pub versions_from: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Successors {
    /// They all have lower offsets, and no later append time.
    pub end: u64,
    pub time: u64,
    /// The due tombstones with which a key's history went all have lower offsets.
    pub tombstones_end: u64,
}

wire_struct!(Successors { end, time, tombstones_end });
wire_struct!(Removals { successors, end, versions, versions_from });

impl Removals {
    pub(crate) const NONE: Self =
        Self { successors: BTreeMap::new(), end: 0, versions: u32::MAX, versions_from: 0 };

    /// Of any messages below `end`. `queues` are those that may have their successors, each as its
    /// number, its end and its last append time.
    pub(crate) fn any_below(end: u64, queues: impl Iterator<Item = (u32, u64, u64)>) -> Self {
        let successors =
            queues.map(|(queue, end, time)| (queue, Successors { end, time, tombstones_end: 0 }));
        Self { successors: successors.collect(), end, versions: 1, versions_from: 0 }
    }

    /// Takes in removals that came after these.
    pub(crate) fn add(&mut self, later: &Self) {
        for (queue, more) in &later.successors {
            let known = self.successors.entry(*queue).or_default();
            if more.end > known.end {
                (known.end, known.time) = (more.end, more.time.max(known.time));
            }
            known.tombstones_end = known.tombstones_end.max(more.tombstones_end);
        }
        if later.versions > self.versions {
            self.versions_from = self.versions_from.max(self.end);
        }
        self.versions = later.versions;
        self.versions_from = self.versions_from.max(later.versions_from);
        self.end = self.end.max(later.end);
    }

    /// Takes in a leader's, for a follower that copies over its gaps at append time `now`. The
    /// newer messages that the leader counted may not have come yet.
    pub(crate) fn add_leaders(&mut self, leaders: &Self, now: u64) {
        let mut copied =
            Self { versions: self.versions, versions_from: leaders.end, ..leaders.clone() };
        copied.successors.values_mut().for_each(|successors| successors.time = now);
        self.add(&copied);
    }
}
