//! Where appends land: the active segment's reserved space, and the file of marks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Log;
use crate::disk::{HUGE_PAGE_BYTES, Mapping, PageSize, WritableMapping};
use crate::env::{Dir, Env, Purpose, Reads, Source};
use crate::error::{Error, ErrorKind, IoContext, Outcome, Result};
use crate::format::batch_builder::EncodedBatches;
use crate::format::segment::{HEADER_LEN, SegmentHeader};
use crate::format::sync_hint::{self, SyncHint};
use crate::segment::Segment;
use crate::sync::{Mutex, Ordering};

/// Space is reserved in steps that double between these, so an idle queue costs one block.
const FIRST_STEP: u64 = 4 << 10;
const LAST_STEP: u64 = 16 << 20;
/// Reserving can wait behind a fast writer's own syncs, so such a writer does it seldom.
const FAST_STEP: u64 = 64 << 20;
/// No step takes more than this share of what writers have left, so that other queues find some.
const SHARE_OF_SPARE: u64 = 16;
/// A writer that fills this much within this time gets large pages.
const FAST: (u64, Duration) = (1 << 20, Duration::from_millis(20));

/// While syncs cover less than the first of these, space is primed the second at a time.
const PRIMING: (u64, u64) = (16 << 10, 256 << 10);

/// The right to two mappings: of the active segment, and of the marks.
struct Permit(Arc<Env>);

impl Permit {
    fn take(env: &Arc<Env>) -> Option<Self> {
        let taken = env
            .tail_permits
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        taken.ok().map(|_| Self(env.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.tail_permits.fetch_add(1, Ordering::Relaxed);
    }
}

struct Mappings {
    segment: Box<dyn WritableMapping>,
    len: u64,
    marks: Box<dyn WritableMapping>,
    _permit: Permit,
}

/// The space that an append needs.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub bytes: u64,
    pub purpose: Purpose,
}

impl Demand {
    /// Unless `purpose` says otherwise, batches of tombstones alone are told from other data.
    #[inline(always)]
    pub(super) fn of(packed: &EncodedBatches, purpose: Option<Purpose>) -> Self {
        let only_deletes = packed.headers.iter().all(|header| {
            header.tombstones.is_some_and(|tombstones| tombstones.count == header.count.into())
        });
        let inferred = if only_deletes { Purpose::Tombstones } else { Purpose::Data };
        Self { bytes: packed.bytes.len() as u64, purpose: purpose.unwrap_or(inferred) }
    }
}

/// The segment that appends go to.
pub(super) struct Active {
    pub segment: Arc<Segment>,
    pub len: u64,
    /// The append time of its first batch.
    pub born: u64,
    reserved: u64,
    /// How far the reserved space was primed.
    primed: u64,
    mappings: Option<Mappings>,
    /// Where the tail cannot be mapped, a mapping that nobody reads. It keeps the file's inode when
    /// its descriptor is closed, and with it any write error that the next sync must report.
    anchor: Option<(Arc<dyn Mapping>, Permit)>,
    /// Whether mapping was tried since space was last reserved.
    mapping_tried: bool,
    /// The length and the time from which the writer's speed is being measured.
    lap: (u64, Duration),
    pub pages: PageSize,
}

impl Active {
    /// Makes the file, with room for its `first` batches.
    pub(super) fn create(
        dir: &Arc<Dir>,
        header: &SegmentHeader,
        capacity: u64,
        first: Demand,
        now: u64,
        pages: PageSize,
    ) -> Result<Self> {
        dir.env.admit(first.purpose, HEADER_LEN + first.bytes)?;
        let longest = capacity.max(HEADER_LEN + first.bytes);
        let segment = Arc::new(Segment::empty(dir, header, longest));
        let file = dir.create(&segment.file.name)?;
        segment.file.adopt(file.clone());
        let mut active = Self { born: now, reserved: 0, pages, ..Self::resume(segment) };
        let made = active.reserve(first, capacity);
        made.and_then(|()| {
            file.write_at(0, &header.encode()).io_context("write", &active.segment.file.path())
        })
        .inspect_err(|_| _ = dir.remove(&active.segment.file.name))?;
        Ok(active)
    }

    /// Goes on with a segment whose file ends at its last batch.
    pub(super) fn resume(segment: Arc<Segment>) -> Self {
        let summary = segment.summary();
        Self {
            lap: (summary.len, segment.dir().env.clock.elapsed()),
            pages: PageSize::Small,
            segment,
            len: summary.len,
            born: summary.first_time,
            reserved: summary.len,
            primed: 0,
            mappings: None,
            anchor: None,
            mapping_tried: false,
        }
    }

