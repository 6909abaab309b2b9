//! The requests about the cluster as a whole.

use super::RequestContext;
use crate::server::kafka::protocol::*;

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
