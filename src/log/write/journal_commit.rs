//! Group commit across queues: one sync of the journal for all the logs that wait.
//!
//! The leader copies each log's unsynced bytes from its segments into a frame. So an append itself
//! never touches the journal, and a log that the journal cannot take simply syncs its own segments.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use super::{AppendGuard, GroupCommit, backpressure};
use crate::format::batch;
use crate::format::journal::{FrameBuilder, JournalEntry};
use crate::format::segment::{HEADER_LEN, SegmentHeader, SegmentSummary};
use crate::format::sync_hint::Journaled;
use crate::fs::Env;
use crate::journal::{FrameError, Journal};
use crate::log::Log;
use crate::runtime::NEVER;
use crate::segment::Segment;
use crate::sync::{AtomicU64, Mutex, Ordering, rank};

/// A log's values leave the journal within its erasure deadline divided by this.
const ERASURE_DIVISOR: u32 = 4;

pub(crate) struct JournalCommit {
    pub journal: Journal,
    leader: GroupCommit,
    waiting: Mutex<Waiting>,
    /// How many rounds have ended.
    rounds_done: AtomicU64,
    /// The leader's buffers, which are kept between rounds.
    round: Mutex<Round, rank::JournalRound>,
}

/// The logs for the next round.
#[derive(Default)]
struct Waiting {
    logs: Vec<Arc<Log>>,
    rounds_begun: u64,
}

/// The number of the round that a log was last entered for.
#[derive(Default)]
pub(in crate::log) struct EnteredRound(AtomicU64);

#[derive(Default)]
struct Round {
    logs: Vec<Arc<Log>>,
    frame: FrameBuilder,
    /// The logs that the frame has.
    covered: Vec<CoveredLog>,
    /// Their segments, as far as the frame has them.
    segments: Vec<(Arc<Segment>, SegmentSummary)>,
}

struct CoveredLog {
    log: Arc<Log>,
    /// How many of the round's segments are its own.
    segments: usize,
    truncation_epoch: u64,
    /// Its part of the store's unsynced bytes.
    unsynced: u64,
    /// That of its oldest message in the frame.
    age: Duration,
}

/// Whether a thread that waits for a round will append again once it has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::log) enum Waiter {
    Writer,
    Flusher,
}

impl JournalCommit {
    pub(crate) fn new(journal: Journal) -> Self {
        let (leader, waiting, rounds_done, round) = Default::default();
        Self { journal, leader, waiting, rounds_done, round }
    }

    /// Enters a log for the next round, unless it needs a sync of its own. Returns that round.
    #[inline]
    pub(in crate::log) fn enter(&self, log: &Arc<Log>) -> Option<u64> {
        let appender = log.lock_appender();
        if !appender.fits_journal() {
            return None;
        }
        let mut waiting = self.waiting.lock();
        let round = waiting.rounds_begun + 1;
        if log.entered_round.0.swap(round, Ordering::Relaxed) != round {
            waiting.logs.push(log.clone());
        }
        Some(round)
    }

    /// Makes each log durable up to its offset, as far as the journal can. The caller syncs those
    /// that are left.
    pub(in crate::log) fn sync<'a>(
        &self,
        goals: impl Iterator<Item = (&'a Arc<Log>, u64)> + Clone,
        waiter: Waiter,
    ) {
        let is_behind = |(log, end): &(&Arc<Log>, u64)| log.ends.synced() < *end;
        let entered =
            goals.clone().filter(is_behind).filter_map(|goal| Some((self.enter(goal.0)?, goal)));
        let Some((round, (log, _))) = entered.last() else { return };
        if waiter == Waiter::Writer {
            self.leader.join();
        }
        let needed = || {
            self.rounds_done.load(Ordering::Acquire) < round
                && goals.clone().any(|it| is_behind(&it))
        };
        let Some(mut leader) = self.leader.lead_if(needed) else { return };
        let env = log.env();
        leader.wait_for_writers(env);
        let is_full = self.lead_round(env);
        drop(leader);
        if is_full && let Some(store) = backpressure::flusher(log) {
            store.retire_journal();
        }
    }

    /// Syncs for all logs that wait, and says whether the journal was too full for some.
    fn lead_round(&self, env: &Env) -> bool {
        let (round, mut is_full) = (&mut *self.round.lock(), false);
        let (mut logs, mut waiting) = (std::mem::take(&mut round.logs), self.waiting.lock());
        // A round that has panicked may have left its frame behind.
        round.clear();
        std::mem::swap(&mut logs, &mut waiting.logs);
        waiting.rounds_begun += 1;
        let number = waiting.rounds_begun;
        drop(waiting);
        let now = env.time.current();
        for log in logs.drain(..) {
            round.add(log, now);
            if round.frame.data_len() >= env.tuning.journal_frame_bytes {
                is_full |= round.commit(&self.journal, env);
            }
        }
        is_full |= round.commit(&self.journal, env);
        round.logs = logs;
        self.rounds_done.store(number, Ordering::Release);
        is_full
    }

    /// Waits for the round that is under way, whose frame may have bytes that were since removed.
    pub(crate) fn wait_for_round(&self) {
        let begun = self.waiting.lock().rounds_begun;
        drop(self.leader.lead_if(|| self.rounds_done.load(Ordering::Acquire) < begun));
    }

