//! `--max-memory-bytes`: what clients can make the server hold, and which are served meanwhile.

use std::io::Write;
use std::thread;
use std::time::Duration;

use super::client::*;
use super::messages::{CODECS, waiting};
use super::protocol::Code;
use super::protocol::admin::*;
use super::protocol::data::*;
use super::protocol::groups::*;
use super::protocol::records::Record;
use super::*;

const MIB: usize = 1 << 20;

fn one_message(size: usize) -> Vec<u8> {
    batch_of(&[Record { key: Some(b"k"), value: Some(&vec![7; size]), ..Default::default() }])
}

/// A store whose topic holds more than one response can.
fn well_filled() -> TempDir {
    prepared(|store| {
        // The compactor would map all that is written, and mapped pages count as the process's.
        let config = manual().cleanup_policy(lastword::CleanupPolicy::Delete);
        let topic = store.create_topic(TOPIC, config).unwrap();
        for key in 0..200 {
            let key = key.to_string();
            topic.queue(0).unwrap().append(lastword::NewMessage::new(&key, &[7; 90_000])).unwrap();
        }
    })
}

fn largest_fetch() -> FetchRequest {
    let partition = FetchPartition { partition_max_bytes: 16 << 20, ..Default::default() };
    FetchRequest { topics: in_topic([partition]), ..Default::default() }
}

#[track_caller]
fn assert_goes_on(client: &mut Client, size: usize) {
    let produced = client.produce(0, one_message(size));
    assert_eq!(produced.error_code, Code::NONE);
    assert_eq!(offsets(&client.fetch(produced.base_offset)).0[0], produced.base_offset as u64);
}

#[cfg(target_os = "linux")]
#[track_caller]
fn assert_peak_below(server: &Server, limit: usize) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10;
    assert!(peak < limit, "it took {} MiB", peak / MIB);
}

#[cfg(target_os = "linux")]
#[test]
fn responses_that_nobody_reads_stay_within_the_budget() {
    let dir = well_filled();
    let server = Server::start(&dir, &[]);
    let mut stalled: Vec<_> = (0..65).map(|_| server.connect()).collect();
    stalled.iter_mut().for_each(|client| client.send(&largest_fetch()));
    // Each has either the start of its response, or has been disconnected.
    stalled.iter().for_each(|client| _ = client.stream.peek(&mut [0]));
    assert_goes_on(&mut server.connect(), 900_000);
    assert_peak_below(&server, 256 * MIB);
}

#[cfg(target_os = "linux")]
#[test]
fn many_readers_and_unpackers_at_once_stay_within_the_budget() {
    let dir = well_filled();
    let server = Server::start(&dir, &["--max-memory-bytes=64MiB"]);
    let value = vec![7; 900_000];
    // The key index would map these messages to compare their keys.
    let record = Record { key: None, value: Some(&value), ..Default::default() };
    let (codec, compress) = CODECS[4];
    let packed = compressed(&batch_of(&vec![record; 8]), codec, compress);
    thread::scope(|scope| {
        for mut client in (0..20).map(|_| server.connect()) {
            let packed = packed.clone();
            scope.spawn(move || {
                assert_eq!(client.produce(0, packed).error_code, Code::NONE);
                for _ in 0..3 {
                    assert!(!only(client.call(largest_fetch()).topics).records.is_empty());
                }
            });
        }
    });
    // The rest is the program, the store's own memory, and what is mapped for reading.
    assert_peak_below(&server, (64 + 96) * MIB);
}

#[cfg(target_os = "linux")]
#[test]
fn requests_that_nobody_finishes_stay_within_the_budget() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let mut unfinished = vec![0; 31 * MIB];
    unfinished[..4].copy_from_slice(&(31 * MIB as u32).to_be_bytes());
    let stalled: Vec<_> = (0..30).map(|_| server.connect()).collect();
    thread::scope(|scope| {
        for Client { stream, .. } in &stalled {
            // Most of them are not read from, and give up.
            stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
            scope.spawn(|| _ = { &*stream }.write_all(&unfinished));
        }
    });
    assert_goes_on(&mut server.connect(), 900_000);
    assert_peak_below(&server, 256 * MIB);
    server.logged("--max-memory-bytes");
}

#[test]
fn a_trickle_does_not_keep_memory_from_others() {
    let dir = with_topic(manual().max_message_bytes(4 << 20));
    let mut server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let (mut slow, mut pacer) = (server.connect(), server.connect());
    slow.stream.write_all(&(31 * MIB as u32).to_be_bytes()).unwrap();
    // More than a socket holds, so the server has begun to read it.
    slow.stream.write_all(&vec![0; 16 * MIB]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_goes_on(&mut server.connect(), MIB));
        while slow.stream.write_all(&[0]).is_ok() {
            pacer.call(ApiVersionsRequest::default());
        }
    });
    server.logged("--max-memory-bytes");
}

