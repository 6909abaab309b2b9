//! What is fetched is what was produced, across gaps and within limits.

mod compression;
mod implicit_add;
mod list_offsets;
mod record_errors;
pub mod topic_ids;

use std::io::Write;
use std::time::Duration;

use super::client::*;
use super::protocol::Code;
use super::protocol::admin::{ApiVersionsRequest, DeleteTopicsRequest};
use super::protocol::compression::DecodeBudget;
use super::protocol::data::*;
use super::protocol::records::{Batch, BatchWriter, GapEnd, Record};
use super::*;

fn snappy(bytes: &[u8]) -> Vec<u8> {
    snap::raw::Encoder::new().compress_vec(bytes).unwrap()
}

fn framed_snappy(bytes: &[u8]) -> Vec<u8> {
    let mut out = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for block in bytes.chunks(bytes.len() / 3).map(snappy) {
        out.extend((block.len() as u32).to_be_bytes());
        out.extend(block);
    }
    out
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn lz4(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

type Compress = fn(&[u8]) -> Vec<u8>;
pub const CODECS: [(u8, Compress); 5] =
    [(1, gzip), (2, snappy), (2, framed_snappy), (3, lz4), (4, zstd)];

pub fn waiting(request: FetchRequest) -> FetchRequest {
    FetchRequest { max_wait_ms: i32::MAX, min_bytes: 1, ..request }
}

#[test]
fn every_field_comes_back_as_sent_under_every_codec() {
    let dir = with_topic(manual().cleanup_policy(lastword::CleanupPolicy::Delete));
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let headers = vec![(&b"a"[..], Some(&b"1"[..])), (b"b", None), (b"a", Some(b"")), (b"", None)];
    let mut records = [
        Record {
            timestamp: 1 << 41,
            key: Some(b"k"),
            value: Some(&[0xff; 300]),
            headers,
            offset: 0,
        },
        Record { timestamp: 5, key: Some(b""), value: Some(b""), ..Default::default() },
        Record { timestamp: -1, key: Some(b"k"), ..Default::default() },
        Record { value: Some(b"no key"), ..Default::default() },
    ];
    let plain: (u8, Compress) = (0, <[u8]>::to_vec);
    for ((codec, compress), base) in CODECS.into_iter().chain([plain]).zip((0..).step_by(4)) {
        records.iter_mut().zip(base..).for_each(|(record, offset)| record.offset = offset);
        let produced = client.produce(0, compressed(&batch_of(&records), codec, compress));
        assert_eq!((produced.error_code, produced.base_offset), (Code::NONE, base as i64));

        let (fetched, budget) = (client.fetch(base as i64), &mut DecodeBudget::new(usize::MAX));
        let batch = Batch::decode(&fetched.records, budget).unwrap();
        assert_eq!(batch.records(budget).unwrap(), records);
    }
}

#[test]
fn a_fetch_crosses_gaps_and_reaches_an_end_that_was_compacted_away() {
    let dir = prepared(|store| {
        let config = TopicConfig::default().delete_retention(Duration::ZERO);
        let topic = store.create_topic(TOPIC, config).unwrap();
        for key in ["b", "a", "b", "b", "b", "c"] {
            topic.put(key, "v").unwrap();
        }
        topic.delete("c").unwrap();
        topic.compact().unwrap();
    });
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    assert_eq!(offsets(&client.fetch(0)), (vec![1, 4], Some(7)));
    assert_eq!(offsets(&client.fetch(2)), (vec![4], Some(7)));
    assert_eq!(offsets(&client.fetch(5)), (vec![], Some(7)));
    assert_eq!(offsets(&client.fetch(7)), (vec![], None));
    assert_eq!(client.fetch(7).high_watermark, 7);
    assert_eq!(client.fetch(8).error_code, Code::OFFSET_OUT_OF_RANGE);
    assert_eq!(client.fetch(-1).error_code, Code::OFFSET_OUT_OF_RANGE);
}

#[test]
fn a_fetch_below_the_start_is_out_of_range() {
    let dir = prepared(|store| {
        let config = manual().cleanup_policy(lastword::CleanupPolicy::Delete).queues(2);
        for queue in store.create_topic(TOPIC, config).unwrap().queues().unwrap() {
            queue.append_batch(&[lastword::NewMessage::new("k", "v"); 10]).unwrap();
            queue.trim(8).unwrap();
        }
    });
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    for offset in [0, 2, 7] {
        assert_eq!(client.fetch(offset).error_code, Code::OFFSET_OUT_OF_RANGE);
    }
    let fetched = client.fetch(8);
    assert_eq!((offsets(&fetched).0, fetched.log_start_offset), (vec![8, 9], 8));

    // The offset is checked even for a partition that the response has no room for.
    let asked = [(0, 8), (1, 2)].map(|(partition, fetch_offset)| FetchPartition {
        partition,
        fetch_offset,
        ..Default::default()
    });
    let fetched = client.call(FetchRequest { topics: in_topic(asked), ..Default::default() });
    let codes = fetched.topics[0].partitions.iter().map(|one| one.error_code);
    assert!(codes.eq([Code::NONE, Code::OFFSET_OUT_OF_RANGE]));
}

#[test]
fn a_consumer_that_had_read_lost_messages_goes_on_at_the_next_one() {
    let (backup, mut next) = (TempDir::new().unwrap(), 0);
    prepared(|store| {
        let topic = store.create_topic(TOPIC, TopicConfig::default()).unwrap();
        topic.put("kept", "v").unwrap();
        store.backup(backup.path()).unwrap();
        next = topic.put("lost", "v").unwrap().offset as i64 + 1;
    });
    let server = Server::start(&backup, &[]);
    let mut client = server.connect();
    let resumed = client.produce(0, batch(&["new"])).base_offset as u64;
    assert_eq!(offsets(&client.fetch(next)), (vec![resumed], Some(resumed + 1)));
    assert_eq!(offsets(&client.fetch(0)).0, [0, resumed]);
}

#[test]
fn a_fetch_of_nothing_or_within_an_unknown_session_is_answered_at_once() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    assert_eq!(client.call(waiting(FetchRequest::default())).error_code, Code::NONE);
    for session_epoch in [1, -2] {
        let response = client.call(FetchRequest { session_epoch, ..waiting(fetch_request(0)) });
        assert_eq!(response.error_code, Code::FETCH_SESSION_ID_NOT_FOUND);
    }
}

#[test]
fn a_topic_can_stamp_messages_with_the_servers_time() {
    let dir = prepared(|_| {});
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let topic = admin::new_topic(TOPIC, 1, &[("message.timestamp.type", "LogAppendTime")]);
    assert_eq!(admin::create(&mut client, topic, false), Code::NONE);
    let mut times = vec![client.produce(0, batch(&["k"])).log_append_time_ms];
    assert!(times[0] > 0);
    while times[0] == times[times.len() - 1] {
        times.push(client.produce(0, batch(&["k"])).log_append_time_ms);
    }
    // A client takes each record's time from its batch's greatest.
    let times_in = |batch: bytes::Bytes| {
        assert_eq!(batch[22], 0b1000);
        let time = i64::from_be_bytes(batch[35..43].try_into().unwrap());
        vec![time; u32::from_be_bytes(batch[57..61].try_into().unwrap()) as usize]
    };
    assert!(batches(client.fetch(0).records).into_iter().flat_map(times_in).eq(times));
}

#[test]
fn a_gap_wider_than_a_batch_can_span_starts_a_new_batch() {
    let mut writer = BatchWriter::default();
    let sent = [0, (1 << 31) - 1, (1 << 31) + 1, (1 << 32) + 1];
    sent.iter().for_each(|&offset| writer.push(&Record { offset, ..Default::default() }));
    writer.skip_through(1 << 40, GapEnd::Marker);
    let fetched = FetchResult { records: writer.finish().into(), ..Default::default() };
    assert_eq!(offsets(&fetched), (sent.to_vec(), Some((1 << 40) + 1)));
    assert_eq!(batches(fetched.records).len(), 4);
}

#[test]
fn a_fetch_keeps_to_its_limits_but_always_gives_one_message() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    let key = "k".repeat(200);
    for partition in [0, 1] {
        client.produce(partition, batch(&[key.as_str(); 20]));
    }
    let mut fetch = |max_bytes, partition_max_bytes| {
        let asked = [0, 1].map(|partition| FetchPartition {
            partition,
            partition_max_bytes,
            ..Default::default()
        });
        let request = FetchRequest { max_bytes, topics: in_topic(asked), ..Default::default() };
        let fetched = client.call(request).topics.remove(0).partitions;
        let size: usize = fetched.iter().map(|partition| partition.records.len()).sum();
        (fetched.iter().map(|partition| offsets(partition).0.len()).collect::<Vec<_>>(), size)
    };
    assert_eq!(fetch(1, 1).0, [1, 0]);
    assert_eq!(fetch(i32::MAX, 2000).0, [4, 4]);
    let (counts, size) = fetch(10_000, i32::MAX);
    assert!(counts[0] == 20 && counts[1] > 0 && size <= 10_000, "{counts:?} in {size} bytes");
}

