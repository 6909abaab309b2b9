//! How much of the disk is free, and who may take it.
//!
//! All sizes follow from the store's *allowance*: what its segments hold, and what is free. A 32nd
//! of that is the most that one segment holds, and so the most that a step of compaction needs.
//! Writers leave room for two such steps. The system is asked only where space is reserved.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, Weak};

use super::Env;
use crate::error::{Error, ErrorKind, Outcome, Result};

const SEGMENTS_IN_ALLOWANCE: u64 = 32;
/// However small the disk, a segment may hold this much.
const LEAST_SEGMENT: u64 = 16 << 10;
/// Space is low when writers have less than this share of the allowance left.
const LOW: u64 = 8;
/// More than a new segment's header and the rounding to blocks add to a write.
const OVERHEAD: u64 = 8 << 10;
/// A write that the system refuses this often needs more than it has asked for, and gives up.
const MOST_REFUSALS: u32 = 8;

/// What space is wanted for. Each may go further into the room that is kept free than the one
/// before it, so that a user whose data is refused can still make room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Data,
    KeyIndex,
    Tombstones,
    /// The engine's own records. The compactor reads those, so their writer cannot wait for it.
    Records,
}

/// What a writer lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shortage {
    /// This many bytes beyond the room that it must leave.
    Bytes(Purpose, u64),
    /// The system has refused space that it reports as free, as under a quota.
    Unexplained,
}

/// Frees space for a writer. The compactor is a layer above, so it is reached through this trait.
pub(crate) trait Reclaimer: Send + Sync {
    /// Returns once the write is worth trying again, or with why nothing more can be freed.
    fn make_room(&self, shortage: Shortage) -> Result<()>;
}

pub(crate) struct Space {
    /// `u64::MAX` where the system does not tell, as is `free`.
    allowance: AtomicU64,
    /// As last measured.
    free: AtomicU64,
    /// The greatest `segment.bytes` of any topic, or of one that is yet to be made.
    largest_segment: AtomicU64,
    /// The most that writers have had left since space was last reclaimed.
    reclaimed_to: AtomicU64,
    /// What is kept for the writer who is making room, so that others do not take it first.
    promised: AtomicU64,
    /// Set before the store does any work.
    pub reclaimer: OnceLock<Weak<dyn Reclaimer>>,
}

impl Default for Space {
    fn default() -> Self {
        let [allowance, free, largest_segment, reclaimed_to] = [u64::MAX; 4].map(AtomicU64::new);
        let (promised, reclaimer) = Default::default();
        Self { allowance, free, largest_segment, reclaimed_to, promised, reclaimer }
    }
}

/// Keeps other writers from some space until it is dropped.
pub(crate) struct Promise<'a>(&'a Space, u64);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.0.promised.fetch_sub(self.1, Relaxed);
    }
}

impl Space {
    pub(crate) fn promise(&self, bytes: u64) -> Promise<'_> {
        self.promised.fetch_add(bytes, Relaxed);
        Promise(self, bytes)
    }

    /// The size at which a segment ends, where the setting is `segment_bytes`.
    #[inline]
    pub(crate) fn segment_limit(&self, segment_bytes: u64) -> u64 {
        segment_bytes.min((self.allowance.load(Relaxed) / SEGMENTS_IN_ALLOWANCE).max(LEAST_SEGMENT))
    }

    /// The most that a step of compaction writes.
    pub(crate) fn step(&self) -> u64 {
        self.segment_limit(self.largest_segment.load(Relaxed))
    }

    /// The most that may be unsynced, since recovery must have room to copy it.
    #[inline]
    pub(crate) fn unsynced_limit(&self) -> u64 {
        (self.free.load(Relaxed) / 2).max(LEAST_SEGMENT)
    }

    /// What reclaiming aims to leave to writers, so that it is not needed again at once.
    pub(crate) fn ample(&self) -> u64 {
        self.allowance.load(Relaxed) / LOW * 2
    }

    fn kept_from(&self, purpose: Purpose) -> u64 {
        match purpose {
            Purpose::Data => 2 * self.step(),
            Purpose::KeyIndex => 3 * self.step() / 2,
            Purpose::Tombstones => self.step(),
            Purpose::Records => 0,
        }
    }

    /// How much `purpose` could take when space was last measured.
    pub(crate) fn spare(&self, purpose: Purpose) -> u64 {
        self.free.load(Relaxed).saturating_sub(self.kept_from(purpose))
    }

    /// Whether it was low when last measured.
    pub(crate) fn is_low(&self) -> bool {
        self.spare(Purpose::Data) < self.allowance.load(Relaxed) / LOW
    }

    /// While space stays low, it is reclaimed each time that writers have used half of theirs.
    pub(crate) fn is_reclaiming_due(&self) -> bool {
        self.is_low() && self.spare(Purpose::Data) < self.reclaimed_to.load(Relaxed) / 2
    }

    pub(crate) fn note_reclaimed(&self) {
        self.reclaimed_to.store(self.spare(Purpose::Data), Relaxed);
    }
}

