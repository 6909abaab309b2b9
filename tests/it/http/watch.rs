//! A table's values and changes as server-sent events, and resuming them.

use std::collections::BTreeSet;
use std::thread;

use super::watcher::Watcher;
use super::*;

#[test]
fn a_watch_gives_the_values_of_its_prefix_and_then_their_changes() {
    let server = Server::with_topic(json!({}));
    for (key, value) in [("db/a", "old"), ("db/a", "1"), ("other", "x"), ("db/gone", "x")] {
        server.set(key, value);
    }
    server.delete("t/keys/db/gone").ok();
    let mut watch = Watcher::open(&server, "prefix=db/");
    assert_eq!(watch.catch_up(), ["put db/a 1"]);

    server.set("other", "y");
    server.set("db/b", "two\n\nevent: lines");
    assert_eq!(watch.next(), "put db/b two\n\nevent: lines");
    server.delete("t/keys/db/b").ok();
    assert_eq!(watch.next(), "removed db/b deleted");
    server.set("db/c?ttl=500ms", "3");
    assert_eq!([watch.next(), watch.next()], ["put db/c 3", "removed db/c expired"]);
    server.post("t/queues/0/trim", json!({"before": 2})).ok();
    assert_eq!(watch.next(), "removed db/a trimmed");
}

#[test]
fn a_watch_that_does_not_follow_ends_after_caught_up_and_can_be_resumed() {
    let server = Server::with_topic(json!({"queues": 2}));
    server.set("a", "1");
    let mut watch = Watcher::open(&server, "follow=false");
    assert_eq!(watch.catch_up(), ["put a 1"]);
    assert!(watch.try_next().unwrap().is_none());

    server.post("t/queues/0/split", "").ok();
    server.delete("t/keys/a").ok();
    let mut by_parameter = Watcher::open(&server, &format!("last_event_id={}", watch.last_id));
    assert_eq!(by_parameter.catch_up(), ["removed a deleted"]);
    // A browser that reconnects keeps its URL, and sends the newer id in the header.
    by_parameter.resume(&server, &format!("last_event_id={}", watch.last_id));
    assert!(by_parameter.catch_up().is_empty());
}

#[test]
fn a_watch_resumes_from_each_of_the_first_values() {
    let server = Server::with_topic(json!({"queues": 3}));
    server.append(&history(40, 12));
    for seen in 1..=6 {
        let mut watch = Watcher::open(&server, "");
        (0..seen).for_each(|_| assert!(watch.next().starts_with("put")));
        let first = watch.table.keys().next().unwrap().clone();
        server.delete(&format!("t/keys/{first}")).ok();
        server.set(&format!("new-{seen}"), "v");
        watch.resume(&server, "");
        watch.catch_up();
        assert_eq!(watch.table, server.table());
    }
}

/// Writes to keys of its own until the server dies. Returns the changes that were acknowledged.
fn write_until_killed(client: &Client, name: String) -> Vec<String> {
    let write = |n: usize| {
        let (key, value) = (format!("{name}-{}", n % 7), format!("{name}-{n}"));
        let (method, event) = match n % 5 {
            4 => ("DELETE", format!("removed {key} deleted")),
            _ => ("PUT", format!("put {key} {value}")),
        };
        let response = client.try_open(method, &format!("t/keys/{key}"), &[], value.as_bytes());
        (response.ok()?.status() == 200).then_some(event)
    };
    (0..).map_while(write).collect()
}

#[test]
fn a_watch_that_is_cut_by_a_kill_resumes_with_nothing_missed() {
    let mut server = Server::with_topic(json!({"queues": 4}));
    let mut watch = Watcher::open(&server, "");
    watch.catch_up();
    let mut random = fastrand::Rng::with_seed(11);
    for round in 0..5 {
        let names = [0, 1, 2].map(|writer| format!("w{round}{writer}"));
        let writers = names.clone().map(|name| {
            let client = server.another();
            thread::spawn(move || write_until_killed(&client, name))
        });
        let mut events = Vec::from_iter((0..random.usize(20..200)).map(|_| watch.next()));
        server = Server::start_in(server.kill(), "");
        watch.resume(&server, "");
        events.extend(watch.catch_up());

        for (name, writer) in names.iter().zip(writers) {
            let written = writer.join().unwrap();
            for key in (0..7).map(|n| format!(" {name}-{n} ")) {
                let of_key = |all: &[String]| {
                    Vec::from_iter(all.iter().filter(|it| it.contains(&key)).cloned())
                };
                let (seen, written) = (of_key(&events), of_key(&written));
                // The last write may have been stored and not acknowledged.
                assert!(seen.starts_with(&written) && seen.len() <= written.len() + 1, "{seen:?}");
            }
        }
        assert_eq!(watch.table, server.table());
    }
}

