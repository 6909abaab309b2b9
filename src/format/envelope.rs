//! The frame around every file's header, and around small files as a whole.
//!
//! ```text
//! magic 4 | version 2 | required flags 2 | ignorable flags 4 | length 4 | content | CRC-32 4
//! ```
//!
//! The magic identifies the kind of content. The frame itself is the same in every version, so the
//! checksum is tested first: a flipped bit is then damage, and never looks like a later release's
//! file. A decoder ignores content past the fields it knows, which is where ignorable features go.

use super::wire::{Reader, require};
use super::{DecodeError, DecodeResult};

/// The oldest version of the format that can read a file. The store's file has the store's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FormatVersion {
    V1 = 1,
    /// A store has a journal, and a queue's manifest may be followed by edits.
    V2 = 2,
}

/// What a frame says about its content.
pub(crate) struct Opened<'a> {
    pub content: Reader<'a>,
    pub version: FormatVersion,
    pub ignorable: u32,
    /// The bytes after the frame.
    pub rest: &'a [u8],
}

pub(super) const HEAD: usize = 16;
/// The bytes that the frame adds to its content.
pub(crate) const OVERHEAD: usize = HEAD + 4;

pub(crate) fn encode(magic: [u8; 4], content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    encode_with_flags(magic, 0, content)
}

/// Frames content and sets its `ignorable` flags. Each kind of file defines its own flags.
pub(crate) fn encode_with_flags(
    magic: [u8; 4],
    ignorable: u32,
    content: impl FnOnce(&mut Vec<u8>),
) -> Vec<u8> {
    encode_as(FormatVersion::V1, magic, ignorable, content)
}

/// Frames content that a release which does not know `version` must refuse.
pub(crate) fn encode_as(
    version: FormatVersion,
    magic: [u8; 4],
    ignorable: u32,
    content: impl FnOnce(&mut Vec<u8>),
) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    out.extend_from_slice(&magic);
    out.extend_from_slice(&(version as u16).to_le_bytes());
    out.resize(HEAD, 0);
    out[8..12].copy_from_slice(&ignorable.to_le_bytes());
    content(&mut out);
    let len = (out.len() - HEAD) as u32;
    out[12..HEAD].copy_from_slice(&len.to_le_bytes());
    out.extend_from_slice(&crc32fast::hash(&out).to_le_bytes());
    out
}

/// Verifies the frame at the start of `bytes`, and returns its content.
pub(crate) fn decode(magic: [u8; 4], bytes: &[u8]) -> DecodeResult<Reader<'_>> {
    decode_with_flags(magic, bytes).map(|(content, _)| content)
}

/// Verifies the frame at the start of `bytes`, and returns its content and its ignorable flags.
pub(crate) fn decode_with_flags(magic: [u8; 4], bytes: &[u8]) -> DecodeResult<(Reader<'_>, u32)> {
    open(magic, bytes).map(|it| (it.content, it.ignorable))
}

/// Verifies the frame at the start of `bytes`.
pub(crate) fn open(magic: [u8; 4], bytes: &[u8]) -> DecodeResult<Opened<'_>> {
    let mut reader = Reader(bytes);
    require(reader.array()? == magic, "it is not this kind of file")?;
    let (version, required, ignorable) = (reader.u16()?, reader.u16()?, reader.u32()?);
    let len = reader.u32()? as usize;
    let content = reader.take(len)?;
    if reader.u32()? != crc32fast::hash(&bytes[..HEAD + len]) {
        return Err(DecodeError::Checksum);
    }
    let version = match (version, required) {
        (1, 0) => FormatVersion::V1,
        (2, 0) => FormatVersion::V2,
        (1 | 2, flags) => return Err(DecodeError::UnknownFlags(flags)),
        (version, _) => return Err(DecodeError::UnknownVersion(version)),
    };
    Ok(Opened { content: Reader(content), version, ignorable, rest: reader.0 })
}
