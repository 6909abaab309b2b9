//! Creating, opening, sealing and closing a log.

use std::sync::Arc;

use super::append::{Armed, Gate, Writer};
use super::freshness::Freshness;
use super::inspect::{Inspection, Recovery, inspect};
use super::settle::Readers;
use super::tail::{Active, MarksFile};
use super::{Context, IndexWork, Log, Role, Version};
use crate::config::millis;
use crate::disk::Sharing;
use crate::env::Dir;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::manifest::{self, DataLoss, Manifest, ManifestState, ReplicaMeta, Watermarks};
use crate::sync::{AtomicU64, Ordering, RwLock};
use crate::time::Trust;

impl Log {
    /// Makes the directory of an empty queue that begins at offset `first`, in epoch `epoch`.
    /// Its name is durable once the directory above is synced.
    pub(crate) fn create(
        dir: &Dir,
        identity: u64,
        first: u64,
        epoch: u64,
        replica: Option<ReplicaMeta>,
    ) -> Result<()> {
        dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
        let facts = ManifestState {
            queue_id: identity,
            open_sequence: 1,
            sealed_end: first,
            time: dir.env.stamp(),
            watermarks: Watermarks {
                log_start: first,
                tombstones_dropped_to: 0,
                deletes_applied_to: first,
                fully_compacted_to: first,
                uncompacted_since: None,
            },
            losses: (epoch != 0).then_some(DataLoss { epoch, from: 0 }).into_iter().collect(),
            replica,
            ..ManifestState::default()
        };
        dir.replace(manifest::FILE_NAME, &Manifest { state: facts, ..Manifest::default() }.encode())
    }

    /// Opens a queue. One that will not open is still returned, and answers every call with why.
    pub(crate) fn open(dir: Dir, context: &Arc<Context>, number: u32, identity: u64) -> Arc<Self> {
        let dir = Arc::new(dir);
        let log = Arc::new_cyclic(|me| Self {
            number,
            identity,
            marks: MarksFile::new(&dir),
            dir,
            context: context.clone(),
            me: me.clone(),
            version: RwLock::default(),
            writer: Default::default(),
            syncing: Default::default(),
            facts: Default::default(),
            indexing: Default::default(),
            compacting: Default::default(),
            replicating: Default::default(),
            retired: Default::default(),
            cuts: Default::default(),
            failed_batches: Default::default(),
            written: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            acknowledged: AtomicU64::new(0),
            high_watermark: AtomicU64::new(u64::MAX),
            generation: AtomicU64::new(0),
            rewrites: AtomicU64::new(0),
            observed: AtomicU64::new(0),
            unlisted: Default::default(),
            looked_up: Default::default(),
            sweeping: Default::default(),
            long_burst: Default::default(),
            filter: Default::default(),
            unfiltered_look_ups: Default::default(),
            finished: Default::default(),
            changed: Default::default(),
            watched: Default::default(),
        });
        let loaded = log.load(&mut log.facts.lock(), Readers::None);
        if let Err(error) = loaded {
            log.will_not_open(error);
        }
        log
    }

    pub(super) fn will_not_open(&self, error: Error) {
        tracing::error!(%error, "a queue will not open");
        self.writer.lock().failure = Some(error.clone());
        self.publish(|version| version.fault = Some(error));
        self.notify();
    }

