//! The requests that list topics and their partitions.

use super::super::codec::{
    DecodeError, Nullable, Uuid, Wire, WireReader, WireWriter, apis, schema,
};
use super::{Api, ApiRequest, Code, NO_OPERATIONS};

apis! {
    Metadata = 3, 0..=13, 9: MetadataRequest => MetadataResponse;
    DescribeTopicPartitions = 75, 0..=0, 0:
        DescribeTopicPartitionsRequest => DescribeTopicPartitionsResponse;
}

schema! {
    struct MetadataRequest {
        topics: Option<Vec<RequestedTopic>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..=10],
        include_topic_authorized_operations: bool [8..],
    }
    struct RequestedTopic {
        topic_id: Uuid [10..],
        name: Option<String>,
    }
    struct MetadataResponse {
        throttle_time_ms: i32 [3..],
        brokers: Vec<BrokerMetadata>,
        cluster_id: Option<String> [2..],
        controller_id: i32 [1..] = -1,
        topics: Vec<TopicMetadata>,
        cluster_authorized_operations: i32 [8..=10] = NO_OPERATIONS,
        error_code: Code [13..],
    }
    struct BrokerMetadata {
        node_id: i32,
        host: String,
        port: i32,
        rack: Option<String> [1..],
    }
    struct TopicMetadata {
        error_code: Code,
        name: Option<String>,
        topic_id: Uuid [10..],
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

    struct DescribeTopicPartitionsRequest {
        topics: Vec<TopicName>,
        response_partition_limit: i32 = 2000,
        cursor: Nullable<PartitionCursor>,
    }
    struct TopicName {
        name: String,
    }
    struct PartitionCursor {
        topic_name: String,
        partition_index: i32,
    }
    struct DescribeTopicPartitionsResponse {
        throttle_time_ms: i32,
        topics: Vec<DescribedTopic>,
        next_cursor: Nullable<PartitionCursor>,
    }
    struct DescribedTopic {
        error_code: Code,
        name: Option<String>,
        topic_id: Uuid,
        is_internal: bool,
        partitions: Vec<DescribedPartition>,
        topic_authorized_operations: i32 = NO_OPERATIONS,
    }
    struct DescribedPartition {
        error_code: Code,
        partition_index: i32,
        leader_id: i32,
        leader_epoch: i32 = -1,
        replica_nodes: Vec<i32>,
        isr_nodes: Vec<i32>,
        eligible_leader_replicas: Option<Vec<i32>>,
        last_known_elr: Option<Vec<i32>>,
        offline_replicas: Vec<i32>,
    }
}