    /// Lets go of the logs that wait, once they are closed and so can no longer be entered.
    pub(crate) fn forget_waiting(&self) {
        let logs = std::mem::take(&mut self.waiting.lock().logs);
        drop(logs);
    }
}

/// How long a log's messages of this age may stay in the journal. A log that has failed may have
/// been deleted.
fn keep_for(log: &Log, age: Duration) -> Duration {
    let left = |lag: Duration| (lag / ERASURE_DIVISOR).saturating_sub(age);
    let lag = log.config().erasure_lag().map_or(NEVER, left);
    if log.health.has_failed() { Duration::ZERO } else { lag }
}

impl Round {
    fn clear(&mut self) {
        self.frame.truncate(0);
        self.covered.clear();
        self.segments.clear();
    }

    /// Adds all of a log that is not durable to the frame, or else nothing.
    fn add(&mut self, log: Arc<Log>, now: u64) {
        let (before, tuning) = (self.segments.len(), &log.env().tuning);
        let mut appender = log.lock_appender();
        let is_wanted = appender.fits_journal() && log.ends.synced() < log.ends.written();
        let oldest = if is_wanted { self.copy(&appender) } else { None };
        let age = oldest.map(|time| Duration::from_millis(now.saturating_sub(time)));
        // Erasing the journal that often would cost all other queues their share of it.
        let Some(age) = age.filter(|age| keep_for(&log, *age) >= tuning.job_interval) else {
            self.frame.truncate(before);
            return self.segments.truncate(before);
        };
        let (unsynced, truncation_epoch) =
            (appender.begin_journal_sync(), log.ends.truncation_epoch());
        drop(appender);
        let segments = self.segments.len() - before;
        self.covered.push(CoveredLog { log, segments, truncation_epoch, unsynced, age });
    }

    /// Returns the append time of the oldest message that it has copied.
    fn copy(&mut self, appender: &AppendGuard<'_>) -> Option<u64> {
        let (log, mut oldest, version) = (appender.log, None, OnceCell::new());
        let mut room = log.env().tuning.journal_max_sync_bytes;
        let unsealed = || version.get_or_init(|| log.current()).unsealed();
        for segment in appender.only_unsynced().map_or_else(unsealed, std::slice::from_ref) {
            let (from, summary) = (segment.durable().map_or(0, |it| it.len), segment.summary());
            if from == summary.len {
                continue;
            }
            room = room.checked_sub(summary.len - from)?;
            let (file_pos, len) = (from as u32, (summary.len - from) as u32);
            let (queue_id, sequence) = (log.queue_id, segment.id.sequence);
            let bytes = self.frame.add(JournalEntry { queue_id, sequence, file_pos, len });
            appender.read_back(segment, from, bytes).ok()?;
            // The page cache may have dropped what it failed to write back.
            let (header, batches) = bytes.split_at(HEADER_LEN.saturating_sub(from) as usize);
            (header.is_empty() || SegmentHeader::decode(header).is_ok()).then_some(())?;
            oldest =
                oldest.or(batch::verify_all(batches, segment.salt, from.max(HEADER_LEN)).ok()?);
            self.segments.push((segment.clone(), summary));
        }
        oldest
    }

    /// Syncs the frame and moves its logs' ends, and says whether the journal was too full for it.
    fn commit(&mut self, journal: &Journal, env: &Env) -> bool {
        if self.covered.is_empty() {
            return false;
        }
        let keep_for =
            || self.covered.iter().map(|it| keep_for(&it.log, it.age)).fold(NEVER, Duration::min);
        let written = journal.write(&mut self.frame, keep_for);
        let mut rest = &self.segments[..];
        for covered in self.covered.drain(..) {
            let segments = rest.split_off(..covered.segments).unwrap_or_default();
            env.unsynced.release(covered.unsynced);
            match &written {
                Ok(()) => covered.acknowledge(segments),
                Err(FrameError::SyncFailed(error)) => _ = covered.log.fail(error),
                Err(FrameError::Full | FrameError::Unavailable(_)) => covered.log.sync_soon(),
            }
        }
        self.segments.clear();
        matches!(written, Err(FrameError::Full))
    }
}

impl CoveredLog {
    fn acknowledge(&self, segments: &[(Arc<Segment>, SegmentSummary)]) {
        let (log, Some((last, summary))) = (&*self.log, segments.last()) else { return };
        let mut appender = log.lock_appender();
        // A truncation syncs the log, raises the epoch, and then lowers the ends. So if the synced
        // end is read first, one of the two shows it.
        let is_news = log.ends.synced() < summary.end
            && log.ends.truncation_epoch() == self.truncation_epoch
            && !log.health.has_failed();
        if is_news {
            segments.iter().for_each(|(segment, summary)| segment.mark_durable(*summary));
            let (sequence, len, end) = (last.id.sequence, summary.len as u32, summary.end);
            appender.record_journaled(Journaled { sequence, len, end });
            log.ends.advance_synced(end);
            drop(appender);
            log.ends.notify();
        }
    }
}
