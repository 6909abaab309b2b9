//! The requests that write and read messages. Fields have the names that Kafka gives them.

use bytes::Bytes;

use super::Code;
use super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest};

apis! {
    Produce = 0, 0..=9, 9: ProduceRequest => ProduceResponse;
    Fetch = 1, 4..=12, 12: FetchRequest => FetchResponse;
    ListOffsets = 2, 1..=6, 6: ListOffsetsRequest => ListOffsetsResponse;
    DeleteRecords = 21, 0..=2, 2: DeleteRecordsRequest => DeleteRecordsResponse;
}

schema! {
    /// A topic's name with an entry for each partition, as most requests and responses have.
    struct ByTopic<P> {
        name: String,
        partitions: Vec<P>,
    }

    struct ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        timeout_ms: i32,
        topics: Vec<ByTopic<ProducePartition>>,
    }
    struct ProducePartition {
        index: i32,
        records: Option<Bytes>,
    }
    struct ProduceResponse {
        topics: Vec<ByTopic<ProduceResult>>,
        throttle_time_ms: i32 [1..],
    }
    struct ProduceResult {
        index: i32,
        error_code: Code,
        base_offset: i64 = -1,
        log_append_time_ms: i64 [2..] = -1,
        log_start_offset: i64 [5..] = -1,
        record_errors: Vec<RecordError> [8..],
        error_message: Option<String> [8..],
    }
    struct RecordError {
        batch_index: i32,
        batch_index_error_message: Option<String>,
    }

    struct FetchRequest {
        replica_id: i32 = -1,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        isolation_level: IsolationLevel,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<ByTopic<FetchPartition>>,
        forgotten_topics: Vec<ByTopic<i32>> [7..],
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
        topics: Vec<ByTopic<FetchResult>>,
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
    }
    struct AbortedTransaction {
        producer_id: i64,
        first_offset: i64,
    }

    struct ListOffsetsRequest {
        replica_id: i32 = -1,
        isolation_level: IsolationLevel [2..],
        topics: Vec<ByTopic<OffsetQuery>>,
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
    let map_topic = |ByTopic { name, partitions }: ByTopic<P>| {
        let partitions = partitions.into_iter().map(|entry| map(&name, entry)).collect();
        ByTopic { name, partitions }
    };
    topics.into_iter().map(map_topic).collect()
}
