//! Keeps a producer's batches in order when one of them must be sent again.
//!
//! A queue accepts any sequence from a producer that it does not know. If such a producer's first
//! batch met a full disk or a change of leader and the next one in flight did not, the retry of the
//! first would be rejected for ever. So later batches are rejected until that retry has come.

use std::collections::HashMap;

use super::SentBatch;
use crate::server::kafka::protocol::{ApiResult, Code, TopicRef, records::BatchProducer};
use crate::server::service::{LedQueue, MAX_TOPIC_NAME};

/// The most failed batches that one connection remembers.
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
pub struct Retries(HashMap<(u64, TopicRef, i32), BatchProducer>);

impl Retries {
    /// Rejects a batch that follows one whose retry has not come.
    pub fn check(
        &mut self,
        sent: &SentBatch<'_>,
        queue: &LedQueue,
        batch: BatchProducer,
    ) -> ApiResult {
        match self.expected(sent.name, sent.partition, batch) {
            // The retry may have gone to another leader. The queue then keeps the order itself.
            Some(next)
                if follows(batch.sequence, next)
                    && queue.leader_epoch().is_some()
                    && queue.remembers(batch.id) =>
            {
                self.0.remove(&(batch.id, sent.name.clone(), sent.partition));
                Ok(())
            }
            Some(next) if follows(batch.sequence, next) => Err(Code::OUT_OF_ORDER_SEQUENCE_NUMBER
                .error(format_args!("the batch with sequence {next} must be sent again first"))),
            _ => Ok(()),
        }
    }

    /// Records the `code` that a batch was answered with.
    pub fn record(&mut self, topic: &TopicRef, partition: i32, batch: BatchProducer, code: Code) {
        let next = self.expected(topic, partition, batch);
        if next.is_some_and(|next| follows(batch.sequence, next)) {
            return;
        }
        if RETRIABLE.contains(&code) {
            let is_overlong = matches!(topic, TopicRef::Name(it) if it.len() > MAX_TOPIC_NAME);
            if next.is_some() || (self.0.len() < MAX_EXPECTED && !is_overlong) {
                self.0.insert((batch.id, topic.clone(), partition), batch);
            }
        } else if !self.0.is_empty() && next.is_none_or(|next| next == batch.sequence) {
            self.0.remove(&(batch.id, topic.clone(), partition));
        }
    }

    /// The sequence of the batch that this producer must send again, if there is one.
    fn expected(&self, topic: &TopicRef, partition: i32, batch: BatchProducer) -> Option<u32> {
        if self.0.is_empty() {
            return None;
        }
        let failed = self.0.get(&(batch.id, topic.clone(), partition))?;
        (failed.epoch == batch.epoch).then_some(failed.sequence)
    }
}

fn follows(sequence: u32, other: u32) -> bool {
    (1..SEQUENCES / 2).contains(&(sequence.wrapping_sub(other) % SEQUENCES))
}