    /// Recovers a queue that has failed, or that would not open, from its files.
    pub(crate) fn reopen(&self) -> Result<()> {
        self.env().check_writable()?;
        let (_indexing, mut facts) = (self.indexing.lock(), self.facts.lock());
        let _turn = self.syncing.take(|| true);
        // A recovery that was put off may only now find that the queue has failed.
        if self.writer.lock().gate != Gate::Closed
            && let Err(error) = self.settle(&mut facts, Readers::Possible)
            && self.failure().is_none()
        {
            return Err(error);
        }
        let writer = self.writer.lock();
        match (&writer.failure, writer.gate) {
            (failure, Gate::Closed) => {
                return Err(failure.clone().unwrap_or_else(|| self.closed()));
            }
            (None, _) => drop(writer),
            (Some(_), _) => {
                drop(writer);
                self.marks.end();
                self.cuts.lock().push(self.synced());
                self.context.cuts.fetch_add(1, Ordering::SeqCst);
                self.dir.forget_litter();
                self.load(&mut facts, Readers::Possible)?;
                tracing::info!(queue = self.dir.owner, "reopened a queue");
            }
        }
        // An open goes on without finishing its recovery, but a reopen must say whether it did.
        self.settle(&mut facts, Readers::Possible)?;
        self.failure().map_or(Ok(()), Err)
    }

    /// Takes the queue's state from its files. Nobody else is writing, syncing or committing.
    pub(super) fn load(&self, facts: &mut ManifestState, readers: Readers) -> Result<()> {
        let mut found = if self.env().read_only {
            self.observe()?
        } else {
            inspect(&self.dir, self.identity, self.config().segment_bytes)?
        };
        let unproven = found.marks.map_or(0, |marks| marks.generation) < found.facts.generation;
        if unproven && !self.env().read_only {
            // A commit that was cut short after its rename must not be shown and then taken back.
            self.dir.sync()?;
        }
        let mut ledger = found.facts.history.clone();
        let end =
            found.segments.last().map_or(0, |last| last.summary().end).max(found.facts.sealed_end);
        self.replay(&mut ledger, &found.segments, end)?;
        let is_first_open = readers == Readers::None && !self.env().read_only;
        found.slack.retain(|segment| {
            let is_guarded = || matches!(self.sharing(segment), Sharing::Exclusive | Sharing::Open);
            !self.env().read_only
                && ((is_first_open && !segment.has_earlier_readers()) || is_guarded())
        });
        if let Some(unsettled) = &mut found.unsettled {
            let mut open = found.segments.iter().filter(|segment| !segment.is_sealed());
            unsettled.lost |= end < self.acknowledged.load(Ordering::Acquire);
            unsettled.readers_ahead = end < self.written()
                || (is_first_open && open.any(|segment| segment.has_earlier_readers()))
                || self.writer.lock().unsettled.as_ref().is_some_and(|it| it.readers_ahead);
        }
        let last_time =
            found.segments.iter().map(|segment| segment.summary().last_time).max().unwrap_or(0);
        self.env().time.observe_append_time(last_time.max(found.facts.time));
        let resumed =
            found.segments.last().filter(|last| !last.is_sealed() && found.unsettled.is_none());
        let writer = Writer {
            role: found.facts.replica.map_or(Role::Alone, |_| Role::Passive),
            epoch: found.facts.replica.map_or(0, |replica| replica.leader_epoch),
            unsettled: found.unsettled.clone(),
            active: resumed.cloned().map(Active::resume),
            last_time,
            ledger,
            era: self.cuts.lock().len(),
            ..Writer::default()
        };
        let unused_runs = self.install(&found, writer, end);
        *facts = found.facts;
        if let Some(error) = &found.damage {
            tracing::error!(%error, "a queue is damaged");
        }
        if !self.env().read_only {
            unused_runs.iter().for_each(|name| _ = self.dir.remove(name));
            self.retire_ends(&found.slack);
            if !self.can_settle_later(facts)
                && let Err(error) = self.settle(facts, readers)
            {
                tracing::warn!(%error, "a queue can be read, but takes no writes until its recovery is done");
                // Readers are about to see the tail, so a power cut must not give its offsets away.
                _ = self.sync_unsettled();
            }
        }
        self.writer.lock().damage = found.damage;
        self.notify();
        Ok(())
    }

