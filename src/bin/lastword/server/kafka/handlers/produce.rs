//! Produce. Each partition's batch becomes one append.

use std::sync::Arc;

use bytes::Bytes;
use lastword::{NewMessage, ProducerSequence};

use super::{Reply, RequestContext};
use crate::model::Operation;
use crate::server::kafka::errors::Disconnect;
use crate::server::kafka::protocol::records::{Batch, BatchHeader, BatchProducer};
use crate::server::kafka::protocol::{compression::DecodeBudget, *};
use crate::server::memory::Reservation;
use crate::server::service::{self, PendingAppend, QueueHandle, Sender};

/// The first version of Produce that has the code `KAFKA_STORAGE_ERROR`.
const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const MIN_DECODE_BYTES: usize = 1 << 10;
/// The factor by which the memory for decoding grows, after a batch has not fitted.
const DECODE_GROWTH: usize = 4;

/// A request whose batches are being appended, one at a time.
struct Appender {
    cx: RequestContext,
    request: ProduceRequest,
    /// One for each batch that has been tried so far, in the order of the request.
    appends: Vec<Append>,
    budget: DecodeBudget,
}

struct Append {
    queue: Option<QueueHandle>,
    outcome: ApiResult<PendingAppend>,
}

/// Appends the batches, and returns a reply that waits until they are committed.
pub async fn produce(cx: RequestContext, request: ProduceRequest) -> Reply {
    let budget = DecodeBudget::new(cx.broker.config.max_decompressed_bytes);
    let appender = Appender { cx, request, appends: Vec::new(), budget };
    let Appender { cx, request, appends, .. } = appender.append_all().await;
    // This drops the batches, so that the request's frame is not held during the sync.
    let mut topics = map_partitions(request.topics, |_, ProducePartition { index, .. }| {
        ProduceResult { index, ..Default::default() }
    });
    Box::pin(async move {
        let (mut appends, mut failed) = (appends.into_iter(), false);
        for ByTopic { name, partitions } in &mut topics {
            for (result, append) in partitions.iter_mut().zip(&mut appends) {
                acknowledge(&cx, name, append, result).await;
                failed |= result.error_code != Code::NONE;
            }
        }
        match request.acks {
            0 if failed => Err(Disconnect::FailedWithoutAcks),
            0 => Ok(Bytes::new()),
            _ => cx.respond(&ProduceResponse { topics, ..Default::default() }),
        }
    })
}

impl Appender {
    /// Only decoding a batch shows how much memory that takes. If a batch needs more than the
    /// estimate, this releases what it has reserved before it waits for more.
    async fn append_all(mut self) -> Self {
        let broker = Arc::clone(&self.cx.broker);
        let headers = self.remaining().filter_map(BatchHeader::parse);
        let mut limit = headers.map(|it| it.estimated_cost()).fold(MIN_DECODE_BYTES, usize::max);
        while let Some(largest) = self.remaining().map(<[u8]>::len).max() {
            limit = limit.min(self.budget.left());
            // The store encodes its own copy of the messages, whether or not they were compressed.
            let needed = limit.saturating_mul(2).saturating_add(largest);
            let memory = broker.memory.working.reserve(needed).await;
            self = broker.blocking(move |_| self.advance(limit, memory)).await;
            limit = limit.saturating_mul(DECODE_GROWTH);
        }
        self
    }

    fn remaining(&self) -> impl Iterator<Item = &[u8]> {
        batches(&self.request).skip(self.appends.len()).map(|(_, _, batch)| batch)
    }

    /// Appends batches until one needs more than `limit` bytes to be decoded.
    fn advance(mut self, limit: usize, _memory: Reservation) -> Self {
        for (topic, partition, batch) in batches(&self.request).skip(self.appends.len()) {
            let producer = BatchHeader::parse(batch).and_then(|header| header.producer().ok()?);
            let queue = self.cx.broker.queue(Operation::Write, topic, partition);
            let mut retries = self.cx.session.retries.lock();
            let attempt = |budget: &mut DecodeBudget| {
                check_request(&self.request)?;
                let queue = queue.as_ref().map_err(ApiError::clone)?;
                producer.map_or(Ok(()), |it| retries.check(topic, partition, it))?;
                append(queue, batch, self.request.transactional_id.as_deref(), budget)
            };
            let Some(outcome) = self.budget.with_limit(limit, attempt) else { break };
            if let Some(producer) = producer {
                let code = Code::of(outcome.as_ref().map_err(|error| error.code));
                retries.record(topic, partition, producer, code);
            }
            self.appends.push(Append { queue: queue.ok(), outcome });
        }
        self
    }
}

/// The topic, partition and bytes of each batch.
fn batches(request: &ProduceRequest) -> impl Iterator<Item = (&str, i32, &[u8])> {
    request.topics.iter().flat_map(|ByTopic { name, partitions }| {
        partitions.iter().map(|it| (name.as_str(), it.index, it.records.as_deref().unwrap_or(&[])))
    })
}

/// An error of the whole request is reported for each of its batches.
fn check_request(request: &ProduceRequest) -> ApiResult {
    match request.acks {
        -1..=1 => Ok(()),
        _ => Err(Code::INVALID_REQUIRED_ACKS.error("acks must be all, 0 or 1")),
    }
}

fn append(
    queue: &QueueHandle,
    bytes: &[u8],
    transactional_id: Option<&str>,
    budget: &mut DecodeBudget,
) -> ApiResult<PendingAppend> {
    if queue.topic_was_split_or_merged() {
        return Err(Code::INVALID_RECORD.error(
            "the topic was split or merged, so no Kafka partitioner can tell which queue owns a \
             key; it can be read here, and written with the library or \"lastword produce\"",
        ));
    }
    let batch = Batch::decode(bytes, budget)?;
    let sender = sender(&batch, transactional_id)?;
    let records = batch.records(budget)?;
    if records.is_empty() {
        return Err(Code::INVALID_RECORD.error("the batch is empty"));
    }
    let headers = records.iter().flat_map(|record| &record.headers);
    let headers: Vec<_> = headers.map(|&(name, value)| lastword::Header { name, value }).collect();
    let mut rest = &headers[..];
    let messages = records.iter().map(|record| {
        let own = rest.split_off(..record.headers.len()).unwrap_or_default();
        (NewMessage::from_parts(record.key, record.value).headers(own), record.timestamp)
    });
    Ok(queue.append(messages, sender)?)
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

/// Waits until an append is committed, and fills in its `result`.
async fn acknowledge(cx: &RequestContext, topic: &str, append: Append, result: &mut ProduceResult) {
    let committed = async {
        let pending = append.outcome?;
        pending.committed.await.map_err(service::Error::Store)?;
        cx.broker.metrics.produced_messages.inc_by(pending.count as u64);
        result.base_offset = pending.first_offset as i64;
        result.log_append_time_ms = pending.append_time.unwrap_or(-1);
        ApiResult::Ok(())
    };
    if let Err(error) = committed.await {
        cx.broker.metrics.refused_batches.inc();
        result.error_code = error.code.for_version(cx.header.version, FIRST_WITH_STORAGE_ERROR);
        result.error_message = Some(error.logged("produce to", topic).message);
    }
    let offsets = append.queue.and_then(|queue| queue.offsets().ok());
    result.log_start_offset = offsets.map_or(-1, |offsets| offsets.start as i64);
}
