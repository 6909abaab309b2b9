//! What a group has in one queue.

use lastword::Bytes;
use serde::{Deserialize, Serialize};

use super::{Clock, Stamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `None` if the group has only begun to read.
    pub committed: Option<Committed>,
    /// Where it resumes, or began.
    pub offset: u64,
    pub reader: Reader,
    pub loss: Option<Loss>,
    /// Whether the group has committed in an ancestor, whose values any tombstone here may delete.
    pub follows_commit: bool,
    /// It lasts until the record is reset, so that what was found of it before is then void.
    pub(super) serial: Option<u64>,
    pub written: Stamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Committed {
    /// A negative one is kept as Kafka's client sent it, and names no place.
    pub offset: i64,
    pub leader_epoch: Option<u32>,
    pub metadata: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reader {
    /// It cannot be told to rebuild, so tombstones wait for it.
    Bare {
        /// It needs no tombstone below this, wherever its offset is.
        floor: u64,
        /// Whether the queue's leader has raised the floor past the tombstones that were gone before
        /// the record held them. Only then does a dropped one above it count as missed.
        is_settled: bool,
    },
    /// A checkpoint of the one queue, which fails its reader if that has missed a delete.
    Position(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// Retention or a trim has passed it in a topic that is not compacted. A commit ends that.
    Passed,
    /// It needed the tombstones from this offset on. Bare commits keep the mark.
    MissedDelete { from: u64 },
}

impl Committed {
    pub fn at(offset: u64) -> Self {
        Self { offset: offset.cast_signed(), leader_epoch: None, metadata: String::new() }
    }
}

impl Reader {
    pub fn unsettled(floor: u64) -> Self {
        Self::Bare { floor, is_settled: false }
    }
}

impl Record {
    pub fn begun(offset: u64, reader: Reader) -> Self {
        let (committed, loss, follows_commit, serial, written) = Default::default();
        Self { committed, offset, reader, loss, follows_commit, serial, written }
    }

    pub fn committed(offset: u64, reader: Reader) -> Self {
        Self { committed: Some(Committed::at(offset)), ..Self::begun(offset, reader) }
    }

    pub fn committed_offset(&self) -> Option<u64> {
        self.committed.as_ref().and_then(|it| it.offset.try_into().ok())
    }

    pub fn is_bare(&self) -> bool {
        matches!(self.reader, Reader::Bare { .. })
    }

    pub fn is_unsettled(&self) -> bool {
        matches!(self.reader, Reader::Bare { is_settled: false, .. })
    }

    pub fn has_missed_delete(&self) -> bool {
        matches!(self.loss, Some(Loss::MissedDelete { .. }))
    }

    /// The offset from which the group may need every tombstone.
    pub fn needs_from(&self) -> u64 {
        self.offset.max(self.floor())
    }

    /// Whether it would go without tombstones that it needs if it reads a replica whose deletes are
    /// applied only up to `applied_to`.
    pub fn has_floor_above(&self, applied_to: u64) -> bool {
        self.floor() > applied_to.max(self.offset)
    }

    fn floor(&self) -> u64 {
        if let Reader::Bare { floor, .. } = self.reader { floor } else { 0 }
    }

    /// Whether tombstones wait for it.
    pub fn holds(&self, clock: &Clock) -> bool {
        self.is_bare() && !clock.is_past_retention(self.written)
    }

    /// Whether a bare reader misses a delete if the tombstones below `below` go. One that never
    /// commits may be anywhere, so it is judged only during its hold.
    pub fn misses(&self, below: u64, clock: &Clock) -> bool {
        self.is_bare() && self.is_judged(clock) && self.needs_from() < below
    }

    fn is_judged(&self, clock: &Clock) -> bool {
        self.committed_offset().is_some() || self.follows_commit || self.holds(clock)
    }

    /// The record for a bare reader that goes on from here.
    pub(super) fn renewed(mut self, clock: &Clock) -> Self {
        if !self.is_bare() || !self.is_judged(clock) {
            self.reader = Reader::unsettled(self.floor());
        }
        self
    }

    pub(super) fn after_commit(self, committed: Committed, clock: &Clock) -> Self {
        let mut record = self.renewed(clock);
        if let Ok(offset) = u64::try_from(committed.offset) {
            if offset < record.offset {
                record.reader = Reader::unsettled(record.floor());
            }
            record.offset = offset;
        }
        record.loss.take_if(|loss| *loss == Loss::Passed);
        Self { committed: Some(committed), ..record }
    }
}
