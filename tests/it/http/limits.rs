//! Each limit on a request or a connection, and its refusal.

use super::*;

const PUT: &str = "PUT /v1/topics/t/keys/k";

fn start(options: &str) -> Server {
    let server = Server::start(options);
    server.another().create("t", json!({}));
    server
}

#[test]
fn a_body_is_taken_up_to_the_limit_whether_it_is_declared_or_chunked() {
    for limit in [1000, 300_000] {
        let server = start(&format!("--max-request-bytes={limit}"));
        let chunked = |size| {
            let mut socket = Socket::request(&server, PUT, &["Transfer-Encoding: chunked"]);
            vec![b'c'; size].chunks(7000).for_each(|chunk| _ = socket.write_chunk(chunk));
            socket.write_chunk(b"").reply()
        };
        server.set("k", vec![b'd'; limit]);
        chunked(limit).ok();
        // The client sends all of a large body before it reads, and must still see the refusal.
        let declared = |size| server.another().put("t/keys/k", vec![0; size]);
        for reply in [chunked(limit + 1), chunked(8 * MIB), declared(limit + 1), declared(8 * MIB)]
        {
            reply.problem(413, "too_large", &[&limit.to_string(), "--max-request-bytes"]);
        }
        let mut endless = Socket::request(&server, PUT, &["Content-Length: 999999999999999"]);
        endless.reply().problem(413, "too_large", &[]);
        assert_eq!(server.value("k"), Some("c".repeat(limit)));
        server.await_metric("memory_bytes", |it| it == 0);
    }
}

