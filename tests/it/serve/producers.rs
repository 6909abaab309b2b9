//! What a producer is told: offsets, retries and refusals.

use super::client::*;
use super::protocol::Code;
use super::protocol::data::*;
use super::protocol::records::Record;
use super::protocol::transactions::InitProducerIdRequest;
use super::*;

fn sequenced(id: i64, epoch: i16, sequence: i32) -> Vec<u8> {
    let fields = [&id.to_be_bytes()[..], &epoch.to_be_bytes(), &sequence.to_be_bytes()];
    patched(batch(&["a", "b"]), 43, &fields.concat())
}

#[track_caller]
fn assert_refused(produced: ProduceResult, code: Code, reason: &str) {
    assert_eq!(produced.error_code, code, "{produced:?}");
    assert!(produced.error_message.as_ref().unwrap().contains(reason), "{produced:?}");
}

#[test]
fn a_retry_after_a_kill_gets_its_first_offsets_and_writes_nothing() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let id = client.call(InitProducerIdRequest::default()).producer_id;
    assert_eq!([0, 2].map(|at| client.produce(0, sequenced(id, 1, at)).base_offset), [0, 2]);
    drop(server);

    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    assert_eq!([2, 0, 4].map(|at| client.produce(0, sequenced(id, 1, at)).base_offset), [2, 0, 4]);
    let other = client.call(InitProducerIdRequest::default()).producer_id;
    assert_ne!(other, id);

    let mut code = |batch| client.produce(0, batch).error_code;
    assert_eq!(code(sequenced(id, 1, 7)), Code::OUT_OF_ORDER_SEQUENCE_NUMBER);
    assert_eq!(code(sequenced(id, 0, 6)), Code::INVALID_PRODUCER_EPOCH);
    assert_eq!(code(sequenced(other, 0, 2)), Code::NONE);
    assert_eq!(client.fetch(0).high_watermark, 8);
}

#[test]
fn a_producer_that_idled_until_it_was_forgotten_goes_on_at_its_next_sequence() {
    let mut config = manual();
    config.set("producer.id.expiration.ms", "1").unwrap();
    let dir = with_topic(config);
    assert_eq!(Server::start(&dir, &[]).connect().produce(0, sequenced(7, 0, 0)).base_offset, 0);
    // Starting a server takes longer than a millisecond.
    let produced = Server::start(&dir, &[]).connect().produce(0, sequenced(7, 0, 2));
    assert_eq!((produced.error_code, produced.base_offset), (Code::NONE, 2));
}

#[test]
fn a_batch_does_not_overtake_a_new_producers_first_that_must_be_sent_again() {
    let dir = prepared(|_| {});
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let early = client.produce(0, sequenced(7, 0, 0));
    assert_eq!(early.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
    admin::create(&mut client, admin::new_topic(TOPIC, 1, &[]), false);

    let [in_flight, resent] = [2, 2].map(|at| client.produce(0, sequenced(7, 0, at)));
    assert_refused(in_flight, Code::NOT_ENOUGH_REPLICAS, "before sequence 2");
    assert_refused(resent, Code::OUT_OF_ORDER_SEQUENCE_NUMBER, "sequence 0");
    assert_eq!([0, 2].map(|at| client.produce(0, sequenced(7, 0, at)).base_offset), [0, 2]);
}

#[test]
fn a_refusal_gives_the_queues_start() {
    let dir = prepared(|store| {
        let queue = store.create_topic(TOPIC, manual()).unwrap().queue(0).unwrap();
        queue.append_batch(&[lastword::NewMessage::new("k", "v"); 3]).unwrap();
        queue.trim(2).unwrap();
    });
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let answers = [0, 9].map(|at| client.produce(0, sequenced(7, 0, at)));
    let answers = answers.map(|produced| (produced.error_code, produced.log_start_offset));
    assert_eq!(answers, [(Code::NONE, 2), (Code::OUT_OF_ORDER_SEQUENCE_NUMBER, 2)]);
}

#[test]
fn a_queue_that_cannot_be_written_is_an_error_that_each_version_retries() {
    let dir = with_topic(manual());
    let topic = dir.path().join("topics").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::write(topic.join("0/manifest"), "damaged").unwrap();
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let codes = [3, 4].map(|version| {
        client.send_as(version, &produce_request(0, batch(&["k"])));
        only(client.receive_as::<ProduceRequest>(version).topics).error_code
    });
    assert_eq!(codes, [Code::NOT_LEADER_OR_FOLLOWER, Code::KAFKA_STORAGE_ERROR]);
}

#[test]
fn a_timestamp_too_far_from_the_servers_time_is_refused_where_the_topic_says_so() {
    let dir = prepared(|_| {});
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let topic = admin::new_topic(TOPIC, 1, &[("message.timestamp.after.max.ms", "3600000")]);
    assert_eq!(admin::create(&mut client, topic, false), Code::NONE);
    let at = |timestamp| batch_of(&[Record { timestamp, ..Default::default() }]);
    assert_refused(client.produce(0, at(1 << 50)), Code::INVALID_TIMESTAMP, "after.max.ms");
    assert_eq!([5, -1].map(|timestamp| client.produce(0, at(timestamp)).base_offset), [0, 1]);
}

#[test]
fn a_producer_id_without_its_epoch_is_refused() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let request = InitProducerIdRequest { producer_id: 7, ..Default::default() };
    assert_eq!(server.connect().call(request).error_code, Code::INVALID_REQUEST);
}

