//! A transaction whose parts are all written, on its way to a decision.
//!
//! Its record usually shares one sync with its parts. A power cut can then keep the record and lose
//! a part, so the record says where each part ends, and counts only if all have survived. Where a
//! part may yet be truncated, or a condition rests on a message that may be lost, the record is
//! written only once those are safe.
//!
//! Any thread can take the next step: its caller, a writer whose key it holds, or the background.

use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;

use super::Coordinator;
use super::participant::{Found, Participant, QueueFinder};
use super::settlement::Decision;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::transaction::TransactionId;
use crate::format::transaction::TransactionOutcome::{self, Aborted, Committed};
use crate::format::transaction_record::{CommitRecord, StateEdit};
use crate::log::{self, Log, Pending, Role, Waiting};
use crate::sync::{Mutex, MutexGuard, rank};

pub(crate) struct Commit {
    pub(super) id: TransactionId,
    progress: Mutex<Progress, rank::Commit>,
    result: Mutex<Option<Result<()>>>,
    finished: Event,
}

#[derive(Default)]
pub(super) struct Progress {
    phase: Phase,
    participants: Vec<Participant>,
    /// What must be on disk and committed before the next step.
    awaited: Vec<Pending>,
    /// Whether its record must wait for all of that.
    needs_two_syncs: bool,
    slot: Option<u32>,
}

#[derive(Default)]
enum Phase {
    /// Another thread finds it so only if its writer has panicked.
    #[default]
    Writing,
    /// It waits for its parts, until this deadline.
    Preparing(Duration),
    /// It waits for its record.
    Recording,
    /// An earlier run has left its record.
    InDoubt,
    /// It has failed, and its record must be gone before any queue is told so.
    Withdrawing(Error),
    Decided,
}

impl Progress {
    /// Adds a queue that may get a part from offset `from` on. A write that fails may leave one too.
    pub(super) fn add_queue(&mut self, log: &Arc<Log>, from: u64) -> &mut Participant {
        if self.participants.last().is_none_or(|it| it.recorded.queue_id != log.queue_id) {
            self.participants.push(Participant::of(log, from));
        }
        let last = self.participants.len() - 1;
        &mut self.participants[last]
    }

    /// Adds a part that was written.
    pub(super) fn add_part(&mut self, part: Pending) {
        let offsets = part.offsets();
        self.add_queue(part.log(), offsets.start).recorded.part_end = Some(offsets.end);
        self.needs_two_syncs |= part.role() != Role::Alone;
        self.awaited.push(part);
    }

    /// Adds messages that a condition was judged by, in a queue where it has no part behind them.
    pub(super) fn add_dependency(&mut self, messages: Pending) {
        self.awaited.push(messages);
        self.needs_two_syncs = true;
    }
}

impl Commit {
    pub(super) fn new(id: TransactionId) -> Arc<Self> {
        let (progress, result, finished) = Default::default();
        Arc::new(Self { id, progress, result, finished })
    }

    /// One whose record an earlier run has left in `slot`.
    pub(super) fn recorded(slot: u32, CommitRecord { id, queues }: CommitRecord) -> Arc<Self> {
        let (commit, participants) = (Self::new(id), queues.into_iter().map(Participant::recorded));
        *commit.progress.lock() = Progress {
            phase: Phase::InDoubt,
            participants: participants.collect(),
            slot: Some(slot),
            ..Progress::default()
        };
        commit
    }

