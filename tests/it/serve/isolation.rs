//! What readers see of transactions, and that they get past what they do not see.

use std::time::Duration;

use super::client::*;
use super::messages::waiting;
use super::protocol::IsolationLevel::{ReadCommitted, ReadUncommitted};
use super::protocol::compression::DecodeBudget;
use super::protocol::records::{Batch, BatchWriter, Record};
use super::protocol::{Api, Code, data::*};
use super::transactional::*;
use super::*;

const LATEST: i64 = -1;

fn list_offset(client: &mut Client, isolation_level: IsolationLevel, timestamp: i64) -> i64 {
    let topics = in_topic([OffsetQuery { timestamp, ..Default::default() }]);
    let request = ListOffsetsRequest { isolation_level, topics, ..Default::default() };
    let listed = only(client.call(request).topics);
    assert_eq!(listed.error_code, Code::NONE);
    listed.offset
}

fn at(timestamp: i64) -> Vec<u8> {
    batch_of(&[Record { key: Some(b"k"), timestamp, ..Default::default() }])
}

#[test]
fn only_a_reader_of_committed_messages_stops_at_an_open_transaction_and_skips_an_aborted_one() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut producer, client) = (Producer::start(&server), &mut server.connect());
    client.produce(0, at(100));
    producer.add(&[0]);
    producer.produce(0, at(200));
    client.produce(0, at(300));

    let fetched = only(client.call(committed_fetch(0)).topics);
    assert_eq!((fetched.last_stable_offset, fetched.high_watermark), (1, 3));
    assert_eq!(offsets(&fetched), (vec![0], Some(1)));
    assert_eq!(offsets(&only(client.call(committed_fetch(2)).topics)), (vec![], None));
    assert_eq!(offsets(&client.fetch(0)), (vec![0, 1, 2], Some(3)));
    assert_eq!([LATEST, 100, 300].map(|it| list_offset(client, ReadCommitted, it)), [1, 0, -1]);
    assert_eq!([LATEST, 100, 300].map(|it| list_offset(client, ReadUncommitted, it)), [3, 0, 2]);

    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![0, 2], Some(4)));
    assert_eq!(offsets(&client.fetch(0)), (vec![0, 1, 2], Some(4)));
    assert_eq!([LATEST, 200].map(|it| list_offset(client, ReadCommitted, it)), [4, 2]);
}

#[test]
fn an_unknown_isolation_level_closes_the_connection() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let mut client = server.connect();
    client.send_body(Api::ListOffsets.key(), 2, &[0, 0, 0, 0, 2, 0, 0, 0, 0]);
    client.expect_disconnect();
    server.logged("2 is no isolation level");
}

#[test]
fn a_waiting_fetch_sleeps_through_an_open_transaction_and_wakes_at_its_commit() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    let [mut committed, mut tiny, mut uncommitted] = [(); 3].map(|()| server.connect());
    committed.send(&waiting(committed_fetch(0)));
    uncommitted.send(&waiting(fetch_request(0)));
    producer.write(0, &["a"]);
    tiny.send(&waiting(FetchRequest { max_bytes: 1, ..committed_fetch(0) }));
    assert_eq!(offsets(&only(uncommitted.receive::<FetchRequest>().topics)).0, [0]);

    producer.write(0, &["b"]);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(offsets(&only(committed.receive::<FetchRequest>().topics)).0, [0, 1]);
    assert_eq!(offsets(&only(tiny.receive::<FetchRequest>().topics)).0, [0]);
}

#[test]
fn a_marker_is_in_place_when_its_transaction_is_acknowledged() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    for round in 1..=50 {
        producer.write(0, &["k"]);
        assert_eq!(if round % 2 == 0 { producer.commit() } else { producer.abort() }, Code::NONE);
        assert_eq!(list_offset(&mut producer.client, ReadCommitted, LATEST), 2 * round);
    }
}

#[test]
fn a_gap_at_the_end_of_a_response_is_one_marker_and_any_other_is_nothing() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    for _ in 0..3 {
        producer.write(0, &["k"]);
        assert_eq!(producer.commit(), Code::NONE);
    }
    let fetched = only(producer.client.call(committed_fetch(0)).topics);
    assert_eq!(offsets(&fetched), (vec![0, 2, 4], Some(6)));
    let [messages, marker] = batches(fetched.records).try_into().unwrap();
    assert_eq!((messages[22], marker[22]), (0, TRANSACTIONAL_FLAG | CONTROL_FLAG));
    assert_eq!(marker.len(), BatchWriter::MARKER_SIZE);
}

