//! The append lock, and all that it guards.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::SpaceNeeded;
use super::active_segment::WriteMethod;
use super::backpressure::{self, UnsyncedShare};
use super::dirty_flag::{self, DirtyState};
use super::group_commit::{SyncBatch, truncate_unused};
use super::segment_writer::SegmentWriter;
use crate::config::{Durability, TopicConfig};
use crate::disk::Address;
use crate::error::{ErrorKind, Outcome, Result};
use crate::format::OFFSET_LIMIT;
use crate::format::append_history::AppendHistory;
use crate::format::batch_builder::EncodedBatches;
use crate::format::manifest::ReplicaMeta;
use crate::format::sync_hint::{self, ACKNOWLEDGED_POS, JOURNALED_LEN, JOURNALED_POS, Journaled};
use crate::format::transaction::TransactionTag;
use crate::log::{Log, producers, wait};
use crate::segment::Segment;
use crate::sync::{Mutex, MutexGuard, rank};

/// What a queue is to its replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is not replicated. A message is committed once it is acknowledged.
    #[default]
    #[doc(alias = "Standalone")]
    Alone,
    /// It is replicated, and was given no role since it was opened or made. It takes no messages.
    Passive,
    /// It takes appends, and gives shipments.
    Leader,
    /// It takes shipments, and writes nothing of its own.
    Follower,
}

/// The state of a log under which an append was made. If it changes, the append may be lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FencingToken {
    pub role: Role,
    pub leader_epoch: u32,
    pub truncation_epoch: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WriteState {
    #[default]
    Open,
    /// The queue was split, merged or dropped, or is about to be.
    Blocked,
    Closed,
}

/// Is shown each append under the append lock, before any reader can see it.
pub(crate) trait AppendObserver: Send + Sync {
    /// The batches were written at byte `file_pos` of a segment. Returns where it will store next.
    fn observe(&self, batches: &EncodedBatches, file_pos: u64) -> Address;
}

#[derive(Default)]
pub(crate) struct AppendLock(Mutex<AppendState, rank::Append>);

#[derive(Default)]
struct AppendState {
    write_state: WriteState,
    dirty: DirtyState,
    role: Role,
    /// The leader epoch that new batches carry.
    leader_epoch: u32,
    segments: SegmentWriter,
    /// The greatest append time so far.
    last_time: u64,
    /// As of all that is written.
    history: AppendHistory,
    unsynced: UnsyncedShare,
    /// The bytes that were written since the last sync of either kind began.
    bytes_since_sync: u64,
    /// How many syncs of the journal were recorded in the sync hint.
    journal_syncs: u64,
    /// Whether the journal has bytes of a file whose write errors the system may forget.
    must_verify: bool,
    /// Whether only the transactions that are open here may write more, because it is to be split.
    is_draining: bool,
    /// Whether the coordinator has decided all commits whose parts the last load may have lost.
    takes_commit_parts: bool,
    observer: Option<Arc<dyn AppendObserver>>,
}

/// A log with its append lock held.
pub(crate) struct AppendGuard<'a> {
    pub log: &'a Log,
    state: MutexGuard<'a, AppendState>,
}

impl<'a> AppendGuard<'a> {
    #[inline(always)]
    pub(super) fn lock(log: &'a Log) -> Self {
        Self { log, state: log.appender.0.lock() }
    }

    /// Takes the lock once the log is ready for an append. `None` if appends are blocked.
    #[inline(always)]
    pub(crate) fn lock_for_writing(log: &'a Log, config: &TopicConfig) -> Result<Option<Self>> {
        backpressure::wait_for_background(log)?;
        Self::lock_when_ready(log, config)
    }

    /// Takes the lock if the log is ready just now for an append that will be synced.
    pub(super) fn lock_if_ready(log: &'a Log) -> Option<Self> {
        let appender = Self::lock(log);
        let AppendState { dirty, segments, .. } = &*appender.state;
        let is_ready = appender.is_open() && *dirty >= DirtyState::Clean && segments.torn.is_none();
        is_ready.then_some(appender)
    }

    /// [`Self::lock_for_writing`] for a writer who is not held back by the store's limits.
    #[inline(always)]
    pub(super) fn lock_when_ready(log: &'a Log, config: &TopicConfig) -> Result<Option<Self>> {
        let mut needed = DirtyState::needed_for(config.durability);
        loop {
            let appender = Self::lock(log);
            let AppendState { write_state, dirty, segments, .. } = &*appender.state;
            match write_state {
                WriteState::Open if *dirty >= needed && segments.torn.is_none() => {
                    return Ok(Some(appender));
                }
                WriteState::Open => drop(appender),
                WriteState::Blocked => return Ok(None),
                WriteState::Closed => return appender.check_not_closed().map(|()| None),
            }
            let marked = dirty_flag::mark_dirty(log, needed);
            needed = marked.map_err(|error| error.with_outcome(Outcome::NotWritten))?;
        }
    }

