//! Record batches, in the format that Kafka has used since 0.11 (magic 2).
//!
//! ```text
//! batch:   base offset i64 | length i32 | leader epoch i32 | magic i8 | CRC-32C of the rest u32
//!          attributes i16 | last offset delta i32 | base timestamp i64 | max timestamp i64
//!          producer id i64 | producer epoch i16 | base sequence i32 | count i32
//!          records, compressed as a whole
//! record:  length | attributes i8 | timestamp delta | offset delta | key | value | headers
//! ```
//!
//! Numbers inside a record are zigzag varints, and a length of -1 is null.

use std::borrow::Cow;
use std::ops::Range;

use bytes::{Buf, BufMut};

use super::codec::{DecodeError, put_varint, take_varint};
use super::compression::{self, DecodeBudget, decompress};
use super::{ApiError, ApiResult, Code};

const HEADER_SIZE: usize = 61;
const LENGTH_END: usize = 12;
const MAGIC_AT: usize = 16;
const CHECKSUM: Range<usize> = 17..21;
const MAGIC: u8 = 2;

const CODEC_MASK: i16 = 0b111;
const LOG_APPEND_TIME: i16 = 0b1000;
const TRANSACTIONAL: i16 = 0b1_0000;
const CONTROL: i16 = 0b10_0000;

/// A commit marker's key, which is a version and a type, and its value, which is a version and the
/// coordinator's epoch.
const MARKER_KEY: [u8; 4] = [0, 0, 0, 1];
const MARKER_VALUE: [u8; 6] = [0; 6];

/// The estimated bytes that a decoded record and a decoded header take, whatever their content.
const RECORD_COST: usize = 192;
const HEADER_COST: usize = 64;

/// A header's name and value.
pub type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: u64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Vec<RecordHeader<'a>>,
}

impl Record<'_> {
    fn size_without_deltas(&self) -> usize {
        let header = |&(name, value): &RecordHeader| field_size(Some(name)) + field_size(value);
        let headers = self.headers.iter().map(header).sum::<usize>();
        let count = signed_size(self.headers.len() as i64);
        1 + field_size(self.key) + field_size(self.value) + count + headers
    }
}

/// The id, epoch and base sequence of a batch from an idempotent producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchProducer {
    pub id: u64,
    pub epoch: u16,
    pub sequence: u32,
}

/// The fields of a batch as it was sent, before any validation.
pub struct BatchHeader<'a> {
    base_offset: u64,
    attributes: i16,
    base_timestamp: i64,
    producer: (i64, i16, i32),
    count: i32,
    body: &'a [u8],
}

impl<'a> BatchHeader<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (mut header, body) = bytes.split_at_checked(HEADER_SIZE)?;
        let base_offset = header.get_u64();
        header.advance(CHECKSUM.end - 8);
        let attributes = header.get_i16();
        let _last_offset_delta = header.get_i32();
        let base_timestamp = header.get_i64();
        let _max_timestamp = header.get_i64();
        let producer = (header.get_i64(), header.get_i16(), header.get_i32());
        let count = header.get_i32();
        Some(Self { base_offset, attributes, base_timestamp, producer, count, body })
    }

    pub fn producer(&self) -> ApiResult<Option<BatchProducer>> {
        let (id, epoch, sequence) = self.producer;
        match (id.try_into(), epoch.try_into(), sequence.try_into()) {
            (Err(_), ..) => Ok(None),
            (Ok(id), Ok(epoch), Ok(sequence)) => Ok(Some(BatchProducer { id, epoch, sequence })),
            _ => Err(Code::INVALID_RECORD.error("a producer id needs an epoch and a sequence")),
        }
    }

    /// Estimates how much of a [`DecodeBudget`] it takes to decode the batch and its records.
    pub fn estimated_cost(&self) -> usize {
        let count = usize::try_from(self.count).unwrap_or(0);
        let records = count.saturating_mul(RECORD_COST + 2 * HEADER_COST);
        records.saturating_add(compression::estimated_cost(self.attributes & CODEC_MASK, self.body))
    }
}

/// A batch whose checksum matched, decompressed.
pub struct Batch<'a> {
    pub producer: Option<BatchProducer>,
    pub is_transactional: bool,
    header: BatchHeader<'a>,
    body: Cow<'a, [u8]>,
}

