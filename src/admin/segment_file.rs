//! One segment's batches, read without its store.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::Compression;
use crate::debug::impl_debug;
use crate::disk::{Access, Disk, File, RealDisk};
use crate::error::{Damage, Error, ErrorDetail, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::batch::{self, BatchHeader, ProducerSequence};
use crate::format::segment::{HEADER_LEN, SegmentHeader};
use crate::format::timeline::{self, Timeline};
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::fs::{Dir, parse_quarantined};

/// How one batch is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchInfo {
    /// Its byte position in the file.
    #[doc(alias = "position")]
    pub at: u64,
    /// Its length in the file.
    pub bytes: u64,
    /// The offsets that it covers, gaps included.
    pub offsets: Range<u64>,
    /// The number of its messages.
    pub messages: u64,
    /// How many of those are tombstones.
    pub tombstones: u64,
    /// What the wall clock showed when its first message was appended, in milliseconds since 1970.
    pub appended: i64,
    /// How it is compressed.
    pub compression: Compression,
    /// The leader epoch in which it was appended.
    pub epoch: u32,
    /// Its idempotent producer, on the last batch of such an append.
    pub producer: Option<ProducerSequence>,
    /// The transaction that it belongs to. Compaction takes that off once it has committed.
    pub transaction: Option<TransactionId>,
    /// If it is a marker, which holds no message: how that transaction has ended.
    pub marker: Option<TransactionOutcome>,
    /// Whether its append continues in the next batch.
    pub continued: bool,
}

/// An iterator over the batches of a `*.seg` file, for tools that look inside a store.
///
/// Each batch is checked. A damaged body yields an error, and the iteration continues. A damaged
/// header yields an error and ends it. From the file alone, a tail that a crash tore looks like
/// such a header, and a truncation between two batches cannot be seen.
///
/// ```
/// # use lastword::{SegmentFile, Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let topic = Store::open(dir.path())?.create_topic("prices", TopicConfig::default())?;
/// topic.put("AAPL", "190.1")?;
/// for batch in SegmentFile::open(&topic.stats()?[0].segments[0].file)? {
///     assert_eq!(batch?.offsets, 0..1);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SegmentFile {
    path: PathBuf,
    file: Arc<dyn File>,
    salt: u64,
    /// The bytes that are still to be listed.
    unread: Range<u64>,
    /// Converts append times to wall times. `None` if the file is not in a store.
    timeline: Option<Timeline>,
}

impl SegmentFile {
    /// Opens the file, and changes nothing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.to_string_lossy();
        if !parse_quarantined(&name).map_or(&*name, |(original, _)| original).ends_with(".seg") {
            let text = format!("{} is not named *.seg, as a segment is", path.display());
            return Err(Error::invalid(text));
        }
        let file = RealDisk.open(path, Access::Read).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::new(ErrorKind::NotFound, format!("there is no file {}", path.display()))
            }
            _ => Error::io("open", path, error),
        })?;
        let unread = 0..file.len().io_context("read", path)?;
        let timeline = path.with_file_name("../../..").join(timeline::FILE_NAME);
        let timeline = Dir::read_at_path(&RealDisk, &timeline).ok().flatten();
        let timeline = timeline.and_then(|bytes| Timeline::decode(&bytes).ok());
        let mut segment = Self { path: path.into(), file, salt: 0, unread, timeline };
        let header = SegmentHeader::decode(&segment.read(0, HEADER_LEN)?);
        segment.salt = header.map_err(|cause| segment.decode_error(0, None, &cause))?.salt;
        segment.unread.start = HEADER_LEN;
        Ok(segment)
    }

    /// Reads `len` bytes at `at`, or fewer at the end of the file.
    fn read(&self, at: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.unread.end.saturating_sub(at)) as usize];
        self.file.read_at(at, &mut bytes).io_context("read", &self.path)?;
        Ok(bytes)
    }

    fn read_next_batch(&mut self) -> Result<Option<BatchInfo>> {
        // Without a valid header here the next batch cannot be located, so the iteration ends.
        let at = std::mem::replace(&mut self.unread.start, self.unread.end);
        let bytes = self.read(at, batch::MAX_HEADER_LEN as u64)?;
        let header = match BatchHeader::decode(&bytes, batch::checksum_seed(self.salt, at)) {
            Ok(header) => header,
            Err(_) if self.is_zero_from(at)? => return Ok(None),
            Err(cause) => return Err(self.decode_error(at, None, &cause)),
        };
        self.unread.start = at + header.len();
        let offsets = header.base..header.end();
        let body = self.read(at + u64::from(header.header_len), header.body_len.into())?;
        let is_whole = self.unread.start <= self.unread.end;
        let checked = if is_whole { header.check_body(&body) } else { Err(DecodeError::Truncated) };
        checked.map_err(|cause| self.decode_error(at, Some(offsets.clone()), &cause))?;
        let time = header.time as i64;
        Ok(Some(BatchInfo {
            at,
            bytes: header.len(),
            offsets,
            messages: header.count.into(),
            tombstones: header.tombstones.map_or(0, |tombstones| tombstones.count),
            appended: self.timeline.as_ref().map_or(time, |it| it.wall_clock_at(time)),
            compression: header.codec,
            epoch: header.leader_epoch,
            producer: header.producer.map(|(producer, _)| producer),
            transaction: header.transaction.map(|tag| tag.id),
            marker: header.marker().map(|marker| marker.outcome),
            continued: header.continued,
        }))
    }

    /// Whether only zeros follow, as in the preallocated space of an active segment.
    fn is_zero_from(&self, from: u64) -> Result<bool> {
        const CHUNK_BYTES: usize = 1 << 20;
        for at in (from..self.unread.end).step_by(CHUNK_BYTES) {
            if self.read(at, CHUNK_BYTES as u64)?.iter().any(|byte| *byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn decode_error(&self, at: u64, offsets: Option<Range<u64>>, cause: &DecodeError) -> Error {
        let text = format!("{}: {cause} at byte {at}", self.path.display());
        if cause.is_unsupported() {
            return Error::new(ErrorKind::Unsupported, text);
        }
        let what =
            offsets.as_ref().map_or("the file is".into(), |it| format!("offsets {it:?} are"));
        Error::new(ErrorKind::Damaged, format!("{what} damaged ({text})"))
            .with_detail(ErrorDetail::Damage(Damage { file: self.path.clone(), offsets }))
    }
}

impl_debug!(SegmentFile, |it| { path: it.path });

impl Iterator for SegmentFile {
    type Item = Result<BatchInfo>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_next_batch().transpose()
    }
}
