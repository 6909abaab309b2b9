//! What a client asks before it starts: versions, topics and coordinators.

use std::collections::BTreeSet;

use lastword::{ErrorKind, Store, Topic};

use super::errors::invalid_as;
use super::{Broker, NODE, distinct, topics};
use crate::server::Address;
use crate::server::settings::TopicSettings;
use crate::server::wire::admin::*;
use crate::server::wire::code::{Code, Refusal};
use crate::server::wire::groups::{FindCoordinatorRequest, FindCoordinatorResponse};
use crate::server::wire::{Api, Header};

/// librdkafka rejects a whole response in which one topic has more partitions.
const MAX_PARTITIONS: u32 = 100_000;
/// Each new topic takes several syncs. A client asks again for those that were left out.
const MAX_NEW_TOPICS: usize = 100;

pub fn api_versions(header: &Header) -> ApiVersionsResponse {
    let range = |api: &Api| {
        let (min_version, max_version) = api.versions().into_inner();
        ApiRange { api_key: api.key(), min_version, max_version }
    };
    ApiVersionsResponse {
        error_code: if header.is_supported() { Code::NONE } else { Code::UNSUPPORTED_VERSION },
        api_keys: Api::ALL.iter().map(range).collect(),
        ..Default::default()
    }
}

pub fn coordinator(address: Address, request: &FindCoordinatorRequest) -> FindCoordinatorResponse {
    let refusal = match request.key_type {
        0 => {
            let (host, port) = (address.host, address.port.into());
            return FindCoordinatorResponse { node_id: NODE, host, port, ..Default::default() };
        }
        1 => Refusal::no_transactions().logged("coordinate", &request.key),
        _ => Code::INVALID_REQUEST.because("only classic groups have a coordinator"),
    };
    let (error_code, error_message) = Refusal::fields(Err(refusal));
    FindCoordinatorResponse { error_code, error_message, ..Default::default() }
}

pub fn describe(
    broker: &Broker,
    address: Address,
    version: i16,
    request: MetadataRequest,
) -> MetadataResponse {
    // Version 0 has no null, and asks for all topics with an empty list.
    let (names, create) = match request.topics.filter(|names| version > 0 || !names.is_empty()) {
        // Only a store that is closed cannot list its topics.
        None => (broker.store.topic_names().unwrap_or_default(), false),
        Some(named) => (
            distinct(named.into_iter().map(|topic| topic.name).collect()),
            broker.store.config().auto_create_topics && request.allow_auto_topic_creation,
        ),
    };
    let mut finder = Finder { store: &broker.store, allowance: create.then_some(MAX_NEW_TOPICS) };
    let topic_authorized_operations =
        operations(request.include_topic_authorized_operations, TOPIC_OPERATIONS);
    let describe = |name: String| {
        let topic = TopicMetadata { name, topic_authorized_operations, ..Default::default() };
        match finder.find(&topic.name).and_then(|found| partitions(&found)) {
            Ok(partitions) => TopicMetadata { partitions, ..topic },
            Err(refusal) => TopicMetadata { error_code: refusal.code, ..topic },
        }
    };
    let topics = names.into_iter().map(describe).collect();
    let (host, port) = (address.host, address.port.into());
    MetadataResponse {
        brokers: vec![BrokerMetadata { node_id: NODE, host, port, rack: None }],
        cluster_id: Some("lastword".into()),
        controller_id: NODE,
        topics,
        cluster_authorized_operations: operations(
            request.include_cluster_authorized_operations,
            CLUSTER_OPERATIONS,
        ),
        ..Default::default()
    }
}

/// Finds the topics of one request, and makes those that are missing.
struct Finder<'a> {
    store: &'a Store,
    /// How many more it may make, if the client and the store both allow any.
    allowance: Option<usize>,
}

impl Finder<'_> {
    fn find(&mut self, name: &str) -> Result<Topic, Refusal> {
        Store::validate_topic_name(name).map_err(invalid_as(Code::INVALID_TOPIC))?;
        let (store, found) = (self.store, self.store.topic(name));
        let is_missing = found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let allowance =
            self.allowance.as_mut().filter(|_| is_missing && !topics::is_internal(name));
        let Some(allowance) = allowance else { return Ok(found?) };
        let later = || Code::LEADER_NOT_AVAILABLE.because("it will be made at a later request");
        *allowance = allowance.checked_sub(1).ok_or_else(later)?;
        match topics::make(store, name, TopicSettings::new(store.config())) {
            // Another client made it first.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(store.topic(name)?),
            made => Ok(made?),
        }
    }
}

/// Clients count partitions from 0 with no holes, so a number with no queue is listed as a
/// partition with no leader.
fn partitions(topic: &Topic) -> Result<Vec<PartitionMetadata>, Refusal> {
    let numbers: BTreeSet<u32> = topic.queues()?.iter().map(|queue| queue.number()).collect();
    let count = numbers.last().map_or(0, |last| last.saturating_add(1));
    if count > MAX_PARTITIONS {
        let reason = format!("Kafka's clients need queue numbers below {MAX_PARTITIONS}");
        return Err(Code::INVALID_TOPIC.because(reason).logged("describe", topic.name()));
    }
    let describe = |number: u32| {
        let partition = PartitionMetadata { partition_index: number as i32, ..Default::default() };
        if numbers.contains(&number) {
            let (replica_nodes, isr_nodes) = (vec![NODE], vec![NODE]);
            PartitionMetadata { leader_id: NODE, replica_nodes, isr_nodes, ..partition }
        } else {
            PartitionMetadata { error_code: Code::LEADER_NOT_AVAILABLE, ..partition }
        }
    };
    Ok((0..count).map(describe).collect())
}
