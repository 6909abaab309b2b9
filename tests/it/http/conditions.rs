//! Compare-and-set by ETag.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::*;

fn put_if(client: &Client, header: &str, etags: &str) -> Reply {
    client.send("PUT", "t/keys/k", &[(header, etags)], "v")
}

#[test]
fn eight_clients_that_each_add_1_to_a_counter_500_times_end_at_4000() {
    let server = Server::with_topic(json!({}));
    server.set("counter", "0");
    let try_add = |client: &Client| {
        let seen = client.get("t/keys/counter");
        let next = seen.ok().text().parse::<u32>().unwrap() + 1;
        let reply =
            client.send("PUT", "t/keys/counter", &[("If-Match", &seen.etag())], next.to_string());
        if reply.status != 200 {
            assert_ne!(reply.is(412).etag(), seen.etag());
        }
        reply.status == 200
    };
    thread::scope(|scope| {
        for client in (0..8).map(|_| server.another()) {
            scope.spawn(move || (0..500).for_each(|_| while !try_add(&client) {}));
        }
    });
    assert_eq!(server.value("counter").as_deref(), Some("4000"));
    assert_eq!(server.get("t/lookup?key=counter").json()["offset"], 4000);
}

#[test]
fn each_form_of_precondition_holds_or_answers_with_the_current_etag() {
    let server = Server::with_topic(json!({}));
    let stale = server.set("k", "first");
    // `NOW` stands for the key's ETag, `BARE` for that without its quotes, and `OLD` for an earlier one.
    let cases: [(&[(&str, &str)], bool); 18] = [
        (&[("if-match", "NOW")], true),
        (&[("if-match", "BARE")], true),
        (&[("if-match", "OLD")], false),
        (&[("if-match", "*")], true),
        (&[("if-match", "OLD, \"other\", NOW")], true),
        (&[("if-match", "OLD"), ("if-match", "NOW")], true),
        (&[("if-match", "OLD, OLD")], false),
        (&[("if-match", "W/NOW")], false),
        (&[("if-match", "\"\"")], false),
        (&[("if-match", "nonsense")], false),
        (&[("if-none-match", "*")], false),
        (&[("if-none-match", "\"*\"")], false),
        (&[("if-none-match", "NOW")], false),
        (&[("if-none-match", "OLD, W/NOW")], false),
        (&[("if-none-match", "OLD")], true),
        (&[("if-match", "*"), ("if-none-match", "OLD")], true),
        (&[("if-match", "NOW"), ("if-none-match", "*")], false),
        (&[("if-match", "OLD"), ("if-none-match", "OLD")], false),
    ];
    for (method, (case, holds)) in cases.iter().flat_map(|case| [("PUT", case), ("DELETE", case)]) {
        let now = server.set("k", "before");
        let fill = |text: &str| {
            text.replace("NOW", &now).replace("BARE", now.trim_matches('"')).replace("OLD", &stale)
        };
        let values = Vec::from_iter(case.iter().map(|header| fill(header.1)));
        let headers = Vec::from_iter(case.iter().zip(&values).map(|(it, value)| (it.0, &**value)));
        let reply = server.send(method, "t/keys/k", &headers, "after");
        assert_eq!(reply.status == 200, *holds, "{method} {case:?}");
        assert_eq!(server.value("k").as_deref() != Some("before"), *holds, "{method} {case:?}");
        if !holds {
            assert_eq!(reply.problem(412, "condition_failed", &[&now])["etag"], now);
            assert_eq!(reply.etag(), now);
        }
    }
    put_if(&server, "if-match", "").invalid(&["if-match"]);
}

#[test]
fn an_absent_key_meets_only_if_none_match_and_the_etag_of_its_tombstone() {
    let server = Server::with_topic(json!({}));
    let first = put_if(&server, "if-none-match", "*").ok().etag();
    server.delete("t/keys/k").ok();
    let expired = server.set("k?ttl=0", "v");
    for etags in ["*", &first, &expired, &format!("{first}, {expired}")] {
        let reply = put_if(&server, "if-match", etags);
        assert!(reply.problem(412, "condition_failed", &["no value"])["etag"].is_null());
        assert_eq!(reply.header("etag"), None);
    }
    put_if(&server, "if-none-match", &first).ok();
    for others in ["", &format!("{first}, ")] {
        let tombstone = server.delete("t/keys/k").etag();
        put_if(&server, "if-match", &format!("{others}{tombstone}")).ok();
    }
}

