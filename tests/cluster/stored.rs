//! Stored directories: plain stores that found a cluster, and that of a node.

use std::fs;
use std::path::{Path, PathBuf};

use super::backup::{offsets, table};
use super::*;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn copy(source: &Path, target: &Path) {
    for from in harness::tree(source).iter().rev().filter(|it| !it.ends_with("reserve")) {
        let to = target.join(from.strip_prefix(source).unwrap());
        if from.is_dir() { fs::create_dir_all(to) } else { fs::copy(from, to).map(drop) }.unwrap();
    }
}

/// Founds a cluster on node 1's store, and goes on without that node.
fn found(cluster: &Cluster) {
    cluster.start_all();
    cluster.node(1).wipe();
    cluster.settle();
}

#[test]
fn a_store_of_the_first_release_founds_a_cluster_that_does_without_it() {
    let cluster = Cluster::plan(3, "");
    for target in ["n1", "plain"] {
        copy(&stored("format-v1/store"), &cluster.shell.path(target));
    }
    found(&cluster);
    let plain = |line: &str| cluster.shell.run(&format!("--dir plain {line}")).ok();
    for line in ["topic list", "config --json", "topic describe settings --json"] {
        assert_eq!(
            cluster.run(2, line).ok().lines().count(),
            plain(line).lines().count(),
            "{line}"
        );
    }
    cluster.run(2, "config --only-set").prints(&["group.grace.ms"]);
    for topic in ["compacted", "lineage", "power-cut", "repaired", "replicated", "t", "zstd"] {
        let consume = format!("consume {topic}");
        let mut expected = replay(&cluster.shell.run(&format!("--dir plain {consume}")).rows());
        cluster.run(2, &format!("put {topic} added later")).ok();
        expected.insert("added".into(), "later".into());
        // Another host had replicated it, and may have committed its tail.
        expected.extend((topic == "replicated").then(|| ("uncommitted".into(), "1".into())));
        assert_eq!(replay(&cluster.run(3, &consume).rows()), expected, "{topic}");
    }
    cluster.run(3, "backup copy").ok();
    let [copied, original] =
        ["copy", "plain"].map(|dir| offsets(&cluster.shell.path(dir), "readers"));
    assert!(copied == original && !original.is_empty(), "{copied:?} for {original:?}");
}

#[test]
fn a_founder_aborts_its_open_transactions_and_keeps_its_users() {
    let cluster = Cluster::plan(3, "");
    copy(&stored("format-v2/store"), &cluster.node(1).dir);
    cluster.spawn(1);
    assert_eq!(cluster.node(1).await_exit(), Some(2));
    assert_has(&cluster.node(1).log(), &["topic \"placeholder\" queue 0 lacks its messages"]);
    cluster.run(1, "topic delete placeholder").ok();

    found(&cluster);
    cluster.run(2, "put ledger after 1").ok();
    let keys = cluster.run(3, "consume ledger").rows().into_iter().map(|row| row["key"].clone());
    assert_eq!(Vec::from_iter(keys), ["local", "committed", "after"]);
    cluster.node(3).get("ledger/keys/committed").is(401);
    let ann = [("Authorization", "Basic YW5uOmFubi1zM2NyZXQ=")];
    assert_eq!(cluster.node(3).send("GET", "ledger/keys/committed", &ann, "").ok().text(), "1");
    cluster.node(3).send("GET", "t/keys/a", &ann, "").is(403);
    cluster.run(2, "backup copy").ok();
    assert_eq!(offsets(&cluster.shell.path("copy"), "audit"), [("ledger".into(), 0, 1)]);
}

const NODE: &str = "format-node-v1";

#[test]
fn the_stored_directory_of_a_node_serves_all_that_it_was_given() {
    let cluster = Cluster::plan(1, "");
    copy(&stored(NODE), &cluster.node(1).dir);
    cluster.run(1, "verify").prints(&["sound"]);
    cluster.run(1, "backup copy").ok();
    assert_eq!(offsets(&cluster.shell.path("copy"), "billing"), [("manual".into(), 7, 1)]);

    cluster.start_all();
    cluster.run(1, "put t d 4").ok();
    let keys = table(&cluster, "n1", "t").into_iter().map(|(key, value)| key + "=" + &value);
    assert_eq!(Vec::from_iter(keys), ["a=2", "c=3", "d=4"]);
    assert_eq!(table(&cluster, "n1", "manual")["m"], "1");
    cluster.run(1, "topic describe t --json").prints(&["\"history.versions\":\"2\""]);
    cluster.run(1, "config --only-set").prints(&["group.auto.create.max"]);
    cluster.run(1, "user list").prints(&["root"]);
    cluster.run(1, "acl list").prints(&["manual"]);
    cluster.run(1, "group list").prints(&["billing"]);
}

/// The first half is in Raft's snapshot, and the second in its log.
#[test]
#[ignore = "it replaces tests/format-node-v1"]
fn the_stored_directory_of_a_node_is_made_anew() {
    let cluster = Cluster::start(1);
    let run = |lines: &[&str]| lines.iter().for_each(|line| _ = cluster.run(1, line).ok());
    run(&["topic create t --set history.versions=2", "put t a 1", "put t b 1", "topic split t 0"]);
    run(&["topic create manual --set routing=manual", "topic add-queue manual 7"]);
    run(&["put manual m 1 --queue 7", "group create billing"]);
    run(&["group reset billing manual --queue 7 --to latest"]);
    (0..80).for_each(|max| run(&[&format!("config --set group.auto.create.max={max}")]));

    let writes =
        json!([{"topic": "t", "key": "a", "value": "2"}, {"topic": "t", "key": "c", "value": "3"}]);
    cluster.node(1).post("/v1/transactions", json!({"writes": writes})).ok();
    run(&["topic merge t 1 2", "delete t b", "acl add ann read --topic manual"]);
    cluster.pipe(1, "root-s3cret", "user add root --admin").ok();
    cluster.node(1).stop();
    _ = fs::remove_dir_all(stored(NODE));
    copy(&cluster.node(1).dir, &stored(NODE));
}
