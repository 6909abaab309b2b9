//! The stored form of one message.
//!
//! ```text
//! sum 4 | attributes 1 | timestamp 6 | key length v | value length v | [extras length v]
//! key | value | extras: [wide timestamp 8] [expiry 8] [tag] [headers, to the end]
//! ```
//!
//! A record holds neither its offset nor its append time, so compaction copies it unchanged. Its
//! own checksum lets a lookup verify one message without its whole batch.
//!
//! A [fixed](Deadline::Fixed) deadline has no flag of its own. Such a record has a wide timestamp,
//! and the 6-byte timestamp field holds the inverse of its low bits. In any other record that field
//! holds the low bits unchanged.
//!
//! A tombstone has an expiry only if expiry wrote it. The field then holds no deadline, but the
//! timestamp of the value that expired.

use super::wire::{Put, Reader, require};
use super::{DecodeError, DecodeResult, short_checksum};

const KEY: u8 = 1;
const VALUE: u8 = 2;
const WIDE_TIMESTAMP: u8 = 4;
const EXPIRY: u8 = 8;
const TAG: u8 = 16;
const HEADERS: u8 = 32;
const EXTRAS: u8 = WIDE_TIMESTAMP | EXPIRY | TAG | HEADERS;
const FIXED_LEN: usize = 11;

pub(crate) const MIN_LEN: usize = FIXED_LEN + 2;
/// This many bytes are always enough to read a record's length.
pub(crate) const MAX_PREFIX: usize = FIXED_LEN + 3 * 5;

/// One of a message's headers. Names may repeat, and order is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    /// Its name.
    pub name: &'a [u8],
    /// Its value, which may be null.
    pub value: Option<&'a [u8]>,
}

impl<'a> Header<'a> {
    /// A header with a value.
    pub fn new(
        name: &'a (impl AsRef<[u8]> + ?Sized),
        value: &'a (impl AsRef<[u8]> + ?Sized),
    ) -> Self {
        Self { name: name.as_ref(), value: Some(value.as_ref()) }
    }
}

/// A message's headers, in order.
#[derive(Clone, Default)]
pub struct Headers<'a>(Reader<'a>);

impl std::fmt::Debug for Headers<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        let mut rest = self.0;
        let header = Header { name: rest.bytes().ok()?, value: rest.option(Reader::bytes).ok()? };
        self.0 = rest;
        Some(header)
    }
}

/// When a message expires, by the wall clock, in milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deadline {
    /// The append's wall time plus a time to live. Any error of the clock at the append is in it.
    AfterAppend(i64),
    /// An absolute time that the writer gave.
    Fixed(i64),
}

impl Deadline {
    pub(crate) fn time(self) -> i64 {
        let (Self::AfterAppend(time) | Self::Fixed(time)) = self;
        time
    }
}

/// The fields that a record is encoded from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecordFields<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub timestamp: i64,
    /// In a tombstone, the timestamp of the value that expired.
    pub expires: Option<Deadline>,
    pub tag: Option<&'a str>,
    pub headers: &'a [Header<'a>],
}

