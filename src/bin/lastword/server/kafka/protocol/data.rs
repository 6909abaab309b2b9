//! The requests that write and read messages. Fields have the names that Kafka gives them.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::Code;
use super::codec::{DecodeError, Uuid, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, BrokerMetadata};

apis! {
    Produce = 0, 0..=13, 9: ProduceRequest => ProduceResponse;
    Fetch = 1, 4..=18, 12: FetchRequest => FetchResponse;
    ListOffsets = 2, 1..=10, 6: ListOffsetsRequest => ListOffsetsResponse;
    DeleteRecords = 21, 0..=2, 2: DeleteRecordsRequest => DeleteRecordsResponse;
    OffsetForLeaderEpoch = 23, 2..=4, 4:
        OffsetForLeaderEpochRequest => OffsetForLeaderEpochResponse;
}

schema! {
    struct ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        timeout_ms: i32,
        topics: Vec<ByTopicRef<ProducePartition>>,
    }
    struct ProducePartition {
        index: i32,
        records: Option<Bytes>,
    }
    struct ProduceResponse {
        topics: Vec<ByTopicRef<ProduceResult>>,
        throttle_time_ms: i32 [1..],
    } tagged {
        0 => node_endpoints: Vec<BrokerMetadata> [10..],
    }
    struct ProduceResult {
        index: i32,
        error_code: Code,
        base_offset: i64 = -1,
        log_append_time_ms: i64 [2..] = -1,
        log_start_offset: i64 [5..] = -1,
        record_errors: Vec<RecordError> [8..],
        error_message: Option<String> [8..],
    } tagged {
        0 => current_leader: CurrentLeader [10..],
    }
    /// Where a client should turn, without asking for metadata first (KIP-951).
    struct CurrentLeader {
        leader_id: i32 = -1,
        leader_epoch: i32 = -1,
    }
    struct RecordError {
        batch_index: i32,
        batch_index_error_message: Option<String>,
    }

    struct FetchRequest {
        replica_id: i32 [..15] = -1,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        isolation_level: IsolationLevel,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<ByTopicRef<FetchPartition>>,
        forgotten_topics: Vec<ByTopicRef<i32>> [7..],
        rack_id: String [11..],
    }
    struct FetchPartition {
        partition: i32,
        current_leader_epoch: i32 [9..] = -1,
        fetch_offset: i64,
        last_fetched_epoch: i32 [12..] = -1,
        log_start_offset: i64 [5..] = -1,
        partition_max_bytes: i32,
    }
    struct FetchResponse {
        throttle_time_ms: i32,
        error_code: Code [7..],
        session_id: i32 [7..],
        topics: Vec<ByTopicRef<FetchResult>>,
    } tagged {
        0 => node_endpoints: Vec<BrokerMetadata> [16..],
    }
    struct FetchResult {
        partition_index: i32,
        error_code: Code,
        high_watermark: i64 = -1,
        last_stable_offset: i64 = -1,
        log_start_offset: i64 [5..] = -1,
        aborted_transactions: Vec<AbortedTransaction>,
        preferred_read_replica: i32 [11..] = -1,
        records: Bytes,
    } tagged {
        1 => current_leader: CurrentLeader,
    }
    struct AbortedTransaction {
        producer_id: i64,
        first_offset: i64,
    }

    struct ListOffsetsRequest {
        replica_id: i32 = -1,
        isolation_level: IsolationLevel [2..],
        topics: Vec<ByTopic<OffsetQuery>>,
        timeout_ms: i32 [10..],
    }
    struct OffsetQuery {
        partition_index: i32,
        current_leader_epoch: i32 [4..] = -1,
        timestamp: i64,
    }
    struct ListOffsetsResponse {
        throttle_time_ms: i32 [2..],
        topics: Vec<ByTopic<ListedOffset>>,
    }
    struct ListedOffset {
        partition_index: i32,
        error_code: Code,
        timestamp: i64 = -1,
        offset: i64 = -1,
        leader_epoch: i32 [4..] = -1,
    }

    struct OffsetForLeaderEpochRequest {
        replica_id: i32 [3..] = -2,
        topics: Vec<ByTopic<EpochQuery>>,
    }
    struct EpochQuery {
        partition: i32,
        current_leader_epoch: i32 = -1,
        leader_epoch: i32,
    }
    struct OffsetForLeaderEpochResponse {
        throttle_time_ms: i32,
        topics: Vec<ByTopic<EpochEndOffset>>,
    }
    struct EpochEndOffset {
        error_code: Code,
        partition: i32,
        leader_epoch: i32 = -1,
        end_offset: i64 = -1,
    }

    struct DeleteRecordsRequest {
        topics: Vec<ByTopic<DeleteRecordsPartition>>,
        timeout_ms: i32,
    }
    struct DeleteRecordsPartition {
        partition_index: i32,
        offset: i64,
    }
    struct DeleteRecordsResponse {
        throttle_time_ms: i32,
        topics: Vec<ByTopic<DeleteRecordsResult>>,
    }
    struct DeleteRecordsResult {
        partition_index: i32,
        low_watermark: i64,
        error_code: Code,
    }
}

