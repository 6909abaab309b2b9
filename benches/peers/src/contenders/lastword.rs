//! lastword, with its default settings but for those that a row names.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use lastword::{
    CompactionStart, Compression, Condition, ErrorKind, MessagesIter, NewMessage, Queue,
    ReadOptions, Store, Topic, TopicConfig,
};

use super::{Contender, Durability, Setup};
use crate::workload::{Digest, Key, Row};

const TOPIC: &str = "w";

#[derive(Clone)]
pub struct Lastword {
    pub store: Store,
    pub topic: Topic,
    pub queues: Vec<Queue>,
}

impl Lastword {
    pub fn create(dir: &Path, setup: Setup) -> Result<Self> {
        let mut config =
            TopicConfig::default().queues(setup.queues).durability(setup.durability.into());
        if setup.lz4 {
            config.compression = Compression::Lz4;
        }
        Self::create_with(dir, config.index_ordered(setup.ordered))
    }

    pub fn create_with(dir: &Path, config: TopicConfig) -> Result<Self> {
        let store = Store::open(dir)?;
        store.create_topic(TOPIC, config)?;
        Self::of(store)
    }

    pub fn reopen(dir: &Path) -> Result<Self> {
        Self::of(Store::open(dir)?)
    }

    pub fn reopen_paused(dir: &Path) -> Result<Self> {
        Self::of(Store::options().compaction(CompactionStart::Paused).open(dir)?)
    }

    fn of(store: Store) -> Result<Self> {
        let topic = store.topic(TOPIC)?;
        Ok(Self { queues: topic.queues()?, store, topic })
    }

    /// How many messages it holds now.
    pub fn messages(&self) -> Result<u64> {
        Ok(self.topic.counters()?.iter().map(|queue| queue.messages).sum())
    }

    /// Appends a batch to the queue that the caller picks.
    pub fn append_to(&self, queue: usize, rows: &[Row]) -> Result<()> {
        let messages: Vec<_> =
            rows.iter().map(|row| NewMessage::new(&row.key, row.value)).collect();
        Ok(self.queues[queue].append_batch(&messages).map(drop)?)
    }

    pub fn set_compaction_lag(&self, lag: Duration) -> Result<()> {
        Ok(self.topic.alter(|config| {
            config.min_compaction_lag = lag;
            Ok(())
        })?)
    }

    pub fn set_durability(&self, durability: Durability) -> Result<()> {
        Ok(self.topic.alter(|config| {
            config.durability = durability.into();
            Ok(())
        })?)
    }
}

impl From<Durability> for lastword::Durability {
    fn from(durability: Durability) -> Self {
        match durability {
            Durability::Buffered => Self::Buffered,
            Durability::Synced => Self::Sync,
        }
    }
}

fn touch(messages: MessagesIter<'_>, digest: &mut Digest) {
    for message in messages {
        digest.add(message.key().unwrap_or_default(), message.value().unwrap_or_default());
    }
}

impl Contender for Lastword {
    fn append(&self, rows: &[Row]) -> Result<()> {
        let messages =
            || rows.iter().map(|row| NewMessage::new(&row.key, row.value)).collect::<Vec<_>>();
        match (&self.queues[..], rows) {
            ([queue], [row]) => _ = queue.append(NewMessage::new(&row.key, row.value))?,
            ([queue], _) => _ = queue.append_batch(&messages())?,
            _ => _ = self.topic.append_batch(&messages())?,
        }
        Ok(())
    }

    fn read(&self) -> Result<Digest> {
        let mut digest = Digest::default();
        for queue in &self.queues {
            let mut offset = 0;
            loop {
                let read = queue.read(offset, ReadOptions::default())?;
                touch(read.iter(), &mut digest);
                offset = read.next_offset();
                if read.is_caught_up() {
                    break;
                }
            }
        }
        Ok(digest)
    }

    fn get(&self, keys: &mut dyn Iterator<Item = Key>) -> Result<Digest> {
        let mut digest = Digest::default();
        for key in keys {
            if let Some(message) = self.topic.get(key)? {
                digest.add(&key, message.value().unwrap_or_default());
            }
        }
        Ok(digest)
    }

    fn get_many(&self, keys: &[Key], batch: usize) -> Result<Digest> {
        let mut digest = Digest::default();
        for keys in keys.chunks(batch) {
            for (key, message) in keys.iter().zip(self.topic.get_many(keys)?) {
                message.inspect(|message| digest.add(key, message.value().unwrap_or_default()));
            }
        }
        Ok(digest)
    }

    fn prefix(&self, prefix: &[u8], seen: &mut Digest) -> Result<()> {
        for message in self.topic.snapshot()?.sorted().prefix(prefix) {
            let message = message?;
            seen.add(message.key().unwrap_or_default(), message.value().unwrap_or_default());
        }
        Ok(())
    }

    fn get_then_put(&self, row: &Row, seen: &mut Digest) -> Result<()> {
        if let Some(message) = self.topic.get(row.key)? {
            seen.add(&row.key, message.value().unwrap_or_default());
        }
        Ok(self.topic.put(row.key, row.value).map(drop)?)
    }

    fn put_if_absent(&self, row: &Row) -> Result<bool> {
        match self.topic.append(NewMessage::new(&row.key, row.value).when(Condition::Absent)) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::ConditionFailed => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn scan(&self) -> Result<Digest> {
        let mut digest = Digest::default();
        for page in self.topic.snapshot()?.scan().pages() {
            touch(page?.iter(), &mut digest);
        }
        Ok(digest)
    }

    fn compact(&mut self) -> Result<()> {
        Ok(self.topic.compact().map(drop)?)
    }
}
