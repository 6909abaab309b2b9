//! Opening, locking, configuring and closing a store.

use lastword::sim::OperationKind;
use lastword::{
    ErrorKind, OpenMode, ReadOptions, Reads, RepairMode, Store, StoreConfig, TopicConfig,
};

use crate::support::events::logged;
use crate::support::rig::*;

#[test]
fn a_second_writer_is_refused_with_the_holders_process_id() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    refused(Store::open(dir.path()), ErrorKind::Locked, &format!("process {}", std::process::id()));
    store.close().unwrap();
}

#[test]
fn a_new_store_never_writes_over_a_file_that_was_there() {
    for name in ["lock", "reserve", "status"] {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(name), "mine").unwrap();
        refused(Store::open(dir.path()), ErrorKind::AlreadyExists, name);
        assert_eq!(std::fs::read(dir.path().join(name)).unwrap(), b"mine");

        std::fs::rename(dir.path().join(name), dir.path().join("notes")).unwrap();
        std::fs::write(dir.path().join("lock"), "4711      \n").unwrap();
        Store::open(dir.path()).unwrap().close().unwrap();
        assert_eq!(std::fs::read(dir.path().join("notes")).unwrap(), b"mine");
    }
}

#[test]
fn a_repair_is_not_applied_under_read_only_options() {
    let rig = Rig::new();
    rig.store.close().unwrap();
    let options = rig.options.clone().mode(OpenMode::ReadOnly);
    refused(options.repair("store", None, RepairMode::Apply), ErrorKind::ReadOnly, "read-only");
    assert!(options.repair("store", None, RepairMode::DryRun).unwrap().damage.is_empty());
}

#[test]
fn the_lock_goes_with_a_close_a_kill_or_the_last_handle() {
    let mut rig = Rig::new();
    rig.topic("");
    rig.reopen();
    rig.disk.kill();
    let queue = rig.open().queue(0).unwrap();
    drop(rig.store);
    refused(rig.options.open("store"), ErrorKind::Locked, "locked");
    queue.topic().put("a", "1").unwrap();
    drop(queue);
    assert_eq!(table(&rig.options.open("store").unwrap().topic("t").unwrap()), pairs("a=1"));
}

#[test]
fn only_the_create_mode_makes_a_store() {
    let rig = Rig::new();
    let before = rig.disk.files();
    for mode in [OpenMode::Existing, OpenMode::ReadOnly] {
        refused(rig.options.clone().mode(mode).open("other"), ErrorKind::NotFound, "no store");
    }
    assert_eq!(rig.disk.files(), before);
    assert!(rig.options.open("a/b/c").unwrap().topic_names().unwrap().is_empty());
}

#[test]
fn a_reader_opens_beside_the_writer_and_changes_nothing() {
    let rig = Rig::new();
    write(&rig.topic(""), "a=1 a=2");
    let ((), operations) = rig.disk.record(|| {
        let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
        let topic = reader.topic("t").unwrap();
        assert_eq!(table(&topic), pairs("a=2"));
        refused(topic.put("b", "1"), ErrorKind::ReadOnly, "reading");
        refused(topic.compact(), ErrorKind::ReadOnly, "reading");
        refused(reader.delete_topic("t"), ErrorKind::ReadOnly, "reading");
        refused(reader.alter(|_| Ok(())), ErrorKind::ReadOnly, "reading");
    });
    assert!(operations.iter().all(|operation| !operation.kind().changes_disk()), "{operations:?}");
}

#[test]
fn handles_fail_after_a_close_and_bytes_stay_valid() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let topic = store.create_topic("t", TopicConfig::default()).unwrap();
    let queue = topic.queue(0).unwrap();
    topic.put("a", "1").unwrap();
    let held = topic.get("a").unwrap().unwrap();
    store.close().unwrap();
    store.close().unwrap();
    dir.close().unwrap();

    refused(topic.put("a", "2"), ErrorKind::Closed, "closed");
    refused(topic.get("a"), ErrorKind::Closed, "closed");
    refused(topic.snapshot(), ErrorKind::Closed, "closed");
    refused(queue.read(0, ReadOptions::default()), ErrorKind::Closed, "closed");
    refused(store.topic("t"), ErrorKind::Closed, "closed");
    refused(store.create_topic("u", TopicConfig::default()), ErrorKind::Closed, "closed");
    refused(store.flush(), ErrorKind::Closed, "closed");
    assert_eq!(pair(&held), ("a".into(), "1".into()));
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let shown = |settings: Vec<(&str, String)>| -> Table {
        settings.into_iter().map(|(name, value)| (name.into(), value)).collect()
    };
    let store = "compaction.memory.bytes=134217728 compaction.threads=1
        compaction.bytes.per.second=none unsynced.max.bytes=1073741824
        index.memory.bytes=33554432 group.auto.create=false
        group.auto.create.on.commit=true group.auto.create.max=1000
        group.offsets.retention.ms=604800000 group.grace.ms=60000 group.names=strict
        group.initial.rebalance.delay.ms=3000 group.consumer.heartbeat.interval.ms=1000
        group.consumer.session.timeout.ms=45000
        auto.create.topics.enable=true num.partitions=1 log.cleanup.policy=delete
        log.retention.ms=none transaction.max.timeout.ms=900000
        transactional.id.expiration.ms=604800000 transactional.id.max=100000";
    let topic = "cleanup.policy=compact routing=key durability=sync flush.ms=1000
        segment.bytes=67108864 segment.ms=604800000 min.cleanable.dirty.ratio=0.5
        min.compaction.lag.ms=0 max.compaction.lag.ms=none delete.retention.ms=86400000
        retention.ms=604800000 retention.bytes=none max.message.bytes=1048576
        compression.type=none producer.id.expiration.ms=86400000 producer.id.max=10000
        index.ordered=false history.versions=1 history.ms=0";
    assert_eq!(shown(StoreConfig::default().settings()), pairs(store));
    assert_eq!(shown(TopicConfig::default().settings()), pairs(topic));
}

