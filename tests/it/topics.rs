//! The catalog of topics, their settings, and routing.

use lastword::{
    CleanupPolicy, Condition, ErrorKind, NewMessage, Queue, ReadOptions, Routing, Topic,
    TopicConfig,
};

use crate::support::files_holding;
use crate::support::rig::*;

fn numbers(topic: &Topic) -> Vec<u32> {
    topic.queues().unwrap().iter().map(Queue::number).collect()
}

#[test]
fn topics_are_listed_in_order_and_a_name_is_taken_once() {
    let mut rig = Rig::new();
    for name in ["t", "b", "a"] {
        rig.store.create_topic(name, TopicConfig::default()).unwrap();
    }
    refused(rig.store.create_topic("a", config("")), ErrorKind::AlreadyExists, "\"a\"");
    refused(rig.store.topic("c"), ErrorKind::NotFound, "\"c\"");
    refused(rig.store.delete_topic("c"), ErrorKind::NotFound, "\"c\"");
    rig.cut_power();
    assert_eq!(rig.store.topic_names().unwrap(), ["a", "b", "t"]);
}

#[test]
fn a_bad_name_is_refused_with_the_rule() {
    let rig = Rig::new();
    for name in ["", ".", "..", "a/b", "../a", "a b", "é", "a\0", &"x".repeat(250)] {
        refused(rig.store.create_topic(name, config("")), ErrorKind::InvalidInput, "1 to 249");
    }
    assert!(rig.store.topic_names().unwrap().is_empty());
}

#[test]
fn every_valid_name_is_a_topic_of_its_own_on_a_real_disk() {
    let (dir, longest) = (tempfile::tempdir().unwrap(), "x".repeat(249));
    let names = ["t", "T", "...", "-", "a.tmp", "a.00000", "lock", &longest];
    let store = lastword::Store::open(dir.path()).unwrap();
    for name in names {
        store.create_topic(name, config("")).unwrap().put("name", name).unwrap();
    }
    store.close().unwrap();
    let store = lastword::Store::open(dir.path()).unwrap();
    for name in names {
        assert_eq!(value(&store.topic(name).unwrap(), "name").unwrap(), name);
    }
}

#[test]
fn names_that_differ_only_in_case_share_no_path_even_ignoring_case() {
    let rig = Rig::new();
    for name in ["orders", "Orders"] {
        rig.store.create_topic(name, config("")).unwrap();
    }
    let files = rig.disk.files();
    let folded: std::collections::HashSet<_> =
        files.iter().map(|path| path.to_string_lossy().to_lowercase()).collect();
    assert_eq!(folded.len(), files.len());
}

#[test]
fn settings_are_stored_and_altered_while_the_topic_runs() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=3 segment.bytes=1.5MiB retention.ms=-1 delete.retention.ms=10s");
    topic.put("a", "12345").unwrap();
    topic.alter(|config| config.set("max.message.bytes", "5")).unwrap();
    refused(topic.put("a", "12345"), ErrorKind::TooLarge, "limit of 5");
    let expected = TopicConfig::default()
        .queues(3)
        .segment_bytes(3 << 19)
        .retention(None)
        .delete_retention(10 * SECOND)
        .max_message_bytes(5);
    assert_eq!(rig.cut_power().config(), expected);
}

