//! DescribeTopicPartitions: topics in order of name, a limited number of partitions at a time.

use super::{Describer, RequestContext};
use crate::server::kafka::protocol::*;

/// The default of Kafka's `max.request.partition.size.limit`.
const MAX_PAGE_PARTITIONS: i32 = 2000;

pub fn describe_partitions(
    cx: &RequestContext,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let asks_for_all = request.topics.is_empty();
    let mut names = match asks_for_all {
        true => cx.broker.service.topics.names(),
        false => request.topics.into_iter().map(|topic| topic.name).collect(),
    };
    names.sort_unstable();
    names.dedup();
    let mut response = DescribeTopicPartitionsResponse::default();
    let is_valid = |it: &PartitionCursor| {
        it.partition_index >= 0 && (asks_for_all || names.contains(&it.topic_name))
    };
    if !request.cursor.0.as_ref().is_none_or(is_valid) {
        let error_code = Code::INVALID_REQUEST;
        let refuse = |name| DescribedTopic { error_code, name: Some(name), ..Default::default() };
        response.topics = names.into_iter().filter(|_| !asks_for_all).map(refuse).collect();
        return response;
    }

    let cursor = request.cursor.0.unwrap_or_default();
    let mut room = request.response_partition_limit.clamp(1, MAX_PAGE_PARTITIONS) as usize;
    let brokers = &cx.brokers();
    let mut describer =
        Describer { broker: &cx.broker, brokers, creations_left: None, with_operations: true };
    for topic_name in names.into_iter().filter(|name| *name >= cursor.topic_name) {
        if room == 0 {
            response.next_cursor.0 = Some(PartitionCursor { topic_name, partition_index: 0 });
            break;
        }
        let TopicMetadata {
            error_code,
            name,
            topic_id,
            partitions,
            topic_authorized_operations,
            ..
        } = describer.by_name(topic_name.clone());
        // It has been deleted since it was listed.
        if asks_for_all && error_code == Code::UNKNOWN_TOPIC_OR_PARTITION {
            continue;
        }
        let first = if topic_name == cursor.topic_name { cursor.partition_index } else { 0 };
        let mut rest = partitions.into_iter().skip(first as usize);
        let partitions = Vec::from_iter(rest.by_ref().take(room).map(described));
        room -= partitions.len();
        response.topics.push(DescribedTopic {
            error_code,
            name,
            topic_id,
            is_internal: false,
            partitions,
            topic_authorized_operations,
        });
        if let Some(PartitionMetadata { partition_index, .. }) = rest.next() {
            response.next_cursor.0 = Some(PartitionCursor { topic_name, partition_index });
            break;
        }
    }
    response
}

fn described(it: PartitionMetadata) -> DescribedPartition {
    DescribedPartition {
        error_code: it.error_code,
        partition_index: it.partition_index,
        leader_id: it.leader_id,
        leader_epoch: it.leader_epoch,
        replica_nodes: it.replica_nodes,
        isr_nodes: it.isr_nodes,
        // Java's client cannot read a null here.
        eligible_leader_replicas: Some(Vec::new()),
        last_known_elr: Some(Vec::new()),
        offline_replicas: it.offline_replicas,
    }
}
