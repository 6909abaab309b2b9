//! Reading the journal back: what it has of each queue's segments.
//!
//! Nothing is written. Where a segment's file lacks bytes, recovery and readers see them through a
//! [`Patch`], and recovery copies them to a new segment along with any other unsynced tail.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use crate::disk::{Access, File};
use crate::error::{Error, IoContext, Result};
use crate::format::batch::crc32;
use crate::format::envelope::FormatVersion;
use crate::format::journal::{
    ALIGNMENT, Frame, HEADER_LEN, JournalEntry, JournalFileId, MANIFEST_NAME, decode_manifest,
};
use crate::format::segment::SegmentId;
use crate::fs::{Dir, Patch};

const READ_AHEAD_BYTES: usize = 256 << 10;
/// How often a reader starts again because the writer has moved on to other files.
const MAX_READ_ATTEMPTS: usize = 16;

/// Some files of the journal, as they were read.
#[derive(Clone, Default)]
pub(crate) struct Replay(Vec<Arc<FileContents>>);

/// What is wrong with the journal itself, apart from the bytes that it holds for a known queue.
#[derive(Clone)]
pub(crate) struct JournalDamage {
    pub error: Error,
    /// Whether entries are gone, which may have been any queue's.
    pub has_lost_entries: bool,
}

/// What the journal has of one queue, by the sequence of each segment.
#[derive(Default)]
pub(crate) struct JournaledSegments(BTreeMap<u64, JournaledSegment>);

#[derive(Clone, Default)]
pub(crate) struct JournaledSegment {
    /// The length that is known to have been durable.
    pub durable_len: u64,
    pub patch: Option<Arc<Patch>>,
}

/// Where one file has each queue's entries.
pub(super) struct FileContents {
    pub id: JournalFileId,
    pub file: Arc<dyn File>,
    pieces: HashMap<u64, Vec<Piece>>,
    /// Where its last frame starts. All before that was synced.
    last_frame: u64,
}

/// An entry, and where its bytes are.
#[derive(Clone, Copy)]
struct Piece {
    sequence: u64,
    file_pos: u32,
    len: u32,
    at: u64,
    /// That of its bytes as they were first read, since a writer in another process may reuse the
    /// file. `None` if they were damaged.
    crc: Option<u32>,
}

impl FromIterator<Arc<FileContents>> for Replay {
    fn from_iter<I: IntoIterator<Item = Arc<FileContents>>>(files: I) -> Self {
        Self(files.into_iter().collect())
    }
}

impl Replay {
    /// Reads all that can be read of the journal in the store's `dir`. A writer may be at work.
    pub(crate) fn read(dir: &Dir, version: FormatVersion) -> Result<(Self, Option<JournalDamage>)> {
        let mut manifest = dir.read(MANIFEST_NAME)?;
        for _ in 0..MAX_READ_ATTEMPTS {
            let (replay, damage) = Self::read_files(dir, manifest.as_deref(), version)?;
            if damage.is_none() {
                return Ok((replay, None));
            }
            if std::mem::replace(&mut manifest, dir.read(MANIFEST_NAME)?) == manifest {
                return Ok((replay, damage));
            }
        }
        Err(dir.stale_error())
    }

    fn read_files(
        dir: &Dir,
        manifest: Option<&[u8]>,
        version: FormatVersion,
    ) -> Result<(Self, Option<JournalDamage>)> {
        let missing = |name: &str| dir.damaged(name, None, "the file is missing");
        let (mut files, mut losses) = (Vec::new(), Vec::new());
        let (ids, unreadable) = match manifest.map(decode_manifest) {
            Some(Ok(ids)) => (ids, None),
            // Until the store's own file says that there is a journal, the name may be anyone's.
            _ if version == FormatVersion::V1 => (Vec::new(), None),
            Some(Err(cause)) if cause.is_unsupported() => {
                return Err(dir.decode_error(MANIFEST_NAME, None, &cause));
            }
            Some(Err(cause)) => {
                (guess_ids(dir)?, Some(dir.decode_error(MANIFEST_NAME, None, &cause)))
            }
            None => {
                losses.push(missing(MANIFEST_NAME));
                (guess_ids(dir)?, None)
            }
        };
        for id in ids {
            let Some(file) = dir.open(&id.file_name(), Access::Read)? else {
                losses.push(missing(&id.file_name()));
                continue;
            };
            let (contents, damage) = FileContents::read(dir, id, file)?;
            files.push(Arc::new(contents));
            losses.extend(damage);
        }
        let has_lost_entries = !losses.is_empty();
        let first = unreadable.into_iter().chain(losses).next();
        Ok((Self(files), first.map(|error| JournalDamage { error, has_lost_entries })))
    }

    pub(super) fn into_files(self) -> impl Iterator<Item = Arc<FileContents>> {
        self.0.into_iter()
    }

