//! A blocking client that sends exactly what it is told to.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::TOPIC;
use super::protocol::Code;
use super::protocol::codec::{Wire, WireReader, WireWriter};
use super::protocol::compression::DecodeBudget;
use super::protocol::records::{Batch, BatchWriter, Record};
use super::protocol::{Api, ApiRequest, RequestHeader, data::*};

/// Turns a server that hangs into a failure.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Two of the attributes in byte 22 of a batch.
pub const TRANSACTIONAL_FLAG: u8 = 0x10;
pub const CONTROL_FLAG: u8 = 0x20;

pub struct Client {
    pub stream: TcpStream,
    pub id: &'static str,
    sent: i32,
    received: i32,
}

impl Client {
    pub fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, id: "", sent: 0, received: 0 }
    }

    /// Calls with the [usual version](usual_version).
    pub fn call<C: ApiRequest>(&mut self, request: C) -> C::Response {
        self.send(&request);
        self.receive::<C>()
    }

    pub fn call_as<C: ApiRequest>(&mut self, version: i16, request: &C) -> C::Response {
        self.send_as(version, request);
        self.receive_as::<C>(version)
    }

    pub fn send<C: ApiRequest>(&mut self, request: &C) {
        self.send_as(usual_version(C::API), request);
    }

    pub fn receive<C: ApiRequest>(&mut self) -> C::Response {
        self.receive_as::<C>(usual_version(C::API))
    }

    pub fn send_as<C: ApiRequest>(&mut self, version: i16, request: &C) {
        let mut body = WireWriter::new(version, C::API.is_flexible(version));
        body.tags();
        request.encode(&mut body);
        self.send_body(C::API.key(), version, &body.finish());
    }

    pub fn send_body(&mut self, key: i16, version: i16, body: &[u8]) {
        self.sent += 1;
        let size = (10 + (self.id.len() + body.len()) as u32).to_be_bytes();
        let (key, version) = (key.to_be_bytes(), version.to_be_bytes());
        let id = [&(self.id.len() as u16).to_be_bytes(), self.id.as_bytes()].concat();
        let frame = [&size[..], &key, &version, &self.sent.to_be_bytes(), &id, body];
        self.stream.write_all(&frame.concat()).unwrap();
    }

    /// Notes that the oldest unanswered request gets no answer.
    pub fn skip(&mut self) {
        self.received += 1;
    }

    pub fn receive_as<C: ApiRequest>(&mut self, version: i16) -> C::Response {
        let mut size = [0; 4];
        self.stream.read_exact(&mut size).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.stream.read_exact(&mut frame).unwrap();

        let mut reader = WireReader::new(frame.into(), version, C::API.is_flexible(version));
        self.received += 1;
        let correlation_id = i32::decode(&mut reader).unwrap();
        assert_eq!(correlation_id, self.received);
        let header =
            RequestHeader { api: C::API, version, correlation_id, client_id: String::new() };
        if header.response_has_tags() {
            reader.skip_tags().unwrap();
        }
        let response = C::Response::decode(&mut reader).unwrap();
        assert!(reader.finish().is_empty());
        response
    }

    /// Waits until the server closes the connection, which must have nothing more to say.
    #[track_caller]
    pub fn expect_disconnect(mut self) {
        match self.stream.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
        }
    }

    pub fn produce(&mut self, partition: i32, batch: Vec<u8>) -> ProduceResult {
        only(self.call(produce_request(partition, batch)).topics)
    }

    /// Fetches from partition 0 without waiting.
    pub fn fetch(&mut self, offset: i64) -> FetchResult {
        only(self.call(fetch_request(offset)).topics)
    }
}

/// The newest, except that Produce and Fetch stay with topic names and with explicit transactions.
fn usual_version(api: Api) -> i16 {
    match api {
        Api::Produce => 10,
        Api::Fetch => 12,
        _ => *api.versions().end(),
    }
}

pub fn in_topic<P, N: From<&'static str>>(partitions: impl Into<Vec<P>>) -> Vec<ByTopic<P, N>> {
    vec![ByTopic { name: TOPIC.into(), partitions: partitions.into() }]
}

#[track_caller]
pub fn only<P, N>(mut topics: Vec<ByTopic<P, N>>) -> P {
    assert_eq!((topics.len(), topics[0].partitions.len()), (1, 1));
    topics.remove(0).partitions.remove(0)
}

pub fn produce_request(index: i32, batch: Vec<u8>) -> ProduceRequest {
    let topics = in_topic([ProducePartition { index, records: Some(batch.into()) }]);
    ProduceRequest { acks: -1, topics, ..Default::default() }
}

pub fn fetch_request(fetch_offset: i64) -> FetchRequest {
    let partition =
        FetchPartition { fetch_offset, partition_max_bytes: 1 << 20, ..Default::default() };
    FetchRequest { topics: in_topic([partition]), ..Default::default() }
}

pub fn batch_of(records: &[Record<'_>]) -> Vec<u8> {
    let mut writer = BatchWriter::default();
    records.iter().for_each(|record| writer.push(record));
    writer.finish()
}

/// A batch in which each key is its own value.
pub fn batch(keys: &[&str]) -> Vec<u8> {
    let records = keys.iter().zip(0..).map(|(key, offset)| {
        let key = Some(key.as_bytes());
        Record { offset, key, value: key, ..Default::default() }
    });
    batch_of(&records.collect::<Vec<_>>())
}

/// Writes `bytes` into a batch at `at`, and makes its length and checksum true again.
pub fn patched(mut batch: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    batch[at..][..bytes.len()].copy_from_slice(bytes);
    let (length, checksum) = (batch.len() as u32 - 12, crc32c::crc32c(&batch[21..]));
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch
}

/// The batch with its records put through `compress`, and marked with `codec`.
pub fn compressed(batch: &[u8], codec: u8, compress: impl FnOnce(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let (header, records) = batch.split_at(61);
    patched([header, &compress(records)].concat(), 22, &[codec])
}

/// Splits what was fetched into its batches.
pub fn batches(mut records: Bytes) -> Vec<Bytes> {
    let next = || {
        let length = records.get(8..)?.get_u32() as usize;
        Some(records.split_to(12 + length))
    };
    std::iter::from_fn(next).collect()
}

/// The offsets that were fetched, and where a Kafka client would resume.
#[track_caller]
pub fn offsets(fetched: &FetchResult) -> (Vec<u64>, Option<u64>) {
    assert_eq!(fetched.error_code, Code::NONE);
    let (mut offsets, mut next) = (Vec::new(), None);
    for bytes in batches(fetched.records.clone()) {
        if bytes[22] & CONTROL_FLAG == 0 {
            let budget = &mut DecodeBudget::new(usize::MAX);
            let batch = Batch::decode(&bytes, budget).unwrap();
            offsets.extend(batch.records(budget).unwrap().iter().map(|record| record.offset));
        }
        next = Some((&bytes[..]).get_u64() + u64::from((&bytes[23..]).get_u32()) + 1);
    }
    (offsets, next)
}
