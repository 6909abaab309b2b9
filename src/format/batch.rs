//! A batch: the unit that is checksummed, compressed and replicated.
//!
//! ```text
//!  0 header sum 4 | flags 2 | header length 2 | body length 4 | body CRC-32 4
//! 16 base offset 8 | append time 8 | greatest timestamp 8 | count 4 | synced length 4 | epoch 4
//! 52 optional fields, as varints, in the order of their flags
//!    body: [host's value] payload        payload, perhaps compressed: records [gaps]
//! ```
//!
//! The header has its own checksum, so a writer can encode the body outside the append lock and
//! assign the offsets inside it, and a seek reads only headers. That checksum is seeded with the
//! segment's salt and the batch's position in the file, so a batch is valid nowhere else.
//!
//! A large append is stored as several batches, all but the last flagged as continued. Recovery
//! keeps all of them or none.

use std::borrow::Cow;
use std::sync::LazyLock;

use bytes::Bytes;

use super::record::{self, Record};
use super::transaction::{Marker, TransactionTag};
use super::wire::{Put, Reader, require, wire_struct};
use super::{DecodeError, DecodeResult, OFFSET_LIMIT, compression, short_checksum};
use crate::config::Compression;

pub(crate) const FIXED_LEN: usize = 52;
pub(crate) const MAX_HEADER_LEN: usize = 256;
/// The limit on a body, and on a decompressed payload. It is a little above the largest message.
pub(crate) const MAX_BODY_LEN: u32 = 65 << 20;

/// Creating a hasher detects CPU features, which costs as much as a small batch, so this is cloned.
static CRC: LazyLock<crc32fast::Hasher> = LazyLock::new(crc32fast::Hasher::new);

const CODEC: u16 = 0b11;
const GAPS: u16 = 1 << 2;
const TOMBSTONES: u16 = 1 << 3;
const EXPIRY: u16 = 1 << 4;
const PRODUCER: u16 = 1 << 5;
const HOST_VALUE: u16 = 1 << 6;
const CONTINUED: u16 = 1 << 7;
/// Two bits, for the kind of a [`TransactionTag`].
const TRANSACTION_SHIFT: u16 = 8;
const TRANSACTION: u16 = 0b11 << TRANSACTION_SHIFT;
/// Flags that a reader must refuse if it does not know them. The top four flags can be ignored.
const RESERVED: u16 = 0x0c00;

/// Identifies a batch of an idempotent producer, so that a retry is not appended twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct ProducerSequence {
    /// Chosen by the host, and unique to the producer.
    pub id: u64,
    /// Increases when the producer restarts, which fences its earlier instance.
    pub epoch: u16,
    /// The number of the batch's first message among all that this producer has sent to the queue
    /// in this epoch. It starts at 0 and wraps at 2³¹, as Kafka's does.
    pub sequence: u32,
}

/// A message's offset and append time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OffsetTime {
    pub offset: u64,
    pub time: u64,
}

/// The tombstones of a batch or a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TombstoneStats {
    pub count: u64,
    pub first: OffsetTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BatchHeader {
    pub base: u64,
    /// How many offsets it covers. More than `count` where there are gaps.
    pub span: u64,
    pub count: u32,
    /// The append time of its first message, and how much later that of its last one is.
    pub time: u64,
    pub time_span: u64,
    pub max_timestamp: i64,
    /// The file's synced length when the batch was written. Recovery treats a bad batch below it as
    /// damage, not as a torn write. It is never replicated.
    pub synced_len: u32,
    pub leader_epoch: u32,
    pub codec: Compression,
    /// The flags for its optional fields, and any ignorable flags that this release does not know.
    pub flags: u16,
    pub header_len: u16,
    pub body_len: u32,
    pub body_crc: u32,
    /// The payload's length once decompressed, and how much of that is the list of gaps.
    pub payload_len: u32,
    pub gaps_len: u32,
    /// The first tombstone's offset and time are relative to `base` and `time`.
    pub tombstones: Option<TombstoneStats>,
    pub min_expiry: Option<i64>,
    /// Set on the last batch of an idempotent append, with the message count of the whole append.
    pub producer: Option<(ProducerSequence, u32)>,
    pub host_value_len: Option<u32>,
    pub transaction: Option<TransactionTag>,
    pub continued: bool,
}

