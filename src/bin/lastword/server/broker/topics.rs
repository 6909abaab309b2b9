//! Creating, growing, trimming and deleting topics.

use lastword::{CleanupPolicy, ErrorKind, Routing, Store, Topic, TopicConfig};

use super::errors::invalid_as;
use super::repeats::Repeats;
use super::{Broker, NODE};
use crate::server::settings::TopicSettings;
use crate::server::wire::admin::*;
use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::data::*;

const METADATA_TOPIC: &str = "__cluster_metadata";
/// The topics in which Kafka keeps its own state. Tools ask for them to see whether they exist.
const INTERNAL: [&str; 4] =
    [METADATA_TOPIC, "__consumer_offsets", "__share_group_state", "__transaction_state"];

pub fn is_internal(name: &str) -> bool {
    INTERNAL.contains(&name)
}

pub fn make(store: &Store, name: &str, settings: TopicSettings) -> lastword::Result<Topic> {
    store.create_topic_with_properties(name, settings.config, settings.properties)
}

pub fn create(broker: &Broker, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let repeats = Repeats::among(request.topics.iter().map(|topic| topic.name.clone()));
    let answer = |topic: NewTopic| {
        let created = repeats
            .check(&topic.name, "a topic")
            .and_then(|()| create_one(broker, &topic, request.validate_only));
        let (error_code, error_message) = Refusal::fields(created);
        CreatedTopic { name: topic.name, error_code, error_message }
    };
    let topics = request.topics.into_iter().map(answer).collect();
    CreateTopicsResponse { topics, ..Default::default() }
}

fn create_one(broker: &Broker, topic: &NewTopic, dry_run: bool) -> Result<(), Refusal> {
    // The name comes first. Programs create their topics at each start, and go on if they exist,
    // even when what they ask for could not be made.
    check_free(&broker.store, &topic.name)?;
    if let Some(Setting { name, .. }) = topic.configs.iter().find(|it| it.value.is_none()) {
        return Err(Code::INVALID_CONFIG.because(format_args!("{name} needs a value")));
    }
    let given = topic.configs.iter().filter_map(|it| Some((&*it.name, it.value.as_deref()?)));
    let mut settings = TopicSettings::given(broker.store.config(), given)?;
    if let Some(count) = partition_count(topic)? {
        settings.config.queues = queue_count(count)?;
    }
    if !dry_run {
        make(&broker.store, &topic.name, settings)?;
    }
    Ok(())
}

fn check_free(store: &Store, name: &str) -> Result<(), Refusal> {
    Store::validate_topic_name(name).map_err(invalid_as(Code::INVALID_TOPIC))?;
    if !store.topic(name).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Err(Code::TOPIC_ALREADY_EXISTS.because(format_args!("topic {name:?} exists")));
    }
    if name == METADATA_TOPIC {
        let reason = format_args!("{name:?} is the name of Kafka's own metadata log");
        return Err(Code::INVALID_REQUEST.because(reason));
    }
    Ok(())
}

/// `None` asks for the default.
fn partition_count(topic: &NewTopic) -> Result<Option<i32>, Refusal> {
    if topic.assignments.is_empty() {
        if !matches!(topic.replication_factor, -1 | 1) {
            return Err(Code::INVALID_REPLICATION_FACTOR
                .because("this is a single node, so the replication factor must be 1"));
        }
        return Ok(Some(topic.num_partitions).filter(|count| *count != -1));
    }
    if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
        return Err(Code::INVALID_REQUEST.because(
            "with assignments, the number of partitions and the replication factor must be -1",
        ));
    }
    topic.assignments.iter().try_for_each(|assigned| check_replicas(&assigned.broker_ids))?;
    let mut numbers: Vec<_> = topic.assignments.iter().map(|one| one.partition_index).collect();
    numbers.sort_unstable();
    let count = numbers.len() as i32;
    if !numbers.into_iter().eq(0..count) {
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.because("partitions must count up from 0"));
    }
    Ok(Some(count))
}

