//! Checks and decodes the batches that producers send.

use std::borrow::Cow;

use bytes::Buf;

use super::super::codec::{DecodeError, take_varint};
use super::super::compression::{self, DecodeBudget, decompress};
use super::super::{ApiError, ApiResult, Code};
use super::*;

/// The estimated bytes that a decoded record and a decoded header take, whatever their content.
const RECORD_COST: usize = 192;
const HEADER_COST: usize = 64;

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
        if (&bytes[LENGTH]).get_u32() as usize != bytes.len() - LENGTH.end {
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
