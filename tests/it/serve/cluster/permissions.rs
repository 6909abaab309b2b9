//! What the requests about topics and the cluster show to a user who may do only some things.

use super::pages::{page_request, pages};
use super::topic_ids::{by_id, delete_each};
use super::*;

const DENIED: Code = Code::TOPIC_AUTHORIZATION_FAILED;

/// A server with [`TOPIC`] and `hidden`, the id of that, and a connection of a user with no permission.
fn start() -> (TempDir, Server, Uuid, Client) {
    let mut hidden = Uuid::NONE;
    let dir = prepared(|store| {
        store.create_topic(TOPIC, manual()).unwrap();
        hidden = Uuid(store.create_topic("hidden", manual()).unwrap().id().0);
    });
    let server = Server::start(&dir, &[]);
    let mut adding = server.spawn("user add ann");
    adding.send("a long enough password\n");
    adding.wait().ok();
    let mut client = server.connect();
    client.call(SaslHandshakeRequest { mechanism: "PLAIN".into() });
    let auth_bytes = "\0ann\0a long enough password".into();
    assert_eq!(client.call(SaslAuthenticateRequest { auth_bytes }).error_code, Code::NONE);
    (dir, server, hidden, client)
}

fn allow(server: &Server, what: &str) {
    server.run(&format!("acl add ann {what}")).ok();
}

#[test]
fn a_hidden_topic_is_answered_as_a_missing_one_is_and_its_id_gives_no_name() {
    let (_dir, server, hidden, mut client) = start();
    let client = &mut client;
    allow(&server, "describe --topic t");
    allow(&server, "alter --cluster");
    for name in ["hidden", "missing", "a b"] {
        let denied =
            TopicMetadata { error_code: DENIED, name: Some(name.into()), ..Default::default() };
        assert_eq!(metadata(client, name, true), denied);
        assert_eq!(pages(client, page_request(&[name], 1, None)), [format!("{name}!29")]);
        assert_eq!(create(client, new_topic(name, 1, &[]), false), DENIED);
        assert_eq!(settings::replace(client, (2, name), &[]).error_code, DENIED);
        let deleted = delete_each(client, &[(Some(name), Uuid::NONE)]).remove(0);
        assert_eq!((deleted.error_code, deleted.topic_id), (DENIED, Uuid::NONE));
        let partition = vec![ByTopic { name: name.into(), partitions: vec![0] }];
        assert_eq!(elect(client, 0, Some(partition)), [Code::NONE, Code::ELECTION_NOT_NEEDED]);
    }
    let denied = TopicMetadata { error_code: DENIED, topic_id: hidden, ..Default::default() };
    assert_eq!(client.call(by_id(hidden)).topics, [denied]);
    let deleted = delete_each(client, &[(None, hidden)]).remove(0);
    assert!(deleted.error_code == DENIED && !format!("{deleted:?}").contains("hidden"));

    assert_eq!(client.call(MetadataRequest::default()).topics.len(), 1);
    assert_eq!(pages(client, page_request(&[], 1, None)), ["t[0]"]);
    assert!(log_dir(client, None).topics.iter().map(|it| &it.name).eq([TOPIC]));

    let id = metadata(client, TOPIC, false).topic_id;
    assert_eq!(delete_each(client, &[(None, id)])[0].error_code, DENIED);
}

#[test]
fn a_topic_is_created_with_the_permission_on_it_or_on_the_cluster_and_its_settings_need_their_own()
{
    let (_dir, server, _, mut client) = start();
    let client = &mut client;
    allow(&server, "describe --topic *");
    assert_eq!(metadata(client, "own", true).error_code, DENIED);
    assert_eq!(metadata(client, "own", false).error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
    allow(&server, "create --topic own");
    assert_eq!(metadata(client, "own", true).error_code, Code::NONE);

    allow(&server, "create --cluster");
    allow(&server, "describe-configs --topic shown");
    assert_eq!(metadata(client, "any", true).error_code, Code::NONE);
    let topics = ["shown", "unshown"].map(|name| new_topic(name, 1, &[])).into();
    let created = client.call(CreateTopicsRequest { topics, ..Default::default() }).topics;
    let shown = |it: &CreatedTopic| {
        (it.error_code, it.topic_config_error_code, it.configs != Some(Vec::new()))
    };
    let expected = [(Code::NONE, Code::NONE, true), (Code::NONE, DENIED, false)];
    assert_eq!(Vec::from_iter(created.iter().map(shown)), expected);
}

#[test]
fn each_request_about_the_cluster_needs_its_own_permission() {
    let (_dir, server, _, mut client) = start();
    let mut allowed = || {
        let codes = [
            client.call(DescribeLogDirsRequest::default()).error_code,
            client.call(ListPartitionReassignmentsRequest::default()).error_code,
            client.call(DescribeClientQuotasRequest::default()).error_code,
            elect(&mut client, 0, None)[0],
            settings::replace(&mut client, (4, "1"), &[("group.initial.rebalance.delay.ms", "0")])
                .error_code,
        ];
        let request = DescribeClusterRequest {
            include_cluster_authorized_operations: true,
            ..Default::default()
        };
        let cluster = client.call(request);
        assert_eq!(cluster.brokers.len(), 1);
        assert_eq!(cluster.cluster_authorized_operations != 0, codes[0] == Code::NONE);
        let is_known = |code| [Code::NONE, Code::CLUSTER_AUTHORIZATION_FAILED].contains(code);
        assert!(codes.iter().all(is_known), "{codes:?}");
        codes.map(|code| u8::from(code == Code::NONE))
    };
    assert_eq!(allowed(), [0; 5]);
    for (operation, expected) in [
        ("describe", [1, 1, 0, 0, 0]),
        ("describe-configs", [1, 1, 1, 0, 0]),
        ("alter", [1, 1, 1, 1, 0]),
        ("alter-configs", [1; 5]),
    ] {
        allow(&server, &format!("{operation} --cluster"));
        assert_eq!(allowed(), expected, "{operation}");
    }
}

#[test]
fn the_transactional_id_is_checked_before_the_partitions_that_are_added() {
    let (_dir, server, _, mut client) = start();
    allow(&server, "write --topic t");
    let request = AddPartitionsToTxnRequest { topics: in_topic([0, 1]), ..Default::default() };
    let added = client.call(request).topics.remove(0).partitions;
    let codes = Vec::from_iter(added.iter().map(|it| it.partition_error_code));
    assert_eq!(codes, [Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED; 2]);
}
