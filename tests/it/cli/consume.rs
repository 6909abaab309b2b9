//! `consume`, with and without a checkpoint.

use std::fs;
use std::io::Read;

use serde_json::json;

use super::harness::{history, lines, replay};
use super::modes::{Mode, apply, test_in_every_mode};

#[apply(test_in_every_mode)]
fn a_read_in_a_gap_starts_at_the_next_survivor_and_one_past_the_end_fails(mode: Mode) {
    let shell = mode.with_topic("");
    shell.pipe("key,value\na,1\nb,1\nc,1\nb,2\nc,2\n", "produce t").ok();
    shell.run("compact t").ok();
    assert_eq!(shell.run("consume t").offsets(), [0, 3, 4]);
    assert_eq!(shell.run("consume t --from 1 --max 1").offsets(), [3]);
    for caught_up in ["--from 5", "--from latest", "--max 0"] {
        assert_eq!(shell.run(&format!("consume t {caught_up}")).ok(), "");
    }
    shell.run("consume t --from 6").fails(2, &["5"]);
    shell.run("consume t --from somewhere").fails(2, &["earliest"]);
}

#[apply(test_in_every_mode)]
fn an_offset_needs_a_queue_where_there_are_several(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    shell.pipe(lines(&history(40, 40)), "--no-compactor produce t").ok();
    shell.run("consume t --from 3").fails(2, &["--queue"]);
    shell.run("consume t --queue 2").fails(2, &["queue 2"]);
    let rows = shell.run("consume t --from 3 --queue 1").rows();
    assert!(rows[0]["offset"] == 3 && rows.iter().all(|row| row["queue"] == 1));
    assert_eq!(shell.run("consume t --max 33").rows().len(), 33);
}

#[apply(test_in_every_mode)]
fn messages_are_chosen_by_tag_and_by_time(mode: Mode) {
    let shell = mode.with_topic("");
    let midnight = 1_714_521_600_000_i64;
    let messages = [
        json!({"key": "a", "value": "", "timestamp": midnight - 1, "tag": "x"}),
        json!({"key": "b", "value": "", "timestamp": midnight, "tag": "y"}),
        json!({"key": "c", "value": "", "tag": "x"}),
    ];
    shell.pipe(lines(&messages), "produce t").ok();
    assert_eq!(shell.run("consume t --tag x").offsets(), [0, 2]);
    assert_eq!(shell.run("consume t --tag y --max 1").offsets(), [1]);
    for since in ["2024-05-01", "2024-05-01T02:00:00+02:00", "1714521600000"] {
        assert_eq!(shell.run(&format!("consume t --since {since}")).offsets(), [1, 2]);
    }
    assert_eq!(shell.run("consume t --since 24h").offsets(), [2]);
    assert_eq!(shell.run("consume t --since 9000-01-01").ok(), "");
    shell.run("consume t --since 1714521600").fails(0, &["early 1970"]);
    shell.run("consume t --since 20240501").fails(0, &["early 1970"]);
    shell.run("consume t --since 01/05/2024").fails(2, &["2024-05-01"]);
}

#[apply(test_in_every_mode)]
fn a_checkpoint_resumes_after_what_was_printed(mode: Mode) {
    let shell = mode.with_topic("--queues 3");
    shell.pipe(lines(&history(50, 20)), "--no-compactor produce t").ok();
    let mut seen = Vec::new();
    for expected in [20, 20, 10, 0] {
        let rows = shell.run("consume t --checkpoint place --max 20").rows();
        assert_eq!(rows.len(), expected);
        seen.extend(rows);
    }
    assert_eq!(replay(&seen), shell.table());
}

#[apply(test_in_every_mode)]
fn from_applies_only_while_there_is_no_checkpoint(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t a 1").ok();
    assert_eq!(shell.run("consume t --checkpoint place --from latest").ok(), "");
    shell.run("put t b 2").ok();
    assert_eq!(shell.run("consume t --checkpoint place --from latest").offsets(), [1]);
}

#[apply(test_in_every_mode)]
fn a_checkpoint_from_before_a_dropped_delete_is_status_4_but_a_later_one_is_not(mode: Mode) {
    let shell = mode.with_topic("--set delete.retention.ms=0");
    shell.pipe("key,value\na,1\nb,1\nc,1\nd,1\n", "produce t").ok();
    shell.run("consume t --checkpoint early").ok();
    shell.run("delete t b").ok();
    shell.run("compact t").ok();

    let saved = fs::read(shell.path("early")).unwrap();
    shell.run("consume t --checkpoint early").fails(4, &["rebuild", "early"]);
    assert_eq!(fs::read(shell.path("early")).unwrap(), saved);
    for expected in [&[0][..], &[2], &[3], &[], &[]] {
        assert_eq!(shell.run("consume t --checkpoint late --max 1").offsets(), expected);
    }
}

