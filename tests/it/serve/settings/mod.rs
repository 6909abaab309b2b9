//! Kafka's settings: which are accepted, what they do, and the source that is reported.

mod updates;

use std::collections::BTreeMap;

use lastword::{CleanupPolicy, Compression, OpenMode};

use super::admin::{alter, create, new_topic};
use super::client::*;
use super::protocol::Code;
use super::protocol::admin::*;
use super::protocol::records::Record;
use super::*;
pub use updates::replace;

const OF_TOPIC: i8 = 1;
const OF_BROKER: i8 = 2;
const DEFAULT: i8 = 5;
const SET: i8 = 0;
const RESET: i8 = 1;
const MAX: &str = "9223372036854775807";

type Described = BTreeMap<String, DescribedConfig>;

fn describe(client: &mut Client, resource_type: i8, name: &str) -> Described {
    let query = ConfigQuery { resource_type, resource_name: name.into(), configuration_keys: None };
    let resources = vec![query];
    let request =
        DescribeConfigsRequest { resources, include_synonyms: true, ..Default::default() };
    let resource = client.call(request).resources.remove(0);
    assert_eq!(resource.error_code, Code::NONE);
    resource.configs.into_iter().map(|setting| (setting.name.clone(), setting)).collect()
}

pub fn of_topic(client: &mut Client, name: &str) -> Described {
    describe(client, 2, name)
}

fn said<'a>(all: &'a Described, name: &str) -> (&'a str, i8) {
    (all[name].value.as_deref().unwrap(), all[name].config_source)
}

fn policy_and_retention(all: &Described) -> [(&str, i8); 2] {
    ["cleanup.policy", "retention.ms"].map(|name| said(all, name))
}

fn stored(dir: &TempDir, name: &str) -> TopicConfig {
    Store::options().mode(OpenMode::ReadOnly).open(dir).unwrap().topic(name).unwrap().config()
}

#[test]
fn the_command_line_resets_a_clients_topic_to_the_servers_defaults() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    assert_eq!(create(&mut server.connect(), new_topic(TOPIC, -1, &[]), false), Code::NONE);
    drop(server);

    let altered = |change: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lastword"));
        command.arg("--dir").arg(dir.path()).args(["topic", "alter", TOPIC]);
        assert!(command.args(change.split(' ')).output().unwrap().status.success());
        let config = stored(&dir, TOPIC);
        (config.cleanup_policy, config.retention)
    };
    let keeps_all = (CleanupPolicy::Delete, None);
    assert_eq!(altered("--unset cleanup.policy"), keeps_all);
    assert_ne!(altered("--set retention.ms=30d"), keeps_all);
    assert_eq!(altered("--unset retention.ms"), keeps_all);
    assert_ne!(altered("--set +cleanup.policy=COMPACTION"), keeps_all);
    assert_eq!(altered("--unset +cleanup.policy"), keeps_all);
}

#[test]
fn a_topic_with_no_settings_keeps_every_event_and_takes_those_with_no_key() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(create(client, new_topic(TOPIC, -1, &[]), false), Code::NONE);
    let keys: Vec<_> = (0..1000).map(|n| format!("key-{}", n % 50)).collect();
    client.produce(0, batch(&keys.iter().map(String::as_str).collect::<Vec<_>>()));
    let keyless = batch_of(&[Record { value: Some(b"v"), ..Default::default() }]);
    assert_eq!(client.produce(0, keyless).error_code, Code::NONE);
    drop(server);

    let store = Store::open(&dir).unwrap();
    store.maintain().unwrap();
    let topic = store.topic(TOPIC).unwrap();
    assert_eq!(
        (topic.config().cleanup_policy, topic.config().retention),
        (CleanupPolicy::Delete, None)
    );
    store.close().unwrap();
    let server = Server::start(&dir, &[]);
    assert_eq!(offsets(&server.connect().fetch(0)).0, Vec::from_iter(0..1001));
}

#[test]
fn a_setting_is_the_topics_own_if_it_was_set_or_if_a_mirror_would_get_another_value() {
    let dir = prepared(|store| drop(store.create_topic("table", TopicConfig::default()).unwrap()));
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let week = ("604800000", DEFAULT);
    create(client, new_topic("plain", 1, &[]), false);
    create(client, new_topic("compact", 1, &[("cleanup.policy", "compact")]), false);
    create(client, new_topic("delete", 1, &[("cleanup.policy", "delete")]), false);
    create(client, new_topic("brief", 1, &[("retention.ms", "5000")]), false);
    drop(server);

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    for (topic, expected) in [
        ("plain", [("delete", DEFAULT), ("-1", DEFAULT)]),
        ("compact", [("compact", OF_TOPIC), week]),
        ("delete", [("delete", OF_TOPIC), week]),
        ("brief", [("delete", DEFAULT), ("5000", OF_TOPIC)]),
        ("table", [("compact", OF_TOPIC), week]),
    ] {
        assert_eq!(policy_and_retention(&of_topic(client, topic)), expected, "{topic}");
    }
    let plain = of_topic(client, "plain");
    assert!(plain.values().all(|setting| setting.config_source == DEFAULT));
    assert_eq!(said(&plain, "max.compaction.lag.ms").0, MAX);

    let policy = &of_topic(client, "compact")["cleanup.policy"];
    let synonyms = policy.synonyms.iter().map(|it| (&*it.name, it.value.as_deref(), it.source));
    assert_eq!(
        synonyms.collect::<Vec<_>>(),
        [
            ("cleanup.policy", Some("compact"), OF_TOPIC),
            ("log.cleanup.policy", Some("delete"), DEFAULT)
        ]
    );
    assert_eq!(policy.config_type, 7);
}

