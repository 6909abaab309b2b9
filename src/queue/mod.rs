//! One queue: a log, joined with its key index, its replica state and its compactor.
//!
//! Those parts know only the layers below them. What must happen to all of them together, such as
//! an open or a close, happens here.

mod expiry_index;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub(crate) use expiry_index::ExpiryIndex;

use crate::compaction::{CompactionControl, QueueCompactor, reclaim_trimmed};
use crate::config::millis;
use crate::error::{Error, Result};
use crate::format::catalog::QueueNode;
use crate::format::status::QueueReport;
use crate::fs::Dir;
use crate::index::{IndexWork, KeyIndex};
use crate::log::{self, Log, Secondary, TopicContext};
use crate::replication::ReplicaState;
use crate::runtime::{JobKind, NEVER, Task};
use crate::time::Trust;

/// The state behind the public [`Queue`](crate::Queue) handle.
pub(crate) struct QueueInner {
    pub log: Arc<Log>,
    pub index: Arc<KeyIndex>,
    pub replica: ReplicaState,
    pub compactor: Arc<QueueCompactor>,
    pub expiry: ExpiryIndex,
    /// Only in a read-only store.
    secondary: Option<Secondary>,
    /// The bytes of its segments, as last reported to the store's account of space.
    reported_bytes: AtomicU64,
}

impl QueueInner {
    /// Opens a queue of the topic in `topic_dir`. One that will not open is still returned, and
    /// fails every call with the cause.
    pub(crate) fn open(
        topic_dir: &Dir,
        node: &QueueNode,
        context: &Arc<TopicContext>,
        control: &Arc<CompactionControl>,
    ) -> Arc<Self> {
        let dir = topic_dir.of_queue(node.number);
        let log = Arc::new(Log::new(dir, context, node.number, node.queue_id));
        let index = Arc::new(KeyIndex::new(log.clone()));
        let secondary = log.env().read_only.then(Secondary::default);
        match &secondary {
            Some(secondary) => secondary.load(&log, u64::MAX, &|found| index.versions.load(found)),
            None => log.open(&|found| index.versions.load(found)),
        }
        match secondary {
            Some(_) => drop(index.versions.current()),
            None => index.load_newest(),
        }
        let replica = ReplicaState::new(log.clone());
        let compactor = Arc::new(QueueCompactor::new(log.clone(), index.clone(), control.clone()));
        let (expiry, reported_bytes) = Default::default();
        Arc::new(Self { log, index, replica, compactor, expiry, secondary, reported_bytes })
    }

    /// Recovers a queue that has failed, or that would not open, from its files.
    pub(crate) fn reopen(&self) -> Result<()> {
        let index = self.index.lock();
        let reopened = self.log.reopen(&|found| self.index.versions.load(found));
        drop(index);
        self.index.load_newest();
        reopened.inspect(|()| self.reset_jobs())
    }

    /// Leaves it empty and passive at offset `first`, whatever state it is in.
    pub(crate) fn discard(&self, topic_dir: &Dir, first: u64) -> Result<()> {
        let _compaction = self.compactor.lock();
        self.replica.discard(first, || {
            let index = self.index.lock();
            self.log.lock_appender().check_not_closed()?;
            // Without the old manifest, nothing would tell a run of the old content from a new one.
            index.drop_all_runs().and_then(|()| index.remove_unused_runs())?;
            log::discard(&self.log, topic_dir, first, &|found| self.index.versions.load(found))
        })?;
        self.index.load_newest();
        self.log.jobs.clear_failures();
        self.reset_jobs();
        self.report_status();
        Ok(())
    }

    /// In a read-only store, whether its files have changed since they were last loaded.
    pub(crate) fn is_stale(&self) -> Result<bool> {
        self.secondary.as_ref().map_or(Ok(false), |secondary| secondary.is_stale(&self.log))
    }

    /// In a read-only store, loads it again if its files have changed, up to the commit with the
    /// number `last_commit`. A marker shows in none of the files that tell of a change.
    pub(crate) fn refresh(&self, last_commit: u64) -> Result<()> {
        let is_open = self.log.transactions().with_states(|states| !states.open.is_empty());
        if let (Some(secondary), true) = (&self.secondary, is_open || self.is_stale()?) {
            let _index = self.index.lock();
            secondary.load(&self.log, last_commit, &|found| self.index.versions.load(found));
            self.index.versions.current();
            self.reset_jobs();
        }
        Ok(())
    }

    /// Resets its estimate and back-off and schedules all its jobs, as after a change of settings.
    pub(crate) fn reset_jobs(&self) {
        self.compactor.forget_estimate();
        self.log.jobs.reset_back_off();
        self.log.jobs.schedule_all();
    }

