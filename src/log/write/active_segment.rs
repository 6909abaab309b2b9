//! The segment that appends go to: its preallocated space, and its writable mapping.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{AppendAddresses, SyncHintFile};
use crate::disk::{Address, HUGE_PAGE_BYTES, Mapping, PageSize, WritableMapping};
use crate::error::{Error, ErrorKind, IoContext, Outcome, Result};
use crate::format::batch_builder::EncodedBatches;
use crate::format::segment::{HEADER_LEN, SegmentHeader};
use crate::format::sync_hint;
use crate::fs::{CachedFile, Dir, Env, Purpose};
use crate::segment::Segment;

/// Space is preallocated in steps that double from this, so an idle queue costs one block.
const BLOCK_BYTES: u64 = 4 << 10;
/// No step takes more than a 16th of what writers have left, so that other queues find some.
const SPARE_DIVISOR: u64 = 16;

/// A permit for two mappings: of the active segment, and of the sync hint.
struct MappingPermit(Arc<Env>);

impl MappingPermit {
    fn take(env: &Arc<Env>) -> Option<Self> {
        let left = &env.write_mapping_permits;
        left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok()?;
        Some(Self(env.clone()))
    }
}

impl Drop for MappingPermit {
    fn drop(&mut self) {
        self.0.write_mapping_permits.fetch_add(1, Relaxed);
    }
}

struct WriteMappings {
    segment: Box<dyn WritableMapping>,
    len: u64,
    sync_hint: Box<dyn WritableMapping>,
    /// Where the two begin in memory.
    addresses: [Address; 2],
    _permit: MappingPermit,
}

/// The space that an append needs.
#[derive(Clone, Copy)]
pub(crate) struct SpaceNeeded {
    pub bytes: u64,
    pub purpose: Purpose,
}