#[test]
fn the_stores_settings_shape_new_topics_and_leave_existing_ones_alone() {
    let dir = TempDir::new().unwrap();
    create(&mut Server::start(&dir, &[]).connect(), new_topic("old", -1, &[]), false);
    let store = Store::open(&dir).unwrap();
    let settings = [
        ("num.partitions", "3"),
        ("log.cleanup.policy", "compact,delete"),
        ("log.retention.ms", "1h"),
    ];
    store.alter(|config| settings.iter().try_for_each(|it| config.set(it.0, it.1))).unwrap();
    store.close().unwrap();

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    create(client, new_topic("asked", -1, &[]), false);
    admin::metadata(client, "automatic", true);
    for topic in ["asked", "automatic"] {
        let expected = [("compact,delete", OF_BROKER), ("3600000", OF_BROKER)];
        assert_eq!(policy_and_retention(&of_topic(client, topic)), expected);
        assert_eq!(admin::metadata(client, topic, false).partitions.len(), 3);
    }
    assert_eq!(
        policy_and_retention(&of_topic(client, "old")),
        [("delete", OF_TOPIC), ("-1", OF_TOPIC)]
    );
}

#[test]
fn resetting_the_policy_starts_no_retention_that_nobody_chose() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let keeps_all = [("delete", DEFAULT), ("-1", DEFAULT)];
    assert_eq!(alter(client, &[("cleanup.policy", RESET, "")], false), Code::NONE);
    assert_eq!(policy_and_retention(&of_topic(client, TOPIC)), keeps_all);

    alter(client, &[("cleanup.policy", SET, "delete"), ("retention.ms", SET, "9")], false);
    alter(client, &[("retention.ms", RESET, ""), ("cleanup.policy", RESET, "")], false);
    assert_eq!(policy_and_retention(&of_topic(client, TOPIC)), keeps_all);
}

/// Each of Kafka's topic settings, with a value that the engine has no setting for if there is one.
const KAFKAS: [(&str, &str); 36] = [
    ("cleanup.policy", "compact,delete"),
    ("compression.gzip.level", "4"),
    ("compression.lz4.level", "4"),
    ("compression.type", "snappy"),
    ("compression.zstd.level", "-4"),
    ("delete.retention.ms", MAX),
    ("file.delete.delay.ms", "0"),
    ("flush.messages", "1"),
    ("flush.ms", "0"),
    ("follower.replication.throttled.replicas", "*"),
    ("index.interval.bytes", "1"),
    ("leader.replication.throttled.replicas", "0:1,1:1"),
    ("local.retention.bytes", "1"),
    ("local.retention.ms", "1"),
    ("max.compaction.lag.ms", MAX),
    ("max.message.bytes", "1048588"),
    ("message.downconversion.enable", "false"),
    ("message.format.version", "2.8"),
    ("message.timestamp.after.max.ms", MAX),
    ("message.timestamp.before.max.ms", MAX),
    ("message.timestamp.difference.max.ms", MAX),
    ("message.timestamp.type", "LogAppendTime"),
    ("min.cleanable.dirty.ratio", "0.01"),
    ("min.compaction.lag.ms", MAX),
    ("min.insync.replicas", "1"),
    ("preallocate", "true"),
    ("remote.log.copy.disable", "true"),
    ("remote.log.delete.on.disable", "true"),
    ("remote.storage.enable", "false"),
    ("retention.bytes", "-5"),
    ("retention.ms", MAX),
    ("segment.bytes", "100"),
    ("segment.index.bytes", "1024"),
    ("segment.jitter.ms", "10"),
    ("segment.ms", MAX),
    ("unclean.leader.election.enable", "false"),
];

