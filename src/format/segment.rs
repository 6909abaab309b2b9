//! A segment's name, its header, and the summary of it that the manifest keeps.
//!
//! A segment is a header of [`HEADER_LEN`] bytes, then batches in offset order.

use std::fmt;

use super::batch::{BatchHeader, OffsetTime, TombstoneStats};
use super::wire::{Put, Reader, require, wire_struct, wire_value};
use super::{DecodeError, DecodeResult, envelope};

const MAGIC: [u8; 4] = *b"LWsg";
pub(crate) const HEADER_LEN: u64 = envelope::OVERHEAD as u64 + 9 * 8;

/// Identifies a segment within its queue. No two segments that a manifest has listed share an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SegmentId {
    /// Counts the segments that appends have created. A rewritten segment keeps its first input's.
    pub sequence: u64,
    /// Zero for an appended segment. Otherwise it counts the queue's rewritten segments.
    pub rewrite: u64,
}

impl SegmentId {
    pub(crate) fn file_name(self) -> String {
        format!("{self}.seg")
    }

    pub(crate) fn index_name(self) -> String {
        format!("{self}.idx")
    }

    /// Parses a file name that has this extension.
    pub(crate) fn parse(name: &str, extension: &str) -> Option<Self> {
        let stem = name.strip_suffix(extension)?;
        let (sequence, rewrite) = stem.split_once('-').unwrap_or((stem, "0"));
        let id = Self { sequence: sequence.parse().ok()?, rewrite: rewrite.parse().ok()? };
        (id.to_string() == stem && id.sequence.max(id.rewrite) < super::OFFSET_LIMIT).then_some(id)
    }
}

impl fmt::Display for SegmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rewrite {
            0 => write!(f, "{:08}", self.sequence),
            rewrite => write!(f, "{:08}-{rewrite}", self.sequence),
        }
    }
}

/// How a segment was created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SegmentOrigin {
    /// By appends. `previous_len` is the final length of the segment before it, if there was one.
    Appended { previous_len: Option<u64> },
    /// By a rewrite. From its base up to `end`, it replaces all files with a lower rewrite number.
    Rewritten { end: u64 },
    /// As a copy of data that may not have been synced. Like a rewrite, it replaces older files.
    Recovered { end: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentHeader {
    /// The queue's random id.
    pub queue_id: u64,
    pub id: SegmentId,
    /// A random number for this file, which seeds its batches' checksums.
    pub salt: u64,
    /// No offset in it is lower.
    pub base: u64,
    /// The manifest's generation when the file was created. An older manifest has lost an edit.
    pub generation: u64,
    pub origin: SegmentOrigin,
}

impl SegmentHeader {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (origin, detail) = match self.origin {
            SegmentOrigin::Appended { previous_len } => (0, previous_len.unwrap_or(0)),
            SegmentOrigin::Rewritten { end } => (1, end),
            SegmentOrigin::Recovered { end } => (2, end),
        };
        let Self { queue_id, id, salt, base, generation, .. } = *self;
        let fields = [queue_id, id.sequence, id.rewrite, salt, base, generation, origin, detail, 0];
        envelope::encode(MAGIC, |out| fields.into_iter().for_each(|field| out.put_u64(field)))
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let mut reader = envelope::decode(MAGIC, bytes)?;
        let queue_id = reader.u64()?;
        let id = SegmentId { sequence: reader.u64()?, rewrite: reader.u64()? };
        let (salt, base, generation) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let (origin, detail) = (reader.u64()?, reader.u64()?);
        let origin = match (origin, detail) {
            (0, len) => SegmentOrigin::Appended { previous_len: (len != 0).then_some(len) },
            (1, end) => SegmentOrigin::Rewritten { end },
            (2, end) => SegmentOrigin::Recovered { end },
            _ => return Err(DecodeError::Malformed("the segment's origin is unknown")),
        };
        let greatest = [id.sequence, id.rewrite, base, generation, detail].into_iter().max();
        require(greatest < Some(super::OFFSET_LIMIT), "a number in the header is too large")?;
        Ok(Self { queue_id, id, salt, base, generation, origin })
    }

    /// Reads the salt field of a header that does not decode.
    pub(crate) fn unchecked_salt(bytes: &[u8; HEADER_LEN as usize]) -> u64 {
        Reader(&bytes[envelope::HEAD + 3 * 8..]).u64().unwrap_or(0)
    }
}

