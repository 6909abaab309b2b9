//! The ordered part of a run, which follows its last entry: two B-trees over whole keys. One has the
//! latest message of each key, and the other, for a topic that keeps history, all older ones.
//!
//! ```text
//! header 128 | blocks, each child before its parent
//! block: sum 4 | count 4 | prefix length 4 | items, 16 bytes each | ends of the suffixes, 4 each
//!        | the prefix that all its keys share | their suffixes
//! ```
//!
//! Keys rise, and within a key offsets fall. A leaf's item is a run's entry with no hash. Any other
//! has the offset of its child's first entry, with the child's length in place of the hash, and its
//! position in the bits below the offset.

use std::cmp::{Ordering, Reverse};
use std::ops::Range;

use bytes::Bytes;

use super::key_run::{KeyEntry, MAX_SPAN, OFFSET_SHIFT};
use super::wire::{Put, Reader, require, wire_struct, wire_value};
use super::{DecodeError, DecodeResult, envelope};

const MAGIC: [u8; 4] = *b"LWko";
pub(crate) const HEADER_LEN: u64 = 128;
const FIXED_LEN: usize = 12;
const ITEM_LEN: usize = 16;
const LEN_SHIFT: u32 = OFFSET_SHIFT + MAX_SPAN.ilog2();
/// Every block but a level's last has two items or more.
const MAX_HEIGHT: u32 = 64;

/// Which of a key's messages are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Revisions {
    Latest,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TreeRoot {
    /// Where its block is in the file.
    pub bytes: Range<u64>,
    /// The number of levels above the leaves.
    pub height: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OrderedHeader {
    pub revisions: Revisions,
    /// How many messages the run's offsets had when they were indexed. Once they have fewer, the
    /// run may hold a key that the log does not.
    pub messages: u64,
    /// No key that it holds was deleted before this append time.
    pub deleted_since: u64,
    pub file_len: u64,
    /// Each is `None` if its tree is empty.
    pub latest: Option<TreeRoot>,
    pub older: Option<TreeRoot>,
}

wire_value!(Revisions, |out, it| out.put(&(*it == Revisions::All)), |reader| {
    Ok(if reader.flag()? { Self::All } else { Self::Latest })
});
wire_struct!(TreeRoot { bytes, height } check |root| {
    require(root.height <= MAX_HEIGHT, "a tree is too high")
});
wire_struct!(OrderedHeader { revisions, messages, deleted_since, file_len, latest, older });

impl OrderedHeader {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = envelope::encode(MAGIC, |out| out.put(self));
        out.resize(HEADER_LEN as usize, 0);
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> DecodeResult<Self> {
        envelope::decode(MAGIC, bytes)?.get()
    }
}

/// A place in the order of a tree: a key, and an offset relative to the run's base.
pub(crate) type TreePlace<'a> = (&'a [u8], Reverse<u64>);

/// The item that leads to a child at `bytes` of the file, whose first item is `first`.
pub(crate) fn child_item(first: u128, bytes: Range<u64>) -> u128 {
    u128::from(bytes.end - bytes.start) << LEN_SHIFT
        | u128::from(KeyEntry::unpack(first, 0).offset) << OFFSET_SHIFT
        | u128::from(bytes.start)
}

/// Where in the file the child of an item is.
pub(crate) fn child_of(item: u128) -> Range<u64> {
    let start = item as u64 & ((1 << OFFSET_SHIFT) - 1);
    start..start + (item >> LEN_SHIFT) as u64
}

