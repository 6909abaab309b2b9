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
pub mod sasl;
pub mod security;
pub mod transactions;

use std::ops::RangeInclusive;

use bytes::Bytes;

pub use admin::*;
use codec::{DecodeError, Wire, WireReader, WireWriter};
pub use data::*;
pub use error::{ApiError, ApiResult, Code, code_and_message};
pub use groups::*;
pub use security::*;
pub use transactions::*;

/// A request's place in the protocol. Each is declared beside its fields, with `codec::apis`.
pub trait ApiRequest: Wire {
    #[allow(dead_code, reason = "the tests' client uses it")]
    const API: Api;
    const KEY: i16;
    /// The least is low on purpose: librdkafka before 2.11 turns features on by finding exact old
    /// versions, and compresses only if Produce starts at 0.
    const VERSIONS: RangeInclusive<i16>;
    /// The first version with compact lengths and tagged fields.
    const FIRST_FLEXIBLE: i16;
    #[allow(dead_code, reason = "the tests' client uses it")]
    type Response: Wire;
}

/// Calls the macro `$callback` with the name, request type and response type of each supported API.
macro_rules! with_apis {
    ($callback:ident) => {
        $callback! {
            Produce: ProduceRequest, ProduceResponse;
            Fetch: FetchRequest, FetchResponse;
            ListOffsets: ListOffsetsRequest, ListOffsetsResponse;
            Metadata: MetadataRequest, MetadataResponse;
            OffsetCommit: OffsetCommitRequest, OffsetCommitResponse;
            OffsetFetch: OffsetFetchRequest, OffsetFetchResponse;
            FindCoordinator: FindCoordinatorRequest, FindCoordinatorResponse;
            JoinGroup: JoinGroupRequest, JoinGroupResponse;
            Heartbeat: HeartbeatRequest, HeartbeatResponse;
            LeaveGroup: LeaveGroupRequest, LeaveGroupResponse;
            SyncGroup: SyncGroupRequest, SyncGroupResponse;
            DescribeGroups: DescribeGroupsRequest, DescribeGroupsResponse;
            ListGroups: ListGroupsRequest, ListGroupsResponse;
            SaslHandshake: SaslHandshakeRequest, SaslHandshakeResponse;
            ApiVersions: ApiVersionsRequest, ApiVersionsResponse;
            CreateTopics: CreateTopicsRequest, CreateTopicsResponse;
            DeleteTopics: DeleteTopicsRequest, DeleteTopicsResponse;
            DeleteRecords: DeleteRecordsRequest, DeleteRecordsResponse;
            InitProducerId: InitProducerIdRequest, InitProducerIdResponse;
            OffsetForLeaderEpoch: OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse;
            AddPartitionsToTxn: AddPartitionsToTxnRequest, AddPartitionsToTxnResponse;
            AddOffsetsToTxn: AddOffsetsToTxnRequest, AddOffsetsToTxnResponse;
            EndTxn: EndTxnRequest, EndTxnResponse;
            TxnOffsetCommit: TxnOffsetCommitRequest, TxnOffsetCommitResponse;
            DescribeAcls: DescribeAclsRequest, DescribeAclsResponse;
            CreateAcls: CreateAclsRequest, CreateAclsResponse;
            DeleteAcls: DeleteAclsRequest, DeleteAclsResponse;
            DescribeConfigs: DescribeConfigsRequest, DescribeConfigsResponse;
            AlterConfigs: AlterConfigsRequest, AlterConfigsResponse;
            DescribeLogDirs: DescribeLogDirsRequest, DescribeLogDirsResponse;
            SaslAuthenticate: SaslAuthenticateRequest, SaslAuthenticateResponse;
            CreatePartitions: CreatePartitionsRequest, CreatePartitionsResponse;
            DeleteGroups: DeleteGroupsRequest, DeleteGroupsResponse;
            ElectLeaders: ElectLeadersRequest, ElectLeadersResponse;
            IncrementalAlterConfigs: IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse;
            ListPartitionReassignments:
                ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse;
            OffsetDelete: OffsetDeleteRequest, OffsetDeleteResponse;
            DescribeClientQuotas: DescribeClientQuotasRequest, DescribeClientQuotasResponse;
            DescribeUserScramCredentials:
                DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse;
            AlterUserScramCredentials:
                AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse;
            DescribeCluster: DescribeClusterRequest, DescribeClusterResponse;
            DescribeProducers: DescribeProducersRequest, DescribeProducersResponse;
            DescribeTransactions: DescribeTransactionsRequest, DescribeTransactionsResponse;
            ListTransactions: ListTransactionsRequest, ListTransactionsResponse;
            ConsumerGroupHeartbeat: ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse;
            ConsumerGroupDescribe: ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse;
            DescribeTopicPartitions: DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse;
        }
    };
}
#[allow(unused_imports, reason = "the tests walk the table too")]
pub(crate) use with_apis;

macro_rules! define_apis {
    ($($api:ident: $request:ident, $response:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(clippy::enum_variant_names, reason = "the names are Kafka's")]
        pub enum Api { $($api),* }

        impl Api {
            /// Every API, in the order of the discriminants.
            pub const ALL: &[Self] = &[$(Self::$api),*];

            pub fn key(self) -> i16 {
                match self { $(Self::$api => $request::KEY),* }
            }

            pub fn versions(self) -> RangeInclusive<i16> {
                match self { $(Self::$api => $request::VERSIONS),* }
            }

            /// Whether this version has compact lengths and tagged fields.
            pub fn is_flexible(self, version: i16) -> bool {
                version >= match self { $(Self::$api => $request::FIRST_FLEXIBLE),* }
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
