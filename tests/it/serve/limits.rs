//! The server's limits, and how it stops.

use std::io::Write;

use super::client::*;
use super::messages::CODECS;
use super::protocol::Api;
use super::protocol::Code;
use super::protocol::admin::*;
use super::protocol::compression::{DecodeBudget, decompress};
use super::protocol::data::{ByTopic, FetchRequest, ProduceRequest};
use super::protocol::records::Record;
use super::*;

fn is_served(client: &mut Client) -> bool {
    client.call(ApiVersionsRequest::default()).error_code == Code::NONE
}

#[test]
fn a_malformed_request_costs_only_its_own_connection() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let mut bystander = server.connect();
    let metadata = Api::Metadata.key();
    let many_names = [&200_000_i32.to_be_bytes()[..], &[0; 400_000]].concat();
    let cases: [(i16, i16, &[u8], &str); 6] = [
        (metadata, 1, &i32::MAX.to_be_bytes(), "ends in the middle"),
        (metadata, 9, &[0xff; 12], "out of range"),
        (metadata, 1, &[0, 0, 0, 1, 0, 1, 0xff], "not UTF-8"),
        (metadata, 1, &many_names, "array elements"),
        (metadata, 99, &[], "version 99 of API 3"),
        (999, 0, &[], "API 999"),
    ];
    for (key, version, body, reason) in cases {
        let mut client = server.connect();
        client.send(&produce_request(0, batch(&["before"])));
        client.send_body(key, version, body);
        let before = only(client.receive::<ProduceRequest>().topics);
        assert_eq!(before.error_code, Code::NONE);
        client.expect_disconnect();
        server.logged(reason);
        assert!(is_served(&mut bystander));
    }
}

#[test]
fn a_request_over_the_size_limit_is_refused_before_it_is_read() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &["--max-request-bytes=1KiB"]);
    for size in [1025, u32::MAX] {
        let mut client = server.connect();
        client.stream.write_all(&size.to_be_bytes()).unwrap();
        client.expect_disconnect();
        server.logged("--max-request-bytes");
    }
}

#[test]
fn a_long_name_is_not_repeated_for_each_partition_that_is_refused() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    for name in ["x".repeat(30_000), "\0".repeat(249)] {
        let topics =
            vec![ByTopic { name: name[..].into(), partitions: vec![Default::default(); 100] }];
        let response =
            server.connect().call(ProduceRequest { acks: 1, topics, ..Default::default() });
        let reasons = response.topics[0].partitions.iter().map(|one| one.error_message.as_deref());
        assert!(reasons.eq([Some("there is no such topic"); 100]));
    }
}

#[test]
fn unpacking_stops_at_its_limit_under_every_codec() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--max-decompressed-bytes=64KiB"]);
    let mut client = server.connect();
    let zeros = vec![0; 100_000];
    let large = batch_of(&[Record { key: Some(b"k"), value: Some(&zeros), ..Default::default() }]);
    let bombs = CODECS.map(|(codec, compress)| compressed(&large, codec, compress));
    for bomb in bombs.into_iter().chain([batch(&[""; 1000])]) {
        let produced = client.produce(0, bomb);
        assert_eq!(produced.error_code, Code::MESSAGE_TOO_LARGE);
        assert!(produced.error_message.unwrap().contains("--max-decompressed-bytes"));
    }
    let four_gigabytes = compressed(&large, 2, |_| vec![0xff, 0xff, 0xff, 0xff, 0x0f]);
    assert_eq!(client.produce(0, four_gigabytes).error_code, Code::INVALID_RECORD);
    assert_eq!(client.produce(0, large).base_offset, 0);
}

#[test]
fn a_frame_takes_the_memory_of_its_content_and_not_of_the_window_that_it_names() {
    // A zstd frame with a window of 1 GiB and one raw block.
    let frame = b"\x28\xb5\x2f\xfd\x00\xa0\x21\x00\x00tiny";
    let unpacked =
        decompress(4, frame, &mut DecodeBudget::new(64 << 20)).ok().unwrap().into_owned();
    assert!(unpacked == b"tiny" && unpacked.capacity() <= 16 << 10);

    let content = b"again".repeat(200_000);
    let frame = zstd::encode_all(&content[..], 1).unwrap();
    let within =
        |limit| decompress(4, &frame, &mut DecodeBudget::new(limit)).ok().map(|it| it.len());
    assert_eq!([within(1_000_000), within(999_999)], [Some(1_000_000), None]);
}

