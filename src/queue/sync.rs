//! Group commit: whoever needs a sync when none is running does one for everybody.

use std::sync::Arc;

use super::Log;
use crate::error::{Error, ErrorKind, IoContext, Outcome, Result};
use crate::format::segment::{SegmentId, SegmentSummary};
use crate::segment::Segment;
use crate::sync::Ordering;

/// After a roll that sealed this much, background work is started without waiting for its round.
const WORTH_WAKING: u64 = 1 << 20;

/// What one sync covers.
struct Round {
    end: u64,
    backlog_bytes: u64,
    /// Each segment that is not sealed, as it stood, in order.
    segments: Vec<(Arc<Segment>, SegmentSummary)>,
    /// How many of those are closed.
    closed: usize,
    /// The one among those that must keep its tail until a commit.
    torn: Option<SegmentId>,
}

/// Fails the log unless the sync that it watches ends well, be it by error or by panic.
struct Watch<'a> {
    log: &'a Log,
    backlog_bytes: u64,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.log.context.backlog.release(self.backlog_bytes);
        if std::thread::panicking() {
            self.log.fail(&Error::new(ErrorKind::Panicked, "a sync panicked"));
        }
    }
}

impl Log {
    /// Returns once all that was written before the call is on disk.
    pub(crate) fn sync(&self) -> Result<()> {
        let end = self.written();
        self.sync_while(|| self.synced() < end.min(self.written()) || self.has_unsealed())
    }

    /// Returns once all below `end` is on disk.
    #[inline]
    pub(super) fn sync_to(&self, end: u64) -> Result<()> {
        if self.synced() < end {
            self.syncing.arrive();
        }
        self.sync_while(|| self.synced() < end)
    }

    /// Returns once all below `end` could be acknowledged.
    pub(crate) fn acknowledge(&self, end: u64) -> Result<()> {
        self.sync_while(|| self.acknowledged.load(Ordering::Acquire) < end)
    }

    /// Whether a segment was closed that no sync has sealed yet.
    fn has_unsealed(&self) -> bool {
        let writer = self.writer.lock();
        writer.unsettled.is_none()
            && self.current().open().len() > usize::from(writer.active.is_some())
    }

    /// Closes `segment` if it is the active one, and seals it.
    pub(crate) fn seal_segment(&self, segment: &Arc<Segment>) -> Result<()> {
        let mut writer = self.writer.lock();
        if writer.active.as_ref().is_some_and(|active| Arc::ptr_eq(&active.segment, segment)) {
            writer.roll();
        }
        drop(writer);
        self.sync_while(|| !segment.is_sealed())
    }

    /// One round covers all that was written before it began, so one is always enough.
    fn sync_while(&self, needed: impl Fn() -> bool) -> Result<()> {
        if self.env().read_only || !needed() {
            return Ok(());
        }
        let mut turn = loop {
            self.settle_late()?;
            let Some(turn) = self.syncing.take(&needed) else { return Ok(()) };
            // A reopen may have had the turn first and left its recovery undone. To sync its files
            // in place would retry a failed sync into success.
            if self.writer.lock().unsettled.is_none() {
                break turn;
            }
        };
        turn.gather(&*self.env().clock);
        let round = self.begin_round()?;
        let watch = Watch { log: self, backlog_bytes: round.backlog_bytes };
        self.sync_round(&round).map_err(|error| self.fail(&error))?;
        drop((watch, turn));
        self.notify();
        if round.segments[..round.closed].iter().any(|(_, summary)| summary.len >= WORTH_WAKING) {
            self.env().work.notify(usize::MAX);
        }
        self.list_segments();
        Ok(())
    }

    fn begin_round(&self) -> Result<Round> {
        let mut writer = self.writer.lock();
        if let Some(failure) = &writer.failure {
            return Err(failure.clone());
        }
        let segments: Vec<_> = self
            .current()
            .open()
            .iter()
            .map(|segment| (segment.clone(), segment.summary()))
            .collect();
        let closed = segments.len().saturating_sub(writer.active.is_some().into());
        let (backlog_bytes, rolled) =
            (std::mem::take(&mut writer.unsynced_bytes), std::mem::take(&mut writer.rolled));
        writer.in_backlog = false;
        let torn = writer.torn.as_ref().map(|torn| torn.id);
        let round = Round { end: self.written(), backlog_bytes, segments, closed, torn };
        drop(writer);
        drop(rolled);
        Ok(round)
    }

    fn sync_round(&self, round: &Round) -> Result<()> {
        let mut new_names = false;
        for (segment, summary) in &round.segments {
            let synced = segment.synced();
            new_names |= synced.is_none();
            if synced.is_none_or(|synced| synced.len < summary.len) {
                let synced = segment.file.file().and_then(|file| file.sync());
                synced.or_else(|error| Err(error).io_context("sync", &segment.file.path()))?;
            }
        }
        if new_names {
            self.dir.sync()?;
        }
        round.segments.iter().for_each(|(segment, summary)| segment.mark_synced(*summary));
        if let Some((last, summary)) = round.segments.last() {
            let synced = Some((last.id.sequence, summary.len));
            self.marks.update(|marks| (marks.synced, marks.end) = (synced, round.end));
        }
        for (segment, _) in &round.segments[..round.closed] {
            if round.torn != Some(segment.id) {
                give_back_slack(segment);
            }
            finish(segment);
        }
        if new_names || round.closed != 0 {
            self.unlisted.store(true, Ordering::Release);
        }
        // In this order, whoever sees a message synced can read it.
        self.acknowledged.fetch_max(round.end, Ordering::AcqRel);
        self.synced.store(round.end, Ordering::Release);
        Ok(())
    }

    /// Starts writing out what the next sync will wait for.
    pub(crate) fn start_writeback(&self) {
        for segment in self.current().open() {
            let (from, to) =
                (segment.synced().map_or(0, |synced| synced.len), segment.summary().len);
            if let (true, Ok(file)) = (from < to, segment.file.file()) {
                file.start_writeback(from..to);
            }
        }
    }

    /// Stops all writing until a reopen, since the cache may now show what the disk lacks.
    /// Returns the error that writers get from now on.
    #[cold]
    pub(crate) fn fail(&self, cause: &Error) -> Error {
        let mut writer = self.writer.lock();
        let failure = writer.failure.get_or_insert_with(|| {
            tracing::error!(queue = self.dir.owner, %cause, "a queue has failed");
            let cause = cause.clone().with_outcome(Outcome::NotWritten);
            self.dir.error(
                ErrorKind::QueueFailed,
                format_args!("it takes no writes until it is reopened: {cause}"),
            )
        });
        let failure = failure.clone();
        writer.armed = super::append::Armed::No;
        self.context.backlog.release(std::mem::take(&mut writer.unsynced_bytes));
        drop(writer);
        self.notify();
        failure
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.writer.lock().failure.clone()
    }
}

pub(super) fn give_back_slack(segment: &Segment) {
    if let Err(error) = segment.truncate_unused() {
        tracing::warn!(%error, "reserved space was not given back");
    }
}

/// Seals a segment that is closed and synced.
fn finish(segment: &Segment) {
    segment.save_offset_index();
    segment.file.close_file();
    segment.seal();
}
