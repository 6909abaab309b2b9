//! Users and permissions, which all nodes share.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::client::Reply;
use super::nodes::Node;
use super::*;

/// A user's password is its name.
fn login(user: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{user}")))
}

fn send(node: &Node, user: &str, line: &str, body: &str) -> Reply {
    let (method, target) = line.split_once(' ').unwrap();
    node.another().send(method, target, &[("Authorization", &login(user))], body)
}

#[test]
fn users_and_permissions_are_in_force_everywhere_at_once_and_survive_the_loss_of_a_node() {
    let cluster = Cluster::with_topic(json!({}));
    cluster.node(1).create("hidden", json!({}));
    let on_all = |user, line, status| {
        cluster.running().for_each(|node| _ = send(node, user, line, "").is(status));
    };
    cluster.pipe(1, "root", "user add root --admin").ok();
    cluster.nodes().for_each(|node| _ = node.another().get("t").is(401));
    // Changes at once on all nodes are all kept.
    std::thread::scope(|scope| {
        for (id, user) in [(1, "ann"), (2, "bob"), (3, "cat")] {
            let cluster = &cluster;
            scope.spawn(move || cluster.pipe(id, user, &format!("user add {user}")).ok());
        }
    });
    assert_eq!(cluster.run(2, "user list --json").rows().len(), 4);
    on_all("ann", "PUT t/keys/k", 403);
    on_all("ann", "GET /v1/cluster", 403);
    cluster.run(2, "acl add ann write --topic t").ok();
    cluster.run(3, "acl add ann alter --cluster").ok();
    on_all("ann", "PUT t/keys/k", 200);
    on_all("ann", "DELETE /v1/cluster/nodes/1", 403);
    let status = send(cluster.node(1), "ann", "GET /v1/cluster", "").json();
    assert_eq!(Vec::from_iter(items(&status["queues"]).map(|it| &it["topic"])), ["t"]);

    // A login lasts through changes to others, and a watch until it loses its permission.
    cluster.run(1, "acl add cat read --topic t").ok();
    let mut watch =
        cluster.node(3).stream("GET", "t/watch", &[("Authorization", &login("cat"))], "");
    let mut await_line = |text| while !watch.line().unwrap().unwrap().contains(text) {};
    cluster.pipe(1, "dan", "user add dan").ok();
    cluster.run(2, "put t later v").ok();
    await_line("later");
    cluster.run(1, "acl remove cat read --topic t").ok();
    await_line("denied");

    cluster.node(1).wipe();
    cluster.settle();
    on_all("ann", "PUT t/keys/k", 200);
    cluster.run(2, "user remove bob").ok();
    cluster.restart(1);
    assert_has(&cluster.node(1).log(), &["can pass as a node"]);
    on_all("bob", "GET /v1/topics", 401);
    on_all("ann", "PUT t/keys/k", 200);
    cluster.run(3, "acl remove ann write --topic t").ok();
    on_all("ann", "PUT t/keys/k", 403);
    on_all("cat", "GET /v1/topics", 200);
}
