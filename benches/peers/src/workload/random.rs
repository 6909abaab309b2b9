//! W's keys and values: random bytes.

use std::sync::LazyLock;

use super::mix;

pub const KEY_LEN: usize = 16;

/// Far more than any compressor's window, so values do not compress.
const POOL_LEN: usize = (16 << 20) + 1;
static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..(POOL_LEN as u64 + 2048) / 8).flat_map(|word| mix(!word).to_le_bytes()).collect()
});

#[inline]
pub fn key(id: u64) -> [u8; KEY_LEN] {
    (u128::from(mix(id)) | u128::from(id) << 64).to_le_bytes()
}

#[inline]
pub fn value(number: u64, len: usize) -> &'static [u8] {
    let at = (number * len as u64 % POOL_LEN as u64) as usize;
    &POOL[at..at + len]
}