/// A topic's name with an entry for each partition, as most requests and responses have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ByTopic<P, Name = String> {
    pub name: Name,
    pub partitions: Vec<P>,
}

pub type ByTopicRef<P> = ByTopic<P, TopicRef>;

impl<P, Name> ByTopic<P, Name> {
    /// Maps the entry of each partition, and keeps their order.
    pub fn map<A>(self, mut map: impl FnMut(&Name, P) -> A) -> ByTopic<A, Name> {
        let Self { name, partitions } = self;
        let partitions = partitions.into_iter().map(|entry| map(&name, entry)).collect();
        ByTopic { name, partitions }
    }
}

impl<P: Wire, Name: Wire> Wire for ByTopic<P, Name> {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        let this = Self { name: Wire::decode(reader)?, partitions: Wire::decode(reader)? };
        reader.skip_tags().map(|()| this)
    }

    fn encode(&self, writer: &mut WireWriter) {
        self.name.encode(writer);
        self.partitions.encode(writer);
        writer.tags();
    }
}

/// How Produce and Fetch name a topic, which depends on their version. It clones cheaply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(Uuid),
}

impl TopicRef {
    /// The first version, of both requests, that has ids in place of names.
    pub const FIRST_WITH_ID: i16 = 13;
}

impl From<&str> for TopicRef {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl fmt::Display for TopicRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Id(id) => write!(f, "{:032x}", id.0),
        }
    }
}

impl Wire for TopicRef {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        match reader.version {
            Self::FIRST_WITH_ID.. => Uuid::decode(reader).map(Self::Id),
            _ => String::decode(reader).map(|name| Self::Name(name.into())),
        }
    }

    fn encode(&self, writer: &mut WireWriter) {
        debug_assert_eq!(matches!(self, Self::Id(_)), writer.version >= Self::FIRST_WITH_ID);
        match self {
            Self::Name(name) => name.to_string().encode(writer),
            Self::Id(id) => id.encode(writer),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    #[default]
    ReadUncommitted = 0,
    ReadCommitted = 1,
}

impl Wire for IsolationLevel {
    fn decode(reader: &mut WireReader) -> Result<Self, DecodeError> {
        match i8::decode(reader)? {
            0 => Ok(Self::ReadUncommitted),
            1 => Ok(Self::ReadCommitted),
            other => Err(DecodeError::UnknownIsolationLevel(other)),
        }
    }

    fn encode(&self, writer: &mut WireWriter) {
        (*self as i8).encode(writer);
    }
}

/// Maps the entry of each partition of each topic, and keeps their order.
pub fn map_partitions<P, A>(
    topics: Vec<ByTopic<P>>,
    mut map: impl FnMut(&str, P) -> A,
) -> Vec<ByTopic<A>> {
    topics.into_iter().map(|topic| topic.map(|name, entry| map(name, entry))).collect()
}
