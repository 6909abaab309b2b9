//! The requests of both group protocols, and of groups' offsets.

use bytes::Bytes;

use super::codec::{DecodeError, Nullable, Uuid, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest};
use super::{ByTopic, Code, NO_OPERATIONS};

apis! {
    OffsetCommit = 8, 0..=9, 8: OffsetCommitRequest => OffsetCommitResponse;
    OffsetFetch = 9, 0..=9, 6: OffsetFetchRequest => OffsetFetchResponse;
    FindCoordinator = 10, 0..=6, 3: FindCoordinatorRequest => FindCoordinatorResponse;
    JoinGroup = 11, 0..=9, 6: JoinGroupRequest => JoinGroupResponse;
    Heartbeat = 12, 0..=4, 4: HeartbeatRequest => HeartbeatResponse;
    LeaveGroup = 13, 0..=5, 4: LeaveGroupRequest => LeaveGroupResponse;
    SyncGroup = 14, 0..=5, 4: SyncGroupRequest => SyncGroupResponse;
    DescribeGroups = 15, 0..=6, 5: DescribeGroupsRequest => DescribeGroupsResponse;
    ListGroups = 16, 0..=5, 3: ListGroupsRequest => ListGroupsResponse;
    TxnOffsetCommit = 28, 0..=5, 3: TxnOffsetCommitRequest => TxnOffsetCommitResponse;
    DeleteGroups = 42, 0..=2, 2: DeleteGroupsRequest => DeleteGroupsResponse;
    OffsetDelete = 47, 0..=0, 32767: OffsetDeleteRequest => OffsetDeleteResponse;
    ConsumerGroupHeartbeat = 68, 0..=1, 0:
        ConsumerGroupHeartbeatRequest => ConsumerGroupHeartbeatResponse;
    ConsumerGroupDescribe = 69, 0..=1, 0:
        ConsumerGroupDescribeRequest => ConsumerGroupDescribeResponse;
}

schema! {
    struct FindCoordinatorRequest {
        key: String [0..=3],
        key_type: i8 [1..],
        coordinator_keys: Vec<String> [4..],
    }
    struct FindCoordinatorResponse {
        throttle_time_ms: i32 [1..],
        error_code: Code [0..=3],
        error_message: Option<String> [1..=3],
        node_id: i32 [0..=3],
        host: String [0..=3],
        port: i32 [0..=3],
        coordinators: Vec<FoundCoordinator> [4..],
    }
    struct FoundCoordinator {
        key: String,
        node_id: i32 = -1,
        host: String,
        port: i32 = -1,
        error_code: Code,
        error_message: Option<String>,
    }

    struct JoinGroupRequest {
        group_id: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..] = -1,
        member_id: String,
        group_instance_id: Option<String> [5..],
        protocol_type: String,
        protocols: Vec<Protocol>,
        reason: Option<String> [8..],
    }
    /// An assignor that a member supports, with the member's subscription.
    struct Protocol {
        name: String,
        metadata: Bytes,
    }
    struct JoinGroupResponse {
        throttle_time_ms: i32 [2..],
        error_code: Code,
        generation_id: i32 = -1,
        protocol_type: Option<String> [7..],
        protocol_name: String,
        leader: String,
        skip_assignment: bool [9..],
        member_id: String,
        members: Vec<JoinedMember>,
    }
    struct JoinedMember {
        member_id: String,
        group_instance_id: Option<String> [5..],
        metadata: Bytes,
    }

    struct SyncGroupRequest {
        group_id: String,
        generation_id: i32,
        member_id: String,
        group_instance_id: Option<String> [3..],
        protocol_type: Option<String> [5..],
        protocol_name: Option<String> [5..],
        assignments: Vec<MemberAssignment>,
    }
    struct MemberAssignment {
        member_id: String,
        assignment: Bytes,
    }
    struct SyncGroupResponse {
        throttle_time_ms: i32 [1..],
        error_code: Code,
        protocol_type: Option<String> [5..],
        protocol_name: Option<String> [5..],
        assignment: Bytes,
    }

    struct HeartbeatRequest {
        group_id: String,
        generation_id: i32,
        member_id: String,
        group_instance_id: Option<String> [3..],
    }
    struct HeartbeatResponse {
        throttle_time_ms: i32 [1..],
        error_code: Code,
    }

    struct LeaveGroupRequest {
        group_id: String,
        member_id: String [0..=2],
        members: Vec<LeavingMember> [3..],
    }
    struct LeavingMember {
        member_id: String,
        group_instance_id: Option<String>,
        reason: Option<String> [5..],
    }
    struct LeaveGroupResponse {
        throttle_time_ms: i32 [1..],
        error_code: Code,
        members: Vec<LeftMember> [3..],
    }
    struct LeftMember {
        member_id: String,
        group_instance_id: Option<String>,
        error_code: Code,
    }

    struct OffsetCommitRequest {
        group_id: String,
        generation_id: i32 [1..] = -1,
        member_id: String [1..],
        group_instance_id: Option<String> [7..],
        retention_time_ms: i64 [2..=4] = -1,
        topics: Vec<ByTopic<CommitPartition>>,
    }
    struct CommitPartition {
        partition_index: i32,
        committed_offset: i64,
        committed_leader_epoch: i32 [6..] = -1,
        commit_timestamp: i64 [1] = -1,
        committed_metadata: Option<String>,
    }
    struct OffsetCommitResponse {
        throttle_time_ms: i32 [3..],
        topics: Vec<ByTopic<CommitResult>>,
    }
    struct CommitResult {
        partition_index: i32,
        error_code: Code,
    }

    struct TxnOffsetCommitRequest {
        transactional_id: String,
        group_id: String,
        producer_id: i64,
        producer_epoch: i16,
        generation_id: i32 [3..] = -1,
        member_id: String [3..],
        group_instance_id: Option<String> [3..],
        topics: Vec<ByTopic<TxnCommitPartition>>,
    }
    struct TxnCommitPartition {
        partition_index: i32,
        committed_offset: i64,
        committed_leader_epoch: i32 [2..] = -1,
        committed_metadata: Option<String>,
    }
    struct TxnOffsetCommitResponse {
        throttle_time_ms: i32,
        topics: Vec<ByTopic<CommitResult>>,
    }

    struct OffsetFetchRequest {
        group_id: String [0..=7],
        topics: Option<Vec<ByTopic<i32>>> [0..=7],
        groups: Vec<GroupQuery> [8..],
        require_stable: bool [7..],
    }
    struct GroupQuery {
        group_id: String,
        member_id: Option<String> [9..],
        member_epoch: i32 [9..] = -1,
        topics: Option<Vec<ByTopic<i32>>>,
    }
    struct OffsetFetchResponse {
        throttle_time_ms: i32 [3..],
        topics: Vec<ByTopic<FetchedOffset>> [0..=7],
        error_code: Code [2..=7],
        groups: Vec<FetchedGroup> [8..],
    }
    struct FetchedGroup {
        group_id: String,
        topics: Vec<ByTopic<FetchedOffset>>,
        error_code: Code,
    }
    struct FetchedOffset {
        partition_index: i32,
        committed_offset: i64 = -1,
        committed_leader_epoch: i32 [5..] = -1,
        metadata: String,
        error_code: Code,
    }

    struct OffsetDeleteRequest {
        group_id: String,
        topics: Vec<ByTopic<PartitionToForget>>,
    }
    struct PartitionToForget {
        partition_index: i32,
    }
    struct OffsetDeleteResponse {
        error_code: Code,
        throttle_time_ms: i32,
        topics: Vec<ByTopic<CommitResult>>,
    }

    struct ListGroupsRequest {
        states_filter: Vec<String> [4..],
        types_filter: Vec<String> [5..],
    }
    struct ListGroupsResponse {
        throttle_time_ms: i32 [1..],
        error_code: Code,
        groups: Vec<ListedGroup>,
    }
    struct ListedGroup {
        group_id: String,
        protocol_type: String,
        group_state: String [4..],
        group_type: String [5..],
    }

    struct DescribeGroupsRequest {
        groups: Vec<String>,
        include_authorized_operations: bool [3..],
    }
    struct DescribeGroupsResponse {
        throttle_time_ms: i32 [1..],
        groups: Vec<DescribedGroup>,
    }
    struct DescribedGroup {
        error_code: Code,
        error_message: Option<String> [6..],
        group_id: String,
        group_state: String,
        protocol_type: String,
        protocol_data: String,
        members: Vec<DescribedMember>,
        authorized_operations: i32 [3..] = NO_OPERATIONS,
    }
    struct DescribedMember {
        member_id: String,
        group_instance_id: Option<String> [4..],
        client_id: String,
        client_host: String,
        member_metadata: Bytes,
        member_assignment: Bytes,
    }

    struct DeleteGroupsRequest {
        groups_names: Vec<String>,
    }
    struct DeleteGroupsResponse {
        throttle_time_ms: i32,
        groups: Vec<DeletedGroup>,
    }
    struct DeletedGroup {
        group_id: String,
        error_code: Code,
    }
}

