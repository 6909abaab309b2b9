//! How answers are checked.

use anyhow::{Result, ensure};

use super::Row;

/// A sum over messages that touches both ends of each key and value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub count: u64,
    sum: u64,
    /// The sum of the sums so far, which depends on the order.
    order: u64,
}

impl Digest {
    pub fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut digest = Self::default();
        rows.into_iter().for_each(|row| digest.add(&row.key, row.value));
        digest
    }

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
