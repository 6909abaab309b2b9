//! Backups of a cluster and of one stopped node, and restoring them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use lastword::Store;

use super::*;

/// A topic's table, in the store or through the node in the directory `dir`.
#[track_caller]
pub fn table(cluster: &Cluster, dir: &str, topic: &str) -> Table {
    replay(&cluster.shell.run(&format!("--dir {dir} table {topic}")).rows())
}

/// A group's offsets by topic and queue, in a plain store.
pub fn offsets(dir: &std::path::Path, group: &str) -> Vec<(String, u32, u64)> {
    let offsets = Store::open(dir).unwrap().group(group).unwrap().offsets().unwrap();
    offsets.into_iter().map(|it| (it.topic, it.queue, it.offset)).collect()
}

/// Gives `t` a split and a merge, with writes and deletes in every generation.
fn reshape(cluster: &Cluster) -> Table {
    let history = harness::history(300, 60);
    for (part, change) in history.chunks(100).zip(["split t 0", "merge t 5 6", "list"]) {
        cluster.node(1).append(part);
        cluster.run(2, &format!("topic {change}")).ok();
    }
    replay(&history)
}

#[test]
fn a_backup_of_five_nodes_has_every_queue_and_each_transaction_whole() {
    let cluster = Cluster::start(5);
    let node = cluster.node(1);
    node.create("t", json!({"queues": 5}));
    node.create("accounts", json!({"queues": 4}));
    node.create("events", json!({"set": {"cleanup.policy": "delete", "routing": "manual"}}));
    let expected = reshape(&cluster);
    node.post("events/messages?queue=0", lines(&harness::history(10, 10))).ok();
    cluster.run(3, "topic trim events 0 --before 4").ok();
    cluster.run(3, "config --set group.auto.create.max=7").ok();
    node.compact();

    let (acknowledged, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let copies = std::thread::scope(|scope| {
        let _stop = scopeguard::guard((), |()| is_done.store(true, Ordering::SeqCst));
        scope.spawn(|| {
            for round in (1..).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                let write = |key: u32| {
                    json!({"topic": "accounts", "key": key.to_string(), "value": round.to_string()})
                };
                let writes = Vec::from_iter((0..16).map(write));
                if node.post("/v1/transactions", json!({"writes": writes})).status == 200 {
                    acknowledged.store(round, Ordering::SeqCst);
                }
            }
        });
        eventually("a transaction was committed", || acknowledged.load(Ordering::SeqCst) > 0);
        let afar = format!("--server http://{}", cluster.node(5).address);
        [("near", "--dir n4"), ("afar", &afar), ("own", "--dir n1")].map(|(copy, source)| {
            let before = acknowledged.load(Ordering::SeqCst);
            cluster.shell.run(&format!("{source} backup {copy}")).prints(&["3 topics"]);
            (copy, before)
        })
    });
    for (copy, before) in copies {
        assert_eq!(table(&cluster, copy, "t"), expected);
        let accounts = table(&cluster, copy, "accounts");
        assert_eq!(accounts.len(), 16);
        assert!(accounts.values().all(|it| *it == accounts["0"]), "{accounts:?}");
        assert!(accounts["0"].parse::<u64>().unwrap() >= before);
    }
    let run = |line: &str| cluster.shell.run(&format!("--dir afar {line}"));
    assert_eq!(run("consume events").offsets(), [4, 5, 6, 7, 8, 9]);
    run("config --only-set").prints(&["group.auto.create.max"]);
    run("put accounts 0 alone").ok();
    let is_left = |path: &std::path::PathBuf| path.to_string_lossy().contains("backup-");
    eventually("the staged files went", || {
        !harness::tree(&cluster.node(5).dir).iter().any(is_left)
    });

    // No node has every queue, so the last resort says what it lacks.
    let status = cluster.settle();
    cluster.nodes().for_each(nodes::Node::kill);
    let ended = cluster.run(2, "backup last");
    ended.fails(5, &["one stopped node", "does not have all", "is kept"]);
    for queue in nodes::items(&status["queues"]) {
        let is_held = nodes::items(&queue["replicas"]).any(|it| it["node"] == 2);
        let line = format!("lacks: topic {} queue {},", queue["topic"], queue["queue"]);
        assert_eq!(ended.stderr.contains(&line), !is_held, "{line} in {}", ended.stderr);
    }
    assert!(table(&cluster, "last", "t").iter().all(|(key, value)| expected[key] == *value));
}

#[test]
fn a_stopped_node_is_only_backed_up_and_its_backup_founds_another_cluster() {
    let cluster = Cluster::with_topic(json!({"queues": 5}));
    let mut expected = reshape(&cluster);
    cluster.run(1, "group create billing").ok();
    cluster.run(1, "consume t --group billing --max 100").ok();
    cluster.pipe(2, "s3cret-of-root", "user add root --admin").ok();
    cluster.run(3, "backup live").ok();
    cluster.settle();
    cluster.nodes().for_each(nodes::Node::kill);

    for line in ["serve --listen 127.0.0.1:0", "put t k v", "table t", "get t k", "repair"] {
        cluster.run(2, line).fails(2, &["belongs to a node of a cluster"]);
    }
    cluster.run(2, "verify").prints(&["sound"]);
    cluster.run(2, "backup stopped").prints(&["1 topic"]);
    let committed = offsets(&cluster.shell.path("live"), "billing");
    assert!(committed.iter().any(|(_, _, offset)| *offset > 0));
    for copy in ["live", "stopped"] {
        assert_eq!(table(&cluster, copy, "t"), expected);
        assert_eq!(offsets(&cluster.shell.path(copy), "billing"), committed);
        cluster.shell.run(&format!("--dir {copy} user list")).prints(&["root"]);
        let files = harness::tree(&cluster.shell.path(copy));
        assert!(files.iter().all(|file| !file.to_string_lossy().contains("host.cluster")));
    }

    let restored = Cluster::plan(3, "");
    std::fs::rename(cluster.shell.path("stopped"), &restored.node(2).dir).unwrap();
    restored.start_all();
    restored.node(2).kill();
    restored.settle();
    restored.run(3, "put t after restore").ok();
    expected.insert("after".into(), "restore".into());
    assert_eq!(table(&restored, "n1", "t"), expected);
    restored.run(3, "user list").prints(&["root"]);
    restored.run(1, "backup again").ok();
    assert_eq!(table(&restored, "again", "t"), expected);
    assert_eq!(offsets(&restored.shell.path("again"), "billing"), committed);
}
