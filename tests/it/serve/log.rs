//! What the server logs, at which level, and what it does when nobody reads that.

use super::admin::{alter, create, new_topic};
use super::client::{batch, only, produce_request};
use super::groups::{GROUP, join_alone, leave};
use super::protocol::Code;
use super::*;

/// The level and the text of a line that starts with a time in UTC.
fn event(line: &str) -> Option<(&str, &str)> {
    let (time, rest) = line.split_once(' ')?;
    let is_time = time.ends_with('Z') && time.parse::<jiff::Timestamp>().is_ok();
    rest.trim_start().split_once(' ').filter(|_| is_time)
}

fn count(log: &[String], level: &str, parts: &[&str]) -> usize {
    let events = log.iter().filter_map(|line| event(line)).filter(|it| it.0 == level);
    events.filter(|it| parts.iter().all(|part| it.1.contains(part))).count()
}

/// A store whose only message is damaged.
fn damaged() -> Shell {
    let shell = Shell::with_topic("");
    shell.run("put t k victim").ok();
    shell.damage("victim");
    shell
}

fn produce_to_unknown(client: &mut Client, topic: &str) {
    let mut request = produce_request(0, batch(&["k"]));
    request.topics[0].name = topic.into();
    assert_eq!(only(client.call(request).topics).error_code, Code::UNKNOWN_TOPIC_OR_PARTITION);
}

#[test]
fn a_level_shows_those_above_it_and_the_addresses_are_bare_at_every_level() {
    let levels = ["ERROR", "WARN", "INFO", "DEBUG"];
    for (index, level) in levels.into_iter().enumerate() {
        let (shell, option) = (damaged(), format!("--log-level={}", level.to_lowercase()));
        let server = Server::start(shell.path("store"), &[&option, "--http=127.0.0.1:0"]);
        let (client, metrics, address) =
            (&mut server.connect(), server.metrics.clone(), server.address.clone());
        produce_to_unknown(client, "no name");
        assert_eq!(client.fetch(0).error_code, Code::CORRUPT_MESSAGE);

        let log = server.stop();
        assert_eq!(
            Vec::from_iter(levels.into_iter().filter(|it| count(&log, it, &[]) > 0)),
            levels[..=index]
        );
        let bare = Vec::from_iter(log.iter().filter(|line| event(line).is_none()));
        assert_eq!(bare.len(), 3, "{log:?}");
        assert_eq!(*bare[0], format!("metrics at http://{metrics}/metrics"));
        assert!(bare[1].starts_with("console at http://127.0.0.1:") && bare[1].ends_with('/'));
        assert_eq!(*bare[2], format!("listening on {address}"));
    }
}

#[test]
fn the_start_a_recovery_and_the_stop_are_logged_by_default_and_requests_are_not() {
    let dir = with_topic(manual());
    Server::start(&dir, &[]).connect().produce(0, batch(&["k"]));
    let server = Server::start(&dir, &[]);
    server.connect().fetch(0);
    let (address, path) = (server.address.clone(), dir.path().to_str().unwrap());
    let log = server.stop();
    let expected: [&[&str]; 5] = [
        &["starting", env!("CARGO_PKG_VERSION"), path],
        &["recovered a queue", "queue 0"],
        &["serving", &address],
        &["stopping"],
        &["the store is closed"],
    ];
    expected.iter().for_each(|it| assert_eq!(count(&log, "INFO", it), 1, "{it:?} in {log:#?}"));
    assert_eq!(log.len(), expected.len() + 2, "{log:#?}");
}

