//! Getting, putting and deleting one key, and its past.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

#[test]
fn a_value_is_put_read_and_deleted_with_an_etag_each_time() {
    let server = Server::with_topic(json!({}));
    assert_eq!(server.value("k"), None);
    let put = server.put("t/keys/k", "one");
    assert_eq!(put.json(), json!({"queue": 0, "offset": 0, "etag": put.etag()}));
    let got = server.get("t/keys/k");
    assert_eq!((got.ok().text(), got.etag()), ("one".into(), put.etag()));

    let deleted = server.delete("t/keys/k");
    assert_eq!(deleted.json()["offset"], 1);
    assert_ne!(deleted.etag(), put.etag());
    assert_eq!(server.value("k"), None);
    server.set("k", "");
    assert_eq!(server.value("k").as_deref(), Some(""));
}

#[test]
fn an_acknowledged_put_survives_a_kill() {
    let server = Server::with_topic(json!({}));
    let etag = server.set("k", "v");
    let server = Server::start_in(server.kill(), "");
    assert_eq!(server.get("t/keys/k").ok().etag(), etag);
}

#[test]
fn a_write_creates_no_topic() {
    let server = Server::start("--auto-create");
    let write = json!({"writes": [{"topic": "t", "key": "k", "value": "v"}]});
    for reply in [
        server.put("t/keys/k", "v"),
        server.delete("t/keys/k"),
        server.get("t/keys/k"),
        server.post("t/messages", json!({"key": "k", "value": "v"})),
        server.post("/v1/transactions", write),
    ] {
        assert!(reply.problem(404, "not_found", &["no topic \"t\""])["key_absent"].is_null());
    }
    assert_eq!(server.get("/v1/topics").json(), json!({"topics": []}));
}

#[test]
fn any_bytes_are_a_key_and_a_value() {
    let server = Server::with_topic(json!({"queues": 3}));
    let every_byte = Vec::from_iter(0..=255);
    let keys: [&[u8]; 11] = [
        b"",
        b"/",
        b"a/b",
        b"a//b/",
        b".",
        b"..",
        b"a b+c",
        b"%41",
        b"?x=1&y#z",
        "\u{e9}".as_bytes(),
        &every_byte,
    ];
    for key in keys {
        server.set(&escape(key), [b"\xff", key].concat());
    }
    for key in keys {
        let (value, key) = ([b"\xff", key].concat(), escape(key));
        assert_eq!(server.get(&format!("t/keys/{key}")).ok().body, value);
        let found = server.get(&format!("t/lookup?key={key}")).json();
        assert_eq!(found["value_base64"], BASE64_STANDARD.encode(&value));
        for target in [format!("t/history/{key}"), format!("t/history?key={key}")] {
            assert_eq!(server.get(&target).rows(), std::slice::from_ref(&found));
        }
    }
    assert_eq!(server.get("t/keys").rows().len(), keys.len());
    for key in keys {
        server.delete(&format!("t/keys/{}", escape(key))).ok();
    }
    assert!(server.get("t/keys").rows().is_empty());
}

#[test]
fn a_slash_a_dot_and_a_plus_in_a_path_stand_for_themselves() {
    let server = Server::with_topic(json!({}));
    for key in ["a/b", "a//b/", "/a", "a/../b", "..", "a+b", "report.html"] {
        server.set(key, key);
        assert_eq!(server.value(&escape(key)).as_deref(), Some(key));
    }
    server.set("a%20b", "space");
    assert_eq!(server.get("t/lookup?key=a+b").json()["value"], "space");
}

#[test]
fn a_key_too_long_for_a_path_goes_in_a_body() {
    let server = Server::with_topic(json!({}));
    let key = vec![0xfe; 64 << 10];
    server.append(&[json!({"key_base64": BASE64_STANDARD.encode(&key), "value": "v"})]);
    let form = format!("key={}", escape(&key));
    assert_eq!(server.post("t/lookup", &form).json()["value"], "v");
    assert_eq!(server.post("t/history", &form).rows().len(), 1);
    assert_eq!(server.post("t/keys", format!("prefix={}", escape(&key))).rows().len(), 1);
    assert!(server.post("t/keys", format!("after={}", escape(&key))).rows().is_empty());

    let over = json!({"key": "k".repeat(key.len() + 1), "value": "v"});
    server.post("t/messages", over).problem(413, "too_large", &["key's length"]);
    server.set(&"k".repeat(59 << 10), "v");
}

