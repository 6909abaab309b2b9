//! Watching the table.

use std::time::Duration;

use lastword::{ErrorKind, NewMessage, Result, TableEvent, Topic, Watch};

use super::{apply, churn, word};
use crate::support::rig::*;
use crate::support::{files_ending, tamper};

/// The events that are there to be had, as `key=value`, `-key` and `|` for the marker. Those
/// before the marker are sorted, since their order is not promised.
pub(super) fn try_drain(watch: &mut Watch) -> Result<String> {
    let events = std::iter::from_fn(|| watch.poll(Duration::ZERO).transpose());
    let mut words = events.map(|event| event.map(|it| word(&it))).collect::<Result<Vec<_>>>()?;
    let marker = words.iter().position(|word| word == "|").unwrap_or(0);
    words[..marker].sort();
    Ok(words.join(" "))
}

pub(super) fn drain(watch: &mut Watch) -> String {
    try_drain(watch).unwrap()
}

pub(super) fn tagged(topic: &Topic, key: &str, value: &str, tag: &str) {
    topic.append(NewMessage::new(key, value).tag(tag)).unwrap();
}

#[test]
fn a_watch_gives_the_current_values_then_a_marker_then_every_change() {
    let rig = Rig::new();
    let topic = rig.topic("");
    assert_eq!(drain(&mut topic.watch().open().unwrap()), "|");
    write(&topic, "a=0 a=1 b=1 c=1 c");
    let mut watch = topic.watch().open().unwrap();
    write(&topic, "a=2 a=3 b d=");
    assert_eq!(drain(&mut watch), "a=1 b=1 | a=2 a=3 -b d=");
    assert_eq!(drain(&mut watch), "");
    write(&topic, "b=2");
    assert_eq!(drain(&mut watch), "b=2");
}

#[test]
fn nothing_is_lost_or_repeated_at_the_join_while_a_writer_runs() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 durability=buffered segment.bytes=4KiB");
    topic.put("n", "0").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in 1..=600 {
                topic.put("n", n.to_string()).unwrap();
                if n % 100 == 0 {
                    topic.split(topic.queue_for("n").unwrap().number()).unwrap();
                }
            }
        });
        let watches: Vec<_> = (0..20).map(|_| topic.watch().open().unwrap()).collect();
        for mut watch in watches {
            let mut seen: Vec<u32> = Vec::new();
            while seen.last() != Some(&600) {
                if let Some(TableEvent::Put(message)) = watch.poll(HOUR).unwrap() {
                    seen.push(text(message.value()).parse().unwrap());
                }
            }
            assert_eq!(seen, Vec::from_iter(seen[0]..=600));
        }
    });
}

#[test]
fn a_watch_can_be_limited_to_a_key_or_a_prefix() {
    let rig = Rig::new();
    let topic = rig.topic("queues=4");
    write(&topic, "db=1 db/host=1 dc=1");
    let mut one = topic.watch().key("db").open().unwrap();
    let mut absent = topic.watch().key("d").open().unwrap();
    let mut some = topic.watch().prefix("db/").open().unwrap();
    fill(&topic, 0..3000, 0);
    write(&topic, "db/host=2 db/host db db db=2 d");
    assert_eq!(drain(&mut one), "db=1 | -db db=2");
    assert_eq!(drain(&mut absent), "|");
    assert_eq!(drain(&mut some), "db/host=1 | db/host=2 -db/host");
}

#[test]
fn a_watch_of_one_key_reads_only_the_queues_that_can_hold_it() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 delete.retention.ms=0");
    assert_ne!(topic.put("a", "1").unwrap().queue, topic.put("d", "1").unwrap().queue);
    let mut watch = topic.watch().key("a").open().unwrap();
    assert_eq!(drain(&mut watch), "a=1 |");
    write(&topic, "d a=2");
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
    topic.merge(0, 1).unwrap();
    write(&topic, "d=2 a=3");
    assert_eq!(drain(&mut watch), "a=2 a=3");
}

