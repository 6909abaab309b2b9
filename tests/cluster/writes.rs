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
    let ends = nodes::items(&status["queues"]).map(|it| it["end"].as_u64().unwrap());
    assert_eq!(ends.sum::<u64>(), 306);
    assert!(nodes::items(&status["nodes"]).all(|it| it["leaders"] == 1 && it["replicas"] == 3));

    let timed = |at: u64| json!({"key": "timed", "value": "v", "timestamp": at});
    let acks =
        cluster.node(3).post("t/messages?if_newer=true", lines(&[timed(20), timed(10)])).rows();
    assert!(acks[0]["offset"].is_u64() && acks[1]["stale"] == true, "{acks:?}");
}