#[test]
fn store_settings_are_kept_and_those_of_one_run_are_not() {
    let mut rig = Rig::new();
    rig.topic("");
    rig.store.alter(|config| config.set("compaction.memory.bytes", "64KiB")).unwrap();
    assert_eq!(rig.store.config().compaction_threads, 0);
    rig.options = rig.options.clone().config(|config| config);
    rig.cut_power();
    assert_eq!(rig.store.config(), StoreConfig::default().compaction_memory_bytes(64 << 10));
}

#[test]
fn a_bad_store_setting_is_refused_with_the_valid_ones() {
    let rig = Rig::new();
    let before = rig.store.config();
    for (name, value, words) in [
        ("compaction.memory", "1MiB", "compaction.memory.bytes"),
        ("compaction.memory.bytes", "65535", "65536"),
        ("compaction.threads", "-1", "whole number"),
        ("compaction.threads", "257", "0 to 256"),
        ("unsynced.max.bytes", "0", "takes 1 to"),
        ("compaction.bytes.per.second", "0", "takes 1 to"),
        ("group.auto.create", "maybe", "true or false"),
    ] {
        let result = rig.store.alter(|config| config.set(name, value));
        refused(result, ErrorKind::InvalidInput, words);
    }
    assert_eq!(rig.store.config(), before);
}

#[test]
fn plain_reads_map_nothing() {
    let mut rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("durability=buffered segment.bytes=2KiB");
    fill(&topic, 0..200, 0);
    let latest = fill(&topic, 0..200, 1);
    assert_eq!(table(&topic), latest);
    topic.compact().unwrap();
    assert_eq!(table(&rig.reopen()), latest);
    assert_eq!(rig.disk.counts().peak_mappings, 0);
}

#[test]
fn an_idle_store_writes_nothing() {
    let rig = Rig::new();
    fill(&rig.topic("queues=4 segment.bytes=1KiB max.compaction.lag.ms=1m"), 0..200, 0);
    rig.pass(HOUR);
    rig.pass(HOUR);
    let (_, operations) = rig.disk.record(|| rig.pass(HOUR));
    let kinds: Vec<OperationKind> = operations.iter().map(|operation| operation.kind()).collect();
    assert!(!kinds.iter().any(|kind| kind.changes_disk()), "{operations:?}");
}

#[test]
fn each_step_of_the_clock_is_logged_once_and_time_that_passes_is_not() {
    let rig = Rig::new();
    let events = logged(|| {
        for step in [60_000, 0, -60_000] {
            rig.clock.set_wall(rig.clock.wall() + step);
            rig.pass(SECOND);
            rig.pass(HOUR);
        }
    });
    let warnings: Vec<_> = events.lines().filter(|line| line.starts_with("WARN")).collect();
    assert_eq!(warnings.len(), 2, "{events}");
    assert!(warnings[0].contains("stepped ahead by 60.0 s"), "{events}");
    assert!(warnings[1].contains("stepped back by 60.0 s"), "{events}");
}

#[test]
fn events_tell_of_structural_changes_and_never_show_keys_or_values() {
    let events = logged(|| {
        let mut rig = Rig::new();
        let (topic, queue) = rig.queue("durability=buffered");
        write(&topic, "secret=1 secret=2");
        topic.compact().unwrap();
        queue.trim(2).unwrap();
        write(&topic, "secret=3");
        rig.cut_power();
        rig.store.delete_topic("t").unwrap();
    });
    for words in ["created a topic", "compacted", "trimmed", "WARN message=recovered", "deleted"] {
        assert!(events.contains(words), "no {words:?} in {events}");
    }
    assert!(!events.contains("secret"), "{events}");
}
