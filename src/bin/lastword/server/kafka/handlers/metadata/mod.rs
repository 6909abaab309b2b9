//! Metadata, and DescribeTopicPartitions, which gives the same in pages.

mod describer;
mod pages;

use super::{RequestContext, cluster, repeated_items::distinct};
use crate::server::kafka::protocol::{codec::Uuid, *};
use describer::Describer;
pub use pages::describe_partitions;

/// Each new topic takes several syncs. A client asks again for those that were left out.
const MAX_NEW_TOPICS: usize = 100;
/// Versions 10 and 11 have the field for an id, but Kafka refuses its use.
const FIRST_VERSION_BY_ID: i16 = 12;

pub fn describe(cx: &RequestContext, request: MetadataRequest) -> MetadataResponse {
    let (broker, version) = (&cx.broker, cx.header.version);
    let brokers = cx.brokers();
    let names_topics = request.topics.as_ref().is_some_and(|topics| !topics.is_empty());
    let mut describer = Describer {
        broker,
        brokers: &brokers,
        creations_left: None,
        with_operations: request.include_topic_authorized_operations,
    };
    // Version 0 has no null, and asks for all topics with an empty list.
    let topics = match request.topics.filter(|topics| version > 0 || !topics.is_empty()) {
        None => {
            let all = broker.service.topics.names().into_iter().map(|it| describer.by_name(it));
            // One may have been deleted since it was listed.
            all.filter(|it| it.error_code != Code::UNKNOWN_TOPIC_OR_PARTITION).collect()
        }
        Some(topics) if version < FIRST_VERSION_BY_ID && topics.iter().any(is_by_id) => {
            let refuse = |RequestedTopic { topic_id, name }| {
                let (error_code, name) = (Code::INVALID_REQUEST, name.or(Some(String::new())));
                TopicMetadata { error_code, name, topic_id, ..Default::default() }
            };
            topics.into_iter().map(refuse).collect()
        }
        Some(topics) => {
            let create = broker.service.store_config().auto_create_topics
                && request.allow_auto_topic_creation;
            describer.creations_left = create.then_some(MAX_NEW_TOPICS);
            let key =
                |it: &RequestedTopic| (it.topic_id, it.name.clone().filter(|_| !is_by_id(it)));
            let describe = |topic: RequestedTopic| match topic.name {
                Some(name) if topic.topic_id == Uuid::NONE => describer.by_name(name),
                _ => describer.by_id(topic.topic_id),
            };
            distinct(topics, key).into_iter().map(describe).collect()
        }
    };
    let cluster_authorized_operations =
        cluster::authorized_operations(broker, request.include_cluster_authorized_operations);
    // librdkafka's transactions hang once their group's coordinator has been left out. Admin clients,
    // which call every broker that is listed, name no topics when they ask for those.
    let down = brokers.down.into_iter().filter(|_| names_topics);
    MetadataResponse {
        brokers: brokers.up.into_iter().chain(down).collect(),
        cluster_id: Some(brokers.cluster_id),
        controller_id: brokers.controller,
        topics,
        cluster_authorized_operations,
        ..Default::default()
    }
}

/// Clients send an empty name or none with an id.
fn is_by_id(topic: &RequestedTopic) -> bool {
    topic.topic_id != Uuid::NONE || topic.name.is_none()
}
