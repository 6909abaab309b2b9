//! One transactional producer under its lock: its epochs, and the transaction that it has open.
//!
//! Each change is on disk before it counts. Appends take the same lock, so none can slip in behind
//! the end of its transaction.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::Coordinator;
use super::commit::{first_uncommitted, not_committed};
use super::participant::{Found, Participant};
use super::settlement::Decision;
use crate::config::{Durability, millis};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::batch::ProducerSequence;
use crate::format::transaction::TransactionOutcome::{self, Aborted, Committed};
use crate::format::transaction::{ProducerEpoch, TagKind, TransactionTag};
use crate::format::transaction_record::{
    CommitRecord, OpenRecord, PendingOffset, ProducerRecord, QueueId, RecordedQueue, StateEdit,
};
use crate::group::{BareCommit, GroupOffset};
use crate::log::{self, AppendOptions, Log, Pending};
use crate::message::NewMessage;
use crate::runtime::NEVER;
use crate::time::Trust;
use crate::topic::catalog::none_if_not_found;
use crate::topic::{AppendMode, TopicInner};

/// Kafka's epochs are signed, and its clients treat the greatest as used up.
const LAST_EPOCH: u16 = i16::MAX as u16 - 1;
/// The most that an open transaction's queues, groups and offsets may take in its record, which is
/// kept in memory and written whole at each change.
const MAX_OPEN_RECORD_BYTES: usize = 1 << 20;
/// How much of a producer's name an error quotes.
const QUOTED_CHARACTERS: usize = 255;

/// How a queue or a group comes into a transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Addition {
    /// The producer has asked for it.
    Explicit,
    /// A write needs it, and the write may be a delayed one of an earlier transaction.
    Implicit,
}

#[derive(Default)]
pub(super) struct ProducerState {
    /// `None` until its first epoch is on disk.
    record: Option<Arc<ProducerRecord>>,
    /// An end whose record may or may not be on disk. Nothing else happens until it is.
    ending: Option<(Decision, ProducerRecord)>,
    /// Its appends that were not committed when last looked at, each with its sequence number.
    unacknowledged: Vec<(u32, Pending)>,
}

pub(crate) struct LockedProducer<'a> {
    pub(super) coordinator: &'a Coordinator,
    pub(super) name: &'a str,
    pub(super) state: &'a mut ProducerState,
}

impl ProducerState {
    pub(super) fn of(record: Arc<ProducerRecord>) -> Self {
        Self { record: Some(record), ..Self::default() }
    }
}

