//! A transactional producer: its epochs, and the transaction that it has open. The rules are those
//! of the library's own producers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use lastword::TransactionOutcome::{self, Aborted, Committed};
use lastword::{ErrorKind, ProducerEpoch, TransactionId};
use serde::{Deserialize, Serialize};

use super::super::super::{Error, MemberId, QueueId, Result};
use super::super::Topology;
use super::super::groups::{Commit, GroupTable};
use super::{Open, SOURCE_MASK, TransactionTable};

/// Kafka's epochs are signed, and its clients treat the greatest as used up.
const LAST_EPOCH: u16 = i16::MAX as u16 - 1;
const MAX_ADDED_BYTES: usize = 1 << 20;
/// How much of a producer's name an error quotes.
const QUOTED_CHARACTERS: usize = 255;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Producer {
    pub epoch: ProducerEpoch,
    /// The epoch whose holder may ask for this one again.
    previous: Option<ProducerEpoch>,
    pub timeout: Duration,
    /// Its latest, which may have ended long ago.
    pub transaction: TransactionId,
    pub last_outcome: Option<TransactionOutcome>,
    /// No other node may begin or end its transactions while this one is up. A request that has
    /// lain in a paused node would otherwise end a later transaction of the same epoch.
    coordinator: MemberId,
    /// The index of the entry that last changed it.
    pub(super) version: u64,
}

/// What a producer's transaction includes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Additions {
    pub queues: BTreeSet<QueueId>,
    /// Each with the offsets that become its own at the commit.
    pub groups: BTreeMap<String, Option<Commit>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProducerCommand {
    pub name: String,
    pub change: ProducerChange,
}

/// Each gives the producer's epoch, and may be repeated. One that has a `via` fails with
/// [`Error::Moved`] if another node coordinates the producer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ProducerChange {
    /// Starts an epoch, and aborts any open transaction. `last` is the caller's own epoch.
    Init {
        via: MemberId,
        timeout: Duration,
        last: Option<ProducerEpoch>,
        random: u64,
    },
    /// Begins a transaction if none is open. It fails with [`ErrorKind::InUse`] while the last one
    /// lacks markers. Without a `via` a write needs it, which may be a delayed one.
    Add {
        via: Option<MemberId>,
        epoch: ProducerEpoch,
        now: i64,
        added: Additions,
    },
    AddOffsets {
        epoch: ProducerEpoch,
        commit: Commit,
    },
    End {
        via: MemberId,
        epoch: ProducerEpoch,
        outcome: TransactionOutcome,
    },
    /// Ends the epoch together with any open transaction (KIP-890).
    EndEpoch {
        via: MemberId,
        epoch: ProducerEpoch,
        outcome: TransactionOutcome,
    },
}

impl Producer {
    /// `None` if any node may take it over.
    pub fn coordinator(&self, topology: &Topology) -> Option<MemberId> {
        topology.is_up(self.coordinator).then_some(self.coordinator)
    }
}

impl ProducerChange {
    fn via(&self) -> Option<MemberId> {
        match *self {
            Self::Init { via, .. } | Self::End { via, .. } | Self::EndEpoch { via, .. } => {
                Some(via)
            }
            Self::Add { via, .. } => via,
            Self::AddOffsets { .. } => None,
        }
    }
}

impl Additions {
    fn merge(&mut self, other: Self) {
        self.queues.extend(other.queues);
        other.groups.into_keys().for_each(|group| _ = self.groups.entry(group).or_default());
    }

    fn size(&self) -> usize {
        let offsets = self.groups.values().flatten().flat_map(|commit| &commit.offsets);
        size_of::<QueueId>() * self.queues.len()
            + self.groups.keys().map(|name| size_of::<Commit>() + name.len()).sum::<usize>()
            + offsets.map(|it| size_of_val(it) + it.1.metadata.len()).sum::<usize>()
    }
}

fn refusal(name: &str, kind: ErrorKind, text: impl Display) -> Error {
    let name: String = name.chars().take(QUOTED_CHARACTERS).collect();
    Error::refused(kind, format_args!("transactional producer {name:?}: {text}"))
}

fn fenced(name: &str, asking: ProducerEpoch, producer: &Producer) -> Error {
    let (old, new) = (asking.epoch, producer.epoch.epoch);
    let why = "another instance has started, or a transaction was open for too long";
    refusal(name, ErrorKind::Fenced, format_args!("epoch {old} is refused in epoch {new}: {why}"))
}

impl TransactionTable {
    /// A producer, if `epoch` is its current one.
    fn current(&self, name: &str, epoch: ProducerEpoch) -> Result<&Producer> {
        match self.producers.get(name) {
            Some(it) if it.epoch == epoch => Ok(it),
            Some(it) if it.epoch.id == epoch.id || it.previous == Some(epoch) => {
                Err(fenced(name, epoch, it))
            }
            _ => {
                let text = format_args!("it does not have the id {}", epoch.id);
                Err(refusal(name, ErrorKind::NotFound, text))
            }
        }
    }

