//! What each HTTP route needs.

use std::collections::BTreeSet;

use super::rules::Rule::{self, Admin, AnyUser, Needs, Public};
use super::rules::{Checker, Outcome, with_wrong_passwords};
use super::*;

const READ: Rule = Needs(&["read topic t"]);
const WRITE: Rule = Needs(&["write topic t"]);
const READ_AND_WRITE: Rule = Needs(&["read topic t", "write topic t"]);
const DESCRIBE: Rule = Needs(&["describe topic t"]);
const READ_IN_GROUP: Rule = Needs(&["read topic t", "read group team"]);
const ALTER_CLUSTER: Rule = Needs(&["alter cluster"]);

const ENTRY: &str =
    r#"{"acls": [{"user": "bob", "resource": "topic", "name": "t", "operation": "read"}]}"#;

/// The method and path as the description has them, and any query; the body; the rule; and for a
/// listing, what shows only under that rule.
type Case = (&'static str, &'static str, Rule, Option<&'static str>);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("GET /healthz", "", Public, None),
    ("GET /", "", AnyUser, None),
    ("GET /console/main.js", "", AnyUser, None),
    ("GET /v1/openapi.json", "", AnyUser, None),
    ("GET /metrics", "", DESCRIBE, Some(r#"topic="t""#)),
    ("GET /metrics", "", Needs(&["describe group team"]), Some(r#"group="team""#)),
    ("GET /metrics", "", Needs(&["describe cluster"]), Some("lastword_disk_free_bytes")),
    ("GET /metrics", "", Needs(&["describe cluster"]), Some("lastword_connections")),

    ("GET /v1/topics/{topic}/keys/{key}", "", READ, None),
    ("PUT /v1/topics/{topic}/keys/{key}", "v", WRITE, None),
    ("DELETE /v1/topics/{topic}/keys/{key}", "", WRITE, None),
    ("GET /v1/topics/{topic}/keys", "", READ, None),
    ("POST /v1/topics/{topic}/keys", "", READ, None),
    ("GET /v1/topics/{topic}/lookup?key=k", "", READ, None),
    ("POST /v1/topics/{topic}/lookup", "key=k", READ, None),
    ("GET /v1/topics/{topic}/history/{key}", "", READ, None),
    ("GET /v1/topics/{topic}/history?key=k", "", READ, None),
    ("POST /v1/topics/{topic}/history", "key=k", READ, None),
    ("GET /v1/topics/{topic}/watch?follow=false", "", READ, None),
    ("POST /v1/topics/{topic}/watch", "follow=false", READ, None),

    ("GET /v1/topics/{topic}/messages?queue=0", "", READ, None),
    ("POST /v1/topics/{topic}/messages", r#"{"key": "k", "value": "v"}"#, WRITE, None),
    ("POST /v1/topics/{topic}/messages", r#"{"key": "new", "value": "v", "if_absent": true}"#, READ_AND_WRITE, None),
    ("POST /v1/topics/{topic}/messages?if_newer=true", r#"{"key": "k", "value": "v", "timestamp": 1}"#, READ_AND_WRITE, None),
    ("POST /v1/transactions", r#"{"writes": [{"topic": "t", "key": "k", "value": "v"}]}"#, WRITE, None),
    ("POST /v1/transactions", r#"{"writes": [{"topic": "t", "key": "new", "value": "v", "if_absent": true}]}"#, READ_AND_WRITE, None),
    ("POST /v1/transactions", r#"{"writes": [{"topic": "t", "key": "k", "value": "v"}], "checks": [{"topic": "manual", "key": "k", "if_absent": true}]}"#, Needs(&["write topic t", "read topic manual"]), None),
    ("GET /v1/topics/{topic}/consume", "", READ, None),
    ("POST /v1/topics/{topic}/consume", "", READ, None),
    ("POST /v1/consumers/{consumer}/commit?batch=1", "", READ_IN_GROUP, None),
    ("DELETE /v1/consumers/{consumer}", "", READ_IN_GROUP, None),

    ("GET /v1/topics", "", DESCRIBE, Some(r#""t""#)),
    ("GET /v1/stats", "", DESCRIBE, Some(r#""t""#)),
    ("PUT /v1/topics/new", "", Needs(&["create topic new"]), None),
    ("PUT /v1/topics/new", "", Needs(&["create cluster"]), None),
    ("GET /v1/topics/{topic}", "", DESCRIBE, None),
    ("GET /v1/topics/{topic}", "", Needs(&["describe topic t", "describe-configs topic t"]), Some("retention.ms")),
    ("GET /v1/topics/{topic}/stats", "", DESCRIBE, None),
    ("PATCH /v1/topics/{topic}", r#"{"set": {"history.versions": 2}}"#, Needs(&["alter-configs topic t"]), None),
    ("DELETE /v1/topics/{topic}", "", Needs(&["delete topic t"]), None),
    ("POST /v1/topics/{topic}/compact", "", Needs(&["alter topic t"]), None),
    ("POST /v1/topics/{topic}/queues/{queue}/split", "", Needs(&["alter topic t"]), None),
    ("POST /v1/topics/{topic}/queues/{queue}/merge", r#"{"with": 1}"#, Needs(&["alter topic t"]), None),
    ("POST /v1/topics/manual/queues/0/trim", r#"{"before": 1}"#, Needs(&["delete topic manual"]), None),
    ("PUT /v1/topics/manual/queues/7", "", Needs(&["alter topic manual"]), None),
    ("DELETE /v1/topics/manual/queues/0", "", Needs(&["delete topic manual"]), None),

    ("GET /v1/groups", "", Needs(&["describe group team"]), Some("team")),
    ("GET /v1/groups/{group}", "", Needs(&["describe group team"]), None),
    ("PUT /v1/groups/new", "", Needs(&["read group new"]), None),
    ("DELETE /v1/groups/{group}", "", Needs(&["delete group team"]), None),
    ("POST /v1/groups/{group}/reset", r#"{"topic": "t", "to": "latest"}"#, READ_IN_GROUP, None),

    ("GET /v1/config", "", Needs(&["describe-configs cluster"]), None),
    ("PATCH /v1/config", r#"{"set": {"num.partitions": 2}}"#, Needs(&["alter-configs cluster"]), None),
    ("POST /v1/verify", "", Admin, None),
    ("POST /v1/backup", "", Admin, None),

    ("GET /v1/cluster", "", Needs(&["describe cluster"]), None),
    ("PUT /v1/cluster/nodes/2", r#"{"address": "127.0.0.1:1"}"#, Admin, None),
    ("DELETE /v1/cluster/nodes/2", "", Admin, None),

    ("GET /v1/users", "", Needs(&["describe cluster"]), None),
    ("PUT /v1/users/new", r#"{"password": "x"}"#, ALTER_CLUSTER, None),
    ("PUT /v1/users/new", r#"{"password": "x", "admin": true}"#, Admin, None),
    ("PUT /v1/users/{user}/password", r#"{"password": "x"}"#, ALTER_CLUSTER, None),
    ("DELETE /v1/users/{user}", "", ALTER_CLUSTER, None),
    ("GET /v1/acls", "", Needs(&["describe cluster"]), None),
    ("POST /v1/acls", r#"{"acls": [{"user": "bob", "resource": "topic", "name": "u", "operation": "read"}]}"#, ALTER_CLUSTER, None),
    ("POST /v1/acls/remove", ENTRY, ALTER_CLUSTER, None),
];

fn prepare(server: &Server) {
    let steps = [
        ("PUT t", r#"{"queues": 2}"#),
        ("PUT t/keys/k", "v"),
        ("PUT manual", r#"{"queues": 2, "set": {"routing": "manual"}}"#),
        ("PUT manual/keys/other?queue=0", "v"),
        ("PUT /v1/groups/team", ""),
        ("POST /v1/groups/team/reset", r#"{"topic": "t", "to": "earliest"}"#),
        ("PUT /v1/users/bob", r#"{"password": "x"}"#),
        ("POST /v1/acls", ENTRY),
    ];
    for (line, body) in steps {
        let reply = server.send("root", line, body);
        assert!(reply.status < 300, "{line}: {}", reply.text());
    }
}

fn filled(line: &str) -> String {
    let values = [
        ("{topic}", "t"),
        ("{key}", "k"),
        ("{queue}", "0"),
        ("{group}", "team"),
        ("{user}", "bob"),
        ("{consumer}", "1f"),
    ];
    values.iter().fold(line.to_owned(), |line, (name, value)| line.replace(name, value))
}

fn attempt(server: &Server, (line, body, _, shows): Case, user: &str) -> Outcome {
    // A consumer is its user's alone, so these routes need what it took to open one.
    let login = basic(user, &password(user));
    let join =
        || server.http.try_open("POST", "t/consume?group=team", &[("Authorization", &login)], b"");
    let mut member = None;
    let line = match line.contains("{consumer}").then(join).map(Result::unwrap) {
        Some(joined) if joined.status() == 200 => {
            let row = member.insert(crate::http::client::Stream::from(joined)).row();
            line.replace("{consumer}", row["commit"]["consumer"].as_str().unwrap())
        }
        Some(mut refused) => {
            assert_eq!(refused.status(), 403);
            return Outcome::Denied(refused.body_mut().read_to_string().unwrap());
        }
        None => filled(line),
    };
    let reply = server.send(user, &line, body);
    match (reply.status, shows) {
        (403, _) => Outcome::Denied(reply.problem(403, "denied", &[]).to_string()),
        (200, Some(text)) if !reply.text().contains(text) => Outcome::Denied(String::new()),
        (200..300, _) if reply.is_whole => Outcome::Allowed,
        // Only a caller with the permission learns that this is no cluster.
        (400, _) if reply.text().contains("this is a single node") => Outcome::Allowed,
        (status, _) => panic!("{line}: {status} {}", reply.text()),
    }
}

#[test]
fn every_route_has_a_rule() {
    let description = Server::start("").send("ann", "GET /v1/openapi.json", "").json();
    let mut routes = BTreeSet::new();
    for (path, item) in description["paths"].as_object().unwrap() {
        routes.extend(
            item.as_object().unwrap().keys().map(|it| format!("{} {path}", it.to_uppercase())),
        );
    }
    assert!(routes.len() > 40);
    let is_for = |route: &str, (line, ..): &Case| {
        let (pattern, path) = (route.split('/'), line.split('?').next().unwrap().split('/'));
        pattern.clone().count() == path.clone().count()
            && pattern.zip(path).all(|(a, b)| a == b || a.starts_with('{'))
    };
    routes.retain(|route| !CASES.iter().any(|case| is_for(route, case)));
    assert_eq!(routes, BTreeSet::new(), "these have no rule");
}

#[test]
fn every_route_but_the_health_check_refuses_no_user_and_a_wrong_password() {
    let server = Server::start("");
    server.http.get("/nowhere").problem(401, "unauthenticated", &[]);
    with_wrong_passwords(&server, CASES, |(line, body, rule, _), user| {
        let (line, wrong) = (filled(line), basic(user, "wrong"));
        let (method, target) = line.split_once(' ').unwrap();
        for headers in [&[][..], &[("Authorization", wrong.as_str())]] {
            let reply = server.http.send(method, target, headers, body);
            if let Public = rule {
                reply.ok();
                continue;
            }
            reply.problem(401, "unauthenticated", &[]);
            assert_has(reply.header("www-authenticate").unwrap(), &["Basic"]);
        }
    });
}

#[test]
fn every_route_needs_what_its_rule_says_and_no_more() {
    let server = Server::start("");
    let checker = Checker { server: &server, prepare };
    for case @ (line, body, rule, _) in CASES {
        checker.check(&format!("{line} {body}"), *rule, &|user| attempt(&server, *case, user));
    }
}

#[test]
fn a_condition_on_one_key_needs_the_permission_to_read() {
    let server = Server::start("");
    server.run("acl add ann write --topic t");
    let login = basic("ann", &password("ann"));
    let put = |condition| {
        server.http.send("PUT", "t/keys/k", &[("Authorization", &login), (condition, "*")], "v")
    };
    for condition in ["If-Match", "If-None-Match"] {
        put(condition).problem(403, "denied", &["read", "\"t\""]);
    }
    server.run("acl add ann read --topic t");
    put("If-None-Match").ok();
}

#[test]
fn only_an_admin_changes_an_admin() {
    let server = Server::start("");
    server.run("acl add ann alter --cluster");
    for (line, body) in
        [("PUT /v1/users/root/password", r#"{"password": "x"}"#), ("DELETE /v1/users/root", "")]
    {
        server.send("ann", line, body).problem(403, "denied", &["only an admin"]);
    }
    assert_eq!(server.http_login("root", &password("root")), 200);
}

#[test]
fn a_denial_on_a_topic_wins_over_the_permission_to_create_any() {
    let server = Server::start("");
    server.run("acl add ann create --cluster");
    server.run("acl add ann all --topic t --prefix --deny");
    assert_eq!(
        ["t", "t2", "u"].map(|it| server.send("ann", &format!("PUT {it}"), "").status),
        [403, 403, 201]
    );
}
