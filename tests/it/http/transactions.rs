//! Writes and conditions across topics.

use std::thread;

use super::*;

const COMMIT: &str = "/v1/transactions";

#[test]
fn writes_to_several_topics_happen_together_or_not_at_all() {
    let server = Server::with_topic(json!({"queues": 4}));
    server.create("u", json!({"queues": 2, "set": {"routing": "manual"}}));
    let (old, guard) = (server.set("old", "v"), server.set("guard", "v"));
    let rename = |old: &str, guard: &str| {
        json!({
            "writes": [
                {"topic": "u", "queue": 1, "key": "new", "value": "v", "if_absent": true},
                {"topic": "t", "key": "old", "value": null, "if_match": old},
            ],
            "checks": [{"topic": "t", "key": "guard", "if_match": guard}],
        })
    };
    let wrong = "00000000-0-0";
    for (body, index, etag) in [(rename(wrong, &guard), 1, &old), (rename(&old, wrong), 2, &guard)]
    {
        let failed = server.post(COMMIT, body).problem(412, "condition_failed", &[]);
        assert!(failed["index"] == index && failed["etag"] == **etag, "{failed}");
        server.get("u/keys/new").is(404);
        assert!(server.value("old").is_some());
    }
    let writes = server.post(COMMIT, rename(&old, &guard)).json()["writes"].take();
    assert_eq!(writes.as_array().unwrap().len(), 2);
    assert!(writes[0]["queue"] == 1 && writes[0]["etag"] == server.get("u/keys/new").etag());
    assert_eq!(server.value("old"), None);
}

#[test]
fn a_malformed_transaction_writes_nothing() {
    let server = Server::with_topic(json!({}));
    let good = json!({"topic": "t", "key": "k", "value": "v"});
    for (body, cause) in [
        (json!([[good], []]), "must be an object"),
        (json!({"write": [good]}), "unknown field"),
        (json!({"writes": [good, {"key": "k", "value": "v"}]}), "write 1, on line 1: no \"topic\""),
        (json!({"writes": [good, {"topic": "t", "value": "v"}]}), "needs a key"),
        (
            json!({"writes": [good, {"topic": "t", "key": "j", "value": 1, "if_match": "7"}]}),
            "if_match",
        ),
        (json!({"writes": [good], "checks": [{"topic": "t", "key": "k"}]}), "check 0"),
        (json!({"writes": [good], "checks": [good]}), "has no value"),
    ] {
        server.post(COMMIT, body).invalid(&[cause]);
    }
    let elsewhere = json!({"writes": [good, {"topic": "u", "key": "k", "value": "v"}]});
    server.post(COMMIT, elsewhere).problem(404, "not_found", &["\"u\""]);
    assert_eq!(server.value("k"), None);
}

#[test]
fn concurrent_transfers_between_topics_keep_the_sum() {
    let server = Server::with_topic(json!({"queues": 2}));
    server.create("u", json!({}));
    for topic in ["t", "u"] {
        server.put(&format!("{topic}/keys/balance"), "1000").ok();
    }
    let try_transfer = |client: &Client| {
        let writes = [("t", -1), ("u", 1)].map(|(topic, change)| {
            let seen = client.get(&format!("{topic}/keys/balance"));
            let value = seen.ok().text().parse::<i32>().unwrap() + change;
            json!({"topic": topic, "key": "balance", "value": value, "if_match": seen.etag()})
        });
        let reply = client.post(COMMIT, json!({"writes": writes}));
        assert!([200, 412].contains(&reply.status), "{}", reply.text());
        reply.status == 200
    };
    thread::scope(|scope| {
        for client in (0..4).map(|_| server.another()) {
            scope.spawn(move || (0..25).for_each(|_| while !try_transfer(&client) {}));
        }
    });
    assert_eq!(
        ["t", "u"].map(|it| server.get(&format!("{it}/keys/balance")).text()),
        ["900", "1100"]
    );
}
