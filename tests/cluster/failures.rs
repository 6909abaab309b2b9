//! Nodes that stop, die, or lose their data.

use std::fs;

use super::load::Load;
use super::nodes::Node;
use super::*;

/// Rows that no socket's buffers hold, so a read of them lasts until its client has taken them.
fn put_large_rows(node: &Node) -> Table {
    let table = Table::from_iter((0..40).map(|n| (format!("large{n}"), "v".repeat(256 << 10))));
    table.iter().for_each(|(key, value)| _ = node.set(key, value));
    table
}

/// Stops a node in the middle of a read through `asked`, and returns what that gave.
fn read_across_stop(asked: &Node, target: &str, stopped: &Node) -> Table {
    let mut response = asked.another().stream("GET", target, &[], "");
    let mut rows = vec![response.row()];
    stopped.signal("TERM");
    stopped.await_log("stopping");
    while let Some(line) = response.line().unwrap() {
        rows.push(serde_json::from_str(&line).unwrap());
    }
    assert_eq!(stopped.await_exit(), Some(0));
    replay(&rows)
}

#[test]
fn a_rolling_restart_under_load_fails_no_request() {
    let cluster = Cluster::with_topic(json!({"queues": 6}));
    let large = put_large_rows(cluster.node(1));
    let written = Load::during(&cluster, |load| {
        for id in 1..=3 {
            load.avoid(id);
            let node = cluster.node(id);
            assert!(read_across_stop(node, "t/keys?prefix=large", node) == large);
            let other = cluster.other_than(id).id;
            let status = cluster.status(other);
            assert!(items(&status["queues"]).all(|it| it["leader"] != id));
            assert_eq!(status["short_of_replicas"], 6);
            // The two that are left may be evening out their leaders.
            eventually("all queues are led", || cluster.status(other)["leaderless"] == 0);
            load.advance();
            cluster.restart(id);
            load.include(id);
            eventually("it is up", || cluster.status(id)["short_of_replicas"] == 0);
        }
    });
    large.keys().for_each(|key| _ = cluster.node(1).delete(&format!("t/keys/{key}")).ok());
    cluster.nodes().for_each(|node| assert_eq!(node.table(), written));
}

#[test]
fn a_stopping_node_finishes_its_part_of_another_nodes_scan() {
    let cluster = Cluster::with_topic(json!({"queues": 3, "replicas": 1}));
    let large = put_large_rows(cluster.node(1));
    assert!((0..3).any(|queue| cluster.leader("t", queue) == 3));
    assert!(read_across_stop(cluster.node(1), "t/keys?unsorted=true", cluster.node(3)) == large);
}

#[test]
fn with_no_majority_requests_fail_clearly_and_nothing_is_lost() {
    let cluster = Cluster::with_topic(json!({"queues": 3}));
    let history = harness::history(200, 30);
    cluster.node(1).append(&history);
    cluster.settle();
    [2, 3].into_iter().for_each(|id| cluster.node(id).kill());
    let alone = cluster.node(1);
    eventually("it misses the majority", || cluster.status(1)["has_majority"] == false);

    let (write, change) =
        (alone.put("t/keys/new", "v"), alone.patch("t", json!({"unset": ["ttl"]})));
    for reply in
        [write, change, alone.put("u", ""), alone.get("/v1/topics"), alone.get("/v1/users")]
    {
        let problem = reply.problem(503, "unavailable", &["majority", "nothing was changed"]);
        assert!(problem["outcome_unknown"].is_null() && reply.header("retry-after").is_some());
    }
    cluster.run(1, "put t new v").fails(5, &["majority"]);
    cluster.run(1, "cluster status").prints(&["NO MAJORITY", "what it last knew"]);
    assert_has(&alone.get("/metrics").ok().text(), &["lastword_cluster_has_majority 0"]);

    // A node that starts without a majority waits, says so, and can be stopped.
    alone.stop();
    cluster.spawn(1);
    alone.await_log("waiting to start");
    assert_eq!(alone.another().get("/healthz").ok().text(), "ok\n");
    alone.another().get("t/keys/k").problem(503, "unavailable", &["starting", "majority"]);
    cluster.run(1, "get t k").fails(5, &["starting"]);
    alone.stop();

    // Its directory alone is not the cluster.
    for line in ["get t k", "table t", "put t k v", "topic create u", "serve --listen 127.0.0.1:0"]
    {
        cluster.run(1, line).fails(2, &["belongs to a node of a cluster"]);
    }
    cluster.start_all();
    cluster.nodes().for_each(|node| assert_eq!(node.another().table(), replay(&history)));
}

#[test]
fn a_node_that_is_wiped_or_will_not_open_is_copied_afresh() {
    let cluster = Cluster::with_topic(json!({"queues": 3}));
    let history = harness::history(500, 60);
    cluster.node(1).append(&history);
    let is_whole = || {
        let status = cluster.settle();
        items(&status["nodes"]).count() == 3
            && items(&status["nodes"]).all(|it| it["replicas"] == 3)
    };
    // The others have no copy of a store that never was a node's.
    cluster.node(1).wipe();
    cluster.run(1, "topic create own").ok();
    fs::write(cluster.node(1).dir.join("store"), "not what it was").unwrap();
    cluster.spawn(1);
    assert_ne!(cluster.node(1).await_exit(), Some(0));
    assert_has(&cluster.node(1).log(), &["damaged"]);
    assert_eq!(fs::read_dir(cluster.node(1).dir.join("topics")).unwrap().count(), 1);

    cluster.node(1).wipe();
    cluster.restart(1);
    eventually("node 1 is filled", is_whole);

    cluster.node(2).kill();
    fs::write(cluster.node(2).dir.join("store"), "not what it was").unwrap();
    fs::write(cluster.node(2).dir.join("cert.pem"), "the operator's").unwrap();
    cluster.restart(2);
    assert_has(&cluster.node(2).log(), &["set aside", "damaged.", "keep it until"]);
    assert!(cluster.node(2).dir.join("cert.pem").exists());
    eventually("node 2 is filled", is_whole);

    // As a crash leaves it just before the last file is set aside.
    cluster.node(2).wipe();
    fs::create_dir_all(cluster.node(2).dir.join("damaged.a/internal")).unwrap();
    fs::write(cluster.node(2).dir.join("store"), "not what it was").unwrap();
    cluster.restart(2);
    eventually("node 2 is filled again", is_whole);

    // Only the copies are left.
    cluster.node(3).kill();
    cluster.settle();
    cluster.running().for_each(|node| assert_eq!(node.another().table(), replay(&history)));
    cluster.node(1).another().set("k", "v");
}

#[test]
fn the_demo_kills_a_leader_shows_the_table_whole_and_leaves_nothing() {
    let shell = harness::Shell::new();
    let mut command = shell.command("demo --cluster --updates 10000");
    command.env("TMPDIR", shell.path(""));
    let printed = harness::Running::from(command).wait().ok();
    assert_has(&printed, &["Killed node", "caught up", "item-00000 = "]);
    assert_eq!(printed.matches("has the table whole: 100 keys").count(), 3, "{printed}");
    assert_eq!(fs::read_dir(shell.path("")).unwrap().count(), 0);
}