#[test]
fn a_tag_watch_reports_the_removal_of_just_the_keys_that_it_has_shown() {
    let rig = Rig::new();
    let topic = rig.topic("");
    ["retagged", "untagged", "deleted"].iter().for_each(|key| tagged(&topic, key, "1", "red"));
    tagged(&topic, "blue", "1", "blue");
    let mut watch = topic.watch().tag("red").open().unwrap();
    assert_eq!(drain(&mut watch), "deleted=1 retagged=1 untagged=1 |");

    tagged(&topic, "retagged", "2", "blue");
    write(&topic, "untagged=2 deleted");
    assert_eq!(drain(&mut watch), "-retagged -untagged -deleted");
    write(&topic, "retagged untagged=3 deleted blue never");
    topic.append(NewMessage::tombstone("never").tag("red")).unwrap();
    assert_eq!(drain(&mut watch), "");

    // The watch never sees that this key was red for a while.
    tagged(&topic, "blue", "2", "red");
    tagged(&topic, "blue", "3", "blue");
    topic.compact().unwrap();
    tagged(&topic, "retagged", "3", "red");
    assert_eq!(drain(&mut watch), "retagged=3");
}

#[test]
fn an_expiry_is_a_removal_unless_the_key_had_expired_before_the_watch() {
    let rig = Rig::new();
    let topic = rig.topic("");
    for (key, ttl) in [("early", HOUR), ("late", 2 * HOUR)] {
        topic.append(NewMessage::new(key, "1").tag("lease").ttl(ttl)).unwrap();
    }
    rig.clock.advance(HOUR);
    let mut watch = topic.watch().tag("lease").open().unwrap();
    rig.pass(HOUR);
    assert_eq!(drain(&mut watch), "late=1 | -late");
}

#[test]
fn under_manual_routing_a_key_is_watched_in_each_queue() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual queues=2");
    let append = |queue, message| _ = topic.queue(queue).unwrap().append(message).unwrap();
    append(0, NewMessage::new("k", "0").tag("red"));
    append(1, NewMessage::new("k", "1").tag("red"));
    let mut watch = topic.watch().key("k").tag("red").open().unwrap();
    assert_eq!(drain(&mut watch), "k=0 k=1 |");
    topic.add_queue(9).unwrap();
    append(9, NewMessage::tombstone("k"));
    assert_eq!(drain(&mut watch), "");
    for expected in [1, 0] {
        append(expected, NewMessage::tombstone("k"));
        let event = watch.poll(Duration::ZERO).unwrap();
        assert!(matches!(event, Some(TableEvent::Removed { queue, .. }) if queue == expected));
    }
}

#[test]
fn a_watch_that_has_missed_a_delete_is_told_to_rebuild() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let mut watch = topic.watch().open().unwrap();
    assert_eq!(drain(&mut watch), "a=1 b=1 |");
    write(&topic, "b");
    assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
    for _ in 0..2 {
        refused(try_drain(&mut watch), ErrorKind::PositionLost, "rebuild");
    }
}

#[test]
fn a_watch_that_is_caught_up_reports_the_keys_that_a_trim_or_retention_removes() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("cleanup.policy=compact,delete retention.ms=2h");
    ["a", "b", "c", "d"].iter().for_each(|key| tagged(&topic, key, "1", "red"));
    let options = [topic.watch(), topic.watch().tag("red"), topic.watch().key("b")];
    let mut watches = options.map(|options| options.open().unwrap());
    let mut drain_all = || watches.each_mut().map(drain);
    drain_all();
    // A key that has a newer value has not gone, although the watch has yet to see that.
    tagged(&topic, "c", "2", "red");
    queue.trim(3).unwrap();
    assert_eq!(drain_all(), ["c=2 -a -b", "c=2 -a -b", "-b"]);
    rig.clock.advance(HOUR);
    tagged(&topic, "d", "2", "red");
    rig.pass(HOUR);
    assert_eq!(drain_all(), ["d=2 -c", "d=2 -c", ""]);
    assert_eq!(drain_all(), ["", "", ""]);
}

#[test]
fn a_waiting_watch_is_woken_by_a_trim_even_in_a_queue_that_it_has_finished() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    write(&topic, "a=1");
    topic.split(0).unwrap();
    let mut watch = topic.watch().open().unwrap();
    assert_eq!(drain(&mut watch), "a=1 |");
    std::thread::scope(|scope| {
        let poll = scope.spawn(|| watch.poll(HOUR));
        rig.clock.wait_for_sleepers(1);
        queue.trim(1).unwrap();
        rig.clock.advance(HOUR);
        assert_eq!(poll.join().unwrap().unwrap().as_ref().map(word), Some("-a".into()));
    });
}

