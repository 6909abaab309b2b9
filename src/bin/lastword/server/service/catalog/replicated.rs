//! Changes to the topics and settings of a cluster.

use lastword::{ErrorKind, Properties, Queue, StoreConfig, Topic, TopicConfig, TopicId};

use super::{Catalog, Error, Removed, Replication, Result, StoreEdit, TopicEdit};
use crate::model::{OnProgress, Progress};
use crate::server::cluster::admin::DEFAULT_REPLICAS;
use crate::server::cluster::metadata::{TopicChange, Topology, TopologyCommand, Versioned};
use crate::server::cluster::upkeep::Compaction;
use crate::server::cluster::{self, Node};

/// Each attempt that fails has lost to another change, so only a flood of those uses them up.
const MAX_ATTEMPTS: usize = 100;

/// Proposes what `plan` makes of the latest metadata, and plans again if that has changed meanwhile.
pub fn until_unchanged(
    node: &Node,
    mut plan: impl FnMut(&Topology) -> Result<Option<TopologyCommand>>,
) -> Result {
    for _ in 0..MAX_ATTEMPTS {
        node.host.block_on(node.consensus.sync())?;
        let Some(command) = plan(&node.replicas.topology())? else { return Ok(()) };
        match node.host.block_on(node.admin.change(command)) {
            Err(cluster::Error::Moved) => {}
            changed => return Ok(changed?),
        }
    }
    Err(cluster::Error::unavailable("too many other changes are being made at once").into())
}

fn change_topic(node: &Node, topic: &Topic, change: TopicChange) -> Result {
    Ok(node.host.block_on(node.admin.change_topic(topic.id(), change))?)
}

fn replication(node: &Node, wanted: u8) -> Replication {
    let staying = node.replicas.topology().members.values().filter(|it| !it.is_leaving).count();
    Replication { wanted, placed: wanted.min(staying.try_into().unwrap_or(u8::MAX)) }
}

impl Catalog for Node {
    fn plan_replication(&self, count: Option<u32>) -> Result<Replication> {
        let Some(count) = count else { return Ok(replication(self, DEFAULT_REPLICAS)) };
        let most = replication(self, u8::MAX).placed;
        match u8::try_from(count) {
            Ok(count) if (1..=most).contains(&count) => Ok(replication(self, count)),
            _ => Err(Error::InvalidReplicaCount(format!(
                "the replication factor must be from 1 to the number of nodes, which is {most}"
            ))),
        }
    }

    fn replication(&self, topic: &Topic) -> Result<Replication> {
        Ok(replication(self, self.replicas.state_of(topic)?.replicas))
    }

    fn create_topic(
        &self,
        name: &str,
        config: TopicConfig,
        properties: Properties,
        replicas: Replication,
    ) -> Result<TopicId> {
        Ok(self.host.block_on(self.admin.create_topic(
            name,
            config,
            properties,
            replicas.wanted,
        ))?)
    }

    fn delete_topic(&self, name: &str, id: Option<TopicId>) -> Result {
        until_unchanged(self, |topology| {
            let id = id.map_or_else(|| topology.topic(name).map(|it| it.id), Ok)?;
            Ok(Some(TopologyCommand::DeleteTopic(id)))
        })
    }

    fn alter_topic(&self, topic: &Topic, edit: TopicEdit<'_>) -> Result {
        until_unchanged(self, |topology| {
            let old = topology.topic_with_id(topic.id())?;
            let (mut config, mut properties) = (old.config, old.properties.clone());
            edit(&mut config, &mut properties)?;
            config.validate()?;
            if (config.routing, config.queues) != (old.config.routing, old.config.queues) {
                let text = "its routing and its first number of queues cannot be altered";
                return Err(old.error(ErrorKind::InvalidInput, text).into());
            }
            let change =
                TopicChange::Alter { version: old.version, config: Box::new(config), properties };
            Ok(Some(TopologyCommand::ChangeTopic(old.id, Box::new(change))))
        })
    }

    fn alter_store(&self, edit: StoreEdit<'_>) -> Result<StoreConfig> {
        let mut value = StoreConfig::default();
        until_unchanged(self, |Topology { config, .. }| {
            value = config.value;
            edit(&mut value).and_then(|()| value.validate())?;
            Ok(Some(TopologyCommand::Configure(Versioned { version: config.version, value })))
        })?;
        Ok(value)
    }

    fn add_queues(&self, topic: &Topic, numbers: Vec<u32>) -> Result {
        change_topic(self, topic, TopicChange::AddQueues(numbers))
    }

    fn drop_queue(&self, topic: &Topic, number: u32) -> Result {
        change_topic(self, topic, TopicChange::DropQueue(number))
    }

    fn split(&self, topic: &Topic, queue: u32) -> Result<Vec<u32>> {
        Ok(self.host.block_on(self.admin.reshape(topic, &[queue]))?)
    }

    fn merge(&self, topic: &Topic, one: u32, other: u32) -> Result<Vec<u32>> {
        Ok(self.host.block_on(self.admin.reshape(topic, &[one, other]))?)
    }

    fn trim(&self, queue: &Queue, before: u64) -> Result<u64> {
        let (topic, mut last) = (queue.topic(), before);
        for (queue, start) in self.host.block_on(self.trims.plan(topic, queue.number(), before))? {
            change_topic(self, topic, TopicChange::Trim { queue, start })?;
            last = start;
        }
        Ok(last)
    }

    fn compact(&self, topic: &Topic, progress: OnProgress<'_>) -> Result<Removed> {
        let report = |it: &Compaction| progress(Progress { done: it.done, total: it.total });
        let all = self.host.block_on(self.compactions.compact(topic, report))?;
        Ok(Removed { messages: all.messages_removed, bytes: all.bytes_freed })
    }
}
