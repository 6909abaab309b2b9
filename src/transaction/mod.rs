//! Transactions across queues, topics and groups' offsets.
//!
//! A transaction writes a *part* to each of its queues, where that stays hidden. One record in the
//! coordinator's [`table`] commits it. Then [`settlement`] shows it in all queues at once, and gives
//! each [`participant`] a marker. A transaction with no record was aborted.
//!
//! [`write`](mod@write) checks and writes all parts of a [`Transaction`](crate::Transaction) at
//! once, and a [`commit`] takes it from there. A transactional [`producer`] sends its parts over
//! time, and [`producers`] has all of those. [`recovery`] ends what an earlier run has left open.

mod commit;
mod ids;
mod participant;
mod producer;
mod producers;
mod recovery;
mod settlement;
mod table;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use commit::Commit;
use ids::IdSource;
use participant::QueueFinder;
pub(crate) use producer::{Addition, LockedProducer};
use producers::Producers;
pub use producers::{ProducerDescription, TransactionState};
use settlement::Settlement;
use table::StateTable;
pub(crate) use table::TOPIC as RECORDS_TOPIC;
pub(crate) use write::{Operation, WriteOffsets, begin_commit};

use crate::compaction::CompactionControl;
use crate::error::{Error, ErrorKind, Outcome, Result};
use crate::format::envelope::FormatVersion;
use crate::format::transaction::{TransactionId, TransactionOutcome};
use crate::fs::Env;
use crate::group::GroupRegistry;
use crate::log::{Log, Pending};
use crate::runtime::{CallSequence, JobKind, NEVER, Subject};
use crate::sync::{AtomicBool, Mutex, Ordering};
use crate::topic::Catalog;

pub(crate) struct Coordinator {
    env: Arc<Env>,
    control: Arc<CompactionControl>,
    /// The users' topics, and the engine's own.
    catalogs: [Arc<Catalog>; 2],
    groups: Arc<GroupRegistry>,
    ids: IdSource,
    table: StateTable,
    is_loaded: AtomicBool,
    /// Those that have parts, and are not decided.
    commits: Mutex<BTreeMap<TransactionId, Arc<Commit>>>,
    settlement: Settlement,
    producers: Producers,
    /// Keeps async commits in order.
    pub calls: Arc<CallSequence>,
}

impl Coordinator {
    pub(crate) fn new(
        env: &Arc<Env>,
        control: &Arc<CompactionControl>,
        catalogs: [Arc<Catalog>; 2],
        groups: &Arc<GroupRegistry>,
        version: FormatVersion,
    ) -> Self {
        Self {
            env: env.clone(),
            control: control.clone(),
            table: StateTable::new(&catalogs[1], version),
            catalogs,
            groups: groups.clone(),
            ids: IdSource::new(env),
            is_loaded: AtomicBool::default(),
            commits: Mutex::default(),
            settlement: Settlement::new(env),
            producers: Producers::default(),
            calls: Arc::default(),
        }
    }

