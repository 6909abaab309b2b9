//! Writes the ordered part of a run, from the leaves up.

use super::erasure::OrderedPlan;
use crate::config::Tuning;
use crate::disk::File;
use crate::error::{IoContext, Result};
use crate::format::key_run::{ENTRY_LEN, KeyEntry};
use crate::format::key_tree::{self, BlockBuilder, OrderedHeader, Revisions, TreeRoot};
use crate::fs::FileWriter;
use crate::index::Run;

pub(in crate::index) struct TreesWriter<'a> {
    blocks: BlockWriter<'a>,
    plan: OrderedPlan,
    latest: TreeBuilder,
    older: TreeBuilder,
    last_key: Option<Vec<u8>>,
}

struct BlockWriter<'a> {
    run: &'a Run,
    file: &'a dyn File,
    out: FileWriter,
    /// The disk was last found to have room for the file up to here.
    room_to: u64,
}

/// The block that is being filled on each level, from the leaves up.
#[derive(Default)]
struct TreeBuilder(Vec<BlockBuilder>);

impl<'a> TreesWriter<'a> {
    /// `run` has all its entries.
    pub(in crate::index) fn new(run: &'a Run, file: &'a dyn File, plan: OrderedPlan) -> Self {
        let out = FileWriter::new(run.header.entries_end() + key_tree::HEADER_LEN);
        let (latest, older) = Default::default();
        let blocks = BlockWriter { run, file, out, room_to: 0 };
        Self { blocks, plan, latest, older, last_key: None }
    }

    pub(super) fn tuning(&self) -> &Tuning {
        &self.blocks.run.file.dir.env.tuning
    }

    /// Keys must rise, and within a key offsets must fall.
    #[inline]
    pub(super) fn push(&mut self, key: &[u8], entry: &KeyEntry) -> Result<()> {
        let tree = match (self.last_key.as_deref() == Some(key), self.plan.revisions) {
            (true, Revisions::Latest) => return Ok(()),
            (true, Revisions::All) => &mut self.older,
            (false, _) => {
                key.clone_into(self.last_key.get_or_insert_default());
                if entry.tombstone && entry.offset < self.plan.omit_below {
                    return Ok(());
                }
                &mut self.latest
            }
        };
        let item = KeyEntry { hash: 0, ..*entry }.pack(self.blocks.run.header.base);
        tree.push(0, key, item, &mut self.blocks)
    }

    pub(in crate::index) fn finish(self) -> Result<OrderedHeader> {
        let Self { mut blocks, plan, latest, older, .. } = self;
        let OrderedPlan { revisions, messages, deleted_since, .. } = plan;
        let (latest, older) = (latest.finish(&mut blocks)?, older.finish(&mut blocks)?);
        let BlockWriter { run, file, mut out, .. } = blocks;
        let header = OrderedHeader {
            revisions,
            messages,
            deleted_since,
            file_len: out.end(),
            latest,
            older,
        };
        let written = out.flush(file);
        let written =
            written.and_then(|()| file.write_at(run.header.entries_end(), &header.encode()));
        written.io_context("write a key index in", &run.file.dir.path).map(|()| header)
    }
}

impl BlockWriter<'_> {
    /// Returns the item that leads to the block.
    fn write(&mut self, block: &BlockBuilder) -> Result<u128> {
        let (Run { header, file, .. }, start) = (self.run, self.out.end());
        if start >= self.room_to {
            let step = file.dir.env.tuning.run_space_check_entries;
            // A small run must not need the room of a large one.
            let step = step.min(header.entries.max(16));
            Run::check_space(&file.dir, step)?;
            self.room_to = start + step * ENTRY_LEN as u64;
        }
        block.encode(&mut self.out.pending, |bytes| header.bucket_sum(start, bytes));
        self.out.write_full_chunks(self.file).io_context("write a key index in", &file.dir.path)?;
        Ok(key_tree::child_item(block.first().1, start..self.out.end()))
    }
}

impl TreeBuilder {
    #[inline]
    fn push(
        &mut self,
        level: usize,
        key: &[u8],
        item: u128,
        out: &mut BlockWriter<'_>,
    ) -> Result<()> {
        if level == self.0.len() {
            self.0.push(BlockBuilder::default());
        }
        let block = &self.0[level];
        if block.len() >= out.run.file.dir.env.tuning.tree_block_bytes && block.count() > 1 {
            self.end_block(level, out)?;
        }
        self.0[level].push(key, item);
        Ok(())
    }

    fn end_block(&mut self, level: usize, out: &mut BlockWriter<'_>) -> Result<()> {
        let mut block = std::mem::take(&mut self.0[level]);
        let item = out.write(&block)?;
        self.push(level + 1, block.first().0, item, out)?;
        block.clear();
        self.0[level] = block;
        Ok(())
    }

    fn finish(mut self, out: &mut BlockWriter<'_>) -> Result<Option<TreeRoot>> {
        let mut level = 0;
        while level + 1 < self.0.len() {
            self.end_block(level, out)?;
            level += 1;
        }
        let root = self.0.last().map(|block| out.write(block)).transpose()?;
        Ok(root.map(|item| TreeRoot { bytes: key_tree::child_of(item), height: level as u32 }))
    }
}
