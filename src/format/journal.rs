//! The journal: its manifest, `journal`, and the files that this lists, `*.journal`.
//!
//! ```text
//! manifest: count v | (number v | salt 8)...
//! frame:    salt 8 | sum 4 | data length 4 | data CRC-32 4 | entries length 4 | data | entries
//! entry:    queue id 8 | segment's sequence v | position in the segment v | length v
//! ```
//!
//! A file is a series of frames, each padded to a multiple of 8 bytes. A frame's data is copies of
//! parts of segments, end to end, and its entries say where each belongs. The sum covers the rest
//! of the header and the entries, and is seeded with the frame's position and the file's salt. A
//! file gets a new salt when it is reused, which voids all that it held.

use super::envelope::{self, FormatVersion};
use super::wire::{Fixed, Put, Reader, require, wire_struct};
use super::{DecodeError, DecodeResult, batch, short_checksum};

const MAGIC: [u8; 4] = *b"LWjn";
pub(crate) const MANIFEST_NAME: &str = "journal";
const EXTENSION: &str = ".journal";
pub(crate) const HEADER_LEN: usize = 24;
pub(crate) const ALIGNMENT: usize = 8;
/// No frame is longer, so a damaged header makes nobody read much.
pub(crate) const MAX_FRAME_LEN: usize = 16 << 20;

/// One use of a journal file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JournalFileId {
    pub number: u64,
    pub salt: u64,
}

impl JournalFileId {
    pub(crate) fn file_name(self) -> String {
        format!("{}{EXTENSION}", self.number)
    }

    /// The number in the name of a journal file.
    pub(crate) fn parse_number(name: &str) -> Option<u64> {
        let number = name.strip_suffix(EXTENSION)?.parse::<u32>().ok()?.into();
        (Self { number, salt: 0 }.file_name() == name).then_some(number)
    }
}

wire_struct!(JournalFileId { number, salt as Fixed });

pub(crate) fn encode_manifest(files: &[JournalFileId]) -> Vec<u8> {
    envelope::encode_as(FormatVersion::V2, MAGIC, 0, |out| out.put_list(files, Put::put))
}

pub(crate) fn decode_manifest(bytes: &[u8]) -> DecodeResult<Vec<JournalFileId>> {
    envelope::decode(MAGIC, bytes)?.get()
}

/// Where a piece of a frame's data belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JournalEntry {
    pub queue_id: u64,
    /// That of a segment that appends made.
    pub sequence: u64,
    pub file_pos: u32,
    pub len: u32,
}

wire_struct!(JournalEntry { queue_id as Fixed, sequence, file_pos, len } check |entry| {
    require(entry.file_pos.checked_add(entry.len).is_some(), "an entry passes its segment's limit")
});

/// Builds one frame at a time.
#[derive(Default)]
pub(crate) struct FrameBuilder {
    /// Room for the header, and then the data.
    bytes: Vec<u8>,
    entries: Vec<JournalEntry>,
}

impl FrameBuilder {
    pub(crate) fn data_len(&self) -> usize {
        self.bytes.len().saturating_sub(HEADER_LEN)
    }

    pub(crate) fn entries(&self) -> &[JournalEntry] {
        &self.entries
    }

    /// Adds an entry, and returns the place for its bytes.
    #[inline]
    pub(crate) fn add(&mut self, entry: JournalEntry) -> &mut [u8] {
        let start = self.bytes.len().max(HEADER_LEN);
        self.bytes.resize(start + entry.len as usize, 0);
        self.entries.push(entry);
        &mut self.bytes[start..]
    }

    /// Keeps only the first `count` entries.
    pub(crate) fn truncate(&mut self, count: usize) {
        let dropped: usize = self.entries.drain(count..).map(|entry| entry.len as usize).sum();
        self.bytes.truncate(self.bytes.len() - dropped);
    }

    /// Calls `write` with the frame as it is stored at byte `pos` of a file, and empties it.
    pub(crate) fn finish<T>(&mut self, salt: u64, pos: u64, write: impl FnOnce(&[u8]) -> T) -> T {
        let (data_len, bytes) = (self.data_len(), &mut self.bytes);
        bytes.resize(HEADER_LEN + data_len, 0);
        let data_crc = batch::crc32(&bytes[HEADER_LEN..]);
        self.entries.drain(..).for_each(|entry| bytes.put(&entry));
        let entries_len = bytes.len() - HEADER_LEN - data_len;
        let fields = [data_len as u32, data_crc, entries_len as u32].map(u32::to_le_bytes);
        let sum = checksum(salt, pos, fields.as_flattened(), &bytes[HEADER_LEN + data_len..]);
        bytes[..8].copy_from_slice(&salt.to_le_bytes());
        bytes[8..12].copy_from_slice(&sum.to_le_bytes());
        bytes[12..HEADER_LEN].copy_from_slice(fields.as_flattened());
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        let written = write(bytes);
        bytes.clear();
        written
    }
}

