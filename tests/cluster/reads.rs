//! Reads through any node, also one that holds none of the queues that they need.

use std::collections::BTreeSet;
use std::fs;

use super::client::{Client, Stream};
use super::watcher::Watcher;
use super::*;

/// With five nodes and five queues, no node has all of `t`.
fn five_nodes(set: Value) -> Cluster {
    let cluster = Cluster::start(5);
    cluster.node(1).create("t", json!({"queues": 5, "set": set}));
    let status = cluster.settle();
    assert!(items(&status["nodes"]).all(|it| it["replicas"] == 3), "{status}");
    cluster
}

/// A put of each of `count` keys. Some hundreds of them fill several pages.
fn puts(count: usize, value: &str) -> Vec<Value> {
    let value = format!("{value:-<600}");
    (0..count).map(|key| json!({"key": format!("k{key:04}"), "value": value})).collect()
}

fn texts(rows: &[Value], field: &str) -> Vec<String> {
    rows.iter().map(|row| row[field].as_str().unwrap_or("-").to_owned()).collect()
}

/// The messages of a consumer's response, and its last checkpoint.
fn consume(node: &Client, query: &str) -> (Vec<Value>, String) {
    let mut rows = node.get(&format!("t/consume?checkpoints=true&{query}")).rows();
    let checkpoint = rows.last().unwrap()["checkpoint"].as_str().unwrap().to_owned();
    rows.retain(|row| row["checkpoint"].is_null());
    (rows, checkpoint)
}

/// A node that has no replica of a queue of `t`.
fn stranger_to(cluster: &Cluster, queue: usize) -> u32 {
    let status = cluster.settle();
    let holds = |id: &u32| items(&status["queues"][queue]["replicas"]).any(|it| it["node"] == *id);
    cluster.running().map(|node| node.id).find(|id| !holds(id)).unwrap()
}

#[test]
fn every_node_of_five_reads_all_of_a_topic_across_a_split_and_a_merge() {
    let cluster = five_nodes(json!({"history.versions": 5}));
    cluster.node(2).append(&puts(600, "old"));
    let mut follower = cluster.node(5).stream("GET", "t/consume?from=latest&follow=true", &[], "");
    cluster.node(3).post("t/queues/0/split", "").ok();
    cluster.node(3).post("t/queues/1/merge", json!({"with": 2})).ok();
    let newer = [&puts(300, "new")[..], &[json!({"key": "k0007", "value": null})]].concat();
    cluster.node(4).append(&newer);
    let table = replay(&[&puts(600, "old")[..], &newer].concat());
    let keys = Vec::from_iter(table.keys().cloned());
    let followed = Vec::from_iter((0..newer.len()).map(|_| follower.row()));
    assert_eq!(replay(&followed), replay(&newer));

    for node in cluster.nodes() {
        let next = cluster.node(node.id % 5 + 1);
        let range = |query: &str| texts(&node.get(&format!("t/keys?{query}")).rows(), "key");
        assert_eq!(node.table(), table);
        assert_eq!(range(""), keys);
        assert_eq!(range("after=k0100&limit=250"), keys[100..350]);
        assert_eq!(range("prefix=k000&before=k0009&reverse=true&limit=2"), ["k0008", "k0006"]);
        assert_eq!(replay(&node.get("t/keys?unsorted=true").rows()), table);
        for key in ["k0001", "k0002", "k0007", "k0400", "k0401", "none"] {
            assert_eq!(node.value(key).as_ref(), table.get(key));
        }
        let history = texts(&node.get("t/history/k0007").rows(), "value");
        assert_eq!(Vec::from_iter(history.iter().map(|it| &it[..1])), ["-", "n", "o"]);
        node.get("t/keys/k0001?at=1").problem(404, "not_found", &["no value"]);

        let (first, checkpoint) = consume(node, "max=333");
        let (rest, _) = consume(next, &format!("checkpoint={checkpoint}"));
        assert_eq!((first.len(), rest.len()), (333, 901 - 333));
        let all = [first, rest].concat();
        assert_eq!(replay(&all), table);
        let of_queue = Vec::from_iter(all.into_iter().filter(|it| it["queue"] == 3));
        assert_eq!(node.get("t/messages?queue=3&limit=1000").rows(), of_queue);
        let last = node.get("t/messages?queue=3&before=9999&limit=2").rows();
        assert_eq!(last, of_queue[of_queue.len() - 2..]);

        let stats = node.get("t/stats").json();
        assert!(stats["messages"] == 901 && items(&stats["queues"]).count() == 8, "{stats}");
        assert_eq!(node.get("/v1/topics").json()["topics"][0]["messages"], 901);
    }
    assert_eq!(replay(&cluster.run(1, "table t").rows()), table);

    cluster.node(1).create("m", json!({"queues": 5, "set": {"routing": "manual"}}));
    cluster.node(1).put("m/keys/one?queue=4", "v").ok();
    (0..5)
        .for_each(|queue| _ = cluster.node(1).put(&format!("m/keys/all?queue={queue}"), "v").ok());
    for node in cluster.nodes() {
        assert_eq!(node.get("m/lookup?key=one").json()["queue"], 4);
        assert_eq!(node.get("m/history/one").rows().len(), 1);
        assert_eq!(node.get("m/keys?limit=1").rows().len(), 5);
        node.get("m/keys/one?queue=3").problem(404, "not_found", &["no value"]);
        node.get("m/keys/one?queue=9").problem(404, "not_found", &["no queue 9"]);
        for target in ["m/keys/all", "m/history/all"] {
            node.get(target).invalid(&["the key is in queues 0 and 1 and 2 and 3 and 4"]);
        }
    }
}

