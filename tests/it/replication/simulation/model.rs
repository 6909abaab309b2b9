//! What the simulated replicas should hold: logs that nothing is ever removed from.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use lastword::{Checkpoint, ErrorKind, ReadOptions, TransactionOutcome};

use super::Node;
use crate::support::rig::{Table, text};

/// How transactions have ended, by their numbers.
pub type Outcomes = BTreeMap<u64, TransactionOutcome>;

/// The message or the marker at one offset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Option<String>,
    /// On the last message of an append.
    pub host_value: Option<String>,
    /// On the last message of an idempotent append: its sequence and its offsets.
    pub sent: Option<(u32, Range<u64>)>,
    /// The number of the transaction that the message belongs to.
    pub part_of: Option<u64>,
    pub marker: Option<(u64, TransactionOutcome)>,
}

impl Entry {
    fn counts(&self, outcomes: &Outcomes) -> bool {
        let is_committed = |number| outcomes.get(&number) == Some(&TransactionOutcome::Committed);
        self.marker.is_none() && self.part_of.is_none_or(is_committed)
    }
}

pub fn outcomes_in(log: &[Entry]) -> Outcomes {
    log.iter().filter_map(|entry| entry.marker).collect()
}

/// The transactions that have a part in `log`, and no marker.
pub fn open_in(log: &[Entry]) -> BTreeSet<u64> {
    let ended = outcomes_in(log);
    log.iter().filter_map(|entry| entry.part_of).filter(|it| !ended.contains_key(it)).collect()
}

pub fn table_of(log: &[Entry], outcomes: &Outcomes) -> Table {
    let mut table = Table::new();
    let messages = log.iter().filter(|entry| entry.counts(outcomes));
    messages.for_each(|entry| apply(&mut table, &entry.key, entry.value.clone()));
    table
}

fn apply(table: &mut Table, key: &str, value: Option<String>) {
    match value {
        Some(value) => table.insert(key.into(), value),
        None => table.remove(key),
    };
}

/// An application that keeps a table, and between reads only the bytes of a checkpoint.
#[derive(Default)]
pub struct Reader {
    checkpoint: Option<Vec<u8>>,
    table: Table,
}

pub enum Progress {
    Began,
    Resumed,
    /// The replica has not committed as far as the checkpoint.
    Ahead,
    Lost,
}

impl Reader {
    /// Reads at most `count` messages from a replica, and checks all that it gets.
    pub fn read(
        &mut self,
        node: &Node,
        count: usize,
        (committed, outcomes): (&[Entry], &Outcomes),
    ) -> Progress {
        let saved = self.checkpoint.as_ref().map(|bytes| Checkpoint::from_bytes(bytes).unwrap());
        let resumed = saved.and_then(|checkpoint| checkpoint.get(0));
        let mut position = resumed.unwrap_or_else(|| node.queue.position(0).unwrap());
        let options = ReadOptions::default().max_messages(count);
        let read = match node.queue.read_from(&mut position, options) {
            Err(error) if error.kind() == ErrorKind::BeyondEnd => return Progress::Ahead,
            Err(error) if error.kind() == ErrorKind::PositionLost => {
                assert!(resumed.is_some(), "a reader who has just begun is lost: {error}");
                *self = Self::default();
                return Progress::Lost;
            }
            read => read.unwrap(),
        };
        for message in &read {
            let (key, value) =
                (text(message.key()), message.value().map(|value| text(Some(value))));
            let expected = &committed[message.offset() as usize];
            assert!(expected.counts(outcomes), "{expected:?} is not committed");
            assert_eq!((&key, &value), (&expected.key, &expected.value));
            apply(&mut self.table, &key, value);
        }
        if position.offset() == committed.len() as u64 {
            assert_eq!(self.table, table_of(committed, outcomes), "the reader's table");
        }
        self.checkpoint = Some(Checkpoint::from(position).to_bytes());
        if resumed.is_some() { Progress::Resumed } else { Progress::Began }
    }
}