#[test]
fn hundreds_of_waiting_fetches_are_answered_once_they_have_their_minimum() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    // Far more than the server has threads.
    let mut readers: Vec<_> = (0..200).map(|_| server.connect()).collect();
    for reader in &mut readers {
        reader.send(&FetchRequest { min_bytes: 500, ..waiting(fetch_request(0)) });
    }
    let mut writer = server.connect();
    writer.produce(0, batch(&["small"]));
    writer.produce(0, batch(&[&"large".repeat(100)]));
    for reader in &mut readers {
        assert_eq!(offsets(&only(reader.receive::<FetchRequest>().topics)).0, [0, 1]);
    }
}

#[test]
fn a_waiting_fetch_ends_at_its_deadline_or_with_its_topic() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut reader, mut other) = (server.connect(), server.connect());
    reader.send(&waiting(fetch_request(0)));
    let brief = other.call(FetchRequest { max_wait_ms: 20, ..waiting(fetch_request(0)) });
    assert_eq!(offsets(&only(brief.topics)), (vec![], None));

    topic_ids::delete_topic(&mut other);
    let fetched = only(reader.receive::<FetchRequest>().topics);
    assert_eq!(fetched.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
}

#[test]
fn pipelined_requests_take_effect_and_are_answered_in_order() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let mut client = server.connect();
    for n in 0..200 {
        client.send(&ProduceRequest { acks: n % 2, ..produce_request(0, batch(&["k"])) });
    }
    client.send(&fetch_request(0));
    client.send(&ApiVersionsRequest::default());
    for offset in (1..200).step_by(2) {
        client.skip();
        assert_eq!(only(client.receive::<ProduceRequest>().topics).base_offset, offset);
    }
    assert_eq!(offsets(&only(client.receive::<FetchRequest>().topics)).0.len(), 200);
    assert_eq!(client.receive::<ApiVersionsRequest>().error_code, Code::NONE);
}

