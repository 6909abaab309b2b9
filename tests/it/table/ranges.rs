//! Ranges of keys in order, with and without the ordered index.

use std::collections::BTreeSet;
use std::time::Duration;

use lastword::{ErrorKind, Message, NewMessage, OpenMode, SortedScan, TableEvent, Topic};

use super::{churn, counting_reads, segment_reads, words};
use crate::support::rig::*;
use crate::support::{files_ending, files_holding, tamper};

const BOTH: [&str; 2] = ["index.ordered=false", "index.ordered=true"];

fn sorted(topic: &Topic) -> SortedScan {
    topic.snapshot().unwrap().sorted()
}

fn rows(scan: SortedScan) -> Vec<(String, String)> {
    scan.map(|message| pair(&message.unwrap())).collect()
}

fn keys(scan: SortedScan) -> Vec<Vec<u8>> {
    scan.map(|message| message.unwrap().key().unwrap().to_vec()).collect()
}

#[test]
fn each_bound_narrows_a_range_in_either_direction() {
    for setting in BOTH {
        let topic = Rig::new().topic(&format!("queues=3 {setting}"));
        write(&topic, "c=1 a/2=1 b=1 a/1=1 a=1 a/3=1 a0=1");
        write(&topic, "a/2 b=2");
        let all = || sorted(&topic);
        assert_eq!(words(all()), "a=1 a/1=1 a/3=1 a0=1 b=2 c=1");
        assert_eq!(words(all().prefix("a/").reverse()), "a/3=1 a/1=1");
        assert_eq!(words(all().after("a").before("b")), "a/1=1 a/3=1 a0=1");
        assert_eq!(words(all().at_or_after("a0").at_or_before("b")), "a0=1 b=2");
        assert_eq!(words(all().prefix("a").resume_after("a/1").limit(1)), "a/3=1");
        assert_eq!(words(all().resume_after("a0").reverse().limit(2)), "a/3=1 a/1=1");
        for empty in [
            all().limit(0),
            all().after("c"),
            all().after("b").before("a"),
            all().prefix("a").prefix("b"),
        ] {
            assert_eq!(words(empty), "");
        }
    }
}

#[test]
fn keys_of_any_bytes_and_any_length_come_in_the_order_of_their_bytes() {
    let long = |last: u8| [vec![7; (64 << 10) - 1], vec![last]].concat();
    let short = [
        &b""[..],
        b"\0",
        b"\0\0",
        b"a",
        b"a\0",
        b"a\xff",
        b"b",
        b"\xff",
        b"\xff\xff",
        b"\xff\xff\0",
    ];
    let all: BTreeSet<_> = short.map(<[u8]>::to_vec).into_iter().chain((0..9).map(long)).collect();
    for setting in BOTH {
        let mut rig = Rig::new();
        let mut topic = rig.topic(setting);
        all.iter().rev().for_each(|key| _ = topic.put(key, "").unwrap());
        // From the memtable, and then from a run.
        for _ in 0..2 {
            assert!(keys(sorted(&topic)).iter().eq(&all));
            for prefix in &all {
                let expected = all.iter().rev().filter(|key| key.starts_with(prefix));
                assert!(keys(sorted(&topic).prefix(prefix).reverse()).iter().eq(expected));
            }
            topic = rig.reopen();
        }
    }
}

#[test]
fn a_range_is_the_table_through_expiry_compaction_splits_and_merges_in_little_memory() {
    for (seed, setting) in (0..8).zip(BOTH.into_iter().cycle()) {
        let rig = Rig::with(|options| options.small_tuning());
        let topic =
            rig.topic(&format!("queues=2 segment.bytes=1KiB delete.retention.ms=2h {setting}"));
        let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..12 {
            churn(&rig, &topic, &mut random);
            let snapshot = topic.snapshot().unwrap();
            held.push((Vec::from_iter(scanned(snapshot.scan())), snapshot));
            for (expected, snapshot) in held.iter().rev().take(3) {
                assert_eq!(rows(snapshot.sorted()), *expected);
                assert!(rows(snapshot.sorted().reverse()).iter().eq(expected.iter().rev()));
            }
            held.drain(..held.len().saturating_sub(3));
        }
    }
}

