//! Encodes messages into batches.

use std::ops::Range;

use super::batch::{
    self, BatchEntry, BatchHeader, FIXED_LEN, OffsetTime, ProducerSequence, TombstoneStats,
};
use super::compression;
use super::record::{self, Deadline, RecordFields};
use super::transaction::TransactionTag;
use super::wire::Put;
use crate::config::Compression;

/// Builds one batch at a time, of either new messages or stored ones, but not both.
///
/// The batch is built in place at the end of an [`EncodedBatches`], which nothing else may change
/// until it is finished. Most batches need only the fixed header, so their records are never moved.
#[derive(Default)]
pub(crate) struct BatchBuilder {
    header: BatchHeader,
    /// Where its records start, and how many bytes they are so far.
    start: usize,
    len: usize,
    gaps: Vec<u8>,
    scratch: Vec<u8>,
    /// Where each new record ends.
    ends: Vec<usize>,
}

/// What a batch carries besides messages.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchAttributes<'a> {
    pub leader_epoch: u32,
    pub producer: Option<(ProducerSequence, u32)>,
    pub host_value: Option<&'a [u8]>,
    pub transaction: Option<TransactionTag>,
    pub continued: bool,
}

impl<'a> BatchAttributes<'a> {
    /// The attributes of a stored batch.
    pub(crate) fn of(header: &BatchHeader, body: &'a [u8]) -> Self {
        let BatchHeader { leader_epoch, producer, transaction, continued, .. } = *header;
        Self { leader_epoch, producer, host_value: header.host_value(body), transaction, continued }
    }
}

/// Consecutive batches whose headers are not yet written into `bytes`.
#[derive(Clone, Default)]
pub(crate) struct EncodedBatches {
    pub bytes: Vec<u8>,
    pub headers: Vec<BatchHeader>,
}

impl BatchBuilder {
    /// The bytes of the records so far.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn begin(&mut self, out: &mut EncodedBatches) {
        out.bytes.extend_from_slice(&[0; FIXED_LEN]);
        self.start = out.bytes.len();
    }

    /// Adds a new message, which takes the next offset.
    #[inline(always)]
    pub(crate) fn add(&mut self, fields: &RecordFields<'_>, out: &mut EncodedBatches) {
        if self.header.count == 0 {
            self.begin(out);
        }
        fields.encode(&mut out.bytes, &mut self.scratch);
        self.ends.push(out.bytes.len());
        self.len = out.bytes.len() - self.start;
        let tombstone = fields.key.is_some() && fields.value.is_none();
        let expires = fields.expires.filter(|_| !tombstone).map(Deadline::time);
        self.update_header(fields.timestamp, expires, tombstone);
    }

    /// Adds a stored message, which keeps its offset and append time.
    #[inline]
    pub(crate) fn add_existing(&mut self, entry: BatchEntry<'_>, out: &mut EncodedBatches) {
        let BatchEntry { offset, time, record, .. } = entry;
        if self.header.count == 0 {
            (self.header.base, self.header.time) = (offset, time);
            self.begin(out);
        }
        let header = &mut self.header;
        let (gap, later) = (offset - header.end(), time.saturating_sub(header.last_time()));
        self.gaps.put_varint(gap << 1 | u64::from(later != 0));
        if later != 0 {
            self.gaps.put_varint(later);
        }
        header.span += gap;
        header.time_span += later;
        out.bytes.extend_from_slice(record.bytes);
        self.len += record.bytes.len();
        self.update_header(record.timestamp(), record.expires(), record.is_tombstone());
    }

    #[inline(always)]
    fn update_header(&mut self, timestamp: i64, expires: Option<i64>, tombstone: bool) {
        let header = &mut self.header;
        if header.count == 0 || timestamp > header.max_timestamp {
            header.max_timestamp = timestamp;
        }
        if let Some(expires) = expires {
            header.min_expiry = Some(header.min_expiry.map_or(expires, |min| min.min(expires)));
        }
        if tombstone {
            let first = OffsetTime { offset: header.span, time: header.time_span };
            header.tombstones.get_or_insert(TombstoneStats { count: 0, first }).count += 1;
        }
        header.count += 1;
        header.span += 1;
    }

    /// Completes the batch, unless it is empty.
    #[inline(always)]
    pub(crate) fn finish(
        &mut self,
        codec: Compression,
        attributes: BatchAttributes<'_>,
        out: &mut EncodedBatches,
    ) {
        let (header, bytes, start) = (&mut self.header, &mut out.bytes, self.start);
        if header.count == 0 {
            return;
        }
        let mut from = start;
        for &end in &self.ends {
            record::write_checksum(&mut bytes[from..end]);
            from = end;
        }
        if header.span != u64::from(header.count) || header.time_span != 0 {
            header.gaps_len = self.gaps.len() as u32;
            bytes.extend_from_slice(&self.gaps);
        }
        header.payload_len = (bytes.len() - start) as u32;
        if codec != Compression::None
            && let Some(compressed) = compression::compress(codec, &bytes[start..])
        {
            header.codec = codec;
            bytes.truncate(start);
            bytes.extend_from_slice(&compressed);
        }
        header.host_value_len = attributes.host_value.map(|value| value.len() as u32);
        (header.leader_epoch, header.producer) = (attributes.leader_epoch, attributes.producer);
        (header.transaction, header.continued) = (attributes.transaction, attributes.continued);
        self.scratch.clear();
        header.encode_optional(&mut self.scratch);
        let body = start + self.scratch.len();
        if body != start || attributes.host_value.is_some() {
            self.scratch.extend_from_slice(attributes.host_value.unwrap_or_default());
            insert(bytes, start, &self.scratch);
        }

        (header.body_crc, header.body_len) =
            (batch::crc32(&bytes[body..]), (bytes.len() - body) as u32);
        out.headers.push(std::mem::take(header));
        self.len = 0;
        self.gaps.clear();
        self.ends.clear();
    }
}

