//! One file's bytes, both in the page cache and on the device.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;

use super::Keep;

pub(super) const PAGE: usize = 4096;
const SECTOR: usize = 512;

/// Pages are shared until they are written, which makes syncs and forks cheap. `None` is a hole: it
/// reads as zeros and has no space allocated.
type PageData = Option<Arc<[u8; PAGE]>>;

static ZEROS: LazyLock<Arc<[u8; PAGE]>> = LazyLock::new(|| Arc::new([0; PAGE]));

/// The pages that a range of bytes touches.
fn pages_of(range: &Range<usize>) -> Range<usize> {
    if range.is_empty() { 0..0 } else { range.start / PAGE..range.end.div_ceil(PAGE) }
}

/// The part of `range` that lies in page `index`, relative to the page and relative to the range.
fn overlap(range: &Range<usize>, index: usize) -> (Range<usize>, Range<usize>) {
    let base = index * PAGE;
    let (start, end) = (range.start.max(base), range.end.min(base + PAGE));
    (start - base..end - base, start - range.start..end - range.start)
}

fn writable(page: &mut PageData) -> &mut [u8; PAGE] {
    Arc::make_mut(page.get_or_insert_with(|| ZEROS.clone()))
}

#[derive(Clone, Default)]
struct FileImage {
    len: usize,
    pages: Vec<PageData>,
}

impl FileImage {
    fn page(&self, index: usize) -> PageData {
        self.pages.get(index).cloned().flatten()
    }

    fn set_page(&mut self, index: usize, page: PageData) {
        if let Some(slot) = self.pages.get_mut(index) {
            *slot = page;
        }
    }

    fn resize(&mut self, len: usize) {
        self.len = len;
        self.pages.resize(len.div_ceil(PAGE), None);
    }

    /// Bytes past the end must read as zeros if the file grows again.
    fn clear_past_end(&mut self) {
        if let Some(page @ Some(_)) = self.pages.get_mut(self.len / PAGE) {
            writable(page)[self.len % PAGE..].fill(0);
        }
    }
}

/// A page that differs from the device's.
#[derive(Clone, Default)]
struct DirtyPage {
    writes: u32,
    /// One of its earlier unsynced states, which background writeback may have stored.
    earlier: PageData,
}

/// What a sync covers: the file as it stood when the sync began.
pub(super) struct RunningSync {
    number: u64,
    len: usize,
    pages: Vec<(usize, PageData)>,
}

#[derive(Clone, Default)]
pub(super) struct Contents {
    cache: FileImage,
    device: FileImage,
    dirty: BTreeMap<usize, DirtyPage>,
    /// The pages whose blocks are shared with a reflink copy.
    shared: BTreeSet<usize>,
    syncs_begun: u64,
    latest_sync_done: u64,
}

impl Contents {
    /// Replaces the contents, in the cache and on the device.
    pub(super) fn replace(&mut self, bytes: &[u8], rng: &mut Rng) {
        self.cache = FileImage::default();
        self.write(0, bytes, rng);
        self.dirty.clear();
        self.device = self.cache.clone();
    }

    pub(super) fn len(&self) -> usize {
        self.cache.len
    }

    pub(super) fn allocated_pages(&self) -> usize {
        self.cache.pages.iter().flatten().count()
    }

    /// How many pages of `range` have no space yet.
    pub(super) fn unallocated_pages(&self, range: &Range<usize>) -> usize {
        pages_of(range).filter(|&at| !matches!(self.cache.pages.get(at), Some(Some(_)))).count()
    }

    pub(super) fn share(&mut self) {
        let allocated = |index: &usize| self.cache.pages[*index].is_some();
        self.shared = (0..self.cache.pages.len()).filter(allocated).collect();
    }

    /// How many pages of `range` a write would have to copy.
    pub(super) fn shared_pages(&self, range: &Range<usize>) -> usize {
        self.shared.range(pages_of(range)).count()
    }

    /// Fills `buffer` from bytes that the file holds.
    pub(super) fn read(&self, at: usize, buffer: &mut [u8]) {
        let range = at..at + buffer.len();
        for index in pages_of(&range) {
            let (in_page, in_buffer) = overlap(&range, index);
            let page = self.cache.pages[index].as_ref().unwrap_or(&ZEROS);
            buffer[in_buffer].copy_from_slice(&page[in_page]);
        }
    }

