//! Keeps a producer's batches in order when one of them must be sent again.
//!
//! The batches in flight behind that one leave a gap in the sequence, and the queue's own verdict
//! on a gap does harm. From a producer that it does not know it takes any sequence, so they would
//! overtake. To one that it knows it says "out of order", upon which librdkafka begins a new epoch,
//! and so stores once more every batch whose outcome it does not know, in any partition. So such a
//! batch first gets an error that clients retry. They do that in order.

use std::collections::HashMap;

use super::SentBatch;
use crate::server::kafka::protocol::{ApiResult, Code, TopicRef, records::BatchProducer};
use crate::server::service::{LedQueue, MAX_TOPIC_NAME};

/// The most partitions of producers that one connection remembers.
const MAX_EXPECTED: usize = 1024;
/// Sequences wrap at 2³¹. Of any two, the one that is less than half of that ahead is the later.
const SEQUENCES: u32 = 1 << 31;
/// The codes after which a producer sends the same batch again.
const RETRIABLE: [Code; 6] = [
    Code::UNKNOWN_TOPIC_ID,
    Code::UNKNOWN_TOPIC_OR_PARTITION,
    Code::NOT_LEADER_OR_FOLLOWER,
    Code::NOT_ENOUGH_REPLICAS,
    Code::REQUEST_TIMED_OUT,
    Code::KAFKA_STORAGE_ERROR,
];

/// The failed batches that one connection must send again, by producer id, topic and partition.
#[derive(Default)]
pub struct Retries(HashMap<(u64, TopicRef, i32), Failed>);

#[derive(Clone, Copy)]
struct Failed {
    epoch: u16,
    /// The lowest sequence.
    first: u32,
    /// The sequence that failed most recently. A batch that does not follow it is a retry.
    latest: u32,
}

impl Retries {
    /// Rejects a batch that may follow one whose retry has not come.
    pub fn check(&self, sent: &SentBatch<'_>, queue: &LedQueue, batch: BatchProducer) -> ApiResult {
        let failed = self.failed(sent.name, sent.partition, batch);
        // In a cluster the batch before may have gone to another leader, or been truncated.
        let is_replicated = queue.leader_epoch().is_some();
        if failed.is_none() && !is_replicated {
            return Ok(());
        }
        let known = queue.last_sequence(batch.id)?;
        let leaves_gap = match known {
            Some(last) if last.epoch > batch.epoch => false,
            Some(last) if last.epoch == batch.epoch => follows(batch.sequence, last.sequence + 1),
            _ => batch.sequence != 0,
        };
        let sequence = batch.sequence;
        match failed {
            _ if !leaves_gap => Ok(()),
            Some(Failed { first, latest, .. }) if !follows(sequence, latest) => {
                let overtakes = known.is_none() && !is_replicated && follows(sequence, first);
                let text = format_args!("the batch with sequence {first} must be sent again first");
                if overtakes { Err(Code::OUT_OF_ORDER_SEQUENCE_NUMBER.error(text)) } else { Ok(()) }
            }
            _ => Err(Code::NOT_ENOUGH_REPLICAS.error(format_args!(
                "the batch before sequence {sequence} is not stored here; send both again, in order"
            ))),
        }
    }

    /// Records the `code` that a batch was answered with.
    pub fn record(&mut self, topic: &TopicRef, partition: i32, batch: BatchProducer, code: Code) {
        let BatchProducer { id, epoch, sequence } = batch;
        let earlier = self.failed(topic, partition, batch).filter(|it| follows(sequence, it.first));
        let is_overlong = matches!(topic, TopicRef::Name(it) if it.len() > MAX_TOPIC_NAME);
        if RETRIABLE.contains(&code) && !is_overlong {
            let key = (id, topic.clone(), partition);
            // A retry that goes to another leader leaves its entry behind.
            if self.0.len() >= MAX_EXPECTED && !self.0.contains_key(&key) {
                self.0.extract_if(|_, _| true).next();
            }
            let first = earlier.map_or(sequence, |it| it.first);
            self.0.insert(key, Failed { epoch, first, latest: sequence });
        } else if !self.0.is_empty() && (code == Code::NONE || earlier.is_none()) {
            self.0.remove(&(id, topic.clone(), partition));
        }
    }

    fn failed(&self, topic: &TopicRef, partition: i32, batch: BatchProducer) -> Option<Failed> {
        if self.0.is_empty() {
            return None;
        }
        let failed = self.0.get(&(batch.id, topic.clone(), partition))?;
        (failed.epoch == batch.epoch).then_some(*failed)
    }
}

fn follows(sequence: u32, other: u32) -> bool {
    (1..SEQUENCES / 2).contains(&(sequence.wrapping_sub(other) % SEQUENCES))
}
