//! The write path.
//!
//! 1. A [`PreparedBatch`] is checked and encoded, under no lock.
//! 2. [`backpressure`] holds the writer back while too much is unsynced.
//! 3. Under the [`appender`]'s lock, the batch is checked against its role and [`producers`], gets
//!    its offsets, and goes through the [`segment_writer`] into the [`active_segment`].
//! 4. Under `sync` durability the writer waits in [`journal_commit`] with other queues' writers, or
//!    for a large append in its log's own [`group_commit`]. Under relaxed durability it is
//!    acknowledged at once, which the [`dirty_flag`] and the [`sync_hint`] let recovery know.
//!
//! A transaction writes to several logs at once, and ends with markers: see [`transactional`].

mod active_segment;
mod appender;
mod backpressure;
mod dirty_flag;
mod group_commit;
mod journal_commit;
mod prefetch;
mod prepared_batch;
pub(crate) mod producers;
mod segment_writer;
mod sync_hint;
mod sync_leader;
mod transactional;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use active_segment::SpaceNeeded;
pub use appender::Role;
pub(crate) use appender::{AppendGuard, AppendObserver, FencingToken};
pub(super) use appender::{AppendLock, WriteState};
pub(super) use backpressure::flusher;
pub(super) use dirty_flag::mark_clean;
pub(crate) use journal_commit::JournalCommit;
pub(super) use journal_commit::{EnteredRound, Waiter};
pub(super) use prefetch::AppendAddresses;
pub(crate) use prefetch::{prefetch_append, prefetch_log};
pub use prepared_batch::AppendOptions;
pub(crate) use prepared_batch::{MAX_APPEND_BYTES, PreparedBatch};
pub(crate) use sync_hint::SyncHintFile;
pub(super) use sync_leader::GroupCommit;
pub(crate) use transactional::NewMarker;

use super::{Log, Pending};
use crate::config::{Durability, TopicConfig};
use crate::error::Result;
use crate::runtime::JobKind;
use crate::segment::Segment;
use crate::sync::Ordering;

pub(crate) enum AppendResult {
    /// The batch has these offsets, and was made under this token.
    Written(Range<u64>, FencingToken),
    /// The queue was split or merged, or is about to be. Nothing was written.
    Blocked,
}

impl AppendResult {
    /// What to wait on for the acknowledgement. `None` if nothing was written.
    #[inline]
    pub(crate) fn pending(self, log: &Arc<Log>, config: &TopicConfig) -> Option<Pending> {
        let Self::Written(offsets, token) = self else { return None };
        Some(Pending::new(log.clone(), offsets, token, config.durability))
    }
}

impl Log {
    /// Appends a batch, unless `precondition`, which runs under the append lock, fails. On a full
    /// disk it lets go of the lock, waits for room, and tries again.
    #[inline]
    pub(crate) fn append(
        &self,
        batch: &mut PreparedBatch,
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        mut precondition: impl FnMut() -> Result<()>,
    ) -> Result<AppendResult> {
        let space = SpaceNeeded::of(batch.encoded(), options.purpose);
        self.env().space.with_room(space.purpose, space.bytes, || {
            self.try_append(batch, space, config, options, &mut precondition)
        })
    }

    #[inline(always)]
    fn try_append(
        &self,
        batch: &mut PreparedBatch,
        space: SpaceNeeded,
        config: &TopicConfig,
        options: &AppendOptions<'_>,
        precondition: impl FnOnce() -> Result<()>,
    ) -> Result<AppendResult> {
        let Some(mut appender) = AppendGuard::lock_for_writing(self, config)? else {
            return Ok(AppendResult::Blocked);
        };
        appender.check_leads(options.epoch)?;
        let (token, count) = (appender.fencing_token(), batch.count());
        if let Some(producer) = options.producer
            && let Some(base) = producers::find_retry(self, appender.history(), producer, count)?
        {
            let offsets = base..base + u64::from(count);
            appender.unlock_and_acknowledge(offsets.end, config)?;
            return Ok(AppendResult::Written(offsets, token));
        }
        if let Some(tag) = options.transaction
            && !appender.admits(tag)?
        {
            return Ok(AppendResult::Blocked);
        }
        precondition()?;
        let offsets = batch.assign(self, appender.last_time(), token.leader_epoch)?;
        appender.write(batch.encoded(), space, config)?;
        appender.unlock_and_acknowledge(offsets.end, config)?;
        // Followers fetch what is written, so they need not wait for the leader's sync.
        if config.durability != Durability::Sync || token.role == Role::Leader {
            self.ends.notify();
        }
        Ok(AppendResult::Written(offsets, token))
    }

