//! `--max-memory-bytes`: what HTTP clients can make the server hold, and who is served meanwhile.

use std::thread;

use lastword::{NewMessage, Store, TopicConfig};

use super::*;

/// Creates `t` with the keys 0, 1 and so on, whose values have `size` bytes.
pub fn fill(store: &Store, rows: usize, size: usize) {
    let config = TopicConfig::default().max_message_bytes(32 << 20);
    let (topic, value) = (store.create_topic("t", config).unwrap(), "v".repeat(size));
    let keys = Vec::from_iter((0..rows).map(|key| key.to_string()));
    topic
        .append_batch(&Vec::from_iter(keys.iter().map(|key| NewMessage::new(key, &value))))
        .unwrap();
}

#[test]
fn large_requests_of_every_kind_all_finish_under_the_smallest_budget() {
    let server = Server::prepared("--max-memory-bytes=1MiB", |store| fill(store, 4, 400_000));
    let value = &"w".repeat(400_000);
    let request = |client: &Client, n: usize| {
        let message = json!({"topic": (n % 7 == 2).then_some("t"), "key": n % 4, "value": value});
        match n % 7 {
            0 => drop(client.set(&(n % 4).to_string(), value)),
            1 => client.append(&[message]),
            2 => drop(client.post("/v1/transactions", json!({"writes": [message]})).json()),
            3 => assert_eq!(client.value("1").unwrap().len(), value.len()),
            4 => assert_eq!(client.get("t/keys?limit=2").rows().len(), 2),
            5 => assert_eq!(client.post("t/lookup", "key=2").json()["key"], "2"),
            _ => assert_eq!(client.get("t/messages?limit=2").rows().len(), 2),
        }
    };
    thread::scope(|scope| {
        for (first, client) in (0..14).map(|n| (n, server.another())) {
            scope.spawn(move || (first..first + 7).for_each(|n| request(&client, n)));
        }
        (0..5).for_each(|_| assert!(server.fetch_by_kafka().len() > 400_000));
    });
    server.await_metric("memory_bytes", |it| it == 0);
    assert_eq!(server.metric("memory_waiters"), 0);
}

#[test]
fn responses_that_nobody_reads_stay_within_the_budget_and_give_way() {
    let server = Server::prepared("--max-memory-bytes=64MiB", |store| fill(store, 1, 8 * MIB));
    let stall = |target| Socket::request(&server, &format!("GET /v1/topics/t/{target}"), &[]);
    let mut stalled = Vec::from_iter(["keys/0", "lookup?key=0", "messages", "keys/0"].map(stall));
    server.await_metric("memory_waiters", |it| it > 0);
    server.set("small", "v");
    assert_eq!(server.value("small").as_deref(), Some("v"));

    stalled.iter_mut().for_each(|socket| _ = socket.head().ok());
    assert_eq!(server.get("t/keys/0").ok().body.len(), 8 * MIB);
    assert!(server.fetch_by_kafka().len() > 8 * MIB);
    assert!(server.metric("http_connections_dropped_total") > 0);
    drop(stalled);
    server.await_metric("memory_bytes", |it| it == 0);
}

#[cfg(target_os = "linux")]
#[test]
fn many_clients_that_stall_cannot_make_the_process_grow() {
    let server = Server::prepared("--max-memory-bytes=32MiB", |store| fill(store, 20, 900_000));
    let stall = |target| Socket::request(&server, &format!("GET /v1/topics/t/{target}"), &[]);
    let targets = ["messages", "keys", "history/3", "lookup?key=7", "keys/9"];
    let mut stalled = Vec::from_iter(targets.into_iter().cycle().take(200).map(stall));
    for _ in 0..100 {
        stalled.push(Socket::request(
            &server,
            "PUT /v1/topics/t/keys/k",
            &["Content-Length: 900000"],
        ));
        stalled.last_mut().unwrap().write([0; 60_000]);
    }
    server.await_metric("http_connections_dropped_total", |it| it > 0);
    server.set("small", "v");
    // Unbounded, they would take 800 MiB. The rest is the program and its connections.
    let held = server.process_bytes("RssAnon");
    assert!(held < (32 + 48) * MIB, "it took {} MiB", held / MIB);
    drop(stalled);
    server.await_metric("memory_bytes", |it| it == 0);
}

#[test]
fn a_body_that_stalls_gives_its_memory_to_one_that_waits_and_is_told_why() {
    let server = Server::start("--max-memory-bytes=4MiB");
    server.create("t", json!({}));
    let mut stalled =
        Socket::request(&server, "PUT /v1/topics/t/keys/k", &["Content-Length: 900000"]);
    stalled.write([0; 20_000]);
    server.await_metric("memory_bytes", |it| it > 0);
    server.set("k", vec![b'v'; 900_000]);
    stalled.reply().problem(408, "interrupted", &["--max-memory-bytes"]);
    server.await_metric("memory_bytes", |it| it == 0);
}
