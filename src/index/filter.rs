//! An in-memory Bloom filter over the keys of a queue that has children.
//!
//! A lookup of a key that was last written long ago visits every ancestor queue. With a filter for
//! each, those that lack the key cost a few nanoseconds.

use super::live::inputs;
use super::lookup::{IndexedLog, tuning};
use super::merge::{MergeMode, RunMerge};
use crate::error::Result;
use crate::format::key_run::HASH_BITS;

const KEYS_PER_WORD: u64 = 4;

/// A Bloom filter in which all of a key's bits lie in one word.
pub(crate) struct BloomFilter(Box<[u64]>);

impl BloomFilter {
    /// `None` if the index is too far behind to give the keys' hashes.
    pub(crate) fn build(log: IndexedLog<'_>) -> Result<Option<Self>> {
        let (logs, throttle) = ([log], &mut |_| Ok(()));
        // An estimate could let a message that is gone stand for a live one with the same hash.
        let Some(inputs) = inputs(&logs, MergeMode::Exact, throttle)? else { return Ok(None) };
        let messages: u64 =
            log.slice.all_segments.iter().map(|segment| segment.summary().messages).sum();
        let max_words = tuning(&logs).filter_bytes / 8;
        let mut filter =
            Self(vec![0; (messages / KEYS_PER_WORD).clamp(1, max_words) as usize].into());
        RunMerge::new(&logs, inputs, MergeMode::Estimate).run(throttle, |candidate| {
            let (word, bits) = filter.probe(candidate.entry.hash);
            filter.0[word] |= bits;
            Ok(())
        })?;
        Ok(Some(filter))
    }

    pub(crate) fn memory(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// The word and the three bits for a hash: the word from its top, and the bits from its bottom.
    #[inline]
    fn probe(&self, hash: u64) -> (usize, u64) {
        let bits = 1 << (hash & 63) | 1 << (hash >> 6 & 63) | 1 << (hash >> 12 & 63);
        (((hash * self.0.len() as u64) >> HASH_BITS) as usize, bits)
    }

    #[inline]
    pub(crate) fn excludes(&self, hash: u64) -> bool {
        let (word, bits) = self.probe(hash >> (64 - HASH_BITS));
        self.0[word] & bits != bits
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use crate::sim::{SimClock, SimDisk};
    use crate::{Store, TopicConfig};

    #[test]
    fn keys_whose_hashes_begin_alike_all_pass_the_filter_of_a_memtable() {
        let options = Store::options().disk(&SimDisk::new(1)).clock(&SimClock::new());
        let options = options.hash_mask(0xf << 28).config(|config| config.compaction_threads(0));
        let store = options.open("store").unwrap();
        let topic = store.create_topic("t", TopicConfig::default()).unwrap();
        (0..40).for_each(|key| _ = topic.put([key], "value").unwrap());
        topic.split(0).unwrap();
        for _ in 0..2 {
            assert!((0..40).all(|key| topic.get([key]).unwrap().is_some()));
            store.maintain().unwrap();
        }
    }

    #[test]
    fn a_dropped_tombstone_hides_no_other_key_of_its_hash_from_the_filter() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let options = Store::options().disk(&disk).clock(&clock).hash_mask(0);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let topic = store.create_topic("t", TopicConfig::default()).unwrap();
        topic.put("live", "value").unwrap();
        topic.delete("deleted").unwrap();
        let queue = topic.inner.queue(0).unwrap();
        let (view, hash) = (queue.index.versions.view(crate::log::Ends::written).unwrap(), 0);
        let log = super::IndexedLog { tombstones_dropped_to: 2, ..view.indexed() };
        assert!(!super::BloomFilter::build(log).unwrap().unwrap().excludes(hash));
    }
}
