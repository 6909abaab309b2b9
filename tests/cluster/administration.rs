//! Changing topics and settings from any node, with effect on every replica.

use super::nodes::Node;
use super::*;

/// Whether any file of a node has these bytes.
fn holds(node: &Node, text: &str) -> bool {
    let has_it = |bytes: Vec<u8>| bytes.windows(text.len()).any(|it| it == text.as_bytes());
    // The reserve of space is large, and has only zeros.
    let files = harness::tree(&node.dir).into_iter().filter(|it| !it.ends_with("reserve"));
    files.filter_map(|path| std::fs::read(path).ok()).any(has_it)
}

#[test]
fn topics_queues_and_settings_change_on_all_nodes_at_once() {
    let cluster = Cluster::start(3);
    let on_all = |line, parts: &[&str]| (1..=3).for_each(|id| cluster.run(id, line).prints(parts));
    cluster.run(1, "topic create t --replicas 4").fails(2, &["number of nodes, which is 3"]);
    cluster.run(1, "topic create t --replicas 2 --queues 3 --set routing=manual").ok();
    cluster.run(2, "topic create t").fails(2, &["exists"]);
    on_all("topic describe t", &["2 replicas"]);
    assert!(items(&cluster.settle()["nodes"]).all(|it| it["replicas"] == 2));

    std::thread::scope(|scope| {
        for (id, setting) in
            [(1, "history.versions=7"), (2, "history.ms=7777"), (3, "flush.ms=777")]
        {
            let cluster = &cluster;
            scope.spawn(move || cluster.run(id, &format!("topic alter t --set {setting}")).ok());
        }
    });
    on_all("topic describe t --json", &[r#""history.versions":"7""#, r#""7777""#, r#""777""#]);
    cluster.run(2, "topic alter t --set routing=key").fails(2, &["cannot be altered"]);
    cluster.run(3, "config --set num.partitions=5").prints(&["num.partitions"]);
    on_all("config --only-set --json", &[r#""num.partitions":"5""#]);

    // A queue that takes the number of one that was dropped has neither its messages nor its ETags.
    cluster.run(2, "topic add-queue t 7").ok();
    let old = cluster.node(3).put("t/keys/k?queue=7", "v").ok().etag();
    cluster.run(3, "topic drop-queue t 7").ok();
    cluster.node(1).put("t/keys/k?queue=7", "v").is(404);
    cluster.run(1, "topic add-queue t 7").ok();
    let new = cluster.node(2).send("PUT", "t/keys/k?queue=7", &[("If-None-Match", "*")], "v");
    assert!(new.ok().etag() != old && new.json()["offset"] == 0);
    cluster.node(1).send("PUT", "t/keys/k", &[("If-Match", &old)], "v").is(412);

    cluster.run(3, "put t other v --queue 7").ok();
    cluster.run(1, "topic trim t 7 --before 9").fails(2, &["end"]);
    cluster.run(1, "topic trim t 7 --before 1").prints(&["starts at offset 1", "1 live key"]);
    cluster
        .nodes()
        .for_each(|node| assert_eq!(Vec::from_iter(node.table().into_keys()), ["other"]));

    cluster.run(2, "topic delete t").ok();
    (1..=3).for_each(|id| cluster.run(id, "topic describe t").fails(2, &["no topic"]));
    cluster.run(3, "topic delete t").fails(2, &["no topic"]);
}

#[test]
fn splits_merges_compaction_expiry_and_erasure_reach_every_replica() {
    // The ratio leaves the first secret to the explicit compaction.
    let settings = json!({
        "compression.type": "none", "delete.retention.ms": 0, "min.cleanable.dirty.ratio": 1,
    });
    let cluster = Cluster::with_topic(json!({"queues": 2, "set": settings}));
    cluster.node(1).set("compacted", "first-secret");
    let mut expected = load::Load::during(&cluster, |load| {
        cluster.run(2, "topic split t 0").prints(&["into queues 2 and 3"]);
        load.advance();
        cluster.run(3, "topic merge t 3 1").prints(&["into queue 4"]);
    });
    cluster.run(1, "topic split t 0").fails(2, &["0"]);
    cluster.run(1, "topic trim t 4 --before 0").fails(2, &["ancestors"]);

    cluster.node(2).set("compacted", "v");
    cluster.settle();
    assert!(cluster.nodes().all(|node| holds(node, "first-secret")));
    assert!(cluster.node(3).compact()["messages_removed"].as_u64().unwrap() >= 3);

    cluster.node(1).set("erased", "second-secret");
    cluster.node(2).put("t/keys/expired?ttl=1s", "third-secret").ok();
    cluster.node(3).delete("t/keys/erased").ok();
    cluster.run(1, "topic alter t --set max.compaction.lag.ms=2s").ok();
    eventually("no file has a secret", || cluster.nodes().all(|node| !holds(node, "-secret")));
    expected.insert("compacted".into(), "v".into());
    cluster.nodes().for_each(|node| assert_eq!(node.table(), expected));
}
