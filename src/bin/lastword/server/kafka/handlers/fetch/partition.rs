//! What a fetch reads from one partition.

use lastword::{Isolation, MessageRef};

use super::{brokers, to_usize};
use crate::server::kafka::protocol::compression::Codec;
use crate::server::kafka::protocol::records::{self, BatchWriter, GapEnd, Record};
use crate::server::kafka::protocol::{Code, FetchPartition, FetchResult};
use crate::server::service::{Error, LedQueue, QueueHandle, settings::TimestampPolicy};

/// The most that is read from the store at once.
const READ_BYTES: usize = 1 << 20;
/// The first version of Fetch that has the code `KAFKA_STORAGE_ERROR`.
const FIRST_WITH_STORAGE_ERROR: i16 = 6;
const FIRST_WITH_ZSTD: i16 = 10;
/// Clients that send an older version of Fetch may not know markers, unless they read committed.
const FIRST_SURE_TO_SKIP_MARKERS: i16 = 11;

pub struct PartitionRead {
    number: i32,
    version: i16,
    isolation: Isolation,
    max_size: usize,
    batches: BatchWriter,
    count: u64,
    handle: Option<QueueHandle>,
    /// The queue and the offset to read next.
    cursor: Result<(LedQueue, u64), Code>,
    /// The offsets below this are in the leader epoch that the batches have been given.
    epoch_end: u64,
    /// Whether there is more to read than there is room for.
    full: bool,
}

impl PartitionRead {
    pub fn new(
        handle: Result<QueueHandle, Code>,
        wanted: &FetchPartition,
        isolation: Isolation,
        version: i16,
    ) -> Self {
        let offset = u64::try_from(wanted.fetch_offset).map_err(|_| Code::OFFSET_OUT_OF_RANGE);
        let epoch = brokers::known_epoch(wanted.current_leader_epoch);
        let queue = handle.as_ref().map_err(|code| *code).and_then(|it| Ok(it.led(epoch)?));
        let batches = match queue.as_ref().map(LedQueue::timestamp_policy) {
            Ok(TimestampPolicy::LogAppendTime) => BatchWriter::with_append_times(),
            _ => BatchWriter::default(),
        };
        Self {
            number: wanted.partition,
            version,
            isolation,
            max_size: to_usize(wanted.partition_max_bytes),
            batches,
            count: 0,
            handle: handle.ok(),
            cursor: queue.and_then(|queue| Ok((queue, offset?))),
            epoch_end: 0,
            full: false,
        }
    }

    /// The bytes of its batches, uncompressed.
    pub fn size(&self) -> usize {
        self.batches.size()
    }

    pub fn message_count(&self) -> u64 {
        self.count
    }

    /// Whether waiting could add nothing to it.
    pub fn is_done(&self) -> bool {
        self.full || self.cursor.is_err()
    }

    /// Resolves when its queue has more to read.
    pub fn arrival(&self) -> Option<impl Future + Send + Unpin + use<>> {
        let (queue, next) = self.cursor.as_ref().ok()?;
        queue.arrival(*next, self.isolation)
    }

    /// [Reads](Self::read) within its own limit and the `room` that the response has for it.
    pub fn fill(&mut self, room: usize, max_first: Option<usize>) -> Option<usize> {
        match self.read(self.max_size.min(room), max_first) {
            Ok(oversized) => return oversized,
            // The messages before the error are delivered, and the next fetch gets the error.
            Err(_) if self.size() > 0 => self.full = true,
            Err(error) => self.cursor = Err(error.into()),
        }
        None
    }

    /// Reads until the queue's end, or until the batches have `max_size`. So that a client with low
    /// limits still advances, the first message of a response may have up to `max_first` instead.
    /// If that message is larger still, this returns its size.
    fn read(&mut self, max_size: usize, max_first: Option<usize>) -> Result<Option<usize>, Error> {
        let gap_end = self.gap_end();
        let Ok((queue, next)) = &mut self.cursor else { return Ok(None) };
        let (batches, epoch_end) = (&mut self.batches, &mut self.epoch_end);
        let mut follow_epoch = |batches: &mut BatchWriter, offset| {
            if offset >= *epoch_end {
                let found = queue.epoch_at(offset).inspect(|it| batches.set_leader_epoch(it.epoch));
                *epoch_end = found.map_or(u64::MAX, |it| it.end);
            }
        };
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
                    _ => follow_epoch(batches, record.offset),
                }
                batches.push(&record);
                *next = record.offset + 1;
                self.count += 1;
            }
            // A gap before a further message needs nothing: the next read crosses it.
            if read.next_offset() > *next && (read.is_caught_up() || read.is_empty()) {
                if batches.size() > 0 && batches.size() + BatchWriter::MARKER_SIZE > max_size {
                    self.full = true;
                    return Ok(None);
                }
                follow_epoch(batches, read.next_offset() - 1);
                batches.skip_through(read.next_offset() - 1, gap_end);
                *next = read.next_offset();
            }
            if read.is_caught_up() {
                return Ok(None);
            }
        }
    }

    fn gap_end(&self) -> GapEnd {
        let skips_markers =
            self.isolation == Isolation::Committed || self.version >= FIRST_SURE_TO_SKIP_MARKERS;
        if skips_markers { GapEnd::Marker } else { GapEnd::EmptyBatch }
    }

    /// Its topic's codec, if the client can read that and there is enough to compress.
    pub fn codec(&self) -> Option<Codec> {
        let is_enough = self.size() >= records::MIN_COMPRESSED_BYTES;
        let (queue, _) = self.cursor.as_ref().ok().filter(|_| is_enough)?;
        let codec = Codec::named(queue.compression_type()?)?;
        (codec != Codec::Zstd || self.version >= FIRST_WITH_ZSTD).then_some(codec)
    }

    pub fn finish(self, codec: Option<Codec>) -> FetchResult {
        let mut result = FetchResult { partition_index: self.number, ..Default::default() };
        // The permission may have been revoked during the wait.
        match self.cursor.and_then(|(queue, _)| Ok(queue.offsets_to_read()?)) {
            Err(code) => {
                result.current_leader = brokers::current_leader(self.handle.as_ref(), code);
                result.error_code = code.for_version(self.version, FIRST_WITH_STORAGE_ERROR);
            }
            Ok(offsets) => {
                result.high_watermark = offsets.end as i64;
                result.last_stable_offset = offsets.last_stable as i64;
                result.log_start_offset = offsets.start as i64;
                let batches = self.batches.finish();
                result.records = match codec {
                    Some(codec) => records::compress_batches(&batches, codec).into(),
                    None => batches.into(),
                };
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
