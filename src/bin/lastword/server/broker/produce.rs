//! Writing: each partition's batch becomes one append, acknowledged when it is committed.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use lastword::{
    AppendOptions, Error, ErrorKind, NewMessage, ProducerSequence, Queue, Routing, Topic, Waiting,
};

use super::errors::invalid_as;
use super::{Broker, Call, Reply, Retries, random};
use crate::server::connection::Hangup;
use crate::server::settings::Timestamps;
use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::compression::Budget;
use crate::server::wire::data::*;
use crate::server::wire::records::{Batch, Claims, Sender};

const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const LEAST_ROOM: usize = 1 << 10;
/// How much more room a batch gets after it has not fitted.
const ROOM_GROWTH: usize = 4;

/// A request whose batches are being handed to the store, one at a time.
struct Submission {
    /// Why none of them can be stored, if so.
    refusal: Option<Refusal>,
    /// Each with the place of its topic in `attempts`.
    remaining: VecDeque<(usize, ProducePartition)>,
    attempts: Vec<ByTopic<Attempt>>,
    budget: Budget,
    retries: Retries,
}

struct Attempt {
    partition: i32,
    queue: Option<Queue>,
    outcome: Result<Submitted, Refusal>,
}

/// A batch that has its offsets, and may not be on disk yet.
struct Submitted {
    first: u64,
    count: usize,
    /// The time that replaced its timestamps, if the topic asks for that.
    append_time: Option<i64>,
    committed: Waiting,
}

pub async fn take(call: Call, request: ProduceRequest, retries: &mut Retries) -> Reply {
    let answered = request.acks != 0;
    let attempts = submit_all(&call.broker, request, retries).await;
    Box::pin(async move {
        let mut topics = Vec::new();
        for ByTopic { name, partitions: attempts } in attempts {
            let mut partitions = Vec::new();
            for attempt in attempts {
                partitions.push(acknowledge(&call, &name, attempt).await);
            }
            topics.push(ByTopic { name, partitions });
        }
        if answered {
            return Ok(call.respond(&ProduceResponse { topics, ..Default::default() }));
        }
        let mut partitions = topics.iter().flat_map(|topic| &topic.partitions);
        if partitions.any(|partition| partition.error_code != Code::NONE) {
            return Err(Hangup::Unacknowledged);
        }
        Ok(Bytes::new())
    })
}

/// Only unpacking a batch tells how much memory that takes. One that needs more than was guessed
/// gives back what it has before it waits for more.
async fn submit_all(
    broker: &Arc<Broker>,
    request: ProduceRequest,
    retries: &mut Retries,
) -> Vec<ByTopic<Attempt>> {
    let budget = Budget::new(broker.args.limits.max_decompressed_bytes);
    let mut submission = Submission::new(request, budget, std::mem::take(retries));
    let likely = submission.batches().filter_map(Claims::of).map(|claims| claims.likely_cost());
    let mut room = likely.fold(LEAST_ROOM, usize::max);
    while let Some(largest) = submission.batches().map(<[u8]>::len).max() {
        room = room.min(submission.budget.left());
        // The store encodes its own copy of the messages, whether or not they were compressed.
        let needed = room.saturating_mul(2).saturating_add(largest);
        let memory = broker.memory.working.reserve(needed).await;
        let advance = move |broker: &Broker| {
            let _until_submitted = memory;
            submission.advance(broker, room)
        };
        submission = broker.blocking(advance).await;
        room = room.saturating_mul(ROOM_GROWTH);
    }
    *retries = submission.retries;
    submission.attempts
}

impl Submission {
    fn new(request: ProduceRequest, budget: Budget, retries: Retries) -> Self {
        let refusal = match request.acks {
            _ if request.transactional_id.is_some() => Some(Refusal::no_transactions()),
            -1..=1 => None,
            _ => Some(Code::INVALID_REQUIRED_ACKS.because("acks must be all, 0 or 1")),
        };
        let (mut remaining, mut attempts) = (VecDeque::new(), Vec::new());
        for (place, ByTopic { name, partitions }) in request.topics.into_iter().enumerate() {
            remaining.extend(partitions.into_iter().map(|partition| (place, partition)));
            attempts.push(ByTopic { name, partitions: Vec::new() });
        }
        Self { refusal, remaining, attempts, budget, retries }
    }

    fn batches(&self) -> impl Iterator<Item = &[u8]> {
        self.remaining.iter().map(|(_, sent)| sent.records.as_deref().unwrap_or_default())
    }

    /// Submits batches until one needs more than `room` to be unpacked.
    fn advance(mut self, broker: &Broker, room: usize) -> Self {
        while let Some((place, sent)) = self.remaining.front() {
            let (topic, partition) = (&mut self.attempts[*place], sent.index);
            let bytes = sent.records.as_deref().unwrap_or_default();
            let sender = Claims::of(bytes).and_then(|claims| claims.sender().ok()?);
            let queue = broker.queue(&topic.name, partition);
            let submit = |budget: &mut Budget| {
                self.refusal.clone().map_or(Ok(()), Err)?;
                let queue = queue.as_ref().map_err(Refusal::clone)?;
                if let Some(sender) = sender {
                    self.retries.check(&topic.name, partition, sender)?;
                }
                submit(queue, bytes, broker.store.now(), budget)
            };
            let Some(outcome) = self.budget.within(room, submit) else { break };
            if let Some(sender) = sender {
                let code = Code::of(outcome.as_ref().map_err(|refusal| refusal.code));
                self.retries.note(&topic.name, partition, sender, code);
            }
            topic.partitions.push(Attempt { partition, queue: queue.ok(), outcome });
            self.remaining.pop_front();
        }
        self
    }
}

