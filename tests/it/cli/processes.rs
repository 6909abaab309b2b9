//! Several processes on one store.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use lastword::{NewMessage, Store};
use serde_json::{Value, json};

use super::harness::{FILLED, Running, Shell, assert_has, history, lines, replay};
use super::modes::{Mode, apply, test_in_every_mode};

/// A `produce` that holds the store, and has stored one message.
fn producer(shell: &Shell) -> Running {
    let mut producer = shell.start("produce t --acks");
    producer.send("{\"key\":\"a\",\"value\":\"1\"}\n");
    producer.row();
    producer
}

#[test]
fn a_second_writer_is_told_who_holds_the_store_while_readers_work() {
    let shell = Shell::with_topic("");
    let holder = producer(&shell);
    for line in ["put t k v", "compact t", "topic create u", "config --set group.grace.ms=1"] {
        shell.run(line).fails(5, &[&format!("process {}", holder.child.id())]);
    }
    for line in
        ["get t a", "table t", "consume t", "stats", "topic list", "topic describe t", "config"]
    {
        shell.run(line).ok();
    }
}

/// Waits until the command holds the store.
fn serving(shell: &Shell, flags: &str) -> Running {
    let mut server = shell.start(&format!("{flags} serve --listen 127.0.0.1:0"));
    let mut log = BufReader::new(server.child.stderr.as_mut().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("listening on 127.0.0.1:")));
    server
}

#[test]
fn serve_makes_a_store_that_is_not_there_and_defaults_to_kafkas_port_on_loopback() {
    let shell = Shell::new();
    let _server = serving(&shell, "");
    assert_eq!(shell.run("topic list").ok(), "");
    shell.run("serve --help").prints(&["[default: 127.0.0.1:9092]"]);
}

#[test]
fn produce_and_serve_compact_unasked_unless_that_is_declined() {
    let producing = |shell: &Shell, flags: &str| {
        let mut producer = shell.start(&format!("{flags} produce t --acks"));
        producer.send(&lines(&history(1, 1)));
        producer.row();
        producer
    };
    for start in [producing, serving] {
        let shell = Shell::with_topic("");
        shell.pipe(lines(&history(200, 5)), "--no-compactor produce t").ok();
        let declined = start(&shell, "--no-compactor");
        assert_eq!(shell.queues()[0]["compaction"], "paused");
        drop(declined);
        let _running = start(&shell, "");
        // Each look starts a process, which takes milliseconds. One message may follow the pass.
        assert!((0..10_000).any(|_| shell.total("messages") <= 6), "{:?}", shell.queues());
    }
}

#[apply(test_in_every_mode)]
fn consume_stops_at_the_end_as_it_was_at_the_start(mode: Mode) {
    let shell = mode.with_topic("");
    // It is more than a pipe holds, so the reader is still at work when the last message comes.
    shell.pipe(lines(&history(20_000, 20_000)), "--no-compactor produce t").ok();
    let mut reader = shell.start("consume t");
    reader.row();
    shell.run("put t k late").ok();
    assert_eq!(reader.wait().offsets().last(), Some(&19_999));
}

#[apply(test_in_every_mode)]
fn a_follower_sees_later_writers_splits_and_the_topics_deletion(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k 0").ok();
    let mut follower = shell.start("consume t --follow");
    assert_eq!(follower.row()["value"], "0");
    for (value, step) in ["topic split t 0", "compact t", "topic merge t 1 2"].iter().enumerate() {
        shell.run(step).ok();
        shell.run(&format!("put t k {value}")).ok();
        assert_eq!(follower.row()["value"], value.to_string());
    }
    shell.run("topic delete t").ok();
    follower.wait().fails(2, &["deleted"]);
}

