//! The handle on a transactional producer.

use std::sync::Arc;
use std::time::Duration;

use super::{Group, Queue, Store};
use crate::debug::impl_debug;
use crate::error::{Error, Result};
use crate::format::batch::ProducerSequence;
use crate::format::transaction::{ProducerEpoch, TransactionOutcome};
use crate::group::GroupOffset;
use crate::log::Pending;
use crate::message::NewMessage;
use crate::transaction::{Addition, LockedProducer, ProducerDescription};

/// Kafka's limit on a string.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

/// One epoch of a named producer, whose transactions stay open while it sends. It is for brokers:
/// its calls are Kafka's requests, and its state survives a restart.
///
/// A call fails with [`Fenced`](crate::ErrorKind::Fenced) once the name has a later epoch, and with
/// [`NotFound`](crate::ErrorKind::NotFound) if the name has expired or has another id. The handle
/// clones cheaply, crosses threads, and keeps its store open.
///
/// The names of one transaction's queues and groups, with its offsets and their metadata, may take
/// 1 MiB. A call that would add more fails with [`TooLarge`](crate::ErrorKind::TooLarge).
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(queue)]
/// let producer = store.init_producer("importer", Duration::from_secs(60), None)?;
/// producer.add_queues([&queue])?;
/// producer.submit(&queue, &[NewMessage::new("AAPL", "190.1")], 0)?.wait()?;
/// assert!(topic.get("AAPL")?.is_none());
/// producer.commit()?;
/// assert!(topic.get("AAPL")?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct TransactionalProducer {
    name: Arc<str>,
    epoch: ProducerEpoch,
    store: Store,
}

impl Store {
    /// Starts a new epoch of the producer with this name, durably. That fences its earlier ones, and
    /// aborts a transaction that they have left open. Each of its transactions is aborted, and the
    /// epoch fenced, once it has been open for `timeout`.
    ///
    /// A producer that only wants to go on after an error gives its `last` epoch. It is then fenced
    /// itself if another instance has started, and a repeated call gives the same answer.
    #[doc(alias = "InitProducerId")]
    pub fn init_producer(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<TransactionalProducer> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a transactional producer's name is 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        let epoch = self.inner().transactions.with_producer(name, |it| it.init(timeout, last))?;
        Ok(self.producer(name, epoch))
    }

    /// The handle on an epoch that [`init_producer`](Self::init_producer) has given out, in this run
    /// or an earlier one. Nothing is checked until it is used.
    pub fn producer(&self, name: &str, epoch: ProducerEpoch) -> TransactionalProducer {
        TransactionalProducer { name: name.into(), epoch, store: self.clone() }
    }

    /// All transactional producers, in order of name.
    pub fn describe_producers(&self) -> Result<Vec<ProducerDescription>> {
        self.inner().transactions.describe_producers(None)
    }

    /// The transactional producer of this name, if there is one.
    pub fn describe_producer(&self, name: &str) -> Result<Option<ProducerDescription>> {
        Ok(self.inner().transactions.describe_producers(Some(name))?.pop())
    }
}

impl TransactionalProducer {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its id and its epoch.
    pub fn epoch(&self) -> ProducerEpoch {
        self.epoch
    }

    fn with<T>(&self, work: impl FnOnce(&mut LockedProducer<'_>) -> Result<T>) -> Result<T> {
        self.store.inner().transactions.with_producer(&self.name, work)
    }

    /// Lets its transaction write to these queues, and begins one if none is open. It returns once
    /// that is on disk.
    pub fn add_queues<'a>(&self, queues: impl IntoIterator<Item = &'a Queue>) -> Result<()> {
        self.include_queues(Addition::Explicit, queues)
    }

