//! One queue's log: segments on disk, the manifest that lists them, appends and reads by offset.
//! It knows nothing of keys, and nothing of why its segments are replaced.
//!
//! A [`Log`] is a set of parts, each of which owns its state and its lock:
//!
//! | Part | Owns |
//! | --- | --- |
//! | [`ends`] | How far the log is written, synced and committed, and who waits for that |
//! | [`version`] | The current list of segments, which readers share |
//! | [`manifest`] | The lock under which a new list is committed, to the [`manifest_file`] |
//! | [`obsolete_files`] | Files that no list has any more, and the snapshots that pin them |
//! | [`health`] | Whether it has failed, or is damaged |
//! | [`write`] | The active segment, group commit, and idempotent producers |
//! | [`transactions`] | Which transactions are decided, and which for good |
//! | [`recovery`] | What an open found, until that is durable |
//! | [`secondary`] | Opening a log that another process writes |
//!
//! [`lifecycle`] opens and closes it, and [`discard`](mod@discard) empties it. Readers use
//! [`read`](mod@read), [`position`] and [`wait`].

mod discard;
mod ends;
mod health;
mod lifecycle;
mod manifest;
mod manifest_file;
mod obsolete_files;
mod position;
mod read;
mod recovery;
mod secondary;
mod transactions;
mod ttl;
mod version;
mod wait;
mod write;

use std::ops::Range;
use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;
use event_listener::Event;

pub(crate) use discard::discard;
pub(crate) use ends::Ends;
pub(crate) use lifecycle::{LoadedFiles, OnLoad};

pub(crate) use manifest::{ManifestGuard, VersionEdit};
pub(crate) use obsolete_files::{Pin, Purge};
pub use position::{Checkpoint, Position};
pub(crate) use position::{check_position, offset_reached, position_in, read_from};
pub use read::{Isolation, Messages, MessagesIter, ReadOptions};
pub(crate) use read::{check_within, read, read_in};
pub use recovery::{CutTail, Recovery};
pub(crate) use recovery::{DirScan, Freshness, LOSS_WINDOW, read_header, scan};
pub(crate) use secondary::{MAX_READ_ATTEMPTS, Secondary, is_overtaken};
pub(crate) use transactions::LogTransactions;
pub use transactions::{OpenTransaction, QueueProducer};
pub(crate) use ttl::is_live;
pub(crate) use version::{Version, View};
pub(crate) use wait::Goal;
pub use wait::{Pending, Waiting};
pub(crate) use write::{
    AppendGuard, AppendObserver, AppendResult, FencingToken, JournalCommit, MAX_APPEND_BYTES,
    NewMarker, PreparedBatch, SpaceNeeded, SyncHintFile, flush, prefetch_append, prefetch_log,
    producers, with_writeback_ahead,
};
pub use write::{AppendOptions, Role};

use crate::config::{TopicConfig, TopicId};
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::segment::{SegmentHeader, SegmentId, SegmentOrigin};
use crate::fs::{Dir, Env};
use crate::runtime::{QueueJobs, Task};
use crate::segment::{Segment, SegmentBuilder};
use crate::sync::{AtomicBool, AtomicU64, Ordering};

/// What the logs of one topic share.
pub(crate) struct TopicContext {
    pub id: TopicId,
    pub config: AtomicCell<TopicConfig>,
    /// The store's.
    pub commit: Arc<JournalCommit>,
    /// Rises whenever one of the topic's logs loses messages, or its set of queues changes. If it
    /// is the same before and after a read of several logs, the results are consistent.
    pub changes: AtomicU64,
    /// Fires when a log's start has moved, after `changes` has risen for that.
    pub trimmed: Event,
    /// Rises whenever one of the topic's logs may have been truncated.
    pub truncations: AtomicU64,
    /// Rises whenever one of the topic's logs is discarded, before `changes` does for that.
    pub discards: AtomicU64,
}

/// A queue's ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Offsets {
    /// Retention and trimming have dropped everything below this. Compaction never moves it.
    pub start: u64,
    /// The end of what is committed, which is the end that readers see.
    pub end: u64,
    /// The first offset of any undecided transaction, or else `end`. A read of committed messages
    /// stops here.
    pub last_stable: u64,
    /// The end of what is on disk.
    pub synced: u64,
    /// The next offset that will be assigned.
    pub written: u64,
}

