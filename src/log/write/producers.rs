//! Idempotent producers: telling a retry from a new batch, and keeping their batches in order.

use std::collections::BTreeMap;

use super::AppendResult;
use crate::config::millis;
use crate::error::{Error, ErrorDetail, ErrorKind, Result};
use crate::format::append_history::AppendHistory;
use crate::format::batch::ProducerSequence;
use crate::format::producer_state::SequenceCheck;
use crate::log::Log;
use crate::sync::Mutex;
use crate::time::Trust;

/// For each producer, its earliest batch that failed and will be sent again. An unknown producer
/// may begin at any sequence, so the batches behind that one would otherwise overtake it.
#[derive(Default)]
pub(in crate::log) struct FailedBatches(Mutex<BTreeMap<u64, ProducerSequence>>);

/// Has `append` write a producer's `count` messages, unless they would overtake a failed batch.
pub(crate) fn append_in_order(
    log: &Log,
    batch: ProducerSequence,
    count: u32,
    append: impl FnOnce() -> Result<AppendResult>,
) -> Result<AppendResult> {
    use ErrorKind::{DiskFull, Fenced, Io, QueueFailed};

    let precedes = |it: &ProducerSequence| it.epoch == batch.epoch && it.sequence < batch.sequence;
    let earlier = log.failed_batches.0.lock().get(&batch.id).copied().filter(precedes);
    if let Some(expected) = earlier.filter(|_| check(log, batch, count) == SequenceCheck::Unknown) {
        return Err(out_of_sequence(log, batch, expected.sequence));
    }
    let result = append();
    let mut failed = log.failed_batches.0.lock();
    match result.as_ref().map_err(Error::kind) {
        Ok(_) => _ = failed.remove(&batch.id),
        Err(DiskFull | Fenced | Io | QueueFailed) => {
            let earliest = failed.get(&batch.id).copied().filter(precedes).unwrap_or(batch);
            failed.insert(batch.id, earliest);
            while failed.len() > log.config().producer_id_max as usize {
                failed.pop_first();
            }
        }
        Err(_) => {}
    }
    result
}

/// What a producer's batch of `count` messages would be to this log.
pub(crate) fn check(log: &Log, batch: ProducerSequence, count: u32) -> SequenceCheck {
    let idle_before = idle_before(log);
    log.lock_appender().history().check_sequence(batch, count, idle_before)
}

/// The first offset of this very batch, if the producer has sent it before.
pub(super) fn find_retry(
    log: &Log,
    history: &AppendHistory,
    batch: ProducerSequence,
    count: u32,
) -> Result<Option<u64>> {
    match history.check_sequence(batch, count, idle_before(log)) {
        SequenceCheck::Unknown | SequenceCheck::Next => Ok(None),
        SequenceCheck::Retry { base, .. } => Ok(Some(base)),
        SequenceCheck::OldEpoch(current) => Err(old_epoch(log, batch, current)),
        SequenceCheck::OutOfSequence(expected) => Err(out_of_sequence(log, batch, expected)),
    }
}

/// A producer whose last append time is below this has been idle for too long.
pub(in crate::log) fn idle_before(log: &Log) -> u64 {
    let too_long = millis(log.config().producer_id_expiration).saturating_add(1);
    log.env().now().aged_before(too_long, Trust::Confirmed)
}

/// Forgets the producers that are idle, or too many.
pub(in crate::log) fn prune(log: &Log, history: &mut AppendHistory, idle_before: u64) {
    history.prune_producers(idle_before, log.config().producer_id_max);
}

pub(crate) fn old_epoch(log: &Log, batch: ProducerSequence, current: u16) -> Error {
    let ProducerSequence { id, epoch, .. } = batch;
    let text = format_args!("producer {id} sent epoch {epoch}, but has reached {current}");
    log.dir.error(ErrorKind::Fenced, text)
}

pub(crate) fn out_of_sequence(log: &Log, batch: ProducerSequence, expected: u32) -> Error {
    let ProducerSequence { id, sequence, .. } = batch;
    let text = format_args!("producer {id} sent sequence {sequence}, but {expected} is due");
    log.dir.error(ErrorKind::OutOfSequence, text).with_detail(ErrorDetail::Sequence(expected))
}
