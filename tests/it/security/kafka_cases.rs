//! What each Kafka request needs. A new request does not compile until it has its cases here.

use std::fmt::Debug;

use super::acl_requests::{creation, filter};
use super::rules::Rule::{self, Admin, AnyUser, Needs, Public};
use super::user_requests::upsertion;
use super::*;
use crate::serve::client::{TRANSACTIONAL_FLAG, batch, fetch_request, in_topic, patched};

/// What a request must know to name things that exist.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub version: i16,
    /// The id of `t`.
    pub topic: codec::Uuid,
    /// Those of the transactional id `x`.
    pub producer_id: i64,
    pub producer_epoch: i16,
}

type Send = Box<dyn Fn(&mut Kafka, Context) + Sync>;

pub struct Case {
    pub rule: Rule,
    pub send: Send,
    /// Gives the response as its debug text.
    pub receive: fn(&mut Kafka, i16) -> String,
    /// For a listing, what shows only under the rule.
    pub shows: Option<&'static str>,
    /// The code besides success that an allowed request may get.
    pub or_code: Code,
    /// The versions that can express it.
    pub since: i16,
}

fn case<R>(rule: Rule, request: impl Fn(Context) -> R + Sync + 'static) -> Case
where
    R: ApiRequest<Response: Debug>,
{
    Case {
        rule,
        send: Box::new(move |client, cx| client.send_as(cx.version, &request(cx))),
        receive: |client, version| format!("{:?}", client.receive_as::<R>(version)),
        shows: None,
        or_code: Code::NONE,
        since: 0,
    }
}

impl Case {
    fn shows(self, text: &'static str) -> Self {
        Self { shows: Some(text), ..self }
    }

    fn or(self, or_code: Code) -> Self {
        Self { or_code, ..self }
    }

    fn since(self, since: i16) -> Self {
        Self { since, ..self }
    }
}

/// Fills in the fields that are not given.
macro_rules! new {
    ($type:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update, reason = "some requests have no other fields")]
        let value = $type { $($field $(: $value)?,)* ..Default::default() };
        value
    }};
}

const DESCRIBE_TOPIC: Rule = Needs(&["describe topic t"]);
const DESCRIBE_GROUP: Rule = Needs(&["describe group team"]);
const READ_GROUP: Rule = Needs(&["read group team"]);
const WRITE_ID: Rule = Needs(&["write transactional-id x"]);
const DESCRIBE_ID: Rule = Needs(&["describe transactional-id x"]);
const DESCRIBE_CLUSTER: Rule = Needs(&["describe cluster"]);
const ALTER_CLUSTER: Rule = Needs(&["alter cluster"]);
const TOPIC: &str = "\"t\"";
const NO_MEMBER: Code = Code::UNKNOWN_MEMBER_ID;

/// The resource types of a topic and of a broker, each with a name and a setting.
const CONFIGURABLE: [(i8, &str, &str); 2] = [(2, "t", "retention.ms"), (4, "1", "num.partitions")];
const ALTER_CONFIGS: [Rule; 2] =
    [Needs(&["alter-configs topic t"]), Needs(&["alter-configs cluster"])];

fn by_version<P>(cx: Context, partition: P) -> Vec<ByTopicRef<P>> {
    let name = if cx.version >= 13 { TopicRef::Id(cx.topic) } else { "t".into() };
    vec![ByTopic { name, partitions: vec![partition] }]
}

fn produce(cx: Context, records: Vec<u8>) -> ProduceRequest {
    let topics = by_version(cx, ProducePartition { index: 0, records: Some(records.into()) });
    new!(ProduceRequest { acks: -1, topics })
}

/// The first batch of a producer's transaction.
pub fn transactional_batch(cx: Context) -> Vec<u8> {
    let producer = [&cx.producer_id.to_be_bytes()[..], &cx.producer_epoch.to_be_bytes(), &[0; 4]];
    patched(patched(batch(&["k"]), 43, &producer.concat()), 22, &[TRANSACTIONAL_FLAG])
}

