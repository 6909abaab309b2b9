//! What is said about bad requests and about damage, and the corners of HTTP itself.

use super::*;

#[test]
fn a_parameter_that_is_unknown_bare_repeated_or_malformed_is_refused_by_name() {
    let server = Server::with_topic(json!({}));
    for (query, cause) in [
        ("ttl", "ttl has no value"),
        ("ttl=", "ttl has no value"),
        ("tag=x&queue", "queue has no value"),
        ("queue=", "queue has no value"),
        ("ttl=1h&ttl=1s", "ttl is given twice"),
        ("ttl=1h&%74tl=1s", "ttl is given twice"),
        ("ttl=soon", "ttl: expected"),
        ("queue=-1", "queue: "),
        ("queue=4294967296", "queue: "),
        ("tag=%FF", "tag: "),
        ("expires=5", "unknown field `expires`"),
        ("ttl[0]=5", "ttl[0]"),
    ] {
        server.put(&format!("t/keys/k?{query}"), "v").invalid(&[cause]);
    }
    assert_eq!(server.value("k"), None);
    server.get("t/keys?reverse").invalid(&["reverse has no value"]);
    server.get("t/keys?reverse=").invalid(&["reverse has no value"]);
    server.get("t/keys?reverse=yes").invalid(&["reverse: "]);
    server.get("t/lookup").invalid(&["key"]);
    server.post("t/keys?limit=1", "limit=2").invalid(&["limit is given twice"]);
    server.get("/v1/topics?limit=1").invalid(&["unknown field `limit`"]);
    server.get("/v1/config?limit=1").invalid(&["no parameters"]);
    server.delete("t?dry_run=true").invalid(&["no parameters"]);
    server.get("t/keys?&limit=1&").ok();
}

#[test]
fn a_wrong_path_method_or_encoding_is_a_problem_too() {
    let server = Server::with_topic(json!({}));
    server.get("/v2/topics").problem(404, "not_found", &["/v1/openapi.json"]);
    // This is what a client makes of the key `..`, and it must not name the topic.
    server.delete("t/").problem(404, "not_found", &[]);
    let wrong = server.post("t/keys/k", "v");
    wrong.problem(405, "invalid_input", &["POST"]);
    assert_has(wrong.header("allow").unwrap(), &["GET", "PUT", "DELETE"]);
    let put = |header| server.send("PUT", "t/keys/k", &[header], "v");
    put(("content-encoding", "gzip")).problem(415, "invalid_input", &["Content-Encoding"]);
    put(("content-range", "bytes 0-0/2")).invalid(&["Content-Range"]);
    assert_eq!(server.value("k"), None);
}

#[test]
fn what_is_not_http_is_told_so() {
    let server = Server::start("");
    for request in [
        "GET /a b HTTP/1.1\r\n\r\n",
        "\x16\x03\x01\x02\0",
        "PUT / HTTP/1.1\r\nContent-Length: x\r\n\r\n",
    ] {
        let mut socket = Socket::connect(&server);
        socket.write(request).reply().invalid(&["not HTTP"]);
        socket.expect_end();
    }
}

#[test]
fn a_body_that_breaks_off_is_not_stored() {
    let server = Server::with_topic(json!({}));
    let mut chunked =
        Socket::request(&server, "PUT /v1/topics/t/keys/k", &["Transfer-Encoding: chunked"]);
    chunked.write_chunk(b"part").write("no size\r\n").reply().invalid(&["breaks off"]);
    let mut short =
        Socket::request(&server, "PUT /v1/topics/t/keys/k", &["Content-Length: 100000"]);
    short.write([0; 50_000]);
    server.await_metric("memory_bytes", |it| it > 0);
    drop(short);
    server.await_metric("memory_bytes", |it| it == 0);
    assert_eq!(server.value("k"), None);
}

#[test]
fn damage_is_an_error_and_never_looks_like_the_end_of_an_answer() {
    let server = Server::with_topic(json!({"set": {"segment.bytes": "64KiB"}}));
    let row =
        |n| json!({"key": format!("{n:04}"), "value": format!("value-{n:04}{}", "v".repeat(1000))});
    Vec::from_iter((0..1000).map(row)).chunks(20).for_each(|batch| server.append(batch));
    let shell = server.stop();
    let file = shell.damage("value-0900");
    let server = Server::start_in(shell, "");

    for target in ["t/keys/0900", "t/history/0900", "t/messages?offset=900"] {
        server.get(target).problem(500, "damaged", &[&file]);
    }
    for target in
        ["t/messages?limit=1000", "t/consume", "t/keys", "t/keys?unsorted=true", "t/watch"]
    {
        let reply = server.get(target);
        assert!(reply.status == 500 || !reply.is_whole, "{target}");
        assert_has(
            reply.text().trim_end().lines().last().unwrap(),
            &["\"kind\":\"damaged\"", &file],
        );
    }
    // Such a client cannot tell a cut from the end, and has only the last line to go by.
    let old = Socket::connect(&server).write("GET /v1/topics/t/consume HTTP/1.0\r\n\r\n").reply();
    assert_eq!(old.ok().printed().last().unwrap()["error"]["kind"], "damaged");
    assert_has(&server.post("/v1/verify", "").ok().text(), &[&file]);
}

#[test]
fn head_gives_the_headers_of_get_and_leaves_the_connection_usable() {
    let server = Server::with_topic(json!({}));
    let etag = server.set("k", "value");
    let mut socket = Socket::request(&server, "HEAD /v1/topics/t/keys/k", &[]);
    let head = socket.head();
    assert_eq!((head.ok().etag(), head.header("content-length")), (etag, Some("5")));
    for (target, status) in
        [("keys", 200), ("watch", 200), ("consume?follow=true", 200), ("keys/j", 404)]
    {
        socket.write(format!("HEAD /v1/topics/t/{target} HTTP/1.1\r\n\r\n")).head().is(status);
    }
    assert_eq!(socket.write("GET /healthz HTTP/1.1\r\n\r\n").reply().text(), "ok\n");
    server.await_metric("http_streams", |it| it == 0);
}

#[test]
fn http_1_0_pipelining_and_expect_continue_work() {
    let server = Server::start("--max-request-bytes=1KiB");
    server.create("t", json!({}));
    let put = "PUT /v1/topics/t/keys/k";
    let mut socket = Socket::request(&server, put, &["Content-Length: 2", "Expect: 100-continue"]);
    socket.head().is(100);
    socket.write("v1").reply().ok();
    socket.write(format!(
        "{put} HTTP/1.1\r\nContent-Length: 2\r\n\r\nv2GET /v1/topics/t/keys HTTP/1.0\r\n\r\n"
    ));
    socket.reply().ok();
    assert_eq!(column(&socket.reply().rows(), "value"), ["v2"]);

    let mut large =
        Socket::request(&server, put, &["Content-Length: 1025", "Expect: 100-continue"]);
    large.reply().problem(413, "too_large", &[]);
}
