//! Kafka's wire format: bounded decoders and encoders, with no I/O.
//!
//! `codec` has the primitive types, from which `admin`, `data`, `groups` and `transactions` declare
//! the messages. The fuzz targets and the tests include this module by path, so it imports no other.
//!
//! ```text
//! request:   size i32 | api i16 | version i16 | correlation i32 | client id | [tags] | body
//! response:  size i32 | correlation i32 | [tags] | body
//! ```

pub mod admin;
pub mod codec;
pub mod compression;
pub mod data;
mod error;
pub mod groups;
pub mod records;
pub mod transactions;

use std::ops::RangeInclusive;

use bytes::Bytes;

pub use admin::*;
use codec::{DecodeError, Wire, WireReader, WireWriter};
pub use data::*;
pub use error::{ApiError, ApiResult, Code};
pub use groups::*;
pub use transactions::*;

/// Calls the macro `$callback` with the table of supported APIs: the name, key, versions, first
/// flexible version, request type and response type of each.
///
/// The minimum versions are low on purpose: librdkafka before 2.11 turns features on by finding
/// exact old versions, and compresses only if Produce starts at 0.
macro_rules! with_apis {
    ($callback:ident) => {
        $callback! {
            Produce = 0, 0..=9, 9, ProduceRequest, ProduceResponse;
            Fetch = 1, 4..=12, 12, FetchRequest, FetchResponse;
            ListOffsets = 2, 1..=6, 6, ListOffsetsRequest, ListOffsetsResponse;
            Metadata = 3, 0..=9, 9, MetadataRequest, MetadataResponse;
            OffsetCommit = 8, 0..=8, 8, OffsetCommitRequest, OffsetCommitResponse;
            OffsetFetch = 9, 0..=7, 6, OffsetFetchRequest, OffsetFetchResponse;
            FindCoordinator = 10, 0..=3, 3, FindCoordinatorRequest, FindCoordinatorResponse;
            JoinGroup = 11, 0..=7, 6, JoinGroupRequest, JoinGroupResponse;
            Heartbeat = 12, 0..=4, 4, HeartbeatRequest, HeartbeatResponse;
            LeaveGroup = 13, 0..=4, 4, LeaveGroupRequest, LeaveGroupResponse;
            SyncGroup = 14, 0..=5, 4, SyncGroupRequest, SyncGroupResponse;
            DescribeGroups = 15, 0..=5, 5, DescribeGroupsRequest, DescribeGroupsResponse;
            ListGroups = 16, 0..=4, 3, ListGroupsRequest, ListGroupsResponse;
            ApiVersions = 18, 0..=3, 3, ApiVersionsRequest, ApiVersionsResponse;
            CreateTopics = 19, 0..=4, 5, CreateTopicsRequest, CreateTopicsResponse;
            DeleteTopics = 20, 0..=5, 4, DeleteTopicsRequest, DeleteTopicsResponse;
            DeleteRecords = 21, 0..=2, 2, DeleteRecordsRequest, DeleteRecordsResponse;
            InitProducerId = 22, 0..=4, 2, InitProducerIdRequest, InitProducerIdResponse;
            AddPartitionsToTxn = 24, 0..=3, 3,
                AddPartitionsToTxnRequest, AddPartitionsToTxnResponse;
            AddOffsetsToTxn = 25, 0..=3, 3, AddOffsetsToTxnRequest, AddOffsetsToTxnResponse;
            EndTxn = 26, 0..=3, 3, EndTxnRequest, EndTxnResponse;
            TxnOffsetCommit = 28, 0..=3, 3, TxnOffsetCommitRequest, TxnOffsetCommitResponse;
            DescribeConfigs = 32, 0..=4, 4, DescribeConfigsRequest, DescribeConfigsResponse;
            CreatePartitions = 37, 0..=3, 2, CreatePartitionsRequest, CreatePartitionsResponse;
            DeleteGroups = 42, 0..=2, 2, DeleteGroupsRequest, DeleteGroupsResponse;
            IncrementalAlterConfigs = 44, 0..=1, 1,
                IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse;
            DescribeProducers = 61, 0..=0, 0, DescribeProducersRequest, DescribeProducersResponse;
            DescribeTransactions = 65, 0..=0, 0,
                DescribeTransactionsRequest, DescribeTransactionsResponse;
            ListTransactions = 66, 0..=1, 0, ListTransactionsRequest, ListTransactionsResponse;
        }
    };
}
#[allow(unused_imports, reason = "the tests walk the table too")]
pub(crate) use with_apis;