pub(crate) struct Log {
    pub number: u32,
    /// The queue's own random number, which each of its files repeats.
    pub queue_id: u64,
    pub dir: Arc<Dir>,
    pub context: Arc<TopicContext>,
    pub jobs: Arc<QueueJobs>,
    pub ends: Ends,
    pub versions: version::VersionSet,
    pub obsolete: obsolete_files::ObsoleteFiles,
    pub health: health::Health,
    pub recovery: recovery::RecoveryState,
    pub sync_hint: SyncHintFile,
    /// That of `dir`, which an append then need not load.
    env: Arc<Env>,
    manifest: manifest::ManifestWriter,
    appender: write::AppendLock,
    addresses: write::AppendAddresses,
    group_commit: write::GroupCommit,
    entered_round: write::EnteredRound,
    failed_batches: producers::FailedBatches,
    /// Set once its close has synced all its segments.
    closed_cleanly: AtomicBool,
}

impl Log {
    #[inline]
    pub(crate) fn env(&self) -> &Env {
        &self.env
    }

    #[inline]
    pub(crate) fn config(&self) -> TopicConfig {
        self.context.config.load()
    }

    /// The size at which its segments end: `segment.bytes`, or less on a small disk.
    pub(crate) fn segment_limit(&self) -> u64 {
        self.env().space.segment_limit(self.config().segment_bytes)
    }

    pub(crate) fn offsets(&self) -> Result<Offsets> {
        let View { version, end } = self.view()?;
        let (synced, written) = (self.ends.synced(), self.ends.written());
        let (start, last_stable) = (version.watermarks.log_start, version.last_stable(end));
        Ok(Offsets { start, end, last_stable, synced, written })
    }

    pub(crate) fn current(&self) -> Arc<Version> {
        self.versions.current()
    }

    /// What is committed.
    #[inline]
    pub(crate) fn view(&self) -> Result<View> {
        self.versions.view(|| self.ends.committed())
    }

    /// What can never be lost or truncated: all that is both synced and committed.
    pub(crate) fn stable_view(&self) -> Result<View> {
        self.versions.view(|| self.ends.stable())
    }

    pub(crate) fn written_view(&self) -> Result<View> {
        self.versions.view(|| self.ends.written())
    }

    /// Runs `read` on a view, and again on a new one if a file was removed from under it.
    #[inline]
    pub(crate) fn with_view<T>(
        &self,
        take: impl Fn(&Self) -> Result<View>,
        read: impl FnMut(&View) -> Result<T>,
    ) -> Result<T> {
        let discards = self.ends.discards();
        let take = || self.unless_discarded(discards, take(self));
        retry_after_removals(take, |view| view.version.removals, read)
    }

    /// Passes on what a read has taken, unless the log was discarded since it had `discards`.
    #[inline(always)]
    pub(crate) fn unless_discarded<T>(&self, discards: u64, taken: Result<T>) -> Result<T> {
        if self.ends.discards() == discards { taken } else { Err(discard::discarded_error(self)) }
    }

