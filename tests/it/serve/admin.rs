//! Topics and their settings, managed over the wire.

use super::client::*;
use super::protocol::Code;
use super::protocol::admin::*;
use super::protocol::data::{DeleteRecordsPartition, DeleteRecordsRequest};
use super::protocol::groups::FindCoordinatorRequest;
use super::*;

pub fn new_topic(name: &str, num_partitions: i32, settings: &[(&str, &str)]) -> NewTopic {
    let setting = |&(name, value): &(&str, &str)| ConfigEntry {
        name: name.into(),
        value: Some(value.into()),
    };
    let configs = settings.iter().map(setting).collect();
    NewTopic { name: name.into(), num_partitions, configs, ..Default::default() }
}

pub fn create(client: &mut Client, topic: NewTopic, validate_only: bool) -> Code {
    let request = CreateTopicsRequest { topics: vec![topic], timeout_ms: 0, validate_only };
    client.call(request).topics[0].error_code
}

pub fn delete(client: &mut Client, names: &[&str]) -> Code {
    let named = |&name: &&str| TopicToDelete { name: Some(name.into()), ..Default::default() };
    let request =
        DeleteTopicsRequest { topics: names.iter().map(named).collect(), ..Default::default() };
    client.call(request).topics[0].error_code
}

pub fn named(name: &str) -> RequestedTopic {
    RequestedTopic { name: Some(name.into()), ..Default::default() }
}

pub fn metadata(client: &mut Client, name: &str, allow_auto_topic_creation: bool) -> TopicMetadata {
    let topics = Some(vec![named(name); 2]);
    let request = MetadataRequest { topics, allow_auto_topic_creation, ..Default::default() };
    let [topic] = client.call(request).topics.try_into().unwrap();
    topic
}

/// A setting of the topic: its value, and whether that is the default.
pub fn setting(client: &mut Client, name: &str) -> (String, bool) {
    let configuration_keys = Some(vec![name.into()]);
    let query = ConfigQuery { resource_type: 2, resource_name: TOPIC.into(), configuration_keys };
    let request = DescribeConfigsRequest { resources: vec![query], ..Default::default() };
    let [described] = client.call(request).resources.remove(0).configs.try_into().unwrap();
    (described.value.unwrap(), described.config_source == 5)
}

pub fn alter(client: &mut Client, changes: &[(&str, i8, &str)], validate_only: bool) -> Code {
    let change = |&(name, config_operation, value): &(&str, i8, &str)| ConfigChange {
        name: name.into(),
        config_operation,
        value: Some(value.into()),
    };
    let configs = changes.iter().map(change).collect();
    let resources =
        vec![ResourceChanges { resource_type: 2, resource_name: TOPIC.into(), configs }];
    client.call(IncrementalAlterConfigsRequest { resources, validate_only }).resources[0].error_code
}

#[test]
fn a_topic_is_created_with_manual_routing_grown_and_deleted() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let topic = new_topic(TOPIC, 3, &[("segment.bytes", "4096"), ("min.insync.replicas", "1")]);
    assert_eq!(create(client, topic, false), Code::NONE);
    assert_eq!(setting(client, "routing").0, "manual");
    assert_eq!(setting(client, "segment.bytes"), ("4096".into(), false));
    assert_eq!(setting(client, "retention.bytes"), ("-1".into(), true));

    let one = Some(vec![Replicas { broker_ids: vec![1] }]);
    for (count, assignments, code) in [
        (3, None, Code::INVALID_PARTITIONS),
        (5, one, Code::INVALID_REPLICA_ASSIGNMENT),
        (5, None, Code::NONE),
    ] {
        let topics = vec![NewPartitions { name: TOPIC.into(), count, assignments }];
        let response = client.call(CreatePartitionsRequest { topics, ..Default::default() });
        assert_eq!(response.topics[0].error_code, code);
    }
    assert_eq!(metadata(client, TOPIC, false).partitions.len(), 5);

    for code in [Code::NONE, Code::UNKNOWN_TOPIC_OR_PARTITION] {
        assert_eq!(delete(client, &[TOPIC]), code);
    }
}

