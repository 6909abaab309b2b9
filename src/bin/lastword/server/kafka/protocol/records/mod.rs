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

mod decode;
mod encode;

use std::ops::Range;

pub use decode::{Batch, BatchHeader, BatchProducer};
pub use encode::{BatchWriter, GapEnd, MIN_COMPRESSED_BYTES, compress_batches};

const HEADER_SIZE: usize = 61;
const LENGTH: Range<usize> = 8..12;
const MAGIC_AT: usize = 16;
const CHECKSUM: Range<usize> = 17..21;
const ATTRIBUTES: Range<usize> = 21..23;
const MAGIC: u8 = 2;

const CODEC_MASK: i16 = 0b111;
const LOG_APPEND_TIME: i16 = 0b1000;
const TRANSACTIONAL: i16 = 0b1_0000;
const CONTROL: i16 = 0b10_0000;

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
