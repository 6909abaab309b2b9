//! Who keeps the producers' state: the store of a single node, or a cluster's metadata.

use std::time::Duration;

use lastword::{ProducerDescription, ProducerEpoch, Queue, Store};
use lastword::{TransactionOutcome, TransactionState};

use super::EpochOffset;
use crate::server::cluster::Result;

/// One epoch of a transactional producer.
#[derive(Clone, Copy)]
pub struct Producer<'a> {
    pub name: &'a str,
    pub epoch: ProducerEpoch,
}

/// How a queue or a group comes into a transaction.
#[derive(Clone, Copy)]
pub enum Addition {
    Explicit,
    /// A write needs it. That is refused in an epoch that has outlived a transaction, to which the
    /// write may belong.
    Implicit,
}

/// As [`ProducerDescription`].
pub struct ProducerInfo {
    pub name: String,
    pub producer: ProducerEpoch,
    pub timeout: Duration,
    pub state: TransactionState,
    /// Whether the transaction that has ended still lacks markers.
    pub is_ending: bool,
    pub began: Option<i64>,
    pub queues: Vec<(String, u32)>,
}

/// Its calls block, and are those of the library's [`TransactionalProducer`](lastword::TransactionalProducer).
pub trait TransactionCoordinator {
    fn init(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch>;

    fn add_queues(&self, producer: Producer<'_>, queues: &[&Queue], addition: Addition) -> Result;

    fn add_group(&self, producer: Producer<'_>, group: &str, addition: Addition) -> Result;

    fn add_offsets(&self, producer: Producer<'_>, group: &str, offsets: &[EpochOffset]) -> Result;

    fn end(&self, producer: Producer<'_>, outcome: TransactionOutcome) -> Result;

    fn end_epoch(
        &self,
        producer: Producer<'_>,
        outcome: TransactionOutcome,
    ) -> Result<ProducerEpoch>;

    fn describe(&self, name: &str) -> Result<Option<ProducerInfo>>;

    /// Those that this node coordinates, in order of name.
    fn list(&self) -> Result<Vec<ProducerInfo>>;
}

impl From<ProducerDescription> for ProducerInfo {
    fn from(it: ProducerDescription) -> Self {
        let ProducerDescription { name, producer, timeout, state, began, queues, .. } = it;
        Self { name, producer, timeout, state, is_ending: false, began, queues }
    }
}

impl TransactionCoordinator for Store {
    fn init(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch> {
        Ok(self.init_producer(name, timeout, last)?.epoch())
    }

    fn add_queues(&self, producer: Producer<'_>, queues: &[&Queue], addition: Addition) -> Result {
        let (producer, queues) =
            (self.producer(producer.name, producer.epoch), queues.iter().copied());
        Ok(match addition {
            Addition::Explicit => producer.add_queues(queues),
            Addition::Implicit => producer.add_queues_implicitly(queues),
        }?)
    }

    fn add_group(&self, producer: Producer<'_>, group: &str, addition: Addition) -> Result {
        let (producer, group) = (self.producer(producer.name, producer.epoch), self.group(group)?);
        Ok(match addition {
            Addition::Explicit => producer.add_group(&group),
            Addition::Implicit => producer.add_group_implicitly(&group),
        }?)
    }

    fn add_offsets(&self, producer: Producer<'_>, group: &str, offsets: &[EpochOffset]) -> Result {
        let offsets = &Vec::from_iter(offsets.iter().map(|it| it.offset.clone()));
        Ok(self
            .producer(producer.name, producer.epoch)
            .add_offsets(&self.group(group)?, offsets)?)
    }

    fn end(&self, producer: Producer<'_>, outcome: TransactionOutcome) -> Result {
        let producer = self.producer(producer.name, producer.epoch);
        Ok(match outcome {
            TransactionOutcome::Committed => producer.commit(),
            TransactionOutcome::Aborted => producer.abort(),
        }?)
    }

    fn end_epoch(
        &self,
        producer: Producer<'_>,
        outcome: TransactionOutcome,
    ) -> Result<ProducerEpoch> {
        Ok(self.producer(producer.name, producer.epoch).end_epoch(outcome)?.epoch())
    }

    fn describe(&self, name: &str) -> Result<Option<ProducerInfo>> {
        Ok(self.describe_producer(name)?.map(Into::into))
    }

    fn list(&self) -> Result<Vec<ProducerInfo>> {
        Ok(self.describe_producers()?.into_iter().map(Into::into).collect())
    }
}