/// How many bytes two keys share at their start.
pub(crate) fn shared_len(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[derive(Default)]
pub(crate) struct BlockBuilder {
    items: Vec<u128>,
    keys: Vec<u8>,
    ends: Vec<usize>,
}

impl BlockBuilder {
    #[inline]
    pub(crate) fn push(&mut self, key: &[u8], item: u128) {
        self.items.push(item);
        self.keys.extend_from_slice(key);
        self.ends.push(self.keys.len());
    }

    pub(crate) fn count(&self) -> usize {
        self.items.len()
    }

    /// Its size, were its keys to share nothing.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.items.len() * (ITEM_LEN + 4) + self.keys.len()
    }

    fn key(&self, index: usize) -> &[u8] {
        &self.keys[index.checked_sub(1).map_or(0, |it| self.ends[it])..self.ends[index]]
    }

    /// Its first key and item. It must not be empty.
    pub(crate) fn first(&self) -> (&[u8], u128) {
        (self.key(0), self.items[0])
    }

    /// Appends the block to `out`, with the checksum that `sum` gives. It must not be empty.
    pub(crate) fn encode(&self, out: &mut Vec<u8>, sum: impl FnOnce(&[u8]) -> u32) {
        let (start, count) = (out.len(), self.count());
        let shares = |len: usize, index| shared_len(&self.key(0)[..len], self.key(index));
        let shared = (1..count).rev().fold(self.key(0).len(), shares);
        out.extend([0, count as u32, shared as u32].map(u32::to_le_bytes).as_flattened());
        self.items.iter().for_each(|item| out.extend_from_slice(&item.to_le_bytes()));
        let ends = self.ends.iter().zip(1..).map(|(end, keys)| (end - keys * shared) as u32);
        ends.for_each(|end| out.extend_from_slice(&end.to_le_bytes()));
        out.extend_from_slice(&self.keys[..shared]);
        (0..count).for_each(|index| out.extend_from_slice(&self.key(index)[shared..]));
        let sum = sum(&out[start + 4..]);
        out[start..start + 4].copy_from_slice(&sum.to_le_bytes());
    }

    pub(crate) fn clear(&mut self) {
        self.items.clear();
        self.keys.clear();
        self.ends.clear();
    }
}

/// A block that was checked, and has at least one item.
pub(crate) struct Block {
    bytes: Bytes,
    count: usize,
    /// Where the prefix is. The suffixes follow it.
    prefix: Range<usize>,
}

impl Block {
    #[inline]
    pub(crate) fn decode(bytes: Bytes, sum: impl FnOnce(&[u8]) -> u32) -> DecodeResult<Self> {
        let mut reader = Reader(&bytes);
        if reader.u32()? != sum(reader.0) {
            return Err(DecodeError::Checksum);
        }
        let (count, shared) = (reader.u32()? as usize, reader.u32()? as usize);
        require((1..=reader.0.len() / (ITEM_LEN + 4)).contains(&count), "a block is malformed")?;
        let start = FIXED_LEN + count * (ITEM_LEN + 4);
        require(shared <= bytes.len() - start, "a block is malformed")?;
        Ok(Self { bytes, count, prefix: start..start + shared })
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub(crate) fn item(&self, index: usize) -> u128 {
        u128::from_le_bytes(self.bytes[FIXED_LEN..].as_chunks().0[index])
    }

    #[inline]
    pub(crate) fn prefix(&self) -> &[u8] {
        &self.bytes[self.prefix.clone()]
    }

    /// What follows the prefix in a key.
    #[inline]
    pub(crate) fn suffix(&self, index: usize) -> &[u8] {
        let ends = self.bytes[FIXED_LEN + self.count * ITEM_LEN..].as_chunks().0;
        let end = |index: usize| u32::from_le_bytes(ends[index]) as usize;
        let range = index.checked_sub(1).map_or(0, end)..end(index);
        self.bytes[self.prefix.end..].get(range).unwrap_or_default()
    }

    /// How many of its items come before `place`.
    #[inline]
    pub(crate) fn count_before(&self, (key, offset): TreePlace<'_>) -> usize {
        let Some(suffix) = key.strip_prefix(self.prefix()) else {
            return if key < self.prefix() { 0 } else { self.count };
        };
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = (low + high) / 2;
            let by_offset = || Reverse(KeyEntry::unpack(self.item(middle), 0).offset).cmp(&offset);
            match self.suffix(middle).cmp(suffix).then_with(by_offset) {
                Ordering::Less => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }
}