#[test]
fn each_of_kafkas_topic_settings_is_kept_reported_and_reset() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    assert_eq!(create(&mut server.connect(), new_topic(TOPIC, 1, &KAFKAS), false), Code::NONE);
    server.connect().produce(0, batch(&["a", "a"]));
    drop(server);
    let store = Store::open(&dir).unwrap();
    store.topic(TOPIC).unwrap().compact().unwrap();
    store.maintain().unwrap();
    store.close().unwrap();

    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    assert_eq!(offsets(&client.fetch(0)).0, [0, 1], "the greatest times mean never");
    let described = of_topic(client, TOPIC);
    for (name, value) in KAFKAS {
        assert_eq!(said(&described, name), (value, OF_TOPIC), "{name}");
    }

    assert_eq!(alter(client, &KAFKAS.map(|(name, _)| (name, RESET, "")), false), Code::NONE);
    create(client, new_topic("plain", 1, &[]), false);
    assert_eq!(of_topic(client, TOPIC), of_topic(client, "plain"));
}

#[test]
fn a_codec_is_reported_as_given_until_the_library_changes_it() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    for (given, used) in [
        ("producer", Compression::None),
        ("uncompressed", Compression::None),
        ("gzip", Compression::Zstd),
        ("lz4", Compression::Lz4),
        ("snappy", Compression::Lz4),
    ] {
        assert_eq!(alter(client, &[("compression.type", SET, given)], false), Code::NONE);
        assert_eq!(said(&of_topic(client, TOPIC), "compression.type"), (given, OF_TOPIC));
        assert_eq!(stored(&dir, TOPIC).compression, used);
    }
    server.run("topic alter t --set compression.type=lz4").ok();
    assert_eq!(said(&of_topic(client, TOPIC), "compression.type").0, "lz4");
    assert_eq!(alter(client, &[("compression.type", SET, "snappy")], false), Code::NONE);
    drop(server);
    let change = |config: &mut TopicConfig| config.set("compression.type", "zstd");
    Store::open(&dir).unwrap().topic(TOPIC).unwrap().alter(change).unwrap();
    let server = Server::start(&dir, &[]);
    assert_eq!(said(&of_topic(&mut server.connect(), TOPIC), "compression.type").0, "zstd");
}

#[test]
fn a_setting_that_promises_what_is_not_done_is_refused_with_the_true_reason() {
    let dir = TempDir::new().unwrap();
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let long = "0:1,".repeat(5000);
    let cases: [(&[_], _); 9] = [
        (&[("min.insync.replicas", "2")], "single node"),
        (&[("remote.storage.enable", "TRUE")], "no remote storage"),
        (&[("flush.messages", "10"), ("durability", "buffered")], "needs durability=sync"),
        (&[("flush.ms", "0"), ("durability", "interval")], "needs durability=sync"),
        (&[("max.message.bytes", "2147483647")], "1 to 67108864"),
        (&[("message.timestamp.type", "WallClock")], "one of CreateTime, LogAppendTime"),
        (&[("segment.index.bytes", "3")], "from 4"),
        (&[("leader.replication.throttled.replicas", &long)], "over the limit"),
        (&[("retention.hours", "1")], "unknown setting"),
    ];
    for (settings, reason) in cases {
        let topics = vec![new_topic(TOPIC, 1, settings)];
        let refused =
            client.call(CreateTopicsRequest { topics, ..Default::default() }).topics.remove(0);
        assert_eq!(refused.error_code, Code::INVALID_CONFIG);
        assert!(refused.error_message.unwrap().contains(reason), "{reason}");
    }
    assert!(client.call(MetadataRequest::default()).topics.is_empty());
}

#[test]
fn the_broker_has_the_settings_that_tools_look_for() {
    let dir = prepared(|store| store.alter(|config| config.set("num.partitions", "1")).unwrap());
    let server = Server::start(&dir, &[]);
    let client = &mut server.connect();
    let broker = describe(client, 4, "1");
    assert_eq!(said(&broker, "num.partitions"), ("1", OF_BROKER));
    for (name, value) in [
        ("auto.create.topics.enable", "true"),
        ("default.replication.factor", "1"),
        ("delete.topic.enable", "true"),
        ("group.auto.create", "true"),
        ("group.names", "any"),
        ("log.cleanup.policy", "delete"),
        ("log.message.timestamp.type", "CreateTime"),
        ("log.retention.ms", "-1"),
        ("message.max.bytes", "1048576"),
        ("min.insync.replicas", "1"),
        ("offsets.retention.minutes", "10080"),
        ("transaction.max.timeout.ms", "900000"),
        ("transaction.state.log.replication.factor", "1"),
        ("transactional.id.expiration.ms", "604800000"),
        ("transactional.id.max", "100000"),
    ] {
        assert_eq!(said(&broker, name), (value, DEFAULT), "{name}");
    }
    let of_all_brokers = describe(client, 4, "");
    assert_eq!(said(&of_all_brokers, "num.partitions"), ("1", 3));
    assert!(of_all_brokers.keys().all(|name| broker[name].config_source == OF_BROKER));
}
