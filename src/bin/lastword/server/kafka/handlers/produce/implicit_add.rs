//! From version 12 on, a transactional batch adds its own partition to its transaction (KIP-890).

use lastword::ProducerEpoch;

use super::SentBatch;
use crate::server::kafka::Broker;
use crate::server::kafka::protocol::{ApiError, ApiResult, Code};
use crate::server::service::Error;

pub const FIRST_WITH_IMPLICIT_ADD: i16 = 12;

/// Such a client starts its sequences anew with each transaction. Any later batch follows one that
/// the queue does not have, and its transaction must not commit without that.
pub fn check_is_first(sequence: u32) -> ApiResult {
    let text = "only a partition's first batch, with sequence 0, adds it to a transaction";
    (sequence == 0).then_some(()).ok_or_else(|| Code::OUT_OF_ORDER_SEQUENCE_NUMBER.error(text))
}

/// Adds the queues of all of the producer's first `batches` at once, so that they share one sync.
pub fn add_queues<'a>(
    broker: &Broker,
    name: &str,
    producer: ProducerEpoch,
    batches: impl Iterator<Item = SentBatch<'a>>,
) -> ApiResult {
    let is_own = |batch: &SentBatch<'_>| {
        let first = (producer.id, producer.epoch, 0);
        batch.producer().is_some_and(|it| (it.id, it.epoch, it.sequence) == first)
    };
    // A batch whose queue cannot be opened gets that error in its own turn.
    let queues = Vec::from_iter(batches.filter(is_own).filter_map(|it| it.queue(broker).ok()));
    broker
        .service
        .transactions
        .producer(name, producer)?
        .add_queues_implicitly(&queues)
        .map_err(explain)
}

fn explain(error: Error) -> ApiError {
    if matches!(error, Error::NotInTransaction) {
        return Code::TRANSACTION_ABORTABLE.error(
            "the write may belong to a transaction that has ended: after an EndTxn older than \
             version 5, a producer must add each partition with AddPartitionsToTxn",
        );
    }
    match ApiError::from(error) {
        // In the response to a produce, clients retry the second code and not the first.
        ApiError { code: Code::COORDINATOR_NOT_AVAILABLE, message } => {
            Code::KAFKA_STORAGE_ERROR.error(message)
        }
        // Its last transaction lacks a marker, which waits for a majority of a queue's replicas.
        ApiError { code: Code::CONCURRENT_TRANSACTIONS, message } => {
            Code::NOT_ENOUGH_REPLICAS.error(message)
        }
        error => error,
    }
}
