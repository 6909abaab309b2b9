//! Decompression of record batches, with a limit on the memory that one request may take.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Read;

use bytes::Buf;
use zstd::zstd_safe::{self, ErrorCode, zstd_sys::ZSTD_ErrorCode};

use super::super::{ApiError, ApiResult, Code};
use super::{Codec, XERIAL_MAGIC, XERIAL_VERSIONS};

/// No element of a snappy block yields more than 64 bytes for 3.
const SNAPPY_MAX_RATIO: usize = 22;
/// The budget is charged one part in this many of the block size that an lz4 frame declares.
const LZ4_BLOCK_SHARE: usize = 64;
/// The compression ratio that the first estimate of a batch's size assumes.
const USUAL_RATIO: usize = 6;
/// No zstd block yields more than 128 KiB for 4 bytes.
const ZSTD_MAX_RATIO: usize = 32 << 10;
const ZSTD_INITIAL_BYTES: usize = 16 << 10;
const ZSTD_OUTPUT_FULL: ErrorCode =
    (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();

/// The bytes that decoding the batches of one request may still allocate.
pub struct DecodeBudget {
    limit: usize,
    left: usize,
    exceeded: bool,
}

impl DecodeBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, left: limit, exceeded: false }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Runs `work` with at most `max_bytes` of what is left. If it fails only because of that
    /// lower limit, this spends nothing and returns `None`.
    pub fn with_limit<T>(
        &mut self,
        max_bytes: usize,
        work: impl FnOnce(&mut Self) -> ApiResult<T>,
    ) -> Option<ApiResult<T>> {
        let withheld = self.left.saturating_sub(max_bytes);
        let mut part = Self { left: self.left - withheld, exceeded: false, ..*self };
        let outcome = work(&mut part);
        (!part.exceeded || withheld == 0).then(|| {
            self.left = withheld + part.left;
            outcome
        })
    }

    /// A failure spends all that is left, so that the CPU time of one request is bounded too.
    pub fn spend(&mut self, bytes: usize) -> ApiResult {
        let left = self.left.checked_sub(bytes);
        (self.left, self.exceeded) = (left.unwrap_or(0), left.is_none());
        left.map(drop).ok_or_else(|| {
            Code::MESSAGE_TOO_LARGE.error(format_args!(
                "the request unpacks to more than {} bytes (--max-decompressed-bytes)",
                self.limit
            ))
        })
    }
}

/// Estimates the memory that [`decompress`] takes, including the decoder's own.
pub fn estimated_cost(codec: i16, input: &[u8]) -> usize {
    match Codec::numbered(codec) {
        Ok(None) => 0,
        Ok(Some(Codec::Lz4)) => input.len() * USUAL_RATIO + 2 * lz4_block_size(input).unwrap_or(0),
        _ => (input.len() * USUAL_RATIO).max(ZSTD_INITIAL_BYTES),
    }
}

/// `codec` is the number in a batch's attributes.
pub fn decompress<'a>(
    codec: i16,
    input: &'a [u8],
    budget: &mut DecodeBudget,
) -> ApiResult<Cow<'a, [u8]>> {
    let output = match Codec::numbered(codec)? {
        None => return Ok(Cow::Borrowed(input)),
        Some(Codec::Gzip) => read_all("gzip", flate2::bufread::MultiGzDecoder::new(input), budget),
        Some(Codec::Snappy) => snappy(input, budget),
        Some(Codec::Lz4) => lz4(input, budget),
        Some(Codec::Zstd) => zstd(input, budget),
    };
    output.map(Cow::Owned)
}

fn read_all(codec: &str, decoder: impl Read, budget: &mut DecodeBudget) -> ApiResult<Vec<u8>> {
    let mut output = Vec::new();
    let outcome = decoder.take((budget.left as u64).saturating_add(1)).read_to_end(&mut output);
    budget.spend(output.len())?;
    outcome.map_err(|error| invalid(codec, error))?;
    Ok(output)
}

fn lz4(input: &[u8], budget: &mut DecodeBudget) -> ApiResult<Vec<u8>> {
    // The decoder zeroes a block of the size that the frame declares, however little is in it. A
    // share of that is charged, so that a request of many tiny frames cannot keep a thread busy.
    let block = lz4_block_size(input).ok_or_else(|| invalid("lz4", "it is not a frame"))?;
    budget.spend(block / LZ4_BLOCK_SHARE)?;
    read_all("lz4", lz4_flex::frame::FrameDecoder::new(input), budget)
}

/// The block size that an lz4 frame declares.
fn lz4_block_size(input: &[u8]) -> Option<usize> {
    let [0x04, 0x22, 0x4d, 0x18, _, size, ..] = input else { return None };
    Some(1 << (8 + 2 * (size >> 4 & 7)))
}

/// A streaming decoder would allocate whatever window the frame declares. Decompressing in one
/// step needs no window, so this doubles the output buffer until the content fits.
fn zstd(input: &[u8], budget: &mut DecodeBudget) -> ApiResult<Vec<u8>> {
    let max_size = input.len().saturating_mul(ZSTD_MAX_RATIO);
    let (mut size, mut spent) = (input.len().saturating_mul(4).max(ZSTD_INITIAL_BYTES), 0);
    loop {
        size = size.min(max_size).min(spent + budget.left);
        let mut output = Vec::with_capacity(size);
        match zstd_safe::decompress(&mut output, input) {
            Ok(length) => return budget.spend(length.saturating_sub(spent)).map(|()| output),
            Err(ZSTD_OUTPUT_FULL) if size < max_size => budget.spend(size + 1 - spent)?,
            Err(code) => return Err(invalid("zstd", zstd_safe::get_error_name(code))),
        }
        (spent, size) = (size + 1, (size + 1).saturating_mul(2));
    }
}

fn snappy(input: &[u8], budget: &mut DecodeBudget) -> ApiResult<Vec<u8>> {
    let mut output = Vec::new();
    let Some(framed) = input.strip_prefix(XERIAL_MAGIC) else {
        return snappy_block(input, &mut output, budget).map(|()| output);
    };
    let cut_short = || invalid("snappy", "a block is cut short");
    let mut blocks = framed.get(XERIAL_VERSIONS.len()..).ok_or_else(cut_short)?;
    while !blocks.is_empty() {
        let length = blocks.try_get_u32().map_err(|_| cut_short())? as usize;
        snappy_block(blocks.split_off(..length).ok_or_else(cut_short)?, &mut output, budget)?;
    }
    Ok(output)
}

fn snappy_block(block: &[u8], output: &mut Vec<u8>, budget: &mut DecodeBudget) -> ApiResult {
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

/// The checksum matched, so a retry cannot help, and clients do not retry this code.
fn invalid(codec: &str, cause: impl Display) -> ApiError {
    Code::INVALID_RECORD.error(format_args!("the batch is not valid {codec}: {cause}"))
}
