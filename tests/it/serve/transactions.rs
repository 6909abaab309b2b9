//! A transactional producer's requests: their order, fencing, and what survives a kill.

use std::collections::BTreeSet;

use super::client::*;
use super::messages::waiting;
use super::protocol::{Code, admin::*, data::*, groups::*, transactions::*};
use super::transactional::*;
use super::*;

#[test]
fn a_transaction_shows_in_all_of_its_partitions_or_in_none() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let find = FindCoordinatorRequest { key: NAME.into(), key_type: 1, ..Default::default() };
    let found = server.connect().call_as(3, &find);
    assert_eq!(format!("{}:{}", found.host, found.port), server.address);

    let mut producer = Producer::start(&server);
    let read = || [0, 1].map(|partition| read_committed(&server, partition).0);
    producer.write(0, &["a", "b"]);
    producer.write(1, &["c"]);
    assert!(read().iter().all(Vec::is_empty));
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(read(), [vec![0, 1], vec![0]]);

    producer.write(0, &["a"]);
    producer.write(1, &["c"]);
    assert_eq!(producer.abort(), Code::NONE);
    assert_eq!(read(), [vec![0, 1], vec![0]]);
}

#[test]
fn an_end_may_be_repeated_but_not_reversed() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    assert_eq!([producer.commit(), producer.abort()], [Code::INVALID_TXN_STATE; 2]);
    let expected = [Code::NONE, Code::NONE, Code::INVALID_TXN_STATE];
    producer.write(0, &["a"]);
    assert_eq!([producer.commit(), producer.commit(), producer.abort()], expected);
    producer.write(0, &["b"]);
    assert_eq!([producer.abort(), producer.abort(), producer.commit()], expected);
    assert_eq!(read_committed(&server, 0), (vec![0], Some(4)));
}

#[test]
fn an_end_that_bumps_the_epoch_is_answered_alike_when_repeated_also_after_a_kill() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["a"]);
    let (commit, abort) = (producer.end_request(true), producer.end_request(false));
    let first = producer.client.call(commit.clone());
    let answer = (first.error_code, first.producer_id, first.producer_epoch);
    assert_eq!(answer, (Code::NONE, producer.id, 1));
    assert_eq!(producer.client.call(commit.clone()), first);
    drop(server);

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(client.call(commit), first);
    let reversed = EndTxnResponse { error_code: Code::INVALID_TXN_STATE, ..Default::default() };
    assert_eq!(client.call(abort), reversed);
    assert_eq!(read_committed(&server, 0), (vec![0], Some(2)));
    assert_eq!(describe(&server, NAME).transaction_state, "CompleteCommit");
}

#[test]
fn no_delayed_request_touches_the_transaction_after_an_end_that_bumps_the_epoch() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut producer, client) = (Producer::start(&server), &mut server.connect());
    producer.write(0, &["a"]);
    let write = producer.produce_request(0, batch(&["late"]));
    let ends = [true, false].map(|committed| producer.end_request(committed));
    assert_eq!(producer.end_epoch(false), Code::NONE);

    producer.write(0, &["b"]);
    assert_eq!(only(client.call(write).topics).error_code, Code::INVALID_PRODUCER_EPOCH);
    assert_eq!(ends.map(|end| client.call(end).error_code), [Code::PRODUCER_FENCED; 2]);
    producer.write(0, &["c"]);
    assert_eq!(producer.end_epoch(true), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![2, 3], Some(5)));
    assert_eq!(
        [true, false].map(|it| producer.end_epoch(it)),
        [Code::INVALID_TXN_STATE, Code::NONE]
    );
    assert_eq!(producer.epoch, 3);
}

#[test]
fn a_retry_writes_nothing_and_sequences_go_on_across_transactions() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.add(&[0]);
    let first = producer.produce_request(0, batch(&["a", "b"]));
    for _ in 0..2 {
        assert_eq!(only(producer.client.call(first.clone()).topics).base_offset, 0);
    }
    assert_eq!(producer.commit(), Code::NONE);

    producer.write(0, &["c"]);
    assert_eq!(only(producer.client.call(first).topics).base_offset, 0);
    producer.sequences[0] += 1;
    assert_eq!(producer.produce(0, batch(&["d"])).error_code, Code::OUT_OF_ORDER_SEQUENCE_NUMBER);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![0, 1, 3], Some(5)));
}

