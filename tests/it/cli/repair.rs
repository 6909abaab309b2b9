//! `verify`, `repair` and `backup`.

use std::fs;

use super::harness::{Shell, assert_has, history, lines};
use super::modes::{Mode, apply, test_in_every_mode};

/// A topic of many segments, in which `k` was `old` at offset 0 and `precious` at offset 101.
fn filled(mode: Mode) -> Shell {
    let shell = mode.with_topic("--set segment.bytes=1KiB");
    for value in ["old", "precious"] {
        shell.run(&format!("put t k {value}")).ok();
        shell.pipe(lines(&history(100, 50)), "--no-compactor produce t --batch 20").ok();
    }
    shell
}

#[apply(test_in_every_mode)]
fn a_sound_store_verifies_and_is_left_alone_by_repair(mode: Mode) {
    let shell = filled(mode);
    let segments = shell.segments();
    shell.run("verify").prints(&["sound", "202 messages"]);
    shell.while_closed(|| shell.run("repair t")).prints(&["nothing is damaged"]);
    assert_eq!(shell.segments(), segments);
}

#[apply(test_in_every_mode)]
fn damage_is_named_then_set_aside_with_what_was_lost(mode: Mode) {
    let shell = filled(mode);
    shell.run("consume t --checkpoint place").ok();
    let file = shell.damage("precious");
    let damaged = shell.stored_files();

    shell.run("verify t").fails(3, &[&file, "offsets 101..102"]);
    shell.run("--dir store repair t --dry-run").prints(&["lost offsets 101..102", "dry run"]);
    assert!(shell.stored_files() == damaged);

    shell.while_closed(|| shell.run("repair t")).prints(&[
        "lost offsets 101..102",
        "older values",
        "set aside",
    ]);
    shell.run("verify").prints(&["sound", "201 messages"]);
    let (_, bytes) = damaged.iter().find(|(path, _)| path.ends_with(&file)).unwrap();
    assert!(shell.files().values().any(|kept| kept == bytes));
    let set_aside = &shell.queues()[0]["set_aside"];
    let [aside] = &set_aside.as_array().unwrap()[..] else { panic!("{set_aside}") };
    let aside = aside.as_str().unwrap();
    shell.run("stats t").prints(&[aside]);
    shell.run(&format!("inspect {aside}")).fails(3, &["101..102"]);

    assert_eq!(shell.run("get t k").ok(), "old\n");
    shell.run("consume t --checkpoint place").fails(4, &["rebuild"]);
    assert!(shell.run("put t k new").offsets()[0] >= 202);
}

#[test]
fn damage_outside_any_topic_shows_in_stats_and_names_the_repair() {
    for name in ["store", "manifest"] {
        let shell = Shell::with_topic("");
        shell.run("group create readers").ok();
        let in_a_topic = |path: &std::path::Path| path.iter().any(|part| part == "topics");
        let mut paths = shell.files().into_keys();
        let path = paths.find(|path| path.ends_with(name) && !in_a_topic(path)).unwrap();
        fs::write(shell.path("").join(path), "not what was written").unwrap();
        shell.run("stats").fails(3, &["lastword repair"]);
        shell.run("repair").ok();
        shell.run("stats").ok();
    }
}

#[apply(test_in_every_mode)]
fn a_lost_manifest_is_rebuilt_from_the_segments(mode: Mode) {
    let shell = filled(mode);
    let table = shell.table();
    shell.while_closed(|| fs::remove_file(shell.segments()[0].with_file_name("manifest")).unwrap());
    for line in ["verify", "table t", "put t k v"] {
        shell.run(line).fails(3, &["manifest"]);
    }
    shell.while_closed(|| shell.run("repair")).prints(&["manifest is rebuilt"]);
    assert_eq!(shell.table(), table);
}

#[apply(test_in_every_mode)]
fn a_store_in_use_is_verified_and_backed_up_but_not_repaired(mode: Mode) {
    let shell = filled(mode);
    shell.run("group create billing").ok();
    shell.run("consume t --group billing --max 200").ok();
    let mut producer = shell.start("--no-compactor produce t --acks");
    producer.send("{\"key\":\"k\",\"value\":\"latest\"}\n");
    producer.row();

    shell.run("verify").ok();
    let refused = shell.run("--dir store repair t");
    match mode {
        Mode::Closed => refused.fails(5, &[&format!("process {}", producer.child.id())]),
        Mode::Served | Mode::Remote => refused.fails(5, &["process ", "stop the server"]),
    }
    assert_has(&shell.run("backup copy").ok(), &["into copy"]);
    shell.run("backup copy").fails(2, &["not empty"]);

    shell.run("--dir copy verify").prints(&["sound"]);
    assert_eq!(shell.run("--dir copy consume t").ok(), shell.run("consume t").ok());
    assert_eq!(shell.run("--dir copy consume t --group billing").offsets(), [200, 201, 202]);
}

#[apply(test_in_every_mode)]
fn a_backup_that_holds_damage_is_status_3(mode: Mode) {
    let shell = filled(mode);
    let file = shell.damage("precious");
    shell.run("backup copy").fails(3, &[&file, "the copy in copy is kept"]);
    shell.run("--dir copy repair").ok();
    shell.run("--dir copy verify").ok();
}