#[test]
fn what_a_body_holds_is_limited_too() {
    let server = start("");
    server.put("t/keys/k", vec![0; MIB]).problem(413, "too_large", &["max.message.bytes"]);
    server.post("t/messages", "{}".repeat(200_000)).problem(413, "too_large", &["131072 messages"]);
    let deep = format!(r#"{{"key":"k","value":{}{}}}"#, "[".repeat(5000), "]".repeat(5000));
    server.post("t/messages", deep).invalid(&["nested"]);
    server.post("t/watch", format!("prefix={}", "k".repeat(MIB))).problem(
        413,
        "too_large",
        &["prefix"],
    );
    server.post("t/keys", "&".repeat(1000)).invalid(&["too many"]);
    let settings = json!({"unset": vec![""; 10_000]});
    server.another().patch("t", settings).problem(413, "too_large", &["16384"]);
}

#[test]
fn a_head_that_is_too_large_is_refused_with_the_reason() {
    let server = start("");
    for size in [61 << 10, 70 << 10, MIB] {
        let long = "k".repeat(size);
        let reply = Socket::request(&server, &format!("GET /v1/topics/t/keys/{long}"), &[]).reply();
        reply.problem(if size < MIB { 414 } else { 431 }, "too_large", &["61440", "POST"]);
        let reply =
            Socket::request(&server, "GET /v1/topics", &[&format!("Cookie: {long}")]).reply();
        reply.problem(431, "too_large", &["61440"]);
    }
    let reply = Socket::request(&server, "GET /v1/topics", &["X: y"; 101]).reply();
    reply.problem(431, "too_large", &["100 headers"]);
}

#[test]
fn each_connection_over_the_limit_is_told_so_and_a_command_still_gets_through() {
    let server = start("--max-connections=3");
    server.await_metric("http_connections", |it| it == 0);
    let health = || Socket::request(&server, "GET /healthz", &[]);
    let mut open = [health(), health(), health()];
    open.iter_mut().for_each(|socket| _ = socket.reply().ok());

    // Neither a burst nor clients that say nothing keep the others from their answer.
    let mut silent = Vec::from_iter((0..5).map(|_| Socket::connect(&server)));
    for mut socket in Vec::from_iter((0..50).map(|_| health())).into_iter().chain(silent.drain(..))
    {
        let reply = socket.reply();
        reply.problem(503, "in_use", &["--max-connections"]);
        assert_eq!(reply.header("retry-after"), Some("1"));
    }
    assert_eq!(server.metric("http_connections_refused_total"), 55);
    server.shell.run("put t k v").ok();
    drop(open);
    server.await_metric("http_connections", |it| it == 0);
    assert_eq!(server.value("k").as_deref(), Some("v"));
}

#[test]
fn a_slow_request_is_408_and_an_idle_connection_is_closed_but_a_quiet_watch_is_not() {
    let server = start("--idle-timeout=1s");
    let mut watch = server.stream("GET", "t/watch", &[], "");
    let (mut silent, mut used) =
        (Socket::connect(&server), Socket::request(&server, "GET /healthz", &[]));
    let (mut head, mut body) =
        (Socket::connect(&server), Socket::request(&server, PUT, &["Content-Length: 9"]));
    head.write("GET /healthz HTTP/1.1\r\nHost: loc");
    body.write("part");
    assert_eq!(used.reply().ok().header("keep-alive"), Some("timeout=1"));
    for socket in [&mut head, &mut body] {
        socket.reply().problem(408, "interrupted", &["--idle-timeout"]);
    }
    [&mut silent, &mut used, &mut head, &mut body].into_iter().for_each(Socket::expect_end);

    server.another().set("k", "late");
    while !watch.line().unwrap().unwrap().contains("late") {}
}

#[test]
fn a_client_that_takes_no_response_is_cut_off_when_its_time_is_up() {
    let server = Server::prepared("--idle-timeout=1s", |store| memory::fill(store, 400, 50_000));
    let mut socket = Socket::request(&server, "GET /v1/topics/t/keys", &[]);
    server.await_metric("http_connections_dropped_total", |it| it == 1);
    assert!(!socket.reply().is_whole);
    server.await_metric("memory_bytes", |it| it == 0);
}

#[test]
fn watches_and_consumers_are_refused_beyond_their_share_and_give_it_back() {
    let server = Server::start("--max-memory-bytes=8MiB");
    // With no retention, its watches need no more than those of a compacted topic.
    server.create_by_kafka();
    let watch = || Socket::request(&server, "GET /v1/topics/t/watch", &[]);
    let admit = |mut socket: Socket| (socket.head().status == 200).then_some(socket);
    let open = Vec::from_iter(std::iter::repeat_with(watch).map_while(admit).take(100));
    assert_eq!((open.len(), server.metric("http_streams")), (15, 15));
    for target in ["t/watch", "t/consume"] {
        let reply = server.get(target);
        reply.problem(503, "in_use", &["--max-memory-bytes"]);
        assert_eq!(reply.header("retry-after"), Some("1"));
    }
    server.set("k", "v");
    assert_eq!(server.table().len(), 1);

    drop(open);
    server.await_metric("memory_bytes", |it| it == 0);
    server.await_metric("http_streams", |it| it == 0);
    server.get("t/watch?follow=false").ok();
}

#[test]
fn a_stalled_scan_gives_its_place_to_one_that_waits_and_is_told_why() {
    // The second size is more than a connection takes before it is written.
    for size in [20_000, 900_000] {
        let rows = 10_000_000 / size;
        let server = Server::prepared("", |store| memory::fill(store, rows, size));
        let stall = |_| {
            let mut socket = Socket::request(&server, "GET /v1/topics/t/keys", &[]);
            (socket.head(), socket)
        };
        let stalled = Vec::from_iter((0..8).map(stall));
        assert_eq!(server.get("t/keys?limit=1").rows().len(), 1);

        let mut replies = stalled.into_iter().map(|(head, mut socket)| socket.body(head));
        let cut = replies.find(|reply| !reply.is_whole).unwrap();
        let error = cut.printed().pop().unwrap()["error"].take();
        assert_has(error["detail"].as_str().unwrap(), &["too slowly", "other scans"]);
    }
}
