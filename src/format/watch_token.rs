//! Where a watch resumes, as bytes for its client to keep. They name no file.
//!
//! ```text
//! topic 16 | filter 8 | is partial 1 | option of unconfirmed time v | count v | queues
//! queue: fields v | numbers skipped v? | offset v? | deletes applied to v? | loss epoch v? | held v?
//! ```
//!
//! A token may travel with every event, so a queue has only the fields that its first names. The
//! offset and the lowest held offset are differences from the last such field, since keys spread
//! evenly over queues.

use std::collections::{BTreeMap, BTreeSet};

use super::checkpoint::StoredPosition;
use super::wire::{Put, Reader, require};
use super::{DecodeError, DecodeResult, OFFSET_LIMIT, envelope};
use crate::config::TopicId;

const MAGIC: [u8; 4] = *b"LWwt";

const SKIPPED: u64 = 1;
const OFFSET: u64 = 1 << 1;
const DELETES_APPLIED_TO: u64 = 1 << 2;
const LOSS_EPOCH: u64 = 1 << 3;
const HELD: u64 = 1 << 4;
const ALL_FIELDS: u64 = (HELD << 1) - 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoredToken {
    pub topic: TopicId,
    /// A hash of the watch's key or prefix, and its tag.
    pub filter: u64,
    /// Whether some of the values below `positions` are still to be given.
    pub is_partial: bool,
    /// The wall time by which values were left out as expired, until it is confirmed.
    pub unconfirmed_time: Option<i64>,
    pub positions: BTreeMap<u32, StoredPosition>,
    /// For each queue in which the client may hold values, a lower bound on their offsets. A queue
    /// that has no position was dropped.
    pub lowest_held: BTreeMap<u32, u64>,
}

/// The fields from which the next queue's differ.
#[derive(Default)]
struct Previous {
    next_queue: u64,
    offset: u64,
    held: u64,
}

impl StoredToken {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let queues: BTreeSet<_> = self.positions.keys().chain(self.lowest_held.keys()).collect();
        let mut previous = Previous::default();
        envelope::encode(MAGIC, |out| {
            out.put(&self.topic);
            out.put_u64(self.filter);
            out.put(&self.is_partial);
            out.put(&self.unconfirmed_time);
            out.put_list(queues, |out, queue| self.put_queue(out, *queue, &mut previous));
        })
    }

    fn put_queue(&self, out: &mut Vec<u8>, queue: u32, previous: &mut Previous) {
        let position = self.positions.get(&queue);
        let skipped = u64::from(queue) - previous.next_queue;
        previous.next_queue = u64::from(queue) + 1;
        // A watch never goes back, so `deletes_applied_to` matters only while it is ahead.
        let deletes_ahead = position.filter(|it| it.deletes_applied_to > it.offset);
        let fields = [
            (SKIPPED, Some(skipped).filter(|it| *it > 0)),
            (OFFSET, position.map(|it| difference(&mut previous.offset, it.offset))),
            (DELETES_APPLIED_TO, deletes_ahead.map(|it| it.deletes_applied_to)),
            (LOSS_EPOCH, position.map(|it| it.loss_epoch).filter(|it| *it > 0)),
            (HELD, self.lowest_held.get(&queue).map(|it| difference(&mut previous.held, *it))),
        ];
        out.put_varint(fields.iter().filter_map(|(field, value)| value.and(Some(field))).sum());
        fields.iter().filter_map(|(_, value)| *value).for_each(|value| out.put_varint(value));
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let envelope::Opened { content: mut reader, rest, .. } = envelope::open(MAGIC, bytes)?;
        require(rest.is_empty(), "other bytes follow it")?;
        let mut token = Self {
            topic: reader.get()?,
            filter: reader.u64()?,
            is_partial: reader.get()?,
            unconfirmed_time: reader.get()?,
            positions: BTreeMap::new(),
            lowest_held: BTreeMap::new(),
        };
        let mut previous = Previous::default();
        reader.list::<(), ()>(|reader| token.read_queue(reader, &mut previous))?;
        Ok(token)
    }

    fn read_queue(&mut self, reader: &mut Reader<'_>, previous: &mut Previous) -> DecodeResult<()> {
        let fields = reader.varint()?;
        require(fields <= ALL_FIELDS, "a queue has an unknown field")?;
        let or_zero = |reader: &mut Reader<'_>, field| match fields & field {
            0 => Ok(0),
            _ => reader.offset(),
        };
        let queue = u32::try_from(previous.next_queue + or_zero(reader, SKIPPED)?)
            .map_err(|_| DecodeError::Malformed("a queue's number is too large"))?;
        previous.next_queue = u64::from(queue) + 1;
        if fields & OFFSET != 0 {
            let position = StoredPosition {
                queue,
                offset: read_offset(reader, &mut previous.offset)?,
                deletes_applied_to: or_zero(reader, DELETES_APPLIED_TO)?,
                loss_epoch: or_zero(reader, LOSS_EPOCH)?,
            };
            self.positions.insert(queue, position);
        }
        if fields & HELD != 0 {
            self.lowest_held.insert(queue, read_offset(reader, &mut previous.held)?);
        }
        Ok(())
    }
}

/// How `offset` differs from `previous`, which it then replaces. It is zigzag-encoded, as an `i64` is.
fn difference(previous: &mut u64, offset: u64) -> u64 {
    let difference = offset.wrapping_sub(std::mem::replace(previous, offset)) as i64;
    ((difference << 1) ^ (difference >> 63)) as u64
}

fn read_offset(reader: &mut Reader<'_>, previous: &mut u64) -> DecodeResult<u64> {
    *previous = previous.wrapping_add_signed(reader.get()?);
    require(*previous < OFFSET_LIMIT, "an offset is out of range").map(|()| *previous)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(positions: impl Iterator<Item = StoredPosition>) -> StoredToken {
        StoredToken {
            topic: TopicId(1),
            filter: 2,
            is_partial: true,
            unconfirmed_time: Some(-3),
            positions: positions.map(|it| (it.queue, it)).collect(),
            lowest_held: BTreeMap::new(),
        }
    }

    #[test]
    fn five_thousand_queues_of_a_hundred_million_messages_each_take_under_seven_bytes_each() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut token = token((0..5000).map(|queue| StoredPosition {
            queue,
            offset: 100_000_000 + random.u64(..20_000),
            deletes_applied_to: 90_000_000,
            loss_epoch: 0,
        }));
        token.lowest_held.extend((0..5000).map(|queue| (queue, random.u64(..20_000))));
        assert!(token.encode().len() < 5000 * 7, "{} bytes", token.encode().len());
    }

    #[test]
    fn extreme_fields_come_back_and_a_false_count_is_refused() {
        let most = OFFSET_LIMIT - 1;
        let mut token = token([(0, most, 0), (5, 0, most), (u32::MAX, most, 0)].into_iter().map(
            |(queue, offset, deletes_applied_to)| StoredPosition {
                queue,
                offset,
                deletes_applied_to,
                loss_epoch: most,
            },
        ));
        token.lowest_held.extend([(0, most), (3, 0)]);
        assert_eq!(StoredToken::decode(&token.encode()), Ok(token));

        let endless = envelope::encode(MAGIC, |out| {
            out.extend([0; 26]);
            out.put_varint(u64::MAX);
        });
        assert_eq!(StoredToken::decode(&endless), Err(DecodeError::Truncated));
    }
}