fn insert(bytes: &mut Vec<u8>, pos: usize, more: &[u8]) {
    let end = bytes.len();
    bytes.extend_from_slice(more);
    bytes.copy_within(pos..end, pos + more.len());
    bytes[pos..][..more.len()].copy_from_slice(more);
}

impl EncodedBatches {
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.headers.clear();
    }

    /// Adds a batch that is already encoded.
    pub(crate) fn push(&mut self, header: BatchHeader, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.headers.push(header);
    }

    /// Adds an empty batch, which only advances the end over `offsets`.
    pub(crate) fn push_gap(&mut self, offsets: Range<u64>, time: u64, leader_epoch: u32) {
        let (base, span) = (offsets.start, offsets.end - offsets.start);
        self.push_empty(BatchHeader { base, span, time, leader_epoch, ..Default::default() });
    }

    /// Adds a transaction's marker.
    pub(crate) fn push_marker(&mut self, tag: TransactionTag, at: OffsetTime, leader_epoch: u32) {
        let (base, time, transaction) = (at.offset, at.time, Some(tag));
        self.push_empty(BatchHeader {
            base,
            span: 1,
            time,
            leader_epoch,
            transaction,
            ..Default::default()
        });
    }

    /// The CRC of an empty body is zero.
    fn push_empty(&mut self, mut header: BatchHeader) {
        self.bytes.extend_from_slice(&[0; FIXED_LEN]);
        header.encode_optional(&mut self.bytes);
        self.headers.push(header);
    }

    /// Makes the last batch the end of its append, after a truncation has removed the rest.
    pub(crate) fn end_append(&mut self) {
        self.headers.last_mut().into_iter().for_each(|last| last.continued = false);
    }

    /// Splits it between appends into parts of at most `bytes`, or of one larger append.
    pub(crate) fn split_by_size(self, bytes: u64) -> Vec<Self> {
        if !self.bytes.is_empty() && self.bytes.len() as u64 <= bytes {
            return vec![self];
        }
        let (mut parts, mut rest) = (Vec::<Self>::new(), &self.bytes[..]);
        for append in self.headers.split_inclusive(|header| !header.continued) {
            let len: u64 = append.iter().map(BatchHeader::len).sum();
            let stored;
            (stored, rest) = rest.split_at(len as usize);
            match parts.last_mut().filter(|part| part.bytes.len() as u64 + len <= bytes) {
                Some(part) => {
                    part.bytes.extend_from_slice(stored);
                    part.headers.extend_from_slice(append);
                }
                None => parts.push(Self { bytes: stored.to_vec(), headers: append.to_vec() }),
            }
        }
        parts
    }

    /// Takes off the batches from the one with this index on.
    pub(crate) fn split_off(&mut self, index: usize) -> Self {
        let len: u64 = self.headers[..index].iter().map(BatchHeader::len).sum();
        Self { bytes: self.bytes.split_off(len as usize), headers: self.headers.split_off(index) }
    }

    /// Writes every header for the segment with this `salt`, with the first batch at byte `pos`.
    #[inline(always)]
    pub(crate) fn write_headers(&mut self, salt: u64, pos: u64, synced_len: u64) {
        let mut from = 0;
        for header in &mut self.headers {
            header.synced_len = synced_len as u32;
            let seed = batch::checksum_seed(salt, pos + from);
            header.write_to(&mut self.bytes[from as usize..], seed);
            from += header.len();
        }
    }

    /// Each batch's header and body.
    #[inline(always)]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&BatchHeader, &[u8])> {
        self.headers.iter().scan(0, |pos, header| {
            let body = *pos + usize::from(header.header_len);
            *pos += header.len() as usize;
            Some((header, &self.bytes[body..*pos]))
        })
    }
}