impl Env {
    /// Asks the system how much is free.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.measure(|allowance, _| allowance)
    }

    /// The same, to know whether it is low.
    pub(crate) fn is_space_low(&self) -> bool {
        self.free_bytes();
        self.space.is_low()
    }

    /// Works the allowance out afresh, for a store whose segments hold `stored` bytes.
    pub(crate) fn update_allowance(&self, stored: u64, largest_segment: u64) {
        self.space.largest_segment.store(largest_segment, Relaxed);
        self.measure(|_, free| free.saturating_add(stored));
    }

    fn measure(&self, allowance: impl FnOnce(u64, u64) -> u64) -> u64 {
        let capacity = self.reserve.directory().and_then(|dir| self.disk.capacity(dir));
        let (total, free) = capacity.map_or((u64::MAX, u64::MAX), |it| (it.total, it.free));
        let space = &self.space;
        let allowance = allowance(space.allowance.load(Relaxed), free);
        space.allowance.store(allowance.max(free).min(total), Relaxed);
        space.free.store(free, Relaxed);
        space.reclaimed_to.fetch_max(space.spare(Purpose::Data), Relaxed);
        free
    }

    /// Asks the system how much `purpose` may take.
    pub(crate) fn spare_bytes(&self, purpose: Purpose) -> u64 {
        let free = self.free_bytes();
        if self.reserve.is_lent() { 0 } else { free.saturating_sub(self.space.kept_from(purpose)) }
    }

    /// The same, less what is promised to a writer. Deletes make room, so they may pass that one.
    pub(crate) fn unpromised_bytes(&self, purpose: Purpose) -> u64 {
        let yields = matches!(purpose, Purpose::Data | Purpose::KeyIndex);
        let promised = if yields { self.space.promised.load(Relaxed) } else { 0 };
        self.spare_bytes(purpose).saturating_sub(promised)
    }

    /// Lets the store grow by `bytes`, or fails with `DiskFull`.
    pub(crate) fn admit(&self, purpose: Purpose, bytes: u64) -> Result<()> {
        self.reserve.hold(&*self.disk)?;
        let spare = self.unpromised_bytes(purpose);
        if self.space.is_reclaiming_due() {
            self.work.notify(usize::MAX);
        }
        // What may take the last block leaves it to the system to say when that is gone.
        (bytes <= spare || purpose == Purpose::Records).then_some(()).ok_or_else(|| {
            let (free, kept) = (self.space.free.load(Relaxed), self.space.kept_from(purpose));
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
                Err(error) if error.kind() == ErrorKind::DiskFull && refusals < MOST_REFUSALS => {
                    refusals += u32::from(error.io_kind().is_some());
                    self.await_room(purpose, bytes + OVERHEAD, error)?;
                }
                done => return done,
            }
        }
    }

    #[cold]
    fn await_room(&self, purpose: Purpose, bytes: u64, full: Error) -> Result<()> {
        let may_wait = purpose != Purpose::Records && full.outcome() == Outcome::NotWritten;
        let reclaimer = self.space.reclaimer.get().and_then(Weak::upgrade).filter(|_| may_wait);
        let Some(reclaimer) = reclaimer else { return Err(full) };
        let shortage = match (self.unpromised_bytes(purpose) >= bytes, full.io_kind()) {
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
