//! Reads the latest entry of each key from a memtable, in the order of their hashes.
//!
//! The memtable's hash table is nearly in that order already. So the cursor goes through it a block
//! at a time, and needs neither a copy of the entries nor a sort of them all.

use super::entry_table::{Chain, EntryRange};
use super::key_reader::{KeyReader, Location};
use super::memtable::Memtable;
use super::merge::MergeMode;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::fs::Reads;
use crate::segment::LogSlice;

/// A block has the entries of about this many chains.
const BLOCK_CHAINS: u64 = 128;
const TAGS: u64 = 1 << 32;

pub(super) struct MemtableCursor<'a> {
    memtable: &'a Memtable,
    slice: LogSlice<'a>,
    mode: MergeMode,
    keys: KeyReader<'a>,
    range: EntryRange,
    /// The offset that entries are relative to.
    pub base: u64,
    /// The first tag of the next block.
    next_tag: u64,
    chains: Vec<Chain>,
    /// Entries as they come out of their chains, each after its chain's number.
    taken: Vec<(u32, u128)>,
    /// For each chain of the block, what is known of its newest key.
    newest: Vec<Option<NewestKey>>,
    /// The entries that wait to be compared: their chain, themselves, and its example.
    pairs: Vec<(u32, u128, Location, Option<Location>)>,
    /// The latest entries of the keys that share a chain with a newer key.
    colliding: Vec<(u32, u128, Location)>,
}

#[derive(Clone, Copy)]
struct NewestKey {
    latest: u128,
    /// An entry of the same key that others are compared with: if possible, one that is not
    /// compressed.
    example: u128,
}

impl<'a> MemtableCursor<'a> {
    /// For the messages of `slice`, all of which `memtable` covers. `None` if their entries are
    /// better made from the log, as when each comparison of keys would decompress a batch.
    pub(super) fn new(
        memtable: &'a Memtable,
        slice: LogSlice<'a>,
        mode: MergeMode,
    ) -> Option<Self> {
        let (base, range) = memtable.range_of(slice.start..slice.end)?;
        let is_small_part = (1..memtable.len() / 64).contains(&range.len());
        let is_slow = || memtable.is_stale(slice) || is_slow_to_compare(memtable, &range, slice);
        if is_small_part || (mode == MergeMode::Exact && is_slow()) {
            return None;
        }
        let base = if range.is_empty() { slice.end } else { base };
        let (keys, next_tag) = (KeyReader::new([slice].into_iter()), 0);
        let (chains, taken, newest, pairs, colliding) = Default::default();
        Some(Self {
            memtable,
            slice,
            mode,
            keys,
            range,
            base,
            next_tag,
            chains,
            taken,
            newest,
            pairs,
            colliding,
        })
    }

    /// Its hints are valid in segments whose rewrite number is at most this.
    pub(super) fn rewrites(&self) -> u64 {
        self.memtable.rewrites
    }

    /// About how many entries it gives in all.
    pub(super) fn expected(&self) -> u64 {
        self.range.chains.min(self.range.len())
    }

    /// Does a little work, and says whether any was left. Where that ends a block, it appends the
    /// block's packed entries to `out`. Equal hashes are in one block.
    pub(super) fn advance(&mut self, out: &mut Vec<u128>) -> Result<bool> {
        if self.chains.is_empty() {
            if self.next_tag == TAGS || self.range.is_empty() {
                return Ok(false);
            }
            let end = TAGS.min(self.next_tag + (TAGS * BLOCK_CHAINS).div_ceil(self.range.chains));
            let tags = self.next_tag as u32..=(end - 1) as u32;
            self.next_tag = end;
            self.memtable.with_table(|table| table.chains_of(tags, &mut self.chains));
            self.newest.resize(self.chains.len(), None);
        }
        self.follow_chains()?;
        if self.chains.is_empty() {
            self.end_block(out);
        }
        Ok(true)
    }

    fn end_block(&mut self, out: &mut Vec<u128>) {
        let from = out.len();
        out.extend(self.newest.drain(..).flatten().map(|key| key.latest));
        out.extend(self.colliding.drain(..).map(|(_, packed, _)| packed));
        // An insertion sort, since each is nearly in its place.
        for mut at in from + 1..out.len() {
            while at != from && out[at - 1] > out[at] {
                out.swap(at - 1, at);
                at -= 1;
            }
        }
    }

    /// Takes some more entries from the block's chains, and keeps those that are not superseded.
    fn follow_chains(&mut self) -> Result<()> {
        let Self { slice, keys, range, base, chains, taken, newest, pairs, colliding, .. } = self;
        self.memtable.with_table(|table| table.follow(range, chains, taken));
        let locate =
            |keys: &KeyReader<'_>, it| keys.locate(0, &KeyEntry::unpack(it, *base), u64::MAX);
        if slice.hidden.is_some() {
            taken.retain(|(_, packed)| !slice.hides(KeyEntry::unpack(*packed, *base).offset));
        }
        for (chain, packed) in taken.drain(..) {
            let key =
                newest[chain as usize].get_or_insert(NewestKey { latest: packed, example: packed });
            if key.latest != packed
                && self.mode == MergeMode::Exact
                && let Some(at) = locate(keys, packed)
            {
                let example = locate(keys, key.example);
                keys.prefetch(&at);
                keys.prefetch(&example.unwrap_or(at));
                pairs.push((chain, packed, at, example));
            }
        }
        if self.mode == MergeMode::Estimate {
            chains.retain(|chain| newest[chain.number as usize].is_none());
        }
        for (chain, packed, at, example) in pairs.drain(..) {
            let others = colliding.iter().filter(|it| it.0 == chain).map(|it| it.2);
            if keys.is_superseded(&at, example.into_iter())? {
                if let (Some(key), Some(_)) = (&mut newest[chain as usize], at.hint.record()) {
                    key.example = packed;
                }
            } else if !keys.is_superseded(&at, others)? {
                colliding.push((chain, packed, at));
            }
        }
        Ok(())
    }
}

/// Whether more than a few keys would each take a system call or a decompression to read.
fn is_slow_to_compare(memtable: &Memtable, range: &EntryRange, slice: LogSlice<'_>) -> bool {
    let is_plain = slice.all_segments.first().is_some_and(|it| it.dir().env.reads == Reads::Plain);
    let is_slow = |packed| is_plain || KeyEntry::unpack(packed, 0).hint.record().is_none();
    memtable.with_table(|table| table.share_of_repeats(range, is_slow)) > 1.0 / 32.0
}
