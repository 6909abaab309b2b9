//! Operations on transactional producers and their transactions.

use std::time::Duration;

use lastword::{ErrorKind, GroupOffset, ProducerDescription, ProducerEpoch, Store};
use lastword::{TransactionOutcome, TransactionalProducer};

use super::{Error, QueueHandle, Result};

#[derive(Clone, Debug)]
pub struct Transactions(pub(super) Store);

/// One epoch of a transactional producer. It writes with [`QueueHandle::append`].
pub struct ProducerHandle {
    producer: TransactionalProducer,
    store: Store,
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
        let producer = self.0.init_producer(name, timeout, last);
        producer.map(|it| it.epoch()).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput if is_allowed => Error::InvalidProducerName(error),
            ErrorKind::InvalidInput => Error::InvalidTransactionTimeout(error),
            ErrorKind::Fenced if last.is_some() => Error::FencedProducer,
            _ => Error::Transaction(error),
        })
    }

    /// Nothing is checked until the handle is used.
    pub fn producer(&self, name: &str, epoch: ProducerEpoch) -> ProducerHandle {
        ProducerHandle { producer: self.0.producer(name, epoch), store: self.0.clone() }
    }

    /// In order of name.
    pub fn list(&self) -> Result<Vec<ProducerDescription>> {
        self.0.describe_producers().map_err(Error::Transaction)
    }

    pub fn describe(&self, name: &str) -> Result<Option<ProducerDescription>> {
        self.0.describe_producer(name).map_err(Error::Transaction)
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
        self.explain(self.producer.add_queues(queues.iter().map(|it| &it.queue)))
    }

    /// Lets its transaction commit offsets for a group, and begins one if none is open.
    pub fn add_group(&self, group: &str) -> Result {
        self.explain(self.store.group(group).and_then(|it| self.producer.add_group(&it)))
    }

    /// Stores offsets that become the group's when its transaction commits.
    pub fn add_offsets(&self, group: &str, offsets: &[GroupOffset]) -> Result {
        self.explain(self.store.group(group).and_then(|it| self.producer.add_offsets(&it, offsets)))
    }

    /// Returns once the outcome is on disk and readers see it. Repeating the call does nothing.
    pub fn end(&self, outcome: TransactionOutcome) -> Result {
        self.explain(match outcome {
            TransactionOutcome::Committed => self.producer.commit(),
            TransactionOutcome::Aborted => self.producer.abort(),
        })
    }

    /// A group can be missing too, and a replica fenced. So those errors are the producer's own
    /// only if it is no longer the current one.
    fn explain(&self, result: lastword::Result<()>) -> Result {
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