/// Totals over a segment's batch headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SegmentSummary {
    /// The bytes in use, the header included. The file may be longer.
    pub len: u64,
    /// The offset after its last one.
    pub end: u64,
    pub messages: u64,
    /// The bytes of its records, decompressed.
    pub record_bytes: u64,
    /// The append times of its first and last batches.
    pub first_time: u64,
    pub last_time: u64,
    pub max_timestamp: i64,
    pub tombstones: Option<TombstoneStats>,
    pub min_expiry: Option<i64>,
    pub kinds: BatchKinds,
}

/// What a segment's batches carry besides messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BatchKinds {
    /// Whether any has a leader epoch, a producer, a host's value or a transaction.
    pub has_append_history: bool,
    /// Whether any is a part of a transaction.
    pub has_parts: bool,
    pub markers: u32,
}

impl SegmentSummary {
    pub(crate) fn empty(base: u64) -> Self {
        Self { len: HEADER_LEN, end: base, max_timestamp: i64::MIN, ..Self::default() }
    }

    #[inline]
    pub(crate) fn add(&mut self, batch: &BatchHeader) {
        if self.len == HEADER_LEN {
            self.first_time = batch.time;
        }
        self.len += batch.len();
        self.end = batch.end();
        self.messages += u64::from(batch.count);
        self.record_bytes += u64::from(batch.payload_len - batch.gaps_len);
        self.last_time = batch.last_time();
        if batch.count != 0 {
            self.max_timestamp = self.max_timestamp.max(batch.max_timestamp);
        }
        if let Some(TombstoneStats { count, first }) = batch.tombstones {
            let first =
                OffsetTime { offset: batch.base + first.offset, time: batch.time + first.time };
            self.tombstones.get_or_insert(TombstoneStats { count: 0, first }).count += count;
        }
        if let Some(expiry) = batch.min_expiry {
            self.min_expiry = Some(self.min_expiry.map_or(expiry, |min| min.min(expiry)));
        }
        self.kinds.has_append_history |=
            batch.leader_epoch != 0 || batch.producer.is_some() || batch.host_value_len.is_some();
        if let Some(tag) = &batch.transaction {
            self.kinds.has_append_history = true;
            self.kinds.has_parts |= tag.marker().is_none();
            self.kinds.markers += u32::from(tag.marker().is_some());
        }
    }
}

wire_struct!(SegmentId { sequence, rewrite });
// One varint, of which the first release writes only the lowest bit.
wire_value!(
    BatchKinds,
    |out, it| out.put_varint(
        u64::from(it.markers) << 2
            | u64::from(it.has_parts) << 1
            | u64::from(it.has_append_history)
    ),
    |reader| reader.varint().map(|bits| Self {
        has_append_history: bits & 1 != 0,
        has_parts: bits & 2 != 0,
        markers: (bits >> 2) as u32,
    })
);
wire_struct!(SegmentSummary {
    len, end, messages, record_bytes, first_time, last_time, max_timestamp,
    tombstones, min_expiry, kinds,
} check |summary| {
    let tombstones = summary.tombstones.map_or(0, |tombstones| tombstones.count);
    let valid = summary.len >= HEADER_LEN
        && summary.len.max(summary.messages).max(tombstones) <= u32::MAX.into()
        && summary.record_bytes < 1 << 48;
    require(valid, "a segment's summary is impossible")
});
