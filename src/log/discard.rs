//! Emptying a log, whatever state its files are in.
//!
//! A new manifest takes the place of the old one, and the log is recovered from that. Its numbers are
//! above all that any file or the journal has, so recovery takes the old files for orphans.

use super::health::HealthState;
use super::recovery::{self, Readers};
use super::{Log, OnLoad};
use crate::error::{ErrorKind, Result};
use crate::format::manifest::{self, Manifest, ManifestState, ReplicaMeta};
use crate::format::segment::SegmentId;
use crate::format::sync_hint;
use crate::fs::{Dir, create_dir_all};
use crate::sync::Ordering;

impl Log {
    /// Makes it an empty, passive log that begins at `first`. `topic_dir` is the directory above
    /// its own. After an error it has failed, and its files have either the old content or none.
    pub(crate) fn discard(&self, topic_dir: &Dir, first: u64, on_load: OnLoad<'_>) -> Result<()> {
        let mut manifest = self.lock_manifest();
        let _leader = self.group_commit.lead();
        self.interrupt_for_discard(first)?;
        let discarded = self.write_empty_manifest(topic_dir, first).and_then(|()| {
            recovery::recover(&mut manifest, Readers::Possible, on_load)?;
            recovery::finish(&mut manifest, Readers::Possible)
        });
        match &discarded {
            Ok(()) => tracing::info!(queue = self.dir.owner, "discarded a queue's content"),
            Err(_) if self.lock_appender().check_not_closed().is_err() => {}
            Err(error) => self.fail_to_open(error.clone()),
        }
        discarded
    }

    /// Fails every call on the log until it is next loaded, and those that are under way.
    fn interrupt_for_discard(&self, first: u64) -> Result<()> {
        let mut appender = self.lock_appender();
        appender.check_not_closed()?;
        self.health.set(HealthState::Failed(self.discarded_error()));
        appender.stop();
        self.versions.publish(|version| version.error = Some(self.discarded_error()));
        drop(appender);
        self.ends.record_discard();
        self.context.discards.fetch_add(1, Ordering::SeqCst);
        self.record_truncation(first);
        self.sync_hint.close();
        self.dir.forget_cleanups();
        Ok(())
    }

    fn write_empty_manifest(&self, topic_dir: &Dir, first: u64) -> Result<()> {
        let dir = &self.dir;
        if dir.is_gone() {
            dir.env.space.reserve.use_if_full(|| create_dir_all(dir.disk(), &dir.path))?;
        }
        topic_dir.sync()?;
        let state = self.empty_state(first)?;
        // The sync hint would show that the new manifest lacks what was synced.
        dir.remove(sync_hint::FILE_NAME).and_then(|()| dir.sync())?;
        dir.replace(manifest::FILE_NAME, &Manifest { state, ..Manifest::default() }.encode())
    }

    fn empty_state(&self, first: u64) -> Result<ManifestState> {
        let version = self.current();
        let stored = self.dir.read(manifest::FILE_NAME).ok().flatten();
        let stored = stored.and_then(|bytes| Manifest::decode(&bytes).ok()).map(|it| it.state);
        let stored = stored.filter(|state| state.queue_id == self.queue_id);
        let known = [Some(&*version.manifest), stored.as_ref()].into_iter().flatten();
        let old = known.max_by_key(|state| state.generation).unwrap_or(&version.manifest);

        let names = self.dir.list()?;
        let ids = || names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
        let journal = self.context.commit.journal.replay(self.queue_id)?;
        let unused = [journal.next_sequence(self.queue_id), version.next_sequence, 1];
        let open_sequence =
            ids().map(|id| id.sequence + 1).chain(unused).fold(old.open_sequence, u64::max);
        let rewrites = ids().map(|id| id.rewrite).chain([self.manifest.next_rewrite()]);
        let rewrites = rewrites.fold(old.rewrites, u64::max) + 1;

        let replica = old.replica.unwrap_or_default();
        // Its messages are all that shows a follower that their epoch has had a leader.
        let last_epoch = self.lock_appender().history().epochs.last().map(|(epoch, _)| *epoch);
        let replica = ReplicaMeta {
            was_leader: replica.was_leader || last_epoch == Some(replica.leader_epoch),
            min_run_rewrites: rewrites,
            vacant: self.ends.has_children(),
            ..replica.starting_at(first)
        };
        Ok(ManifestState {
            generation: old.generation + 1,
            rewrites,
            open_sequence,
            replica: Some(replica),
            ..ManifestState::empty(self.queue_id, first, self.env().time.current())
        })
    }

    /// Passes on what a read has taken, unless the log was discarded since it had `discards`.
    #[inline(always)]
    pub(crate) fn unless_discarded<T>(&self, discards: u64, taken: Result<T>) -> Result<T> {
        if self.ends.discards() == discards { taken } else { Err(self.discarded_error()) }
    }

    #[cold]
    fn discarded_error(&self) -> crate::error::Error {
        self.dir.error(ErrorKind::Interrupted, "its content was discarded during the call")
    }
}