    pub(crate) fn close(&self) -> Result<()> {
        let _compaction = self.compactor.lock();
        let closed = self.log.close(|| {
            if let Err(error) = self.index.update(IndexWork::Closing, &mut |_| Ok(())) {
                tracing::warn!(%error, "the key index was left behind");
            }
        });
        self.release();
        closed
    }

    /// Fails every call from now on with `why`, and waits until no job uses its files.
    pub(crate) fn shut_down(&self, why: Error) {
        self.log.shut_down(why);
        self.release();
        self.compactor.control.wake();
        drop(self.compactor.lock());
    }

    /// Releases the other parts, once the log has shut down and is empty.
    fn release(&self) {
        drop(self.index.lock());
        self.index.versions.current();
        self.report_status();
    }

    /// Drops all below `offset`, which is committed. While space is low, that also frees the
    /// trimmed front of a segment, and a failure to do so shows in the queue's health.
    pub(crate) fn trim(&self, offset: u64) -> Result<()> {
        self.log.trim(offset)?;
        if self.log.env().space.is_low() {
            _ = reclaim_trimmed(&self.compactor, &mut |_| self.check_interrupted(false));
        }
        Ok(())
    }

    /// Whether no file holds any of its messages, not even an obsolete one, or ever will if it is
    /// sealed. A replica may be filled again while its descendants are being compacted.
    pub(crate) fn has_no_files(&self) -> bool {
        let version = self.log.current();
        version.segments.is_empty()
            && version.manifest.replica.is_none()
            && version.error.is_none()
            && self.log.obsolete.erasure().is_none()
    }

    /// Whether it has no message above its start.
    pub(crate) fn is_empty(&self) -> bool {
        let has_no_messages = || self.log.current().messages() == 0;
        self.log.offsets().is_ok_and(|it| it.start >= it.written || has_no_messages())
    }

    /// Fails if background work on it must stop.
    fn check_interrupted(&self, must_wait: bool) -> Result<()> {
        self.compactor.control.check(std::slice::from_ref(&self.compactor), must_wait)
    }

    pub(crate) fn report_bytes(&self) {
        // A report of an older version must not be the last, so it is repeated after a change.
        loop {
            let version = self.log.current();
            let bytes = version.bytes();
            let before = self.reported_bytes.swap(bytes, Ordering::SeqCst);
            self.log.env().space.record_stored(before, bytes);
            if version.number == self.log.versions.number() {
                return;
            }
        }
    }

    /// Brings the store's account of space, and its status, up to date with this queue. Every job
    /// ends with this, so one that outlasts the queue leaves nothing of it behind.
    pub(crate) fn report_status(&self) {
        let (status, id) = (&self.log.env().status, self.log.queue_id);
        let is_closed = || self.log.lock_appender().check_not_closed().is_err();
        self.report_bytes();
        if !is_closed() {
            status.report(id, self.compactor.report());
        }
        if is_closed() {
            self.compactor.control.set_erasure_due(id, false);
            status.report(id, QueueReport::default());
        }
    }

    /// Seals the segments that have reached `segment.ms`, and says when the next one will have.
    pub(crate) fn roll_if_old(&self) -> Result<Duration> {
        let (max_age, now, mut next) = (self.log.config().segment_age, self.log.env().now(), NEVER);
        let version = self.log.current();
        for segment in version.unsealed().iter().filter(|it| it.summary().messages != 0) {
            let age = now.age(segment.summary().first_time, Trust::Visible);
            match millis(max_age).saturating_sub(age) {
                0 => self.log.seal_segment(segment)?,
                left => next = next.min(Duration::from_millis(left)),
            }
        }
        Ok(next)
    }

    /// The queue's [`JobKind::Index`] job.
    pub(crate) fn run_index_job(&self) -> Result<()> {
        let (log, env) = (&self.log, self.log.env());
        log.jobs.begin(JobKind::Index);
        let must_wait = || self.compactor.has_manual_compaction();
        let last_time = log.current().segments.last().map_or(0, |last| last.summary().last_time);
        let is_idle = env.time.current().saturating_sub(last_time) >= env.tuning.index_idle_ms;
        let work = if is_idle { IndexWork::Idle } else { IndexWork::Routine };
        let throttle = &mut |_| self.check_interrupted(must_wait());
        let updated = match must_wait() {
            true => Ok(None),
            false => log.attempt(Task::Index, || self.index.update(work, throttle)),
        };
        let is_done = is_idle && matches!(updated, Ok(Some(())));
        if !log.health.has_failed() {
            let delay = if is_done { self.index.time_until_due() } else { Duration::ZERO };
            log.jobs.schedule_debounced(JobKind::Index, delay);
        }
        updated.map(drop)
    }
}
