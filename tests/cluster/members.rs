//! Adding and removing nodes.

use super::load::Load;
use super::*;

fn figures(status: &Value, name: &str) -> Vec<u64> {
    items(&status["nodes"]).map(|it| it[name].as_u64().unwrap()).collect()
}

#[test]
fn nodes_are_added_and_removed_under_writes_and_five_hold_more_than_three() {
    let mut cluster = Cluster::with_topic(json!({"queues": 10}));
    let history = harness::history(1000, 200);
    cluster.node(1).append(&history);
    assert_eq!(figures(&cluster.settle(), "replicas"), [10; 3]);
    let new = [cluster.plan_node(""), cluster.plan_node("")];

    let mut expected = Load::during(&cluster, |load| {
        for node in new.map(|id| cluster.node(id)) {
            cluster.spawn(node.id);
            node.await_log(&format!("cluster add {}={}", node.id, node.peer));
            let add = format!("cluster add {}={}", node.id, node.peer);
            cluster.run(1, &add).prints(&[&format!("added node {}, which holds", node.id)]);
            cluster.run(2, &add).fails(2, &["already a member"]);
            load.include(node.id);
        }
        let status = cluster.status(1);
        assert_eq!(
            (figures(&status, "replicas"), figures(&status, "leaders").iter().sum()),
            (vec![6; 5], 10)
        );

        load.avoid(1);
        cluster.run(1, "cluster remove 1").fails(2, &["ask another node"]);
        cluster.run(2, "cluster remove 9").fails(2, &["no node 9"]);
        cluster.run(2, "cluster remove 1").prints(&["removed node 1"]);
        assert_eq!(cluster.node(1).await_exit(), Some(5));
        assert_has(&cluster.node(1).log(), &["removed"]);
    });
    expected.extend(replay(&history));

    // One that is lost for good is removed in the same way.
    cluster.node(2).kill();
    cluster.run(3, "cluster remove 2").prints(&["removed node 2"]);
    let status = cluster.settle();
    assert_eq!(
        (figures(&status, "node"), figures(&status, "replicas")),
        (vec![3, 4, 5], vec![10; 3])
    );
    cluster.running().for_each(|node| assert_eq!(node.table(), expected));
}
