//! Tries every Kafka request of `kafka_cases` with no user, with a wrong password, and with and
//! without its permissions.

use std::io::Read;

use super::kafka_cases::{Case, Context, cases, transactional_batch};
use super::rules::{Checker, Outcome, Rule, with_wrong_passwords};
use super::*;
use crate::serve::client::{batch, in_topic, only};

const DENIALS: [Code; 4] = [
    Code::TOPIC_AUTHORIZATION_FAILED,
    Code::GROUP_AUTHORIZATION_FAILED,
    Code::CLUSTER_AUTHORIZATION_FAILED,
    Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
];

fn all_cases() -> Vec<(Api, Case)> {
    let of_api = |api: &Api| {
        assert!(!cases(*api).is_empty(), "{api:?} has no rule");
        cases(*api).into_iter().map(|case| (*api, case)).collect::<Vec<_>>()
    };
    Api::ALL.iter().flat_map(of_api).collect()
}

/// The topic `t` with a message, the group `team` with an offset in it, and an open transaction of
/// `x` that includes both and has written to the topic `open`.
fn prepare(server: &Server) {
    let mut root = server.connect_as("root");
    for name in ["t", "open"] {
        server
            .send(
                "root",
                &format!("PUT {name}"),
                json!({"set": {"cleanup.policy": "delete", "routing": "manual"}}),
            )
            .is(201);
    }
    assert_eq!(root.produce(0, batch(&["k"])).error_code, Code::NONE);
    server.send("root", "PUT /v1/groups/team", "").is(201);
    server.send("root", "POST /v1/groups/team/reset", json!({"topic": "t", "to": "earliest"})).ok();
    server.send("root", "PUT /v1/users/boss", json!({"password": "x", "admin": true})).is(201);

    let transactional_id = String::from("x");
    root.call(InitProducerIdRequest {
        transactional_id: Some(transactional_id.clone()),
        transaction_timeout_ms: 600_000,
        ..Default::default()
    });
    let cx @ Context { producer_id, producer_epoch, .. } = context(&mut root, 0);
    let topics =
        ["t", "open"].map(|name| ByTopic { name: name.into(), partitions: vec![0] }).into();
    root.call(AddPartitionsToTxnRequest {
        transactional_id: transactional_id.clone(),
        producer_id,
        producer_epoch,
        topics,
    });
    root.call(AddOffsetsToTxnRequest {
        transactional_id: transactional_id.clone(),
        producer_id,
        producer_epoch,
        group_id: "team".into(),
    });
    let mut topics =
        in_topic([ProducePartition { index: 0, records: Some(transactional_batch(cx).into()) }]);
    topics[0].name = "open".into();
    let write = ProduceRequest {
        transactional_id: Some(transactional_id),
        acks: -1,
        topics,
        ..Default::default()
    };
    assert_eq!(only(root.call(write).topics).error_code, Code::NONE);
}

fn context(root: &mut Kafka, version: i16) -> Context {
    let topics = root.call(MetadataRequest::default()).topics;
    let topic = topics.iter().find(|it| it.name.as_deref() == Some("t")).map(|it| it.topic_id);
    let found = root.call(DescribeTransactionsRequest { transactional_ids: vec!["x".into()] });
    let DescribedTransaction { producer_id, producer_epoch, .. } = found.transaction_states[0];
    Context { version, topic: topic.unwrap_or_default(), producer_id, producer_epoch }
}

fn attempt(client: &mut Kafka, case: &Case, cx: Context) -> Outcome {
    (case.send)(client, cx);
    let text = (case.receive)(client, cx.version);
    // A request can succeed although the settings of a new topic are withheld.
    let codes = text.split(" error_code: Code(").chain(text.split("partition_error_code: Code("));
    let codes = Vec::from_iter(codes.filter_map(|it| it.split(')').next()?.parse().ok().map(Code)));
    if codes.iter().any(|code| DENIALS.contains(code)) {
        return Outcome::Denied(text);
    }
    assert!(codes.iter().all(|code| [Code::NONE, case.or_code].contains(code)), "{text}");
    match case.shows {
        Some(shown) if !text.contains(shown) => Outcome::Denied(text),
        _ => Outcome::Allowed,
    }
}

#[test]
fn with_no_user_or_a_wrong_password_every_request_but_those_of_a_login_closes_the_connection() {
    let server = Server::start("");
    with_wrong_passwords(&server, &all_cases(), |(api, case), user| {
        let cx = Context { version: *api.versions().end(), ..Default::default() };
        let mut anonymous = server.connect();
        (case.send)(&mut anonymous, cx);
        match case.rule {
            Rule::Public => _ = (case.receive)(&mut anonymous, cx.version),
            _ => anonymous.expect_disconnect(),
        }
        // The request is on its way before the login has failed.
        let mut wrong = server.connect();
        sasl::handshake(&mut wrong, "PLAIN");
        wrong.send(&SaslAuthenticateRequest { auth_bytes: format!("\0{user}\0wrong").into() });
        (case.send)(&mut wrong, cx);
        let refusal = wrong.receive::<SaslAuthenticateRequest>();
        assert_eq!(refusal.error_code, Code::SASL_AUTHENTICATION_FAILED);
        assert_eq!(wrong.stream.read(&mut [0]).unwrap_or(0), 0, "{api:?}");
    });
}

#[test]
fn every_request_needs_what_its_rule_says_and_no_more() {
    let server = Server::start("");
    let checker = Checker { server: &server, prepare };
    for (api, case) in all_cases() {
        // An id that nobody was told cannot be guessed, so only names could tell what exists.
        let names_ids = [Api::Produce, Api::Fetch].contains(&api);
        let version = if names_ids { 12 } else { *api.versions().end() };
        checker.check(&format!("{api:?}"), case.rule, &|user| {
            let cx = context(&mut server.connect_as("root"), version);
            attempt(&mut server.connect_as(user), &case, cx)
        });
        let (group_id, member_id) = ("team".into(), "member".into());
        let leave = ConsumerGroupHeartbeatRequest {
            group_id,
            member_id,
            member_epoch: -1,
            ..Default::default()
        };
        server.connect_as("root").call(leave);
    }
}

#[test]
fn no_version_of_a_request_gets_past_its_rule() {
    let server = Server::start("");
    server.run("topic delete t");
    prepare(&server);
    let (mut root, mut ann) = (server.connect_as("root"), server.connect_as("ann"));
    for (api, case) in all_cases() {
        for version in api.versions().filter(|version| *version >= case.since) {
            let is_free = matches!(case.rule, Rule::Public | Rule::AnyUser);
            let outcome = attempt(&mut ann, &case, context(&mut root, version));
            assert_eq!(outcome == Outcome::Allowed, is_free, "{api:?} {version}");
        }
    }
}

#[test]
fn a_write_to_any_topic_allows_a_producer_id_and_responses_say_what_a_user_may_do() {
    let server = Server::start("");
    server.run("acl add ann write --topic t");
    let mut ann = server.connect_as("ann");
    assert_eq!(ann.call(InitProducerIdRequest::default()).error_code, Code::NONE);
    let request =
        MetadataRequest { include_topic_authorized_operations: true, ..Default::default() };
    let (write, describe) = (1 << 4, 1 << 8);
    assert_eq!(ann.call(request).topics[0].topic_authorized_operations, write | describe);
}