    /// The names of the files in which synced bytes of some queue are damaged.
    pub(crate) fn with_damaged_pieces(&self) -> impl Iterator<Item = String> {
        let is_damaged = |file: &&Arc<FileContents>| {
            file.pieces.values().flatten().any(|it| it.crc.is_none() && it.at < file.last_frame)
        };
        self.0.iter().filter(is_damaged).map(|file| file.id.file_name())
    }

    /// One above the highest sequence that any entry of a queue has.
    pub(crate) fn next_sequence(&self, queue_id: u64) -> u64 {
        let pieces = self.0.iter().filter_map(|file| file.pieces.get(&queue_id)).flatten();
        pieces.map(|piece| piece.sequence + 1).max().unwrap_or(0)
    }

    /// Compares what it has of the segments from `first_sequence` on with their files in `dir`.
    pub(crate) fn segments(
        &self,
        dir: &Dir,
        queue_id: u64,
        first_sequence: u64,
    ) -> Result<JournaledSegments> {
        let mut by_segment = BTreeMap::<u64, Vec<(Piece, &FileContents)>>::new();
        for file in &self.0 {
            let pieces = file.pieces.get(&queue_id).into_iter().flatten();
            for piece in pieces.filter(|piece| piece.sequence >= first_sequence) {
                by_segment.entry(piece.sequence).or_default().push((*piece, file));
            }
        }
        let compare = |(sequence, pieces)| Ok((sequence, compare(dir, sequence, pieces)?));
        by_segment.into_iter().map(compare).collect::<Result<_>>().map(JournaledSegments)
    }
}

/// Without a manifest, each file's first frame gives its salt. A retired file's frames do no harm.
fn guess_ids(dir: &Dir) -> Result<Vec<JournalFileId>> {
    let mut ids = Vec::new();
    for name in dir.list()? {
        let (Some(number), mut salt) = (JournalFileId::parse_number(&name), [0; 8]) else {
            continue;
        };
        let Some(file) = dir.open(&name, Access::Read)? else { continue };
        if read_if_there(&*file, 0, &mut salt).io_context("read", &dir.path.join(name))? {
            ids.push(JournalFileId { number, salt: u64::from_le_bytes(salt) });
        }
    }
    Ok(ids)
}

/// Fills `buffer`, and says whether the file was long enough.
fn read_if_there(file: &dyn File, at: u64, buffer: &mut [u8]) -> io::Result<bool> {
    match file.read_at(at, buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    }
}

fn compare(
    dir: &Dir,
    sequence: u64,
    mut pieces: Vec<(Piece, &FileContents)>,
) -> Result<JournaledSegment> {
    pieces.sort_by_key(|(piece, _)| piece.file_pos);
    let (mut durable_len, mut wanted, mut bytes) = (0, Vec::<(u64, Vec<u8>)>::new(), Vec::new());
    for (piece, file) in pieces {
        // An entry begins where the segment was durable already.
        let (start, was_synced) = (u64::from(piece.file_pos), piece.at < file.last_frame);
        durable_len = durable_len.max(start + if was_synced { piece.len.into() } else { 0 });
        if !file.read_piece(dir, &piece, &mut bytes)? {
            continue;
        }
        match wanted.last_mut().filter(|(at, joined)| start <= at + joined.len() as u64) {
            Some((at, joined)) => {
                let known = joined.len() - (start - *at) as usize;
                joined.extend_from_slice(bytes.get(known..).unwrap_or_default());
            }
            None => wanted.push((start, bytes.clone())),
        }
    }
    let name = SegmentId { sequence, rewrite: 0 }.file_name();
    let file = dir.open(&name, Access::Read)?;
    // Nothing can be made of the rest of a file whose start is gone.
    if file.is_none() && wanted.first().is_some_and(|(at, _)| *at != 0) {
        wanted.clear();
    }
    let patch = match Patch::between(file.as_deref(), wanted) {
        // A writer in another process has sealed the file, or has recovered it.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
        patch => patch.io_context("read", &dir.path.join(name))?,
    };
    patch.iter().for_each(|_| tracing::trace!("a segment is read with what the journal adds"));
    Ok(JournaledSegment { durable_len, patch: patch.map(Arc::new) })
}

impl JournaledSegments {
    pub(crate) fn get(&self, id: SegmentId) -> JournaledSegment {
        self.0.get(&id.sequence).filter(|_| id.rewrite == 0).cloned().unwrap_or_default()
    }

    /// The segments that it has patches for, or knows to have been durable.
    pub(crate) fn ids(&self) -> impl Iterator<Item = SegmentId> {
        let known = self.0.iter().filter(|(_, it)| it.durable_len != 0 || it.patch.is_some());
        known.map(|(sequence, _)| SegmentId { sequence: *sequence, rewrite: 0 })
    }

    /// One above the highest sequence that any entry has.
    pub(crate) fn next_sequence(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(sequence, _)| sequence + 1)
    }
}

