//! Replacing all of a topic's settings, and changing the store's.

use super::*;

const THE_TOPIC: (i8, &str) = (2, TOPIC);
const THE_BROKER: (i8, &str) = (4, "1");

fn replacement(
    (resource_type, name): (i8, &str),
    settings: &[(&str, &str)],
) -> AlterConfigsRequest {
    let configs = new_topic("", 1, settings).configs;
    let resources = vec![ResourceConfigs { resource_type, resource_name: name.into(), configs }];
    AlterConfigsRequest { resources, validate_only: false }
}

pub fn replace(
    client: &mut Client,
    resource: (i8, &str),
    settings: &[(&str, &str)],
) -> AlteredResource {
    client.call(replacement(resource, settings)).resources.remove(0)
}

/// The settings that have this source, as `name=value` in order of name.
fn set_at(all: &Described, source: i8) -> String {
    let set = all.values().filter(|it| it.config_source == source);
    Vec::from_iter(set.map(|it| format!("{}={}", it.name, it.value.as_ref().unwrap()))).join(" ")
}

#[test]
fn a_replacement_resets_what_it_leaves_out_but_never_the_routing() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let own = |client: &mut Client| set_at(&of_topic(client, TOPIC), OF_TOPIC);
    let first = [
        ("routing", "key"),
        ("durability", "buffered"),
        ("preallocate", "true"),
        ("retention.ms", "9"),
    ];
    create(client, new_topic(TOPIC, 1, &first), false);
    let (before, next) = (own(client), [("segment.ms", "1000")]);

    let check = AlterConfigsRequest { validate_only: true, ..replacement(THE_TOPIC, &next) };
    assert_eq!(client.call(check).resources[0].error_code, Code::NONE);
    for bad in [("routing", "manual"), ("no.such", "1"), ("segment.bytes", "1")] {
        assert_eq!(replace(client, THE_TOPIC, &[next[0], bad]).error_code, Code::INVALID_CONFIG);
    }
    assert_eq!(own(client), before);

    assert_eq!(replace(client, THE_TOPIC, &next).error_code, Code::NONE);
    assert_eq!(own(client), "routing=key segment.ms=1000");
    assert_eq!(stored(&dir, TOPIC).retention, None);
    assert_eq!(replace(client, THE_TOPIC, &[("cleanup.policy", "delete")]).error_code, Code::NONE);
    assert_eq!(stored(&dir, TOPIC).retention, None, "naming the policy starts no retention");
}

#[test]
fn all_that_was_read_can_be_written_back() {
    let dir = with_topic(TopicConfig::default());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let (before, read) = (stored(&dir, TOPIC), of_topic(client, TOPIC));
    let all = Vec::from_iter(read.keys().map(|name| (&**name, said(&read, name).0)));
    assert_eq!(replace(client, THE_TOPIC, &all).error_code, Code::NONE);
    assert_eq!(stored(&dir, TOPIC), before);
}

#[test]
fn a_replacement_that_could_lose_data_by_what_it_leaves_out_is_refused() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let compact = ("cleanup.policy", "compact");
    for (given, omitted) in [
        (("retention.ms", "1000"), compact),
        (("cleanup.policy", "delete"), ("retention.ms", "-1")),
        (compact, ("delete.retention.ms", "30d")),
        (compact, ("min.compaction.lag.ms", "1")),
        (compact, ("history.versions", "2")),
        (compact, ("history.ms", "1")),
        (compact, ("producer.id.expiration.ms", "7d")),
        (compact, ("producer.id.max", "20000")),
        (("durability", "interval"), ("flush.ms", "10")),
    ] {
        let name = omitted.0;
        assert_eq!(create(client, new_topic(name, 1, &[given, omitted]), false), Code::NONE);
        let before = of_topic(client, name);
        let refused = replace(client, (2, name), &[given]);
        assert_eq!(refused.error_code, Code::INVALID_CONFIG, "{name}");
        assert!(refused.error_message.unwrap().contains(&format!("would reset {name},")));
        assert_eq!(of_topic(client, name), before);
        assert_eq!(replace(client, (2, name), &[given, omitted]).error_code, Code::NONE);
    }
    let shorter = [("cleanup.policy", "delete"), ("retention.ms", "1")];
    assert_eq!(replace(client, (2, "retention.ms"), &shorter).error_code, Code::NONE);
}

