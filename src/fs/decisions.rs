//! The outcomes of transactions, from their decision until no marker of theirs can be lost.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::runtime::{JobKind, Scheduler, Subject};
use crate::sync::{AtomicBool, Mutex, Ordering, RwLock, rank};

pub(crate) struct Decisions {
    /// A transaction shows in all of its queues under this lock, and a snapshot is taken under it.
    pub visibility: RwLock<(), rank::Visibility>,
    /// A log that is loaded, or cut back, may lack their markers.
    outcomes: Mutex<HashMap<TransactionId, TransactionOutcome>>,
    /// Those that may have been acknowledged, and whose outcome cannot be found out, with the cause.
    doubts: Mutex<BTreeMap<TransactionId, Error>>,
    has_doubts: AtomicBool,
    needs_search: AtomicBool,
    scheduler: Arc<Scheduler>,
}

impl Decisions {
    pub(super) fn new(scheduler: Arc<Scheduler>) -> Self {
        let (visibility, outcomes, doubts, has_doubts, needs_search) = Default::default();
        Self { visibility, outcomes, doubts, has_doubts, needs_search, scheduler }
    }

    pub(crate) fn insert(&self, id: TransactionId, outcome: TransactionOutcome) {
        self.outcomes.lock().insert(id, outcome);
    }

    pub(crate) fn get(&self, id: TransactionId) -> Option<TransactionOutcome> {
        self.outcomes.lock().get(&id).copied()
    }

    pub(crate) fn remove(&self, id: TransactionId) {
        self.outcomes.lock().remove(&id);
    }

    pub(crate) fn set_doubts(&self, new: BTreeMap<TransactionId, Error>) {
        let mut doubts = self.doubts.lock();
        self.has_doubts.store(!new.is_empty(), Ordering::Release);
        *doubts = new;
    }

    #[inline]
    pub(crate) fn has_doubts(&self) -> bool {
        self.has_doubts.load(Ordering::Acquire)
    }

    pub(crate) fn doubt(&self, id: TransactionId) -> Option<Error> {
        self.doubts.lock().get(&id).cloned()
    }

    /// Has the coordinator look for open transactions that nobody will end.
    pub(crate) fn request_search(&self) {
        self.needs_search.store(true, Ordering::SeqCst);
        self.scheduler.schedule(JobKind::Maintain, &Subject::Transactions, Duration::ZERO);
    }

    pub(crate) fn take_search_request(&self) -> bool {
        self.needs_search.swap(false, Ordering::SeqCst)
    }

    /// Has the background take the commits that are under way a step further.
    pub(crate) fn advance_commits_soon(&self) {
        self.scheduler.schedule(JobKind::Flush, &Subject::Transactions, Duration::ZERO);
    }
}
