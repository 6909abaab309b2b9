//! What was acknowledged, in little memory, and the checks of what is read back against it.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lastword::{CleanupPolicy, MessageRef};

use super::workload::{Stamp, Workload};
use crate::process::failure::{Failure, Result, Status};

/// The most keys whose latest offset is kept. Keeping all would dwarf the engine's own memory.
const MOST_WATCHED: u64 = 16_384;

pub struct Audit {
    /// One bit for each key.
    written: Vec<AtomicU64>,
    distinct: AtomicU64,
    /// One past the latest offset of every `stride`th key. The stride is a power of two.
    watched: Vec<AtomicU64>,
    stride: u64,
    policy: CleanupPolicy,
}

/// A wrong answer from the store.
pub fn wrong(what: impl Display) -> Failure {
    Failure::new(Status::Damaged, format_args!("the store gave a wrong answer: {what}"))
}

/// The number of a message's key, and its stamp, if it is byte for byte as it was written.
#[inline]
pub fn recognize(workload: &Workload, message: MessageRef<'_>) -> Result<(u64, Stamp)> {
    let parts = message.key().zip(message.value());
    parts.and_then(|(key, value)| workload.recognize(key, value)).ok_or_else(|| {
        let (queue, offset) = (message.queue(), message.offset());
        wrong(format_args!("queue {queue} has bytes at offset {offset} that were never written"))
    })
}

impl Audit {
    pub fn new(keys: u64, policy: CleanupPolicy) -> Self {
        let zeros = |count| (0..count).map(|_| AtomicU64::new(0)).collect();
        let stride = keys.div_ceil(MOST_WATCHED).next_power_of_two();
        let (written, watched) = (zeros(keys.div_ceil(64)), zeros(keys.div_ceil(stride)));
        Self { written, distinct: AtomicU64::new(0), watched, stride, policy }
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
            if let Some(end) = self.watch(key) {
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
    pub fn floor(&self, key: u64) -> Option<u64> {
        let (word, bit) = self.bit(key);
        let floor = || self.watch(key).map_or(0, |end| end.load(Acquire).saturating_sub(1));
        (word.load(Acquire) & bit != 0).then(floor)
    }

    /// Checks the offset that a look-up found against the key's floor from before it.
    pub fn check_look_up(&self, key: u64, floor: Option<u64>, found: Option<u64>) -> Result {
        match (floor, found) {
            (Some(_), None) if !self.may_drop_keys() => {
                Err(wrong(format_args!("key {key} was acknowledged, but is absent")))
            }
            (Some(floor), Some(found)) if found < floor => Err(wrong(format_args!(
                "key {key} has its value from offset {found}, though {floor} was acknowledged"
            ))),
            _ => Ok(()),
        }
    }

    /// Checks a row of the final table, and strikes its key off so that it cannot come twice.
    pub fn strike_row(&mut self, key: u64, offset: u64) -> Result {
        let Some(floor) = self.floor(key) else {
            return Err(wrong(format_args!("key {key} is in the table more often than written")));
        };
        let (word, bit) = self.bit(key);
        word.store(word.load(Relaxed) & !bit, Relaxed);
        self.check_look_up(key, Some(floor), Some(offset))
    }

    /// Checks that the rows that were struck off were all of them.
    pub fn check_rows(&self, rows: u64) -> Result {
        let keys = self.distinct_keys();
        if rows == keys || self.may_drop_keys() {
            return Ok(());
        }
        Err(wrong(format_args!("the table has {rows} rows, but {keys} keys were written")))
    }

    /// Whether retention can take a key's last value.
    fn may_drop_keys(&self) -> bool {
        self.policy != CleanupPolicy::Compact
    }

    #[inline]
    fn bit(&self, key: u64) -> (&AtomicU64, u64) {
        (&self.written[(key / 64) as usize], 1 << (key % 64))
    }

    #[inline]
    fn watch(&self, key: u64) -> Option<&AtomicU64> {
        let place = (key >> self.stride.trailing_zeros()) as usize;
        (key & (self.stride - 1) == 0).then(|| &self.watched[place])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn audit() -> Audit {
        let audit = Audit::new(100, CleanupPolicy::Compact);
        audit.acknowledge(&[7, 99, 7], 10..);
        audit
    }

    #[test]
    fn a_look_up_that_loses_a_key_or_gives_an_older_value_is_caught() {
        let audit = audit();
        let passes = |key, found| audit.check_look_up(key, audit.floor(key), found).is_ok();
        assert!(passes(7, Some(12)) && passes(7, Some(13)) && passes(8, None));
        assert!(!passes(7, Some(10)) && !passes(7, None));
    }

    #[test]
    fn a_table_with_a_stale_repeated_foreign_or_missing_row_is_caught() {
        assert!(audit().strike_row(7, 10).is_err());
        let mut audit = audit();
        assert!(audit.strike_row(7, 12).is_ok());
        assert!(audit.strike_row(7, 12).is_err() && audit.strike_row(8, 12).is_err());
        assert!(audit.check_rows(1).is_err() && audit.check_rows(2).is_ok());
    }
}
