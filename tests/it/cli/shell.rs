//! What every command shares: finding the store, help, pipes and exit statuses.

use super::harness::{Running, Shell, history, lines};
use super::modes::{Mode, apply, test_in_every_mode};

const ON_A_TOPIC: [&str; 16] = [
    "topic describe x",
    "topic alter x --set segment.ms=1h",
    "topic delete x",
    "topic split x 0",
    "topic merge x 0 1",
    "topic trim x 0 --before 0",
    "produce x",
    "put x k v",
    "delete x k",
    "get x k",
    "consume x",
    "table x",
    "compact x",
    "stats x",
    "verify x",
    "repair x",
];

#[test]
fn an_unknown_store_is_status_2_and_is_not_created() {
    let shell = Shell::new();
    for line in ON_A_TOPIC.iter().chain(&[
        "topic list",
        "stats",
        "verify",
        "backup b",
        "group list",
        "group create abc",
        "group describe abc",
        "group reset abc x --to latest",
        "group delete abc",
    ]) {
        shell.run(line).fails(2, &["store"]);
        assert!(!shell.path("store").exists(), "{line}");
    }
    shell.run("stats").fails(2, &["--dir", "topic create"]);
    shell.write("store", "");
    for line in ["stats", "topic create t", "config"] {
        shell.run(line).fails(2, &["is a file"]);
    }
}

#[apply(test_in_every_mode)]
fn an_unknown_topic_is_status_2(mode: Mode) {
    let shell = mode.with_topic("");
    for line in ON_A_TOPIC {
        let run = || shell.run(line).fails(2, &["\"x\""]);
        if line == "repair x" { shell.while_closed(run) } else { run() }
    }
}

#[test]
fn the_store_is_the_flags_then_the_variables_then_the_default() {
    let shell = Shell::new();
    shell.run("--dir flag config").ok();
    assert!(shell.path("flag").is_dir() && !shell.path("store").exists());
    shell.run("config").ok();
    assert!(shell.path("store").is_dir() && !shell.path("lastword-data").exists());
    let mut command = shell.command("config");
    command.env_remove("LASTWORD_DIR");
    Running::from(command).wait().ok();
    assert!(shell.path("lastword-data").is_dir());
}

#[apply(test_in_every_mode)]
fn commands_that_only_read_change_no_file(mode: Mode) {
    let shell = mode.with_topic("--set segment.bytes=1KiB");
    shell.pipe(lines(&history(200, 5)), "--no-compactor produce t --batch 20").ok();
    shell.run("put t k v").ok();
    // A server is then done with the writes.
    shell.while_closed(|| ());
    let before = shell.stored_files();
    for line in
        ["get t k", "table t", "consume t", "stats", "stats t", "topic describe t", "config"]
    {
        shell.run(line).ok();
    }
    assert!(shell.stored_files() == before);
    assert_eq!(shell.total("messages"), 201);
}

#[apply(test_in_every_mode)]
fn damage_is_status_3_and_names_the_file(mode: Mode) {
    let shell = mode.with_topic("--set segment.bytes=1KiB");
    shell.run("put t k old").ok();
    shell.run("put t k precious").ok();
    shell.pipe(lines(&history(200, 50)), "--no-compactor produce t --batch 20").ok();
    let file = shell.damage("precious");
    for line in ["get t k", "consume t", "table t", "compact t"] {
        shell.run(line).fails(3, &[&file]);
    }
}

#[apply(test_in_every_mode)]
fn a_closed_pipe_ends_a_command_quietly(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k v").ok();
    for line in ["consume t --follow", "table t", "get t k", "stats t", "completions bash"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = shell.command(line);
        command.stdout(writer);
        let ended = Running::from(command).wait();
        assert_eq!((ended.status, ended.stderr.as_str()), (Some(0), ""), "{line}");
    }
}

#[cfg(target_os = "linux")]
#[apply(test_in_every_mode)]
fn output_that_meets_a_full_disk_is_status_5(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k v").ok();
    for line in ["consume t --checkpoint place", "table t --format csv", "get t k", "stats"] {
        let mut command = shell.command(line);
        command.stdout(std::fs::File::options().write(true).open("/dev/full").unwrap());
        Running::from(command).wait().fails(5, &["No space left"]);
    }
    assert_eq!(shell.run("consume t --checkpoint place").offsets(), [0]);
}

#[apply(test_in_every_mode)]
fn errors_never_carry_a_control_character(mode: Mode) {
    let shell = mode.with_topic("");
    for ended in
        [shell.run("get t \x1b[2J"), shell.run("produce t \x1b[2J"), shell.run("stats \x1b")]
    {
        assert!(ended.stderr.starts_with("error") && !ended.stderr.contains('\x1b'), "{ended:?}");
    }
}

#[test]
fn help_has_examples_and_completions_name_the_commands() {
    let shell = Shell::new();
    for command in ["", "produce", "put", "get", "consume", "table", "topic create", "stats"] {
        shell.run(&format!("{command} --help")).prints(&["Examples:", "  lastword "]);
    }
    for name in ["bash", "zsh", "fish"] {
        shell.run(&format!("completions {name}")).prints(&["consume", "checkpoint"]);
    }
    shell.run("").fails(2, &["Usage"]);
    shell.run("frobnicate").fails(2, &["frobnicate"]);
}

#[test]
fn the_demo_compacts_unasked_and_leaves_nothing_behind() {
    let shell = Shell::new();
    let mut command = shell.command("demo --updates 20000");
    command.env("TMPDIR", shell.path(""));
    Running::from(command).wait().prints(&["20,000 updates", "survivor", "equals the table"]);
    assert_eq!(std::fs::read_dir(shell.path("")).unwrap().count(), 0);
}