#[test]
fn a_client_that_may_not_know_markers_gets_an_empty_batch_at_the_end_of_a_gap() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["k"]);
    assert_eq!(producer.commit(), Code::NONE);
    for (version, request, flags) in [
        (4, fetch_request(0), 0),
        (10, fetch_request(0), 0),
        (11, fetch_request(0), TRANSACTIONAL_FLAG | CONTROL_FLAG),
        (4, committed_fetch(0), TRANSACTIONAL_FLAG | CONTROL_FLAG),
    ] {
        let fetched = only(producer.client.call_as(version, &request).topics);
        assert_eq!(offsets(&fetched), (vec![0], Some(2)));
        assert_eq!(batches(fetched.records)[1][22], flags, "version {version}");
    }
}

#[test]
fn one_fetch_crosses_a_long_run_of_aborted_messages_whatever_its_limit() {
    let dir = with_topic(manual().segment_bytes(64 << 10));
    let server = Server::start(&dir, &[]);
    let (mut producer, key) = (Producer::start(&server), "k".repeat(1000));
    for _ in 0..30 {
        producer.write(0, &[key.as_str(); 50]);
        assert_eq!(producer.abort(), Code::NONE);
    }
    let (end, request) = (30 * 51, waiting(FetchRequest { max_bytes: 1, ..committed_fetch(0) }));
    let fetched = only(producer.client.call(request.clone()).topics);
    assert_eq!(offsets(&fetched), (vec![], Some(end)));

    server.connect().produce(0, batch(&[&key]));
    assert_eq!(offsets(&only(producer.client.call(request).topics)), (vec![end], Some(end + 1)));
}

#[test]
fn a_key_that_equals_a_markers_reaches_clients_also_after_compaction() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut producer, keys) = (Producer::start(&server), ["\0\0\0\0", "\0\0\0\x01"]);
    producer.write(0, &keys);
    assert_eq!(producer.commit(), Code::NONE);
    producer.write(0, &keys);
    assert_eq!(producer.abort(), Code::NONE);
    let check = |server: Server| {
        let fetched = only(server.connect().call(committed_fetch(0)).topics);
        assert_eq!(offsets(&fetched), (vec![0, 1], Some(6)));
        let (bytes, budget) = (batches(fetched.records).remove(0), &mut DecodeBudget::new(1 << 20));
        let batch = Batch::decode(&bytes, budget).unwrap();
        let found = batch.records(budget).unwrap().into_iter().map(|record| record.key.unwrap());
        assert!(found.eq(keys.map(str::as_bytes)));
    };
    check(server);
    compact(&dir);
    check(Server::start(&dir, &[]));
}

#[test]
fn deleting_the_first_records_of_an_open_transaction_leaves_the_rest_undecided() {
    let dir = with_topic(manual().cleanup_policy(lastword::CleanupPolicy::Delete));
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["a", "b", "c"]);
    assert_eq!(admin::trim(&mut producer.client, 2), (Code::NONE, 2));
    drop(server);

    let server = Server::start(&dir, &[]);
    producer.client = server.connect();
    let read = || only(server.connect().call(committed_fetch(2)).topics);
    assert_eq!((offsets(&read()), read().last_stable_offset), ((vec![], None), 2));
    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(offsets(&read()), (vec![], Some(4)));
}

fn compact(dir: &TempDir) {
    let store = Store::options().compaction(CompactionStart::Paused).open(dir.path()).unwrap();
    store.topic(TOPIC).unwrap().compact().unwrap();
    store.close().unwrap();
}

#[test]
fn fetches_reach_the_end_after_compaction_has_left_only_markers_or_nothing() {
    for delete_retention in [Duration::from_secs(3600), Duration::ZERO] {
        let dir = with_topic(manual().delete_retention(delete_retention));
        let server = Server::start(&dir, &[]);
        let mut producer = Producer::start(&server);
        for _ in 0..5 {
            producer.write(0, &["a", "b"]);
            assert_eq!(producer.abort(), Code::NONE);
        }
        drop(server);
        compact(&dir);
        compact(&dir);

        let server = Server::start(&dir, &[]);
        producer.client = server.connect();
        for request in (0..15).flat_map(|at| [committed_fetch(at), fetch_request(at)]) {
            let fetched = only(producer.client.call(waiting(request)).topics);
            assert_eq!((offsets(&fetched), fetched.last_stable_offset), ((vec![], Some(15)), 15));
        }
        producer.write(0, &["c"]);
        assert_eq!(producer.commit(), Code::NONE);
        assert_eq!(read_committed(&server, 0), (vec![15], Some(17)));
    }
}
