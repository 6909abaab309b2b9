//! The requests that describe the server and manage topics.

mod metadata;

pub use metadata::*;

use super::Code;
use super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest};

/// The value of `authorized_operations` when the client did not ask for it.
pub const NO_OPERATIONS: i32 = i32::MIN;

apis! {
    ApiVersions = 18, 0..=3, 3: ApiVersionsRequest => ApiVersionsResponse;
    CreateTopics = 19, 0..=4, 5: CreateTopicsRequest => CreateTopicsResponse;
    DeleteTopics = 20, 0..=5, 4: DeleteTopicsRequest => DeleteTopicsResponse;
    DescribeConfigs = 32, 0..=4, 4: DescribeConfigsRequest => DescribeConfigsResponse;
    AlterConfigs = 33, 0..=2, 2: AlterConfigsRequest => AlterConfigsResponse;
    DescribeLogDirs = 35, 0..=4, 2: DescribeLogDirsRequest => DescribeLogDirsResponse;
    CreatePartitions = 37, 0..=3, 2: CreatePartitionsRequest => CreatePartitionsResponse;
    ElectLeaders = 43, 0..=2, 2: ElectLeadersRequest => ElectLeadersResponse;
    IncrementalAlterConfigs = 44, 0..=1, 1:
        IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse;
    ListPartitionReassignments = 46, 0..=0, 0:
        ListPartitionReassignmentsRequest => ListPartitionReassignmentsResponse;
    DescribeClientQuotas = 48, 0..=1, 1:
        DescribeClientQuotasRequest => DescribeClientQuotasResponse;
    DescribeCluster = 60, 0..=2, 0: DescribeClusterRequest => DescribeClusterResponse;
    DescribeTopicPartitions = 75, 0..=0, 0:
        DescribeTopicPartitionsRequest => DescribeTopicPartitionsResponse;
}

schema! {
    struct ApiVersionsRequest {
        client_software_name: String [3..],
        client_software_version: String [3..],
    }
    struct ApiVersionsResponse {
        error_code: Code,
        api_keys: Vec<ApiRange>,
        throttle_time_ms: i32 [1..],
    }
    struct ApiRange {
        api_key: i16,
        min_version: i16,
        max_version: i16,
    }

    struct CreateTopicsRequest {
        topics: Vec<NewTopic>,
        timeout_ms: i32,
        validate_only: bool [1..],
    }
    struct NewTopic {
        name: String,
        num_partitions: i32 = -1,
        replication_factor: i16 = -1,
        assignments: Vec<ReplicaAssignment>,
        configs: Vec<ConfigEntry>,
    }
    struct ReplicaAssignment {
        partition_index: i32,
        broker_ids: Vec<i32>,
    }
    struct ConfigEntry {
        name: String,
        value: Option<String>,
    }
    struct CreateTopicsResponse {
        throttle_time_ms: i32 [2..],
        topics: Vec<CreatedTopic>,
    }
    struct CreatedTopic {
        name: String,
        error_code: Code,
        error_message: Option<String> [1..],
    }

    struct DeleteTopicsRequest {
        topic_names: Vec<String>,
        timeout_ms: i32,
    }
    struct DeleteTopicsResponse {
        throttle_time_ms: i32 [1..],
        topics: Vec<DeletedTopic>,
    }
    struct DeletedTopic {
        name: String,
        error_code: Code,
        error_message: Option<String> [5..],
    }

    struct CreatePartitionsRequest {
        topics: Vec<NewPartitions>,
        timeout_ms: i32,
        validate_only: bool,
    }
    struct NewPartitions {
        name: String,
        count: i32,
        assignments: Option<Vec<Replicas>>,
    }
    struct Replicas {
        broker_ids: Vec<i32>,
    }
    struct CreatePartitionsResponse {
        throttle_time_ms: i32,
        topics: Vec<CreatePartitionsResult>,
    }
    struct CreatePartitionsResult {
        name: String,
        error_code: Code,
        error_message: Option<String>,
    }

    struct DescribeConfigsRequest {
        resources: Vec<ConfigQuery>,
        include_synonyms: bool [1..],
        include_documentation: bool [3..],
    }
    struct ConfigQuery {
        resource_type: i8,
        resource_name: String,
        configuration_keys: Option<Vec<String>>,
    }
    struct DescribeConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<DescribedResource>,
    }
    struct DescribedResource {
        error_code: Code,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
        configs: Vec<DescribedConfig>,
    }
    struct DescribedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        is_default: bool [0],
        config_source: i8 [1..] = -1,
        is_sensitive: bool,
        synonyms: Vec<Synonym> [1..],
        config_type: i8 [3..],
        documentation: Option<String> [3..],
    }
    struct Synonym {
        name: String,
        value: Option<String>,
        source: i8,
    }

    struct IncrementalAlterConfigsRequest {
        resources: Vec<ResourceChanges>,
        validate_only: bool,
    }
    struct ResourceChanges {
        resource_type: i8,
        resource_name: String,
        configs: Vec<ConfigChange>,
    }
    struct ConfigChange {
        name: String,
        config_operation: i8,
        value: Option<String>,
    }
    struct IncrementalAlterConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<AlteredResource>,
    }
    struct AlteredResource {
        error_code: Code,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
    }
}

schema! {
    struct AlterConfigsRequest { unused: i8, }
    struct AlterConfigsResponse { unused: i8, }
    struct DescribeLogDirsRequest { unused: i8, }
    struct DescribeLogDirsResponse { unused: i8, }
    struct ElectLeadersRequest { unused: i8, }
    struct ElectLeadersResponse { unused: i8, }
    struct ListPartitionReassignmentsRequest { unused: i8, }
    struct ListPartitionReassignmentsResponse { unused: i8, }
    struct DescribeClientQuotasRequest { unused: i8, }
    struct DescribeClientQuotasResponse { unused: i8, }
    struct DescribeClusterRequest { unused: i8, }
    struct DescribeClusterResponse { unused: i8, }
    struct DescribeTopicPartitionsRequest { unused: i8, }
    struct DescribeTopicPartitionsResponse { unused: i8, }
}
