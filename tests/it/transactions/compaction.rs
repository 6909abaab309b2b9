//! What compaction, retention and erasure do with transactions' messages and markers.

use lastword::CompactionState;

use super::*;
use crate::support::events::logged;
use crate::support::files_holding;

fn holds(rig: &Rig, words: &str) -> bool {
    !files_holding(&rig.disk, words.as_bytes()).is_empty()
}

/// Words that give each of some keys a value of 40 bytes.
fn round(prefix: &str, keys: std::ops::Range<u32>, value: &str) -> String {
    keys.map(|key| format!("{prefix}{key}={value:.<40} ")).collect()
}

#[test]
fn no_aborted_message_becomes_committed_when_the_key_map_fills_inside_a_segment() {
    let mut rig = Rig::new();
    rig.store.alter(|config| config.set("compaction.memory.bytes", "64KiB")).unwrap();
    let (topic, queue) = rig.queue("");
    let (mut client, mut sequence) = (Client::new(&rig, "importer"), 0);
    let mut send = |keys: std::ops::Range<u32>, value| {
        let words = round("k", keys, value);
        let messages: Vec<_> = words.split_whitespace().map(message).collect();
        client.producer.add_queues([&queue]).unwrap();
        client.producer.submit(&queue, &messages, sequence).unwrap().wait().unwrap();
        sequence += messages.len() as u32;
        client.producer.clone()
    };
    for keys in (0..6000).step_by(500).map(|first| first..first + 500) {
        send(keys.clone(), "old").commit().unwrap();
        send(keys.clone(), "committed").commit().unwrap();
        send(keys, "aborted").abort().unwrap();
    }
    send(0..6000, "undecided");
    assert_eq!(stats(&queue).segments.len(), 1);
    assert!(logged(|| _ = topic.compact().unwrap()).contains("dedup has filled its key map"));

    let expected = pairs(&round("k", 0..6000, "committed"));
    assert_eq!(table(&topic), expected);
    let topic = reopen_without_indexes(&mut rig);
    assert_eq!(table(&topic), expected);
    client.reconnect(&rig);
    client.producer.abort().unwrap();
    topic.compact().unwrap();
    assert_eq!(table(&reopen_without_indexes(&mut rig)), expected);
}

/// The middle segment has nearly all the garbage, so background compaction takes it alone.
#[test]
fn a_transaction_in_three_segments_keeps_its_outcome_when_only_the_middle_one_is_rewritten() {
    for commits in [true, false] {
        let mut rig = Rig::new();
        let (topic, queue) = rig.queue("segment.bytes=16KiB segment.ms=1m");
        let (mut client, mut expected) = (Client::new(&rig, "importer"), Table::new());
        for (segment, word) in ["first=1", "middle=2", "last=3"].into_iter().enumerate() {
            client.send(&topic, word);
            expected.extend(pairs(word).into_iter().filter(|_| commits));
            let (keys, times) = if segment == 1 { (0..10, 28) } else { (0..280, 1) };
            let words = round(&word[..1], keys, "plain");
            write(&topic, &words.repeat(times));
            expected.extend(pairs(&words));
            if segment < 2 {
                rig.clock.advance(2 * MINUTE);
            }
        }
        if commits { client.producer.commit() } else { client.producer.abort() }.unwrap();
        let files = |rig: &Rig| {
            ["first", "middle", "last"].map(|it| {
                let mut files = files_holding(&rig.disk, it.as_bytes());
                files.retain(|file| file.extension().is_some_and(|it| it == "seg"));
                files.iter().map(|file| rig.disk.read(file).unwrap()).collect::<Vec<_>>()
            })
        };
        topic.alter(|config| config.set("min.cleanable.dirty.ratio", "1")).unwrap();
        rig.pass(2 * MINUTE);
        let before = files(&rig);
        assert!(before[0] != before[1] && before[1] != before[2], "{:?}", stats(&queue));
        topic.alter(|config| config.set("min.cleanable.dirty.ratio", "0.2")).unwrap();
        rig.pass(MINUTE);
        let after = files(&rig);
        assert_eq!([0, 1, 2].map(|it| before[it] == after[it]), [true, false, true]);

        assert_eq!(table(&topic), expected);
        assert_eq!(table(&rig.cut_power()), expected);
        assert_eq!(table(&reopen_without_indexes(&mut rig)), expected);
    }
}

#[test]
fn a_key_that_equals_the_bytes_of_a_marker_is_a_key_like_any_other() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    let before = stats(&queue).bytes as usize;
    client.producer.abort().unwrap();
    let after = stats(&queue).bytes as usize;
    let topic = rig.reopen();
    let segment =
        files_ending(&rig.disk, ".seg").into_iter().find(|it| it.starts_with("/store/topics"));
    let own = rig.disk.read(segment.unwrap()).unwrap()[before..after].to_vec();
    assert!(!own.is_empty());

    // The others are the keys of Kafka's two markers.
    let keys = [&own[..], &[0, 0, 0, 0], &[0, 0, 0, 1]];
    keys.iter().for_each(|key| _ = topic.put(key, &own).unwrap());
    client.reconnect(&rig);
    client.send(&topic, "b=2").commit().unwrap();
    client.send(&topic, "c=3").abort().unwrap();
    for _ in 0..2 {
        let topic = reopen_without_indexes(&mut rig);
        let found = messages(&topic.queue(0).unwrap());
        assert!(found.iter().map(Message::key).eq(keys.into_iter().chain([&b"b"[..]]).map(Some)));
        assert!(keys.iter().all(|key| topic.get(key).unwrap().unwrap().value() == Some(&own)));
        topic.compact().unwrap();
    }
}

