//! The offsets that transactions have written to the groups' topic, while those are undecided.
//!
//! A record that is written after one of these wins over it. So nothing that is only derived from
//! the state before, such as a start position, may be written for the same queue meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use super::offset_store::{decode, put};
use crate::error::Result;
use crate::format::group::GroupEdit;
use crate::format::transaction::TransactionId;
use crate::log::{Isolation, Log, Pin, ReadOptions, read_in};

/// For each transaction and group, the topics and the queues.
#[derive(Default)]
pub(super) struct UndecidedOffsets(
    BTreeMap<TransactionId, BTreeMap<String, BTreeSet<(String, u32)>>>,
);

impl UndecidedOffsets {
    /// Those of the groups' queue at one moment.
    pub(super) fn of(Pin { log, view, .. }: &Pin) -> Result<Self> {
        let mut all = Self::default();
        let options = ReadOptions::default().isolation(Isolation::Uncommitted);
        let hidden = view.version.hidden.iter();
        for span in hidden.flat_map(|hidden| hidden.undecided.within(0..view.end)) {
            let mut next = span.start;
            while next < span.end.min(view.end) {
                let read =
                    read_in(log, view, next, &options.max_messages((span.end - next) as usize))?;
                for record in read.iter().take_while(|record| record.offset() < span.end) {
                    let (group, edit) = decode(record)?;
                    all.insert(span.of, group, &edit);
                }
                next = read.next_offset();
            }
        }
        Ok(all)
    }

    pub(super) fn insert(&mut self, id: TransactionId, group: &str, edit: &GroupEdit) {
        if let GroupEdit::Offset { topic, queue, .. } = edit {
            let queues = self.0.entry(id).or_default().entry(group.into()).or_default();
            queues.insert((topic.clone(), *queue));
        }
    }

    pub(super) fn remove(&mut self, id: TransactionId) {
        self.0.remove(&id);
    }

    /// The transactions that `log` shows as decided, with the keys of their records.
    pub(super) fn decided_in(&self, log: &Log) -> Vec<(TransactionId, Vec<Vec<u8>>)> {
        let keys = |(group, queues): (&String, &BTreeSet<(String, u32)>)| {
            Vec::from_iter(
                queues.iter().map(|(topic, queue)| put(topic, *queue, None).encode(group).0),
            )
        };
        let version = (!self.0.is_empty()).then(|| log.current());
        let hidden = version.iter().flat_map(|version| &version.hidden);
        let undecided: BTreeSet<_> =
            hidden.flat_map(|hidden| hidden.undecided.iter()).map(|span| span.of).collect();
        let decided = self.0.iter().filter(|(id, _)| !undecided.contains(id));
        decided.map(|(id, groups)| (*id, groups.iter().flat_map(keys).collect())).collect()
    }

    /// The topics and queues for which a group has any.
    pub(super) fn of_group(&self, group: &str) -> impl Iterator<Item = &(String, u32)> {
        self.0.values().filter_map(move |groups| groups.get(group)).flatten()
    }

    pub(super) fn contains(&self, group: &str, topic: &str, queue: u32) -> bool {
        let mut sets = self.0.values().filter_map(|groups| groups.get(group));
        sets.any(|queues| queues.contains(&(topic.into(), queue)))
    }
}
