//! Transactional producers, from any node.

use std::sync::Arc;
use std::time::Duration;

use lastword::{ErrorKind, ProducerEpoch, TransactionId};

use super::super::metadata::{Applied, ProducerChange, ProducerCommand, TransactionCommand};
use super::super::replication::{Leadership, Replicas};
use super::super::{Error, MemberId, Result};
use super::await_markers;

const MAX_NAME_BYTES: usize = i16::MAX as usize;

/// A call that fails with [`Error::Moved`] belongs at the producer's [coordinator](Self::coordinator).
/// After [`Error::Unavailable`] it may have happened, and does no harm if it is repeated.
pub struct Producers {
    replicas: Arc<Replicas>,
}

impl Producers {
    pub(super) fn new(replicas: &Arc<Replicas>) -> Self {
        Self { replicas: Arc::clone(replicas) }
    }

    /// The node that has served a producer, while that is up. Any other may take it over then.
    pub fn coordinator(&self, name: &str) -> Option<MemberId> {
        let consensus = &self.replicas.consensus;
        consensus.read(|it| it.transactions.producers.get(name)?.coordinator(&it.topology))
    }

    /// As [`Store::init_producer`](lastword::Store::init_producer).
    pub async fn init(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch> {
        let limit = self.replicas.topology().config.value.transaction_max_timeout.as_millis();
        let invalid = |text| Err(Error::refused(ErrorKind::InvalidInput, text));
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return invalid(format!(
                "a transactional producer's name is 1 to {MAX_NAME_BYTES} bytes"
            ));
        }
        if !(1..=limit).contains(&timeout.as_millis()) {
            return invalid(format!(
                "a transaction's timeout must be from 1 to {limit} ms (transaction.max.timeout.ms)"
            ));
        }
        let (via, random) = (self.replicas.me, self.replicas.host.random());
        self.change(name, ProducerChange::Init { via, timeout, last, random }).await
    }

    /// Returns the producer's epoch, once all its decided transactions have their markers.
    pub async fn change(&self, name: &str, change: ProducerChange) -> Result<ProducerEpoch> {
        let command = ProducerCommand { name: name.into(), change };
        let command = TransactionCommand::Producer(Box::new(command));
        let propose = || self.replicas.consensus.propose(command.clone());
        let applied = match propose().await {
            Err(error) if error.kind() == Some(ErrorKind::InUse) => {
                self.await_end(name).await.map_err(|_| error)?;
                propose().await
            }
            applied => applied,
        };
        let Applied::Producer(epoch) = applied.map_err(Error::repeatable)? else {
            return Err(Error::unavailable("the controller has answered another request"));
        };
        self.await_end(name).await.map(|()| epoch)
    }

    async fn await_end(&self, name: &str) -> Result {
        let consensus = &self.replicas.consensus;
        match consensus.read(|state| Some(state.transactions.producers.get(name)?.transaction)) {
            Some(id) if !await_markers(consensus, id).await => {
                Err(Error::unavailable("the transaction has ended, but a queue lacks its marker"))
            }
            _ => Ok(()),
        }
    }

    /// The transaction to which a batch belongs. Ask inside [`Leadership::write`], so that no part
    /// follows its marker. This node may be behind, so ask again after a sync if it is refused.
    pub fn admit(
        &self,
        leadership: &Leadership,
        name: &str,
        epoch: ProducerEpoch,
    ) -> Result<TransactionId> {
        self.replicas.consensus.read(|it| it.transactions.admit(name, epoch, leadership.at.queue))
    }
}
