//! The coordinator's durable state: an internal compacted topic, like Kafka's `__transaction_state`.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::envelope::FormatVersion;
use crate::format::manifest::DataLoss;
use crate::format::transaction_record::StateEdit;
use crate::fs::Purpose;
use crate::log::{AppendOptions, Pending};
use crate::message::NewMessage;
use crate::queue::QueueInner;
use crate::sync::{Mutex, rank};
use crate::topic::catalog::none_if_not_found;
use crate::topic::{AppendMode, Catalog, SnapshotInner, TableScanner, TopicInner};

pub(crate) const TOPIC: &str = "transactions";

type StateQueue = (Arc<TopicInner>, Arc<QueueInner>);

pub(super) struct StateTable {
    internal: Arc<Catalog>,
    version: FormatVersion,
    /// `None` until the first record is written.
    queue: Mutex<Option<StateQueue>, rank::TransactionTable>,
    slots: Mutex<Slots>,
}

/// The keys of commit records. Reusing them spares each record a tombstone.
#[derive(Default)]
struct Slots {
    free: Vec<u32>,
    count: u32,
}

impl StateTable {
    pub(super) fn new(internal: &Arc<Catalog>, version: FormatVersion) -> Self {
        let (queue, slots) = Default::default();
        Self { internal: internal.clone(), version, queue, slots }
    }

    pub(super) fn exists(&self) -> bool {
        none_if_not_found(self.internal.find(TOPIC)).map_or(true, |topic| topic.is_some())
    }

    /// All of its records. The slots that they have are taken.
    pub(super) fn load(&self) -> Result<Vec<StateEdit>> {
        let Some(topic) = none_if_not_found(rank::restart(|| self.internal.get(TOPIC)))? else {
            return Ok(Vec::new());
        };
        *self.queue.lock() = Some((topic.clone(), topic.queue(0)?));
        if !topic.dir.env.read_only {
            self.open()?;
        }
        let mut edits = Vec::new();
        for record in TableScanner::new(SnapshotInner::take(&topic)?) {
            let record = record?;
            let edit =
                StateEdit::decode(record.key().unwrap_or(&[]), record.value().unwrap_or(&[]));
            edits
                .push(edit.map_err(|it| it.to_record_error("the transactions'", record.offset()))?);
        }
        let slot = |edit: &StateEdit| match edit {
            StateEdit::Commit { slot, .. } => Some(slot.saturating_add(1)),
            StateEdit::Producer { .. } => None,
        };
        self.slots.lock().count = edits.iter().filter_map(slot).max().unwrap_or(0);
        Ok(edits)
    }

    /// Makes its queue ready for a write. No user can reach that to reopen it, so that is done here.
    pub(super) fn open(&self) -> Result<StateQueue> {
        let mut known = self.queue.lock();
        let (topic, queue) = known.clone().map_or_else(|| self.create(), Ok)?;
        known.get_or_insert_with(|| (topic.clone(), queue.clone()));
        if queue.log.health.has_failed() {
            queue.reopen()?;
        }
        Ok((topic, queue))
    }

    pub(super) fn reopen_if_failed(&self) -> Result<()> {
        let exists = self.queue.lock().is_some();
        if exists { self.open().map(drop) } else { Ok(()) }
    }

    fn create(&self) -> Result<StateQueue> {
        if self.version < FormatVersion::V2 {
            let text = "the disk was too full to upgrade the store for transactions; make room, \
                        and open it again";
            return Err(Error::new(ErrorKind::DiskFull, text));
        }
        let topic = self.internal.create_internal(TOPIC)?;
        topic.queue(0).map(|queue| (topic, queue))
    }

    /// Appends edits as one atomic batch. The caller has it synced.
    pub(super) fn write(&self, edits: &[StateEdit]) -> Result<Pending> {
        let (topic, queue) = self.open().map_err(|it| it.with_outcome(Outcome::NotWritten))?;
        let encoded: Vec<_> = edits.iter().map(StateEdit::encode).collect();
        let messages =
            encoded.iter().map(|(key, it)| NewMessage::from_parts(Some(key), it.as_deref()));
        let options = AppendOptions { purpose: Some(Purpose::Records), ..AppendOptions::default() };
        topic.submit(Some(&queue.log), &Vec::from_iter(messages), &options, AppendMode::Pipelined)
    }

    /// The offset of its next record.
    pub(super) fn end(&self) -> u64 {
        self.queue.lock().as_ref().map_or(0, |(_, queue)| queue.log.ends.written())
    }

    /// It differs in a backup, and after a repair.
    pub(super) fn loss_epoch(&self) -> u64 {
        let losses =
            |(_, queue): &StateQueue| DataLoss::current_epoch(&queue.log.current().manifest.losses);
        self.queue.lock().as_ref().map_or(0, losses)
    }

    pub(super) fn take_slot(&self) -> u32 {
        let mut slots = self.slots.lock();
        slots.free.pop().unwrap_or_else(|| {
            slots.count += 1;
            slots.count - 1
        })
    }

    pub(super) fn free_slot(&self, slot: u32) {
        self.slots.lock().free.push(slot);
    }
}