fn alter_broker(
    client: &mut Client,
    name: &str,
    change: (&str, i8, &str),
    validate_only: bool,
) -> Code {
    let configs = vec![ConfigChange {
        name: change.0.into(),
        config_operation: change.1,
        value: Some(change.2.into()),
    }];
    let resources = vec![ResourceChanges { resource_type: 4, resource_name: name.into(), configs }];
    client.call(IncrementalAlterConfigsRequest { resources, validate_only }).resources[0].error_code
}

#[test]
fn a_change_of_the_brokers_settings_takes_effect_at_once_and_is_stored() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(alter_broker(client, "1", ("num.partitions", SET, "2"), false), Code::NONE);
    assert_eq!(alter_broker(client, "1", ("num.partitions", SET, "3"), true), Code::NONE);
    assert_eq!(
        alter_broker(client, "2", ("num.partitions", SET, "4"), false),
        Code::INVALID_REQUEST
    );
    assert_eq!(admin::metadata(client, TOPIC, true).partitions.len(), 2);
    let append = 2;
    assert_eq!(
        alter_broker(client, "", ("log.cleanup.policy", append, "compact"), false),
        Code::NONE
    );
    for bad in
        [("num.partitions", SET, "0"), ("num.partitions", append, "1"), ("broker.id", SET, "2")]
    {
        assert_eq!(
            [true, false].map(|dry| alter_broker(client, "1", bad, dry)),
            [Code::INVALID_CONFIG; 2]
        );
    }
    drop(server);

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let broker = describe(client, 4, "1");
    assert_eq!(said(&broker, "log.cleanup.policy"), ("compact,delete", OF_BROKER));
    assert_eq!(["num.partitions", "broker.id"].map(|name| broker[name].read_only), [false, true]);
    assert_eq!(alter_broker(client, "1", ("num.partitions", RESET, ""), false), Code::NONE);
    assert_eq!(said(&describe(client, 4, "1"), "num.partitions"), ("1", DEFAULT));
}

#[test]
fn a_replacement_of_the_brokers_settings_resets_none_unasked() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let month = ("group.offsets.retention.ms", "2592000000");
    assert_eq!(
        replace(client, THE_BROKER, &[month, ("num.partitions", "2")]).error_code,
        Code::NONE
    );
    assert_eq!(replace(client, THE_BROKER, &[]).error_code, Code::INVALID_CONFIG);
    assert_eq!(replace(client, THE_BROKER, &[month]).error_code, Code::INVALID_CONFIG);
    assert_eq!(
        replace(client, THE_BROKER, &[month, ("num.partitions", "3")]).error_code,
        Code::NONE
    );
    let broker = describe(client, 4, "1");
    assert_eq!(
        [month.0, "num.partitions"].map(|name| said(&broker, name)),
        [(month.1, OF_BROKER), ("3", OF_BROKER)]
    );
}

#[test]
fn one_request_gets_the_settings_of_only_so_many_groups() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let group = |n: u32| ConfigQuery {
        resource_type: 32,
        resource_name: n.to_string(),
        ..Default::default()
    };
    let request =
        DescribeConfigsRequest { resources: (0..1001).map(group).collect(), ..Default::default() };
    let all = server.connect().call(request).resources;
    assert_eq!([999, 1000].map(|it| all[it].error_code), [Code::NONE, Code::INVALID_REQUEST]);
}

#[test]
fn a_group_has_the_brokers_settings_and_none_of_its_own() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let name = "consumer.session.timeout.ms";
    assert_eq!(alter_broker(client, "1", (&format!("group.{name}"), SET, "1m"), false), Code::NONE);
    assert_eq!(
        replace(client, (32, "readers"), &[(name, "9000")]).error_code,
        Code::INVALID_CONFIG
    );
    assert_eq!(said(&describe(client, 32, "readers"), name), ("60000", OF_BROKER));
}
