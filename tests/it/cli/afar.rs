//! `--server`: addresses, servers that fail, their limits, and downloading a backup.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::harness::{FILLED, Shell, history, lines, replay, tree, wait_until};
use super::mocks::{self, Fault};
use super::modes::Mode;

/// One command for each form of answer.
const COMMANDS: [&str; 9] = [
    "topic create t",
    "topic list",
    "put t k v",
    "get t k",
    "table t",
    "consume t",
    "compact t",
    "verify",
    "backup copy",
];

fn filled() -> Shell {
    let shell = Mode::Remote.with_topic("");
    shell.fill();
    shell
}

fn has_staged_backup(shell: &Shell) -> bool {
    let mut entries = fs::read_dir(shell.path("store")).unwrap();
    entries.any(|entry| entry.unwrap().file_name().to_str().unwrap().starts_with("backup-"))
}

#[test]
fn an_address_is_a_host_and_a_port_with_or_without_http() {
    let shell = Mode::Remote.with_topic("");
    let address = shell.server_address();
    for url in [address.clone(), format!("http://{address}/")] {
        assert_eq!(shell.run(&format!("topic list --server {url}")).ok(), "t\n");
    }
    let bad = ["''", "http://", "/v1", "ftp://@", "http://@/v1", "http://@/?a", "http://@x"];
    for url in bad.map(|url| url.replace('@', &address)) {
        shell.run(&format!("--server {url} topic list")).fails(2, &["--server", "serve --http"]);
    }
    shell.run(&format!("--server u@{address} topic list")).fails(2, &["--user"]);
}

#[test]
fn a_server_that_cannot_be_reached_is_status_5_and_no_store_takes_its_place() {
    // It keeps the port from other tests, and does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (shell, url) = (Shell::new(), format!("http://{}", socket.local_addr().unwrap()));
    for line in COMMANDS.iter().chain(&["config"]) {
        shell.run(&format!("--server {url} {line}")).fails(5, &["cannot reach", &url]);
    }
    assert_eq!(tree(&shell.path("")).len(), 1);
}

#[test]
fn another_programs_answer_is_never_taken_for_a_result() {
    let http = |status: &str, kind: &str, body: &str| {
        let length = body.len();
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n{body}"
        )
    };
    let answers = [
        http("200 OK", "text/html", "<html>\n"),
        http("200 OK", "text/plain", ""),
        http("200 OK", "application/json", "{}"),
        http("404 Not Found", "text/html", "<html>\n"),
        "220 ready for mail\r\n".to_owned(),
    ];
    let shell = Shell::new();
    for url in answers.map(mocks::answering) {
        for line in COMMANDS {
            let ended = shell.run(&format!("--server {url} {line}"));
            ended.fails(5, &[&url, "is not lastword's"]);
            assert_eq!(ended.stdout, b"", "{line}");
        }
    }
    let empty = |kind| mocks::answering(http("200 OK", kind, ""));
    shell.run(&format!("--server {} put t k v", empty("application/jsonl"))).fails(5, &["0 lines"]);
    shell.run(&format!("--server {} backup b", empty("application/x-tar"))).fails(5, &["whole"]);
}

#[test]
fn commands_that_need_a_directory_refuse_a_server() {
    let shell = Mode::Remote.with_topic("");
    for line in ["repair", "repair --dry-run", "serve --listen 127.0.0.1:0", "bench", "demo"] {
        shell.run(line).fails(2, &["--server does not apply"]);
    }
    shell.run("repair t").fails(2, &["stop the server"]);
}

#[test]
fn a_read_that_the_servers_end_cuts_short_is_status_5_after_whole_lines() {
    let shell = filled();
    for signal in ["KILL", "TERM"] {
        let readers = ["table t", "consume t", "consume t --checkpoint place"].map(|line| {
            let mut reader = shell.start(line);
            reader.row();
            reader
        });
        let mut server = shell.take_server().unwrap();
        server.process.send_signal(signal);
        server.process.child.wait().unwrap();
        let printed = readers.map(|mut reader| {
            let ended = reader.wait();
            ended.fails(5, &["the server"]);
            assert!(!ended.stderr.contains("may or may not") && ended.printed().len() < FILLED - 1);
            1 + ended.printed().len() as u64
        });
        shell.start_server();
        assert!(shell.run("consume t --checkpoint place --max 1").offsets()[0] <= printed[2]);
        fs::remove_file(shell.path("place")).unwrap();
    }
}

#[test]
fn a_follower_is_told_that_its_server_has_ended() {
    let shell = Mode::Remote.with_topic("");
    shell.run("put t k v").ok();
    for (signal, cause) in [("KILL", "lost the connection"), ("TERM", "the server is stopping")] {
        let mut follower = shell.start("consume t --follow");
        follower.row();
        shell.signal_server(signal);
        follower.wait().fails(5, &[cause]);
        shell.take_server().unwrap().process.child.wait().unwrap();
        shell.start_server();
    }
}