#[test]
fn a_delayed_write_after_an_abort_is_refused_and_never_holds_the_stable_end_back() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["a"]);
    let delayed = producer.produce_request(0, batch(&["late"]));
    assert_eq!(producer.abort(), Code::NONE);

    let mut client = server.connect();
    assert_eq!(only(client.call(delayed.clone()).topics).error_code, Code::INVALID_TXN_STATE);
    // Nor does it get into the next transaction, which has another partition.
    producer.write(1, &["b"]);
    assert_eq!(only(client.call(delayed).topics).error_code, Code::INVALID_TXN_STATE);
    assert_eq!(client.produce(0, batch(&["plain"])).base_offset, 2);
    let fetched = only(client.call(committed_fetch(0)).topics);
    assert_eq!((offsets(&fetched).0, fetched.last_stable_offset), (vec![2], 3));
}

#[test]
fn no_partition_is_added_unless_all_of_them_exist() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    let unknown = Code::UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(producer.add(&[0, 1, -1]), [Code::OPERATION_NOT_ATTEMPTED, unknown, unknown]);
    assert_eq!(producer.produce(0, batch(&["a"])).error_code, Code::INVALID_TXN_STATE);
}

#[test]
fn a_client_cannot_write_a_control_batch_or_half_of_a_transactional_one() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.add(&[0]);
    let valid = producer.produce_request(0, batch(&["\0\0\0\x01"]));
    let bytes = valid.topics[0].partitions[0].records.clone().unwrap().to_vec();
    let flagged = |flags| patched(bytes.clone(), 22, &[flags]);
    let cases = [
        (Some(NAME), flagged(TRANSACTIONAL_FLAG | CONTROL_FLAG), Code::INVALID_RECORD),
        (Some(NAME), flagged(CONTROL_FLAG), Code::INVALID_RECORD),
        (None, patched(batch(&["k"]), 22, &[CONTROL_FLAG]), Code::INVALID_RECORD),
        (Some(NAME), patched(batch(&["k"]), 22, &[TRANSACTIONAL_FLAG]), Code::INVALID_RECORD),
        (None, bytes.clone(), Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
        (Some(NAME), flagged(0), Code::INVALID_TXN_STATE),
        (Some("other"), bytes.clone(), Code::INVALID_PRODUCER_ID_MAPPING),
    ];
    for (name, batch, code) in cases {
        let transactional_id = name.map(String::from);
        let request = ProduceRequest { transactional_id, ..produce_request(0, batch) };
        assert_eq!(only(producer.client.call(request).topics).error_code, code);
    }
    assert_eq!(only(producer.client.call(valid).topics).base_offset, 0);
}

/// The codes of AddPartitionsToTxn, AddOffsetsToTxn, EndTxn, TxnOffsetCommit and Produce.
fn codes_in(version: i16, producer: &mut Producer) -> [Code; 5] {
    let (add, group) = (producer.add_request(&[0]), producer.add_group_request("readers"));
    let (end, offset) = (producer.end_request(true), producer.offset_request("readers", 1));
    [
        only(producer.client.call_as(version, &add).topics).partition_error_code,
        producer.client.call_as(version, &group).error_code,
        producer.client.call_as(version, &end).error_code,
        only(producer.client.call_as(version, &offset).topics).error_code,
        producer.produce(0, batch(&["zombie"])).error_code,
    ]
}

#[test]
fn a_new_instance_aborts_the_old_ones_transaction_and_fences_it_in_each_versions_words() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut old = Producer::start(&server);
    old.write(0, &["old"]);
    let mut new = Producer::start(&server);
    assert_eq!((new.id, new.epoch), (old.id, old.epoch + 1));
    assert_eq!(read_committed(&server, 0), (vec![], Some(2)));

    let (epoch, fenced) = (Code::INVALID_PRODUCER_EPOCH, Code::PRODUCER_FENCED);
    for (version, code) in (0..).zip([epoch, epoch, fenced, fenced]) {
        assert_eq!(codes_in(version, &mut old), [code, code, code, epoch, epoch], "{version}");
    }
    let bump = old.bump_request();
    assert_eq!(
        [3, 4].map(|version| old.client.call_as(version, &bump).error_code),
        [epoch, fenced]
    );

    new.write(0, &["new"]);
    assert_eq!(new.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![2], Some(4)));
}