#[test]
fn a_watch_outlasts_a_split_and_a_peer_and_resumes_on_another_node_when_its_own_is_killed() {
    let cluster = five_nodes(json!({}));
    cluster.node(1).append(&puts(200, "first"));
    let own = stranger_to(&cluster, 0);
    let mut watch = Watcher::open(cluster.node(own), "");
    assert_eq!(watch.catch_up().len(), 200);
    let change = |watch: &mut Watcher, value| {
        let batch = puts(30, value);
        let writer = cluster.running().next().unwrap();
        writer.append(&batch);
        let seen = BTreeSet::from_iter((0..30).map(|_| watch.next()));
        assert!(seen.len() == 30 && seen.iter().all(|it| it.contains(value)), "{seen:?}");
    };
    cluster.node(1).post("t/queues/0/split", "").ok();
    change(&mut watch, "split");
    cluster.node(1).set("brief?ttl=1", "v");
    assert_eq!([watch.next(), watch.next()], ["put brief v", "removed brief expired"]);

    let peer = cluster.leader("t", 5);
    cluster.node(peer).kill();
    cluster.settle();
    change(&mut watch, "without a peer");
    cluster.restart(peer);
    cluster.settle();

    cluster.node(own).kill();
    cluster.settle();
    let other = cluster.other_than(own);
    other.delete("t/keys/k0100").ok();
    watch.resume(other, "");
    assert_eq!(watch.catch_up(), ["removed k0100 deleted"]);
    change(&mut watch, "resumed");
    assert_eq!(watch.table, other.table());
}

#[test]
fn a_watch_names_the_keys_that_a_trim_or_a_dropped_queue_takes_and_follows_new_queues() {
    let cluster = Cluster::start(3);
    let node = cluster.node(1);
    node.create("t", json!({"queues": 3, "replicas": 1, "set": {"routing": "manual"}}));
    let mut watch = Watcher::open(node, "");
    assert!(watch.catch_up().is_empty());
    cluster.node(2).put("t/queues/7", "").is(201);
    for queue in [0, 1, 2, 7] {
        node.set(&format!("a?queue={queue}"), "v");
        assert_eq!(watch.next(), "put a v");
    }
    let mut watch = Watcher::open(cluster.node(2), "");
    assert_eq!(watch.catch_up().len(), 4);
    let before = watch.last_id.clone();
    for queue in [0, 1] {
        node.post(&format!("t/queues/{queue}/trim"), json!({"before": 1})).ok();
        assert_eq!(watch.next(), "removed a trimmed");
    }
    // In this order the nodes stay balanced, so that no replica moves.
    for queue in [7, 2] {
        node.delete(&format!("t/queues/{queue}")).is(204);
        assert_eq!(watch.next(), "removed a trimmed");
    }
    node.get(&format!("t/watch?last_event_id={before}")).problem(410, "position_lost", &[]);

    let holder = cluster.leader("t", 0);
    cluster.node(holder).kill();
    let stats = cluster.other_than(holder).get("t/stats?stale=true").json();
    assert_eq!(stats["queues"][0]["trouble_kind"], "unavailable", "{stats}");
}