#[test]
fn a_page_under_manual_routing_never_ends_between_the_rows_of_one_key() {
    for setting in BOTH {
        let topic = Rig::new().topic(&format!("routing=manual queues=3 {setting}"));
        for (queue, key) in [(0, "a"), (0, "b"), (1, "b"), (2, "b"), (1, "c")] {
            topic.queue(queue).unwrap().append(NewMessage::new(key, &queue.to_string())).unwrap();
        }
        topic.queue(2).unwrap().append(NewMessage::tombstone("b")).unwrap();
        assert_eq!(words(sorted(&topic).limit(2)), "a=0 b=1 b=0");
        assert_eq!(words(sorted(&topic).resume_after("b").limit(2)), "c=1");
    }
}

/// How often segments are read for the ten keys of a prefix: as a range, by a scan and by a watch.
fn reads_of_a_prefix(rig: &Rig, topic: &Topic) -> [usize; 3] {
    let prefix = "key-0123";
    let watch = || {
        let mut watch = topic.watch().prefix(prefix).open().unwrap();
        let events = std::iter::from_fn(move || watch.poll(Duration::ZERO).unwrap());
        events.filter(|event| matches!(event, TableEvent::Put(_))).count()
    };
    let scan = || topic.snapshot().unwrap().scan().prefix(prefix).count();
    let ways: [&dyn Fn() -> usize; 3] = [&|| sorted(topic).prefix(prefix).count(), &scan, &watch];
    ways.map(|count| segment_reads(rig, || assert_eq!(count(), 10)))
}

#[test]
fn the_index_makes_a_prefix_cost_what_it_returns_and_can_be_turned_on_and_off_on_a_live_topic() {
    let mut rig = counting_reads();
    let mut topic = rig.topic("queues=2 segment.bytes=8KiB");
    let written = Vec::from_iter(fill(&topic, 0..6000, 0));
    topic = rig.reopen();
    let index_bytes =
        |topic: &Topic| topic.stats().unwrap().iter().map(|it| it.index_bytes).sum::<u64>();
    let (unordered, bytes) = (reads_of_a_prefix(&rig, &topic), index_bytes(&topic));
    assert!(unordered.iter().all(|reads| *reads > 40), "{unordered:?}");

    topic.alter(|config| config.set("index.ordered", "true")).unwrap();
    assert_eq!(rows(sorted(&topic)), written);
    rig.pass(SECOND);
    for _ in 0..2 {
        write(&topic, "key-01234=new");
        // The first use of a segment checks its header.
        reads_of_a_prefix(&rig, &topic);
        assert!(reads_of_a_prefix(&rig, &topic).iter().all(|reads| *reads <= 12));
        topic = rig.reopen();
    }
    let reader =
        rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap().topic("t").unwrap();
    reads_of_a_prefix(&rig, &reader);
    assert!(reads_of_a_prefix(&rig, &reader).iter().all(|reads| *reads <= 12));

    topic.alter(|config| config.set("index.ordered", "false")).unwrap();
    rig.pass(SECOND);
    assert!(index_bytes(&topic) < bytes + bytes / 10);
}

#[test]
fn a_prefix_that_covers_much_of_a_table_is_scanned_and_not_read_row_by_row() {
    let rig = counting_reads();
    let topic = rig.topic("index.ordered=true");
    let written = fill(&topic, 0..6000, 0);
    let scan = || assert_eq!(scanned(topic.snapshot().unwrap().scan().prefix("key-")), written);
    assert!(segment_reads(&rig, scan) < 600);
}

