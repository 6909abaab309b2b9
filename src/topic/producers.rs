//! Idempotent producers across splits and merges.
//!
//! A sealed queue keeps its producers. In a child, a producer may go on with its numbering or begin
//! again at 0, so equal numbers alone do not prove a retry, and the messages are compared.

use super::layout::Layout;
use crate::error::Result;
use crate::format::batch::ProducerSequence;
use crate::format::producer_state::SequenceCheck;
use crate::message::NewMessage;
use crate::queue::{Likeness, Pending};

impl Layout {
    /// For a batch that is sent to queue `index`: its first attempt, if a sealed queue holds that.
    pub(super) fn attempt_before_sealing(
        &self,
        index: usize,
        messages: &[NewMessage<'_>],
        producer: ProducerSequence,
    ) -> Result<Option<Pending>> {
        let count = messages.len() as u32;
        let stored = |index: usize, base: u64| {
            Ok(Some(self.members[index].log.stored_before(base..base + u64::from(count))))
        };
        let own = self.members[index].log.judge(producer, count);
        if let (SequenceCheck::Retry { base, .. }, true) = (own, self.sealed[index]) {
            return stored(index, base);
        }
        // Where the batch fits a queue's own numbers and an ancestor's too, the producer has begun
        // again. Only after a merge can it instead be retrying what it sent to the other parent.
        let ancestors = self.ancestors(index);
        let is_merged = |index: &usize| self.file.nodes[*index].parents.len() > 1;
        let has_one_line = !ancestors.iter().chain([&index]).any(is_merged);
        if has_one_line && matches!(own, SequenceCheck::Next | SequenceCheck::Retry { .. }) {
            return Ok(None);
        }
        let point = messages.iter().find_map(|message| message.key).map(|key| self.point(key));
        let owned_it = |index: &usize| {
            point.is_none_or(|point| self.file.nodes[*index].key_range.contains(&point))
        };
        // Only the newest queue that knows the producer says which sequence is due.
        let (mut undecided, mut refusal) = (own == SequenceCheck::Unknown, None);
        let begins_anew = producer.sequence == 0;
        for ancestor in ancestors.into_iter().rev().filter(owned_it) {
            let log = &self.members[ancestor].log;
            let objection = match log.judge(producer, count) {
                SequenceCheck::Unknown => continue,
                SequenceCheck::Next if has_one_line => break,
                SequenceCheck::Retry { base, due } => match log.likeness(base, messages)? {
                    Likeness::Same => return stored(ancestor, base),
                    Likeness::Gone if undecided && !begins_anew => return stored(ancestor, base),
                    Likeness::Different if begins_anew => None,
                    // To store it may bring an old value back, and to drop it may lose a new one.
                    Likeness::Gone | Likeness::Different => {
                        Some(log.out_of_sequence(producer, due))
                    }
                },
                SequenceCheck::OldEpoch(current) => Some(log.old_epoch(producer, current)),
                SequenceCheck::OutOfSequence(due) if !begins_anew && producer.sequence < due => {
                    Some(log.out_of_sequence(producer, due))
                }
                SequenceCheck::Next | SequenceCheck::OutOfSequence(_) => None,
            };
            if std::mem::take(&mut undecided) {
                refusal = objection;
            }
        }
        refusal.map_or(Ok(None), Err)
    }
}
