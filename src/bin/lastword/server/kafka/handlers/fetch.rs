//! Fetch, with long polling.
//!
//! The store leaves out markers, and under `read_committed` aborted messages too. So a response
//! names no aborted transactions, and its records belong to none.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use lastword::{Isolation, MessageRef};
use tokio::time::{Instant, sleep_until};

use super::{RequestContext, Response, isolation};
use crate::model::Operation;
use crate::server::kafka::protocol::records::{BatchWriter, GapEnd, Record};
use crate::server::kafka::{Broker, protocol::*};
use crate::server::memory::{Pool, Reservation};
use crate::server::service::{Error, QueueHandle, settings::TimestampPolicy};

/// The limit on a response even if the client asks for more. A single larger message exceeds it.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// When memory is short, a response still has room for this much.
const MIN_RESPONSE_BYTES: usize = 256 << 10;
/// The most that is read from the store at once.
const READ_BYTES: usize = 1 << 20;
/// Records are in memory twice while their response is encoded.
const COPIES: usize = 2;
/// A fetch that has waited this long is answered as soon as others need its memory.
const MIN_WAIT: Duration = Duration::from_millis(500);
/// The first version of Fetch that has the code `KAFKA_STORAGE_ERROR`.
const FIRST_WITH_STORAGE_ERROR: i16 = 6;
/// Clients that send an older version of Fetch may not know markers, unless they read committed.
const FIRST_SURE_TO_SKIP_MARKERS: i16 = 11;

/// A fetch in progress. What it has read is kept while it waits for more.
struct PendingFetch {
    topics: Vec<ByTopic<PartitionRead>>,
    size: usize,
    max_size: usize,
    memory: Reservation,
    /// The size of the first message, if there was not enough memory for it.
    oversized: Option<usize>,
}

struct PartitionRead {
    number: i32,
    isolation: Isolation,
    gap_end: GapEnd,
    max_size: usize,
    batches: BatchWriter,
    count: u64,
    /// The queue and the offset to read next.
    cursor: Result<(QueueHandle, u64), Code>,
    /// Whether there is more to read than there is room for.
    full: bool,
}

pub async fn fetch(cx: RequestContext, request: FetchRequest) -> Response {
    // No session is ever granted, which clients take to mean that they must name every partition.
    if !matches!(request.session_epoch, -1 | 0) {
        let error_code = Code::FETCH_SESSION_ID_NOT_FOUND;
        return cx.respond(&FetchResponse { error_code, ..Default::default() });
    }
    let PendingFetch { topics, memory, .. } = read(&cx.broker, request, cx.header.version).await;
    let topics = map_partitions(topics, |_, partition| {
        cx.broker.metrics.fetched_messages.inc_by(partition.count);
        partition.finish(cx.header.version)
    });
    let frame = cx.header.encode_response(&FetchResponse { topics, ..Default::default() });
    Ok(cx.memory.attach(memory.attach(frame)))
}

