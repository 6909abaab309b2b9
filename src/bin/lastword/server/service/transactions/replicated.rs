//! Transactional producers in a cluster.

use std::time::Duration;

use lastword::{ProducerEpoch, Queue, TransactionOutcome, TransactionState};

use super::coordinator::{Addition, Producer, ProducerInfo, TransactionCoordinator};
use crate::server::cluster::groups::EpochOffset;
use crate::server::cluster::metadata::{Additions, ProducerChange, State};
use crate::server::cluster::{Node, Result};

fn change(node: &Node, name: &str, change: ProducerChange) -> Result<ProducerEpoch> {
    node.host.block_on(node.producers.change(name, change))
}

fn add(node: &Node, producer: Producer<'_>, added: Additions, addition: Addition) -> Result {
    let via = matches!(addition, Addition::Explicit).then_some(node.replicas.me);
    let (epoch, now) = (producer.epoch, node.replicas.store.now());
    change(node, producer.name, ProducerChange::Add { via, epoch, now, added }).map(drop)
}

impl TransactionCoordinator for Node {
    fn init(
        &self,
        name: &str,
        timeout: Duration,
        last: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch> {
        self.host.block_on(self.producers.init(name, timeout, last))
    }

    fn add_queues(&self, producer: Producer<'_>, queues: &[&Queue], addition: Addition) -> Result {
        // One that has just been deleted takes no batch either.
        let id = |it: &&Queue| {
            Some(self.replicas.state_of(it.topic()).ok()?.queue(it.number()).ok()?.id)
        };
        let added =
            Additions { queues: queues.iter().filter_map(id).collect(), ..Default::default() };
        add(self, producer, added, addition)
    }

    fn add_group(&self, producer: Producer<'_>, group: &str, addition: Addition) -> Result {
        self.replicas.store.group(group)?;
        let added = Additions { groups: [(group.into(), None)].into(), ..Default::default() };
        add(self, producer, added, addition)
    }

    fn add_offsets(&self, producer: Producer<'_>, group: &str, offsets: &[EpochOffset]) -> Result {
        let commit = self.groups.prepare(group, offsets)?;
        let offsets = ProducerChange::AddOffsets { epoch: producer.epoch, commit };
        change(self, producer.name, offsets).map(drop)
    }

    fn end(&self, Producer { name, epoch }: Producer<'_>, outcome: TransactionOutcome) -> Result {
        change(self, name, ProducerChange::End { via: self.replicas.me, epoch, outcome }).map(drop)
    }

    fn end_epoch(
        &self,
        Producer { name, epoch }: Producer<'_>,
        outcome: TransactionOutcome,
    ) -> Result<ProducerEpoch> {
        change(self, name, ProducerChange::EndEpoch { via: self.replicas.me, epoch, outcome })
    }

    fn describe(&self, name: &str) -> Result<Option<ProducerInfo>> {
        self.host.block_on(self.consensus.sync())?;
        Ok(self.consensus.read(|state| describe(state, name)))
    }

    /// Clients join the lists of all nodes, so the first that is up has those with no coordinator.
    fn list(&self) -> Result<Vec<ProducerInfo>> {
        self.replicas.check_quorum()?;
        Ok(self.consensus.read(|state| {
            let first = state.topology.members.iter().find(|(_, it)| it.is_up).map(|(id, _)| *id);
            let own = state.transactions.producers.iter().filter(|(_, producer)| {
                producer.coordinator(&state.topology).or(first) == Some(self.replicas.me)
            });
            own.filter_map(|(name, _)| describe(state, name)).collect()
        }))
    }
}

fn describe(state: &State, name: &str) -> Option<ProducerInfo> {
    let producer = state.transactions.producers.get(name)?;
    let open = state.transactions.open_of(producer);
    let decision = state.transactions.decided.get(&producer.transaction);
    let ended =
        decision.map(|it| it.outcome).or(producer.last_outcome).map(TransactionState::Ended);
    let queues = open.iter().flat_map(|(_, added)| &added.queues);
    let queues = queues.filter_map(|id| state.topology.queue(*id));
    let mut queues = Vec::from_iter(queues.map(|(topic, number, _)| (topic.name.clone(), number)));
    queues.sort_unstable();
    Some(ProducerInfo {
        name: name.into(),
        producer: producer.epoch,
        timeout: producer.timeout,
        state: open.map(|_| TransactionState::Open).or(ended).unwrap_or(TransactionState::Empty),
        is_ending: decision.is_some(),
        began: open.map(|(began, _)| began),
        queues,
    })
}
