//! Transactions, from their begin until every queue has its marker, and the producers that run them.
//!
//! A transaction is *open* until one entry decides it, and *decided* until the leaders of all its
//! queues have committed their markers. Then it is forgotten, so a part of an unknown one is aborted.

mod producer;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::TransactionId;
use lastword::TransactionOutcome::{self, Aborted, Committed};
use serde::{Deserialize, Serialize};

use super::super::{Error, QueueEpoch, QueueId, Result};
use super::groups::GroupTable;
use super::{Applied, Topology};
pub use producer::{Additions, ProducerChange, ProducerCommand};
use producer::{Producer, ProducerEdit};

/// A store takes the sources that have bit 62 for its own.
const SOURCE_MASK: u64 = (1 << 62) - 1;
const MAX_ONE_SHOTS: u64 = 4096;
/// How many commits of one-shot transactions are remembered, for an origin that has missed the answer.
const RECENT_COMMITS: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TransactionTable {
    /// The index of the last entry that was applied to it.
    pub index: u64,
    pub producers: BTreeMap<String, Producer>,
    pub open: BTreeMap<TransactionId, Open>,
    pub decided: BTreeMap<TransactionId, Decision>,
    /// By number.
    recent_commits: BTreeSet<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Open {
    Producer {
        name: String,
        /// By its proposer's wall clock. It is only shown.
        began: i64,
        added: Additions,
    },
    /// Its leaders lock its keys in memory, so it can commit only in these epochs.
    OneShot { timeout: Duration, queues: BTreeSet<QueueEpoch> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub outcome: TransactionOutcome,
    /// The queues that may still lack its marker.
    pub unmarked: BTreeSet<QueueId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TransactionCommand {
    Producer(Box<ProducerCommand>),
    /// Begins a one-shot transaction. Its source is the first that is free from `first_source` on,
    /// since a queue remembers each source.
    Begin {
        first_source: u64,
        timeout: Duration,
        queues: BTreeSet<QueueEpoch>,
    },
    /// Commits a one-shot transaction. It fails with [`Error::Moved`] if that was aborted, or one
    /// of its queues is in another epoch.
    Commit(TransactionId),
    /// Aborts those that are still open. That fences a producer.
    Abort(Vec<TransactionId>),
    /// These queues have committed their markers, or were deleted.
    Marked(Vec<(TransactionId, QueueId)>),
    /// Forgets the producers that have been idle since this index.
    Expire(u64),
}

impl TransactionTable {
    pub(super) fn apply(
        &mut self,
        index: u64,
        command: TransactionCommand,
        topology: &Topology,
        groups: &mut GroupTable,
    ) -> Result<Applied> {
        self.index = index;
        match command {
            TransactionCommand::Producer(command) => {
                let ProducerCommand { name, change } = *command;
                let mut edit = ProducerEdit { name: &name, table: self, topology, groups };
                return edit.apply(change).map(Applied::Producer);
            }
            TransactionCommand::Begin { first_source, timeout, queues } => {
                let id = TransactionId { source: self.free_source(first_source)?, number: index };
                self.open.insert(id, Open::OneShot { timeout, queues });
                return Ok(Applied::Began(id));
            }
            TransactionCommand::Commit(id) => self.commit(id, topology)?,
            TransactionCommand::Abort(ids) => {
                for id in ids {
                    match self.open.get(&id).and_then(Open::producer).map(String::from) {
                        Some(name) => {
                            ProducerEdit { name: &name, table: self, topology, groups }.time_out();
                        }
                        None => _ = self.decide(id, Aborted),
                    }
                }
            }
            TransactionCommand::Marked(markers) => {
                markers.into_iter().for_each(|(id, queue)| self.mark(id, queue));
            }
            TransactionCommand::Expire(idle_since) => {
                let expired = Vec::from_iter(self.idle_since(idle_since).cloned());
                expired.iter().for_each(|name| _ = self.producers.remove(name));
            }
        }
        Ok(Applied::Done)
    }

    fn free_source(&self, first: u64) -> Result<u64> {
        let is_free = |&source: &u64| {
            let ids =
                || TransactionId { source, number: 0 }..=TransactionId { source, number: u64::MAX };
            self.open.range(ids()).next().is_none() && self.decided.range(ids()).next().is_none()
        };
        let mut sources = (0..MAX_ONE_SHOTS).map(|slot| first.wrapping_add(slot) & SOURCE_MASK);
        sources
            .find(is_free)
            .ok_or_else(|| Error::unavailable("too many transactions are under way"))
    }

    fn commit(&mut self, id: TransactionId, topology: &Topology) -> Result {
        let Some(Open::OneShot { queues, .. }) = self.open.get(&id) else {
            let is_forgotten = self.recent_commits.len() == RECENT_COMMITS
                && self.recent_commits.first().is_some_and(|first| id.number < *first);
            return match self.recent_commits.contains(&id.number) {
                true => Ok(()),
                false if is_forgotten => Err(Error::in_doubt("the transaction ended too long ago")),
                false => Err(Error::Moved),
            };
        };
        if !queues.iter().all(|at| topology.is_current(*at)) {
            return Err(Error::Moved);
        }
        self.decide(id, Committed);
        self.recent_commits.insert(id.number);
        if self.recent_commits.len() > RECENT_COMMITS {
            self.recent_commits.pop_first();
        }
        Ok(())
    }

    fn decide(&mut self, id: TransactionId, outcome: TransactionOutcome) -> Option<Open> {
        let open = self.open.remove(&id)?;
        let unmarked: BTreeSet<_> = match &open {
            Open::Producer { added, .. } => added.queues.clone(),
            Open::OneShot { queues, .. } => queues.iter().map(|at| at.queue).collect(),
        };
        if !unmarked.is_empty() {
            self.decided.insert(id, Decision { outcome, unmarked });
        }
        Some(open)
    }

    fn mark(&mut self, id: TransactionId, queue: QueueId) {
        let Some(decision) = self.decided.get_mut(&id) else { return };
        decision.unmarked.remove(&queue);
        if decision.unmarked.is_empty() {
            self.decided.remove(&id);
        }
    }

    /// The producers that have no transaction, and have done nothing after the entry at `index`.
    pub fn idle_since(&self, index: u64) -> impl Iterator<Item = &String> {
        let is_idle = move |it: &Producer| {
            let id = it.transaction;
            it.version <= index && !self.open.contains_key(&id) && !self.decided.contains_key(&id)
        };
        self.producers.iter().filter(move |(_, it)| is_idle(it)).map(|(name, _)| name)
    }

    /// How long an open transaction may stay so.
    pub fn timeout(&self, open: &Open) -> Duration {
        match open {
            Open::Producer { name, .. } => {
                self.producers.get(name).map_or(Duration::ZERO, |it| it.timeout)
            }
            Open::OneShot { timeout, .. } => *timeout,
        }
    }

    /// The marker that a transaction gets in a queue where it has none. It is true only for the
    /// queue's current epoch: a later leader may have marked what is forgotten here.
    pub fn marker(&self, id: TransactionId, at: QueueEpoch) -> Option<TransactionOutcome> {
        match self.open.get(&id) {
            Some(Open::OneShot { queues, .. }) => (!queues.contains(&at)).then_some(Aborted),
            Some(Open::Producer { .. }) => None,
            None => Some(self.decided.get(&id).map_or(Aborted, |it| it.outcome)),
        }
    }

    /// The queues for which open transactions have offsets of a group.
    pub fn pending_offsets(&self, group: &str) -> impl Iterator<Item = QueueId> {
        let of_group = self.open.values().filter_map(move |open| match open {
            Open::Producer { added, .. } => added.groups.get(group)?.as_ref(),
            Open::OneShot { .. } => None,
        });
        of_group.flat_map(|commit| &commit.offsets).map(|(queue, _)| *queue)
    }
}

impl Open {
    pub fn producer(&self) -> Option<&str> {
        if let Self::Producer { name, .. } = self { Some(name) } else { None }
    }
}