#[test]
fn a_key_goes_with_its_time_to_live_and_its_tombstone_has_its_tag() {
    let server = Server::with_topic(json!({}));
    server.set("long?ttl=1h&tag=x", "v");
    let long = server.get("t/lookup?key=long").json();
    let left = long["expires"].as_i64().unwrap() - long["timestamp"].as_i64().unwrap();
    assert_eq!((left, &long["tag"]), (3_600_000, &json!("x")));

    let mut tagged = server.stream("GET", "t/consume?follow=true&tag=y", &[], "");
    for ttl in ["0", "50ms"] {
        server.set(&format!("short?ttl={ttl}&tag=y"), "v");
        assert_eq!([&tagged.row()["value"], &tagged.row()["value"]], [&json!("v"), &Value::Null]);
        assert_eq!(server.value("short"), None);
    }
    assert_eq!(server.value("long").as_deref(), Some("v"));
}

#[test]
fn under_manual_routing_a_key_stays_in_the_queue_that_holds_it() {
    let server = Server::with_topic(json!({"queues": 4, "set": {"routing": "manual"}}));
    let queue = |reply: Reply| reply.json()["queue"].as_u64().unwrap();
    // Kafka's own test of murmur2 gives -790332482 for this key.
    assert_eq!(queue(server.put("t/keys/foobar", "v")), (-790_332_482_i32 & i32::MAX) as u64 % 4);

    for number in 0..4 {
        let key = format!("t/keys/k{number}");
        assert_eq!(queue(server.put(&format!("{key}?queue={number}"), "v")), number);
        assert_eq!(queue(server.put(&key, "w")), number);
        assert_eq!(queue(server.delete(&key)), number);
        assert_eq!(queue(server.put(&key, "x")), number);
    }

    let other = server.set("k0?queue=1", "other");
    server.get("t/keys/k0").invalid(&["queues"]);
    server.put("t/keys/k0", "v").invalid(&["queues"]);
    assert_eq!(server.value("k0?queue=1").as_deref(), Some("other"));
    server.send("PUT", "t/keys/k0?queue=0", &[("if-match", &other)], "v").is(412);
    server.delete("t/keys/k0?queue=0").ok();
    assert_eq!(queue(server.put("t/keys/k0", "v")), 1);
    server.put("t/keys/k0?queue=9", "v").problem(404, "not_found", &["queue 9"]);
}

#[test]
fn a_topic_that_a_kafka_client_made_is_a_table_too() {
    let server = Server::start("");
    server.create_by_kafka();
    assert_eq!(server.get("t").json()["settings"]["cleanup.policy"], "delete");
    server.append(&[json!({"value": "no key"}), json!({"key": "k", "value": "old"})]);
    let etag = server.get("t/keys/k").etag();
    server.send("PUT", "t/keys/k", &[("if-match", &etag)], "newest").ok();
    assert_eq!(server.table(), [("k".into(), "newest".into())].into());
    assert_eq!(server.get("t/messages").rows().len(), 3);
    assert!(server.fetch_by_kafka().windows(6).any(|bytes| bytes == b"newest"));
}

#[test]
fn history_is_newest_first_and_has_tombstones() {
    let server = Server::with_topic(json!({"set": {"history.versions": 3}}));
    for value in ["1", "2", "3"] {
        server.set("k", value);
    }
    server.delete("t/keys/k").ok();
    let values = |target| column(&server.get(target).rows(), "value");
    assert_eq!(values("t/history/k"), ["null", "3", "2", "1"]);
    assert_eq!(values("t/history/k?limit=2"), ["null", "3"]);
    server.compact();
    assert_eq!(values("t/history/k"), ["null", "3", "2"]);
    assert_eq!(server.get("t/history/other").problem(404, "not_found", &[])["key_absent"], true);
}

#[test]
fn a_past_value_is_right_or_is_said_to_be_lost() {
    let server = Server::with_topic(json!({}));
    let etag = server.set("k", "old");
    let then = server.get("t/lookup?key=k").json()["timestamp"].as_i64().unwrap();
    // Its expiry shows that the store's clock has moved on.
    server.set("tick?ttl=20ms", "");
    while server.value("tick").is_some() {}
    server.set("k", "new");

    let past = format!("t/keys/k?at={}", then + 10);
    assert_eq!((server.get(&past).ok().text(), server.get(&past).etag()), ("old".into(), etag));
    assert_eq!(server.value("k?at=2020-01-01T00:00:00%2B02:00"), None);
    server.compact();
    server.get(&past).problem(410, "history_lost", &["history.ms"]);
}
