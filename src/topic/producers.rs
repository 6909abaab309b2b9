//! Idempotent producers across splits and merges.
//!
//! A parent keeps its producer state. In a child, a producer may continue its sequence or restart
//! at 0, so equal numbers alone do not prove a retry, and the messages are compared.

use super::Layout;
use crate::config::Durability;
use crate::error::Result;
use crate::format::batch::ProducerSequence;
use crate::format::producer_state::SequenceCheck;
use crate::log::{Isolation, Log, Pending, ReadOptions, producers, read_in};
use crate::message::NewMessage;

/// Finds the first attempt of a batch for queue `index`, if a queue with children has it.
pub(super) fn find_retry_in_lineage(
    layout: &Layout,
    index: usize,
    messages: &[NewMessage<'_>],
    producer: ProducerSequence,
) -> Result<Option<Pending>> {
    let count = messages.len() as u32;
    let stored = |index: usize, base: u64| {
        let (log, offsets) = (&layout.queues[index].log, base..base + u64::from(count));
        Ok(Some(Pending::new(log.clone(), offsets, log.fencing_token(), Durability::Sync)))
    };
    let own = producers::check(&layout.queues[index].log, producer, count);
    if let (SequenceCheck::Retry { base, .. }, true) = (own, layout.has_children[index]) {
        return stored(index, base);
    }
    // If the batch fits both the queue's sequence and an ancestor's, the producer has restarted.
    // Only after a merge can it instead be retrying what it sent to the other parent.
    let ancestors = layout.ancestors(index);
    let is_merged = |index: &usize| layout.file.nodes[*index].parents.len() > 1;
    let is_linear = !ancestors.iter().chain([&index]).any(is_merged);
    if is_linear && matches!(own, SequenceCheck::Next | SequenceCheck::Retry { .. }) {
        return Ok(None);
    }
    let point = messages.iter().find_map(|message| message.key).map(|key| layout.point(key));
    let owned_key = |index: &usize| point.is_none_or(|point| layout.covers(*index, point));
    // Only the newest queue that knows the producer says which sequence is expected.
    let (mut undecided, mut refusal) = (own == SequenceCheck::Unknown, None);
    let is_restart = producer.sequence == 0;
    for ancestor in ancestors.into_iter().rev().filter(owned_key) {
        let log = &layout.queues[ancestor].log;
        let error = match producers::check(log, producer, count) {
            SequenceCheck::Unknown => continue,
            SequenceCheck::Next if is_linear => break,
            SequenceCheck::Retry { base, expected } => match compare(log, base, messages)? {
                Comparison::Same => return stored(ancestor, base),
                Comparison::Gone if undecided && !is_restart => return stored(ancestor, base),
                Comparison::Different if is_restart => None,
                // To store it may bring an old value back, and to drop it may lose a new one.
                Comparison::Gone | Comparison::Different => {
                    Some(producers::out_of_sequence(log, producer, expected))
                }
            },
            SequenceCheck::OldEpoch(current) => Some(producers::old_epoch(log, producer, current)),
            SequenceCheck::OutOfSequence(expected)
                if !is_restart && producer.sequence < expected =>
            {
                Some(producers::out_of_sequence(log, producer, expected))
            }
            SequenceCheck::Next | SequenceCheck::OutOfSequence(_) => None,
        };
        if std::mem::take(&mut undecided) {
            refusal = error;
        }
    }
    refusal.map_or(Ok(None), Err)
}

/// How a batch compares with the stored one that has its sequence numbers.
enum Comparison {
    /// Each message that is left has the same key and value.
    Same,
    Different,
    /// Compaction or a trim has left no message to compare.
    Gone,
}

/// Compares `messages` with what `log` stores from offset `base` on.
fn compare(log: &Log, base: u64, messages: &[NewMessage<'_>]) -> Result<Comparison> {
    let (mut next, end, mut result) = (base, base + messages.len() as u64, Comparison::Gone);
    while next < end {
        let options = ReadOptions::default()
            .max_messages((end - next) as usize)
            .isolation(Isolation::Uncommitted);
        let read = log.with_view(Log::written_view, |view| read_in(log, view, next, &options))?;
        for stored in read.iter().take_while(|stored| stored.offset() < end) {
            let sent = messages[(stored.offset() - base) as usize].fields(0);
            if (sent.key, sent.value) != (stored.key(), stored.value()) {
                return Ok(Comparison::Different);
            }
            result = Comparison::Same;
        }
        next = if read.is_caught_up() { end } else { read.next_offset() };
    }
    Ok(result)
}