#[test]
fn a_bad_topic_is_refused_alike_in_a_dry_run_and_in_earnest() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let here = vec![ReplicaAssignment { partition_index: 0, broker_ids: vec![1] }];
    let elsewhere = vec![ReplicaAssignment { partition_index: 0, broker_ids: vec![7] }];
    let cases = [
        (new_topic(TOPIC, 1, &[]), Code::TOPIC_ALREADY_EXISTS),
        (
            NewTopic { replication_factor: 3, ..new_topic(TOPIC, 1, &[("no.such", "1")]) },
            Code::TOPIC_ALREADY_EXISTS,
        ),
        (new_topic("__cluster_metadata", 1, &[]), Code::INVALID_REQUEST),
        (NewTopic { assignments: here, ..new_topic("n", 2, &[]) }, Code::INVALID_REQUEST),
        (new_topic("../up", 1, &[]), Code::INVALID_TOPIC),
        (new_topic("n", 0, &[]), Code::INVALID_PARTITIONS),
        (new_topic("n", i32::MAX, &[]), Code::INVALID_PARTITIONS),
        (new_topic("n", 1, &[("no.such", "1")]), Code::INVALID_CONFIG),
        (new_topic("n", 1, &[("segment.bytes", "1")]), Code::INVALID_CONFIG),
        (
            NewTopic { replication_factor: 3, ..new_topic("n", 1, &[]) },
            Code::INVALID_REPLICATION_FACTOR,
        ),
        (
            NewTopic { assignments: elsewhere, ..new_topic("n", -1, &[]) },
            Code::INVALID_REPLICA_ASSIGNMENT,
        ),
    ];
    for (topic, code) in cases {
        assert_eq!(
            [true, false].map(|dry| create(client, topic.clone(), dry)),
            [code; 2],
            "{topic:?}"
        );
    }
    assert_eq!(create(client, new_topic("n", 1, &[]), true), Code::NONE);
    assert_eq!(client.call(MetadataRequest::default()).topics.len(), 1);
}

#[test]
fn settings_are_set_appended_to_and_reset_all_or_none() {
    let (set, reset, append, subtract) = (0, 1, 2, 3);
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let changes = [("segment.ms", set, "1000"), ("cleanup.policy", append, "delete")];
    assert_eq!(alter(client, &changes, true), Code::NONE);
    assert_eq!(alter(client, &[changes[0], ("no.such", reset, "")], false), Code::INVALID_CONFIG);
    assert_eq!(alter(client, &[("routing", set, "key")], true), Code::INVALID_CONFIG);
    assert!(setting(client, "segment.ms").1);

    assert_eq!(alter(client, &changes, false), Code::NONE);
    assert_eq!(setting(client, "segment.ms").0, "1000");
    assert_eq!(setting(client, "cleanup.policy").0, "compact,delete");
    let changes = [("segment.ms", reset, ""), ("cleanup.policy", subtract, "compact")];
    assert_eq!(alter(client, &changes, false), Code::NONE);
    assert!(setting(client, "segment.ms").1);
    assert_eq!(setting(client, "cleanup.policy").0, "delete");
}

#[test]
fn a_request_that_names_one_thing_twice_changes_nothing() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let topics = vec![new_topic("n", 1, &[]); 2];
    let created = client.call(CreateTopicsRequest { topics, ..Default::default() });
    let topics = vec![NewPartitions { name: TOPIC.into(), count: 2, assignments: None }; 2];
    let grown = client.call(CreatePartitionsRequest { topics, ..Default::default() });
    let deleted = delete(client, &[TOPIC; 2]);
    let altered = alter(client, &[("segment.ms", 0, "1"), ("segment.ms", 0, "2")], false);
    assert_eq!(
        [created.topics[0].error_code, grown.topics[0].error_code, deleted, altered],
        [Code::INVALID_REQUEST; 4]
    );
    let [topic] = client.call(MetadataRequest::default()).topics.try_into().unwrap();
    assert_eq!((topic.partitions.len(), setting(client, "segment.ms").1), (1, true));
}

#[test]
fn a_topic_is_made_on_demand_if_the_client_asks_and_the_name_is_not_kafkas_own() {
    let dir = TempDir::new().unwrap();
    let unknown = Code::UNKNOWN_TOPIC_OR_PARTITION;
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(metadata(client, TOPIC, false).error_code, unknown);
    for internal in ["__consumer_offsets", "__transaction_state"] {
        assert_eq!(metadata(client, internal, true).error_code, unknown);
    }
    for create in [false, true] {
        assert_eq!(metadata(client, "a b", create).error_code, Code::INVALID_TOPIC);
    }
    assert_eq!(metadata(client, TOPIC, true).partitions.len(), 1);
    assert_eq!(setting(client, "routing").0, "manual");
    assert_eq!(setting(client, "cleanup.policy"), ("delete".into(), true));
}

