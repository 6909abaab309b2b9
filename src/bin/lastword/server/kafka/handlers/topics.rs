//! CreateTopics, CreatePartitions, DeleteTopics and DeleteRecords.

use super::{Broker, NODE_ID, repeated_items::Duplicates};
use crate::model::Operation;
use crate::server::kafka::protocol::*;
use crate::server::service::{check_queue_count, settings::TopicSettings};

const METADATA_TOPIC: &str = "__cluster_metadata";
/// The topics in which Kafka keeps its own state. Tools ask for them to see whether they exist.
pub const INTERNAL_TOPICS: [&str; 4] =
    [METADATA_TOPIC, "__consumer_offsets", "__share_group_state", "__transaction_state"];

pub fn create(broker: &Broker, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let duplicates = Duplicates::new("a topic", request.topics.iter().map(|it| it.name.clone()));
    let topics = request.topics.into_iter().map(|topic| {
        let (error_code, error_message) =
            duplicates.apply(&topic.name, || create_one(broker, &topic, request.validate_only));
        CreatedTopic { name: topic.name, error_code, error_message }
    });
    CreateTopicsResponse { topics: topics.collect(), ..Default::default() }
}

fn create_one(broker: &Broker, topic: &NewTopic, validate_only: bool) -> ApiResult {
    // The name is checked first. Programs create their topics at each start, and go on if they
    // exist, even when the settings that they ask for would be rejected.
    broker.service.topics.check_new_name(&topic.name)?;
    if topic.name == METADATA_TOPIC {
        let reason = format_args!("{METADATA_TOPIC:?} is the name of Kafka's own metadata log");
        return Err(Code::INVALID_REQUEST.error(reason));
    }
    if let Some(ConfigEntry { name, .. }) = topic.configs.iter().find(|it| it.value.is_none()) {
        return Err(Code::INVALID_CONFIG.error(format_args!("{name} needs a value")));
    }
    let given = topic.configs.iter().filter_map(|it| Some((&*it.name, it.value.as_deref()?)));
    let mut settings = TopicSettings::new(broker.service.store_config()).with(given)?;
    if let Some(count) = partition_count(topic)? {
        settings.config.queues = count.try_into().unwrap_or(0);
        check_queue_count(settings.config.queues)?;
    }
    if validate_only { Ok(()) } else { Ok(broker.service.topics.create(&topic.name, settings)?) }
}

/// `None` asks for the default.
fn partition_count(topic: &NewTopic) -> ApiResult<Option<i32>> {
    if topic.assignments.is_empty() {
        if !matches!(topic.replication_factor, -1 | 1) {
            return Err(Code::INVALID_REPLICATION_FACTOR
                .error("this is a single node, so the replication factor must be 1"));
        }
        return Ok(Some(topic.num_partitions).filter(|count| *count != -1));
    }
    if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
        return Err(Code::INVALID_REQUEST.error(
            "with assignments, the number of partitions and the replication factor must be -1",
        ));
    }
    topic.assignments.iter().try_for_each(|assigned| check_replicas(&assigned.broker_ids))?;
    let mut numbers: Vec<_> = topic.assignments.iter().map(|it| it.partition_index).collect();
    numbers.sort_unstable();
    let count = numbers.len() as i32;
    if !numbers.into_iter().eq(0..count) {
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.error("partitions must count up from 0"));
    }
    Ok(Some(count))
}

fn check_replicas(brokers: &[i32]) -> ApiResult {
    if brokers != [NODE_ID] {
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.error(format!("the only broker is {NODE_ID}")));
    }
    Ok(())
}

pub fn create_partitions(
    broker: &Broker,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let duplicates = Duplicates::new("a topic", request.topics.iter().map(|it| it.name.clone()));
    let topics = request.topics.into_iter().map(|topic| {
        let (error_code, error_message) =
            duplicates.apply(&topic.name, || grow(broker, &topic, request.validate_only));
        CreatePartitionsResult { name: topic.name, error_code, error_message }
    });
    CreatePartitionsResponse { topics: topics.collect(), ..Default::default() }
}

fn grow(broker: &Broker, topic: &NewPartitions, validate_only: bool) -> ApiResult {
    let topics = &broker.service.topics;
    let added = topics.queues_to_add(&topic.name, topic.count.try_into().unwrap_or(0))?;
    topic.assignments.iter().flatten().try_for_each(|it| check_replicas(&it.broker_ids))?;
    if topic.assignments.as_ref().is_some_and(|assignments| assignments.len() != added.len()) {
        let reason = format!("each of the {} new partitions needs one assignment", added.len());
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.error(reason));
    }
    if validate_only { Ok(()) } else { Ok(topics.add_queues(&topic.name, added)?) }
}

pub fn delete(broker: &Broker, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let duplicates = Duplicates::new("a topic", request.topic_names.iter().cloned());
    let topics = request.topic_names.into_iter().map(|name| {
        let (error_code, error_message) =
            duplicates.apply(&name, || Ok(broker.service.topics.delete(&name)?));
        DeletedTopic { name, error_code, error_message }
    });
    DeleteTopicsResponse { topics: topics.collect(), ..Default::default() }
}

pub fn delete_records(broker: &Broker, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let trim = |topic: &str, DeleteRecordsPartition { partition_index, offset }| {
        // -1 means the end. Any other negative offset becomes one that is out of range.
        let before = (offset != -1).then_some(offset.cast_unsigned());
        let trimmed = broker
            .queue(Operation::Delete, topic, partition_index)
            .and_then(|it| Ok(it.trim(before)?));
        let (low_watermark, error_code) = match trimmed {
            Ok(start) => (start as i64, Code::NONE),
            Err(error) => (-1, error.logged("trim", topic).code),
        };
        DeleteRecordsResult { partition_index, low_watermark, error_code }
    };
    DeleteRecordsResponse { topics: map_partitions(request.topics, trim), ..Default::default() }
}