macro_rules! define_apis {
    ($($api:ident = $key:literal, $versions:expr, $flexible:literal,
       $request:ident, $response:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(clippy::enum_variant_names, reason = "the names are Kafka's")]
        pub enum Api { $($api),* }

        impl Api {
            /// Every API, in the order of the discriminants.
            pub const ALL: &[Self] = &[$(Self::$api),*];

            pub fn key(self) -> i16 {
                match self { $(Self::$api => $key),* }
            }

            pub fn versions(self) -> RangeInclusive<i16> {
                match self { $(Self::$api => $versions),* }
            }

            /// Whether this version has compact lengths and tagged fields.
            pub fn is_flexible(self, version: i16) -> bool {
                version >= match self { $(Self::$api => $flexible),* }
            }
        }

        #[derive(Debug)]
        pub enum Request { $($api($request)),* }

        impl Request {
            fn decode(api: Api, reader: &mut WireReader) -> Result<Self, DecodeError> {
                match api { $(Api::$api => Wire::decode(reader).map(Self::$api)),* }
            }
        }
    };
}
with_apis!(define_apis);

#[derive(Clone, Debug)]
pub struct RequestHeader {
    pub api: Api,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: String,
}

impl RequestHeader {
    pub fn is_supported(&self) -> bool {
        self.api.versions().contains(&self.version)
    }

    /// A client reads the ApiVersions response before it knows the server's versions, so that
    /// response's header never has tagged fields.
    pub fn response_has_tags(&self) -> bool {
        self.api != Api::ApiVersions && self.api.is_flexible(self.version)
    }

    /// Encodes the response to this request as a whole frame, size included.
    pub fn encode_response(&self, body: &dyn Wire) -> Vec<u8> {
        let version = if self.is_supported() { self.version } else { 0 };
        let mut writer = WireWriter::new(version, self.api.is_flexible(version));
        0_i32.encode(&mut writer);
        self.correlation_id.encode(&mut writer);
        if self.response_has_tags() {
            writer.tags();
        }
        body.encode(&mut writer);
        let mut frame = writer.finish();
        let size = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&size.to_be_bytes());
        frame.shrink_to_fit();
        frame
    }
}

pub struct DecodedRequest {
    pub header: RequestHeader,
    pub request: Request,
    /// The estimated bytes of the decoded request and its response, without the frame.
    pub footprint: usize,
}

/// Decodes one request, without its size.
///
/// Bytes after the body are ignored, as Kafka ignores them: some clients send a few.
pub fn decode_request(frame: Bytes) -> Result<DecodedRequest, DecodeError> {
    let mut reader = WireReader::new(frame, 0, false);
    let key = i16::decode(&mut reader)?;
    let version = i16::decode(&mut reader)?;
    let correlation_id = i32::decode(&mut reader)?;
    let unsupported = DecodeError::Unsupported { key, version };
    let api = *Api::ALL.iter().find(|api| api.key() == key).ok_or(unsupported)?;
    let client_id = Option::<String>::decode(&mut reader)?.unwrap_or_default();
    let header = RequestHeader { api, version, correlation_id, client_id };

    let header_footprint = reader.footprint();
    let mut reader = WireReader::new(reader.finish(), version, api.is_flexible(version));
    let request = match api {
        _ if header.is_supported() => {
            reader.skip_tags()?;
            Request::decode(api, &mut reader)?
        }
        // A newer client first sends its highest version of ApiVersions, and must get a response.
        Api::ApiVersions => Request::ApiVersions(ApiVersionsRequest::default()),
        _ => return Err(unsupported),
    };
    Ok(DecodedRequest { header, request, footprint: header_footprint + reader.footprint() })
}
