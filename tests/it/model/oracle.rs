//! The plain model: every message that was ever appended to a topic.
//!
//! It does not predict when the engine removes a message. [`super::judge`] looks at what the
//! engine holds, and demands a reason for each difference.

use std::collections::BTreeMap;
use std::time::Duration;

use lastword::{Checkpoint, CleanupPolicy, Condition, Routing, TopicConfig, TopicId};

use super::content::{Content, Draft, Key};

/// Counts a history's steps, and so orders what happened in them.
pub type Tick = u64;

/// A queue's number and an offset in it.
pub type Place = (u32, u64);

/// A key within its table. Under manual routing each queue is a table of its own.
pub type Cell = (Option<u32>, Key);

/// The live message of each key.
pub type Table = BTreeMap<Cell, (Place, Content)>;

#[derive(Clone, Debug)]
pub struct Entry {
    pub content: Content,
    /// The true time of the append.
    pub time: u64,
    /// The offset of its batch's first message.
    pub batch: u64,
    /// When it was first seen to be gone.
    pub gone: Option<Tick>,
}

/// One key's messages, oldest first.
pub type History<'a> = Vec<(Place, &'a Entry)>;

/// A batch whose append ended with an unknown outcome.
#[derive(Clone, Debug)]
pub struct Doubt {
    pub contents: Vec<Content>,
    pub time: u64,
}

/// One queue.
#[derive(Clone, Debug, Default)]
pub struct Log {
    pub entries: BTreeMap<u64, Entry>,
    pub doubts: Vec<Doubt>,
    pub start: u64,
    pub end: u64,
    /// Nothing below this may ever be lost.
    pub durable: u64,
    /// The end at the last comparison with the store.
    pub audited: u64,
    /// Messages that a condition has found to be gone since then.
    pub found_gone: Vec<u64>,
    /// The greatest start that a trim has asked for.
    pub trimmed: u64,
    /// The end at the last compaction that left no older value of any key.
    pub clean: u64,
    /// Whether appends may have been acknowledged before their sync since the last close.
    pub relaxed: bool,
    /// By when on the clock's timer each of these ends must be synced.
    pub syncs_due: Vec<(Duration, u64)>,
    pub parents: Vec<u32>,
    pub sealed: bool,
    /// Tells it from an earlier queue of the same number.
    pub born: Tick,
    /// When tombstones were seen to be gone, each with the highest offset that it can have had.
    pub dropped: Vec<(Tick, u64)>,
    /// When messages may have been lost, and from which offset.
    pub losses: Vec<(Tick, u64)>,
}

impl Log {
    pub fn starting_at(offset: u64, born: Tick) -> Self {
        Self { end: offset, durable: offset, audited: offset, born, ..Self::default() }
    }

    /// The messages that are still stored, from `offset`.
    pub fn stored(&self, offset: u64) -> impl Iterator<Item = (u64, &Content)> {
        let stored = self.entries.range(offset..).filter(|(_, entry)| entry.gone.is_none());
        stored.map(|(&offset, entry)| (offset, &entry.content))
    }

    pub fn insert(&mut self, batch: u64, contents: impl IntoIterator<Item = Content>, time: u64) {
        for (offset, content) in (batch..).zip(contents) {
            let entry = Entry { content, time, batch, gone: None };
            if let Some(other) = self.entries.insert(offset, entry) {
                panic!("offset {offset} names a second message beside {:?}", other.content);
            }
            self.end = self.end.max(offset + 1);
        }
    }
}

/// One topic.
#[derive(Clone, Debug)]
pub struct Oracle {
    pub id: TopicId,
    pub config: TopicConfig,
    pub logs: BTreeMap<u32, Log>,
    /// Whether its settings have been changed.
    pub is_altered: bool,
    /// Some of its past checkpoints, each after its true time.
    pub moments: Vec<(u64, Checkpoint)>,
}

impl Oracle {
    pub fn compacts(&self) -> bool {
        self.config.cleanup_policy != CleanupPolicy::Delete
    }

    pub fn deletes(&self) -> bool {
        self.config.cleanup_policy != CleanupPolicy::Compact
    }

    pub fn keeps_history(&self) -> bool {
        self.config.history_versions > 1 || !self.config.history.is_zero()
    }

    /// How long a tombstone stays for its own sake, and for its key's history.
    pub fn tombstone_retention(&self) -> Duration {
        let erasure = self.config.max_compaction_lag.map_or(Duration::MAX, |lag| lag / 2);
        self.config.delete_retention.max(self.config.history.min(erasure))
    }

    pub fn is_manual(&self) -> bool {
        self.config.routing == Routing::Manual
    }

    pub fn log(&mut self, queue: u32) -> &mut Log {
        self.logs.get_mut(&queue).unwrap_or_else(|| panic!("there should be no queue {queue}"))
    }

    pub fn open_queues(&self) -> impl Iterator<Item = u32> {
        self.logs.iter().filter(|(_, log)| !log.sealed).map(|(&queue, _)| queue)
    }

    pub fn cell(&self, queue: u32, key: &[u8]) -> Cell {
        (self.is_manual().then_some(queue), key.to_vec())
    }

