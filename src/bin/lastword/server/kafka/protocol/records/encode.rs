//! Encodes the batches of a fetch response.

use bytes::{Buf, BufMut};

use super::super::codec::put_varint;
use super::super::compression::{Codec, Encoder};
use super::*;

/// Fewer bytes of records gain too little from a codec to pay for starting it.
pub const MIN_COMPRESSED_BYTES: usize = 512;

/// A commit marker's key, which is a version and a type, and its value, which is a version and the
/// coordinator's epoch.
const MARKER_KEY: [u8; 4] = [0, 0, 0, 1];
const MARKER_VALUE: [u8; 6] = [0; 6];

impl Record<'_> {
    fn size_without_deltas(&self) -> usize {
        let header = |&(name, value): &RecordHeader| field_size(Some(name)) + field_size(value);
        let headers = self.headers.iter().map(header).sum::<usize>();
        let count = signed_size(self.headers.len() as i64);
        1 + field_size(self.key) + field_size(self.value) + count + headers
    }
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn signed_size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| signed_size(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, zigzag(field.map_or(-1, |bytes| bytes.len() as i64)));
    out.extend_from_slice(field.unwrap_or_default());
}

/// Encodes records with rising offsets as uncompressed batches.
#[derive(Default)]
pub struct BatchWriter {
    out: Vec<u8>,
    open: Option<OpenBatch>,
    /// The last offset of a gap that no record has followed.
    skipped: Option<(u64, GapEnd)>,
    attributes: i16,
    leader_epoch: Option<u32>,
}

/// What moves a client past a gap at the end of its batches.
#[derive(Clone, Copy)]
pub enum GapEnd {
    /// A commit marker of no producer. Some old clients would show it as a message.
    Marker,
    /// A batch with no record. librdkafka leaves the application's position before it, and takes
    /// about ten such responses to mean that a message is too large to fetch.
    EmptyBatch,
}

/// The last batch of a writer, whose header is still blank.
struct OpenBatch {
    start: usize,
    base_offset: u64,
    last_offset: u64,
    base_timestamp: i64,
    max_timestamp: i64,
    count: i32,
}

impl BatchWriter {
    /// What [`Self::skip_through`] can add to the size: a batch, whose record has seven one-byte
    /// fields besides its key and value.
    pub const MARKER_SIZE: usize = HEADER_SIZE + 7 + MARKER_KEY.len() + MARKER_VALUE.len();

    /// A writer whose batches have the timestamp type `LogAppendTime`.
    pub fn with_append_times() -> Self {
        Self { attributes: LOG_APPEND_TIME, ..Self::default() }
    }

    /// Gives the records and gaps that follow this leader epoch.
    pub fn set_leader_epoch(&mut self, epoch: u32) {
        if self.leader_epoch != Some(epoch) {
            self.finish_batch();
            self.leader_epoch = Some(epoch);
        }
    }

    /// The most bytes that [`Self::finish`] would return now.
    pub fn size(&self) -> usize {
        self.out.len() + self.skipped.map_or(0, |_| Self::MARKER_SIZE)
    }

    /// The most that pushing `record` can add to the size.
    pub fn max_size_of(record: &Record<'_>) -> usize {
        const LENGTH_AND_DELTAS: usize = 5 + 10 + 5;
        HEADER_SIZE + LENGTH_AND_DELTAS + record.size_without_deltas()
    }

    pub fn push(&mut self, record: &Record<'_>) {
        let Record { offset, timestamp, key, value, ref headers } = *record;
        let mut batch = self.batch_for(offset, timestamp);
        let deltas = [timestamp - batch.base_timestamp, (offset - batch.base_offset) as i64];
        let size = signed_size(deltas[0]) + signed_size(deltas[1]) + record.size_without_deltas();

        let out = &mut self.out;
        put_varint(out, zigzag(size as i64));
        out.push(0);
        put_varint(out, zigzag(deltas[0]));
        put_varint(out, zigzag(deltas[1]));
        put_field(out, key);
        put_field(out, value);
        put_varint(out, zigzag(headers.len() as i64));
        for &(name, value) in headers {
            put_field(out, Some(name));
            put_field(out, value);
        }

        batch.max_timestamp = batch.max_timestamp.max(timestamp);
        batch.count += 1;
        (self.open, self.skipped) = (Some(batch), None);
    }

