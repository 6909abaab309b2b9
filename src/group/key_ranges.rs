//! The part of a queue that one consumer reads, and how its position is stored.
//!
//! A *key range* is the keys of one of the topic's original queues. Tasks divide the key ranges, so
//! after a merge several tasks may read one queue. Its record then has a position for each range.

use crate::format::checkpoint::StoredPosition;
use crate::format::group::CommittedOffset;
use crate::message::MessageRef;
use crate::topic::origin;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum QueueShare {
    Whole,
    /// For each of the queue's key ranges, numbered from `first`, whether this consumer reads it.
    KeyRanges {
        first: u32,
        owned: Vec<bool>,
    },
}

impl QueueShare {
    /// Messages with no key count as part of the queue's first key range.
    pub(crate) fn contains(&self, message: &MessageRef<'_>, original_queues: u32) -> bool {
        let Self::KeyRanges { first, owned } = self else { return true };
        let range = message.key().map_or(*first, |key| origin(key, original_queues));
        owned.get(range.wrapping_sub(*first) as usize) == Some(&true)
    }

    /// Where its reader resumes: the minimum over its key ranges, if all of them have a position.
    pub(super) fn resume(&self, record: &CommittedOffset) -> Option<StoredPosition> {
        let is_owned = |index: usize| match self {
            Self::KeyRanges { owned, .. } if owned.len() == record.key_ranges.len() => owned[index],
            _ => true,
        };
        let min = |a: StoredPosition, b: StoredPosition| StoredPosition {
            offset: a.offset.min(b.offset),
            deletes_applied_to: a.deletes_applied_to.min(b.deletes_applied_to),
            loss_epoch: a.loss_epoch.min(b.loss_epoch),
            ..a
        };
        let places = record.key_ranges.iter().enumerate().filter(|(index, _)| is_owned(*index));
        places.map(|(_, place)| *place).reduce(|a, b| Some(min(a?, b?)))?
    }

    /// The positions to store when its reader commits `place`. Other tasks' ranges keep theirs.
    pub(super) fn commit(
        &self,
        place: StoredPosition,
        old: Option<&CommittedOffset>,
    ) -> Vec<Option<StoredPosition>> {
        let Self::KeyRanges { owned, .. } = self else { return vec![Some(place)] };
        let unchanged = |index: usize| match &old?.key_ranges[..] {
            [whole] => *whole,
            ranges => *ranges.get(index)?,
        };
        let ranges = owned.iter().enumerate();
        ranges.map(|(index, owned)| if *owned { Some(place) } else { unchanged(index) }).collect()
    }
}
