//! `user`, `acl`, `--user`, and where `serve` is willing to listen.

use super::*;
use crate::cli::harness::{Ended, tree};
use crate::cli::modes::{Mode, apply, test_in_every_mode};

/// An address for documentation, which no machine has. It is beyond loopback, and cannot be bound.
const ELSEWHERE: &str = "192.0.2.1:0";

/// Runs a command from afar.
fn run_as(server: &Server, user: &str, line: &str, input: &str) -> Ended {
    let mut command =
        server.shell.command(&format!("--server {} --user {user} {line}", server.http.address));
    command.env("LASTWORD_PASSWORD", password(user));
    let mut running = crate::cli::harness::Running::from(command);
    if !input.is_empty() {
        running.send(input);
    }
    running.wait()
}

#[apply(test_in_every_mode)]
fn entries_are_added_listed_and_removed(mode: Mode) {
    let shell = mode.shell();
    assert_has(
        &shell.run("acl add ann read,WRITE --topic pay. --prefix").stderr,
        &["no users yet"],
    );
    shell.run("acl add ann read --topic pay. --prefix").ok();
    shell.run("acl add * all --group * --deny --host ::ffff:10.0.0.7").ok();
    shell.run("acl add bob describe --cluster").ok();
    shell.run("acl add bob write --transactional-id x").ok();
    assert_eq!(shell.run("acl list --json").rows().len(), 5);
    let deny = json!({"user": "*", "resource": "group", "name": "*", "pattern": "literal",
        "operation": "all", "permission": "deny", "host": "10.0.0.7"});
    let rows = shell.run("acl list ann --json").rows();
    assert_eq!((rows.len(), &rows[0], &rows[1]["pattern"]), (3, &deny, &json!("prefixed")));
    shell.run("acl list").prints(&["transactional-id", "kafka-cluster", "10.0.0.7"]);

    // It was added as a prefix.
    shell.run("acl remove ann read --topic pay.").fails(2, &["there is no entry", "\"pay.\""]);
    shell.run("acl remove ann read,delete --topic pay. --prefix").fails(2, &["delete"]);
    shell.run("acl remove ann read --topic pay. --prefix").ok();
    assert_eq!(shell.run("acl list ann --json").rows()[1]["operation"], "write");
    assert_eq!(shell.run("topic list").ok(), "");
}

#[test]
fn an_entry_that_could_match_nothing_is_refused_and_leaves_no_store() {
    let shell = Shell::new();
    for (line, reason) in [
        ("ann read --topic pay*", "use a prefix"),
        ("ann read --topic * --prefix", "no prefix"),
        ("ann read --group ''", "1 to 1024"),
        ("ann write --group team", "a group has no operation write"),
        ("User:ann read --topic t", "no colon"),
        ("ann peek --topic t", "possible values"),
        ("ann read", "--topic"),
        ("ann read --topic t --host db.example", "--host"),
    ] {
        shell.run(&format!("acl add {line}")).fails(2, &[reason]);
    }
    assert!(!shell.path("store").exists());
}

#[test]
fn users_are_managed_alike_on_a_closed_store_on_a_served_one_and_from_afar() {
    let server = Server::start("");
    let closed = Shell::new();
    ["root --admin", "ann"].into_iter().for_each(|line| add_user(&closed, line));
    type Run<'a> = &'a dyn Fn(&str, &str) -> Ended;
    let ways: [Run<'_>; 3] = [
        &|line, input| closed.pipe(input, line),
        &|line, input| server.shell.pipe(input, line),
        &|line, input| run_as(&server, "root", line, input),
    ];
    for run in ways {
        run("user add b/ö?b", "one").ok();
        run("user add b/ö?b --admin", "two").fails(2, &["already is a user"]);
        run("user password b/ö?b", "three").ok();
        run("user password nobody", "x").fails(2, &["no user \"nobody\""]);
        assert_has(&run("acl add root read --topic t --deny", "").stderr, &["is an admin"]);
        assert_has(&run("acl add typo read --topic t", "").stderr, &["no user \"typo\""]);
        run("acl add b/ö?b read --topic t", "").ok();
        let users = run("user list --json", "").rows();
        let admins = Vec::from_iter(
            users.iter().map(|it| (it["user"].as_str().unwrap(), it["admin"] == true)),
        );
        assert_eq!(admins, [("ann", false), ("b/ö?b", false), ("root", true)]);
        run("user list", "").prints(&["SCRAM-SHA-256 SCRAM-SHA-512"]);

        run("user remove b/ö?b", "").ok();
        run("user remove b/ö?b", "").fails(2, &["no user"]);
        assert_eq!(run("acl list b/ö?b --json", "").rows().len(), 0);
    }
}

