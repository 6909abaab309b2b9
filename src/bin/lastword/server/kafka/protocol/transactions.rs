//! The requests that run transactions, and those that describe them.

use super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest};
use super::{ByTopic, Code};

apis! {
    InitProducerId = 22, 0..=5, 2: InitProducerIdRequest => InitProducerIdResponse;
    // Only brokers send the later versions, to each other.
    AddPartitionsToTxn = 24, 0..=3, 3: AddPartitionsToTxnRequest => AddPartitionsToTxnResponse;
    AddOffsetsToTxn = 25, 0..=4, 3: AddOffsetsToTxnRequest => AddOffsetsToTxnResponse;
    EndTxn = 26, 0..=5, 3: EndTxnRequest => EndTxnResponse;
    DescribeProducers = 61, 0..=0, 0: DescribeProducersRequest => DescribeProducersResponse;
    DescribeTransactions = 65, 0..=0, 0:
        DescribeTransactionsRequest => DescribeTransactionsResponse;
    ListTransactions = 66, 0..=2, 0: ListTransactionsRequest => ListTransactionsResponse;
}

schema! {
    struct InitProducerIdRequest {
        transactional_id: Option<String>,
        transaction_timeout_ms: i32,
        producer_id: i64 [3..] = -1,
        producer_epoch: i16 [3..] = -1,
    }
    struct InitProducerIdResponse {
        throttle_time_ms: i32,
        error_code: Code,
        producer_id: i64 = -1,
        producer_epoch: i16 = -1,
    }

    struct AddPartitionsToTxnRequest {
        transactional_id: String,
        producer_id: i64,
        producer_epoch: i16,
        topics: Vec<ByTopic<i32>>,
    }
    struct AddPartitionsToTxnResponse {
        throttle_time_ms: i32,
        topics: Vec<ByTopic<AddedPartition>>,
    }
    struct AddedPartition {
        partition_index: i32,
        partition_error_code: Code,
    }

    struct AddOffsetsToTxnRequest {
        transactional_id: String,
        producer_id: i64,
        producer_epoch: i16,
        group_id: String,
    }
    struct AddOffsetsToTxnResponse {
        throttle_time_ms: i32,
        error_code: Code,
    }

    struct EndTxnRequest {
        transactional_id: String,
        producer_id: i64,
        producer_epoch: i16,
        committed: bool,
    }
    struct EndTxnResponse {
        throttle_time_ms: i32,
        error_code: Code,
        producer_id: i64 [5..] = -1,
        producer_epoch: i16 [5..] = -1,
    }

    struct ListTransactionsRequest {
        state_filters: Vec<String>,
        producer_id_filters: Vec<i64>,
        duration_filter: i64 [1..] = -1,
        transactional_id_pattern: Option<String> [2..],
    }
    struct ListTransactionsResponse {
        throttle_time_ms: i32,
        error_code: Code,
        unknown_state_filters: Vec<String>,
        transaction_states: Vec<ListedTransaction>,
    }
    struct ListedTransaction {
        transactional_id: String,
        producer_id: i64,
        transaction_state: String,
    }

    struct DescribeTransactionsRequest {
        transactional_ids: Vec<String>,
    }
    struct DescribeTransactionsResponse {
        throttle_time_ms: i32,
        transaction_states: Vec<DescribedTransaction>,
    }
    struct DescribedTransaction {
        error_code: Code,
        transactional_id: String,
        transaction_state: String,
        transaction_timeout_ms: i32,
        transaction_start_time_ms: i64,
        producer_id: i64,
        producer_epoch: i16,
        topics: Vec<ByTopic<i32>>,
    }

    struct DescribeProducersRequest {
        topics: Vec<ByTopic<i32>>,
    }
    struct DescribeProducersResponse {
        throttle_time_ms: i32,
        topics: Vec<ByTopic<PartitionProducers>>,
    }
    struct PartitionProducers {
        partition_index: i32,
        error_code: Code,
        error_message: Option<String>,
        active_producers: Vec<ActiveProducer>,
    }
    struct ActiveProducer {
        producer_id: i64,
        producer_epoch: i32,
        last_sequence: i32 = -1,
        last_timestamp: i64 = -1,
        coordinator_epoch: i32,
        current_txn_start_offset: i64 = -1,
    }
}