#[test]
fn a_bad_batch_is_refused_whole_with_its_reason_and_the_connection_goes_on() {
    let dir = with_topic(manual().max_message_bytes(100));
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let good = || batch(&["a", "b"]);
    let mut flipped = good();
    flipped[65] ^= 1;
    let keyless = [Record { key: Some(b"k"), ..Default::default() }, Record::default()];
    let cases = [
        (flipped, Code::CORRUPT_MESSAGE, "checksum"),
        (good()[..40].to_vec(), Code::INVALID_RECORD, "malformed"),
        ([good(), good()].concat(), Code::INVALID_RECORD, "one whole batch"),
        (patched(good(), 16, &[1]), Code::UNSUPPORTED_FOR_MESSAGE_FORMAT, "0.11"),
        (patched(good(), 22, &[7]), Code::UNSUPPORTED_COMPRESSION_TYPE, "codec 7"),
        (patched(good(), 22, &[1]), Code::INVALID_RECORD, "gzip"),
        (patched(good(), 57, &i32::MAX.to_be_bytes()), Code::INVALID_RECORD, "and has 2"),
        (batch_of(&keyless), Code::INVALID_RECORD, "needs a key"),
        (batch(&["a", &"b".repeat(60)]), Code::MESSAGE_TOO_LARGE, "max.message.bytes"),
    ];
    for (batch, code, reason) in cases {
        assert_refused(client.produce(0, batch), code, reason);
    }
    assert_refused(client.produce(1, good()), Code::UNKNOWN_TOPIC_OR_PARTITION, "queue 1");
    assert_eq!(client.produce(0, good()).base_offset, 0);
}

#[test]
fn a_refusal_under_acks_0_closes_the_connection() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    client.send(&ProduceRequest { acks: 0, ..produce_request(9, batch(&["k"])) });
    client.expect_disconnect();
}

#[test]
fn a_key_in_the_wrong_queue_is_refused_with_the_partitioner_to_use() {
    let dir = with_topic(TopicConfig::default().queues(2));
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let (kept, refused): (Vec<_>, Vec<_>) = (0..2)
        .map(|partition| client.produce(partition, batch(&["key"])))
        .partition(|produced| produced.error_code == Code::NONE);
    assert_eq!(kept.len(), 1);
    assert_refused(refused[0].clone(), Code::INVALID_RECORD, "murmur2");
}

#[test]
fn a_split_topic_is_read_but_takes_no_produce() {
    let dir = prepared(|store| {
        let topic = store.create_topic(TOPIC, TopicConfig::default()).unwrap();
        topic.put("k", "v").unwrap();
        topic.split(0).unwrap();
    });
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    assert_eq!(offsets(&client.fetch(0)).0, [0]);
    for partition in 0..3 {
        let produced = client.produce(partition, batch(&["k"]));
        assert_refused(produced, Code::INVALID_RECORD, "split or merged");
    }
}
