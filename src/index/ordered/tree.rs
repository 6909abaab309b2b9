//! Reads one tree of a run's ordered part, a leaf at a time, and checks each block.

use std::cmp::Reverse;
use std::ops::Range;

use bytes::Bytes;

use super::Direction;
use super::entries::Entries;
use super::key_range::Query;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::{self, Block, TreePlace, TreeRoot};
use crate::index::Run;

pub(super) struct TreeReader {
    root: TreeRoot,
    /// All of the run's file, if that is mapped.
    mapped: Option<Bytes>,
    /// The blocks from the root down to the last leaf, each with the item that was followed.
    path: Vec<(Block, usize)>,
}

impl TreeReader {
    pub(super) fn new(root: TreeRoot) -> Self {
        Self { path: Vec::with_capacity(root.height as usize), root, mapped: None }
    }

    /// Adds the entries of the next leaf that are in the query's range, and says whether more may
    /// follow. The first call passes over the messages of its first key from offset `below` on.
    pub(super) fn read_leaf(
        &mut self,
        run: &Run,
        query: &Query,
        below: u64,
        out: &mut Entries,
    ) -> Result<bool> {
        let (direction, base) = (query.direction, run.header.base);
        let (leaf, at) = if self.path.is_empty() {
            let place = match direction {
                Direction::Forward => {
                    Some((&query.keys.from[..], Reverse(below.saturating_sub(base + 1))))
                }
                Direction::Reverse => query.keys.to.as_deref().map(|to| (to, Reverse(u64::MAX))),
            };
            self.seek(run, place)?
        } else {
            let Some(next) = self.next_leaf(run, direction)? else { return Ok(false) };
            next
        };
        let mut indexes = if direction == Direction::Forward { at..leaf.count() } else { 0..at };
        while let Some(index) =
            if direction == Direction::Forward { indexes.next() } else { indexes.next_back() }
        {
            out.push([leaf.prefix(), leaf.suffix(index)], KeyEntry::unpack(leaf.item(index), base));
            if out.last().is_some_and(|(key, _)| query.is_past(key)) {
                out.pop();
                return Ok(false);
            }
        }
        Ok(!self.path.is_empty())
    }

    /// The leaf that has `place`, and how many of its items come before that. `None` is the end.
    fn seek(&mut self, run: &Run, place: Option<TreePlace<'_>>) -> Result<(Block, usize)> {
        self.mapped = run.file.peek(run.file_len(), run.file_len(), Bytes::clone);
        let before = |block: &Block| place.map_or(block.count(), |place| block.count_before(place));
        self.descend(run, self.root.bytes.clone(), before)
    }

    fn next_leaf(&mut self, run: &Run, direction: Direction) -> Result<Option<(Block, usize)>> {
        let is_forward = direction == Direction::Forward;
        while let Some((block, at)) = self.path.last_mut() {
            let next = if is_forward { at.checked_add(1) } else { at.checked_sub(1) };
            if let Some(next) = next.filter(|next| *next < block.count()) {
                *at = next;
                let child = key_tree::child_of(block.item(next));
                return self
                    .descend(run, child, |it| if is_forward { 0 } else { it.count() })
                    .map(Some);
            }
            self.path.pop();
        }
        Ok(None)
    }

    /// Goes down to a leaf, from the block at `bytes`. `before` counts a block's items that come
    /// before the place that is sought.
    fn descend(
        &mut self,
        run: &Run,
        mut bytes: Range<u64>,
        before: impl Fn(&Block) -> usize,
    ) -> Result<(Block, usize)> {
        loop {
            let block = self.read_block(run, bytes)?;
            let at = before(&block);
            if self.path.len() == self.root.height as usize {
                return Ok((block, at));
            }
            bytes = key_tree::child_of(block.item(at.saturating_sub(1)));
            self.path.push((block, at.saturating_sub(1)));
        }
    }

    fn read_block(&self, run: &Run, Range { start, end }: Range<u64>) -> Result<Block> {
        if start >= end || end > run.file_len() {
            return Err(run.fail(&"a block is out of range"));
        }
        let bytes = match &self.mapped {
            Some(file) => file.slice(start as usize..end as usize),
            None => {
                run.file.bytes(start..end, (end - start) as usize).map_err(|it| run.fail(&it))?
            }
        };
        crate::disk::Address::of(&*bytes).prefetch(bytes.len().min(2048));
        Block::decode(bytes, |bytes| run.header.bucket_sum(start, bytes))
            .map_err(|it| run.fail(&it))
    }
}

/// Reads every block of a run's trees.
pub(in crate::index) fn verify(run: &Run) -> Result<()> {
    let Some(ordered) = &run.ordered else { return Ok(()) };
    let (query, mut entries) =
        (Query::forward(Default::default(), ordered.revisions), Entries::default());
    for root in [&ordered.latest, &ordered.older].into_iter().flatten() {
        let mut reader = TreeReader::new(root.clone());
        while reader.read_leaf(run, &query, u64::MAX, &mut entries)? {
            entries.clear();
        }
    }
    Ok(())
}