#[inline(always)]
pub(crate) fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = CRC.clone();
    crc.update(bytes);
    crc.finalize()
}

/// The seed of the header checksum of the batch at byte `pos` of a segment.
#[inline]
pub(crate) fn checksum_seed(salt: u64, pos: u64) -> u64 {
    salt.wrapping_add(pos)
}

/// Verifies that `bytes`, which are from byte `pos` of a segment, are whole and intact batches.
/// Returns the append time of the first.
pub(crate) fn verify_all(bytes: &[u8], salt: u64, pos: u64) -> DecodeResult<Option<u64>> {
    let (mut reader, mut first_time) = (Reader(bytes), None);
    while !reader.0.is_empty() {
        let at = pos + (bytes.len() - reader.0.len()) as u64;
        let header = BatchHeader::decode(reader.0, checksum_seed(salt, at))?;
        header.check_body(&reader.take(header.len() as usize)?[header.header_len.into()..])?;
        first_time = first_time.or(Some(header.time));
    }
    Ok(first_time)
}

impl BatchHeader {
    pub(crate) fn end(&self) -> u64 {
        self.base + self.span
    }

    /// Its length in the file.
    pub(crate) fn len(&self) -> u64 {
        u64::from(self.header_len) + u64::from(self.body_len)
    }

    pub(crate) fn last_time(&self) -> u64 {
        self.time + self.time_span
    }

    #[inline]
    pub(crate) fn marker(&self) -> Option<&Marker> {
        self.transaction.as_ref()?.marker()
    }

    /// Appends the optional fields to `out`, and sets `flags` and `header_len` to match.
    #[inline(always)]
    pub(crate) fn encode_optional(&mut self, out: &mut Vec<u8>) {
        let (start, mut flags) = (out.len(), 0);
        let mut put = |flag: u16, values: &[u64]| {
            flags |= flag;
            values.iter().for_each(|value| out.put_varint(*value));
        };
        match self.codec {
            Compression::None => {}
            Compression::Lz4 => put(1, &[self.payload_len.into()]),
            Compression::Zstd => put(2, &[self.payload_len.into()]),
        }
        if self.gaps_len != 0 || self.span != u64::from(self.count) {
            put(GAPS, &[self.span, self.time_span, self.gaps_len.into()]);
        }
        if let Some(TombstoneStats { count, first }) = self.tombstones {
            put(TOMBSTONES, &[count, first.offset, first.time]);
        }
        if let Some(expiry) = self.min_expiry {
            put(EXPIRY, &[expiry as u64]);
        }
        if let Some((ProducerSequence { id, epoch, sequence }, count)) = self.producer {
            put(PRODUCER, &[id, epoch.into(), sequence.into(), count.into()]);
        }
        if let Some(len) = self.host_value_len {
            put(HOST_VALUE, &[len.into()]);
        }
        if let Some(tag) = &self.transaction {
            tag.encode(self.base, |kind, values| put(kind << TRANSACTION_SHIFT, values));
        }
        (self.flags, self.header_len) = (flags, (FIXED_LEN + out.len() - start) as u16);
    }