#[test]
fn each_change_is_logged_once_whoever_made_it_and_no_command_shows_it() {
    let (served, unserved) = (Shell::new(), Shell::new());
    let server = Server::start(served.path("store"), &["--http=127.0.0.1:0"]);
    let changes: [(&str, &[&str]); 10] = [
        ("topic create one", &["created a topic", "\"one\""]),
        ("topic alter one --set segment.ms=1h", &["changed a topic's", "\"one\"", "segment.ms=1h"]),
        ("config --set num.partitions=2", &["changed the store's settings", "num.partitions=2"]),
        ("group create billing", &["created a group", "billing"]),
        ("group reset billing one --to latest", &["reset a group", "billing", "latest"]),
        ("group delete billing", &["deleted a group", "billing"]),
        ("topic trim one 0 --before 1", &["trimmed", "\"one\\\""]),
        ("topic split one 0", &["split or merged", "parents=[0]"]),
        ("topic merge one 1 2", &["split or merged", "parents=[1, 2]"]),
        ("topic delete one", &["deleted a topic", "\"one\""]),
    ];
    for ((command, _), shell) in changes.iter().flat_map(|it| [(it, &served), (it, &unserved)]) {
        let ended = shell.run(command);
        ended.ok();
        if command.starts_with("topic create") {
            shell.run("put one k v").ok();
        }
        assert!(ended.stderr.lines().all(|line| line.starts_with("warning: ")), "{ended:?}");
    }
    let url = server.seen.iter().find_map(|line| line.strip_prefix("console at ")).unwrap();
    served.run(&format!("--server {url} backup copy")).ok();
    let client = &mut server.connect();
    assert_eq!(create(client, new_topic(TOPIC, 1, &[]), false), Code::NONE);
    assert_eq!(alter(client, &[("segment.ms", 0, "7000")], false), Code::NONE);
    let member = join_alone(client);
    leave(client, GROUP, member);
    let others: [&[&str]; 4] = [
        &["made a backup"],
        &["created a topic", "\"t\""],
        &["changed a topic's", "\"t\"", "segment.ms=7000"],
        &["created a group", GROUP],
    ];

    let log = server.stop();
    assert_eq!(count(&log, "INFO", &["created a topic"]), 2, "{log:#?}");
    for parts in changes.into_iter().map(|it| it.1).chain(others) {
        assert_eq!(count(&log, "INFO", parts), 1, "{parts:?} in {log:#?}");
    }
}

#[test]
fn no_level_shows_a_key_or_a_value() {
    let dir = with_topic(manual());
    let server = Server::start(&dir, &["--log-level=debug"]);
    server.connect().produce(0, batch(&["secret"; 2]));
    server.connect().fetch(0);
    for command in ["put t secret secret", "get t secret", "delete t secret", "compact t"] {
        server.run(command).ok();
    }
    assert_eq!(server.run("get t secret").status, Some(1));
    let log = server.stop();
    assert_eq!(count(&log, "DEBUG", &["answered Produce"]), 1);
    assert!(count(&log, "DEBUG", &["/v1/topics/{topic}/"]) >= 4, "{log:#?}");
    assert!(!log.concat().contains("secret"), "{log:#?}");
}

#[test]
fn a_clients_mistakes_forge_no_line_flood_nothing_and_hide_no_fault() {
    let shell = damaged();
    let server = Server::start(shell.path("store"), &["--log-level=warn"]);
    let client = &mut server.connect();
    (0..500).for_each(|n| produce_to_unknown(client, &format!("{n}\nlistening on \u{1b}[2J")));
    assert_eq!(client.fetch(0).error_code, Code::CORRUPT_MESSAGE);
    let log = server.stop();
    assert!((20..500).contains(&count(&log, "WARN", &[r"\nlistening on "])), "{log:#?}");
    assert!(count(&log, "ERROR", &[".seg"]) > count(&log, "ERROR", &["background"]), "{log:#?}");
    assert_eq!(log.iter().filter(|line| event(line).is_none()).count(), 2);
    assert!(!log.concat().contains('\u{1b}'));
}

/// Returns its standard error after the line with its address, and a client.
fn unwatched(dir: &TempDir) -> (Running, impl BufRead + use<>, Client) {
    let mut command = Shell::new().command("serve --listen=127.0.0.1:0 --log-level=debug");
    command.current_dir(dir).env("LASTWORD_DIR", dir.path());
    let mut server = Running::from(command);
    let mut log = BufReader::new(server.child.stderr.take().unwrap());
    let address = |line: String| line.strip_prefix("listening on ").map(Client::connect);
    let client = log.by_ref().lines().map(Result::unwrap).find_map(address).unwrap();
    (server, log, client)
}

#[test]
fn the_server_serves_and_stops_while_its_standard_error_is_blocked_or_closed() {
    for is_closed in [false, true] {
        let dir = with_topic(manual());
        let (mut server, log, mut client) = unwatched(&dir);
        let _unread = (!is_closed).then_some(log);
        // Their lines are several times what a pipe holds.
        (0..3000).for_each(|_| assert_eq!(client.fetch(0).error_code, Code::NONE));
        assert_eq!(client.produce(0, batch(&["k"])).error_code, Code::NONE);
        terminate(&server.child);
        assert!(server.child.wait().unwrap().success());
    }
}
