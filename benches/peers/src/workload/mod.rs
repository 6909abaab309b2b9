//! The messages that every contender is given, and the answers that it must give back.
//!
//! A message is a function of its number, so making one costs a few nanoseconds and no memory.
//! W's are made as they are appended, and E's before the clock starts.

mod digest;
mod key;
pub mod orders;
pub mod random;

use std::ops::Range;

use anyhow::Result;

pub use digest::Digest;
pub use key::Key;

/// A prime above any number of keys, so that its multiples reach each key once.
const STRIDE: u64 = 2_654_435_761;

#[inline]
pub fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_add(0x9e37_79b9_7f4a_7c15).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[derive(Clone, Copy)]
pub struct Row {
    pub key: Key,
    pub value: &'static [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// Keys with nothing in common, and values of this length that do not compress.
    Random(usize),
    /// Keys that share prefixes, and JSON values.
    Orders,
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub messages: u64,
    pub keys: u64,
    /// So many messages at the start each have a new key, in a scattered order. The others' keys
    /// are drawn evenly.
    pub distinct: u64,
    pub shape: Shape,
}

impl Workload {
    /// W, or a share or a multiple of it.
    pub fn w(scale: f64) -> Self {
        Self::new(5e6 * scale, 5e5 * scale, Shape::Random(100))
    }

    /// E, or a share or a multiple of it.
    pub fn e(scale: f64) -> Self {
        Self::new(2e6 * scale, 4e5 * scale, Shape::Orders)
    }

    fn new(messages: f64, keys: f64, shape: Shape) -> Self {
        let workload = Self { messages: messages as u64, keys: keys as u64, distinct: 0, shape };
        // The first value fills the pool, which must not happen on the clock.
        workload.value(0);
        workload
    }

    /// The same with `keys` keys, each written once and then about `updates` times more.
    pub fn filled(self, keys: u64, updates: u64) -> Self {
        Self { messages: keys * (1 + updates), keys, distinct: keys, ..self }
    }

    /// The bytes of all keys and values: exactly if values have one length, or else nearly.
    pub fn bytes(&self) -> u64 {
        self.messages * self.row_len()
    }

    /// The mean length of a key and its value.
    pub fn row_len(&self) -> u64 {
        match self.shape {
            Shape::Random(value_len) => (random::KEY_LEN + value_len) as u64,
            Shape::Orders => (orders::KEY_LEN + orders::mean_value_len()) as u64,
        }
    }

    /// Which key message `number` has.
    #[inline]
    pub fn key_of(&self, number: u64) -> u64 {
        if number < self.distinct {
            return number * STRIDE % self.keys;
        }
        ((u128::from(mix(number)) * u128::from(self.keys)) >> 64) as u64
    }

    #[inline]
    pub fn key(&self, id: u64) -> Key {
        match self.shape {
            Shape::Random(_) => Key::new(random::key(id)),
            Shape::Orders => Key::new(orders::key(id)),
        }
    }

    #[inline]
    fn value(&self, number: u64) -> &'static [u8] {
        match self.shape {
            Shape::Random(len) => random::value(number, len),
            Shape::Orders => orders::value(number),
        }
    }

    #[inline]
    pub fn row(&self, number: u64) -> Row {
        Row { key: self.key(self.key_of(number)), value: self.value(number) }
    }

    pub fn rows(&self) -> Vec<Row> {
        (0..self.messages).map(|number| self.row(number)).collect()
    }

    /// The same, cut short after so many messages.
    pub fn first(self, messages: usize) -> Self {
        Self { messages: messages as u64, ..self }
    }

    /// Hands `append` the messages with these numbers, `batch` at a time.
    pub fn feed(
        &self,
        numbers: Range<u64>,
        batch: usize,
        mut append: impl FnMut(&[Row]) -> Result<()>,
    ) -> Result<()> {
        let mut rows = Vec::with_capacity(batch);
        for first in numbers.clone().step_by(batch) {
            rows.clear();
            rows.extend(
                (first..numbers.end.min(first + batch as u64)).map(|number| self.row(number)),
            );
            append(&rows)?;
        }
        Ok(())
    }

    /// What reading these messages must come to.
    pub fn digest(&self, numbers: impl Iterator<Item = u64>) -> Digest {
        let mut digest = Digest::default();
        numbers.map(|number| self.row(number)).for_each(|row| digest.add(&row.key, row.value));
        digest
    }

    pub fn table(&self) -> Table {
        let mut latest = vec![u32::MAX; self.keys as usize];
        (0..self.messages).for_each(|number| latest[self.key_of(number) as usize] = number as u32);
        Table { workload: *self, latest }
    }
}

/// The number of each key's latest message.
pub struct Table {
    workload: Workload,
    latest: Vec<u32>,
}

impl Table {
    /// What getting these keys must come to.
    pub fn digest(&self, ids: impl Iterator<Item = u64>) -> Digest {
        let numbers =
            ids.filter_map(|id| self.latest.get(id as usize)).filter(|number| **number != u32::MAX);
        self.workload.digest(numbers.map(|number| u64::from(*number)))
    }

    /// The latest message of a key that was written.
    pub fn row(&self, id: u64) -> Row {
        self.workload.row(self.latest[id as usize].into())
    }

    /// The id of the key whose latest message is of the median age.
    pub fn median_key(&self) -> u64 {
        let mut written: Vec<_> = self.latest.iter().filter(|it| **it != u32::MAX).collect();
        let middle = written.len() / 2;
        self.workload.key_of(u64::from(**written.select_nth_unstable(middle).1))
    }

    pub fn whole(&self) -> Digest {
        self.digest(0..self.workload.keys)
    }
}