impl LockedProducer<'_> {
    fn error(&self, kind: ErrorKind, text: impl Display) -> Error {
        let name: String = self.name.chars().take(QUOTED_CHARACTERS).collect();
        Error::new(kind, format!("transactional producer {name:?}: {text}"))
    }

    /// Starts a new epoch, and aborts any open transaction. `asking` is the caller's last epoch.
    pub(crate) fn init(
        &mut self,
        timeout: Duration,
        asking: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch> {
        let limit = self.coordinator.control.config().transaction_max_timeout;
        if millis(timeout) == 0 || timeout > limit {
            let (timeout, limit) = (millis(timeout), millis(limit));
            let text = format_args!(
                "its timeout is {timeout} ms, and must be from 1 to {limit} (transaction.max.timeout.ms)"
            );
            return Err(self.error(ErrorKind::InvalidInput, text));
        }
        self.apply_due()?;
        let Some(old) = self.state.record.clone() else {
            self.coordinator.producers.admit(self.coordinator)?;
            let new = ProducerRecord {
                producer: self.new_id(),
                timeout_ms: millis(timeout),
                loss_epoch: self.coordinator.table.loss_epoch(),
                ..Default::default()
            };
            return self.store(new.clone()).map(|()| new.producer);
        };
        match asking {
            // It has asked before, or a timeout has begun the epoch that it asks for.
            Some(_) if asking == old.previous => {
                if old.timeout_ms != millis(timeout) {
                    self.store(ProducerRecord { timeout_ms: millis(timeout), ..(*old).clone() })?;
                    self.coordinator.schedule(Duration::ZERO);
                }
                return Ok(old.producer);
            }
            Some(asking) if asking != old.producer => return Err(self.fenced(asking, &old)),
            _ => {}
        }
        let new = ProducerRecord { timeout_ms: millis(timeout), ..self.next_epoch(&old, asking) };
        self.begin_epoch(&old, Aborted, new)
    }

    fn new_id(&self) -> ProducerEpoch {
        let Coordinator { ids, producers, .. } = self.coordinator;
        ProducerEpoch { id: ids.new_producer(|id| producers.has_id(id)), epoch: 0 }
    }

    /// After a restore it has a new id, since the original may have given out the old one's epochs.
    fn next_epoch(&self, old: &ProducerRecord, previous: Option<ProducerEpoch>) -> ProducerRecord {
        let ProducerEpoch { id, epoch } = old.producer;
        let keeps_id = epoch < LAST_EPOCH && !self.is_restored(old);
        let producer =
            if keeps_id { ProducerEpoch { id, epoch: epoch + 1 } } else { self.new_id() };
        let loss_epoch = self.coordinator.table.loss_epoch();
        ProducerRecord { producer, previous, loss_epoch, open: None, last_outcome: None, ..*old }
    }

    /// Whether it is from before a restore or a repair, and so may have written parts that are gone.
    fn is_restored(&self, record: &ProducerRecord) -> bool {
        record.loss_epoch != self.coordinator.table.loss_epoch()
    }

    fn fenced(&self, asking: ProducerEpoch, record: &ProducerRecord) -> Error {
        let (old, new) = (asking.epoch, record.producer.epoch);
        let why = "another instance has started, or a transaction was open for too long";
        self.error(ErrorKind::Fenced, format_args!("epoch {old} is refused in epoch {new}: {why}"))
    }

    /// Its record, if `producer` is its current epoch.
    fn current(&mut self, producer: ProducerEpoch) -> Result<Arc<ProducerRecord>> {
        self.apply_due()?;
        match self.state.record.clone() {
            Some(record) if record.producer == producer => Ok(record),
            Some(record)
                if record.producer.id == producer.id || record.previous == Some(producer) =>
            {
                Err(self.fenced(producer, &record))
            }
            _ => Err(self.error(
                ErrorKind::NotFound,
                format_args!("it does not have the id {}", producer.id),
            )),
        }
    }

    /// Changes its open transaction, which this begins if there is none.
    fn change_open(
        &mut self,
        producer: ProducerEpoch,
        addition: Addition,
        change: impl FnOnce(&mut OpenRecord),
    ) -> Result<()> {
        let (old, Coordinator { env, table, .. }) = (self.current(producer)?, self.coordinator);
        let mut new = ProducerRecord::clone(&old);
        if old.open.is_none() {
            // A repair can bring an older record back, but never lowers the table's end.
            new.number = table.end().max(old.number + 1);
        }
        let began = env.time.current();
        change(new.open.get_or_insert(OpenRecord { began, ..OpenRecord::default() }));
        self.coordinator.schedule(Duration::from_millis(old.timeout_ms));
        if new == *old {
            return Ok(());
        }
        if addition == Addition::Implicit && old.has_ended_in_epoch() {
            let text = "a transaction has ended in this epoch, so a write may be one of that";
            return Err(self.error(ErrorKind::NoTransaction, text));
        }
        let size = self.edit(Some(new.clone())).encode().1.map_or(0, |value| value.len());
        if size > MAX_OPEN_RECORD_BYTES {
            let text = format_args!(
                "its transaction's queues, groups and offsets would take {size} bytes, over the \
                 limit of {MAX_OPEN_RECORD_BYTES}"
            );
            return Err(self.error(ErrorKind::TooLarge, text));
        }
        self.store(new)
    }

    pub(crate) fn add_queues(
        &mut self,
        producer: ProducerEpoch,
        addition: Addition,
        logs: &[(&str, &Log)],
    ) -> Result<()> {
        let entry = |(topic, log): &(&str, &Log)| {
            ((topic.to_string(), log.number), QueueId { id: log.queue_id })
        };
        self.change_open(producer, addition, |open| open.queues.extend(logs.iter().map(entry)))
    }

    pub(crate) fn add_group(
        &mut self,
        producer: ProducerEpoch,
        addition: Addition,
        group: &str,
    ) -> Result<()> {
        self.change_open(producer, addition, |open| {
            _ = open.groups.entry(group.into()).or_default()
        })
    }

    pub(crate) fn add_offsets(
        &mut self,
        producer: ProducerEpoch,
        group: &str,
        offsets: &[GroupOffset],
    ) -> Result<()> {
        if !self
            .current(producer)?
            .open
            .as_ref()
            .is_some_and(|open| open.groups.contains_key(group))
        {
            let text = format_args!("it has no open transaction that includes group {group:?}");
            return Err(self.error(ErrorKind::NoTransaction, text));
        }
        // What would fail the commit is refused now, as far as it is known.
        let commit = BareCommit::new(&self.coordinator.catalogs[0], group, offsets)?;
        let mut locked = self.coordinator.groups.lock(group)?;
        locked.refresh().and_then(|()| locked.check_commit())?;
        commit.iter().try_for_each(|(_, topic)| locked.check_no_members(topic.id()))?;
        drop(locked);
        let entry = |(it, topic): (&GroupOffset, &TopicInner)| {
            let (offset, metadata) = (it.to_signed(), it.metadata.clone());
            ((it.topic.clone(), it.queue), PendingOffset { topic: topic.id(), offset, metadata })
        };
        self.change_open(producer, Addition::Explicit, |open| {
            open.groups.entry(group.into()).or_default().extend(commit.iter().map(entry))
        })
    }

    /// Appends a part of its open transaction.
    pub(crate) fn submit(
        &mut self,
        batch: ProducerSequence,
        (topic, log): (&TopicInner, &Log),
        messages: &[NewMessage<'_>],
    ) -> Result<Pending> {
        let record = self.current(ProducerEpoch { id: batch.id, epoch: batch.epoch })?;
        let added =
            record.open.as_ref().and_then(|it| it.queues.get(&(topic.name.clone(), log.number)));
        if added != Some(&QueueId { id: log.queue_id }) {
            let text = format_args!("it has no open transaction that includes {}", log.dir.owner);
            return Err(self.error(ErrorKind::NoTransaction, text));
        }
        let options = AppendOptions::default().producer(batch).transaction(record.transaction());
        let pending = topic.submit(Some(log), messages, &options, AppendMode::Pipelined)?;
        let unacknowledged = &mut self.state.unacknowledged;
        // A retry stands in for its first attempt. The list is pruned as it doubles.
        let is_retried = |(sequence, it): &(u32, Pending)| {
            *sequence == batch.sequence && it.log().queue_id == log.queue_id
        };
        unacknowledged.retain(|it| !is_retried(it));
        if unacknowledged.len().is_power_of_two() {
            unacknowledged
                .retain(|(_, it)| !(it.is_synced() && it.is_committed().is_ok_and(|is| is)));
        }
        unacknowledged.push((batch.sequence, pending.clone()));
        Ok(pending.begin_sync())
    }

    /// Ends its open transaction. Asking again for the same outcome does nothing.
    pub(crate) fn end(
        &mut self,
        producer: ProducerEpoch,
        outcome: TransactionOutcome,
    ) -> Result<()> {
        let old = self.current(producer)?;
        match old.open {
            Some(_) => {
                let last_outcome = Some(outcome);
                let new = ProducerRecord { previous: None, open: None, last_outcome, ..*old };
                self.end_open(&old, outcome, new)
            }
            None if old.last_outcome == Some(outcome) => Ok(()),
            None => Err(self.nothing_to_end(old.last_outcome)),
        }
    }

    /// Ends its epoch together with any open transaction, and returns the next epoch. Asking again
    /// gives the same answer until another transaction begins.
    pub(crate) fn end_epoch(
        &mut self,
        producer: ProducerEpoch,
        outcome: TransactionOutcome,
    ) -> Result<ProducerEpoch> {
        self.apply_due()?;
        let record = self.state.record.as_ref();
        if let Some(next) = record.filter(|it| it.previous == Some(producer) && it.open.is_none()) {
            match next.last_outcome {
                Some(last) if last == outcome => return Ok(next.producer),
                Some(Committed) => return Err(self.nothing_to_end(Some(Committed))),
                // A timeout may have aborted it, which fences.
                _ => {}
            }
        }
        let old = self.current(producer)?;
        // An abort needs no open transaction: the write that would begin one may still be on its way.
        if old.open.is_none() && outcome == Committed {
            return Err(self.nothing_to_end(None));
        }
        self.begin_epoch(&old, outcome, self.after_end(&old, outcome))
    }

    fn nothing_to_end(&self, last: Option<TransactionOutcome>) -> Error {
        let text = match last {
            Some(Committed) => "its transaction has been committed",
            Some(Aborted) => "its transaction has been aborted",
            None => "it has no open transaction",
        };
        self.error(ErrorKind::NoTransaction, text)
    }

    /// The record of the epoch that follows one which has ended with its transaction.
    fn after_end(&self, old: &ProducerRecord, outcome: TransactionOutcome) -> ProducerRecord {
        ProducerRecord { last_outcome: Some(outcome), ..self.next_epoch(old, Some(old.producer)) }
    }

    /// Stores the `new` epoch, in one write with the `outcome` of any open transaction.
    fn begin_epoch(
        &mut self,
        old: &ProducerRecord,
        outcome: TransactionOutcome,
        new: ProducerRecord,
    ) -> Result<ProducerEpoch> {
        let producer = new.producer;
        match old.open {
            Some(_) => self.end_open(old, outcome, new),
            None => self.store(new),
        }
        .map(|()| producer)
    }

    fn end_open(
        &mut self,
        old: &ProducerRecord,
        outcome: TransactionOutcome,
        new: ProducerRecord,
    ) -> Result<()> {
        let Coordinator { groups, table, .. } = self.coordinator;
        let (id, open) = (old.transaction(), old.open.iter());
        let recorded =
            |it: &QueueId| Participant::recorded(RecordedQueue { queue_id: it.id, part_end: None });
        let mut participants: Vec<_> =
            open.clone().flat_map(|it| it.queues.values()).map(recorded).collect();
        open.flat_map(|it| it.queues.keys()).zip(&mut participants).for_each(
            |((topic, queue), participant)| {
                let found =
                    self.coordinator.catalogs[0].find(topic).and_then(|topic| topic.queue(*queue));
                found.iter().for_each(|queue| participant.suggest(&queue.log, id));
            },
        );
        if old.open.as_ref().is_some_and(|open| !open.groups.is_empty()) {
            match groups.log() {
                Ok(log) => participants.push(Participant::of(&log, 0)),
                // Its reopen has any part of this transaction aborted.
                Err(_) if outcome == Aborted => {}
                Err(error) => return Err(error),
            }
        }
        if outcome == Committed {
            self.prepare(old, &mut participants)
                .map_err(|it| it.with_outcome(Outcome::NotWritten))?;
        }
        let slot = (outcome == Committed).then(|| table.take_slot());
        self.state.ending = Some((Decision { id, outcome, participants, slot }, new));
        self.finish_ending()
    }

    /// Writes its offsets, and returns once no crash and no election can lose any of its parts.
    fn prepare(&mut self, record: &ProducerRecord, participants: &mut [Participant]) -> Result<()> {
        let (id, env, finder) =
            (record.transaction(), &self.coordinator.env, self.coordinator.finder());
        let mut parts = self.write_offsets(record)?;
        for participant in participants {
            let offsets = participant.from..u64::MAX;
            let Found::Open(log) = participant.find(&finder) else { continue };
            let own = self
                .state
                .unacknowledged
                .iter()
                .filter(|(_, it)| it.log().queue_id == log.queue_id);
            parts.extend(own.map(|(_, part)| part.clone()));
            // This covers what an earlier run has written.
            let (token, version) = (log.fencing_token(), log.current());
            let spans = version.hidden.iter().flat_map(|it| it.undecided.within(offsets.clone()));
            let end = spans.filter(|span| span.of == id).last().map(|span| span.end);
            parts.extend(
                end.map(|end| Pending::new(log.clone(), end..end, token, Durability::Sync)),
            );
        }
        let deadline = env.deadline(env.tuning.replicated_commit_wait);
        while let Some(part) = first_uncommitted(&parts)? {
            let left = deadline.saturating_sub(env.clock.elapsed());
            part.committed().wait_timeout(left)?.ok_or_else(|| not_committed(part))?;
        }
        Ok(())
    }

    /// Those in a topic or a queue that has since been deleted are left out.
    fn write_offsets(&self, record: &ProducerRecord) -> Result<Vec<Pending>> {
        let (Coordinator { catalogs: [catalog, _], groups, .. }, mut parts) =
            (self.coordinator, Vec::new());
        for (group, pending) in record.open.iter().flat_map(|open| &open.groups) {
            let mut offsets = Vec::new();
            for ((topic, queue), PendingOffset { topic: id, offset, metadata }) in pending {
                let found = none_if_not_found(catalog.get(topic))?;
                if found.is_some_and(|topic| topic.id() == *id && topic.queue(*queue).is_ok()) {
                    offsets.push(GroupOffset::signed(topic, *queue, *offset).metadata(metadata));
                }
            }
            if !offsets.is_empty() {
                let (commit, tag) = (
                    BareCommit::new(catalog, group, &offsets)?,
                    TransactionTag { id: record.transaction(), kind: TagKind::ProducerPart },
                );
                parts.extend(groups.commit_bare_in(tag, group, &commit)?);
            }
        }
        Ok(parts)
    }

    /// Records the end that has begun, if any, and shows it.
    fn finish_ending(&mut self) -> Result<()> {
        let (Some((decision, mut new)), coordinator) = (self.state.ending.take(), self.coordinator)
        else {
            return Ok(());
        };
        new.time = coordinator.env.time.current();
        let queues = decision.participants.iter().map(|it| it.recorded).collect();
        let record = Some(CommitRecord { id: decision.id, queues });
        let commit = decision.slot.map(|slot| StateEdit::Commit { slot, record });
        let edits: Vec<_> = commit.into_iter().chain([self.edit(Some(new.clone()))]).collect();
        if let Err(error) = coordinator.table.write(&edits).and_then(|written| written.wait()) {
            self.state.ending = Some((decision, new));
            coordinator.schedule(coordinator.env.tuning.job_interval);
            return Err(error.with_outcome(Outcome::Unknown));
        }
        let logs: Vec<_> =
            decision.participants.iter().filter_map(Participant::log).cloned().collect();
        coordinator.settlement.publish(decision, &coordinator.finder());
        self.state.unacknowledged.clear();
        self.set(Some(new));
        // A broker's clients look at the ends next, which pass a marker once it is synced. A failure
        // is its queue's, and shows in that queue's health.
        _ = log::flush(&Vec::from_iter(logs.iter().filter(|log| !log.health.has_failed())));
        Ok(())
    }

    fn edit(&self, record: Option<ProducerRecord>) -> StateEdit {
        StateEdit::Producer { name: self.name.into(), record }
    }

    fn store(&mut self, record: ProducerRecord) -> Result<()> {
        let record = ProducerRecord { time: self.coordinator.env.time.current(), ..record };
        self.coordinator.table.write(&[self.edit(Some(record.clone()))])?.wait()?;
        self.set(Some(record));
        Ok(())
    }

    fn set(&mut self, record: Option<ProducerRecord>) {
        self.state.record = record.map(Arc::new);
        self.coordinator.producers.update(self.name, self.state.record.clone());
    }

    /// How long its transaction may stay open. In a restored backup it may lack parts, and must not.
    fn time_left(&self) -> Option<Duration> {
        let (record, env) = (self.state.record.as_ref()?, &self.coordinator.env);
        let open = record.open.as_ref()?;
        let left = record.timeout_ms.saturating_sub(env.now().age(open.began, Trust::Visible));
        Some(Duration::from_millis(if self.is_restored(record) { 0 } else { left }))
    }

    /// Comes before each of its requests. A restored producer with no open transaction is fenced
    /// too: it may have begun one after the backup, and a write could go on with that.
    fn apply_due(&mut self) -> Result<()> {
        self.end_if_due()?;
        let restored = self.state.record.clone().filter(|it| self.is_restored(it));
        restored.map_or(Ok(()), |old| self.store(self.after_end(&old, Aborted)))
    }

    /// Finishes an end that has failed before, and aborts a transaction whose time is up.
    fn end_if_due(&mut self) -> Result<()> {
        self.finish_ending()?;
        let Some(old) =
            self.state.record.clone().filter(|_| self.time_left() == Some(Duration::ZERO))
        else {
            return Ok(());
        };
        tracing::warn!(producer = self.name, "aborted a transaction that was open for too long");
        self.end_open(&old, Aborted, self.after_end(&old, Aborted))
    }

    /// Does what is due, and says how long until more is. With no transaction open, it is
    /// forgotten once it has been idle for `expiration`.
    pub(super) fn maintain(&mut self, expiration: Duration) -> Result<Duration> {
        self.end_if_due()?;
        let Some(record) = &self.state.record else { return Ok(NEVER) };
        let idle_left = || self.coordinator.env.now().time_until_aged(record.time, expiration);
        let left = self.time_left().unwrap_or_else(idle_left);
        if left.is_zero() && record.open.is_none() {
            // If this is lost, the producer only expires again.
            _ = self.coordinator.table.write(&[self.edit(None)])?.begin_sync();
            self.set(None);
            return Ok(NEVER);
        }
        Ok(left)
    }
}