#[test]
fn an_id_that_was_not_given_out_for_the_name_is_told_so() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.id += 1;
    assert_eq!(codes_in(3, &mut producer), [Code::INVALID_PRODUCER_ID_MAPPING; 5]);
    (producer.id, producer.name) = (producer.id - 1, "other".into());
    assert_eq!(codes_in(3, &mut producer), [Code::INVALID_PRODUCER_ID_MAPPING; 5]);
}

#[test]
fn a_producer_bumps_its_own_epoch_once_however_often_it_asks() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["a", "b"]);
    for _ in 0..2 {
        let given = producer.client.call(producer.bump_request());
        assert_eq!((given.producer_id, given.producer_epoch), (producer.id, 1));
    }
    (producer.epoch, producer.sequences) = (1, [0; 2]);
    producer.write(0, &["c"]);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0), (vec![3], Some(5)));
}

#[test]
fn a_transaction_that_times_out_is_aborted_with_no_request_and_its_producer_may_start_again() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start_as(&server, NAME, 2000);
    producer.write(0, &["a"]);
    let fetched = only(server.connect().call(waiting(committed_fetch(0))).topics);
    assert!(offsets(&fetched).0.is_empty());
    assert_eq!(producer.commit(), Code::PRODUCER_FENCED);

    producer.epoch = producer.client.call(producer.bump_request()).producer_epoch;
    producer.sequences = [0; 2];
    assert_eq!(producer.add(&[0]), [Code::NONE]);
    assert_eq!(read_committed(&server, 0), (vec![], Some(2)));
}

#[test]
fn the_timeout_that_a_bump_names_counts_also_after_a_transaction_has_timed_out() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start_as(&server, NAME, 1);
    producer.add(&[0]);
    while producer.add(&[0]) == [Code::NONE] {}
    assert_eq!(producer.client.call(producer.bump_request()).error_code, Code::NONE);
    assert_eq!(describe(&server, NAME).transaction_timeout_ms, TIMEOUT_MS);
}

#[test]
fn a_bad_timeout_an_empty_id_and_one_id_too_many_are_refused() {
    let dir = prepared(|store| {
        store.alter(|config| config.set("transaction.max.timeout.ms", "5000")).unwrap();
        store.alter(|config| config.set("transactional.id.max", "1")).unwrap();
    });
    let mut server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let mut code = |name, timeout| client.call(init_request(name, timeout)).error_code;
    assert_eq!([-1, 0, 5001].map(|it| code(NAME, it)), [Code::INVALID_TRANSACTION_TIMEOUT; 3]);
    assert_eq!(code("", 5000), Code::INVALID_REQUEST);
    let codes = [NAME, "second", NAME].map(|name| code(name, 5000));
    assert_eq!(codes, [Code::NONE, Code::POLICY_VIOLATION, Code::NONE]);
    server.logged("transaction.max.timeout.ms");
    server.logged("transactional.id.max");
}

#[test]
fn an_idle_id_expires_and_starts_afresh_but_one_with_an_open_transaction_does_not() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap();
        store.alter(|config| config.set("transactional.id.expiration.ms", "2000")).unwrap();
    });
    let server = Server::start(&dir, &[]);
    let mut open = Producer::start_as(&server, "open", TIMEOUT_MS);
    open.write(0, &["a"]);
    let mut idle = Producer::start(&server);
    let expired = (0..1200).any(|_| {
        let pause = FetchRequest { max_wait_ms: 50, ..waiting(committed_fetch(0)) };
        assert!(offsets(&only(idle.client.call(pause).topics)).0.is_empty());
        describe(&server, NAME).error_code == Code::TRANSACTIONAL_ID_NOT_FOUND
    });
    assert!(expired);
    assert_eq!(idle.add(&[0]), [Code::INVALID_PRODUCER_ID_MAPPING]);
    let given = idle.client.call(idle.bump_request());
    assert!(given.error_code == Code::NONE && given.producer_id != idle.id, "{given:?}");
    assert_eq!(open.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0).0, [0]);
}

