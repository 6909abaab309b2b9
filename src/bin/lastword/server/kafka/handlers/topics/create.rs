//! CreateTopics.

use std::sync::Arc;

use super::super::{
    Broker, RequestContext, Response, brokers, configs, repeated_items::Duplicates,
};
use super::{METADATA_TOPIC, check_replicas};
use crate::model::Operation::DescribeConfigs;
use crate::server::kafka::protocol::{codec::Uuid, *};
use crate::server::service::settings::{SettingInfo, TopicSettings};
use crate::server::service::{Resource, check_queue_count};

/// The first version whose response has each topic's settings.
const FIRST_WITH_SETTINGS: i16 = 5;
/// The estimated bytes of one topic's settings in a response, built and encoded. The request's own
/// memory covers the values that it gives.
const SETTINGS_FOOTPRINT: usize = 8 << 10;

/// The memory for the response is reserved first, since the request cannot be run a second time.
pub async fn create(cx: RequestContext, request: CreateTopicsRequest) -> Response {
    let broker = Arc::clone(&cx.broker);
    let wanted = if cx.header.version >= FIRST_WITH_SETTINGS { request.topics.len() } else { 0 };
    let described = wanted.min(broker.memory.working.limit_bytes() / 2 / SETTINGS_FOOTPRINT);
    let bytes = described * SETTINGS_FOOTPRINT + cx.memory.bytes();
    let memory = broker.memory.working.reserve(bytes).await;
    let respond = move |broker: &Broker| {
        let creator =
            Creator { broker, validate_only: request.validate_only, descriptions_left: described };
        Ok(memory.attach(cx.header.encode_response(&creator.create_all(request.topics))))
    };
    broker.blocking(respond).await
}

struct Creator<'a> {
    broker: &'a Broker,
    validate_only: bool,
    /// For how many more topics' settings the response has memory.
    descriptions_left: usize,
}

impl Creator<'_> {
    fn create_all(mut self, topics: Vec<NewTopic>) -> CreateTopicsResponse {
        let duplicates = Duplicates::new("a topic", topics.iter().map(|it| it.name.clone()));
        let topics = topics.into_iter().map(|topic| {
            let created = duplicates.check(&topic.name).and_then(|()| self.create(&topic));
            let refused = |ApiError { code, message }| CreatedTopic {
                error_code: code,
                error_message: Some(message),
                ..Default::default()
            };
            CreatedTopic { name: topic.name, ..created.unwrap_or_else(refused) }
        });
        CreateTopicsResponse { topics: topics.collect(), ..Default::default() }
    }

    fn create(&mut self, topic: &NewTopic) -> ApiResult<CreatedTopic> {
        let (topics, settings) = (&self.broker.service.topics, validate(self.broker, topic)?);
        let id =
            (!self.validate_only).then(|| topics.create(&topic.name, &settings)).transpose()?;
        let topic_id = id.map_or(Uuid::NONE, |id| Uuid(id.0));
        let created = CreatedTopic { topic_id, ..Default::default() };
        Ok(match self.admit_description(&topic.name) {
            Ok(()) => CreatedTopic {
                num_partitions: settings.config.queues as i32,
                replication_factor: settings.replicas.placed.into(),
                configs: Some(settings.describe().into_iter().map(to_config).collect()),
                ..created
            },
            Err(topic_config_error_code) => CreatedTopic { topic_config_error_code, ..created },
        })
    }

    fn admit_description(&mut self, name: &str) -> Result<(), Code> {
        if !self.broker.service.guard.allows(DescribeConfigs, Resource::Topic(name)) {
            return Err(Code::TOPIC_AUTHORIZATION_FAILED);
        }
        self.descriptions_left =
            self.descriptions_left.checked_sub(1).ok_or(Code::POLICY_VIOLATION)?;
        Ok(())
    }
}

fn to_config(SettingInfo { entry, read_only, .. }: SettingInfo) -> CreatedConfig {
    CreatedConfig {
        name: entry.name.into(),
        value: Some(entry.value),
        read_only,
        config_source: configs::source_code(entry.source),
        is_sensitive: false,
    }
}

fn validate(broker: &Broker, topic: &NewTopic) -> ApiResult<TopicSettings> {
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
    let replicas = match topic.assignments.is_empty() {
        true => (topic.replication_factor != -1)
            .then(|| topic.replication_factor.try_into().unwrap_or(0)),
        false => Some(brokers::all_ids(&broker.service).len() as u32),
    };
    let mut settings = broker.service.topics.default_settings(replicas)?.with(given)?;
    if let Some(count) = partition_count(broker, topic)? {
        settings.config.queues = count.try_into().unwrap_or(0);
        check_queue_count(settings.config.queues)?;
    }
    Ok(settings)
}

/// `None` asks for the default.
fn partition_count(broker: &Broker, topic: &NewTopic) -> ApiResult<Option<i32>> {
    if topic.assignments.is_empty() {
        return Ok(Some(topic.num_partitions).filter(|count| *count != -1));
    }
    if (topic.num_partitions, topic.replication_factor) != (-1, -1) {
        return Err(Code::INVALID_REQUEST.error(
            "with assignments, the number of partitions and the replication factor must be -1",
        ));
    }
    topic
        .assignments
        .iter()
        .try_for_each(|assigned| check_replicas(broker, &assigned.broker_ids))?;
    let mut numbers: Vec<_> = topic.assignments.iter().map(|it| it.partition_index).collect();
    numbers.sort_unstable();
    let count = numbers.len() as i32;
    if !numbers.into_iter().eq(0..count) {
        return Err(Code::INVALID_REPLICA_ASSIGNMENT.error("partitions must count up from 0"));
    }
    Ok(Some(count))
}
