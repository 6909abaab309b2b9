//! A key of any workload, held without allocating.

use std::ops::Deref;

const MAX_LEN: usize = 24;

#[derive(Clone, Copy)]
pub struct Key {
    bytes: [u8; MAX_LEN],
    len: usize,
}

impl Key {
    #[inline]
    pub fn new<const LEN: usize>(key: [u8; LEN]) -> Self {
        let mut bytes = [0; MAX_LEN];
        bytes[..LEN].copy_from_slice(&key);
        Self { bytes, len: LEN }
    }
}

impl Deref for Key {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Key {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}
