//! What a read asks for, and how one store answers it. A single node answers in the same way.

use lastword::{Checkpoint, Consumer, ConsumerOptions, ErrorKind, Message, Queue, QueueState};
use lastword::{ReadOptions, Result, Seek, SortedScan, Topic, Waiting, WatchOptions, WatchToken};
use serde::{Deserialize, Serialize};

use super::pages::PAGE_BYTES;

/// The most messages between two checkpoints.
pub const POLL_MESSAGES: usize = 50_000;

/// After an error it yields nothing more.
pub type Rows = Box<dyn Iterator<Item = Result<Message>> + Send>;

/// Rows in the order of their keys. Both bounds are exclusive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RangeQuery {
    pub prefix: Vec<u8>,
    pub after: Option<Vec<u8>>,
    pub before: Option<Vec<u8>>,
    pub limit: Option<usize>,
    pub is_reverse: bool,
}

impl RangeQuery {
    pub fn read(&self, rows: SortedScan) -> Rows {
        let rows = rows.prefix(&self.prefix).limit(self.limit.unwrap_or(usize::MAX));
        let rows = self.after.iter().fold(rows, SortedScan::after);
        let rows = self.before.iter().fold(rows, SortedScan::before);
        Box::new(if self.is_reverse { rows.reverse() } else { rows })
    }
}

/// Consecutive messages of one queue, however wide the gaps between them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OffsetQuery {
    /// Without it they are the last below `before`, or else the queue's first.
    pub offset: Option<u64>,
    pub before: Option<u64>,
    pub limit: usize,
}

impl OffsetQuery {
    pub fn read(self, queue: Queue) -> Result<Rows> {
        let (Self { offset, before, limit }, end) = (self, queue.offsets()?.last_stable);
        let end = before.map_or(end, |before| before.min(end));
        let start = match (offset, before) {
            (None, Some(_)) => start_of_last(&queue, limit as u64, end)?,
            (offset, _) => offset.unwrap_or(0),
        };
        let options = ReadOptions::default().max_messages(limit.max(1)).max_bytes(PAGE_BYTES);
        let reads = std::iter::successors(Some(queue.read(start, options)), move |last| {
            let next = last.as_ref().ok().filter(|it| !it.is_caught_up())?.next_offset();
            (next < end).then(|| queue.read(next, options))
        });
        let rows = reads.flat_map(move |read| match read {
            Ok(read) => Vec::from_iter(
                read.iter().filter(|it| it.offset() < end).map(|it| Ok(it.to_message())),
            ),
            Err(error) => vec![Err(error)],
        });
        Ok(Box::new(rows.take(limit)))
    }
}

/// The highest offset that has `count` messages between it and `end`, or else 0.
fn start_of_last(queue: &Queue, count: u64, end: u64) -> Result<u64> {
    let (mut low, mut high) = (0, end.saturating_sub(count));
    while low < high {
        let middle = high - (high - low) / 2;
        if queue.count(middle..end)? >= count { low = middle } else { high = middle - 1 }
    }
    Ok(low)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchQuery {
    pub prefix: Vec<u8>,
    pub max_memory_bytes: usize,
    pub token: Option<WatchToken>,
}

impl WatchQuery {
    pub fn apply(self, options: WatchOptions) -> WatchOptions {
        let options = options.prefix(self.prefix).max_memory_bytes(self.max_memory_bytes);
        self.token.into_iter().fold(options, WatchOptions::resume)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumeQuery {
    /// `None` for all, with those that are made later.
    pub queues: Option<Vec<u32>>,
    /// It counts only without a checkpoint.
    pub start: Seek,
    pub checkpoint: Option<Checkpoint>,
    pub tag: Option<String>,
    pub follows: bool,
    pub max_poll_bytes: usize,
}

impl ConsumeQuery {
    pub fn options(self, topic: &Topic) -> ConsumerOptions {
        let options = topic.consumer().start_at(self.start).tags(self.tag);
        let options = self.checkpoint.into_iter().fold(options, ConsumerOptions::checkpoint);
        let options = self.queues.into_iter().fold(options, ConsumerOptions::queues);
        let options = options.max_poll_bytes(self.max_poll_bytes);
        if self.follows { options } else { options.bounded() }
    }
}

/// Fails if a consumer cannot go on from one of its positions with an error of these kinds. That
/// invalidates all that was read, so it is reported before any message.
pub fn check_positions(consumer: &Consumer, kinds: &[ErrorKind]) -> Result<()> {
    for mut position in consumer.checkpoint().positions() {
        let queue = consumer.topic().queue(position.queue())?;
        match queue.read_from(&mut position, ReadOptions::default().max_messages(1)) {
            Err(error) if kinds.contains(&error.kind()) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Each resolves when a poll would bring more from one queue. None tells of a new assignment.
pub fn arrivals(consumer: &Consumer) -> Vec<Waiting> {
    let reading = consumer.status().into_iter().filter(|it| it.state == QueueState::Reading);
    let queues = reading.filter_map(|it| Some((consumer.topic().queue(it.queue).ok()?, it.offset)));
    let open = queues.filter(|(queue, _)| !queue.is_sealed());
    open.map(|(queue, offset)| queue.arrival(offset)).collect()
}
