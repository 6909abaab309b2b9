//! Groups' offsets, holds and lost marks, from any node and through the loss of one.

use super::*;

/// The offset, the lag and the lost mark of the group's first queue, which all nodes give alike.
#[track_caller]
fn progress(cluster: &Cluster) -> Value {
    let of_node = |node: &nodes::Node| {
        let queue = &cluster.run(node.id, "group describe billing --json").rows()[0]["queues"][0];
        json!([queue["offset"], queue["lag"], queue["lost"]])
    };
    let all = Vec::from_iter(cluster.running().map(of_node));
    assert!(all.iter().all(|it| *it == all[0]), "{all:?}");
    all[0].clone()
}

/// Kills the queue's leader, and returns it with a node that still runs.
fn kill_leader(cluster: &Cluster) -> (u32, u32) {
    let leader = cluster.leader("t", 0);
    cluster.node(leader).kill();
    cluster.settle();
    (leader, cluster.other_than(leader).id)
}

fn offsets_holds_and_marks_survive_kills(nodes: u32) {
    let cluster = Cluster::start(nodes);
    let run = |node, line: &str| cluster.run(node, line);
    run(1, "topic create t --set delete.retention.ms=0").ok();
    run(2, "put t k v").ok();
    run(3, "group create billing").ok();
    run(1, "group create billing").fails(2, &["already"]);
    run(nodes, "group reset billing t --to latest").ok();
    ["delete t k", "compact t"].iter().for_each(|line| _ = run(2, line).ok());
    assert_eq!(progress(&cluster), json!([1, 1, false]));

    let (killed, node) = kill_leader(&cluster);
    run(node, "compact t").ok();
    run(node, "stats t").prints(&["tombstones wait for group \"billing\""]);
    assert_eq!(progress(&cluster), json!([1, 1, false]));
    cluster.restart(killed);
    cluster.settle();

    run(node, "topic alter t --set max.compaction.lag.ms=1").ok();
    eventually("the erasure overrode the group", || {
        run(node, "compact t").ok();
        progress(&cluster) == json!([1, 0, true])
    });
    let (_, node) = kill_leader(&cluster);
    assert_eq!(progress(&cluster), json!([1, 0, true]));
    let metrics = cluster.node(node).get("/metrics").ok().text();
    assert_has(&metrics, &["group_lost{group=\"billing\"} 1", "group_lag_messages{group="]);

    // The mark goes into a backup, and from there into another cluster.
    run(node, "backup copy").ok();
    let restored = Cluster::plan(1, "");
    std::fs::rename(cluster.shell.path("copy"), &restored.node(1).dir).unwrap();
    restored.start_all();
    assert_eq!(progress(&restored), json!([1, 0, true]));

    run(node, "group reset billing t --to earliest").ok();
    assert_eq!(progress(&cluster), json!([0, 0, false]));
    run(node, "group delete billing").ok();
    assert!(cluster.running().all(|it| run(it.id, "group list --json").rows().is_empty()));
}

#[test]
fn offsets_holds_and_marks_survive_kills_among_three_nodes() {
    offsets_holds_and_marks_survive_kills(3);
}

#[test]
fn offsets_holds_and_marks_survive_kills_where_some_nodes_have_no_replica() {
    offsets_holds_and_marks_survive_kills(5);
}
