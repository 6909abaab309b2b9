//! The one commit point: every change to a log's files is one commit of its manifest.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::manifest_file::{ManifestFile, difference};
use super::obsolete_files::ErasureProgress;
use super::{Log, Version, producers};
use crate::error::{Outcome, Result};
use crate::format::append_history::AppendHistory;
use crate::format::manifest::ManifestState;
use crate::format::transaction_state::TransactionStates;
use crate::segment::{LogSlice, Segment};
use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard, Ordering, rank};

#[derive(Default)]
pub(super) struct ManifestWriter {
    file: Mutex<ManifestFile, rank::Manifest>,
    /// The generation on disk. It rises just before the version that has it is published.
    generation: AtomicU64,
    /// The last number that was given to a rewritten segment.
    last_rewrite: AtomicU64,
    /// Whether a segment was made or sealed since the last commit.
    pub unlisted: AtomicBool,
}

impl ManifestWriter {
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(super) fn next_rewrite(&self) -> u64 {
        self.last_rewrite.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Takes over the numbers that a load has found.
    pub(super) fn restore(&self, generation: u64, last_rewrite: u64) {
        self.generation.store(generation, Ordering::Release);
        self.last_rewrite.fetch_max(last_rewrite, Ordering::AcqRel);
    }
}

/// A log as it is about to be committed.
pub(crate) struct VersionEdit<'a> {
    pub state: ManifestState,
    /// Most commits change no segment, and so copy no list.
    pub sealed: Cow<'a, [Arc<Segment>]>,
    /// Only someone who keeps appends and syncs out may change these.
    pub(super) unsealed: &'a [Arc<Segment>],
    /// One of `sealed` that is only a prefix of the segment that it was.
    pub shortened: Option<Arc<Segment>>,
    /// Offsets at which it leaves no aborted message.
    pub purged: Range<u64>,
    /// The transactions of a log that gets another end.
    transactions: Option<Box<TransactionStates>>,
    /// Whether the log is to end at `state.sealed_end`, with the high watermark of `state`.
    moves_ends: bool,
}

impl<'a> VersionEdit<'a> {
    fn new(log: &Log, version: &'a Version) -> Self {
        // A sync may be sealing segments just now, but it does so in order.
        let count = version.segments.len() - version.unsealed().len();
        let (sealed, unsealed) = version.segments.split_at(count);
        let mut state = ManifestState::clone(&version.manifest);
        (state.generation, state.time) = (state.generation + 1, log.env().time.current());
        (state.open_sequence, state.sealed_end) = match unsealed.first() {
            Some(first) => (first.id.sequence, first.base),
            None => (version.next_sequence, version.end()),
        };
        state.replica.iter_mut().for_each(|replica| replica.high_watermark = log.ends.committed());
        Self {
            state,
            sealed: sealed.into(),
            unsealed,
            shortened: None,
            purged: 0..0,
            transactions: None,
            moves_ends: false,
        }
    }

    /// Makes `end` the log's end, and `high_watermark` the least that is committed.
    pub(crate) fn end_at(&mut self, end: u64, high_watermark: u64) {
        (self.state.sealed_end, self.moves_ends) = (end, true);
        if let Some(replica) = &mut self.state.replica {
            replica.high_watermark = replica.high_watermark.max(high_watermark);
        }
    }
}

/// A log with its manifest lock held.
pub(crate) struct ManifestGuard<'a> {
    pub(super) log: &'a Log,
    pub(super) file: MutexGuard<'a, ManifestFile>,
}

impl<'a> ManifestGuard<'a> {
    pub(super) fn lock(log: &'a Log) -> Self {
        Self { log, file: log.manifest.file.lock() }
    }

    pub(super) fn try_lock(log: &'a Log) -> Option<Self> {
        Some(Self { log, file: log.manifest.file.try_lock()? })
    }

    pub(crate) fn state(&self) -> Arc<ManifestState> {
        self.log.current().manifest.clone()
    }