    /// Puts what was found in place of all earlier state. Returns the unusable runs' names.
    fn install(&self, found: &Inspection, next: Writer, end: u64) -> Vec<String> {
        let Inspection { facts, segments, names, marks, .. } = found;
        let open = || segments.iter().filter(|segment| !segment.is_sealed());
        let synced = open()
            .map_while(|segment| segment.synced())
            .map(|synced| synced.end)
            .fold(facts.sealed_end, u64::max);
        let high_watermark = facts.replica.map_or(u64::MAX, |replica| {
            let known = self.high_watermark.load(Ordering::Acquire);
            let known = if known == u64::MAX { 0 } else { known };
            // Older marks may speak of messages that were lost since, and whose offsets were reused.
            let marks = marks.filter(|marks| marks.generation == facts.generation);
            replica
                .high_watermark
                .max(marks.map_or(0, |marks| marks.high_watermark))
                .max(known)
                .min(end)
        });
        // What lies past marks that are up to date was not acknowledged, and another process may
        // yet fail to sync it, or may have failed to write it.
        let current = found.freshness != Freshness::Stale;
        let acknowledged = match (self.env().read_only && current, facts.dirty) {
            (true, true) => found.acknowledged.map_or(end, |noted| noted.max(synced).min(end)),
            (true, false) => synced,
            (false, _) => end,
        };
        let rewrites =
            found.unsettled.as_ref().map_or(facts.rewrites, |unsettled| unsettled.rewrites);
        self.rewrites.fetch_max(rewrites, Ordering::AcqRel);
        let (runs, unused) = self.open_runs(names, facts, synced.min(high_watermark));
        let mut writer = self.writer.lock();
        self.publish(|version| {
            *version = Version {
                segments: segments.clone(),
                floor: facts.sealed_end,
                next_sequence: facts.open_sequence + open().count() as u64,
                rewrites: facts.rewrites,
                horizons: facts.watermarks,
                losses: facts.losses.clone(),
                tombstone_bound: facts.replica.and_then(|replica| replica.tombstone_bound),
                copied: facts.leader_deletes_applied.clone(),
                ledger: Arc::new(facts.history.clone()),
                removals: version.removals + 1,
                ..Version::default()
            };
            version.keys.set_runs(runs);
            self.context.changes.fetch_add(1, Ordering::SeqCst);
            self.generation.store(facts.generation, Ordering::Release);
            self.high_watermark.store(high_watermark, Ordering::Release);
            self.written.store(end, Ordering::Release);
            self.synced.store(synced, Ordering::Release);
            self.acknowledged.store(acknowledged, Ordering::Release);
        });
        *writer = Writer { gate: writer.gate, ..next };
        unused
    }

    /// What is wrong with the queue, if anything is known to be.
    pub(crate) fn trouble(&self) -> Option<Error> {
        let writer = self.writer.lock();
        writer.failure.clone().or_else(|| writer.damage.clone())
    }

    pub(crate) fn recovery(&self) -> Option<Recovery> {
        self.writer.lock().recovery.clone().filter(|recovery| *recovery != Recovery::default())
    }

    /// Turns appends away as sealed, or lets them in again.
    pub(crate) fn set_sealed(&self, sealed: bool) {
        let mut writer = self.writer.lock();
        if writer.gate != Gate::Closed {
            writer.gate = if sealed { Gate::Sealed } else { Gate::Open };
        }
    }

    /// Makes the end of a queue that turns appends away final, whatever happens next.
    pub(crate) fn make_final(&self) -> Result<u64> {
        self.settle_late()?;
        self.writer.lock().roll();
        self.sync()?;
        self.disarm()?;
        Ok(self.written())
    }

    /// Tells readers that the queue has children, and so will never grow.
    pub(crate) fn finish(&self) {
        self.set_sealed(true);
        self.finished.store(true, Ordering::Release);
        self.notify();
    }

    pub(crate) fn has_children(&self) -> bool {
        self.finished.load(Ordering::Acquire)
    }

    /// Whether no file holds any of its messages.
    pub(crate) fn is_bare(&self) -> bool {
        let version = self.current();
        version.segments.is_empty()
            && version.fault.is_none()
            && self.erased_despite_retired().is_none()
    }