#[test]
fn a_damaged_ordered_index_gives_the_same_rows_is_reported_and_is_rebuilt() {
    for settings in ["index.ordered=true", "history.versions=2"] {
        let rig = Rig::new();
        let topic = rig.topic(settings);
        fill(&topic, 0..1500, 0);
        let written = Vec::from_iter(fill(&topic, 0..1500, 1));
        rig.store.close().unwrap();
        let [run] = &files_ending(&rig.disk, ".keys")[..] else { panic!() };
        let len = rig.disk.read(run).unwrap().len();
        for at in [len / 2, len * 3 / 4, len - 1] {
            let disk = rig.disk.fork(1);
            tamper(&disk, run, |bytes| bytes[at] ^= 4);
            let options = rig.options.clone().disk(&disk);
            let unusable = || options.verify("store", None).unwrap().rebuildable.len();
            assert_eq!(unusable(), 1);
            let store = options.open("store").unwrap();
            let topic = store.topic("t").unwrap();
            assert_eq!(rows(sorted(&topic)), written);
            assert!(written.iter().all(|(key, _)| topic.history(key).unwrap().count() == 2));
            store.close().unwrap();
            assert_eq!(unusable(), 0);
        }
    }
}

#[test]
fn a_damaged_value_ends_a_range_with_an_error_and_is_never_skipped() {
    for setting in BOTH {
        let mut rig = Rig::new();
        let topic = rig.topic(setting);
        fill(&topic, 0..1500, 0);
        write(&topic, "key-00700=damaged");
        fill(&topic, 1500..1600, 0);
        rig.store.close().unwrap();
        let [segment] = &files_holding(&rig.disk, b"damaged")[..] else { panic!() };
        tamper(&rig.disk, segment, |bytes| {
            let at = bytes.windows(7).position(|window| window == b"damaged").unwrap();
            bytes[at] ^= 1;
        });
        let mut rows: Vec<_> = sorted(&rig.open()).collect();
        refused(rows.pop().unwrap(), ErrorKind::Damaged, ".seg");
        assert!(rows.len() <= 700 && rows.iter().all(Result::<Message, _>::is_ok));
    }
}

#[test]
fn a_deleted_key_leaves_the_ordered_index_by_the_erasure_deadline() {
    const KEY: &str = "zz-private-name";
    for (settings, hours) in [
        ("index.ordered=true delete.retention.ms=1h", 8),
        ("index.ordered=true delete.retention.ms=20h", 20),
        ("history.versions=5 history.ms=9d delete.retention.ms=1h", 8),
        ("history.versions=5 delete.retention.ms=20h", 20),
    ] {
        for splits in [false, true] {
            let mut rig = Rig::new();
            // One key of thousands, in a segment of its own, would never make its run stale.
            let topic =
                rig.topic(&format!("max.compaction.lag.ms=8h segment.bytes=4KiB {settings}"));
            topic.put(KEY, "value").unwrap();
            let written = fill(&topic, 0..3000, 0);
            let topic = rig.reopen();
            let is_in_a_run =
                |file: &std::path::PathBuf| file.extension().is_some_and(|it| it == "keys");
            assert!(files_holding(&rig.disk, KEY.as_bytes()).iter().any(is_in_a_run));
            if splits {
                topic.split(0).unwrap();
            }
            rig.pass(DAY);
            topic.delete(KEY).unwrap();
            (0..hours * 4).for_each(|_| _ = rig.pass(HOUR / 4));
            assert_eq!(
                files_holding(&rig.disk, KEY.as_bytes()),
                [""; 0].map(std::path::PathBuf::from),
                "{settings}"
            );
            assert_eq!(rows(sorted(&topic)), Vec::from_iter(written));
        }
    }
}

#[test]
fn an_erasure_deadline_does_not_have_each_small_compaction_rebuild_the_ordered_index() {
    let rig = Rig::new();
    let settings =
        "index.ordered=true max.compaction.lag.ms=8h segment.bytes=4KiB delete.retention.ms=1m";
    let topic = rig.topic(settings);
    fill(&topic, 0..3000, 0);
    topic.compact().unwrap();
    let runs = files_ending(&rig.disk, ".keys");
    for key in 0..5 {
        topic.delete(format!("key-{key:05}")).unwrap();
        assert_eq!(rig.pass(2 * MINUTE).tombstones_dropped, 1);
        assert_eq!(files_ending(&rig.disk, ".keys"), runs);
    }
}
