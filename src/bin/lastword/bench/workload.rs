//! The messages of a run. Any one can be made or checked alone, with no state and no allocation.
//!
//! ```text
//! key:   the key's number, 8 bytes | random bytes seeded by the number
//! value: a stamp, masked, 8 bytes  | random bytes seeded by the number and the stamp | zeros
//! ```

use std::time::Duration;

use super::plan::{MessageShape, Order};

/// The time when a message was due to be sent, with its index in its batch in the low bits. The
/// index keeps two updates of one key in a batch from being equal, which would flatter compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendStamp(u64);

impl SendStamp {
    const INDEX_BITS: u32 = 16;

    pub fn new(due: Duration, index: usize) -> Self {
        Self((due.as_nanos() as u64) << Self::INDEX_BITS | u64::from(index as u16))
    }

    /// The stamp of the first message in the same batch.
    pub fn batch_start(self) -> Self {
        Self(self.0 >> Self::INDEX_BITS << Self::INDEX_BITS)
    }

    /// A stamp's time wraps after 78 hours, which the difference survives.
    pub fn age(self, now: Duration) -> Duration {
        let age = Self::new(now, 0).0.wrapping_sub(self.batch_start().0);
        Duration::from_nanos(age >> Self::INDEX_BITS)
    }
}

/// Keys are divided into shards by their number, so that under manual routing each has one queue.
pub struct Workload {
    shape: MessageShape,
    shards: u64,
    batch: u64,
    /// How many bytes of a value, after its stamp, are random.
    random_bytes: usize,
    /// Turns a uniform draw into a skewed one.
    skewed: Option<PowerLaw>,
}

impl Workload {
    pub fn new(shape: MessageShape, shards: u64, batch: u64) -> Self {
        let random_bytes = (shape.value_size as f64 * (1.0 - shape.compressible)).round() as usize;
        let skewed =
            (shape.skew != 0.0).then(|| PowerLaw::new(shape.keys.div_ceil(shards), shape.skew));
        Self { shape, shards, batch, random_bytes: random_bytes.saturating_sub(8), skewed }
    }

    pub fn key_size(&self) -> usize {
        self.shape.key_size as usize
    }

    pub fn message_size(&self) -> usize {
        self.shape.message_size() as usize
    }

    pub fn shard_of(&self, number: u64) -> usize {
        (number % self.shards) as usize
    }

    /// The keys of batch number `batch`. The iterator is endless, so take as many as are needed.
    pub fn keys_of_batch(&self, batch: u64) -> impl Iterator<Item = u64> {
        let shard = batch % self.shards;
        let keys = self.keys_in_shard(shard);
        let mut draws = random_words(mix(self.shape.seed) ^ mix(batch));
        let mut next = batch / self.shards * self.batch % keys;
        std::iter::repeat_with(move || {
            let rank = match self.shape.order {
                Order::Random => self.rank(draws(), keys),
                Order::Sequential => next,
            };
            next = if next + 1 == keys { 0 } else { next + 1 };
            rank * self.shards + shard
        })
    }

    /// The key of lookup number `lookup`. The keys that are written most are read most.
    pub fn key_of_lookup(&self, lookup: u64) -> u64 {
        let shard = lookup % self.shards;
        let draw = random_words(mix(!self.shape.seed) ^ mix(lookup))();
        self.rank(draw, self.keys_in_shard(shard)) * self.shards + shard
    }

    fn keys_in_shard(&self, shard: u64) -> u64 {
        (self.shape.keys - shard).div_ceil(self.shards)
    }

    #[inline]
    fn rank(&self, draw: u64, keys: u64) -> u64 {
        match &self.skewed {
            Some(law) => law.rank(draw).min(keys - 1),
            None => ((u128::from(draw) * u128::from(keys)) >> 64) as u64,
        }
    }

    #[inline]
    pub fn write_key(&self, number: u64, key: &mut [u8]) {
        let (head, rest) = key.split_at_mut(8);
        head.copy_from_slice(&number.to_be_bytes());
        fill(rest, number);
    }

    /// Writes a key and then its value. The value's zeros must be there already.
    #[inline]
    pub fn write_message(&self, number: u64, stamp: SendStamp, message: &mut [u8]) {
        let (key, value) = message.split_at_mut(self.key_size());
        self.write_key(number, key);
        let masked = stamp.0 ^ mix(number);
        value[..8].copy_from_slice(&masked.to_le_bytes());
        fill(&mut value[8..][..self.random_bytes], mix(masked) ^ number);
    }

