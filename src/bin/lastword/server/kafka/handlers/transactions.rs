//! The requests that start a producer, and that begin, extend and end its transactions.
//!
//! Each is answered once its change is on disk, and waits for any other of the same producer.

use std::time::Duration;

use lastword::{ProducerEpoch, TransactionOutcome};

use super::Broker;
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{self, ProducerHandle};

/// The first version of InitProducerId that has the code `PRODUCER_FENCED`.
const FIRST_INIT_WITH_FENCED: i16 = 4;
/// The same for AddPartitionsToTxn, AddOffsetsToTxn and EndTxn.
const FIRST_WITH_FENCED: i16 = 2;
/// The first version of EndTxn that also ends the producer's epoch (KIP-890).
const FIRST_TO_END_EPOCH: i16 = 5;

pub fn init_producer_id(
    broker: &Broker,
    request: InitProducerIdRequest,
    version: i16,
) -> InitProducerIdResponse {
    match init(broker, request) {
        Ok(ProducerEpoch { id, epoch }) => InitProducerIdResponse {
            producer_id: id as i64,
            producer_epoch: epoch as i16,
            ..Default::default()
        },
        Err(code) => InitProducerIdResponse {
            error_code: code.fenced_since(version, FIRST_INIT_WITH_FENCED),
            ..Default::default()
        },
    }
}

fn init(broker: &Broker, request: InitProducerIdRequest) -> Result<ProducerEpoch, Code> {
    let last = match (request.producer_id, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => return Err(Code::INVALID_REQUEST),
        (id, epoch) => Some(producer_epoch(id, epoch)),
    };
    let Some(name) = request.transactional_id else {
        return Ok(broker.service.transactions.init_idempotent()?);
    };
    let timeout = Duration::from_millis(request.transaction_timeout_ms.max(0) as u64);
    logged(&name, broker.service.transactions.init(&name, timeout, last))
}

pub fn add_partitions(
    broker: &Broker,
    request: AddPartitionsToTxnRequest,
    version: i16,
) -> AddPartitionsToTxnResponse {
    let AddPartitionsToTxnRequest { transactional_id: name, producer_id, producer_epoch, topics } =
        request;
    // The transactional id is checked before anything tells whether a topic exists.
    let producer = logged(&name, producer(broker, &name, producer_id, producer_epoch));
    let mut queues = Vec::new();
    let found = map_partitions(topics, |topic, index| {
        let find = |_| broker.queue(Operation::Write, topic, index).map_err(|error| error.code);
        (index, producer.as_ref().map_err(|code| *code).and_then(find).map(|it| queues.push(it)))
    });
    let has_all = found.iter().flat_map(|topic| &topic.partitions).all(|(_, it)| it.is_ok());
    let added = match producer {
        Ok(producer) if has_all => logged(&name, producer.add_queues(&queues)),
        _ => Err(Code::OPERATION_NOT_ATTEMPTED),
    };
    let topics = map_partitions(found, |_, (partition_index, found)| AddedPartition {
        partition_index,
        partition_error_code: Code::of(found.and(added)).fenced_since(version, FIRST_WITH_FENCED),
    });
    AddPartitionsToTxnResponse { topics, ..Default::default() }
}

pub fn add_offsets(
    broker: &Broker,
    request: AddOffsetsToTxnRequest,
    version: i16,
) -> AddOffsetsToTxnResponse {
    let name = &request.transactional_id;
    let producer = producer(broker, name, request.producer_id, request.producer_epoch);
    let code = Code::of(logged(name, producer.and_then(|it| it.add_group(&request.group_id))));
    let error_code = code.fenced_since(version, FIRST_WITH_FENCED);
    AddOffsetsToTxnResponse { error_code, ..Default::default() }
}

pub fn end(broker: &Broker, request: EndTxnRequest, version: i16) -> EndTxnResponse {
    let name = &request.transactional_id;
    let producer = producer(broker, name, request.producer_id, request.producer_epoch);
    let outcome =
        if request.committed { TransactionOutcome::Committed } else { TransactionOutcome::Aborted };
    let end = |it: ProducerHandle| match version {
        FIRST_TO_END_EPOCH.. => it.end_epoch(outcome).map(Some),
        _ => it.end(outcome).map(|()| None),
    };
    match logged(name, producer.and_then(end)) {
        Ok(Some(ProducerEpoch { id, epoch })) => EndTxnResponse {
            producer_id: id as i64,
            producer_epoch: epoch as i16,
            ..Default::default()
        },
        ended => EndTxnResponse {
            error_code: Code::of(ended).fenced_since(version, FIRST_WITH_FENCED),
            ..Default::default()
        },
    }
}

pub fn producer(
    broker: &Broker,
    name: &str,
    id: i64,
    epoch: i16,
) -> service::Result<ProducerHandle> {
    broker.service.transactions.producer(name, producer_epoch(id, epoch))
}

/// A negative number becomes one that is never given out.
fn producer_epoch(id: i64, epoch: i16) -> ProducerEpoch {
    ProducerEpoch { id: id.cast_unsigned(), epoch: epoch.cast_unsigned() }
}

/// Logs the reason for an error, since none of these responses has a field for it.
pub fn logged<T>(name: &str, result: service::Result<T>) -> Result<T, Code> {
    result.map_err(|error| ApiError::from(error).logged("serve the transactional id", name).code)
}
