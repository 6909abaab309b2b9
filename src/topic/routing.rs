//! Which queue a message goes to, and where a key lies in a topic's hash space.

use super::Layout;
use crate::error::Result;
use crate::log::AppendOptions;
use crate::message::NewMessage;
use crate::sync::{AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct Router {
    /// Counts the messages without a key, which go round robin.
    keyless: AtomicU64,
}

impl Router {
    /// The queue for a batch that must be atomic. `named` is the queue that the caller chose, which
    /// must own the batch's keys, or have owned them.
    #[inline]
    pub(super) fn route(
        &self,
        layout: &Layout,
        named: Option<usize>,
        messages: &[NewMessage<'_>],
        options: &AppendOptions<'_>,
    ) -> Result<usize> {
        if layout.takes_any_key() {
            let only = (layout.queues.len() == 1).then_some(0);
            return named.or(only).ok_or_else(|| layout.needs_a_queue());
        }
        let mut owner = None;
        for key in messages.iter().filter_map(|message| message.key) {
            let point = layout.point(key);
            let key_owner = layout.owner(point);
            named.map_or(Ok(()), |named| check_covers(layout, named, point))?;
            if *owner.get_or_insert(key_owner) != key_owner {
                let text = "a batch that must be atomic has keys in more than one queue";
                return Err(layout.invalid(text));
            }
        }
        let is_queue_specific =
            options.producer.is_some() || options.host_value.is_some() || options.epoch.is_some();
        match named {
            Some(named) if !layout.has_children[named] => Ok(named),
            Some(named) if is_queue_specific => Err(layout.invalid(format_args!(
                "queue {named} was split or merged, so a batch with a producer, an epoch or a \
                 host's value must be sent to its child"
            ))),
            _ => Ok(owner.unwrap_or_else(|| self.next_for_keyless(layout))),
        }
    }

    pub(super) fn next_for_keyless(&self, layout: &Layout) -> usize {
        layout.nth_open(self.keyless.fetch_add(1, Ordering::Relaxed))
    }
}

/// Fails unless the queue at index `named` owns the key at `point`, or has owned it.
#[inline]
pub(crate) fn check_covers(layout: &Layout, named: usize, point: u64) -> Result<()> {
    if layout.covers(named, point) {
        return Ok(());
    }
    Err(layout.invalid(format_args!(
        "a key that was sent to queue {named} belongs to queue {}: keys are placed as by Kafka's \
         murmur2 partitioner",
        layout.owner(point)
    )))
}

/// The hash that Kafka's Java producer partitions by: MurmurHash2 with its seed, made positive.
#[inline]
fn kafka_hash(key: &[u8]) -> u32 {
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let (words, rest) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(0x9747_b28c ^ key.len() as u32, |hash, word| {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash.wrapping_mul(MULTIPLIER) ^ (mixed ^ mixed >> 24).wrapping_mul(MULTIPLIER)
    });
    if !rest.is_empty() {
        let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ last).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MULTIPLIER);
    (hash ^ hash >> 15) & 0x7fff_ffff
}

/// The queue that a key belonged to when its topic began with `queues` queues.
#[inline]
pub(crate) fn origin(key: &[u8], queues: u32) -> u32 {
    kafka_hash(key) % queues
}

/// A key's point in a topic that began with `queues` queues, each of which owned `range_len`
/// points. Ordering by (hash mod n, hash div n) gives each of those one range.
#[inline]
pub(super) fn point(key: &[u8], queues: u32, range_len: u64) -> u64 {
    let hash = kafka_hash(key);
    u64::from(hash % queues) * range_len + u64::from(hash / queues)
}