#[test]
fn a_bad_setting_is_refused_with_the_valid_ones_and_changes_nothing() {
    let rig = Rig::new();
    let topic = rig.topic("min.compaction.lag.ms=1s");
    let before = topic.config();
    for (name, value, words) in [
        ("segment.size", "1", "segment.bytes, segment.ms"),
        ("cleanup.policy", "shred", r#""compact", "delete", "compact,delete""#),
        ("durability", "fast", r#""sync", "interval", "buffered""#),
        ("compression.type", "gzip", r#""none", "lz4", "zstd""#),
        ("segment.bytes", "1023", "1024"),
        ("segment.bytes", "99999999999999999999", "64MiB"),
        ("segment.ms", "soon", "10s"),
        ("min.cleanable.dirty.ratio", "1.5", "0 to 1"),
        ("min.cleanable.dirty.ratio", "NaN", "0 to 1"),
        ("max.message.bytes", "65MiB", "67108864"),
        ("max.compaction.lag.ms", "1s", "must exceed min.compaction.lag.ms"),
        ("routing", "manual", "cannot be altered"),
    ] {
        refused(topic.alter(|config| config.set(name, value)), ErrorKind::InvalidInput, words);
    }
    assert_eq!(topic.config(), before);
    for queues in ["queues=0", "queues=65537"] {
        refused(rig.store.create_topic("u", config(queues)), ErrorKind::InvalidInput, "1 to 65536");
    }
}

#[test]
fn each_end_of_a_settings_range_is_allowed_and_the_next_value_is_refused() {
    let rig = Rig::new();
    let topic = rig.topic("min.compaction.lag.ms=5");
    for (name, last, beyond, words) in [
        ("flush.ms", "1", "0", "takes 1 to"),
        ("segment.bytes", "1KiB", "1023", "1024 to 2147483648"),
        ("segment.bytes", "2GiB", "2147483649", "1024 to 2147483648"),
        ("segment.ms", "1", "0", "takes 1 to"),
        ("min.cleanable.dirty.ratio", "0", "-0.01", "0 to 1"),
        ("min.cleanable.dirty.ratio", "1", "1.01", "0 to 1"),
        ("max.compaction.lag.ms", "6", "5", "must exceed"),
        ("max.message.bytes", "1", "0", "1 to 67108864"),
        ("max.message.bytes", "64MiB", "67108865", "1 to 67108864"),
        ("producer.id.max", "1", "0", "takes 1 to"),
        ("producer.id.expiration.ms", "1", "0", "takes 1 to"),
    ] {
        topic.alter(|config| config.set(name, last)).unwrap();
        refused(topic.alter(|config| config.set(name, beyond)), ErrorKind::InvalidInput, words);
    }
    config("queues=65536").validate().unwrap();
}

#[test]
fn the_longest_times_and_sizes_mean_never() {
    let mut rig = Rig::new();
    let most = u64::MAX;
    let topic = rig.topic(&format!(
        "cleanup.policy=compact,delete durability=interval flush.ms={most} segment.ms={most}
        max.compaction.lag.ms={most} delete.retention.ms={most} retention.ms={most}
        retention.bytes={most}"
    ));
    write(&topic, "a=1 b=1 b");
    topic.append(NewMessage::new("c", "1").ttl(std::time::Duration::MAX)).unwrap();
    rig.pass(1000 * DAY);
    topic.compact().unwrap();
    let queue = rig.reopen().queue(0).unwrap();
    assert_eq!((offsets(&queue), stats(&queue).overdue), (vec![0, 2, 3], None));
}

#[test]
fn a_deleted_topics_handles_fail_and_its_successor_inherits_nothing() {
    let mut rig = Rig::new();
    let (old, queue) = rig.queue("segment.bytes=1KiB");
    old.put("a", "forgotten").unwrap();
    let (held, waiting) = (old.get("a").unwrap().unwrap(), queue.arrival(1));
    rig.store.delete_topic("t").unwrap();
    assert!(files_holding(&rig.disk, b"forgotten").is_empty());

    let new = rig.topic("");
    refused(old.put("a", "1"), ErrorKind::NotFound, "deleted");
    refused(old.get("a"), ErrorKind::NotFound, "deleted");
    refused(old.compact(), ErrorKind::NotFound, "deleted");
    refused(old.alter(|_| Ok(())), ErrorKind::NotFound, "deleted");
    refused(queue.read(0, ReadOptions::default()), ErrorKind::NotFound, "deleted");
    refused(queue.flush(), ErrorKind::NotFound, "deleted");
    refused(queue.reopen(), ErrorKind::NotFound, "deleted");
    refused(waiting.wait_timeout(HOUR), ErrorKind::NotFound, "deleted");
    assert_eq!(text(held.value()), "forgotten");
    assert_eq!(new.config(), TopicConfig::default());
    assert_ne!(new.id(), old.id());
    assert_eq!(new.put("b", "1").unwrap().offset, 0);
    assert_eq!(table(&rig.cut_power()), pairs("b=1"));
}

#[test]
fn a_keys_default_queue_is_its_owner_or_under_manual_routing_where_kafka_places_it() {
    let rig = Rig::new();
    let create = |name, config| rig.store.create_topic(name, config).unwrap();
    let keyed = create("keyed", config("queues=5"));
    let manual = create("manual", config("queues=5").routing(Routing::Manual));
    let keys = || (0..50).map(|key| format!("key-{key}"));
    let default = |topic: &Topic, key: &str| topic.default_queue_for(key).unwrap().number();
    for key in keys() {
        assert_eq!(default(&manual, &key), keyed.queue_for(&key).unwrap().number());
    }
    keyed.split(2).unwrap();
    for key in keys() {
        assert_eq!(default(&keyed, &key), keyed.put(&key, "value").unwrap().queue);
    }
    let empty = create("empty", config("queues=0").routing(Routing::Manual));
    refused(empty.default_queue_for("key"), ErrorKind::InvalidInput, "queue");
}

#[test]
fn keys_are_placed_where_kafkas_java_producer_places_them() {
    // What Kafka's `Utils.murmur2` returns for these keys.
    let hashes = [
        ("", 275_646_681),
        ("1", -1_993_445_489),
        ("21", -973_932_308),
        ("abc", 479_470_107),
        ("1234", -1_614_185_708),
        ("foobar", -790_332_482),
        ("a-little-bit-long-string", -985_981_536),
        ("a-little-bit-longer-string", -1_486_304_829),
    ];
    let rig = Rig::new();
    for queues in [1, 2, 3, 8, 97] {
        let topic = rig.store.create_topic(&format!("t{queues}"), config("").queues(queues));
        let topic = topic.unwrap();
        for (key, hash) in hashes {
            let expected = (hash & i32::MAX) as u32 % queues;
            assert_eq!(topic.put(key, "").unwrap().queue, expected, "{key:?} of {queues}");
            assert_eq!(topic.queue_for(key).unwrap().number(), expected);
        }
    }
}

#[test]
fn a_queue_refuses_a_key_that_it_does_not_own() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let owner = topic.queue_for("a").unwrap();
    let other = topic.queue(1 - owner.number()).unwrap();
    let words = format!("belongs to queue {}", owner.number());
    refused(other.append(NewMessage::new("a", "1")), ErrorKind::InvalidInput, &words);
    owner.append(NewMessage::new("a", "2")).unwrap();
    assert_eq!(table(&topic), pairs("a=2"));
    refused(topic.queue(2), ErrorKind::NotFound, "no queue 2");
    refused(topic.add_queue(2), ErrorKind::InvalidInput, "manual routing");
    refused(topic.drop_queue(0), ErrorKind::InvalidInput, "manual routing");
}

#[test]
fn keyless_messages_are_spread_where_the_policy_allows_them() {
    let rig = Rig::new();
    let (topic, keyless) =
        (rig.topic("queues=4 cleanup.policy=delete"), NewMessage::from_parts(None, Some(b"v")));
    (0..4).for_each(|_| _ = topic.append(keyless).unwrap());
    topic.append_batch(&[keyless; 8]).unwrap();
    assert!(topic.queues().unwrap().iter().all(|queue| offsets(queue) == [0, 1, 2]));

    topic.alter(|config| config.set("cleanup.policy", "compact")).unwrap();
    refused(topic.append(keyless), ErrorKind::InvalidInput, "needs a key");
    assert_eq!(topic.compact().unwrap().messages_removed, 0);
    assert_eq!(topic.snapshot().unwrap().scan().count(), 0);
}

#[test]
fn under_manual_routing_each_queue_is_its_own_table() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual queues=3 delete.retention.ms=0");
    let queues = topic.queues().unwrap();
    refused(topic.put("k", "v"), ErrorKind::InvalidInput, "pick the queue");
    refused(topic.split(0), ErrorKind::InvalidInput, "manual routing");
    refused(topic.merge(0, 1), ErrorKind::InvalidInput, "manual routing");
    queues[0].append(NewMessage::new("k", "zero")).unwrap();
    queues[2].append(NewMessage::new("k", "two")).unwrap();
    topic.compact().unwrap();
    refused(topic.get("k"), ErrorKind::InvalidInput, "queues 0 and 2");
    assert_eq!(text(queues[2].get("k").unwrap().unwrap().value()), "two");
    assert_eq!(topic.snapshot().unwrap().scan().count(), 2);

    queues[2].append(NewMessage::tombstone("k")).unwrap();
    topic.compact().unwrap();
    assert_eq!(value(&topic, "k").unwrap(), "zero");
}

#[test]
fn manual_queues_are_added_and_dropped_under_any_numbers() {
    let mut rig = Rig::new();
    let topic = rig.topic("routing=manual queues=0");
    assert_eq!(table(&topic), pairs(""));
    let [low, high] = [7, u32::MAX].map(|number| topic.add_queue(number).unwrap());
    refused(topic.add_queue(7), ErrorKind::AlreadyExists, "queue 7");
    low.append(NewMessage::new("a", "dropped")).unwrap();
    high.append(NewMessage::new("b", "1").when(Condition::Absent)).unwrap();
    high.append(NewMessage::new("c", "1").ttl(SECOND)).unwrap();
    rig.pass(SECOND);

    topic.drop_queue(7).unwrap();
    assert!(files_holding(&rig.disk, b"dropped").is_empty());
    let again = topic.add_queue(7).unwrap();
    refused(low.append(NewMessage::new("a", "2")), ErrorKind::NotFound, "dropped");
    refused(low.get("a"), ErrorKind::NotFound, "dropped");
    assert_eq!(again.append(NewMessage::new("d", "1")).unwrap().offset, 0);
    let topic = rig.cut_power();
    assert_eq!((numbers(&topic), table(&topic)), (vec![7, u32::MAX], pairs("b=1 d=1")));
}

#[test]
fn rocketmqs_way_of_using_a_compaction_topic_works() {
    let rig = Rig::new();
    let topic = rig.topic("+cleanup.policy=COMPACTION routing=manual queues=8 segment.bytes=2KiB");
    assert_eq!(topic.config().cleanup_policy, CleanupPolicy::Compact);
    assert_eq!(topic.config().routing, Routing::Manual);
    let (queues, mut sent) = (topic.queues().unwrap(), Table::new());
    let java_hash =
        |key: &str| key.bytes().fold(0i32, |hash, c| hash.wrapping_mul(31).wrapping_add(c.into()));
    for update in 0..2000 {
        let (stock, price) = (format!("stock-{}", update * 7 % 50), update.to_string());
        let queue = &queues[java_hash(&stock).unsigned_abs() as usize % queues.len()];
        queue.append(NewMessage::new(&stock, &price).tag("quote")).unwrap();
        sent.insert(stock, price);
    }
    rig.pass(SECOND);

    let read: Vec<_> = queues.iter().flat_map(messages).collect();
    assert!(read.len() < 100 && read.iter().all(|message| message.tag() == Some("quote")));
    assert_eq!(read.iter().map(pair).collect::<Table>(), sent);
}

#[test]
fn an_append_that_a_change_to_the_interval_mode_overtakes_does_not_stop_the_syncs() {
    use lastword::sim::{Effect, Fault, OperationKind};

    let rig = Rig::new();
    let (topic, queue) = rig.queue("durability=buffered");
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path("manifest.tmp"));
    std::thread::scope(|scope| {
        scope.spawn(|| write(&topic, "a=1"));
        rig.disk.wait_until_hanging();
        topic.alter(|config| config.set("durability", "interval")).unwrap();
        rig.store.maintain().unwrap();
        rig.disk.release();
    });
    write(&topic, "b=1");
    rig.pass(SECOND);
    assert_eq!(queue.offsets().unwrap().synced, 2);
}

#[test]
fn a_topic_that_is_made_with_anothers_settings_has_an_id_of_its_own() {
    let rig = Rig::new();
    let old = rig.topic("segment.bytes=1KiB");
    let (id, settings) = (old.id(), old.config());
    assert_ne!(rig.store.create_topic("copy", settings).unwrap().id(), id);
    let reset = |config: &mut TopicConfig| {
        *config = TopicConfig::default();
        Ok(())
    };
    old.alter(reset).unwrap();
    assert_eq!((old.id(), old.config()), (id, TopicConfig::default()));
    rig.store.delete_topic("t").unwrap();
    assert_ne!(rig.store.create_topic("t", settings).unwrap().id(), id);
}
