//! Reports about what a user sees name nothing that it does not.

use lastword::{GroupOffset, NewMessage, TopicConfig};

use super::*;

/// `t` has a tombstone that waits for the group `secret-group`, and an open transaction of
/// `secret-producer`. The group `team` reads `t` and `secret-topic`.
fn server() -> Server {
    let shell = Shell::new();
    shell.with_store(|store| {
        let config = TopicConfig::default().delete_retention(std::time::Duration::ZERO);
        let [topic, _] =
            ["t", "secret-topic"].map(|name| store.create_topic(name, config).unwrap());
        topic.put("k", "v").unwrap();
        topic.delete("k").unwrap();
        let offset = |topic, offset| GroupOffset::new(topic, 0, offset);
        for (name, offsets) in [
            ("secret-group", vec![offset("t", 1)]),
            ("team", vec![offset("t", 2), offset("secret-topic", 0)]),
        ] {
            let group = store.group(name).unwrap();
            group.create().and_then(|()| group.commit(&offsets)).unwrap();
        }
        topic.compact().unwrap();
        let producer = store
            .init_producer("secret-producer", std::time::Duration::from_secs(600), None)
            .unwrap();
        let queue = topic.queue(0).unwrap();
        producer.add_queues([&queue]).unwrap();
        producer.submit(&queue, &[NewMessage::new("open", "v")], 0).unwrap().wait().unwrap();
    });
    add_user(&shell, "root --admin");
    add_user(&shell, "ann");
    shell.run("acl add ann all --topic t").ok();
    shell.run("acl add ann all --group team").ok();
    shell.run("acl add ann describe --cluster").ok();
    Server::start_in(shell, "")
}

#[test]
fn over_http() {
    let server = server();
    let lines = [
        "POST t/compact",
        "GET /v1/topics",
        "GET /v1/stats",
        "GET t/stats",
        "GET /v1/groups",
        "GET /v1/groups?topic=t&lag=true",
        "GET /v1/groups/team",
        "GET /metrics",
    ];
    for line in lines {
        let [whole, own] = ["root", "ann"].map(|user| server.send(user, line, "").ok().text());
        assert!(whole.contains("secret"), "{line}: {whole}");
        assert!(!own.contains("secret"), "{line}: {own}");
    }
    assert_has(
        &server.send("root", "GET t/stats", "").text(),
        &["secret-group", "secret-producer"],
    );
    server.send("ann", "GET /v1/groups?topic=secret-topic", "").problem(403, "denied", &[]);
}

#[test]
fn no_request_for_a_topic_reaches_the_users() {
    let server = Server::start("");
    for name in ["access", "host.access", "internal%2Fhost.access", "..%2Finternal%2Fhost.access"] {
        server.send("root", &format!("GET {name}/keys"), "").problem(404, "not_found", &[]);
    }
    assert!(!server.send("root", "GET /v1/users", "").text().contains("key"));
}

#[test]
fn over_kafka() {
    let server = server();
    let offsets = || vec![GroupQuery { group_id: "team".into(), ..Default::default() }];
    let listings: [&dyn Fn(&mut Kafka) -> String; 6] = [
        &|it| format!("{:?}", it.call(MetadataRequest::default())),
        &|it| format!("{:?}", it.call(DescribeTopicPartitionsRequest::default())),
        &|it| format!("{:?}", it.call(DescribeLogDirsRequest::default())),
        &|it| format!("{:?}", it.call(ListGroupsRequest::default())),
        &|it| {
            format!("{:?}", it.call(OffsetFetchRequest { groups: offsets(), ..Default::default() }))
        },
        &|it| format!("{:?}", it.call(ListTransactionsRequest::default())),
    ];
    let (mut root, mut ann) = (server.connect_as("root"), server.connect_as("ann"));
    for list in listings {
        let (whole, own) = (list(&mut root), list(&mut ann));
        assert!(whole.contains("secret") && !own.contains("secret"), "{whole}\n{own}");
    }

    let topic_id = root.call(MetadataRequest::default()).topics[0].topic_id;
    let by_id = MetadataRequest {
        topics: Some(vec![RequestedTopic { topic_id, name: None }]),
        ..Default::default()
    };
    assert_eq!(root.call(by_id.clone()).topics[0].name.as_deref(), Some("secret-topic"));
    let denied = ann.call(by_id).topics.remove(0);
    assert_eq!((denied.error_code, denied.name), (Code::TOPIC_AUTHORIZATION_FAILED, None));
}
