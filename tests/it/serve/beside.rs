//! The other commands beside a running server.

use super::client::batch;
use super::protocol::Code;
use super::*;
use crate::cli::harness::Shell;

#[test]
fn readers_see_what_clients_produce_and_a_writer_is_told_who_holds_the_store() {
    let (dir, shell) = (with_topic(manual()), Shell::new());
    let start = |line: &str| shell.start(&format!("--dir {} {line}", dir.path().display()));
    let server = Server::start(&dir, &[]);
    let (mut client, mut follower) = (server.connect(), start("consume t --follow"));
    for key in ["a", "b", "a"] {
        assert_eq!(client.produce(0, batch(&[key])).error_code, Code::NONE);
        assert_eq!(follower.row()["key"], key);
    }
    assert_eq!(start("get t a --json").wait().offsets(), [2]);
    assert_eq!(start("table t").wait().rows().len(), 2);
    let queue = &start("stats t --json").wait().rows()[0]["queues"][0];
    assert!(queue["messages"] == 3 && queue["end"] == 3, "{queue}");
    start("put t k v").wait().fails(5, &[&format!("process {}", server.process.id())]);
}