    /// [`add_queues`](Self::add_queues) on behalf of a write whose producer has not asked for it.
    /// Once a transaction has ended in this epoch, the write may be a delayed one of that. So
    /// adding a queue then fails with [`NoTransaction`](crate::ErrorKind::NoTransaction). It never
    /// does for a producer that ends each transaction with [`end_epoch`](Self::end_epoch).
    pub fn add_queues_implicitly<'a>(
        &self,
        queues: impl IntoIterator<Item = &'a Queue>,
    ) -> Result<()> {
        self.include_queues(Addition::Implicit, queues)
    }

    fn include_queues<'a>(
        &self,
        addition: Addition,
        queues: impl IntoIterator<Item = &'a Queue>,
    ) -> Result<()> {
        let check = |queue: &'a Queue| {
            self.store.check_own(&queue.topic.store(), &queue.log().dir.owner)?;
            Ok((queue.topic.name(), &**queue.log()))
        };
        let logs = queues.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        self.with(|producer| producer.add_queues(self.epoch, addition, &logs))
    }

    /// Lets its transaction commit offsets for a group, and begins one if none is open.
    pub fn add_group(&self, group: &Group) -> Result<()> {
        self.include_group(Addition::Explicit, group)
    }

    /// [`add_group`](Self::add_group) under the rule of
    /// [`add_queues_implicitly`](Self::add_queues_implicitly).
    pub fn add_group_implicitly(&self, group: &Group) -> Result<()> {
        self.include_group(Addition::Implicit, group)
    }

    fn include_group(&self, addition: Addition, group: &Group) -> Result<()> {
        self.store.check_own(&group.store, format_args!("group {:?}", group.name()))?;
        self.with(|producer| producer.add_group(self.epoch, addition, group.name()))
    }

    /// [`Queue::submit`] as a part of its transaction, with this
    /// [`sequence`](crate::ProducerSequence::sequence) number. It is acknowledged only by a sync.
    /// Unless an open transaction includes the queue, it fails with
    /// [`NoTransaction`](crate::ErrorKind::NoTransaction).
    pub fn submit(
        &self,
        queue: &Queue,
        messages: &[NewMessage<'_>],
        sequence: u32,
    ) -> Result<Pending> {
        self.store.check_own(&queue.topic.store(), &queue.log().dir.owner)?;
        let batch = ProducerSequence { id: self.epoch.id, epoch: self.epoch.epoch, sequence };
        self.with(|producer| producer.submit(batch, (&queue.topic.inner, queue.log()), messages))
    }

    /// Has its transaction commit these offsets for a group that it [includes](Self::add_group).
    /// Until then they are [undecided](Group::undecided_offsets). It returns once they are on disk.
    pub fn add_offsets(&self, group: &Group, offsets: &[GroupOffset]) -> Result<()> {
        self.store.check_own(&group.store, format_args!("group {:?}", group.name()))?;
        self.with(|producer| producer.add_offsets(self.epoch, group.name(), offsets))
    }

    /// Commits its transaction, and returns once all of it is on disk and visible. Repeating the
    /// call does nothing. After an error whose [outcome](Error::outcome) is unknown the commit goes
    /// on, and after any other the transaction is still open.
    ///
    /// It first waits for all that was submitted, and fails if any of that was lost and not sent
    /// again. On replicated queues it waits up to 30 seconds for their high watermarks.
    pub fn commit(&self) -> Result<()> {
        self.with(|producer| producer.end(self.epoch, TransactionOutcome::Committed))
    }

    /// Aborts its transaction, durably. Repeating the call does nothing.
    pub fn abort(&self) -> Result<()> {
        self.with(|producer| producer.end(self.epoch, TransactionOutcome::Aborted))
    }

    /// [`commit`](Self::commit) or [`abort`](Self::abort), which also starts the next epoch in the
    /// same write and returns its handle. So no delayed call of this epoch can touch the next
    /// transaction. The next epoch has a new id once the old one's epochs are used up.
    ///
    /// Repeating the call gives the same epoch until another transaction begins, also after a
    /// restart. An abort needs no open transaction, and also succeeds after a timeout.
    #[doc(alias = "KIP-890")]
    pub fn end_epoch(&self, outcome: TransactionOutcome) -> Result<Self> {
        let next = self.with(|producer| producer.end_epoch(self.epoch, outcome))?;
        Ok(Self { epoch: next, ..self.clone() })
    }
}

impl_debug!(TransactionalProducer, |it| { name: it.name, epoch: it.epoch });
