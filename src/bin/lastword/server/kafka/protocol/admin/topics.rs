//! The requests that create, grow and delete topics.

use super::super::codec::{DecodeError, Uuid, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, Code};

apis! {
    CreateTopics = 19, 0..=7, 5: CreateTopicsRequest => CreateTopicsResponse;
    DeleteTopics = 20, 0..=6, 4: DeleteTopicsRequest => DeleteTopicsResponse;
    CreatePartitions = 37, 0..=3, 2: CreatePartitionsRequest => CreatePartitionsResponse;
}

schema! {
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
        topic_id: Uuid [7..],
        error_code: Code,
        error_message: Option<String> [1..],
        num_partitions: i32 [5..] = -1,
        replication_factor: i16 [5..] = -1,
        configs: Option<Vec<CreatedConfig>> [5..] = Some(Vec::new()),
    } tagged {
        0 => topic_config_error_code: Code,
    }
    struct CreatedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        config_source: i8 = -1,
        is_sensitive: bool,
    }

    struct DeleteTopicsRequest {
        topics: Vec<TopicToDelete> [6..],
        topic_names: Vec<String> [0..=5],
        timeout_ms: i32,
    }
    struct TopicToDelete {
        name: Option<String>,
        topic_id: Uuid,
    }
    struct DeleteTopicsResponse {
        throttle_time_ms: i32 [1..],
        topics: Vec<DeletedTopic>,
    }
    struct DeletedTopic {
        name: Option<String>,
        topic_id: Uuid [6..],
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
}