    /// Makes sure of room for an append, so that a full disk is met before anything is written.
    #[inline]
    pub(super) fn reserve(&mut self, demand: Demand, capacity: u64) -> Result<()> {
        if self.len + demand.bytes <= self.reserved {
            Ok(())
        } else {
            self.grow(self.len + demand.bytes, demand.purpose, capacity)
        }
    }

    #[cold]
    fn grow(&mut self, needed: u64, purpose: Purpose, capacity: u64) -> Result<()> {
        self.time_lap();
        let (source, dir) = (&self.segment.file, self.segment.dir());
        dir.env.admit(purpose, needed - self.reserved)?;
        let step = match self.pages {
            PageSize::Small => self.reserved.clamp(FIRST_STEP, LAST_STEP),
            PageSize::Huge => FAST_STEP,
        };
        let most = (dir.env.space.spare(Purpose::Data) / SHARE_OF_SPARE).max(FIRST_STEP);
        let step = step.next_power_of_two().min(1 << most.ilog2());
        let limit = dir.env.space.segment_limit(capacity);
        let ample = (needed + 1).next_multiple_of(step).min(limit).max(needed);
        let reserve = |end| {
            let reserved = source.file().and_then(|file| file.allocate(self.reserved..end));
            reserved.io_context("reserve space in", &source.path()).map(|()| end)
        };
        let from = self.reserved;
        self.reserved = match reserve(ample) {
            Err(error) if error.kind() == ErrorKind::DiskFull && ample > needed => reserve(needed),
            reserved => reserved,
        }?;
        dir.env.courtesy.note_reserved(self.reserved - from, dir.env.stamp());
        if let (PageSize::Huge, Ok(file)) = (self.pages, source.file()) {
            // The writer is already at the first page, and would only wait for the errand.
            let ahead = from + HUGE_PAGE_BYTES..self.reserved;
            dir.env.errands.offer(move || file.prefault(ahead));
        }
        self.mappings.take_if(|mappings| mappings.len < self.reserved);
        self.mapping_tried = false;
        Ok(())
    }

    /// Gives back the space that is reserved past the block in use. The file stays longer than its
    /// batches, since a repair takes one that ends with them to be synced.
    fn release(&mut self) -> Result<()> {
        let (source, len) = (&self.segment.file, (self.len + 1).next_multiple_of(FIRST_STEP));
        if len < self.reserved {
            // The cut may happen even if it fails.
            (self.reserved, self.primed) = (len, self.primed.min(len));
            source
                .file()
                .and_then(|file| file.set_len(len))
                .io_context("shorten", &source.path())?;
        }
        Ok(())
    }

    /// Sizes the pages to come by how fast the last ones were filled.
    pub(super) fn time_lap(&mut self) {
        let (filled, now) = (self.len - self.lap.0, self.segment.dir().env.clock.elapsed());
        if filled >= FAST.0 {
            let fast = now - self.lap.1 <= FAST.1 * (filled / FAST.0) as u32;
            (self.lap, self.pages) =
                ((self.len, now), if fast { PageSize::Huge } else { PageSize::Small });
            self.mappings.iter_mut().for_each(|mappings| mappings.segment.advise(self.pages));
        }
    }

    /// Makes small syncs cheaper, for a writer who is about to add `bytes` and sync them.
    pub(super) fn prepare_for_syncs(&mut self, bytes: u64) {
        let end = self.len + bytes;
        if end > self.primed && end - self.segment.synced_len() < PRIMING.0 {
            self.primed = self.reserved.min((end + 1).next_multiple_of(PRIMING.1));
            self.segment.file.file().into_iter().for_each(|file| file.zero_fill(end..self.primed));
        }
    }

    /// Maps the tail if it can, which spares each append its system call.
    #[inline]
    pub(super) fn prefer_mapping(&mut self, capacity: u64, marks: &MarksFile) {
        if self.mappings.is_none() && !std::mem::replace(&mut self.mapping_tried, true) {
            let anchor = self.anchor.take();
            self.mappings = self.map(capacity.max(self.reserved), marks);
            if self.mappings.is_none() {
                self.anchor = anchor.or_else(|| self.anchor());
            }
        }
    }

    #[cold]
    fn anchor(&self) -> Option<(Arc<dyn Mapping>, Permit)> {
        let permit = Permit::take(&self.segment.dir().env)?;
        Some((self.segment.file.file().ok()?.map(HEADER_LEN).ok()?, permit))
    }