#[test]
fn a_watch_reports_the_keys_of_a_dropped_queue_or_fails_if_its_number_is_in_use_again() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual queues=3");
    for (queue, key) in (0..).zip(["a", "b", "c"]) {
        topic.queue(queue).unwrap().append(NewMessage::new(key, "1")).unwrap();
    }
    let mut watch = topic.watch().open().unwrap();
    assert_eq!(drain(&mut watch), "a=1 b=1 c=1 |");
    topic.drop_queue(1).unwrap();
    assert_eq!(drain(&mut watch), "-b");
    topic.drop_queue(2).and(topic.add_queue(2)).unwrap();
    refused(try_drain(&mut watch), ErrorKind::PositionLost, "rebuild");
}

#[test]
fn a_watch_of_more_keys_than_it_remembers_is_told_to_rebuild_after_a_trim_of_them() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("durability=buffered");
    write(&topic, "gone=1 gone");
    let mut watch = topic.watch().open().unwrap();
    (0..130).for_each(|key| _ = topic.put(format!("{key:.<65000}"), "1").unwrap());
    drain(&mut watch);
    queue.trim(2).unwrap();
    assert_eq!(drain(&mut watch), "");
    queue.trim(3).unwrap();
    for _ in 0..2 {
        refused(try_drain(&mut watch), ErrorKind::PositionLost, "a trim");
    }
}

#[test]
fn a_watch_halfway_through_its_first_scan_still_gets_the_delete() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    write(&topic, "b=1 a=1");
    let mut watch = topic.watch().open().unwrap();
    assert_eq!(word(&watch.poll(Duration::ZERO).unwrap().unwrap()), "b=1");
    write(&topic, "b");
    topic.compact().unwrap();
    assert_eq!(drain(&mut watch), "a=1 | -b");
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
}

#[test]
fn a_watch_whose_scan_meets_damage_never_says_that_it_has_caught_up() {
    let mut rig = Rig::new();
    fill(&rig.topic("segment.bytes=1KiB"), 0..100, 0);
    rig.store.close().unwrap();
    let segment = &files_ending(&rig.disk, ".seg")[3];
    tamper(&rig.disk, segment, |bytes| *bytes.last_mut().unwrap() ^= 1);
    let mut watch = rig.open().watch().open().unwrap();
    for _ in 0..2 {
        refused(try_drain(&mut watch), ErrorKind::Damaged, ".seg");
    }
}

#[test]
fn a_poll_waits_past_other_keys_for_a_change_a_timeout_a_wake_or_the_topics_end() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut watch = topic.watch().key("k").open().unwrap();
    let waker = watch.waker();
    drain(&mut watch);
    let mut poll_during = |event: &dyn Fn()| {
        std::thread::scope(|scope| {
            let poll = scope.spawn(|| watch.poll(2 * HOUR));
            rig.clock.wait_for_sleepers(1);
            rig.clock.advance(HOUR);
            write(&topic, "other=1");
            rig.clock.wait_for_sleepers(1);
            event();
            poll.join().unwrap().map(|event| event.as_ref().map(word))
        })
    };
    assert_eq!(poll_during(&|| write(&topic, "k=1")).unwrap(), Some("k=1".into()));
    assert_eq!(poll_during(&|| rig.clock.advance(HOUR)).unwrap(), None);
    assert_eq!(poll_during(&|| waker.wake_by_ref()).unwrap(), None);
    refused(poll_during(&|| rig.store.delete_topic("t").unwrap()), ErrorKind::NotFound, "deleted");
}

#[test]
fn a_tag_watch_builds_its_part_of_the_table_through_any_history() {
    for seed in 0..20 {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let topic = rig.topic("queues=2 segment.bytes=1KiB delete.retention.ms=2h");
        let open = || (topic.watch().prefix("1").tag("red").open().unwrap(), Table::new());
        let (mut watch, mut built) = open();
        for _ in 0..15 {
            churn(&rig, &topic, &mut random);
            loop {
                match watch.poll(Duration::ZERO) {
                    Ok(Some(event)) => apply(&mut built, &event),
                    Ok(None) => break,
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::PositionLost, "seed {seed}");
                        (watch, built) = open();
                    }
                }
            }
            let scan = topic.snapshot().unwrap().scan().prefix("1");
            let red = scan.filter(|message| message.as_ref().unwrap().tag() == Some("red"));
            assert_eq!(built, scanned(red), "seed {seed}");
        }
    }
}
