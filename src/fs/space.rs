//! How much of the disk is free, and who may take it.
//!
//! All sizes follow from the store's *allowance*: its segments plus what is free. A segment, and so
//! a step of compaction, holds at most a 32nd of that. Writers leave room for two steps.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use super::reserve::Reserve;
use crate::config::TopicConfig;
use crate::disk::Disk;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::runtime::{JobKind, NEVER, Scheduler, Subject};

const SEGMENTS_IN_ALLOWANCE: u64 = 32;
/// However small the disk, a segment may hold this much.
const MIN_SEGMENT_BYTES: u64 = 16 << 10;
/// Space is low when writers have less than the allowance divided by this left.
const LOW_DIVISOR: u64 = 8;
/// More than a new segment's header and the rounding to blocks add to a write.
const WRITE_OVERHEAD_BYTES: u64 = 8 << 10;
/// A write that the system refuses this often needs more than it has asked for, and gives up.
const MAX_REFUSALS: u32 = 8;

/// What space is wanted for. Each may go further into the headroom than the one before it, so that
/// a user whose data is refused can still make room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Data,
    KeyIndex,
    Tombstones,
    /// The groups' offsets. The compactor takes their lock, so their writer cannot wait for it.
    Records,
}

/// What a writer lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shortage {
    /// This many bytes beyond the headroom that it must leave.
    Bytes(Purpose, u64),
    /// The system has refused space that it reports as free, as under a quota.
    Unexplained,
}

/// Frees space for a writer. The store implements it, with the compactor.
pub(crate) trait Reclaimer: Send + Sync {
    /// Returns once the write is worth trying again, or with why nothing more can be freed.
    fn make_room(&self, shortage: Shortage) -> Result<()>;
}

pub(crate) struct DiskSpace {
    disk: Arc<dyn Disk>,
    scheduler: Arc<Scheduler>,
    /// `None` in a backup, which is not limited.
    store: Option<PathBuf>,
    pub reserve: Reserve,
    /// Set before the store takes any write.
    pub reclaimer: OnceLock<Weak<dyn Reclaimer>>,
    /// This and `free` are as last measured, and `u64::MAX` where the system does not tell.
    allowance: AtomicU64,
    free: AtomicU64,
    /// The bytes of all segments, as their queues last reported them.
    stored: AtomicU64,
    /// The greatest `segment.bytes` that any topic has had, and at least the default.
    largest_segment: AtomicU64,
    /// The most that writers have had left since space was last reclaimed.
    peak_spare: AtomicU64,
    /// What is kept for the writer who is making room, so that others do not take it first.
    earmarked: AtomicU64,
    writes_waiting: AtomicU64,
    writes_refused: AtomicU64,
}

impl DiskSpace {
    pub(super) fn new(disk: Arc<dyn Disk>, jobs: Arc<Scheduler>, store: Option<&Path>) -> Self {
        Self {
            reserve: Reserve::new(disk.clone(), store),
            disk,
            scheduler: jobs,
            store: store.map(Path::to_owned),
            reclaimer: OnceLock::new(),
            allowance: AtomicU64::new(u64::MAX),
            free: AtomicU64::new(u64::MAX),
            stored: AtomicU64::new(0),
            largest_segment: AtomicU64::new(TopicConfig::default().segment_bytes),
            peak_spare: AtomicU64::new(u64::MAX),
            earmarked: AtomicU64::new(0),
            writes_waiting: AtomicU64::new(0),
            writes_refused: AtomicU64::new(0),
        }
    }

    pub(crate) fn writes_waiting(&self) -> u64 {
        self.writes_waiting.load(Relaxed)
    }

    pub(crate) fn writes_refused(&self) -> u64 {
        self.writes_refused.load(Relaxed)
    }

    /// Keeps other writers from `bytes` of space until the result is dropped.
    pub(crate) fn earmark(&self, bytes: u64) -> impl Drop {
        self.earmarked.fetch_add(bytes, Relaxed);
        scopeguard::guard(bytes, |bytes| _ = self.earmarked.fetch_sub(bytes, Relaxed))
    }

    /// Records that one queue's segments have gone from `before` to `now` bytes.
    pub(crate) fn record_stored(&self, before: u64, now: u64) {
        self.stored.fetch_add(now.wrapping_sub(before), Relaxed);
    }

    pub(crate) fn record_segment_bytes(&self, setting: u64) {
        self.largest_segment.fetch_max(setting, Relaxed);
    }

    /// The size at which a segment ends, where the setting is `segment_bytes`.
    #[inline]
    pub(crate) fn segment_limit(&self, segment_bytes: u64) -> u64 {
        let share = self.allowance.load(Relaxed) / SEGMENTS_IN_ALLOWANCE;
        segment_bytes.min(share.max(MIN_SEGMENT_BYTES))
    }

    /// The most that a step of compaction writes.
    pub(crate) fn step(&self) -> u64 {
        self.segment_limit(self.largest_segment.load(Relaxed))
    }

    /// The most that may be unsynced, since recovery must have room to copy it.
    #[inline]
    pub(crate) fn unsynced_limit(&self) -> u64 {
        (self.free.load(Relaxed) / 2).max(MIN_SEGMENT_BYTES)
    }

    /// What reclaiming aims to leave to writers, so that it is not needed again at once.
    pub(crate) fn reclaim_target(&self) -> u64 {
        self.allowance.load(Relaxed) / LOW_DIVISOR * 2
    }

    fn headroom(&self, purpose: Purpose) -> u64 {
        match purpose {
            Purpose::Data => 2 * self.step(),
            Purpose::KeyIndex => 3 * self.step() / 2,
            Purpose::Tombstones => self.step(),
            Purpose::Records => 0,
        }
    }

