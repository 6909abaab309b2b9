//! The other commands beside a running server.

use serde_json::json;

use super::admin::{metadata, setting};
use super::client::batch;
use super::groups::{GROUP, OUTSIDER, commit, committed, join_request, join_with, leave, offset};
use super::protocol::Code;
use super::*;

#[test]
fn readers_see_what_clients_produce_and_clients_what_a_command_writes() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let (mut client, mut follower) = (server.connect(), server.spawn("consume t --follow"));
    for key in ["a", "b", "a"] {
        assert_eq!(client.produce(0, batch(&[key])).error_code, Code::NONE);
        assert_eq!(follower.row()["key"], key);
    }
    assert_eq!(server.run("get t a --json").offsets(), [2]);
    assert_eq!(server.run("table t").rows().len(), 2);
    let queue = &server.run("stats t --json").rows()[0]["queues"][0];
    assert!(queue["messages"] == 3 && queue["end"] == 3, "{queue}");
    server.run("put t k v").ok();
    assert_eq!(client::offsets(&client.fetch(3)).0, [3]);
    assert_eq!(follower.row()["key"], "k");
}

#[test]
fn a_command_that_needs_the_files_is_told_who_holds_the_store() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    server.run("repair").fails(5, &[&format!("process {}", server.process.id())]);
}

#[test]
fn a_topic_or_a_setting_from_the_command_line_is_in_force_for_clients_at_once() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    server.run("topic create t --queues 3 --set routing=manual").ok();
    assert_eq!(metadata(client, TOPIC, false).partitions.len(), 3);

    let large = || batch(&[&"k".repeat(2000)]);
    assert_eq!(client.produce(2, large()).error_code, Code::NONE);
    server.run("topic alter t --set max.message.bytes=1024").ok();
    assert_eq!(client.produce(2, large()).error_code, Code::MESSAGE_TOO_LARGE);
    assert_eq!(setting(client, "max.message.bytes"), ("1024".into(), false));

    server.run("config --set num.partitions=4").ok();
    assert_eq!(metadata(client, "wide", true).partitions.len(), 4);
    server.run("config --set auto.create.topics.enable=false").ok();
    assert_eq!(metadata(client, "other", true).error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);

    server.run("topic delete t").ok();
    assert_eq!(client.produce(0, batch(&["k"])).error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
}

#[test]
fn describing_a_group_shows_its_kafka_members_with_their_hosts_and_queues() {
    let dir = with_topic(manual().queues(3));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.id = "billing-app";
    let member = join_with(client, &[0, 2]);

    let group = server.run("group describe readers --json").rows().remove(0);
    let expected = json!({
        "member": member, "client_id": "billing-app", "host": "127.0.0.1", "assignment": {"t": [0, 2]}
    });
    assert_eq!(group["members"], json!([expected]));
    let owners = group["queues"].as_array().unwrap().iter().map(|it| it["member"].as_str());
    assert_eq!(Vec::from_iter(owners), [Some(&*member), None, Some(&*member)]);

    let text = server.run("group describe readers").ok();
    let row = text.lines().find(|line| line.contains(&member)).unwrap();
    let cells = Vec::from_iter(row.split_whitespace());
    assert_eq!(cells, [&*member, "billing-app", "127.0.0.1", "t", "0,", "2"]);
}

#[test]
fn a_group_is_not_reset_deleted_or_joined_until_its_kafka_members_have_left() {
    let commands = [
        ("group reset readers t --to earliest", Some(0)),
        ("consume t --group readers", Some(3)),
        ("group delete readers", None),
    ];
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a", "b", "c"]));
    let stored = |client: &mut Client| committed(client, None).first().map(|it| it.1);
    for (command, offset_after) in commands {
        assert_eq!(commit(client, OUTSIDER, &[offset(0, 1)]), [Code::NONE]);
        let member = join_with(client, &[0]);
        server.run(command).fails(5, &["in use"]);
        assert_eq!(stored(client), Some(1), "{command}");

        leave(client, GROUP, member);
        server.run(command).ok();
        assert_eq!(stored(client), offset_after, "{command}");
    }
}

#[test]
fn a_kafka_client_cannot_join_a_group_until_its_commands_have_left() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    client.produce(0, batch(&["a"]));
    let mut member = server.spawn("consume t --group readers --follow");
    assert_eq!(member.row()["key"], "a");
    assert_eq!(client.call(join_request(GROUP, "")).error_code, Code::INCONSISTENT_GROUP_PROTOCOL);

    member.signal("INT").ok();
    join_with(client, &[0]);
}

#[test]
fn a_commands_timestamp_obeys_the_settings_that_a_kafka_client_gave_the_topic() {
    let dir = prepared(|store| {
        for (topic, name, value) in
            [("stamped", "type", "LogAppendTime"), ("bounded", "before.max.ms", "60000")]
        {
            let properties = [(format!("message.timestamp.{name}"), value.into())].into();
            store.create_topic_with_properties(topic, manual(), properties).unwrap();
        }
    });
    let server = Server::start(&dir, &[]);
    server.run("put bounded k v --timestamp 5").fails(2, &["message.timestamp.before.max.ms"]);
    server.run("put bounded k v").ok();
    server.run("put stamped k v --timestamp 5").ok();
    let stored = server.run("get stamped k --json").rows()[0]["timestamp"].as_i64();
    assert!(stored > Some(1_700_000_000_000), "{stored:?}");
}
