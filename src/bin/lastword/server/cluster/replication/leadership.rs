//! One epoch of leading a queue: admitting appends, and committing what a majority has synced.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lastword::{AppendOptions, ErrorKind, Outcome, Queue, Replica};
use lastword::{TransactionId, TransactionOutcome};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::super::metadata::{QueueState, Standing};
use super::super::{Error, MemberId, QueueEpoch, Result};
use super::LocalReplica;
use super::key_locks::KeyLocks;
use super::leader_state::{LeaderState, Phase};
use super::outbox::{Outbox, Urgency};
use super::replica::Health;
use super::shipper::Route;

/// How long an append waits for a majority.
pub const COMMIT_TIME: Duration = Duration::from_secs(5);
/// No producer has this id, so its marker ends nothing.
const EPOCH_MARKER_SOURCE: u64 = u64::MAX;

pub struct Leadership {
    pub at: QueueEpoch,
    pub queue: Queue,
    pub locks: KeyLocks,
    is_ended: watch::Sender<bool>,
    pub(super) health: Arc<Health>,
    /// It is held through each append, so that none slips in behind a change of the phase.
    appending: Mutex<()>,
    state: Mutex<LeaderState>,
}

/// The waiters whose appends are committed. They are told when it is dropped, which costs the least
/// on the thread that runs them.
#[derive(Default)]
pub(super) struct Acknowledgements(Vec<oneshot::Sender<()>>);

impl Drop for Acknowledgements {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|waiter| _ = waiter.send(()));
    }
}

/// Keeps all tombstones and markers, which a follower that is copying the queue must not miss.
pub(super) fn hold_deletes(replica: &Replica, holds: bool) -> lastword::Result<()> {
    let bound = holds.then_some(0);
    replica.set_tombstone_bound(bound).and_then(|()| replica.set_marker_bound(bound))
}

