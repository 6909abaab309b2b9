//! A refused batch names the records that are to blame.

use super::*;

fn keyed(key: &[u8]) -> Record<'_> {
    Record { key: Some(key), value: Some(b"v"), timestamp: -1, ..Default::default() }
}

/// The batch must be refused with `code`, for these records, each with these words in its reason.
#[track_caller]
fn assert_blames(result: &ProduceResult, code: Code, expected: &[(i32, &str)]) {
    assert_eq!(
        (result.error_code, result.record_errors.len()),
        (code, expected.len()),
        "{result:?}"
    );
    for (error, (index, words)) in result.record_errors.iter().zip(expected) {
        let reason = error.batch_index_error_message.as_deref().unwrap();
        assert!(error.batch_index == *index && reason.contains(words), "{result:?}");
    }
}

#[test]
fn each_invalid_record_is_named_with_its_reason_and_nothing_is_written() {
    let dir = prepared(|_| {});
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let settings = [
        ("cleanup.policy", "compact"),
        ("max.message.bytes", "2000"),
        ("message.timestamp.before.max.ms", "1000"),
    ];
    assert_eq!(admin::create(client, admin::new_topic(TOPIC, 1, &settings), false), Code::NONE);
    let good = keyed(b"k");
    let keyless = Record { key: None, ..good.clone() };
    let large = Record { value: Some(&[0; 2000]), ..good.clone() };
    let old = Record { timestamp: 5, ..good.clone() };
    let cases = [
        (&keyless, Code::INVALID_RECORD, "needs a key"),
        (&large, Code::MESSAGE_TOO_LARGE, "max.message.bytes"),
        (&old, Code::INVALID_TIMESTAMP, "timestamp 5 is"),
    ];
    for (bad, code, words) in cases {
        let sent = batch_of(&[good.clone(), bad.clone(), good.clone()]);
        assert_blames(&client.produce(0, compressed(&sent, 3, lz4)), code, &[(1, words)]);
        assert_blames(&only(client.call_as(7, &produce_request(0, sent)).topics), code, &[]);
    }
    let mixed = client.produce(0, batch_of(&[keyless, good.clone(), large, old]));
    let expected = [(0, "needs a key"), (2, "max.message.bytes"), (3, "timestamp 5 is")];
    assert_blames(&mixed, Code::INVALID_TIMESTAMP, &expected);
    assert_eq!(client.produce(0, batch_of(&[good])).base_offset, 0);
}

#[test]
fn the_keys_that_belong_to_another_partition_are_named() {
    let (keys, mut strays) = (["a", "b", "c", "d", "e", "f", "g", "h"], Vec::new());
    let dir = prepared(|store| {
        let topic = store.create_topic(TOPIC, TopicConfig::default().queues(2)).unwrap();
        let is_stray = |index: &i32| topic.queue_for(keys[*index as usize]).unwrap().number() == 1;
        strays.extend((0..8).filter(is_stray).map(|index| (index, "belongs to queue 1")));
    });
    assert!((2..8).contains(&strays.len()));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_blames(&client.produce(0, batch(&keys)), Code::INVALID_RECORD, &strays);
    assert_eq!(client.fetch(0).high_watermark, 0);
}

#[test]
fn only_the_first_records_of_a_batch_and_of_a_request_are_named() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut request = produce_request(0, batch_of(&vec![Record::default(); 150]));
    request.topics = vec![request.topics[0].clone(); 12];
    let results = server.connect().call(request).topics.into_iter().flat_map(|it| it.partitions);
    for (place, result) in results.enumerate() {
        let count = if place < 10 { 100 } else { 0 };
        let expected = Vec::from_iter((0..count).map(|index| (index, "needs a key")));
        assert_blames(&result, Code::INVALID_RECORD, &expected);
        assert!(result.error_message.unwrap().contains("message 0 of the batch"));
    }
}
