//! Any bytes as a Kafka request: no panic, no large allocation, and what decodes survives being
//! encoded again.

#![no_main]

#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../../src/bin/lastword/server/kafka/protocol/mod.rs"]
mod protocol;

use bytes::Bytes;
use libfuzzer_sys::fuzz_target;

use protocol::codec::{WireReader, Wire, WireWriter};
use protocol::compression::{Codec, DecodeBudget, Encoder, decompress};
use protocol::records::{Batch, BatchWriter, compress_batches};
use protocol::{DecodedRequest, RequestHeader, Request, decode_request};

const UNPACK_LIMIT: usize = 1 << 20;
const CONTROL_FLAG: u8 = 0b10_0000;

fuzz_target!(|bytes: &[u8]| {
    // A batch inside a request is hard to come by, so the input is tried as a bare one too.
    check_batch(bytes);
    check_encoder(bytes);
    let frame = Bytes::copy_from_slice(bytes);
    let Ok(DecodedRequest { header, request, .. }) = decode_request(frame) else { return };
    if header.is_supported() {
        check_request(&header, &request);
    }
    if let Request::Produce(produce) = request {
        for partition in produce.topics.iter().flat_map(|topic| &topic.partitions) {
            check_batch(partition.records.as_deref().unwrap_or_default());
        }
    }
});

macro_rules! check_request {
    ($($api:ident: $request:ident, $response:ident;)*) => {
        fn check_request(header: &RequestHeader, request: &Request) {
            match request { $(Request::$api(body) => round_trip(header, body)),* }
        }
    };
}
protocol::with_apis!(check_request);

fn round_trip<T: Wire + PartialEq + std::fmt::Debug>(header: &RequestHeader, body: &T) {
    let flexible = header.api.is_flexible(header.version);
    let mut writer = WireWriter::new(header.version, flexible);
    body.encode(&mut writer);
    let mut reader = WireReader::new(writer.finish().into(), header.version, flexible);
    assert_eq!(T::decode(&mut reader).as_ref(), Ok(body));
    assert!(reader.finish().is_empty());
}

/// Mends the length, the magic byte and the checksum, which no mutation would get past.
fn mended(bytes: &[u8]) -> Vec<u8> {
    let mut batch = bytes.to_vec();
    if let Some(checked) = bytes.get(21..) {
        batch[8..12].copy_from_slice(&(bytes.len() as u32 - 12).to_be_bytes());
        batch[16] = 2;
        batch[17..21].copy_from_slice(&crc32c::crc32c(checked).to_be_bytes());
    }
    batch
}

fn any_codec(bytes: &[u8]) -> Codec {
    Codec::ALL[bytes.len() % Codec::ALL.len()]
}

/// The room for the output is the input's size, which it may reach at any point of its format.
fn check_encoder(bytes: &[u8]) {
    let (codec, mut output) = (any_codec(bytes), vec![0; bytes.len()]);
    let Some(size) = Encoder::new(codec).compress(bytes, &mut output) else { return };
    let again = decompress(codec as i16, &output[..size], &mut DecodeBudget::new(usize::MAX));
    assert_eq!(again.expect("what was compressed decompresses"), bytes);
}

fn check_batch(bytes: &[u8]) {
    _ = Batch::decode(bytes, &mut DecodeBudget::new(UNPACK_LIMIT));
    let (bytes, budget) = (mended(bytes), &mut DecodeBudget::new(UNPACK_LIMIT));
    let Ok(batch) = Batch::decode(&bytes, budget) else { return };
    assert_eq!(bytes[22] & CONTROL_FLAG, 0, "a control batch was accepted");
    let Ok(records) = batch.records(budget) else { return };

    for record in records {
        let mut writer = BatchWriter::default();
        writer.push(&record);
        assert!(writer.size() <= BatchWriter::max_size_of(&record));
        let plain = writer.finish();
        let bytes = compress_batches(&plain, any_codec(&plain));
        assert!(bytes.len() <= plain.len());
        let budget = &mut DecodeBudget::new(usize::MAX);
        let again = Batch::decode(&bytes, budget).expect("a written batch decodes");
        assert_eq!(again.records(budget).expect("its records decode"), [record]);
    }
}
