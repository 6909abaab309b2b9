//! The messages that every contender is given, and the answers that it must give back.
//!
//! A message is a function of its number, so making one costs a few nanoseconds and no memory.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, ensure};

pub const KEY_LEN: usize = 16;
pub type Key = [u8; KEY_LEN];

/// Far more than any compressor's window, so values do not compress.
const POOL_LEN: usize = (16 << 20) + 1;
static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..(POOL_LEN as u64 + 2048) / 8).flat_map(|word| mix(!word).to_le_bytes()).collect()
});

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
pub struct Workload {
    pub messages: u64,
    pub keys: u64,
    pub value_len: usize,
}

impl Workload {
    /// W, or a share or a multiple of it.
    pub fn w(scale: f64) -> Self {
        LazyLock::force(&POOL);
        Self { messages: (5e6 * scale) as u64, keys: (5e5 * scale) as u64, value_len: 100 }
    }

    pub fn bytes(&self) -> u64 {
        self.messages * self.row_len()
    }

    pub fn row_len(&self) -> u64 {
        (KEY_LEN + self.value_len) as u64
    }

    /// Which key message `number` has.
    #[inline]
    pub fn key_of(&self, number: u64) -> u64 {
        ((u128::from(mix(number)) * u128::from(self.keys)) >> 64) as u64
    }

    #[inline]
    pub fn key(id: u64) -> Key {
        (u128::from(mix(id)) | u128::from(id) << 64).to_le_bytes()
    }

    #[inline]
    fn value(&self, number: u64) -> &'static [u8] {
        let at = (number * self.value_len as u64 % POOL_LEN as u64) as usize;
        &POOL[at..at + self.value_len]
    }

    #[inline]
    pub fn row(&self, number: u64) -> Row {
        Row { key: Self::key(self.key_of(number)), value: self.value(number) }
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

/// A sum over messages that touches both ends of each key and value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub count: u64,
    sum: u64,
    /// The sum of the sums so far, which depends on the order.
    order: u64,
}

impl Digest {
    #[inline(always)]
    pub fn add(&mut self, key: &[u8], value: &[u8]) {
        let word = |bytes: Option<&[u8; 8]>| bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let ends = |bytes: &[u8]| {
            word(bytes.first_chunk()) ^ word(bytes.last_chunk()).rotate_left(7) ^ bytes.len() as u64
        };
        self.sum = self.sum.wrapping_add((ends(key) | 1).wrapping_mul(ends(value)));
        self.order = self.order.wrapping_add(self.sum);
        self.count += 1;
    }

    pub fn expect(self, right: Self, who: &str) -> Result<()> {
        Self { order: right.order, ..self }.expect_in_order(right, who)
    }

    pub fn expect_in_order(self, right: Self, who: &str) -> Result<()> {
        ensure!(self == right, "{who} gave a wrong answer: {self:?}, not {right:?}");
        Ok(())
    }
}
