//! The codecs of a record batch, each stopped at a limit on what it unpacks.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;

use zstd::zstd_safe::{self, ErrorCode, zstd_sys::ZSTD_ErrorCode};

use super::code::{Code, Refusal};

/// Starts the framing that Java's snappy library adds. Two version numbers follow, then blocks,
/// each after its length. librdkafka sends one bare block.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
/// No element of a snappy block yields more than 64 bytes for 3.
const SNAPPY_MAX_RATIO: usize = 22;
const LZ4: i16 = 3;
const LZ4_BLOCK_SHARE: usize = 64;
/// How many times its size a batch is first expected to unpack to.
const USUAL_RATIO: usize = 6;
/// No zstd block yields more than 128 KiB for 4 bytes.
const ZSTD_MAX_RATIO: usize = 32 << 10;
const ZSTD_FIRST_ROOM: usize = 16 << 10;
const ZSTD_NO_ROOM: ErrorCode =
    (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();

/// The memory that unpacking one request may still take.
pub struct Budget {
    limit: usize,
    left: usize,
    overdrawn: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: limit, overdrawn: false }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Does `work` with at most `room` of what is left. `None`, with nothing spent, if it was
    /// refused only for want of more room.
    pub fn within<T>(
        &mut self,
        room: usize,
        work: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Option<Result<T, Refusal>> {
        let withheld = self.left.saturating_sub(room);
        let mut part = Self { left: self.left - withheld, overdrawn: false, ..*self };
        let outcome = work(&mut part);
        (!part.overdrawn || withheld == 0).then(|| {
            self.left = withheld + part.left;
            outcome
        })
    }

    /// A refusal spends all that is left, so that the work for one request stays bounded too.
    pub fn spend(&mut self, bytes: usize) -> Result<(), Refusal> {
        let left = self.left.checked_sub(bytes);
        (self.left, self.overdrawn) = (left.unwrap_or(0), left.is_none());
        left.map(drop).ok_or_else(|| {
            Code::MESSAGE_TOO_LARGE.because(format_args!(
                "the request unpacks to more than {} bytes (--max-decompressed-bytes)",
                self.limit
            ))
        })
    }
}

/// A first guess at the memory that [`decompress`] takes, the decoder's own included.
pub fn likely_cost(codec: i16, input: &[u8]) -> usize {
    match codec {
        0 => 0,
        LZ4 => input.len() * USUAL_RATIO + 2 * lz4_block(input).unwrap_or(0),
        _ => (input.len() * USUAL_RATIO).max(ZSTD_FIRST_ROOM),
    }
}

/// Undoes the codec that a batch's attributes name.
pub fn decompress<'a>(
    codec: i16,
    input: &'a [u8],
    budget: &mut Budget,
) -> Result<Cow<'a, [u8]>, Refusal> {
    let output = match codec {
        0 => return Ok(Cow::Borrowed(input)),
        1 => drain("gzip", flate2::bufread::MultiGzDecoder::new(input), budget),
        2 => snappy(input, budget),
        LZ4 => lz4(input, budget),
        4 => zstd(input, budget),
        _ => Err(Code::UNSUPPORTED_COMPRESSION_TYPE.because(format_args!("no codec {codec}"))),
    };
    output.map(Cow::Owned)
}

fn drain(codec: &str, decoder: impl Read, budget: &mut Budget) -> Result<Vec<u8>, Refusal> {
    let mut output = Vec::new();
    let outcome = decoder.take((budget.left as u64).saturating_add(1)).read_to_end(&mut output);
    budget.spend(output.len())?;
    outcome.map_err(|error| invalid(codec, error))?;
    Ok(output)
}

fn lz4(input: &[u8], budget: &mut Budget) -> Result<Vec<u8>, Refusal> {
    // The decoder clears a block of the size that the frame names, however little is in it. A
    // share of that is charged, so that a request of many tiny frames cannot keep a thread busy.
    let block = lz4_block(input).ok_or_else(|| invalid("lz4", "it is not a frame"))?;
    budget.spend(block / LZ4_BLOCK_SHARE)?;
    drain("lz4", lz4_flex::frame::FrameDecoder::new(input), budget)
}

/// The size of block that an lz4 frame names.
fn lz4_block(input: &[u8]) -> Option<usize> {
    let [0x04, 0x22, 0x4d, 0x18, _, size, ..] = input else { return None };
    Some(1 << (8 + 2 * (size >> 4 & 7)))
}

/// A streaming decoder would reserve whatever window the frame names. Unpacking in one step needs
/// none, so this tries more and more room, and only what the content turns out to need is taken.
fn zstd(input: &[u8], budget: &mut Budget) -> Result<Vec<u8>, Refusal> {
    let most = input.len().saturating_mul(ZSTD_MAX_RATIO);
    let (mut room, mut spent) = (input.len().saturating_mul(4).max(ZSTD_FIRST_ROOM), 0);
    loop {
        room = room.min(most).min(spent + budget.left);
        let mut output = Vec::with_capacity(room);
        match zstd_safe::decompress(&mut output, input) {
            Ok(length) => return budget.spend(length.saturating_sub(spent)).map(|()| output),
            Err(ZSTD_NO_ROOM) if room < most => budget.spend(room + 1 - spent)?,
            Err(code) => return Err(invalid("zstd", zstd_safe::get_error_name(code))),
        }
        (spent, room) = (room + 1, (room + 1).saturating_mul(2));
    }
}

fn snappy(input: &[u8], budget: &mut Budget) -> Result<Vec<u8>, Refusal> {
    let mut output = Vec::new();
    let Some(framed) = input.strip_prefix(XERIAL_MAGIC) else {
        return snappy_block(input, &mut output, budget).map(|()| output);
    };
    let cut_short = || invalid("snappy", "a block is cut short");
    let mut blocks = framed.get(8..).ok_or_else(cut_short)?;
    while !blocks.is_empty() {
        let (length, rest) = blocks.split_first_chunk().ok_or_else(cut_short)?;
        let length = u32::from_be_bytes(*length) as usize;
        let (block, rest) = rest.split_at_checked(length).ok_or_else(cut_short)?;
        snappy_block(block, &mut output, budget)?;
        blocks = rest;
    }
    Ok(output)
}

fn snappy_block(block: &[u8], output: &mut Vec<u8>, budget: &mut Budget) -> Result<(), Refusal> {
    let failed = |error| invalid("snappy", error);
    let length = snap::raw::decompress_len(block).map_err(failed)?;
    if length / SNAPPY_MAX_RATIO > block.len() {
        return Err(invalid("snappy", "a block claims more bytes than it can hold"));
    }
    budget.spend(length)?;
    let start = output.len();
    output.resize(start + length, 0);
    snap::raw::Decoder::new().decompress(block, &mut output[start..]).map(drop).map_err(failed)
}

/// The checksum matched, so sending the same bytes again cannot help: the code is not retried.
fn invalid(codec: &str, cause: impl Display) -> Refusal {
    Code::INVALID_RECORD.because(format_args!("the batch is not valid {codec}: {cause}"))
}
