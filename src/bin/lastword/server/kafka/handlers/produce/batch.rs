//! Decodes one partition's batch, and appends it.

use lastword::{NewMessage, ProducerEpoch, ProducerSequence};

use super::{
    implicit_add::{FIRST_WITH_IMPLICIT_ADD, check_is_first},
    record_errors::RecordErrors,
};
use crate::server::kafka::protocol::records::{Batch, BatchProducer};
use crate::server::kafka::protocol::{ApiError, ApiResult, Code, compression::DecodeBudget};
use crate::server::service::{Error, LedQueue, PendingAppend, Sender};

/// The first version of Produce that has the code `TRANSACTION_ABORTABLE`.
const FIRST_WITH_ABORTABLE: i16 = 11;
/// The codes for which a single message may be to blame.
const OF_MESSAGES: [Code; 3] =
    [Code::INVALID_RECORD, Code::INVALID_TIMESTAMP, Code::MESSAGE_TOO_LARGE];

/// What the batches of one request share.
pub struct BatchAppender<'a> {
    pub version: i16,
    pub transactional_id: Option<&'a str>,
    pub record_errors: &'a mut RecordErrors,
    /// Adds the request's queues to a producer's transaction.
    pub add_queues: &'a dyn Fn(&str, ProducerEpoch) -> ApiResult,
}

impl BatchAppender<'_> {
    pub fn append(
        &mut self,
        queue: &LedQueue,
        bytes: &[u8],
        budget: &mut DecodeBudget,
    ) -> ApiResult<PendingAppend> {
        if queue.topic_was_split_or_merged() {
            return Err(Code::INVALID_RECORD.error(
                "the topic was split or merged, so no Kafka partitioner can tell which queue owns \
                 a key; it can be read here, and written with the library or \"lastword produce\"",
            ));
        }
        let batch = Batch::decode(bytes, budget)?;
        let sender = sender(&batch, self.transactional_id)?;
        let records = batch.records(budget)?;
        if records.is_empty() {
            return Err(Code::INVALID_RECORD.error("the batch is empty"));
        }
        let headers = records.iter().flat_map(|record| &record.headers);
        let headers =
            Vec::from_iter(headers.map(|&(name, value)| lastword::Header { name, value }));
        let messages = || {
            let mut rest = &headers[..];
            records.iter().map(move |record| {
                let own = rest.split_off(..record.headers.len()).unwrap_or_default();
                (NewMessage::from_parts(record.key, record.value).headers(own), record.timestamp)
            })
        };
        let appended = match (queue.append(messages(), sender), sender) {
            (Err(Error::NotInTransaction), Sender::Transactional(name, batch))
                if self.version >= FIRST_WITH_IMPLICIT_ADD =>
            {
                check_is_first(batch.sequence)?;
                (self.add_queues)(name, ProducerEpoch { id: batch.id, epoch: batch.epoch })?;
                queue.append(messages(), sender)
            }
            (appended, _) => appended,
        };
        let appended = appended.map_err(|error| self.explain(error));
        if appended.as_ref().is_err_and(|error| OF_MESSAGES.contains(&error.code)) {
            self.record_errors.list(queue.refusals(messages()));
        }
        appended
    }

    fn explain(&self, error: Error) -> ApiError {
        match error {
            Error::NotInTransaction if self.version >= FIRST_WITH_ABORTABLE => {
                Code::TRANSACTION_ABORTABLE.error(error)
            }
            error => error.into(),
        }
    }
}

fn sender<'a>(batch: &Batch<'_>, transactional_id: Option<&'a str>) -> ApiResult<Sender<'a>> {
    let sequence = |BatchProducer { id, epoch, sequence }| ProducerSequence { id, epoch, sequence };
    match (batch.is_transactional, transactional_id, batch.producer.map(sequence)) {
        (false, None, sequence) => Ok(sequence.map_or(Sender::Plain, Sender::Idempotent)),
        (true, Some(name), Some(sequence)) => Ok(Sender::Transactional(name, sequence)),
        (true, _, None) => Err(Code::INVALID_RECORD.error("a transaction needs a producer id")),
        (true, None, _) => Err(Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED
            .error("a transactional batch needs a request with a transactional id")),
        (false, Some(_), _) => Err(Code::INVALID_TXN_STATE
            .error("a request with a transactional id takes only transactional batches")),
    }
}
