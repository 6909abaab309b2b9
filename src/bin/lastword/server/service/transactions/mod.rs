//! Operations on transactional producers and their transactions.

mod coordinator;
mod replicated;

use std::time::Duration;

use lastword::{ErrorKind, ProducerEpoch, TransactionOutcome};

use super::{CoordinatorPlace, EpochOffset, Error, Guard, QueueHandle, Resource, Result};
use crate::model::Operation::{Describe, Read, Write};
use crate::server::cluster;
use coordinator::{Addition, Producer};
pub use coordinator::{ProducerInfo, TransactionCoordinator};

#[derive(Clone, Debug)]
pub struct Transactions(pub(super) Guard);

/// One epoch of a transactional producer. It writes with [`LedQueue::append`](super::LedQueue::append).
pub struct ProducerHandle {
    name: String,
    epoch: ProducerEpoch,
    guard: Guard,
}

impl Transactions {
    /// Starts a producer's next epoch, which fences its earlier ones and aborts their transaction.
    /// A producer that gives its `last` epoch is itself fenced if another instance has started.
    pub fn init(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch> {
        let is_allowed = !timeout.is_zero() && timeout <= self.0.config().transaction_max_timeout;
        self.0.check(Write, Resource::TransactionalId(name))?;
        let epoch = self.0.transaction_coordinator().init(name, timeout, last);
        epoch.map_err(|error| {
            explain(error, |error| match error.kind() {
                ErrorKind::InvalidInput if is_allowed => Error::InvalidProducerName(error),
                ErrorKind::InvalidInput => Error::InvalidTransactionTimeout(error),
                ErrorKind::Fenced if last.is_some() => Error::FencedProducer,
                _ => Error::Transaction(error),
            })
        })
    }

    /// An id for an idempotent producer that has no transactions.
    pub fn init_idempotent(&self) -> Result<ProducerEpoch> {
        self.0.check_may_produce().map(|()| ProducerEpoch { id: super::random_id(), epoch: 0 })
    }

    /// The node that a producer must use. It does not block.
    pub fn coordinator(&self, name: &str) -> Result<CoordinatorPlace> {
        self.0.check(Describe, Resource::TransactionalId(name))?;
        let Some(node) = self.0.cluster() else { return Ok(CoordinatorPlace::Here) };
        node.replicas.check_quorum().map_err(|error| explain(error, Error::Transaction))?;
        let coordinator = node.producers.coordinator(name);
        Ok(coordinator.map_or(CoordinatorPlace::Here, |it| CoordinatorPlace::Node(it.node)))
    }

    /// A handle for one request. The epoch is not checked until it is used.
    pub fn producer(&self, name: &str, epoch: ProducerEpoch) -> Result<ProducerHandle> {
        self.0.check(Write, Resource::TransactionalId(name))?;
        Ok(ProducerHandle { name: name.into(), epoch, guard: self.0.clone() })
    }

    /// Those that this node coordinates, in order of name.
    pub fn list(&self) -> Result<Vec<ProducerInfo>> {
        let all = self.0.transaction_coordinator().list();
        let all = all.map_err(|error| explain(error, Error::Transaction))?.into_iter();
        let seen = all.filter(|it| self.0.sees(Resource::TransactionalId(&it.name)));
        Ok(seen.map(|it| self.without_hidden_topics(it)).collect())
    }

    pub fn describe(&self, name: &str) -> Result<Option<ProducerInfo>> {
        self.0.check(Describe, Resource::TransactionalId(name))?;
        let found = self.0.transaction_coordinator().describe(name);
        let found = found.map_err(|error| explain(error, Error::Transaction))?;
        Ok(found.map(|it| self.without_hidden_topics(it)))
    }

    fn without_hidden_topics(&self, mut producer: ProducerInfo) -> ProducerInfo {
        producer.queues.retain(|(topic, _)| self.0.sees(Resource::Topic(topic)));
        producer
    }

    /// How long a producer's transaction has been open, if it has one.
    pub fn age(&self, producer: &ProducerInfo) -> Option<Duration> {
        let millis = self.0.now().saturating_sub(producer.began?);
        Some(Duration::from_millis(millis.max(0) as u64))
    }
}

impl ProducerHandle {
    /// Lets its transaction write to these queues, and begins one if none is open.
    pub fn add_queues(&self, queues: &[QueueHandle]) -> Result {
        self.include_queues(queues, Addition::Explicit)
    }