#[test]
fn an_open_transaction_its_sequences_and_its_epoch_survive_a_kill() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let (mut fenced, mut producer) = (Producer::start(&server), Producer::start(&server));
    producer.write(0, &["aborted"]);
    assert_eq!(producer.abort(), Code::NONE);
    producer.add(&[0, 1]);
    let sent = producer.produce_request(0, batch(&["a"]));
    producer.client.call(sent.clone());
    drop(server);

    let server = Server::start(&dir, &[]);
    (fenced.client, producer.client) = (server.connect(), server.connect());
    assert_eq!(read_committed(&server, 0), (vec![], Some(2)));
    assert_eq!(fenced.abort(), Code::PRODUCER_FENCED);
    assert_eq!(only(producer.client.call(sent).topics).base_offset, 2);
    assert_eq!(producer.produce(1, batch(&["b"])).error_code, Code::NONE);
    assert_eq!(producer.commit(), Code::NONE);
    drop(server);

    let server = Server::start(&dir, &[]);
    producer.client = server.connect();
    assert_eq!([producer.commit(), producer.abort()], [Code::NONE, Code::INVALID_TXN_STATE]);
    assert_eq!(read_committed(&server, 0), (vec![2], Some(4)));
    assert_eq!(read_committed(&server, 1), (vec![0], Some(2)));
}

#[test]
fn a_transaction_that_was_open_at_a_kill_still_times_out() {
    let dir = with_topic(manual());
    Producer::start_as(&Server::start(&dir, &[]), NAME, 2000).write(0, &["a"]);
    let server = Server::start(&dir, &[]);
    let fetched = only(server.connect().call(waiting(committed_fetch(0))).topics);
    assert!(offsets(&fetched).0.is_empty());
    assert_eq!(describe(&server, NAME).producer_epoch, 1);
}

#[test]
fn a_transaction_commits_in_the_topics_that_are_left() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    admin::create(&mut producer.client, admin::new_topic("brief", 1, &[]), false);
    let (mut add, mut write) =
        (producer.add_request(&[0]), producer.produce_request(0, batch(&["a"])));
    (add.topics[0].name, write.topics[0].name) = ("brief".into(), "brief".into());
    producer.client.call(add);
    assert_eq!(only(producer.client.call(write.clone()).topics).error_code, Code::NONE);
    producer.sequences = [0; 2];
    producer.write(0, &["kept"]);

    admin::delete(&mut producer.client, &["brief"]);
    admin::create(&mut producer.client, admin::new_topic("brief", 1, &[]), false);
    assert_eq!(only(producer.client.call(write).topics).error_code, Code::INVALID_TXN_STATE);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0).0, [0]);
}

fn describe(server: &Server, name: &str) -> DescribedTransaction {
    let request = DescribeTransactionsRequest { transactional_ids: vec![name.into(); 2] };
    let [described] = server.connect().call(request).transaction_states.try_into().unwrap();
    described
}

#[test]
fn transactions_are_listed_by_state_producer_and_age() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let [mut aborted, mut committed, empty, mut open] =
        ["a", "c", "e", "o"].map(|name| Producer::start_as(&server, name, TIMEOUT_MS));
    [&mut open, &mut aborted, &mut committed].into_iter().for_each(|it| it.write(0, &["k"]));
    assert_eq!([aborted.abort(), committed.commit()], [Code::NONE; 2]);

    let list = |states: &[&str], ids: &[i64], duration_filter| {
        let response = server.connect().call(ListTransactionsRequest {
            state_filters: states.iter().map(|&it| it.into()).collect(),
            producer_id_filters: ids.into(),
            duration_filter,
            transactional_id_pattern: None,
        });
        let listed = response.transaction_states.iter();
        let listed = listed.map(|it| format!("{}={}", it.transactional_id, it.transaction_state));
        listed.chain(response.unknown_state_filters.clone()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(list(&[], &[], -1), "a=CompleteAbort c=CompleteCommit e=Empty o=Ongoing");
    assert_eq!(list(&["Ongoing", "PrepareCommit"], &[], -1), "o=Ongoing");
    assert_eq!(list(&["Nonsense"], &[], -1), "Nonsense");
    assert_eq!(list(&[], &[empty.id], -1), "e=Empty");
    assert_eq!([0, TIMEOUT_MS.into()].map(|age| list(&[], &[], age)), ["o=Ongoing", ""]);
}

#[test]
fn transactions_are_listed_by_a_pattern_that_matches_their_whole_id() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    for name in ["pay-1", "pay-22", "repay-1"] {
        Producer::start_as(&server, name, TIMEOUT_MS);
    }
    let list = |pattern: &str| {
        let transactional_id_pattern = Some(pattern.into());
        let request = ListTransactionsRequest { transactional_id_pattern, ..Default::default() };
        let response = server.connect().call(request);
        let names = response.transaction_states.into_iter().map(|it| it.transactional_id);
        (response.error_code, Vec::from_iter(names).join(" "))
    };
    assert_eq!(list(r"pay-\d"), (Code::NONE, "pay-1".into()));
    assert_eq!(list(""), (Code::NONE, "pay-1 pay-22 repay-1".into()));
    assert_eq!(list("("), (Code::INVALID_REGULAR_EXPRESSION, String::new()));
}

