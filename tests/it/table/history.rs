//! What compaction keeps of each key's history.

use std::time::Duration;

use lastword::{CompactionReport, CompactionState, ErrorKind, NewMessage, Topic};

use super::{counting_reads, segment_reads, words};
use crate::support::files_holding;
use crate::support::rig::*;

fn history(topic: &Topic, key: &str) -> String {
    words(topic.history(key).unwrap())
}

#[test]
fn compaction_keeps_the_last_versions_of_each_key_across_splits_and_merges() {
    let mut rig = Rig::new();
    let topic = rig.topic("history.versions=3 delete.retention.ms=0");
    write(&topic, "a=1 a=2 b=1 c=1 a=3");
    let [low, high] = topic.split(0).unwrap();
    write(&topic, "a=4 b c=2");
    topic.merge(low, high).unwrap();
    write(&topic, "a=5 b=2 c");
    topic.compact().unwrap();
    let topic = rig.cut_power();
    assert_eq!(history(&topic, "a"), "a=5 a=4 a=3");
    // A tombstone in the middle is a version like any other, however old.
    assert_eq!(history(&topic, "b"), "b=2 b b=1");
    assert_eq!(history(&topic, "c"), "");
    assert_eq!(table(&topic), pairs("a=5 b=2"));
}

#[test]
fn the_versions_are_right_in_any_memory_budget() {
    let rig = Rig::with(|options| options.small_tuning());
    let topic = rig.topic("history.versions=2 segment.bytes=16KiB");
    let rounds: Vec<_> = (0..4).map(|round| fill(&topic, 0..700 - 100 * round, round)).collect();
    topic.compact().unwrap();
    for key in rounds[0].keys() {
        let last =
            rounds.iter().rev().filter_map(|round| Some(format!("{key}={}", round.get(key)?)));
        assert_eq!(history(&topic, key), last.take(2).collect::<Vec<_>>().join(" "));
    }
}

#[test]
fn a_message_stays_for_history_ms_after_it_was_replaced_and_then_goes_unasked() {
    let rig = Rig::new();
    let topic = rig.topic("history.ms=2h min.cleanable.dirty.ratio=0");
    write(&topic, "a=1");
    rig.pass(DAY);
    write(&topic, "a=2");
    rig.pass(HOUR);
    write(&topic, "a=3");
    rig.pass(HOUR - 2 * SECOND);
    topic.compact().unwrap();
    assert_eq!(history(&topic, "a"), "a=3 a=2 a=1");
    rig.pass(10 * SECOND);
    assert_eq!(history(&topic, "a"), "a=3 a=2");
    rig.pass(HOUR);
    assert_eq!(history(&topic, "a"), "a=3");
}

#[test]
fn a_keys_history_goes_with_its_tombstone_which_waits_for_history_ms() {
    for (settings, due) in [("history.versions=9", HOUR), ("history.ms=3h", 3 * HOUR)] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("delete.retention.ms=1h {settings}"));
        write(&topic, "a=1 a a=2 a");
        rig.pass(due - 2 * SECOND);
        topic.compact().unwrap();
        assert_eq!(history(&topic, "a"), "a a=2 a a=1");
        rig.clock.advance(2 * SECOND);
        topic.compact().unwrap();
        assert_eq!(history(&topic, "a"), "");
    }
}

#[test]
fn a_new_reader_has_delete_retention_to_catch_up_although_it_sees_deleted_keys_histories() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=2 delete.retention.ms=1h");
    let step = |round: u32| {
        write(&topic, &format!("stays-{round}=1 goes-{round}=1 goes-{}", round.saturating_sub(1)));
        rig.pass(5 * MINUTE);
    };
    (0..40).for_each(step);
    let mut reader = topic.consumer().open().unwrap();
    for round in 40..50 {
        assert_eq!(reader.poll(1, Duration::ZERO).unwrap().len(), 1);
        step(round);
    }
    assert_eq!(
        [20, 30, 45].map(|it| history(&topic, &format!("goes-{it}"))),
        ["", "goes-30", "goes-45 goes-45=1"]
    );
    (50..60).for_each(step);
    refused(reader.poll(1, Duration::ZERO), ErrorKind::PositionLost, "tombstone");
}

