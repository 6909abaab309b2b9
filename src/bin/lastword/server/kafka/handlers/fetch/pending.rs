//! A fetch in progress: its byte limits, its memory and its long poll.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{partition::PartitionRead, to_usize};
use crate::model::Operation;
use crate::server::kafka::handlers::{isolation, resolved_topic::ResolvedTopic};
use crate::server::kafka::protocol::compression::{Codec, Encoder};
use crate::server::kafka::{Broker, protocol::*};
use crate::server::memory::{Pool, Reservation};

/// The limit on a response even if the client asks for more. A single larger message exceeds it.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// When memory is short, a response still has room for this much.
const MIN_RESPONSE_BYTES: usize = 256 << 10;
/// Records are in memory twice while they are compressed, and while their response is encoded.
const COPIES: usize = 2;
/// A fetch that has waited this long is answered as soon as others need its memory.
const MIN_WAIT: Duration = Duration::from_millis(500);

/// What it has read is kept while it waits for more. Every size is that before compression, so the
/// client's limits also bound what it must unpack.
pub struct PendingFetch {
    topics: Vec<ByTopicRef<PartitionRead>>,
    size: usize,
    max_size: usize,
    memory: Reservation,
    /// The size of the first message, if there was not enough memory for it.
    oversized: Option<usize>,
}

/// The result for each partition in the order of the request, and the memory for their response.
pub type Fetched = (Vec<ByTopicRef<FetchResult>>, Reservation);

/// Reads what the request asks for, and waits for more until it has its minimum or its time is up.
pub async fn read(broker: &Arc<Broker>, request: FetchRequest, version: i16) -> PendingFetch {
    let (pool, started) = (&broker.memory.working, Instant::now());
    let max_wait = Duration::from_millis(to_usize(request.max_wait_ms) as u64);
    let deadline = started + max_wait.min(broker.config.idle_timeout);
    let (max_size, min_size) = (max_size(&request), to_usize(request.min_bytes));

    let memory = pool.reserve(memory_for(pool, max_size)).await;
    let mut fetch =
        broker.blocking(move |it| PendingFetch::new(it, request, version, memory).fill()).await;
    loop {
        if fetch.oversized.is_none() {
            if fetch.is_ready(min_size) || Instant::now() >= deadline {
                return fetch;
            }
            let memory_needed = async {
                sleep_until(started + MIN_WAIT).await;
                broker.memory.responses_contended(Duration::ZERO).await;
            };
            tokio::select! {
                () = fetch.arrival() => {}
                () = sleep_until(deadline) => return fetch,
                () = memory_needed => return fetch,
            }
        }
        let more = memory_for(pool, max_size).max(COPIES * fetch.oversized.unwrap_or(0));
        // Only a fetch that holds none of the pool may wait for it.
        if fetch.size == 0 {
            fetch.memory = pool.reserve(more).await;
            fetch = broker.blocking(|_| fetch.fill()).await;
            continue;
        }
        // It grows only once it has a thread, so that many fetches can wake at once.
        let grow_and_fill = move |_: &Broker| match fetch.memory.try_grow(more) {
            true => ControlFlow::Continue(fetch.fill()),
            false => ControlFlow::Break(fetch),
        };
        match broker.blocking(grow_and_fill).await {
            ControlFlow::Continue(filled) => fetch = filled,
            ControlFlow::Break(short) => return short,
        }
    }
}

/// The most bytes of records that the request's limits allow in its response.
fn max_size(request: &FetchRequest) -> usize {
    let wanted = request.topics.iter().flat_map(|topic| &topic.partitions);
    let total = wanted.map(|it| to_usize(it.partition_max_bytes)).fold(0, usize::saturating_add);
    total.min(to_usize(request.max_bytes)).min(MAX_RESPONSE_BYTES)
}

/// The memory to reserve for `wanted` bytes of records, which is less when little is free.
fn memory_for(pool: &Pool, wanted: usize) -> usize {
    pool.fair_share(COPIES * wanted.min(MIN_RESPONSE_BYTES)..=COPIES * wanted)
}

impl PendingFetch {
    fn new(broker: &Broker, request: FetchRequest, version: i16, memory: Reservation) -> Self {
        let (max_size, isolation) = (max_size(&request), isolation(request.isolation_level));
        let open = |topic: ByTopicRef<FetchPartition>| {
            let found = ResolvedTopic::resolve(broker, &topic.name).map_err(|error| error.code);
            topic.map(|_, wanted| {
                let queue = found.as_ref().map_err(|code| *code).and_then(|topic| {
                    topic.queue(broker, Operation::Read, wanted.partition).map_err(|it| it.code)
                });
                PartitionRead::new(queue, &wanted, isolation, version)
            })
        };
        let topics = request.topics.into_iter().map(open).collect();
        Self { topics, size: 0, max_size, memory, oversized: None }
    }

    fn partitions(&self) -> impl Iterator<Item = &PartitionRead> {
        self.topics.iter().flat_map(|topic| &topic.partitions)
    }

    /// Reads as much as the reserved memory allows, and releases what is left of it.
    fn fill(mut self) -> Self {
        let available = self.memory.bytes() / COPIES;
        self.oversized = None;
        for partition in self.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            let others = self.size - partition.size();
            let room = self.max_size.min(available).saturating_sub(others);
            self.oversized = partition.fill(room, (others == 0).then_some(available));
            self.size = others + partition.size();
            if self.oversized.is_some() {
                break;
            }
        }
        self.memory.shrink_to(COPIES * self.size);
        self
    }

    fn is_ready(&self, min_size: usize) -> bool {
        self.size >= min_size
            || self.partitions().next().is_none()
            || self.partitions().any(PartitionRead::is_done)
    }

    /// Resolves when any of the queues has more to read.
    fn arrival(&self) -> impl Future<Output = ()> + use<> {
        // A client waits at the end of a sealed queue too, or else it would fetch in a busy loop.
        let mut arrivals: Vec<_> = self.partitions().filter_map(PartitionRead::arrival).collect();
        poll_fn(move |context| {
            let arrived = arrivals.iter_mut().any(|one| Pin::new(one).poll(context).is_ready());
            if arrived { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    pub async fn finish(self, broker: &Arc<Broker>) -> Fetched {
        if self.partitions().all(|partition| partition.codec().is_none()) {
            return self.results(broker, |_| None);
        }
        // It holds some of the pool, so it may not wait for more. Any client reads plain batches.
        let compress = |it: &Broker| match it.memory.working.try_reserve(Encoder::MAX_BYTES) {
            Some(_for_encoder) => self.results(it, PartitionRead::codec),
            None => self.results(it, |_| None),
        };
        broker.blocking(compress).await
    }

    fn results(self, broker: &Broker, codec: fn(&PartitionRead) -> Option<Codec>) -> Fetched {
        let finish = |_: &_, partition: PartitionRead| {
            broker.metrics.fetched_messages.inc_by(partition.message_count());
            let codec = codec(&partition);
            partition.finish(codec)
        };
        (self.topics.into_iter().map(|topic| topic.map(finish)).collect(), self.memory)
    }
}