    /// Writes the fixed fields and the checksum into `bytes`, which has the optional fields.
    #[inline(always)]
    pub(crate) fn write_to(&self, bytes: &mut [u8], seed: u64) {
        // The words are aligned as the checksum reads them, so it need not wait for the stores.
        let word = |low: u32, high: u32| (u64::from(low) | u64::from(high) << 32).to_le_bytes();
        let flags = self.flags | if self.continued { CONTINUED } else { 0 };
        let Self { base, time, max_timestamp, .. } = *self;
        let words = [
            word(u32::from(flags) | u32::from(self.header_len) << 16, self.body_len),
            word(self.body_crc, base as u32),
            word((base >> 32) as u32, time as u32),
            word((time >> 32) as u32, max_timestamp as u32),
            word((max_timestamp >> 32) as u32, self.count),
            word(self.synced_len, self.leader_epoch),
        ];
        let header = &mut bytes[..self.header_len.into()];
        header[4..FIXED_LEN].as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, it)| *to = it);
        let sum = match header.len() {
            FIXED_LEN => short_checksum(words.as_flattened(), seed),
            _ => short_checksum(&header[4..], seed),
        };
        header[..4].copy_from_slice(&sum.to_le_bytes());
    }

    /// Decodes and verifies the header at the start of `bytes`.
    #[inline]
    pub(crate) fn decode(bytes: &[u8], seed: u64) -> DecodeResult<Self> {
        let mut reader = Reader(bytes);
        let (sum, flags, header_len) = (reader.u32()?, reader.u16()?, reader.u16()?);
        if !(FIXED_LEN..=MAX_HEADER_LEN).contains(&header_len.into()) {
            return Err(DecodeError::Checksum);
        }
        let whole = bytes.get(..header_len.into()).ok_or(DecodeError::Truncated)?;
        if sum != short_checksum(&whole[4..], seed) {
            return Err(DecodeError::Checksum);
        }
        let mut reader = Reader(&whole[8..]);
        let mut header = Self {
            header_len,
            body_len: reader.u32()?,
            body_crc: reader.u32()?,
            base: reader.u64()?,
            time: reader.u64()?,
            max_timestamp: reader.u64()? as i64,
            count: reader.u32()?,
            synced_len: reader.u32()?,
            leader_epoch: reader.u32()?,
            ..Self::default()
        };
        (header.span, header.payload_len) = (header.count.into(), header.body_len);
        if flags != 0 {
            header.decode_optional(flags, reader)?;
        }
        require(header.is_consistent(), "a batch's header contradicts itself")?;
        Ok(header)
    }

    fn decode_optional(&mut self, flags: u16, mut reader: Reader<'_>) -> DecodeResult<()> {
        if flags & RESERVED != 0 || flags & CODEC == CODEC {
            return Err(DecodeError::UnknownFlags(flags & (RESERVED | CODEC)));
        }
        if flags & CODEC != 0 {
            self.codec = if flags & CODEC == 1 { Compression::Lz4 } else { Compression::Zstd };
            self.payload_len = reader.number()?;
        }
        if flags & GAPS != 0 {
            (self.span, self.time_span) = (reader.offset()?, reader.offset()?);
            self.gaps_len = reader.number()?;
        }
        if flags & TOMBSTONES != 0 {
            let count = reader.varint()?;
            let first = OffsetTime { offset: reader.varint()?, time: reader.varint()? };
            let inside = first.offset < self.span && first.time <= self.time_span;
            require(inside && count <= self.count.into(), "a tombstone is outside its batch")?;
            self.tombstones = Some(TombstoneStats { count, first });
        }
        if flags & EXPIRY != 0 {
            self.min_expiry = Some(reader.varint()? as i64);
        }
        if flags & PRODUCER != 0 {
            let (id, epoch, sequence) = (reader.varint()?, reader.number()?, reader.number()?);
            self.producer = Some((ProducerSequence { id, epoch, sequence }, reader.number()?));
        }
        if flags & HOST_VALUE != 0 {
            let len = reader.number()?;
            require(len <= self.body_len, "a host's value passes its batch")?;
            self.host_value_len = Some(len);
            if self.codec == Compression::None {
                self.payload_len -= len;
            }
        }
        if flags & TRANSACTION != 0 {
            let kind = (flags & TRANSACTION) >> TRANSACTION_SHIFT;
            let tag = TransactionTag::decode(kind, self.base, &mut reader)?;
            let shape =
                if tag.marker().is_some() { (0, 1) } else { (self.count, self.count.into()) };
            require(shape == (self.count, self.span), "a transaction's batch has a gap")?;
            self.transaction = Some(tag);
        }
        (self.flags, self.continued) = (flags & !CONTINUED, flags & CONTINUED != 0);
        Ok(())
    }

    #[inline]
    fn is_consistent(&self) -> bool {
        let min_len = u64::from(self.count) * record::MIN_LEN as u64 + u64::from(self.gaps_len);
        self.body_len.max(self.payload_len) <= MAX_BODY_LEN
            && min_len <= self.payload_len.into()
            && self.span >= self.count.max(1).into()
            && self.base.saturating_add(self.span) < OFFSET_LIMIT
            && self.time.saturating_add(self.time_span) < OFFSET_LIMIT
    }

    #[inline]
    pub(crate) fn check_body(&self, body: &[u8]) -> DecodeResult<()> {
        if crc32(body) == self.body_crc { Ok(()) } else { Err(DecodeError::Checksum) }
    }

    /// The host's value in a verified body.
    pub(crate) fn host_value<'a>(&self, body: &'a [u8]) -> Option<&'a [u8]> {
        body.get(..self.host_value_len? as usize)
    }

    /// The payload of a verified body. Only a compressed one is copied.
    #[inline]
    pub(crate) fn payload(&self, mut body: Bytes) -> DecodeResult<Bytes> {
        bytes::Buf::advance(&mut body, self.host_value_len.unwrap_or(0) as usize);
        match self.codec {
            Compression::None => Ok(body),
            codec => {
                compression::decompress(codec, &body, self.payload_len as usize).map(Bytes::from)
            }
        }
    }

    /// [`Self::payload`] of a borrowed body.
    #[inline]
    pub(crate) fn payload_in<'a>(&self, body: &'a [u8]) -> DecodeResult<Cow<'a, [u8]>> {
        let stored = &body[self.host_value_len.unwrap_or(0) as usize..];
        match self.codec {
            Compression::None => Ok(stored.into()),
            codec => {
                compression::decompress(codec, stored, self.payload_len as usize).map(Cow::from)
            }
        }
    }

    /// Calls `visit` for each message of the payload, in order.
    ///
    /// The list of gaps has a varint for each message: the offsets skipped before it, doubled, plus
    /// one if a second varint follows with the increase in append time.
    #[inline(always)]
    pub(crate) fn for_each_entry<'a>(
        &self,
        payload: &'a [u8],
        mut visit: impl FnMut(BatchEntry<'a>),
    ) -> DecodeResult<()> {
        let records_len =
            payload.len().checked_sub(self.gaps_len as usize).ok_or(DecodeError::Truncated)?;
        let (mut rest, gaps) = payload.split_at(records_len);
        let mut gaps = Reader(gaps);
        let (mut offset, mut time) = (self.base, self.time);
        for _ in 0..self.count {
            if self.gaps_len != 0 {
                let gap = gaps.varint()?;
                offset += gap >> 1;
                if gap & 1 != 0 {
                    time = time.saturating_add(gaps.varint()?);
                }
                let inside = offset < self.end() && time <= self.last_time();
                require(inside, "a message is outside its batch")?;
            }
            let record = Record::parse(rest)?;
            let payload_pos = (records_len - rest.len()) as u32;
            visit(BatchEntry { offset, time, payload_pos, record });
            rest = &rest[record.bytes.len()..];
            offset += 1;
        }
        require(rest.is_empty(), "a batch holds more than its messages")
    }
}

