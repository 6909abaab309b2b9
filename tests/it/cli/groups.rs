//! `group`, and `consume --group`.

use std::fs;

use lastword::GroupOffset;
use serde_json::json;

use super::harness::{Shell, history, lines, replay};
use super::modes::{Mode, apply, test_in_every_mode};

/// A topic of two queues with 30 messages, and a group `billing` that has read none.
fn with_group(mode: Mode) -> Shell {
    let shell = mode.with_topic("--queues 2");
    shell.pipe(lines(&history(30, 10)), "--no-compactor produce t").ok();
    shell.run("group create billing").ok();
    shell
}

/// Under `serve` the setting has another default.
fn keep_closed_default(shell: &Shell, mode: Mode, name: &str) {
    if mode != Mode::Closed {
        let value = shell.run("config --json").rows()[0][name].clone();
        shell.run(&format!("config --set {name}={}", value.as_str().unwrap())).ok();
    }
}

fn lag(shell: &Shell) -> u64 {
    let group = &shell.run("group describe billing --json").rows()[0];
    group["queues"].as_array().unwrap().iter().map(|queue| queue["lag"].as_u64().unwrap()).sum()
}

#[apply(test_in_every_mode)]
fn a_group_resumes_after_what_was_printed_across_a_split(mode: Mode) {
    let shell = with_group(mode);
    let mut seen = shell.run("consume t --group billing --max 12").rows();
    assert_eq!((seen.len(), lag(&shell)), (12, 18));
    shell.run("topic split t 0").ok();
    shell.pipe(lines(&history(50, 10)), "--no-compactor produce t").ok();
    seen.extend(shell.run("consume t --group billing").rows());
    assert_eq!((seen.len(), lag(&shell)), (80, 0));
    assert_eq!(replay(&seen), shell.table());
    assert_eq!(shell.run("consume t --group billing").ok(), "");
}

#[apply(test_in_every_mode)]
fn a_group_that_starts_at_the_latest_keeps_that_place(mode: Mode) {
    let shell = with_group(mode);
    assert_eq!(shell.run("consume t --group billing --from latest").ok(), "");
    shell.run("put t k v").ok();
    assert_eq!(shell.run("consume t --group billing --from latest").rows().len(), 1);
}

#[apply(test_in_every_mode)]
fn groups_are_created_listed_and_deleted(mode: Mode) {
    let shell = with_group(mode);
    shell.run("group create billing").fails(2, &["already"]);
    keep_closed_default(&shell, mode, "group.names");
    shell.run("group create ab").fails(2, &["3 to 128"]);
    shell.run("group create idle").ok();
    shell.run("consume t --group billing").ok();
    shell.run("group list").prints(&["billing", "idle"]);
    let listed = shell.run("group list --topic t --json").rows();
    assert_eq!(listed.len(), 1);
    assert_eq!(
        [&listed[0]["group"], &listed[0]["auto_created"]],
        [&json!("billing"), &json!(false)]
    );
    shell.run("group list --topic x").fails(2, &["\"x\""]);

    shell.run("group delete billing").ok();
    for line in ["describe billing", "delete billing", "reset billing t --to latest"] {
        shell.run(&format!("group {line}")).fails(2, &["billing"]);
    }
}

#[apply(test_in_every_mode)]
fn an_unknown_group_is_created_only_under_the_setting_and_within_the_cap(mode: Mode) {
    let shell = with_group(mode);
    keep_closed_default(&shell, mode, "group.auto.create");
    shell.run("consume t --group new").fails(2, &["group create"]);
    shell.run("config --set group.auto.create=true --set group.auto.create.max=1").ok();
    assert_eq!(shell.run("consume t --group new").rows().len(), 30);
    shell.run("group describe new").prints(&["created automatically"]);
    assert_eq!(shell.run("group list --json").rows()[1]["auto_created"], true);
    shell.run("consume t --group newer").fails(2, &["group.auto.create.max"]);
}

#[apply(test_in_every_mode)]
fn a_reset_moves_the_offsets_unless_it_is_a_dry_run(mode: Mode) {
    let shell = with_group(mode);
    let end = shell.queues()[1]["end"].as_u64().unwrap();
    let resets = [
        ("latest", 0),
        ("earliest --dry-run", 0),
        ("2 --queue 1", end - 2),
        ("1970-01-02", 30),
        ("9000-01-01T00:00:00Z", 0),
        ("24h", 30),
    ];
    for (to, expected) in resets {
        shell.run(&format!("group reset billing t --to {to}")).prints(&["queue"]);
        assert_eq!(lag(&shell), expected, "{to}");
    }
    shell.run("group reset billing t --to 2").fails(2, &["--queue"]);
    shell.run("group reset billing t --to 99 --queue 1").fails(2, &["end"]);
    shell.run("group reset billing t --to there").fails(2, &["earliest"]);
}

