//! Checks the server's protocol module against `kafka-protocol`, which is generated from Kafka's own
//! schemas.

#![cfg(test)]

#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../../../src/bin/lastword/server/kafka/protocol/mod.rs"]
mod protocol;

use std::collections::BTreeMap;
use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages as theirs;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message, Request};
use kafka_protocol::records::{
    Compression, RecordBatchDecoder, RecordBatchEncoder, RecordEncodeOptions,
};

use protocol::codec::{Wire, WireReader, WireWriter};
use protocol::compression::{Codec, DecodeBudget};
use protocol::records::{Batch, BatchWriter, GapEnd, Record, compress_batches};
use protocol::*;

const SAMPLES: usize = 200;

/// Bytes that often decode: small numbers, short strings and short arrays.
fn plausible(random: &mut fastrand::Rng, flexible: bool, count: usize) -> Vec<u8> {
    const FIXED: &[&[u8]] =
        &[&[0], &[1], &[2], &[0, 0], &[0, 1, b'a'], &[0, 0, 0, 1], &[0, 0, 0, 1], &[0; 4]];
    // The last is a null structure, and as a length it is no long one.
    const COMPACT: &[&[u8]] = &[&[0], &[0], &[0], &[1], &[1], &[2], &[2], &[2], &[0x80, 0]];
    let pieces = if flexible { COMPACT } else { FIXED };
    (0..count).flat_map(|_| pieces[random.usize(..pieces.len())]).copied().collect()
}

/// Decodes plausible bytes, and replaces those at which it fails until it succeeds. Bytes that are
/// only drawn at random almost never hold a message with many fields.
fn sample<T: Wire>(random: &mut fastrand::Rng, version: i16, flexible: bool) -> Option<T> {
    let mut bytes = plausible(random, flexible, 600);
    for _ in 0..200 {
        let mut reader = WireReader::new(bytes.clone().into(), version, flexible);
        if let Ok(value) = T::decode(&mut reader) {
            return Some(value);
        }
        let end = bytes.len() - reader.finish().len();
        let width = if flexible { 1 } else { random.usize(1..=4) };
        bytes.splice(end.saturating_sub(width)..end, plausible(random, flexible, 1));
    }
    None
}

/// The numbers and booleans in a value's debug text, by their fields' names.
fn scalars(value: &impl Debug) -> BTreeMap<String, Vec<String>> {
    let text = format!("{value:?}").replace("Code(", "");
    let words: Vec<_> = text.split([' ', ',', ')']).collect();
    let mut fields = BTreeMap::<_, Vec<_>>::new();
    for pair in words.windows(2) {
        let is_scalar = pair[1].parse::<i64>().is_ok() || pair[1].parse::<bool>().is_ok();
        if let Some(name) = pair[0].strip_suffix(':').filter(|_| is_scalar) {
            fields.entry(name.to_owned()).or_default().push(pair[1].to_owned());
        }
    }
    fields
}

/// They must decode what we encode to the same fields, and encode it to the same bytes.
fn agree<Ours: Wire + Debug, Theirs: Message + Decodable + Encodable + Debug>(api: Api) {
    let mut random = fastrand::Rng::with_seed(1);
    // They have dropped the versions that Kafka 4 dropped.
    for version in api.versions().filter(|version| *version >= Theirs::VERSIONS.min) {
        let flexible = api.is_flexible(version);
        let samples = (0..10 * SAMPLES).map(|_| sample::<Ours>(&mut random, version, flexible));
        let samples = samples.flatten().take(SAMPLES);
        let mut count = 0;
        for ours in samples {
            let mut writer = WireWriter::new(version, flexible);
            ours.encode(&mut writer);
            let bytes = Bytes::from(writer.finish());
            let context = format!("version {version} of {ours:?}");

            let theirs = Theirs::decode(&mut bytes.clone(), version).expect(&context);
            let mut again = BytesMut::new();
            theirs.encode(&mut again, version).expect(&context);
            assert_eq!(again, bytes, "{context}");
            let their_fields = scalars(&theirs);
            for (name, values) in scalars(&ours) {
                // They also show tagged fields, some under the names of plain ones.
                if let Some(same) = their_fields.get(&name).filter(|v| v.len() == values.len()) {
                    assert_eq!(&values, same, "{name} in {context}");
                }
            }
            count += 1;
        }
        assert!(count >= SAMPLES / 2, "version {version} of {api:?} had {count} samples");
    }
}

