//! A topic in order, from a checkpoint or in a group.

use super::client::Stream;
use super::*;

/// The messages of a response, and its last checkpoint.
fn with_checkpoint(reply: &Reply) -> (Vec<Value>, String) {
    let (ends, messages): (Vec<_>, _) =
        reply.rows().into_iter().partition(|it| it["key"].is_null());
    (messages, column(&ends, "checkpoint").pop().unwrap())
}

/// The messages of a member's next batch that has any, and the target that commits it.
fn next_batch(server: &Client, member: &mut Stream) -> (Vec<Value>, String) {
    let mut messages = Vec::new();
    loop {
        let row = member.row();
        let Some(id) = row["commit"]["consumer"].as_str() else {
            messages.push(row);
            continue;
        };
        let commit = format!("/v1/consumers/{id}/commit?batch={}", row["commit"]["batch"]);
        if !messages.is_empty() {
            return (messages, commit);
        }
        server.post(&commit, "").is(204);
    }
}

#[test]
fn checkpoints_give_each_message_once_across_a_split_and_a_kill() {
    let mut server = Server::with_topic(json!({"queues": 2}));
    let messages = history(900, 50);
    server.append(&messages[..500]);
    server.post("t/queues/0/split", "").ok();
    server.append(&messages[500..]);
    let (mut read, mut checkpoint) =
        with_checkpoint(&server.get("t/consume?checkpoints=true&max=1"));
    while read.len() < messages.len() {
        server = Server::start_in(server.kill(), "");
        let form = format!("checkpoints=true&max=300&checkpoint={checkpoint}");
        let (batch, next) = with_checkpoint(&server.post("t/consume", form));
        assert_eq!(batch.len(), 300.min(messages.len() - read.len()));
        read.extend(batch);
        checkpoint = next;
    }
    let by_key = |mut all: Vec<Value>| {
        all.sort_by_key(|it| it["key"].to_string());
        column(&all, "value")
    };
    assert_eq!(by_key(read), by_key(messages));
    assert!(server.get(&format!("t/consume?checkpoint={checkpoint}")).rows().is_empty());
}

#[test]
fn a_checkpoint_that_has_missed_a_delete_is_410() {
    let server = Server::with_topic(json!({"set": {"delete.retention.ms": 0}}));
    server.set("k", "v");
    let (_, checkpoint) = with_checkpoint(&server.get("t/consume?checkpoints=true"));
    server.delete("t/keys/k").ok();
    while server.compact()["messages"] != 0 {}
    server.get(&format!("t/consume?checkpoint={checkpoint}")).problem(410, "position_lost", &[]);
    server.get("t/consume?checkpoint=AAAA").invalid(&["checkpoint"]);
}

#[test]
fn a_consumer_starts_where_it_is_told_and_can_follow() {
    let server = Server::with_topic(json!({}));
    server.append(
        &[10, 20, 30]
            .map(|it| json!({"key": it, "value": "v", "timestamp": it, "tag": it.to_string()})),
    );
    let read = |query| offsets(&server.get(&format!("t/consume?{query}")).rows());
    assert_eq!(
        ["from=1", "since=25", "tag=20", "from=latest"].map(read),
        [&[1, 2][..], &[2], &[1], &[]]
    );
    server.get("t/consume?from=1&since=1").invalid(&["either"]);

    let mut follower = server.stream("GET", "t/consume?from=latest&follow=true", &[], "");
    server.set("k", "before");
    server.post("t/queues/0/split", "").ok();
    server.set("k", "after");
    assert_eq!(column(&[follower.row(), follower.row()], "value"), ["before", "after"]);
    server.delete("t").is(204);
    assert_eq!(follower.row()["error"]["kind"], "not_found");
    assert!(follower.line().is_err());
}

#[test]
fn a_group_gives_again_only_what_was_not_committed() {
    let server = Server::with_topic(json!({}));
    let join = || server.stream("POST", "t/consume", &[], "group=billing&follow=true");
    server.get("t/consume?group=billing").invalid(&["POST"]);
    server.set("a", "1");
    let mut member = join();
    let (first, commit) = next_batch(&server, &mut member);
    assert_eq!(offsets(&first), [0]);
    server.post(&commit, "").is(204);
    server.post(&commit, "").problem(409, "out_of_sequence", &[]);

    server.set("b", "2");
    let (second, commit) = next_batch(&server, &mut member);
    assert_eq!(offsets(&second), [1]);
    let group = server.get("/v1/groups/billing").json();
    assert!(group["queues"][0]["offset"] == 1 && group["queues"][0]["lag"] == 1, "{group}");
    server.delete("/v1/groups/billing").problem(409, "in_use", &[]);

    // One member dies, and the next leaves.
    drop(member);
    let mut member = join();
    let (again, next_commit) = next_batch(&server, &mut member);
    assert_eq!(again, second);
    server.post(&commit, "").problem(404, "not_found", &["consumer"]);
    server.delete(next_commit.split("/commit").next().unwrap()).is(204);
    assert_eq!(member.line().unwrap(), None);
    let group = server.get("/v1/groups/billing").json();
    assert!(group["members"] == json!([]) && group["queues"][0]["offset"] == 1, "{group}");
}
