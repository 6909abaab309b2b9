//! Keeps a producer's batches in order when one of them must be sent again.
//!
//! A queue takes any sequence from a producer that it does not know. If such a producer's first
//! batch met a full disk and the next one in flight did not, the retry of the first would be
//! refused for ever. So later batches are held to the order until that retry has come.

use std::collections::HashMap;

use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::records::Sender;

const MAX_AWAITED: usize = 1024;
/// Sequences wrap at 2³¹. Of any two, the one that is less than half of that ahead is the later.
const SEQUENCES: u32 = 1 << 31;

/// The retries that one connection owes.
#[derive(Default)]
pub struct Retries(HashMap<Source, Sender>);

/// A producer's id, and the topic and partition that it writes to.
type Source = (u64, String, i32);

impl Retries {
    /// Refuses a batch that follows one whose retry has not come.
    pub fn check(&self, topic: &str, partition: i32, sender: Sender) -> Result<(), Refusal> {
        match self.awaited(topic, partition, sender) {
            Some(due) if follows(sender.sequence, due) => Err(Code::OUT_OF_ORDER_SEQUENCE_NUMBER
                .because(format_args!("the batch with sequence {due} must be sent again first"))),
            _ => Ok(()),
        }
    }

    /// Notes the `code` that a batch was answered with.
    pub fn note(&mut self, topic: &str, partition: i32, sender: Sender, code: Code) {
        let (due, source) =
            (self.awaited(topic, partition, sender), || (sender.id, topic.into(), partition));
        if due.is_some_and(|due| follows(sender.sequence, due)) {
            return;
        }
        if is_retried(code) {
            let has_room = self.0.len() < MAX_AWAITED && topic.len() <= super::MAX_TOPIC_NAME;
            if has_room || due.is_some() {
                self.0.insert(source(), sender);
            }
        } else if !self.0.is_empty() && due.is_none_or(|due| due == sender.sequence) {
            self.0.remove(&source());
        }
    }

    fn awaited(&self, topic: &str, partition: i32, sender: Sender) -> Option<u32> {
        if self.0.is_empty() {
            return None;
        }
        let refused = self.0.get(&(sender.id, topic.into(), partition))?;
        (refused.epoch == sender.epoch).then_some(refused.sequence)
    }
}

fn follows(sequence: u32, other: u32) -> bool {
    (1..SEQUENCES / 2).contains(&(sequence.wrapping_sub(other) % SEQUENCES))
}

/// Whether producers send the same batch again after this answer.
fn is_retried(code: Code) -> bool {
    matches!(
        code,
        Code::UNKNOWN_TOPIC_OR_PARTITION
            | Code::NOT_LEADER_OR_FOLLOWER
            | Code::REQUEST_TIMED_OUT
            | Code::KAFKA_STORAGE_ERROR
    )
}
