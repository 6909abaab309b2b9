//! A run of the key index, `*.keys`: the latest message of each key in a range of offsets.
//!
//! ```text
//! header | directory: for each bucket, first entry 4 and checksum 4; then the entry count 4
//!        | entries, 16 bytes each, sorted by hash
//! entry: hash 36 bits | offset from the run's base 48 | size 11 | tombstone 1 | hint 32
//! ```
//!
//! An entry holds no key. Different keys with one hash have an entry each, and a lookup compares the
//! key in the log. Each bucket has its own checksum, so a lookup checks only what it uses. An
//! [ordered part](super::key_tree) may follow.

use std::ops::Range;

use super::batch::BatchHeader;
use super::wire::{Fixed, Put, Reader, require, wire_struct};
use super::{DecodeResult, envelope, short_checksum};
use crate::config::Compression;
use crate::disk::Address;

const MAGIC: [u8; 4] = *b"LWky";
pub(crate) const HEADER_LEN: u64 = 128;
pub(crate) const ENTRY_LEN: usize = 16;
pub(crate) const HASH_BITS: u32 = 36;
/// A run's offsets lie less than this far from its base.
pub(crate) const MAX_SPAN: u64 = 1 << 48;
/// Where a packed entry has its offset.
pub(crate) const OFFSET_SHIFT: u32 = 44;
pub(crate) const MAX_ENTRIES: u64 = u32::MAX as u64;
const ENTRIES_PER_BUCKET: u64 = 8;

/// Where in its segment a message was when it was indexed: at the byte of its record or, with the
/// top bit set, in the compressed batch at that byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hint(u32);

impl Hint {
    /// The offset index must find the message.
    pub(crate) const NONE: Self = Self(u32::MAX);
    const BATCH: u32 = 1 << 31;

    /// For the record at `payload_pos` in the payload of the batch at byte `file_pos`.
    #[inline]
    pub(crate) fn new(header: &BatchHeader, file_pos: u64, payload_pos: u32) -> Self {
        let end = file_pos + header.len();
        match header.codec {
            _ if end >= Self::BATCH.into() => Self::NONE,
            Compression::None => Self(end as u32 - header.payload_len + payload_pos),
            _ => Self(Self::BATCH | file_pos as u32),
        }
    }

    #[inline]
    pub(crate) fn record(self) -> Option<u32> {
        (self.0 < Self::BATCH).then_some(self.0)
    }

    #[inline]
    pub(crate) fn batch(self) -> Option<u32> {
        self.0.checked_sub(Self::BATCH).filter(|_| self != Self::NONE)
    }
}

/// Where the latest message of some key is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KeyEntry {
    /// The top [`HASH_BITS`] of the key's hash.
    pub hash: u64,
    pub offset: u64,
    /// The record's length, to within 2%.
    pub size: u32,
    pub tombstone: bool,
    pub hint: Hint,
}

impl KeyEntry {
    /// Packs it so that packed entries sort by hash, then by offset.
    #[inline]
    pub(crate) fn pack(&self, base: u64) -> u128 {
        // The size is a float: six significant bits, and how far to shift them.
        let shift = (32 - self.size.leading_zeros()).saturating_sub(6);
        let size = shift << 6 | self.size >> shift;
        let low = u64::from(size) << 33 | u64::from(self.tombstone) << 32 | u64::from(self.hint.0);
        u128::from(self.hash) << 92
            | u128::from(self.offset - base) << OFFSET_SHIFT
            | u128::from(low)
    }

    #[inline]
    pub(crate) fn unpack(packed: u128, base: u64) -> Self {
        let (digits, shift) = ((packed >> 33) as u32 & 63, (packed >> 39) as u32 & 31);
        Self {
            hash: (packed >> 92) as u64,
            offset: base + ((packed >> OFFSET_SHIFT) as u64 & (MAX_SPAN - 1)),
            size: digits << shift | (1 << shift) >> 1,
            tombstone: packed >> 32 & 1 != 0,
            hint: Hint(packed as u32),
        }
    }
}

/// The usual results of looking a hash up in a run.
pub(crate) enum RunLookup {
    None,
    One(KeyEntry),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RunHeader {
    /// Binds the run to its queue and to the store's hash function.
    pub owner: u64,
    /// Seeds the buckets' checksums.
    pub salt: u64,
    pub offsets: Range<u64>,
    /// The offset that entries are relative to. None is lower.
    pub base: u64,
    /// Hints are valid in segments whose rewrite number is at most this.
    pub rewrites: u64,
    pub buckets: u64,
    pub entries: u64,
    /// How many hints were already out of date when the run was made.
    pub stale_hints: u64,
    /// If some of its messages were not yet synced, the queue's loss epoch at that time. A later
    /// loss of any of them voids the run.
    pub unsynced_in_epoch: Option<u64>,
}

impl RunHeader {
    pub(crate) fn buckets_for(entries: u64) -> u64 {
        entries.div_ceil(ENTRIES_PER_BUCKET).max(1)
    }

