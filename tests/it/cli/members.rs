//! `consume --group` through a server, where a group may have several members.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::harness::{Running, Shell, history, lines, wait_until};
use super::modes::{Mode, apply, test_in_every_mode, test_with_a_server};

const FOLLOW: &str = "consume t --group billing --follow";

fn with_group(mode: Mode, options: &str) -> Shell {
    let shell = mode.with_topic(options);
    // A member that waited this out would hang its test.
    shell.run("config --set group.grace.ms=1h").ok();
    shell.run("group create billing").ok();
    shell
}

fn describe(shell: &Shell) -> Value {
    shell.run("group describe billing --json").rows().remove(0)
}

/// The owner of each queue.
fn owners(shell: &Shell) -> Vec<Option<String>> {
    let group = describe(shell);
    let queues = group["queues"].as_array().unwrap().iter();
    queues.map(|queue| queue["member"].as_str().map(String::from)).collect()
}

fn wait_for_commits(shell: &Shell) {
    wait_until(|| describe(shell)["queues"].as_array().unwrap().iter().all(|it| it["lag"] == 0));
}

#[apply(test_in_every_mode)]
fn a_killed_member_has_committed_only_what_it_printed_and_frees_its_queues_at_once(mode: Mode) {
    let shell = with_group(mode, "");
    // A pipe cannot hold the second.
    let messages = ["", &"v".repeat(500_000)].map(|value| json!({"key": "k", "value": value}));
    shell.pipe(lines(&messages), "--no-compactor produce t").ok();
    let mut member = shell.start(FOLLOW);
    member.row();
    assert!(describe(&shell)["queues"][0]["offset"].as_u64() <= Some(1));
    drop(member);
    if mode != Mode::Closed {
        wait_until(|| describe(&shell)["members"] == json!([]));
    }
    assert_eq!(shell.run("consume t --group billing").offsets().last(), Some(&1));
}

#[apply(test_in_every_mode)]
fn a_closed_pipe_ends_a_member_quietly_with_nothing_committed(mode: Mode) {
    let shell = with_group(mode, "");
    shell.run("put t k v").ok();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = shell.command("consume t --group billing");
    command.stdout(writer);
    let ended = Running::from(command).wait();
    assert_eq!((ended.status, ended.stderr.as_str()), (Some(0), ""));
    assert_eq!(describe(&shell)["members"], json!([]));
    assert_eq!(shell.run("consume t --group billing").offsets(), [0]);
}

#[apply(test_with_a_server)]
fn two_followers_share_the_queues_and_one_takes_over_when_the_other_leaves(mode: Mode) {
    let shell = with_group(mode, "--queues 4");
    let produce = || shell.pipe(lines(&history(100, 100)), "produce t --acks").rows();
    let mut acks = produce();
    let mut first = shell.start(FOLLOW);
    let mut seen = vec![first.row()];
    let mut second = shell.start(FOLLOW);
    wait_until(|| {
        let owners = owners(&shell);
        !owners.contains(&None) && BTreeSet::from_iter(owners).len() == 2
    });
    wait_for_commits(&shell);
    shell.run("group describe billing").prints(&["in use", "member", "lastword-"]);
    for line in ["group reset billing t --to earliest", "group delete billing"] {
        shell.run(line).fails(5, &["billing"]);
    }

    acks.extend(produce());
    wait_for_commits(&shell);
    let share = second.signal("INT").rows();
    let queues = BTreeSet::from_iter(share.iter().map(|row| row["queue"].as_u64()));
    assert_eq!(queues.len(), 2);

    acks.extend(produce());
    wait_for_commits(&shell);
    seen.extend(share.into_iter().chain(first.signal("TERM").rows()));
    let places = |rows: &[Value]| {
        let place = |row: &Value| [row["queue"].as_u64(), row["offset"].as_u64()];
        let mut all = Vec::from_iter(rows.iter().map(place));
        all.sort();
        all
    };
    assert_eq!(places(&seen), places(&acks));
    assert_eq!(owners(&shell), [None, None, None, None]);
}

#[apply(test_with_a_server)]
fn a_member_that_does_not_follow_ends_beside_one_that_does(mode: Mode) {
    let shell = with_group(mode, "--queues 2");
    shell.run("put t k v").ok();
    let mut follower = shell.start(FOLLOW);
    follower.row();
    wait_for_commits(&shell);
    assert_eq!(shell.run("consume t --group billing").ok(), "");
    assert_eq!(follower.signal("INT").ok(), "");
}
