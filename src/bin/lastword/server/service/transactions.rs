//! Operations on transactional producers and their transactions.

use std::time::Duration;

use lastword::{ErrorKind, GroupOffset, ProducerDescription, ProducerEpoch, Store};
use lastword::{TransactionOutcome, TransactionalProducer};

use super::{Error, Guard, QueueHandle, Resource, Result};
use crate::model::Operation::{Describe, Read, Write};

#[derive(Clone, Debug)]
pub struct Transactions(pub(super) Guard);

/// One epoch of a transactional producer. It writes with [`QueueHandle::append`].
pub struct ProducerHandle {
    producer: TransactionalProducer,
    store: Store,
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
        let store = self.0.store(Write, Resource::TransactionalId(name))?;
        let producer = store.init_producer(name, timeout, last);
        producer.map(|it| it.epoch()).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput if is_allowed => Error::InvalidProducerName(error),
            ErrorKind::InvalidInput => Error::InvalidTransactionTimeout(error),
            ErrorKind::Fenced if last.is_some() => Error::FencedProducer,
            _ => Error::Transaction(error),
        })
    }

    /// An id for an idempotent producer that has no transactions.
    pub fn init_idempotent(&self) -> Result<ProducerEpoch> {
        self.0.check_may_produce().map(|()| ProducerEpoch { id: super::random_id(), epoch: 0 })
    }

    /// A handle for one request. The epoch is not checked until it is used.
    pub fn producer(&self, name: &str, epoch: ProducerEpoch) -> Result<ProducerHandle> {
        let store = self.0.store(Write, Resource::TransactionalId(name))?.clone();
        Ok(ProducerHandle { producer: store.producer(name, epoch), store, guard: self.0.clone() })
    }

    /// In order of name.
    pub fn list(&self) -> Result<Vec<ProducerDescription>> {
        Ok(self.0.producers()?.into_iter().map(|it| self.without_hidden_topics(it)).collect())
    }

    pub fn describe(&self, name: &str) -> Result<Option<ProducerDescription>> {
        let store = self.0.store(Describe, Resource::TransactionalId(name))?;
        let found = store.describe_producer(name).map_err(Error::Transaction)?;
        Ok(found.map(|it| self.without_hidden_topics(it)))
    }

    fn without_hidden_topics(&self, mut producer: ProducerDescription) -> ProducerDescription {
        producer.queues.retain(|(topic, _)| self.0.sees(Resource::Topic(topic)));
        producer
    }

    /// How long a producer's transaction has been open, if it has one.
    pub fn age(&self, producer: &ProducerDescription) -> Option<Duration> {
        let millis = self.0.now().saturating_sub(producer.began?);
        Some(Duration::from_millis(millis.max(0) as u64))
    }
}

impl ProducerHandle {
    /// Lets its transaction write to these queues, and begins one if none is open.
    pub fn add_queues(&self, queues: &[QueueHandle]) -> Result {
        queues.iter().try_for_each(|queue| queue.check(Write))?;
        self.explain(self.producer.add_queues(queues.iter().map(|it| &it.queue)))
    }

    /// Lets its transaction commit offsets for a group, and begins one if none is open.
    pub fn add_group(&self, group: &str) -> Result {
        self.explain(self.producer.add_group(&self.guard.group(Read, group)?))
    }

    /// [`Self::add_queues`] for a write that has not announced them. It is refused in an epoch that
    /// has outlived a transaction, to which the write may belong.
    pub fn add_queues_implicitly(&self, queues: &[QueueHandle]) -> Result {
        queues.iter().try_for_each(|queue| queue.check(Write))?;
        let added = self.producer.add_queues_implicitly(queues.iter().map(|it| &it.queue));
        self.explain_implicit(added)
    }

    /// The same for [`Self::add_group`].
    pub fn add_group_implicitly(&self, group: &str) -> Result {
        self.explain_implicit(self.producer.add_group_implicitly(&self.guard.group(Read, group)?))
    }

    /// Stores offsets that become the group's when its transaction commits.
    pub fn add_offsets(&self, group: &str, offsets: &[GroupOffset]) -> Result {
        let group = self.guard.group(Read, group)?;
        offsets.iter().try_for_each(|it| self.guard.check(Read, Resource::Topic(&it.topic)))?;
        self.explain(self.producer.add_offsets(&group, offsets))
    }

    /// Returns once the outcome is on disk and readers see it. Repeating the call does nothing.
    pub fn end(&self, outcome: TransactionOutcome) -> Result {
        self.explain(match outcome {
            TransactionOutcome::Committed => self.producer.commit(),
            TransactionOutcome::Aborted => self.producer.abort(),
        })
    }

    /// [`Self::end`], which also starts the next epoch and returns it.
    pub fn end_epoch(&self, outcome: TransactionOutcome) -> Result<ProducerEpoch> {
        self.explain(self.producer.end_epoch(outcome)).map(|next| next.epoch())
    }

    fn explain_implicit(&self, added: lastword::Result<()>) -> Result {
        match added {
            Err(error) if error.kind() == ErrorKind::NoTransaction => Err(Error::NotInTransaction),
            added => self.explain(added),
        }
    }

    /// A group can be missing too, and a replica fenced. So those errors are the producer's own
    /// only if it is no longer the current one.
    fn explain<T>(&self, result: lastword::Result<T>) -> Result<T> {
        let is_current = || match self.store.describe_producer(self.producer.name()) {
            Ok(found) => found.is_some_and(|it| it.producer == self.producer.epoch()),
            Err(_) => true,
        };
        result.map_err(|error| match error.kind() {
            ErrorKind::NotFound if !is_current() => Error::UnknownProducer,
            ErrorKind::Fenced if !is_current() => Error::FencedProducer,
            _ => Error::Transaction(error),
        })
    }
}
