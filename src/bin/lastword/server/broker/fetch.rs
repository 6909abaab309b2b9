//! Reading: fetches that wait for messages.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use lastword::{MessageRef, Queue, ReadOptions};
use tokio::time::{Instant, sleep_until};

use super::Broker;
use crate::server::memory::{Pool, Reservation};
use crate::server::settings::Timestamps;
use crate::server::wire::Header;
use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::data::*;
use crate::server::wire::records::{BatchWriter, Record};

/// The most that one response holds, whatever the client would take, unless one message is larger.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// When memory is short, a response still has room for this much.
const LEAST_RESPONSE_BYTES: usize = 256 << 10;
/// The most that is read from the store at once.
const READ_BYTES: usize = 1 << 20;
/// Records are in memory twice while their response is encoded.
const COPIES: usize = 2;
/// A fetch that has waited this long is answered as soon as others need its memory.
const LEAST_WAIT: Duration = Duration::from_millis(500);
const FIRST_WITH_STORAGE_ERROR: i16 = 6;

/// A fetch in progress. What it has read is kept while it waits for more.
struct Fetch {
    topics: Vec<ByTopic<Partition>>,
    size: usize,
    max_size: usize,
    memory: Reservation,
    /// The size of the first message, if there was not enough memory for it.
    oversized: Option<usize>,
}

struct Partition {
    number: i32,
    max_size: usize,
    batches: BatchWriter,
    count: usize,
    /// The queue and the offset to read next.
    cursor: Result<(Queue, u64), Code>,
    /// Whether there is more to read than there is room for.
    full: bool,
}

/// How large a partition's batches may grow.
#[derive(Clone, Copy)]
struct Room {
    bytes: usize,
    /// The first message of a response may be larger, so that a client with low limits still
    /// advances. This is the memory that there is for it, if nothing has been read yet.
    for_first: Option<usize>,
}

/// The frame that answers a fetch.
pub async fn fetch(broker: &Arc<Broker>, header: &Header, request: FetchRequest) -> Bytes {
    // No session is ever granted, which clients take to mean that they must name every partition.
    if !matches!(request.session_epoch, -1 | 0) {
        let error_code = Code::FETCH_SESSION_ID_NOT_FOUND;
        return header.respond(&FetchResponse { error_code, ..Default::default() }).into();
    }
    let Fetch { topics, memory, .. } = read(broker, request).await;
    let knows_storage_error = header.version >= FIRST_WITH_STORAGE_ERROR;
    let topics = answer_each(topics, |_, partition| {
        broker.metrics.messages_fetched.add(partition.count);
        let mut fetched = partition.finish();
        if !knows_storage_error {
            fetched.error_code = fetched.error_code.without_storage_error();
        }
        fetched
    });
    let frame = header.respond(&FetchResponse { topics, ..Default::default() });
    memory.attach(frame)
}

async fn read(broker: &Arc<Broker>, request: FetchRequest) -> Fetch {
    let (pool, began) = (&broker.memory.working, Instant::now());
    let patience = Duration::from_millis(size(request.max_wait_ms) as u64);
    let deadline = began + patience.min(broker.args.limits.idle_timeout);
    let (max_size, min_size) = (max_size(&request), size(request.min_bytes));

    let memory = pool.reserve(share(pool, max_size)).await;
    let mut fetch = broker.blocking(|broker| Fetch::new(broker, request, memory).fill()).await;
    loop {
        if fetch.oversized.is_none() {
            if fetch.is_ready(min_size) || Instant::now() >= deadline {
                return fetch;
            }
            let gives_way = async {
                sleep_until(began + LEAST_WAIT).await;
                broker.memory.responses_contended(Duration::ZERO).await;
            };
            tokio::select! {
                () = fetch.arrival() => {}
                () = sleep_until(deadline) => return fetch,
                () = gives_way => return fetch,
            }
        }
        let more = share(pool, max_size).max(COPIES * fetch.oversized.unwrap_or(0));
        // Only a fetch that holds none of the pool may wait for it.
        if fetch.size == 0 {
            fetch.memory = pool.reserve(more).await;
        } else if !fetch.memory.try_grow(more) {
            return fetch;
        }
        fetch = broker.blocking(|_| fetch.fill()).await;
    }
}

fn size(amount: i32) -> usize {
    usize::try_from(amount).unwrap_or(0)
}

/// The most that a request's limits allow.
fn max_size(request: &FetchRequest) -> usize {
    let asked = request.topics.iter().flat_map(|topic| &topic.partitions);
    let together = asked.map(|one| size(one.partition_max_bytes)).fold(0, usize::saturating_add);
    together.min(size(request.max_bytes)).min(MAX_RESPONSE_BYTES)
}

/// The memory to take for `wanted` bytes of records: less when little is free.
fn share(pool: &Pool, wanted: usize) -> usize {
    pool.share(COPIES * wanted.min(LEAST_RESPONSE_BYTES)..=COPIES * wanted)
}