/// A message of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchEntry<'a> {
    pub offset: u64,
    pub time: u64,
    /// Where its record starts in the payload.
    pub payload_pos: u32,
    pub record: Record<'a>,
}

wire_struct!(OffsetTime { offset, time });
wire_struct!(TombstoneStats { count, first });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_is_stamped_again_keeps_every_field_and_the_flags_that_it_ignores() {
        for min_expiry in [None, Some(5)] {
            let mut header = BatchHeader {
                base: 0x1122_3344_5566_7788,
                time: 0x0102_0304_0506_0708,
                max_timestamp: -0x0a0b_0c0d_0e0f_1011,
                continued: true,
                min_expiry,
                ..BatchHeader::default()
            };
            (header.span, header.count, header.synced_len, header.leader_epoch) = (3, 3, 4, 5);
            (header.body_len, header.payload_len, header.body_crc) = (60, 60, 0xdead_beef);
            let mut bytes = vec![0; FIXED_LEN];
            header.encode_optional(&mut bytes);
            header.flags |= 0x8000;
            header.write_to(&mut bytes, 1);
            BatchHeader::decode(&bytes, 1).unwrap().write_to(&mut bytes, 2);
            assert_eq!(BatchHeader::decode(&bytes, 2), Ok(header));
            assert_eq!(BatchHeader::decode(&bytes, 1), Err(DecodeError::Checksum));
        }
    }
}
