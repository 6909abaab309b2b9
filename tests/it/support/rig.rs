//! A store on a simulated disk and clock, and ways to look at what it holds.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimClock, SimDisk};
use lastword::{
    CompactionReport, Error, ErrorKind, Message, NewMessage, OpenOptions, Queue, QueueStats,
    ReadOptions, Result, Store, Topic, TopicConfig,
};

pub const SECOND: Duration = Duration::from_secs(1);
/// The longest that the journal keeps anything.
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 3600);
/// The threads of a store with one compactor.
pub const THREADS: usize = 7;

pub type Table = BTreeMap<String, String>;

pub struct Rig {
    pub disk: SimDisk,
    pub clock: SimClock,
    pub store: Store,
    pub options: OpenOptions,
}

impl Rig {
    /// A store with no threads.
    pub fn new() -> Self {
        Self::with(|options| options)
    }

    /// A store whose journal can make no file until the disk heals, so that each queue syncs its
    /// own segments, as it does for large appends.
    pub fn without_journal() -> Self {
        Self::new().refusing_journal()
    }

    pub fn refusing_journal(self) -> Self {
        let refusal = Fault::new(Effect::Fail).on(OperationKind::Create).path(".journal");
        self.disk.inject(refusal.always());
        self
    }

    /// A store with its own threads, all of them idle.
    pub fn threaded() -> Self {
        let rig = Self::with(|options| options.config(|config| config));
        rig.settle();
        rig
    }

    pub fn with(change: impl FnOnce(OpenOptions) -> OpenOptions) -> Self {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let options = Store::options().disk(&disk).clock(&clock);
        let options = change(options.config(|config| config.compaction_threads(0)));
        Self { store: options.open("store").unwrap(), disk, clock, options }
    }

    /// Makes the topic "t", from settings written as `name=value name=value`.
    pub fn topic(&self, settings: &str) -> Topic {
        self.store.create_topic("t", config(settings)).unwrap()
    }

    /// The same for a topic of one queue, with that queue.
    pub fn queue(&self, settings: &str) -> (Topic, Queue) {
        let topic = self.topic(settings);
        (topic.clone(), topic.queue(0).unwrap())
    }

    /// Opens the store after a close or a crash, and returns the topic "t".
    pub fn open(&mut self) -> Topic {
        self.store = self.options.open("store").unwrap();
        self.store.topic("t").unwrap()
    }

    pub fn reopen(&mut self) -> Topic {
        self.store.close().unwrap();
        self.open()
    }

    /// Loses all that was not synced.
    pub fn cut_power(&mut self) -> Topic {
        self.disk.cut_power(Keep::Nothing);
        self.open()
    }

    /// Lets time pass in a store with no threads, and does the work that is then due.
    pub fn pass(&self, time: Duration) -> CompactionReport {
        self.clock.advance(time);
        self.store.maintain().unwrap()
    }

    /// Waits until the store's threads have nothing left to do at the present time.
    pub fn settle(&self) {
        self.clock.wait_for_sleepers(THREADS);
    }

    /// Lets time pass a second at a time in a store with threads.
    pub fn run_for(&self, seconds: u32) {
        for _ in 0..seconds {
            self.clock.advance(SECOND);
            self.settle();
        }
    }
}

/// Settings written as `name=value name=value`, where `queues` is a name too.
pub fn config(settings: &str) -> TopicConfig {
    let mut config = TopicConfig::default();
    for (name, value) in settings.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
        match name {
            "queues" => config.queues = value.parse().unwrap(),
            name => config.set(name, value).unwrap(),
        }
    }
    config
}

/// The error of a call that must fail with this kind, and with these words in its text.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

pub fn text(bytes: Option<&[u8]>) -> String {
    String::from_utf8(bytes.unwrap().to_vec()).unwrap()
}

pub fn pair(message: &Message) -> (String, String) {
    (text(message.key()), text(message.value()))
}

/// A table written as `key=value key=value`.
pub fn pairs(written: &str) -> Table {
    let each = written.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    each.map(|(key, value)| (key.into(), value.into())).collect()
}

/// Appends one batch, written as `key=value` for a put and a bare `key` for a delete.
pub fn write(topic: &Topic, batch: &str) {
    let messages: Vec<_> = batch
        .split_whitespace()
        .map(|word| match word.split_once('=') {
            Some((key, value)) => NewMessage::new(key, value),
            None => NewMessage::tombstone(word),
        })
        .collect();
    topic.append_batch(&messages).unwrap();
}

/// Gives each key from `key-00000` on a value of some 40 bytes that names the round, in batches of
/// ten, and returns what it wrote.
pub fn fill(topic: &Topic, keys: std::ops::Range<u32>, round: u32) -> Table {
    let entry = |key| (format!("key-{key:05}"), format!("round-{round}-{key:05}-{:.<24}", ""));
    let table: Table = keys.map(entry).collect();
    let messages: Vec<_> = table.iter().map(|(key, value)| NewMessage::new(key, value)).collect();
    messages.chunks(10).for_each(|batch| _ = topic.append_batch(batch).unwrap());
    table
}

pub fn value(topic: &Topic, key: &str) -> Option<String> {
    topic.get(key).unwrap().map(|message| text(message.value()))
}

pub fn messages(queue: &Queue) -> Vec<Message> {
    let (mut all, mut offset) = (Vec::new(), 0);
    loop {
        let read = queue.read(offset, ReadOptions::default()).unwrap();
        all.extend(read.iter().map(|message| message.to_message()));
        offset = read.next_offset();
        if read.is_caught_up() {
            return all;
        }
    }
}

pub fn offsets(queue: &Queue) -> Vec<u64> {
    messages(queue).iter().map(Message::offset).collect()
}

pub fn stats(queue: &Queue) -> QueueStats {
    queue.stats().unwrap()
}

/// What a scan yields, which must be each key once.
pub fn scanned(scan: impl Iterator<Item = Result<Message>>) -> Table {
    let mut table = Table::new();
    for (key, value) in scan.map(|message| pair(&message.unwrap())) {
        assert_eq!(table.insert(key, value), None, "a scan gave a key twice");
    }
    table
}

/// The topic's table, on which a scan, a replay of the log and lookups must agree.
#[track_caller]
pub fn table(topic: &Topic) -> Table {
    let (mut replayed, mut seen) = (Table::new(), std::collections::BTreeSet::new());
    for message in topic.queues().unwrap().iter().flat_map(messages) {
        seen.insert(text(message.key()));
        match message.value() {
            Some(_) => replayed.extend([pair(&message)]),
            None => _ = replayed.remove(&text(message.key())),
        }
    }
    assert_eq!(scanned(topic.snapshot().unwrap().scan()), replayed);
    for key in seen {
        assert_eq!(value(topic, &key).as_ref(), replayed.get(&key), "{key}");
    }
    replayed
}

/// The settings for a replica of `topic`.
pub fn twin_of(topic: &Topic) -> TopicConfig {
    topic.config().id(Some(topic.id()))
}