#[test]
fn a_client_that_reads_nothing_is_disconnected_for_one_that_needs_its_memory() {
    let dir = well_filled();
    let mut server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let mut stalled = server.connect();
    (0..100).for_each(|_| stalled.send(&largest_fetch()));
    let mut other = server.connect();
    while !server.scrape("/metrics").contains("\nlastword_connections_dropped_total 1\n") {
        assert_goes_on(&mut other, 500_000);
    }
    server.logged("--max-memory-bytes");
}

#[test]
fn requests_and_responses_larger_than_the_budget_take_turns() {
    let dir = with_topic(manual().max_message_bytes(4 << 20));
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let plain = one_message(2 * MIB);
    let packed = CODECS.map(|(codec, compress)| compressed(&plain, codec, compress));
    thread::scope(|scope| {
        for batch in packed.iter().chain([&plain; 3]) {
            let mut client = server.connect();
            scope.spawn(move || {
                let produced = client.produce(0, batch.clone());
                assert_eq!(produced.error_code, Code::NONE);
                let fetched = client.fetch(produced.base_offset);
                assert_eq!(offsets(&fetched).0, [produced.base_offset as u64]);
            });
        }
    });
    assert_eq!(server.connect().fetch(8).high_watermark, 8);
}

#[test]
fn a_batch_that_unpacks_to_more_than_was_guessed_is_stored_once_and_in_order() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    for ((codec, compress), base) in CODECS.into_iter().zip((0..).step_by(3)) {
        let sent =
            [batch(&["a"]), compressed(&one_message(900_000), codec, compress), batch(&["b"])];
        let sent = sent.map(|batch| ProducePartition { index: 0, records: Some(batch.into()) });
        let request = ProduceRequest { acks: 1, topics: in_topic(sent), ..Default::default() };
        let produced = server.connect().call(request).topics.remove(0).partitions;
        assert!(produced.iter().map(|one| one.base_offset).eq(base..base + 3), "{produced:?}");
    }
}

#[test]
fn a_waiting_fetch_is_answered_early_when_others_need_its_memory() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let wide = || {
        let topics = in_topic(vec![fetch_request(0).topics[0].partitions[0].clone(); 1000]);
        FetchRequest { topics, ..Default::default() }
    };
    let (mut parked, mut other) = (server.connect(), server.connect());
    parked.send(&waiting(wide()));
    parked.stream.set_nonblocking(true).unwrap();
    while parked.stream.peek(&mut [0]).is_err() {
        assert_eq!(other.call(wide()).topics[0].partitions.len(), 1000);
    }
    parked.stream.set_nonblocking(false).unwrap();
    let fetched = parked.receive::<FetchRequest>().topics.remove(0).partitions;
    assert!(fetched.iter().all(|one| offsets(one) == (vec![], None)));
}

#[test]
fn listings_larger_than_the_budget_take_turns() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap().add_queue(29_999).unwrap();
    });
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    thread::scope(|scope| {
        for mut client in (0..6).map(|_| server.connect()) {
            scope.spawn(move || {
                assert_eq!(admin::metadata(&mut client, TOPIC, false).partitions.len(), 30_000);
            });
        }
    });
}

#[test]
fn members_are_refused_once_their_subscriptions_fill_their_share_and_until_one_leaves() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &["--max-memory-bytes=16MiB"]);
    let mut client = server.connect();
    let join = |client: &mut Client, group: &str| {
        let request = JoinGroupRequest {
            group_id: group.into(),
            session_timeout_ms: 600_000,
            rebalance_timeout_ms: 600_000,
            protocol_type: "other".into(),
            protocols: vec![Protocol { name: "any".into(), metadata: vec![0; 400_000].into() }],
            ..Default::default()
        };
        client.send_as(3, &request);
        client.receive_as::<JoinGroupRequest>(3)
    };
    let joined = ["a", "b", "c"].map(|group| join(&mut client, group));
    let codes = joined.each_ref().map(|joined| joined.error_code);
    assert_eq!(codes, [Code::NONE, Code::NONE, Code::COORDINATOR_NOT_AVAILABLE]);
    server.logged("--max-memory-bytes");

    let member_id = joined[0].member_id.clone();
    let assignment =
        MemberAssignment { member_id: member_id.clone(), assignment: vec![0; 400_000].into() };
    let synced = client.call(SyncGroupRequest {
        group_id: "a".into(),
        generation_id: joined[0].generation_id,
        member_id: member_id.clone(),
        assignments: vec![assignment],
        ..Default::default()
    });
    assert_eq!(synced.error_code, Code::COORDINATOR_NOT_AVAILABLE);

    let members = vec![LeavingMember { member_id, ..Default::default() }];
    client.call(LeaveGroupRequest { group_id: "a".into(), members, ..Default::default() });
    assert_eq!(join(&mut client, "c").error_code, Code::NONE);
}
