//! Produce and InitProducerId. Each partition's batch becomes one append.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use lastword::{NewMessage, ProducerSequence};

use super::{Broker, Reply, RequestContext, retries::Retries};
use crate::server::kafka::errors::Disconnect;
use crate::server::kafka::protocol::records::{Batch, BatchHeader, BatchProducer};
use crate::server::kafka::protocol::{compression::DecodeBudget, *};
use crate::server::service::{self, PendingAppend, QueueHandle, TimedMessage};

const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const MIN_DECODE_BYTES: usize = 1 << 10;
/// The factor by which the memory for decoding grows, after a batch has not fitted.
const DECODE_GROWTH: usize = 4;

/// A request whose batches are being appended, one at a time.
struct Appender {
    /// An error of the whole request, which every batch gets.
    error: Option<ApiError>,
    /// The batches to append, each with the index of its topic in `appends`.
    remaining: VecDeque<(usize, ProducePartition)>,
    appends: Vec<ByTopic<PartitionAppend>>,
    budget: DecodeBudget,
    retries: Retries,
}

struct PartitionAppend {
    partition: i32,
    queue: Option<QueueHandle>,
    outcome: ApiResult<PendingAppend>,
}

/// Appends the batches, and returns a reply that waits until they are committed.
pub async fn produce(cx: RequestContext, request: ProduceRequest, retries: &mut Retries) -> Reply {
    let wants_response = request.acks != 0;
    let appends = append_all(&cx.broker, request, retries).await;
    Box::pin(async move {
        let mut topics = Vec::new();
        for ByTopic { name, partitions: appends } in appends {
            let mut partitions = Vec::new();
            for append in appends {
                partitions.push(acknowledge(&cx, &name, append).await);
            }
            topics.push(ByTopic { name, partitions });
        }
        if wants_response {
            return Ok(cx.respond(&ProduceResponse { topics, ..Default::default() }));
        }
        let failed =
            topics.iter().flat_map(|it| &it.partitions).any(|it| it.error_code != Code::NONE);
        if failed { Err(Disconnect::FailedWithoutAcks) } else { Ok(Bytes::new()) }
    })
}

/// Only decoding a batch shows how much memory that takes. If a batch needs more than the
/// estimate, this releases what it has reserved before it waits for more.
async fn append_all(
    broker: &Arc<Broker>,
    request: ProduceRequest,
    retries: &mut Retries,
) -> Vec<ByTopic<PartitionAppend>> {
    let budget = DecodeBudget::new(broker.config.max_decompressed_bytes);
    let mut appender = Appender::new(request, budget, std::mem::take(retries));
    let estimates = appender.batches().filter_map(BatchHeader::parse).map(|it| it.estimated_cost());
    let mut decode_bytes = estimates.fold(MIN_DECODE_BYTES, usize::max);
    while let Some(largest) = appender.batches().map(<[u8]>::len).max() {
        decode_bytes = decode_bytes.min(appender.budget.left());
        // The store encodes its own copy of the messages, whether or not they were compressed.
        let needed = decode_bytes.saturating_mul(2).saturating_add(largest);
        let memory = broker.memory.working.reserve(needed).await;
        let advance = move |broker: &Broker| {
            let _until_appended = memory;
            appender.advance(broker, decode_bytes)
        };
        appender = broker.blocking(advance).await;
        decode_bytes = decode_bytes.saturating_mul(DECODE_GROWTH);
    }
    *retries = appender.retries;
    appender.appends
}

impl Appender {
    fn new(request: ProduceRequest, budget: DecodeBudget, retries: Retries) -> Self {
        let error = match request.acks {
            _ if request.transactional_id.is_some() => Some(ApiError::no_transactions()),
            -1..=1 => None,
            _ => Some(Code::INVALID_REQUIRED_ACKS.error("acks must be all, 0 or 1")),
        };
        let (mut remaining, mut appends) = (VecDeque::new(), Vec::new());
        for (index, ByTopic { name, partitions }) in request.topics.into_iter().enumerate() {
            remaining.extend(partitions.into_iter().map(|partition| (index, partition)));
            appends.push(ByTopic { name, partitions: Vec::new() });
        }
        Self { error, remaining, appends, budget, retries }
    }

