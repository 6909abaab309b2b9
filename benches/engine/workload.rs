//! Workload W, and stores that hold it.
//!
//! W is 5,000,000 messages in one queue, with 16-byte keys drawn uniformly from 500,000 and
//! 100-byte incompressible values.

use std::ops::Range;

use fastrand::Rng;
use lastword::{CompactionStart, Durability, NewMessage, Queue, Store, TopicConfig};
use tempfile::TempDir;

pub const BATCH: usize = 100;
const MESSAGES: f64 = 5_000_000.0;
const UPDATES_PER_KEY: usize = 10;
const KEY_BYTES: usize = 16;
const MESSAGE_BYTES: usize = KEY_BYTES + 100;
const SCALE: &str = "LASTWORD_BENCH_SCALE";

pub type Key = [u8; KEY_BYTES];

/// All of it is made beforehand, so that no benchmark times the making.
pub struct Workload {
    messages: Vec<[u8; MESSAGE_BYTES]>,
    /// The offset of each key's last message, in rising order.
    pub survivors: Vec<u64>,
}

/// The share of W to run. `cargo test` only checks that the benchmarks work, so it gets a sliver.
fn scale() -> f64 {
    let Ok(text) = std::env::var(SCALE) else {
        return if std::env::args().any(|word| word == "--bench") { 0.2 } else { 0.0002 };
    };
    let scale = text.parse().ok().filter(|scale| (0.0001..=100.0).contains(scale));
    scale.unwrap_or_else(|| panic!("{SCALE} is {text:?}; expected a number from 0.0001 to 100"))
}

fn key(number: usize) -> Key {
    let mut key = [0; KEY_BYTES];
    Rng::with_seed(number as u64).fill(&mut key);
    key
}

impl Workload {
    pub fn generate() -> Self {
        let count = (MESSAGES * scale()).round() as usize;
        let mut rng = Rng::with_seed(u64::MAX / 3);
        let mut latest = vec![None; count / UPDATES_PER_KEY];
        let mut messages = vec![[0; MESSAGE_BYTES]; count];
        for (offset, message) in (0..).zip(&mut messages) {
            let number = rng.usize(..latest.len());
            latest[number] = Some(offset);
            message[..KEY_BYTES].copy_from_slice(&key(number));
            rng.fill(&mut message[KEY_BYTES..]);
        }
        let mut survivors: Vec<_> = latest.into_iter().flatten().collect();
        survivors.sort_unstable();
        Self { messages, survivors }
    }

    pub fn end(&self) -> u64 {
        self.messages.len() as u64
    }

    pub fn message(&self, offset: u64) -> NewMessage<'_> {
        let (key, value) = self.messages[offset as usize].split_at(KEY_BYTES);
        NewMessage::new(key, value)
    }

    /// Every key that was written, in random order.
    pub fn present_keys(&self) -> Vec<Key> {
        let key_at = |&offset: &u64| *self.messages[offset as usize].first_chunk().unwrap();
        shuffled(self.survivors.iter().map(key_at))
    }

    /// As many keys that were not.
    pub fn absent_keys(&self) -> Vec<Key> {
        (self.messages.len()..).take(self.survivors.len()).map(key).collect()
    }

    /// The offsets that compaction removes.
    pub fn removed(&self) -> impl Iterator<Item = u64> {
        (0..self.end()).filter(|offset| self.survivors.binary_search(offset).is_err())
    }

    pub fn append_singly(&self, queue: &Queue, offsets: Range<u64>) {
        for offset in offsets {
            assert_eq!(queue.append(self.message(offset)).unwrap().offset, offset);
        }
    }

    pub fn append_in_batches(&self, queue: &Queue) {
        let mut batch = Vec::with_capacity(BATCH);
        for first in (0..self.end()).step_by(BATCH) {
            batch.clear();
            batch.extend((first..self.end()).take(BATCH).map(|offset| self.message(offset)));
            assert_eq!(queue.append_batch(&batch).unwrap().offset, first);
        }
    }
}

pub fn shuffled<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    Rng::with_seed(1).shuffle(&mut items);
    items
}

/// A store of one queue that compacts only when told to. Its files go when it is dropped.
pub struct Fixture {
    pub queue: Queue,
    store: Store,
    _dir: TempDir,
}

impl Fixture {
    pub fn empty(durability: Durability) -> Self {
        // The system's temporary directory is often in memory, where a sync costs nothing.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let store = Store::options().compaction(CompactionStart::Paused).open(dir.path()).unwrap();
        let topic = store.create_topic("w", TopicConfig::default().durability(durability));
        Self { queue: topic.unwrap().queue(0).unwrap(), store, _dir: dir }
    }

    /// Holds the workload, synced and indexed, so that no background work is left to disturb it.
    pub fn loaded(workload: &Workload) -> Self {
        let fixture = Self::empty(Durability::Buffered);
        workload.append_in_batches(&fixture.queue);
        fixture.store.flush().unwrap();
        fixture.store.maintain().unwrap();
        fixture
    }

    pub fn compact(&self, workload: &Workload) {
        let removed = self.queue.topic().compact().unwrap().messages_removed;
        assert_eq!(removed, workload.end() - workload.survivors.len() as u64);
    }
}
