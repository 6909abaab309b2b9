//! The formats on disk and between replicas, as pure encoders and bounded decoders. Nothing here
//! does I/O, and no decoder panics or allocates by a number that it has not checked.
//!
//! [`wire`] has the primitives and [`envelope`] the frame around every small file and file header.
//! A [`segment`] holds [`batch`]es of [`record`]s, which [`batch_builder`] encodes, [`compression`]
//! packs and [`retime`] moves to another timeline. Each other module is one kind of file or
//! message. Numbers are little-endian, and a varint, `v` in the layouts, is LEB128.

pub(crate) mod append_history;
pub(crate) mod batch;
pub(crate) mod batch_builder;
pub(crate) mod catalog;
pub(crate) mod checkpoint;
pub(crate) mod compression;
#[cfg(feature = "serde")]
pub(crate) mod config;
pub(crate) mod envelope;
pub(crate) mod group;
pub(crate) mod journal;
pub(crate) mod key_run;
pub(crate) mod key_tree;
pub(crate) mod lineage;
pub(crate) mod manifest;
pub(crate) mod offset_index;
pub(crate) mod producer_state;
pub(crate) mod record;
pub(crate) mod removals;
pub(crate) mod retime;
pub(crate) mod segment;
mod settings;
pub(crate) mod shipment;
pub(crate) mod spans;
pub(crate) mod status;
pub(crate) mod sync_hint;
pub(crate) mod timeline;
pub(crate) mod transaction;
pub(crate) mod transaction_record;
pub(crate) mod transaction_state;
pub(crate) mod watch_token;
pub(crate) mod wire;

use crate::error::{Error, ErrorKind};

/// Why bytes could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("bytes are missing")]
    Truncated,
    #[error("checksum mismatch")]
    Checksum,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("format version {0} is unknown to this release")]
    UnknownVersion(u16),
    #[error("required feature flags {0:#06x} are unknown to this release")]
    UnknownFlags(u16),
    #[cfg(not(feature = "zstd"))]
    #[error("zstd needs a build with the \"zstd\" feature")]
    Zstd,
}

pub(crate) type DecodeResult<T> = Result<T, DecodeError>;

impl DecodeError {
    /// Whether the bytes are intact, but need a later release or another feature.
    pub(crate) fn is_unsupported(&self) -> bool {
        !matches!(self, Self::Truncated | Self::Checksum | Self::Malformed(_))
    }

    /// The error for the message at `offset` of one of the engine's own topics.
    #[cold]
    pub(crate) fn to_record_error(&self, whose: &str, offset: u64) -> Error {
        let kind = if self.is_unsupported() { ErrorKind::Unsupported } else { ErrorKind::Damaged };
        Error::new(kind, format!("{whose} record {offset} cannot be read: {self}"))
    }

    /// The error for a caller who passed these bytes as a `what`.
    #[cold]
    pub(crate) fn to_input_error(&self, what: &str) -> Error {
        let kind =
            if self.is_unsupported() { ErrorKind::Unsupported } else { ErrorKind::InvalidInput };
        Error::new(kind, format!("the bytes are not a usable {what}: {self}"))
    }
}

/// No offset reaches this, so sums of two never overflow, and each fits Kafka's signed offsets.
pub(crate) const OFFSET_LIMIT: u64 = 1 << 63;

/// The checksum for short inputs, where a CRC's set-up would cost more than its work.
#[inline(always)]
pub(crate) fn short_checksum(bytes: &[u8], seed: u64) -> u32 {
    xxhash_rust::xxh3::xxh3_64_with_seed(bytes, seed) as u32
}
