//! Emptying a log, whatever state its files are in.
//!
//! A new manifest takes the place of the old one, and the log is recovered from that. Its numbers are
//! above all that any file or the journal has, so recovery takes the old files for orphans.

use super::health::HealthState;
use super::recovery::{self, Readers};
use super::{Log, OnLoad};
use crate::error::{Error, ErrorKind, Result};
use crate::format::manifest::{self, Manifest, ManifestState, ReplicaMeta};
use crate::format::segment::SegmentId;
use crate::format::sync_hint;
use crate::fs::{Dir, create_dir_all};
use crate::sync::Ordering;

/// Makes `log` an empty, passive log that begins at `first`. `topic_dir` is the directory above
/// its own. After an error it has failed, and its files have either the old content or none.
pub(crate) fn discard(log: &Log, topic_dir: &Dir, first: u64, on_load: OnLoad<'_>) -> Result<()> {
    let mut manifest = log.lock_manifest();
    let _leader = log.group_commit.lead();
    interrupt(log, first)?;
    let discarded = write_empty_manifest(log, topic_dir, first).and_then(|()| {
        recovery::recover(&mut manifest, Readers::Possible, on_load)?;
        recovery::finish(&mut manifest, Readers::Possible)
    });
    match &discarded {
        Ok(()) => tracing::info!(queue = log.dir.owner, "discarded a queue's content"),
        Err(_) if log.lock_appender().check_not_closed().is_err() => {}
        Err(error) => log.fail_to_open(error.clone()),
    }
    discarded
}

/// Fails every call on the log until it is next loaded, and those that are under way.
fn interrupt(log: &Log, first: u64) -> Result<()> {
    let mut appender = log.lock_appender();
    appender.check_not_closed()?;
    log.health.set(HealthState::Failed(discarded_error(log)));
    appender.stop();
    log.versions.publish(|version| version.error = Some(discarded_error(log)));
    drop(appender);
    log.ends.record_discard();
    log.context.discards.fetch_add(1, Ordering::SeqCst);
    log.record_truncation(first);
    log.sync_hint.close();
    log.dir.forget_cleanups();
    Ok(())
}

fn write_empty_manifest(log: &Log, topic_dir: &Dir, first: u64) -> Result<()> {
    let dir = &log.dir;
    if dir.is_gone() {
        dir.env.space.reserve.use_if_full(|| create_dir_all(dir.disk(), &dir.path))?;
    }
    topic_dir.sync()?;
    let state = empty_state(log, first)?;
    // The sync hint would show that the new manifest lacks what was synced.
    dir.remove(sync_hint::FILE_NAME).and_then(|()| dir.sync())?;
    dir.replace(manifest::FILE_NAME, &Manifest { state, ..Manifest::default() }.encode())
}

fn empty_state(log: &Log, first: u64) -> Result<ManifestState> {
    let version = log.current();
    let stored = log.dir.read(manifest::FILE_NAME).ok().flatten();
    let stored = stored.and_then(|bytes| Manifest::decode(&bytes).ok()).map(|it| it.state);
    let stored = stored.filter(|state| state.queue_id == log.queue_id);
    let known = [Some(&*version.manifest), stored.as_ref()].into_iter().flatten();
    let old = known.max_by_key(|state| state.generation).unwrap_or(&version.manifest);

    let names = log.dir.list()?;
    let ids = || names.iter().filter_map(|name| SegmentId::parse(name, ".seg"));
    let journal = log.context.commit.journal.replay(log.queue_id)?;
    let unused = [journal.next_sequence(log.queue_id), version.next_sequence, 1];
    let open_sequence =
        ids().map(|id| id.sequence + 1).chain(unused).fold(old.open_sequence, u64::max);
    let rewrites = ids().map(|id| id.rewrite).chain([log.manifest.next_rewrite()]);
    let rewrites = rewrites.fold(old.rewrites, u64::max) + 1;

    let replica = old.replica.unwrap_or_default();
    // Its messages are all that shows a follower that their epoch has had a leader.
    let last_epoch = log.lock_appender().history().epochs.last().map(|(epoch, _)| *epoch);
    let replica = ReplicaMeta {
        was_leader: replica.was_leader || last_epoch == Some(replica.leader_epoch),
        min_run_rewrites: rewrites,
        vacant: log.ends.has_children(),
        ..replica.starting_at(first)
    };
    Ok(ManifestState {
        generation: old.generation + 1,
        rewrites,
        open_sequence,
        replica: Some(replica),
        ..ManifestState::empty(log.queue_id, first, log.env().time.current())
    })
}

#[cold]
pub(super) fn discarded_error(log: &Log) -> Error {
    log.dir.error(ErrorKind::Interrupted, "its content was discarded during the call")
}