#[cfg(unix)]
#[apply(test_in_every_mode)]
fn an_interrupt_closes_the_store_cleanly_and_saves_the_checkpoint(mode: Mode) {
    let shell = mode.with_topic("--set durability=buffered");
    for signal in ["INT", "TERM"] {
        let mut follower = shell.start("consume t --follow --checkpoint place");
        let mut producer = producer(&shell);
        follower.row();
        let ended = producer.signal(signal);
        ended.ok();
        assert_has(&ended.stderr, &["stored 1 message"]);
        // Through a server, `produce` closes no store.
        if mode == Mode::Closed {
            assert_eq!(shell.total("synced"), shell.total("written"));
        }
        assert_eq!(follower.signal(signal).ok(), "");
        assert_eq!(shell.run("consume t --checkpoint place").ok(), "");
    }
}

#[apply(test_in_every_mode)]
fn a_table_that_is_read_slowly_stays_as_it_was_through_writes_and_compaction(mode: Mode) {
    let shell = mode.with_topic("");
    shell.fill();
    let mut table = shell.start("table t");
    table.row();
    let later = (0..FILLED).map(|n| json!({"key": format!("key-{n}"), "value": "later"}));
    shell.pipe(lines(&Vec::from_iter(later)), "--no-compactor produce t").ok();
    shell.run("compact t").prints(&["removed 1,500 messages"]);
    let rest = table.wait().ok();
    assert!(rest.lines().count() == FILLED - 1 && !rest.contains("later"));
}

/// A `produce` that has stored `count` messages, and still holds the store.
fn unsynced(shell: &Shell, count: usize) -> Running {
    let mut producer = shell.start("--no-compactor produce t --acks");
    for first in (0..count).step_by(500) {
        let line = |n| format!("{}\n", json!({"key": format!("k{n}"), "value": "v".repeat(80)}));
        producer.send(&(first..first + 500).map(line).collect::<String>());
        (0..500).for_each(|_| drop(producer.row()));
    }
    producer
}

#[cfg(target_os = "linux")]
#[test]
fn a_table_that_is_read_slowly_outlasts_the_compaction_of_many_unsynced_queues() {
    let shell = Shell::with_topic("--queues 160 --set durability=buffered");
    let options = Store::options().config(|config| config.compaction_threads(0));
    let store = options.open(shell.path("store")).unwrap();
    let topic = store.topic("t").unwrap();
    // It is too long to be read ahead, so its reader is still at work when the files go.
    let (keys, value) = ((0..1200).map(|n| n.to_string()).collect::<Vec<_>>(), "v".repeat(40_000));
    keys.iter().for_each(|key| _ = topic.put(key, &value).unwrap());
    let mut table = shell.start("table t");
    table.row();
    keys.iter().for_each(|key| _ = topic.put(key, "later").unwrap());
    topic.compact().unwrap();
    let rest = table.wait().ok();
    assert!(rest.lines().count() == keys.len() - 1 && !rest.contains("later"));
}

#[test]
fn a_table_that_is_read_slowly_outlasts_the_recovery_of_its_unsynced_messages() {
    let shell = Shell::with_topic("--queues 2 --set durability=buffered");
    let mut producer = unsynced(&shell, 6000);
    let mut table = shell.start("table t");
    table.row();
    producer.child.kill().and_then(|()| producer.child.wait()).unwrap();
    shell.run("compact t").ok();
    assert_eq!(table.wait().rows().len(), 6000 - 1);
}

const KEYS: u64 = 40;

/// Message `n` of an endless history gives key `n % KEYS` the value `n`.
fn update(n: u64) -> String {
    format!("{}\n", json!({"key": (n % KEYS).to_string(), "value": format!("{n:040}")}))
}

fn number(row: &Value) -> u64 {
    row["value"].as_str().unwrap().parse().unwrap()
}

/// Every key must be there, with a value no older than what was acknowledged before the read.
#[track_caller]
fn assert_fresh(rows: &[Value], acknowledged: u64) {
    assert!(rows.iter().all(|row| row["value"] != "uncommitted"));
    let mut table = replay(rows);
    table.remove("last");
    assert_eq!(table.len() as u64, KEYS);
    for (key, value) in table {
        let n: u64 = value.parse().unwrap();
        assert!(
            key == (n % KEYS).to_string() && n + KEYS >= acknowledged,
            "{key}={n} of {acknowledged}"
        );
    }
}

