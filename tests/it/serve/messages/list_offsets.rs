//! ListOffsets.

use super::*;
use crate::serve::protocol::ApiRequest;
use crate::serve::transactional::Producer;

const MAX_TIMESTAMP: i64 = -3;

pub fn query(timestamp: i64) -> ListOffsetsRequest {
    let topics = in_topic([OffsetQuery { timestamp, ..Default::default() }]);
    ListOffsetsRequest { topics, ..Default::default() }
}

#[track_caller]
fn list(client: &mut Client, request: ListOffsetsRequest) -> (i64, i64) {
    let listed = only(client.call(request).topics);
    assert_eq!(listed.error_code, Code::NONE);
    (listed.offset, listed.timestamp)
}

fn stamped(timestamps: &[i64]) -> Vec<u8> {
    let at =
        |(&timestamp, offset)| Record { offset, timestamp, key: Some(b"k"), ..Default::default() };
    batch_of(&Vec::from_iter(timestamps.iter().zip(0..).map(at)))
}

#[test]
fn offsets_are_listed_for_both_ends_and_by_time() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, stamped(&[100, 300, 200]));
    let listed = [-2, -1, 150, 301].map(|timestamp| list(client, query(timestamp)));
    assert_eq!(listed, [(0, -1), (3, -1), (1, 300), (-1, -1)]);

    let mut twice = query(-1);
    twice.topics[0].partitions.extend(query(-2).topics.remove(0).partitions);
    let codes = client.call(twice).topics.remove(0).partitions.into_iter().map(|it| it.error_code);
    assert!(codes.eq([Code::INVALID_REQUEST; 2]));
}

#[test]
fn each_special_timestamp_is_known_from_its_own_version_on() {
    let dir = with_topic(manual().cleanup_policy(lastword::CleanupPolicy::Delete));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(list(client, query(MAX_TIMESTAMP)), (-1, -1));
    client.produce(0, stamped(&[900, 100, 300, 300, 200]));
    assert_eq!(list(client, query(MAX_TIMESTAMP)), (0, 900));
    let topics = in_topic([DeleteRecordsPartition { partition_index: 0, offset: 1 }]);
    client.call(DeleteRecordsRequest { topics, timeout_ms: 0 });

    assert_eq!(ListOffsetsRequest::VERSIONS, 1..=10);
    let cases = [(-2, 1, (1, -1)), (-3, 7, (2, 300)), (-4, 8, (1, -1)), (-5, 9, (-1, -1))];
    for (timestamp, first, found) in cases.into_iter().chain([(-6, i16::MAX, (-1, -1))]) {
        for version in ListOffsetsRequest::VERSIONS {
            let listed = only(client.call_as(version, &query(timestamp)).topics);
            let expected = match version >= first {
                true => (Code::NONE, found),
                false => (Code::UNSUPPORTED_VERSION, (-1, -1)),
            };
            assert_eq!((listed.error_code, (listed.offset, listed.timestamp)), expected);
        }
    }
}

#[test]
fn the_greatest_timestamp_is_a_committed_messages_that_the_reader_can_reach() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (client, mut producer) = (&mut server.connect(), Producer::start(&server));
    let both = |client: &mut Client| {
        [IsolationLevel::ReadCommitted, IsolationLevel::ReadUncommitted].map(|isolation_level| {
            list(client, ListOffsetsRequest { isolation_level, ..query(MAX_TIMESTAMP) })
        })
    };
    client.produce(0, stamped(&[100]));
    producer.add(&[0]);
    producer.produce(0, stamped(&[900]));
    client.produce(0, stamped(&[200]));
    assert_eq!(both(client), [(0, 100), (2, 200)]);
    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(both(client), [(2, 200); 2]);

    producer.add(&[0]);
    producer.produce(0, stamped(&[500]));
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(both(client), [(4, 500); 2]);
}
