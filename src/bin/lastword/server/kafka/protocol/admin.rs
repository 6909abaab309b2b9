//! The requests that describe the server and manage topics.

use super::Code;
use super::codec::{DecodeError, Wire, WireReader, WireWriter, schema};

/// The value of `authorized_operations` when the client did not ask for it.
pub const NO_OPERATIONS: i32 = i32::MIN;

const READ: i32 = 1 << 3;
const WRITE: i32 = 1 << 4;
const CREATE: i32 = 1 << 5;
const DELETE: i32 = 1 << 6;
const ALTER: i32 = 1 << 7;
const DESCRIBE: i32 = 1 << 8;
const CLUSTER_ACTION: i32 = 1 << 9;
const DESCRIBE_CONFIGS: i32 = 1 << 10;
const ALTER_CONFIGS: i32 = 1 << 11;
const IDEMPOTENT_WRITE: i32 = 1 << 12;

const ADMINISTER: i32 = CREATE | ALTER | DESCRIBE | DESCRIBE_CONFIGS | ALTER_CONFIGS;
/// Every ACL operation on each type of resource. There are no ACLs, so all are authorized.
pub const CLUSTER_OPERATIONS: i32 = ADMINISTER | CLUSTER_ACTION | IDEMPOTENT_WRITE;
pub const TOPIC_OPERATIONS: i32 = ADMINISTER | READ | WRITE | DELETE;
pub const GROUP_OPERATIONS: i32 = READ | DESCRIBE | DELETE;

pub fn authorized_operations(requested: bool, allowed: i32) -> i32 {
    if requested { allowed } else { NO_OPERATIONS }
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

    struct MetadataRequest {
        topics: Option<Vec<TopicName>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..],
        include_topic_authorized_operations: bool [8..],
    }
    struct TopicName {
        name: String,
    }
    struct MetadataResponse {
        throttle_time_ms: i32 [3..],
        brokers: Vec<BrokerMetadata>,
        cluster_id: Option<String> [2..],
        controller_id: i32 [1..] = -1,
        topics: Vec<TopicMetadata>,
        cluster_authorized_operations: i32 [8..] = NO_OPERATIONS,
    }
    struct BrokerMetadata {
        node_id: i32,
        host: String,
        port: i32,
        rack: Option<String> [1..],
    }
    struct TopicMetadata {
        error_code: Code,
        name: String,
        is_internal: bool [1..],
        partitions: Vec<PartitionMetadata>,
        topic_authorized_operations: i32 [8..] = NO_OPERATIONS,
    }
    struct PartitionMetadata {
        error_code: Code,
        partition_index: i32,
        leader_id: i32 = -1,
        leader_epoch: i32 [7..] = -1,
        replica_nodes: Vec<i32>,
        isr_nodes: Vec<i32>,
        offline_replicas: Vec<i32> [5..],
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
