//! Frames, and reading and writing them.
//!
//! ```text
//! length u32 | checksum u32 | tag u8 | kind u8 | number u64 | body (postcard)
//! ```
//!
//! Integers are little-endian. The length is the body's, and the checksum (CRC-32) covers all that
//! follows it. The number is a call's, or in a beat the sender's generation.

use std::io;
use std::time::Duration;

use bytes::Buf;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

const HEADER_BYTES: usize = 18;
/// How much is read at a time, and how much is gathered for one write.
pub const BUFFER_BYTES: usize = 64 << 10;
/// A connection on which nothing moves for this long is given up.
pub const STALL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Hello,
    Beat,
    Request,
    Reply,
}

pub struct Frame {
    pub tag: Tag,
    pub kind: u8,
    pub number: u64,
    pub body: Vec<u8>,
}

/// A frame that is ready to be written, with its share of a budget.
pub struct Outgoing {
    pub bytes: Vec<u8>,
    pub _share: Option<OwnedSemaphorePermit>,
}

impl Outgoing {
    pub fn number(&self) -> u64 {
        (&self.bytes[HEADER_BYTES - 8..]).get_u64_le()
    }
}

pub fn invalid(text: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text.to_string())
}

fn stalled<E>(_: E) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("the connection stalled for {STALL:?}"))
}

/// Fails if the body is longer than `limit`.
pub fn encode(
    (tag, kind, number): (Tag, u8, u64),
    body: &impl Serialize,
    limit: usize,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(256);
    bytes.extend([0; 8]);
    bytes.extend([tag as u8, kind]);
    bytes.extend(number.to_le_bytes());
    postcard::to_io(body, &mut bytes).map_err(invalid)?;
    let length = check_length(bytes.len() - HEADER_BYTES, limit)? as u32;
    let checksum = crc32fast::hash(&bytes[8..]);
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(body).map_err(invalid)? {
        (value, []) => Ok(value),
        _ => Err(invalid("a message has bytes after its end")),
    }
}

fn check_length(length: usize, limit: usize) -> io::Result<usize> {
    match length <= limit {
        true => Ok(length),
        false => Err(invalid(format!("a message of {length} bytes is over the limit of {limit}"))),
    }
}

/// The buffer grows with what arrives, not with what was announced.
pub async fn read_bytes(
    stream: &mut (impl AsyncRead + Unpin),
    count: usize,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < count {
        let missing = count - bytes.len();
        if bytes.len() == bytes.capacity() {
            bytes.reserve_exact(missing.min(bytes.len().max(BUFFER_BYTES)));
        }
        let mut rest = (&mut *stream).take(missing as u64);
        if timeout(STALL, rest.read_buf(&mut bytes)).await.map_err(stalled)?? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
    }
    Ok(bytes)
}

pub async fn read(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Frame> {
    let header = read_bytes(stream, HEADER_BYTES).await?;
    let mut fields = &header[..];
    let length = check_length(fields.get_u32_le() as usize, limit)?;
    let checksum = fields.get_u32_le();
    let body = read_bytes(stream, length).await?;
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(fields);
    hasher.update(&body);
    if hasher.finalize() != checksum {
        return Err(invalid("a frame's checksum does not match"));
    }
    let tags = [Tag::Hello, Tag::Beat, Tag::Request, Tag::Reply];
    let tag =
        *tags.get(usize::from(fields[0])).ok_or_else(|| invalid("a frame's tag is unknown"))?;
    Ok(Frame { tag, kind: fields[1], number: (&fields[2..]).get_u64_le(), body })
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match timeout(STALL, stream.write(bytes)).await.map_err(stalled)?? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => bytes = &bytes[written..],
        }
    }
    timeout(STALL, stream.flush()).await.map_err(stalled)?
}