#[test]
fn a_watch_that_is_cut_by_a_kill_among_its_first_values_misses_nothing() {
    let mut server = Server::with_topic(json!({"queues": 4}));
    let row = |key| json!({"key": format!("row-{key}"), "value": "v".repeat(20_000)});
    server.append(&Vec::from_iter((0..600).map(row)));
    let mut watch = Watcher::open(&server, "");
    for round in 0..3 {
        let client = server.another();
        let writer = thread::spawn(move || write_until_killed(&client, format!("w{round}")));
        (0..50).for_each(|_| assert_ne!(watch.next(), "caught-up"));
        for key in watch.table.keys().filter(|key| key.starts_with("row")).step_by(9) {
            server.delete(&format!("t/keys/{key}")).ok();
        }
        server = Server::start_in(server.kill(), "");
        writer.join().unwrap();
        server.compact();
        watch.resume(&server, "");
    }
    watch.catch_up();
    assert!(watch.table == server.table());
}

#[test]
fn a_position_that_is_lost_is_410_and_an_id_of_something_else_is_400() {
    let server = Server::with_topic(json!({"set": {"delete.retention.ms": 0}}));
    server.set("k", "v");
    let mut watch = Watcher::open(&server, "follow=false");
    watch.catch_up();
    let resume = |query, id: &str| {
        server.send("GET", &format!("t/watch?follow=false{query}"), &[("last-event-id", id)], "")
    };
    resume("&prefix=k", &watch.last_id).invalid(&["prefix"]);
    resume("", "7 days").invalid(&["id"]);
    resume("", &watch.last_id[..20]).invalid(&[]);

    server.delete("t/keys/k").ok();
    while server.compact()["messages"] != 0 {}
    resume("", &watch.last_id).problem(410, "position_lost", &[]);
    server.delete("t").is(204);
    server.create("t", json!({}));
    resume("", &watch.last_id).problem(410, "position_lost", &[]);
}

#[test]
fn ids_do_not_dominate_a_watch_of_thousands_of_queues() {
    let server = Server::with_topic(json!({"queues": 2000, "set": {"durability": "buffered"}}));
    let messages = history(600, 500);
    server.append(&messages[..300]);
    let first = server.get("t/watch?follow=false").ok().text();
    let bytes =
        |field| first.lines().filter(|it| it.starts_with(field)).map(str::len).sum::<usize>();
    assert!(bytes("id: ") < 3 * bytes("data: "), "{} bytes of ids", bytes("id: "));

    let mut watch = Watcher::open(&server, "");
    watch.catch_up();
    server.append(&messages[300..]);
    let keys = BTreeSet::from_iter(column(&messages[300..], "key"));
    (0..keys.len() / 2).for_each(|_| drop(watch.next()));
    watch.stream =
        server.stream("POST", "t/watch", &[], &format!("last_event_id={}", watch.last_id));
    watch.catch_up();
    assert_eq!(watch.table, replay(&messages));
}

#[test]
fn a_watch_ends_with_an_error_when_its_topic_is_deleted_or_the_server_stops() {
    let server = Server::with_topic(json!({}));
    let mut watch = Watcher::open(&server, "");
    watch.catch_up();
    server.delete("t").is(204);
    assert_eq!(watch.next(), "error not_found");
    assert!(watch.try_next().is_err());

    server.create("t", json!({}));
    let mut watch = Watcher::open(&server, "");
    watch.catch_up();
    server.stop();
    assert_eq!(watch.next(), "error closed");
    assert!(watch.try_next().is_err());
}
