//! The plain model: every message that was ever appended to a topic.
//!
//! It does not predict when the engine removes a message. [`super::judge`] looks at what the
//! engine holds, and demands a reason for each difference.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::{
    Checkpoint, CleanupPolicy, Condition, Durability, Offsets, Routing, TopicConfig, TopicId,
    TransactionOutcome,
};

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
    /// Until when an open transaction may have kept compaction from it, or else `time`.
    pub settled: u64,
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
    pub writer: Writer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Plain,
    Transaction,
    Producer(u8),
}

/// One queue.
#[derive(Clone, Debug, Default)]
pub struct Log {
    /// A transaction's messages are here only once it has committed.
    pub entries: BTreeMap<u64, Entry>,
    /// The messages of open transactions, each with its producer.
    pub undecided: BTreeMap<u64, (u8, Entry)>,
    /// What transactions that did not commit may have left in the files.
    pub aborted: Vec<Content>,
    /// When a transaction last ended here.
    pub decided: u64,
    /// The offsets of those that were there at the last comparison with the store.
    pub aborted_stored: Vec<u64>,
    /// The most offsets from `end` on that markers and aborted messages may take.
    pub slack: u64,
    /// The most markers that it may ever have had.
    pub markers: u64,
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
            let entry = Entry { content, time, settled: time, batch, gone: None };
            if let Some(other) = self.entries.insert(offset, entry) {
                panic!("offset {offset} names a second message beside {:?}", other.content);
            }
            self.end = self.end.max(offset + 1);
        }
    }

    /// [`Self::insert`] for a batch of an open transaction.
    pub fn hold(&mut self, producer: u8, batch: u64, contents: Vec<Content>, time: u64) {
        let offsets = batch..batch + contents.len() as u64;
        self.insert(batch, contents, time);
        let take = |offset| (offset, (producer, self.entries.remove(&offset).unwrap()));
        self.undecided.extend(offsets.map(take));
    }

    /// Ends a producer's transaction, if it has one here.
    pub fn decide(&mut self, producer: u8, outcome: TransactionOutcome, now: u64) {
        let (own, others): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.undecided).into_iter().partition(|(_, it)| it.0 == producer);
        self.undecided = others;
        let Some(&first) = own.keys().next() else { return };
        let own = own.into_iter().map(|(offset, (_, entry))| (offset, entry));
        match outcome {
            TransactionOutcome::Committed => {
                self.entries.extend(own.filter(|it| it.0 >= self.start))
            }
            TransactionOutcome::Aborted => self.aborted.extend(own.map(|(_, it)| it.content)),
        }
        self.entries.range_mut(first..).for_each(|(_, entry)| entry.settled = now);
        self.expect_marker(now);
    }

    pub fn expect_marker(&mut self, now: u64) {
        self.decided = now;
        (self.slack, self.markers) = (self.slack + 1, self.markers + 1);
    }

    /// Where a reader of the log must stop.
    pub fn last_stable(&self) -> u64 {
        self.undecided.range(self.start..).next().map_or(self.end, |(offset, _)| *offset)
    }

    /// Whether no open transaction keeps compaction from an offset.
    pub fn is_settled(&self, offset: u64) -> bool {
        self.undecided.keys().next().is_none_or(|first| offset < *first)
    }

    /// Takes the ends of a queue in which `open` transactions have no marker.
    pub fn adopt_ends(&mut self, ends: Offsets, open: usize) {
        let producers: BTreeSet<_> = self.undecided.values().map(|it| it.0).collect();
        let unmarked = open.checked_sub(producers.len()).expect("an open transaction has a marker");
        (self.end, self.slack) = (ends.end, ends.written - ends.end + unmarked as u64);
        assert_eq!(ends.last_stable, self.last_stable(), "the last stable offset in {ends:?}");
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

    pub fn has_undecided(&self) -> bool {
        self.logs.values().any(|log| !log.undecided.is_empty())
    }

    /// Notes that markers may be written under its present durability.
    pub fn note_markers(&mut self) {
        let relaxed = self.config.durability != Durability::Sync;
        self.logs.values_mut().for_each(|log| log.relaxed |= relaxed && log.slack != 0);
    }

    /// Whether an open transaction has written the last message of a draft's key.
    pub fn is_held(&self, queue: u32, Draft { content, .. }: &Draft) -> bool {
        let (log, Some(key)) = (&self.logs[&queue], &content.key) else { return false };
        let mut undecided = log.undecided.range(log.start..);
        undecided.rfind(|(_, (_, it))| it.content.key == content.key).is_some_and(|(offset, _)| {
            self.latest(&self.cell(queue, key)).is_none_or(|((_, latest), _)| latest < *offset)
        })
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
        self.table_of(now, |_| true)
    }

    /// The table of someone who has read the log as far as it can be read.
    pub fn stable_table(&self, now: u64) -> Table {
        self.table_of(now, |(queue, offset)| offset < self.logs[&queue].last_stable())
    }

    fn table_of(&self, now: u64, counts: impl Fn(Place) -> bool) -> Table {
        let histories = self.histories().into_iter();
        let row = |((table, key), history): ((_, &[u8]), History<'_>)| {
            Some(((table, key.to_vec()), live(*history.iter().rfind(|it| counts(it.0))?, now)?))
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
