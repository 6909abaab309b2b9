//! Memory-mapped files.

#![allow(unsafe_code, reason = "mapping a file is unsafe by nature")]

use std::fs;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw};

use super::map_claim::MapClaim;
use super::{Address, Mapping, WritableMapping, prefetch_at_distance, system};

/// The mapping is raw because a slice over all of it would cover bytes that are still to be
/// written, or that lie past the file's end.
struct RealMapping {
    raw: MmapRaw,
    _claim: Option<MapClaim>,
}

fn options(len: u64) -> io::Result<MmapOptions> {
    let len = usize::try_from(len).map_err(|_| io::ErrorKind::OutOfMemory)?;
    Ok(MmapOptions::new().len(len).clone())
}

pub(super) fn for_reading(
    file: &fs::File,
    len: u64,
    claim: Option<MapClaim>,
) -> io::Result<Arc<dyn Mapping>> {
    if system::mapped_reads_need_space(file) {
        return Ok(Arc::new(Unmapped(file.try_clone()?)));
    }
    Ok(Arc::new(RealMapping { raw: options(len)?.map_raw_read_only(file)?, _claim: claim }))
}

pub(super) fn for_writing(file: &fs::File, len: u64) -> io::Result<Box<dyn WritableMapping>> {
    Ok(Box::new(RealMapping { raw: options(len)?.map_raw(file)?, _claim: None }))
}

/// Loads a range into the page cache. It touches no byte itself, so a file that has been truncated
/// meanwhile raises no signal.
#[cfg(target_os = "linux")]
pub(super) fn prefault(file: &fs::File, range: Range<u64>) -> io::Result<()> {
    let start = range.start / super::HUGE_PAGE_BYTES * super::HUGE_PAGE_BYTES;
    let map = options(range.end.saturating_sub(start))?.offset(start).map_raw_read_only(file)?;
    map.advise(memmap2::Advice::HugePage)?;
    // Each call holds the lock on the process's mappings, for which a lookup's `mmap` may wait.
    let page = super::HUGE_PAGE_BYTES as usize;
    let populate = |at| {
        std::thread::yield_now();
        map.advise_range(memmap2::Advice::PopulateRead, at, page.min(map.len() - at))
    };
    (0..map.len()).step_by(page).try_for_each(populate)
}

impl Mapping for RealMapping {
    fn bytes(self: Arc<Self>, range: Range<u64>, _min_len: usize) -> io::Result<Bytes> {
        if range.start > range.end || range.end > self.raw.len() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let range = range.start as usize..range.end as usize;
        Ok(Bytes::from_owner(MappedRange { map: self, range }))
    }

    fn is_zero_copy(&self) -> bool {
        true
    }
}

/// Reads with system calls, where a mapping could raise a signal on a full disk.
struct Unmapped(fs::File);

impl Mapping for Unmapped {
    fn bytes(self: Arc<Self>, range: Range<u64>, min_len: usize) -> io::Result<Bytes> {
        let mut buffer = vec![0; min_len];
        system::read_at(&self.0, range.start, &mut buffer).map(|()| buffer.into())
    }
}

/// A range of a mapping whose bytes no longer change.
struct MappedRange {
    map: Arc<RealMapping>,
    range: Range<usize>,
}

impl AsRef<[u8]> for MappedRange {
    fn as_ref(&self) -> &[u8] {
        let Self { map, range } = self;
        // SAFETY: the range lies within the mapping, which `self` keeps alive. The engine asks
        // only for bytes that the file holds, and never overwrites them or cuts them off.
        unsafe { std::slice::from_raw_parts(map.raw.as_ptr().add(range.start), range.len()) }
    }
}

impl WritableMapping for RealMapping {
    fn write_at(&mut self, at: u64, bytes: &[u8]) {
        assert!(at + bytes.len() as u64 <= self.raw.len() as u64, "a write passes its mapping");
        // SAFETY: the target lies within the mapping, and no reader has been given those bytes,
        // so they overlap no slice, `bytes` included.
        unsafe {
            let target = self.raw.as_mut_ptr().add(at as usize);
            if bytes.len() >= STREAM_MIN_BYTES {
                return stream(bytes, target);
            }
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len());
            // Prefetch the cache lines that the next small append will write.
            prefetch_at_distance(std::slice::from_raw_parts(target, bytes.len().min(512)), 1024);
        }
    }

    fn read_at(&self, at: u64, buffer: &mut [u8]) {
        assert!(at + buffer.len() as u64 <= self.raw.len() as u64, "a read passes its mapping");
        // SAFETY: the source lies within the mapping and is no longer written, and a unique
        // reference cannot overlap it.
        unsafe {
            let source = self.raw.as_ptr().add(at as usize);
            std::ptr::copy_nonoverlapping(source, buffer.as_mut_ptr(), buffer.len());
        }
    }

    fn address(&self) -> Address {
        Address::of(self.raw.as_ptr())
    }

    #[cfg(target_os = "linux")]
    fn advise(&mut self, pages: super::PageSize) {
        use memmap2::Advice::{HugePage, NoHugePage, Normal, Random};
        let advice = match pages {
            super::PageSize::Small => [NoHugePage, Random],
            super::PageSize::Huge => [HugePage, Normal],
        };
        advice.into_iter().for_each(|advice| _ = self.raw.advise(advice));
    }
}

const STREAM_MIN_BYTES: usize = 4 << 10;

/// Copies with non-temporal stores. An ordinary store first loads the line that it overwrites.
///
/// # Safety
///
/// The requirements of `copy_nonoverlapping` apply, and `bytes` must be at least 64 long.
unsafe fn stream(bytes: &[u8], target: *mut u8) {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut, reason = "nothing is streamed"))]
    let (mut done, source) = (0, bytes.as_ptr());
    // SAFETY: every access lies within the first `bytes.len()` bytes of either side, the streaming
    // stores are aligned, and the fence orders them before whatever tells readers of them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            done += target.align_offset(64);
            std::ptr::copy_nonoverlapping(source, target, done);
            while done + 64 <= bytes.len() {
                for at in [done, done + 16, done + 32, done + 48] {
                    _mm_stream_si128(target.add(at).cast(), _mm_loadu_si128(source.add(at).cast()));
                }
                done += 64;
            }
            _mm_sfence();
        }
        std::ptr::copy_nonoverlapping(source.add(done), target.add(done), bytes.len() - done);
    }
}