    /// Locks it and lists it, just before its first part is written. Nobody else knows it yet.
    pub(super) fn begin(self: &Arc<Self>, coordinator: &Coordinator) -> MutexGuard<'_, Progress> {
        let progress = self.progress.try_lock().unwrap_or_else(|| self.progress.lock());
        coordinator.commits.lock().insert(self.id, self.clone());
        progress
    }

    /// Follows the writing of its parts, which had this result.
    pub(super) fn written(
        &self,
        coordinator: &Coordinator,
        progress: &mut Progress,
        written: Result<()>,
    ) {
        let (env, finder) = (&coordinator.env, &coordinator.finder());
        progress.phase = match written {
            Ok(()) if progress.needs_two_syncs => {
                Phase::Preparing(env.deadline(env.tuning.replicated_commit_wait))
            }
            Ok(()) => self.record(coordinator, finder, progress),
            Err(error) => self.decide(coordinator, finder, progress, Err(error)),
        };
    }

    /// Whether an earlier run has left it, and it cannot be decided yet.
    pub(super) fn is_in_doubt(&self) -> bool {
        matches!(self.progress.lock().phase, Phase::InDoubt)
    }

    /// What it waits for a sync of.
    pub(super) fn unsynced(&self) -> Vec<Pending> {
        self.progress.lock().awaited.iter().filter(|it| !it.is_synced()).cloned().collect()
    }

    /// Takes all the steps that it can. If a high watermark stops it, it returns the wait for that
    /// and its deadline.
    pub(super) fn advance(
        &self,
        coordinator: &Coordinator,
        finder: &QueueFinder<'_>,
    ) -> Option<(Waiting, Duration)> {
        let progress = &mut *self.progress.lock();
        loop {
            progress.phase = match &progress.phase {
                Phase::Decided => return None,
                Phase::Writing => {
                    let error = Error::new(ErrorKind::Panicked, "its writer has panicked");
                    self.decide(coordinator, finder, progress, Err(error))
                }
                &Phase::Preparing(deadline) => match first_uncommitted(&progress.awaited) {
                    Ok(None) => {
                        progress.awaited.clear();
                        progress.participants.iter_mut().for_each(|it| it.recorded.part_end = None);
                        self.record(coordinator, finder, progress)
                    }
                    Ok(Some(late)) if coordinator.env.clock.elapsed() >= deadline => {
                        let error = not_committed(late);
                        self.decide(coordinator, finder, progress, Err(error))
                    }
                    Ok(Some(next)) => return Some((next.committed(), deadline)),
                    Err(error) => self.decide(coordinator, finder, progress, Err(error)),
                },
                Phase::Recording => {
                    match Pending::wait_for_all(&std::mem::take(&mut progress.awaited)) {
                        Ok(()) => self.decide(coordinator, finder, progress, Ok(())),
                        Err(error) => Phase::Withdrawing(error),
                    }
                }
                Phase::InDoubt => match judge(self.id, &mut progress.participants, finder)? {
                    Committed => {
                        sync_parts(self.id, &progress.participants).ok()?;
                        self.decide(coordinator, finder, progress, Ok(()))
                    }
                    Aborted => {
                        Phase::Withdrawing(Error::new(ErrorKind::Io, "a part of it was lost"))
                    }
                },
                Phase::Withdrawing(error) => {
                    let erase = progress.slot.map(|slot| StateEdit::Commit { slot, record: None });
                    if coordinator.table.write(erase.as_slice()).and_then(|it| it.wait()).is_err() {
                        self.finish(Err(error.clone().with_outcome(Outcome::Unknown)));
                        coordinator.schedule(coordinator.env.tuning.job_interval);
                        return None;
                    }
                    let error = error.clone();
                    self.decide(coordinator, finder, progress, Err(error))
                }
            };
        }
    }

    /// [`Self::advance`], which waits for high watermarks until `limit` at the latest.
    pub(super) fn advance_until(&self, coordinator: &Coordinator, limit: Duration) {
        while let Some((waiting, deadline)) = self.advance(coordinator, &coordinator.finder()) {
            let now = coordinator.env.clock.elapsed();
            if now >= limit {
                return;
            }
            // The next step finds any error again.
            _ = waiting.wait_timeout(deadline.min(limit).saturating_sub(now));
        }
    }

    /// [`Self::advance`], which fails if it leaves a record that must not count.
    pub(super) fn resolve(
        &self,
        coordinator: &Coordinator,
        finder: &QueueFinder<'_>,
    ) -> Result<()> {
        self.advance(coordinator, finder);
        let Phase::Withdrawing(cause) = &self.progress.lock().phase else { return Ok(()) };
        let context = format_args!("transaction {} is not withdrawn yet", self.id);
        Err(cause.clone().with_outcome(Outcome::NotWritten).context(context))
    }

    fn record(
        &self,
        coordinator: &Coordinator,
        finder: &QueueFinder<'_>,
        progress: &mut Progress,
    ) -> Phase {
        if progress.participants.is_empty() {
            return self.decide(coordinator, finder, progress, Ok(()));
        }
        let queues = progress.participants.iter().map(|it| it.recorded).collect();
        let (slot, record) = (coordinator.table.take_slot(), CommitRecord { id: self.id, queues });
        progress.slot = Some(slot);
        match coordinator.table.write(&[StateEdit::Commit { slot, record: Some(record) }]) {
            Ok(record) => {
                progress.awaited.push(record);
                Phase::Recording
            }
            Err(error) if error.outcome() == Outcome::Unknown => Phase::Withdrawing(error),
            Err(error) => self.decide(coordinator, finder, progress, Err(error)),
        }
    }

    /// Publishes it as committed, or else as aborted for the reason that `result` gives.
    fn decide(
        &self,
        coordinator: &Coordinator,
        finder: &QueueFinder<'_>,
        progress: &mut Progress,
        result: Result<()>,
    ) -> Phase {
        let Progress { participants, slot, .. } = std::mem::take(progress);
        let outcome = if result.is_ok() { Committed } else { Aborted };
        coordinator
            .settlement
            .publish(Decision { id: self.id, outcome, participants, slot }, finder);
        coordinator.commits.lock().remove(&self.id);
        self.finish(result.map_err(|error| error.with_outcome(Outcome::NotWritten)));
        Phase::Decided
    }

    /// Gives its caller an answer, unless that has had one.
    pub(super) fn finish(&self, result: Result<()>) {
        self.result.lock().get_or_insert(result);
        self.finished.notify(usize::MAX);
    }

    /// Brings it to its end on this thread.
    pub(crate) fn wait(&self, coordinator: &Coordinator) -> Result<()> {
        self.advance_until(coordinator, Duration::MAX);
        let closed = || {
            Err(Error::new(ErrorKind::Closed, "the store is closed").with_outcome(Outcome::Unknown))
        };
        self.result.lock().clone().unwrap_or_else(closed)
    }

    /// Has the background bring it to its end.
    pub(crate) fn in_background(
        self: Arc<Self>,
        coordinator: &Coordinator,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        coordinator.env.decisions.advance_commits_soon();
        // That job sees to its deadline.
        coordinator.schedule(coordinator.env.tuning.job_interval);
        async move {
            loop {
                let finished = self.finished.listen();
                if let Some(result) = self.result.lock().clone() {
                    return result;
                }
                finished.await;
            }
        }
    }
}

