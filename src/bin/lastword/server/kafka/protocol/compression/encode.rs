//! Compression of record batches. It happens for each fetch, so every codec runs at its fastest.

use std::io::{self, Cursor, Write};

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use zstd::zstd_safe::CCtx;

use super::{Codec, XERIAL_MAGIC, XERIAL_VERSIONS};

/// The size of the blocks that Java's snappy library writes.
const SNAPPY_BLOCK_BYTES: usize = 32 << 10;
const ZSTD_LEVEL: i32 = 1;

type Output<'a> = Cursor<&'a mut [u8]>;

pub struct Encoder {
    codec: Codec,
    /// It is kept from one batch to the next.
    zstd: Option<CCtx<'static>>,
}

impl Encoder {
    /// The most memory that an encoder takes, whatever the size of its input.
    pub const MAX_BYTES: usize = 768 << 10;

    pub fn new(codec: Codec) -> Self {
        Self { codec, zstd: None }
    }

    pub fn codec(&self) -> Codec {
        self.codec
    }

    /// Returns how many bytes it has written, or `None` if `output` is too small for them.
    pub fn compress(&mut self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        let write = match self.codec {
            Codec::Gzip => gzip,
            Codec::Snappy => snappy,
            Codec::Lz4 => lz4,
            // In one step it needs no window, and it states the size, by which clients allocate.
            Codec::Zstd => {
                let context = self.zstd.get_or_insert_with(CCtx::create);
                return context.compress(output, input, ZSTD_LEVEL).ok();
            }
        };
        let mut output = Cursor::new(output);
        write(input, &mut output).ok().map(|()| output.position() as usize)
    }
}

fn gzip(input: &[u8], output: &mut Output<'_>) -> io::Result<()> {
    let mut encoder = flate2::write::GzEncoder::new(output, flate2::Compression::fast());
    encoder.write_all(input)?;
    encoder.try_finish()
}

fn snappy(input: &[u8], output: &mut Output<'_>) -> io::Result<()> {
    output.write_all(XERIAL_MAGIC)?;
    output.write_all(XERIAL_VERSIONS)?;
    let mut buffer = vec![0; snap::raw::max_compress_len(input.len().min(SNAPPY_BLOCK_BYTES))];
    let mut encoder = snap::raw::Encoder::new();
    for block in input.chunks(SNAPPY_BLOCK_BYTES) {
        let size = encoder.compress(block, &mut buffer)?;
        output.write_all(&(size as u32).to_be_bytes())?;
        output.write_all(&buffer[..size])?;
    }
    Ok(())
}

/// The blocks are independent, as by default, since Java's client reads no others.
fn lz4(input: &[u8], output: &mut Output<'_>) -> io::Result<()> {
    let info = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(info, output);
    encoder.write_all(input)?;
    Ok(encoder.try_finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_that_is_full_at_any_byte_fails_and_leaves_the_encoder_usable() {
        let input = Vec::from_iter((0..2000_u32).map(|n| (n * n % 61) as u8));
        for mut encoder in Codec::ALL.map(Encoder::new) {
            let mut output = vec![0; input.len()];
            let size = encoder.compress(&input, &mut output).unwrap();
            assert!((0..size).all(|room| encoder.compress(&input, &mut output[..room]).is_none()));
            assert_eq!(encoder.compress(&input, &mut output), Some(size));
        }
    }

    #[test]
    fn zstd_stays_within_the_memory_of_an_encoder_for_the_largest_response() {
        let mut encoder = Encoder::new(Codec::Zstd);
        for size in [1 << 10, 128 << 10, 256 << 10, 16 << 20] {
            encoder.compress(&vec![7; size], &mut vec![0; size]).unwrap();
            assert!(encoder.zstd.as_ref().unwrap().sizeof() <= Encoder::MAX_BYTES);
        }
    }
}