fn submit(
    queue: &Queue,
    bytes: &[u8],
    now: i64,
    budget: &mut Budget,
) -> Result<Submitted, Refusal> {
    if was_reshaped(queue.topic()) {
        return Err(Code::INVALID_RECORD.because(
            "the topic was split or merged, so no Kafka partitioner can tell which queue owns a \
             key; it can be read here, and written with the library or \"lastword produce\"",
        ));
    }
    let batch = Batch::decode(bytes, budget)?;
    let records = batch.records(budget)?;
    if records.is_empty() {
        return Err(Code::INVALID_RECORD.because("the batch is empty"));
    }
    let timestamps = Timestamps::of(queue.topic());
    records.iter().try_for_each(|record| timestamps.check(record.timestamp, now))?;
    let append_time = (timestamps == Timestamps::LogAppendTime).then_some(now);

    let headers = records.iter().flat_map(|record| &record.headers);
    let headers: Vec<_> = headers.map(|&(name, value)| lastword::Header { name, value }).collect();
    let mut unclaimed = &headers[..];
    let messages = records.iter().map(|record| {
        let own;
        (own, unclaimed) = unclaimed.split_at(record.headers.len());
        let timestamp = append_time.unwrap_or(record.timestamp);
        NewMessage::from_parts(record.key, record.value).timestamp(timestamp).headers(own)
    });
    let messages: Vec<_> = messages.collect();

    let mut options = AppendOptions::default();
    if let Some(Sender { id, epoch, sequence }) = batch.sender {
        options = options.producer(ProducerSequence { id, epoch, sequence });
    }
    let pending =
        queue.submit(&messages, options).map_err(|error| refuse(queue, batch.sender, error))?;
    let first = pending.offsets().start;
    Ok(Submitted { first, count: messages.len(), append_time, committed: pending.committed() })
}

/// The first split or merge of a topic makes the queue after its original ones, which stays.
fn was_reshaped(topic: &Topic) -> bool {
    let config = topic.config();
    config.routing == Routing::Key && topic.queue(config.queues).is_ok()
}

fn refuse(queue: &Queue, sender: Option<Sender>, error: Error) -> Refusal {
    match error.kind() {
        // A replicated queue refuses every producer, whatever its epoch.
        ErrorKind::Fenced
            if sender.is_some() && queue.replica().role() == lastword::Role::Alone =>
        {
            Code::INVALID_PRODUCER_EPOCH.because(error)
        }
        // The client retries this batch, and finds the queue recovered if the disk allows it.
        ErrorKind::QueueFailed => refuse_write(queue.reopen().err().unwrap_or(error)),
        _ => refuse_write(error),
    }
}

fn refuse_write(error: Error) -> Refusal {
    match error.kind() {
        // To a producer `CORRUPT_MESSAGE` would say that its own batch is at fault.
        ErrorKind::Damaged => Code::KAFKA_STORAGE_ERROR.because(error),
        _ => invalid_as(Code::INVALID_RECORD)(error),
    }
}

async fn acknowledge(call: &Call, topic: &str, attempt: Attempt) -> Produced {
    let Call { broker, header, .. } = call;
    let Attempt { partition, queue, outcome } = attempt;
    let committed = async {
        let Submitted { first, count, append_time, committed } = outcome?;
        committed.await?;
        broker.metrics.messages_produced.add(count);
        let log_append_time_ms = append_time.unwrap_or(-1);
        Ok(Produced { base_offset: first as i64, log_append_time_ms, ..Default::default() })
    };
    let produced = committed.await.unwrap_or_else(|refusal: Refusal| {
        broker.metrics.batches_refused.add(1);
        let (code, error_message) = Refusal::fields(Err(refusal.logged("produce to", topic)));
        let knows_code = header.version >= FIRST_WITH_STORAGE_ERROR;
        let error_code = if knows_code { code } else { code.without_storage_error() };
        Produced { error_code, error_message, ..Default::default() }
    });
    let offsets = queue.and_then(|queue| queue.offsets().ok());
    let log_start_offset = offsets.map_or(-1, |offsets| offsets.start as i64);
    Produced { index: partition, log_start_offset, ..produced }
}

/// Ids are random, so that none is given twice across restarts and nothing need be stored.
pub fn producer_id(request: &InitProducerIdRequest) -> InitProducerIdResponse {
    let error_code = if request.transactional_id.is_some() {
        Refusal::no_transactions().code
    } else if (request.producer_id == -1) != (request.producer_epoch == -1) {
        Code::INVALID_REQUEST
    } else {
        let producer_id = (random() >> 1) as i64;
        return InitProducerIdResponse { producer_id, producer_epoch: 0, ..Default::default() };
    };
    InitProducerIdResponse { error_code, ..Default::default() }
}
