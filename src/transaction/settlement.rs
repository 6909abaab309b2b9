//! What follows a decision: showing it in all queues at once, and getting a marker into each.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::participant::{Participant, QueueFinder};
use super::table::StateTable;
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::fs::Env;
use crate::log::{self, NewMarker};
use crate::runtime::{JobKind, Subject};
use crate::sync::{AtomicU64, Mutex, MutexGuard, Ordering, rank};

pub(super) struct Settlement {
    env: Arc<Env>,
    /// The number of the last commit. One has all its markers before the next gets any, which a
    /// reader in another process relies on.
    last_commit: Mutex<u64, rank::Markers>,
    unsettled: Mutex<Vec<Unsettled>>,
    /// How many were added to that list since it was last gone through.
    added: AtomicU64,
    settling: Mutex<(), rank::Settling>,
}

/// An outcome that no crash can change.
pub(super) struct Decision {
    pub id: TransactionId,
    pub outcome: TransactionOutcome,
    pub participants: Vec<Participant>,
    /// The slot of its record, if it has had one.
    pub slot: Option<u32>,
}

struct Unsettled {
    marker: NewMarker,
    participants: Vec<Participant>,
    slot: Option<u32>,
}

impl Unsettled {
    fn write_markers(&mut self, finder: &QueueFinder<'_>) {
        for participant in &mut self.participants {
            participant.find(finder);
            participant.end(self.marker);
        }
    }
}

impl Settlement {
    pub(super) fn new(env: &Arc<Env>) -> Self {
        let (last_commit, unsettled, added, settling) = Default::default();
        Self { env: env.clone(), last_commit, unsettled, added, settling }
    }

    /// Keeps every decision from being forgotten.
    pub(super) fn lock(&self) -> MutexGuard<'_, ()> {
        self.settling.lock()
    }

    /// Gives later commits numbers above one that a queue has.
    pub(super) fn observe_commit(&self, number: u64) {
        let mut last = self.last_commit.lock();
        *last = number.max(*last);
    }

    /// Shows a decision to readers, and writes its markers. Those that fail are written later.
    pub(super) fn publish(&self, decision: Decision, finder: &QueueFinder<'_>) {
        let Decision { id, outcome, mut participants, slot } = decision;
        participants.iter_mut().for_each(|participant| _ = participant.find(finder));
        let mut last_commit = self.last_commit.lock();
        let visibility = self.env.decisions.visibility.write();
        self.env.decisions.insert(id, outcome);
        for participant in &participants {
            participant
                .log()
                .inspect(|log| log.transactions().decide(id, outcome, participant.from));
        }
        drop(visibility);
        let is_commit = outcome == TransactionOutcome::Committed;
        *last_commit += u64::from(is_commit);
        let commit_number = if is_commit { *last_commit } else { 0 };
        let marker = NewMarker { id, outcome, commit_number, epoch: None };
        participants.iter_mut().for_each(|participant| participant.end(marker));
        drop(last_commit);
        participants.iter().filter_map(Participant::log).for_each(|log| log.ends.notify());
        self.unsettled.lock().push(Unsettled { marker, participants, slot });
        if self.added.fetch_add(1, Ordering::AcqRel) == 0 {
            let delay = self.env.tuning.settle_interval;
            self.env.scheduler.schedule(JobKind::Maintain, &Subject::Transactions, delay);
        }
    }

    /// Writes the markers that have been put off, or that a queue has lost.
    pub(super) fn write_markers(&self, finder: &QueueFinder<'_>) {
        let _lock = self.lock();
        let mut all = std::mem::take(&mut *self.unsettled.lock());
        all.iter_mut().for_each(|it| it.write_markers(finder));
        self.unsettled.lock().splice(..0, all);
    }

    /// Writes the markers that are missing, syncs all, and forgets the decisions that no queue can
    /// lose any more. It says whether that was all of them.
    pub(super) fn settle(&self, finder: &QueueFinder<'_>, table: &StateTable) -> bool {
        self.settle_locked(self.lock(), finder, table)
    }

    /// Bounds the list where no background job runs.
    pub(super) fn settle_if_many(&self, finder: &QueueFinder<'_>, table: &StateTable) {
        if self.added.load(Ordering::Acquire) >= self.env.tuning.settle_commits
            && let Some(lock) = self.settling.try_lock()
        {
            self.settle_locked(lock, finder, table);
        }
    }

    fn settle_locked(
        &self,
        _lock: MutexGuard<'_, ()>,
        finder: &QueueFinder<'_>,
        table: &StateTable,
    ) -> bool {
        self.added.store(0, Ordering::Release);
        let mut all = std::mem::take(&mut *self.unsettled.lock());
        all.iter_mut().for_each(|it| it.write_markers(finder));
        let unsynced = all.iter().flat_map(|it| &it.participants).filter_map(Participant::unsynced);
        let unsynced: BTreeMap<_, _> = unsynced.map(|log| (log.queue_id, log)).collect();
        // A failure is its queue's, and shows in that queue's health.
        _ = log::flush(&Vec::from_iter(unsynced.into_values()));
        all.retain_mut(|Unsettled { marker, participants, slot }| {
            participants.retain_mut(|participant| !participant.is_settled(finder));
            if participants.is_empty() {
                self.env.decisions.remove(marker.id);
                slot.iter().for_each(|slot| table.free_slot(*slot));
            }
            !participants.is_empty()
        });
        let is_done = all.is_empty();
        self.unsettled.lock().extend(all);
        is_done
    }
}
