//! Where the commands put files, and who may read them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use super::harness::{Shell, tree};
use super::modes::{Mode, apply, test_in_every_mode};

/// The store's paths, without those of the status that a server publishes when it likes.
fn layout(shell: &Shell) -> Vec<PathBuf> {
    let is_status = |path: &PathBuf| path.to_str().unwrap().contains("store/status");
    let is_servers = |path: &PathBuf| is_status(path) && shell.path("store/socket").exists();
    tree(&shell.path("store")).into_iter().filter(|path| !is_servers(path)).collect()
}

fn topic_dir(shell: &Shell) -> String {
    let entry = fs::read_dir(shell.path("store/topics")).unwrap().next().unwrap().unwrap();
    format!("store/topics/{}", entry.file_name().display())
}

#[test]
fn only_the_owner_can_use_a_new_store_a_backup_or_a_checkpoint_whatever_the_umask() {
    for umask in ["022", "000"] {
        let shell = Shell::new();
        let script = r#"set -e; umask $1; export LASTWORD_DIR=made/store
            "$0" topic create t; "$0" put t k v; "$0" compact t; "$0" group create readers
            "$0" backup made/backup; "$0" consume t --checkpoint made/checkpoint
            # Some files are there only while a writer runs.
            { echo '{"key":"k","value":"w"}'; until [ -s acks ]; do sleep 0.01; done
              cp -p made/store/status made/status; } | "$0" produce t --acks > acks
            "$0" bench --dir made --messages 100 --keep"#;
        let mut command = Command::new("sh");
        command.args(["-c", script, env!("CARGO_BIN_EXE_lastword"), umask]);
        let output = command.current_dir(shell.path("")).output().unwrap();
        assert!(output.status.success(), "{output:?}");

        let made = tree(&shell.path("made"));
        assert!(made.len() > 30 && made.contains(&shell.path("made/status")), "{made:?}");
        for path in made {
            let mode = fs::metadata(&path).unwrap().permissions().mode() & 0o777;
            assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?} has {mode:o}");
        }
    }
}

#[apply(test_in_every_mode)]
fn a_backup_into_the_stores_own_directory_is_refused_by_any_path(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("put t k v").ok();
    let (topic, before) = (topic_dir(&shell), layout(&shell));
    symlink(shell.path(&topic), shell.path("link")).unwrap();
    symlink("store", shell.path("alias")).unwrap();
    let in_topic = format!("{topic}/copy");
    let paths = ["store/copy", "store/topics/copy", &in_topic, "link/a/b", "link/../copy"];
    for target in paths.into_iter().chain(["alias/copy", "new/../store/copy", "./store/./copy/"]) {
        shell.run(&format!("backup {target}")).fails(2, &[target, "inside the store"]);
    }
    shell.run("--dir alias backup store/copy").fails(2, &["inside the store"]);
    assert_eq!(layout(&shell), before);

    shell.run("backup store-copy").ok();
    shell.run("backup store/../copy").ok();
    shell.run("--dir copy get t k").prints(&["v"]);
}

#[apply(test_in_every_mode)]
fn nothing_is_made_among_a_stores_topics(mode: Mode) {
    let shell = mode.with_topic("");
    shell.run("--dir other topic create u").ok();
    let (topic, before) = (topic_dir(&shell), layout(&shell));
    symlink(shell.path(&topic), shell.path("link")).unwrap();
    for path in ["store/topics/new", "store/internal/new", &format!("{topic}/0/new"), "link/new"] {
        shell.run(&format!("--dir {path} topic create u")).fails(2, &["inside the store"]);
        shell.run(&format!("--dir other backup {path}")).fails(2, &["inside the store"]);
    }
    for path in ["store/topics/new", "link/new", "store/status"] {
        shell.run(&format!("consume t --checkpoint {path}")).fails(2, &["the store's own"]);
    }
    assert_eq!(layout(&shell), before);

    shell.run("--dir topics/new topic create u").ok();
    shell.run("consume t --checkpoint store/reader.checkpoint").ok();
}
