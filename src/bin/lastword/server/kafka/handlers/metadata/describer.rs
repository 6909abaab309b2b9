//! One topic's metadata: its id, and who leads its partitions.

use lastword::TopicId;

use super::super::brokers::{Brokers, broker_id, broker_ids};
use super::super::{Broker, topics::INTERNAL_TOPICS};
use crate::server::kafka::protocol::{codec::Uuid, *};
use crate::server::service::{self, Placement, Resource};

/// librdkafka rejects a whole response in which one topic has more partitions.
const MAX_PARTITIONS: u32 = 100_000;

pub struct Describer<'a> {
    pub broker: &'a Broker,
    pub brokers: &'a Brokers,
    /// `None` if missing topics are not to be created.
    pub creations_left: Option<usize>,
    pub with_operations: bool,
}

impl Describer<'_> {
    pub fn by_name(&mut self, name: String) -> TopicMetadata {
        let found = self.find_or_create(&name);
        self.describe(name, found)
    }

    pub fn by_id(&self, topic_id: Uuid) -> TopicMetadata {
        let (topics, id) = (&self.broker.service.topics, TopicId(topic_id.0));
        let error_code = match topics.name_of(id) {
            Ok(Some(name)) => match topics.layout(&name) {
                Ok(layout) if layout.0 == id => return self.describe(name, Ok(layout)),
                Ok(_) | Err(service::Error::UnknownTopic) => Code::UNKNOWN_TOPIC_ID,
                Err(error) => error.into(),
            },
            Ok(None) => Code::UNKNOWN_TOPIC_ID,
            Err(error) => error.into(),
        };
        TopicMetadata { error_code, topic_id, ..Default::default() }
    }

    fn find_or_create(&mut self, name: &str) -> Result<(TopicId, Vec<u32>), Code> {
        let topics = &self.broker.service.topics;
        match topics.layout(name) {
            Err(denied @ service::Error::Denied(_)) => Err(denied.into()),
            Err(error) => {
                service::check_topic_name(name)?;
                let is_missing = matches!(error, service::Error::UnknownTopic);
                let may_create = is_missing && !INTERNAL_TOPICS.contains(&name);
                let left = self.creations_left.as_mut().filter(|_| may_create).ok_or(error)?;
                topics.check_may_create(name)?;
                *left = left.checked_sub(1).ok_or(Code::LEADER_NOT_AVAILABLE)?;
                topics.create_if_missing(name)?;
                Ok(topics.layout(name)?)
            }
            Ok(layout) => Ok(layout),
        }
    }

    fn describe(&self, name: String, found: Result<(TopicId, Vec<u32>), Code>) -> TopicMetadata {
        let described =
            found.and_then(|(id, queues)| Ok((Uuid(id.0), self.partitions(&name, &queues)?)));
        let error_code = described.as_ref().err().copied().unwrap_or_default();
        let (topic_id, partitions) = described.unwrap_or_default();
        let requested = self.with_operations && error_code != Code::TOPIC_AUTHORIZATION_FAILED;
        TopicMetadata {
            error_code,
            topic_authorized_operations: self
                .broker
                .authorized_operations(requested, Resource::Topic(&name)),
            name: Some(name),
            topic_id,
            is_internal: false,
            partitions,
        }
    }

    /// `numbers` are those of the topic's queues, in ascending order.
    fn partitions(&self, name: &str, numbers: &[u32]) -> Result<Vec<PartitionMetadata>, Code> {
        let count = numbers.last().map_or(0, |last| last.saturating_add(1));
        if count > MAX_PARTITIONS {
            let reason = format!("Kafka's clients need queue numbers below {MAX_PARTITIONS}");
            return Err(Code::INVALID_TOPIC.error(reason).logged("describe", name).code);
        }
        let (placements, me) = (self.broker.service.topics.placements(name)?, self.brokers.me);
        let alone = || PartitionMetadata {
            leader_id: me,
            replica_nodes: vec![me],
            isr_nodes: vec![me],
            ..Default::default()
        };
        let describe = |number: u32| {
            let found = match &placements {
                Some(placements) => placements.get(number).map(|it| self.placed(it)),
                None => numbers.binary_search(&number).is_ok().then(alone),
            };
            // Clients count partitions from 0 with no holes, so a hole is a partition with no leader.
            let partition = found.unwrap_or_default();
            let error_code =
                if partition.leader_id < 0 { Code::LEADER_NOT_AVAILABLE } else { Code::NONE };
            PartitionMetadata { partition_index: number as i32, error_code, ..partition }
        };
        Ok((0..count).map(describe).collect())
    }

    fn placed(&self, it: Placement) -> PartitionMetadata {
        let leader = it.leader.map(broker_id).filter(|id| self.brokers.get(*id).is_some());
        PartitionMetadata {
            leader_id: leader.unwrap_or(-1),
            leader_epoch: it.epoch.cast_signed(),
            replica_nodes: broker_ids(it.replicas),
            isr_nodes: broker_ids(it.in_sync),
            offline_replicas: broker_ids(it.offline),
            ..Default::default()
        }
    }
}
