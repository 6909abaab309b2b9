//! `put`, `delete`, `get` and `table`.

use serde_json::json;

use super::harness::Running;
use super::modes::{Mode, apply, test_in_every_mode};

#[apply(test_in_every_mode)]
fn get_gives_the_latest_value_or_status_1(mode: Mode) {
    let shell = mode.with_topic("");
    assert_eq!(shell.run("put t k old").ok(), "{\"queue\":0,\"offset\":0}\n");
    shell.run("put t k -1.5").ok();
    assert_eq!(shell.run("get t k").ok(), "-1.5\n");
    assert_eq!(shell.run("get t k --json").offsets(), [1]);
    assert_eq!(shell.run("delete t k").offsets(), [2]);
    let missing = shell.run("get t k");
    missing.fails(1, &["\"k\""]);
    assert_eq!(missing.stdout, b"");
}

#[apply(test_in_every_mode)]
fn an_empty_key_is_a_key_and_an_empty_value_is_a_value(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t '' ''").ok();
    shell.run("compact t").ok();
    assert_eq!(shell.run("get t ''").ok(), "\n");
}

#[apply(test_in_every_mode)]
fn get_gives_a_pipe_the_exact_bytes(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe(r#"{"key":"k","value_base64":"G/8A"}"#, "produce t").ok();
    assert_eq!(shell.run("get t k").stdout, b"\x1b\xff\0\n");
}

#[apply(test_in_every_mode)]
fn a_condition_that_is_not_met_is_status_1_and_writes_nothing(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k 1 --if-offset 0").fails(1, &[]);
    shell.run("put t k 1 --if-absent").ok();
    shell.run("put t k 2 --if-absent").fails(1, &["offset 0"]);
    shell.run("put t k 2 --if-offset 0").ok();
    shell.run("delete t k --if-offset 0").fails(1, &["offset 1"]);
    shell.run("put t k 3 --if-offset 1 --if-absent").fails(2, &["--if-absent"]);
    assert_eq!(shell.run("delete t k --if-offset 1").offsets(), [2]);
}

#[apply(test_in_every_mode)]
fn a_time_to_live_shows_as_a_deadline_and_ends_in_a_tombstone(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t lease v --ttl 2h --tag lock --header owner=a").ok();
    let lease = &shell.run("get t lease --json").rows()[0];
    let [expires, timestamp] = ["expires", "timestamp"].map(|name| lease[name].as_i64().unwrap());
    assert_eq!(expires - timestamp, 7_200_000);
    assert_eq!([&lease["tag"], &lease["headers"]], [&json!("lock"), &json!([["owner", "a"]])]);
    shell.run("put t lease v --ttl soon").fails(2, &["10s"]);

    shell.run("put t k old").ok();
    shell.pipe(r#"{"key":"k","value":"new","expires":1}"#, "--no-compactor produce t").ok();
    shell.run("get t k").fails(1, &[]);
    shell.run("compact t").ok();
    let left = shell.run("consume t --from 1").rows();
    assert_eq!((left.len(), &left[0]["value"]), (1, &json!(null)));
}

#[apply(test_in_every_mode)]
fn a_header_keeps_its_spaces(mode: Mode) {
    let shell = mode.with_topic("");
    let mut put = shell.command("put t k v --header");
    put.arg("a = b=c ");
    Running::from(put).wait().ok();
    assert_eq!(shell.run("get t k --json").rows()[0]["headers"], json!([["a ", " b=c "]]));
}

#[apply(test_in_every_mode)]
fn table_filters_by_prefix(mode: Mode) {
    let shell = mode.with_topic("--queues 3");
    let rows = "key,value\nuser/1,a\nuser/2,b\nteam/1,c\nuser/2,\n";
    shell.pipe(rows, "produce t --empty-deletes").ok();
    let rows = shell.run("table t --prefix user/").rows();
    assert_eq!((rows.len(), &rows[0]["key"]), (1, &json!("user/1")));
}

#[apply(test_in_every_mode)]
fn under_manual_routing_each_queue_is_its_own_table(mode: Mode) {
    let shell = mode.with_topic("--queues 2 --set routing=manual");
    shell.run("put t k v").fails(2, &["--queue"]);
    shell.pipe("key,value\nk,v\n", "produce t").fails(2, &["--queue"]);
    shell.run("put t k zero --queue 0").ok();
    shell.pipe("key,value\nk,one\n", "produce t --queue 1").ok();
    shell.run("get t k").fails(2, &["0", "1"]);
    assert_eq!(shell.run("get t k --queue 1").ok(), "one\n");
    shell.run("delete t k --queue 1").ok();
    assert_eq!(shell.run("get t k").ok(), "zero\n");
}

#[apply(test_in_every_mode)]
fn under_key_routing_the_wrong_queue_is_refused(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    let owner = shell.run("put t k v").rows()[0]["queue"].as_u64().unwrap();
    shell.run(&format!("put t k v --queue {owner}")).ok();
    shell.run(&format!("put t k v --queue {}", 1 - owner)).fails(2, &["queue"]);
}
