//! What a batch's header says about its transaction.
//!
//! ```text
//! part:   source v | number v
//! marker: source v | number v | committed v | offsets back to the first part v | commit number v
//! ```
//!
//! A *part* has messages that count only if their transaction commits. A *marker* ends a
//! transaction in one queue. It takes one offset and holds no message, so to a reader it is a gap.

use std::fmt;

use super::DecodeResult;
use super::wire::{Reader, Unbounded, require, wire_struct};

/// Names one transaction in all of its queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TransactionId {
    /// Who began it: a producer's id, or one run of a store.
    pub source: u64,
    /// Rises with each transaction of that source.
    pub number: u64,
}

/// How a transaction has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum TransactionOutcome {
    /// All of its messages count.
    Committed,
    /// None of them does.
    Aborted,
}

/// A producer in one of its epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct ProducerEpoch {
    /// The producer's id.
    pub id: u64,
    /// Rises when the producer restarts or is timed out, which fences its earlier instance.
    pub epoch: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransactionTag {
    pub id: TransactionId,
    pub kind: TagKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TagKind {
    /// A part that a producer has sent.
    ProducerPart,
    /// A part that the store has written as it commits. Recovery may ask whether it has survived.
    CommitPart,
    Marker(Marker),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marker {
    pub outcome: TransactionOutcome,
    /// The offset of the transaction's first part, or of the marker itself if there is none.
    pub first: u64,
    /// Counts the commits that the store has made visible. It is 0 in any other marker.
    pub commit_number: u64,
}

impl TransactionTag {
    pub(crate) fn marker(&self) -> Option<&Marker> {
        if let TagKind::Marker(marker) = &self.kind { Some(marker) } else { None }
    }

    /// Gives `put` its kind, from 1 to 3, and its fields, for a batch at offset `base`.
    #[cold]
    pub(super) fn encode(&self, base: u64, put: impl FnOnce(u16, &[u64])) {
        let TransactionId { source, number } = self.id;
        match self.kind {
            TagKind::ProducerPart => put(1, &[source, number]),
            TagKind::CommitPart => put(2, &[source, number]),
            TagKind::Marker(Marker { outcome, first, commit_number }) => {
                let is_committed = outcome == TransactionOutcome::Committed;
                put(3, &[source, number, is_committed.into(), base - first, commit_number]);
            }
        }
    }

    pub(super) fn decode(kind: u16, base: u64, reader: &mut Reader<'_>) -> DecodeResult<Self> {
        use TransactionOutcome::{Aborted, Committed};
        let id = reader.get()?;
        let kind = match kind {
            1 => TagKind::ProducerPart,
            2 => TagKind::CommitPart,
            _ => {
                let outcome = if reader.flag()? { Committed } else { Aborted };
                let (back, commit_number) = (reader.varint()?, reader.offset()?);
                require(back <= base, "a transaction begins before offset 0")?;
                TagKind::Marker(Marker { outcome, first: base - back, commit_number })
            }
        };
        Ok(Self { id, kind })
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.source, self.number)
    }
}

wire_struct!(TransactionId { source as Unbounded, number as Unbounded });
wire_struct!(ProducerEpoch { id as Unbounded, epoch });