    fn finder(&self) -> QueueFinder<'_> {
        QueueFinder::new(&self.catalogs)
    }

    /// Reads the table, unless that was done. It is the first step of every use.
    fn load(&self) -> Result<()> {
        self.catalogs[0].check_open()?;
        if self.is_loaded.load(Ordering::Acquire) { Ok(()) } else { recovery::load(self) }
    }

    /// Ends the transactions that an open or a reopen has found. The background tries again.
    pub(crate) fn recover(&self) {
        if let Err(error) = recovery::recover(self) {
            tracing::error!(%error, "transactions stay undecided for now");
            self.schedule(self.env.tuning.job_interval);
        }
    }

    fn schedule(&self, delay: Duration) {
        if delay != NEVER {
            self.env.scheduler.schedule(JobKind::Maintain, &Subject::Transactions, delay);
        }
    }

    /// Has every deadline worked out again, since the clock or a setting may have moved it.
    pub(crate) fn schedule_all(&self) {
        if self.is_loaded.load(Ordering::Acquire) {
            self.producers.forget_deadline();
            self.schedule(Duration::ZERO);
        }
    }

    /// The job for timeouts, for markers, and for whatever has failed before.
    pub(crate) fn maintain(&self) -> Result<()> {
        let tuning = &self.env.tuning;
        let retry = |error: &Error| match error.kind() {
            ErrorKind::Damaged | ErrorKind::Unsupported => self.schedule(tuning.max_back_off),
            _ => self.schedule(tuning.job_interval),
        };
        recovery::resolve(self).inspect_err(retry)?;
        let timed_out = self.producers.maintain(self).map(|delay| self.schedule(delay));
        recovery::search_if_asked(self);
        let is_settled = self.settlement.settle(&self.finder(), &self.table);
        if !is_settled || !self.commits.lock().is_empty() {
            self.schedule(tuning.job_interval);
        }
        timed_out.inspect_err(retry)
    }

    fn commits(&self) -> Vec<Arc<Commit>> {
        self.commits.lock().values().cloned().collect()
    }

    /// Takes every commit as far as it can go without waiting for a high watermark.
    pub(crate) fn advance_commits(&self) {
        let (commits, finder) = (self.commits(), self.finder());
        // One sync serves them all. Each then finds its own error.
        _ = Pending::wait_for_all(&Vec::from_iter(commits.iter().flat_map(|it| it.unsynced())));
        commits.iter().for_each(|commit| _ = commit.advance(self, &finder));
    }

    /// Brings a commit to its end, markers included, for someone whom it is in the way of.
    pub(crate) fn finish_commit(&self, id: TransactionId) {
        let commit = self.commits.lock().get(&id).cloned();
        let Some(commit) = commit else {
            if self.env.decisions.get(id).is_some() && !self.env.read_only {
                self.settlement.write_markers(&self.finder());
            }
            return;
        };
        // With no threads, the caller's may be the one that would move the high watermark.
        let has_threads = self.control.config().compaction_threads != 0;
        let wait = if has_threads { self.env.tuning.conflict_commit_wait } else { Duration::ZERO };
        commit.advance_until(self, self.env.deadline(wait));
    }

    /// Lets a log take commits' parts after it was loaded. A later part would pass for any that the
    /// log has lost, so the commits of those must be withdrawn first.
    fn prepare_log(&self, log: &Log) -> Result<()> {
        if log.lock_appender().takes_commit_parts() {
            return Ok(());
        }
        let (loads, finder) = (log.current().loads, self.finder());
        self.commits().iter().try_for_each(|commit| commit.resolve(self, &finder))?;
        let mut appender = log.lock_appender();
        if log.current().loads == loads {
            appender.allow_commit_parts();
        }
        Ok(())
    }

    /// How one of this store's transactions has ended, as far as a queue may still have it open.
    pub(crate) fn outcome(&self, id: TransactionId) -> Result<Option<TransactionOutcome>> {
        self.load()?;
        // A transaction is decided before it is taken off either list.
        let is_open = self.producers.is_open(id) || self.commits.lock().contains_key(&id);
        Ok(self.env.decisions.get(id).or((!is_open).then_some(TransactionOutcome::Aborted)))
    }

    /// Whether this store has begun a transaction, in this run or an earlier one.
    pub(crate) fn owns(&self, id: TransactionId) -> bool {
        // Its producers keep their ids when a repair gives the store another seed.
        self.ids.owns(id.source) || self.producers.has_id(id.source)
    }

    /// The name of the transactional producer that has begun a transaction.
    pub(crate) fn name_of(&self, id: TransactionId) -> Option<String> {
        self.load().ok().and_then(|()| self.producers.name_of(id.source))
    }

    /// The topics and queues for which producers' open transactions have a group's offsets.
    pub(crate) fn pending_offsets(&self, group: &str) -> Result<BTreeSet<(String, u32)>> {
        self.load().map(|()| self.producers.pending_offsets(group))
    }

    /// Locks a transactional producer, which need not exist.
    pub(crate) fn with_producer<T>(
        &self,
        name: &str,
        work: impl FnOnce(&mut LockedProducer<'_>) -> Result<T>,
    ) -> Result<T> {
        self.env.check_writable().and_then(|()| self.load())?;
        let done = self.producers.with(self, name, work);
        self.settlement.settle_if_many(&self.finder(), &self.table);
        done
    }

    /// In order of name.
    pub(crate) fn describe_producers(
        &self,
        only: Option<&str>,
    ) -> Result<Vec<ProducerDescription>> {
        self.load().map(|()| self.producers.describe(&self.env.now(), only))
    }

    /// Fails the commits that the store's close has overtaken.
    pub(crate) fn close(&self) {
        let closed = Error::new(ErrorKind::Closed, "the store is closed");
        let commits = std::mem::take(&mut *self.commits.lock());
        commits
            .values()
            .for_each(|it| it.finish(Err(closed.clone().with_outcome(Outcome::Unknown))));
    }
}