async fn read(broker: &Arc<Broker>, request: FetchRequest, version: i16) -> PendingFetch {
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

/// A negative limit counts as zero.
fn to_usize(amount: i32) -> usize {
    usize::try_from(amount).unwrap_or(0)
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
        let skips_markers =
            isolation == Isolation::Committed || version >= FIRST_SURE_TO_SKIP_MARKERS;
        let gap_end = if skips_markers { GapEnd::Marker } else { GapEnd::EmptyBatch };
        let topics = map_partitions(request.topics, |topic, wanted| {
            let queue =
                broker.queue(Operation::Read, topic, wanted.partition).map_err(|error| error.code);
            let offset = u64::try_from(wanted.fetch_offset).map_err(|_| Code::OFFSET_OUT_OF_RANGE);
            let batches = match queue.as_ref().map(QueueHandle::timestamp_policy) {
                Ok(TimestampPolicy::LogAppendTime) => BatchWriter::with_append_times(),
                _ => BatchWriter::default(),
            };
            PartitionRead {
                number: wanted.partition,
                isolation,
                gap_end,
                max_size: to_usize(wanted.partition_max_bytes),
                batches,
                count: 0,
                cursor: queue.and_then(|queue| Ok((queue, offset?))),
                full: false,
            }
        });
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
            let others = self.size - partition.batches.size();
            let left = self.max_size.min(available).saturating_sub(others);
            let max_first = (others == 0).then_some(available);
            match partition.fill(partition.max_size.min(left), max_first) {
                Ok(oversized) => self.oversized = oversized,
                // The messages before the error are delivered, and the next fetch gets the error.
                Err(_) if partition.batches.size() > 0 => partition.full = true,
                Err(error) => partition.cursor = Err(error.into()),
            }
            self.size = others + partition.batches.size();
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
            || self.partitions().any(|partition| partition.full || partition.cursor.is_err())
    }

    /// Resolves when any of the queues has more to read.
    fn arrival(&self) -> impl Future<Output = ()> + use<> {
        let arrival = |partition: &PartitionRead| {
            let (queue, next) = partition.cursor.as_ref().ok()?;
            queue.arrival(*next, partition.isolation)
        };
        // A client waits at the end of a sealed queue too, or else it would fetch in a busy loop.
        let mut arrivals: Vec<_> = self.partitions().filter_map(arrival).collect();
        poll_fn(move |context| {
            let arrived = arrivals.iter_mut().any(|one| Pin::new(one).poll(context).is_ready());
            if arrived { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

impl PartitionRead {
    /// Reads until the queue's end, or until the batches have `max_size`. So that a client with low
    /// limits still advances, the first message of a response may have up to `max_first` instead.
    /// If that message is larger still, this returns its size.
    fn fill(&mut self, max_size: usize, max_first: Option<usize>) -> Result<Option<usize>, Error> {
        let Ok((queue, next)) = &mut self.cursor else { return Ok(None) };
        let batches = &mut self.batches;
        loop {
            let left = max_size.saturating_sub(batches.size());
            let is_first = max_first.is_some() && batches.size() == 0;
            if !is_first && left < BatchWriter::max_size_of(&Record::default()) {
                self.full = queue.has_more(*next, self.isolation)?;
                return Ok(None);
            }
            let read = queue.read(*next, left.min(READ_BYTES), self.isolation)?;
            for message in read.iter() {
                let record = record(&message);
                let needed = batches.size() + BatchWriter::max_size_of(&record);
                match max_first.filter(|_| batches.size() == 0) {
                    Some(available) if needed > available => return Ok(Some(needed)),
                    None if needed > max_size => {
                        self.full = true;
                        return Ok(None);
                    }
                    _ => batches.push(&record),
                }
                *next = record.offset + 1;
                self.count += 1;
            }
            // A gap before a further message needs nothing: the next read crosses it.
            if read.next_offset() > *next && (read.is_caught_up() || read.is_empty()) {
                if batches.size() > 0 && batches.size() + BatchWriter::MARKER_SIZE > max_size {
                    self.full = true;
                    return Ok(None);
                }
                batches.skip_through(read.next_offset() - 1, self.gap_end);
                *next = read.next_offset();
            }
            if read.is_caught_up() {
                return Ok(None);
            }
        }
    }

    fn finish(self, version: i16) -> FetchResult {
        let mut result = FetchResult { partition_index: self.number, ..Default::default() };
        match self.cursor.and_then(|(queue, _)| Ok(queue.offsets()?)) {
            Err(code) => result.error_code = code.for_version(version, FIRST_WITH_STORAGE_ERROR),
            Ok(offsets) => {
                result.high_watermark = offsets.end as i64;
                result.last_stable_offset = offsets.last_stable as i64;
                result.log_start_offset = offsets.start as i64;
                result.records = self.batches.finish().into();
            }
        }
        result
    }
}

fn record<'a>(message: &MessageRef<'a>) -> Record<'a> {
    Record {
        offset: message.offset(),
        timestamp: message.timestamp(),
        key: message.key(),
        value: message.value(),
        headers: message.headers().map(|header| (header.name, header.value)).collect(),
    }
}
