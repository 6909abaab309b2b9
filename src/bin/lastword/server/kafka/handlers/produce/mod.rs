//! Produce. Each partition's batch becomes one append.

mod batch;
mod implicit_add;
mod record_errors;
mod retries;

use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;

use super::{Reply, RequestContext, brokers, resolved_topic::ResolvedTopic};
use crate::model::Operation;
use crate::server::kafka::protocol::{compression::DecodeBudget, records::BatchHeader, *};
use crate::server::kafka::{Broker, errors::Disconnect};
use crate::server::memory::Reservation;
use crate::server::service::{LedQueue, PendingAppend, QueueHandle, Resource};
use batch::BatchAppender;
use record_errors::RecordErrors;
pub use retries::Retries;

/// The first version of Produce that has the code `KAFKA_STORAGE_ERROR`.
const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const MIN_DECODE_BYTES: usize = 1 << 10;
/// The factor by which the memory for decoding grows, after a batch has not fitted.
const DECODE_GROWTH: usize = 4;

/// A request whose batches are being appended, one at a time.
struct Appender {
    cx: RequestContext,
    request: ProduceRequest,
    /// One for each topic of the request, once any batch has been tried.
    topics: Vec<ApiResult<ResolvedTopic>>,
    /// One for each batch that has been tried so far, in the order of the request.
    appends: Vec<Append>,
    budget: DecodeBudget,
    record_errors: RecordErrors,
}

struct Append {
    handle: Option<QueueHandle>,
    queue: Option<LedQueue>,
    outcome: ApiResult<PendingAppend>,
    record_errors: Vec<RecordError>,
}

/// A batch as it was sent, with its destination.
pub struct SentBatch<'a> {
    name: &'a TopicRef,
    topic: &'a ApiResult<ResolvedTopic>,
    partition: i32,
    bytes: &'a [u8],
}

/// Appends the batches, and returns a reply that waits until they are committed.
pub async fn produce(cx: RequestContext, request: ProduceRequest) -> Reply {
    let appender = Appender::new(cx, request).append_all().await;
    let Appender { mut cx, request, topics: resolved, appends, record_errors, .. } = appender;
    cx.memory.merge(record_errors.into_memory());
    // This drops the batches, so that the request's frame is not held during the sync.
    let blank =
        |_: &_, it: ProducePartition| ProduceResult { index: it.index, ..Default::default() };
    let mut topics: Vec<_> = request.topics.into_iter().map(|topic| topic.map(blank)).collect();
    Box::pin(async move {
        let (mut appends, mut failed) = (appends.into_iter(), false);
        for (ByTopic { name, partitions }, resolved) in topics.iter_mut().zip(resolved) {
            let name = resolved.map_or_else(|_| name.to_string().into(), |topic| topic.name);
            for (result, append) in partitions.iter_mut().zip(&mut appends) {
                acknowledge(&cx, &name, append, result).await;
                failed |= result.error_code != Code::NONE;
            }
        }
        match request.acks {
            0 if failed => Err(Disconnect::FailedWithoutAcks),
            0 => Ok(Bytes::new()),
            _ => {
                let leaders =
                    topics.iter().flat_map(|it| &it.partitions).map(|it| &it.current_leader);
                let node_endpoints =
                    brokers::endpoints(&cx.broker.service, &cx.session.address, leaders);
                cx.respond(&ProduceResponse { topics, node_endpoints, ..Default::default() })
            }
        }
    })
}

