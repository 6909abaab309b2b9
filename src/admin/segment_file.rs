//! One segment's batches, read without its store.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::Compression;
use crate::disk::{Access, Disk, File, RealDisk};
use crate::error::{Damage, Error, ErrorDetail, ErrorKind, IoContext, Result};
use crate::format::DecodeError;
use crate::format::batch::{self, BatchHeader, ProducerSequence};
use crate::format::segment::{HEADER_LEN, SegmentHeader};
use crate::format::timeline::{self, Timeline};
use crate::fs::{Dir, parse_quarantined};

/// How one batch is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchInfo {
    /// The byte of the file at which it starts.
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
    /// The leader's epoch in which it was appended.
    pub epoch: u32,
    /// Its idempotent producer, on the last batch of such an append.
    pub producer: Option<ProducerSequence>,
    /// Whether its append goes on in the next batch.
    pub continued: bool,
}

/// An iterator over the batches of a `*.seg` file, for tools that look inside a store.
///
/// Each batch is checked. One whose body is damaged is an error, and the next follows it. Nothing
/// follows a damaged header. The file alone cannot tell that from a tail that a crash tore, or
/// that it was cut short between two batches.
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
    rest: Range<u64>,
    /// That of its store, if it lies in one.
    timeline: Option<Timeline>,
}

impl SegmentFile {
    /// Opens the file, and changes nothing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.to_string_lossy();
        if !parse_quarantined(&name).map_or(&*name, |(original, _)| original).ends_with(".seg") {
            return Err(Error::invalid(format!(
                "{} is not named *.seg, as a segment is",
                path.display()
            )));
        }
        let file = RealDisk.open(path, Access::Read).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                Error::new(ErrorKind::NotFound, format!("there is no file {}", path.display()))
            }
            _ => Error::io("open", path, error),
        })?;
        let rest = 0..file.len().io_context("read", path)?;
        let timeline = path.with_file_name("../../..").join(timeline::FILE_NAME);
        let timeline = Dir::read_at_path(&RealDisk, &timeline).ok().flatten();
        let timeline = timeline.and_then(|bytes| Timeline::decode(&bytes).ok());
        let mut segment = Self { path: path.into(), file, salt: 0, rest, timeline };
        let header = SegmentHeader::decode(&segment.read(0, HEADER_LEN)?);
        segment.salt = header.map_err(|fault| segment.decode_error(0, None, &fault))?.salt;
        segment.rest.start = HEADER_LEN;
        Ok(segment)
    }

    /// At most `len` bytes from `at`.
    fn read(&self, at: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.rest.end.saturating_sub(at)) as usize];
        self.file.read_at(at, &mut bytes).io_context("read", &self.path)?;
        Ok(bytes)
    }

    fn step(&mut self) -> Result<Option<BatchInfo>> {
        // Unless a header is found here, nothing can be found after it.
        let at = std::mem::replace(&mut self.rest.start, self.rest.end);
        let bytes = self.read(at, batch::MAX_HEADER_LEN as u64)?;
        let header = match BatchHeader::decode(&bytes, batch::checksum_seed(self.salt, at)) {
            Ok(header) => header,
            Err(_) if self.is_blank_from(at)? => return Ok(None),
            Err(fault) => return Err(self.decode_error(at, None, &fault)),
        };
        self.rest.start = at + header.len();
        let offsets = header.base..header.end();
        let body = self.read(at + u64::from(header.header_len), header.body_len.into())?;
        let checked = if self.rest.start > self.rest.end {
            Err(DecodeError::Truncated)
        } else {
            header.check_body(&body)
        };
        checked.map_err(|fault| self.decode_error(at, Some(offsets.clone()), &fault))?;
        let stamp = header.time as i64;
        Ok(Some(BatchInfo {
            at,
            bytes: header.len(),
            offsets,
            messages: header.count.into(),
            tombstones: header.tombstones.map_or(0, |tombstones| tombstones.count),
            appended: self.timeline.as_ref().map_or(stamp, |it| it.wall_clock_at(stamp)),
            compression: header.codec,
            epoch: header.leader_epoch,
            producer: header.producer.map(|(producer, _)| producer),
            continued: header.continued,
        }))
    }

    /// An active segment ends in space that is reserved for appends.
    fn is_blank_from(&self, from: u64) -> Result<bool> {
        const STEP: usize = 1 << 20;
        for at in (from..self.rest.end).step_by(STEP) {
            if self.read(at, STEP as u64)?.iter().any(|byte| *byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn decode_error(&self, at: u64, offsets: Option<Range<u64>>, fault: &DecodeError) -> Error {
        let text = format!("{}: {fault} at byte {at}", self.path.display());
        if fault.is_unsupported() {
            return Error::new(ErrorKind::Unsupported, text);
        }
        let what = offsets
            .as_ref()
            .map_or("the file is".into(), |offsets| format!("offsets {offsets:?} are"));
        Error::new(ErrorKind::Damaged, format!("{what} damaged ({text})"))
            .with_detail(ErrorDetail::Damage(Damage { file: self.path.clone(), offsets }))
    }
}

impl fmt::Debug for SegmentFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SegmentFile").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Iterator for SegmentFile {
    type Item = Result<BatchInfo>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}