    pub(super) fn write(&mut self, at: usize, bytes: &[u8], rng: &mut Rng) {
        let range = at..at + bytes.len();
        self.reserve(&range);
        for index in pages_of(&range) {
            self.shared.remove(&index);
            let dirty = self.dirty.entry(index).or_default();
            if dirty.writes > 0 && rng.u32(..dirty.writes) == 0 {
                dirty.earlier = self.cache.page(index);
            }
            dirty.writes = dirty.writes.saturating_add(1);
            let (in_page, in_bytes) = overlap(&range, index);
            writable(&mut self.cache.pages[index])[in_page].copy_from_slice(&bytes[in_bytes]);
        }
    }

    pub(super) fn reserve(&mut self, range: &Range<usize>) {
        if !range.is_empty() && range.end > self.cache.len {
            self.cache.resize(range.end);
        }
        for index in pages_of(range) {
            self.cache.pages[index].get_or_insert_with(|| ZEROS.clone());
        }
    }

    pub(super) fn set_len(&mut self, len: usize) {
        for index in pages_of(&(len..self.cache.len)) {
            if self.device.page(index).is_some() {
                self.dirty.entry(index).or_default();
            }
        }
        self.cache.resize(len);
        self.cache.clear_past_end();
    }

    pub(super) fn begin_sync(&mut self) -> RunningSync {
        self.syncs_begun += 1;
        let pages = self.dirty.keys().map(|&index| (index, self.cache.page(index))).collect();
        RunningSync { number: self.syncs_begun, len: self.cache.len, pages }
    }

    /// Ends a sync. A page that fails to reach the device is still marked clean, as in Linux.
    pub(super) fn end_sync(&mut self, sync: RunningSync, mut arrives: impl FnMut() -> bool) {
        if sync.number < self.latest_sync_done {
            return;
        }
        self.latest_sync_done = sync.number;
        if arrives() {
            self.device.resize(sync.len);
        }
        for (index, page) in sync.pages {
            if self.cache.page(index).as_ref().map(Arc::as_ptr) == page.as_ref().map(Arc::as_ptr) {
                self.dirty.remove(&index);
            }
            if arrives() {
                self.device.set_page(index, page);
            }
        }
    }

    /// Evicts clean pages, so that those which a failed sync lost read as what the device holds.
    pub(super) fn evict(&mut self) {
        for (index, page) in self.cache.pages.iter_mut().enumerate() {
            if page.is_some() && !self.dirty.contains_key(&index) {
                *page = Some(self.device.page(index).unwrap_or_else(|| ZEROS.clone()));
            }
        }
    }

    pub(super) fn cut_power(&mut self, keep: Keep, rng: &mut Rng) {
        if !self.dirty.is_empty() || self.cache.len != self.device.len {
            // Whole files often survive or vanish together, which a choice per page would miss.
            match (keep, rng.u8(..5)) {
                (Keep::Nothing, _) | (Keep::Random, 0) => {}
                (Keep::Everything, _) | (Keep::Random, 1) => {
                    let sync = self.begin_sync();
                    self.end_sync(sync, || true);
                }
                (Keep::Random, _) => self.keep_random_part(rng),
            }
            self.device.clear_past_end();
        }
        self.dirty.clear();
        let mut content = self.device.clone();
        // Allocated space stays allocated in the part of the file that is left.
        for (page, before) in content.pages.iter_mut().zip(&self.cache.pages) {
            if page.is_none() && before.is_some() {
                *page = Some(ZEROS.clone());
            }
        }
        self.cache = content;
    }

    fn keep_random_part(&mut self, rng: &mut Rng) {
        let (old, new) = (self.device.len, self.cache.len);
        self.device.resize(match rng.u8(..6) {
            0 => old,
            1 => rng.u64(old.min(new) as u64..=old.max(new) as u64) as usize,
            _ => new,
        });
        for (&index, dirty) in &self.dirty {
            let (old, new) = (self.device.page(index), self.cache.page(index));
            let page = match rng.u8(..6) {
                0 => old,
                1 => dirty.earlier.clone().or(old),
                2 | 3 => tear(old, &new, rng),
                _ => new,
            };
            self.device.set_page(index, page);
        }
    }
}

/// A page of which each sector is old, new, or new only up to some byte.
fn tear(mut old: PageData, new: &PageData, rng: &mut Rng) -> PageData {
    let new = new.as_ref().unwrap_or(&ZEROS);
    for (torn, new) in writable(&mut old).chunks_mut(SECTOR).zip(new.chunks(SECTOR)) {
        let arrived = match rng.u8(..4) {
            0 => 0,
            1 => rng.u32(..SECTOR as u32) as usize,
            _ => SECTOR,
        };
        torn[..arrived].copy_from_slice(&new[..arrived]);
    }
    old
}
