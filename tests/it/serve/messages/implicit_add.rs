//! KIP-890 in Produce: a batch that adds its own partition to its transaction.

use super::*;
use crate::serve::protocol::transactions::DescribeTransactionsRequest;
use crate::serve::transactional::{NAME, Producer, read_committed};

fn send(producer: &mut Producer, version: i16, request: &ProduceRequest) -> Code {
    only(producer.client.call_as(version, request).topics).error_code
}

fn write(producer: &mut Producer, version: i16, partition: i32) -> Code {
    let request = producer.produce_request(partition, batch(&["k"]));
    send(producer, version, &request)
}

/// The partitions of the producer's open transaction.
fn included(server: &Server) -> Vec<i32> {
    let request = DescribeTransactionsRequest { transactional_ids: vec![NAME.into()] };
    let described = server.connect().call(request).transaction_states.remove(0);
    described.topics.into_iter().flat_map(|topic| topic.partitions).collect()
}

#[test]
fn a_batch_adds_its_partition_from_version_12_on() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let producer = &mut Producer::start(&server);
    let request = producer.produce_request(0, batch(&["k"]));
    let codes = [10, 11].map(|version| send(producer, version, &request));
    assert_eq!(codes, [Code::INVALID_TXN_STATE, Code::TRANSACTION_ABORTABLE]);
    assert_eq!(included(&server), [0; 0]);

    assert_eq!(send(producer, 12, &request), Code::NONE);
    assert_eq!([0, 1].map(|partition| write(producer, 12, partition)), [Code::NONE; 2]);
    assert_eq!((included(&server), read_committed(&server, 0).0), (vec![0, 1], vec![]));
    assert_eq!(producer.end_epoch(true), Code::NONE);
    assert_eq!([0, 1].map(|it| read_committed(&server, it).0), [vec![0, 1], vec![0]]);

    assert_eq!(write(producer, 12, 1), Code::NONE);
    assert_eq!(included(&server), [1]);
    assert_eq!(producer.end_epoch(false), Code::NONE);
    assert_eq!(read_committed(&server, 1), (vec![0], Some(4)));
}

#[test]
fn one_request_adds_all_of_its_partitions_that_exist() {
    let dir = with_topic(manual().queues(3));
    let server = Server::start(&dir, &[]);
    let producer = &mut Producer::start(&server);
    let mut request = producer.produce_request(0, batch(&["k"]));
    let sent = request.topics[0].partitions.remove(0);
    let partitions = [2, 9, 0].map(|index| ProducePartition { index, ..sent.clone() }).into();
    request.topics = vec![ByTopic { name: topic_ids::id_of(&mut producer.client), partitions }];
    let results = producer.client.call_as(13, &request).topics.remove(0).partitions;
    let codes = results.iter().map(|it| it.error_code);
    assert!(codes.eq([Code::NONE, Code::UNKNOWN_TOPIC_OR_PARTITION, Code::NONE]));
    assert_eq!(included(&server), [0, 2]);
}

#[test]
fn a_batch_whose_predecessor_is_missing_adds_nothing_until_that_has_come() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let producer = &mut Producer::start(&server);
    let [first, second] = ["debit", "credit"].map(|it| producer.produce_request(0, batch(&[it])));
    assert_eq!(send(producer, 12, &second), Code::OUT_OF_ORDER_SEQUENCE_NUMBER);
    assert_eq!(included(&server), [0; 0]);
    assert_eq!([first, second].map(|it| send(producer, 12, &it)), [Code::NONE; 2]);
}

#[test]
fn a_delayed_write_is_fenced_once_its_transaction_has_ended_its_epoch() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let producer = &mut Producer::start(&server);
    // The transaction's only write is the delayed one, so the server has not seen it begin.
    let delayed = producer.produce_request(0, batch(&["late"]));
    assert_eq!(producer.end_epoch(false), Code::NONE);
    assert_eq!(send(producer, 12, &delayed), Code::INVALID_PRODUCER_EPOCH);
    assert_eq!(included(&server), [0; 0]);

    assert_eq!(write(producer, 12, 0), Code::NONE);
    assert_eq!(send(producer, 12, &delayed), Code::INVALID_PRODUCER_EPOCH);
    assert_eq!(producer.end_epoch(true), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![0], Some(2)));
}

#[test]
fn a_delayed_write_after_an_old_abort_neither_opens_a_transaction_nor_joins_the_next() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let producer = &mut Producer::start(&server);
    assert_eq!(producer.add(&[0]), [Code::NONE]);
    let delayed = producer.produce_request(0, batch(&["late"]));
    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(send(producer, 12, &delayed), Code::TRANSACTION_ABORTABLE);

    drop(server);
    let server = Server::start(&dir, &[]);
    producer.client = server.connect();
    assert_eq!(send(producer, 12, &delayed), Code::TRANSACTION_ABORTABLE);
    assert_eq!(included(&server), [0; 0]);

    // The producer itself goes on as before, with the partitions that it announces.
    assert_eq!(producer.add(&[1]), [Code::NONE]);
    assert_eq!(write(producer, 12, 1), Code::NONE);
    assert_eq!(send(producer, 12, &delayed), Code::TRANSACTION_ABORTABLE);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!([0, 1].map(|it| read_committed(&server, it).0), [vec![], vec![0]]);
}
