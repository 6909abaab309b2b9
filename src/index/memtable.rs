//! The in-memory index of the newest messages, which no run covers yet. It is filled only when a
//! lookup needs it, so appends never pay for it.

use std::ops::ControlFlow;

use hashbrown::HashTable;

use super::fetch::{self, FoundRecord};
use crate::error::Result;
use crate::segment::LogSlice;

const NONE: u32 = u32::MAX;

/// Every message is kept, chained to the previous one with an equal hash. So filling compares no
/// keys, and one memtable serves readers with different end offsets.
pub(super) struct Memtable {
    /// It covers the offsets from the end of the runs up to this one.
    pub end: u64,
    /// For each 32-bit hash, the index of its newest link.
    newest: HashTable<(u32, u32)>,
    links: Vec<ChainLink>,
}

struct ChainLink {
    offset: u64,
    hint: u32,
    older: u32,
}

fn spread(short: u32) -> u64 {
    u64::from(short).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Memtable {
    pub(super) fn new(start: u64) -> Self {
        Self { end: start, newest: HashTable::new(), links: Vec::new() }
    }

    pub(super) fn memory(&self) -> usize {
        self.newest.allocation_size() + self.links.capacity() * size_of::<ChainLink>()
    }

    /// Indexes messages up to the slice's end, or until it holds `max_messages`.
    pub(super) fn fill(&mut self, slice: LogSlice<'_>, max_messages: usize) -> Result<()> {
        let slice = slice.starting_at(self.end);
        let Some(first) = slice.segments().first() else {
            self.end = self.end.max(slice.end);
            return Ok(());
        };
        let hasher = first.dir().env.hasher;
        let mut hashes = Vec::new();
        let full = slice.for_each_batch(|cursor, pos| {
            if self.links.len() >= max_messages {
                return Ok(ControlFlow::Break(()));
            }
            let (batch, first) = (cursor.read_batch(pos)?, self.links.len());
            let walked = batch.for_each_entry(|entry| {
                if let (Some(key), true) = (entry.record.key(), slice.contains(entry.offset)) {
                    hashes.push(hasher.hash(key) as u32);
                    let hint = batch.hint(&entry);
                    self.links.push(ChainLink { offset: entry.offset, hint, older: NONE });
                }
            });
            walked.inspect_err(|_| self.links.truncate(first))?;
            hashes.drain(..).zip(first..).for_each(|(hash, link)| self.chain(hash, link));
            self.end = pos.header.end().min(slice.end);
            Ok(ControlFlow::Continue(()))
        })?;
        if full.is_none() {
            self.end = slice.end;
        }
        Ok(())
    }

    #[inline]
    fn chain(&mut self, hash: u32, link: usize) {
        let entry = self.newest.entry(spread(hash), |it| it.0 == hash, |it| spread(it.0));
        let (_, newest) = entry.or_insert((hash, NONE)).into_mut();
        self.links[link].older = std::mem::replace(newest, link as u32);
    }

    /// The latest message of `key` that is both in the memtable and in `slice`.
    #[inline]
    pub(super) fn find(
        &self,
        slice: &LogSlice<'_>,
        hash: u64,
        key: &[u8],
    ) -> Result<Option<FoundRecord>> {
        let hash = hash as u32;
        let mut next = self.newest.find(spread(hash), |it| it.0 == hash).map_or(NONE, |it| it.1);
        while let Some(link) = self.links.get(next as usize) {
            if link.offset < slice.end
                && let Some(found) = fetch::fetch(slice, link.offset, link.hint, u64::MAX)?
                && found.record().key() == Some(key)
            {
                return Ok(Some(found));
            }
            next = link.older;
        }
        Ok(None)
    }
}
