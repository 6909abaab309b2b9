//! The codecs of record batches.

mod decode;
mod encode;

use super::{ApiResult, Code};
pub use decode::{DecodeBudget, decompress, estimated_cost};
pub use encode::Encoder;

/// Starts the framing that Java's snappy library adds. Two version numbers follow, then blocks,
/// each after its length. librdkafka sends one bare block, and reads either form.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];

/// Each has the number that stands for it in a batch's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    pub const ALL: [Self; 4] = [Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The codec that a value of `compression.type` names, if it names one.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|codec| codec.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }

    /// The number 0 stands for no compression.
    fn numbered(number: i16) -> ApiResult<Option<Self>> {
        match Self::ALL.into_iter().find(|codec| *codec as i16 == number) {
            None if number != 0 => {
                Err(Code::UNSUPPORTED_COMPRESSION_TYPE.error(format_args!("no codec {number}")))
            }
            found => Ok(found),
        }
    }
}