#[apply(test_in_every_mode)]
fn a_group_that_missed_a_delete_is_told_to_rebuild_until_it_is_reset(mode: Mode) {
    let shell = with_group(mode);
    let steps = ["put t k v", "consume t --group billing", "delete t k"];
    for step in steps.iter().chain(&["topic alter t --set delete.retention.ms=0", "compact t"]) {
        shell.run(step).ok();
    }
    shell.run("consume t --group billing").fails(4, &["group reset billing t --to earliest"]);
    shell.run("group describe billing").prints(&["position lost"]);
    shell.run("group reset billing t --to earliest").ok();
    assert_eq!(replay(&shell.run("consume t --group billing").rows()), shell.table());
}

#[apply(test_in_every_mode)]
fn a_group_with_bare_offsets_holds_tombstones_and_stays_lost_once_it_has_missed_one(mode: Mode) {
    let shell = mode.with_topic("--set delete.retention.ms=0");
    let commit = |offset| {
        shell.with_store(|store| {
            store.group("billing").unwrap().commit(&[GroupOffset::new("t", 0, offset)]).unwrap();
        });
    };
    let lost = || shell.run("group list --json").rows()[0]["lost"] == true;
    shell.run("put t k v").ok();
    commit(1);
    ["delete t k", "compact t"].iter().for_each(|step| _ = shell.run(step).ok());
    let queue = &shell.queues()[0];
    assert_eq!([&queue["compaction"], &queue["held_by_group"]], ["held_by_group", "billing"]);
    shell.run("stats t").prints(&["tombstones wait for group \"billing\""]);
    assert!(!lost());

    shell.run("config --set group.offsets.retention.ms=365d").ok();
    ["topic alter t --set max.compaction.lag.ms=1", "compact t"]
        .iter()
        .for_each(|step| _ = shell.run(step).ok());
    commit(2);
    shell.run("group describe billing").prints(&["position lost"]);
    assert!(lost());
    shell.run("group reset billing t --to earliest").ok();
    assert!(!lost());
}

#[apply(test_in_every_mode)]
fn describing_a_group_whose_topic_is_damaged_reports_the_damage(mode: Mode) {
    type Harm = fn(&Shell);
    let harms: [Harm; 4] = [
        |shell| _ = shell.damage("precious"),
        |shell| {
            let file = shell.files().into_keys().find(|file| {
                file.ends_with("topic") && file.starts_with(shell.path("store/topics"))
            });
            fs::write(file.unwrap(), "garbage").unwrap();
        },
        |shell| fs::remove_file(&segments(shell)[0]).unwrap(),
        |shell| segments(shell).iter().for_each(|file| fs::write(file, vec![7; 2000]).unwrap()),
    ];
    fn segments(shell: &Shell) -> Vec<std::path::PathBuf> {
        let all = shell.segments().into_iter();
        all.filter(|file| file.starts_with(shell.path("store/topics"))).collect()
    }
    for harm in harms {
        let shell = mode.with_topic("--set segment.bytes=1KiB");
        shell.pipe(lines(&history(100, 50)), "--no-compactor produce t --batch 20").ok();
        shell.run("put t k precious").ok();
        ["group create billing", "consume t --group billing --max 7"]
            .iter()
            .for_each(|step| _ = shell.run(step).ok());
        shell.while_closed(|| harm(&shell));
        shell.run("group describe billing").fails(3, &["topic \"t\"", "damaged"]);
        let ended = shell.run("group describe billing --json");
        ended.fails(3, &["damaged"]);
        let group = &ended.printed()[0];
        assert!(group["queues"][0]["offset"] == 7 && group["trouble"].is_string(), "{group}");
    }
}

#[apply(test_in_every_mode)]
fn names_that_clients_chose_are_listed_one_to_a_line_with_nothing_raw(mode: Mode) {
    let shell = mode.with_topic("--set delete.retention.ms=0");
    ["config --set group.names=any", "put t k v", "delete t k"]
        .iter()
        .for_each(|step| _ = shell.run(step).ok());
    let names = ["", "a\nb\x1b[2J\u{9b}\u{202e}", "com.acme.orders"];
    shell.with_store(|store| {
        for (name, offset) in names.into_iter().zip([1, 0, 1]) {
            store.group(name).unwrap().commit(&[GroupOffset::new("t", 0, offset)]).unwrap();
        }
    });
    let listed = shell.run("group list --json").rows();
    assert_eq!(Vec::from_iter(listed.iter().map(|group| group["group"].as_str().unwrap())), names);
    assert_eq!(shell.run("group list").ok().lines().count(), 4);
    for line in ["group list", "group list --json", "stats t", "stats t --json", "stats --json"] {
        let text = shell.run(line).ok();
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
    }
}

#[test]
fn groups_are_seen_beside_a_writer_but_not_joined() {
    let shell = with_group(Mode::Closed);
    let mut member = shell.start("consume t --group billing --follow");
    member.row();
    shell.run("group describe billing").prints(&["in use"]);
    shell.run("group reset billing t --to latest --dry-run").ok();
    shell.run("consume t --group billing").fails(5, &["locked"]);
}
