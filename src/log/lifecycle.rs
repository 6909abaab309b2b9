//! Creating, loading, sealing and closing a log.

use std::sync::Arc;

use super::health::HealthState;
use super::manifest::replay_commits;
use super::obsolete_files::ObsoleteFiles;
use super::recovery::{self, DirScan, Readers};
use super::write::{self, WriteState};
use super::{Ends, Log, ManifestGuard, Purge, SyncHintFile, TopicContext, Version};
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{self, DataLoss, Manifest, ManifestState, ReplicaMeta, Watermarks};
use crate::fs::Dir;
use crate::runtime::QueueJobs;
use crate::segment::LogSlice;
use crate::sync::Ordering;

/// What a load has found, for whoever keeps derived files in the log's directory.
pub(crate) struct LoadedFiles<'a> {
    pub names: &'a [String],
    pub manifest: &'a ManifestState,
    /// The end of what is synced and committed. Neither passes a transaction that is not settled.
    pub stable_end: u64,
    pub committed_end: u64,
    /// The [`Version::loads`] of the version that is about to be published.
    pub load: u64,
}

/// Is called just before a loaded version is published, and returns the unusable derived files.
pub(crate) type OnLoad<'a> = &'a dyn Fn(LoadedFiles<'_>) -> Vec<String>;

impl Log {
    /// Makes the directory of an empty log that begins at offset `first`. Its name is durable once
    /// the directory above is synced.
    pub(crate) fn create(
        dir: &Dir,
        queue_id: u64,
        first: u64,
        loss_epoch: u64,
        replica: Option<ReplicaMeta>,
    ) -> Result<()> {
        dir.create_dir()?;
        let loss = (loss_epoch != 0).then_some(DataLoss { epoch: loss_epoch, from: 0 });
        let empty = ManifestState::empty(queue_id, first, dir.env.time.current());
        let state = ManifestState { losses: loss.into_iter().collect(), replica, ..empty };
        dir.replace(manifest::FILE_NAME, &Manifest { state, ..Manifest::default() }.encode())
    }

    /// A log that is empty until [`Log::open`] or a [`Secondary`](super::Secondary) loads it.
    pub(crate) fn new(dir: Dir, context: &Arc<TopicContext>, number: u32, queue_id: u64) -> Self {
        let (env, topic) = (&dir.env, dir.topic.as_deref().unwrap_or_default());
        let jobs = Arc::new(QueueJobs::new(env.scheduler.clone(), &env.tuning, topic, number));
        let dir = Arc::new(Dir { jobs: Some(jobs.clone()), ..dir });
        Self {
            number,
            queue_id,
            context: context.clone(),
            ends: Ends::new(jobs.clone()),
            versions: Default::default(),
            obsolete: ObsoleteFiles::new(dir.clone()),
            health: Default::default(),
            recovery: Default::default(),
            sync_hint: SyncHintFile::new(&dir),
            manifest: Default::default(),
            appender: Default::default(),
            addresses: Default::default(),
            env: dir.env.clone(),
            group_commit: Default::default(),
            entered_round: Default::default(),
            failed_batches: Default::default(),
            closed_cleanly: Default::default(),
            jobs,
            dir,
        }
    }

    /// Recovers the log from its files. If it will not open, it answers every call with why.
    pub(crate) fn open(&self, on_load: OnLoad<'_>) {
        let recovered = recovery::recover(&mut self.lock_manifest(), Readers::None, on_load);
        recovered.unwrap_or_else(|error| self.fail_to_open(error));
    }

    pub(super) fn fail_to_open(&self, error: Error) {
        tracing::error!(%error, "a queue will not open");
        self.health.set(HealthState::Failed(error.clone()));
        self.versions.publish(|version| version.error = Some(error));
        self.ends.notify();
    }

    /// Recovers a log that has failed, or that would not open, from its files.
    pub(crate) fn reopen(&self, on_load: OnLoad<'_>) -> Result<()> {
        self.env().check_writable()?;
        let mut manifest = self.lock_manifest();
        let _leader = self.group_commit.lead();
        self.lock_appender().check_not_closed()?;
        // A recovery that was put off may only now find that the log has failed.
        if let Err(error) = recovery::finish(&mut manifest, Readers::Possible)
            && !self.health.has_failed()
        {
            return Err(error);
        }
        // A shutdown also counts as a failure, so both are read under one hold of the lock.
        let appender = self.lock_appender();
        let has_failed = appender.check_not_closed().map(|()| self.health.has_failed())?;
        drop(appender);
        if has_failed {
            self.sync_hint.close();
            self.record_truncation(self.ends.synced());
            self.dir.forget_cleanups();
            recovery::recover(&mut manifest, Readers::Possible, on_load)?;
            tracing::info!(queue = self.dir.owner, "reopened a queue");
        }
        // An open may leave its recovery unfinished, but a reopen must say whether it worked.
        recovery::finish(&mut manifest, Readers::Possible)?;
        self.health.check()
    }

    /// Replaces all of the log's state by what `scan` has found, while nobody appends, syncs or
    /// commits. Readers get no further than `acknowledged`, or than the commit numbered `last_commit`.
    /// Returns the derived files that are of no use.
    pub(super) fn load(
        &self,
        scan: &DirScan,
        (acknowledged, last_commit): (u64, u64),
        on_load: OnLoad<'_>,
    ) -> Result<Vec<String>> {
        let DirScan { manifest, segments, names, unfinished, .. } = scan;
        let (end, synced, mut history) = (scan.end(), scan.synced(), manifest.history.clone());
        let replayed =
            replay_commits(self, &mut history, LogSlice::of(segments, 0..end), last_commit)?;
        history.transactions.hidden.aborted.remove(0..manifest.watermarks.log_start);
        let acknowledged = acknowledged.min(replayed);
        let last_time = segments.iter().map(|it| it.summary().last_time).max().unwrap_or(0);
        self.env().time.observe_append_time(last_time.max(manifest.time));
        let high_watermark = manifest.replica.map_or(u64::MAX, |replica| {
            let known = Some(self.ends.high_watermark()).filter(|known| *known != u64::MAX);
            // An older hint may speak of messages that were lost since, whose offsets were reused.
            let hint = scan.hint.filter(|hint| hint.generation == manifest.generation);
            let hinted = hint.map(|hint| hint.high_watermark);
            // Anything lower would show only some messages of a committed transaction.
            let least = replica.high_watermark.max(history.transactions.committed_end);
            least.max(hinted.max(known).unwrap_or(0)).min(end)
        });
        let (stable_end, load) = (synced.min(high_watermark), self.current().loads + 1);
        let settled = history.transactions.unsettled_from(stable_end).min(replayed);
        let (stable_end, committed_end) =
            (stable_end.min(settled), acknowledged.min(high_watermark).min(settled));
        let unused = on_load(LoadedFiles { names, manifest, stable_end, committed_end, load });

        let mut appender = self.lock_appender();
        // A log that was shut down during the scan must not come back to life.
        appender.check_not_closed()?;
        self.versions.publish(|version| {
            *version = Version {
                segments: segments[..].into(),
                next_sequence: manifest.open_sequence + scan.unsealed().count() as u64,
                manifest: Arc::new(manifest.clone()),
                watermarks: manifest.watermarks,
                removals: version.removals + 1,
                loads: load,
                ..Version::default()
            };
            self.transactions().restore_hidden(version, &history.transactions);
            self.context.changes.fetch_add(1, Ordering::SeqCst);
            let rewrites = unfinished.as_ref().map_or(manifest.rewrites, |it| it.rewrites);
            self.manifest.restore(manifest.generation, rewrites);
            self.ends.set_vacant(manifest.is_vacant());
            self.ends.set_high_watermark(high_watermark);
            self.ends.reset(end, acknowledged, synced);
        });
        let active = scan.unsealed().last().filter(|_| unfinished.is_none());
        if !history.transactions.open.is_empty() {
            self.env().decisions.request_search();
        }
        appender.restore(manifest.replica, active, history, last_time);
        self.recovery.begin(unfinished.clone());
        self.health.set(scan.damage.clone().map_or(HealthState::Healthy, HealthState::Damaged));
        drop(appender);
        scan.damage.iter().for_each(|error| tracing::error!(%error, "a queue is damaged"));
        Ok(unused)
    }

    /// Finishes a recovery that the open put off, or could not finish on a full disk.
    #[inline]
    pub(crate) fn finish_recovery(&self) -> Result<()> {
        if !self.recovery.is_unfinished() {
            return Ok(());
        }
        recovery::finish(&mut self.lock_manifest(), Readers::Possible)
    }

    /// The manifest lock of a log that is recovered and has not failed. Only a holder of that
    /// lock begins a recovery, so the caller may sync, which would otherwise have to finish one.
    pub(crate) fn lock_recovered(&self) -> Result<ManifestGuard<'_>> {
        let mut manifest = self.lock_manifest();
        recovery::finish(&mut manifest, Readers::Possible)?;
        self.health.check().map(|()| manifest)
    }

    /// Fails whoever waits for an append that passes `offset`. It is called before the commit that
    /// drops those messages, since the outcome of that may be unknown.
    pub(crate) fn record_truncation(&self, offset: u64) {
        self.ends.record_truncation(offset);
        self.context.truncations.fetch_add(1, Ordering::SeqCst);
        self.ends.notify();
    }

    pub(crate) fn block_appends(&self) {
        self.lock_appender().block();
    }

    pub(crate) fn unblock_appends(&self) {
        self.lock_appender().set_write_state(WriteState::Open);
    }

    /// Makes the end of a log whose appends are blocked durable, so that no recovery moves it.
    /// It is vacant from then on unless that is the end at which it is to be sealed.
    pub(crate) fn finalize_end(&self, sealed_at: Option<u64>) -> Result<u64> {
        self.finish_recovery()?;
        self.lock_appender().roll();
        self.sync()?;
        let end = self.ends.written();
        let vacant = sealed_at.is_some_and(|sealed_at| sealed_at != end);
        write::mark_clean(self, |state| state.set_vacant(vacant))?;
        Ok(sealed_at.unwrap_or(end))
    }

    /// Whether it is healthy, and as a new log that begins at `first` would be.
    pub(crate) fn is_blank(&self, first: u64) -> bool {
        let version = self.current();
        self.health.error().is_none()
            && version.segments.is_empty()
            && version.end() == first
            && version.watermarks == Watermarks::starting_at(first)
    }

    /// Tells readers that the queue was split or merged, and so will never grow.
    pub(crate) fn mark_has_children(&self) {
        self.block_appends();
        self.ends.set_has_children();
    }

    /// Syncs, and leaves the log so that the next open has nothing to recover. `after_sync` is the
    /// last chance to write derived files.
    pub(crate) fn close(&self, after_sync: impl FnOnce()) -> Result<()> {
        let was_open = self.lock_appender().set_write_state(WriteState::Closed);
        let usable = was_open && self.current().error.is_none() && !self.env().read_only;
        let closed = if usable { self.close_cleanly(after_sync) } else { Ok(()) };
        self.shut_down(self.dir.error(ErrorKind::Closed, "the store is closed"));
        closed
    }

    fn close_cleanly(&self, after_sync: impl FnOnce()) -> Result<()> {
        match self.finish_recovery() {
            // A log that was only read can close on a full disk. The next open recovers it.
            Err(error) if error.kind() == ErrorKind::DiskFull => {
                return recovery::sync_in_place(self);
            }
            recovered => recovered.and_then(|()| self.health.check())?,
        }
        self.sync()?;
        self.closed_cleanly.store(true, Ordering::Release);
        after_sync();
        let (wrote, active) = self.lock_appender().unmap_active();
        if let Some(active) = active.filter(|_| wrote) {
            active.truncate_unused()?;
            active.save_offset_index();
        }
        // The sync may have tried a commit of its own, and failed the log.
        self.health.check()?;
        let mut manifest = self.lock_manifest();
        // With no edit at its end, any damage to the file is known not to be a torn write.
        let (state, has_edits) = (manifest.state(), manifest.file.has_edits);
        manifest.file.start_over();
        drop(manifest);
        let moved = state.replica.is_some_and(|it| it.high_watermark != self.ends.committed());
        // After a failed `finalize_end`, only the manifest is still dirty.
        if wrote || state.dirty || moved || has_edits || self.has_unlisted_segments() {
            write::mark_clean(self, |_| {})?;
        }
        self.purge_obsolete(Purge::Closing)
    }

    /// Lets go of the log's files as they are. Every call from now on fails with `why`.
    pub(crate) fn shut_down(&self, why: Error) {
        // No append or sync may find the version emptied and the log still open.
        let appender = self.lock_appender();
        let error = Some(why.clone());
        self.versions.publish(|version| *version = Version { error, ..Version::default() });
        self.health.set(HealthState::Failed(why));
        appender.close();
        // Whoever is at work on the files finds out at their next step, and is waited for.
        drop((self.lock_manifest(), self.group_commit.lead()));
        self.obsolete.close();
        self.sync_hint.close();
        self.ends.notify();
        self.jobs.cancel();
    }
}