    /// Moves the client past `offset`, across markers, aborted messages or what compaction removed.
    /// Unless a record follows, the batches get this `end` there.
    pub fn skip_through(&mut self, offset: u64, end: GapEnd) {
        self.skipped = Some((offset, end));
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.finish_batch();
        match self.skipped {
            Some((offset, GapEnd::Marker)) => {
                let (key, value) = (Some(&MARKER_KEY[..]), Some(&MARKER_VALUE[..]));
                self.attributes = TRANSACTIONAL | CONTROL;
                self.push(&Record { offset, timestamp: -1, key, value, headers: Vec::new() });
            }
            Some((offset, GapEnd::EmptyBatch)) => self.open = Some(self.batch_for(offset, -1)),
            None => {}
        }
        self.finish_batch();
        self.out
    }

    /// Takes the open batch if its deltas can express `offset` and `timestamp`, or else starts a
    /// new one. The batch that is returned ends at `offset`.
    fn batch_for(&mut self, offset: u64, timestamp: i64) -> OpenBatch {
        // Under `LogAppendTime`, clients give every record the timestamp of its batch.
        let is_allowed = |delta| delta == 0 || self.attributes & LOG_APPEND_TIME == 0;
        let fits = |batch: &mut OpenBatch| {
            offset - batch.base_offset <= i32::MAX as u64
                && timestamp.checked_sub(batch.base_timestamp).is_some_and(is_allowed)
        };
        if let Some(batch) = self.open.take_if(fits) {
            return OpenBatch { last_offset: offset, ..batch };
        }
        self.finish_batch();
        let start = self.out.len();
        self.out.resize(start + HEADER_SIZE, 0);
        OpenBatch {
            start,
            base_offset: offset,
            last_offset: offset,
            base_timestamp: timestamp,
            max_timestamp: timestamp,
            count: 0,
        }
    }

    fn finish_batch(&mut self) {
        let Some(batch) = self.open.take() else { return };
        let bytes = &mut self.out[batch.start..];
        let mut header = &mut bytes[..HEADER_SIZE];
        header.put_u64(batch.base_offset);
        header.put_u32(0); // The length, which `seal` sets.
        header.put_i32(self.leader_epoch.map_or(-1, u32::cast_signed));
        header.put_u8(MAGIC);
        header.put_u32(0); // The checksum, likewise.
        header.put_i16(self.attributes);
        header.put_u32((batch.last_offset - batch.base_offset) as u32);
        header.put_i64(batch.base_timestamp);
        header.put_i64(batch.max_timestamp);
        header.put_bytes(0xff, 8 + 2 + 4); // No producer id, epoch or sequence.
        header.put_i32(batch.count);
        seal(bytes);
    }
}

/// Sets a batch's length and its checksum.
fn seal(batch: &mut [u8]) {
    let (length, checksum) = (batch.len() - LENGTH.end, crc32c::crc32c(&batch[CHECKSUM.end..]));
    batch[LENGTH].copy_from_slice(&(length as u32).to_be_bytes());
    batch[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
}

/// Compresses what a [`BatchWriter`] has written. A batch that is small, or that would not shrink,
/// stays as it is, so the result is never larger.
pub fn compress_batches(mut batches: &[u8], codec: Codec) -> Vec<u8> {
    let (mut encoder, mut out, mut size) = (Encoder::new(codec), vec![0; batches.len()], 0);
    while !batches.is_empty() {
        let batch;
        (batch, batches) = batches.split_at(LENGTH.end + (&batches[LENGTH]).get_u32() as usize);
        let room = &mut out[size..][..batch.len()];
        size += compress_batch(batch, &mut encoder, room).unwrap_or_else(|| {
            room.copy_from_slice(batch);
            batch.len()
        });
    }
    out.truncate(size);
    out.shrink_to_fit();
    out
}

/// Returns the size of what it has put in `out`, if that is below the batch's own.
fn compress_batch(batch: &[u8], encoder: &mut Encoder, out: &mut [u8]) -> Option<usize> {
    let (header, records) = batch.split_at(HEADER_SIZE);
    if records.len() < MIN_COMPRESSED_BYTES {
        return None;
    }
    let size = HEADER_SIZE + encoder.compress(records, &mut out[HEADER_SIZE..batch.len() - 1])?;
    let attributes = (&header[ATTRIBUTES]).get_i16() | encoder.codec() as i16;
    out[..HEADER_SIZE].copy_from_slice(header);
    out[ATTRIBUTES].copy_from_slice(&attributes.to_be_bytes());
    seal(&mut out[..size]);
    Some(size)
}