    /// Closes the active segment if it has reached its age.
    pub(crate) fn roll_if_old(&self) -> Result<()> {
        let (age, now) = (self.config().segment_age, self.env().now());
        let old = |summary: crate::format::segment::SegmentSummary| {
            summary.messages != 0 && now.age(summary.first_time, Trust::Visible) >= millis(age)
        };
        self.current()
            .open()
            .iter()
            .filter(|segment| old(segment.summary()))
            .try_for_each(|segment| self.seal_segment(segment))
    }

    /// Whether the queue is sealed, and all that it holds is committed.
    pub(crate) fn is_finished(&self) -> bool {
        self.has_children() && self.committed() == self.written()
    }

    /// Commits that all which was acknowledged is synced, as it is by now.
    fn disarm(&self) -> Result<()> {
        let mut facts = self.facts.lock();
        self.writer.lock().armed = Armed::No;
        self.commit_holding(&mut facts, |edit| {
            edit.facts.dirty = false;
            Ok(())
        })
    }

    /// Syncs, and leaves the queue so that the next open has nothing to recover.
    pub(crate) fn close(&self) -> Result<()> {
        let mut writer = self.writer.lock();
        let was_open = std::mem::replace(&mut writer.gate, Gate::Closed) != Gate::Closed;
        drop(writer);
        let usable = self.current().fault.is_none() && !self.env().read_only;
        let closed = if was_open && usable { self.wind_up() } else { Ok(()) };
        self.abandon(self.closed());
        closed
    }

    fn wind_up(&self) -> Result<()> {
        if let Err(error) = self.settle_late() {
            // A queue that was only read can close on a full disk. The next open recovers it.
            return if error.kind() == ErrorKind::DiskFull {
                self.sync_unsettled()
            } else {
                Err(error)
            };
        }
        self.failure().map_or(Ok(()), Err)?;
        self.sync()?;
        if let Err(error) = self.update_index(IndexWork::Closing, &mut |_| Ok(())) {
            tracing::warn!(%error, "the key index was left behind");
        }
        let mut writer = self.writer.lock();
        let (wrote, active) = (
            writer.armed != Armed::No,
            writer.active.as_ref().map(|active| active.segment.clone()),
        );
        writer.active = active.clone().map(Active::resume);
        drop(writer);
        if let Some(active) = active.filter(|_| wrote) {
            active.truncate_unused()?;
            active.save_offset_index();
        }
        // The sync may have tried a commit of its own, and failed the queue.
        self.failure().map_or(Ok(()), Err)?;
        let facts = self.facts.lock();
        let moved = facts.replica.is_some_and(|replica| replica.high_watermark != self.committed());
        // A seal that failed leaves the writer disarmed, and the manifest not.
        let armed = wrote || facts.dirty;
        drop(facts);
        if armed || moved || self.unlisted.load(Ordering::Acquire) {
            self.disarm()?;
        }
        self.sweep_all()
    }

    /// Lets go of the queue's files as they are. Every call from now on fails with `why`.
    pub(crate) fn abandon(&self, why: Error) {
        // No append or sync may find the version emptied and the queue still open.
        let mut writer = self.writer.lock();
        self.publish(|version| {
            *version = Version { fault: Some(why.clone()), ..Version::default() }
        });
        (writer.gate, writer.armed, writer.failure) = (Gate::Closed, Armed::No, Some(why));
        self.context.backlog.release(std::mem::take(&mut writer.unsynced_bytes));
        let files = (writer.active.take(), std::mem::take(&mut writer.rolled));
        drop((writer, files));
        // Whoever is at work on the files finds out at their next step, and is waited for.
        drop((self.indexing.lock(), self.facts.lock(), self.syncing.take(|| true)));
        self.forget_retired();
        self.marks.end();
        self.notify();
    }

    pub(super) fn closed(&self) -> Error {
        self.dir.error(ErrorKind::Closed, "the store is closed")
    }
}
