//! The requests about the cluster as a whole.

use std::collections::{HashMap, HashSet};
use std::path;

use lastword::QueueCounters;

use super::brokers::Brokers;
use super::{Broker, RequestContext};
use crate::model::Operation::DescribeConfigs;
use crate::process::usage;
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

const CONTROLLER_ENDPOINT: i8 = 2;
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
    let Brokers { cluster_id, controller, up, down, .. } = cx.brokers();
    let describe = |is_fenced| {
        move |BrokerMetadata { node_id: broker_id, host, port, rack }| DescribedBroker {
            broker_id,
            host,
            port,
            rack,
            is_fenced,
        }
    };
    let fenced = down.into_iter().filter(|_| request.include_fenced_brokers).map(describe(true));
    DescribeClusterResponse {
        cluster_id,
        controller_id: controller,
        brokers: up.into_iter().map(describe(false)).chain(fenced).collect(),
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