fn check_replicas(brokers: &[i32]) -> Result<(), Refusal> {
    if brokers != [NODE] {
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.because(format!("the only broker is {NODE}")));
    }
    Ok(())
}

fn queue_count(count: i32) -> Result<u32, Refusal> {
    if count < 1 {
        return Err(Code::INVALID_PARTITIONS.because("a topic needs at least one partition"));
    }
    let config = TopicConfig::default().queues(count.unsigned_abs());
    config.validate().map_err(invalid_as(Code::INVALID_PARTITIONS))?;
    Ok(config.queues)
}

pub fn grow(broker: &Broker, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let repeats = Repeats::among(request.topics.iter().map(|growth| growth.name.clone()));
    let answer = |growth: TopicGrowth| {
        let grown = repeats
            .check(&growth.name, "a topic")
            .and_then(|()| grow_one(broker, &growth, request.validate_only));
        let (error_code, error_message) = Refusal::fields(grown);
        GrownTopic { name: growth.name, error_code, error_message }
    };
    let topics = request.topics.into_iter().map(answer).collect();
    CreatePartitionsResponse { topics, ..Default::default() }
}

fn grow_one(broker: &Broker, growth: &TopicGrowth, dry_run: bool) -> Result<(), Refusal> {
    let topic = broker.topic(&growth.name)?;
    if topic.config().routing != Routing::Manual {
        return Err(Code::INVALID_PARTITIONS
            .because("a topic with routing=key grows by \"lastword topic split\""));
    }
    growth.assignments.iter().flatten().try_for_each(|one| check_replicas(&one.broker_ids))?;
    let wanted = queue_count(growth.count)?;
    let present = topic.queues()?.last().map_or(0, |last| last.number().saturating_add(1));
    if wanted <= present {
        return Err(
            Code::INVALID_PARTITIONS.because(format!("it already has {present} partitions"))
        );
    }
    let added = (wanted - present) as usize;
    if growth.assignments.as_ref().is_some_and(|assignments| assignments.len() != added) {
        let reason = format_args!("each of the {added} new partitions needs one assignment");
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.because(reason));
    }
    if !dry_run {
        (present..wanted).try_for_each(|number| topic.add_queue(number).map(drop))?;
    }
    Ok(())
}

pub fn delete(broker: &Broker, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let repeats = Repeats::among(request.topic_names.iter().cloned());
    let answer = |name: String| {
        let deleted =
            repeats.check(&name, "a topic").and_then(|()| Ok(broker.store.delete_topic(&name)?));
        let (error_code, error_message) = Refusal::fields(deleted);
        DeletedTopic { name, error_code, error_message }
    };
    let topics = request.topic_names.into_iter().map(answer).collect();
    DeleteTopicsResponse { topics, ..Default::default() }
}

pub fn trim(broker: &Broker, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let topics = answer_each(request.topics, |topic, TrimPartition { partition_index, offset }| {
        let (low_watermark, error_code) = match trim_one(broker, topic, partition_index, offset) {
            Ok(start) => (start as i64, Code::NONE),
            Err(refusal) => (-1, refusal.logged("trim", topic).code),
        };
        Trimmed { partition_index, low_watermark, error_code }
    });
    DeleteRecordsResponse { topics, ..Default::default() }
}

fn trim_one(broker: &Broker, topic: &str, partition: i32, offset: i64) -> Result<u64, Refusal> {
    let queue = broker.queue(topic, partition)?;
    if queue.topic().config().cleanup_policy == CleanupPolicy::Compact {
        return Err(Code::POLICY_VIOLATION.because(
            "its cleanup.policy is compact alone, so live keys would go; add delete to the \
             policy, or use \"lastword topic trim\"",
        ));
    }
    let end = queue.offsets()?.end;
    let before = if offset == -1 { Some(end) } else { u64::try_from(offset).ok() };
    let outside = || Code::OFFSET_OUT_OF_RANGE.because(format!("{offset} is not from 0 to {end}"));
    queue.trim(before.filter(|&before| before <= end).ok_or_else(outside)?)?;
    Ok(queue.offsets()?.start)
}
