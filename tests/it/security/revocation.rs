//! Changes to users and permissions reach the connections and responses that are under way.

use super::*;
use crate::http::client::Stream;
use crate::http::socket::Socket;
use crate::serve::client::{fetch_request, only};

/// The lines of a response that must be cut short.
#[track_caller]
fn until_cut(mut stream: Stream) -> String {
    let mut text = String::new();
    loop {
        match stream.line() {
            Ok(line) => text += &line.expect("the response has ended as if it were whole"),
            Err(_) => return text,
        }
    }
}

fn caught_up_watch(server: &Server) -> Stream {
    let mut watch = server.stream("ann", "GET t/watch");
    while watch.line().unwrap().unwrap() != "event: caught-up" {}
    watch
}

#[test]
fn removing_a_user_or_changing_its_password_ends_its_connections_and_no_others() {
    for command in ["user remove ann", "user password ann"] {
        let server = Server::start("");
        server.run("acl add ann read --topic t");
        let (ann, mut root, watch) =
            (server.connect_as("ann"), server.connect_as("root"), caught_up_watch(&server));
        let login = format!("Authorization: {}", basic("ann", &password("ann")));
        let mut idle = Socket::request(&server.http, "GET /v1/topics", &[&login]);
        idle.reply().ok();

        server.shell.pipe("another", command).ok();
        ann.expect_disconnect();
        idle.expect_end();
        assert_has(&until_cut(watch), &["the login has ended"]);
        assert_eq!(server.http_login("ann", &password("ann")), 401);
        assert_eq!(root.call(MetadataRequest::default()).topics.len(), 1);
    }
}

#[test]
fn the_first_user_ends_the_connections_that_have_none_and_the_last_leaves_the_server_shut() {
    let server = Server::start_in(Shell::new(), "");
    server.run("topic create t");
    let (mut anonymous, watch) = (server.connect(), caught_up_watch(&server));
    anonymous.call(MetadataRequest::default());
    server.send("nobody", "PUT /v1/users/root", json!({"password": "x", "admin": true})).is(201);
    anonymous.expect_disconnect();
    assert_has(&until_cut(watch), &["the login has ended"]);

    assert_has(&server.shell.run("user remove root").stderr, &["no user is left"]);
    assert_eq!(server.http_login("root", "x"), 401);
    server.http.get("/v1/topics").is(401);
    let mut late = server.connect();
    late.send(&MetadataRequest::default());
    late.expect_disconnect();
}

#[test]
fn a_long_response_ends_with_its_permission_and_shows_nothing_that_came_later() {
    let server = Server::start("");
    server.run("acl add ann read --group team");
    server.run("group create team");
    for (line, change, undo) in [
        ("GET t/watch", "remove ann read --topic t", None),
        ("GET t/consume?follow=true", "add * all --topic t --prefix --deny", Some("remove")),
        ("POST t/consume?follow=true&group=team", "remove ann read --group team", None),
    ] {
        server.run("acl add ann read --topic t");
        let stream = server.stream("ann", line);
        server.run(&format!("acl {change}"));
        server.run("put t key later");
        let text = until_cut(stream);
        assert!(text.contains(r#""kind":"denied""#) && !text.contains("later"), "{text}");
        undo.inspect(|undo| _ = server.run(&format!("acl {}", change.replace("add", undo))));
        server.run("topic delete t");
        server.run("topic create t");
    }
}

#[test]
fn a_long_response_outlasts_changes_that_do_not_touch_it() {
    let server = Server::start("");
    server.run("acl add ann read,write --topic t");
    let mut watch = caught_up_watch(&server);
    server.run("acl remove ann write --topic t");
    server.run("user remove root");
    server.run("put t key later");
    while !watch.line().unwrap().unwrap().contains("later") {}
}

#[test]
fn a_waiting_fetch_gets_nothing_that_was_written_after_its_permission_went() {
    let server = Server::start("");
    server.run("acl add ann read,describe --topic t");
    let mut ann = server.connect_as("ann");
    assert_eq!(ann.fetch(0).error_code, Code::NONE);
    ann.send(&FetchRequest { max_wait_ms: 60_000, min_bytes: 1, ..fetch_request(0) });
    server.run("acl remove ann read --topic t");
    server.run("put t key later");
    let fetched = only(ann.receive::<FetchRequest>().topics);
    assert_eq!((fetched.error_code, fetched.records.len()), (Code::TOPIC_AUTHORIZATION_FAILED, 0));
}

#[test]
fn a_consumer_takes_commits_only_from_its_own_user() {
    let server = Server::start("");
    add_user(&server.shell, "bob");
    server.run("acl add * read --topic t");
    server.run("acl add * read --group team");
    let mut member = server.stream("ann", "POST t/consume?follow=true&group=team");
    let end = member.row()["commit"].take();
    let path = format!("/v1/consumers/{}", end["consumer"].as_str().unwrap());
    for (line, status) in [
        (format!("POST {path}/commit?batch={}", end["batch"]), 204),
        (format!("DELETE {path}"), 204),
    ] {
        server.send("bob", &line, "").problem(404, "not_found", &["no such consumer"]);
        server.send("ann", &line, "").is(status);
    }
}

#[test]
fn a_consumer_that_has_stopped_reading_leaves_its_group_with_its_permission() {
    let server = Server::start("");
    let value = "v".repeat(900 << 10);
    (0..20).for_each(|n| _ = server.send("root", &format!("PUT t/keys/{n}"), &value).ok());
    server.run("acl add ann read --topic t");
    server.run("acl add ann read --group team");
    let mut member = server.stream("ann", "POST t/consume?group=team");
    let id = member.row()["commit"]["consumer"].take();
    let commit = |batch: u32| {
        let line = format!("POST /v1/consumers/{}/commit?batch={batch}", id.as_str().unwrap());
        server.send("ann", &line, "").status
    };
    // Each commit asks for another value, until the sockets between the two are full.
    let stalled = (1..).step_by(2).find(|batch| (0..50).all(|_| commit(*batch) != 204)).unwrap();
    let group = || server.send("root", "GET /v1/groups/team", "").json();
    assert_ne!(group()["members"], json!([]));
    server.run("acl remove ann read --group team");
    wait_until(|| group()["members"] == json!([]));
    assert_eq!(commit(stalled), 404);
}
