//! Compression of a batch's payload.

use lz4_flex::block::decompress_into;

use super::{DecodeError, DecodeResult};
use crate::config::Compression;

const BAD_PAYLOAD: DecodeError =
    DecodeError::Malformed("the batch does not decompress to its stated size");

/// About how many bytes of records are compressed together. A lookup decompresses them all.
pub(crate) fn block_bytes(codec: Compression) -> Option<usize> {
    match codec {
        Compression::None => None,
        Compression::Lz4 => Some(2 << 10),
        Compression::Zstd => Some(16 << 10),
    }
}

/// `raw` compressed, or `None` if that is no smaller.
#[inline]
pub(super) fn compress(codec: Compression, raw: &[u8]) -> Option<Vec<u8>> {
    let output = match codec {
        Compression::None => None,
        Compression::Lz4 => Some(lz4_flex::block::compress(raw)),
        Compression::Zstd => zstd::compress(raw),
    };
    output.filter(|output| output.len() < raw.len())
}

/// Never makes more than `len` bytes, which the caller has bounded.
pub(super) fn decompress(codec: Compression, input: &[u8], len: usize) -> DecodeResult<Vec<u8>> {
    let mut raw = vec![0; len];
    let written = match codec {
        Compression::None => return Err(BAD_PAYLOAD),
        Compression::Lz4 => decompress_into(input, &mut raw).map_err(|_| BAD_PAYLOAD)?,
        Compression::Zstd => zstd::decompress(input, &mut raw)?,
    };
    if written == len { Ok(raw) } else { Err(BAD_PAYLOAD) }
}

#[cfg(feature = "zstd")]
mod zstd {
    use std::cell::RefCell;

    use zstd::bulk::{Compressor, Decompressor};

    // A context costs more to make than a small batch costs to process.
    thread_local! {
        static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
        static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
    }

    pub(super) fn compress(raw: &[u8]) -> Option<Vec<u8>> {
        COMPRESSOR.try_with(|context| context.borrow_mut().compress(raw).ok()).ok()?
    }

    pub(super) fn decompress(input: &[u8], raw: &mut [u8]) -> super::DecodeResult<usize> {
        DECOMPRESSOR
            .try_with(|context| context.borrow_mut().decompress_to_buffer(input, raw))
            .unwrap_or_else(|_| zstd::bulk::decompress_to_buffer(input, raw))
            .map_err(|_| super::BAD_PAYLOAD)
    }
}

#[cfg(not(feature = "zstd"))]
mod zstd {
    pub(super) fn compress(_: &[u8]) -> Option<Vec<u8>> {
        None
    }

    pub(super) fn decompress(_: &[u8], _: &mut [u8]) -> super::DecodeResult<usize> {
        Err(super::DecodeError::Zstd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_that_grows_past_its_stated_size_or_falls_short_is_refused() {
        let raw = vec![7; 1 << 20];
        let zstd = cfg!(feature = "zstd").then_some(Compression::Zstd);
        for codec in zstd.into_iter().chain([Compression::Lz4]) {
            let input = compress(codec, &raw).unwrap();
            assert!(decompress(codec, &input, raw.len()).unwrap() == raw);
            for stated in [0, 100, raw.len() - 1, raw.len() + 1] {
                assert!(decompress(codec, &input, stated).is_err(), "{codec:?} {stated}");
            }
        }
    }
}