    /// The key's number and the stamp, if every byte is one that this workload would write.
    #[inline]
    pub fn decode_message(&self, key: &[u8], value: &[u8]) -> Option<(u64, SendStamp)> {
        let (number, key_rest) = key.split_first_chunk()?;
        let (masked, rest) = value.split_first_chunk()?;
        let (number, masked) = (u64::from_be_bytes(*number), u64::from_le_bytes(*masked));
        let (value_rest, zeros) = rest.split_at_checked(self.random_bytes)?;
        let is_valid = number < self.shape.keys
            && key.len() == self.key_size()
            && key.len() + value.len() == self.message_size()
            && is_filled(key_rest, number)
            && is_filled(value_rest, mix(masked) ^ number)
            && zeros.iter().fold(0, |any, byte| any | byte) == 0;
        is_valid.then(|| (number, SendStamp(masked ^ mix(number))))
    }
}

/// The density 1/x^skew from 1 to one past the number of ranks. Unlike Zipf's law, which it
/// follows closely, its distribution inverts with one power.
struct PowerLaw {
    span: f64,
    exponent: f64,
}

impl PowerLaw {
    fn new(ranks: u64, skew: f64) -> Self {
        // At a skew of 1 the formula divides by zero, but it is continuous there.
        let power = if (1.0 - skew).abs() < 1e-6 { 1e-6 } else { 1.0 - skew };
        Self { span: (ranks as f64 + 1.0).powf(power) - 1.0, exponent: power.recip() }
    }

    fn rank(&self, draw: u64) -> u64 {
        let uniform = (draw >> 11) as f64 / (1_u64 << 53) as f64;
        ((self.span * uniform + 1.0).powf(self.exponent) as u64).saturating_sub(1)
    }
}

/// Scrambles a number: SplitMix64's output function.
#[inline]
fn mix(number: u64) -> u64 {
    let number = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let number = (number ^ number >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ number >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ number >> 31
}

#[inline]
fn random_words(seed: u64) -> impl FnMut() -> u64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    move || rng.u64(..)
}

#[inline]
fn fill(bytes: &mut [u8], seed: u64) {
    let (mut next, (words, rest)) = (random_words(seed), bytes.as_chunks_mut());
    words.iter_mut().for_each(|word| *word = next().to_le_bytes());
    rest.iter_mut().zip(next().to_le_bytes()).for_each(|(byte, random)| *byte = random);
}

#[inline]
fn is_filled(bytes: &[u8], seed: u64) -> bool {
    let (mut next, (words, rest)) = (random_words(seed), bytes.as_chunks());
    let wrong = words.iter().fold(0, |wrong, word| wrong | (u64::from_le_bytes(*word) ^ next()));
    wrong == 0 && rest.iter().zip(next().to_le_bytes()).all(|(byte, random)| *byte == random)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: MessageShape = MessageShape {
        keys: 1000,
        order: Order::Random,
        skew: 0.0,
        key_size: 19,
        value_size: 100,
        compressible: 0.25,
        seed: 0,
    };

    #[test]
    fn a_message_with_any_bit_changed_or_any_byte_missing_is_not_recognized() {
        let (workload, stamp) = (Workload::new(SHAPE, 1, 1), SendStamp::new(Duration::MAX, 3));
        let decode_message =
            |message: &[u8]| workload.decode_message(&message[..19], &message[19..]);
        let mut message = vec![0; workload.message_size()];
        workload.write_message(7, stamp, &mut message);
        assert_eq!(decode_message(&message), Some((7, stamp)));
        assert_eq!(decode_message(&message[..message.len() - 1]), None);
        for bit in 0..message.len() * 8 {
            let mut changed = message.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode_message(&changed), None, "bit {bit}");
        }
    }

    #[test]
    fn a_stamp_gives_its_age_across_the_wrap_of_its_time() {
        let (due, age) = (Duration::from_nanos((1 << 48) - 5), Duration::from_micros(30));
        assert_eq!(SendStamp::new(due, 99).age(due + age), age);
    }

    #[test]
    fn skew_gives_the_first_keys_the_share_that_the_power_law_predicts() {
        // The integral of 1/x^skew from 1 to 11, over that from 1 to 1,001.
        for (skew, share) in [(0.0, 0.010), (0.5, 0.076), (1.0, 0.347), (2.0, 0.910)] {
            let workload = Workload::new(MessageShape { skew, ..SHAPE }, 1, 10);
            let keys = (0..2000).flat_map(|batch| workload.keys_of_batch(batch).take(10));
            let hot = keys.inspect(|key| assert!(*key < 1000)).filter(|key| *key < 10).count();
            assert!((hot as f64 / 20_000.0 - share).abs() < 0.01, "skew {skew}: {hot}");
        }
    }

    #[test]
    fn a_batch_keeps_to_its_shard_and_a_sequential_order_wraps_within_it() {
        let workload =
            Workload::new(MessageShape { keys: 8, order: Order::Sequential, ..SHAPE }, 3, 2);
        let keys = (0..6).flat_map(|batch| workload.keys_of_batch(batch).take(2));
        assert_eq!(keys.collect::<Vec<_>>(), [0, 3, 1, 4, 2, 5, 6, 0, 7, 1, 2, 5]);
    }
}
