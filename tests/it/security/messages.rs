//! What Produce, Fetch and ListOffsets check beyond the rules: when, and for sessions and ids too.

use super::*;
use crate::serve::client::*;

fn result(client: &mut Kafka, version: i16, request: &FetchRequest) -> (Code, i64, bool) {
    let fetched = only(client.call_as(version, request).topics);
    (fetched.error_code, fetched.high_watermark, fetched.records.is_empty())
}

const DENIED: (Code, i64, bool) = (Code::TOPIC_AUTHORIZATION_FAILED, -1, true);

#[test]
fn a_batch_is_not_unpacked_until_its_topic_and_its_transactional_id_are_allowed() {
    let server = Server::start("");
    let mut ann = server.connect_as("ann");
    let no_gzip = patched(batch(&["k"]), 22, &[TRANSACTIONAL_FLAG | 1]);
    let request =
        ProduceRequest { transactional_id: Some("p".into()), ..produce_request(0, no_gzip) };
    let mut code = || only(ann.call(request.clone()).topics).error_code;
    assert_eq!(code(), Code::TRANSACTIONAL_ID_AUTHORIZATION_FAILED);
    server.run("acl add ann write --transactional-id p");
    assert_eq!(code(), Code::TOPIC_AUTHORIZATION_FAILED);
    server.run("acl add ann write --topic t");
    assert_eq!(code(), Code::INVALID_RECORD);
}

#[test]
fn an_id_needs_the_permissions_of_its_topic_and_does_not_give_away_its_name() {
    let server = Server::start("");
    server.run("topic create secret");
    let asked = MetadataRequest {
        topics: Some(vec![RequestedTopic { name: Some("secret".into()), ..Default::default() }]),
        ..Default::default()
    };
    let id = TopicRef::Id(server.connect_as("root").call(asked).topics[0].topic_id);
    let (mut fetch, mut produce) = (fetch_request(0), produce_request(0, batch(&["k"])));
    (fetch.topics[0].name, produce.topics[0].name) = (id.clone(), id);
    let ann = &mut server.connect_as("ann");
    let hidden = only(ann.call_as(13, &produce).topics);
    assert_eq!(hidden.error_code, Code::TOPIC_AUTHORIZATION_FAILED);
    assert!(!hidden.error_message.unwrap().contains("secret"));
    assert_eq!(result(ann, 13, &fetch), DENIED);

    server.run("acl add ann describe --topic secret");
    assert_eq!(only(ann.call_as(13, &produce).topics).error_code, Code::TOPIC_AUTHORIZATION_FAILED);
    server.run("acl add ann write --topic secret");
    assert_eq!(only(ann.call_as(13, &produce).topics).error_code, Code::NONE);
    assert_eq!(result(ann, 13, &fetch), DENIED);
    server.run("acl add ann read --topic secret");
    assert_eq!(result(ann, 13, &fetch), (Code::NONE, 1, false));
}

#[test]
fn a_claim_to_be_a_replica_gains_nothing() {
    let server = Server::start("");
    server.run("acl add ann all --cluster");
    let ann = &mut server.connect_as("ann");
    for replica_id in [-2, 0, 1, 2] {
        assert_eq!(result(ann, 12, &FetchRequest { replica_id, ..fetch_request(0) }), DENIED);
        let topics = in_topic([OffsetQuery { timestamp: -1, ..Default::default() }]);
        let listed =
            only(ann.call(ListOffsetsRequest { replica_id, topics, ..Default::default() }).topics);
        assert_eq!((listed.error_code, listed.offset), (Code::TOPIC_AUTHORIZATION_FAILED, -1));
    }
}

#[test]
fn a_fetch_session_follows_each_change_of_permission() {
    let server = Server::start("");
    server.run("acl add ann read --topic t");
    let ann = &mut server.connect_as("ann");
    let session_id = ann.call(FetchRequest { session_epoch: 0, ..fetch_request(0) }).session_id;
    let next = |session_epoch| FetchRequest { session_id, session_epoch, ..Default::default() };
    server.run("acl remove ann read --topic t");
    server.run("put t key later");
    assert_eq!(result(ann, 12, &next(1)), DENIED);
    server.run("acl add ann read --topic t");
    assert_eq!(result(ann, 12, &next(2)), (Code::NONE, 1, false));
    assert_eq!(
        server.connect_as("root").call(next(3)).error_code,
        Code::FETCH_SESSION_ID_NOT_FOUND
    );
}

#[test]
fn a_fetch_that_loses_its_permission_as_it_waits_gives_up_what_it_has_read() {
    let server = Server::start("");
    server.run("acl add ann read --topic t");
    server.run("put t key earlier");
    let mut ann = server.connect_as("ann");
    ann.send(&FetchRequest { max_wait_ms: 60_000, min_bytes: 1 << 20, ..fetch_request(0) });
    server.run("acl remove ann read --topic t");
    server.run("put t key later");
    let fetched = only(ann.receive::<FetchRequest>().topics);
    assert_eq!((fetched.error_code, fetched.high_watermark, fetched.records.is_empty()), DENIED);
}
