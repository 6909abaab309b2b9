//! Records what was acknowledged, in little memory, and checks what is read back against it.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lastword::{CleanupPolicy, MessageRef};

use super::workload::{SendStamp, Workload};
use crate::process::failure::{Failure, Result, Status};

/// The most keys whose latest offset is kept. Keeping all would dwarf the engine's own memory.
const MAX_TRACKED_KEYS: u64 = 16_384;

pub struct Verifier {
    /// One bit for each key.
    written: Vec<AtomicU64>,
    distinct: AtomicU64,
    /// One past the latest offset of every `stride`th key. The stride is a power of two.
    tracked_ends: Vec<AtomicU64>,
    stride: u64,
    /// Whether retention can delete a key's last value.
    may_drop_keys: bool,
}

pub fn verification_error(what: impl Display) -> Failure {
    Failure::new(Status::Damaged, format_args!("the store gave a wrong answer: {what}"))
}

/// Returns a message's key number and stamp. Fails unless it is byte for byte as it was written.
#[inline]
pub fn decode_message(workload: &Workload, message: MessageRef<'_>) -> Result<(u64, SendStamp)> {
    let parts = message.key().zip(message.value());
    parts.and_then(|(key, value)| workload.decode_message(key, value)).ok_or_else(|| {
        let (queue, offset) = (message.queue(), message.offset());
        verification_error(format!(
            "queue {queue} has bytes at offset {offset} that were never written"
        ))
    })
}

impl Verifier {
    pub fn new(keys: u64, policy: CleanupPolicy) -> Self {
        let zeros = |count| (0..count).map(|_| AtomicU64::new(0)).collect();
        let stride = keys.div_ceil(MAX_TRACKED_KEYS).next_power_of_two();
        let (written, tracked_ends) = (zeros(keys.div_ceil(64)), zeros(keys.div_ceil(stride)));
        let may_drop_keys = policy != CleanupPolicy::Compact;
        Self { written, distinct: AtomicU64::new(0), tracked_ends, stride, may_drop_keys }
    }

    /// Notes the keys and offsets of a batch that was acknowledged.
    #[inline]
    pub fn acknowledge(&self, keys: &[u64], offsets: impl Iterator<Item = u64>) {
        let mut new = 0;
        for (&key, offset) in keys.iter().zip(offsets) {
            // Most keys were seen before, and a load is much cheaper than an update.
            let (word, bit) = self.bit(key);
            new +=
                u64::from(word.load(Relaxed) & bit == 0 && word.fetch_or(bit, Release) & bit == 0);
            if let Some(end) = self.tracked_end(key) {
                end.fetch_max(offset + 1, Release);
            }
        }
        if new != 0 {
            self.distinct.fetch_add(new, Relaxed);
        }
    }

    pub fn distinct_keys(&self) -> u64 {
        self.distinct.load(Relaxed)
    }

    /// The lowest offset that the key's value can have from now on, if it was written.
    pub fn min_offset(&self, key: u64) -> Option<u64> {
        let (word, bit) = self.bit(key);
        let min_offset =
            || self.tracked_end(key).map_or(0, |end| end.load(Acquire).saturating_sub(1));
        (word.load(Acquire) & bit != 0).then(min_offset)
    }

    /// Checks the offset that a lookup found against the key's `min_offset` from before it.
    pub fn check_lookup(&self, key: u64, min_offset: Option<u64>, found: Option<u64>) -> Result {
        match (min_offset, found) {
            (Some(_), None) if !self.may_drop_keys => {
                Err(verification_error(format!("key {key} was acknowledged, but is absent")))
            }
            (Some(min), Some(found)) if found < min => Err(verification_error(format!(
                "key {key} has its value from offset {found}, though {min} was acknowledged"
            ))),
            _ => Ok(()),
        }
    }

    /// Checks a row of the final table, and clears its key's bit so that a second row for it fails.
    pub fn check_row(&mut self, key: u64, offset: u64) -> Result {
        let Some(min_offset) = self.min_offset(key) else {
            return Err(verification_error(format!(
                "key {key} is in the table more often than written"
            )));
        };
        let (word, bit) = self.bit(key);
        word.store(word.load(Relaxed) & !bit, Relaxed);
        self.check_lookup(key, Some(min_offset), Some(offset))
    }

    /// Checks that the table had a row for every key that was written.
    pub fn check_row_count(&self, rows: u64) -> Result {
        let keys = self.distinct_keys();
        if rows == keys || self.may_drop_keys {
            return Ok(());
        }
        Err(verification_error(format!("the table has {rows} rows, but {keys} keys were written")))
    }

    #[inline]
    fn bit(&self, key: u64) -> (&AtomicU64, u64) {
        (&self.written[(key / 64) as usize], 1 << (key % 64))
    }

    #[inline]
    fn tracked_end(&self, key: u64) -> Option<&AtomicU64> {
        let index = (key >> self.stride.trailing_zeros()) as usize;
        (key & (self.stride - 1) == 0).then(|| &self.tracked_ends[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verifier() -> Verifier {
        let verifier = Verifier::new(100, CleanupPolicy::Compact);
        verifier.acknowledge(&[7, 99, 7], 10..);
        verifier
    }

    #[test]
    fn a_lookup_that_loses_a_key_or_gives_an_older_value_is_caught() {
        let verifier = verifier();
        let passes =
            |key, found| verifier.check_lookup(key, verifier.min_offset(key), found).is_ok();
        assert!(passes(7, Some(12)) && passes(7, Some(13)) && passes(8, None));
        assert!(!passes(7, Some(10)) && !passes(7, None));
    }

    #[test]
    fn a_table_with_a_stale_repeated_foreign_or_missing_row_is_caught() {
        assert!(verifier().check_row(7, 10).is_err());
        let mut verifier = verifier();
        assert!(verifier.check_row(7, 12).is_ok());
        assert!(verifier.check_row(7, 12).is_err() && verifier.check_row(8, 12).is_err());
        assert!(verifier.check_row_count(1).is_err() && verifier.check_row_count(2).is_ok());
    }
}
