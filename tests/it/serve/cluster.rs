//! The requests about the cluster as a whole, and topics' ids.

use super::admin::{create, metadata, new_topic};
use super::protocol::{codec::Uuid, *};
use super::*;

fn by_id(topic_id: Uuid) -> MetadataRequest {
    let topics = Some(vec![RequestedTopic { topic_id, name: None }; 2]);
    MetadataRequest { topics, ..Default::default() }
}

#[test]
fn a_topic_is_found_by_its_id_until_another_takes_its_name() {
    let mut stored = Uuid::NONE;
    let dir = prepared(|store| stored = Uuid(store.create_topic(TOPIC, manual()).unwrap().id().0));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let named = metadata(client, TOPIC, false);
    assert_eq!(named.topic_id, stored);
    assert_eq!(client.call(by_id(stored)).topics, [named]);

    let delete = DeleteTopicsRequest { topic_names: vec![TOPIC.into()], ..Default::default() };
    assert_eq!(client.call_as(5, &delete).topics[0].error_code, Code::NONE);
    assert_eq!(create(client, new_topic(TOPIC, 1, &[]), false), Code::NONE);
    assert_ne!(metadata(client, TOPIC, false).topic_id, stored);
    let error_code = Code::UNKNOWN_TOPIC_ID;
    let unknown = TopicMetadata { error_code, topic_id: stored, ..Default::default() };
    assert_eq!(client.call(by_id(stored)).topics, [unknown]);
}

#[test]
fn metadata_refuses_an_id_in_the_versions_that_only_have_its_field() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let request = by_id(metadata(client, TOPIC, false).topic_id);
    let answers = [10, 11, 12].map(|version| client.call_as(version, &request).topics.remove(0));
    let answers = answers.each_ref().map(|it| (it.error_code, it.name.as_deref()));
    let refused = (Code::INVALID_REQUEST, Some(""));
    assert_eq!(answers, [refused, refused, (Code::NONE, Some(TOPIC))]);
}
