//! Telling an idempotent producer's retry from a new batch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::append::{Writer, Written};
use super::{Log, Pending, ReadOptions};
use crate::config::{Durability, millis};
use crate::error::{Error, ErrorDetail, ErrorKind, Result};
use crate::format::batch::ProducerSequence;
use crate::format::producer_state::SequenceCheck;
use crate::message::NewMessage;
use crate::time::Trust;

/// How a batch compares with the stored one that has its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Likeness {
    /// Each message that is left has the same key and value.
    Same,
    Different,
    /// Compaction or a trim has left no message to compare.
    Gone,
}

/// For each producer, its earliest batch that failed and will be sent again. An unknown producer
/// may begin at any sequence, so the batches behind that one would otherwise overtake it.
#[derive(Default)]
pub(super) struct FailedBatches(BTreeMap<u64, ProducerSequence>);

impl FailedBatches {
    /// The sequence of the batch that this one must wait for.
    fn ahead_of(&self, batch: ProducerSequence) -> Option<u32> {
        let failed = self.0.get(&batch.id)?;
        (failed.epoch == batch.epoch && failed.sequence < batch.sequence).then_some(failed.sequence)
    }

    fn note(&mut self, batch: ProducerSequence, most: u32) {
        if self.ahead_of(batch).is_none() {
            self.0.insert(batch.id, batch);
        }
        while self.0.len() > most as usize {
            self.0.pop_first();
        }
    }
}

impl Log {
    /// Has `write` append a producer's batch of `count` messages, unless that would overtake one
    /// that failed.
    pub(crate) fn write_in_order(
        &self,
        producer: ProducerSequence,
        count: u32,
        write: impl FnOnce() -> Result<Written>,
    ) -> Result<Written> {
        use ErrorKind::{DiskFull, Fenced, Io, QueueFailed};

        let ahead = self.failed_batches.lock().ahead_of(producer);
        if let Some(due) = ahead.filter(|_| self.judge(producer, count) == SequenceCheck::Unknown) {
            return Err(self.out_of_sequence(producer, due));
        }
        let written = write();
        match written.as_ref().map_err(Error::kind) {
            Ok(_) => _ = self.failed_batches.lock().0.remove(&producer.id),
            Err(DiskFull | Fenced | Io | QueueFailed) => {
                self.failed_batches.lock().note(producer, self.config().producer_id_max);
            }
            Err(_) => {}
        }
        written
    }

    /// What a producer's batch of `count` messages would be to this queue.
    pub(crate) fn judge(&self, producer: ProducerSequence, count: u32) -> SequenceCheck {
        let horizon = self.producer_horizon();
        self.writer.lock().ledger.producers.check_sequence(producer, count, horizon)
    }

    /// A producer whose last append time is below this has been idle for too long.
    pub(super) fn producer_horizon(&self) -> u64 {
        let too_long = millis(self.config().producer_id_expiration).saturating_add(1);
        self.env().now().aged_before(too_long, Trust::Confirmed)
    }

    /// The first offset of this very batch, if the producer has sent it before.
    pub(super) fn earlier_attempt(
        &self,
        writer: &Writer,
        producer: ProducerSequence,
        count: u32,
    ) -> Result<Option<u64>> {
        match writer.ledger.producers.check_sequence(producer, count, self.producer_horizon()) {
            SequenceCheck::Unknown | SequenceCheck::Next => Ok(None),
            SequenceCheck::Retry { base, .. } => Ok(Some(base)),
            SequenceCheck::OldEpoch(current) => Err(self.old_epoch(producer, current)),
            SequenceCheck::OutOfSequence(due) => Err(self.out_of_sequence(producer, due)),
        }
    }

    pub(crate) fn old_epoch(&self, producer: ProducerSequence, current: u16) -> Error {
        let ProducerSequence { id, epoch, .. } = producer;
        let text = format_args!("producer {id} sent epoch {epoch}, but has reached {current}");
        self.dir.error(ErrorKind::Fenced, text)
    }

    pub(crate) fn out_of_sequence(&self, producer: ProducerSequence, due: u32) -> Error {
        let ProducerSequence { id, sequence, .. } = producer;
        let text = format_args!("producer {id} sent sequence {sequence}, but {due} is due");
        self.dir.error(ErrorKind::OutOfSequence, text).with_detail(ErrorDetail::Sequence(due))
    }

    /// Compares `messages` with what is stored from offset `base` on.
    pub(crate) fn likeness(&self, base: u64, messages: &[NewMessage<'_>]) -> Result<Likeness> {
        let (mut next, end, mut likeness) = (base, base + messages.len() as u64, Likeness::Gone);
        while next < end {
            let options = ReadOptions::default().max_messages((end - next) as usize);
            let read =
                self.with_view(Self::written_view, |view| self.read_in(view, next, &options))?;
            for stored in read.iter().take_while(|stored| stored.offset() < end) {
                let sent = messages[(stored.offset() - base) as usize].fields(0);
                if (sent.key, sent.value) != (stored.key(), stored.value()) {
                    return Ok(Likeness::Different);
                }
                likeness = Likeness::Same;
            }
            next = if read.is_caught_up() { end } else { read.next_offset() };
        }
        Ok(likeness)
    }

    /// What to wait on for a batch that was stored at `offsets` before the queue was sealed.
    pub(crate) fn stored_before(self: &Arc<Self>, offsets: Range<u64>) -> Pending {
        Pending::new(self.clone(), offsets, self.writer.lock().term(), Durability::Sync)
    }
}
