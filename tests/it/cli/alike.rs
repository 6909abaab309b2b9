//! Awkward arguments give the same output, errors and status in every mode.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use super::harness::{Running, Shell, lines};
use super::modes::Mode;

/// Runs each line in every mode. `<long>` stands for a key of the greatest length, `<binary>` for
/// every byte that an argument can hold, and `<odd>` for text that means something in a URL.
fn assert_alike(commands: &[(i32, &str)]) {
    let shells = [Mode::Closed, Mode::Served, Mode::Remote].map(|mode| mode.with_topic(""));
    let message = |(timestamp, key)| json!({"key": key, "value": "v", "timestamp": timestamp});
    let mut messages = Vec::from_iter([(-5, ""), (0, "a"), (5, "b")].map(message));
    messages[1]["tag"] = json!("");
    for shell in &shells {
        shell.run("config --set group.names=any --set group.auto.create=true").ok();
        shell.write("in", lines(&messages));
        shell.run("--no-compactor produce t in").ok();
    }
    let mut differences = Vec::new();
    for (status, line) in commands {
        let [closed, served, remote] = shells.each_ref().map(|shell| run(shell, line));
        if closed.0 != Some(*status) || closed != served || closed != remote {
            let [closed, served, remote] = [closed, served, remote].map(|it| format!("{it:?}"));
            differences.push(format!("{line}\n  {closed:.400}\n  {served:.400}\n  {remote:.400}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn run(shell: &Shell, line: &str) -> (Option<i32>, String, String) {
    let mut command = shell.command("--no-compactor");
    for word in line.split(' ') {
        command.arg(OsStr::from_bytes(&match word {
            "''" => Vec::new(),
            "<long>" => vec![0xff; 1 << 16],
            "<too-long>" => vec![b'k'; (1 << 16) + 1],
            "<binary>" => Vec::from_iter(1..=255),
            "<odd>" => "a b+c&d=e%2F/?#[0]\n键".into(),
            word => word.into(),
        }));
    }
    let ended = Running::from(command).wait();
    (ended.status, ended.stdout.escape_ascii().to_string(), ended.stderr)
}

#[test]
fn keys_of_any_bytes_and_length() {
    for key in ["''", "..", "<odd>", "<binary>", "<long>"] {
        let lines = [
            (0, format!("put t {key} {key} --timestamp 7")),
            (0, format!("get t {key}")),
            (0, format!("get t {key} --json")),
            (0, format!("history t {key} --format csv")),
            (0, format!("table t --sorted --prefix {key}")),
            (0, format!("table t --sorted --after {key}")),
            (0, format!("table t --sorted --before {key}")),
            (1, format!("put t {key} v --if-absent")),
            (0, format!("delete t {key} --timestamp 8 --if-newer")),
            (1, format!("get t {key}")),
        ];
        assert_alike(&lines.each_ref().map(|(status, line)| (*status, line.as_str())));
    }
}

#[test]
fn names_that_no_topic_can_have() {
    assert_alike(&[
        (2, "get '' k"),
        (2, "put .. k v"),
        (2, "table a/b"),
        (2, "consume <odd>"),
        (2, "consume <odd> --checkpoint place"),
        (2, "produce t/messages in"),
        (2, "stats <too-long>"),
        (2, "compact ."),
        (2, "verify ''"),
        (2, "verify <odd>"),
        (2, "topic create <odd>"),
        (2, "topic delete t/queues/0"),
        (2, "group list --topic ''"),
        (2, "group reset g <odd> --to latest"),
    ]);
}

#[test]
fn odd_names_of_groups() {
    for name in ["''", "..", "<odd>"] {
        let lines = [
            (2, format!("group describe {name}")),
            (0, format!("group create {name}")),
            (2, format!("group create {name}")),
            (0, format!("consume t --group {name} --max 1")),
            (0, format!("consume t --group {name}")),
            (0, format!("group reset {name} t --to 1")),
            (0, format!("group delete {name}")),
            (0, "group list".into()),
        ];
        assert_alike(&lines.each_ref().map(|(status, line)| (*status, line.as_str())));
    }
}

#[test]
fn empty_and_extreme_values_of_flags() {
    assert_alike(&[
        (0, "table t --sorted --limit 0"),
        (0, "table t --sorted --limit 0 --format csv"),
        (0, "table t --sorted --limit 18446744073709551615 --reverse"),
        (0, "consume t --tag ''"),
        (0, "consume t --tag <odd> --format tsv"),
        (0, "consume t --max 0 --format csv"),
        (0, "consume t --max 18446744073709551615"),
        (0, "consume t --since=-9223372036854775808"),
        (0, "consume t --since=-1"),
        (0, "consume t --since 0"),
        (0, "consume t --since 9223372036854775807"),
        (0, "consume t --since 0s"),
        (0, "consume t --since 99999999d"),
        (0, "consume t --since 0000-01-01"),
        (2, "consume t --from 18446744073709551615"),
        (2, "consume t --queue 4294967295"),
        (0, "get t a --at 9223372036854775807"),
        (1, "get t a --at -9223372036854775808"),
        (1, "get t <too-long>"),
        (1, "history t absent --format csv"),
        (2, "history t a --queue 1"),
        (2, "put t <too-long> v"),
        (2, "put t k v --tag <too-long>"),
        (0, "put t k v --timestamp -9223372036854775808 --tag '' --header a= --header <odd>"),
        (0, "get t k --json"),
        (1, "put t k v --if-offset 18446744073709551615"),
        (0, "put t k v --ttl 99999999d"),
        (0, "produce t in --batch 18446744073709551615 --acks"),
        (0, "produce t in --if-newer --acks"),
        (2, "produce t in --queue 1"),
        (0, "group create g"),
        (0, "group reset g t --to 0000-01-01"),
        (0, "group reset g t --to 0s --dry-run"),
        (2, &format!("group create {}", "g".repeat(1 << 15))),
        (2, "topic create u --queues 0"),
        (2, "topic alter t --set segment.ms="),
        (2, "topic alter t --unset ''"),
        (0, "topic alter t --set segment.ms=1h --set segment.ms=2h --unset segment.ms"),
        (2, "topic trim t 0 --before 18446744073709551615"),
        (2, "topic merge t 0 0"),
        (2, "topic add-queue t 4294967295"),
        (2, "config --unset <odd>"),
        (0, "config"),
        (0, "config --only-set --json"),
        // Last, since the tombstone takes an offset whenever it is written.
        (0, "put t k v --ttl 0s"),
        (1, "get t k"),
    ]);
}