    /// Commits what `change` makes of the log, and publishes it. The caller then purges the files
    /// that it gave up. After an error whose outcome is unknown, the log has failed.
    pub(crate) fn commit(
        &mut self,
        change: impl FnOnce(&mut VersionEdit<'_>) -> Result<()>,
    ) -> Result<()> {
        let log = self.log;
        log.env().check_writable()?;
        log.health.check()?;
        let was_unlisted = log.manifest.unlisted.swap(false, Ordering::AcqRel);
        self.try_commit(change).inspect_err(|error| match error.outcome() {
            Outcome::Unknown => _ = log.fail(error),
            _ => _ = log.manifest.unlisted.fetch_or(was_unlisted, Ordering::AcqRel),
        })
    }

    /// Commits a change that gives a follower's log another end, while nobody appends to it. All of
    /// the log is sealed first, so `change` sees only sealed segments.
    pub(crate) fn commit_new_end(
        log: &Log,
        check: impl FnOnce() -> Result<()>,
        change: impl FnOnce(&mut VersionEdit<'_>) -> Result<()>,
    ) -> Result<()> {
        log.lock_appender().roll();
        log.sync()?;
        let mut manifest = log.lock_manifest();
        // A sync that someone asks for now must not put the old end back.
        let _leader = log.group_commit.lead();
        check()?;
        let (mut history, mut last_time) = (AppendHistory::default(), 0);
        manifest.commit(|edit| {
            change(edit)?;
            // A rewrite that began before this commit must not commit after it.
            edit.state.rewrites = log.manifest.next_rewrite();
            last_time = edit.sealed.last().map_or(0, |last| last.summary().last_time);
            history = edit.state.history.clone();
            replay_history(log, &mut history, &edit.sealed, edit.state.sealed_end)?;
            history.transactions.hidden.aborted.remove(0..edit.state.watermarks.log_start);
            edit.transactions = Some(history.transactions.clone());
            Ok(())
        })?;
        log.lock_appender().replace_history(history, last_time);
        log.ends.notify();
        Ok(())
    }

    fn try_commit(
        &mut self,
        change: impl FnOnce(&mut VersionEdit<'_>) -> Result<()>,
    ) -> Result<()> {
        let (log, stable) = (self.log, self.log.stable_view()?);
        let before = &*stable.version;
        let mut edit = VersionEdit::new(log, before);
        let replayed = replay_history(log, &mut edit.state.history, &before.segments, stable.end);
        change(&mut edit)?;

        let sealed = edit.sealed.len();
        let segments = match std::mem::take(&mut edit.sealed) {
            Cow::Borrowed(_) if sealed + edit.unsealed.len() == before.segments.len() => {
                before.segments.clone()
            }
            sealed => {
                sealed.into_owned().into_iter().chain(edit.unsealed.iter().cloned()).collect()
            }
        };
        let [old, new] = difference(&before.segments, &segments);
        let (old, kept) = (&before.segments[old], segments[new].iter().map(|it| it.id));
        let kept: HashSet<_> = kept.collect();
        let gone: Vec<_> = old.iter().filter(|it| !kept.contains(&it.id)).cloned().collect();
        let is_shortened = |old: &&Arc<Segment>| edit.shortened.iter().any(|it| it.id == old.id);
        let mut losing = gone.iter().chain(old.iter().filter(is_shortened)).peekable();
        let loses_bytes = losing.peek().is_some();
        // Damage that hides batches from the history stops only a commit that would destroy them.
        // One that moves the ends replays for itself all that it keeps.
        let is_unread = |segment: &Arc<Segment>| {
            segment.summary().kinds.has_append_history
                && segment.summary().end > edit.state.history.end
        };
        if losing.any(is_unread) && !edit.moves_ends {
            replayed?;
        }
        let idle_before = producers::idle_before(log);
        producers::prune(log, &mut edit.state.history, idle_before);
        let purged = edit.purged.clone();
        let states = &mut edit.state.history.transactions;
        states.hidden.purge(purged.clone(), edit.state.watermarks.log_start);
        states.settle_below(u64::MAX);
        let waiting = || stable.uncompacted_since().unwrap_or_else(|_| stable.oldest_time());
        let erasure = ErasureProgress {
            fully_compacted_to: before.watermarks.fully_compacted_to,
            since: loses_bytes.then(waiting).flatten().unwrap_or(edit.state.time),
        };

        if edit.state.rewrites != before.manifest.rewrites {
            // A manifest must never reach the disk before the names of the files that it lists.
            log.dir.sync().map_err(|error| log.fail(&error))?;
        }
        let _guard = log.fail_on_panic("a commit panicked");
        let open = segments.get(sealed).and_then(|first| Some(first.meta(first.synced()?)));
        let lists = (&before.segments[..], &segments[..sealed]);
        let written = self.file.write(&log.dir, &edit.state, lists, open);
        written.map_err(|error| error.context(&log.dir.owner))?;

        let ManifestState { generation, sealed_end, open_sequence, .. } = edit.state;
        log.manifest.generation.store(generation, Ordering::Release);
        if edit.moves_ends {
            log.sync_hint.move_end(sealed_end);
        }
        log.sync_hint.update(|hint| hint.generation = generation);
        let (shortened, start) = (edit.shortened.clone(), edit.state.watermarks.log_start);
        log.obsolete.add_segments(gone, shortened, erasure, || {
            log.versions.publish(|version| {
                if version.error.is_none() {
                    version.segments = match &version.segments[before.segments.len()..] {
                        [] => segments,
                        appended => segments.iter().chain(appended).cloned().collect(),
                    };
                    self.apply(edit, loses_bytes, version);
                }
            });
        });
        if before.watermarks.log_start != start {
            log.context.trimmed.notify(usize::MAX);
        }
        log.lock_appender().after_commit(idle_before, open_sequence, (purged, start));
        log.jobs.notify();
        Ok(())
    }

    /// Puts all of a committed edit but its segments into `version`.
    fn apply(&self, edit: VersionEdit<'_>, loses_bytes: bool, version: &mut Version) {
        let (log, state) = (self.log, &edit.state);
        version.next_sequence = version.next_sequence.max(state.open_sequence);
        if loses_bytes
            || version.manifest.rewrites != state.rewrites
            || version.watermarks.log_start != state.watermarks.log_start
        {
            version.removals += 1;
            log.context.changes.fetch_add(1, Ordering::SeqCst);
        }
        version.end_moves += u64::from(edit.moves_ends);
        match &edit.transactions {
            Some(states) => log.transactions().restore_hidden(version, states),
            None => version.purge(edit.purged, state.watermarks.log_start),
        }
        if let Some(replica) = state.replica.filter(|_| edit.moves_ends) {
            log.ends.reset(state.sealed_end, state.sealed_end, state.sealed_end);
            log.ends.set_high_watermark(replica.high_watermark);
        }
        log.ends.set_vacant(state.is_vacant());
        (version.watermarks, version.manifest) = (state.watermarks, Arc::new(edit.state));
    }
}

/// Brings `history` up to `end` from the headers of the batches in `segments`.
pub(crate) fn replay_history(
    log: &Log,
    history: &mut AppendHistory,
    segments: &[Arc<Segment>],
    end: u64,
) -> Result<()> {
    replay_commits(log, history, LogSlice::of(segments, 0..end), u64::MAX).map(drop)
}

/// [`replay_history`] that stops before the marker of any commit with a number above `last_commit`.
/// Returns the offset at which it has stopped.
pub(super) fn replay_commits(
    log: &Log,
    history: &mut AppendHistory,
    slice: LogSlice<'_>,
    last_commit: u64,
) -> Result<u64> {
    let max_producers = log.config().producer_id_max;
    history.evict_producers(max_producers);
    let rest = slice.starting_at(history.end);
    for segment in rest.segments().iter().filter(|it| it.summary().kinds.has_append_history) {
        let slice = LogSlice { all_segments: std::slice::from_ref(segment), ..rest };
        let stopped = slice.for_each_batch(|cursor, pos| {
            let header = &pos.header;
            if header.marker().is_some_and(|marker| marker.commit_number > last_commit) {
                return Ok(ControlFlow::Break(header.base));
            }
            if header.end() <= rest.end {
                let raw = header.host_value_len.map(|_| cursor.read_raw(&pos)).transpose()?;
                let body = raw.map(|raw| &raw[header.header_len.into()..]);
                history.apply(header, body.and_then(|body| header.host_value(body)));
                history.evict_producers(max_producers);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if let Some(end) = stopped {
            return Ok(end);
        }
    }
    history.end = history.end.max(rest.end);
    Ok(rest.end)
}
