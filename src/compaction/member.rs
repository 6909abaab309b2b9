//! A queue with the state of its upkeep: who is at work on it, and what has failed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use super::CompactionReport;
use super::assess::Assessment;
use crate::error::{Error, ErrorKind, Result};
use crate::queue::Log;
use crate::sync::{Mutex, MutexGuard};

const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LAST_BACK_OFF: Duration = Duration::from_secs(32);

/// A kind of background work, which fails and is retried on its own.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Chore {
    Compact,
    /// Rolling, retention and expiry.
    Upkeep,
    Index,
    /// While a family fails as a whole: compacting the part of it that is sound.
    CompactSound,
    /// The same for one queue that is not in that part.
    CompactAlone,
    /// Compacting because space is low.
    Reclaim,
}

pub(crate) struct Member {
    pub log: Arc<Log>,
    /// Held by whoever compacts the queue.
    turn: Mutex<()>,
    compacting: AtomicBool,
    /// How many compactions of it the host is waiting for.
    awaited: AtomicUsize,
    pub(super) notes: Mutex<Notes>,
}

#[derive(Default)]
pub(super) struct Notes {
    failures: [Option<Failure>; 6],
    /// The latest assessment of the family that this queue heads, and whether a pass followed it.
    pub assessment: Option<(Arc<Assessment>, bool)>,
    /// The family is left alone until this time, unless it grows to this many bytes.
    pub rest: Option<(Duration, u64)>,
    /// Whether the last background pass removed much of the family while much more was appended.
    pub raced: bool,
    /// The latest attempt to reclaim space in that family, if it freed nothing.
    pub fruitless: Option<super::reclaim::Attempt>,
    /// All compaction of this queue since the store was opened.
    pub totals: CompactionReport,
}

struct Failure {
    error: Error,
    back_off: Duration,
    retry_at: Duration,
}

/// The right to compact a queue.
pub(crate) struct Turn<'a> {
    member: &'a Member,
    awaited: bool,
    _guard: MutexGuard<'a, ()>,
}

impl Turn<'_> {
    /// Shows in the statistics that a compaction is running.
    pub(super) fn announce(&self) {
        self.member.compacting.store(true, Ordering::Relaxed);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.member.compacting.store(false, Ordering::Relaxed);
        self.member.awaited.fetch_sub(self.awaited.into(), Ordering::Relaxed);
    }
}

impl Member {
    pub(crate) fn new(log: Arc<Log>) -> Arc<Self> {
        let (turn, compacting, awaited, notes) = Default::default();
        Arc::new(Self { log, turn, compacting, awaited, notes })
    }

    pub(crate) fn wait_for_turn(&self) -> Turn<'_> {
        self.awaited.fetch_add(1, Ordering::Relaxed);
        let turn = Turn { member: self, awaited: true, _guard: self.turn.lock() };
        turn.announce();
        turn
    }

    pub(super) fn try_turn(&self) -> Option<Turn<'_>> {
        self.turn.try_lock().map(|guard| Turn { member: self, awaited: false, _guard: guard })
    }

    pub(crate) fn is_compacting(&self) -> bool {
        self.compacting.load(Ordering::Relaxed)
    }

    /// Whether the host waits for a compaction, which will renew the index anyway.
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.load(Ordering::Relaxed) != 0
    }

    pub(super) fn has_raced(&self) -> bool {
        self.notes.lock().raced
    }

    /// Whether the compactor is in a race with writers. The key index would then mostly index
    /// garbage, with time that the compactor needs, so it waits unless someone looks keys up.
    pub(crate) fn is_racing(&self) -> bool {
        let notes = self.notes.lock();
        let rests = |(until, _)| self.log.env().clock.elapsed() < until;
        notes.raced
            && (self.is_compacting() || notes.rest.is_some_and(rests))
            && !self.log.is_looked_up()
    }

    pub(crate) fn totals(&self) -> CompactionReport {
        self.notes.lock().totals
    }

    /// The latest assessment of the family that this queue heads, however old it is.
    pub(crate) fn last_assessment(&self) -> Option<Arc<Assessment>> {
        self.notes.lock().assessment.as_ref().map(|(assessment, _)| assessment.clone())
    }

    pub(crate) fn has_failed(&self, chore: Chore) -> bool {
        self.notes.lock().failures[chore as usize].is_some()
    }

    pub(super) fn failure(&self, chore: Chore) -> Option<Error> {
        self.notes.lock().failures[chore as usize].as_ref().map(|failure| failure.error.clone())
    }

    /// Forgets the failure of work that is no longer needed.
    pub(super) fn forget(&self, chore: Chore) {
        self.notes.lock().failures[chore as usize] = None;
    }

    /// What is wrong with the queue or with its upkeep.
    pub(crate) fn trouble(&self) -> Option<Error> {
        self.log.trouble().or_else(|| {
            self.notes.lock().failures.iter().flatten().next().map(|failure| failure.error.clone())
        })
    }

    /// Lets the next round look at the queue afresh, as after a change of settings.
    pub(crate) fn reconsider(&self) {
        let mut notes = self.notes.lock();
        (notes.assessment, notes.rest) = (None, None);
        notes.failures.iter_mut().flatten().for_each(|failure| failure.retry_at = Duration::ZERO);
    }

    /// Does background work, unless it has failed too recently. Being stopped is no error here.
    pub(crate) fn attempt(&self, chore: Chore, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let retry_at =
            self.notes.lock().failures[chore as usize].as_ref().map(|failure| failure.retry_at);
        if retry_at.is_some_and(|retry_at| self.log.env().clock.elapsed() < retry_at)
            || self.log.failure().is_some()
        {
            return Ok(());
        }
        match self.record(chore, work) {
            Err(error) if !was_stopped(&error) => {
                tracing::warn!(%error, ?chore, "background work failed, and will be tried again");
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Does work, contains any panic, and keeps the outcome for the queue's health.
    pub(crate) fn record(&self, chore: Chore, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let done = catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|panic| Err(Error::panicked(&*panic).context(&self.log.dir.owner)));
        let failure = &mut self.notes.lock().failures[chore as usize];
        match &done {
            Ok(()) => *failure = None,
            Err(error) if was_stopped(error) => {}
            Err(error) => {
                let back_off = failure
                    .as_ref()
                    .map_or(FIRST_BACK_OFF, |last| (last.back_off * 2).min(LAST_BACK_OFF));
                *failure = Some(Failure {
                    error: error.clone(),
                    back_off,
                    retry_at: self.log.env().deadline(back_off),
                });
            }
        }
        done
    }
}

fn was_stopped(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Closed | ErrorKind::NotFound)
}