impl Appender {
    fn new(cx: RequestContext, request: ProduceRequest) -> Self {
        let budget = DecodeBudget::new(cx.broker.config.max_decompressed_bytes);
        let record_errors = RecordErrors::new(cx.header.version, &cx.broker.memory.decoded);
        Self { cx, request, topics: Vec::new(), appends: Vec::new(), budget, record_errors }
    }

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
        let partitions = self.request.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.skip(self.appends.len()).map(bytes_of)
    }

    fn advance(mut self, limit: usize, _memory: Reservation) -> Self {
        if self.topics.is_empty() {
            self.topics = resolve_topics(&self.cx.broker, &self.request);
        }
        self.append_within(limit);
        self
    }

    /// Appends batches until one needs more than `limit` bytes to be decoded.
    fn append_within(&mut self, limit: usize) {
        let broker = &*self.cx.broker;
        let batches = batches(&self.request, &self.topics).skip(self.appends.len());
        let (added, all) = (OnceCell::new(), batches.clone());
        let mut appender = BatchAppender {
            version: self.cx.header.version,
            transactional_id: self.request.transactional_id.as_deref(),
            record_errors: &mut self.record_errors,
            add_queues: &|name, producer| {
                added
                    .get_or_init(|| implicit_add::add_queues(broker, name, producer, all.clone()))
                    .clone()
            },
        };
        for sent in batches {
            let (handle, producer) = (sent.queue(broker), sent.producer());
            let queue = handle.as_ref().map_err(ApiError::clone).and_then(|it| Ok(it.led(None)?));
            let mut retries = self.cx.session.retries.lock();
            let attempt = |budget: &mut DecodeBudget| {
                let queue = queue.as_ref().map_err(ApiError::clone)?;
                producer.map_or(Ok(()), |it| retries.check(&sent, queue, it))?;
                appender.append(queue, sent.bytes, budget)
            };
            let Some(outcome) = self.budget.with_limit(limit, attempt) else { break };
            if let Some(producer) = producer {
                let code = Code::of(outcome.as_ref().map_err(|error| error.code));
                retries.record(sent.name, sent.partition, producer, code);
            }
            let record_errors = appender.record_errors.take();
            self.appends.push(Append {
                handle: handle.ok(),
                queue: queue.ok(),
                outcome,
                record_errors,
            });
        }
    }
}

impl SentBatch<'_> {
    fn queue(&self, broker: &Broker) -> ApiResult<QueueHandle> {
        self.topic.as_ref().map_err(ApiError::clone)?.queue(
            broker,
            Operation::Write,
            self.partition,
        )
    }

    fn producer(&self) -> Option<records::BatchProducer> {
        BatchHeader::parse(self.bytes)?.producer().ok()?
    }
}

fn batches<'a>(
    request: &'a ProduceRequest,
    resolved: &'a [ApiResult<ResolvedTopic>],
) -> impl Iterator<Item = SentBatch<'a>> + Clone {
    request.topics.iter().zip(resolved).flat_map(|(ByTopic { name, partitions }, topic)| {
        partitions.iter().map(move |it| SentBatch {
            name,
            topic,
            partition: it.index,
            bytes: bytes_of(it),
        })
    })
}

fn bytes_of(partition: &ProducePartition) -> &[u8] {
    partition.records.as_deref().unwrap_or_default()
}

/// An error of the whole request becomes that of each topic.
fn resolve_topics(broker: &Broker, request: &ProduceRequest) -> Vec<ApiResult<ResolvedTopic>> {
    let checked = check_request(broker, request);
    let resolve = |topic| checked.clone().and_then(|()| ResolvedTopic::resolve(broker, topic));
    request.topics.iter().map(|topic| resolve(&topic.name)).collect()
}

fn check_request(broker: &Broker, request: &ProduceRequest) -> ApiResult {
    // The service checks this too, but only once a batch has been unpacked.
    if let Some(id) = &request.transactional_id {
        broker.service.guard.check(Operation::Write, Resource::TransactionalId(id))?;
    }
    match request.acks {
        -1..=1 => Ok(()),
        _ => Err(Code::INVALID_REQUIRED_ACKS.error("acks must be all, 0 or 1")),
    }
}

/// Waits until an append is committed, and fills in its `result`.
async fn acknowledge(cx: &RequestContext, topic: &str, append: Append, result: &mut ProduceResult) {
    let committed = async {
        let pending = append.outcome?;
        let PendingAppend { first_offset, count, append_time, .. } = pending;
        pending.committed().await?;
        cx.broker.metrics.produced_messages.inc_by(count as u64);
        result.base_offset = first_offset as i64;
        result.log_append_time_ms = append_time.unwrap_or(-1);
        ApiResult::Ok(())
    };
    if let Err(error) = committed.await {
        cx.broker.metrics.refused_batches.inc();
        result.error_code = error.code.for_version(cx.header.version, FIRST_WITH_STORAGE_ERROR);
        result.current_leader = brokers::current_leader(append.handle.as_ref(), error.code);
        // Clients meet a change of leader all the time.
        let is_routine = result.current_leader != CurrentLeader::default();
        let error = if is_routine { error } else { error.logged("produce to", topic) };
        result.error_message = Some(error.message);
        result.record_errors = append.record_errors;
    }
    let offsets = append.queue.and_then(|queue| queue.offsets().ok());
    result.log_start_offset = offsets.map_or(-1, |offsets| offsets.start as i64);
}