#[test]
fn an_open_transaction_is_described_and_measured_and_no_internal_topic_shows() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let (mut producer, mut client) = (Producer::start(&server), server.connect());
    client.produce(0, batch(&["plain"]));
    producer.write(0, &["a", "b"]);
    producer.add(&[1]);
    assert_eq!(
        [producer.add_group("readers"), producer.send_offset("readers", 1)],
        [Code::NONE; 2]
    );

    let described = describe(&server, NAME);
    assert_eq!((described.producer_id, described.producer_epoch), (producer.id, 0));
    assert_eq!((&*described.transaction_state, described.topics), ("Ongoing", in_topic([0, 1])));
    assert!(described.transaction_start_time_ms > 0);
    assert_eq!(describe(&server, "other").error_code, Code::TRANSACTIONAL_ID_NOT_FOUND);

    let mut producers = || {
        let request = DescribeProducersRequest { topics: in_topic([0, 0, 2]) };
        let [found, missing] = client.call(request).topics.remove(0).partitions.try_into().unwrap();
        assert_eq!(missing.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
        let all = found.active_producers.into_iter();
        Vec::from_iter(
            all.map(|it| (it.producer_id, it.last_sequence, it.current_txn_start_offset)),
        )
    };
    assert_eq!(producers(), [(producer.id, 1, 1)]);
    let samples = [
        "lastword_transactional_ids 1",
        "lastword_transactions_open 1",
        "lastword_queue_last_stable_offset{topic=\"t\",queue=\"0\"} 1",
    ];
    metrics::assert_samples(&server, &samples);
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(producers(), [(producer.id, 1, -1)]);
    metrics::assert_samples(&server, &["lastword_transactions_open 0"]);

    let topics = client.call(MetadataRequest { topics: None, ..Default::default() }).topics;
    assert!(topics.iter().map(|it| it.name.as_deref()).eq([Some(TOPIC)]));
    for name in ["transactions", "groups"] {
        let topic = admin::metadata(&mut client, name, false);
        assert_eq!(topic.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
    }
}

#[test]
fn a_long_id_is_not_repeated_for_each_partition_that_is_refused() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut producer = Producer::start_as(&server, &"x".repeat(30_000), TIMEOUT_MS);
    let mut reasons = BTreeSet::new();
    for (id, epoch) in [(producer.id, 0), (producer.id, 1), (7, 0)] {
        (producer.id, producer.epoch) = (id, epoch);
        reasons.extend(producer.produce(0, batch(&["k"])).error_message);
    }
    assert!(reasons.len() == 3 && reasons.iter().all(|it| it.len() < 100), "{reasons:?}");
}

#[test]
fn a_transaction_cannot_grow_without_bound_and_still_commits() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let mut producer = Producer::start(&server);
    producer.write(0, &["a"]);
    let mut codes = (0..40).map(|n| producer.add_group(&format!("{n:x<32000}")));
    assert_eq!(codes.position(|code| code == Code::POLICY_VIOLATION), Some(32));
    server.logged("over the limit of 1048576");
    assert_eq!(producer.commit(), Code::NONE);
    assert_eq!(read_committed(&server, 0).0, [0]);
}
