//! Hints about memory: prefetching, huge pages, and giving pages back.

#![allow(unsafe_code, reason = "the processor and the system take such hints through unsafe calls")]

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Starts to load the cache line of `item`, so that several misses can overlap.
#[inline(always)]
pub(crate) fn prefetch<T>(item: &T) {
    prefetch_address(std::ptr::from_ref(item).cast());
}

/// A place in memory that may be prefetched, and need not be valid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Address(usize);

impl Address {
    #[inline(always)]
    pub(crate) fn of<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.addr())
    }

    #[inline(always)]
    pub(crate) fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// Starts to load the `len` bytes from it.
    #[inline(always)]
    pub(crate) fn prefetch(self, len: usize) {
        for line in self.0 / 64..=self.0.saturating_add(len) / 64 {
            prefetch_address(std::ptr::without_provenance(line * 64));
        }
    }
}

/// An [`Address`] that threads share.
#[derive(Default)]
pub(crate) struct SharedAddress(AtomicUsize);

impl SharedAddress {
    #[inline(always)]
    pub(crate) fn set(&self, address: Address) {
        self.0.store(address.0, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Address {
        Address(self.0.load(Relaxed))
    }
}

/// Prefetches about `bytes.len()` bytes, `distance` away from `bytes`. They need not be mapped.
#[inline(always)]
pub(crate) fn prefetch_at_distance(bytes: &[u8], distance: isize) {
    let first = bytes.as_ptr().wrapping_offset(distance);
    // The first two cache lines cover nearly all of a short message, with no loop.
    prefetch_address(first);
    prefetch_address(first.wrapping_add(64));
    let mut at = 128;
    while at + 32 < bytes.len() {
        prefetch_address(first.wrapping_add(at));
        at += 64;
    }
}

/// Prefetches the first three cache lines of `bytes`, which cover most records.
#[inline(always)]
pub(crate) fn prefetch_record(bytes: &[u8]) {
    [0, 64, 128].into_iter().for_each(|at| prefetch_address(bytes.as_ptr().wrapping_add(at)));
}

#[inline(always)]
fn prefetch_address(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address has no visible effect, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Zeroed memory for a table that is probed at random, on huge pages where the system has them.
pub(crate) fn alloc_table(len: usize) -> io::Result<memmap2::MmapMut> {
    let memory = memmap2::MmapMut::map_anon(len)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// A list that may take megabytes for a short while. It gives its pages back when it is dropped,
/// where the allocator would keep them for each thread that has ever made one.
#[derive(Default)]
pub(crate) struct LargeList<T: Copy>(Vec<T>);

impl<T: Copy> LargeList<T> {
    /// An empty one that is about to be filled, on huge pages where it is large enough for them.
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        let mut list = Self(Vec::with_capacity(capacity));
        #[cfg(target_os = "linux")]
        list.advise_spare(super::HUGE_PAGE_BYTES as usize, libc::MADV_HUGEPAGE);
        list
    }

    /// Moves it to a larger place, and gives back the pages of the one that it leaves.
    pub(crate) fn grow_to(&mut self, capacity: usize) {
        let old = std::mem::replace(self, Self(Vec::with_capacity(capacity)));
        self.0.extend_from_slice(&old);
    }

    /// Gives advice on the whole, aligned units in its spare capacity.
    #[cfg(target_os = "linux")]
    fn advise_spare(&mut self, unit: usize, advice: libc::c_int) {
        let spare = self.0.spare_capacity_mut().as_mut_ptr_range();
        let (start, end) =
            (spare.start.addr().next_multiple_of(unit), spare.end.addr() / unit * unit);
        if start < end {
            // SAFETY: the range lies within the list's allocation, and holds no value.
            unsafe { libc::madvise(spare.start.with_addr(start).cast(), end - start, advice) };
        }
    }
}

#[cfg(target_os = "linux")]
impl<T: Copy> Drop for LargeList<T> {
    fn drop(&mut self) {
        // A smaller one is soon used again, which saves its page faults.
        if self.0.capacity() * size_of::<T>() >= 1 << 20 {
            self.0.clear();
            self.advise_spare(64 << 10, libc::MADV_DONTNEED);
        }
    }
}

impl<T: Copy> From<Vec<T>> for LargeList<T> {
    fn from(list: Vec<T>) -> Self {
        Self(list)
    }
}

impl<T: Copy> Deref for LargeList<T> {
    type Target = Vec<T>;

    #[inline(always)]
    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T: Copy> DerefMut for LargeList<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}