fn headers_agree<R: Request>(api: Api) {
    assert_eq!(api.key(), R::KEY);
    for version in api.versions() {
        let header = RequestHeader { api, version, correlation_id: 0, client_id: String::new() };
        assert_eq!(api.is_flexible(version), R::header_version(version) == 2);
        assert_eq!(header.response_has_tags(), R::Response::header_version(version) == 1);
    }
}

macro_rules! test_each {
    ($($api:ident: $request:ident, $response:ident;)*) => {$(
        #[test]
        #[allow(non_snake_case, reason = "each test is named for its API")]
        fn $api() {
            headers_agree::<theirs::$request>(Api::$api);
            agree::<$request, theirs::$request>(Api::$api);
            agree::<$response, theirs::$response>(Api::$api);
        }
    )*};
}
protocol::with_apis!(test_each);

#[test]
fn they_read_the_tagged_fields_that_have_the_features() {
    let name = String::from("transaction.version");
    let ours = ApiVersionsResponse {
        supported_features: vec![SupportedFeature {
            name: name.clone(),
            min_version: 0,
            max_version: 3,
        }],
        finalized_features_epoch: 7,
        finalized_features: vec![FinalizedFeature {
            name,
            max_version_level: 2,
            min_version_level: 1,
        }],
        ..Default::default()
    };
    let mut writer = WireWriter::new(4, true);
    ours.encode(&mut writer);
    let theirs = theirs::ApiVersionsResponse::decode(&mut Bytes::from(writer.finish()), 4).unwrap();
    let their_fields = scalars(&theirs);
    scalars(&ours)
        .iter()
        .for_each(|(name, values)| assert_eq!(values, &their_fields[name], "{name}"));
}

#[test]
fn records_survive_their_decoder_and_each_of_their_codecs() {
    let value = [7; 300];
    let record = |offset: u64, value| Record {
        offset,
        timestamp: 5000 - offset as i64,
        key: Some(b"key"),
        value,
        headers: vec![(b"a", Some(b"1")), (b"b", None)],
    };
    let records = [record(3, Some(&value[..])), record(4, None), record(900, Some(b""))];
    let mut writer = BatchWriter::default();
    records.iter().for_each(|record| writer.push(record));
    let decoded = RecordBatchDecoder::decode(&mut Bytes::from(writer.finish())).unwrap().records;

    use Compression::{Gzip, Lz4, Snappy, Zstd};
    for compression in [Compression::None, Gzip, Snappy, Lz4, Zstd] {
        let mut bytes = BytesMut::new();
        let options = RecordEncodeOptions { version: 2, compression };
        RecordBatchEncoder::encode(&mut bytes, &decoded, &options).unwrap();
        let budget = &mut DecodeBudget::new(1 << 20);
        assert_eq!(Batch::decode(&bytes, budget).unwrap().records(budget).unwrap(), records);
    }
}

#[test]
fn they_decode_what_each_of_our_codecs_has_compressed() {
    let (value, mut writer) = ([7; 1000], BatchWriter::default());
    (0..200).for_each(|offset| {
        writer.push(&Record { offset, value: Some(&value), ..Default::default() })
    });
    let plain = writer.finish();
    let decode = |bytes| RecordBatchDecoder::decode(&mut Bytes::from(bytes)).unwrap();
    for codec in Codec::ALL {
        let decoded = decode(compress_batches(&plain, codec));
        assert_eq!(decoded.compression as i16, codec as i16);
        assert_eq!(decoded.records, decode(plain.clone()).records);
    }
}

#[test]
fn a_gap_at_the_end_decodes_as_a_commit_marker_of_no_producer() {
    let mut writer = BatchWriter::default();
    writer.skip_through(41, GapEnd::Marker);
    let decoded = RecordBatchDecoder::decode(&mut Bytes::from(writer.finish())).unwrap().records;
    let [marker] = &decoded[..] else { panic!("{decoded:?}") };
    assert_eq!((marker.control, marker.offset, marker.producer_id), (true, 41, -1));
    assert_eq!(marker.key.as_deref(), Some(&[0, 0, 0, 1][..]));
}
