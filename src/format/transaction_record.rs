//! The coordinator's state, as the messages of a compacted topic.
//!
//! ```text
//! key  0 | slot v    value  framed: transaction | count v | (queue id 8 | end of its part?)...
//! key  1 | name      value  framed: a transactional producer, with its open transaction
//! ```
//!
//! Only commits are recorded. A transaction that is in no slot, and is not open, was aborted.

use std::collections::BTreeMap;

use super::transaction::{ProducerEpoch, TransactionId, TransactionOutcome};
use super::wire::{Fixed, Put, Reader, Unbounded, wire_struct, wire_value};
use super::{DecodeError, DecodeResult, envelope};
use crate::config::TopicId;

const MAGIC: [u8; 4] = *b"LWtx";
const COMMIT_KEY: u32 = 0;
const PRODUCER_KEY: u32 = 1;

/// The decision to commit a transaction. Its slot is reused once no marker of it can be lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CommitRecord {
    pub id: TransactionId,
    pub queues: Vec<RecordedQueue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordedQueue {
    pub queue_id: u64,
    /// If the record shared a sync with the queue's part, where that ends. The transaction has then
    /// committed only if the part has survived too.
    pub part_end: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerRecord {
    pub producer: ProducerEpoch,
    /// The epoch that may still ask for this one: it has asked before, or has ended with its
    /// transaction, at its request or by a timeout. An end that keeps the epoch clears it.
    pub previous: Option<ProducerEpoch>,
    pub timeout_ms: u64,
    /// That of the coordinator's own queue when it got its id. In a backup it differs.
    pub loss_epoch: u64,
    /// The append time of its last change.
    pub time: u64,
    /// The number of its open transaction, or else of its last.
    pub number: u64,
    pub open: Option<OpenRecord>,
    /// How its last transaction has ended: that of the `previous` epoch, if there is one.
    pub last_outcome: Option<TransactionOutcome>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct OpenRecord {
    /// The append time at which it began.
    pub began: u64,
    /// By topic and number.
    pub queues: BTreeMap<(String, u32), QueueId>,
    /// The offsets to commit with it, by group, and then by topic and queue.
    pub groups: BTreeMap<String, BTreeMap<(String, u32), PendingOffset>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId {
    pub id: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PendingOffset {
    pub topic: TopicId,
    pub offset: i64,
    pub metadata: String,
}

/// One change to the state, stored as one message. `None` is stored as a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StateEdit {
    Commit { slot: u32, record: Option<CommitRecord> },
    Producer { name: String, record: Option<ProducerRecord> },
}

impl ProducerRecord {
    /// Whether its current epoch has outlived a transaction.
    pub(crate) fn has_ended_in_epoch(&self) -> bool {
        self.last_outcome.is_some() && self.previous.is_none()
    }

    /// Its open transaction, or else its last.
    pub(crate) fn transaction(&self) -> TransactionId {
        TransactionId { source: self.producer.id, number: self.number }
    }
}

impl StateEdit {
    /// The key and the value of its message.
    pub(crate) fn encode(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        let mut key = Vec::new();
        let value = match self {
            Self::Commit { slot, record } => {
                key.put(&(COMMIT_KEY, *slot));
                record.as_ref().map(|record| envelope::encode(MAGIC, |out| out.put(record)))
            }
            Self::Producer { name, record } => {
                key.put(&PRODUCER_KEY);
                key.put(name);
                record.as_ref().map(|record| envelope::encode(MAGIC, |out| out.put(record)))
            }
        };
        (key, value)
    }

    pub(crate) fn decode(key: &[u8], value: &[u8]) -> DecodeResult<Self> {
        let (mut key, mut value) = (Reader(key), envelope::decode(MAGIC, value)?);
        match key.get()? {
            COMMIT_KEY => Ok(Self::Commit { slot: key.get()?, record: Some(value.get()?) }),
            PRODUCER_KEY => Ok(Self::Producer { name: key.get()?, record: Some(value.get()?) }),
            _ => Err(DecodeError::Malformed("the kind of its key is unknown")),
        }
    }
}

wire_struct!(CommitRecord { id, queues });
wire_struct!(RecordedQueue { queue_id as Fixed, part_end });
wire_struct!(ProducerRecord {
    producer, previous, timeout_ms as Unbounded, loss_epoch, time, number, open, last_outcome,
});
wire_struct!(OpenRecord { began, queues, groups });
wire_struct!(QueueId { id as Fixed });
wire_struct!(PendingOffset { topic, offset, metadata });
wire_value!(TransactionOutcome, |out, it| out.put(&(*it == Self::Committed)), |reader| {
    Ok(if reader.flag()? { Self::Committed } else { Self::Aborted })
});