/// Syncs appends, and returns the first that is still above its queue's high watermark.
pub(super) fn first_uncommitted(appends: &[Pending]) -> Result<Option<&Pending>> {
    Pending::wait_for_all(appends)?;
    let is_late = |append| Pending::is_committed(append).map(|is| (!is).then_some(append));
    let late = appends.iter().map(is_late).collect::<Result<Vec<_>>>()?;
    Ok(late.into_iter().flatten().next())
}

pub(super) fn not_committed(part: &Pending) -> Error {
    let text = "its high watermark has not passed a transaction's messages in time";
    part.log().dir.error(ErrorKind::Interrupted, text)
}

/// Whether a record counts, by what its queues hold. `None` if one that is out of reach decides.
pub(super) fn judge(
    id: TransactionId,
    participants: &mut [Participant],
    finder: &QueueFinder<'_>,
) -> Option<TransactionOutcome> {
    let (mut is_lost, mut is_known) = (false, true);
    for participant in participants {
        let Some(end) = participant.recorded.part_end else { continue };
        let log = match participant.find(finder) {
            Found::Open(log) if !log.health.has_failed() => log,
            Found::Deleted => continue,
            Found::Open(_) | Found::Unreachable => {
                is_known = false;
                continue;
            }
        };
        let (has_part, is_open) = log
            .transactions()
            .with_states(|it| (it.commit_parts_end >= end, it.open.contains_key(&id)));
        // The record of an aborted transaction is gone before it gets any marker.
        if has_part && !is_open {
            return Some(Committed);
        }
        // In another process the writer may still be waiting for the part's sync.
        is_lost |= !has_part || log.ends.acknowledged() < end;
    }
    if is_lost { Some(Aborted) } else { is_known.then_some(Committed) }
}

/// After a kill a part may be only in the page cache. On a full disk, recovery has synced it in place.
fn sync_parts(id: TransactionId, participants: &[Participant]) -> Result<()> {
    let open = participants.iter().filter(|it| it.is_open(id)).filter_map(Participant::log);
    log::flush(&Vec::from_iter(open.filter(|log| !log.health.has_failed())))
        .or_else(|error| if error.kind() == ErrorKind::DiskFull { Ok(()) } else { Err(error) })
}