#[test]
fn a_get_is_conditional_too() {
    let server = Server::with_topic(json!({}));
    let (old, now) = (server.set("k", "old"), server.set("k", "new"));
    let get_if = |header, etags: &str| server.send("GET", "t/keys/k", &[(header, etags)], "");
    let unchanged = get_if("if-none-match", &now);
    assert_eq!((unchanged.is(304).etag(), unchanged.body.len()), (now.clone(), 0));
    assert_eq!(get_if("if-none-match", &old).ok().text(), "new");
    assert_eq!(get_if("if-match", &now).ok().text(), "new");
    assert_eq!(get_if("if-match", &old).is(412).etag(), now);
}

#[test]
fn an_etag_lasts_through_compaction_a_split_a_merge_and_a_restart() {
    let mut server = Server::with_topic(json!({}));
    let steps: [fn(Server) -> Server; 4] = [
        |it| (it.compact(), it).1,
        |it| (it.post("t/queues/0/split", "").json(), it).1,
        |it| (it.post("t/queues/1/merge", json!({"with": 2})).json(), it).1,
        |it| Server::start_in(it.stop(), ""),
    ];
    for step in steps {
        let (old, now) = (server.set("k", "old"), server.set("k", "new"));
        server = step(server);
        assert_eq!(server.get("t/keys/k").etag(), now);
        assert_eq!(put_if(&server, "if-match", &old).is(412).etag(), now);
        put_if(&server, "if-match", &now).ok();
        put_if(&server, "if-match", &now).is(412);
    }
}

#[test]
fn an_etag_of_a_deleted_topic_matches_nothing_in_its_successor() {
    let server = Server::with_topic(json!({}));
    let old = server.set("k", "v");
    server.delete("t").is(204);
    server.create("t", json!({}));
    let now = server.set("k", "v");
    assert_eq!(put_if(&server, "if-match", &old).is(412).etag(), now);
    let write = json!({"topic": "t", "key": "k", "value": "w", "if_match": old});
    server.post("/v1/transactions", json!({"writes": [write]})).is(412);
}

#[test]
fn no_write_is_refused_for_a_split_or_a_merge_that_happens_meanwhile() {
    let (server, is_done) = (Server::with_topic(json!({})), &AtomicBool::new(false));
    let write = |client: Client, key: usize| {
        let (target, mut etag) = (format!("t/keys/{key}"), client.set(&key.to_string(), "v"));
        let writes = json!({"writes": [{"topic": "t", "key": key, "value": "v"}]});
        while !is_done.load(Relaxed) {
            etag = match key % 4 {
                0 => client.put(&target, "v").ok().etag(),
                1 => client.send("PUT", &target, &[("if-match", &etag)], "v").ok().etag(),
                2 => client.send("PUT", &target, &[("if-match", "*")], "v").ok().etag(),
                _ => {
                    client.post("/v1/transactions", &writes).json()["writes"][0]["etag"].to_string()
                }
            };
        }
    };
    thread::scope(|scope| {
        let _stop = scopeguard::guard((), |()| is_done.store(true, Relaxed));
        for (key, client) in (0..8).map(|key| (key, server.another())) {
            scope.spawn(move || write(client, key));
        }
        for queue in (0..45).step_by(3) {
            server.post(&format!("t/queues/{queue}/split"), "").ok();
            server.post(&format!("t/queues/{}/merge", queue + 1), json!({"with": queue + 2})).ok();
        }
    });
    assert_eq!(server.table().len(), 8);
}

#[test]
fn a_precondition_that_would_be_ignored_is_refused() {
    let server = Server::with_topic(json!({}));
    let (etag, message) = (server.set("k", "v"), json!({"key": "k", "value": "w"}));
    let admin = [("DELETE", "t"), ("POST", "t/queues/0/trim"), ("DELETE", "/v1/groups/readers")];
    for (method, target) in
        [("POST", "t/messages"), ("POST", "/v1/transactions")].into_iter().chain(admin)
    {
        server
            .send(method, target, &[("if-match", &etag)], message.to_string())
            .invalid(&["if-match"]);
    }
    assert_eq!(server.value("k").as_deref(), Some("v"));
}

#[test]
fn an_etag_of_a_dropped_queue_matches_nothing_in_its_successor() {
    let server = Server::with_topic(json!({"set": {"routing": "manual"}}));
    let old = server.set("k", "v");
    server.delete("t/queues/0").is(204);
    server.send("PUT", "t/queues/0", &[], "").is(201);
    let now = server.set("k", "v");
    assert_eq!(put_if(&server, "if-match", &old).is(412).etag(), now);
    put_if(&server, "if-match", &now).ok();
}
