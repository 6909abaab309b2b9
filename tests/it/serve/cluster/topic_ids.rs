//! Finding, creating and deleting topics with their ids.

use super::*;

pub fn by_id(topic_id: Uuid) -> MetadataRequest {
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

pub fn delete_each(client: &mut Client, topics: &[(Option<&str>, Uuid)]) -> Vec<DeletedTopic> {
    let topic = |&(name, topic_id): &(Option<&str>, _)| TopicToDelete {
        name: name.map(String::from),
        topic_id,
    };
    let topics = topics.iter().map(topic).collect();
    client.call(DeleteTopicsRequest { topics, ..Default::default() }).topics
}

#[test]
fn a_delete_by_id_never_hits_a_later_topic_of_the_same_name() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let deleted =
        |topic_id| DeletedTopic { name: Some(TOPIC.into()), topic_id, ..Default::default() };
    let old = metadata(client, TOPIC, false).topic_id;
    assert_eq!(delete_each(client, &[(None, old)]), [deleted(old)]);

    let new = metadata(client, TOPIC, true).topic_id;
    let again = delete_each(client, &[(None, old)]).remove(0);
    assert_eq!((again.error_code, again.name, again.topic_id), (Code::UNKNOWN_TOPIC_ID, None, old));
    assert_eq!(delete_each(client, &[(Some(TOPIC), Uuid::NONE)]), [deleted(new)]);
}

#[test]
fn a_delete_that_is_ambiguous_or_given_twice_deletes_nothing() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let id = metadata(client, TOPIC, false).topic_id;
    let (by_name, by_id) = ((Some(TOPIC), Uuid::NONE), (None, id));
    for topics in [[(Some(TOPIC), id), (None, Uuid::NONE)], [by_id; 2], [by_name, by_id]] {
        let codes = delete_each(client, &topics).into_iter().map(|it| it.error_code);
        assert_eq!(Vec::from_iter(codes), [Code::INVALID_REQUEST; 2], "{topics:?}");
    }
    assert_eq!(metadata(client, TOPIC, false).topic_id, id);
}

#[test]
fn a_new_topic_is_answered_with_its_id_and_the_settings_that_it_then_has() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let topics = vec![new_topic(TOPIC, 3, &[("compression.type", "gzip")])];
    let [checked, created] = [true, false].map(|validate_only| {
        let request = CreateTopicsRequest { topics: topics.clone(), timeout_ms: 0, validate_only };
        client.call(request).topics.remove(0)
    });
    assert_eq!(created.topic_id, metadata(client, TOPIC, false).topic_id);
    assert_eq!(checked, CreatedTopic { topic_id: Uuid::NONE, ..created.clone() });
    assert_eq!((created.num_partitions, created.replication_factor), (3, 1));

    let (given, described) = (created.configs.unwrap(), settings::of_topic(client, TOPIC));
    assert_eq!(given.len(), described.len());
    for it in given {
        let DescribedConfig { value, read_only, config_source, .. } = described[&it.name].clone();
        assert_eq!((it.value, it.read_only, it.config_source), (value, read_only, config_source));
    }
}

#[test]
fn the_settings_of_new_topics_are_returned_only_as_far_as_the_budget_goes() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &["--max-memory-bytes=1MiB"]);
    let topics = (0..100).map(|n| new_topic(&n.to_string(), 1, &[])).collect();
    let request = CreateTopicsRequest { topics, timeout_ms: 0, validate_only: true };
    let topics = server.connect().call(request).topics;
    assert!(topics.iter().all(|it| it.error_code == Code::NONE));
    let shown = |it: &CreatedTopic| (it.topic_config_error_code, it.configs != Some(Vec::new()));
    let expected = [vec![(Code::NONE, true); 24], vec![(Code::POLICY_VIOLATION, false); 76]];
    assert_eq!(Vec::from_iter(topics.iter().map(shown)), expected.concat());
}