    #[cold]
    fn map(&self, len: u64, marks: &MarksFile) -> Option<Mappings> {
        let permit = Permit::take(&self.segment.dir().env)?;
        let map = |source: &Source, len| source.file().ok()?.map_writable(len).ok()?;
        let mut segment = map(&self.segment.file, len)?;
        segment.advise(self.pages);
        Some(Mappings {
            segment,
            len,
            marks: map(&marks.source, sync_hint::FILE_LEN)?,
            _permit: permit,
        })
    }

    /// Stamps and writes batches for which there is room, and shows them in the segment.
    #[inline(always)]
    pub(super) fn write(&mut self, packed: &mut EncodedBatches) -> Result<()> {
        packed.write_headers(self.segment.salt, self.len, self.segment.synced_len());
        match &mut self.mappings {
            Some(mappings) => mappings.segment.write_at(self.len, &packed.bytes),
            None => self.write_plainly(&packed.bytes)?,
        }
        self.len += packed.bytes.len() as u64;
        self.segment.publish_batches(&packed.headers);
        Ok(())
    }

    fn write_plainly(&self, bytes: &[u8]) -> Result<()> {
        let source = &self.segment.file;
        let file = source.file().map_err(|error| Error::io("open", &source.path(), error))?;
        let written = file.write_at(self.len, bytes);
        written.map_err(|error| {
            Error::io("write", &source.path(), error).with_outcome(Outcome::Unknown)
        })
    }

    /// Notes an end that is about to be acknowledged unsynced.
    #[inline(always)]
    pub(super) fn note_acknowledged(&mut self, end: u64, marks: &MarksFile) -> Result<()> {
        let bytes = sync_hint::encode_acknowledged(end);
        match &mut self.mappings {
            Some(mappings) => mappings.marks.write_at(sync_hint::ACKNOWLEDGED_POS, &bytes),
            None => marks
                .write(sync_hint::ACKNOWLEDGED_POS, &bytes)
                .map_err(|error| Error::io("write", &marks.source.path(), error))?,
        }
        Ok(())
    }
}

impl Log {
    /// The size at which its segments end: `segment.bytes`, or less on a small disk.
    pub(crate) fn segment_limit(&self) -> u64 {
        self.env().space.segment_limit(self.config().segment_bytes)
    }

    /// Gives back the space that it has reserved for appends to come.
    pub(crate) fn release_reserved(&self) -> Result<()> {
        let mut writer = self.writer.lock();
        let is_sound = writer.failure.is_none();
        writer.active.as_mut().filter(|_| is_sound).map_or(Ok(()), Active::release)
    }
}

/// The file of marks. It is only evidence, so only the acknowledged end must not fail to be noted.
pub(super) struct MarksFile {
    source: Source,
    /// `None` until this process has written the file afresh.
    latest: Mutex<Option<SyncHint>>,
}

impl MarksFile {
    pub(super) fn new(dir: &Arc<Dir>) -> Self {
        Self {
            source: Source::new(dir, sync_hint::FILE_NAME.into(), 0, Reads::Plain),
            latest: Mutex::new(None),
        }
    }

    fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.source.file()?.write_at(at, bytes)
    }

    /// Writes the whole file as of this boot and mount, and makes it if need be.
    pub(super) fn begin(&self, marks: SyncHint, acknowledged: u64) -> Result<()> {
        let mut latest = self.latest.lock();
        if self.source.file().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            self.source.adopt(self.source.dir.create(sync_hint::FILE_NAME)?);
        }
        let (env, synced) = (&self.source.dir.env, latest.and_then(|latest| latest.synced));
        let marks = SyncHint {
            synced,
            boot_id: env.boot,
            mount_id: env.disk.mount_id(&self.source.path()),
            ..marks
        };
        let mut bytes = marks.encode();
        bytes.resize(sync_hint::ACKNOWLEDGED_POS as usize, 0);
        bytes.extend_from_slice(&sync_hint::encode_acknowledged(acknowledged));
        self.write(0, &bytes).io_context("write", &self.source.path())?;
        *latest = Some(marks);
        Ok(())
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut SyncHint)) {
        if let Some(marks) = &mut *self.latest.lock() {
            change(marks);
            _ = self.write(0, &marks.encode());
        }
    }

    /// Stops writing the file, which is evidence for the next recovery.
    pub(super) fn end(&self) {
        *self.latest.lock() = None;
        self.source.release();
    }
}