#[test]
fn damage_is_an_error_and_never_a_gap() {
    let dir = prepared(|store| {
        let topic = store.create_topic(TOPIC, TopicConfig::default().segment_bytes(1024)).unwrap();
        for key in ["first", "victim", "third", "fourth"] {
            topic.put(key, [0; 1024]).unwrap();
        }
    });
    let mut folders = vec![dir.path().to_owned()];
    while let Some(path) = folders.pop() {
        if path.is_dir() {
            folders.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "seg") {
            let mut bytes = std::fs::read(&path).unwrap();
            if let Some(at) = bytes.windows(6).position(|window| window == b"victim") {
                bytes[at + 100] ^= 1;
                std::fs::write(&path, bytes).unwrap();
            }
        }
    }
    let mut server = Server::start(&dir, &[]);
    let mut client = server.connect();
    assert_eq!(offsets(&client.fetch(0)), (vec![0], Some(1)));
    assert_eq!(client.fetch(1).error_code, Code::CORRUPT_MESSAGE);
    server.logged(".seg");
}

#[test]
fn each_partition_of_a_produce_to_several_topics_gets_its_own_result() {
    let dir = with_topic(manual().queues(2));
    let server = Server::start(&dir, &[]);
    let topic = |name: &str, indexes: &[i32]| {
        let sent = |&index| ProducePartition { index, records: Some(batch(&["a", "b"]).into()) };
        ByTopic { name: name.into(), partitions: indexes.iter().map(sent).collect() }
    };
    let topics =
        vec![topic(TOPIC, &[1, 2]), topic("none", &[]), topic("none", &[0]), topic(TOPIC, &[0, 1])];
    let response = server.connect().call(ProduceRequest { acks: 1, topics, ..Default::default() });
    let results = response.topics.iter().map(|topic| {
        Vec::from_iter(topic.partitions.iter().map(|it| (it.index, it.error_code, it.base_offset)))
    });
    let (stored, unknown) = (Code::NONE, Code::UNKNOWN_TOPIC_OR_PARTITION);
    let expected = [
        vec![(1, stored, 0), (2, unknown, -1)],
        vec![],
        vec![(0, unknown, -1)],
        vec![(0, stored, 0), (1, stored, 2)],
    ];
    assert_eq!(Vec::from_iter(results), expected);
}