impl<'a> Batch<'a> {
    /// Decodes what a producer sent for one partition, which the protocol limits to one batch.
    pub fn decode(bytes: &'a [u8], budget: &mut DecodeBudget) -> ApiResult<Self> {
        if bytes.get(MAGIC_AT).is_some_and(|&magic| magic != MAGIC) {
            return Err(Code::UNSUPPORTED_FOR_MESSAGE_FORMAT
                .error("only the record batches of Kafka 0.11 and later are supported"));
        }
        let header = BatchHeader::parse(bytes).ok_or(DecodeError::Truncated)?;
        if (&bytes[8..]).get_u32() as usize != bytes.len() - LENGTH_END {
            return Err(Code::INVALID_RECORD.error("a partition takes exactly one whole batch"));
        }
        if (&bytes[CHECKSUM]).get_u32() != crc32c::crc32c(&bytes[CHECKSUM.end..]) {
            return Err(Code::CORRUPT_MESSAGE.error("the batch does not match its checksum"));
        }
        let producer = header.producer()?;
        usize::try_from(header.count).map_err(|_| DecodeError::OutOfRange)?;
        if header.attributes & CONTROL != 0 {
            return Err(Code::INVALID_RECORD.error("a client cannot write a control batch"));
        }
        let is_transactional = header.attributes & TRANSACTIONAL != 0;
        let body = decompress(header.attributes & CODEC_MASK, header.body, budget)?;
        Ok(Self { producer, is_transactional, header, body })
    }

    pub fn records(&self, budget: &mut DecodeBudget) -> ApiResult<Vec<Record<'_>>> {
        let mut rest = &*self.body;
        let mut records = Vec::new();
        while !rest.is_empty() {
            budget.spend(RECORD_COST)?;
            let bytes = take_field(&mut rest)?.ok_or(DecodeError::Null)?;
            records.push(self.record(bytes, budget)?);
        }
        let (declared, found) = (self.header.count as usize, records.len());
        if found != declared {
            let reason = format!("the batch says that it has {declared} records, and has {found}");
            return Err(Code::INVALID_RECORD.error(reason));
        }
        Ok(records)
    }

    fn record<'b>(&self, bytes: &'b [u8], budget: &mut DecodeBudget) -> ApiResult<Record<'b>> {
        let (_attributes, mut rest) = bytes.split_first().ok_or(DecodeError::Truncated)?;
        let rest = &mut rest;
        let timestamp = self.header.base_timestamp.wrapping_add(take_signed(rest)?);
        let offset = self.header.base_offset.wrapping_add_signed(take_signed(rest)?);
        let (key, value) = (take_field(rest)?, take_field(rest)?);
        let count = u64::try_from(take_signed(rest)?).map_err(|_| DecodeError::OutOfRange)?;
        let mut headers = Vec::new();
        for _ in 0..count {
            budget.spend(HEADER_COST)?;
            headers.push((take_field(rest)?.ok_or(DecodeError::Null)?, take_field(rest)?));
        }
        if !rest.is_empty() {
            return Err(DecodeError::OutOfRange.into());
        }
        Ok(Record { offset, timestamp, key, value, headers })
    }
}

impl From<DecodeError> for ApiError {
    fn from(cause: DecodeError) -> Self {
        Code::INVALID_RECORD.error(format_args!("the batch is malformed: {cause}"))
    }
}

fn take_signed(bytes: &mut &[u8]) -> Result<i64, DecodeError> {
    take_varint(bytes).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<Option<&'a [u8]>, DecodeError> {
    let Ok(length) = usize::try_from(take_signed(bytes)?) else { return Ok(None) };
    bytes.split_off(..length).map(Some).ok_or(DecodeError::Truncated)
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
        let length = bytes.len() - LENGTH_END;
        let mut header = &mut bytes[..HEADER_SIZE];
        header.put_u64(batch.base_offset);
        header.put_u32(length as u32);
        header.put_i32(-1); // No leader epoch.
        header.put_u8(MAGIC);
        header.put_u32(0); // The checksum, below.
        header.put_i16(self.attributes);
        header.put_u32((batch.last_offset - batch.base_offset) as u32);
        header.put_i64(batch.base_timestamp);
        header.put_i64(batch.max_timestamp);
        header.put_bytes(0xff, 8 + 2 + 4); // No producer id, epoch or sequence.
        header.put_i32(batch.count);
        let checksum = crc32c::crc32c(&bytes[CHECKSUM.end..]);
        bytes[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
    }
}