    /// Takes the manifest lock, which every commit needs.
    pub(crate) fn lock_manifest(&self) -> ManifestGuard<'_> {
        ManifestGuard::lock(self)
    }

    /// Commits what `change` makes of the log, and then removes the files that it gave up.
    pub(crate) fn commit(
        &self,
        change: impl FnOnce(&mut VersionEdit<'_>) -> Result<()>,
    ) -> Result<()> {
        self.lock_manifest().commit(change)?;
        self.purge_obsolete(Purge::Foreground)
    }

    /// Lists new and newly sealed segments in the manifest, unless someone else is committing.
    /// Recovery finds them anyway, so nothing waits for this and no failure matters.
    pub(crate) fn list_segments(&self) {
        if self.has_unlisted_segments()
            && let Some(mut manifest) = ManifestGuard::try_lock(self)
            && let Err(error) = manifest.commit(|_| Ok(()))
        {
            tracing::debug!(%error, "new segments are not listed yet");
        }
    }

    pub(crate) fn has_unlisted_segments(&self) -> bool {
        self.manifest.unlisted.load(Ordering::Acquire)
    }

    /// Drops everything below `offset`, which is committed.
    pub(crate) fn trim(&self, offset: u64) -> Result<()> {
        self.trim_before_gap(offset..offset)
    }

    /// [`Self::trim`] at the start of offsets that hold no message. The segments that end among
    /// those go too.
    pub(crate) fn trim_before_gap(&self, Range { start: offset, end }: Range<u64>) -> Result<()> {
        if end > self.ends.synced() {
            self.sync()?;
        }
        let version = self.stable_view()?.version;
        let passed = |segment: &Arc<Segment>| segment.summary().end <= end;
        for segment in version.unsealed().iter().filter(|segment| passed(segment)) {
            self.seal_segment(segment)?;
        }
        if offset <= version.watermarks.log_start && !version.segments.first().is_some_and(passed) {
            return Ok(());
        }
        self.commit(|edit| {
            edit.state.watermarks.log_start = edit.state.watermarks.log_start.max(offset);
            edit.sealed.to_mut().retain(|segment| !passed(segment));
            Ok(())
        })?;
        tracing::info!(queue = self.dir.owner, start = offset, "trimmed a queue");
        Ok(())
    }

    /// Starts a new segment that is to replace others from offset `base` on.
    pub(crate) fn start_rewrite(
        &self,
        sequence: u64,
        base: u64,
        origin: SegmentOrigin,
    ) -> Result<SegmentBuilder> {
        let id = SegmentId { sequence, rewrite: self.manifest.next_rewrite() };
        let header = self.new_header(id, base, origin);
        SegmentBuilder::new(&self.dir, header, self.config().compression)
    }

    fn new_header(&self, id: SegmentId, base: u64, origin: SegmentOrigin) -> SegmentHeader {
        let (salt, generation) = (self.dir.disk().random(), self.manifest.generation());
        SegmentHeader { queue_id: self.queue_id, id, salt, base, generation, origin }
    }

    pub(crate) fn purge_obsolete(&self, purge: Purge) -> Result<()> {
        self.obsolete.purge(&self.versions, purge)
    }

    /// Stops all writing until a reopen, since the page cache may now show what the disk lacks.
    /// Returns the error that writers get from now on.
    #[cold]
    pub(crate) fn fail(&self, cause: &Error) -> Error {
        let mut appender = self.lock_appender();
        let failure = self.health.fail(|| {
            tracing::error!(queue = self.dir.owner, %cause, "a queue has failed");
            let cause = cause.clone().with_outcome(Outcome::NotWritten);
            let text = format_args!("it takes no writes until it is reopened: {cause}");
            self.dir.error(ErrorKind::QueueFailed, text)
        });
        appender.stop();
        drop(appender);
        self.ends.notify();
        failure
    }

    /// Fails the log if a panic drops the result, since that could leave the disk ahead of memory.
    fn fail_on_panic(&self, text: &'static str) -> impl Drop {
        scopeguard::guard_on_unwind(self, move |log| {
            _ = log.fail(&Error::new(ErrorKind::Panicked, text))
        })
    }

    /// What is wrong with the log or with its background work, if anything.
    pub(crate) fn error(&self) -> Option<Error> {
        self.health.error().or_else(|| self.jobs.first_failure())
    }

    /// The first damage that a read has met in a segment that the log still has.
    pub(crate) fn damage(&self) -> Option<Error> {
        self.current().segments.iter().find_map(|segment| segment.damage().cloned())
    }

    /// Runs background work as [`QueueJobs::attempt`] does, unless the log has failed.
    pub(crate) fn attempt<T>(
        &self,
        task: Task,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        if self.health.has_failed() { Ok(None) } else { self.jobs.attempt(task, work) }
    }

    #[inline]
    pub(crate) fn transactions(&self) -> LogTransactions<'_> {
        LogTransactions(self)
    }
}

/// Runs `read` on what `take` gives, and again if it failed and `removals` has changed meanwhile.
/// Readers pin no files, so such a failure only means that they were overtaken.
#[inline(always)]
pub(crate) fn retry_after_removals<V, T>(
    take: impl Fn() -> Result<V>,
    removals: impl Fn(&V) -> u64,
    mut read: impl FnMut(&V) -> Result<T>,
) -> Result<T> {
    let mut view = take()?;
    loop {
        let error = match read(&view) {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        let earlier = std::mem::replace(&mut view, take()?);
        // A read that writes may have caused the removals itself, while it tried to make room.
        if removals(&view) == removals(&earlier) || error.kind() == ErrorKind::DiskFull {
            return Err(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_read_that_removals_overtake_is_tried_again_unless_it_has_found_the_disk_full() {
        for (kind, tries) in [(ErrorKind::Io, 3), (ErrorKind::DiskFull, 1)] {
            let removals = Cell::new(0);
            let read = |_: &u64| match removals.replace(removals.get() + 1) {
                0 | 1 => Err(Error::new(kind, "it has failed")),
                _ => Ok(()),
            };
            let done = retry_after_removals(|| Ok(removals.get()), |view| *view, read);
            assert_eq!((removals.get(), done.is_ok()), (tries, tries == 3));
        }
    }
}