/// Produces until it is killed in mid-flow, then compacts from a new process.
fn write_and_be_killed(shell: &Shell, acknowledged: &AtomicU64, round: u64) {
    // Far above all that the last round can have stored without acknowledging it.
    let first = (round + 1) * 1_000_000;
    let mut producer = shell.start("produce t --acks --batch 10");
    let mut stdin = producer.child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || (first..).try_for_each(|n| stdin.write_all(update(n).as_bytes())));
        for stored in 1..=500 + 37 * round {
            producer.row();
            if stored >= KEYS {
                acknowledged.store(first + stored, Ordering::SeqCst);
            }
        }
        producer.child.kill().unwrap();
    });
    producer.child.wait().unwrap();
    shell.run("compact t").ok();
}

/// As a replica, appends what is never committed, and then takes it back as a follower.
fn append_and_truncate(shell: &Shell, rounds: u32) {
    let store = Store::open(shell.path("store")).unwrap();
    let topic = store.topic("t").unwrap();
    for epoch in (1..2 * rounds).step_by(2) {
        for queue in topic.queues().unwrap().iter().filter(|queue| !queue.is_sealed()) {
            let key = (0..KEYS).map(|key| key.to_string()).find(|key| queue.owns(key)).unwrap();
            queue.replica().lead(epoch).unwrap();
            let first = queue.append_batch(&[NewMessage::new(&key, "uncommitted"); 100]).unwrap();
            queue.replica().follow(epoch + 1).unwrap();
            queue.replica().truncate(epoch + 1, first.offset).unwrap();
        }
    }
    let last = topic.queue_for("last").unwrap();
    last.replica().lead(2 * rounds + 1).unwrap();
    let offset = last.append(NewMessage::new("last", "0")).unwrap().offset;
    last.replica().set_high_watermark(2 * rounds + 1, offset + 1).unwrap();
    store.close().unwrap();
}

#[test]
fn readers_stay_correct_through_kills_of_produce_splits_merges_and_truncation() {
    let shell = Shell::with_topic(
        "--queues 2 --set segment.bytes=2KiB --set min.cleanable.dirty.ratio=0.1",
    );
    shell.pipe((0..KEYS).map(update).collect::<String>(), "produce t").ok();
    let (acknowledged, done) = (AtomicU64::new(KEYS), AtomicBool::new(false));
    let mut follower = shell.start("consume t --follow");
    let followed = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                let before = acknowledged.load(Ordering::SeqCst);
                assert_fresh(&shell.run("table t").rows(), before);
                assert_fresh(&shell.run("consume t").rows(), before);
                assert!(number(&shell.run("get t 7 --json").rows()[0]) + KEYS >= before);
                assert!(shell.total("messages") >= KEYS);
            }
        });
        let followed = scope.spawn(|| {
            let rows = std::iter::repeat_with(|| follower.row());
            rows.take_while(|row| row["key"] != "last").collect::<Vec<_>>()
        });
        let written = scope.spawn(|| {
            let steps = ["compact t", "topic split t 0", "compact t", "topic merge t 3 1"];
            for (round, step) in (0..).zip(steps) {
                write_and_be_killed(&shell, &acknowledged, round);
                shell.run(step).ok();
            }
            append_and_truncate(&shell, 10);
        });
        let written = written.join();
        done.store(true, Ordering::SeqCst);
        if written.is_err() {
            // The follower would otherwise wait for ever.
            shell.run("topic delete t").ok();
        }
        written.and(followed.join()).unwrap()
    });

    let mut latest = HashMap::new();
    for row in &followed {
        assert!(latest.insert(row["key"].as_str(), number(row)) < Some(number(row)), "{row}");
    }
    assert_fresh(&followed, acknowledged.into_inner());
}
