//! Metadata and DescribeTopicPartitions: the topics, and who leads their partitions.

use super::{NODE_ID, RequestContext, repeated_items::distinct, topics::INTERNAL_TOPICS};
use crate::server::kafka::protocol::*;
use crate::server::service::{self, Resource, Topics};

/// librdkafka rejects a whole response in which one topic has more partitions.
const MAX_PARTITIONS: u32 = 100_000;
/// Each new topic takes several syncs. A client asks again for those that were left out.
const MAX_NEW_TOPICS: usize = 100;

pub fn describe(cx: &RequestContext, request: MetadataRequest) -> MetadataResponse {
    let (service, version) = (&cx.broker.service, cx.header.version);
    // Version 0 has no null, and asks for all topics with an empty list.
    let (names, create) = match request.topics.filter(|names| version > 0 || !names.is_empty()) {
        None => (service.topics.names(), false),
        Some(named) => (
            distinct(named.into_iter().map(|topic| topic.name).collect(), String::clone),
            service.store_config().auto_create_topics && request.allow_auto_topic_creation,
        ),
    };
    let mut creations_left = create.then_some(MAX_NEW_TOPICS);
    let describe = |name: String| {
        let requested = request.include_topic_authorized_operations;
        let topic_authorized_operations =
            cx.broker.authorized_operations(requested, Resource::Topic(&name));
        let topic = TopicMetadata { name, topic_authorized_operations, ..Default::default() };
        match partitions(&service.topics, &topic.name, creations_left.as_mut()) {
            Ok(partitions) => TopicMetadata { partitions, ..topic },
            Err(error_code) => TopicMetadata { error_code, ..topic },
        }
    };
    let (host, port) = (cx.session.address.host.clone(), cx.session.address.port.into());
    let cluster_authorized_operations = cx
        .broker
        .authorized_operations(request.include_cluster_authorized_operations, Resource::Cluster);
    MetadataResponse {
        brokers: vec![BrokerMetadata { node_id: NODE_ID, host, port, rack: None }],
        cluster_id: Some("lastword".into()),
        controller_id: NODE_ID,
        topics: names.into_iter().map(describe).collect(),
        cluster_authorized_operations,
        ..Default::default()
    }
}

/// Describes a topic's partitions. A missing topic is created if there are `creations_left`.
fn partitions(
    topics: &Topics,
    name: &str,
    creations_left: Option<&mut usize>,
) -> Result<Vec<PartitionMetadata>, Code> {
    service::check_topic_name(name)?;
    let numbers = match (topics.queue_numbers(name), creations_left) {
        (Err(service::Error::UnknownTopic), Some(left)) if !INTERNAL_TOPICS.contains(&name) => {
            *left = left.checked_sub(1).ok_or(Code::LEADER_NOT_AVAILABLE)?;
            topics.create_if_missing(name)?;
            topics.queue_numbers(name)?
        }
        (found, _) => found?,
    };
    let count = numbers.last().map_or(0, |last| last.saturating_add(1));
    if count > MAX_PARTITIONS {
        let reason = format!("Kafka's clients need queue numbers below {MAX_PARTITIONS}");
        return Err(Code::INVALID_TOPIC.error(reason).logged("describe", name).code);
    }
    // Clients count partitions from 0 with no holes, so a hole is a partition with no leader.
    let describe = |number: u32| {
        let partition = PartitionMetadata { partition_index: number as i32, ..Default::default() };
        if numbers.binary_search(&number).is_err() {
            return PartitionMetadata { error_code: Code::LEADER_NOT_AVAILABLE, ..partition };
        }
        let (replica_nodes, isr_nodes) = (vec![NODE_ID], vec![NODE_ID]);
        PartitionMetadata { leader_id: NODE_ID, replica_nodes, isr_nodes, ..partition }
    };
    Ok((0..count).map(describe).collect())
}

pub fn describe_partitions(
    _: &RequestContext,
    _: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    Default::default()
}