#[test]
fn kept_history_counts_as_live_and_gives_the_compactor_nothing_to_do() {
    let mut rig = Rig::new();
    let topic = rig.topic("history.versions=3 delete.retention.ms=0 segment.bytes=8KiB");
    write(&topic, "back=1 back back=2");
    (0..3).for_each(|round| _ = fill(&topic, 0..500, round));
    let kept = stats(&topic.queue(0).unwrap());
    assert_eq!((kept.garbage_bytes, kept.messages), (0, 1503));
    (0..3).for_each(|_| assert_eq!(rig.pass(MINUTE).messages_removed, 0));

    let topic = rig.reopen();
    let queue = topic.queue(0).unwrap();
    assert_eq!(stats(&queue).compaction, CompactionState::Clean);
    assert_eq!(rig.pass(MINUTE), CompactionReport::default());
    fill(&topic, 0..500, 3);
    let now = stats(&queue);
    assert!((0.22..0.28).contains(&(now.garbage_bytes as f64 / now.bytes as f64)), "{now:?}");
    topic.alter(|config| config.set("history.versions", "1")).unwrap();
    (0..2).for_each(|_| _ = rig.pass(MINUTE));
    assert_eq!(stats(&queue).messages, 501);
}

#[test]
fn the_erasure_deadline_overrides_both_settings_from_half_of_it() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=9 history.ms=30d max.compaction.lag.ms=8h");
    write(&topic, "a=first-secret a=2");
    rig.pass(4 * HOUR - SECOND);
    topic.compact().unwrap();
    assert_eq!(history(&topic, "a"), "a=2 a=first-secret");
    write(&topic, "a=3");
    (0..4).for_each(|_| _ = rig.pass(HOUR * 3 / 4));
    assert_eq!(history(&topic, "a"), "a=3 a=2");
    assert!(files_holding(&rig.disk, b"first-secret").is_empty());
    assert_eq!(stats(&topic.queue(0).unwrap()).overdue, None);
}

#[test]
fn an_expired_value_is_erased_in_time_however_late_its_tombstone_comes() {
    let rig = Rig::new();
    let topic = rig.topic("history.versions=9 max.compaction.lag.ms=8h");
    topic.append(NewMessage::new("a", "short-lived").ttl(HOUR)).unwrap();
    rig.pass(8 * HOUR);
    rig.pass(SECOND);
    assert_eq!(history(&topic, "a"), "a");
    assert!(files_holding(&rig.disk, b"short-lived").is_empty());
}

#[test]
fn a_full_disk_refuses_a_write_sooner_than_it_gives_up_history() {
    let rig = Rig::new();
    let topic = rig.topic("history.ms=1d segment.bytes=16KiB");
    rig.disk.set_capacity(Some(rig.disk.used_bytes() + (300 << 10)));
    let stored = (0..).take_while(|_| topic.put("a", [7; 1000]).is_ok()).count();
    refused(topic.put("a", [7; 1000]), ErrorKind::DiskFull, "");
    assert_eq!(topic.history("a").unwrap().count(), stored);
    rig.clock.advance(DAY);
    topic.put("a", [7; 1000]).unwrap();
}

#[test]
fn each_revision_costs_about_one_read() {
    let mut rig = counting_reads();
    let topic = rig.topic("history.versions=4 segment.bytes=8KiB");
    (0..5).for_each(|round| _ = fill(&topic, 0..1000, round));
    topic.compact().unwrap();
    fill(&topic, 0..1000, 5);
    let topic = rig.reopen();
    let read = || assert_eq!(topic.history("key-00500").unwrap().count(), 5);
    read();
    assert!(segment_reads(&rig, read) <= 5);
}

#[test]
fn a_history_is_unchanged_by_what_follows_and_needs_no_setting() {
    let topic = Rig::new().topic("");
    write(&topic, "a=1 b=1 a a=2");
    let (snapshot, held) = (topic.snapshot().unwrap(), topic.history("a").unwrap());
    write(&topic, "a=3");
    topic.compact().unwrap();
    assert_eq!([words(held), words(snapshot.history("a").unwrap())], ["a=2 a a=1"; 2]);
    assert_eq!(history(&topic, "a"), "a=3");
}

#[test]
fn under_manual_routing_each_queue_has_its_own_history() {
    let topic = Rig::new().topic("routing=manual queues=3 history.versions=2");
    let queues = topic.queues().unwrap();
    queues[1].append_batch(&[NewMessage::new("a", "1"), NewMessage::new("a", "2")]).unwrap();
    assert_eq!(history(&topic, "a"), "a=2 a=1");
    queues[2].append(NewMessage::tombstone("a")).unwrap();
    refused(topic.history("a"), ErrorKind::InvalidInput, "queues 1 and 2");
    assert_eq!(
        queues.iter().map(|it| words(it.history("a").unwrap())).collect::<Vec<_>>(),
        ["", "a=2 a=1", "a"]
    );
}