schema! {
    /// A field that is null, or -1, has not changed since the member's last heartbeat.
    struct ConsumerGroupHeartbeatRequest {
        group_id: String,
        member_id: String,
        member_epoch: i32,
        instance_id: Option<String>,
        rack_id: Option<String>,
        rebalance_timeout_ms: i32 = -1,
        subscribed_topic_names: Option<Vec<String>>,
        subscribed_topic_regex: Option<String> [1..],
        server_assignor: Option<String>,
        topic_partitions: Option<Vec<PartitionsById>>,
    }
    struct PartitionsById {
        topic_id: Uuid,
        partitions: Vec<i32>,
    }
    struct ConsumerGroupHeartbeatResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        member_id: Option<String>,
        member_epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: Nullable<HeartbeatAssignment>,
    }
    struct HeartbeatAssignment {
        topic_partitions: Vec<PartitionsById>,
    }

    struct ConsumerGroupDescribeRequest {
        group_ids: Vec<String>,
        include_authorized_operations: bool,
    }
    struct ConsumerGroupDescribeResponse {
        throttle_time_ms: i32,
        groups: Vec<DescribedConsumerGroup>,
    }
    struct DescribedConsumerGroup {
        error_code: Code,
        error_message: Option<String>,
        group_id: String,
        group_state: String,
        group_epoch: i32,
        assignment_epoch: i32,
        assignor_name: String,
        members: Vec<DescribedConsumer>,
        authorized_operations: i32 = NO_OPERATIONS,
    }
    struct DescribedConsumer {
        member_id: String,
        instance_id: Option<String>,
        rack_id: Option<String>,
        member_epoch: i32,
        client_id: String,
        client_host: String,
        subscribed_topic_names: Vec<String>,
        subscribed_topic_regex: Option<String>,
        assignment: DescribedAssignment,
        target_assignment: DescribedAssignment,
        member_type: i8 [1..] = -1,
    }
    struct DescribedAssignment {
        topic_partitions: Vec<NamedPartitions>,
    }
    struct NamedPartitions {
        topic_id: Uuid,
        topic_name: String,
        partitions: Vec<i32>,
    }
}