    #[inline(always)]
    pub(crate) fn lock_appender(&self) -> AppendGuard<'_> {
        AppendGuard::lock(self)
    }

    pub(crate) fn fencing_token(&self) -> FencingToken {
        self.lock_appender().fencing_token()
    }

    /// Whether the queue takes appends of its own, rather than a leader's batches.
    pub(crate) fn leads(&self) -> bool {
        self.check_leads().is_ok()
    }

    pub(crate) fn check_leads(&self) -> Result<()> {
        self.lock_appender().check_leads(None)
    }

    /// Returns once all that was written before the call is on disk, in the log's own segments.
    pub(crate) fn sync(&self) -> Result<()> {
        let end = self.ends.written();
        self.sync_and_seal_while(|| {
            self.ends.synced().min(self.current().synced_in_place()) < end.min(self.ends.written())
        })
    }

    fn sync_and_seal_while(&self, is_behind: impl Fn() -> bool) -> Result<()> {
        group_commit::sync_while(self, || is_behind() || self.lock_appender().has_rolled())
    }

    /// Syncs its segments if it can, and says whether it then needs nothing that the journal has.
    pub(crate) fn leave_journal(&self) -> bool {
        self.closed_cleanly.load(Ordering::Acquire)
            || (!self.health.has_failed() && !self.recovery.is_unfinished() && self.sync().is_ok())
    }

    /// Returns once all below `end` is on disk. If it is not yet, it is synced in place.
    #[inline]
    pub(super) fn sync_to(&self, end: u64) -> Result<()> {
        if self.ends.synced() < end {
            self.group_commit.join();
        }
        group_commit::sync_while(self, || self.ends.synced() < end)
    }

    /// Returns once all below `end` is as durable as the topic asks.
    pub(crate) fn acknowledge(self: &Arc<Self>, end: u64) -> Result<()> {
        if self.ends.acknowledged() < end {
            self.context.commit.sync([(self, end)].into_iter(), Waiter::Flusher);
        }
        group_commit::sync_while(self, || self.ends.acknowledged() < end)
    }

    /// Asks for a sync in the background, at once.
    pub(crate) fn sync_soon(&self) {
        self.jobs.schedule(JobKind::Flush, std::time::Duration::ZERO);
    }

    /// Starts writing out what the next sync will wait for.
    pub(crate) fn start_writeback(&self) {
        for segment in self.current().unsealed() {
            let unsynced = segment.synced().map_or(0, |synced| synced.len)..segment.summary().len;
            if let (false, Ok(file)) = (unsynced.is_empty(), segment.file.file()) {
                file.start_writeback(unsynced);
            }
        }
    }

    /// Rolls `segment` if it is the active one, and seals it. The caller's commit lists that, or
    /// else maintenance does.
    pub(crate) fn seal_segment(&self, segment: &Arc<Segment>) -> Result<()> {
        self.lock_appender().roll_if_active(segment);
        group_commit::sync_unlisted_while(self, || !segment.is_sealed()).map(drop)
    }
}

/// Returns once all that was written to these logs before the call is on disk, or with the first
/// error. Those of one store share a sync of the journal.
pub(crate) fn flush(logs: &[&Arc<Log>]) -> Result<()> {
    let mut goals: Vec<_> = logs.iter().map(|log| (*log, log.ends.written())).collect();
    for of_store in goals.chunk_by(|a, b| Arc::ptr_eq(&a.0.context.commit, &b.0.context.commit)) {
        of_store[0].0.context.commit.sync(of_store.iter().copied(), Waiter::Flusher);
    }
    let is_behind = |log: &Log, end: u64| log.ends.synced() < end.min(log.ends.written());
    goals.retain(|(log, end)| is_behind(log, *end) || log.lock_appender().has_rolled());
    let synced = with_writeback_ahead(&goals, |goal| goal.0);
    synced
        .map(|(log, end)| log.sync_and_seal_while(|| is_behind(log, *end)))
        .fold(Ok(()), Result::and)
}

/// Iterates over items whose logs are to be synced in place. It starts to write those out in
/// groups, so that their syncs overlap.
pub(crate) fn with_writeback_ahead<T>(
    items: &[T],
    log_of: impl Fn(&T) -> &Log,
) -> impl Iterator<Item = &T> {
    let batch = items.first().map_or(1, |first| log_of(first).env().tuning.writeback_batch);
    items.chunks(batch).flat_map(move |chunk| {
        chunk.iter().skip(1).for_each(|item| log_of(item).start_writeback());
        chunk
    })
}