    /// Each key's messages, oldest first. Offsets order them even across splits and merges.
    pub fn histories(&self) -> BTreeMap<(Option<u32>, &[u8]), History<'_>> {
        let mut histories: BTreeMap<_, Vec<_>> = BTreeMap::new();
        // A child's number is above its parents'.
        for (&queue, log) in &self.logs {
            for (&offset, entry) in &log.entries {
                let Some(key) = entry.content.key.as_deref() else { continue };
                let history =
                    histories.entry((self.is_manual().then_some(queue), key)).or_default();
                if let Some(&(earlier @ (_, before), _)) = history.last() {
                    assert!(before < offset, "{entry:?} at {queue}:{offset} follows {earlier:?}");
                }
                history.push(((queue, offset), entry));
            }
        }
        histories
    }

    pub fn history(&self, (table, key): &Cell) -> History<'_> {
        let logs = self.logs.iter().filter(|(queue, _)| table.is_none_or(|only| only == **queue));
        let all = logs
            .flat_map(|(&queue, log)| log.entries.iter().map(move |(&at, it)| ((queue, at), it)));
        all.filter(|(_, entry)| entry.content.key.as_ref() == Some(key)).collect()
    }

    /// The offset of a key's latest stored message, and the timestamp that a newer one must exceed.
    pub fn version(&self, cell: &Cell) -> Option<(u64, i64)> {
        let history = self.history(cell);
        let ((_, offset), latest) = history.last().filter(|(_, entry)| entry.gone.is_none())?;
        let written = if latest.content.is_expiry { history[history.len() - 2].1 } else { latest };
        Some((*offset, written.content.timestamp))
    }

    /// Whether each of `drafts` is newer than all before it.
    pub fn are_newer(&self, queue: u32, drafts: &[Draft]) -> Vec<bool> {
        let mut versions = BTreeMap::new();
        let is_newer = |Draft { content, .. }: &Draft| {
            let cell = self.cell(queue, content.key.as_ref().unwrap());
            let version =
                versions.entry(cell).or_insert_with_key(|it| self.version(it).map(|it| it.1));
            let is_newer = *version < Some(content.timestamp);
            *version = Some(content.timestamp).max(*version);
            is_newer
        };
        drafts.iter().map(is_newer).collect()
    }

    /// The last message of a key, whether or not it is still stored.
    pub fn latest(&self, (table, key): &Cell) -> Option<(Place, &Entry)> {
        let logs = self.logs.iter().filter(|(queue, _)| table.is_none_or(|only| only == **queue));
        logs.rev().find_map(|(&queue, log)| {
            let mut entries = log.entries.iter().rev();
            let found = entries.find(|(_, entry)| entry.content.key.as_ref() == Some(key));
            found.map(|(&offset, entry)| ((queue, offset), entry))
        })
    }

    pub fn get(&self, cell: &Cell, now: u64) -> Option<(Place, Content)> {
        self.latest(cell).and_then(|latest| live(latest, now))
    }

    pub fn table(&self, now: u64) -> Table {
        let histories = self.histories().into_iter();
        let row = |((table, key), history): ((_, &[u8]), Vec<_>)| {
            Some(((table, key.to_vec()), live(*history.last()?, now)?))
        };
        histories.filter_map(row).collect()
    }

    /// The first of `drafts` whose condition does not hold, with the offset of its key's value.
    pub fn first_unmet(
        &self,
        queue: u32,
        drafts: &[Draft],
        now: u64,
    ) -> Option<(usize, Option<u64>)> {
        drafts.iter().enumerate().find_map(|(index, draft)| {
            let (condition, cell) =
                (draft.condition?, self.cell(queue, draft.content.key.as_ref()?));
            let value = self.get(&cell, now).map(|((_, offset), _)| offset);
            let stored = self
                .latest(&cell)
                .filter(|(_, it)| it.gone.is_none() && !it.content.has_expired(now));
            let holds = match condition {
                Condition::Offset(offset) => {
                    stored.is_some_and(|((_, latest), _)| latest == offset)
                }
                Condition::Newer => {
                    let unmet = self.version(&cell).filter(|it| it.1 >= draft.content.timestamp);
                    return unmet.map(|(offset, _)| (index, Some(offset)));
                }
                _ => value.is_none(),
            };
            (!holds).then_some((index, value))
        })
    }

    pub fn has_doubts(&self) -> bool {
        self.logs.values().any(|log| !log.doubts.is_empty())
    }

    /// Whether any queue that `queue` descends from still stores a message.
    pub fn has_stored_ancestors(&self, queue: u32) -> bool {
        let stores = |parent: &u32| self.logs[parent].stored(0).next().is_some();
        let mut parents = self.logs[&queue].parents.iter();
        parents.any(|parent| stores(parent) || self.has_stored_ancestors(*parent))
    }
}

fn live((place, entry): (Place, &Entry), now: u64) -> Option<(Place, Content)> {
    let is_live = entry.gone.is_none() && entry.content.is_live(now);
    is_live.then(|| (place, entry.content.clone()))
}
