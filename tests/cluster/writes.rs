//! Writes through any node.

use super::*;

#[test]
fn any_node_takes_a_write_and_all_agree_on_its_conditions() {
    let cluster = Cluster::with_topic(json!({"queues": 3}));
    let mut etag = cluster.node(1).set("k", "first");
    for node in cluster.nodes() {
        let put = |name, etag: &str| node.send("PUT", "t/keys/k", &[(name, etag)], "next");
        assert_eq!(put("If-None-Match", "*").problem(412, "condition_failed", &[])["etag"], etag);
        let next = put("If-Match", &etag).ok().etag();
        assert_eq!(put("If-Match", &etag).is(412).etag(), next);
        etag = next;
    }
    cluster.node(2).send("DELETE", "t/keys/k", &[("If-Match", &etag)], "").ok();
    cluster.node(3).send("PUT", "t/keys/k", &[("If-None-Match", "*")], "again").ok();

    let batch = harness::history(300, 40);
    cluster.node(2).append(&batch);
    let status = cluster.settle();
    let ends = items(&status["queues"]).map(|it| it["end"].as_u64().unwrap());
    assert_eq!(ends.sum::<u64>(), 306);
    assert!(items(&status["nodes"]).all(|it| it["leaders"] == 1 && it["replicas"] == 3));

    let timed = |at: u64| json!({"key": "timed", "value": "v", "timestamp": at});
    let acks =
        cluster.node(3).post("t/messages?if_newer=true", lines(&[timed(20), timed(10)])).rows();
    assert!(acks[0]["offset"].is_u64() && acks[1]["stale"] == true, "{acks:?}");
}

#[test]
fn under_manual_routing_a_key_stays_in_its_queue_whichever_node_holds_that() {
    let topic = json!({"queues": 3, "replicas": 1, "set": {"routing": "manual"}});
    let cluster = Cluster::with_topic(topic);
    for queue in 0..3 {
        let target = format!("t/keys/k{queue}");
        let mut etag = cluster.node(1).put(&format!("{target}?queue={queue}"), "v").ok().etag();
        for node in cluster.nodes() {
            assert_eq!(node.get(&target).ok().etag(), etag);
            let listed = format!("\"0-0-0\", {etag}");
            let written = node.send("PUT", &target, &[("If-Match", &listed)], "next");
            assert_eq!(written.json()["queue"], queue);
            assert_eq!(
                node.send("PUT", &target, &[("If-Match", &listed)], "v").is(412).etag(),
                written.etag()
            );
            etag = written.etag();
        }
        cluster.node(2).send("DELETE", &target, &[("If-Match", "*")], "").ok();
        cluster.node(3).send("PUT", &target, &[("If-Match", "*")], "v").is(412);
        assert_eq!(cluster.node(3).put(&target, "back").json()["queue"], queue);
    }
    let page = cluster.node(1).get("/metrics").ok().text();
    let lag = r#"lastword_replica_lag_offsets{topic="t","#;
    assert_has(
        &page,
        &[lag, "lastword_cluster_queues_leaderless 0", r#"node_leaders{node="3"} 1"#],
    );
}