impl RecordFields<'_> {
    /// Appends the record to `out`, less its [checksum](write_checksum), with `extras` as scratch.
    #[inline(always)]
    pub(crate) fn encode(&self, out: &mut Vec<u8>, extras: &mut Vec<u8>) {
        let bit = |set: bool, bit: u8| if set { bit } else { 0 };
        let fixed = matches!(self.expires, Some(Deadline::Fixed(_)));
        let attributes = bit(self.key.is_some(), KEY)
            | bit(self.value.is_some(), VALUE)
            | bit(fixed || self.timestamp >> 48 != 0, WIDE_TIMESTAMP)
            | bit(self.expires.is_some(), EXPIRY)
            | bit(self.tag.is_some(), TAG)
            | bit(!self.headers.is_empty(), HEADERS);
        let (key, value) = (self.key.unwrap_or_default(), self.value.unwrap_or_default());
        let short = if fixed { !self.timestamp } else { self.timestamp };
        let front = u64::from(attributes) | (short as u64) << 8 & ((1 << 56) - 1);
        if attributes & EXTRAS != 0 || key.len() >= 1 << 7 || value.len() >= 1 << 14 {
            return self.encode_slow(front, out, extras);
        }
        // The value's length takes one byte or two, and lengths vary too much for a branch.
        let is_long = usize::from(value.len() >= 1 << 7);
        let value_len = value.len() & 0x7f | is_long << 7 | value.len() >> 7 << 8;
        let lengths = u128::from(front | (key.len() as u64) << 56) | (value_len as u128) << 64;
        let start = out.len();
        out.extend_from_slice(&(lengths << 32).to_le_bytes());
        out.truncate(start + MIN_LEN + is_long);
        out.extend_from_slice(key);
        out.extend_from_slice(value);
    }

    #[inline(never)]
    fn encode_slow(self, front: u64, out: &mut Vec<u8>, extras: &mut Vec<u8>) {
        let (key, value) = (self.key.unwrap_or_default(), self.value.unwrap_or_default());
        out.extend_from_slice(&(u128::from(front) << 32).to_le_bytes()[..FIXED_LEN]);
        out.put_varint(key.len() as u64);
        out.put_varint(value.len() as u64);
        extras.clear();
        if front as u8 & EXTRAS != 0 {
            self.encode_extras(front as u8, extras);
            out.put_varint(extras.len() as u64);
        }
        [key, value, extras].into_iter().for_each(|part| out.extend_from_slice(part));
    }

    fn encode_extras(&self, attributes: u8, out: &mut Vec<u8>) {
        if attributes & WIDE_TIMESTAMP != 0 {
            out.put_u64(self.timestamp as u64);
        }
        if let Some(expires) = self.expires {
            out.put_u64(expires.time() as u64);
        }
        if let Some(tag) = self.tag {
            out.put_bytes(tag.as_bytes());
        }
        for header in self.headers {
            out.put_bytes(header.name);
            out.put_option(header.value, Put::put_bytes);
        }
    }
}

/// Fills in a record's checksum. Bytes that were stored a moment ago are slow to load again, so
/// this is best done after a whole batch is encoded.
#[inline(always)]
pub(crate) fn write_checksum(record: &mut [u8]) {
    let (sum, summed) = record.split_at_mut(4);
    sum.copy_from_slice(&short_checksum(summed, 0).to_le_bytes());
}

/// The positions of a record's parts, relative to its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecordLayout {
    key: u32,
    value: u32,
    extras: u32,
    pub len: u32,
}

impl RecordLayout {
    /// Reads the length fields at the start of a record.
    #[inline(always)]
    pub(crate) fn read(bytes: &[u8]) -> DecodeResult<Self> {
        if let Some(&[_, _, _, _, attributes, .., key_len, low, high]) =
            bytes.first_chunk::<{ MIN_LEN + 1 }>()
            && attributes & !(KEY | VALUE) | (key_len | low & high) & 0x80 == 0
        {
            let is_long = u32::from(low >> 7);
            let value_len = u32::from(low & 0x7f) | (u32::from(high) << 7) & is_long.wrapping_neg();
            let key = MIN_LEN as u32 + is_long;
            let (value, len) = (key + u32::from(key_len), key + u32::from(key_len) + value_len);
            return Ok(Self { key, value, extras: len, len });
        }
        let mut reader = Reader(bytes);
        let attributes = reader.array::<FIXED_LEN>()?[4];
        let (key_len, value_len) = (reader.varint()?, reader.varint()?);
        let extras_len = if attributes & EXTRAS == 0 { 0 } else { reader.varint()? };
        let known = attributes & !(KEY | VALUE | EXTRAS) == 0;
        require(known && (key_len | value_len | extras_len) < 1 << 28, "a message is malformed")?;
        let key = (bytes.len() - reader.0.len()) as u32;
        let value = key + key_len as u32;
        let extras = value + value_len as u32;
        Ok(Self { key, value, extras, len: extras + extras_len as u32 })
    }
}

/// A record whose parts are known to lie within its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record<'a> {
    pub bytes: &'a [u8],
    pub layout: RecordLayout,
}

/// The parts that most messages lack.
#[derive(Default)]
struct Extras<'a> {
    timestamp: Option<i64>,
    expires: Option<i64>,
    tag: Option<&'a str>,
    headers: Headers<'a>,
}

impl<'a> Record<'a> {
    /// Parses the record at the start of `bytes`, which the caller has verified by a checksum.
    #[inline(always)]
    pub(crate) fn parse(bytes: &'a [u8]) -> DecodeResult<Self> {
        let layout = RecordLayout::read(bytes)?;
        let record =
            Self { bytes: bytes.get(..layout.len as usize).ok_or(DecodeError::Truncated)?, layout };
        if record.has(EXTRAS) {
            record.check_extras()?;
        }
        Ok(record)
    }