#[test]
fn a_password_is_the_same_however_its_file_was_saved() {
    let server = Server::start("");
    let utf16 = Vec::from_iter("\u{feff} pä ss \r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let files = [" pä ss ", " pä ss \n", " pä ss \r\n\r\n", "\u{feff} pä ss \r\n"].map(Vec::from);
    for file in files.into_iter().chain([utf16]) {
        server.shell.pipe(file, "user password ann").ok();
        assert_eq!(server.http_login("ann", " pä ss "), 200);
    }
    let long = "x".repeat(1025);
    for (file, reason) in [
        (&b""[..], "one line"),
        (b"\n", "one line"),
        (b"a\nb\n", "one line"),
        (long.as_bytes(), "1024"),
        (b"p\xe4ss", "UTF-8"),
    ] {
        server.shell.pipe(file, "user password ann").fails(2, &[reason]);
    }
    assert_eq!(server.http_login("ann", " pä ss "), 200);
    for name in ["''", "*", "a:b", ".."] {
        server.shell.pipe("x", &format!("user add {name}")).fails(2, &["a user's name"]);
    }
}

#[test]
fn from_afar_a_command_does_what_its_user_may_and_says_what_is_missing() {
    let server = Server::start("");
    let afar = format!("--server {}", server.http.address);
    server.shell.run(&format!("{afar} topic list")).fails(5, &["needs a user", "--user"]);
    server.shell.run(&format!("{afar} --user ann topic list")).fails(2, &["LASTWORD_PASSWORD"]);
    run_as(&server, "nobody", "topic list", "").fails(5, &["the user or the password is wrong"]);
    run_as(&server, "ann", "get t k", "").fails(5, &["permission read on topic \"t\""]);

    server.run("acl add ann write --topic t");
    run_as(&server, "ann", "produce t", "{\"key\": \"k\", \"value\": \"v\"}\n").ok();
    run_as(&server, "ann", "put t k w", "").ok();
    server.run("acl add ann read --topic t");
    server.run("acl add ann read --group team");
    for line in [
        "get t k",
        "table t",
        "history t k",
        "consume t --group team",
        "consume t --checkpoint file",
    ] {
        run_as(&server, "ann", line, "").prints(&["w"]);
    }
    for line in ["stats", "topic describe t", "group describe team"] {
        run_as(&server, "ann", line, "").prints(&["queue"]);
    }
    run_as(&server, "ann", "backup copy", "").fails(5, &["only an admin"]);
}

#[test]
fn a_backup_has_the_users_and_their_permissions() {
    let server = Server::start("");
    server.run("acl add ann read --topic t");
    run_as(&server, "root", "backup copy", "").ok();
    let restored =
        Server::start_in(Shell::new(), &format!("--dir {}", server.shell.path("copy").display()));
    restored.http.get("/v1/topics").is(401);
    restored.send("ann", "GET t/keys", "").ok();
    restored.send("ann", "PUT t/keys/k", "").is(403);
}

#[test]
fn a_server_whose_users_are_damaged_does_not_start_and_after_the_repair_admits_nobody() {
    let shell = Shell::with_topic("");
    add_user(&shell, "root --admin");
    shell.damage("stored_key");
    shell.run("serve --listen 127.0.0.1:0").fails(3, &["internal/host.access"]);
    shell.run("user list").fails(3, &["internal/host.access"]);
    shell.run("verify").fails(3, &[]);
    shell.run("put t k v").ok();

    shell.run("repair").prints(&["check \"user list\""]);
    let server = Server::start_in(shell, "");
    server.logged("has lost its users");
    server.http.get("/v1/topics").is(401);
    add_user(&server.shell, "root --admin");
    server.send("root", "GET t/keys/k", "").ok();
}

#[test]
fn a_store_opens_again_when_its_last_user_is_removed_but_not_when_their_files_go() {
    let server = Server::start("");
    ["ann", "root"].into_iter().for_each(|name| _ = server.run(&format!("user remove {name}")));
    let server = server.restart();
    server.http.get("/v1/topics").ok();

    add_user(&server.shell, "root --admin");
    drop(server.process);
    let all = tree(&server.shell.path("store/internal"));
    let is_access = |it: &&std::path::PathBuf| it.file_stem() == Some("host.access".as_ref());
    std::fs::remove_dir_all(all.iter().find(is_access).unwrap()).unwrap();
    Server::start_in(server.shell, "").http.get("/v1/topics").is(401);
}

#[test]
fn a_command_says_where_it_added_a_user_and_refuses_a_user_that_it_would_ignore() {
    let server = Server::start("");
    server.shell.pipe("x", "user add bob").prints(&["to the server of store"]);
    server.shell.pipe("x", "--dir typo user add bob").prints(&["to typo, which no server holds"]);
    server.shell.run("--user ann topic delete t").fails(2, &["--user needs --server"]);
    let in_url =
        server.shell.run(&format!("--server http://ann:s3cret@{} stats", server.http.address));
    in_url.fails(2, &["LASTWORD_PASSWORD"]);
    let as_number = server.send("root", "PUT /v1/users/eve", json!({"password": 918273645}));
    assert!(!in_url.stderr.contains("s3cret") && !as_number.is(400).text().contains("918273645"));
}

#[test]
fn users_and_entries_are_stored_as_the_format_says() {
    let user = r#"{"admin":false,"verifiers":[{"mechanism":"SCRAM-SHA-256","iterations":4096,
        "salt":"c2FsdA==","stored_key":"j6g/WnGyaq8XjXOGPyuBrruY/th+Lx2G6vXvJdaI22M=",
        "server_key":"7IoD2jeuv1GG/fuag5Gw+HB52Rc7WbNl2Ig5Xao/EvU="}],"one_password":false}"#;
    let entry = r#"{"acl":{"user":"ann","resource":"topic","name":"t","pattern":"literal","operation":"read","permission":"allow","host":null}}"#;
    let store = |shell: &Shell, rows: &[(&str, &str)]| {
        let rows =
            Vec::from_iter(rows.iter().map(|(key, value)| lastword::NewMessage::new(*key, *value)));
        shell.with_store(|store| store.host_table("access").unwrap().write(&rows).unwrap());
    };
    let shell = Shell::with_topic("");
    store(&shell, &[(r#"{"user":"ann"}"#, user), (entry, "")]);
    let server = Server::start_in(shell, "");
    server.kafka_login("SCRAM-SHA-256", "ann", &password("ann")).unwrap();
    server.send("ann", "GET t/keys", "").ok();
    server.run("acl remove ann read --topic t");
    let server = server.restart();
    server.send("ann", "GET t/keys", "").is(403);

    drop(server.process);
    store(&server.shell, &[(r#"{"role":"x"}"#, "")]);
    server.shell.run("serve --listen 127.0.0.1:0").fails(5, &["a later release"]);
}

#[test]
fn beyond_loopback_every_listener_needs_tls_and_a_user_unless_it_is_told_otherwise() {
    let shell = Shell::new();
    tls::write_certificate(&shell, "");
    let with_tls = "--tls-cert cert.pem --tls-key key.pem";
    let serve = |listener: &str, flags: &str| {
        let own = if listener == "--listen" { "" } else { "--listen 127.0.0.1:0" };
        shell.run(&format!("serve {own} {listener} {ELSEWHERE} {flags}"))
    };
    for listener in ["--listen", "--http", "--metrics"] {
        serve(listener, "").fails(2, &["lacks TLS", "and a user", "--insecure"]);
        serve(listener, with_tls).fails(2, &["lacks a user", "user add"]);
        serve(listener, "--insecure").fails(5, &["read and delete everything", "cannot listen"]);
    }
    assert!(!shell.path("store").exists());
    add_user(&shell, "root --admin");
    serve("--http", "").fails(2, &["lacks TLS (--tls-cert and --tls-key);"]);
    serve("--http", with_tls).fails(5, &["cannot listen"]);
}

#[test]
fn the_files_of_the_users_are_closed_to_other_users_of_the_machine() {
    use std::os::unix::fs::PermissionsExt;
    let shell = Shell::new();
    add_user(&shell, "root --admin");
    for path in tree(&shell.path("store")) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}