#[test]
fn the_flag_makes_topics_on_demand_for_one_run_where_the_store_says_not_to() {
    let dir = prepared(|store| {
        store.alter(|config| config.set("auto.create.topics.enable", "false")).unwrap();
    });
    let server = Server::start(&dir, &["--auto-create"]);
    assert_eq!(metadata(&mut server.connect(), "first", true).error_code, Code::NONE);
    drop(server);
    let server = Server::start(&dir, &[]);
    let second = metadata(&mut server.connect(), "second", true);
    assert_eq!(second.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
}

#[test]
fn one_request_makes_a_limited_number_of_topics_and_the_next_makes_the_rest() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let topics = Some((0..102).map(|n| named(&n.to_string())).collect());
    let request = MetadataRequest { topics, ..Default::default() };
    for expected in [&[Code::LEADER_NOT_AVAILABLE; 2][..], &[]] {
        let codes = client.call(request.clone()).topics.into_iter().map(|it| it.error_code);
        assert_eq!(codes.filter(|code| *code != Code::NONE).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_client_that_asks_what_it_may_do_is_allowed_everything() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let allowed = |asks| {
        let response = server.connect().call_as(
            10,
            &MetadataRequest {
                include_cluster_authorized_operations: asks,
                include_topic_authorized_operations: asks,
                ..Default::default()
            },
        );
        [response.cluster_authorized_operations, response.topics[0].topic_authorized_operations]
    };
    assert_eq!(allowed(true), [0b1_1111_1010_0000, 0b1101_1111_1000]);
    assert_eq!(allowed(false), [NO_OPERATIONS; 2]);
}

#[test]
fn a_number_with_no_queue_is_a_partition_with_no_leader() {
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap().add_queue(2).unwrap();
        store.create_topic("far", manual()).unwrap().add_queue(2_000_000_000).unwrap();
    });
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let partitions = metadata(client, TOPIC, false).partitions;
    assert_eq!(partitions.iter().map(|one| one.leader_id).collect::<Vec<_>>(), [1, -1, 1]);
    assert_eq!(metadata(client, "far", false).error_code, Code::INVALID_TOPIC);
}

pub fn trim(client: &mut Client, offset: i64) -> (Code, i64) {
    let topics = in_topic([DeleteRecordsPartition { partition_index: 0, offset }]);
    let trimmed = only(client.call(DeleteRecordsRequest { topics, timeout_ms: 0 }).topics);
    (trimmed.error_code, trimmed.low_watermark)
}

#[test]
fn deleting_records_moves_the_start_up_and_never_back() {
    let dir = with_topic(manual().cleanup_policy(lastword::CleanupPolicy::CompactAndDelete));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b", "c"]));
    assert_eq!([trim(client, 4), trim(client, -2)], [(Code::OFFSET_OUT_OF_RANGE, -1); 2]);
    assert_eq!([trim(client, 2), trim(client, 1)], [(Code::NONE, 2); 2]);
    let fetched = client.fetch(2);
    assert_eq!((offsets(&fetched).0, fetched.log_start_offset), (vec![2], 2));
    assert_eq!(trim(client, -1), (Code::NONE, 3));
}

#[test]
fn deleting_records_is_refused_where_the_policy_is_compact_alone() {
    let dir = with_topic(manual());
    let mut server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b", "c"]));
    assert_eq!(trim(client, 2), (Code::POLICY_VIOLATION, -1));
    server.logged("lastword topic trim");
    assert_eq!(offsets(&client.fetch(0)).0, [0, 1, 2]);
}

#[test]
fn clients_are_told_the_advertised_address() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &["--advertise=localhost:19092"]);
    let mut client = server.connect();
    let broker = client.call(MetadataRequest::default()).brokers.remove(0);
    let coordinator = client.call_as(3, &FindCoordinatorRequest::default());
    assert_eq!((&*broker.host, broker.port), ("localhost", 19092));
    assert_eq!((coordinator.host, coordinator.port), (broker.host, broker.port));
}