    /// Parses the record at the start of `bytes`, and verifies its own checksum.
    #[inline(always)]
    pub(crate) fn parse_verified(bytes: &'a [u8]) -> DecodeResult<Self> {
        let record = Self::parse(bytes)?;
        let mut reader = Reader(record.bytes);
        let is_intact = reader.u32()? == short_checksum(reader.0, 0);
        if is_intact { Ok(record) } else { Err(DecodeError::Checksum) }
    }

    #[inline(always)]
    fn has(&self, bits: u8) -> bool {
        self.bytes[4] & bits != 0
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> Option<&'a [u8]> {
        self.has(KEY).then(|| &self.bytes[self.layout.key as usize..self.layout.value as usize])
    }

    #[inline(always)]
    pub(crate) fn value(&self) -> Option<&'a [u8]> {
        self.has(VALUE)
            .then(|| &self.bytes[self.layout.value as usize..self.layout.extras as usize])
    }

    /// A message with neither key nor value deletes nothing, so it is no tombstone.
    #[inline(always)]
    pub(crate) fn is_tombstone(&self) -> bool {
        self.bytes[4] & (KEY | VALUE) == KEY
    }

    #[inline]
    pub(crate) fn timestamp(&self) -> i64 {
        if self.has(WIDE_TIMESTAMP) {
            return self.extras().unwrap_or_default().timestamp.unwrap_or_default();
        }
        let mut narrow = [0; 8];
        narrow[..6].copy_from_slice(&self.bytes[5..FIXED_LEN]);
        i64::from_le_bytes(narrow)
    }

    #[inline]
    pub(crate) fn expires(&self) -> Option<i64> {
        if self.has(EXPIRY) && self.has(VALUE) { self.extras().ok()?.expires } else { None }
    }

    /// For a tombstone that expiry wrote, the timestamp of the value that expired.
    pub(crate) fn expired_timestamp(&self) -> Option<i64> {
        if self.has(EXPIRY) && self.is_tombstone() { self.extras().ok()?.expires } else { None }
    }

    /// The timestamp that a newer message of its key must exceed. Expiry is no change by a writer,
    /// so its tombstone stands for the value that expired.
    pub(crate) fn version(&self) -> i64 {
        self.expired_timestamp().unwrap_or_else(|| self.timestamp())
    }

    #[inline(always)]
    pub(crate) fn deadline(&self) -> Option<Deadline> {
        let time = self.expires()?;
        let fixed = self.bytes[5] != self.timestamp() as u8;
        Some(if fixed { Deadline::Fixed(time) } else { Deadline::AfterAppend(time) })
    }

    /// A copy of the record whose time to live ends `by` ms later. `None` if that changes nothing.
    pub(crate) fn with_ttl_shifted(&self, by: i64) -> Option<Vec<u8>> {
        let Deadline::AfterAppend(end) = self.deadline().filter(|_| by != 0)? else { return None };
        let at = self.layout.extras as usize + if self.has(WIDE_TIMESTAMP) { 8 } else { 0 };
        let mut bytes = self.bytes.to_vec();
        bytes[at..at + 8].copy_from_slice(&end.saturating_add(by).to_le_bytes());
        write_checksum(&mut bytes);
        Some(bytes)
    }

    #[inline]
    pub(crate) fn tag(&self) -> Option<&'a str> {
        if self.has(TAG) { self.extras().ok()?.tag } else { None }
    }

    pub(crate) fn headers(&self) -> Headers<'a> {
        self.extras().unwrap_or_default().headers
    }

    fn extras(self) -> DecodeResult<Extras<'a>> {
        let mut reader = Reader(&self.bytes[self.layout.extras as usize..]);
        let mut time =
            |bit| self.has(bit).then(|| reader.u64().map(|time| time as i64)).transpose();
        let (timestamp, expires) = (time(WIDE_TIMESTAMP)?, time(EXPIRY)?);
        let tag = self.has(TAG).then(|| reader.text()).transpose()?;
        Ok(Extras { timestamp, expires, tag, headers: Headers(reader) })
    }

    fn check_extras(self) -> DecodeResult<()> {
        let mut headers = self.extras()?.headers;
        headers.by_ref().for_each(drop);
        require(headers.0.0.is_empty(), "a message's headers are malformed")
    }
}