#[apply(test_in_every_mode)]
fn a_checkpoint_follows_keys_in_order_through_splits_and_merges(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    let history = history(400, 30);
    let mut seen = Vec::new();
    let steps = ["topic split t 0", "topic merge t 3 1", "topic split t 4", "compact t"];
    for (part, step) in history.chunks(100).zip(steps) {
        shell.pipe(lines(part), "--no-compactor produce t").ok();
        seen.extend(shell.run("consume t --checkpoint place --max 45").rows());
        shell.run(step).ok();
    }
    seen.extend(shell.run("consume t --checkpoint place").rows());
    assert_eq!(replay(&seen), replay(&history));
    let mut latest = std::collections::HashMap::new();
    for row in &seen {
        let offset = row["offset"].as_u64();
        assert!(latest.insert(row["key"].as_str(), offset).flatten() < offset, "{row}");
    }
}

#[apply(test_in_every_mode)]
fn a_foreign_or_damaged_checkpoint_is_refused_and_left_alone(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("consume t --checkpoint place").ok();
    shell.run("topic delete t").ok();
    shell.run("topic create t").ok();
    shell.run("put t k v").ok();
    shell.run("consume t --checkpoint place").fails(2, &["place", "topic"]);

    shell.write("notes.txt", "not a checkpoint");
    shell.run("consume t --checkpoint notes.txt").fails(2, &["notes.txt"]);
    assert_eq!(fs::read(shell.path("notes.txt")).unwrap(), b"not a checkpoint");

    let nowhere = shell.run("consume t --checkpoint no/such/place");
    nowhere.fails(2, &["no/such/place"]);
    assert_eq!(nowhere.stdout, b"");
}

#[cfg(unix)]
#[apply(test_in_every_mode)]
fn a_signal_is_a_failure_only_if_it_leaves_messages_unprinted(mode: Mode) {
    let shell = mode.with_topic("");
    // A pipe cannot hold it, so the signal comes while it is being printed.
    let large = json!({"key": "large", "value": "v".repeat(500_000)});
    shell.pipe(lines(&[json!({"key": "small", "value": ""}), large]), "produce t").ok();
    let interrupted = |flags: &str| {
        let mut reader = shell.command(&format!("consume t --from 1 {flags}")).spawn().unwrap();
        reader.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        super::harness::send_signal(&reader, "INT");
        reader.wait_with_output().unwrap().status.code()
    };
    assert_eq!([interrupted("--max 1"), interrupted("--max 1 --checkpoint place")], [Some(0); 2]);
    assert_eq!(shell.run("consume t --checkpoint place").ok(), "");

    shell.pipe(lines(&history(60_000, 10)), "--no-compactor produce t").ok();
    assert_eq!(interrupted(""), Some(5));
}

#[apply(test_in_every_mode)]
fn a_checkpoint_never_passes_what_could_not_be_printed(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k v").ok();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        shell.command("consume t --checkpoint place").stdout(writer).status().unwrap().success()
    );
    assert_eq!(shell.run("consume t --checkpoint place").offsets(), [0]);
}

#[apply(test_in_every_mode)]
fn a_delete_that_was_dropped_from_a_queue_made_since_the_checkpoint_is_status_4(mode: Mode) {
    let shell = mode.with_topic("--set delete.retention.ms=0");
    shell.pipe("key,value\na,1\nb,1\n", "produce t").ok();
    shell.run("consume t --checkpoint place").ok();
    for step in ["topic split t 0", "delete t a", "put t c 1", "compact t"] {
        shell.run(step).ok();
    }
    let ended = shell.run("consume t --checkpoint place --max 1");
    ended.fails(4, &["rebuild"]);
    assert_eq!(ended.stdout, b"");
}

#[apply(test_in_every_mode)]
fn reading_one_queue_keeps_a_checkpoints_places_in_the_others(mode: Mode) {
    let shell = mode.with_topic("--queues 2");
    shell.pipe(lines(&history(20, 20)), "produce t").ok();
    for queue in 0..2 {
        shell.run(&format!("consume t --checkpoint place --queue {queue}")).ok();
    }
    assert_eq!(shell.run("consume t --checkpoint place").ok(), "");
}

#[apply(test_in_every_mode)]
fn the_sound_queues_are_printed_before_damage_is_reported(mode: Mode) {
    let shell = mode.with_topic("--queues 2 --set routing=manual");
    shell.run("put t a precious --queue 0").ok();
    shell.run("put t b sound --queue 1").ok();
    let file = shell.damage("precious");
    for printed in [1, 0] {
        let ended = shell.run("consume t --checkpoint place");
        ended.fails(3, &[&file]);
        assert_eq!(ended.printed().len(), printed);
    }
}
