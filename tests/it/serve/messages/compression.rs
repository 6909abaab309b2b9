//! Fetches from topics that have a `compression.type`.

use lastword::Compression;

use super::*;
use crate::serve::protocol::compression::Codec;
use crate::serve::protocol::records::compress_batches;

fn codecs_of(fetched: &FetchResult) -> Vec<u8> {
    batches(fetched.records.clone()).iter().map(|batch| batch[22] & 0b111).collect()
}

fn records_of(value: &[u8], count: u64) -> Vec<Record<'_>> {
    let record =
        |offset| Record { offset, key: Some(b"k"), value: Some(value), ..Default::default() };
    (0..count).map(record).collect()
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[track_caller]
fn assert_holds(batch: &[u8], records: &[Record<'_>]) {
    let budget = &mut DecodeBudget::new(usize::MAX);
    assert_eq!(Batch::decode(batch, budget).unwrap().records(budget).unwrap(), records);
}

#[test]
fn a_fetch_has_the_codec_that_its_topic_has_now_whatever_the_producer_used() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let records = records_of(&[b'v'; 1000], 200);
    let plain = batch_of(&records);
    client.produce(0, compressed(&plain, 1, gzip));
    let types = [("gzip", 1), ("snappy", 2), ("lz4", 3), ("zstd", 4)];
    for (name, codec) in types.into_iter().chain([("producer", 0), ("uncompressed", 0)]) {
        assert_eq!(admin::alter(client, &[("compression.type", 0, name)], false), Code::NONE);
        let fetched = client.fetch(0);
        assert_eq!(codecs_of(&fetched), [codec], "{name}");
        assert_eq!(fetched.records.len() < plain.len() / 10, codec != 0, "{name}");
        assert_holds(&fetched.records, &records);
    }
}

#[test]
fn zstd_is_sent_only_to_the_versions_that_can_read_it() {
    let dir = with_topic(manual().compression(Compression::Zstd));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch_of(&records_of(&[0; 100], 100)));
    let fetched = [9, 10].map(|version| only(client.call_as(version, &fetch_request(0)).topics));
    assert_eq!(fetched.each_ref().map(codecs_of), [[0], [4]]);
    assert_eq!(offsets(&fetched[0]), offsets(&fetched[1]));
}

#[test]
fn the_limits_of_a_fetch_count_the_bytes_before_compression() {
    let dir = with_topic(manual().compression(Compression::Lz4));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch_of(&records_of(&[0; 1000], 100)));
    for (max_bytes, count) in [(1, 1), (10_500, 10)] {
        let fetched = only(client.call(FetchRequest { max_bytes, ..fetch_request(0) }).topics);
        assert_eq!((offsets(&fetched).0.len(), codecs_of(&fetched)), (count, vec![3]));
    }
}

#[test]
fn a_batch_stays_plain_if_it_is_small_or_would_not_shrink() {
    let (noise, mut writer) = (noise(100_000), BatchWriter::default());
    let values = [&[0; 400][..], &noise, &[0; 100_000]];
    // They are too far apart to share a batch.
    let records = [0, 1, 2].map(|index: usize| Record {
        offset: (index as u64) << 32,
        value: Some(values[index]),
        ..Default::default()
    });
    records.iter().for_each(|record| writer.push(record));
    writer.skip_through(1 << 40, GapEnd::Marker);
    let plain = writer.finish();
    for codec in Codec::ALL {
        let records_sent = compress_batches(&plain, codec).into();
        let fetched = FetchResult { records: records_sent, ..Default::default() };
        assert_eq!(codecs_of(&fetched), [0, 0, codec as u8, 0]);
        assert_eq!(offsets(&fetched).1, Some((1 << 40) + 1));
        let each = batches(fetched.records).into_iter().zip(records.chunks(1));
        each.for_each(|(batch, record)| assert_holds(&batch, record));
    }
}

#[test]
fn a_fetch_is_sent_plain_when_there_is_no_memory_to_compress_it() {
    let dir = with_topic(manual().compression(Compression::Zstd));
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let client = &mut server.connect();
    let records = records_of(&[0; 100], 100);
    client.produce(0, batch_of(&records));
    let fetched = client.fetch(0);
    assert_eq!(codecs_of(&fetched), [0]);
    assert_holds(&fetched.records, &records);
}