impl FileContents {
    /// Reads every frame. One that does not decode is torn if it is the last, and else damage.
    pub(super) fn read(
        dir: &Dir,
        id: JournalFileId,
        file: Arc<dyn File>,
    ) -> Result<(Self, Option<Error>)> {
        let (name, mut reader) = (id.file_name(), FrameReader::new(&*file, id.salt));
        let (mut pieces, path) = (HashMap::<u64, Vec<Piece>>::new(), dir.path.join(&name));
        let (mut pos, mut last_frame, mut damage) = (0, 0, None);
        loop {
            let Some((frame, len)) = reader.frame_at(pos).io_context("read", &path)? else {
                let Some(next) = reader.find_frame(pos).io_context("read", &path)? else { break };
                // A writer in another process may have written both since this one was read.
                reader = FrameReader::new(&*file, id.salt);
                if reader.frame_at(pos).io_context("read", &path)?.is_none() {
                    let why = format_args!("no sound frame at byte {pos}");
                    (damage, pos) = (damage.or(Some(dir.damaged(&name, None, why))), next);
                }
                continue;
            };
            let mut from = 0;
            for JournalEntry { queue_id, sequence, file_pos, len } in frame.entries {
                let crc = frame.data.map(|data| crc32(&data[from..][..len as usize]));
                let at = pos + (HEADER_LEN + from) as u64;
                pieces.entry(queue_id).or_default().push(Piece {
                    sequence,
                    file_pos,
                    len,
                    at,
                    crc,
                });
                from += len as usize;
            }
            (last_frame, pos) = (pos, pos + len);
        }
        Ok((Self { id, file, pieces, last_frame }, damage))
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = u64> {
        self.pieces.keys().copied()
    }

    /// Puts a piece's bytes in `buffer`, and says whether they are intact.
    fn read_piece(&self, dir: &Dir, piece: &Piece, buffer: &mut Vec<u8>) -> Result<bool> {
        buffer.resize(piece.len as usize, 0);
        let path = || dir.env.root().path.join(self.id.file_name());
        let read = read_if_there(&*self.file, piece.at, buffer);
        Ok(read.map_err(|error| Error::io("read", &path(), error))?
            && piece.crc == Some(crc32(buffer)))
    }

    /// Calls `visit` with each entry of a queue, and fails if one that was synced is damaged.
    pub(super) fn for_each_piece(
        &self,
        dir: &Dir,
        queue_id: u64,
        mut visit: impl FnMut(JournalEntry, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        for piece @ &Piece { sequence, file_pos, len, at, .. } in
            self.pieces.get(&queue_id).into_iter().flatten()
        {
            if self.read_piece(dir, piece, &mut bytes)? {
                visit(JournalEntry { queue_id, sequence, file_pos, len }, &bytes)?;
            } else if at < self.last_frame {
                let why = format_args!("checksum mismatch at byte {at}");
                return Err(dir.damaged(&self.id.file_name(), None, why));
            }
        }
        Ok(())
    }
}

/// Reads a file's frames through a buffer.
struct FrameReader<'a> {
    file: &'a dyn File,
    salt: u64,
    buffer: Vec<u8>,
    /// The byte of the file at which the buffer starts.
    start: u64,
}

impl<'a> FrameReader<'a> {
    fn new(file: &'a dyn File, salt: u64) -> Self {
        Self { file, salt, buffer: Vec::new(), start: 0 }
    }

    /// At least `len` bytes from `at`, or as many as the file has.
    fn bytes(&mut self, at: u64, len: usize) -> io::Result<&[u8]> {
        if at < self.start || at + len as u64 > self.start + self.buffer.len() as u64 {
            let left = self.file.len()?.saturating_sub(at);
            self.buffer.resize(left.min(len.max(READ_AHEAD_BYTES) as u64) as usize, 0);
            if !read_if_there(self.file, at, &mut self.buffer)? {
                self.buffer.clear();
            }
            self.start = at;
        }
        Ok(&self.buffer[(at - self.start) as usize..])
    }

    /// The frame at byte `pos` and its length, if there is one.
    fn frame_at(&mut self, pos: u64) -> io::Result<Option<(Frame<'_>, u64)>> {
        let salt = self.salt;
        let Ok(len) = Frame::stated_len(self.bytes(pos, HEADER_LEN)?, salt) else {
            return Ok(None);
        };
        Ok(Frame::decode(self.bytes(pos, len)?, salt, pos).ok().map(|frame| (frame, len as u64)))
    }

    /// The position of the first frame after byte `pos`.
    fn find_frame(&mut self, mut pos: u64) -> io::Result<Option<u64>> {
        let salt = self.salt.to_le_bytes();
        loop {
            let words = self.bytes(pos + ALIGNMENT as u64, ALIGNMENT)?.as_chunks().0;
            let (count, found) = (words.len(), words.iter().position(|word| *word == salt));
            pos += (found.map_or(count, |index| index + 1) * ALIGNMENT) as u64;
            if count == 0 {
                return Ok(None);
            }
            if found.is_some() && self.frame_at(pos)?.is_some() {
                return Ok(Some(pos));
            }
        }
    }
}