    /// Writes batches that have their offsets to one segment, and moves the ends.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        batches: &mut EncodedBatches,
        space: SpaceNeeded,
        config: &TopicConfig,
    ) -> Result<()> {
        let (log, state) = (self.log, &mut *self.state);
        let Some(last) = batches.headers.last() else { return Ok(()) };
        let (end, time, last_time) = (last.end(), last.time, last.last_time());
        if end >= OFFSET_LIMIT {
            return Err(log.dir.error(ErrorKind::TooLarge, "its offsets are used up"));
        }
        let is_dirty = state.dirty == DirtyState::Dirty;
        let is_relaxed = is_dirty && config.durability != Durability::Sync;
        let active = state.segments.prepare(log, space, time, config)?;
        let method = if is_relaxed || space.bytes < log.env().tuning.journal_max_sync_bytes {
            active.prefer_mapping(config.segment_bytes, &log.sync_hint);
            WriteMethod::Mapped
        } else {
            WriteMethod::Call
        };
        if let Err(error) = active.write(batches, method) {
            state.segments.roll_torn();
            return Err(error.context(&log.dir.owner));
        }
        if let Some(observer) = &state.observer {
            log.addresses.observer_end.set(observer.observe(batches, active.len - space.bytes));
            log.addresses.observer.set(Address::of(&**observer));
        }
        active.record_addresses(&log.addresses);
        let hinted = match is_dirty.then(|| sync_hint::encode_acknowledged(end)) {
            Some(bytes) => active.write_hint(ACKNOWLEDGED_POS, &bytes, &log.sync_hint),
            None => Ok(()),
        };
        state.bytes_since_sync += space.bytes;
        for (header, body) in batches.iter() {
            state.history.apply(header, header.host_value(body));
            state.history.evict_producers(config.producer_id_max);
            if let Some(tag) = header.transaction {
                apply_tag(log, &mut state.history, tag, header.base..header.end());
            }
        }
        log.env().throttle.record_append(time, config.durability);
        state.last_time = state.last_time.max(last_time);
        log.ends.set_written(end);
        if is_relaxed {
            state.unsynced.add(log, space.bytes);
            // Unless the sync hint has this end, a recovery could not tell that it was lost.
            hinted.map_err(|error| error.with_outcome(Outcome::Unknown).context(&log.dir.owner))?;
            log.ends.set_acknowledged(end);
        }
        Ok(())
    }

    /// Makes sure of room for an append at `time`.
    pub(super) fn allocate(
        &mut self,
        space: SpaceNeeded,
        time: u64,
        config: &TopicConfig,
    ) -> Result<()> {
        self.state.segments.prepare(self.log, space, time, config).map(drop)
    }

    /// Gives up the lock. Under relaxed durability, all below `end` is acknowledged when this
    /// returns: by a sync, if the manifest could not be marked dirty.
    #[inline(always)]
    pub(crate) fn unlock_and_acknowledge(self, end: u64, config: &TopicConfig) -> Result<()> {
        let (log, token, acknowledged) =
            (self.log, self.fencing_token(), self.log.ends.acknowledged());
        drop(self);
        if config.durability != Durability::Sync && acknowledged < end {
            return wait::wait_for_sync(log, end, token);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn fencing_token(&self) -> FencingToken {
        let AppendState { role, leader_epoch, .. } = *self.state;
        FencingToken { role, leader_epoch, truncation_epoch: self.log.ends.truncation_epoch() }
    }

    pub(crate) fn set_role(&mut self, role: Role, leader_epoch: u32) {
        (self.state.role, self.state.leader_epoch) = (role, leader_epoch);
    }

    /// Checks that the queue takes appends of its own, and is in `epoch` if that is given.
    #[inline]
    pub(crate) fn check_leads(&self, epoch: Option<u32>) -> Result<()> {
        let (dir, current) = (&self.log.dir, self.state.leader_epoch);
        if matches!(self.state.role, Role::Passive | Role::Follower) {
            return Err(dir.error(ErrorKind::Fenced, "it is replicated, and does not lead"));
        }
        epoch.filter(|epoch| *epoch != current).map_or(Ok(()), |epoch| {
            let text = format_args!("an append under epoch {epoch} is refused in epoch {current}");
            Err(dir.error(ErrorKind::Fenced, text))
        })
    }

    #[inline]
    pub(crate) fn history(&self) -> &AppendHistory {
        &self.state.history
    }

    #[inline]
    pub(super) fn last_time(&self) -> u64 {
        self.state.last_time
    }

    pub(in crate::log) fn replace_history(&mut self, history: AppendHistory, last_time: u64) {
        (self.state.history, self.state.last_time) = (history, self.state.last_time.max(last_time));
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.write_state == WriteState::Open
    }

    pub(crate) fn check_not_closed(&self) -> Result<()> {
        if self.state.write_state == WriteState::Closed {
            self.log.health.check()?;
            return Err(self.log.dir.error(ErrorKind::Closed, "the store is closed"));
        }
        Ok(())
    }

    /// Changes the state unless the log is closed, and says whether it did.
    pub(in crate::log) fn set_write_state(&mut self, next: WriteState) -> bool {
        let was_open = self.state.write_state != WriteState::Closed;
        self.state.write_state = if was_open { next } else { WriteState::Closed };
        self.state.is_draining = false;
        was_open
    }

    /// Turns appends away, because the queue is about to be split, merged or dropped.
    pub(crate) fn block(&mut self) {
        self.set_write_state(WriteState::Blocked);
    }

    /// Turns away the transactions that are not open here yet, until the state next changes.
    pub(crate) fn drain_transactions(&mut self) {
        self.state.is_draining = true;
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.state.is_draining
    }

    pub(crate) fn takes_commit_parts(&self) -> bool {
        self.state.takes_commit_parts
    }

    pub(crate) fn allow_commit_parts(&mut self) {
        self.state.takes_commit_parts = true;
    }

    pub(super) fn dirty(&mut self) -> &mut DirtyState {
        &mut self.state.dirty
    }

    pub(in crate::log) fn roll(&mut self) {
        self.state.segments.roll();
    }

    pub(super) fn roll_if_active(&mut self, segment: &Arc<Segment>) {
        if self.state.segments.active().is_some_and(|active| Arc::ptr_eq(active, segment)) {
            self.roll();
        }
    }

    /// Whether a segment was rolled that no sync has sealed yet.
    pub(super) fn has_rolled(&self) -> bool {
        let active = usize::from(self.state.segments.active().is_some());
        !self.log.recovery.is_unfinished() && self.log.current().unsealed().len() > active
    }

    pub(super) fn has_torn(&self) -> bool {
        self.state.segments.torn.is_some()
    }

    /// It sees every append until it is replaced, or the log is loaded again.
    pub(crate) fn set_observer(&mut self, observer: Arc<dyn AppendObserver>) {
        self.state.observer = Some(observer);
    }

    /// Gives back the space that is preallocated for appends to come.
    pub(crate) fn release_preallocated(&mut self) -> Result<()> {
        let active = self.state.segments.active.as_mut().filter(|_| !self.log.health.has_failed());
        active.map_or(Ok(()), |active| active.release_preallocated())
    }

    /// Whether its next sync can go through the journal. A full segment is sealed at once.
    #[inline]
    pub(super) fn fits_journal(&self) -> bool {
        let AppendState { dirty, segments, bytes_since_sync, .. } = &*self.state;
        *bytes_since_sync < self.log.env().tuning.journal_max_sync_bytes
            && *dirty != DirtyState::Unprepared
            && self.is_open()
            && !segments.has_full
            && segments.torn.is_none()
    }

    /// The active segment, if all before it is durable.
    #[inline]
    pub(super) fn only_unsynced(&self) -> Option<&Arc<Segment>> {
        let is_only = |active: &&Arc<Segment>| active.base <= self.log.ends.synced();
        self.state.segments.active().filter(is_only)
    }

    /// Fills `buffer` from what was written to an unsealed segment.
    #[inline]
    pub(super) fn read_back(
        &self,
        segment: &Arc<Segment>,
        at: u64,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let active = self.state.segments.active.as_ref();
        match active
            .is_some_and(|it| Arc::ptr_eq(&it.segment, segment) && it.read_mapped(at, buffer))
        {
            true => Ok(()),
            false => segment.file.file()?.read_at(at, buffer),
        }
    }

    /// Notes that a frame has all that is written. Returns its part of the store's unsynced bytes.
    pub(super) fn begin_journal_sync(&mut self) -> u64 {
        let state = &mut *self.state;
        state.must_verify |= state.segments.active.as_ref().is_some_and(|it| !it.is_pinned());
        state.bytes_since_sync = 0;
        state.unsynced.take()
    }

    /// Puts what a sync of the journal has covered into the sync hint.
    #[inline]
    pub(super) fn record_journaled(&mut self, journaled: Journaled) {
        let (state, hint) = (&mut *self.state, &self.log.sync_hint);
        let at = JOURNALED_POS + state.journal_syncs % 2 * JOURNALED_LEN as u64;
        let bytes = journaled.encode(self.log.queue_id);
        let written = match &mut state.segments.active {
            Some(active) => active.write_hint(at, &bytes, hint),
            None => hint.write_at(at, &bytes),
        };
        state.journal_syncs += u64::from(written.is_ok());
    }

    /// Takes all that is written so far for one sync in place.
    pub(super) fn begin_sync(mut self) -> Result<SyncBatch> {
        let (log, state) = (self.log, &mut *self.state);
        log.health.check()?;
        let version = log.current();
        let segments: Vec<_> =
            version.unsealed().iter().map(|it| (it.clone(), it.summary())).collect();
        let batch = SyncBatch {
            end: log.ends.written(),
            unsynced_bytes: state.unsynced.take(),
            rolled: segments.len().saturating_sub(state.segments.active().is_some().into()),
            torn: state.segments.torn.as_ref().map(|torn| torn.id),
            must_verify: std::mem::take(&mut state.must_verify),
            segments,
        };
        (state.bytes_since_sync, state.segments.has_full) = (0, false);
        // Unmapping is slow, so it happens outside the lock.
        let mapped = std::mem::take(&mut state.segments.rolled);
        drop(self);
        drop(mapped);
        Ok(batch)
    }

    /// Follows a commit that has forgotten the producers that were idle before `idle_before`, and
    /// has listed the segments below `open_sequence` as sealed. No aborted message is left at the
    /// `purged` offsets, or below `log_start`.
    pub(in crate::log) fn after_commit(
        mut self,
        idle_before: u64,
        open_sequence: u64,
        (purged, log_start): (Range<u64>, u64),
    ) {
        self.state.history.transactions.hidden.purge(purged, log_start);
        producers::prune(self.log, &mut self.state.history, idle_before);
        let listed = self.state.segments.torn.take_if(|torn| torn.id.sequence < open_sequence);
        drop(self);
        listed.iter().for_each(|segment| truncate_unused(segment));
    }

    /// Starts afresh after a load. Appends go on in `active`, if there is one.
    pub(in crate::log) fn restore(
        &mut self,
        replica: Option<ReplicaMeta>,
        active: Option<&Arc<Segment>>,
        history: AppendHistory,
        last_time: u64,
    ) {
        *self.state = AppendState {
            write_state: self.state.write_state,
            is_draining: self.state.is_draining,
            role: replica.map_or(Role::Alone, |_| Role::Passive),
            leader_epoch: replica.map_or(0, |replica| replica.leader_epoch),
            segments: SegmentWriter::resume(active.cloned()),
            last_time,
            history,
            ..AppendState::default()
        };
    }

    /// Unmaps the active segment and returns it, with whether this process was ready to append.
    pub(in crate::log) fn unmap_active(&mut self) -> (bool, Option<Arc<Segment>>) {
        (self.state.dirty != DirtyState::Unprepared, self.state.segments.unmap_active())
    }

    /// Sends every later append down the slow path, where it finds that the log has failed.
    pub(in crate::log) fn stop(&mut self) {
        self.state.dirty = DirtyState::Unprepared;
        self.log.env().unsynced.release(self.state.unsynced.take());
    }

    pub(in crate::log) fn close(mut self) {
        self.stop();
        self.state.write_state = WriteState::Closed;
        let files = (std::mem::take(&mut self.state.segments), self.state.observer.take());
        drop(self);
        drop(files);
    }
}

/// Hides a part, or shows what a marker decides, before any end passes it.
#[cold]
fn apply_tag(log: &Log, history: &mut AppendHistory, tag: TransactionTag, offsets: Range<u64>) {
    log.ends.set_has_transactions();
    match tag.marker() {
        None => log.versions.publish(|it| it.change_hidden(|hidden| hidden.apply(tag, offsets))),
        Some(marker) => {
            log.transactions().decide(tag.id, marker.outcome, marker.first);
            history.transactions.settle_below(log.ends.stable());
        }
    }
}