    /// Lets its transaction commit offsets for a group, and begins one if none is open.
    pub fn add_group(&self, group: &str) -> Result {
        self.include_group(group, Addition::Explicit)
    }

    /// [`Self::add_queues`] for a write that has not announced them. It is refused in an epoch that
    /// has outlived a transaction, to which the write may belong.
    pub fn add_queues_implicitly(&self, queues: &[QueueHandle]) -> Result {
        self.include_queues(queues, Addition::Implicit).map_err(explain_implicit)
    }

    /// The same for [`Self::add_group`].
    pub fn add_group_implicitly(&self, group: &str) -> Result {
        self.include_group(group, Addition::Implicit).map_err(explain_implicit)
    }

    fn include_queues(&self, queues: &[QueueHandle], addition: Addition) -> Result {
        queues.iter().try_for_each(|queue| queue.check(Write))?;
        let queues = Vec::from_iter(queues.iter().map(|it| &it.queue));
        self.call(|coordinator, producer| coordinator.add_queues(producer, &queues, addition))
    }

    fn include_group(&self, group: &str, addition: Addition) -> Result {
        self.guard.check(Read, Resource::Group(group))?;
        self.call(|coordinator, producer| coordinator.add_group(producer, group, addition))
    }

    /// Stores offsets that become the group's when its transaction commits.
    pub fn add_offsets(&self, group: &str, offsets: &[EpochOffset]) -> Result {
        self.guard.check(Read, Resource::Group(group))?;
        offsets
            .iter()
            .try_for_each(|it| self.guard.check(Read, Resource::Topic(&it.offset.topic)))?;
        self.call(|coordinator, producer| coordinator.add_offsets(producer, group, offsets))
    }

    /// Returns once the outcome is on disk and readers see it. Repeating the call does nothing.
    pub fn end(&self, outcome: TransactionOutcome) -> Result {
        self.call(|coordinator, producer| coordinator.end(producer, outcome))
    }

    /// [`Self::end`], which also starts the next epoch and returns it.
    pub fn end_epoch(&self, outcome: TransactionOutcome) -> Result<ProducerEpoch> {
        self.call(|coordinator, producer| coordinator.end_epoch(producer, outcome))
    }

    /// A group can be missing too, and a replica fenced. So those errors are the producer's own
    /// only if it is no longer the current one.
    fn call<T>(
        &self,
        call: impl FnOnce(&dyn TransactionCoordinator, Producer<'_>) -> cluster::Result<T>,
    ) -> Result<T> {
        let coordinator = self.guard.transaction_coordinator();
        let is_current = || match coordinator.describe(&self.name) {
            Ok(found) => found.is_some_and(|it| it.producer == self.epoch),
            Err(_) => true,
        };
        call(coordinator, Producer { name: &self.name, epoch: self.epoch }).map_err(|error| {
            explain(error, |error| match error.kind() {
                ErrorKind::NotFound if !is_current() => Error::UnknownProducer,
                ErrorKind::Fenced if !is_current() => Error::FencedProducer,
                _ => Error::Transaction(error),
            })
        })
    }
}

fn explain(error: cluster::Error, refusal: impl FnOnce(lastword::Error) -> Error) -> Error {
    match error {
        cluster::Error::Store(error) => refusal(error),
        error => Error::Coordinator(error),
    }
}

fn explain_implicit(error: Error) -> Error {
    match error {
        Error::Transaction(it) if it.kind() == ErrorKind::NoTransaction => Error::NotInTransaction,
        error => error,
    }
}