impl Leadership {
    /// For a replica that has just been made the leader. It must be [configured](Self::configure).
    pub(super) fn begin(
        replica: &LocalReplica,
        me: MemberId,
        config: &QueueState,
    ) -> Result<Arc<Self>> {
        let (queue, at) = (replica.queue.clone(), config.current());
        if let Some(sealed) = config.sealed {
            queue.replica().set_high_watermark(at.epoch, sealed.end)?;
        }
        queue.flush()?;
        let before = queue.offsets()?;
        // A later leader could replace an earlier epoch's messages though a majority has them, but
        // not once that majority also has something of this epoch.
        if before.end < before.written && config.sealed.is_none() {
            let id = TransactionId { source: EPOCH_MARKER_SOURCE, number: at.epoch.into() };
            _ = queue.replica().end_transaction(at.epoch, id, TransactionOutcome::Aborted)?;
        }
        let written = config.sealed.map_or(queue.offsets()?.written, |sealed| sealed.end);
        let state = LeaderState {
            me,
            phase: Phase::Serving,
            has_majority: true,
            has_io_error: false,
            is_handed_over: false,
            config: config.clone(),
            followers: BTreeMap::new(),
            outboxes: BTreeMap::new(),
            written,
            synced: before.synced,
            committed: before.end,
            first_commit: written,
            last_marker_end: 0,
            lacks_markers: !queue.open_transactions()?.is_empty(),
            waiters: Vec::new(),
            holds_deletes: false,
            final_end: None,
        };
        let (health, appending) = (Arc::clone(replica.health()), Mutex::default());
        let (locks, is_ended, state) =
            (KeyLocks::default(), watch::Sender::default(), Mutex::new(state));
        Ok(Arc::new(Self { at, queue, locks, is_ended, health, appending, state }))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, LeaderState> {
        self.state.lock()
    }

    /// Follows a change of its replicas within the epoch.
    pub(super) fn configure(&self, config: &QueueState, outbox: impl Fn(Route) -> Arc<Outbox>) {
        let mut state = self.state();
        if state.config == *config && !state.outboxes.is_empty() {
            return;
        }
        state.config = config.clone();
        for (member, standing) in &config.replicas {
            let route = match standing {
                _ if *member == state.me => Route::Own,
                Standing::Copying => Route::Copy(*member),
                Standing::Sound => Route::Replicate(*member),
                Standing::New => continue,
            };
            state.outboxes.insert(*member, outbox(route));
            if *member != state.me {
                state.followers.entry(*member).or_default();
            }
        }
        state.outboxes.keys().for_each(|member| state.send_to(*member, Urgency::Now));
        drop(state);
        self.advance();
    }

    /// Runs `append`, which blocks, with the options that it must use. Nothing else is appended
    /// meanwhile but the tombstones of expiry. Await [`Self::committed`] before any answer.
    pub fn write<T>(
        &self,
        append: impl FnOnce(&Queue, AppendOptions<'static>) -> lastword::Result<T>,
    ) -> Result<T> {
        let _appending = self.appending.lock();
        self.state().check_takes_appends()?;
        let result =
            append(&self.queue, AppendOptions::default().epoch(self.at.epoch).defer_sync());
        self.notice_appends();
        result.map_err(|error| self.explain(error))
    }

    /// Writes a transaction's marker, and returns its end. It blocks.
    pub fn end_transaction(&self, id: TransactionId, outcome: TransactionOutcome) -> Result<u64> {
        let _appending = self.appending.lock();
        let mut state = self.state();
        if state.phase != Phase::Serving {
            return Err(Error::Moved);
        }
        // The marker's end is not known yet, and a barrier must not pass in between.
        let before = std::mem::replace(&mut state.last_marker_end, u64::MAX);
        drop(state);
        let marker = self.queue.replica().end_transaction(self.at.epoch, id, outcome);
        let end = marker.map(|marker| marker.offsets().end);
        self.state().last_marker_end = *end.as_ref().unwrap_or(&before);
        self.notice_appends();
        end.map_err(|error| self.explain(error))
    }

    /// A fault of this replica is no reason to refuse a request, since another will lead.
    pub(super) fn explain(&self, error: lastword::Error) -> Error {
        self.health.report(&error);
        self.state().has_io_error |= error.kind() == ErrorKind::Io;
        match (self.health.fault(), error.outcome()) {
            (Some(_), Outcome::NotWritten) => Error::unavailable(error),
            _ => error.into(),
        }
    }

    /// Has all that is written synced and shipped.
    pub(super) fn notice_appends(&self) {
        let Ok(offsets) = self.queue.offsets().inspect_err(|it| self.health.report(it)) else {
            return;
        };
        let mut state = self.state();
        // A parent that is not yet sealed here may write tombstones of expiry, which never count.
        if offsets.written > state.written && state.config.sealed.is_none() {
            state.written = offsets.written;
            state.followers.keys().for_each(|member| state.offer(*member));
            let is_alone = state.config.is_quorum(|member| member == state.me);
            state.send_to(state.me, if is_alone { Urgency::Now } else { Urgency::Spare });
        }
    }

    /// Has this node sync what has just been read for a follower, while that does the same. Nothing
    /// can be committed sooner.
    pub(super) fn sync_beside_round(&self) {
        self.notice_appends();
        let state = self.state();
        if state.synced < state.written {
            state.send_to(state.me, Urgency::Now);
        }
    }

    /// The end of all that [`Self::write`] has appended.
    pub fn written(&self) -> u64 {
        self.state().written
    }

    /// Resolves once a majority has synced all below `end`, and readers here see it.
    pub fn committed(&self, end: u64) -> impl Future<Output = Result> + Send + use<> {
        let (mut state, (sender, receiver)) = (self.state(), oneshot::channel());
        if state.committed >= end {
            _ = sender.send(());
        } else if state.phase != Phase::Ended {
            state.waiters.push((end, sender));
        }
        async {
            match timeout(COMMIT_TIME, receiver).await {
                Ok(Ok(())) => Ok(()),
                Ok(Err(_)) => Err(Error::in_doubt("the queue's leader changed under the write")),
                Err(_) => Err(Error::in_doubt(
                    "a majority of the queue's replicas has not synced the write in time",
                )),
            }
        }
    }

    /// Commits as far as a majority has synced. It writes to the page cache.
    pub(super) fn advance(&self) -> Acknowledgements {
        let state = self.state();
        let is_open = matches!(state.phase, Phase::Serving | Phase::Draining);
        let end = state.synced_by_majority().filter(|end| *end >= state.first_commit);
        let Some(end) = end.filter(|end| is_open && *end > state.committed) else {
            return Acknowledgements::default();
        };
        drop(state);
        if self.queue.replica().set_high_watermark(self.at.epoch, end).is_err() {
            return Acknowledgements::default();
        }
        let mut state = self.state();
        state.committed = state.committed.max(end);
        state.followers.keys().for_each(|member| state.offer(*member));
        let done = state.waiters.extract_if(.., |(awaited, _)| *awaited <= end);
        Acknowledgements(done.map(|(_, waiter)| waiter).collect())
    }

    /// The end that a read must see, if a majority confirms the epoch after this call.
    pub(super) fn read_index(&self) -> Result<u64> {
        let state = self.state();
        let index = state.committed.max(state.first_commit).max(state.last_marker_end);
        // The children of a frozen parent may have newer values already.
        let is_open = matches!(state.phase, Phase::Serving | Phase::Draining);
        (is_open && !state.lacks_markers && index != u64::MAX).then_some(index).ok_or(Error::Moved)
    }

    /// For a follower whose reads wait for `end`.
    pub(super) fn hurry(&self, member: MemberId, end: u64) {
        let state = self.state();
        if state.followers.get(&member).is_some_and(|it| it.high_watermark < Some(end)) {
            state.send_to(member, Urgency::Now);
        }
    }

    /// Changes the phase, once no append is under way. It blocks.
    pub(super) fn set_phase(&self, phase: Phase) {
        let _appending = self.appending.lock();
        let mut state = self.state();
        if state.phase != Phase::Ended {
            state.phase = phase;
        }
    }

    /// Runs `decide` while nothing is appended but the tombstones of expiry. It blocks.
    pub(super) fn between_appends<T>(&self, decide: impl FnOnce() -> T) -> T {
        let _appending = self.appending.lock();
        self.notice_appends();
        decide()
    }

    pub(super) fn end(&self) {
        self.set_phase(Phase::Ended);
        self.state().waiters.clear();
        self.is_ended.send_replace(true);
        self.locks.wake_waiters();
    }

    pub fn has_ended(&self) -> bool {
        *self.is_ended.borrow()
    }

    pub fn ended(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut is_ended = self.is_ended.subscribe();
        async move { _ = is_ended.wait_for(|is_ended| *is_ended).await }
    }

    /// Whether its readers may not yet see all that earlier leaders have acknowledged.
    pub fn is_starting(&self) -> bool {
        self.state().is_starting()
    }

    pub fn lacks_markers(&self) -> bool {
        self.state().lacks_markers
    }

    /// How far each replica has synced, where that is known.
    pub fn synced_ends(&self) -> BTreeMap<MemberId, u64> {
        let state = self.state();
        let followers = state.followers.iter().filter_map(|(id, it)| Some((*id, it.synced?)));
        followers.chain([(state.me, state.synced)]).collect()
    }
}
