//! Writes a new segment from stored messages, for compaction, recovery and repair.

use std::sync::Arc;

use super::Segment;
use crate::config::Compression;
use crate::disk::File;
use crate::error::{Error, IoContext, Result};
use crate::format::batch::{BatchEntry, BatchHeader};
use crate::format::batch_builder::{BatchAttributes, BatchBuilder, EncodedBatches};
use crate::format::compression::block_bytes;
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentOrigin};
use crate::format::transaction::TransactionTag;
use crate::fs::{Cleanup, Dir, FileWriter};

/// A segment that is being written. Its file is removed unless it is finished.
pub(crate) struct SegmentBuilder {
    header: SegmentHeader,
    /// It is sealed when it is finished.
    segment: Arc<Segment>,
    file: Arc<dyn File>,
    output: FileWriter,
    batch: BatchBuilder,
    encoded: EncodedBatches,
    codec: Compression,
    batch_bytes: usize,
    /// The leader epoch of the messages in the current batch.
    epoch: u32,
}

impl SegmentBuilder {
    /// Creates the file. The `end` in the header's origin is filled in by [`Self::finish`].
    pub(crate) fn new(dir: &Arc<Dir>, header: SegmentHeader, codec: Compression) -> Result<Self> {
        let file = dir.create(&header.id.file_name())?;
        let segment = Arc::new(Segment::empty(dir, &header, 0));
        let batch_bytes =
            dir.env.tuning.rewrite_batch_bytes.min(block_bytes(codec).unwrap_or(usize::MAX));
        let (batch, encoded, epoch) = Default::default();
        // The header is written last, so that a file with a header is complete.
        let mut output = FileWriter::new(0);
        output.pending.resize(HEADER_LEN as usize, 0);
        Ok(Self { header, segment, file, output, batch, encoded, codec, batch_bytes, epoch })
    }

    /// About how long the file would be if it were finished now.
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.output.end() + self.encoded.bytes.len() as u64
    }

    /// Adds a message that was appended under leader epoch `epoch`.
    #[inline]
    pub(crate) fn add_entry(&mut self, entry: BatchEntry<'_>, epoch: u32) -> Result<()> {
        if epoch != self.epoch || self.batch.len() + entry.record.bytes.len() > self.batch_bytes {
            self.end_batch()?;
            self.epoch = epoch;
        }
        self.batch.add_existing(entry, &mut self.encoded);
        Ok(())
    }

    /// Adds some consecutive messages of a stored batch. They stay in its transaction, and lose its
    /// producer and its host's value.
    pub(crate) fn add_part(
        &mut self,
        header: &BatchHeader,
        entries: &[BatchEntry<'_>],
    ) -> Result<()> {
        self.end_batch()?;
        self.epoch = header.leader_epoch;
        entries.iter().for_each(|entry| self.batch.add_existing(*entry, &mut self.encoded));
        self.end_batch_in(header.transaction)
    }

    /// Adds a stored batch unchanged, with its producer and host's value.
    pub(crate) fn add_batch(&mut self, header: BatchHeader, stored: &[u8]) -> Result<()> {
        self.end_batch()?;
        self.encoded.push(header, stored);
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        self.end_batch_in(None)
    }

    fn end_batch_in(&mut self, transaction: Option<TransactionTag>) -> Result<()> {
        let attributes =
            BatchAttributes { leader_epoch: self.epoch, transaction, ..Default::default() };
        self.batch.finish(self.codec, attributes, &mut self.encoded);
        self.encoded.write_headers(self.header.salt, self.output.end(), 0);
        self.output.pending.extend_from_slice(&self.encoded.bytes);
        self.segment.publish_batches(&self.encoded.headers);
        self.encoded.clear();
        let written = self.output.write_full_chunks(&*self.file);
        written.map_err(|error| Error::io("write", &self.segment.file.path(), error))
    }

    /// Syncs the file, which replaces all older ones from its base up to `end`. Its directory entry
    /// becomes durable with the commit that lists it.
    pub(crate) fn finish(mut self, end: u64) -> Result<Arc<Segment>> {
        self.end_batch()?;
        let path = self.segment.file.path();
        self.output.flush(&*self.file).io_context("write", &path)?;
        if let SegmentOrigin::Rewritten { end: covered }
        | SegmentOrigin::Recovered { end: covered } = &mut self.header.origin
        {
            *covered = end;
        }
        self.file.write_at(0, &self.header.encode()).io_context("write", &path)?;
        self.file.sync().io_context("sync", &path)?;
        self.segment.seal();
        self.segment.save_offset_index();
        Ok(self.segment.clone())
    }
}

impl Drop for SegmentBuilder {
    fn drop(&mut self) {
        if !self.segment.is_sealed() {
            _ = self.segment.dir().discard(&self.segment.file.name, Cleanup::Delete);
        }
    }
}