fn metadata(name: &str) -> MetadataRequest {
    new!(MetadataRequest { topics: Some(vec![new!(RequestedTopic { name: Some(name.into()) })]) })
}

fn find(key: &'static str, key_type: i8) -> impl Fn(Context) -> FindCoordinatorRequest {
    move |_| FindCoordinatorRequest {
        key: key.into(),
        key_type,
        coordinator_keys: vec![key.into()],
    }
}

fn fetch_offsets(topics: Option<Vec<ByTopic<i32>>>) -> OffsetFetchRequest {
    let groups = vec![new!(GroupQuery { group_id: team(), topics: topics.clone() })];
    new!(OffsetFetchRequest { group_id: team(), topics, groups })
}

fn team() -> String {
    "team".into()
}

#[rustfmt::skip]
pub fn cases(api: Api) -> Vec<Case> {
    match api {
        Api::ApiVersions => vec![case(Public, |_| ApiVersionsRequest::default())],
        // They are what a login is made of, and are refused after it.
        Api::SaslHandshake => vec![case(Public, |_| SaslHandshakeRequest { mechanism: "PLAIN".into() }).or(Code::ILLEGAL_SASL_STATE)],
        Api::SaslAuthenticate => vec![case(AnyUser, |_| SaslAuthenticateRequest::default()).or(Code::ILLEGAL_SASL_STATE)],

        Api::Produce => vec![
            case(Needs(&["write topic t"]), |cx| produce(cx, batch(&["k"]))),
            case(Needs(&["write topic t", "write transactional-id x"]), |cx| ProduceRequest { transactional_id: Some("x".into()), ..produce(cx, transactional_batch(cx)) }).since(3),
        ],
        Api::Fetch => vec![case(Needs(&["read topic t"]), |cx| new!(FetchRequest { topics: by_version(cx, fetch_request(0).topics[0].partitions[0].clone()) }))],
        Api::ListOffsets => vec![case(DESCRIBE_TOPIC, |_| new!(ListOffsetsRequest { topics: in_topic([new!(OffsetQuery { timestamp: -1 })]) }))],
        Api::OffsetForLeaderEpoch => vec![case(DESCRIBE_TOPIC, |_| new!(OffsetForLeaderEpochRequest { topics: in_topic([EpochQuery::default()]) }))],
        Api::DeleteRecords => vec![case(Needs(&["delete topic t"]), |_| new!(DeleteRecordsRequest { topics: in_topic([new!(DeleteRecordsPartition { offset: 1 })]) }))],
        Api::DescribeProducers => vec![case(Needs(&["read topic t"]), |_| DescribeProducersRequest { topics: in_topic([0]) })],

        Api::Metadata => vec![
            case(DESCRIBE_TOPIC, |_| metadata("t")),
            case(DESCRIBE_TOPIC, |_| MetadataRequest::default()).shows(TOPIC).since(1),
            case(Needs(&["describe topic new", "create topic new"]), |_| metadata("new")),
        ],
        Api::DescribeTopicPartitions => vec![
            case(DESCRIBE_TOPIC, |_| new!(DescribeTopicPartitionsRequest { topics: vec![TopicName { name: "t".into() }] })),
            case(DESCRIBE_TOPIC, |_| DescribeTopicPartitionsRequest::default()).shows(TOPIC),
        ],
        Api::CreateTopics => [Needs(&["create topic new"]), Needs(&["create cluster"])].map(|rule| {
            case(rule, |_| new!(CreateTopicsRequest { topics: vec![new!(NewTopic { name: "new".into() })] }))
        }).into(),
        Api::DeleteTopics => vec![case(Needs(&["delete topic t"]), |_| new!(DeleteTopicsRequest { topic_names: vec!["t".into()], topics: vec![new!(TopicToDelete { name: Some("t".into()) })] }))],
        Api::CreatePartitions => vec![case(Needs(&["alter topic t"]), |_| new!(CreatePartitionsRequest { topics: vec![new!(NewPartitions { name: "t".into(), count: 2 })] }))],
        Api::DescribeConfigs => CONFIGURABLE.into_iter().zip([Needs(&["describe-configs topic t"]), Needs(&["describe-configs cluster"])]).map(|((resource_type, name, _), rule)| {
            case(rule, move |_| new!(DescribeConfigsRequest { resources: vec![new!(ConfigQuery { resource_type, resource_name: name.into() })] }))
        }).collect(),
        Api::AlterConfigs => CONFIGURABLE.into_iter().zip(ALTER_CONFIGS).map(|((resource_type, name, setting), rule)| {
            let configs = move || vec![ConfigEntry { name: setting.into(), value: Some("1".into()) }];
            case(rule, move |_| new!(AlterConfigsRequest { resources: vec![ResourceConfigs { resource_type, resource_name: name.into(), configs: configs() }] }))
        }).collect(),
        Api::IncrementalAlterConfigs => CONFIGURABLE.into_iter().zip(ALTER_CONFIGS).map(|((resource_type, name, setting), rule)| {
            let configs = move || vec![new!(ConfigChange { name: setting.into(), value: Some("2".into()) })];
            case(rule, move |_| new!(IncrementalAlterConfigsRequest { resources: vec![ResourceChanges { resource_type, resource_name: name.into(), configs: configs() }] }))
        }).collect(),

        Api::DescribeCluster => vec![case(AnyUser, |_| DescribeClusterRequest::default())],
        Api::DescribeLogDirs => vec![case(Needs(&["describe cluster", "describe topic t"]), |_| DescribeLogDirsRequest::default()).shows(TOPIC)],
        Api::ElectLeaders => vec![case(ALTER_CLUSTER, |_| new!(ElectLeadersRequest { topic_partitions: Some(in_topic([0])) })).or(Code::ELECTION_NOT_NEEDED)],
        Api::ListPartitionReassignments => vec![case(DESCRIBE_CLUSTER, |_| ListPartitionReassignmentsRequest::default())],
        Api::DescribeClientQuotas => vec![case(Needs(&["describe-configs cluster"]), |_| DescribeClientQuotasRequest::default())],

        Api::FindCoordinator => vec![case(DESCRIBE_GROUP, find("team", 0)), case(DESCRIBE_ID, find("x", 1)).since(1)],
        Api::JoinGroup => vec![case(READ_GROUP, |_| new!(JoinGroupRequest { group_id: team(), session_timeout_ms: 1000, protocol_type: "consumer".into(), protocols: vec![Protocol::default()] })).or(Code::MEMBER_ID_REQUIRED)],
        Api::SyncGroup => vec![case(READ_GROUP, |_| new!(SyncGroupRequest { group_id: team() })).or(NO_MEMBER)],
        Api::Heartbeat => vec![case(READ_GROUP, |_| new!(HeartbeatRequest { group_id: team() })).or(NO_MEMBER)],
        Api::LeaveGroup => vec![case(READ_GROUP, |_| new!(LeaveGroupRequest { group_id: team(), members: vec![LeavingMember::default()] })).or(NO_MEMBER)],
        Api::ConsumerGroupHeartbeat => vec![case(Needs(&["read group team", "describe topic t"]), |_| new!(ConsumerGroupHeartbeatRequest {
            group_id: team(), member_id: "member".into(), rebalance_timeout_ms: 1000, subscribed_topic_names: Some(vec!["t".into()]), topic_partitions: Some(Vec::new()),
        }))],
        Api::ListGroups => vec![case(DESCRIBE_GROUP, |_| ListGroupsRequest::default()).shows("team")],
        Api::DescribeGroups => vec![case(DESCRIBE_GROUP, |_| new!(DescribeGroupsRequest { groups: vec![team()] }))],
        Api::ConsumerGroupDescribe => vec![case(DESCRIBE_GROUP, |_| new!(ConsumerGroupDescribeRequest { group_ids: vec![team()] })).or(Code::GROUP_ID_NOT_FOUND)],
        Api::DeleteGroups => vec![case(Needs(&["delete group team"]), |_| DeleteGroupsRequest { groups_names: vec![team()] })],
        Api::OffsetCommit => vec![case(Needs(&["read group team", "read topic t"]), |_| new!(OffsetCommitRequest { group_id: team(), topics: in_topic([new!(CommitPartition { committed_offset: 1 })]) }))],
        Api::OffsetFetch => vec![
            case(Needs(&["describe group team", "describe topic t"]), |_| fetch_offsets(Some(in_topic([0])))),
            case(Needs(&["describe group team", "describe topic t"]), |_| fetch_offsets(None)).shows(TOPIC).since(2),
        ],
        Api::OffsetDelete => vec![case(Needs(&["delete group team", "read topic t"]), |_| OffsetDeleteRequest { group_id: team(), topics: in_topic([PartitionToForget::default()]) })],

        Api::InitProducerId => vec![
            case(WRITE_ID, |_| new!(InitProducerIdRequest { transactional_id: Some("x".into()), transaction_timeout_ms: 60_000 })),
            case(Needs(&["idempotent-write cluster"]), |_| InitProducerIdRequest::default()),
        ],
        Api::AddPartitionsToTxn => vec![case(Needs(&["write transactional-id x", "write topic t"]), |Context { producer_id, producer_epoch, .. }| {
            AddPartitionsToTxnRequest { transactional_id: "x".into(), producer_id, producer_epoch, topics: in_topic([0]) }
        })],
        Api::AddOffsetsToTxn => vec![case(Needs(&["write transactional-id x", "read group team"]), |Context { producer_id, producer_epoch, .. }| {
            AddOffsetsToTxnRequest { transactional_id: "x".into(), producer_id, producer_epoch, group_id: team() }
        })],
        Api::TxnOffsetCommit => vec![case(Needs(&["write transactional-id x", "read group team", "read topic t"]), |Context { producer_id, producer_epoch, .. }| {
            new!(TxnOffsetCommitRequest { transactional_id: "x".into(), group_id: team(), producer_id, producer_epoch, topics: in_topic([TxnCommitPartition::default()]) })
        })],
        Api::EndTxn => vec![case(WRITE_ID, |Context { producer_id, producer_epoch, .. }| EndTxnRequest { transactional_id: "x".into(), producer_id, producer_epoch, committed: true })],
        Api::ListTransactions => vec![case(DESCRIBE_ID, |_| ListTransactionsRequest::default()).shows("\"x\"")],
        Api::DescribeTransactions => {
            let request = |_| DescribeTransactionsRequest { transactional_ids: vec!["x".into()] };
            vec![case(DESCRIBE_ID, request), case(Needs(&["describe transactional-id x", "describe topic t"]), request).shows(TOPIC)]
        }

        Api::DescribeAcls => vec![case(DESCRIBE_CLUSTER, |_| filter(None, 3))],
        Api::CreateAcls => vec![case(ALTER_CLUSTER, |_| CreateAclsRequest { creations: vec![creation("other", 3)] })],
        Api::DeleteAcls => vec![case(ALTER_CLUSTER, |_| DeleteAclsRequest { filters: vec![filter(None, 3)] })],
        Api::DescribeUserScramCredentials => vec![case(DESCRIBE_CLUSTER, |_| DescribeUserScramCredentialsRequest::default())],
        Api::AlterUserScramCredentials => [(ALTER_CLUSTER, "new"), (Admin, "boss")].map(|(rule, name)| {
            case(rule, move |_| new!(AlterUserScramCredentialsRequest { upsertions: vec![upsertion(name, 1, "x")] }))
        }).into(),
    }
}
