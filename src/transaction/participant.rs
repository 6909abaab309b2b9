//! One queue of a transaction, which may be out of reach for a time, or have been deleted.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::format::transaction::TransactionId;
use crate::format::transaction_record::RecordedQueue;
use crate::log::{Log, NewMarker};
use crate::topic::Catalog;

/// Finds logs by their queues' ids. It lists them all when it is first asked.
pub(super) struct QueueFinder<'a> {
    catalogs: &'a [Arc<Catalog>],
    /// With whether that is all of them, which it is not while a topic will not open.
    logs: OnceCell<(BTreeMap<u64, Arc<Log>>, bool)>,
}

pub(super) enum Found<'a> {
    Open(&'a Arc<Log>),
    /// It will not open just now.
    Unreachable,
    Deleted,
}

pub(super) struct Participant {
    pub recorded: RecordedQueue,
    /// The transaction has no message below this offset.
    pub from: u64,
    log: Option<Arc<Log>>,
    /// Once it is known to have its marker: the log's truncation epoch and its end at that time.
    ended: Option<(u64, u64)>,
}

impl<'a> QueueFinder<'a> {
    pub(super) fn new(catalogs: &'a [Arc<Catalog>]) -> Self {
        Self { catalogs, logs: OnceCell::new() }
    }

    fn list(&self) -> &(BTreeMap<u64, Arc<Log>>, bool) {
        self.logs.get_or_init(|| {
            let mut logs = Vec::new();
            let is_complete =
                self.catalogs.iter().fold(true, |all, it| it.collect_logs(&mut logs) & all);
            (logs.into_iter().map(|log| (log.queue_id, log)).collect(), is_complete)
        })
    }

    pub(super) fn logs(&self) -> impl Iterator<Item = &Arc<Log>> {
        self.list().0.values()
    }
}

impl Participant {
    pub(super) fn recorded(recorded: RecordedQueue) -> Self {
        Self { recorded, from: 0, log: None, ended: None }
    }

    pub(super) fn of(log: &Arc<Log>, from: u64) -> Self {
        let recorded = RecordedQueue { queue_id: log.queue_id, part_end: None };
        Self { recorded, from, log: Some(log.clone()), ended: None }
    }

    /// If `log` is the queue's, spares [`Self::find`] its search, and transaction `id` that through
    /// the messages of older ones.
    pub(super) fn suggest(&mut self, log: &Arc<Log>, id: TransactionId) {
        self.log = (log.queue_id == self.recorded.queue_id).then(|| log.clone());
        let first = |log: &Arc<Log>| {
            log.transactions().with_states(|states| states.open.get(&id).map(|open| open.first))
        };
        self.from = self.log().and_then(first).unwrap_or(0);
    }

    /// The log that [`Self::find`] has last found.
    pub(super) fn log(&self) -> Option<&Arc<Log>> {
        self.log.as_ref()
    }

    pub(super) fn find(&mut self, finder: &QueueFinder<'_>) -> Found<'_> {
        let is_open = |log: &Arc<Log>| log.current().error.is_none();
        if !self.log.as_ref().is_some_and(is_open) {
            let (logs, is_complete) = finder.list();
            (self.log, self.ended) = (logs.get(&self.recorded.queue_id).cloned(), None);
            if self.log.is_none() && *is_complete {
                return Found::Deleted;
            }
        }
        self.log.as_ref().filter(|log| is_open(log)).map_or(Found::Unreachable, Found::Open)
    }

    pub(super) fn is_open(&self, id: TransactionId) -> bool {
        self.log().is_some_and(|log| {
            log.transactions().with_states(|states| states.open.contains_key(&id))
        })
    }

    /// Writes the marker if it has none. A follower's comes from its leader.
    pub(super) fn end(&mut self, marker: NewMarker) {
        let Some(log) = self.log.as_ref().filter(|log| !log.health.has_failed()) else { return };
        let epoch = log.ends.truncation_epoch();
        if self.ended.is_some_and(|(then, _)| then == epoch) {
            return;
        }
        let written = || {
            let written = marker.write(log);
            written.inspect_err(|error| tracing::debug!(%error, "a marker is put off"))
        };
        let has_ended =
            !self.is_open(marker.id) || (log.leads() && matches!(written(), Ok(Some(_))));
        self.ended = has_ended.then(|| (epoch, log.ends.written()));
    }

    /// Its log, if that has the marker and has not synced it.
    pub(super) fn unsynced(&self) -> Option<&Arc<Log>> {
        let (_, end) = self.ended?;
        self.log().filter(|log| log.ends.synced() < end && !log.health.has_failed())
    }

    /// Whether it needs nothing more of the coordinator.
    pub(super) fn is_settled(&mut self, finder: &QueueFinder<'_>) -> bool {
        if let Found::Deleted = self.find(finder) {
            return true;
        }
        let is_stable = |(log, (epoch, end)): (&Arc<Log>, _)| {
            log.ends.stable() >= end && log.ends.truncation_epoch() == epoch
        };
        self.log().zip(self.ended).is_some_and(is_stable)
    }
}