    #[inline]
    pub(crate) fn bucket_of(&self, hash: u64) -> u64 {
        ((u128::from(hash) * u128::from(self.buckets)) >> HASH_BITS) as u64
    }

    /// The file position of a bucket's directory slot.
    #[inline]
    pub(crate) fn bucket_at(&self, bucket: u64) -> u64 {
        HEADER_LEN + bucket * 8
    }

    /// The file position of an entry.
    #[inline]
    pub(crate) fn entry_at(&self, entry: u64) -> u64 {
        (self.bucket_at(self.buckets) + 4).next_multiple_of(64) + entry * ENTRY_LEN as u64
    }

    /// Where its entries end.
    pub(crate) fn entries_end(&self) -> u64 {
        self.entry_at(self.entries)
    }

    #[inline]
    pub(crate) fn bucket_sum(&self, bucket: u64, entries: &[u8]) -> u32 {
        // Only short inputs take a seed cheaply, so the seed is mixed in afterwards.
        short_checksum(entries, 0)
            ^ ((self.salt ^ bucket).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }

    /// Decodes the 12 bytes at a directory slot into its entries' byte range and their checksum.
    #[inline]
    pub(crate) fn read_bucket(&self, directory: &[u8]) -> DecodeResult<(Range<u64>, u32)> {
        let mut reader = Reader(directory);
        let (first, sum, end) = (reader.u32()?, reader.u32()?, reader.u32()?);
        require(first <= end && u64::from(end) <= self.entries, "a bucket is out of range")?;
        Ok((self.entry_at(first.into())..self.entry_at(end.into()), sum))
    }

    /// Starts to load a hash's slot, and without waiting for that, its entries. It guesses their
    /// place from a few slots that all lookups read, which therefore stay in the processor's cache.
    #[inline(always)]
    pub(crate) fn prefetch_bucket(&self, file: &[u8], hash: u64) -> Option<()> {
        let bucket = self.bucket_of(hash);
        // An odd number of cache lines, so that those slots use all of the cache's sets.
        const STRIDE: u64 = 40;
        Address::of(file).add(self.bucket_at(bucket) as usize).prefetch(11);
        let first_entry = |bucket: u64| {
            let slot = file.get(self.bucket_at(bucket) as usize..)?.first_chunk()?;
            Some(u64::from(u32::from_le_bytes(*slot)))
        };
        let (below, past) = (bucket / STRIDE * STRIDE, bucket % STRIDE);
        let (low, high) = (first_entry(below)?, first_entry(self.buckets.min(below + STRIDE))?);
        let guess = self.entry_at(low + high.checked_sub(low)? * past / STRIDE) as usize;
        Address::of(file).add(guess.saturating_sub(128)).prefetch(384);
        Some(())
    }

    /// Looks `hash` up in the whole `file`. `None` if it has several entries, or a check fails.
    #[inline]
    pub(crate) fn lookup(&self, file: &[u8], hash: u64) -> Option<RunLookup> {
        let bucket = self.bucket_of(hash);
        let (range, sum) = self.read_bucket(file.get(self.bucket_at(bucket) as usize..)?).ok()?;
        let entries = file.get(range.start as usize..range.end as usize)?;
        let all = entries.as_chunks().0.iter().map(|packed| u128::from_le_bytes(*packed));
        // Counting is branch-free, so the bucket's content causes no misprediction.
        let (count, last) = all.fold((0, 0), |(count, last), packed| {
            let same = (packed >> 92) as u64 == hash;
            (count + u32::from(same), if same { packed } else { last })
        });
        let matches = match count {
            0 => RunLookup::None,
            _ => RunLookup::One(KeyEntry::unpack(last, self.base)),
        };
        (count < 2 && self.bucket_sum(bucket, entries) == sum).then_some(matches)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = envelope::encode(MAGIC, |out| {
            out.put(self);
            self.unsynced_in_epoch.into_iter().for_each(|epoch| out.put_u64(epoch));
        });
        out.resize(HEADER_LEN as usize, 0);
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        let mut reader = envelope::decode(MAGIC, bytes)?;
        let header = reader.get()?;
        Ok(Self { unsynced_in_epoch: reader.u64().ok(), ..header })
    }
}

wire_struct!(RunHeader {
    owner as Fixed, salt as Fixed, offsets as Fixed, base as Fixed,
    rewrites as Fixed, buckets as Fixed, entries as Fixed, stale_hints as Fixed,
} skip unsynced_in_epoch check |header| {
    let Range { start, end } = header.offsets;
    let valid = [start, header.base, end, super::OFFSET_LIMIT].is_sorted()
        && (1..=MAX_ENTRIES).contains(&header.buckets)
        && [header.stale_hints, header.entries, MAX_ENTRIES].is_sorted();
    require(valid, "the run's header is impossible")
});