impl SpaceNeeded {
    /// Without a `purpose`, batches that hold only tombstones are told from other data.
    #[inline(always)]
    pub(crate) fn of(batches: &EncodedBatches, purpose: Option<Purpose>) -> Self {
        let only_deletes = batches.headers.iter().all(|header| {
            header.tombstones.is_some_and(|tombstones| tombstones.count == u64::from(header.count))
        });
        let inferred = if only_deletes { Purpose::Tombstones } else { Purpose::Data };
        Self { bytes: batches.bytes.len() as u64, purpose: purpose.unwrap_or(inferred) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteMethod {
    /// Through the mapping, if there is one.
    Mapped,
    /// With a system call, which suits bytes that are about to be synced in place.
    Call,
}

pub(super) struct ActiveSegment {
    pub segment: Arc<Segment>,
    pub len: u64,
    /// The append time of its first batch.
    pub first_time: u64,
    pub page_size: PageSize,
    allocated: u64,
    /// With less than this left, it grows already, so that its pages are faulted in before their use.
    headroom: u64,
    mappings: Option<WriteMappings>,
    /// Where the file cannot be mapped for writing, a mapping that nobody reads. It keeps the inode
    /// when the descriptor is closed, and with it any write error that the next sync must report.
    inode_pin: Option<(Arc<dyn Mapping>, MappingPermit)>,
    /// Whether mapping was tried since space was last allocated.
    mapping_tried: bool,
    /// The time between its syncs, each of which would write a whole huge page again.
    pub sync_interval: Duration,
    /// The length and the time from which the write rate is being measured.
    rate_since: (u64, Duration),
}

impl ActiveSegment {
    /// Makes the file, with room for its `first` batches.
    pub(super) fn create(
        dir: &Arc<Dir>,
        header: &SegmentHeader,
        capacity: u64,
        first: SpaceNeeded,
        now: u64,
        page_size: PageSize,
    ) -> Result<Self> {
        dir.env.space.admit(first.purpose, HEADER_LEN + first.bytes)?;
        let segment = Arc::new(Segment::empty(dir, header, capacity.max(HEADER_LEN + first.bytes)));
        let (cached, file) = (segment.file.clone(), dir.create(&segment.file.name)?);
        cached.adopt(file.clone());
        let mut active = Self { first_time: now, allocated: 0, page_size, ..Self::resume(segment) };
        let write_header =
            |()| file.write_at(0, &header.encode()).io_context("write", &cached.path());
        let made = active.allocate(first, capacity).and_then(write_header);
        made.inspect_err(|_| _ = dir.remove(&cached.name)).map(|()| active)
    }

    /// Goes on with a segment whose file ends at its last batch.
    pub(super) fn resume(segment: Arc<Segment>) -> Self {
        let summary = segment.summary();
        Self {
            rate_since: (summary.len, segment.dir().env.clock.elapsed()),
            page_size: PageSize::Small,
            segment,
            len: summary.len,
            first_time: summary.first_time,
            allocated: summary.len,
            headroom: 0,
            mappings: None,
            inode_pin: None,
            mapping_tried: false,
            sync_interval: Duration::ZERO,
        }
    }

    /// Makes sure of room for an append, so that a full disk is met before anything is written.
    #[inline]
    pub(super) fn allocate(&mut self, space: SpaceNeeded, capacity: u64) -> Result<()> {
        let needed = self.len + space.bytes;
        if needed + self.headroom <= self.allocated {
            return Ok(());
        }
        self.headroom = 0;
        let grown = self.grow(needed.max(self.allocated + 1), space.purpose, capacity);
        if needed <= self.allocated { Ok(()) } else { grown }
    }

    #[cold]
    fn grow(&mut self, needed: u64, purpose: Purpose, capacity: u64) -> Result<()> {
        self.update_write_rate();
        let (cached, env, from) = (&self.segment.file, &self.segment.dir().env, self.allocated);
        env.space.admit(purpose, needed - from)?;
        let step = match self.page_size {
            PageSize::Small => from.clamp(BLOCK_BYTES, env.tuning.max_preallocation_bytes),
            PageSize::Huge => from.clamp(2 * HUGE_PAGE_BYTES, env.tuning.fast_preallocation_bytes),
        };
        let max_step = (env.space.last_spare() / SPARE_DIVISOR).max(BLOCK_BYTES);
        let step = step.next_power_of_two().min(1 << max_step.ilog2());
        let limit = env.space.segment_limit(capacity);
        let wanted = (needed + 1).next_multiple_of(step).min(limit).max(needed);
        let allocate =
            |end| cached.call("reserve space in", |file| file.allocate(from..end)).map(|()| end);
        let may_shrink = |error: &Error| error.kind() == ErrorKind::DiskFull && wanted > needed;
        self.allocated = match allocate(wanted) {
            Err(error) if may_shrink(&error) => allocate(needed),
            allocated => allocated,
        }?;
        env.throttle.record_preallocation(self.allocated - from);
        if self.page_size == PageSize::Huge {
            // At the first page the writer would only wait for the other thread.
            let ahead = from.max(HUGE_PAGE_BYTES)..self.allocated;
            let segment = Arc::downgrade(&self.segment);
            env.io_worker.offer_light(move || {
                let unsealed = segment.upgrade().filter(|it| !it.is_sealed());
                _ = unsealed.map(|it| it.file.file().map(|file| file.prefault(ahead)));
            });
            let has_more = self.allocated < limit && self.allocated - needed > HUGE_PAGE_BYTES / 2;
            self.headroom = if has_more { HUGE_PAGE_BYTES / 2 } else { 0 };
        }
        self.mappings.take_if(|mappings| mappings.len < self.allocated);
        self.mapping_tried = false;
        Ok(())
    }

    /// Gives back the space past the block in use. The file stays longer than its batches, since a
    /// repair takes a file that ends with a batch to be synced.
    pub(super) fn release_preallocated(&mut self) -> Result<()> {
        let (cached, len) = (&self.segment.file, (self.len + 1).next_multiple_of(BLOCK_BYTES));
        if len < self.allocated {
            // The truncation may take effect even if it fails.
            (self.allocated, self.headroom) = (len, 0);
            cached.call("shorten", |file| file.set_len(len))?;
        }
        Ok(())
    }

    /// Gives huge pages to a writer who fills a good part of one between syncs.
    pub(super) fn update_write_rate(&mut self) {
        let env = &self.segment.dir().env;
        let (quarters, now) = ((self.len - self.rate_since.0) >> 18, env.clock.elapsed());
        if quarters != 0 {
            let per_mib = (now - self.rate_since.1) * 4 / quarters as u32;
            let is_fast = per_mib < self.sync_interval.min(env.tuning.fast_write_per_mib);
            self.page_size = if is_fast { PageSize::Huge } else { PageSize::Small };
            self.rate_since = (self.len, now);
            self.mappings.iter_mut().for_each(|mappings| mappings.segment.advise(self.page_size));
        }
    }

    /// Maps the file for writing if it can, which spares each append its system call.
    #[inline]
    pub(super) fn prefer_mapping(&mut self, capacity: u64, hint: &SyncHintFile) {
        if self.mappings.is_none() && !std::mem::replace(&mut self.mapping_tried, true) {
            let inode_pin = self.inode_pin.take();
            self.mappings = self.map(capacity.max(self.allocated), hint);
            if self.mappings.is_none() {
                self.inode_pin = inode_pin.or_else(|| self.pin_inode());
            }
        }
    }

    #[cold]
    fn pin_inode(&self) -> Option<(Arc<dyn Mapping>, MappingPermit)> {
        let permit = MappingPermit::take(&self.segment.dir().env)?;
        Some((self.segment.file.file().ok()?.map(HEADER_LEN).ok()?, permit))
    }

    #[cold]
    fn map(&self, len: u64, hint: &SyncHintFile) -> Option<WriteMappings> {
        let _permit = MappingPermit::take(&self.segment.dir().env)?;
        let map = |cached: &CachedFile, len| cached.file().ok()?.map_writable(len).ok()?;
        let mut segment = map(&self.segment.file, len)?;
        segment.advise(self.page_size);
        let sync_hint = map(&hint.file, sync_hint::FILE_LEN)?;
        let addresses = [segment.address(), sync_hint.address()];
        Some(WriteMappings { segment, len, sync_hint, addresses, _permit })
    }

    /// Completes the headers of batches for which there is room, writes them, and shows them.
    #[inline(always)]
    pub(super) fn write(&mut self, batches: &mut EncodedBatches, how: WriteMethod) -> Result<()> {
        batches.write_headers(self.segment.salt, self.len, self.segment.synced_len());
        match self.mappings.as_mut().filter(|_| how == WriteMethod::Mapped) {
            Some(mappings) => mappings.segment.write_at(self.len, &batches.bytes),
            None => self.write_unmapped(&batches.bytes)?,
        }
        self.len += batches.bytes.len() as u64;
        self.segment.publish_batches(&batches.headers);
        Ok(())
    }

    fn write_unmapped(&self, bytes: &[u8]) -> Result<()> {
        let cached = &self.segment.file;
        let written = cached.call("open", |file| Ok(file.write_at(self.len, bytes)))?;
        written.map_err(|error| {
            Error::io("write", &cached.path(), error).with_outcome(Outcome::Unknown)
        })
    }

    #[inline(always)]
    pub(super) fn record_addresses(&self, next: &AppendAddresses) {
        next.segment.set(Address::of(&*self.segment));
        if let Some(WriteMappings { segment, sync_hint, addresses, .. }) = &self.mappings {
            next.segment_end.set(addresses[0].add(self.len as usize));
            next.sync_hint.set(addresses[1].add(sync_hint::JOURNALED_POS as usize));
            next.mappings[0].set(Address::of(&**segment));
            next.mappings[1].set(Address::of(&**sync_hint));
        }
    }

    /// Whether the system keeps the file's write errors for its next sync, even if it is closed.
    pub(super) fn is_pinned(&self) -> bool {
        self.mappings.is_some() || self.inode_pin.is_some()
    }

    /// Fills `buffer` from the mapping, and says whether there is one.
    #[inline]
    pub(super) fn read_mapped(&self, at: u64, buffer: &mut [u8]) -> bool {
        self.mappings.as_ref().map(|mappings| mappings.segment.read_at(at, buffer)).is_some()
    }

    /// Writes to the log's sync hint, with no system call if it can.
    #[inline(always)]
    pub(super) fn write_hint(&mut self, at: u64, bytes: &[u8], hint: &SyncHintFile) -> Result<()> {
        match &mut self.mappings {
            Some(mappings) => mappings.sync_hint.write_at(at, bytes),
            None => hint.write_at(at, bytes)?,
        }
        Ok(())
    }
}
