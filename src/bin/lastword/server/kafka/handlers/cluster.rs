//! The requests about the cluster as a whole.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::path;

use lastword::QueueCounters;

use super::{Broker, NODE_ID, RequestContext};
use crate::model::Operation::{Alter, Describe, DescribeConfigs};
use crate::process::usage;
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

pub const CLUSTER_ID: &str = "lastword";

const CONTROLLER_ENDPOINT: i8 = 2;
/// Preferred and unclean.
const ELECTION_TYPES: RangeInclusive<i8> = 0..=1;
const MATCH_NAME: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

/// A caller who may not describe the cluster is told of no operation at all.
pub fn authorized_operations(broker: &Broker, requested: bool) -> i32 {
    if requested && !broker.service.guard.sees(Resource::Cluster) {
        return 0;
    }
    broker.authorized_operations(requested, Resource::Cluster)
}

pub fn describe(cx: &RequestContext, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let refuse = |error_code, text: &str| DescribeClusterResponse {
        error_code,
        error_message: Some(text.into()),
        ..Default::default()
    };
    match request.endpoint_type {
        BROKER_ENDPOINT => {}
        CONTROLLER_ENDPOINT => {
            return refuse(Code::MISMATCHED_ENDPOINT_TYPE, "this is a broker, not a controller");
        }
        _ => return refuse(Code::UNSUPPORTED_ENDPOINT_TYPE, "the type of endpoint is unknown"),
    }
    let (host, port) = (cx.session.address.host.clone(), cx.session.address.port.into());
    DescribeClusterResponse {
        cluster_id: CLUSTER_ID.into(),
        controller_id: NODE_ID,
        brokers: vec![DescribedBroker { broker_id: NODE_ID, host, port, ..Default::default() }],
        cluster_authorized_operations: authorized_operations(
            &cx.broker,
            request.include_cluster_authorized_operations,
        ),
        ..Default::default()
    }
}

/// The store's directory is the only one. What does not exist is left out, as in Kafka.
pub fn describe_log_dirs(
    cx: &RequestContext,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let (service, dir) = (&cx.broker.service, &cx.broker.config.dir);
    let free_bytes = match service.admin.counters() {
        Ok(counters) => counters.free_bytes,
        Err(it) => return DescribeLogDirsResponse { error_code: it.into(), ..Default::default() },
    };
    let wanted = request.topics.map(|topics| {
        let mut wanted = HashMap::<_, HashSet<_>>::new();
        topics.into_iter().for_each(|it| wanted.entry(it.name).or_default().extend(it.partitions));
        wanted
    });
    let sizes = |name: String| {
        let only = wanted.as_ref().map_or(Some(None), |all| all.get(&name).map(Some))?;
        let size = |queue: QueueCounters| {
            let partition_index = i32::try_from(queue.queue).ok()?;
            let size = PartitionSize {
                partition_index,
                partition_size: signed(Some(queue.bytes)),
                ..Default::default()
            };
            only.is_none_or(|it| it.contains(&partition_index)).then_some(size)
        };
        let partitions =
            Vec::from_iter(service.topics.counters(&name).ok()?.into_iter().filter_map(size));
        (!partitions.is_empty()).then_some(ByTopic { name, partitions })
    };
    let result = LogDir {
        error_code: Code::NONE,
        log_dir: path::absolute(dir).as_ref().unwrap_or(dir).display().to_string(),
        topics: service.topics.names().into_iter().filter_map(sizes).collect(),
        total_bytes: signed(usage::file_system_bytes(dir)),
        usable_bytes: signed(free_bytes),
    };
    DescribeLogDirsResponse { results: vec![result], ..Default::default() }
}

/// -1 means unknown.
fn signed(bytes: Option<u64>) -> i64 {
    bytes.map_or(-1, |bytes| bytes.try_into().unwrap_or(i64::MAX))
}

/// Every partition has the only leader that it can have.
pub fn elect_leaders(cx: &RequestContext, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let service = &cx.broker.service;
    let error_code = match service.guard.check(Alter, Resource::Cluster) {
        Ok(()) if ELECTION_TYPES.contains(&request.election_type) => Code::NONE,
        Ok(()) => Code::INVALID_REQUEST,
        Err(denied) => denied.into(),
    };
    let elect = |topic: &str, partition_id| {
        let error_code = match error_code {
            // The answer for a hidden topic is true, and does not tell whether it exists.
            Code::NONE if !service.guard.sees(Resource::Topic(topic)) => Code::ELECTION_NOT_NEEDED,
            Code::NONE => match cx.broker.queue(Describe, topic, partition_id) {
                Ok(_) => Code::ELECTION_NOT_NEEDED,
                Err(error) => error.code,
            },
            // Version 0 has no code for the whole request.
            refused => refused,
        };
        ElectionResult { partition_id, error_code, error_message: None }
    };
    // An election for all partitions reports only those that needed one.
    let topics = map_partitions(request.topic_partitions.unwrap_or_default(), elect);
    ElectLeadersResponse { error_code, topics, ..Default::default() }
}

/// With one broker no replica can move.
pub fn list_reassignments(
    cx: &RequestContext,
    _: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let checked = cx.broker.service.guard.check(Describe, Resource::Cluster);
    let (error_code, error_message) = code_and_message(checked.map_err(ApiError::from));
    ListPartitionReassignmentsResponse { error_code, error_message, ..Default::default() }
}

/// There are no quotas, so any valid filter finds none.
pub fn describe_quotas(
    cx: &RequestContext,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let allowed = cx.broker.service.guard.check(DescribeConfigs, Resource::Cluster);
    let checked = allowed.map_err(ApiError::from).and_then(|()| check_filters(&request.components));
    let entries = checked.is_ok().then(Vec::new);
    let (error_code, error_message) = code_and_message(checked);
    DescribeClientQuotasResponse { error_code, error_message, entries, ..Default::default() }
}

fn check_filters(filters: &[QuotaFilter]) -> ApiResult {
    let mut types = HashSet::new();
    for QuotaFilter { entity_type, match_type, name } in filters {
        if entity_type.is_empty() || !types.insert(entity_type.as_str()) {
            return Err(Code::INVALID_REQUEST.error("a type of entity is empty or repeated"));
        }
        if !matches!(entity_type.as_str(), "user" | "client-id" | "ip") {
            return Err(Code::UNSUPPORTED_VERSION.error("an entity is a user, client-id or ip"));
        }
        if !matches!((*match_type, name), (MATCH_NAME, Some(_)) | (MATCH_DEFAULT | MATCH_ANY, None))
        {
            return Err(
                Code::INVALID_REQUEST.error("an exact match needs a name, and no other takes one")
            );
        }
    }
    if types.contains("ip") && types.len() > 1 {
        return Err(Code::INVALID_REQUEST.error("an ip cannot be combined with another entity"));
    }
    Ok(())
}