    /// When a producer's open transaction began, and what it includes.
    pub fn open_of(&self, producer: &Producer) -> Option<(i64, &Additions)> {
        match self.open.get(&producer.transaction)? {
            Open::Producer { began, added, .. } => Some((*began, added)),
            Open::OneShot { .. } => None,
        }
    }

    /// The transaction to which a producer's batch for a queue belongs.
    pub fn admit(&self, name: &str, epoch: ProducerEpoch, queue: QueueId) -> Result<TransactionId> {
        let producer = self.current(name, epoch)?;
        let text = "it has no open transaction that includes the queue";
        match self.open_of(producer) {
            Some((_, added)) if added.queues.contains(&queue) => Ok(producer.transaction),
            _ => Err(refusal(name, ErrorKind::NoTransaction, text)),
        }
    }
}

pub(super) struct ProducerEdit<'a> {
    pub name: &'a str,
    pub table: &'a mut TransactionTable,
    pub topology: &'a Topology,
    pub groups: &'a mut GroupTable,
}

impl ProducerEdit<'_> {
    pub(super) fn apply(&mut self, change: ProducerChange) -> Result<ProducerEpoch> {
        let coordinator = self.stored().and_then(|it| it.coordinator(self.topology));
        let via = change.via();
        if via.zip(coordinator).is_some_and(|(via, coordinator)| via != coordinator) {
            return Err(Error::Moved);
        }
        let producer = match change {
            ProducerChange::Init { via, timeout, last, random } => match self.stored() {
                Some(old) => self.init(old, last).map(|it| Producer { timeout, ..it }),
                None => self.create(random, timeout, via),
            },
            ProducerChange::Add { epoch, now, added, .. } => self.add(epoch, now, added, via),
            ProducerChange::AddOffsets { epoch, commit } => self.add_offsets(epoch, commit),
            ProducerChange::End { epoch, outcome, .. } => self.end(epoch, outcome),
            ProducerChange::EndEpoch { epoch, outcome, .. } => self.end_epoch(epoch, outcome),
        }?;
        Ok(self.store(Producer { coordinator: via.unwrap_or(producer.coordinator), ..producer }))
    }

    /// Aborts its transaction, and fences it.
    pub(super) fn time_out(&mut self) {
        if let Some(old) = self.stored() {
            let new = self.end_with_epoch(old, Aborted);
            self.store(new);
        }
    }

    fn stored(&self) -> Option<Producer> {
        self.table.producers.get(self.name).cloned()
    }

    fn store(&mut self, producer: Producer) -> ProducerEpoch {
        let (epoch, version) = (producer.epoch, self.table.index);
        self.table.producers.insert(self.name.into(), Producer { version, ..producer });
        epoch
    }

    fn create(&self, random: u64, timeout: Duration, coordinator: MemberId) -> Result<Producer> {
        let limit = self.topology.config.value.transactional_id_max;
        if self.table.producers.len() >= limit as usize {
            let text = format_args!(
                "the limit of {limit} transactional producers (transactional.id.max) is reached"
            );
            return Err(Error::refused(ErrorKind::TooLarge, text));
        }
        let epoch = ProducerEpoch { id: random & SOURCE_MASK, epoch: 0 };
        let (previous, transaction, last_outcome, version) = Default::default();
        Ok(Producer { epoch, previous, timeout, transaction, last_outcome, coordinator, version })
    }

    fn init(&mut self, old: Producer, last: Option<ProducerEpoch>) -> Result<Producer> {
        match last {
            // It has asked before, or a timeout has begun the epoch that it asks for.
            Some(_) if last == old.previous => Ok(old),
            Some(last) if last != old.epoch => Err(fenced(self.name, last, &old)),
            _ => Ok(Producer {
                previous: last,
                last_outcome: None,
                ..self.end_with_epoch(old, Aborted)
            }),
        }
    }

    fn add(
        &mut self,
        epoch: ProducerEpoch,
        now: i64,
        more: Additions,
        via: Option<MemberId>,
    ) -> Result<Producer> {
        let old = self.table.current(self.name, epoch)?.clone();
        let open = self.table.open_of(&old);
        let (began, mut added) =
            open.map_or((now, Additions::default()), |it| (it.0, it.1.clone()));
        added.merge(more);
        if open.is_some_and(|(_, before)| *before == added) {
            return Ok(old);
        }
        if via.is_none() && old.last_outcome.is_some() && old.previous.is_none() {
            let text = "a transaction has ended in this epoch, so a write may be one of that";
            return Err(refusal(self.name, ErrorKind::NoTransaction, text));
        }
        // A leader that has not heard of the decision would take the next parts for the last one's.
        if self.table.decided.contains_key(&old.transaction) {
            return Err(refusal(
                self.name,
                ErrorKind::InUse,
                "its last transaction is still ending",
            ));
        }
        let next = TransactionId { source: epoch.id, number: self.table.index };
        let transaction = if open.is_some() { old.transaction } else { next };
        self.set_open(transaction, began, added).map(|()| Producer { transaction, ..old })
    }

    fn add_offsets(&mut self, epoch: ProducerEpoch, commit: Commit) -> Result<Producer> {
        let (old, group) = (self.table.current(self.name, epoch)?.clone(), &commit.group);
        let open = self.table.open_of(&old).filter(|(_, added)| added.groups.contains_key(group));
        let Some((began, mut added)) = open.map(|(began, added)| (began, added.clone())) else {
            let text = format_args!("it has no open transaction that includes group {group:?}");
            return Err(refusal(self.name, ErrorKind::NoTransaction, text));
        };
        // Nothing can refuse them at the commit.
        self.groups.check_commit(self.topology, &commit)?;
        let pending = added.groups.entry(group.clone()).or_default();
        let earlier = pending.take().into_iter().flat_map(|it| it.offsets);
        let latest = BTreeMap::from_iter(earlier.chain(commit.offsets));
        *pending = Some(Commit { offsets: latest.into_iter().collect(), ..commit });
        self.set_open(old.transaction, began, added).map(|()| old)
    }

    fn set_open(&mut self, id: TransactionId, began: i64, added: Additions) -> Result {
        let size = added.size();
        if size > MAX_ADDED_BYTES {
            let text = format_args!(
                "its transaction's queues, groups and offsets would take {size} bytes, over the \
                 limit of {MAX_ADDED_BYTES}"
            );
            return Err(refusal(self.name, ErrorKind::TooLarge, text));
        }
        self.table.open.insert(id, Open::Producer { name: self.name.into(), began, added });
        Ok(())
    }

    fn end(&mut self, epoch: ProducerEpoch, outcome: TransactionOutcome) -> Result<Producer> {
        let old = self.table.current(self.name, epoch)?.clone();
        match self.table.open_of(&old) {
            Some(_) => {
                self.decide(&old, outcome);
                Ok(Producer { previous: None, last_outcome: Some(outcome), ..old })
            }
            None if old.last_outcome == Some(outcome) => Ok(old),
            None => Err(self.nothing_to_end(old.last_outcome)),
        }
    }

    fn end_epoch(&mut self, epoch: ProducerEpoch, outcome: TransactionOutcome) -> Result<Producer> {
        let follows =
            |it: &Producer| it.previous == Some(epoch) && self.table.open_of(it).is_none();
        if let Some(next) = self.stored().filter(follows) {
            match next.last_outcome {
                Some(last) if last == outcome => return Ok(next),
                Some(Committed) => return Err(self.nothing_to_end(Some(Committed))),
                // A timeout may have aborted it, which fences.
                _ => {}
            }
        }
        let old = self.table.current(self.name, epoch)?.clone();
        // An abort needs no open transaction: the write that would begin one may still be on its way.
        if self.table.open_of(&old).is_none() && outcome == Committed {
            return Err(self.nothing_to_end(None));
        }
        Ok(self.end_with_epoch(old, outcome))
    }

    /// Decides any open transaction, and returns the producer in its next epoch.
    fn end_with_epoch(&mut self, old: Producer, outcome: TransactionOutcome) -> Producer {
        self.decide(&old, outcome);
        let ProducerEpoch { id, epoch } = old.epoch;
        let next = match epoch < LAST_EPOCH {
            true => ProducerEpoch { id, epoch: epoch + 1 },
            false => {
                ProducerEpoch { id: id.wrapping_add(self.table.index) & SOURCE_MASK, epoch: 0 }
            }
        };
        Producer { epoch: next, previous: Some(old.epoch), last_outcome: Some(outcome), ..old }
    }

    fn decide(&mut self, producer: &Producer, outcome: TransactionOutcome) {
        let open = self.table.decide(producer.transaction, outcome);
        if let (Some(Open::Producer { added, .. }), Committed) = (open, outcome) {
            for commit in added.groups.into_values().flatten() {
                self.groups.commit_decided(self.topology, commit);
            }
        }
    }

    fn nothing_to_end(&self, last: Option<TransactionOutcome>) -> Error {
        let text = match last {
            Some(Committed) => "its transaction has been committed",
            Some(Aborted) => "its transaction has been aborted",
            None => "it has no open transaction",
        };
        refusal(self.name, ErrorKind::NoTransaction, text)
    }
}
