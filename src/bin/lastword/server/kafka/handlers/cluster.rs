//! The requests about the cluster as a whole.

use super::{Broker, RequestContext};
use crate::server::kafka::protocol::*;
use crate::server::service::Resource;

pub const CLUSTER_ID: &str = "lastword";

/// A caller who may not describe the cluster is told of no operation at all.
pub fn authorized_operations(broker: &Broker, requested: bool) -> i32 {
    if requested && !broker.service.guard.sees(Resource::Cluster) {
        return 0;
    }
    broker.authorized_operations(requested, Resource::Cluster)
}

pub fn describe(_: &RequestContext, _: DescribeClusterRequest) -> DescribeClusterResponse {
    Default::default()
}

pub fn describe_log_dirs(_: &RequestContext, _: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    Default::default()
}

pub fn elect_leaders(_: &RequestContext, _: ElectLeadersRequest) -> ElectLeadersResponse {
    Default::default()
}

pub fn list_reassignments(
    _: &RequestContext,
    _: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    Default::default()
}

pub fn describe_quotas(
    _: &RequestContext,
    _: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    Default::default()
}