#[test]
fn compaction_and_reads_go_on_to_the_end_past_nothing_but_markers_or_nothing_at_all() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=1KiB");
    let mut client = Client::new(&rig, "importer");
    for _ in 0..40 {
        client.send(&topic, "k=aborted").abort().unwrap();
        client.producer.add_queues([&queue]).and_then(|()| client.producer.commit()).unwrap();
    }
    let is_read_through = |queue: &Queue| {
        let read = queue.read(0, ReadOptions::default().max_bytes(1)).unwrap();
        read.is_empty() && read.is_caught_up() && read.next_offset() == stats(queue).end
    };
    rig.pass(SECOND);
    assert!(is_read_through(&queue));
    for _ in 0..2 {
        topic.compact().unwrap();
        assert!(is_read_through(&queue) && read(&queue, Isolation::Uncommitted).is_empty());
    }
    let end = stats(&queue).end;
    let topic = reopen_without_indexes(&mut rig);
    let queue = topic.queue(0).unwrap();
    assert!(is_read_through(&queue) && stats(&queue).bytes < 1024, "{:?}", stats(&queue));
    write(&topic, "k=1 k=2");
    topic.compact().unwrap();
    assert_eq!(offsets(&queue), [end + 1]);
}

#[test]
fn the_background_keeps_a_store_small_whatever_its_transactions_leave_behind() {
    for policy in ["compact", "delete"] {
        let rig = Rig::with(|options| options.small_tuning());
        let (topic, queue) = rig.queue(&format!("segment.bytes=2KiB cleanup.policy={policy}"));
        let mut client = Client::new(&rig, "importer");
        let mut bytes_after_rounds = || {
            for n in 0..300 {
                client.send(&topic, "k=aborted").abort().unwrap();
                if policy == "compact" {
                    collect(&rig, &topic, "a=1 b=2").commit().unwrap();
                }
                if n % 20 == 19 {
                    rig.pass(MINUTE);
                }
            }
            stats(&queue).bytes
        };
        let sizes = [bytes_after_rounds(), bytes_after_rounds()];
        assert!(sizes.iter().all(|bytes| *bytes < 8192), "{policy}: {sizes:?}");
    }
}

#[test]
fn an_aborted_value_is_erased_by_the_deadline_and_an_open_transaction_is_named_as_the_cause() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("max.compaction.lag.ms=2m min.cleanable.dirty.ratio=1");
    let mut client = Client::new(&rig, "importer");
    fill(&topic, 0..100, 0);
    client.send(&topic, "lone=secret").abort().unwrap();
    assert!(holds(&rig, "secret"));
    rig.pass(MINUTE);
    rig.pass(MINUTE);
    assert!(!holds(&rig, "secret") && stats(&queue).overdue.is_none());

    client.send(&topic, "held=secret");
    rig.pass(5 * MINUTE);
    let cause = stats(&queue).overdue.map(|overdue| overdue.cause);
    assert_eq!(cause, Some(CompactionState::HeldByTransaction));
    client.producer.abort().unwrap();
    rig.pass(SECOND);
    rig.pass(MINUTE);
    assert!(!holds(&rig, "secret") && stats(&queue).overdue.is_none());
}

#[test]
fn retention_stops_at_an_open_transaction_and_an_abort_outlasts_a_trim_of_its_start() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("cleanup.policy=delete retention.ms=1m segment.ms=1m");
    let mut client = Client::new(&rig, "importer");
    write(&topic, "old=1");
    rig.pass(2 * MINUTE);
    client.send(&topic, "a=1 b=1");
    rig.pass(4 * MINUTE);
    assert_eq!(read(&queue, Isolation::Uncommitted), "a=1 b=1");
    client.send(&topic, "c=1").abort().unwrap();
    write(&topic, "d=1");
    queue.trim(2).unwrap();
    assert_eq!(committed(&queue), "d=1");
    assert_eq!(committed(&reopen_without_indexes(&mut rig).queue(0).unwrap()), "d=1");
}

#[test]
fn retention_does_not_fail_a_reader_that_has_stopped_just_before_a_marker() {
    let mut rig = Rig::new();
    let topic = rig.topic("cleanup.policy=delete retention.ms=3600000");
    collect(&rig, &topic, "a=outdated").commit().unwrap();
    let (mut caught_up, behind) = (topic.consumer().open().unwrap(), topic.consumer().open());
    assert_eq!(caught_up.poll(10, std::time::Duration::ZERO).unwrap().len(), 1);
    let checkpoints = [caught_up.checkpoint(), behind.unwrap().checkpoint()];
    [SECOND, 2 * HOUR, MINUTE].into_iter().for_each(|time| _ = rig.pass(time));
    assert!(!holds(&rig, "outdated"));

    let topic = rig.reopen();
    write(&topic, "b=2");
    let [caught_up, behind] = checkpoints.map(|checkpoint| {
        topic.consumer().checkpoint(checkpoint).open()?.poll(10, std::time::Duration::ZERO)
    });
    assert_eq!(caught_up.unwrap().len(), 1);
    refused(behind, lastword::ErrorKind::PositionLost, "retention");
}
