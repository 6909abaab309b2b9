//! A log's side of transactions: showing a decision, and how far all is decided for good.
//!
//! A transaction is *decided* here once the version shows its outcome, *ended* once it has its
//! marker, and *settled* once that marker is stable. Readers go by the first. Whatever cannot be
//! undone, such as compaction or a run of the key index, goes by the last.

use std::ops::RangeInclusive;

use super::{Log, Version, View};
use crate::error::{Error, ErrorDetail, ErrorKind, Result};
use crate::format::transaction::{ProducerEpoch, TransactionId, TransactionOutcome};
use crate::format::transaction_state::{OpenState, TransactionStates};

/// A transaction that has written to a queue, and has no marker there yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct OpenTransaction {
    /// Its id.
    pub id: TransactionId,
    /// The offset of its first message in the queue.
    pub first_offset: u64,
    /// When that was appended, in milliseconds since 1970.
    pub since: i64,
    /// The producer that has sent it. `None` for a [`Transaction`](crate::Transaction).
    pub producer: Option<ProducerEpoch>,
    /// That producer's name, if it is one of this store's
    /// [`TransactionalProducer`](crate::TransactionalProducer)s.
    pub name: Option<String>,
}

/// What a queue remembers of an idempotent producer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueProducer {
    /// Its id and its epoch.
    pub producer: ProducerEpoch,
    /// The sequence number of its last message.
    pub last_sequence: u32,
    /// When that was appended, in milliseconds since 1970.
    pub last_append: i64,
    /// The first offset of its open transaction, if it has one here.
    pub transaction_start: Option<u64>,
}

/// The transactions that have written to one log.
#[derive(Clone, Copy)]
pub(crate) struct LogTransactions<'a>(pub(super) &'a Log);

impl LogTransactions<'_> {
    /// Shows the outcome of a transaction that has no message below `from`. The caller notifies.
    pub(crate) fn decide(self, id: TransactionId, outcome: TransactionOutcome, from: u64) {
        if self.is_undecided(id, from) {
            self.0
                .versions
                .publish(|it| it.change_hidden(|hidden| hidden.decide(id, outcome, from)));
        }
    }

    pub(crate) fn is_undecided(self, id: TransactionId, from: u64) -> bool {
        self.0.current().hidden.as_ref().is_some_and(|hidden| hidden.has_undecided(id, from))
    }

    pub(crate) fn has_undecided(self) -> bool {
        self.0.ends.has_transactions() && self.0.current().last_stable(u64::MAX) != u64::MAX
    }

    /// Gives `version` what `states` hide, with the decisions whose markers they lack.
    pub(super) fn restore_hidden(self, version: &mut Version, states: &TransactionStates) {
        version.change_hidden(|hidden| {
            hidden.clone_from(&states.hidden);
            for (&id, open) in &states.open {
                self.0.env().decisions.get(id).inspect(|it| hidden.decide(id, *it, open.first));
            }
        });
        if *states != TransactionStates::default() {
            self.0.ends.set_has_transactions();
        }
    }

    /// Reads the state of its transactions, as of all that is written.
    pub(crate) fn with_states<T: Default>(self, read: impl FnOnce(&TransactionStates) -> T) -> T {
        match self.0.ends.has_transactions() {
            true => read(&self.0.lock_appender().history().transactions),
            false => T::default(),
        }
    }

    /// The offset of its first undecided message, or else the committed end.
    #[inline]
    pub(crate) fn last_stable(self) -> u64 {
        let end = self.0.ends.committed();
        if self.0.ends.has_transactions() { self.0.current().last_stable(end) } else { end }
    }

    /// The first offset of any transaction that is not settled in `version`, or else `end`.
    pub(crate) fn settled_end(self, version: &Version, end: u64) -> u64 {
        let stable = self.0.ends.stable();
        let unsettled = self.with_states(|states| Some(states.unsettled_from(stable)));
        // A part is shown to `version` before an end passes it, but a decision may be newer.
        let undecided =
            version.hidden.as_ref().and_then(|it| Some(it.undecided.iter().next()?.start));
        unsettled.into_iter().chain(undecided).fold(end, u64::min)
    }

    pub(crate) fn has_unsynced_markers(self) -> bool {
        self.with_states(|states| states.has_marker_from(self.0.ends.synced()))
    }

    /// `view`, up to the first transaction that is not settled.
    pub(crate) fn settled(self, view: View) -> View {
        View { end: self.settled_end(&view.version, view.end), ..view }
    }

    /// What compaction may work on: all that is stable, and whose transactions are settled.
    pub(crate) fn settled_view(self) -> Result<View> {
        self.0.stable_view().map(|view| self.settled(view))
    }

    /// Lets the transactions that are being committed here end. It takes at most about one sync,
    /// unless they wait for a high watermark.
    pub(crate) fn finish_commits(self) {
        let ids = self.with_states(|states| Vec::from_iter(states.open.keys().copied()));
        ids.into_iter().for_each(|id| self.finish_commit(id));
    }

    pub(crate) fn finish_commit(self, id: TransactionId) {
        super::write::flusher(self.0).inspect(|store| store.finish_commit(id));
    }

    /// The oldest first.
    pub(crate) fn open(self) -> Vec<OpenTransaction> {
        let open = self.with_states(|states| states.open.clone());
        let now = self.0.env().now();
        let describe = |(id, OpenState { first, time, producer })| OpenTransaction {
            id,
            first_offset: first,
            since: now.wall_at(time),
            producer,
            name: None,
        };
        let mut all: Vec<_> = open.into_iter().map(describe).collect();
        all.sort_by_key(|open| open.first_offset);
        all
    }

    /// In order of id.
    pub(crate) fn producers(self, ids: RangeInclusive<u64>) -> Vec<QueueProducer> {
        let (now, idle_before) = (self.0.env().now(), super::producers::idle_before(self.0));
        let appender = self.0.lock_appender();
        let history = appender.history();
        let known = history.producers.last_messages(ids).filter_map(|(last, time)| {
            let transaction_start = history.transactions.open_by(last.id).map(|open| open.first);
            (time >= idle_before || transaction_start.is_some()).then(|| QueueProducer {
                producer: ProducerEpoch { id: last.id, epoch: last.epoch },
                last_sequence: last.sequence,
                last_append: now.wall_at(time),
                transaction_start,
            })
        });
        known.collect()
    }

    /// Fails if an acknowledged commit may be hidden here, so that the table would be out of date.
    pub(crate) fn check_no_doubt(self) -> Result<()> {
        if !self.0.env().decisions.has_doubts() {
            return Ok(());
        }
        let version = self.0.current();
        let mut spans = version.hidden.iter().flat_map(|hidden| hidden.undecided.iter());
        spans.try_for_each(|span| self.check_not_in_doubt(span.of))
    }

    pub(crate) fn check_not_in_doubt(self, id: TransactionId) -> Result<()> {
        let context = format_args!("{}: transaction {id} is in doubt", self.0.dir.owner);
        self.0.env().decisions.doubt(id).map_or(Ok(()), |cause| Err(cause.context(context)))
    }

    /// The error for something that must wait for a transaction, which has done `what`.
    #[cold]
    pub(crate) fn undecided_error(self, id: TransactionId, what: &str) -> Error {
        let text =
            format_args!("transaction {id} {what}, and is not decided; try again once it is");
        self.0.dir.error(ErrorKind::InUse, text).with_detail(ErrorDetail::Undecided(id))
    }
}