impl Fetch {
    fn new(broker: &Broker, request: FetchRequest, memory: Reservation) -> Self {
        let max_size = max_size(&request);
        let topics = answer_each(request.topics, |topic, asked| {
            let queue = broker.queue(topic, asked.partition).map_err(|refusal| refusal.code);
            let offset = u64::try_from(asked.fetch_offset).map_err(|_| Code::OFFSET_OUT_OF_RANGE);
            let batches = match queue.as_ref().map(|queue| Timestamps::of(queue.topic())) {
                Ok(Timestamps::LogAppendTime) => BatchWriter::with_append_times(),
                _ => BatchWriter::default(),
            };
            Partition {
                number: asked.partition,
                max_size: size(asked.partition_max_bytes),
                batches,
                count: 0,
                cursor: queue.and_then(|queue| Ok((queue, offset?))),
                full: false,
            }
        });
        Self { topics, size: 0, max_size, memory, oversized: None }
    }

    fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.topics.iter().flat_map(|topic| &topic.partitions)
    }

    /// Reads as much as there is memory for, and gives back the rest of that.
    fn fill(mut self) -> Self {
        let affordable = self.memory.bytes() / COPIES;
        self.oversized = None;
        for partition in self.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            let others = self.size - partition.batches.size();
            let left = self.max_size.min(affordable).saturating_sub(others);
            let for_first = (others == 0).then_some(affordable);
            match partition.fill(Room { bytes: partition.max_size.min(left), for_first }) {
                Ok(oversized) => self.oversized = oversized,
                // What came before the error is delivered; the next fetch meets it first.
                Err(_) if partition.batches.size() > 0 => partition.full = true,
                Err(refusal) => partition.cursor = Err(refusal.code),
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

    /// Resolves when any of the queues has more.
    fn arrival(&self) -> impl Future<Output = ()> + use<> {
        let cursors = self.partitions().filter_map(|partition| partition.cursor.as_ref().ok());
        // The store lets nobody wait at a sealed queue's end, but a client must, or it would spin.
        let open = cursors.filter(|(queue, _)| !queue.is_sealed());
        let mut arrivals: Vec<_> = open.map(|(queue, next)| queue.arrival(*next)).collect();
        poll_fn(move |context| {
            let arrived = arrivals.iter_mut().any(|one| Pin::new(one).poll(context).is_ready());
            if arrived { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

impl Partition {
    /// Reads until the queue's end or until the room is used. Returns the size of the response's
    /// first message if that needs more memory than there is.
    fn fill(&mut self, room: Room) -> Result<Option<usize>, Refusal> {
        let Ok((queue, next)) = &mut self.cursor else { return Ok(None) };
        let batches = &mut self.batches;
        loop {
            let left = room.bytes.saturating_sub(batches.size());
            let is_first = room.for_first.is_some() && batches.size() == 0;
            if !is_first && left < BatchWriter::room_for(&Record::default()) {
                self.full = *next != check_range(queue, *next)?;
                return Ok(None);
            }
            let read = queue.read(*next, ReadOptions::default().max_bytes(left.min(READ_BYTES)))?;
            // The read passes over what was trimmed, so this comes after it: no trim falls between.
            check_range(queue, *next)?;
            for message in read.iter() {
                let record = record(&message);
                let needed = batches.size() + BatchWriter::room_for(&record);
                match room.for_first.filter(|_| batches.size() == 0) {
                    Some(affordable) if needed > affordable => return Ok(Some(needed)),
                    None if needed > room.bytes => {
                        self.full = true;
                        return Ok(None);
                    }
                    _ => batches.push(&record),
                }
                *next = record.offset + 1;
                self.count += 1;
            }
            if read.next_offset() > *next {
                batches.cover(read.next_offset() - 1);
                *next = read.next_offset();
            }
            if read.is_caught_up() {
                return Ok(None);
            }
        }
    }

    fn finish(self) -> Fetched {
        let fetched = Fetched { partition_index: self.number, ..Default::default() };
        let offsets = |(queue, _): (Queue, u64)| queue.offsets().map_err(|e| Refusal::from(e).code);
        match self.cursor.and_then(offsets) {
            Err(error_code) => Fetched { error_code, ..fetched },
            Ok(offsets) => Fetched {
                high_watermark: offsets.end as i64,
                last_stable_offset: offsets.end as i64,
                log_start_offset: offsets.start as i64,
                records: self.batches.finish().into(),
                ..fetched
            },
        }
    }
}

/// The queue's end, if a fetch may begin at `offset`.
fn check_range(queue: &Queue, offset: u64) -> Result<u64, Refusal> {
    let offsets = queue.offsets()?;
    if !(offsets.start..=offsets.end).contains(&offset) {
        return Err(Code::OFFSET_OUT_OF_RANGE.because("it is outside the queue"));
    }
    Ok(offsets.end)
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