#[test]
fn tiny_frames_that_name_large_blocks_use_up_a_requests_limit() {
    let large = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max4MB);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(large, Vec::new());
    encoder.write_all(b"tiny").unwrap();
    let (frame, mut budget) = (encoder.finish().unwrap(), DecodeBudget::new(256 << 10));
    assert_eq!((0..10).filter(|_| decompress(3, &frame, &mut budget).is_ok()).count(), 3);
}

#[test]
fn a_connection_over_the_limit_is_closed_and_the_others_go_on() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &["--max-connections=2"]);
    let mut clients = [server.connect(), server.connect()];
    server.connect().expect_disconnect();
    server.logged("--max-connections");
    assert!(clients.iter_mut().all(is_served));
    assert!(server.scrape("/metrics").contains("\nlastword_connections_refused_total 1\n"));
}

/// A server under `ulimit`, whose topic needs a new file for each batch.
#[cfg(target_os = "linux")]
fn under_ulimit(limit: &str) -> (Server, TempDir) {
    let dir = with_topic(manual().queues(100).segment_bytes(1024));
    (Server::start_as(after_script(&format!("ulimit {limit}")), &dir, &[]), dir)
}

#[cfg(target_os = "linux")]
fn assert_writes_to_every_queue(client: &mut Client) {
    for partition in 0..100 {
        let produced = client.produce(partition, batch(&[&"k".repeat(1024)]));
        assert_eq!(produced.error_code, Code::NONE, "{produced:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    let (server, _dir) = under_ulimit("-Sn 256");
    let mut producer = server.connect();
    let mut idle: Vec<_> = (0..300).map(|_| server.connect()).collect();
    assert_writes_to_every_queue(&mut producer);
    assert!(idle.iter_mut().all(is_served));
}

#[cfg(target_os = "linux")]
#[test]
fn under_a_low_hard_limit_clients_leave_the_store_its_descriptors() {
    let (mut server, _dir) = under_ulimit("-n 256");
    let mut producer = server.connect();
    let _idle: Vec<_> = (0..300).map(|_| server.connect()).collect();
    assert_writes_to_every_queue(&mut producer);
    server.logged("are open (ulimit -Hn)");
}

#[test]
fn a_connection_that_completes_no_request_is_closed() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--idle-timeout=200ms"]);
    let (silent, mut stalled) = (server.connect(), server.connect());
    _ = stalled.stream.write_all(&[0, 0, 1, 0, 0]);
    silent.expect_disconnect();
    stalled.expect_disconnect();
}

#[test]
fn a_newer_client_is_told_which_versions_to_use() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    client.send_body(Api::ApiVersions.key(), 99, b"whatever it will be");
    let response = client.receive_as::<ApiVersionsRequest>(0);
    assert_eq!(response.error_code, Code::UNSUPPORTED_VERSION);
    assert_eq!(response.api_keys[0], ApiRange { api_key: 0, min_version: 0, max_version: 13 });
    assert!(is_served(&mut client));
}

#[cfg(unix)]
#[test]
fn sigterm_closes_the_store_cleanly_even_with_a_fetch_waiting() {
    let dir = with_topic(manual().durability(lastword::Durability::Buffered));
    let mut server = Server::start(&dir, &[]);
    let mut client = server.connect();
    client.produce(0, batch(&["k"]));
    client.send(&FetchRequest { max_wait_ms: i32::MAX, min_bytes: 1, ..fetch_request(1) });

    terminate(&server.process);
    server.logged("the store is closed");
    assert!(server.process.wait().unwrap().success());

    let store = Store::options().mode(lastword::OpenMode::ReadOnly).open(dir.path()).unwrap();
    let offsets = store.topic(TOPIC).unwrap().queue(0).unwrap().offsets().unwrap();
    assert_eq!((offsets.synced, offsets.end), (1, 1));
}
