//! Produce and Fetch in each of their versions, the latest of which name a topic by its id.

use super::*;
use crate::serve::protocol::{ApiRequest, codec::Uuid};

pub fn id_of(client: &mut Client) -> TopicRef {
    TopicRef::Id(admin::metadata(client, TOPIC, false).topic_id)
}

pub fn fetch_of(topic: &TopicRef, offset: i64) -> FetchRequest {
    let mut request = fetch_request(offset);
    request.topics[0].name = topic.clone();
    request
}

pub fn produce_to(topic: &TopicRef) -> ProduceRequest {
    let mut request = produce_request(0, batch(&["k"]));
    request.topics[0].name = topic.clone();
    request
}

pub fn delete_topic(client: &mut Client) {
    let request = DeleteTopicsRequest { topic_names: vec![TOPIC.into()], ..Default::default() };
    assert_eq!(client.call_as(5, &request).topics[0].error_code, Code::NONE);
}

#[test]
fn every_version_of_fetch_reads_and_names_the_topic_as_it_was_asked() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b"]));
    let id = id_of(client);
    assert_eq!(FetchRequest::VERSIONS, 4..=18);
    for version in FetchRequest::VERSIONS {
        let topic = if version < 13 { TOPIC.into() } else { id.clone() };
        let response = client.call_as(version, &fetch_of(&topic, 1));
        assert_eq!(response.topics[0].name, topic);
        assert_eq!(offsets(&only(response.topics)), (vec![1], Some(2)));
    }
}

#[test]
fn every_version_of_produce_writes_and_names_the_topic_as_it_was_asked() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(ProduceRequest::VERSIONS, 0..=13);
    for version in ProduceRequest::VERSIONS {
        let topic = if version < 13 { TOPIC.into() } else { id_of(client) };
        let response = client.call_as(version, &produce_to(&topic));
        assert_eq!(response.topics[0].name, topic);
        assert_eq!(only(response.topics).base_offset, i64::from(version));
    }
}

#[test]
fn an_id_does_not_reach_the_topic_that_has_taken_its_name() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (client, waiter) = (&mut server.connect(), &mut server.connect());
    let old = id_of(client);
    waiter.send_as(13, &waiting(fetch_of(&old, 0)));
    delete_topic(client);
    assert_eq!(admin::create(client, admin::new_topic(TOPIC, 1, &[]), false), Code::NONE);
    client.produce(0, batch(&["new"]));
    let waited = only(waiter.receive_as::<FetchRequest>(13).topics);
    assert!(waited.error_code != Code::NONE && waited.records.is_empty(), "{waited:?}");

    for gone in [old, TopicRef::Id(Uuid::NONE)] {
        let fetched = only(client.call_as(13, &waiting(fetch_of(&gone, 0))).topics);
        assert_eq!((fetched.error_code, fetched.high_watermark), (Code::UNKNOWN_TOPIC_ID, -1));
        let produced = only(client.call_as(13, &produce_to(&gone)).topics);
        assert_eq!(produced.error_code, Code::UNKNOWN_TOPIC_ID);
    }
    let mut request = fetch_of(&id_of(client), 0);
    assert_eq!(offsets(&only(client.call_as(13, &request).topics)), (vec![0], Some(1)));
    request.topics[0].partitions[0].partition = 1;
    let fetched = only(client.call_as(13, &request).topics);
    assert_eq!(fetched.error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
}