fn checksum(salt: u64, pos: u64, fields: &[u8], entries: &[u8]) -> u32 {
    short_checksum(entries, short_checksum(fields, salt.wrapping_add(pos)).into())
}

/// The first frame of a file with no salt, around any bytes.
#[cfg(fuzzing)]
pub(crate) fn raw_frame(data: &[u8], entries: &[u8]) -> Vec<u8> {
    let fields =
        [data.len() as u32, batch::crc32(data), entries.len() as u32].map(u32::to_le_bytes);
    let sum = checksum(0, 0, fields.as_flattened(), entries).to_le_bytes();
    [&[0; 8][..], &sum, fields.as_flattened(), data, entries].concat()
}

/// A frame whose header and entries were verified.
pub(crate) struct Frame<'a> {
    pub entries: Vec<JournalEntry>,
    /// `None` if it fails its checksum.
    pub data: Option<&'a [u8]>,
}

impl<'a> Frame<'a> {
    /// The length of the frame that starts with `header`, which is not verified yet.
    pub(crate) fn stated_len(header: &[u8], salt: u64) -> DecodeResult<usize> {
        let mut reader = Reader(header);
        require(reader.u64()? == salt, "no frame starts here")?;
        let (_, data_len, _, entries_len) =
            (reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?);
        let len = HEADER_LEN as u64 + u64::from(data_len) + u64::from(entries_len);
        require(len <= MAX_FRAME_LEN as u64, "a frame is too long")?;
        Ok((len as usize).next_multiple_of(ALIGNMENT))
    }

    /// Decodes the frame at the start of `bytes`, which are from byte `pos` of a file.
    pub(crate) fn decode(bytes: &'a [u8], salt: u64, pos: u64) -> DecodeResult<Self> {
        Self::stated_len(bytes, salt)?;
        let mut reader = Reader(&bytes[8..]);
        let (sum, data_len, data_crc, entries_len) =
            (reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?);
        let data = reader.take(data_len as usize)?;
        let mut encoded = Reader(reader.take(entries_len as usize)?);
        if sum != checksum(salt, pos, &bytes[12..HEADER_LEN], encoded.0) {
            return Err(DecodeError::Checksum);
        }
        let next = || (!encoded.0.is_empty()).then(|| encoded.get::<JournalEntry>());
        let entries: Vec<JournalEntry> = std::iter::from_fn(next).collect::<DecodeResult<_>>()?;
        let covered: u64 = entries.iter().map(|entry| u64::from(entry.len)).sum();
        require(covered == data_len.into(), "a frame's entries do not add up to its data")?;
        Ok(Self { entries, data: (batch::crc32(data) == data_crc).then_some(data) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRIES: [JournalEntry; 2] = [
        JournalEntry { queue_id: u64::MAX, sequence: 3, file_pos: 92, len: 5 },
        JournalEntry { queue_id: 7, sequence: 1 << 40, file_pos: 0, len: 3 },
    ];

    fn frame() -> Vec<u8> {
        let mut builder = FrameBuilder::default();
        builder.add(ENTRIES[0]).copy_from_slice(b"first");
        builder.add(ENTRIES[0]).copy_from_slice(b"taken");
        builder.truncate(1);
        builder.add(ENTRIES[1]).copy_from_slice(b"two");
        builder.finish(9, 64, <[u8]>::to_vec)
    }

    #[test]
    fn a_frame_is_valid_only_at_its_position_and_under_its_salt() {
        let bytes = frame();
        let decoded = Frame::decode(&bytes, 9, 64).unwrap();
        assert_eq!((&decoded.entries[..], decoded.data), (&ENTRIES[..], Some(&b"firsttwo"[..])));
        assert_eq!(Frame::stated_len(&bytes, 9), Ok(bytes.len()));
        assert!(Frame::decode(&bytes, 9, 72).is_err() && Frame::decode(&bytes, 1, 72).is_err());
    }

    #[test]
    fn a_flipped_bit_in_the_data_leaves_the_entries_readable() {
        let whole = frame();
        let padding = whole.iter().rev().take_while(|byte| **byte == 0).count();
        for at in 0..whole.len() - padding {
            let mut bytes = whole.clone();
            bytes[at] ^= 4;
            let decoded = Frame::decode(&bytes, 9, 64).ok().map(|it| (it.entries, it.data));
            let is_data = (HEADER_LEN..HEADER_LEN + 8).contains(&at);
            assert_eq!(decoded, is_data.then(|| (ENTRIES.to_vec(), None)), "byte {at}");
        }
    }
}