    /// How much data writers could add when space was last measured.
    pub(crate) fn last_spare(&self) -> u64 {
        self.free.load(Relaxed).saturating_sub(self.headroom(Purpose::Data))
    }

    /// Whether space was low when it was last measured.
    pub(crate) fn was_low(&self) -> bool {
        self.last_spare() < self.allowance.load(Relaxed) / LOW_DIVISOR
    }

    /// While space stays low, it is reclaimed each time that writers have used half of theirs.
    pub(crate) fn is_reclaiming_due(&self) -> bool {
        self.was_low() && self.last_spare() < self.peak_spare.load(Relaxed) / 2
    }

    pub(crate) fn schedule_reclaiming_if_due(&self) {
        if self.is_reclaiming_due() {
            self.scheduler.schedule_overdue(JobKind::Compact, &Subject::Store, NEVER);
        }
    }

    pub(crate) fn record_reclaimed(&self) {
        self.peak_spare.store(self.last_spare(), Relaxed);
    }

    /// Asks the system how much is free.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.measure(|_| self.allowance.load(Relaxed))
    }

    /// Asks the system whether space is low.
    pub(crate) fn is_low(&self) -> bool {
        self.free_bytes();
        self.was_low()
    }

    /// Works the allowance out afresh, and returns the bytes of all segments.
    pub(crate) fn update_allowance(&self) -> u64 {
        let stored = self.stored.load(Relaxed);
        self.measure(|free| free.saturating_add(stored));
        stored
    }

    fn measure(&self, allowance: impl FnOnce(u64) -> u64) -> u64 {
        let capacity = self.store.as_ref().and_then(|dir| self.disk.capacity(dir));
        let (total, free) = capacity.map_or((u64::MAX, u64::MAX), |it| (it.total, it.free));
        self.allowance.store(allowance(free).max(free).min(total), Relaxed);
        self.free.store(free, Relaxed);
        self.peak_spare.fetch_max(self.last_spare(), Relaxed);
        free
    }

    /// Asks the system how much `purpose` may take.
    pub(crate) fn spare_bytes(&self, purpose: Purpose) -> u64 {
        let free = self.free_bytes();
        if self.reserve.is_lent() { 0 } else { free.saturating_sub(self.headroom(purpose)) }
    }

    /// [`Self::spare_bytes`] less what is earmarked. Deletes make room, so they ignore earmarks.
    pub(crate) fn available_bytes(&self, purpose: Purpose) -> u64 {
        let yields = matches!(purpose, Purpose::Data | Purpose::KeyIndex);
        let earmarked = if yields { self.earmarked.load(Relaxed) } else { 0 };
        self.spare_bytes(purpose).saturating_sub(earmarked)
    }

    /// Lets the store grow by `bytes`, or fails with `DiskFull`.
    pub(crate) fn admit(&self, purpose: Purpose, bytes: u64) -> Result<()> {
        self.reserve.hold()?;
        let available = self.available_bytes(purpose);
        self.schedule_reclaiming_if_due();
        // What may take the last block leaves it to the system to say when that is gone.
        (bytes <= available || purpose == Purpose::Records).then_some(()).ok_or_else(|| {
            let (free, kept) = (self.free.load(Relaxed), self.headroom(purpose));
            let text = format!(
                "the disk is full: {bytes} more bytes are needed, {free} are free, and {kept} are \
                 kept for compaction"
            );
            Error::new(ErrorKind::DiskFull, text)
        })
    }

    /// Runs `write`, which needs about `bytes`, and again for as long as it finds the disk full and
    /// room can be made. The caller holds no lock that the compactor takes.
    #[inline(always)]
    pub(crate) fn with_room<T>(
        &self,
        purpose: Purpose,
        bytes: u64,
        mut write: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut refusals = 0;
        loop {
            match write() {
                Err(error) if error.kind() == ErrorKind::DiskFull => {
                    self.prepare_retry(purpose, bytes, error, &mut refusals)?;
                }
                done => return done,
            }
        }
    }

    /// Returns once a write that found the disk full is worth trying again, or else its error.
    #[cold]
    fn prepare_retry(
        &self,
        purpose: Purpose,
        bytes: u64,
        full: Error,
        refusals: &mut u32,
    ) -> Result<()> {
        self.writes_waiting.fetch_add(1, Relaxed);
        scopeguard::defer!(_ = self.writes_waiting.fetch_sub(1, Relaxed));
        let room = if *refusals < MAX_REFUSALS {
            *refusals += u32::from(full.io_kind().is_some());
            self.wait_for_room(purpose, bytes + WRITE_OVERHEAD_BYTES, full)
        } else {
            Err(full)
        };
        let is_refused = room.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull);
        self.writes_refused.fetch_add(is_refused.into(), Relaxed);
        room
    }

    fn wait_for_room(&self, purpose: Purpose, bytes: u64, full: Error) -> Result<()> {
        let may_wait = purpose != Purpose::Records && full.outcome() == Outcome::NotWritten;
        let reclaimer = self.reclaimer.get().and_then(Weak::upgrade).filter(|_| may_wait);
        let Some(reclaimer) = reclaimer else { return Err(full) };
        let shortage = match (self.available_bytes(purpose) >= bytes, full.io_kind()) {
            (false, _) => Shortage::Bytes(purpose, bytes),
            (true, None) => return Ok(()),
            (true, Some(_)) => Shortage::Unexplained,
        };
        reclaimer.make_room(shortage).map_err(|why| match why.kind() {
            ErrorKind::DiskFull => full.with_note(why),
            _ => why,
        })
    }
}