#[test]
fn damage_is_never_shown_and_a_node_that_is_cut_off_answers_only_stale_reads() {
    let cluster = Cluster::with_topic(json!({}));
    let node = cluster.node(cluster.leader("t", 0) % 3 + 1);
    node.set("k", "a value to damage");
    cluster.settle();
    assert_eq!(node.value("k").unwrap(), "a value to damage");
    let mut flipped = 0;
    for path in harness::tree(&node.dir).iter().filter(|it| it.extension() == Some("seg".as_ref()))
    {
        let bytes = fs::read(path).unwrap();
        let Some(at) = bytes.windows(9).position(|it| it == b"to damage") else { continue };
        let file = fs::File::options().write(true).open(path).unwrap();
        std::os::unix::fs::FileExt::write_at(&file, b"X", at as u64).unwrap();
        flipped += 1;
    }
    assert_eq!(flipped, 1);
    assert_eq!(texts(&node.get("t/keys").rows(), "value"), ["a value to damage"]);
    assert_eq!(node.value("k").unwrap(), "a value to damage");
    node.await_log("copying a replica afresh");
    cluster.settle();

    let mut watch = Watcher::open(node, "");
    assert_eq!(watch.catch_up().len(), 1);
    cluster.nodes().filter(|it| it.id != node.id).for_each(|it| it.kill());
    assert_eq!(watch.next(), "error unavailable");
    let targets =
        ["keys/k?", "keys?", "history/k?", "messages?", "consume?", "watch?follow=false&"];
    for target in targets {
        node.get(&format!("t/{target}stale=false")).problem(503, "unavailable", &[]);
        assert_has(&node.get(&format!("t/{target}stale=true")).ok().text(), &["a value to damage"]);
    }
    cluster.run(node.id, "get t k --stale").prints(&["a value to damage"]);
    assert_eq!(cluster.run(node.id, "stats t --json --stale").rows()[0]["messages"], 1);
}

/// Commits each batch until one has messages, and returns those with the target that commits them.
fn next_batch(node: &Client, member: &mut Stream) -> (Vec<Value>, String) {
    let mut messages = Vec::new();
    loop {
        let row = member.row();
        let Some(consumer) = row["commit"]["consumer"].as_str() else {
            assert!(row["error"].is_null(), "{row}");
            messages.push(row);
            continue;
        };
        let target = format!("/v1/consumers/{consumer}/commit?batch={}", row["commit"]["batch"]);
        if !messages.is_empty() {
            return (messages, target);
        }
        node.post(&target, "").is(204);
    }
}

#[test]
fn a_group_goes_on_from_its_commits_on_any_node_and_is_told_of_a_missed_delete() {
    let cluster = Cluster::start(3);
    let set = json!({"delete.retention.ms": 0, "min.compaction.lag.ms": "1h"});
    cluster.node(1).create("t", json!({"queues": 2, "replicas": 1, "set": set}));
    let consume = |id, flags: &str| cluster.run(id, &format!("consume t --group billing {flags}"));
    cluster.node(1).append(&puts(40, "old"));
    let mut read = consume(1, "--max 15").rows();
    cluster.node(1).post("t/queues/0/split", "").ok();
    cluster.node(1).append(&puts(40, "new"));
    read.extend(consume(2, "").rows());
    assert_eq!((read.len(), replay(&read)), (80, replay(&puts(40, "new"))));
    assert!(consume(3, "").rows().is_empty());

    // What one member has not committed goes to the next.
    let join = |id| cluster.node(id).stream("POST", "t/consume", &[], "group=billing&follow=true");
    cluster.node(1).set("late", "v");
    let mut first = join(1);
    let (given, _) = next_batch(cluster.node(1), &mut first);
    let mut second = join(2);
    drop(first);
    let (again, commit) = next_batch(cluster.node(2), &mut second);
    assert_eq!((texts(&given, "key"), &again), (vec!["late".to_owned()], &given));
    cluster.node(2).post(&commit, "").is(204);
    cluster.node(2).delete(commit.split("/commit").next().unwrap()).is(204);

    cluster.node(1).patch("t", json!({"unset": ["min.compaction.lag.ms"]})).is(204);
    cluster.node(1).delete("t/keys/late").ok();
    eventually("the tombstone was dropped", || {
        cluster.node(1).compact();
        cluster.node(1).get("t/history/late").status == 404
    });
    consume(3, "").fails(4, &["is lost", "group reset"]);
}
