//! Writing: each partition's batch becomes one append, acknowledged when it is committed.

use std::sync::Arc;

use lastword::{
    AppendOptions, Error, ErrorKind, NewMessage, ProducerSequence, Queue, Routing, Topic, Waiting,
};

use super::errors::invalid_as;
use super::{Broker, Reply, queue_number, random};
use crate::serve::connection::Hangup;
use crate::serve::wire::Header;
use crate::serve::wire::code::{Code, Refusal};
use crate::serve::wire::compression::Budget;
use crate::serve::wire::data::*;
use crate::serve::wire::records::{Batch, Sender};

/// A batch that has its offsets, and may not be on disk yet.
struct Submitted {
    queue: Queue,
    first: u64,
    count: usize,
    committed: Waiting,
}

pub async fn take(broker: &Arc<Broker>, header: Header, request: ProduceRequest) -> Reply {
    let answered = request.acks != 0;
    let submitted = broker.blocking(|broker| submit_all(broker, request)).await;
    let broker = Arc::clone(broker);
    Box::pin(async move {
        let mut topics = Vec::new();
        for ByTopic { name, partitions: batches } in submitted {
            let mut partitions = Vec::new();
            for (index, batch) in batches {
                partitions.push(Produced { index, ..acknowledge(&broker, &name, batch).await });
            }
            topics.push(ByTopic { name, partitions });
        }
        if answered {
            return Ok(header.respond(&ProduceResponse { topics, ..Default::default() }));
        }
        let mut partitions = topics.iter().flat_map(|topic| &topic.partitions);
        if partitions.any(|partition| partition.error_code != Code::NONE) {
            return Err(Hangup::Unacknowledged);
        }
        Ok(Vec::new())
    })
}

fn submit_all(
    broker: &Broker,
    request: ProduceRequest,
) -> Vec<ByTopic<(i32, Result<Submitted, Refusal>)>> {
    let mut budget = Budget::new(broker.args.limits.max_decompressed_bytes);
    answer_each(request.topics, |topic, partition| {
        let submitted = match request.acks {
            _ if request.transactional_id.is_some() => Err(Refusal::no_transactions()),
            -1..=1 => submit(broker, topic, &partition, &mut budget),
            _ => Err(Code::INVALID_REQUIRED_ACKS.because("acks must be all, 0 or 1")),
        };
        (partition.index, submitted)
    })
}

fn submit(
    broker: &Broker,
    topic: &str,
    partition: &ProducePartition,
    budget: &mut Budget,
) -> Result<Submitted, Refusal> {
    let topic = broker.topic(topic)?;
    let queue = topic.queue(queue_number(partition.index)?)?;
    if was_reshaped(&topic) {
        return Err(Code::INVALID_RECORD.because(
            "the topic was split or merged, so no Kafka partitioner can tell which queue owns a \
             key; it can be read here, and written with the library or \"lastword produce\"",
        ));
    }
    let batch = Batch::decode(partition.records.as_deref().unwrap_or_default(), budget)?;
    let records = batch.records(budget)?;
    if records.is_empty() {
        return Err(Code::INVALID_RECORD.because("the batch is empty"));
    }

    let headers = records.iter().flat_map(|record| &record.headers);
    let headers: Vec<_> = headers.map(|&(name, value)| lastword::Header { name, value }).collect();
    let mut unclaimed = &headers[..];
    let messages = records.iter().map(|record| {
        let own;
        (own, unclaimed) = unclaimed.split_at(record.headers.len());
        NewMessage::from_parts(record.key, record.value).timestamp(record.timestamp).headers(own)
    });
    let messages: Vec<_> = messages.collect();

    let mut options = AppendOptions::default();
    if let Some(Sender { id, epoch, sequence }) = batch.sender {
        options = options.producer(ProducerSequence { id, epoch, sequence });
    }
    let pending =
        queue.submit(&messages, options).map_err(|error| refuse(&queue, batch.sender, error))?;
    let first = pending.offsets().start;
    Ok(Submitted { queue, first, count: messages.len(), committed: pending.committed() })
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
        ErrorKind::QueueFailed => queue.reopen().err().unwrap_or(error).into(),
        _ => invalid_as(Code::INVALID_RECORD)(error),
    }
}

async fn acknowledge(broker: &Broker, topic: &str, batch: Result<Submitted, Refusal>) -> Produced {
    let committed = async {
        let Submitted { queue, first, count, committed } = batch?;
        committed.await?;
        broker.metrics.messages_produced.add(count);
        let log_start_offset = queue.offsets().map_or(-1, |offsets| offsets.start as i64);
        Ok(Produced { base_offset: first as i64, log_start_offset, ..Default::default() })
    };
    committed.await.unwrap_or_else(|refusal: Refusal| {
        broker.metrics.batches_refused.add(1);
        let (error_code, error_message) = Refusal::fields(Err(refusal.logged("produce to", topic)));
        Produced { error_code, error_message, ..Default::default() }
    })
}

/// Ids are random, so that none is given twice across restarts and nothing need be stored.
pub fn producer_id(request: &InitProducerIdRequest) -> InitProducerIdResponse {
    if request.transactional_id.is_some() {
        let error_code = Refusal::no_transactions().code;
        return InitProducerIdResponse { error_code, ..Default::default() };
    }
    let producer_id = (random() >> 1) as i64;
    InitProducerIdResponse { producer_id, producer_epoch: 0, ..Default::default() }
}