    fn batches(&self) -> impl Iterator<Item = &[u8]> {
        self.remaining.iter().map(|(_, sent)| sent.records.as_deref().unwrap_or_default())
    }

    /// Appends batches until one needs more than `decode_bytes` to be decoded.
    fn advance(mut self, broker: &Broker, decode_bytes: usize) -> Self {
        while let Some((index, sent)) = self.remaining.front() {
            let (topic, partition) = (&mut self.appends[*index], sent.index);
            let bytes = sent.records.as_deref().unwrap_or_default();
            let producer = BatchHeader::parse(bytes).and_then(|header| header.producer().ok()?);
            let queue = broker.queue(&topic.name, partition);
            let append = |budget: &mut DecodeBudget| {
                self.error.clone().map_or(Ok(()), Err)?;
                let queue = queue.as_ref().map_err(ApiError::clone)?;
                producer.map_or(Ok(()), |it| self.retries.check(&topic.name, partition, it))?;
                append_batch(queue, bytes, budget)
            };
            let Some(outcome) = self.budget.with_limit(decode_bytes, append) else { break };
            if let Some(producer) = producer {
                let code = Code::of(outcome.as_ref().map_err(|error| error.code));
                self.retries.record(&topic.name, partition, producer, code);
            }
            topic.partitions.push(PartitionAppend { partition, queue: queue.ok(), outcome });
            self.remaining.pop_front();
        }
        self
    }
}

fn append_batch(
    queue: &QueueHandle,
    bytes: &[u8],
    budget: &mut DecodeBudget,
) -> ApiResult<PendingAppend> {
    if queue.topic_was_split_or_merged() {
        return Err(Code::INVALID_RECORD.error(
            "the topic was split or merged, so no Kafka partitioner can tell which queue owns a \
             key; it can be read here, and written with the library or \"lastword produce\"",
        ));
    }
    let batch = Batch::decode(bytes, budget)?;
    let records = batch.records(budget)?;
    if records.is_empty() {
        return Err(Code::INVALID_RECORD.error("the batch is empty"));
    }
    let headers = records.iter().flat_map(|record| &record.headers);
    let headers: Vec<_> = headers.map(|&(name, value)| lastword::Header { name, value }).collect();
    let mut rest = &headers[..];
    let messages = records.iter().map(|record| {
        let own;
        (own, rest) = rest.split_at(record.headers.len());
        let message = NewMessage::from_parts(record.key, record.value).headers(own);
        TimedMessage { message, timestamp: record.timestamp }
    });
    let sequence = |BatchProducer { id, epoch, sequence }| ProducerSequence { id, epoch, sequence };
    Ok(queue.append(messages, batch.producer.map(sequence))?)
}

async fn acknowledge(cx: &RequestContext, topic: &str, append: PartitionAppend) -> ProduceResult {
    let (PartitionAppend { partition, queue, outcome }, metrics) = (append, &cx.broker.metrics);
    let committed = async {
        let mut pending = outcome?;
        pending.committed().await?;
        metrics.produced_messages.inc_by(pending.count as u64);
        let base_offset = pending.first_offset as i64;
        let log_append_time_ms = pending.append_time.unwrap_or(-1);
        Ok(ProduceResult { base_offset, log_append_time_ms, ..Default::default() })
    };
    let result = committed.await.unwrap_or_else(|error: ApiError| {
        metrics.refused_batches.inc();
        let ApiError { code, message } = error.logged("produce to", topic);
        let error_code = code.for_version(cx.header.version, FIRST_WITH_STORAGE_ERROR);
        ProduceResult { error_code, error_message: Some(message), ..Default::default() }
    });
    let offsets = queue.and_then(|queue| queue.offsets().ok());
    let log_start_offset = offsets.map_or(-1, |offsets| offsets.start as i64);
    ProduceResult { index: partition, log_start_offset, ..result }
}

pub fn init_producer_id(request: &InitProducerIdRequest) -> InitProducerIdResponse {
    let error_code = if request.transactional_id.is_some() {
        ApiError::no_transactions().code
    } else if (request.producer_id == -1) != (request.producer_epoch == -1) {
        Code::INVALID_REQUEST
    } else {
        let producer_id = service::random_id() as i64;
        return InitProducerIdResponse { producer_id, producer_epoch: 0, ..Default::default() };
    };
    InitProducerIdResponse { error_code, ..Default::default() }
}
