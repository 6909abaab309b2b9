//! The requests about the cluster as a whole.

use super::super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, ByTopic, Code, NO_OPERATIONS};

/// The `endpoint_type` of a broker. A controller's is the next.
pub const BROKER_ENDPOINT: i8 = 1;

apis! {
    DescribeLogDirs = 35, 0..=4, 2: DescribeLogDirsRequest => DescribeLogDirsResponse;
    ElectLeaders = 43, 0..=2, 2: ElectLeadersRequest => ElectLeadersResponse;
    ListPartitionReassignments = 46, 0..=0, 0:
        ListPartitionReassignmentsRequest => ListPartitionReassignmentsResponse;
    DescribeClientQuotas = 48, 0..=1, 1:
        DescribeClientQuotasRequest => DescribeClientQuotasResponse;
    DescribeCluster = 60, 0..=2, 0: DescribeClusterRequest => DescribeClusterResponse;
}

schema! {
    struct DescribeClusterRequest {
        include_cluster_authorized_operations: bool,
        endpoint_type: i8 [1..] = BROKER_ENDPOINT,
        include_fenced_brokers: bool [2..],
    }
    struct DescribeClusterResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        endpoint_type: i8 [1..] = BROKER_ENDPOINT,
        cluster_id: String,
        controller_id: i32 = -1,
        brokers: Vec<DescribedBroker>,
        cluster_authorized_operations: i32 = NO_OPERATIONS,
    }
    struct DescribedBroker {
        broker_id: i32,
        host: String,
        port: i32,
        rack: Option<String>,
        is_fenced: bool [2..],
    }

    struct DescribeLogDirsRequest {
        topics: Option<Vec<ByTopic<i32>>>,
    }
    struct DescribeLogDirsResponse {
        throttle_time_ms: i32,
        error_code: Code [3..],
        results: Vec<LogDir>,
    }
    struct LogDir {
        error_code: Code,
        log_dir: String,
        topics: Vec<ByTopic<PartitionSize>>,
        total_bytes: i64 [4..] = -1,
        usable_bytes: i64 [4..] = -1,
    }
    struct PartitionSize {
        partition_index: i32,
        partition_size: i64,
        offset_lag: i64,
        is_future_key: bool,
    }

    struct ElectLeadersRequest {
        election_type: i8 [1..],
        topic_partitions: Option<Vec<ByTopic<i32>>>,
        timeout_ms: i32,
    }
    struct ElectLeadersResponse {
        throttle_time_ms: i32,
        error_code: Code [1..],
        topics: Vec<ByTopic<ElectionResult>>,
    }
    struct ElectionResult {
        partition_id: i32,
        error_code: Code,
        error_message: Option<String>,
    }

    struct ListPartitionReassignmentsRequest {
        timeout_ms: i32,
        topics: Option<Vec<ByTopic<i32>>>,
    }
    struct ListPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        topics: Vec<ByTopic<Reassignment>>,
    }
    struct Reassignment {
        partition_index: i32,
        replicas: Vec<i32>,
        adding_replicas: Vec<i32>,
        removing_replicas: Vec<i32>,
    }

    struct DescribeClientQuotasRequest {
        components: Vec<QuotaFilter>,
        strict: bool,
    }
    struct QuotaFilter {
        entity_type: String,
        match_type: i8,
        name: Option<String>,
    }
    struct DescribeClientQuotasResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        entries: Option<Vec<QuotaEntry>>,
    }
    struct QuotaEntry {
        entity: Vec<QuotaEntity>,
        values: Vec<QuotaValue>,
    }
    struct QuotaEntity {
        entity_type: String,
        entity_name: Option<String>,
    }
    struct QuotaValue {
        key: String,
        value: f64,
    }
}