#[test]
fn a_write_whose_answer_is_lost_may_or_may_not_have_been_made() {
    let shell = Mode::Remote.with_topic("");
    let through = |marker| mocks::relay(shell.server_address(), marker, Fault::Cut);
    shell.write("in", lines(&history(30, 1000)));
    let produce = format!("--server {} produce t in --batch 10 --acks", through("\"offset\":15"));
    let ended = shell.run(&produce);
    ended.fails(5, &["lines 11 to 20", "may or may not", "stored 10 messages before that"]);
    assert_eq!((ended.printed().len(), shell.total("end")), (10, 20));

    let url = through("HTTP/1.1");
    shell.run(&format!("--server {url} put t k v")).fails(5, &[&url, "may or may not"]);
    for line in ["get t k", "table t", "verify", "backup copy"] {
        let ended = shell.run(&format!("--server {url} {line}"));
        ended.fails(5, &["lost the connection"]);
        assert!(!ended.stderr.contains("may or may not"), "{line}");
    }
}

#[test]
fn consume_stops_at_the_end_as_it_was_though_the_server_has_not_sent_that_yet() {
    let shell = filled();
    let mut reader = shell.start("consume t");
    reader.row();
    shell.run("put t k late").ok();
    assert_eq!(reader.wait().offsets(), Vec::from_iter(1..FILLED as u64));
}

#[test]
fn a_pipe_may_be_silent_for_longer_than_the_servers_idle_timeout() {
    let shell = Shell::in_mode(Mode::Remote, "--idle-timeout 2s");
    shell.run("topic create t").ok();
    let url = mocks::delaying_closes(shell.server_address());
    let mut producer = shell.start(&format!("--server {url} produce t --acks"));
    for offset in 0..2 {
        // This is idle for as long as the producer's connection, which the server closes too.
        TcpStream::connect(shell.server_address()).unwrap().read_to_end(&mut Vec::new()).unwrap();
        producer.send(&lines(&history(1, 1)));
        assert_eq!(producer.row()["offset"], offset);
    }
    producer.wait().ok();
}

#[test]
fn a_batch_above_the_request_limit_is_sent_in_parts_and_a_message_above_it_is_a_bad_line() {
    let shell = Shell::in_mode(Mode::Remote, "--max-request-bytes 16KiB");
    shell.run("topic create t").ok();
    let (good, large) = (history(5000, 500), json!({"key": "k", "value": "v".repeat(900_000)}));
    shell.write("in", lines(&[&good[..], &[large], &good[..1]].concat()));
    let ended = shell.run("produce t in --acks");
    ended.fails(2, &["line 5001", "--max-request-bytes", "stored 5,000 messages"]);
    assert!(ended.printed().iter().map(|ack| &ack["offset"]).eq(0..5000));
    assert_eq!(shell.table(), replay(&good));

    // The limit is not for the store's own socket.
    shell.run("--dir store produce t in").ok();
}

#[test]
fn a_downloaded_backup_equals_the_store_and_is_its_owners_alone() {
    let shell = Mode::Remote.with_topic("--queues 3 --set segment.bytes=2KiB");
    shell.pipe(lines(&history(600, 50)), "produce t --batch 50").ok();
    let long = "x".repeat(249);
    for step in ["topic split t 0", "consume t --group billing --max 70", "compact t"] {
        shell.run(step).ok();
    }
    shell.run(&format!("topic create {long}")).ok();
    shell.run(&format!("put {long} k v")).ok();
    shell.run("backup made/copy").prints(&["backed up 2 topics into made/copy"]);
    let reads = ["consume t", "topic describe t", "group list --json", "config", "topic list"];
    for line in reads.into_iter().chain([&*format!("table {long}")]) {
        assert_eq!(shell.run(&format!("--dir made/copy {line}")).ok(), shell.run(line).ok());
    }
    for path in tree(&shell.path("made")) {
        let mode = fs::metadata(&path).unwrap().permissions().mode() & 0o777;
        assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?} has {mode:o}");
    }

    let before = tree(&shell.path("made"));
    shell.run("backup made").fails(2, &["not empty"]);
    shell.run("backup made/copy/inner").fails(2, &["inside the store"]);
    assert_eq!(tree(&shell.path("made")), before);
    wait_until(|| !has_staged_backup(&shell));
}

#[test]
fn a_download_that_is_interrupted_or_cut_leaves_nothing_on_either_side() {
    let shell = filled();
    let download = |fault| {
        let url = mocks::relay(shell.server_address(), "vvvvvvvv", fault);
        shell.start(&format!("--server {url} backup copy"))
    };
    let assert_nothing_is_left = || {
        assert_eq!(tree(&shell.path("copy")), [shell.path("copy")]);
        wait_until(|| !has_staged_backup(&shell));
    };
    let mut stalled = download(Fault::Stall);
    let is_segment = |path: &std::path::PathBuf| path.extension() == Some("seg".as_ref());
    wait_until(|| tree(&shell.path("copy")).iter().any(is_segment));
    assert!(has_staged_backup(&shell));
    stalled.signal("INT").fails(5, &["interrupted"]);
    assert_nothing_is_left();

    download(Fault::Cut).wait().fails(5, &["cannot back up into copy", "lost the connection"]);
    assert_nothing_is_left();
}
