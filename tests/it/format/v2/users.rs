//! The server's users and permissions, in the host's tables.

use std::fs;

use lastword::{NewMessage, Store};

use super::directory;
use crate::cli::harness::{Running, Shell, tree};
use crate::cli::modes::Mode;

const PASSWORD: &str = "ann-s3cret";

/// Gives `store` the rows that the commands write.
pub(super) fn add_to(store: &Store) {
    let shell = Shell::with_topic("");
    shell.pipe("root-s3cret", "user add root --admin").ok();
    shell.pipe(PASSWORD, "user add ann").ok();
    shell.run("acl add ann read --topic le --prefix").ok();
    shell.run("acl add * all --group * --deny --host 10.0.0.7").ok();
    shell.with_store(|source| {
        for name in ["login", "access"] {
            let rows = source.host_table(name).unwrap().rows().unwrap();
            let rows = rows.iter().map(|row| NewMessage::from_parts(row.key(), row.value()));
            store.host_table(name).unwrap().write(&Vec::from_iter(rows)).unwrap();
        }
    });
}

#[test]
fn its_users_log_in_and_may_do_what_their_entries_allow() {
    let shell = Shell::in_mode(Mode::Remote, "");
    shell.while_closed(|| {
        fs::remove_dir_all(shell.path("store")).unwrap();
        for from in tree(&directory().join("store")).iter().rev() {
            let to = shell.path("").join(from.strip_prefix(directory()).unwrap());
            if from.is_dir() { fs::create_dir(to) } else { fs::copy(from, to).map(drop) }.unwrap();
        }
        let entries = shell.run("acl list --json").rows();
        assert_eq!((entries.len(), &entries[0]["host"]), (2, &"10.0.0.7".into()));
    });
    let run = |password: &str, line: &str| {
        let mut command = shell.command(&format!("--user ann {line}"));
        command.env("LASTWORD_PASSWORD", password);
        Running::from(command).wait()
    };
    run(PASSWORD, "get ledger committed").prints(&["1"]);
    assert_ne!(run(PASSWORD, "get t a").status, Some(0));
    assert_ne!(run("wrong", "get ledger committed").status, Some(0));
}
